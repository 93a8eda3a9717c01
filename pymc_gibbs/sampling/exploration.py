"""An importance sample that is much wider than a posterior's draws, to find mass that they miss."""

import numpy as np
from scipy.special import logsumexp

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.marginal import Marginal
from pymc_gibbs.density.reference import draw_from_reference, is_normalized
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.weights import WeightedPoints

# The sample size is this many elements of points × rows, within these limits.
BUDGET, MIN_POINTS, MAX_POINTS = 500_000, 128, 1024
# Forward draws are made one at a time.
MAX_REFERENCE_DRAWS = 128
# The Gaussian is widened by each of these factors. They are closest where its own tails lie.
SCALES = 1.2 * np.exp(9 * np.linspace(0, 1, 64) ** 2)


def explore_density(
    density: Density, gaussian: Gaussian, alpha: float, rng: np.random.Generator
) -> WeightedPoints:
    """Apply `explore_target` to a density, with draws of its reference if it has forward draws."""
    count = min(_count_repeats(density.cost) // 2 * len(SCALES), MAX_REFERENCE_DRAWS)
    reference = np.empty((0, density.size))
    if is_normalized(density.space):
        reference = draw_from_reference(density.space, count, rng)
    return explore_target(density, gaussian, reference, alpha, rng)


def _count_repeats(cost: int) -> int:
    return int(np.clip(BUDGET // cost, MIN_POINTS, MAX_POINTS)) // len(SCALES)


def explore_target(
    density: Density | Marginal,
    gaussian: Gaussian,
    reference: np.ndarray,
    alpha: float,
    rng: np.random.Generator,
) -> WeightedPoints:
    """Weight draws of the `reference` and of widened copies of `gaussian` by the density.

    The sum of the weights in a region estimates its mass without bias. Reference draws find what
    the loss does not exclude, as under weak data or a bounded loss. The copies find heavy tails.
    """
    reference_count = len(reference)
    repeats = _count_repeats(density.cost) - reference_count // len(SCALES)
    scales = np.repeat(SCALES, repeats)[:, None]
    points = gaussian.mean + scales * (gaussian.draw(len(scales), rng) - gaussian.mean)
    points = np.concatenate([points, reference])
    # An angle beyond one turn would count its density again.
    is_valid = np.isfinite(points).all(axis=1)
    points[len(scales) :] = gaussian.mean + density.geometry.wrap_angles(
        points[len(scales) :] - gaussian.mean
    )
    points = points[is_valid & ~density.geometry.is_outside_period(points - gaussian.mean)]

    state = density.evaluate(points, alpha, gradient=False)
    squares = np.square(gaussian.whiten(points)).sum(axis=1, keepdims=True)
    log_counts = logsumexp(-squares / SCALES**2 / 2 - density.size * np.log(SCALES), axis=1)
    log_counts += np.log(repeats) - gaussian.log_volume
    if reference_count:
        log_counts = np.logaddexp(log_counts, np.log(reference_count) + state.log_reference)
    is_finite = np.isfinite(state.logp - log_counts)
    return WeightedPoints(
        points[is_finite], state.logp[is_finite], (state.logp - log_counts)[is_finite]
    )
