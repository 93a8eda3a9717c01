"""The interface between a density and the numerical methods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

# From points to their log densities and the gradients of those.
type LogDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# The same for several problems at once. The second argument numbers the problem of each point.
type LogDensities = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Evaluation(NamedTuple):
    """A density at a batch of points. ``logp = log_reference - alpha * loss``."""

    logp: np.ndarray
    log_reference: np.ndarray
    loss: np.ndarray
    gradient: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        """Mark the points at which the log density and its gradient are finite."""
        return np.isfinite(self.logp) & np.isfinite(self.gradient).all(axis=1)

    @property
    def safe_logp(self) -> np.ndarray:
        """The log density, with -inf wherever it is not a finite number."""
        return np.where(np.isfinite(self.logp), self.logp, -np.inf)


class Target(Protocol):
    """A reference times exp(-alpha × loss), on unconstrained coordinates."""

    def __call__(
        self, points: np.ndarray, alpha: float = 1.0, *, gradient: bool = True
    ) -> Evaluation: ...


@dataclass(frozen=True, eq=False)
class Geometry:
    """The kind of each coordinate, and the bounds of the discrete ones."""

    discrete: np.ndarray
    periodic: np.ndarray
    transformed: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @property
    def continuous_mask(self) -> np.ndarray:
        return ~self.discrete

    def wrap_angles(self, points: np.ndarray) -> np.ndarray:
        """Bring angles into one turn of the circle."""
        if not self.periodic.any():
            return points
        return np.where(self.periodic, (points + np.pi) % (2 * np.pi) - np.pi, points)

    def unwrap_angles(self, points: np.ndarray) -> np.ndarray:
        """Bring angles into the turn around their mean direction, so that they have no seam."""
        if not self.periodic.any():
            return points
        center = np.angle(np.exp(1j * points).mean(axis=0)) * self.periodic
        return center + self.wrap_angles(points - center)

    def is_outside_period(self, points: np.ndarray) -> np.ndarray:
        """Mark the points with an angle beyond one turn, which would count its density again."""
        return (np.abs(points[:, self.periodic]) > np.pi).any(axis=1)


def make_conditional_density(
    target: Target, alpha: float, point: np.ndarray, free: np.ndarray
) -> LogDensity:
    """View a target as a function of the `free` coordinates, with the others as in `point`."""

    def evaluate_conditional(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = np.tile(point, (len(values), 1))
        points[:, free] = values
        state = target(points, alpha)
        return state.logp, state.gradient[:, free]

    return evaluate_conditional
