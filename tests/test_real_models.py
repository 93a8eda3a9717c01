"""Typical PyMC and Bambi models through every function, against PyMC's log densities."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import logsumexp

import pymc_gibbs as pg
from pymc_gibbs.sampling.draws import split_elements
from tests.support import QUIET, compile_logp, draw_test_points

RNG = np.random.default_rng(0)
ROWS = np.arange(120)
X, GROUP = RNG.normal(size=120), ROWS % 6
NOISE = RNG.normal(size=120)
COUNTS = RNG.poisson(np.exp(1 + 0.4 * X + RNG.normal(0, 0.6, 6)[GROUP]))
TIMES = np.minimum(RNG.weibull(1.5, 120) * np.exp(0.5 * X), 1.5)


def make_hierarchical_model(rows):
    with pm.Model(coords={"group": list("abcdef"), "row": rows}) as model:
        effects = pm.Normal("effects", pm.Normal("mu"), pm.Gamma("tau", 6, 10), dims="group")
        rate = pt.exp(effects[GROUP[rows]] + pm.Normal("slope") * pm.Data("x", X[rows], dims="row"))
        pm.Poisson("y", rate, observed=COUNTS[rows], dims="row")
    return model


def make_gp_model(rows):
    rows = rows[::4]
    with pm.Model() as model:
        process = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pm.Gamma("scale", 8, 8)))
        y = np.sin(2 * X[rows]) + 0.3 * NOISE[rows]
        process.marginal_likelihood("y", X[rows, None], y, sigma=pm.HalfNormal("sd"))
    return model


def make_smoothing_model(rows):
    y = np.sin(rows / 8) + 0.3 * NOISE[rows]
    with pm.Model() as model:
        levels = pytensor.scan(
            lambda value, level, gain: level + gain * (value - level),
            sequences=pt.as_tensor(y[:-1]),
            outputs_info=pt.zeros(()),
            non_sequences=pm.Beta("gain", 2, 2),
            return_updates=False,
        )
        pm.Normal("y", levels, pm.HalfNormal("sd"), observed=y[1:])
    return model


def make_mixture_model(rows):
    with pm.Model() as model:
        means = pm.Normal("means", [-2, 2], 0.5)
        pm.NormalMixture(
            "y", pm.Dirichlet("weights", [3, 3]), means, observed=(NOISE + 2 * np.sign(X))[rows]
        )
    return model


def make_survival_model(rows):
    with pm.Model() as model:
        lifetime = pm.Weibull.dist(pm.Gamma("shape", 6, 4), pt.exp(pm.Normal("slope") * X[rows]))
        pm.Censored("y", lifetime, lower=None, upper=1.5, observed=TIMES[rows])
    return model


def make_bambi_model(rows):
    priors = {name: bmb.Prior("Normal", mu=0, sigma=2) for name in ("Intercept", "x")}
    data = pd.DataFrame({"x": X[rows], "y": (X + 1.5 * NOISE > 0)[rows].astype(int)})
    model = bmb.Model("y ~ x", data, family="bernoulli", priors=priors, center_predictors=False)
    model.build()
    return model.backend.model


MODEL_FACTORIES = [
    make_hierarchical_model,
    make_gp_model,
    make_smoothing_model,
    make_mixture_model,
    make_survival_model,
    make_bambi_model,
]
COUPLED = [make_gp_model, make_smoothing_model]


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_rewrites(make_model):
    first, second = make_model(ROWS[:60]), make_model(ROWS[60:])
    [point] = draw_test_points(first, 1)
    (*priors, first_logp), (*_, second_logp) = (
        m.compile_logp(sum=False, mode="FAST_COMPILE")(point) for m in (first, second)
    )
    prior = sum(np.sum(logp) for logp in priors)
    combined = pg.combine([first, second], [0.5, 2])
    assert compile_logp(combined)(point) == pytest.approx(
        prior + 0.5 * first_logp.sum() + 2 * second_logp.sum()
    )
    assert compile_logp(pg.unlearn(pg.nest([first, second]), "0"))(point) == pytest.approx(
        prior + second_logp.sum()
    )
    if make_model in COUPLED:
        with pytest.raises(pg.GibbsError, match="coupled"):
            pg.unlearn(first, "y", rows=[3])
    else:
        assert compile_logp(pg.unlearn(first, "y", rows=[3]))(point) == pytest.approx(
            prior + first_logp.sum() - first_logp[3]
        )


def assert_agrees(idata, draws, log_weights):
    """Compare means and standard deviations with weighted draws, to about 5 standard errors."""
    weights = np.exp(log_weights - logsumexp(log_weights))
    actual = split_elements(
        idata.posterior.dataset[list(draws.data_vars)].stack(sample=("chain", "draw")), "sample"
    )
    for name, values in split_elements(draws, "sample").items():
        mean = weights @ values
        sd = np.sqrt(weights @ (values - mean) ** 2)
        assert abs(actual[name].mean() - mean) < 0.2 * sd, name
        assert actual[name].std() == pytest.approx(sd, rel=0.15), name


@pytest.mark.filterwarnings("ignore:.*transitions diverged")
@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_sampling_functions(make_model):
    """PyMC's log likelihood reweights the draws at the power 0.6 to those at 1."""
    model = make_model(ROWS)
    tempered = pg.renormalize(model, 0.6)
    idata = pg.sample(tempered, draws=1500, target_accept=0.95, **QUIET)
    likelihood = pm.compute_log_likelihood(
        idata,
        model=model,
        extend_inferencedata=False,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"} if make_model is not make_smoothing_model else None,
    )
    pointwise = likelihood.y.values.reshape(6000, -1)
    total = pointwise.sum(axis=1)
    draws = idata.posterior.dataset[[rv.name for rv in model.free_RVs]].stack(
        sample=("chain", "draw")
    )

    assert_agrees(pg.update(idata, tempered, model, **QUIET), draws, 0.4 * total)
    path = pg.temperature_path(model, [0.6, 1], **QUIET)
    assert_agrees(path.draws(1), draws, 0.4 * total)
    log_partitions = path.summary.log_partition
    assert float(log_partitions.diff("alpha")[0]) == pytest.approx(
        logsumexp(0.4 * total, b=1 / 6000), abs=0.1
    )
    assert pg.log_partition(tempered, idata, **QUIET).value == pytest.approx(
        float(log_partitions[0]), abs=0.1
    )

    if make_model in COUPLED:
        for call in (lambda: pg.calibrate(model), lambda: pg.loo(idata, tempered)):
            with pytest.raises(pg.GibbsError, match=r"one number|coupled by the operation Scan"):
                call()
        return
    scores = logsumexp(0.4 * pointwise, axis=0) - logsumexp(-0.6 * pointwise, axis=0)
    np.testing.assert_allclose(pg.loo(idata, tempered).elpd_i, scores, atol=0.05)
    # The infinitesimal jackknife of PyMC's log likelihood gives the expected standard deviation.
    name = {make_mixture_model: "means", make_bambi_model: "x"}.get(make_model, "slope")
    values = draws[name].transpose("sample", ...).values.reshape(6000, -1)
    influence = 0.6 * (pointwise - pointwise.mean(axis=0)).T @ (values - values.mean(axis=0)) / 6000
    result = pg.calibrate(model, method="sandwich", var_names=name, **QUIET)
    ratios = (
        result.idata.posterior[name].std(("chain", "draw")).values
        / influence.std(axis=0)
        / 120**0.5
    )
    # The leverage corrections and the prior's contribution can only increase the ratio.
    assert ((ratios > 0.95) & (ratios < 1.35)).all()


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_federation(make_model):
    sites = {"first": make_model(ROWS[:60]), "second": make_model(ROWS[60:])}
    idata = pg.sample(pg.combine(sites), target_accept=0.95, **QUIET)
    names = [rv.name for rv in sites["first"].free_RVs]
    draws = idata.posterior.dataset[names].stack(sample=("chain", "draw"))
    result = pg.federated.run(sites, max_distortion=0.01, **QUIET)
    assert_agrees(result.idata, draws, np.zeros(4000))
