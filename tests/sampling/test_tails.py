"""Tail quantiles of the independence sampler on large data, against quadrature."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_gibbs as pg
from tests.support import MIN_ESS, QUIET, assert_mean

ROW_COUNT = 30_000
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=ROW_COUNT)
NOISE = (NOISE - NOISE.mean()) / NOISE.std()


def make_no_events_case():
    in_first_group = np.arange(ROW_COUNT) < 200
    with pm.Model() as model:
        score = pt.switch(in_first_group, pm.Normal("x", 0, 10), pm.Normal("others", 0, 10))
        pg.Loss("fit", pg.losses.logistic((NOISE > 1) & ~in_first_group, score))
    x = np.linspace(-60, 5, 20_001)
    return model, x, stats.norm.logpdf(x, 0, 10) - 200 * np.logaddexp(0, x)


def make_prior_only_case():
    with pm.Model() as model:
        pm.StudentT("x", 1.5)
        pm.Normal("y", pm.Normal("mean"), observed=NOISE)
    x = np.sinh(np.linspace(-14, 14, 40_001))
    return model, x, stats.t.logpdf(x, 1.5)


def make_near_zero_variance_case():
    with pm.Model() as model:
        pm.Normal("y", 0, pt.sqrt(1 + pm.HalfNormal("x") ** 2), observed=NOISE)
    x = np.linspace(0, 0.5, 20_001)
    return model, x, stats.norm.logpdf(x) - ROW_COUNT / 2 * (np.log1p(x**2) + 1 / (1 + x**2))


def make_skewed_scale_case():
    in_first_group = np.arange(ROW_COUNT) < 3
    with pm.Model() as model:
        scale = pt.switch(in_first_group, pm.HalfCauchy("x", 5), pm.HalfNormal("others"))
        pm.Normal("y", 0, scale, observed=NOISE)
    x = np.geomspace(1e-3, 1e4, 20_001)
    return model, x, stats.cauchy.logpdf(x, 0, 5) + stats.norm.logpdf(NOISE[:3, None], 0, x).sum(0)


def make_boundary_case():
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.squared(NOISE - 0.005, pm.Uniform("x")) / 2)
    x = np.linspace(0, 0.05, 20_001)
    return model, x, -ROW_COUNT / 2 * (x + 0.005) ** 2


def make_bimodal_case():
    """The second mode has a tenth of the mass."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0.55, 1) ** 2, observed=NOISE + 4)
    x = np.linspace(-2.1, 2.1, 200_001)
    return model, x, stats.norm.logpdf(x, 0.55) - ROW_COUNT / 2 * (x**2 - 4) ** 2


def assert_quantiles(draws, x, logp):
    mass = special.softmax(logp + np.log(np.gradient(x)))
    for probability in (0.025, 0.5, 0.975):
        is_below = (draws < np.interp(probability, np.cumsum(mass), x)).astype(float)
        # The variance is the true one. That of the draws is too small whenever their mean is.
        ess = az.ess(is_below.to_dataset(name="x"), method="mean")["x"]
        error = np.sqrt(probability * (1 - probability) / ess)
        assert (ess > MIN_ESS).all()
        assert (abs(is_below.mean(("chain", "draw")) - probability) < 4 * error).all()


@pytest.mark.filterwarnings("ignore::pymc_gibbs.errors.ConvergenceWarning")
@pytest.mark.parametrize(
    "make_case",
    [
        make_no_events_case,
        make_prior_only_case,
        make_near_zero_variance_case,
        make_skewed_scale_case,
        make_boundary_case,
        make_bimodal_case,
    ],
)
def test_quantiles(make_case):
    model, x, logp = make_case()
    draws = pg.sample(model, **QUIET).posterior["x"]
    assert az.ess(draws.to_dataset(), method="tail", prob=(0.025, 0.975))["x"] > 500
    assert_quantiles(draws, x, logp)


@pytest.mark.parametrize("subset_index", range(6))
def test_a_quantile_with_few_rows_beyond_it_keeps_its_tail_without_nuts(subset_index):
    y = NOISE[60 * subset_index :][:60]
    with pm.Model() as model:
        quantiles = pm.Normal("x", 0, 10, shape=4)[np.repeat(np.arange(4), 60)]
        pg.Loss("fit", pg.losses.pinball(np.tile(y, 4), quantiles, 0.9))
    posterior = pg.sample(model, **QUIET).posterior
    assert posterior.attrs["method"] == "independent"
    x = np.linspace(-2, 8, 20_001)
    loss = np.maximum(0.9 * (y[:, None] - x), 0.1 * (x - y[:, None])).sum(axis=0)
    assert_quantiles(posterior["x"], x, stats.norm.logpdf(x, 0, 10) - loss)


def make_regular_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0, 3), pm.HalfNormal("sd"), observed=NOISE[:500])
    return model


def test_sample_stats_follow_arviz_conventions():
    model = make_regular_model()
    idata = pg.sample(model, **QUIET)
    statistics, first_draw = idata.sample_stats, idata.posterior.isel(chain=0, draw=0)
    point = {"x": first_draw["x"].values, "sd_log__": np.log(first_draw["sd"].values)}
    assert statistics["lp"][0, 0] == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(point))
    accepted = idata.posterior["x"].diff("draw") != 0
    assert_mean(accepted, float(statistics["acceptance_rate"].mean()))
    assert not statistics["diverging"].any()


@pytest.mark.parametrize(
    ("options", "method"),
    [({}, "independent"), ({"method": "nuts"}, "nuts"), ({"target_accept": 0.9}, "nuts")],
)
def test_the_selected_method_is_recorded(options, method):
    assert pg.sample(make_regular_model(), **options, **QUIET).posterior.attrs["method"] == method


@pytest.mark.filterwarnings("ignore::pymc_gibbs.errors.ConvergenceWarning")
def test_a_funnel_is_integrated_out():
    with pm.Model() as model:
        effects = pm.HalfNormal("tau") * pm.Normal("z", shape=8)
        pm.Normal("y", effects, 0.3, observed=NOISE[:8])
    assert pg.sample(model, **QUIET).posterior.attrs["method"] == "marginalized"


def test_a_black_box_loss_converges():
    black_box_op = pytensor.wrap_py([pt.dvector], [pt.dscalar])(
        lambda v: np.array(np.abs(v - [1, -2]).sum())
    )
    with pm.Model() as model:
        pg.Loss("fit", 3 * black_box_op(pm.Flat("x", shape=2)))
    posterior = pg.sample(model, **QUIET).posterior
    assert posterior.attrs["convergence"] == "All checks passed."
    assert_mean(posterior["x"], [1, -2])
    assert_mean(abs(posterior["x"] - [1, -2]), 1 / 3)


def test_a_classifier_under_the_zero_one_loss_converges():
    x = np.column_stack([np.ones(400), RNG.normal(size=(400, 4))])
    labels = x @ [0.5, 1, -1, 2, 0] + NOISE[:400] > 0
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=5)
        pg.Loss("fit", pt.neq(x @ beta > 0, labels))
    posterior = pg.sample(model, **QUIET).posterior
    assert posterior.attrs["convergence"] == "All checks passed."
    # The loss does not depend on the norm of `beta`, which therefore has its prior distribution.
    assert_mean((posterior["beta"] ** 2).sum("beta_dim_0"), 5)
