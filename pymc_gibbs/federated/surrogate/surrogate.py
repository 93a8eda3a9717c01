"""The function that a site sends in place of its loss.

It is a regression of the loss on a quadratic in the parameters, plus random features: smooth convex
functions of random directions, which capture the skew. The trust radius is the radius within which
it was fitted.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from pymc_gibbs.federated.surrogate.reparameterization import Reparameterization

# These constants are part of the file format: a stored coefficient means nothing without them.
# The random features' softness and the scale of their offsets, in units of the width explored.
SOFTNESS = 2.5
OFFSET_SCALE = 1.25
MAX_FEATURES = 1000
# The tail beyond the trust radius: its minimum eigenvalue, and the quadrature nodes over which the
# random features are averaged.
MIN_EIGENVALUE = 1e-12
NODES, MASS = np.polynomial.hermite_e.hermegauss(9)


def generate_seeded_normals(seed: str, shape: tuple[int, int]) -> np.ndarray:
    """Standard normal numbers that any program can reproduce, whatever its NumPy version."""
    stream = hashlib.shake_256(seed.encode()).digest(4 * shape[0] * shape[1])
    return ndtri((np.frombuffer(stream, "<u4") + 0.5) / 2**32).reshape(shape)


@dataclass(frozen=True, eq=False)
class RandomFeatures:
    """Smooth convex functions of one direction each.

    The directions come from a seed and never from data: directions that are learned, or even
    selected from a fixed set, converge to single rows.
    """

    seed: str
    count: int
    rank: int
    width: float

    @cached_property
    def _lines(self) -> tuple[np.ndarray, np.ndarray]:
        normals = generate_seeded_normals(self.seed, (self.count, self.rank + 1))
        directions = normals[:, 1:] / np.linalg.norm(normals[:, 1:], axis=1, keepdims=True)
        return directions.T / (SOFTNESS * self.width), normals[:, 0] * OFFSET_SCALE / SOFTNESS

    def __call__(self, z: Any) -> Any:
        directions, offsets = self._lines
        # In place, because the server spends most of its time here.
        t = z @ directions
        t -= offsets
        t **= 2
        t += 1.0
        t **= 0.5
        return t

    def compute_gradient(self, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The gradient of ``self(z) @ weights``."""
        directions, offsets = self._lines
        t = z @ directions
        t -= offsets
        root = t * t
        root += 1.0
        t /= np.sqrt(root, out=root)
        return t @ (directions * weights).T

    def compute_expansion(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and Hessian of ``self(z) @ weights``, averaged over a standard normal z."""
        directions, offsets = self._lines
        t = NODES[:, None] / (SOFTNESS * self.width) - offsets
        root, mass = np.sqrt(1.0 + t * t), MASS / MASS.sum()
        first, second = mass @ (t / root) * weights, mass @ (1 / (root * root * root)) * weights
        return directions @ first, (directions * second) @ directions.T


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A quadratic plus random features in ``z = whiten(x)``, plus log terms.

    Beyond `trust_radius` it continues as a convex quadratic, so it is bounded below. It is
    exactly constant along the directions that `whitening` leaves out. With all its `coefficients`
    zero, it is a basis.
    """

    reparameterization: Reparameterization
    whitening: np.ndarray
    linear: np.ndarray
    quadratic: np.ndarray
    log_weights: np.ndarray
    features: RandomFeatures
    feature_weights: np.ndarray
    trust_radius: float
    constant: float = 0.0
    # The gradient and the Hessian to continue with, in place of those that the format defines.
    trend: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def from_basis(
        cls,
        reparameterization: Reparameterization,
        whitening: np.ndarray,
        features: RandomFeatures,
        trust_radius: float,
    ) -> Surrogate:
        """The surrogate that is zero everywhere."""
        rank, logs = whitening.shape[1], np.zeros(len(reparameterization.log_signs))
        zeros = np.zeros(rank), np.zeros((rank, rank)), logs
        return cls(
            reparameterization, whitening, *zeros, features, np.zeros(features.count), trust_radius
        )

    @property
    def coefficients(self) -> np.ndarray:
        """The linear coefficients within the trust radius, with the random features' last."""
        parts = self.linear, pack_triangle(self.quadratic), self.log_weights, self.feature_weights
        return np.concatenate([[self.constant], *parts])

    def with_coefficients(self, coefficients: np.ndarray) -> Surrogate:
        """Another function on the same basis."""
        sizes = [1, self.rank, self.rank * (self.rank + 1) // 2, self.log_weights.size]
        [constant], linear, quadratic, logs, features = np.split(coefficients, np.cumsum(sizes))
        return replace(
            self,
            constant=float(constant),
            linear=linear,
            quadratic=unpack_triangle(quadratic),
            log_weights=logs,
            feature_weights=features,
        )

    @property
    def is_bounded(self) -> bool:
        """Whether every log term is bounded below on the support."""
        return bool((self.log_weights * self.reparameterization.log_signs >= 0).all())

    @property
    def rank(self) -> int:
        """The number of directions along which the surrogate varies."""
        return self.whitening.shape[1]

    @cached_property
    def tail(self) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the positive definite Hessian that hold beyond `trust_radius`."""
        gradient, hessian = self.features.compute_expansion(self.feature_weights)
        gradient, hessian = self.trend or (self.linear + gradient, self.quadratic + hessian)
        values, vectors = np.linalg.eigh(hessian)
        min_eigenvalue = MIN_EIGENVALUE * max(np.abs(values).max(), np.abs(self.linear).max())
        values = np.maximum(np.abs(values), min_eigenvalue)
        return gradient, (vectors * values) @ vectors.T

    def whiten(self, x: Any, xp: Any = np) -> Any:
        """The coordinates z, in which the region that was fitted has unit variance."""
        return self.reparameterization(x, xp) @ self.whitening

    def _is_within_radius(self, z: np.ndarray) -> bool:
        """Whether all the points are within the trust radius, so that the tail is not needed."""
        return bool((z * z).sum(axis=-1).max(initial=0) <= self.trust_radius**2)

    def _compute_shrinkage(self, x: Any, xp: Any) -> Any:
        # Scalars are folded into arrays, so that all surrogates of one form share compiled code.
        relative = self.reparameterization(x, xp) @ (self.whitening / self.trust_radius)
        return xp.maximum((relative * relative).sum(axis=-1, keepdims=True), 1.0) ** -0.5

    def scale_by(self, factor: float) -> Surrogate:
        """The surrogate times a positive ``factor``."""
        trend = self.trend and (factor * self.trend[0], factor * self.trend[1])
        return replace(self.with_coefficients(factor * self.coefficients), trend=trend)

    def __call__(self, x: Any, xp: Any = np) -> Any:
        """The loss at constrained values ``x``. ``xp`` is ``numpy`` or ``pytensor.tensor``."""
        z = self.whiten(x, xp)
        near = z if xp is np and self._is_within_radius(z) else z * self._compute_shrinkage(x, xp)
        terms = near * (self.linear + 0.5 * (near @ self.quadratic))
        if near is not z:
            gradient, hessian = self.tail
            terms = terms + (z - near) * (gradient + 0.5 * ((z + near) @ hessian))
        loss = (terms + np.full(self.rank, self.constant / self.rank)).sum(axis=-1)
        if self.features.count:
            loss = loss + self.features(near) @ self.feature_weights
        if self.log_weights.size:
            halves = np.outer(self.log_weights, [0.5, 0.5])  # A single weight is a scalar too.
            loss = loss + (self.reparameterization.compute_log_terms(x, xp) @ halves).sum(axis=-1)
        return loss

    def compute_gradient(self, x: np.ndarray) -> np.ndarray:
        """The gradient with respect to the constrained values."""
        z = self.whiten(x)
        if self._is_within_radius(z):
            gradient = (
                self.linear
                + z @ self.quadratic
                + self.features.compute_gradient(z, self.feature_weights)
            )
            return self.reparameterization.pull_back_gradient(
                x, gradient @ self.whitening.T, self.log_weights
            )
        shrinkage = self._compute_shrinkage(x, np)
        near = z * shrinkage
        tail_gradient, hessian = self.tail
        excess = self.linear - tail_gradient + near @ (self.quadratic - hessian)
        excess += self.features.compute_gradient(near, self.feature_weights)
        radial = (excess * near).sum(axis=1, keepdims=True) * near / self.trust_radius**2
        gradient = tail_gradient + z @ hessian + shrinkage * (excess - (shrinkage < 1.0) * radial)
        return self.reparameterization.pull_back_gradient(
            x, gradient @ self.whitening.T, self.log_weights
        )


def pack_triangle(symmetric: np.ndarray) -> np.ndarray:
    """The lower triangle of a matrix, row by row."""
    return symmetric[np.tril_indices(len(symmetric))]


def unpack_triangle(triangle: np.ndarray) -> np.ndarray:
    """Invert `pack_triangle`."""
    size = int(np.sqrt(2 * len(triangle)))
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = triangle
    return lower + np.tril(lower, -1).T
