import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg
from tests.support import (
    QUIET,
    Y,
    assert_gaussian,
    assert_mean,
    assert_moments,
    assert_same_density,
    compile_logp,
    make_gibbs_model,
)

REFERENCES = {
    "normal": (pm.Normal, {"mu": 1, "sigma": 2}),
    "batched": (pm.HalfNormal, {"sigma": [1, 2], "shape": (3, 2)}),
    "beta": (pm.Beta, {"alpha": 2, "beta": 3}),
    "uniform": (pm.Uniform, {"lower": -1, "upper": 3, "shape": 2}),
    "dirichlet": (pm.Dirichlet, {"a": np.ones((2, 3))}),
    "zero_sum": (pm.ZeroSumNormal, {"shape": 4}),
    "mv_normal": (pm.MvNormal, {"mu": np.zeros(2), "cov": np.eye(2) + 0.5}),
    "lkj": (pm.LKJCorr, {"n": 3, "eta": 2}),
    "flat": (pm.Flat, {}),
    "half_flat": (pm.HalfFlat, {"shape": 2}),
    "poisson": (pm.Poisson, {"mu": 3}),
    "categorical": (pm.Categorical, {"p": [0.2, 0.3, 0.5]}),
    "von_mises": (pm.VonMises, {"mu": 0, "kappa": 2}),
    "truncated": (pm.Truncated, {"dist": pm.Gamma.dist(2, 1), "lower": 1, "upper": 4}),
    "mixture": (pm.NormalMixture, {"w": [0.3, 0.7], "mu": [-1, 1], "sigma": 1}),
    "walk": (pm.GaussianRandomWalk, {"init_dist": pm.Normal.dist(), "steps": 3}),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_density_is_reference_plus_potential(name):
    family, parameters = REFERENCES[name]
    with pm.Model() as model:
        pg.Gibbs("x", family.dist(**parameters), lambda x: (x - 0.3) ** 2, lam=0.7)
    with pm.Model() as expected:
        pm.Potential("loss", -((family("x", **parameters) - 0.3) ** 2).mean() / 0.7)
    assert_same_density(model, expected)
    assert_same_density(pg.renormalize(model), expected)


def test_a_transform_applies_to_a_nested_reference():
    ordered = {"transform": pm.distributions.transforms.ordered, "initval": [1.0, 2.0]}
    with pm.Model() as model:
        inner = pg.Gibbs.dist(pm.Gamma.dist(2, 1, shape=2), lambda x: x, learning_rate=2)
        pg.Gibbs("x", inner, lambda x: x**2, **ordered)
    with pm.Model() as expected:
        x = pm.Gamma("x", 2, 1, shape=2, **ordered)
        pm.Potential("loss", -2 * x - x**2)
    assert_same_density(model, expected)
    assert_same_density(pg.renormalize(model), expected)


def test_dims_resize_the_reference_and_print():
    with pm.Model(coords={"k": ["a", "b", "c"]}) as model:
        pg.Gibbs("x", pm.Normal.dist(0, 2), lambda x: (x - Y) ** 2, dims="k")
    assert model.initial_point()["x"].shape == (3,)
    assert model.str_repr() == "x ~ Gibbs[Normal](0, 2)"
    assert r"\operatorname{Gibbs}" in model.str_repr(formatting="latex")


def test_set_data_gives_the_conditional_measure():
    with pm.Model() as model:
        y, lam = pm.Data("y", Y), pm.Data("lam", 1 / 3)
        pg.Gibbs("theta", pm.Normal.dist(), lambda theta: (y - theta) ** 2 / 2, lam=lam)
    copy = pg.renormalize(model, 2)
    pm.set_data({"y": [4.0, 6.0], "lam": 0.5}, model=model)
    assert_gaussian(model, 10 / 3, 1 / 3)
    assert_gaussian(copy, 12 / 7, 1 / 7)
    pm.set_data({"y": [7.0]}, model=copy)
    assert_gaussian(copy, 6, 1 / 7)
    assert_gaussian(cloudpickle.loads(cloudpickle.dumps(model)), 10 / 3, 1 / 3)


def test_forward_draws_raise_an_error_that_names_pm_sample():
    model = make_gibbs_model()
    with pytest.raises(pg.GibbsError, match=r"pm\.sample"):
        pm.sample_prior_predictive(2, model=model)
    with pytest.raises(pg.GibbsError, match=r"pm\.sample"):
        pm.draw(make_gibbs_model(reference=pm.Flat.dist())["theta"], mode="FAST_COMPILE")


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImplicitFreezeWarning")
def test_predictive_sampling_keeps_the_draws_after_set_data():
    with pm.Model():
        x = pm.Data("x", Y)
        slope = pg.Gibbs("slope", pm.Normal.dist(), lambda slope: (2 * x - slope * x) ** 2)
        pm.Deterministic("line", slope * x)
        idata = pg.sample(**QUIET)
        pm.set_data({"x": [10.0]})
        lines = pm.sample_posterior_predictive(idata, var_names=["line"], **QUIET)
    np.testing.assert_allclose(lines.posterior_predictive.line[..., 0], 10 * idata.posterior.slope)


@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "nutpie"},
        {"nuts_sampler": "pymc", "cores": 2, "mp_ctx": "spawn"},
        {"nuts_sampler": "numpyro", "nuts": {"chain_method": "vectorized"}},
    ],
    ids=lambda options: options["nuts_sampler"],
)
def test_every_sampler(options):
    with pm.Model() as model:
        rate = pg.Gibbs("rate", pm.Gamma.dist(3, 1), lambda rate: rate)
        pg.Loss("more", 2 * rate)
    idata = pm.sample(model=model, chains=2, tune=300, **options, **QUIET)
    assert_moments(idata.posterior.rate, 3 / 4, 3 / 16)


