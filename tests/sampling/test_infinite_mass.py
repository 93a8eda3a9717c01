"""Infinite mass is rejected in any direction, and overflow is not reported as infinite mass."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import softmax

import pymc_gibbs as pg
from tests.support import QUIET, assert_moments

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
STANDARD_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def add_black_box_loss(loss):
    """Add the Python function `loss` of one flat variable, as an Op with no gradient."""
    operation = pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])(loss)
    pg.Loss("fit", operation(pm.Flat("t")))


def compute_capped_loss(t):
    return np.minimum(np.abs(EFFECTS - t), 3.0)


def compute_one_sided_loss(t):
    return np.maximum(EFFECTS - t, 0.0)


def add_eight_schools(center, effects):
    tau = pt.exp(pm.Flat("log_tau"))
    pm.Normal("y", pm.Normal("t", center, tau, shape=8), STANDARD_ERRORS, observed=effects)


IMPROPER_MODELS = {
    "bounded, with no gradient": lambda: add_black_box_loss(compute_capped_loss),
    "one-sided, with no gradient": lambda: add_black_box_loss(compute_one_sided_loss),
    "errors of a cutoff": lambda: pg.Loss(
        "fit", 1.0 * pt.neq(pm.Flat("t") < EFFECTS, STANDARD_ERRORS > 10)
    ),
    "eight schools": lambda: add_eight_schools(pm.Normal("mu", 0, 10), EFFECTS),
    "eight schools, far apart": lambda: add_eight_schools(0, 3 * EFFECTS),
    "one group": lambda: pm.Normal("y", pm.Normal("t", 0, pm.HalfFlat("tau")), 1, observed=[3.0]),
    "means of a mixture": lambda: pm.NormalMixture(
        "y",
        [0.5, 0.5],
        pm.Flat("mu", shape=2, initval=np.array([-1.0, 1.0])),
        1,
        observed=np.r_[EFFECTS / 10 - 4, EFFECTS / 10 + 4],
    ),
}


@pytest.mark.parametrize("function_name", ["sample", "log_partition"])
@pytest.mark.parametrize("name", IMPROPER_MODELS)
def test_infinite_mass_is_rejected(name, function_name):
    with pm.Model() as model:
        IMPROPER_MODELS[name]()
    with pytest.raises(pg.ImproperError):
        getattr(pg, function_name)(model, **QUIET)


def test_a_centred_hierarchy_with_a_proper_scale_is_accepted():
    with pm.Model() as model:
        effects = pm.Normal("t", pm.Flat("mu"), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", effects, STANDARD_ERRORS, observed=EFFECTS)
    assert pg.describe(pg.renormalize(model, 0.5)).lam == pytest.approx(1 / 4)


RNG = np.random.default_rng(0)
# Every dose is positive, so for a very negative b all the exponentials underflow together.
X = RNG.uniform(1, 4, size=60)
# Sorted by decreasing event time, so that rows 0 to i are the risk set of row i.
X = X[np.argsort(-RNG.exponential(np.exp(-0.7 * X)))]
EVENTS = np.flatnonzero(RNG.uniform(size=60) < 0.8)
OVERFLOWING_LOSSES = {
    "Cox": lambda xp, eta: xp.log(xp.cumsum(xp.exp(eta))) - eta,
    "Cox, censored": lambda xp, eta: (xp.log(xp.cumsum(xp.exp(eta))) - eta)[EVENTS],
    "Cox, with a matrix": lambda xp, eta: xp.log(np.tri(60) @ xp.exp(eta)) - eta,
    "ratio": lambda xp, eta: -xp.log(xp.exp(eta) / xp.cumsum(xp.exp(eta))),
}


@pytest.mark.parametrize("name", OVERFLOWING_LOSSES)
def test_a_loss_that_overflows_in_the_tails_is_sampled(name):
    loss = OVERFLOWING_LOSSES[name]
    with pm.Model() as model:
        pg.Loss("fit", loss(pt, pm.Normal("b", 0, 5) * X))
    grid = np.linspace(-3, 4, 1401)
    probabilities = softmax(stats.norm.logpdf(grid, 0, 5) - [loss(np, b * X).sum() for b in grid])
    mean = probabilities @ grid
    assert_moments(
        pg.sample(model, **QUIET).posterior["b"], mean, probabilities @ (grid - mean) ** 2
    )
