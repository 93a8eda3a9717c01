"""Annealing the Gibbs measures to the minimum of the loss.

Whether a solution exists depends on how the reference's mass shrinks around the minimizer, as
Q(ℓ ≤ t) ∝ t^κ. At a high power α the mean excess loss is κ/α, so annealing continues until that
ratio has converged.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import select_separate_maxima
from pymc_gibbs.numerics.optimize import maximize
from pymc_gibbs.numerics.replicates import compute_replicated_mean, to_estimate
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.sampling.mode_verification import verify_modes
from pymc_gibbs.sampling.modes import choose_search_starts
from pymc_gibbs.sampling.progress import ProgressCallback, ignore_progress
from pymc_gibbs.sampling.tempered_smc import TemperedSMC

MAX_STAGES = 200
# Above this exponent no named divergence is near its boundary, so κ needs less precision.
SAFE_EXPONENT = 3
MAX_POLE_ORDER = 2
# The excess loss must stay this far above the rounding error of the loss itself.
RESOLUTION = 1e-12
# Stages after the first FULL_STAGES mainly estimate κ, so they use fewer draws.
FULL_STAGES, DEEP_DRAWS = 16, 1536
REFINED_STARTS = 8


@dataclass(frozen=True, eq=False)
class LossMinimum:
    """The infimum of the loss Σ w·ℓ, and the reference's mass near it.

    Attributes
    ----------
    loss : float
        Its essential infimum, which may be minus infinity.
    point : ndarray
        The minimizer.
    exponent : float
        κ, or zero if the reference has mass at the minimum itself.
    converged : bool
        Whether κ had stopped changing by the last stage.
    """

    loss: float
    point: np.ndarray
    exponent: float
    converged: bool = True


def find_loss_minimum(smc: TemperedSMC, report: ProgressCallback = ignore_progress) -> LossMinimum:
    """Anneal from the reference until the distribution of the loss is a power law."""
    if smc.exact:
        best = np.argmin(smc.estimator.loss)
        return LossMinimum(smc.estimator.loss[best], smc.estimator.points[best], 0.0)
    first = smc.start_at(0.0, smc.draws)
    point, min_loss = _search_minima(smc, first)
    if _is_unbounded_below(smc, np.median(first.points, axis=0), point):
        return LossMinimum(-np.inf, point, 0.0)
    minimum = anneal_to_minimum(smc, LossMinimum(min_loss, point, np.nan), 0.0, report)
    return (
        anneal_to_minimum(smc, minimum, 0.0, report) if verify_modes(smc, search=False) else minimum
    )


def _is_unbounded_below(smc: TemperedSMC, center: np.ndarray, point: np.ndarray) -> bool:
    """Follow the optimizer's direction, to test if the loss decreases at least logarithmically."""
    direction = np.where(smc.density.geometry.discrete, 0, point - center)
    size = np.abs(direction).max()
    if not size:
        return False
    for distances in ([1e10, 1e20, 1e30], [100, 200, 300]):
        state = smc.density.evaluate(
            (center if size > 1e6 else point) + np.outer(distances, direction / size),
            gradient=False,
        )
        if np.isneginf(state.loss).any():
            return True
        if np.isfinite(state.log_reference + state.loss).all():
            earlier, later = -np.diff(state.loss)
            return bool(later > 0.9 * earlier > 1e-9 * (1 + abs(state.loss[0])))
    return False


