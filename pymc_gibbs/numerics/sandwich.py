"""The covariance of an estimate from its units' scores, corrected for few units and high leverage.

Everything here is in coordinates in which the Hessian of the whole loss is the identity.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_gibbs.numerics.units import sum_by_unit

# Below this total leverage, two terms of a series correct a unit's score to within half a percent.
LOW_LEVERAGE = 0.2
# A unit with more leverage than this in some direction is fitted almost exactly there, so its score
# says nothing of its variance. The model-based variance is used instead.
FULL_LEVERAGE = 0.8
# With fewer degrees of freedom a t law has no variance for a posterior to match.
MIN_DEGREES = 2.0
# The elements of units × directions that are held at once.
BLOCK = 2**22


def compute_matrix_power(matrix: np.ndarray, power: float) -> np.ndarray:
    """Raise a positive semi-definite matrix to a power, leaving its null space at zero."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > 1e-12 * values.max(initial=0)
    return vectors[:, kept] * values[kept] ** power @ vectors[:, kept].T


class VarianceDiagnostics(NamedTuple):
    """How well the units determine the sampling variance in each of some directions.

    Attributes
    ----------
    degrees : ndarray
        Satterthwaite's degrees of freedom.
    skewness : ndarray
        Of the estimate. It is 1 or -1 if all its variance comes from one unit.
    unmeasured : ndarray
        The fraction of the variance that is model-based, since one unit alone determines it.
    """

    degrees: np.ndarray
    skewness: np.ndarray
    unmeasured: np.ndarray


@dataclass(frozen=True, eq=False)
class Scores:
    """The gradient of each unit's loss at the estimate, and the unit's contribution to the Hessian.

    Attributes
    ----------
    values : ndarray
        The score of one copy of each unit.
    frequency_weights : ndarray
    factors, owners : ndarray
        The Hessian of one copy of a unit is the sum of the outer products of the factors it owns.
    unmeasured : ndarray
        Likewise, the Hessian in the directions that one unit alone determines.
    """

    values: np.ndarray
    frequency_weights: np.ndarray
    factors: np.ndarray
    owners: np.ndarray
    unmeasured: np.ndarray

    @classmethod
    def from_totals(
        cls,
        totals: np.ndarray,
        frequency_weights: np.ndarray,
        factors: np.ndarray,
        owners: np.ndarray,
    ) -> Scores:
        """Take the scores and factors of all the copies together, at a point near the estimate."""
        each = np.maximum(frequency_weights, 1)[:, None]
        factors = factors @ compute_matrix_power(factors.T @ factors, -0.5) / np.sqrt(each[owners])
        scores = cls(totals / each, frequency_weights, factors, owners, factors[:0])
        step = np.broadcast_to(totals.sum(axis=0), totals.shape)
        scores.values[:] -= scores._multiply_by_hessians(step)
        scores.values[:] -= frequency_weights @ scores.values / frequency_weights.sum()
        return scores

    def _sum_by_unit(self, values: np.ndarray) -> np.ndarray:
        return sum_by_unit(values, self.owners, len(self.frequency_weights))

    def _multiply_by_hessians(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply each unit's vector by its Hessian."""
        projections = np.einsum("ij,ij->i", self.factors, vectors[self.owners])
        return self._sum_by_unit(self.factors * projections[:, None])

    def correct_for_leverage(self) -> Scores:
        """Undo the shrinkage of each score by its unit's leverage (Bell and McCaffrey, 2002)."""
        once = self._multiply_by_hessians(self.values)
        values = self.values + once / 2 + self._multiply_by_hessians(once) * 3 / 8
        factors, unmeasured = self.factors.copy(), [self.unmeasured]
        for unit in np.flatnonzero(
            self._sum_by_unit(np.square(factors).sum(axis=1)) > LOW_LEVERAGE
        ):
            selected = self.owners == unit
            _, lengths, axes = np.linalg.svd(factors[selected], full_matrices=False)
            full = lengths**2 > FULL_LEVERAGE
            gains = np.where(full, 0, np.maximum(1 - lengths**2, 1e-9) ** -0.5)
            values[unit] = self.values[unit] + (gains - 1) * (axes @ self.values[unit]) @ axes
            factors[selected] -= factors[selected] @ axes[full].T @ axes[full]
            unmeasured.append(axes[full])
        return Scores(
            values, self.frequency_weights, factors, self.owners, np.concatenate(unmeasured)
        )

    def compute_covariance(self) -> np.ndarray:
        """Return the covariance of the estimate.

        With fewer units than directions, those that the scores miss get the least variance seen.
        """
        total = (
            self.values.T * self.frequency_weights @ self.values
            + self.unmeasured.T @ self.unmeasured
        )
        values, vectors = np.linalg.eigh(total)
        rank = min(len(values), int(self.frequency_weights.sum()) - 1 + len(self.unmeasured))
        return vectors * np.maximum(values, max(values[-rank], 1e-9 * values[-1])) @ vectors.T

    def compute_diagnostics(self, directions: np.ndarray) -> VarianceDiagnostics:
        """Assess the variance along each column of `directions`."""
        parts = max(1, directions.shape[1] * len(self.factors) // BLOCK)
        chunks = np.array_split(directions, min(parts, directions.shape[1]), axis=1)
        return VarianceDiagnostics(
            *np.hstack([self._compute_block_diagnostics(chunk) for chunk in chunks])
        )

    def _compute_block_diagnostics(self, directions: np.ndarray) -> np.ndarray:
        directions = directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-300)
        effects = self.values @ directions
        squares = np.square(effects)
        assumed = np.square(self.unmeasured @ directions).sum(axis=0)
        variance = np.maximum(self.frequency_weights @ squares + assumed, 1e-300)
        leverages = self._sum_by_unit(np.square(self.factors @ directions))
        degrees = 1 / np.maximum(self.frequency_weights @ np.square(leverages), 1e-9) - 1
        skewness = self.frequency_weights @ (squares * effects) / np.maximum(variance**1.5, 1e-300)
        return np.array([np.maximum(degrees, MIN_DEGREES), skewness, assumed / variance])


def inflate_to_student_t(
    covariance: np.ndarray, directions: np.ndarray, degrees: np.ndarray, ci_prob: float
) -> np.ndarray:
    """Widen a covariance so that its normal intervals along some directions are t intervals.

    No direction is widened more than the most that is asked, so contrasts stay as sharp as they
    should, however correlated the parameters are.
    """
    level, root = (1 + ci_prob) / 2, compute_matrix_power(covariance, 0.5)
    inflation = (special.stdtrit(degrees, level) / special.ndtri(level)) ** 2
    axes = root @ directions
    axes /= np.linalg.norm(axes, axis=0)
    # The ridge lets nearly parallel directions share one factor.
    overlaps = np.square(axes.T @ axes) + 0.02 * np.eye(len(inflation))
    amounts = np.linalg.solve(overlaps, inflation - np.median(inflation))
    values, vectors = np.linalg.eigh(axes * amounts @ axes.T)
    return (
        root
        @ (vectors * np.clip(values + np.median(inflation), 1, inflation.max()))
        @ vectors.T
        @ root
    )
