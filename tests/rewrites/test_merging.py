import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from tests.support import (
    QUIET,
    Y,
    assert_gaussian,
    assert_moments,
    assert_same_density,
    compile_logp,
    make_gibbs_model,
    make_likelihood_model,
)


def make_model_with_prior(prior, y=Y):
    with pm.Model() as model:
        pg.Loss("fit", (y - prior()) ** 2 / 2)
    return model


def test_a_likelihood_is_tempered_once_and_stays_a_likelihood():
    model = pg.renormalize(pg.renormalize(make_likelihood_model(), 4), 0.125)
    assert len(model.potentials) == 1
    assert_gaussian(model, 1.2, 0.4)
    idata = pg.sample(model, **QUIET)
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    theta = idata.posterior.theta.values[..., None]
    np.testing.assert_allclose(idata.log_likelihood.y, -((Y - theta) ** 2 + np.log(2 * np.pi)) / 2)
    predictive = pm.sample_posterior_predictive(idata, model=model, **QUIET).posterior_predictive
    assert_moments(predictive.y, 1.2, 1.4)


def test_an_impossible_observation_stays_impossible():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Normal("theta", 4), observed=Y)
    assert compile_logp(pg.renormalize(model, 0.5))({"theta": 2.0}) == -np.inf


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda mu: pm.Censored("y", pm.Normal.dist(mu), None, 3, observed=Y),
        lambda mu: pm.Truncated("y", pm.Logistic.dist(mu, 1), 0, observed=Y),
        lambda mu: pm.NormalMixture("y", [0.3, 0.7], mu=pt.stack([mu, -mu]), observed=Y),
        lambda mu: pm.MvNormal("y", mu * np.ones(3), np.eye(3) + 1, observed=np.outer(Y, Y)),
        lambda mu: pm.CustomDist("y", mu, logp=lambda y, mu: -abs(y - mu), observed=Y),
        lambda mu: pm.CustomDist(
            "y", mu, dist=lambda mu, size: pt.exp(pm.Normal.dist(mu, size=size)), observed=Y
        ),
    ],
    ids=["censored", "truncated", "mixture", "multivariate", "custom_logp", "custom_dist"],
)
def test_any_likelihood(likelihood):
    with pm.Model() as model:
        likelihood(pm.HalfNormal("mu", initval=0.7))
    point = {"mu_log__": 0.3}
    prior, rows = model.compile_logp(sum=False, mode="FAST_COMPILE")(point)
    combined = pg.combine([model, model], [0.5, 2])
    np.testing.assert_allclose(compile_logp(combined)(point), prior + 2.5 * rows.sum())
    np.testing.assert_allclose(
        compile_logp(pg.unlearn(combined, "1::y", rows=[1]))(point),
        prior + 2.5 * rows.sum() - 2 * rows[1],
    )
    density = Density(read_measure(combined))
    np.testing.assert_allclose(density.evaluate(np.array([[0.3]])).logp, prior + 2.5 * rows.sum())
    assert combined.initial_point()["mu_log__"] == pytest.approx(np.log(0.7))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_values_belong_to_their_site_and_are_not_tempered():
    model = pg.combine(
        {
            "a": make_likelihood_model([1, np.nan, 2]),
            "b": make_likelihood_model([np.nan, np.nan, 3]),
        },
        [0.5, 0.5],
    )
    assert_moments(pg.sample(model, **QUIET).posterior.theta, 1.2, 0.4)
    assert [rv.name for rv in pg.unlearn(model, "b").free_RVs] == ["theta", "a::y_unobserved"]

    with pm.Model() as joint:
        covariance = pm.HalfNormal("sd") * (np.eye(2) + 1)
        pm.MvNormal("y", np.zeros(2), covariance, observed=np.array([[1, np.nan], [0, 2]]))
    assert_same_density(pg.renormalize(joint), joint)
    with pytest.raises(pg.GibbsError, match=r"'y_observed'.*partly observed"):
        pg.renormalize(joint, 0.5)


def make_hierarchical_site(y):
    with pm.Model(coords={"row": range(len(y))}) as model:
        mu, tau = pm.Normal("mu"), pm.HalfNormal("tau")
        pm.Deterministic("variance", tau**2)
        fitted = pm.Deterministic("fitted", pm.Normal("u", mu, tau) + 0 * y, dims="row")
        pm.Normal("y", fitted, 1, observed=pm.Data("data", y, dims="row"), dims="row")
    return model


