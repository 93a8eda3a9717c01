"""combine counts one prior, so the models' priors must be provably equal."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg
from tests.log_densities import assert_equals_model, assert_logps
from tests.support import make_gibbs_model


def make_robust_prior(centre, width=0.1):
    return pm.NormalMixture("t", w=[0.8, 0.2], mu=[centre, 0], sigma=[width, 10], initval=0.0)


def make_notched_prior(location):
    def compute_logp(value):
        return -(value**2) / 200 - pt.switch(abs(value - location) < 0.01, 50, 0)

    return pm.CustomDist("t", logp=compute_logp, initval=0.0)


def make_dims_prior(dim):
    pm.modelcontext(None).add_coords({"a": range(2), "b": range(2)})
    sigma = pmd.as_xtensor(np.array([0.1, 10.0]), dims=(dim,))
    return pmd.Normal("t", 0, sigma, dims=("a", "b")).values[0, 1]


def make_site(prior, y=(4.5,)):
    with pm.Model() as model:
        pm.Normal("y", prior(), 2, observed=np.array(y))
    return model


UNEQUAL = {
    "mixtures": (lambda: make_robust_prior(3), lambda: make_robust_prior(6)),
    "spikes": (lambda: make_robust_prior(3.3, 1e-3), lambda: make_robust_prior(3.4, 1e-3)),
    "notches": (lambda: make_notched_prior(3.3), lambda: make_notched_prior(6.1)),
    "dims": (lambda: make_dims_prior("a"), lambda: make_dims_prior("b")),
    "data": (
        lambda: make_robust_prior(pm.Data("centre", 3.0)),
        lambda: make_robust_prior(pm.Data("centre", 6.0)),
    ),
    "nearly equal": (lambda: pm.Normal("t", 0, 1), lambda: pm.Normal("t", 0, 1 + 1e-9)),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", UNEQUAL)
def test_priors_that_differ_anywhere_are_refused(name, order):
    sites = [make_site(prior) for prior in UNEQUAL[name][::order]]
    with pytest.raises(pg.GibbsError, match="reference="):
        pg.combine(sites)


@pytest.mark.parametrize("name", ["mixtures", "dims"])
def test_a_reference_replaces_unequal_priors(name):
    first, second = UNEQUAL[name]
    with pm.Model() as reference:
        second()
    model = pg.combine([make_site(first, [4.5]), make_site(second, [1.0])], reference=reference)
    assert_equals_model(model, make_site(second, [4.5, 1.0]))


EQUAL = {
    "mixtures": (lambda: make_robust_prior(3), lambda: make_robust_prior(3)),
    "notches": (lambda: make_notched_prior(3.3), lambda: make_notched_prior(3.3)),
    "dims": (lambda: make_dims_prior("a"), lambda: make_dims_prior("a")),
    "integers and floats": (lambda: pm.Normal("t", 0, 2), lambda: pm.Normal("t", 0.0, 2.0)),
    "defaults": (lambda: pm.Normal("t"), lambda: pm.Normal("t", mu=0, sigma=1)),
    "arithmetic": (lambda: pm.Normal("t", 0, 4.0), lambda: pm.Normal("t", 0, pt.sqrt(16.0))),
    "bounds": (lambda: pm.Uniform("t", -1, 7), lambda: pm.Uniform("t", -1, 7)),
}


@pytest.mark.parametrize("name", EQUAL)
def test_equal_priors_are_accepted(name):
    first, second = EQUAL[name]
    model = pg.combine([make_site(first, [4.5]), make_site(second, [1.0])])
    assert_equals_model(model, make_site(first, [4.5, 1.0]))


@pytest.mark.parametrize("power", [0.5, 2, np.float64(0.25), np.array(0.5)])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_scalar_power_applies_to_every_model(power, labelled):
    rows = [[1.0, 2.0], [3.0], [-1.0, 0.5, 4.0]]
    models = [make_gibbs_model(y) for y in rows]
    model = pg.combine(dict(zip("abc", models)) if labelled else models, power)
    thetas = np.array([0.3, -1.0])
    losses = ((np.concatenate(rows) - thetas[:, None]) ** 2).sum(axis=1) / 2
    expected = -(thetas**2 + np.log(2 * np.pi)) / 2 - power * losses
    assert_logps(model, [{"theta": theta} for theta in thetas], expected)
