"""The spread that a posterior needs in every direction, and the map that gives it that spread."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_gibbs.calibration.frame import Frame, spaced
from pymc_gibbs.calibration.influence import unit_scores
from pymc_gibbs.calibration.latent import UnitLosses
from pymc_gibbs.calibration.posteriors import NO_VARIATION, no_solution
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.sandwich import Scores, compute_matrix_power, inflate_to_student_t

# Before a direction's variance is cut below this share, or cut at all if some variable has a bound,
# the loss is checked to rise on both sides: this many standard deviations out, around some draws.
CHECKED_BELOW, REACH, DRAWS_CHECKED = 0.25, 3.0, 8
# As shares of a parabola's rise. Below the first the direction is not narrowed, and below the
# second the loss counts as having no minimum there.
SKEWED_RISE, FLAT_RISE = 0.5, 0.1


@dataclass(frozen=True, eq=False)
class Sandwich:
    """The sampling covariance of a loss's minimizer, along the `loss_axes` of a frame.

    The loss is reshaped to that covariance, and the prior is kept (Chandler and Bate, 2007).

    Attributes
    ----------
    plain : ndarray
        The covariance without corrections.
    covariance : ndarray
        With the corrections for leverage and for few units.
    one_sided : ndarray
        The directions, as columns, in which the loss has no minimum. They are left as they are.
    """

    frame: Frame
    scores: Scores
    plain: np.ndarray
    covariance: np.ndarray
    one_sided: np.ndarray

    @classmethod
    def of(
        cls, losses: UnitLosses, copies: np.ndarray, points: np.ndarray, ci_prob: float
    ) -> Sandwich:
        """Estimate it from the draws of one fit."""
        frame = Frame.of(losses, points)
        if not len(frame.shares):
            raise no_solution("the prior alone determines the parameters")
        plain = unit_scores(losses, copies, frame, points)
        scores = plain.correct_for_leverage()
        values, vectors = np.linalg.eigh(scores.compute_covariance())
        if not values[-1] > 0:
            raise no_solution(NO_VARIATION)
        checked = values < (1 if losses.density.geometry.transformed.any() else CHECKED_BELOW)
        rises = np.ones(len(values))
        rises[checked] = _rises(losses, frame, spaced(points, DRAWS_CHECKED), vectors[:, checked])
        values, flat = np.where(rises < SKEWED_RISE, 1, values), rises < FLAT_RISE
        covariance = np.eye(len(values))
        if not flat.all():
            kept = vectors[:, ~flat]
            directions = (frame.loss_axes * frame.shares)[losses.shared].T
            directions = directions[:, (kept.T @ directions).any(axis=0)]
            degrees = scores.compute_diagnostics(kept @ kept.T @ directions).degrees
            wider = inflate_to_student_t(
                np.diag(values[~flat]), kept.T @ directions, degrees, ci_prob
            )
            covariance += kept @ (wider - np.eye(len(wider))) @ kept.T
        return cls(frame, scores, plain.compute_covariance(), covariance, vectors[:, flat])

    @cached_property
    def target(self) -> Gaussian:
        """The reshaped posterior to second order, in the frame's coordinates."""
        shares, size = self.frame.shares, len(self.frame.inverse)
        roots, own = np.sqrt(shares), slice(len(shares))
        change = roots[:, None] * np.linalg.inv(self.covariance) * roots - np.diag(shares)
        mean, precision = np.zeros(size), np.eye(size)
        precision[own, own] += change
        mean[own] = np.linalg.solve(precision[own, own], change @ self.frame.optimum)
        return Gaussian(mean, compute_matrix_power(precision, -0.5))

    def stretch(self, power: float = 1.0) -> np.ndarray:
        """Return the matrix by which the loss is stretched about the estimate, or its inverse."""
        frame, size = self.frame, len(self.frame.shares)
        change = compute_matrix_power(self.covariance, power / 2) - np.eye(size)
        to_loss_axes = np.sqrt(frame.shares)[:, None] * frame.inverse[:size]
        return np.eye(len(frame.centre)) + frame.loss_axes @ change @ to_loss_axes


def _rises(
    losses: UnitLosses, frame: Frame, points: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return the lesser rise of the loss on the two sides of the estimate, over a parabola's.

    There is none for a level with no events, or at a bound. The scores are then near zero, although
    the data say little, and a sandwich would make the interval far too short.
    """
    steps = REACH * (frame.loss_axes @ directions).T
    steps = np.concatenate([0 * points[:1], steps, -steps])
    around = points - points.mean(axis=0) + frame.estimate + steps[:, None]
    totals = losses.density.compute_total_loss(around.reshape(-1, points.shape[1])).reshape(
        len(steps), -1
    )
    rises = np.median(totals[1:] - totals[0], axis=1).reshape(2, -1)
    return np.nan_to_num(rises, nan=np.inf).min(axis=0) / (REACH**2 / 2)
