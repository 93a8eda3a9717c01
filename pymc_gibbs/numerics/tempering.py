"""Sequential Monte Carlo steps between powers of a loss."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import softmax

from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.mixing import compute_ess
from pymc_gibbs.numerics.modes import Mode
from pymc_gibbs.numerics.moves import Population
from pymc_gibbs.numerics.target import Evaluation, Geometry, Target
from pymc_gibbs.numerics.weights import compute_log_tilt, find_largest_step, resample_indices

MAX_STEPS = 500
# The fraction of the effective size that a step keeps. Draws say less about a wider measure.
NARROWING_OVERLAP = 0.4
WIDENING_OVERLAP = 0.65
# Draws for the user are thinned if less than this fraction of them is effective, by at most this
# much.
MIN_ESS_FRACTION, MAX_THINNING = 0.3, 16


@dataclass(frozen=True, eq=False)
class Stage:
    """Draws at one power. Neighbours in the arrays may be correlated, and distant ones are not."""

    alpha: float
    points: np.ndarray
    loss: np.ndarray
    log_reference: np.ndarray

    @classmethod
    def from_evaluation(cls, alpha: float, points: np.ndarray, state: Evaluation) -> Stage:
        """Keep what is needed of an evaluation. An undefined loss counts as infinite."""
        loss = np.where(np.isnan(state.loss), np.inf, state.loss)
        return cls(alpha, points, loss, state.log_reference.copy())

    @property
    def logp(self) -> np.ndarray:
        return self.log_reference + compute_log_tilt(self.loss, self.alpha)


@dataclass(eq=False)
class TemperingKernel:
    """Sequential Monte Carlo along the powers of a target's loss.

    Attributes
    ----------
    particles : int
    has_discontinuities, has_discontinuous_reference : bool
        Whether the density has jumps, so that its gradient is of no use, and whether it has them
        even at the power zero.
    modes : ndarray, optional
        Points whose differences are proposed as jumps.
    branches : list of dict
        Each follows one phase, such as a mode, with a Gaussian at each of its powers.
    """

    target: Target
    geometry: Geometry
    rng: np.random.Generator
    particles: int
    has_discontinuities: bool = False
    has_discontinuous_reference: bool = False
    modes: np.ndarray | None = None
    branches: Sequence[dict[float, Gaussian]] = ()
    step_size: float | None = None

    def make_population(self, points: np.ndarray, alpha: float) -> Population:
        """Start chains at `points`, on the measure at `alpha`."""
        # Particles can leak from a branch into another phase, but not yet at its first power.
        phases = [
            branch[power]
            for branch in self.branches
            for power in {
                *sorted(branch, key=lambda power: abs(power - alpha))[:2],
                next(iter(branch)),
            }
        ]
        return Population(
            partial(self.target, alpha=alpha),
            self.geometry,
            points,
            self.rng,
            step_size=self.step_size,
            phases=phases,
            modes=self.modes,
            has_discontinuities=self.has_discontinuities
            if alpha
            else self.has_discontinuous_reference,
        )

    def fit_branch(self, stages: Iterable[Stage]) -> dict[float, Gaussian]:
        """Fit a Gaussian to each of the `stages`, which follow one phase."""
        return {
            stage.alpha: Gaussian.from_draws(stage.points[:, self.geometry.continuous_mask])
            for stage in stages
        }

    def draw_around(self, mode: Mode, alpha: float) -> np.ndarray:
        """Draw particles from the Gaussian of a `mode`, within the support."""
        points = np.tile(mode.point, (self.particles, 1))
        points[:, self.geometry.continuous_mask] = mode.gaussian.draw(self.particles, self.rng)
        points[~np.isfinite(self.target(points, alpha, gradient=False).logp)] = mode.point
        return points

    def sample_mode(self, mode: Mode, alpha: float) -> Stage:
        """Return a stage whose particles are drawn from one `mode`."""
        points = self.draw_around(mode, alpha)
        for _ in range(3):
            stage = self.resample_and_move(points, np.zeros(len(points)), alpha)
            points = stage.points
        return stage

    def resample_and_move(
        self,
        points: np.ndarray,
        log_weights: np.ndarray,
        alpha: float,
        draws: int = 0,
        *,
        thin: bool = False,
    ) -> Stage:
        """Turn weighted points into about `draws` unweighted draws at `alpha`.

        With `thin`, the chains run longer if their draws turn out to be too alike.
        """
        population = self.make_population(
            points[resample_indices(log_weights, self.particles, self.rng)], alpha
        )
        population.burn_in()
        self.step_size = population.step_size
        length = max(1, -(-draws // self.particles))
        points, state = population.record_draws(length)
        if thin and (moving := points[:, np.ptp(points, axis=0) > 0]).size:
            ess_fraction = compute_ess(moving.T[:, None]).min() / len(points)
            if ess_fraction < MIN_ESS_FRACTION:
                every = min(int(np.ceil(2 * MIN_ESS_FRACTION / ess_fraction)), MAX_THINNING)
                points, state = population.record_draws(length, every)
        return Stage.from_evaluation(alpha, points, state)

    def move_to_power(self, stage: Stage, alpha: float, draws: int = 0) -> Stage:
        """Go from a stage to a nearby power."""
        return self.resample_and_move(
            stage.points, compute_log_tilt(stage.loss, alpha - stage.alpha), alpha, draws
        )

    def choose_next_power(self, stage: Stage, goal: float) -> float:
        """Go as far toward `goal`, which may be infinite, as reweighting allows."""
        if not np.isfinite(stage.loss).any():
            raise ConvergenceError(
                "The loss is infinite at every draw of the reference. Give the reference mass "
                "where the loss is finite."
            )
        direction = np.sign(goal - stage.alpha)
        narrowing = direction > 0 and stage.alpha >= 0
        step = find_largest_step(
            stage.loss, direction, NARROWING_OVERLAP if narrowing else WIDENING_OVERLAP
        )
        if goal * stage.alpha > 0 and abs(goal) < abs(stage.alpha):
            step = min(step, 0.6 * abs(stage.alpha))
        return goal if abs(goal - stage.alpha) <= step else stage.alpha + direction * step

    def advance_checked(
        self, stage: Stage, alpha: float, draws: int, more_draws: Mapping[float, int] | None = None
    ) -> Stage:
        """Step toward `alpha`, and stop short if the moves there find mass that the stage lacks."""
        for _ in range(8):
            result = self.move_to_power(stage, alpha, max(draws, (more_draws or {}).get(alpha, 0)))
            finite = np.isfinite(stage.loss)
            loss = stage.loss[finite]
            # Under the new power, about half of the old draws' weight lies below the new median.
            weights = softmax(compute_log_tilt(loss, alpha - stage.alpha))
            middle = np.median(result.loss)
            if alpha == 0 or max(weights[loss < middle].sum(), weights[loss > middle].sum()) < 0.75:
                break
            alpha = (stage.alpha + alpha) / 2
        return result

    def anneal(
        self,
        stage: Stage,
        goal: float,
        draws: int = 0,
        final_draws: int = 0,
        allowed: Callable[[float, float], float] = lambda _, alpha: alpha,
    ) -> Iterator[Stage]:
        """Yield stages from one up to the power `goal`, or until most draws share the least loss.

        `allowed` may shorten the step from one power to another.
        """
        for _ in range(MAX_STEPS):
            if stage.alpha == goal or np.isinf(alpha := self.choose_next_power(stage, goal)):
                return
            stage = self.advance_checked(
                stage, allowed(stage.alpha, alpha), draws, {goal: final_draws}
            )
            yield stage
        raise ConvergenceError(
            f"{MAX_STEPS} tempering steps reached only the power {stage.alpha:.3g} of {goal:.3g}. "
            "Give the variables priors on the scale of the data."
        )

    def anneal_from(self, points: np.ndarray, source: Target, draws: int = 0) -> Iterator[Stage]:
        """Yield stages that lead from draws of `source` to about `draws` of the target.

        Their power runs from 0 to 1, along the geometric means of the two densities.
        """

        def interpolate(
            points: np.ndarray, alpha: float = 1.0, *, gradient: bool = True
        ) -> Evaluation:
            end = self.target(points, gradient=gradient)
            start = end if alpha == 1 else source(points, gradient=gradient)
            with np.errstate(invalid="ignore"):
                loss = start.logp - end.logp
                gradients = (1 - alpha) * start.gradient + alpha * end.gradient
                return Evaluation(
                    start.logp + compute_log_tilt(loss, alpha), start.logp.copy(), loss, gradients
                )

        first = Stage.from_evaluation(0.0, points, interpolate(points, 0.0, gradient=False))
        tempering = replace(self, target=interpolate)
        while first.alpha < 1:
            alpha = tempering.choose_next_power(first, 1.0)
            yield (first := tempering.move_to_power(first, alpha, draws * (alpha == 1)))
