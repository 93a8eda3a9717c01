"""Measuring the error of a `Marginal`: the noise of its rule, and mass that no node reaches."""

from dataclasses import replace

import numpy as np

from pymc_gibbs.density.marginal import COLD_STEPS, Marginal
from pymc_gibbs.numerics.block_fit import BlockGaussians
from pymc_gibbs.numerics.cubature import list_rules
from pymc_gibbs.numerics.modes import NEGLIGIBLE_MASS

# The noise is measured from this many independent integrals at each point.
REPLICATES = 4
# A variance below this is rounding error, so the blocks are Gaussian and one node is exact.
EXACT_VARIANCE = 1e-10
# In standard deviations of a block's fit. A run's nodes often reach the first distance. The
# density is scanned at the others.
REACH, SCAN_DISTANCES = 20.0, np.geomspace(20, 2e4, 8)
# A second maximum is a separate mode if it lies this many standard deviations from the first.
MIN_MODE_DISTANCE = 4.0


def choose_rule(
    marginal: Marginal, points: np.ndarray, rng: np.random.Generator, max_variance: float
) -> np.ndarray:
    """Set the cheapest rule whose log integrals at `points` have a total variance below a limit.

    If none has, the most accurate is set. Return the variance of each block under that rule.
    """
    for rule in list_rules(marginal.rule.size):
        marginal.rule = rule
        losses = marginal.compute_losses(np.repeat(points, REPLICATES, axis=0), rng)
        losses = losses[:, : marginal.block_count].reshape(len(points), REPLICATES, -1)
        with np.errstate(invalid="ignore"):
            is_finite = np.isfinite(losses).all(axis=(1, 2))
            variances = losses[is_finite].var(axis=1, ddof=1).sum(axis=0) / is_finite.sum()
        # With one node the weights are unbounded, so a small sample understates their variance.
        if variances.sum() < (max_variance if rule.count > 1 else EXACT_VARIANCE * len(variances)):
            break
    marginal.set_rule(rule)
    return variances


def has_unreached_mass(marginal: Marginal, points: np.ndarray) -> bool:
    """Return whether, given one of `points`, a block has a very heavy tail or a second mode."""
    with np.errstate(all="ignore"):
        return bool(marginal.map_chunks(lambda x, _: _check_chunk(marginal, x), points).any())


def _check_chunk(marginal: Marginal, points: np.ndarray) -> np.ndarray:
    fit, is_converged = marginal.fit_blocks(points)
    size, block_count = fit.mean.shape[1:]

    def compute_energies(nodes: np.ndarray) -> np.ndarray:
        return np.fmin(marginal.compute_energies(points, nodes)[..., :block_count], np.inf)

    lowest, tail_mass = compute_energies(fit.mean[:, None]), np.zeros(is_converged.shape)
    widths = SCAN_DISTANCES * np.log(SCAN_DISTANCES[1] / REACH) / np.sqrt(2 * np.pi)
    widths[0] /= 2
    for direction in np.r_[np.eye(size), -np.eye(size)]:
        white = np.outer(SCAN_DISTANCES, direction)[None, :, :, None]
        heights = np.exp(lowest - compute_energies(fit.unwhiten(white)))
        tail_mass += np.einsum("bkg,k->bg", heights, widths)
    is_unreached = ~is_converged | (tail_mass > NEGLIGIBLE_MASS)

    # Another mode lies near the prior's centre, near the other blocks' effects, or opposite.
    origin = marginal.start_from(marginal.density.space.origin[None]).mean
    summaries = (f(fit.mean, axis=2, keepdims=True) for f in (np.min, np.median, np.max))
    scales = np.sqrt(np.square(fit.root).sum(axis=2))
    far = fit.mean - REACH * scales, fit.mean + REACH * scales
    for mean in (origin, 2 * origin - fit.mean, *summaries, *far):
        start: BlockGaussians = replace(fit, mean=np.broadcast_to(mean, fit.mean.shape))
        other, is_mode = marginal.fit_blocks(points, start, COLD_STEPS // 4)
        log_odds = (
            (lowest - compute_energies(other.mean[:, None]))[:, 0]
            + other.log_volume
            - fit.log_volume
        )
        is_separate = (np.abs(other.mean - fit.mean) > MIN_MODE_DISTANCE * scales).any(axis=1)
        is_unreached |= is_mode & is_separate & (log_odds > np.log(NEGLIGIBLE_MASS))
    return is_unreached.any(axis=1)
