"""Normalizing constants by bridge sampling (Meng and Wong, 1996)."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.replicates import assign_blocks, build_inclusion_matrix
from pymc_gibbs.numerics.target import Geometry, Target

# With fewer effective draws in the overlap, the error of the estimate is itself unknown.
MIN_OVERLAPPING_DRAWS = 10
NO_OVERLAP = (
    "The draws are too few, or too far from Gaussian, to give a normalizing constant. "
    "Take more draws, or reparametrize the model."
)


def estimate_log_ratio(
    at_first: np.ndarray, at_second: np.ndarray, blocks: np.ndarray | None = None
) -> np.ndarray:
    """Return the replicated log(Z₁/Z₂), from log p₁ - log p₂ at draws of each density.

    The first draws may come with their own `blocks`.
    """
    blocks = assign_blocks(len(at_first)) if blocks is None else blocks
    values = np.concatenate([at_first, at_second])
    used = build_inclusion_matrix(np.concatenate([blocks, assign_blocks(len(at_second))]))
    first_counts = used[:, : len(at_first)].sum(axis=1)
    odds = np.log(first_counts / (used.sum(axis=1) - first_counts))
    # The estimate makes the expected number of draws from the first density equal the actual one.
    finite = values[np.isfinite(values)]
    if min(np.isfinite(at_first).sum(), np.isfinite(at_second).sum()) < MIN_OVERLAPPING_DRAWS:
        raise ConvergenceError(NO_OVERLAP)
    low, high = finite.min() - 50, finite.max() + 50
    root = brentq(
        lambda level: expit(values - level).sum() - len(at_first), low, high, maxiter=2000
    )
    # Each replicate starts from the same estimate, under its own numbers of draws.
    probabilities = used * expit(values - root + (odds - odds[0])[:, None])
    information = (probabilities * (1 - probabilities)).sum(axis=1)
    if information[0] < MIN_OVERLAPPING_DRAWS:
        raise ConvergenceError(NO_OVERLAP)
    return root + odds[0] + (probabilities.sum(axis=1) - first_counts) / information


def estimate_log_normalizer(
    target: Target, geometry: Geometry, alpha: float, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the replicated log of a density's total mass, from a sequence of its draws."""
    continuous = geometry.continuous_mask
    # The proposal is fitted on draws that are not bridged, or the error would be understated.
    blocks = assign_blocks(len(points))
    fitting = blocks % (4 if len(points) > 40 * len(continuous) else 2) == 0
    training, held_out = points[fitting], points[~fitting]
    gaussian = Gaussian.from_draws(
        training[:, continuous], target(training, alpha).gradient[:, continuous]
    )
    # Gradients contradict the draws' covariance under discontinuities or support boundaries.
    plain = Gaussian.from_draws(training[:, continuous])
    if gaussian.excess_scale > 1.5 or gaussian.log_volume > plain.log_volume + continuous.sum() / 4:
        gaussian = plain
    # Users pass one seed to every call. Proposals that repeat the draws would hide their error.
    rng = np.random.default_rng(rng.integers(2**32, size=4))
    proposals = np.empty_like(points)
    proposals[:, continuous] = gaussian.draw(len(points), rng)
    proposals[:, ~continuous] = _resample_coordinates(training[:, ~continuous], len(points), rng)
    logp = target(proposals, alpha, gradient=False).safe_logp
    logp[geometry.is_outside_period(proposals)] = -np.inf
    return estimate_log_ratio(
        target(held_out, alpha, gradient=False).logp
        - _compute_proposal_logpdf(gaussian, training, held_out, continuous),
        logp - _compute_proposal_logpdf(gaussian, training, proposals, continuous),
        blocks[~fitting],
    )


def _resample_coordinates(training: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw each discrete coordinate independently, from the values that it took."""
    return np.take_along_axis(
        training, rng.integers(len(training), size=(count, training.shape[1])), axis=0
    )


def _compute_proposal_logpdf(
    gaussian: Gaussian, training: np.ndarray, points: np.ndarray, continuous: np.ndarray
) -> np.ndarray:
    total = gaussian.logpdf(points[:, continuous])
    for sorted_values, values in zip(np.sort(training[:, ~continuous].T), points[:, ~continuous].T):
        counts = np.searchsorted(sorted_values, values, "right") - np.searchsorted(
            sorted_values, values, "left"
        )
        with np.errstate(divide="ignore"):
            total += np.log(counts / len(sorted_values))
    return total
