import pickle
import re

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats

import pymc_gibbs as pg
from tests.support import (
    QUIET,
    REFERENCE_VALUES,
    SEED,
    Y,
    assert_close,
    assert_mean,
    assert_moments,
    make_gibbs_model,
    make_likelihood_model,
)

REFERENCES = {
    "Normal(0,1)": pm.Normal.dist,
    "Lebesgue on R": pm.Flat.dist,
    "Lebesgue on (0,inf)": pm.HalfFlat.dist,
    "Exponential(rate=1)": lambda: pm.Exponential.dist(1),
}
LOSSES = {"theta": lambda theta: theta, "(theta-1)^2": lambda theta: (theta - 1) ** 2}
PRIOR, LOSS_TABLE = np.array([0.1, 0.3, 0.25, 0.15, 0.2]), np.array([0.2, 0.5, 1, 2, 3.5])


def make_case_model(case, lam):
    with pm.Model() as model:
        pg.Gibbs(
            "theta", REFERENCES[case["reference"]](), LOSSES[case["loss"]], lam=lam, check=False
        )
    return model


def make_finite_model(lam=1):
    with pm.Model() as model:
        pg.Gibbs("k", pm.Categorical.dist(PRIOR), lambda k: pt.as_tensor(LOSS_TABLE)[k], lam=lam)
    return model


def assert_column(row, name, expected):
    assert_close(pg.Estimate(row[name].item(), row[f"{name}_se"].item()), expected)


@pytest.mark.parametrize("case", REFERENCE_VALUES["d_kl_gibbs"]["cases"])
def test_reference_values(case):
    model = make_case_model(case, case["lam"])
    if not case["exists"]:
        with pytest.raises(pg.ImproperError):
            pg.log_partition(model, **QUIET)
        return
    assert_close(pg.log_partition(model, **QUIET), case["log_partition"])
    path = pg.temperature_path(model, [1], **QUIET)
    assert_column(path.summary, "risk", case["expected_risk"])
    assert_column(path.summary, "kl", case["kl"])
    assert_moments(path.draws(1).posterior.theta, case["mean"], case["sd"] ** 2)


@pytest.mark.parametrize("case", REFERENCE_VALUES["d_kl_budget"]["cases"])
@pytest.mark.parametrize("start", [1, -3])
def test_budgets(case, start):
    model = pg.constrain(
        make_case_model(case, start), case["kl_budget"], maximize=case["lam"] < 0, **QUIET
    )
    assert pg.describe(model).lam == pytest.approx(case["lam"], rel=0.03)


def test_marginal_likelihoods_with_and_without_draws():
    with pm.Model() as coin:
        pm.Bernoulli("y", pm.Beta("p", 2, 5), observed=np.arange(100) % 2)
    for model, expected in [
        (make_likelihood_model(), -5.949963),
        (pg.renormalize(make_likelihood_model(), 0.5), -3.536553),
        (coin, -71.44509),
    ]:
        for idata in (None, pg.sample(model, **QUIET)):
            estimate = pg.log_partition(model, idata, **QUIET)
            assert abs(estimate.value - expected) < 4 * estimate.se + 1e-5 and estimate.se < 0.01


def test_standard_errors_are_calibrated():
    with pm.Model() as model:
        pg.Gibbs("theta", pm.Exponential.dist(1), lambda theta: theta, lam=0.05)
    rows = [
        pg.temperature_path(
            model, [0.5, 1], draws=1024, random_seed=seed, progressbar=False
        ).summary
        for seed in range(SEED, SEED + 40)
    ]
    rates = np.array([11, 21])
    for name, expected in [("log_partition", -np.log(rates)), ("risk", 1 / rates)]:
        z_scores = np.array([(row[name] - expected) / row[f"{name}_se"] for row in rows])
        assert 0.7 < np.sqrt(np.mean(z_scores**2)) < 1.35


@pytest.mark.parametrize("shape", [4, 8])
def test_a_mildly_skewed_posterior_does_not_bias_the_log_partition(shape):
    # Gaussian proposals are mostly accepted here, but too light in the left tail of log(x).
    size, seed_count, rate = 8, 16, np.expm1(6 / np.sqrt(8 * shape))
    with pm.Model() as model:
        reference, rows = pm.Gamma.dist(shape, 1, shape=size), np.arange(50 * size) % size
        pg.Gibbs("x", reference, lambda x: x[rows], learning_rate=rate / 50)
    z_scores = []
    for seed in range(SEED, SEED + seed_count):
        path = pg.temperature_path(model, [1], draws=2048, random_seed=seed, progressbar=False)
        error = path.summary.log_partition + size * shape * np.log1p(rate)
        z_scores.append(error / path.summary.log_partition_se)
    assert abs(np.mean(z_scores)) < 3 / np.sqrt(seed_count)


