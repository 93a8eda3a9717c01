"""How much of a posterior's precision comes from the loss, direction by direction."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pymc_gibbs.calibration.latent import UnitLosses, coarse_steps, loss_gradients
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.numerics.gaussian import Gaussian

# Gradients are regressed on this many draws, and this many more for each coordinate. Slopes over
# steps are noisier, and take more.
FEWEST_DRAWS, DRAWS_PER_COORDINATE, DRAWS_FOR_STEPS = 256, 3, 1000
# A direction is left to the prior if the loss gives it less than this share of its precision. The
# second limit holds where the share has Monte Carlo error.
LEAST_SHARE, LEAST_NOISY_SHARE = 0.01, 0.1
# Against a hard wall, gradients show less precision than the draws have. They get at least this.
LEAST_PRECISION = 0.1


def spaced(points: np.ndarray, count: int) -> np.ndarray:
    """Take up to `count` of some draws, as far apart in their chains as can be."""
    return points[np.linspace(0, len(points) - 1, min(count, len(points))).astype(int)]


@dataclass(frozen=True, eq=False)
class Frame:
    """Coordinates z, in which the posterior's precision is the identity and the loss's is diagonal.

    Attributes
    ----------
    centre : ndarray
        The posterior mean.
    axes : ndarray
        A point is ``centre + axes @ z``. Latent effects follow by their regression on the rest.
    inverse : ndarray
        From a displacement to z.
    shares : ndarray
        The loss's share of the precision along the first axes. The others are the prior's.
    optimum : ndarray
        Where the loss alone is least, along those first axes.
    """

    centre: np.ndarray
    axes: np.ndarray
    inverse: np.ndarray
    shares: np.ndarray
    optimum: np.ndarray

    @classmethod
    def of(cls, losses: UnitLosses, points: np.ndarray) -> Frame:
        """Regress the gradients of the loss and of the prior on the draws."""
        density, shared, size = losses.density, losses.shared, int(losses.shared.sum())
        whole, gaussian, rough = (
            Gaussian.from_draws(points),
            Gaussian.from_draws(points[:, shared]),
            has_discontinuities(density),
        )
        count = DRAWS_FOR_STEPS if rough else FEWEST_DRAWS + DRAWS_PER_COORDINATE * size
        some = spaced(points, count)
        slopes = loss_gradients(density, some, coarse_steps(whole) if rough else None)[:, shared]
        priors = -density.compute_log_reference(some, gradient=True)[:, 1:][:, shared]
        finite = np.isfinite(slopes + priors).all(axis=1)
        white = gaussian.whiten(some[finite][:, shared])
        slopes, priors = (
            gaussian.whiten_gradients(slopes[finite]),
            gaussian.whiten_gradients(priors[finite]),
        )
        if finite.sum() <= 2 * size or not slopes.any():
            raise GibbsError("The loss has no slope in the parameters, so it cannot be calibrated.")

        # The loss depends on no direction outside this span, which the prior then keeps exactly.
        _, lengths, span = np.linalg.svd(slopes, full_matrices=False)
        span = span[lengths > 1e-7 * lengths[0]].T
        prior_slope, prior = _regressed(priors, white)
        if losses.latent:  # Gradients hold the effects fixed, whereas the draws integrate them out.
            slope, curvature = -span.T @ prior_slope, span.T @ (np.eye(size) - prior) @ span
        else:
            slope, curvature = _regressed(slopes @ span, white @ span)
        curvature = span @ _at_least(curvature, 0) @ span.T
        precision = _at_least(curvature + _at_least(prior, 0), LEAST_PRECISION)
        shares, turn = (array[..., ::-1] for array in linalg.eigh(curvature, precision))
        least = LEAST_NOISY_SHARE if rough or losses.latent else LEAST_SHARE
        shares = np.minimum(shares[shares > least], 1)

        inverse = np.zeros((size, density.size))
        inverse[:, shared] = np.linalg.inv(gaussian.root @ turn)
        centred = points - whole.mean
        axes = np.linalg.lstsq(centred @ inverse.T, centred)[0].T
        axes[shared] = gaussian.root @ turn
        optimum = -(span @ slope @ turn)[: len(shares)] / shares
        return cls(whole.mean, axes, inverse, shares, optimum)

    def coordinates(self, points: np.ndarray) -> np.ndarray:
        """Return z for each point."""
        return (points - self.centre) @ self.inverse.T

    @property
    def loss_axes(self) -> np.ndarray:
        """The first axes, scaled so that the loss has a curvature of 1 along each."""
        return self.axes[:, : len(self.shares)] / np.sqrt(self.shares)

    @property
    def estimate(self) -> np.ndarray:
        """The point at which the loss alone is least."""
        return self.centre + self.axes[:, : len(self.shares)] @ self.optimum


def _regressed(gradients: np.ndarray, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient at zero, and the symmetric matrix of its slopes."""
    fit = np.linalg.lstsq(np.column_stack([np.ones(len(white)), white]), gradients)[0]
    return fit[0], (fit[1:] + fit[1:].T) / 2


def _at_least(matrix: np.ndarray, floor: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, floor) @ vectors.T
