"""Each unit's score and curvature, from its losses at a posterior's draws.

No derivative is taken at a point, so kinks and jumps are smoothed on the posterior's own scale.
This is the infinitesimal jackknife (Giordano and Broderick, 2023), with a regression in place of
its covariances, which removes most of their Monte Carlo noise.
"""

import numpy as np

from pymc_gibbs.calibration.frame import Frame, spaced
from pymc_gibbs.calibration.latent import UnitLosses, loss_gradients
from pymc_gibbs.density.density import SMALL_BLOCK
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.numerics.sandwich import Scores
from pymc_gibbs.numerics.units import sum_by_unit

# The regression takes this many draws, and this many more for each direction. A loss with jumps is
# far from linear in every row that matters, so it takes all the draws.
FEWEST_DRAWS, DRAWS_PER_DIRECTION = 512, 4
# With latent effects, slopes are taken over this many standard deviations, at this many draws.
STEP, DRAWS_FOR_EFFECTS = 0.25, 1000
# The mean curvature is at least the draws' precision, up to noise. Where it is far above that, the
# posterior is skewed, as for a variance near zero, and the curvature would overstate what is known.
CURVATURES = 0.8, 1.5


def unit_scores(losses: UnitLosses, copies: np.ndarray, frame: Frame, points: np.ndarray) -> Scores:
    """Return the scores along the frame's `loss_axes`."""
    if losses.latent:
        return _with_effects(losses, copies, frame, spaced(points, DRAWS_FOR_EFFECTS))
    size, rough = len(frame.shares), has_discontinuities(losses.density)
    points = points if rough else spaced(points, FEWEST_DRAWS + DRAWS_PER_DIRECTION * size)
    centre, positions = points.mean(axis=0), _positions(frame, points)
    # The last column gives twice the mean loss above that at the centre: the entry's leverage.
    matrix = np.zeros((len(points) + 1, size + 1))
    matrix[:-1, :-1], matrix[:-1, -1] = np.linalg.pinv(positions).T, 2 / len(points)
    if np.isfinite(losses.density.compute_total_loss(centre[None])).all():
        matrix[-1, -1] = -2
    else:
        centre, rough = points[0], True
    projected = losses.density.project_losses(np.vstack([points, centre]), matrix)
    slopes, leverages = projected[:, :-1], np.maximum(projected[:, -1], 0)
    totals = sum_by_unit(slopes, losses.units, len(copies))
    if rough:  # A jump has no curvature. The rows that are near one share that of the whole loss.
        return Scores.from_totals(totals, copies, slopes, losses.units)
    # A row's loss is curved along its own slope, as it is in any regression.
    spreads = np.einsum("ij,ij->i", slopes @ np.atleast_2d(np.cov(positions.T, bias=True)), slopes)
    factors = slopes * np.sqrt(leverages / np.maximum(spreads, 1e-300))[:, None]
    return Scores.from_totals(totals, copies, factors, losses.units)


def _positions(frame: Frame, points: np.ndarray) -> np.ndarray:
    positions = frame.coordinates(points)[:, : len(frame.shares)] * np.sqrt(frame.shares)
    return positions - positions.mean(axis=0)


def _with_effects(
    losses: UnitLosses, copies: np.ndarray, frame: Frame, points: np.ndarray
) -> Scores:
    """Average each unit's slopes over its effects, which gives those of its marginal loss.

    That holds however the effects move along with the step. Following their regression on the
    other parameters takes out most of the noise, whether the model is centred or not.
    """
    density, size = losses.density, len(frame.shares)
    design = np.column_stack([np.ones(len(points)), _positions(frame, points)])
    lengths = STEP * np.sqrt(frame.shares)
    steps = np.multiply.outer([1, -1], (frame.loss_axes * lengths).T)[:, :, None]
    products, squares = np.zeros((len(copies), size, size + 1)), np.zeros((size, size))
    chunks = max(1, len(points) * size * len(losses.units) // SMALL_BLOCK)
    for own in np.array_split(np.arange(len(points)), min(chunks, len(points))):
        values = (
            density.compute_losses((points[own] + steps).reshape(-1, density.size))
            * density.weights
        )
        ahead, behind = np.where(density.weights == 0, 0, values).reshape(2, -1, len(losses.units))
        slopes = sum_by_unit((ahead - behind).T, losses.units, len(copies))
        slopes = slopes.reshape(len(copies), size, len(own)) / (2 * lengths[:, None])
        products += slopes @ design[own]
        squares += np.tensordot(slopes, slopes, ((0, 2), (0, 2)))
    if not np.isfinite(squares).all():
        raise GibbsError(
            "The loss is infinite beside some draws, so its slopes are unknown. Give the variables "
            "priors whose support excludes those values."
        )
    fits = products @ np.linalg.inv(design.T @ design)
    totals = fits[..., 0]
    if not has_discontinuities(density):
        # By Louis' (1982) identity, the marginal curvature is that with the effects known, less
        # the variance of the slopes.
        gradients = loss_gradients(density, (points + steps).reshape(-1, density.size))
        ahead, behind = gradients.reshape(2, size, len(points), -1).mean(axis=2) @ frame.loss_axes
        missing = (squares - np.tensordot(fits, products, ((0, 2), (0, 2)))) / len(points)
        curvature = (ahead - behind) / (2 * lengths[:, None]) - missing
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        totals = totals @ (vectors / np.clip(values, *CURVATURES)) @ vectors.T
    values, vectors = np.linalg.eigh(fits[..., 1:] + fits[..., 1:].mT)
    factors = (vectors * np.sqrt(np.maximum(values, 0))[:, None]).mT
    owners = np.repeat(np.arange(len(copies)), size)
    return Scores.from_totals(totals, copies, factors.reshape(len(owners), -1), owners)
