"""Hierarchical posteriors, against quadrature on a grid of the global variables."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gibbs as pg
from tests.support import QUIET, SEED, assert_mean

SCALES = np.linspace(1e-4, 5, 1200)
MEANS = np.linspace(-5, 5, 161)


def assert_tail_quantiles(draws, grid, log_densities):
    """Check the probability that the exact distribution gives to the draws' tail quantiles."""
    cumulative = np.cumsum(special.softmax(log_densities)) - special.softmax(log_densities) / 2
    ess = float(az.ess(draws.to_numpy(), method="tail", prob=(0.025, 0.975)))
    for probability in (0.025, 0.5, 0.975):
        actual = np.interp(np.quantile(draws, probability), grid, cumulative)
        assert abs(actual - probability) < 4 * np.sqrt(probability * (1 - probability) / ess)


def sample_marginalized(model):
    posterior = pg.sample(model, **QUIET).posterior
    assert posterior.attrs["method"] == "marginalized"
    return posterior


def declare_effects(group_count, is_centred):
    mean, scale = pm.Normal("mean"), pm.HalfNormal("scale")
    if is_centred:
        return pm.Normal("effects", mean, scale, shape=group_count)
    return pm.Deterministic("effects", mean + scale * pm.Normal("z", shape=group_count))


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize(
    ("sizes", "true_scale"),
    [([5] * 8, 0.5), ([10] * 40, 0.0), ([3000] + [3] * 30, 0.7)],
    ids=["8 groups", "scale near zero", "one huge group"],
)
def test_gaussian_effects(sizes, true_scale, is_centred):
    rng, groups = np.random.default_rng(SEED), np.repeat(np.arange(len(sizes)), sizes)
    groups = rng.permutation(groups)
    y = rng.normal(rng.normal(0.5, true_scale, len(sizes))[groups])
    with pm.Model() as model:
        pm.Normal("y", declare_effects(len(sizes), is_centred)[groups], observed=y)
    posterior = sample_marginalized(model)

    averages, variances = np.bincount(groups, y) / sizes, SCALES[:, None] ** 2 + 1 / np.array(sizes)
    precision = 1 + (1 / variances).sum(axis=1)
    mean = (averages / variances).sum(axis=1) / precision
    quadratic = (averages**2 / variances).sum(axis=1) - precision * mean**2
    log_densities = -(SCALES**2 + quadratic + np.log(variances).sum(axis=1) + np.log(precision)) / 2
    assert_tail_quantiles(posterior["scale"], SCALES, log_densities)
    shrinkage = SCALES**2 / variances[:, 1]
    effect = shrinkage * averages[1] + (1 - shrinkage) * mean
    variance = shrinkage / sizes[1] + (1 - shrinkage) ** 2 / precision
    weights = special.softmax(log_densities)
    assert_mean(posterior["effects"][..., 1], weights @ effect)
    assert_mean(posterior["effects"][..., 1] ** 2, weights @ (effect**2 + variance))


@pytest.mark.parametrize("degrees", [np.inf, 4], ids=["normal", "heavy tails"])
def test_two_binary_rows_per_group(degrees):
    counts = np.array([70, 60, 90])  # The groups with 0, 1 and 2 events.
    y = np.repeat([[0, 0], [0, 1], [1, 1]], counts, axis=0)
    with pm.Model() as model:
        mean, scale = pm.Normal("mean"), pm.HalfNormal("scale")
        z = (
            pm.Normal("z", shape=len(y))
            if np.isinf(degrees)
            else pm.StudentT("z", degrees, shape=len(y))
        )
        pm.Bernoulli("y", logit_p=(mean + scale * z)[:, None], observed=y)
    posterior = sample_marginalized(model)

    nodes, scales, means = np.sinh(np.linspace(-6, 6, 241)), SCALES[::4], MEANS / 4
    weights = special.softmax(stats.t.logpdf(nodes, degrees) + np.log1p(nodes**2) / 2)
    p = special.expit(means[:, None, None] + scales[:, None] * nodes)
    likelihoods = np.array([(1 - p) ** 2, p * (1 - p), p**2])
    log_densities = np.tensordot(counts, np.log(likelihoods @ weights), 1)
    log_densities -= (means[:, None] ** 2 + scales**2) / 2
    assert_tail_quantiles(posterior["scale"], scales, special.logsumexp(log_densities, axis=0))
    assert_tail_quantiles(posterior["mean"], means, special.logsumexp(log_densities, axis=1))
    tail_probabilities = likelihoods[2] @ (weights * (nodes > 2)) / (likelihoods[2] @ weights)
    threshold = (nodes[nodes > 2][0] + nodes[nodes < 2][-1]) / 2
    expected = (special.softmax(log_densities) * tail_probabilities).sum()
    assert_mean((posterior["z"][..., -90:] > threshold).mean("z_dim_0"), expected)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_correlated_slopes(size):
    rng, groups = np.random.default_rng(SEED), np.repeat(np.arange(20), 6)
    x, covariance = rng.normal(size=(120, size)), (np.eye(size) + 1) / 2
    y = rng.normal((x * rng.multivariate_normal(np.zeros(size), covariance, 20)[groups]).sum(1))
    with pm.Model() as model:
        root = pm.HalfNormal("scale") * np.linalg.cholesky(covariance)
        effects = pm.MvNormal("effects", np.zeros(size), chol=root, shape=(20, size))
        pm.Normal("y", (x * effects[groups]).sum(axis=1), observed=y)
    values, vectors = np.linalg.eigh(x @ covariance @ x.T * np.equal.outer(groups, groups))
    variances = 1 + SCALES[:, None] ** 2 * values
    log_densities = -(SCALES**2 + (np.log(variances) + (y @ vectors) ** 2 / variances).sum(1)) / 2
    assert_tail_quantiles(sample_marginalized(model)["scale"], SCALES, log_densities)


def test_transformed_effects_and_blocks_of_unequal_size():
    """Counts with a gamma effect each are negative binomial. The offsets pair up with the first."""
    y = np.tile([0, 1, 0, 7], 15)
    with pm.Model() as model:
        effects = pm.Gamma("effects", 2, 2, shape=60)
        pm.Poisson("y", pm.HalfNormal("scale") * effects, observed=y)
        offsets = pm.Normal("offsets", effects[:10], shape=10)
        pm.Deterministic("noise", offsets - effects[:10])
    posterior = sample_marginalized(model)
    log_densities = stats.nbinom.logpmf(y[:, None], 2, 2 / (2 + SCALES)).sum(axis=0) - SCALES**2 / 2
    assert_tail_quantiles(posterior["scale"], SCALES, log_densities)
    assert_mean((posterior["noise"] ** 2).mean("noise_dim_0"), 1)


def test_crossed_effects_are_left_to_nuts():
    y = np.random.default_rng(SEED).normal(size=(12, 10))
    with pm.Model() as model:
        rows = pm.HalfNormal("row_scale", 0.3) * pm.Normal("rows", shape=(12, 1))
        pm.Normal(
            "y", rows + pm.HalfNormal("scale", 0.3) * pm.Normal("columns", shape=10), observed=y
        )
    posterior = pg.sample(model, compute_convergence_checks=False, **QUIET).posterior
    assert posterior.attrs["method"] == "nuts"