@pytest.mark.parametrize("sample", [pg.sample, pm.sample])
def test_a_table_of_losses(sample):
    table, prior = np.array([0.2, 0.5, 2.0]), np.array([0.2, 0.3, 0.5])
    with pm.Model() as model:
        pg.Gibbs("k", pm.Categorical.dist(prior), lambda k: pt.as_tensor(table)[k])
    idata = sample(model=model, chains=2, cores=1, draws=2000, **QUIET)
    assert_mean(idata.posterior.k == 2, (prior * np.exp(-table))[2] / (prior @ np.exp(-table)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": 0}, "lam of 'theta' is zero"),
        ({"lam": np.nan}, "lam of 'theta' must be finite"),
        ({"lam": "hot"}, "numeric"),
        ({"lam": [1, 2, 3]}, "learning_rate"),
        ({"lam": pm.HalfNormal.dist()}, "random"),
        ({"lam": 1, "learning_rate": 1}, "both"),
        ({"learning_rate": [1, 2]}, r"\(2,\).*\(3,\)"),
        ({"learning_rate": np.ones((3, 1))}, "one for each row"),
        ({"learning_rate": -1}, "improper.*'theta'"),
        ({"observed": 1.0}, "cannot be observed"),
        ({"y": [1, np.nan, np.nan]}, "'theta'.*rows 1, 2"),
        ({"reference": 1.0}, r"\.dist\(\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(pg.GibbsError, match=message):
        make_gibbs_model(**options)


def test_random_parents_are_refused_and_nothing_is_added():
    with pm.Model() as model:
        mu = pm.Normal("mu")
        for reference, loss in [(pm.Normal.dist(mu), abs), (pm.Normal.dist(), lambda x: x * mu)]:
            with pytest.raises(pg.GibbsError, match=r"'x'.*'mu'.*pg\.Loss"):
                pg.Gibbs("x", reference, loss)
        with pytest.raises(pg.GibbsError, match="random"):
            pg.Loss("fit", mu**2, lam=pt.exp(mu))
        with pytest.raises(pg.GibbsError, match="not normalized"):
            pm.Mixture("x", [0.5, 0.5], [pg.Gibbs.dist(pm.Normal.dist(), abs), pm.Normal.dist()])
    assert list(model.named_vars) == ["mu"]


def test_a_stochastic_loss_is_refused():
    with pm.Model(), pytest.raises(pg.GibbsError, match="'x' is random"):
        pg.Gibbs("x", pm.Normal.dist(), lambda x: (x - pm.Normal.dist()) ** 2)


def test_a_zero_lam_set_later_is_refused():
    with pm.Model() as model:
        pg.Loss("fit", pm.Normal("theta") ** 2, lam=pm.Data("lam", 1.0))
        pm.set_data({"lam": 0.0})
    with pytest.raises(pg.GibbsError, match="'fit'"):
        pg.sample(model)


def test_a_zero_learning_rate_masks_an_infinite_row():
    with pm.Model() as model:
        pg.Loss("fit", (np.array([1, np.inf]) - pm.Normal("theta")) ** 2 / 2, learning_rate=[1, 0])
    assert_gaussian(model, 0.5, 0.5)
    assert np.isfinite(compile_logp(pg.renormalize(model, 2))({"theta": 0.0}))
