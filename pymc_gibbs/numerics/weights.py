"""Importance weights: their quality, their smoothing, and resampling by them."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax

# Logarithms are summed as that of a product of this many, which overflows only if k is huge.
FACTORS = 16

type LogProduct = Callable[[np.ndarray, np.ndarray], np.ndarray]


class WeightedPoints(NamedTuple):
    """An importance sample. Its weights add up to an estimate of the density's mass."""

    points: np.ndarray
    logp: np.ndarray
    log_weights: np.ndarray


def compute_ess_fraction(log_weights: np.ndarray) -> float:
    """Return the effective size of a weighted sample, as a fraction of its size."""
    if not np.isfinite(log_weights.max()):
        return 0.0
    return float(1 / np.square(softmax(log_weights)).sum() / log_weights.size)


def compute_tail_length(draws: int, r_eff: float = 1.0) -> int:
    """Say how many of the largest ratios are smoothed (Vehtari et al., 2024)."""
    return max(5, int(min(draws / 5, 3 * np.sqrt(draws / r_eff))))


def smooth_tails(
    log_ratios: np.ndarray, log_product: LogProduct | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a generalized Pareto law to each row, by Zhang and Stephens' (2009) method.

    A row holds the largest log ratios in order, less the one before them. Return by how much the
    smoothed ratios exceed that one, in units of it, and the shape k. ArviZ does the same for one
    row at a time. A tail of tied ratios has no shape, and is left as it is. `log_product` is a
    faster implementation of the logarithm of `multiply_factors`.
    """
    with np.errstate(all="ignore"):
        excess = np.expm1(np.minimum(log_ratios, 600))
        count, largest = excess.shape[1], excess[:, -1:]
        relative = excess / largest
        quartile = relative[:, [int(count / 4 + 0.5) - 1]]
        size = 30 + int(np.sqrt(count))
        thetas = 1 + (1 - np.sqrt(size / (np.arange(1, size + 1) - 0.5))) / (3 * quartile)
        shapes = _average_log1p(-thetas, relative, log_product)
        likelihoods = count * (np.log(-thetas / shapes) - shapes - 1)
        theta = (softmax(likelihoods, axis=1) * thetas).sum(axis=1, keepdims=True)
        shape = _average_log1p(-theta, relative, log_product)
        scale = -shape / theta
        shape = (count * shape + 5) / (count + 10)  # The weak prior that is part of the method.
        depths = -np.log1p(-(np.arange(count) + 0.5) / count)
        smoothed = np.minimum(scale * (np.exp(shape * depths) - 1) / shape, 1) * largest
    fitted = np.isfinite(smoothed[:, -1]) & (quartile[:, 0] > 0)
    # Tied ratios are bounded, the best case, unless a few of them have nearly all the weight.
    unfitted = np.where((1 + excess).sum(axis=1) > 10 * (1 + largest[:, 0]), 0, np.inf)
    return np.where(fitted[:, None], smoothed, excess), np.where(fitted, shape[:, 0], unfitted)


def multiply_factors(slopes: Any, factors: Iterable[Any]) -> Any:
    """Return the product of 1 + `slopes` × factor over `factors`, for arrays or tensors."""
    return prod(1 + slopes * factor for factor in factors)


def _average_log1p(
    slopes: np.ndarray, values: np.ndarray, log_product: LogProduct | None
) -> np.ndarray:
    """Average log(1 + slope × value) over each row's values, for each of its slopes."""
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % FACTORS)])
    factors = padded.reshape(len(values), FACTORS, -1, 1).swapaxes(0, 1)
    slopes = slopes[:, None]
    logs = (
        log_product(slopes, factors) if log_product else np.log(multiply_factors(slopes, factors))
    )
    return logs.sum(axis=1) / values.shape[1]


def smooth_log_weights(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return normalized, smoothed log weights, and the Pareto shape k of their tail."""
    order = np.argsort(log_weights)[-compute_tail_length(len(log_weights)) - 1 :]
    cutoff = log_weights[order[0]]
    if not np.isfinite(log_weights[order]).all():
        return log_weights, np.inf
    [excess], [shape] = smooth_tails(log_weights[None, order[1:]] - cutoff)
    smoothed = log_weights.copy()
    smoothed[order[1:]] = cutoff + np.log1p(excess)
    return smoothed - logsumexp(smoothed), float(shape)


def resample_indices(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Resample systematically. The indices are sorted, so that copies stay side by side."""
    cumulative = np.cumsum(softmax(log_weights))
    return np.searchsorted(cumulative, (np.arange(count) + rng.random()) / count * cumulative[-1])


def compute_log_tilt(loss: np.ndarray, step: float) -> np.ndarray:
    """Return ``-step * loss``, which is zero at a zero step even for an infinite loss."""
    return np.zeros_like(loss) if step == 0 else -step * loss


def find_largest_step(loss: np.ndarray, direction: float, fraction: float) -> float:
    """Find the step in the power at which reweighting keeps `fraction` of the effective size.

    It is infinite if no step loses that much, as when most draws share the least loss.
    """
    excess = direction * loss[np.isfinite(loss)]
    excess = excess - excess.min()
    if np.mean(excess == 0) >= fraction:
        return np.inf

    def compute_surplus(log_step: float) -> float:
        with np.errstate(over="ignore"):
            return compute_ess_fraction(-np.exp(log_step) * excess) - fraction

    low, high = np.minimum([-5, 5] - np.log([excess.max(), excess[excess > 0].min()]), 700)
    return (
        float(np.exp(brentq(compute_surplus, low, high, xtol=1e-3)))
        if compute_surplus(high) < 0
        else np.inf
    )
