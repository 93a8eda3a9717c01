"""The Gibbs measures of one model at every power, from one compile and one set of runs."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.propriety import check_density_is_proper, find_divergent_direction
from pymc_gibbs.density.reference import draw_from_reference, is_normalized
from pymc_gibbs.errors import ConvergenceError, GibbsError, ImproperError
from pymc_gibbs.numerics import bridge
from pymc_gibbs.numerics.mbar import MBAREstimator, build_estimator
from pymc_gibbs.numerics.replicates import BLOCKS
from pymc_gibbs.numerics.tempering import Stage, TemperingKernel
from pymc_gibbs.sampling.draws import clip_infinite_coordinates
from pymc_gibbs.sampling.enumeration import build_exact_estimator
from pymc_gibbs.sampling.normalization import estimate_stage_normalizer
from pymc_gibbs.sampling.smc_setup import draw_initial_stage, make_tempering_kernel

# The approximate number of points that one run evaluates.
SMC_EVALUATIONS = 200_000
# Each of the blocks that give the standard errors needs a few draws.
MIN_STAGE_DRAWS = 8 * BLOCKS
# Past this many dimensions annealing takes so many steps that direct MCMC is tried first.
MAX_ANNEALING_DIMENSIONS = 32


class TemperedSMC:
    """Runs at a sequence of powers, close enough to be reweighted to any power between them.

    It anneals from the reference where that is proper, so separate modes get correct weights.
    A finite support is enumerated instead, and every result is then exact.

    Parameters
    ----------
    max_bridge_draws : int
        The most draws of a stage that bridge sampling uses.
    reference_draws : ndarray, optional
        Draws of the reference, if they are available.

    Attributes
    ----------
    draws : int
        The number of draws at a stage where results are requested.
    proper : bool
        Whether the reference has finite mass. It is then normalized.
    anchors : dict
        For each stage's power, its replicated log normalizing constant, or None if only MBAR
        determines it.
    rounded_names : list of str
        The variables whose reference has mass within rounding error of a bound.
    """

    def __init__(
        self,
        density: Density,
        rng: np.random.Generator,
        draws: int | None = None,
        max_bridge_draws: float = 2048,
        reference_draws: np.ndarray | None = None,
    ) -> None:
        self.density = density
        self.rng = rng
        if draws is not None and draws < MIN_STAGE_DRAWS:
            raise GibbsError(f"draws must be at least {MIN_STAGE_DRAWS}, but is {draws}.")
        cost = 100 + 10 * density.size + density.weights.size
        self.draws = draws or int(np.clip(2_000_000 / cost, 1536, 16_384))
        self.stages: list[Stage] = []
        self._reference_draws = reference_draws
        self.rounded_names: list[str] = []
        self.anchors: dict[float, np.ndarray | None] = {}
        self._max_bridge_draws = max_bridge_draws
        self._estimator = build_exact_estimator(density)
        self.exact = self._estimator is not None
        self.proper = self.exact or find_divergent_direction(density, 0.0) is None

    @cached_property
    def kernel(self) -> TemperingKernel:
        return make_tempering_kernel(self.density, self.rng)

    @property
    def estimator(self) -> MBAREstimator:
        """All the draws so far, weighted."""
        if self._estimator is None:
            for stage in self.stages:
                if stage.alpha not in self.anchors:
                    self.anchors[stage.alpha] = self._estimate_anchor(stage)
            anchors = {alpha: level for alpha, level in self.anchors.items() if level is not None}
            if not (anchors or self.proper):
                raise ConvergenceError(bridge.NO_OVERLAP)
            self._estimator = build_estimator(self.stages, anchors)
        return self._estimator

    def check_power(self, alpha: float) -> None:
        """Raise unless there is a Gibbs measure at `alpha`."""
        if alpha == 0:
            if not self.proper:
                raise ImproperError(
                    "The reference is improper, so no measure has alpha = 0. Leave it out."
                )
        elif not self.exact:
            check_density_is_proper(self.density, alpha)
        elif not np.isfinite(self.estimator.compute_log_weights(alpha).max()):
            raise ImproperError(
                f"An infinite loss gives the measure at alpha = {alpha:g} infinite or zero mass. "
                "Make the loss finite, or change the sign of its weight."
            )

    def anneal(self, origin: Stage, goal: float, *args: Any, **kwargs: Any) -> Iterator[Stage]:
        """Add and yield stages from `origin` toward `goal`, as in `TemperingKernel.anneal`."""
        for stage in self.kernel.anneal(origin, goal, *args, **kwargs):
            self._add_stage(stage)
            yield stage

    def enable_mode_jumps(self, modes: np.ndarray) -> None:
        """Let the particles of later stages jump between `modes`."""
        self.kernel = replace(self.kernel, modes=modes)

    @property
    def has_mode_jumps(self) -> bool:
        """Whether `enable_mode_jumps` was called."""
        return not self.exact and self.kernel.modes is not None

    def try_start_at(self, alpha: float) -> bool:
        """In many dimensions, try to skip annealing: start by NUTS, anchored by bridging."""
        is_long = (
            self.density.size > MAX_ANNEALING_DIMENSIONS
            and self.density.geometry.continuous_mask.all()
        )
        if (
            not (alpha and is_long and is_normalized(self.density.space))
            or self.kernel.has_discontinuities
        ):
            return False
        with suppress(ConvergenceError):
            stage = self.start_at(alpha, self.draws)
            self.anchors[alpha] = self._estimate_anchor(stage)
            if self.anchors[alpha] is not None:
                return True
        self.clear_stages()
        return False

    def fork(self, rng: np.random.Generator) -> TemperedSMC:
        """Return a copy to which stages can be added without changing this one."""
        other = copy(self)
        other.rng, other.stages, other.anchors = rng, list(self.stages), dict(self.anchors)
        other.kernel = replace(self.kernel, rng=rng)
        return other

    def clear_stages(self) -> None:
        """Discard all the draws."""
        self.stages, self.anchors, self._estimator = [], {}, None

    def _add_stage(self, stage: Stage) -> None:
        """Include the draws of another stage."""
        self.stages.append(stage)
        self._estimator = None

    def start_at(self, alpha: float, draws: int) -> Stage:
        """Make the first stage: by forward draws of the reference, or else by MCMC."""
        density, kernel = self.density, self.kernel
        if alpha == 0 and is_normalized(density.space):
            count = 2 * kernel.particles
            points, lost = self.draw_reference(count)
        elif alpha == 0 and self._reference_draws is not None:
            points, lost = self._reference_draws, np.zeros(len(self._reference_draws), dtype=bool)
        else:
            points = draw_initial_stage(density, kernel, alpha, max(768, kernel.particles))
            lost = np.zeros(len(points), dtype=bool)
        stage = Stage.from_evaluation(
            alpha, points, density.evaluate(points, alpha, gradient=False)
        )
        stage.loss[lost], stage.log_reference[lost] = np.inf, -np.inf
        if draws > len(points) and not lost.any():
            stage = kernel.move_to_power(stage, alpha, draws)
        self._add_stage(stage)
        return stage

    def draw_reference(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw from the reference. Also mark the draws that rounding puts outside the support."""
        space = self.density.space
        exact = draw_from_reference(space, count, self.rng)
        points = clip_infinite_coordinates(np.where(np.isnan(exact), np.inf, exact))
        lost = ~np.isfinite(exact).all(axis=1)
        lost |= ~np.isfinite(self.density.compute_log_reference(points)[:, 0])
        if lost.mean() < 0.002:
            return points[~lost], lost[~lost]
        extreme = (np.abs(points[lost]) > 25).any(axis=0) & space.geometry.transformed
        self.rounded_names = [name for name, span in space.slices.items() if extreme[span].any()]
        return points, lost

    def _estimate_anchor(self, stage: Stage) -> np.ndarray | None:
        """Return the replicated log mass at a stage, if the stage alone determines it."""
        if stage.alpha == 0 and is_normalized(self.density.space):
            return np.zeros(BLOCKS + 1)
        if stage.alpha != 0 and len(stage.loss) < self.draws and stage is not self.stages[0]:
            return None
        return estimate_stage_normalizer(self.density, stage, self._max_bridge_draws, self.rng)