def test_a_reference_with_terms_is_normalized():
    model = pg.renormalize(make_likelihood_model([5.0]), reference=make_gibbs_model())
    expected = stats.norm.logpdf(5, 1.5, np.sqrt(1.25))
    assert_close(pg.log_partition(model, **QUIET), expected)
    assert_close(pg.log_partition(model, pg.sample(model, **QUIET), **QUIET), expected)
    # Corollary 5: the KL budget is relative to the inner measure.
    weight = 1 / pg.describe(pg.constrain(model, 1.0, **QUIET)).lam
    ratio = 4 / (4 + weight)
    assert (ratio - 1 - np.log(ratio) + 4 * (3.5 * (1 - ratio)) ** 2) / 2 == pytest.approx(
        1, rel=0.04
    )


def test_two_modes_get_their_weights():
    def compute_loss(x):
        return 10 * (x**2 - 4) ** 2

    with pm.Model() as model:
        pg.Gibbs("x", pm.Normal.dist(0.3), compute_loss)
    masses = [
        integrate.quad(lambda x: stats.norm.pdf(x, 0.3) * np.exp(-compute_loss(x)), *limits)[0]
        for limits in [(-3, -1), (1, 3)]
    ]
    assert_close(pg.log_partition(model, **QUIET), np.log(sum(masses)))
    assert_mean(
        pg.temperature_path(model, [1], **QUIET).draws(1).posterior.x > 0, masses[1] / sum(masses)
    )


def test_discrete_and_continuous_variables_together():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x") + pm.Poisson("k", 2), observed=6.0)
    counts = np.arange(40)
    expected = np.log(stats.poisson.pmf(counts, 2) @ stats.norm.pdf(6, counts, np.sqrt(2)))
    assert_close(pg.log_partition(model, **QUIET), expected)


def test_an_angle():
    with pm.Model() as model:
        pg.Gibbs("angle", pm.VonMises.dist(0, 1), lambda angle: 3 * pt.cos(angle))
    assert_close(pg.log_partition(model, **QUIET), np.log(special.i0(2) / special.i0(1)))


def test_finite_supports_are_exact():
    estimate = pg.log_partition(make_finite_model(-0.5))
    assert (estimate.value, estimate.se) == (
        pytest.approx(np.log(PRIOR @ np.exp(2 * LOSS_TABLE)), abs=1e-12),
        0,
    )
    with pm.Model() as model:
        count = pm.DiscreteUniform("count", 1, 3)
        pg.Loss("fit", pm.Binomial("hits", count, 0.5, shape=2).sum() * np.log(2))
    assert pg.log_partition(model).value == pytest.approx(
        np.log(np.mean(0.75 ** (2 * np.arange(1, 4))))
    )

    lam = pg.describe(pg.constrain(make_finite_model(), 1.0)).lam
    assert stats.entropy(PRIOR * np.exp(-LOSS_TABLE / lam), PRIOR) == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize(("maximize", "max_budget"), [(False, -np.log(0.1)), (True, -np.log(0.2))])
def test_an_unreachable_budget_names_the_largest(maximize, max_budget):
    with pytest.raises(pg.GibbsError, match=f"largest reachable budget is {max_budget:.6g}"):
        pg.constrain(make_finite_model(), 2.5, maximize=maximize)


def test_an_unreachable_budget_on_a_plateau_and_in_a_heavy_tail():
    with pm.Model() as model:
        pg.Gibbs("x", pm.Normal.dist(), lambda x: pt.maximum(-x, 0))
    with pytest.raises(pg.GibbsError, match="largest reachable") as caught:
        pg.constrain(model, 1.0, **QUIET)
    assert float(re.search(r"budget is ([\d.]+\d)", str(caught.value))[1]) == pytest.approx(
        np.log(2), abs=0.03
    )
    with pytest.raises(pg.GibbsError, match="largest reachable budget is 0"):
        pg.constrain(make_gibbs_model(reference=pm.StudentT.dist(5)), 0.5, maximize=True, **QUIET)


def test_the_path_matches_the_closed_form_and_attains_the_objective():
    alphas = np.array([-0.2, 0, 0.01, 0.3, 1, 30])
    path = pickle.loads(pickle.dumps(pg.temperature_path(make_gibbs_model(), alphas, **QUIET)))

    def compute_risk_and_kl(mean, variance):
        return np.mean((Y - mean) ** 2 + variance) / 2, (
            variance + mean**2 - 1 - np.log(variance)
        ) / 2

    for alpha in alphas:
        row, variance = path.summary.sel(alpha=alpha), 1 / (1 + 3 * alpha)
        mean = 6 * alpha * variance
        risk, kl = compute_risk_and_kl(mean, variance)
        assert_column(row, "risk", risk)
        assert_column(row, "kl", kl)
        assert_column(row, "risk_variance", variance**2 / 2 + variance * (mean - 2) ** 2)
        if alpha:
            lam = row["lam"].item()
            assert_column(row, "objective", risk + lam * kl)
            for other in [(mean + 0.3, variance), (mean, 1.5 * variance), (0, 1)]:
                other_risk, other_kl = compute_risk_and_kl(*other)
                assert (other_risk + lam * other_kl - row["objective"]) * np.sign(lam) > 0
    assert_moments(path.draws(0.5).posterior.theta, 1.2, 0.4)
    assert path.draws(0.5).posterior.theta.equals(path.draws(0.5).posterior.theta)
    with pytest.raises(pg.GibbsError, match="outside the path"):
        path.draws(31)


