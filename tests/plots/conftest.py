"""One result fixture for each plot. Their labels contain each backend's markup characters."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_gibbs as pg
from tests.support import QUIET, make_gibbs_model

MARKUP = r'$$\no$$ <b>"&'


def make_regression(data_seed=None):
    """Return a regression on four simulated columns, or only its prior if `data_seed` is None."""
    with pm.Model(coords={"term": ["a", "b", "c", MARKUP]}) as model:
        intercept, beta = pm.Normal("intercept"), pm.Normal("beta", dims="term")
        if data_seed is not None:
            rng = np.random.default_rng(data_seed)
            X, y = rng.normal(size=(80, 4)), rng.normal(size=80)
            pg.Loss("fit", (y - intercept - X @ beta) ** 2 / 2)
    return model


@pytest.fixture(params=["matplotlib", "bokeh", "plotly"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def path():
    return pg.temperature_path(make_gibbs_model(), [100, 0.1, 1, 10], **QUIET)


@pytest.fixture(scope="session")
def calibration():
    with warnings.catch_warnings(action="ignore", category=pg.ConvergenceWarning):
        return pg.calibrate(make_regression(0), method="loo", resamples=100, **QUIET)


@pytest.fixture(scope="session")
def sandwich():
    return pg.calibrate(make_regression(0), method="sandwich", **QUIET)


@pytest.fixture(scope="session")
def equivalence():
    """beta[b] differs, and the intercept's mean difference equals the margin."""

    def make_run(values):
        variables = {
            "intercept": (("chain", "draw"), values[..., 0]),
            "beta": (("chain", "draw", "term"), values[..., 1:]),
        }
        posterior = xr.Dataset(variables, {"term": ["a", "b", "c", MARKUP]})
        return xr.DataTree.from_dict({"posterior": posterior})

    a, b = np.random.default_rng(0).normal(size=(2, 4, 1000, 5))
    b += [0.2 + (a - b)[..., 0].mean(), 0, 1, 0, 0]
    return pg.equivalence(make_run(a), make_run(b))


@pytest.fixture(scope="session")
def divergences():
    """Two divergences at three decreasing λ. Only the last solution is relaxed."""
    with pm.Model(coords={"term": ["a", "b", MARKUP]}) as model:
        pg.Loss("fit", ((pm.Normal("beta", dims="term") - 1) ** 2).sum() / 2)
    first = pg.regularize(model, "kl", **QUIET)
    return [
        first.regularize(name, lam=lam, relaxed=True)
        for name in ("kl", "reverse_kl")
        for lam in (30, 5, 0.5)
    ]


@pytest.fixture(scope="session")
def borrowing():
    return pg.borrow(make_regression(0), make_regression(1), **QUIET)


@pytest.fixture(scope="session")
def certificate():
    x = np.random.default_rng(0).uniform(size=100)
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.zero_one(x > 0.33, 10 * x - pm.DiscreteUniform("tenths", 0, 10)))
    return pg.certify(model, "fit", nest=[0, 0.5], **QUIET)


@pytest.fixture(scope="session")
def aggregate():
    messages = [
        pg.federated.summarize(make_regression(data_seed), site=site, **QUIET)
        for data_seed, site in enumerate([MARKUP, "north"])
    ]
    return pg.federated.aggregate(messages, make_regression(), **QUIET)
