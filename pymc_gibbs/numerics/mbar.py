"""Draws from many powers, weighted to stand for the reference (MBAR; Shirts and Chodera, 2008)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import logsumexp

from pymc_gibbs.numerics.replicates import assign_blocks, build_inclusion_matrix, to_estimate
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.numerics.weights import compute_log_tilt, smooth_log_weights

# Powers that share one pass over the replicates' factors, which take most of the memory.
POWERS_PER_BATCH = 16


@dataclass(frozen=True, eq=False)
class MBAREstimator:
    """Weighted points that represent the reference, from which any power is reweighted.

    Attributes
    ----------
    loss : ndarray
        Σ w·ℓ at each point.
    log_mass : ndarray
        The log of each point's mass.
    factors : ndarray
        For each replicate, what multiplies each point's mass.
    log_normalizers : dict
        The replicated log partition at the power of each stage.
    powers : ndarray
        The power at which each point was drawn.
    discrepancy : float
        In nats, the most by which the steps between stages clearly contradict the bridge estimates.
    """

    points: np.ndarray
    loss: np.ndarray
    log_mass: np.ndarray
    factors: np.ndarray
    log_normalizers: dict[float, np.ndarray]
    powers: np.ndarray
    discrepancy: float = 0.0

    @property
    def exact(self) -> bool:
        """Whether the points are the whole support."""
        return len(self.factors) == 1

    def compute_log_weights(self, alpha: float) -> np.ndarray:
        """Return the points' log weights under the Gibbs measure at `alpha`."""
        return self.log_mass + compute_log_tilt(self.loss, alpha)

    def compute_statistics(self, alpha: float) -> dict[str, np.ndarray]:
        """Return the replicated log partition, mean and variance of Σ w·ℓ, and D(P‖Q)."""
        log_mass, mean, variance = self._compute_moments(alpha)
        nearest = min(self.log_normalizers, key=lambda power: abs(power - alpha))
        partition = self.log_normalizers[nearest] + (log_mass - self._compute_moments(nearest)[0])
        kl = -partition - alpha * mean if alpha else np.zeros_like(log_mass)
        return {"log_partition": partition, "mean": mean, "variance": variance, "kl": kl}

    def compute_path(self, alphas: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
        """Return the log partition, the mean of Σ w·ℓ, and the mean of each of `values`.

        Each has a row of replicates for each of many positive powers.
        """
        known = np.array(list(self.log_normalizers))
        columns = [1.0, np.where(np.isfinite(self.loss), self.loss, 0), *values]
        powers, log_normalizers, means = np.append(alphas, known), [], []
        for start in range(0, len(powers), POWERS_PER_BATCH):
            weights = np.stack(
                [self.compute_log_weights(a) for a in powers[start : start + POWERS_PER_BATCH]]
            )
            maxima = weights.max(axis=1, keepdims=True)
            weights = np.exp(weights - maxima)
            total, *sums = ((weights * column) @ self.factors.T for column in columns)
            log_normalizers.append(maxima + np.log(total))
            means.append(np.stack(sums) / total)
        at_requested, at_known = np.split(np.concatenate(log_normalizers), [len(alphas)])
        offsets = np.array(list(self.log_normalizers.values())) - at_known
        nearest = np.abs(alphas[:, None] - known).argmin(axis=1)
        return [at_requested + offsets[nearest], *np.concatenate(means, axis=1)[:, : len(alphas)]]

    def estimate_pareto_k(self, alpha: float) -> float:
        """Return the Pareto k of the terms of the mean loss. From 1 up, that mean is infinite."""
        finite = np.isfinite(self.loss)
        with np.errstate(divide="ignore"):
            sizes = np.log(np.abs(self.loss[finite] - np.median(self.loss[finite])))
        return smooth_log_weights(self.compute_log_weights(alpha)[finite] + sizes)[1]

    def _compute_moments(self, alpha: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the replicated log mass at `alpha`, and the mean and variance of the loss."""
        log_weights = self.compute_log_weights(alpha)
        maximum = log_weights.max()
        weights = np.exp(log_weights - maximum)
        finite = np.isfinite(self.loss)
        center = self.loss[finite][np.argmax(log_weights[finite])] if finite.any() else 0.0
        center += weights[finite] @ (self.loss[finite] - center) / weights.sum()
        excess = np.where(finite & (weights > 0), self.loss - center, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            total, first, second = (
                self.factors @ np.column_stack([weights, weights * excess, weights * excess**2])
            ).T
            mean, variance = first / total, second / total - (first / total) ** 2
        if weights[~finite].any():
            mean = variance = np.full_like(total, np.inf)
        return maximum + np.log(total), center + mean, variance


def build_estimator(stages: Sequence[Stage], anchors: Mapping[float, np.ndarray]) -> MBAREstimator:
    """Weight the draws of overlapping stages, given the replicated log mass at some (`anchors`).

    If a stage has the power 0, masses are relative to its own, which normalizes the reference.
    """
    stages = sorted(stages, key=lambda stage: stage.alpha)
    alphas = np.array([stage.alpha for stage in stages])
    counts = np.array([len(stage.loss) for stage in stages])
    loss = np.concatenate([stage.loss for stage in stages])
    used = build_inclusion_matrix(np.concatenate([assign_blocks(count) for count in counts]))
    kept = np.add.reduceat(used, np.cumsum([0, *counts[:-1]]), axis=1)
    # Losses are measured from that of the farthest stage, or high powers would cost all precision.
    farthest = stages[np.argmax(np.abs(alphas))].loss
    offset = float(np.median(farthest)) if np.isfinite(np.median(farthest)) else 0.0
    tilts = np.stack([compute_log_tilt(loss - offset, alpha) for alpha in alphas])

    relative = _solve_mbar(stages, tilts, offset, used, kept)
    known = {i: anchors[a] + a * offset for i, a in enumerate(alphas) if a in anchors}
    log_normalizers = _reconcile_log_normalizers(relative, known)
    if 0 in alphas:
        log_normalizers = log_normalizers - log_normalizers[:, alphas == 0]
    responsibilities, log_total = _compute_responsibilities(
        tilts, np.log(counts) - log_normalizers[0]
    )
    used /= (kept / counts * np.exp(log_normalizers[0] - log_normalizers)) @ responsibilities
    return MBAREstimator(
        points=np.concatenate([stage.points for stage in stages]),
        loss=loss,
        log_mass=-log_total,
        factors=used,
        log_normalizers=dict(zip(alphas.tolist(), (log_normalizers - alphas * offset).T)),
        powers=np.repeat(alphas, counts),
        discrepancy=_compute_discrepancy(relative, known),
    )


def _compute_responsibilities(
    tilts: np.ndarray, log_scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each stage's fraction of the mixture density at each draw, and that log density."""
    responsibilities = tilts + log_scales[:, None]
    maxima = responsibilities.max(axis=0)
    np.exp(np.maximum(responsibilities - maxima, -60, out=responsibilities), out=responsibilities)
    totals = responsibilities.sum(axis=0)
    responsibilities /= totals
    return responsibilities, maxima + np.log(totals)


def _solve_mbar(
    stages: list[Stage], tilts: np.ndarray, offset: float, used: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """Solve the MBAR equations for the replicated log mass at each stage, up to a constant."""
    counts = kept[0]
    log_normalizers = np.zeros(len(stages))
    for index, (lower, upper) in enumerate(pairwise(stages)):
        wider, narrower, sign = (lower, upper, 1) if lower.alpha >= 0 else (upper, lower, -1)
        ratios = compute_log_tilt(wider.loss - offset, narrower.alpha - wider.alpha)
        log_normalizers[index + 1] = log_normalizers[index] + sign * (
            logsumexp(ratios) - np.log(len(ratios))
        )
    for _ in range(50):
        responsibilities, _ = _compute_responsibilities(tilts, np.log(counts) - log_normalizers)
        totals = responsibilities.sum(axis=1)
        inverse = np.linalg.pinv(
            np.diag(totals) - responsibilities @ responsibilities.T, hermitian=True, rcond=1e-12
        )
        step = inverse @ (totals - counts)
        largest = np.abs(np.diff(step)).max(initial=0)
        if largest < 3e-3:
            break
        log_normalizers += step / max(1, largest)
    # From so close, one Newton step solves the equations of every replicate.
    return (
        log_normalizers
        + (used @ responsibilities.T - kept) @ inverse * (counts.sum() / kept.sum(axis=1))[:, None]
    )


def _compute_discrepancy(relative: np.ndarray, known: dict[int, np.ndarray]) -> float:
    gaps = [level - relative[:, index] for index, level in known.items()]
    changes = [to_estimate(later - earlier) for earlier, later in pairwise(gaps)]
    return max((abs(c.value) for c in changes if abs(c.value) > 6 * c.se), default=0.0)


def _reconcile_log_normalizers(relative: np.ndarray, known: dict[int, np.ndarray]) -> np.ndarray:
    """Combine the differences between stages with the `known` log normalizers, by precision."""
    if not known:
        return relative
    identity = np.eye(relative.shape[1])
    design = np.concatenate([np.diff(identity, axis=0), identity[list(known)]])
    residuals = [level - relative[:, index] for index, level in known.items()]
    errors = [to_estimate(item).se for item in (*np.diff(relative).T, *known.values())]
    weights = 1 / np.maximum(errors, 1e-7)[:, None]
    observed = np.concatenate([np.zeros((len(identity) - 1, len(relative))), residuals])
    return relative + np.linalg.lstsq(design * weights, observed * weights)[0].T
