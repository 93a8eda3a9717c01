import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_gibbs as pg
from tests.support import QUIET, make_gibbs_model

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(300), RNG.normal(size=300)])
OUTCOME = X @ [1, 2] + RNG.normal(size=300) * (0.5 + np.abs(X[:, 1]))


def build_regression(x=X, y=OUTCOME, loss=pg.losses.squared, **strength):
    with pm.Model(coords={"k": ["one", "x"]}) as model:
        pg.Loss("fit", loss(y, x @ pm.Normal("beta", 0, 30, dims="k")), **strength)
    return model


def compute_exact_coverage(lam, x=X):
    """Refit the conjugate posterior to each of many resamples."""
    rng = np.random.default_rng(1)

    def compute_posterior(counts):
        weights = 2 * counts / (300 * lam)
        covariance = np.linalg.inv(x.T * weights @ x + np.eye(x.shape[1]) / 900)
        return covariance @ (x.T * weights @ OUTCOME), np.sqrt(np.diag(covariance))

    estimate, _ = compute_posterior(np.ones(300))
    fits = [
        compute_posterior(counts) for counts in rng.multinomial(300, np.full(300, 1 / 300), 4000)
    ]
    return np.mean([np.abs(mean - estimate) < 1.96 * sd for mean, sd in fits], axis=0)


@pytest.mark.parametrize("start", [1e-4, 1e3])
def test_coverage_matches_real_refits_from_any_start(start):
    result = pg.calibrate(build_regression(learning_rate=start), **QUIET)
    reported = result.coverage.beta.sel(alpha=result.alpha)
    assert reported.dims == ("k",) and 0.93 <= reported.min() <= 0.97
    np.testing.assert_allclose(reported, compute_exact_coverage(result.lam), atol=0.025)
    assert pg.describe(pickle.loads(pickle.dumps(result)).model).lam == pytest.approx(result.lam)
    assert "beta[x]" in repr(result)
    variance = np.diag(np.linalg.inv(2 * X.T @ X / (300 * result.lam)))
    np.testing.assert_allclose(result.summary["width"], 3.92 * np.sqrt(variance), rtol=0.06)


def test_coverage_with_too_many_parameters_to_reweight():
    x = np.column_stack([X, np.random.default_rng(3).normal(size=(300, 38))])
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.squared(OUTCOME, x @ pm.Normal("beta", 0, 30, shape=40)))
    result = pg.calibrate(model, resamples=200, **QUIET)
    exact = compute_exact_coverage(result.lam, x)
    assert 0.92 < exact.min() < 0.98
    assert result.coverage.beta.sel(alpha=result.alpha).mean() == pytest.approx(
        exact.mean(), abs=0.005
    )


def test_var_names_choose_what_is_covered():
    with build_regression() as model:
        pm.Deterministic("alpha", model["beta"][0])
    result = pg.calibrate(model, var_names="alpha", **QUIET)
    intercept, slope = compute_exact_coverage(result.lam)
    assert intercept == pytest.approx(0.955, abs=0.025) and slope < 0.9


def test_groups_undo_repeated_rows():
    repeated = build_regression(np.repeat(X, 4, axis=0), np.repeat(OUTCOME, 4))
    subject_ids = pd.Series(np.repeat([f"p{index}" for index in range(300)], 4))
    assert (
        compute_exact_coverage(pg.calibrate(repeated, groups=subject_ids, **QUIET).lam).min() > 0.93
    )
    assert compute_exact_coverage(pg.calibrate(repeated, **QUIET).lam).min() < 0.8


def test_information_matches_the_formula():
    residuals = OUTCOME - X @ np.linalg.lstsq(X, OUTCOME)[0]
    hessian, scores = 2 * X.T @ X, 2 * X * residuals[:, None]
    rate = np.trace(hessian @ np.linalg.inv(scores.T @ scores) @ hessian) / np.trace(hessian)
    assert pg.calibrate(build_regression(), method="information", **QUIET).alpha == pytest.approx(
        rate, rel=0.03
    )


@pytest.mark.parametrize("method", ["coverage", "information"])
def test_a_kinked_loss(method):
    # For a median, the sandwich rate is twice the density there.
    y = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.absolute(y, pm.Normal("median", 0, 10)))
    assert pg.calibrate(model, method=method, **QUIET).alpha == pytest.approx(
        2 * stats.norm.pdf(0), rel=0.18
    )


def test_loo_minimizes_the_held_out_loss():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(60, 12))
    y = x @ rng.normal(0, 0.15, 12) + rng.normal(size=60)
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.squared(y, x @ pm.Normal("beta", 0, 0.15, shape=12)))

    def compute_held_out_loss(alpha):
        total = 0
        for row in range(60):
            others, outcomes = np.delete(x, row, axis=0), np.delete(y, row)
            covariance = np.linalg.inv(2 * alpha * others.T @ others + np.eye(12) / 0.15**2)
            mean = covariance @ (2 * alpha * others.T @ outcomes)
            total += (y[row] - x[row] @ mean) ** 2 + x[row] @ covariance @ x[row]
        return total / 60

    result = pg.calibrate(model, method="loo", resamples=100, **QUIET)
    best = optimize.minimize_scalar(compute_held_out_loss, bounds=(0.01, 50))
    assert compute_held_out_loss(result.alpha) < best.fun + 0.01
    np.testing.assert_allclose(
        result.held_out, [compute_held_out_loss(a) for a in result.held_out.alpha.values], atol=0.03
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (build_regression(), {"method": "guess"}, "method"),
        (build_regression(), {"ci_prob": 95}, "ci_prob"),
        (build_regression(), {"var_names": "gamma"}, "'gamma'"),
        (build_regression(), {"groups": [1, 2]}, "300 rows"),
        (build_regression(), {"groups": [None, *range(299)]}, "missing labels"),
        (make_gibbs_model(), {}, "at least 5"),
        (make_gibbs_model(y=1.0), {}, "one number"),
        (pg.combine([make_gibbs_model(), make_gibbs_model()], [1, -0.5]), {}, "mixed signs"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(pg.GibbsError, match=message):
        pg.calibrate(model, **options)
