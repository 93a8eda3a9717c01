"""Between a model's unconstrained points and the constrained values that messages are about."""

from collections.abc import Sequence

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.federated.surrogate.variables import (
    VariableInfo,
    get_ranges,
    mark_scalars,
    ravel_values,
    unravel_values,
)
from pymc_gibbs.measure.support import BOX
from pymc_gibbs.sampling.draws import clip_infinite_coordinates

# The elements that an intermediate array may have: 16 MB.
BLOCK_ELEMENTS = 2_000_000


class Coordinates:
    """The map from a model's unconstrained points to the raveled values of `variables`."""

    def __init__(self, density: Density, variables: Sequence[VariableInfo]) -> None:
        self.space, self.variables = density.space, variables
        self.ranges, self.scalars = get_ranges(variables), mark_scalars(variables)
        self.lower = np.concatenate([variable.lower for variable in variables])
        self.upper = np.concatenate([variable.upper for variable in variables])
        positions = np.arange(self.space.size)
        self.columns = np.concatenate([positions[self.space.slices[v.name]] for v in variables])
        self.elementwise = all(variable.structure == BOX for variable in variables)
        untransformed = [
            not self.space.geometry.transformed[self.space.slices[v.name]].any() for v in variables
        ]
        self.untransformed_mask = np.repeat(
            untransformed, [variable.size for variable in variables]
        )

    def constrain(self, points: np.ndarray) -> np.ndarray:
        """The constrained values. They are NaN outside the support."""
        x = ravel_values(self.variables, self.space.constrain(points)).astype(float)
        return np.where(self.untransformed_mask & ((x < self.lower) | (x > self.upper)), np.nan, x)

    def unconstrain(self, x: np.ndarray) -> np.ndarray:
        """The points of constrained values, with any other variables at their initial values."""
        values = self.space.constrain(np.tile(self.space.origin, (len(x), 1)))
        return clip_infinite_coordinates(
            self.space.unconstrain(values | unravel_values(self.variables, x))
        )

    def convert_gradients(
        self, points: np.ndarray, gradients: np.ndarray, *, inverse: bool
    ) -> np.ndarray:
        """Turn gradients in the constrained values into gradients in the points, or the reverse."""
        result = np.zeros((len(points), len(self.ranges) if inverse else self.space.size))
        if self.elementwise:
            rise, run = self._compute_differences(points, np.ones(self.space.size))
            rates = rise / run[:, self.columns]
            if inverse:
                return gradients[:, self.columns] / rates
            result[:, self.columns] = gradients * rates
            return result
        step = max(1, BLOCK_ELEMENTS // (self.space.size * len(self.ranges)))
        for start in range(0, len(points), step):
            block = slice(start, start + step)
            moves = [
                self._compute_differences(points[block], unit) for unit in np.eye(self.space.size)
            ]
            jacobian = np.stack([rise / run.sum(axis=1)[:, None] for rise, run in moves], axis=1)
            if inverse:
                lengths = np.linalg.norm(jacobian, axis=2, keepdims=True) + 1e-300
                jacobian = np.linalg.pinv(np.nan_to_num(jacobian / lengths)) / lengths.swapaxes(
                    1, 2
                )
            result[block] = np.einsum("bij,bj->bi", jacobian, gradients[block])
        return result

    def _compute_differences(
        self, points: np.ndarray, direction: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        step = 1e-5 * (1.0 + 1e-3 * np.abs(points)) * direction
        above, below = points + step, points - step
        return self.constrain(above) - self.constrain(below), above - below
