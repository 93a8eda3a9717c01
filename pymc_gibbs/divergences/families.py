"""The six divergences of RR-9521, in forms that neither overflow nor cancel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import wrightomega

type Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Divergence:
    """What the solver needs of a strictly convex f. The solution is dP/dQ = x, with f'(x) = -u.

    If f' is bounded, x has a pole at u = -`slope`. Positions are then given as the log of the
    distance from it, since that distance can be smaller than any float.

    Attributes
    ----------
    log_ratio : callable
        log x, from u, or from log(u + `slope`) if there is a pole.
    below, above : callable
        f(x) for x ≤ 1, and f(x)/x for x ≥ 1, from log x.
    slope : float
        The limit of f'.
    order : float
        Near the pole, x grows as the distance to the power of minus this.
    """

    name: str
    log_ratio: Function
    below: Function
    above: Function
    slope: float = np.inf
    order: float = 0.0

    @property
    def has_pole(self) -> bool:
        return bool(np.isfinite(self.slope))

    def __repr__(self) -> str:
        return f"FDivergence({self.name!r})"


def _compute_log_expm1_exp(log_gap: np.ndarray) -> np.ndarray:
    gap = np.exp(np.maximum(log_gap, -40))
    return np.where(log_gap < -40, log_gap, gap + np.log(-np.expm1(-gap)))


def _compute_log_omega(argument: np.ndarray) -> np.ndarray:
    omega = wrightomega(argument).real
    return np.where(argument < 0, argument - omega, np.log(omega))


def _compute_x_log_x(log_x: np.ndarray) -> np.ndarray:
    return np.exp(log_x) * np.maximum(log_x, -800)


def _compute_jensen_shannon(log_x: np.ndarray) -> np.ndarray:
    return _compute_x_log_x(log_x) - (1 + np.exp(log_x)) * np.log1p(np.expm1(log_x) / 2)


def _make_mirrored(below: Function) -> Function:
    """For a symmetric divergence, f(x)/x = f(1/x)."""
    return lambda log_x: below(-log_x)


def _compute_jeffreys(log_x: np.ndarray) -> np.ndarray:
    return np.expm1(log_x) * log_x


def _compute_hellinger(log_x: np.ndarray) -> np.ndarray:
    return np.expm1(log_x / 2) ** 2


KL = Divergence("kl", lambda u: -1 - u, _compute_x_log_x, lambda log_x: log_x)
NAMED = {
    divergence.name: divergence
    for divergence in (
        KL,
        Divergence(
            "reverse_kl", np.negative, np.negative, _make_mirrored(_compute_x_log_x), 0.0, 1
        ),
        Divergence(
            "jeffreys",
            lambda u: -_compute_log_omega(1 + u),
            _compute_jeffreys,
            _make_mirrored(_compute_jeffreys),
        ),
        Divergence(
            "hellinger",
            lambda z: -2 * z,
            _compute_hellinger,
            _make_mirrored(_compute_hellinger),
            1.0,
            2,
        ),
        Divergence(
            "jensen_shannon",
            lambda z: -_compute_log_expm1_exp(z),
            _compute_jensen_shannon,
            _make_mirrored(_compute_jensen_shannon),
            np.log(2),
            1,
        ),
        # The report's formula goes negative. The optimum clips it inside the equation for β.
        Divergence(
            "chi_squared",
            lambda u: np.log(np.maximum(1 - u / 2, 0)),
            lambda log_x: np.expm1(log_x) ** 2,
            lambda log_x: -np.expm1(log_x) * np.expm1(-log_x),
        ),
    )
}
