"""Solving for β in Theorem 3.1 of RR-9521, from the distribution of the risk."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from pymc_gibbs.divergences.families import Divergence
from pymc_gibbs.divergences.risk_distribution import RiskDistribution
from pymc_gibbs.errors import ConvergenceError


@dataclass(frozen=True, eq=False)
class DensityRatio:
    """The density ratio dP/dQ as a function of the excess risk ℓ.

    Attributes
    ----------
    shift : float
        The position of ℓ = 0, in the sense of `Divergence`. With a pole it is log(δ/λ).
    """

    divergence: Divergence
    lam: float
    shift: float

    def compute_log(self, log_excess: np.ndarray) -> np.ndarray:
        """Return log dP/dQ."""
        scaled = log_excess - np.log(self.lam)
        with np.errstate(all="ignore"):
            if self.divergence.has_pole:
                return self.divergence.log_ratio(np.logaddexp(scaled, self.shift))
            return self.divergence.log_ratio(np.exp(scaled) + self.shift)

    def compute_log_masses(
        self, distribution: RiskDistribution
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return log ℓ, and the log mass under Q and under P, at each node of a distribution."""
        turning = self.shift if self.divergence.has_pole and np.isfinite(self.shift) else 0.0
        log_excess, log_mass = distribution.build_nodes(np.log(self.lam) + turning)
        return log_excess, log_mass, log_mass + self.compute_log(log_excess)

    def compute_log_total(self, distribution: RiskDistribution) -> np.ndarray:
        """Return the replicated log of the mass that the ratio gives."""
        log_p = self.compute_log_masses(distribution)[2]
        maximum = log_p.max()
        if not np.isfinite(maximum):
            return np.full(len(distribution.factors), maximum)
        with np.errstate(divide="ignore"):
            return maximum + np.log(distribution.sum_nodes(np.exp(log_p - maximum)))


@dataclass(frozen=True, eq=False)
class Solution:
    """A ratio with total mass one, or with the rest in an atom. The numbers are replicated."""

    ratio: DensityRatio
    beta: np.ndarray
    risk: np.ndarray
    divergence: np.ndarray
    atom: np.ndarray


def compute_critical_lam(distribution: RiskDistribution, divergence: Divergence) -> np.ndarray:
    """Return the replicated smallest λ with a solution. It is zero if every λ has one."""
    has_atom = not distribution.cut and distribution.excess[0] == 0
    if (
        not divergence.has_pole
        or has_atom
        or (distribution.cut and distribution.exponent <= divergence.order)
    ):
        return np.zeros(1)

    def compute_negative_log_total(log_lam: float) -> np.ndarray:
        return -DensityRatio(divergence, np.exp(log_lam), -np.inf).compute_log_total(distribution)

    typical = np.log(
        distribution.excess[
            np.argmax(
                distribution.log_mass[:-1] - np.where(np.isfinite(distribution.excess), 0, np.inf)
            )
        ]
    )
    return np.exp(_find_replicated_root(compute_negative_log_total, typical))


def solve_for_beta(
    distribution: RiskDistribution, divergence: Divergence, lam: float, *, relaxed: bool
) -> Solution:
    """Find the solution or, if `relaxed`, the limit of a minimizing sequence if there is none."""
    if relaxed:
        ratio = DensityRatio(divergence, lam, -np.inf)
        mass, excess, value = _compute_integrals(distribution, ratio)
        atom = np.maximum(1 - mass, 0)
        beta = np.array([-distribution.min_risk - lam * divergence.slope])
        return Solution(
            ratio, beta, distribution.min_risk + excess, value + divergence.slope * atom, atom
        )

    shifts = _find_replicated_root(
        lambda shift: DensityRatio(divergence, lam, shift).compute_log_total(distribution), 0.0
    )
    ratio = DensityRatio(divergence, lam, shifts[0])

    def compute_statistics(shift: float) -> np.ndarray:
        mass, excess, value = _compute_integrals(distribution, DensityRatio(divergence, lam, shift))
        return np.array([excess, value, mass])

    # Each replicate has different masses and a different root, close enough to linearize.
    results, step = compute_statistics(shifts[0]), _choose_difference_step(shifts[0])
    if len(shifts) > 1:
        results += np.outer(
            (compute_statistics(shifts[0] + step) - results)[:, 0] / step, shifts - shifts[0]
        )
    gaps = (
        np.exp(shifts[0]) * (1 + shifts - shifts[0]) - divergence.slope
        if divergence.has_pole
        else shifts
    )
    return Solution(
        ratio,
        lam * gaps - distribution.min_risk,
        distribution.min_risk + results[0],
        results[1],
        np.zeros(1),
    )


def _compute_integrals(
    distribution: RiskDistribution, ratio: DensityRatio
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the replicated mass, excess risk and D_f of the part of P with a density."""
    log_excess, log_q, log_p = ratio.compute_log_masses(distribution)
    log_x, divergence = ratio.compute_log(log_excess), ratio.divergence
    with np.errstate(all="ignore"):
        below = np.exp(log_q) * divergence.below(np.minimum(log_x, 0))
        above = np.exp(log_p) * divergence.above(np.maximum(log_x, 0))
        excess = np.where(np.isfinite(log_excess), np.exp(log_p + log_excess), 0)
    return (
        distribution.sum_nodes(np.exp(log_p)),
        distribution.sum_nodes(excess),
        distribution.sum_nodes(np.where(log_x > 0, above, below)),
    )


def _choose_difference_step(position: float) -> float:
    return 1e-6 * max(1, min(abs(position), 1e3), 1e-3 * abs(position))


def _find_replicated_root(function: Callable[[float], np.ndarray], start: float) -> np.ndarray:
    """Find the zero of a decreasing function, then that of each replicate by a Newton step."""

    def evaluate_compressed(position: float) -> float:
        return float(np.arcsinh(np.clip(function(position)[0], -1e300, 1e300)))

    direction = 1 if evaluate_compressed(start) > 0 else -1
    near, distance = start, 1.0
    while direction * evaluate_compressed(far := start + direction * distance) > 0:
        near, distance = far, distance * (3 if distance < 100 else 30)
        if distance > 1e290:
            raise ConvergenceError(
                "The equation for β has no root within floating point. Raise lam, or pass "
                "relaxed=True."
            )
    root = brentq(evaluate_compressed, near, far, xtol=1e-14, rtol=1e-15, maxiter=500)
    values, step = function(root), _choose_difference_step(root)
    if len(values) == 1:
        return np.array([root])
    return root - (values - values[0]) * step / (function(root + step)[0] - values[0])
