"""Carrying a posterior's draws to the posterior under other weights, without sampling afresh."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from pymc_gibbs.calibration.frame import spaced
from pymc_gibbs.density.density import LARGE_BLOCK, Density
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.sampling.smc_setup import make_tempering_kernel

# Importance weights are trusted if they leave this many effective draws.
FEWEST_EFFECTIVE_DRAWS = 25
# The draws that are mapped, and those that are reweighted where they are.
MAPPED, IN_PLACE = 128, 2048
# A resample's curvature is regressed on this many draws and two for each coordinate. It is kept
# within the next factor of the full data's, and the importance weights see to the rest.
FEWEST_PROBES, MOST_CHANGE = 32, 5.0


@dataclass(eq=False)
class Refitter:
    """Draws of a density, on a rung, from which the posterior under other weights is reached.

    An affine map comes first, since it keeps the importance weights even in any dimension. A loss
    with jumps does not move with the map, so its draws stay where they are. Where the weights are
    still too uneven, the draws are tempered.
    """

    density: Density
    rung: Stage
    rng: np.random.Generator

    def follow(
        self, weights: np.ndarray, step: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Return the numbers of some draws, where they have moved if they have, and their shares.

        `step` is the first-order change in the mean. With no numbers, the new draws are unpaired.
        """
        routes: list[Callable[..., tuple[Any, ...]]] = [self._in_place, self._mapped]
        for route in routes if has_discontinuities(self.density) else routes[::-1]:
            chosen, points, log_weights = route(self.density.with_weights(weights), step)
            shares = softmax(np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf))
            if shares @ shares < 1 / FEWEST_EFFECTIVE_DRAWS:
                return chosen, points, shares
        points = self.tempered(weights)
        return np.arange(0), points, np.full(len(points), 1 / len(points))

    @cached_property
    def _staying(self) -> np.ndarray:
        return spaced(np.arange(len(self.rung.points)), IN_PLACE)

    @cached_property
    def _table(self) -> np.ndarray | None:
        """Every entry's loss at each draw that stays, if that fits. A joint loss is linearized."""
        if self.density.weights.size * IN_PLACE > LARGE_BLOCK:
            return None
        table = self.density.compute_losses(self.rung.points[self._staying])
        return table if np.isfinite(table).all() else None

    def _in_place(self, other: Density, step: np.ndarray) -> tuple[np.ndarray, None, np.ndarray]:
        rung, chosen = self.rung, self._staying
        if self._table is None:
            change = other.compute_total_loss(rung.points[chosen])[:, 0] - rung.loss[chosen]
        else:
            change = self._table @ (other.weights - self.density.weights)
        return chosen, None, -rung.alpha * change

    @cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray, Gaussian, np.ndarray]:
        """Some draws, their gradients, the posterior's Gaussian, and the regression on them."""
        smooth, points = self.density.geometry.continuous_mask, self.rung.points
        many = spaced(points, 8 * FEWEST_PROBES + 4 * self.density.size)
        gradients = self.density.evaluate(many, self.rung.alpha).gradient[:, smooth]
        gaussian = Gaussian.from_draws(
            many[:, smooth], None if has_discontinuities(self.density) else gradients
        )
        gaussian = gaussian.with_mean(points[:, smooth].mean(axis=0))
        some = spaced(np.arange(len(many)), FEWEST_PROBES + 2 * self.density.size)
        design = np.column_stack([np.ones(len(some)), gaussian.whiten(many[some][:, smooth])])
        return many[some], gradients[some], gaussian, np.linalg.pinv(design)

    def _mapped(self, other: Density, step: np.ndarray) -> tuple[np.ndarray, ...]:
        rung, smooth = self.rung, self.density.geometry.continuous_mask
        probes, gradients, gaussian, regression = self._probes
        chosen = self.rng.choice(len(rung.points), min(MAPPED, len(rung.points)), replace=False)
        points = rung.points[chosen] + step
        changes = other.evaluate(probes + step, rung.alpha).gradient[:, smooth] - gradients
        if not has_discontinuities(self.density) and np.isfinite(changes).all():
            fit = regression @ gaussian.whiten_gradients(changes)
            values, vectors = np.linalg.eigh(np.eye(fit.shape[1]) - (fit[1:] + fit[1:].T) / 2)
            values = np.clip(values, 1 / MOST_CHANGE, MOST_CHANGE)
            white = gaussian.whiten(rung.points[chosen][:, smooth])
            moved = (fit[0] @ vectors / values + white @ vectors / np.sqrt(values)) @ vectors.T
            points[:, smooth] += gaussian.unwhiten(moved - white)
        logp = other.evaluate(points, rung.alpha, gradient=False).logp
        return chosen, points, logp - (rung.log_reference - rung.alpha * rung.loss)[chosen]

    def tempered(self, weights: np.ndarray) -> np.ndarray:
        """Return draws under other weights, reached by changing them gradually."""
        density, rung = self.density, self.rung
        tempering = replace(
            make_tempering_kernel(density, self.rng),
            target=density.with_weights(rung.alpha * weights).evaluate,
            particles=max(MAPPED, 4 * density.size),
        )
        source = density.with_weights(rung.alpha * density.weights).evaluate
        *_, last = tempering.anneal_from(spaced(rung.points, 4 * tempering.particles), source)
        return last.points
