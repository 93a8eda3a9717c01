"""The independence Metropolis sampler, which evaluates all its proposals in one batch.

It is exact for any proposal, but a proposal that is too light in a tail makes it so slow there that
the draws look converged without that tail. So pilot draws decide whether it runs. Deciding on the
run itself would keep just the runs that missed the tail.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import NEGLIGIBLE_MASS
from pymc_gibbs.numerics.optimize import maximize
from pymc_gibbs.numerics.proposals import Proposal, ProposalComponent
from pymc_gibbs.numerics.target import Geometry, Target
from pymc_gibbs.numerics.weights import WeightedPoints, compute_ess_fraction, resample_indices

PILOT_DRAWS = 256
# Below this efficiency the fit is tried again, and below the next NUTS is faster.
GOOD_EFFICIENCY = 0.8
MIN_EFFICIENCY = 0.25
# With so few, a second fit would not make up the difference.
MIN_REFIT_EFFICIENCY = 0.03
# A point with a weight of w times the mean holds a chain for about w steps.
MAX_WEIGHT = 25.0
# Along each axis, the weight is probed this many standard deviations out, and the ridge of the
# density is followed from this many. Weights beside a ridge are about the square of that on it.
PROBE_DISTANCE, RIDGE_DISTANCE, MAX_RIDGE_WEIGHT = 4.5, 3.0, np.sqrt(MAX_WEIGHT)
# Probes whose density has fallen by more nats than this are left to the estimate of the mass.
MAX_PROBE_DROP = 12.0
MAX_THINNING = 5
MAX_EXTENSIONS = 2
# The limits on one batch of a run.
BATCH_PROPOSALS, BATCH_COORDINATES = 2048, 2**22

# From proposals to larger points, their log density, and a log unbiased estimate of the target.
type Extension = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class IndependenceRun:
    """Chains of shape (chains, draws, size), with the log density and acceptance at each draw.

    The mean of the exponentials of the proposals' `log_weights` estimates the target's mass.
    """

    points: np.ndarray
    logp: np.ndarray
    acceptance: np.ndarray
    log_weights: np.ndarray


class IndependenceSampler:
    """A sampler for a continuous target, from the Gaussian and the log odds of each of its modes.

    Attributes
    ----------
    efficiency : float
        The effective sample size of the pilot proposals, as a fraction of their number.
    """

    def __init__(
        self,
        target: Target,
        alpha: float,
        geometry: Geometry,
        modes: Sequence[tuple[Gaussian, float]],
        rng: np.random.Generator,
    ) -> None:
        self.target, self.alpha, self.geometry, self.rng = target, alpha, geometry, rng
        self._history: list[tuple[Proposal, np.ndarray, np.ndarray]] = []
        self._overall: Gaussian | None = None  # The components of a fitted mixture are not modes.
        gaussians, log_odds = zip(*modes)
        # Angles are followed for one turn around the first mode, so that no seam cuts through it.
        self._centre, self.efficiency = gaussians[0].mean, 0.0
        gaussians = tuple(
            g.with_mean(self._centre + geometry.wrap_angles(g.mean - self._centre))
            for g in gaussians
        )
        log_weights = np.array(log_odds)
        self._try_proposal(
            Proposal([ProposalComponent(gaussian, {}) for gaussian in gaussians], log_weights)
        )

    def refit_gaussians(self) -> None:
        """Refit each component to gradients across it, while the proposal is mediocre."""
        log_weights = self.proposal.log_weights
        for _ in range(2):
            if MIN_REFIT_EFFICIENCY < self.efficiency < GOOD_EFFICIENCY:
                self._try_proposal(
                    Proposal(
                        [self._refit_component(c) for c in self.proposal.components], log_weights
                    )
                )

    def shape_axes(self) -> None:
        """Follow the target along each axis on which it is not Gaussian."""
        shaped = [
            ProposalComponent.from_density(c.gaussian, self._compute_log_density)
            for c in self.proposal.components
        ]
        if any(component.shapes for component in shaped):
            self._try_proposal(Proposal(shaped, self.proposal.log_weights), advantage=0.1)

    def _compute_log_density(self, points: np.ndarray) -> np.ndarray:
        log_densities = self.target(points, self.alpha, gradient=False).safe_logp
        return np.where(
            self.geometry.is_outside_period(points - self._centre), -np.inf, log_densities
        )

    def _try_proposal(self, proposal: Proposal, advantage: float = 0.0) -> None:
        """Keep a proposal if it does better on trial draws than the one before."""
        points = proposal.draw(PILOT_DRAWS, self.rng)
        log_densities = self._compute_log_density(points)
        efficiency = compute_ess_fraction(log_densities - proposal.logpdf(points))
        if efficiency + advantage >= self.efficiency:
            self.proposal, self.efficiency, self._pilot = (
                proposal,
                efficiency,
                (points, log_densities),
            )

    def _refit_component(self, component: ProposalComponent) -> ProposalComponent:
        """Match the mean gradient over the whole Gaussian, which Newton's stencil does not span."""
        gaussian, size = component.gaussian, len(component.gaussian.mean)
        white = self.rng.standard_normal((max(PILOT_DRAWS // 2, 4 * size), size))
        white = np.concatenate([white, -white])
        state = self.target(gaussian.mean + gaussian.unwhiten(white), self.alpha)
        if not state.finite.all():
            return component
        gradients = gaussian.whiten_gradients(state.gradient)
        hessian = -np.linalg.lstsq(white, gradients)[0]
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        root = gaussian.unwhiten((vectors / np.sqrt(np.clip(values, 0.25, 4))).T).T
        step = np.clip(state.gradient.mean(axis=0) @ root, -1, 1)
        return ProposalComponent(Gaussian(gaussian.mean + root @ step, root), {})

    def _estimate_log_mass(self) -> tuple[float, int]:
        """Return the target's log mass, and the proposals per draw for a likely acceptance."""
        points, log_densities = self._pilot
        log_weights = log_densities - self.proposal.logpdf(points)
        log_mass = logsumexp(log_weights) - np.log(PILOT_DRAWS)
        acceptance = np.minimum.outer(*[np.exp(log_weights - log_mass)] * 2).mean()
        thin = np.ceil(np.log(0.2) / np.log1p(-min(acceptance, 0.99)))
        return log_mass, int(np.clip(thin, 1, MAX_THINNING))

    def _probe_axes(self, gaussian: Gaussian, log_mass: float) -> np.ndarray:
        """Return the underproposed points along each coordinate, alone and with the others."""
        covariance = gaussian.root @ gaussian.root.T
        alone = np.diag(1 / np.linalg.norm(np.linalg.inv(gaussian.root), axis=0))
        lines = covariance / np.sqrt(np.diag(covariance))[:, None]
        steps = PROBE_DISTANCE * np.concatenate([0 * lines[:1], alone, -alone, lines, -lines])
        ridge = self._follow_ridges(gaussian, np.concatenate([lines, -lines]))
        points = np.concatenate([gaussian.mean + steps, ridge])
        log_densities = self._compute_log_density(points)
        log_weights = log_densities - self.proposal.logpdf(points)
        limits = np.repeat(
            [
                log_mass + np.log(MAX_WEIGHT),
                max(log_weights[0], log_mass) + np.log(MAX_RIDGE_WEIGHT),
            ],
            [len(steps), len(ridge)],
        )
        return points[(log_densities > log_densities[0] - MAX_PROBE_DROP) & (log_weights > limits)]

    def _follow_ridges(self, gaussian: Gaussian, lines: np.ndarray) -> np.ndarray:
        """Maximize the density across each of `lines`, where a curved tail leaves that line."""
        starts, axes = (
            gaussian.mean + RIDGE_DISTANCE * lines,
            gaussian.whiten(gaussian.mean + lines),
        )
        inverse_root = np.linalg.inv(gaussian.root)

        def evaluate_across(
            points: np.ndarray, indices: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            state, along = self.target(points, self.alpha), axes[indices]
            slopes = gaussian.whiten_gradients(state.gradient)
            slopes -= along * (slopes * along).sum(axis=1, keepdims=True)
            return state.logp, slopes @ inverse_root

        slopes = gaussian.whiten_gradients(evaluate_across(starts, np.arange(len(starts)))[1])
        is_curved = np.square(slopes).sum(axis=1) > np.log(MAX_RIDGE_WEIGHT)
        if not is_curved.any():
            return starts[:0]
        axes, free = axes[is_curved], np.ones(len(gaussian.mean), bool)
        return maximize(evaluate_across, starts[is_curved], free, gaussian, steps=8, tolerance=0.1)[
            0
        ]

    def _find_uncovered_points(self, exploration: WeightedPoints) -> np.ndarray:
        """Return points of the regions that have mass, but are proposed too rarely."""
        log_mass, thin = self._estimate_log_mass()
        log_ratios = exploration.logp - self.proposal.logpdf(exploration.points) - log_mass
        uncovered = np.flatnonzero(log_ratios > np.log(MAX_WEIGHT * thin / 2))
        log_weights = exploration.log_weights[uncovered]
        if logsumexp(log_weights) > log_mass + np.log(NEGLIGIBLE_MASS):
            return exploration.points[uncovered[np.argsort(-log_weights)]]
        gaussians = (
            [self._overall] if self._overall else [c.gaussian for c in self.proposal.components]
        )
        return np.concatenate([self._probe_axes(gaussian, log_mass) for gaussian in gaussians])

    def cover_tails(self, exploration: WeightedPoints) -> bool:
        """Extend the proposal toward any mass that it lacks. Return whether it can then be used."""
        for remaining in reversed(range(MAX_EXTENSIONS + 1)):
            if self.efficiency < MIN_EFFICIENCY:
                break
            if not len(uncovered := self._find_uncovered_points(exploration)):
                return True
            if remaining:
                self._try_proposal(self.proposal.with_tail_components(uncovered), advantage=np.inf)
        return False

    def fit_mixture(self, count: int) -> None:
        """Fit a mixture to `count` more proposals, which are weighted with the earlier ones."""
        points = self.proposal.draw(count, self.rng)
        self._history.append((self.proposal, points, self._compute_log_density(points)))
        proposals, *samples = zip(*self._history)
        points, log_densities = map(np.concatenate, samples)
        log_weights = log_densities - logsumexp([p.logpdf(points) for p in proposals], axis=0)
        self._overall = Gaussian.from_draws(points[resample_indices(log_weights, count, self.rng)])
        self._try_proposal(Proposal.from_weighted_points(points, log_weights, self.rng), np.inf)

    def run(
        self,
        draws: int,
        chains: int,
        report: Callable[[float], None],
        extend: Extension | None = None,
    ) -> IndependenceRun | None:
        """Return the chains, or None if a few points hold nearly all the weight.

        With `extend`, they are pseudo-marginal chains of the extended points.
        """
        rng, proposal, (_, thin) = self.rng, self.proposal, self._estimate_log_mass()
        pilot, pilot_log_densities = self._pilot
        pilot_log_weights = pilot_log_densities - proposal.logpdf(pilot)
        weights = softmax(pilot_log_weights)
        starts = pilot[rng.choice(PILOT_DRAWS, chains, chains > PILOT_DRAWS // 8, weights)]

        def weigh_points(points: np.ndarray) -> list[np.ndarray]:
            if extend is None:
                extended, logp = (
                    self.geometry.wrap_angles(points),
                    self._compute_log_density(points),
                )
                return [extended, logp, logp - proposal.logpdf(points)]
            extended, logp, log_marginal = extend(points)
            return [extended, logp, log_marginal - proposal.logpdf(points)]

        # The extended points can be large, so only one batch of proposals is held at a time.
        state, all_weights = weigh_points(starts), []
        size = state[0].shape[1]
        result = np.empty((chains, draws, size)), *np.empty((2, chains, draws))
        step = max(1, min(BATCH_PROPOSALS, BATCH_COORDINATES // size) // (chains * thin))
        for start in range(0, draws, step):
            batch = weigh_points(proposal.draw(chains * min(step, draws - start) * thin, rng))
            count = len(batch[0])
            all_weights.append(batch[2])
            batch = [np.concatenate(pair) for pair in zip(batch, state)]
            states, rates = _run_metropolis(batch[2], count + np.arange(chains), count, rng)
            kept, span = states[:, thin - 1 :: thin], slice(start, start + step)
            result[0][:, span], result[1][:, span] = batch[0][kept], batch[1][kept]
            result[2][:, span] = rates.reshape(chains, -1, thin).mean(axis=-1)
            state = [array[states[:, -1]] for array in batch]
            report(min(1, (start + step) / draws))
        log_weights = np.concatenate(all_weights)
        if compute_ess_fraction(np.append(log_weights, pilot_log_weights)) < MIN_EFFICIENCY / 2:
            return None
        return IndependenceRun(result[0], result[1], result[2], log_weights)


def _run_metropolis(
    log_weights: np.ndarray, starts: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Divide `count` proposals among chains. Return each step's state and acceptance rate."""
    steps = np.arange(count).reshape(len(starts), -1)
    thresholds = (log_weights[:count] + rng.exponential(size=count)).tolist()
    levels, states = log_weights.tolist(), []
    for state, chain_steps in zip(starts.tolist(), steps.tolist()):
        for step in chain_steps:
            state = step if thresholds[step] > levels[state] else state
            states.append(state)
    visited = np.reshape(states, steps.shape)
    before = np.column_stack([starts, visited[:, :-1]])
    return visited, np.exp(np.minimum(log_weights[steps] - log_weights[before], 0))
