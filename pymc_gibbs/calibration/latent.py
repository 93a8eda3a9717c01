"""Latent effects, each of which belongs to one unit, and are resampled with it."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_gibbs.density.blocks import find_unit_effects
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.prior_losses import move_priors_to_loss
from pymc_gibbs.numerics.gaussian import Gaussian


def loss_gradients(
    density: Density, points: np.ndarray, steps: np.ndarray | None = None
) -> np.ndarray:
    """Return the gradients of the weighted loss or, given `steps`, its slopes over those."""
    if steps is None:
        return density.compute_total_loss(points, gradient=True)[:, 1:]
    slopes = np.empty(points.shape)
    for axis, step in enumerate(np.diag(steps)):
        ahead, behind = (density.compute_total_loss(points + move)[:, 0] for move in (step, -step))
        slopes[:, axis] = (ahead - behind) / (2 * steps[axis])
    return slopes


def coarse_steps(gaussian: Gaussian) -> np.ndarray:
    """Return steps that smooth over a loss's jumps: each coordinate's spread, given the others."""
    return 1 / np.linalg.norm(gaussian.whiten(gaussian.mean + np.eye(len(gaussian.mean))), axis=1)


@dataclass(frozen=True, eq=False)
class UnitLosses:
    """A density whose losses hold all that belongs to each unit: its rows and its effects' prior.

    Attributes
    ----------
    units : ndarray
        The unit of each entry.
    shared : ndarray
        Marks the coordinates that are not latent effects.
    latent : list of str
        The variables that are.
    """

    density: Density
    units: np.ndarray
    shared: np.ndarray
    latent: list[str]

    def with_weights(self, weights: np.ndarray) -> UnitLosses:
        """Give the rows other weights. The priors of the effects keep theirs."""
        weights = np.concatenate([weights, self.density.weights[len(weights) :]])
        return replace(self, density=self.density.with_weights(weights))

    @classmethod
    def of(cls, density: Density, units: np.ndarray) -> UnitLosses:
        """Find the variables whose every element only one unit depends on."""
        blocks = find_unit_effects(density, units, by_row=True)
        if blocks is None:
            return cls(density, units, np.ones(density.size, bool), [])
        extended, labels = move_priors_to_loss(density, blocks)
        owners = blocks.find_owners(units)
        assert owners is not None
        # An effect that no row uses has a score of zero, so any unit may take it.
        all_units = np.append(units, np.maximum(owners, 0)[labels])
        return cls(extended, all_units, ~blocks.is_local, blocks.names)
