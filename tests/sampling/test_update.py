from itertools import pairwise

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg
from tests.support import (
    QUIET,
    SEED,
    Y,
    assert_mean,
    assert_moments,
    make_gibbs_model,
    make_likelihood_model,
)


def sample_and_update(source, target, **options):
    return pg.update(pg.sample(source, **options, **QUIET), source, target, **QUIET)


@pytest.mark.parametrize(
    ("source", "target", "mean", "variance", "route"),
    [
        (make_gibbs_model(), make_gibbs_model(), 1.5, 0.25, "reweighted"),
        (make_gibbs_model(), make_gibbs_model(learning_rate=1.3), 7.8 / 4.9, 1 / 4.9, "reweighted"),
        (
            make_gibbs_model(np.zeros(100)),
            pg.renormalize(make_gibbs_model(), 0),
            0,
            1,
            "independent proposals",
        ),
        (make_gibbs_model(), make_gibbs_model(Y + 20), 16.5, 0.25, "independent proposals"),
        (
            make_gibbs_model(reference=pm.HalfNormal.dist()),
            make_gibbs_model(-Y),
            -1.5,
            0.25,
            "sampled afresh",
        ),
    ],
)
def test_routes(source, target, mean, variance, route):
    posterior = sample_and_update(source, target).posterior
    assert_moments(posterior.theta, mean, variance)
    assert posterior.attrs["update"] == route
    assert posterior.theta.shape == (4, 1000)


def test_duplicate_draws_do_not_inflate_the_ess():
    source, target = make_gibbs_model(), make_gibbs_model(Y + 0.4)
    idata = pg.sample(source, **QUIET)
    # These draws are independent, so only duplicates can lower the effective sample size.
    idata.posterior.theta.values[:] = np.random.default_rng(SEED).normal(1.5, 0.5, (4, 1000))
    idata.sample_stats.lp.values[:] = -2 * (idata.posterior.theta.values - 1.5) ** 2
    result = pg.update(idata, source, target, **QUIET)
    _, multiplicities = np.unique(result.posterior.theta, return_counts=True)
    assert multiplicities.max() > 2
    assert az.ess(result).theta < 1.15 * multiplicities.sum() ** 2 / np.square(multiplicities).sum()


def test_a_correlation_is_preserved_by_a_second_observation():
    def make_site_model():
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("a") + pm.Normal("b"), 0.1, observed=1.0)
        return model

    nested = pg.nest([make_site_model(), make_site_model()])
    result = sample_and_update(make_site_model(), nested)
    assert_moments(result.posterior.a - result.posterior.b, 0, 2)
    assert_moments(result.posterior.a + result.posterior.b, 400 / 401, 2 / 401)
    assert (
        "1::y" in pm.sample_posterior_predictive(result, model=nested, **QUIET).posterior_predictive
    )


def test_ordered_variables_through_the_path_and_update():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
        pg.Loss("zero", 0 * x)
    path = pg.temperature_path(model, [0, 1], **QUIET)
    assert_mean(path.draws(0.5).posterior.x, [-0.5642, 0.5642])
    np.testing.assert_array_less(
        np.abs(path.summary.log_partition), 4 * path.summary.log_partition_se + 1e-9
    )
    updated = sample_and_update(model, pg.renormalize(model, 2), target_accept=0.99)
    assert_mean(updated.posterior.x, [-0.5642, 0.5642])


def test_unlearning_a_constraint_extends_the_support():
    with make_gibbs_model([0.0]) as source:
        pg.Loss("constraint", pt.switch(source["theta"] < -0.5, np.inf, 0))
    result = sample_and_update(source, pg.unlearn(source, "constraint"))
    assert_moments(result.posterior.theta, 0, 0.5)


def test_unlearning_a_tie_breaker_restores_the_other_mode():
    with pm.Model() as source:
        x = pm.Normal("x", 0, 2, initval=2)
        pg.Loss("bimodal", 20 * (x**2 - 4) ** 2)
        pg.Loss("tie_breaker", 5 * (x - 2) ** 2)
    assert_mean(sample_and_update(source, pg.unlearn(source, "tie_breaker")).posterior.x > 0, 0.5)


def test_discrete_variables():
    def make_site_model():
        with pm.Model() as model:
            pg.Gibbs("z", pm.Bernoulli.dist(0.5), lambda z: -np.log(3) * z)
        return model

    idata = pg.sample(make_site_model(), cores=1, **QUIET)
    assert_mean(
        pg.update(
            idata, make_site_model(), pg.combine([make_site_model()] * 2), **QUIET
        ).posterior.z,
        0.9,
    )


@pytest.mark.parametrize(
    "other",
    [
        make_gibbs_model(learning_rate=5),
        make_gibbs_model(learning_rate=0.1),
        make_likelihood_model(Y + 1),
    ],
)
def test_draws_of_another_model_are_rejected(other):
    with pytest.raises(pg.GibbsError, match="do not come from source"):
        pg.update(pg.sample(other, **QUIET), make_gibbs_model(), make_gibbs_model(), **QUIET)


def test_a_new_mode_is_found_in_many_dimensions():
    def make_tilted_model(slope):
        with pm.Model() as model:
            x = pm.Normal("x", 0, 5, shape=10, initval=np.full(10, 3.0))
            pg.Loss("bimodal", (x[0] ** 2 - 9) ** 2 / 2 - slope * x[0])
        return model

    assert (
        sample_and_update(make_tilted_model(2.1), make_tilted_model(-2.1)).posterior.x[..., 0] < 0
    ).mean() > 0.99


def test_many_small_updates_do_not_degenerate_the_sample():
    rates = 1.4 ** np.arange(9)
    models = [make_gibbs_model(learning_rate=rate) for rate in rates]
    idata = pg.sample(models[0], **QUIET)
    for seed, (source, target) in enumerate(pairwise(models), SEED + 1):
        idata = pg.update(idata, source, target, random_seed=seed, progressbar=False)
    assert len(np.unique(idata.posterior.theta)) > 2000
    assert_moments(
        idata.posterior.theta, 6 * rates[-1] / (1 + 3 * rates[-1]), 1 / (1 + 3 * rates[-1])
    )


def test_a_doubled_learning_rate_and_too_few_draws_are_rejected():
    source = make_gibbs_model(np.zeros(3))
    idata = pg.sample(make_gibbs_model(np.zeros(3), learning_rate=2), **QUIET)
    with pytest.raises(pg.GibbsError, match="do not come from"):
        pg.update(idata, source, source, **QUIET)
    with pytest.raises(pg.GibbsError, match="at least 64"):
        pg.update(idata.isel(draw=slice(5)), source, source, **QUIET)
