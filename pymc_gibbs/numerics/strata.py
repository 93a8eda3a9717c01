"""Weighing separate modes, by sampling and integrating the region of each one on its own.

Any partition of the space gives the right total, so its boundaries need not be exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_gibbs.numerics import bridge
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import Mode
from pymc_gibbs.numerics.target import Evaluation
from pymc_gibbs.numerics.tempering import Stage, TemperingKernel

# The draws from which a region's mass is estimated.
BRIDGE_DRAWS = 2048
# A mode whose region holds less than this fraction of its own particles is a duplicate.
MIN_INSIDE_FRACTION = 0.1
# Metropolis moves between the regions, which correct the error of their estimated masses.
MIXING_SWEEPS, WIDE_FACTOR = 16, 2.0


@dataclass(frozen=True, eq=False)
class Stratum:
    """A region: a `kernel` that stays in it, its draws, and its replicated log mass."""

    kernel: TemperingKernel
    stage: Stage
    log_mass: np.ndarray

    @property
    def gaussian(self) -> Gaussian:
        return _fit_stage(self.kernel, self.stage)


def weigh_modes(kernel: TemperingKernel, modes: Sequence[Mode], alpha: float) -> list[Stratum]:
    """Give each point to the mode whose Gaussian is highest there, and integrate each region."""
    kernel = replace(kernel, branches=(), modes=None, step_size=None)
    starts = [kernel.draw_around(mode, alpha) for mode in modes]
    gaussians = [mode.gaussian for mode in modes]
    # The first pass only improves the Gaussians, and so the boundaries.
    for draws in (0, BRIDGE_DRAWS):
        regions = []
        for index, points in enumerate(starts):
            restricted = _restrict_kernel(kernel, gaussians, index)
            is_inside = np.isfinite(restricted.target(points, alpha, gradient=False).logp)
            if is_inside.mean() < MIN_INSIDE_FRACTION:
                # That mode duplicates another, which takes over its region.
                return weigh_modes(kernel, [*modes[:index], *modes[index + 1 :]], alpha)
            log_weights = np.where(is_inside, 0, -np.inf)
            for _ in range(0 if draws else 2):
                points = restricted.resample_and_move(points, log_weights, alpha).points
                log_weights = np.zeros(len(points))
            stage = restricted.resample_and_move(points, log_weights, alpha, draws, thin=draws > 0)
            regions.append((restricted, stage))
        starts = [stage.points for _, stage in regions]
        gaussians = [_fit_stage(*region) for region in regions]
    return [
        Stratum(
            restricted,
            stage,
            bridge.estimate_log_normalizer(
                restricted.target, kernel.geometry, alpha, stage.points, kernel.rng
            ),
        )
        for restricted, stage in regions
    ]


def _fit_stage(kernel: TemperingKernel, stage: Stage) -> Gaussian:
    return Gaussian.from_draws(stage.points[:, kernel.geometry.continuous_mask])


def _restrict_kernel(
    kernel: TemperingKernel, gaussians: Sequence[Gaussian], index: int
) -> TemperingKernel:
    def evaluate_inside(
        points: np.ndarray, alpha: float = 1.0, *, gradient: bool = True
    ) -> Evaluation:
        state = kernel.target(points, alpha, gradient=gradient)
        coordinates = points[:, kernel.geometry.continuous_mask]
        is_inside = np.argmax([g.logpdf(coordinates) for g in gaussians], axis=0) == index
        return state._replace(logp=np.where(is_inside, state.logp, -np.inf))

    return replace(kernel, target=evaluate_inside)


def sum_strata(strata: Sequence[Stratum]) -> np.ndarray:
    """Return the replicated log mass of the whole space."""
    return logsumexp([stratum.log_mass for stratum in strata], axis=0)


def draw_from_strata(kernel: TemperingKernel, strata: Sequence[Stratum], count: int) -> Stage:
    """Draw from each region in proportion to its mass, and then let the draws change region."""
    alpha, rng = strata[0].stage.alpha, kernel.rng
    labels = rng.choice(len(strata), count, p=softmax([s.log_mass[0] for s in strata]))
    points = np.empty((count, strata[0].stage.points.shape[1]))
    for index, stratum in enumerate(strata):
        draws, needed = stratum.stage.points, int(np.sum(labels == index))
        if needed > len(draws):
            weights = np.zeros(len(draws))
            draws = stratum.kernel.resample_and_move(
                draws, weights, alpha, needed, thin=True
            ).points
        # The order is kept, so that an effective sample size sees any correlation.
        points[labels == index] = draws[np.arange(needed) * len(draws) // max(needed, 1)]
    population = replace(kernel, branches=()).make_population(points, alpha)
    gaussians = [stratum.gaussian for stratum in strata]
    # A proposal that is wider than all the modes together reaches any small one that was not found.
    overall = Gaussian.from_draws(points[:, kernel.geometry.continuous_mask])
    gaussians += [overall.with_mean(overall.mean, WIDE_FACTOR)] * -(-len(strata) // 2)
    for _ in range(MIXING_SWEEPS):
        population.move_independently(gaussians)
    return Stage.from_evaluation(alpha, population.points, population.state)