def test_local_variables_and_names():
    sites = [Y, Y[:2], -Y, 2 * Y]
    model = pg.combine(
        {"a": make_hierarchical_site(Y), "b": make_hierarchical_site(Y[:2])}, local="u"
    )
    assert set(model.named_vars) == {"mu", "tau", "variance"} | {
        f"{site}::{name}" for site in "ab" for name in ("u", "fitted", "data", "y")
    }
    assert {dim: len(labels) for dim, labels in model.coords.items()} == {"a::row": 3, "b::row": 2}

    # Both combined models have an "a::u", and these are different variables.
    other = pg.combine(
        {"a": make_hierarchical_site(-Y), "b": make_hierarchical_site(2 * Y)}, local="u"
    )
    with pm.Model() as expected:
        mu, tau = pm.Normal("mu"), pm.HalfNormal("tau")
        for name, y in zip(["0::a", "0::b", "1::a", "1::b"], sites):
            pm.Normal(f"{name}::y", pm.Normal(f"{name}::u", mu, tau), 1, observed=y)
    assert_same_density(pg.combine([model, other]), expected)
    assert_same_density(pg.combine(map(freeze_dims_and_data, [model, other])), expected)

    with pytest.raises(pg.GibbsError, match=r"'u' is shared.*local 'mu'"):
        pg.combine([make_hierarchical_site(Y), make_hierarchical_site(Y)], local="mu")
    with pytest.raises(pg.GibbsError, match="'typo'"):
        pg.nest([make_gibbs_model(), make_gibbs_model()], local="typo")


def test_nest_keeps_the_innermost_prior_and_drops_unused_hyperpriors():
    with pm.Model() as outer:
        theta = pm.Normal("theta", pm.Normal("hyper"), 5)
        pm.Normal("y", theta, pm.HalfNormal("noise"), observed=Y)
    with pm.Model() as expected:
        theta = pm.Normal("theta")
        pm.Potential("fit", -((Y - theta) ** 2) / 2)
        pm.Normal("y", theta, pm.HalfNormal("noise"), observed=Y)
    assert_same_density(pg.nest([make_gibbs_model(), outer]), expected)


def test_a_prior_potential_counts_once():
    with make_gibbs_model() as model:
        pm.Potential("shrink", -(model["theta"] ** 2) / 2)
    site = pg.classify(model, reference="shrink")
    assert_gaussian(pg.combine([site, site]), 1.5, 1 / 8)
    assert_gaussian(pg.nest([site, site]), 1.5, 1 / 8)
    with pytest.raises(pg.GibbsError, match="'theta' differs"):
        pg.combine([site, make_gibbs_model()])


def test_a_reference_is_never_tempered():
    model = pg.renormalize(make_likelihood_model([5.0]), 2, reference=make_likelihood_model())
    assert_gaussian(model, 16 / 6, 1 / 6)
    assert_gaussian(pg.renormalize(model, 0), 1.5, 0.25)
    assert pg.describe(model).n == 1


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        (lambda: pm.Normal("t", 0, 2), lambda: pm.Normal("t", 0, tau=0.25), True),
        (lambda: pm.Exponential("t", 2), lambda: pm.Gamma("t", 1, 2), True),
        (lambda: pm.Uniform("t", 0, 1), lambda: pm.Beta("t", 1, 1), True),
        (lambda: pm.Normal("t", pm.Data("m", 1.0)), lambda: pm.Normal("t", 1), True),
        (lambda: pm.Normal("t", 0, 1), lambda: pm.Normal("t", 0, 1.01), False),
        (lambda: pm.Normal("t", 0, 1e4), lambda: pm.Normal("t", 0, 1e5), False),
        (lambda: pm.Uniform("t", 0, 1), lambda: pm.Uniform("t", 0, 2), False),
        (lambda: pm.HalfNormal("t"), lambda: pm.Normal("t"), False),
        (lambda: pm.Multinomial("t", 6, Y / 6), lambda: pm.Multinomial("t", 6, Y[::-1] / 6), False),
        (lambda: pm.Normal("t", pm.Normal("m")), lambda: pm.Normal("t", -pm.Normal("m")), False),
    ],
)
def test_combine_needs_equal_priors(first, second, equal):
    models = [make_model_with_prior(first), make_model_with_prior(second)]
    if equal:
        assert pg.describe(pg.combine(models)).n == 6
    else:
        with pytest.raises(pg.GibbsError, match=r"'t' differs.*reference="):
            pg.combine(models)


