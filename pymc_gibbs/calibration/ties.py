"""Estimates that tied rows hold in place, as with the median of some counts.

Tied rows have their kinks in one place, so the slope of the whole loss jumps there. An estimate
leaves that place only if another sample shifts the slope by as much. For a quantile, the jump in
the slope's standard errors equals the gap between neighbouring values in the estimate's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_gibbs.calibration.quantities import Quantities
from pymc_gibbs.calibration.rivals import could_be_preferred
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.errors import ConvergenceError, format_names
from pymc_gibbs.measure.units import Units
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.optimize import maximize
from pymc_gibbs.numerics.units import sum_by_unit

# One row's kink gives a gap of at most 2. Beyond that, the true value may lie over a standard error
# from the interval's middle. Past the second gap, a 95% interval fits between neighbouring values.
NOTABLE_GAP, WIDEST_GAP = 2.1, 3.92
# Slopes are compared at pairs of opposite points, at these shares of the posterior's spread. A jump
# is the same at every distance, unlike a bend that is merely sharp.
PAIRS, RADII = 16, (1e-2, 1e-4, 1e-6)
# In those shares too: how far to the side each row's slope is taken, and over what step.
SIDE, STEP = 0.3, 1e-5
# Between two values the loss may be flat. Changing the weights by this share tilts it toward one.
TILT = 0.1
# The minimum is sought at this multiple of the power, where the prior counts for little.
COLDER, MOST_STEPS, TOLERANCE = 100.0, 100, 1e-4
# A row counts as fitted within these shares of the change that the posterior makes in its loss.
FITTED_WITHIN = 1.0, 0.2
REMEDY = (
    "Add uniform noise to a count or a rounded outcome, choose a loss without kinks (logistic in "
    "place of hinge), or move a penalty into the prior."
)


def check_ties(density: Density, near: Gaussian, units: Units, quantities: Quantities) -> list[str]:
    """Refuse quantities that ties leave no interval. Return a caution for mild or nearby ties."""
    if has_discontinuities(density) or density.geometry.discrete.any():
        return []
    ties = _Ties(density, near, units, quantities)
    signs = np.random.default_rng(0).choice([-1, 1], density.weights.size)
    tilted = density.weights * (1 + TILT * signs)
    estimate = ties.minimum(tilted, near.mean)
    if not ties.has_kink(estimate):
        return []
    gaps = ties.gaps(tilted, estimate)
    if held := ties.names(gaps > WIDEST_GAP):
        raise ConvergenceError(
            f"Calibration failed: tied values hold {held} in place, so that the estimate hardly "
            f"varies between samples. {REMEDY}"
        )
    weights, nearby = ties.toward_exact_fits(estimate)
    if could_be_preferred(density, units, nearby[None], estimate[None], least_error=0)[0]:
        gaps = np.maximum(gaps, ties.gaps(weights, nearby))
    if stepping := ties.names(gaps > NOTABLE_GAP):
        return [
            f"Tied values make {stepping} move in steps from one sample to another, so the "
            f"interval may miss more often than it should. {REMEDY}"
        ]
    return []


@dataclass(frozen=True, eq=False)
class _Ties:
    """The kinks of a loss, on the scale of a Gaussian that is `near` its posterior."""

    density: Density
    near: Gaussian
    units: Units
    quantities: Quantities

    @cached_property
    def arms(self) -> np.ndarray:
        """Some displacements of the posterior's size, which are the same on every seed."""
        return self.near.unwhiten(
            np.random.default_rng(0).standard_normal((PAIRS, self.density.size))
        )

    def names(self, chosen: np.ndarray) -> str:
        """List some of the quantities."""
        return format_names([self.quantities.labels[at] for at in np.flatnonzero(chosen)])

    def minimum(self, weights: np.ndarray, start: np.ndarray, share: float = 1.0) -> np.ndarray:
        """Minimize the loss under some weights, on a `share` of the posterior's scale."""
        density = self.density.with_weights(weights)

        def height(points: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            found = density.evaluate(points, COLDER)
            return found.logp / (COLDER * share), found.gradient / (COLDER * share)

        smooth, metric = density.geometry.continuous_mask, self.near.with_mean(start, share)
        found = maximize(height, start[None], smooth, metric, steps=MOST_STEPS, tolerance=TOLERANCE)
        return found[0][0]

    def toward_exact_fits(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Move to a place nearby that fits many rows exactly. Return its weights too.

        A predictor with no effect spreads tied rows a little, as its estimate is not quite zero.
        Weighting each row by its inverse loss undoes that (Candès, Wakin and Boyd, 2008).
        """
        density = self.density
        change = np.abs(np.diff(density.compute_losses(point + self.arms[:2]), axis=0)).mean()
        for share in FITTED_WITHIN:
            [losses] = density.compute_losses(point[None])
            factors = 1 / (losses - losses.min() + share * change)
            weights = density.weights * factors / factors.mean()
            point = self.minimum(weights, point)
        return weights, point

    def has_kink(self, point: np.ndarray) -> bool:
        """Tell whether the slope's change across a point is more than the curvature explains."""
        jumps, changes = self._jumps(point, RADII[0])
        return bool(np.linalg.norm(jumps) > RADII[0] * np.linalg.norm(changes))

    def gaps(self, weights: np.ndarray, point: np.ndarray) -> np.ndarray:
        """Bound each gap at the minimum for some weights, ever more closely while it is notable."""
        directions, gaps = self._directions(point), np.array([np.inf])
        for radius in RADII:
            if radius < RADII[0]:
                point = self.minimum(weights, point, radius / RADII[0])
            jumps = self._jumps(point, radius)[0] @ directions
            gaps = np.minimum(gaps, np.sqrt(np.square(jumps).mean(axis=0)))
            if not gaps.max() > NOTABLE_GAP:
                break
        return gaps

    def _jumps(self, point: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the slope's changes across a point, without the curvature's part and with it."""
        points = point + np.multiply.outer(radius * np.array([1, -1, 2, -2]), self.arms)
        slopes = self.density.compute_total_loss(points.reshape(-1, len(point)), gradient=True)[
            :, 1:
        ]
        slopes = self.near.whiten_gradients(slopes).reshape(points.shape)
        close, far = slopes[::2] - slopes[1::2]
        return 2 * close - far, close

    def _directions(self, point: np.ndarray) -> np.ndarray:
        """Return for each quantity the combination of slopes that moves it, with unit variance.

        The rows' slopes are taken all around the point, since a tied row has none at it.
        """
        density, units, axes = self.density, self.units, np.eye(len(point))
        stencil = np.vstack([0 * point, STEP * self.near.unwhiten(axes)])
        differences = np.vstack([-np.ones(len(point)), axes]) / STEP
        by_row, by_unit = np.zeros((2, *axes.shape))
        sides = SIDE * np.vstack([self.arms[:2], -self.arms[:2]])
        owners = density.expand_to_elements(units.unit_indices)
        for side in sides:
            slopes = density.project_losses(point + side + stencil, differences)
            totals = sum_by_unit(slopes, owners, len(units.frequency_weights))
            by_row += slopes.T @ (slopes / np.maximum(density.counts, 1)[:, None]) / len(sides)
            by_unit += (
                totals.T @ (totals / np.maximum(units.frequency_weights, 1)[:, None]) / len(sides)
            )
        if not np.isfinite(by_row).all():  # The point lies at a wall.
            return np.zeros((len(point), 1))
        directions = np.linalg.lstsq(by_row, differences.T @ self.quantities(point + stencil))[0]
        # Few groups do not span every direction, so single rows set a floor.
        variances = [(directions * (each @ directions)).sum(axis=0) for each in (by_row, by_unit)]
        return directions / np.sqrt(np.max(variances, axis=0, initial=1e-300))
