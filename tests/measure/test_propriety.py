import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg

X = np.array([[1.0, 0.3], [1.0, -1.1], [1.0, 2.0], [1.0, -0.4]])
CELLS = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1.0]])[[0, 0, 1, 1, 2, 2, 2]]
YEARS = np.vander(np.arange(1990.0, 2020), 3)
ORDERED = {"transform": pm.distributions.transforms.ordered, "initval": [0.0, 1.0]}


def build_hierarchical_loss():
    effects = pm.Normal("u", pm.Flat("mu"), pm.HalfCauchy("tau", 1), shape=4)
    return (X[:, 1] - effects) ** 2


IMPROPER = {
    "boundary": lambda: -((pm.Normal("x") - 1) ** 2) / 2,
    "exactly_flat": lambda: -pm.Exponential("x", 1),
    "heavy_tail": lambda: -abs(pm.StudentT("x", nu=4)) / 100,
    "oblique": lambda: -2 * pt.prod(pm.Normal("x", shape=2)),
    "unused": lambda: pm.Flat("x", shape=2)[0] ** 2,
    "collinear": lambda: (X[:, 1] - pm.Flat("x", shape=2) @ np.array([0.3, 0.7])) ** 2,
    "separable": lambda: pg.losses.logistic(
        X[:, 1] > 0.5, (X + np.array([0, 5])) @ pm.Flat("x", shape=2)
    ),
    "empty_cell": lambda: pg.losses.logistic([0, 0, 0, 1, 1, 0, 1], CELLS @ pm.Flat("x", shape=3)),
    "slow_tail": lambda: pt.log1p(pm.Flat("x") ** 2) / 2,
    "scale": lambda: (lambda s: pt.log(s) + 1 / s**2)(pm.HalfFlat("x")),
    "count": lambda: -1.0 * pm.Geometric("x", 0.5),
}
PROPER = {
    "near_boundary": lambda: -0.499 * (pm.Normal("x") - 1) ** 2,
    "distant_mode": lambda: (pm.Flat("x") - 1e12) ** 2,
    "cauchy": lambda: pt.log1p(pm.Flat("x") ** 2),
    "vague_gamma": lambda: -pt.tanh(pm.Gamma("x", 0.001, 0.001)),
    "u_shaped": lambda: -pm.Beta("x", 0.5, 0.5),
    "angle": lambda: -pt.cos(pm.VonMises("x", 0, 1)),
    "support_boundary": lambda: -pm.Uniform("x", -1e4, 1e4, default_transform=None),
    "ordered": lambda: (pm.Flat("x", shape=2, **ORDERED) - [5000, 6000]) ** 2,
    "calendar_years": lambda: (YEARS @ pm.Flat("x", shape=3)) ** 2,
    "truncated": lambda: -pm.logp(pm.TruncatedNormal.dist(pm.Flat("x"), 1, lower=0), [1.0, 2.0]),
    "funnel": build_hierarchical_loss,
    "overlapping": lambda: pg.losses.logistic([1, 1, 0, 0], X @ pm.Flat("x", shape=2)),
}


def make_model(loss):
    with pm.Model() as model:
        pg.Loss("fit", loss())
    return model


@pytest.mark.parametrize("name", IMPROPER)
def test_improper(name):
    model = make_model(IMPROPER[name])
    with pytest.raises(pg.ImproperError, match="'x'"):
        pg.renormalize(model)
    assert pg.describe(pg.renormalize(model, check=False)).n


@pytest.mark.parametrize("name", PROPER)
def test_proper(name):
    assert pg.describe(pg.renormalize(make_model(PROPER[name]))).n


def test_sample_checks_propriety():
    with pytest.raises(pg.ImproperError):
        pg.sample(make_model(IMPROPER["boundary"]))