@pytest.mark.parametrize(
    ("reference", "site", "covered"),
    [
        (lambda: pm.HalfNormal("t"), lambda: pm.Normal("t"), True),
        (lambda: pm.Uniform("t"), lambda: pm.Beta("t", 2, 2), True),
        (lambda: pm.Normal("t"), lambda: pm.Gumbel("t", 0, 1), True),
        (lambda: pm.Exponential("t", 1), lambda: pm.Uniform("t", 0, pm.HalfNormal("top")), True),
        (lambda: pm.Binomial("t", 5, 0.5), lambda: pm.Poisson("t", 1), True),
        (lambda: pm.Normal("t"), lambda: pm.Logistic("t", 0, 1), True),
        (lambda: pm.Dirichlet("t", Y), lambda: pm.Normal("t", shape=3), False),
        (lambda: pm.Normal("t"), lambda: pm.HalfNormal("t"), False),
        (lambda: pm.Normal("t"), lambda: pm.Uniform("t", -100, 100), False),
        (lambda: pm.Poisson("t", 1), lambda: pm.Binomial("t", 50, 0.5), False),
        (
            lambda: pm.Categorical("t", [0.4, 0.2, 0.4]),
            lambda: pm.Categorical("t", [0.5, 0, 0.5]),
            False,
        ),
    ],
)
def test_the_reference_must_lie_within_each_support(reference, site, covered):
    models = [make_model_with_prior(reference), make_model_with_prior(site)]
    if covered:
        assert [rv.name for rv in pg.nest(models).free_RVs] == ["t"]
    else:
        with pytest.raises(pg.GibbsError, match=r"'t'.*Q ≪ Q_k"):
            pg.combine(models[1:], reference=models[0])


def make_vector_site(labels):
    with pm.Model(coords={"k": labels}) as model:
        pg.Loss("fit", pm.Normal("beta", dims="k") ** 2)
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: pg.combine([make_vector_site(["a", "b"]), make_vector_site(["b", "a"])]),
            "'k'.*another order",
        ),
        (
            lambda: pg.nest(
                [make_gibbs_model(), make_model_with_prior(lambda: pm.Normal("theta", shape=3))]
            ),
            "'theta'.*shapes",
        ),
        (
            lambda: pg.nest(
                [make_gibbs_model(), make_model_with_prior(lambda: pm.Poisson("theta", 1))]
            ),
            "'theta' is discrete",
        ),
        (
            lambda: pg.nest(
                [make_gibbs_model(), make_model_with_prior(lambda: pm.Normal("other"))]
            ),
            "shares none",
        ),
        (lambda: pg.combine([make_gibbs_model(), make_gibbs_model()], [1]), "one power for each"),
        (lambda: pg.combine([make_gibbs_model(), make_gibbs_model()], [1, np.nan]), "power of '1'"),
        (lambda: pg.combine([make_gibbs_model()], [1], lam=1), "both"),
        (lambda: pg.combine([make_gibbs_model(y=1.0)], lam=1), "one number"),
        (lambda: pg.combine([make_gibbs_model(learning_rate=Y)], lam=1), "weights from 1 to 3"),
        (lambda: pg.combine([make_gibbs_model(), make_gibbs_model()], [1, -2]), "improper"),
        (lambda: pg.combine({"a/b": make_gibbs_model()}), "label"),
        (lambda: pg.combine([]), "at least one"),
        (lambda: pg.combine([make_gibbs_model(), None]), "'1' is None"),
        (lambda: pg.nest(make_gibbs_model()), "list"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(pg.GibbsError, match=message):
        call()


def test_dims_models():
    def make_site(x):
        with pm.Model(coords={"k": ["a", "b"], "row": range(len(x))}) as model:
            mean = (pmd.Data("x", x, dims=("row", "k")) * pmd.Normal("beta", dims="k")).sum("k")
            y = pmd.as_xtensor(x.sum(axis=1), dims=("row",))
            pmd.Normal("y", mean, pmd.HalfNormal("sd"), observed=y, dims="row")
        return model

    x = np.random.default_rng(0).normal(size=(9, 2))
    combined = pg.combine([make_site(x[:4]), make_site(x[4:])], [0.5, 0.5])
    with pm.Model() as expected:
        mean, sd = x @ pm.Normal("beta", shape=2), pm.HalfNormal("sd")
        pm.Potential("fit", 0.5 * pm.logp(pm.Normal.dist(mean, sd), x.sum(axis=1)))
    assert_same_density(combined, expected)
    assert_same_density(pg.unlearn(make_site(x), "y", rows=[7, 8]), make_site(x[:7]))


def test_a_process_basis_must_be_the_same_at_each_site():
    def make_site(x):
        with pm.Model() as model:
            process = pm.gp.HSGP(m=[4], L=[20.0], cov_func=pm.gp.cov.ExpQuad(1, ls=2))
            pm.Normal("y", process.prior("f", X=pm.Data("x", x[:, None])), observed=np.sin(x))
        return model

    first, second = np.array([0.0, 2, 10]), np.array([0.0, 5, 6, 10])
    assert_same_density(
        pg.combine([make_site(first), make_site(second)]), make_site(np.append(first, second))
    )
    with pytest.raises(pg.GibbsError, match="basis of the process 'f'"):
        pg.combine([make_site(first), make_site(second + 1)])
