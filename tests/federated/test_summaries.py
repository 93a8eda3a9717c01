"""Losses that are not quadratic, from PyMC models, against losses written by hand."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.federated.surrogate.variables import align_columns, describe_variables
from pymc_gibbs.measure.reading import read_measure
from tests.federated.federation import (
    aggregate,
    compute_loss,
    estimate_kl,
    simulate_rows,
    summarize,
)
from tests.support import QUIET


def build_quantile_model(X=None, y=None):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 5, shape=3)
        if X is not None:
            pg.Loss("fit", pg.losses.pinball(y, X @ beta, 0.75))
    return model


def test_sites_that_disagree_are_accepted_only_after_another_round():
    sites = {
        "near": simulate_rows(0, 300),
        "close": simulate_rows(1, 300),
        "far": simulate_rows(25, 100),
    }
    first = aggregate(
        [summarize(build_quantile_model(*s), name) for name, s in sites.items()],
        build_quantile_model(),
    )
    assert "far" in first.at_fault
    for attribute in ("model", "idata"):
        with pytest.raises(pg.federated.DistortionError, match=r"'far'.*\.request"):
            getattr(first, attribute)

    models = {name: build_quantile_model(*site) for name, site in sites.items()}
    result = pg.federated.run(models, **QUIET)
    assert result.round > 1
    beta = result.idata.posterior["beta"].values.reshape(-1, 3)[::4]
    residuals = np.concatenate([y - beta @ X.T for X, y in sites.values()], axis=1)
    true_kl = estimate_kl(
        (residuals * (0.75 - (residuals < 0))).sum(axis=1) - compute_loss(result.model, beta)
    )
    assert true_kl < 0.05
    assert true_kl / 2 < result.distortion.value < max(2 * true_kl, 0.005)
    with pytest.raises(pg.federated.DistortionError, match="max_rounds=1") as failure:
        pg.federated.run(models, build_quantile_model(), max_rounds=1, **QUIET)
    assert failure.value.aggregate.request.round.number == 2


def test_an_unknown_scale_is_exact_whatever_the_sites_transform():
    def build_site_model(X, y):
        with pm.Model() as model:
            beta = pm.Normal("beta", 0, 1e7, shape=3)
            pm.Normal("y", X @ beta, pm.Uniform("sigma", 0, 1e7), observed=y)
        return model

    def build_reference(add_sigma):
        with pm.Model() as model:
            pm.Normal("beta", 0, 1e7, shape=3)
            add_sigma()
        return model

    sites = [
        (X + np.array([0, 2000, 0]), 1e4 * y + 1e6)
        for X, y in (simulate_rows(0), simulate_rows(30))
    ]
    messages = [summarize(build_site_model(*data), index) for index, data in enumerate(sites)]
    result = aggregate(messages, build_reference(lambda: pm.Uniform("sigma", 1, 1e6)))
    assert result.distortion.value < 1e-6
    draws = result.request.draws[:200]
    points = np.column_stack([draws[:, :3], special.logit((draws[:, 3] - 1) / (1e6 - 1))])
    true_losses = -sum(
        stats.norm.logpdf(y, draws[:, :3] @ X.T, draws[:, 3:]).sum(axis=1) for X, y in sites
    )
    assert np.ptp(true_losses - compute_loss(result.model, points)) < 1e-4
    with pytest.raises(pg.GibbsError, match=r"'sigma'.*site '0'.*Q ≪ Q_k fails"):
        aggregate(messages, build_reference(lambda: pm.HalfNormal("sigma")))


def test_a_site_s_random_intercept_is_integrated_out():
    def simulate_counts(seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=40)
        return x, rng.poisson(np.exp(0.7 * rng.normal() + 0.3 * x))

    def build_hierarchical_model(x=None, y=None):
        with pm.Model() as model:
            b, mu, tau = pm.Normal("b"), pm.Normal("mu"), pm.HalfNormal("tau")
            if x is not None:
                pm.Poisson("y", pm.math.exp(pm.Normal("u", mu, tau) + b * x), observed=y)
        return model

    def integrate_intercept(b, mu, tau, x, y):
        z = np.linspace(-7, 7, 3001)
        u, exposure = mu + tau * z, np.exp(b * x).sum(axis=1, keepdims=True)
        return -special.logsumexp(y.sum() * u + b * (y @ x) - exposure * np.exp(u) - z * z / 2, 1)

    sites = [simulate_counts(seed) for seed in range(3)]
    # With three groups, the posterior of mu and tau is itself a funnel.
    options = {"local": "u", "lam": 1 / 120, "target_accept": 0.97} | QUIET
    result = pg.federated.run([build_hierarchical_model(*site) for site in sites], **options)
    assert set(result.idata.posterior) == {"b", "mu", "tau"}
    draws = result.request.draws[:500]
    true_losses = sum(integrate_intercept(*draws.T[:, :, None], *site) for site in sites)
    points = np.column_stack([draws[:, :2], np.log(draws[:, 2])])
    assert estimate_kl(true_losses - compute_loss(result.model, points)) < 0.05

    effects = pg.federated.own_effects(
        build_hierarchical_model(*sites[0]), result.request, local="u", **QUIET
    )
    b, mu, tau, u = (
        effects.posterior[name].values.reshape(-1, 1) for name in ("b", "mu", "tau", "u")
    )
    (x, y), grid = sites[0], mu + tau * np.linspace(-7, 7, 3001)
    log_likelihood = y.sum() * grid - np.exp(b * x).sum(axis=1, keepdims=True) * np.exp(grid)
    weights = special.softmax(log_likelihood - ((grid - mu) / tau) ** 2 / 2, axis=1)
    mean = (weights * grid).sum(axis=1, keepdims=True)
    z = (u - mean) / np.sqrt((weights * (grid - mean) ** 2).sum(axis=1, keepdims=True))
    assert abs(z.mean()) < 4 / np.sqrt(1000) and abs(z.std() - 1) < 4 / np.sqrt(2000)

    with pytest.raises(pg.GibbsError, match="power 1 only"):
        aggregate(
            [summarize(build_hierarchical_model(*sites[0]), "a", local="u")],
            build_hierarchical_model(),
            lam=1.0,
        )
    with pytest.raises(pg.GibbsError, match="depends on the local 'tau'"):
        summarize(build_hierarchical_model(*sites[0]), "a", local="tau")


def test_a_simplex_is_exact():
    y = np.repeat([0, 1, 2], [30, 12, 5])
    with pm.Model() as model:
        pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=y)
    message = summarize(model, "a")
    p = np.random.default_rng(0).dirichlet([3, 3, 3], 20)
    posterior_draws = np.random.default_rng(0).dirichlet([31, 13, 6], 200)
    assert np.ptp(message.surrogate(p) + np.log(p) @ [30, 12, 5]) < 1e-5
    assert message.accuracy.estimate_variance(message.surrogate.whiten(posterior_draws)) < 1e-6


PRIORS = {
    "real": lambda: pm.Normal("x", shape=3),
    "positive": lambda: pm.HalfNormal("x", shape=3),
    "untransformed": lambda: pm.HalfNormal("x", shape=3, default_transform=None),
    "unit": lambda: pm.Beta("x", 2, 2, shape=3),
    "simplex": lambda: pm.Dirichlet("x", np.ones(3)),
    "zero-sum": lambda: pm.ZeroSumNormal("x", shape=3),
    "ordered": lambda: pm.Normal("x", [0, 1, 2], transform=pm.distributions.transforms.ordered),
}


def test_supports_are_compared_from_their_descriptions():
    def describe_prior(prior):
        with pm.Model() as model:
            prior()
        return describe_variables(Density(read_measure(model)), ["x"])

    def is_subset(inner, outer):
        try:
            return (
                align_columns(supports[inner], supports[outer], "the reference", "a site")
                is not None
            )
        except pg.GibbsError:
            return False

    supports = {name: describe_prior(prior) for name, prior in PRIORS.items()}
    positive = {"positive", "untransformed", "unit", "simplex"}
    assert {outer: {inner for inner in PRIORS if is_subset(inner, outer)} for outer in PRIORS} == {
        "real": set(PRIORS),
        "positive": positive,
        "untransformed": positive,
        "unit": {"unit", "simplex"},
        "simplex": {"simplex"},
        "zero-sum": {"zero-sum"},
        "ordered": {"ordered"},
    }


def test_the_diagonal_of_a_cholesky_factor_is_positive():
    with pm.Model() as model:
        pm.LKJCholeskyCov("x", n=3, eta=2, sd_dist=pm.HalfNormal.dist(), compute_corr=False)
    [factor] = describe_variables(Density(read_measure(model)), ["x"])
    assert np.flatnonzero(factor.lower == 0).tolist() == [0, 2, 5]
    released = replace(factor, lower=np.full(6, -np.inf))
    assert align_columns([released], [factor], "a request", "a site").tolist() == list(range(6))


def build_event_model(outcomes=None, sd=10):
    with pm.Model() as model:
        logit = pm.Normal("logit", 0, sd) if sd else pm.Flat("logit")
        if outcomes is not None:
            pm.Bernoulli("y", logit_p=logit, observed=outcomes)
    return model


@pytest.mark.parametrize("sd", [100, None])
def test_a_site_with_no_events_and_a_vague_prior_still_counts(sd):
    sites = [build_event_model(np.arange(200) < count, sd) for count in (20, 0)]
    result = pg.federated.run(sites, build_event_model(), **QUIET)
    logit = result.idata.posterior["logit"].values.reshape(-1, 1)
    pooled = 400 * np.logaddexp(0, logit[:, 0]) - 20 * logit[:, 0]
    assert estimate_kl(pooled - compute_loss(result.model, logit)) < 0.05
