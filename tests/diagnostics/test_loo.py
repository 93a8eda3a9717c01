import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gibbs as pg
from pymc_gibbs.numerics.weights import smooth_log_weights
from tests.support import QUIET, SEED, assert_close, make_gibbs_model, make_likelihood_model

DATA = np.random.default_rng(0).normal(1, 1.5, 25)


def compute_exact_scores(weights):
    precision = 1 + weights.sum() - weights
    mean = (weights @ DATA - weights * DATA) / precision
    return stats.norm.logpdf(DATA, mean, np.sqrt(1 + 1 / precision))


@pytest.mark.parametrize("power", [0.2, 1, 2])
def test_a_tempered_likelihood(power):
    model = pg.renormalize(make_likelihood_model(DATA), power)
    result = pg.loo(pg.sample(model, draws=4000, **QUIET), model)
    np.testing.assert_allclose(result.elpd_i, compute_exact_scores(np.full(25, power)), atol=0.05)
    assert result.n_data_points == 25 and not result.warning


def test_weights_by_row_and_streaming(monkeypatch):
    weights = np.linspace(0, 1, 25)
    model = make_gibbs_model(DATA, learning_rate=weights)
    idata = pg.sample(model, draws=4000, **QUIET)
    expected = compute_exact_scores(weights) + np.log(2 * np.pi) / 2
    np.testing.assert_allclose(pg.loo(idata, model).elpd_i, expected, atol=0.04)
    monkeypatch.setattr("pymc_gibbs.density.density.SMALL_BLOCK", 100_000)
    monkeypatch.setattr("pymc_gibbs.diagnostics.loo.MIN_ELEMENTS_TO_COMPILE", 0)
    np.testing.assert_allclose(pg.loo(idata, model).elpd_i, expected, atol=0.04)


def test_agrees_with_arviz_untempered_and_compares():
    model = make_likelihood_model(DATA)
    idata = pg.sample(model, **QUIET)
    actual = pg.loo(idata, model)
    expected = az.loo(
        pm.compute_log_likelihood(idata, model=model, progressbar=False), pointwise=True
    )
    np.testing.assert_allclose(actual.elpd_i, expected.elpd_i, atol=2e-3)
    np.testing.assert_allclose(actual.pareto_k, expected.pareto_k, atol=0.12)
    np.testing.assert_allclose([actual.se, actual.p], [expected.se, expected.p], rtol=0.03)
    downweighted = pg.combine(
        [make_likelihood_model(DATA[:9]), make_likelihood_model(DATA[9:])], [0.001, 0.001]
    )
    table = az.compare(
        {
            "downweighted": pg.loo(pg.sample(downweighted, **QUIET), downweighted),
            "untempered": actual,
        }
    )
    assert list(table.index) == ["untempered", "downweighted"]
    with pytest.raises(pg.GibbsError, match="do not come from"):
        pg.loo(idata, downweighted)


@pytest.mark.parametrize("shift", [0, 0.5, 10])
def test_relative_entropy_between_two_runs(shift):
    models = (
        make_gibbs_model(),
        make_gibbs_model(np.array([1, 2, 3]) + shift, learning_rate=2 if shift else 1),
    )
    runs = [
        pg.sample(model, random_seed=seed, progressbar=False)
        for seed, model in enumerate(models, SEED)
    ]
    mean, variance = ((12 + 6 * shift) / 7, 1 / 7) if shift else (1.5, 0.25)
    exact = (np.log(variance / 0.25) + (0.25 + (1.5 - mean) ** 2) / variance - 1) / 2
    assert_close(pg.equivalence(*runs, models=models).kl, exact)


def test_a_row_that_bounds_the_support_is_flagged():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("upper", 1, 0.5), observed=[1.0, 2, 3, 5])
    draws = 5 * (1 + np.random.default_rng(SEED).pareto(5, (4, 1000)))
    with pytest.warns(pg.ConvergenceWarning):
        result = pg.loo(az.from_dict({"posterior": {"upper": draws}}), model)
    assert result.pareto_k[-1] == np.inf


def test_duplicate_draws_do_not_hide_a_heavy_tail():
    log_weights = np.repeat(np.random.default_rng(0).exponential(size=2000), 2)
    assert smooth_log_weights(log_weights)[1] > 0.7
