"""MCMC moves for a whole population of particles at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.proposals import Proposal, ProposalComponent
from pymc_gibbs.numerics.target import Evaluation, Geometry

type FixedPowerTarget = Callable[..., Evaluation]  # A target at one power.

# The acceptance that Hamiltonian moves and jumps are tuned to, and that fresh proposals must keep.
TARGET_ACCEPTANCE = 0.75
JUMP_ACCEPTANCE = 0.3
INDEPENDENCE_ACCEPTANCE = 0.85
# The most that the log ratio of a target to its Gaussian may vary, as a standard deviation. On a
# target that is further off, proposals fitted to the particles thin its tails and bias every mean.
NEARLY_GAUSSIAN = 0.05
# With fewer, a Gaussian that is fitted to the particles would draw them toward their own noise.
PARTICLES_PER_COORDINATE = 8
# Particles in several phases have no one step size, and mix by fresh proposals instead.
MAX_LEAPFROG_STEPS, MAX_STEPS_WITH_PHASES = 40, 10
MAX_SWEEPS = 40
# Particles that are all in one phase look mixed, so they get this many sweeps to equilibrate.
SWEEPS_WITH_PHASES = 12
# Burn-in ends when every rank correlation with the initial particles is below this.
MAX_AUTOCORRELATION = 0.3


class Population:
    """Parallel Markov chains on one target, tuned on the covariance of their starting points.

    On a target that is nearly Gaussian, a sweep draws fresh proposals from the particles' own
    Gaussian. Otherwise it is a Hamiltonian move, moves along the lines between particles, which
    cross between modes and need no gradient, and a move of each discrete coordinate.

    Parameters
    ----------
    phases : sequence of Gaussian
        Separate parts of the target, from which particles also draw fresh proposals.
    modes : ndarray, optional
        Points whose differences are also proposed as jumps.
    has_discontinuities : bool, default False
        Whether the target has jumps, so that its gradient is of no use.
    """

    state: Evaluation

    def __init__(
        self,
        target: FixedPowerTarget,
        geometry: Geometry,
        points: np.ndarray,
        rng: np.random.Generator,
        *,
        step_size: float | None = None,
        phases: Sequence[Gaussian] = (),
        modes: np.ndarray | None = None,
        has_discontinuities: bool = False,
    ) -> None:
        self.geometry, self.rng, self.continuous_mask = geometry, rng, geometry.continuous_mask
        self._modes, self._has_discontinuities = modes, has_discontinuities
        self.reset_particles(points, target)
        self.step_size = step_size or 1.2 / max(self.continuous_mask.sum(), 1) ** 0.25
        self._jumping, self._jump_size = True, 1.0
        # A particle can leave only by a proposal that could have brought it where it is.
        self._phases = (
            [*phases, Gaussian.from_draws(points[:, self.continuous_mask])] if phases else []
        )
        self._fit_metric()
        self._regular = (
            not (has_discontinuities or phases) and modes is None and self._is_nearly_gaussian()
        )

    def _is_nearly_gaussian(self) -> bool:
        count, size = self.points.shape
        if not self.continuous_mask.all() or count < PARTICLES_PER_COORDINATE * size:
            return False
        with np.errstate(all="ignore"):
            return bool(np.std(self.state.logp - self.metric.logpdf(self.points)) < NEARLY_GAUSSIAN)

    def _fit_metric(self) -> None:
        self._pool = self.points.copy()
        gradients = (
            None
            if self._has_discontinuities
            else self._ensure_gradient().gradient[:, self.continuous_mask]
        )
        self.metric = Gaussian.from_draws(self.points[:, self.continuous_mask], gradients)

    def _ensure_gradient(self) -> Evaluation:
        if self.state.gradient.shape != self.points.shape:
            self.state = self.target(self.points)
        return self.state

    def burn_in(self, max_sweeps: int = MAX_SWEEPS, *, tune: bool = True) -> float:
        """Tune and move until the particles are decorrelated. Return the correlation left."""
        start, before = self._compute_ranks(), self.points.copy()
        history = [1.0]
        for sweep in range(1, max_sweeps + 1):
            self._run_sweep(tune)
            if tune and sweep % 4 == 0:
                self._fit_metric()
            correlations = (start * self._compute_ranks()).mean(axis=0)
            noise = np.sqrt(2 * np.log(len(correlations)) / len(start))
            history.append(correlations.max())
            stalled = sweep >= 10 and history[-6] - history[-1] < 0.03
            if (history[-1] < MAX_AUTOCORRELATION + noise / 2 or stalled) and (
                sweep >= SWEEPS_WITH_PHASES or not self._phases
            ):
                break
        if self.continuous_mask.any() and (self.points != before).any(axis=1).mean() < 0.5:
            raise ConvergenceError(
                "Most particles could not be moved, so the density is too irregular to follow. "
                "Reparametrize the model, or give its variables tighter priors."
            )
        return history[-1]

    def record_draws(self, length: int, thin: int = 1) -> tuple[np.ndarray, Evaluation]:
        """Run each chain for `length` draws. Return them chain after chain, with their density."""
        snapshots = []
        for index in range(length):
            for _ in range(thin if index else 0):
                self._run_sweep(tune=False)
            snapshots.append([self.points.copy(), *(field.copy() for field in self.state[:3])])
        points, logp, prior, loss = (
            np.stack(column, axis=1).reshape(-1, *column[0].shape[1:]) for column in zip(*snapshots)
        )
        return points, Evaluation(logp, prior, loss, points[:, :0])

    def reset_particles(self, points: np.ndarray, target: FixedPowerTarget) -> None:
        """Move other points on a similar target, with the tuning that was learned so far."""
        self.target, self.points = target, points.copy()
        self.state = target(self.points, gradient=not self._has_discontinuities)

    def _compute_ranks(self) -> np.ndarray:
        ranks = rankdata(np.column_stack([self.points, self.state.loss, self.state.logp]), axis=0)
        return (ranks - ranks.mean(axis=0)) / np.maximum(ranks.std(axis=0), 1e-9)

    def _run_sweep(self, tune: bool) -> None:
        with np.errstate(all="ignore"):
            if self._regular:
                acceptance = self.move_independently([self.metric])
                self._regular = not tune or acceptance > INDEPENDENCE_ACCEPTANCE
                if self._regular:
                    return
            if self._has_discontinuities:
                self._move_without_gradient(tune)
            elif self.continuous_mask.any():
                acceptance = self._move_hamiltonian()
                if tune:
                    self.step_size *= np.exp(1.5 * (acceptance - TARGET_ACCEPTANCE))
                    self.step_size = min(self.step_size, 1.5)
            for _ in range(0 if self._modes is None else 2 * len(self._modes)):
                self._move_by_differences(self._modes)
            for _ in range(4 if self._phases else 0):
                self.move_independently(self._phases)
            if self._jumping:
                acceptance = self._move_by_differences(self._pool)
                irregular = self.step_size < 0.3 or not self.continuous_mask.all()
                self._jumping = (
                    not tune or self.metric.excess_scale > 1.5 or (irregular and acceptance > 0.02)
                )
            for coordinate in np.flatnonzero(self.geometry.discrete).tolist():
                self._move_discrete(coordinate)

    def _move_without_gradient(self, tune: bool) -> None:
        """Make enough random-walk moves to cross the target, and then one rescaling move."""
        rng, continuous, count = self.rng, self.continuous_mask, len(self.points)
        self.move_independently([self.metric])
        for _ in range(2 + continuous.sum()):
            sizes = self._jump_size * np.exp(rng.normal(size=(count, 1)))
            acceptance = self._move_by_differences(self._pool, sizes * continuous)
            self._jump_size *= np.exp(tune * (acceptance - JUMP_ACCEPTANCE))
        # A loss of signs or ranks is the same along every ray from zero, which no jump follows.
        log_factors = rng.normal(size=count) / np.sqrt(continuous.sum())
        factors = np.where(continuous & ~self.geometry.periodic, np.exp(log_factors)[:, None], 1)
        self._propose_points(self.points * factors, np.log(factors).sum(axis=1))

    def _move_hamiltonian(self) -> float:
        rng, metric, continuous = self.rng, self.metric, self.continuous_mask
        count = len(self.points)
        # A quarter turn makes a Gaussian draw independent. A few small steps reach into funnels.
        duration = np.pi / 2 * min(metric.excess_scale, 4) * rng.uniform(0.8, 1.2)
        max_steps = MAX_STEPS_WITH_PHASES if self._phases else MAX_LEAPFROG_STEPS
        steps = int(np.clip(np.ceil(duration / self.step_size), 1, max_steps))
        size = min(self.step_size, duration / steps) * rng.uniform(0.7, 1.3, (count, 1))
        size *= np.where(rng.random((count, 1)) < 0.08, 10 ** rng.uniform(-2, 0, (count, 1)), 1)
        momentum = rng.standard_normal((count, continuous.sum()))
        kinetic = np.square(momentum).sum(axis=1) / 2
        points, state = self.points.copy(), self._ensure_gradient()
        columns: Any = slice(None) if continuous.all() else continuous
        force = self._compute_force(state, columns)
        for _ in range(steps):
            momentum += size / 2 * force
            points[:, columns] += size * metric.unwhiten(momentum)
            state = self.target(points)
            force = self._compute_force(state, columns)
            momentum += size / 2 * force
        return self._accept_points(points, state, kinetic - np.square(momentum).sum(axis=1) / 2)

    def _compute_force(self, state: Evaluation, columns: Any) -> np.ndarray:
        force = self.metric.whiten_gradients(state.gradient[:, columns])
        return np.where(np.isfinite(force), force, 0)

    def _move_by_differences(self, anchors: Any, sizes: Any = 1.0) -> float:
        first, second = self.rng.integers(len(anchors), size=(2, len(self.points)))
        return self._propose_points(self.points + sizes * (anchors[first] - anchors[second]))

    def move_independently(self, gaussians: Sequence[Gaussian]) -> float:
        """Propose from an equal mixture of `gaussians`. Return the acceptance rate."""
        points, continuous = self.points.copy(), self.continuous_mask
        proposal = Proposal([ProposalComponent(g, {}) for g in gaussians], np.zeros(len(gaussians)))
        points[:, continuous] = proposal.draw(len(points), self.rng)
        ratio = proposal.logpdf(self.points[:, continuous]) - proposal.logpdf(points[:, continuous])
        return self._propose_points(
            points, np.where(self.geometry.is_outside_period(points), -np.inf, ratio)
        )

    def _move_discrete(self, coordinate: int) -> None:
        rng, count = self.rng, len(self.points)
        lower, upper = self.geometry.lower[coordinate], self.geometry.upper[coordinate]
        points = self.points.copy()
        if upper - lower < 16:
            points[:, coordinate] = rng.integers(lower, upper + 1, count)
        else:
            width = 1 + self._pool[:, coordinate].std() * rng.choice([0.1, 2], count)
            points[:, coordinate] += rng.choice([-1, 1], count) * rng.geometric(1 / width)
        self._propose_points(points)

    def _propose_points(self, points: np.ndarray, correction: Any = 0.0) -> float:
        return self._accept_points(points, self.target(points, gradient=False), correction)

    def _accept_points(self, points: np.ndarray, state: Evaluation, correction: Any) -> float:
        log_ratio = state.logp - self.state.logp + correction
        log_ratio[~np.isfinite(state.logp) | np.isnan(log_ratio)] = -np.inf
        accepted = np.log(self.rng.random(len(points))) < log_ratio
        self.points[accepted] = self.geometry.wrap_angles(points[accepted])
        if not state.gradient.size:  # It is computed again when a move needs it.
            self.state = self.state._replace(gradient=state.gradient)
        for field, proposed in zip(self.state, state):
            field[accepted] = proposed[accepted]
        return float(np.exp(np.minimum(log_ratio, 0)).mean())
