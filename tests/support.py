"""Models with known answers, and ways to compare with them."""

import json
import os
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure

# The seed of every Monte Carlo method in the tests. Data sets have fixed seeds.
SEED = int(os.environ.get("PYMC_GIBBS_SEED", "1"))
QUIET = {"random_seed": SEED, "progressbar": False}
# A larger Monte Carlo error than this effective sample size gives would hide a wrong mean.
MIN_ESS = 100
Y = np.array([1.0, 2.0, 3.0])
# Each value was computed in two independent ways, which agree to 2e-12.
REFERENCE_VALUES = json.loads((Path(__file__).parent / "reference_values.json").read_text())


def make_gibbs_model(y=Y, reference=None, **strength):
    """theta ~ N(0, 1) with the loss (y - theta)²/2. For y = [1, 2, 3] it is N(1.5, 1/4)."""
    with pm.Model() as model:
        prior = pm.Normal.dist() if reference is None else reference
        pg.Gibbs("theta", prior, lambda theta: (np.asarray(y) - theta) ** 2 / 2, **strength)
    return model


def make_likelihood_model(y=Y):
    """The same posterior, from a likelihood."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta"), 1, observed=y)
    return model


def compile_logp(model):
    return model.compile_logp(mode="FAST_COMPILE")


def draw_test_points(model, count=3):
    rng = np.random.default_rng(0)
    start = model.initial_point(0)
    return [
        {
            name: value + 0.4 * rng.normal(size=value.shape) if value.dtype.kind == "f" else value
            for name, value in start.items()
        }
        for _ in range(count)
    ]


def assert_same_density(model, expected, rename=None):
    """Compare log densities exactly, as PyMC computes them and as the evaluator does."""
    rename = rename or {}
    actual_logp, expected_logp = compile_logp(model), compile_logp(expected)
    density = Density(read_measure(model, unclassified=True))
    assert {v.name for v in model.value_vars} == {
        rename.get(v.name, v.name) for v in expected.value_vars
    }
    for point in draw_test_points(expected):
        renamed = {rename.get(name, name): value for name, value in point.items()}
        reference = expected_logp(point)
        assert np.isfinite(reference)
        np.testing.assert_allclose(actual_logp(renamed), reference, rtol=1e-9, atol=1e-9)
        flat = np.concatenate([np.ravel(renamed[v.name]) for v in model.value_vars])
        np.testing.assert_allclose(
            density.evaluate(flat[None]).logp, reference, rtol=1e-9, atol=1e-9
        )


def assert_gaussian(model, mean, variance):
    """Read the mean and variance of a model of `theta` off its log density."""
    function = compile_logp(model)
    left, middle, right = (function({"theta": np.float64(x)}) for x in (-1, 0, 1))
    precision = 2 * middle - left - right
    np.testing.assert_allclose([(right - left) / 2 / precision, 1 / precision], [mean, variance])


def assert_mean(draws, expected, sigmas=4.5):
    """Compare a posterior mean within its Monte Carlo standard error, which `MIN_ESS` bounds."""
    draws = xr.DataArray(draws, name="x").astype(float)
    error = az.mcse(draws.to_dataset())["x"].values
    np.testing.assert_array_less(error, draws.std(("chain", "draw")) / np.sqrt(MIN_ESS), "low ESS")
    np.testing.assert_array_less(np.abs(draws.mean(("chain", "draw")) - expected), sigmas * error)


def assert_moments(draws, mean, variance):
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, variance)


def assert_close(estimate, expected, sigmas=4, within=None):
    """Compare within the standard error, which must be `within` 5% of the value, or 0.1."""
    assert estimate.se < (within or max(0.05 * abs(expected), 0.1)), estimate
    assert abs(estimate.value - expected) <= sigmas * estimate.se + 1e-9, (estimate, expected)
