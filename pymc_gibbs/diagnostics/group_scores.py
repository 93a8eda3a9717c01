"""Leave-one-group-out scores, with each group's own latent effects integrated out."""

import numpy as np

from pymc_gibbs.density.blocks import find_unit_effects
from pymc_gibbs.density.density import SMALL_BLOCK, Density
from pymc_gibbs.density.element_sums import ElementSums
from pymc_gibbs.density.marginal import MAX_BLOCK_SIZE, MAX_UNCONVERGED_FRACTION, Marginal
from pymc_gibbs.density.marginal_accuracy import choose_rule, has_unreached_mass
from pymc_gibbs.density.reference import is_normalized
from pymc_gibbs.diagnostics.psis_loo import compute_held_out_scores
from pymc_gibbs.errors import ConvergenceError, format_names
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.threads import map_parallel
from pymc_gibbs.numerics.units import sum_by_unit

# The variance of a block's log integral that is aimed for, and the most that is accepted. Half of
# it is the bias of its group's score.
TARGET_VARIANCE, MAX_VARIANCE = 2e-4, 0.05
PILOT_DRAWS = 4


def compute_group_scores(
    density: Density,
    points: np.ndarray,
    units: np.ndarray,
    score_weights: np.ndarray,
    tail: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `compute_held_out_scores` for each of the elements' `units`, as a row.

    A unit is held out under the density's weights, and scored under `score_weights`.
    """
    compute_losses = GroupLosses(density, points, units, rng)
    losses = compute_losses(score_weights)
    is_unweighted = np.array_equal(score_weights, density.weights)
    ratios = losses if is_unweighted else compute_losses(density.weights)

    def score_units(indices: np.ndarray) -> np.ndarray:
        # Each unit has two elements: one that gives its ratios, and one of weight 0 to score.
        pairs, count = np.concatenate([ratios[indices], losses[indices]]), len(indices)
        weights, labels = np.repeat([1.0, 0.0], count), np.tile(indices, 2)
        return compute_held_out_scores(pairs, weights, labels, tail, compiled=False).T[count:]

    tasks = np.array_split(np.arange(len(losses)), min(len(losses), 1 + losses.size // SMALL_BLOCK))
    return np.concatenate(map_parallel(score_units, tasks))


class GroupLosses:
    """A function from weights to each unit's marginal loss at `points`, of shape (units, draws)."""

    def __init__(
        self, density: Density, points: np.ndarray, units: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.density, self.points, self.units, self.rng = density, points, units, rng
        self._all_rows = density.with_weights((density.counts > 0) * 1.0)
        self.blocks = find_unit_effects(self._all_rows, units)
        # Without the data, the effects integrate to 1 unless the reference is unnormalized.
        self._prior_losses: np.ndarray | float = 0.0
        if self.blocks is not None and not is_normalized(density.space):
            self._prior_losses = self(0 * density.weights)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        blocks, units, count = self.blocks, self.units, self.units.max() + 1
        if blocks is None:
            sums = ElementSums(self.density.evaluators, weights, units, count)
            chunks = np.array_split(self.points, 1 + len(self.points) // 256)
            return np.concatenate(map_parallel(sums, chunks)).T
        marginal = Marginal(self.density.with_weights(weights), blocks, units, self.points[0])
        owners = np.full(max(marginal.components.max() + 1, marginal.block_count), count)
        is_used = self._all_rows.weights > 0
        owners[marginal.components[is_used]] = units[is_used]
        points = self.points[:, marginal.is_global]
        self._prepare(marginal, points)

        def integrate_chunk(chunk: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
            integral = marginal.integrate(chunk, rng)
            losses = sum_by_unit(integral.losses[:, :-1].T, owners, count + 1)[:count]
            return np.column_stack([integral.is_converged, losses.T])

        result = marginal.map_chunks(integrate_chunk, points, self.rng)
        if 1 - result[:, 0].mean() > MAX_UNCONVERGED_FRACTION:
            raise self._make_error(marginal)
        return result[:, 1:].T - self._prior_losses

    def _prepare(self, marginal: Marginal, points: np.ndarray) -> None:
        pilot, root = self.rng.choice(points, PILOT_DRAWS), None
        if 0 < 30 * marginal.size < len(points):
            root = Gaussian.from_draws(points).root
        if (
            marginal.rule.size > MAX_BLOCK_SIZE
            or not marginal.set_anchor(points.mean(axis=0), root)
            or has_unreached_mass(marginal, pilot)
            or not choose_rule(
                marginal, pilot, self.rng, TARGET_VARIANCE * marginal.block_count
            ).max()
            < MAX_VARIANCE
        ):
            raise self._make_error(marginal)

    @staticmethod
    def _make_error(marginal: Marginal) -> ConvergenceError:
        return ConvergenceError(
            f"The effects {format_names(marginal.blocks.names)} cannot be integrated out of each "
            "group: they are improper, multimodal, too heavy-tailed or too many. Give them proper "
            "priors, or refit without each group, with pg.unlearn."
        )
