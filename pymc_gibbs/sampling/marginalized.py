"""Pseudo-marginal Metropolis for hierarchical models, with independent proposals of the globals.

Each block's effects are integrated out without bias, and one node of that integral is their draw.
So the chain is exact for the joint posterior, in whatever parameterization the model has.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtri

from pymc_gibbs.density.blocks import BlockFinder, Blocks
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.density.marginal import MAX_UNCONVERGED_FRACTION, Marginal
from pymc_gibbs.density.marginal_accuracy import choose_rule, has_unreached_mass
from pymc_gibbs.density.reference import draw_dispersed_points, is_normalized
from pymc_gibbs.density.verification import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE
from pymc_gibbs.graph.traversal import get_inputs
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.independence import (
    GOOD_EFFICIENCY,
    MIN_REFIT_EFFICIENCY,
    PILOT_DRAWS,
    IndependenceRun,
    IndependenceSampler,
)
from pymc_gibbs.numerics.modes import MAX_MODES, Mode, ModeSearch
from pymc_gibbs.numerics.target import Evaluation
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.exploration import explore_target
from pymc_gibbs.sampling.progress import ProgressCallback, ignore_progress

# Past these sizes the nodes of a block, or the proposals of the globals, cost more than NUTS.
MAX_SAMPLED_BLOCK_SIZE, MAX_GLOBAL_SIZE = 6, 100
# A hierarchical vector of this many elements that is not in the blocks, as with crossed effects,
# keeps the funnel that integration would remove.
MIN_CROSSED_SIZE = 7
# The variance of the log marginal's estimate that is aimed for, and the most that is accepted.
TARGET_VARIANCE, MAX_VARIANCE = 0.05, 1.5
NEWTON_STEPS, NOISE_POINTS, REFERENCE_DRAWS = 60, 6, 64
# The array elements that one step of the search for other modes may compute, and its starts.
SEARCH_BUDGET, MIN_STARTS, MAX_STARTS = 50_000, 1, 8
# The rounds of fitting a mixture, and the limits on the proposals in one.
MIXTURE_ROUNDS, MIN_MIXTURE_DRAWS, MAX_MIXTURE_DRAWS, MIXTURE_BUDGET = 4, 512, 2048, 20_000_000
# With more global coordinates, gradients determine a covariance sooner than weights do.
MAX_MIXTURE_SIZE = 16


def find_latent_blocks(density: Density) -> Blocks | None:
    """Return the blocks to integrate out, or None if the density has none that would pay."""
    space, evaluators = density.space, (density.prior_evaluator, *density.evaluators)
    if len(space.blocks) < 2 or density.geometry.discrete.any() or density.geometry.periodic.any():
        return None
    if any(evaluator.uses_kernel or evaluator.source.joint is not None for evaluator in evaluators):
        return None

    def is_small(blocks: Blocks, _: np.ndarray) -> bool:
        return blocks.sizes.max() <= MAX_SAMPLED_BLOCK_SIZE and not blocks.is_local.all()

    blocks = BlockFinder(density).select(is_small)
    if blocks is None or density.size - blocks.sizes.sum() > MAX_GLOBAL_SIZE:
        return None
    others = [space.slices[n] for n in density.measure.hierarchical_names - set(blocks.names)]
    if any(span.stop - span.start >= MIN_CROSSED_SIZE for span in others):
        return None
    return blocks if density.differentiable and not has_discontinuities(density) else None


@dataclass(frozen=True, eq=False)
class MarginalSampler:
    """The sampler of a density with `blocks`, at any power."""

    density: Density
    blocks: Blocks
    rng: np.random.Generator

    @cached_property
    def _dispersed_points(self) -> np.ndarray:
        points = draw_dispersed_points(self.density.space, REFERENCE_DRAWS, self.rng)
        return points[:, ~self.blocks.is_local]

    @cached_property
    def _has_reference_draws(self) -> bool:
        """Whether the dispersed points follow the product of the global variables' priors."""
        measure, names = self.density.measure, self.blocks.names
        inputs = [
            x for rv, name in measure.names.items() if name not in names for x in get_inputs(rv)
        ]
        return is_normalized(self.density.space) and set(names).isdisjoint(
            measure.find_parents(inputs)
        )

    def _fit_globals(self, marginal: Marginal) -> Gaussian | None:
        def evaluate_anchored(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if len(points) > 1:  # A stencil starts at its centre. A single point is a trial step.
                marginal.set_anchor(points[0])
            return marginal.evaluate(points, gradient=len(points) > 1)[::3]

        # The initial point may be a saddle by symmetry, from which no step would lead away.
        origin = self.density.space.origin[marginal.is_global]
        start = Gaussian.from_point(Gaussian.from_point(origin).draw(1, self.rng)[0])
        if not marginal.set_anchor(start.mean):
            return None
        gaussian, converged = Gaussian.from_density(evaluate_anchored, start, steps=NEWTON_STEPS)
        return gaussian if converged and marginal.set_anchor(gaussian.mean, gaussian.root) else None

    def _find_other_modes(self, marginal: Marginal, gaussian: Gaussian) -> list[Mode]:
        draws, origin = gaussian.draw(PILOT_DRAWS, self.rng), self.density.space.origin
        search = ModeSearch(marginal.evaluate, 1.0, marginal.geometry, draws, False, self.rng)
        opposite = 2 * origin[marginal.is_global] - gaussian.mean
        count = int(np.clip(SEARCH_BUDGET // marginal.cost, MIN_STARTS, MAX_STARTS))
        starts = np.vstack([self._dispersed_points[:count], opposite])
        peak = marginal.evaluate(gaussian.mean[None], gradient=False).logp[0]

        def evaluate_outside(
            points: np.ndarray, alpha: float = 1.0, *, gradient: bool = True
        ) -> Evaluation:
            """Put a plateau on the known mode, at which a search has nothing left to find."""
            logp, slopes = np.full(len(points), peak), np.zeros(points.shape)
            is_far = ~(np.square(gaussian.whiten(points)).sum(axis=1) < chdtri(marginal.size, 1e-4))
            state = marginal.evaluate(points[is_far], gradient=gradient)
            logp[is_far], slopes[is_far] = state.logp, state.gradient if gradient else 0
            return Evaluation(logp, logp, 0 * logp, slopes)

        return search.find_missed_modes(*search.find_other_maxima(evaluate_outside, starts))

    def _build_sampler(self, marginal: Marginal) -> IndependenceSampler | None:
        """Adapt the rule and the proposal on pilot draws. Return None if either stays poor."""
        rng = self.rng
        if (gaussian := self._fit_globals(marginal)) is None:
            return None
        others = self._find_other_modes(marginal, gaussian)
        modes = [(gaussian, 0.0), *((mode.gaussian, mode.log_odds) for mode in others)]
        pilot = np.concatenate([g.draw(NOISE_POINTS, rng) for g, _ in modes])
        pilot = pilot[np.isfinite(marginal.evaluate(pilot, gradient=False).logp)]
        if len(modes) > MAX_MODES or not len(pilot) or has_unreached_mass(marginal, pilot):
            return None
        if not choose_rule(marginal, pilot, rng, TARGET_VARIANCE).sum() < MAX_VARIANCE:
            return None
        sampler = IndependenceSampler(marginal.evaluate, 1.0, marginal.geometry, modes, rng)
        if marginal.size > MAX_MIXTURE_SIZE:
            sampler.refit_gaussians()
        reference = self._dispersed_points[: REFERENCE_DRAWS * self._has_reference_draws]
        exploration = explore_target(marginal, gaussian, reference, 1.0, rng)
        is_final = sampler.efficiency > GOOD_EFFICIENCY or marginal.size > MAX_MIXTURE_SIZE
        if is_final and sampler.cover_tails(exploration):
            return sampler
        count = int(np.clip(MIXTURE_BUDGET // marginal.cost, MIN_MIXTURE_DRAWS, MAX_MIXTURE_DRAWS))
        for remaining in reversed(range(MIXTURE_ROUNDS)):
            if sampler.efficiency < MIN_REFIT_EFFICIENCY / 2:
                break
            before = sampler.efficiency
            sampler.fit_mixture(count)
            is_improving = remaining and before + 0.15 < sampler.efficiency < GOOD_EFFICIENCY - 0.15
            if not is_improving and sampler.cover_tails(exploration):
                return sampler
        return None

    def run(
        self, alpha: float, draws: int, chains: int, report: ProgressCallback = ignore_progress
    ) -> IndependenceRun | None:
        """Return chains of joint points at the power `alpha`, or None if this sampler fails."""
        marginal = Marginal(self.density.with_weights(alpha * self.density.weights), self.blocks)
        converged = []

        def extend_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            joint, logp, log_marginal, is_converged = marginal.draw_effects(points, self.rng)
            converged.append(is_converged | np.isneginf(log_marginal))
            return joint, logp, log_marginal

        with np.errstate(all="ignore"):
            sampler = self._build_sampler(marginal)
            run = sampler.run(draws, chains, report, extend_points) if sampler else None
        if run is None or 1 - np.concatenate(converged).mean() > MAX_UNCONVERGED_FRACTION:
            return None
        # The sums by block must add up to the joint density, which is in turn checked by PyTensor.
        expected = marginal.density.evaluate(run.points[:, -1], gradient=False).logp
        is_equal = np.allclose(run.logp[:, -1], expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
        return run if is_equal else None

    def sample(
        self, alpha: float, draws: int, chains: int, report: ProgressCallback = ignore_progress
    ) -> Chains | None:
        """Return the result of `run` as chains."""
        if (run := self.run(alpha, draws, chains, report)) is None:
            return None
        return replace(
            Chains.from_independence_run(run, "marginalized"), is_checked=~self.blocks.is_local
        )


def sample_marginalized(
    density: Density, rng: np.random.Generator, draws: int, chains: int, report: ProgressCallback
) -> Chains | None:
    """Sample with the latent blocks integrated out. Return None if that does not apply."""
    blocks = find_latent_blocks(density)
    return (
        MarginalSampler(density, blocks, rng).sample(1.0, draws, chains, report) if blocks else None
    )
