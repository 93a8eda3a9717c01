"""Coordinates in which a loss may be simple.

A reparameterization is a function of the variables' constrained values and of nothing else, so it
does not depend on the priors or transforms of the site that chose it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

# What is known about a coordinate's range.
REAL, POSITIVE, UNIT, SIMPLEX = range(4)
# Powers that turn a standard deviation, a variance or a precision into a standard deviation.
POWERS = (1.0, 0.5, -0.5)
MAX_SCALES = 4
# Scale offsets to try, as multiples of the scale at the origin.
SCALE_OFFSETS = tuple(1.5 ** np.arange(2.0, -10.0, -1.0))


@dataclass(frozen=True, eq=False)
class Reparameterization:
    """A map from constrained values to coordinates that vanish at ``origin``.

    Attributes
    ----------
    ranges : ndarray of int
        REAL, POSITIVE, UNIT (between 0 and 1) or SIMPLEX (an element of a simplex), per coordinate.
    origin : ndarray
        A point inside the support.
    finite_at_zero : ndarray of bool
        The coordinates in which the loss has a finite limit at zero, as in the scale of a random
        effect. Their links are shifted to stay finite there, so no spurious barrier can arise.
    linked : bool
        Whether POSITIVE coordinates take a log and UNIT ones a logit.
    scale : int
        The coordinate that divides the unlinked ones, or -1. A location-scale likelihood is
        convex in (location / scale, 1 / scale), and a Gaussian one is quadratic there.
    power : float
        The power of that coordinate which is the scale.
    unscaled_indices : tuple of int
        The coordinates that the scale does not divide.
    scale_offset : float
        The scale is sqrt(x² + scale_offset²), as a group's mean varies by its effect and by its
        noise.
    """

    ranges: np.ndarray
    origin: np.ndarray
    finite_at_zero: np.ndarray
    linked: bool = True
    scale: int = -1
    power: float = 1.0
    unscaled_indices: tuple[int, ...] = ()
    scale_offset: float = 0.0

    @cached_property
    def _is_scale(self) -> np.ndarray:
        return np.arange(len(self.ranges)) == self.scale

    @cached_property
    def _logged(self) -> np.ndarray:
        return np.isin(self.ranges, (POSITIVE, UNIT)) & self.linked & ~self._is_scale

    @cached_property
    def _divided(self) -> np.ndarray:
        unscaled = np.isin(np.arange(len(self.ranges)), self.unscaled_indices) | (
            self.ranges == SIMPLEX
        )
        return ~self._logged & ~self._is_scale & ~unscaled

    @cached_property
    def _log_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The unlinked coordinates whose log(x) is a term, and those whose log(1 - x) is."""
        unlinked = ~self._logged
        return (
            np.flatnonzero(unlinked & (self.ranges != REAL)),
            np.flatnonzero(unlinked & (self.ranges == UNIT) & ~self._is_scale),
        )

    @cached_property
    def log_signs(self) -> np.ndarray:
        """The sign that each log term's coefficient needs for the loss to be bounded below."""
        lower, upper = self._log_terms
        signs = np.where(lower == self.scale, np.sign(self.power), -1.0)
        return np.concatenate([signs, -np.ones(len(upper))])

    def _shift_from_zero(self, x: Any, xp: Any = np) -> Any:
        lifted = x + self.finite_at_zero * self.origin
        if not self.scale_offset:
            return lifted
        squares = x * x + np.where(self._is_scale, self.scale_offset**2, 1.0)
        return xp.where(self._is_scale, xp.sqrt(squares), lifted)

    def _compute_shift_rate(self, x: np.ndarray) -> np.ndarray:
        """The derivative of the log of `_shift_from_zero`, wherever that is positive."""
        lifted = np.where(self.ranges == REAL, 1.0, self._shift_from_zero(x))
        return np.where(self._is_scale & (self.scale_offset > 0), x / lifted, 1.0) / lifted

    def _compute_upper_gap(self, x: Any) -> Any:
        return 1.0 + self.finite_at_zero * (1.0 - self.origin) - x

    def _compute_gaps(self, x: Any, xp: Any) -> tuple[Any, Any]:
        """The numerator and the denominator under each link's log."""
        logit = self._logged & (self.ranges == UNIT)
        above = xp.where(self._logged, self._shift_from_zero(x, xp), 1.0)
        if not logit.any():
            return above, 1.0
        return above, xp.where(logit, self._compute_upper_gap(x), 1.0)

    def _apply_link(self, x: Any, xp: Any) -> Any:
        if not self._logged.any():
            return x
        above, below = self._compute_gaps(x, xp)
        return xp.where(self._logged, xp.log(above / below), x)

    def _compute_scale_ratio(self, x: Any, xp: Any = np) -> Any:
        unit = self._is_scale / self._shift_from_zero(self.origin)[self.scale]
        return (self._shift_from_zero(x, xp) @ unit)[..., None] ** -self.power

    def __call__(self, x: Any, xp: Any = np) -> Any:
        """The coordinates of ``x``. ``xp`` is ``numpy`` or ``pytensor.tensor``."""
        t = self._apply_link(x, xp) - self._apply_link(self.origin, np)
        if self.scale < 0:
            return t
        ratio = self._compute_scale_ratio(x, xp)
        return xp.where(self._is_scale, ratio - 1.0, xp.where(self._divided, t * ratio, t))

    def compute_log_terms(self, x: Any, xp: Any = np) -> Any:
        """The log terms, which normalizing constants and conjugate likelihoods are made of."""
        lower, upper = self._log_terms
        gaps = [self._shift_from_zero(x, xp)[..., lower], self._compute_upper_gap(x)[..., upper]]
        return xp.log(xp.concatenate(gaps, axis=-1))

    def _compute_jacobian(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobian's diagonal, and the rest of the scale's column. All else is zero."""
        above, below = self._compute_gaps(x, np)
        diagonal = 1.0 / above + (self._logged & (self.ranges == UNIT)) / below
        if self.scale < 0:
            return diagonal, np.zeros_like(x)
        ratio, rate = (
            self._compute_scale_ratio(x),
            -self.power * self._compute_shift_rate(x)[:, self.scale, None],
        )
        diagonal = np.where(self._is_scale, ratio * rate, np.where(self._divided, ratio, diagonal))
        return diagonal, np.where(self._divided, self(x) * rate, 0.0)

    def push_gradient(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Turn gradients in the constrained values into gradients in the new coordinates."""
        diagonal, column = self._compute_jacobian(x)
        pushed = gradient / diagonal
        pushed[:, self.scale] -= (column * pushed).sum(axis=1) / diagonal[:, self.scale]
        return pushed

    def pull_back_gradient(
        self, x: np.ndarray, gradient: np.ndarray, log_weights: np.ndarray
    ) -> np.ndarray:
        """Undo `push_gradient`, and add the gradient of ``compute_log_terms(x) @ log_weights``."""
        diagonal, column = self._compute_jacobian(x)
        pulled = gradient * diagonal
        pulled[:, self.scale] += (column * gradient).sum(axis=1)
        lower, upper = self._log_terms
        pulled[:, lower] += log_weights[: len(lower)] * self._compute_shift_rate(x)[:, lower]
        pulled[:, upper] -= log_weights[len(lower) :] / self._compute_upper_gap(x)[:, upper]
        return pulled


def iter_candidates(
    plain: Reparameterization, scalars: np.ndarray, find_unscaled: Callable[[int], tuple[int, ...]]
) -> Iterator[Reparameterization]:
    """Yield the candidate reparameterizations, simplest first.

    ``scalars`` marks the scalar variables, and `find_unscaled` gives a scale's `unscaled_indices`.
    """
    bounded = np.isin(plain.ranges, (POSITIVE, UNIT))
    yield plain
    if bounded.any():
        yield replace(plain, linked=False)
    for scale in np.flatnonzero(bounded & (scalars | plain.finite_at_zero))[:MAX_SCALES].tolist():
        scaled = replace(plain, scale=scale, unscaled_indices=find_unscaled(scale))
        if plain.finite_at_zero[scale]:
            yield from (
                replace(scaled, scale_offset=plain.origin[scale] * offset)
                for offset in SCALE_OFFSETS
            )
            continue
        yield from (replace(scaled, power=power) for power in POWERS)
        if bounded.sum() > 1:
            yield replace(scaled, linked=False)
