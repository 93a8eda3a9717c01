"""The numerical methods alone, on densities with closed forms."""

import arviz as az
import numpy as np
import pytest
from scipy import signal, special, stats

from pymc_gibbs.numerics import bridge
from pymc_gibbs.numerics.mbar import build_estimator
from pymc_gibbs.numerics.mixing import compute_rhat_and_ess
from pymc_gibbs.numerics.moves import Population
from pymc_gibbs.numerics.replicates import BLOCKS, to_estimate
from pymc_gibbs.numerics.target import Evaluation, Geometry
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.numerics.weights import find_largest_step, smooth_log_weights
from tests.support import SEED, assert_close


def make_continuous_geometry(size):
    false_mask, upper_bounds = np.zeros(size, bool), np.full(size, np.inf)
    return Geometry(false_mask, false_mask, false_mask, -upper_bounds, upper_bounds)


def make_log_gamma_target(shapes):
    """Return the unnormalized density of the logs of independent gammas with these `shapes`."""

    def evaluate_target(points, alpha=1.0, *, gradient=True):
        logp = (shapes * points - np.exp(points)).sum(axis=1)
        gradients = shapes - np.exp(points)
        return Evaluation(logp, logp.copy(), 0 * logp, gradients if gradient else gradients[:, :0])

    return evaluate_target


@pytest.mark.parametrize(
    ("shapes", "has_discontinuities"), [([50, 80], False), ([0.7, 2, 1], False), ([0.7, 2], True)]
)
def test_moves_converge_from_a_biased_start(shapes, has_discontinuities):
    rng, shapes = np.random.default_rng(SEED), np.array(shapes, float)
    start = special.digamma(shapes) + rng.normal(0.5, 1.3, (4000, len(shapes))) / np.sqrt(shapes)
    population = Population(
        make_log_gamma_target(shapes),
        make_continuous_geometry(len(shapes)),
        start,
        rng,
        has_discontinuities=has_discontinuities,
    )
    for _ in range(6):
        population.burn_in()
    for shape, draws in zip(shapes, population.points.T):
        assert stats.kstest(draws, stats.loggamma(shape).cdf).pvalue > 1e-3


def test_bridge_sampling_estimates_the_log_normalizer():
    rng, shapes = np.random.default_rng(SEED), np.array([0.8, 3.0, 20.0])
    points = np.log(rng.gamma(shapes, size=(4000, 3)))
    estimate = to_estimate(
        bridge.estimate_log_normalizer(
            make_log_gamma_target(shapes), make_continuous_geometry(3), 1.0, points, rng
        )
    )
    assert_close(estimate, special.gammaln(shapes).sum(), within=0.02)


def test_bridge_proposals_are_independent_of_draws_with_the_same_seed():
    points, batches = np.random.default_rng(SEED).normal(4, 0.14, (4000, 1)), []

    def evaluate_target(batch, *args, **kwargs):
        batches.append(batch)
        return make_log_gamma_target(np.array([55.0]))(batch, *args, **kwargs)

    bridge.estimate_log_normalizer(
        evaluate_target, make_continuous_geometry(1), 1.0, points, np.random.default_rng(SEED)
    )
    (proposals,) = (batch for batch in batches if len(batch) == len(points))
    assert abs(np.corrcoef(proposals.T, points.T)[0, 1]) < 4 / np.sqrt(len(points))


def test_mbar_interpolates_between_stages():
    """For the loss x²/2 under a standard normal, K = -log(1 + α)/2."""
    rng, stages = np.random.default_rng(SEED), []
    for alpha in (0.0, 3.0, 15.0, 60.0):
        x = rng.normal(0, (1 + alpha) ** -0.5, 4000)
        stages.append(Stage(alpha, x[:, None], x**2 / 2, stats.norm.logpdf(x)))
    estimator = build_estimator(stages, {0.0: np.zeros(BLOCKS + 1)})
    for alpha in (1.0, 8.0, 60.0):
        statistics = estimator.compute_statistics(alpha)
        assert_close(to_estimate(statistics["log_partition"]), -np.log1p(alpha) / 2, within=0.03)
        assert_close(to_estimate(statistics["mean"]), 0.5 / (1 + alpha), within=0.02 / (1 + alpha))


def test_rhat_and_ess_match_arviz():
    rng = np.random.default_rng(0)
    draws = np.array(
        [signal.lfilter([1], [1, -rho], rng.normal(size=(4, 1000))) for rho in (0, 0.5, 0.9)]
    )
    draws[1, 0] += 0.5
    draws[2] = np.round(draws[2])
    posterior = az.from_dict({"posterior": {"x": np.moveaxis(draws, 0, -1)}})
    rhat, ess = compute_rhat_and_ess(draws)
    np.testing.assert_allclose(rhat, az.rhat(posterior)["x"], rtol=1e-6)
    np.testing.assert_allclose(ess, az.ess(posterior)["x"], rtol=0.03)


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.0])
def test_smoothing_finds_the_shape_of_a_pareto_tail(shape):
    rng = np.random.default_rng(SEED)
    estimates = [smooth_log_weights(shape * rng.exponential(size=20_000))[1] for _ in range(30)]
    assert abs(np.mean(estimates) - shape) < 4 * stats.sem(estimates) + 0.01


def test_a_step_among_subnormal_losses():
    assert find_largest_step(np.r_[np.zeros(2), np.full(98, 5e-324)], 1, 0.5) == np.inf
