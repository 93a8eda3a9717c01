import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.deterministics import compute_deterministics
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.measure.reading import read_measure
from tests.support import assert_gaussian, compile_logp, make_gibbs_model

RNG = np.random.default_rng(0)
SITES = [(RNG.normal(size=(n, 2)), RNG.normal(size=n)) for n in [1, 2, 2, 3, 5, 8, 13, 4, 6, 7, 9]]
BETA = np.array([0.3, -0.2])


def make_site(x, y, style, quantile=0.9):
    with pm.Model() as model:
        mean = (pm.Data("x", x) if style == "data" else x) @ pm.Normal("beta", shape=2)
        if style == "observed":
            pm.Normal("y", mean, observed=y)
        else:
            pg.Loss("y", pg.losses.pinball(y, mean, quantile), lam=0.5)
    return model


def compute_log_likelihood(x, y, style, quantile=0.9):
    residual = y - x @ BETA
    if style == "observed":
        return stats.norm.logpdf(residual).sum()
    return -np.mean(residual * (quantile - (residual < 0))) / 0.5


def assert_logp(model, value):
    value += stats.norm.logpdf(BETA).sum()
    np.testing.assert_allclose(compile_logp(model)({"beta": BETA}), value)
    np.testing.assert_allclose(Density(read_measure(model)).evaluate(BETA[None]).logp, value)


@pytest.mark.parametrize("style", ["loss", "data", "observed"])
def test_sites_fuse_and_can_still_be_unlearned(style):
    powers = np.arange(1, 12) / 4
    model = pg.combine([make_site(*data, style) for data in SITES], powers)
    site_logps = powers * [compute_log_likelihood(*data, style) for data in SITES]
    assert len(Density(read_measure(model)).evaluators) <= 2
    assert style != "loss" or len(model.potentials) <= 2
    assert list(pg.describe(model).terms["n"]) == [len(y) for _, y in SITES]
    assert_logp(model, site_logps.sum())
    assert_logp(pg.unlearn(model, "4"), site_logps.sum() - site_logps[4])


def test_set_data_updates_one_of_many_sites():
    model = pg.combine([make_site(*data, "data") for data in SITES])
    pm.set_data({"3::x": 2 * SITES[3][0]}, model=model)
    changed = [(2 * x if index == 3 else x, y) for index, (x, y) in enumerate(SITES)]
    assert_logp(model, sum(compute_log_likelihood(*data, "data") for data in changed))


def test_sites_that_differ_in_a_constant_are_not_fused():
    quantiles = np.resize([0.9, 0.2], len(SITES))
    model = pg.combine([make_site(*data, "loss", q) for data, q in zip(SITES, quantiles)])
    assert_logp(
        model, sum(compute_log_likelihood(*data, "loss", q) for data, q in zip(SITES, quantiles))
    )


def test_rows_that_are_coupled_within_a_site_are_not_fused():
    def make_centred_site(y):
        with pm.Model() as model:
            data = pm.Data("y", y)
            pg.Loss("fit", (data - data.mean() - pm.Normal("beta", shape=2)[0]) ** 2)
        return model

    model = pg.combine([make_centred_site(y) for _, y in SITES[1:4]])
    assert_logp(model, -sum(((y - y.mean() - BETA[0]) ** 2).sum() for _, y in SITES[1:4]))


def test_a_thousand_sites():
    assert_gaussian(pg.nest([make_gibbs_model()] * 1000), 6000 / 3001, 1 / 3001)


def make_site_with_effects(x, y):
    with pm.Model() as model:
        slopes = pm.Normal("slopes", pm.Normal("beta", shape=2), 0.5)
        mean = pm.Deterministic("mean", pm.Normal("shift") + x @ slopes)
        pm.Normal("y", mean, pm.HalfNormal("sd"), observed=y)
    return model


def test_local_variables_are_stacked():
    sites = [*SITES[3:], *((-x, y + 1) for x, y in SITES[3:])]
    model = pg.combine(
        [make_site_with_effects(*data) for data in sites], local=["slopes", "shift", "sd"]
    )
    density = Density(read_measure(model))
    assert len(density.space.blocks) == 4 and len(density.evaluators) == 1

    points = np.random.default_rng(1).normal(size=(1, density.size))
    values = density.space.constrain(points)
    np.testing.assert_allclose(density.space.unconstrain(values), points)
    means = compute_deterministics(density, points, list(density.measure.deterministics))
    total = stats.norm.logpdf(values["beta"]).sum()
    for index, (x, y) in enumerate(sites):
        slopes, shift, sd = (values[f"{index}::{name}"][0] for name in ("slopes", "shift", "sd"))
        np.testing.assert_allclose(means[f"{index}::mean"][0], shift + x @ slopes)
        rows = stats.norm.logpdf(y, shift + x @ slopes, sd)
        np.testing.assert_allclose(
            density.compute_losses(points)[0, density.term_slices[f"{index}::y"]], -rows
        )
        total += rows.sum() + stats.norm.logpdf(slopes, values["beta"], 0.5).sum()
        total += stats.norm.logpdf(shift) + stats.halfnorm.logpdf(sd) + np.log(sd)
    np.testing.assert_allclose(density.evaluate(points).logp, total)


@pytest.mark.parametrize("statistic", [pt.min, pt.max, pt.mean, lambda x: x[0]])
def test_a_statistic_of_one_site_is_not_taken_over_all(statistic):
    # The largest site is constant, so its statistic is the same for every subset of its rows.
    columns = [np.ones(30), *(np.linspace(1, 5 + index, 4) for index in range(8))]

    def make_scaled_site(x):
        with pm.Model() as model:
            x = pt.as_tensor(x)
            pg.Loss("fit", (pm.Normal("beta", shape=2)[0] * x / statistic(x)) ** 2)
        return model

    losses = [
        (BETA[0] * x / evaluate_graphs([statistic(pt.as_tensor(x))])[0]) ** 2 for x in columns
    ]
    assert_logp(pg.combine(list(map(make_scaled_site, columns))), -np.concatenate(losses).sum())


def test_a_density_of_many_separate_arrays_compiles():
    columns = np.random.default_rng(0).normal(size=(33, 12))
    with pm.Model() as model:
        x = pm.Normal("x")
        pg.Loss("y", (x * pt.stack([pt.abs(x - column) for column in columns])).sum(axis=0))
    np.testing.assert_allclose(
        Density(read_measure(model)).compute_losses(np.array([[0.3]]))[0],
        0.3 * np.abs(0.3 - columns).sum(axis=0),
    )