def anneal_to_minimum(
    smc: TemperedSMC, minimum: LossMinimum, alpha: float, report: ProgressCallback = ignore_progress
) -> LossMinimum:
    """Anneal to at least the power `alpha`, and then until κ has converged."""
    point, min_loss = minimum.point, minimum.loss
    size = int((smc.density.geometry.continuous_mask).sum())
    exponent, error, converged, plateau = minimum.exponent, 0.0, minimum.converged, np.inf
    while len(smc.stages) < MAX_STAGES and _try_add_stage(smc):
        report(len(smc.stages) / (len(smc.stages) + 8))
        last = smc.stages[-1]
        exponent, error, converged = _estimate_exponent(smc.stages, size)
        converged = converged and last.loss.mean() - min_loss < 3 * exponent / last.alpha
        plateau = min(plateau, last.alpha) if converged else np.inf
        if (
            converged
            and last.alpha >= alpha
            and _is_final(smc, exponent, size, last.alpha / plateau)
        ):
            break

    last = smc.stages[-1]
    point, min_loss = min(
        (point, min_loss), _refine_minimum(smc, last), key=lambda candidate: candidate[1]
    )
    if np.mean(last.loss <= min_loss) > 0.2 or not exponent > 0:
        return LossMinimum(min_loss, point, 0.0)
    exponent = _round_exponent(exponent, error, size)
    # An optimizer can stall at a kink. The power law then estimates the minimum better.
    mean = to_estimate(compute_replicated_mean(last.loss - min_loss))
    gap = exponent / last.alpha - mean.value
    if gap > 4 * mean.se + 0.05 * exponent / last.alpha:
        min_loss -= gap
    return LossMinimum(min_loss, point, exponent, bool(converged))


def _is_final(smc: TemperedSMC, exponent: float, size: int, held_for: float) -> bool:
    """Return whether a converged κ, constant over the power ratio `held_for`, is final.

    It grows when the loss starts to constrain a direction that only the reference did, and when a
    sum of many kinked losses, which is smooth at large scales, becomes piecewise linear.
    """
    if exponent > SAFE_EXPONENT or held_for > 1e10:
        return True
    could_cross = size > 1 and exponent < MAX_POLE_ORDER + 0.2
    return (held_for > 1e5 or not could_cross) and _has_contracted(smc)


