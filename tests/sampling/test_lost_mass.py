"""Posteriors with mass in a curved tail, a wide region of low density, or a far mode."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg
from tests.irregular_targets import TARGETS
from tests.support import QUIET, SEED, assert_mean


@pytest.mark.filterwarnings("ignore:.*transitions diverged", "ignore:The chains disagree")
@pytest.mark.parametrize(
    "name", ["banana, 2", "three modes, 4", "spike and slab, 6", "bounded loss, 5"]
)
def test_tail_probabilities(name):
    model, draw_exact = TARGETS[name]()
    lower, upper = np.quantile(draw_exact(np.random.default_rng(0), 10**6)[:, 1], [0.025, 0.975])
    draws = pg.sample(model, **QUIET).posterior["x"][..., -1]
    assert_mean(draws < lower, 0.025)
    assert_mean(draws > upper, 0.025)


def make_far_mode_model(learning_rate=1.0):
    rng = np.random.default_rng(7)
    y = np.r_[rng.normal(-8, 0.05, (50, 4)), rng.normal(0, 1, (45, 4))]
    with pm.Model() as model:
        loss = -pt.exp(-((y - pm.Normal("t", 0, 10, shape=4)) ** 2).sum(1) / 0.4)
        pg.Loss("fit", loss, learning_rate=learning_rate)
    # Importance sampling around the mode. The rest of the space has a loss of nearly zero.
    steps = rng.normal(size=(200_000, 4))
    points = y[:50].mean(axis=0) + 0.15 * steps
    total = sum(np.exp(-np.square(row - points).sum(axis=1) / 0.4) for row in y[:50])
    log_ratios = (steps**2 - points**2 / 100).sum(axis=1) / 2 + 4 * np.log(0.015)
    return model, np.log1p(np.mean(np.expm1(learning_rate * total) * np.exp(log_ratios)))


def test_the_log_partition_weighs_a_far_mode():
    model, expected = make_far_mode_model()
    assert pg.log_partition(model, **QUIET).value == pytest.approx(expected, abs=0.03)


def test_update_weighs_a_mode_that_the_source_lacks():
    (source, _), (target, _) = make_far_mode_model(0.01), make_far_mode_model()
    draws = pg.update(pg.sample(source, **QUIET), source, target, **QUIET).posterior["t"]
    assert float(abs(draws + 8).max()) < 1


def test_statistics_follow_arviz():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean"), observed=np.linspace(0, 2, 9))
    idata = pg.sample(model, **QUIET)
    assert "energy" not in idata.sample_stats
    assert not pg.sample(model, method="nuts", **QUIET).sample_stats["reached_max_treedepth"].any()
    actual = pg.loo(idata, model, **QUIET)
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    assert actual.se == pytest.approx(az.loo(idata).se, rel=5e-3)


def test_a_chain_that_sticks_in_a_spike_does_not_set_the_slab_s_scale():
    model, draw_exact = TARGETS["spike and slab, 2"]()
    draws = pg.sample(model, random_seed=22, progressbar=False).posterior["x"][..., 0]
    assert_mean(draws**2, np.square(draw_exact(np.random.default_rng(SEED), 10**6)[:, 0]).mean())


def test_nuts_keeps_the_tail_of_a_cauchy_distribution():
    model, _ = TARGETS["Cauchy, 2"]()
    draws = pg.sample(model, random_seed=7, progressbar=False).posterior["x"][..., 0]
    assert_mean(abs(draws) > np.tan(0.475 * np.pi), 0.05)


def test_a_small_mode_among_many_keeps_its_mass():
    def compute_tilt(t):
        return 0.2 * (t // 2) - 4 * (t % 2.5 - 1) ** 2

    with pm.Model() as model:
        pm.Potential("tilt", compute_tilt(pm.Normal("t", 0, 3)))
    grid = np.linspace(-20, 20, 40_001)
    expected = np.average(grid > 7.5, weights=np.exp(compute_tilt(grid) - grid**2 / 18))
    assert_mean(pg.sample(model, **QUIET).posterior["t"] > 7.5, expected)