def test_an_infinite_loss_at_the_power_zero():
    with pm.Model() as model:
        pg.Gibbs(
            "theta", pm.Normal.dist(), lambda theta: pt.switch(theta < 0, np.inf, theta**2 / 2)
        )
    path = pg.temperature_path(model, [0, 1], **QUIET)
    assert not path.summary.to_dataarray().isnull().any()
    assert_column(path.summary.sel(alpha=1), "log_partition", np.log(0.5 / np.sqrt(2)))
    assert_moments(path.draws(0).posterior.theta, 0, 1)


@pytest.mark.parametrize("alphas", [[], [np.nan], [[1, 2]], [0, 1], [-1]])
def test_invalid_powers_are_rejected(alphas):
    with pytest.raises(pg.GibbsError):
        pg.temperature_path(make_gibbs_model(reference=pm.Flat.dist()), alphas, **QUIET)


@pytest.mark.parametrize("seed", range(SEED, SEED + 5))
def test_a_conflict_between_prior_and_data(seed):
    # The posterior jumps from a wide sigma to a distant mean, at a power of about one half.
    y = np.random.default_rng(0).normal(8, 0.3, 20)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sigma", 5), observed=y)
    mu, sigma = np.linspace(-4, 10, 1000)[:, None], np.exp(np.linspace(-3, 3.5, 1000))
    prior = (
        stats.norm.logpdf(mu)
        + stats.halfnorm(scale=5).logpdf(sigma)
        + np.log(sigma * 14 * 6.5 / 999**2)
    )
    loss = 20 * np.log(sigma * np.sqrt(2 * np.pi)) + ((y - mu) ** 2).sum(1)[:, None] / 2 / sigma**2
    options = {"draws": 2048, "random_seed": seed, "progressbar": False}
    summary = pg.temperature_path(model, [0.55, 0.7], **options).summary
    for alpha in (0.55, 0.7):
        assert_column(
            summary.sel(alpha=alpha), "log_partition", special.logsumexp(prior - alpha * loss)
        )


@pytest.mark.parametrize("seed", range(SEED, SEED + 3))
def test_a_dominant_mode_in_the_tail_of_the_reference(seed):
    with pm.Model() as model:
        pg.Gibbs("x", pm.Normal.dist(), lambda x: x**2 / 10 - 30 * pt.exp(-10 * (x - 4.5) ** 2))
    x = np.linspace(-6, 6, 120_001)
    expected = special.logsumexp(
        stats.norm.logpdf(x) - x**2 / 10 + 30 * np.exp(-10 * (x - 4.5) ** 2), b=1e-4
    )
    assert_close(pg.log_partition(model, random_seed=seed, progressbar=False), expected)


def test_a_risk_with_an_infinite_mean_has_no_standard_error():
    summary = pg.temperature_path(
        make_gibbs_model(reference=pm.Cauchy.dist(0, 1)), [0, 1], **QUIET
    ).summary
    assert list(np.isinf(summary.risk_se)) == [True, False]


def test_mass_within_rounding_of_a_bound_is_rejected():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 0.01, 0.01), observed=np.ones(10))
    with pytest.raises(pg.ConvergenceError, match="'p'"):
        pg.log_partition(model, **QUIET)


def test_many_dimensions_skip_annealing():
    with pm.Model() as model:
        pg.Gibbs("x", pm.Exponential.dist(1, shape=40), lambda x: x, learning_rate=50)
    summary = pg.temperature_path(model, [0.5, 1], **QUIET).summary
    for alpha in (0.5, 1):
        assert_column(summary.sel(alpha=alpha), "log_partition", -40 * np.log(1 + 50 * alpha))


def test_a_hundred_correlated_parameters_are_not_biased_by_mass_matrix_adaptation():
    rng = np.random.default_rng(0)
    x, y = rng.normal(0.5, 1, (400, 100)), rng.normal(size=400)
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.squared(y, x @ pm.Normal("beta", shape=100)))
    covariance = np.linalg.inv(2 * x.T @ x + np.eye(100))
    mean = covariance @ (2 * x.T @ y)
    risk = np.mean((y - x @ mean) ** 2) + np.trace(x.T @ x @ covariance) / 400
    log_partition = (x.T @ y) @ mean - y @ y + np.linalg.slogdet(covariance)[1] / 2
    summary = pg.temperature_path(model, [0.7, 1], **QUIET).summary.sel(alpha=1)
    assert_column(summary, "risk", risk)
    assert summary.log_partition == pytest.approx(log_partition, abs=0.005)