def _try_add_stage(smc: TemperedSMC) -> bool:
    """Add the next stage, unless the loss can be resolved no further."""
    stage = smc.stages[-1]
    if stage.alpha * np.abs(np.median(stage.loss)) * RESOLUTION > 0.3:
        return False
    draws = smc.draws if len(smc.stages) < FULL_STAGES else max(smc.draws // 4, DEEP_DRAWS)
    # Along a curved ridge, the particles eventually stop mixing.
    with suppress(ConvergenceError):
        return next(smc.anneal(stage, np.inf, draws), None) is not None
    return False


def _has_contracted(smc: TemperedSMC) -> bool:
    """Return whether the draws have narrowed in every direction over the last two decades."""
    last = smc.stages[-1]
    earlier = [stage for stage in smc.stages if 100 * stage.alpha <= last.alpha][-1]
    before, after = (
        np.column_stack(
            [v.reshape(len(v), -1) for v in smc.density.space.constrain(stage.points[::4]).values()]
        )
        for stage in (earlier, last)
    )
    before, after = (values - values.mean(axis=0) for values in (before, after))
    scale = np.maximum(before.std(axis=0), 1e-300)
    _, widths, axes = np.linalg.svd(before / scale / np.sqrt(len(before)), full_matrices=False)
    kept = widths > 1e-11
    white = (after / scale) @ axes[kept].T / widths[kept] / np.sqrt(len(after))
    return not kept.any() or np.linalg.norm(white, 2) < 0.2


def _estimate_exponent(stages: list[Stage], size: int) -> tuple[float, float, bool]:
    """Estimate κ from the last `stages`. Return it, its error, and whether it has converged."""
    spaced = [stages[-1]]
    for stage in reversed(stages[1:]):
        if stage.alpha < spaced[-1].alpha / 2:
            spaced.append(stage)
    means = [compute_replicated_mean(stage.loss) for stage in spaced]

    def estimate_between(upper: int, lower: int) -> tuple[float, float]:
        width = 1 / spaced[lower].alpha - 1 / spaced[upper].alpha
        estimate = to_estimate((means[lower] - means[upper]) / width)
        return estimate.value, estimate.se

    if len(spaced) < 3:
        return float(stages[-1].alpha ** 2 * stages[-1].loss.var()), np.inf, False
    exponent, error = estimate_between(0, 1)
    # The ratio can plateau temporarily, as it does where the loss and the prior conflict. So it
    # must hold for three decades, unless it is that of a smooth minimum in many dimensions.
    span = 4 if size / 2 > SAFE_EXPONENT and abs(2 * exponent / size - 1) < 0.06 else 1000
    # If the minimizer lies at infinity, κ grows without bound, and the mass below is negligible.
    deep = [i for i, stage in enumerate(spaced[:-1]) if 1e5 * stage.alpha > spaced[0].alpha]
    if (
        len(deep) < len(spaced) - 1
        and min(estimate_between(i, i + 1)[0] for i in deep) > size + SAFE_EXPONENT
    ):
        return exponent, error, True
    count = next(
        (i for i, stage in enumerate(spaced) if stage.alpha * span < spaced[0].alpha), None
    )
    if count is None:
        return exponent, error, False
    values, errors = np.transpose([estimate_between(index, index + 1) for index in range(count)])
    exponent = float(np.mean(values[:3]))
    converged = np.all(np.abs(values - exponent) < 0.04 * exponent + 3 * errors)
    return exponent, float(errors[:3].mean()), bool(converged)


def _round_exponent(exponent: float, error: float, size: int) -> float:
    """Round to d/2, as at a smooth minimum, to d, as at a kink, or to another simple value."""
    for simple in (size / 2, size, round(2 * exponent) / 2, round(4 * exponent) / 4):
        if abs(exponent - simple) < 0.05 * simple + min(2 * error, 0.1 * simple):
            return simple
    return exponent


def _minimize_loss(
    smc: TemperedSMC, starts: np.ndarray, metric: Gaussian, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the local minimum of the loss from each start, sorted, and the minimizers."""
    density = smc.density

    def evaluate_objective(points: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # At this power the reference matters only through its support.
        state = density.evaluate(points, 1e30 / scale)
        return -state.loss / scale, state.gradient / 1e30

    points, values = maximize(
        evaluate_objective,
        starts,
        density.geometry.continuous_mask,
        metric,
        steps=200,
        tolerance=1e-12,
    )
    order = np.argsort(-values)
    return points[order], -scale * values[order]


def _search_minima(smc: TemperedSMC, first: Stage) -> tuple[np.ndarray, float]:
    """Find the global minimum, and let the particles jump between separate local minima.

    The reference may give the global minimum so little mass that no particle would reach it.
    """
    density, continuous = smc.density, smc.density.geometry.continuous_mask
    best = first.points[np.argsort(first.loss)[:2]]
    if not continuous.any() or not density.differentiable:
        return best[0], float(first.loss.min())
    finite = first.loss[np.isfinite(first.loss)]
    scale = float(np.ptp(np.quantile(finite, [0.1, 0.5]))) or 1.0
    starts = np.concatenate(
        [best, choose_search_starts(density, first.points, 0.0, smc.rng, (1, 3, 6))]
    )
    points, losses = _minimize_loss(
        smc, starts, Gaussian.from_draws(first.points[:, continuous]), scale
    )

    def compute_negative_loss(batch: np.ndarray) -> np.ndarray:
        return -density.evaluate(batch, gradient=False).loss

    local_minima = select_separate_maxima(
        compute_negative_loss,
        points[losses < np.median(finite)],
        points[:0],
        continuous,
        1e-3 * scale,
    )
    if len(local_minima) > 1:
        smc.enable_mode_jumps(local_minima[:4])
    return points[0], float(losses[0])


def _refine_minimum(smc: TemperedSMC, stage: Stage) -> tuple[np.ndarray, float]:
    """Minimize from the best draws. Several starts are used, as one can stall at a kink."""
    continuous = smc.density.geometry.continuous_mask
    best = np.argsort(stage.loss)[:REFINED_STARTS]
    if not continuous.any() or not stage.alpha:
        return stage.points[best[0]], float(stage.loss[best[0]])
    points, losses = _minimize_loss(
        smc, stage.points[best], Gaussian.from_draws(stage.points[:, continuous]), 1 / stage.alpha
    )
    return points[0], float(losses[0])
