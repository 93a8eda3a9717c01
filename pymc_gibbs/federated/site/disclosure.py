"""Whether an unmasked message would disclose one of the site's subjects."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.federated.site.loss import SiteLoss
from pymc_gibbs.federated.site.model import iter_data_columns, merge_duplicate_subjects
from pymc_gibbs.federated.surrogate.design import DesignDistribution

# The pointwise weighted losses at some points: (points, d) -> (points, elements).
Pointwise = Callable[[np.ndarray], np.ndarray]

# DataSHIELD's defaults for a regression: the minimum cell size and maximum parameters per subject.
MIN_CELL_SIZE, MAX_PARAMETERS_PER_SUBJECT = 3, 0.33
# A subject is exposed if it contributes MAX_LEVERAGE of the Hessian and of the squared gradients
# along one direction. Ordinary outcomes are heavy-tailed, so the gradients alone must exceed
# MAX_GRADIENT_FRACTION.
MAX_LEVERAGE, MAX_GRADIENT_FRACTION = 0.9, 0.99
# An outlier shifts the fit, which inflates the other rows' gradients. It still contributes this
# fraction of the total.
MAX_OVERALL_FRACTION = 0.75
# Each kink of a loss is one row. Fewer kinks than this in one region are identifiable.
MIN_KINKS = 20
STEP = 1e-5


class DisclosureError(GibbsError):
    """A message would disclose one of the site's subjects, so it may only be sent masked."""


class Exposure(NamedTuple):
    """A disclosure risk, with the `subject_ids` affected unless it concerns the whole site."""

    reason: str
    subject_ids: np.ndarray | None = None


def find_small_cell(loss: SiteLoss, min_subjects: float) -> Exposure | None:
    """Find a count of subjects that is too small."""
    density, count = loss.density, loss.count_subjects()
    size = min(len(loss.ranges), loss.space.size)
    if count < min_subjects:
        whole = any(map(density.measure.is_summed, density.rows))
        hint = " (a loss that is one number is one row)" * whole
        return Exposure(f"it has {count} rows or subjects{hint}, under min_rows={min_subjects:g}")
    if size > MAX_PARAMETERS_PER_SUBJECT * count:
        return Exposure(
            f"it has {count} rows or subjects for {size} parameters, under three for each"
        )
    for name, column in iter_data_columns(density):
        elements = np.arange(density.weights.size)[density.term_slices[name]].reshape(
            len(column), -1
        )
        counted = density.weights[elements].any(axis=1)
        elements, column = elements[counted, 0], column[counted]
        values, rows = np.unique(column, return_counts=True)
        if len(values) < 2:
            continue
        usual = column == values[rows.argmax()]
        for cell in (~usual, usual)[: 1 + (len(values) == 2)]:
            if 0 < (cell_size := loss.count_subjects(elements[cell])) < MIN_CELL_SIZE:
                reason = (
                    f"an outcome or a covariate of {name!r} sets just {cell_size} of its subjects "
                    "apart, as an only event or a lone category does"
                )
                return Exposure(reason, loss.subject_ids[elements[cell]])
    return None


def find_influential_row(
    loss: SiteLoss, distribution: DesignDistribution, *, kinks: bool
) -> Exposure | None:
    """Find a subject with an identifiable contribution to the loss over `distribution`."""
    density, weights = loss.density, loss.density.weights
    points, axes = loss.sample_region(distribution, np.random.default_rng(0))
    subject_ids = merge_duplicate_subjects(density, loss.subject_ids)
    affordable = int(np.clip(1e7 // (weights.size * axes.shape[1]), 8, 64))
    leverage = Leverage(
        lambda item: np.where(weights != 0, density.compute_losses(item) * weights, 0.0),
        points[:affordable],
        axes,
        subject_ids,
    )
    exposed = leverage.find_exposed_rows()
    elements = np.flatnonzero(
        np.isin(subject_ids, exposed[loss.frequency_weights[exposed] < MIN_CELL_SIZE])
    )
    if elements.size:
        name, span = next(
            (n, item) for n, item in density.term_slices.items() if elements[0] < item.stop
        )
        row = (elements[0] - span.start) // int(np.prod(density.rows[name].shape[1:]))
        reason = (
            f"row {row} of {name!r}, counted from 0, is an outlier or alone determines a direction "
            "of the loss"
        )
        return Exposure(reason, loss.subject_ids[elements])
    kink_count = int(loss.frequency_weights[leverage.find_nonlinear_rows()].sum())
    if kinks and 0 < kink_count < min(MIN_KINKS, loss.count_subjects() / 2):
        return Exposure(
            f"its loss has only {kink_count} kinks where it is fitted, and each kink is a row"
        )
    return None


def _iter_gradients(
    losses: Pointwise, points: np.ndarray, axes: np.ndarray
) -> Iterator[np.ndarray]:
    """Each element's gradient along ``axes``, one point at a time so that memory stays small."""
    for point in points:
        with np.errstate(all="ignore"):
            gradient = (losses(point + STEP * axes.T) - losses(point - STEP * axes.T)).T
        if (np.abs(gradient) < 1e60).all():
            yield gradient / (2 * STEP)


def _compute_leverages(
    blocks: Callable[[], Iterator[np.ndarray]], rows: np.ndarray, threshold: float
) -> np.ndarray:
    """Return each row's largest fraction, over directions, of the sum of block.T @ block.

    Leverages under ``threshold`` are only upper bounds.
    """
    values, vectors = np.linalg.eigh(sum(block.T @ block for block in blocks()))
    keep = values > 1e-13 * values[-1]
    if not keep.any():
        return np.zeros(rows.max() + 1)
    whiten = vectors[:, keep] / np.sqrt(values[keep])
    fractions = np.bincount(rows, sum(((block @ whiten) ** 2).sum(axis=1) for block in blocks()))
    suspects = np.flatnonzero(fractions > threshold)
    if suspects.size:
        elements = np.isin(rows, suspects)
        stacked = np.stack([block[elements] @ whiten for block in blocks()], axis=1)
        for row in suspects:
            row_blocks = stacked[rows[elements] == row].reshape(-1, whiten.shape[1])
            fractions[row] = np.linalg.norm(row_blocks, 2) ** 2
    return fractions


class Leverage:
    """How much of a loss, along the worst direction, is due to each row.

    Parameters
    ----------
    losses : callable
        See ``Pointwise``.
    points : ndarray
        Points that cover the region of interest.
    axes : ndarray
        Columns that span the directions along which the loss varies, about a standard deviation
        long each.
    rows : ndarray of int
        The row that each element of the loss belongs to.
    """

    def __init__(
        self, losses: Pointwise, points: np.ndarray, axes: np.ndarray, rows: np.ndarray
    ) -> None:
        self.rows = rows
        self.blocks = lambda: _iter_gradients(losses, points, axes)
        if len(points) * len(rows) * axes.shape[1] < 4e7:
            kept = list(self.blocks())
            self.blocks = lambda: iter(kept)

    @cached_property
    def _variation(self) -> tuple[np.ndarray, np.ndarray]:
        """Each element's mean gradient, and its variance: zero if it is only rounding error."""
        mean = np.divide(sum(self.blocks()), sum(1 for _ in self.blocks()))
        variance = sum(((block - mean) ** 2).sum(axis=1) for block in self.blocks())
        return mean, np.where(variance <= 1e-9 * (mean**2).sum(axis=1), 0.0, variance)

    def compute_hessian_leverages(self, threshold: float) -> np.ndarray:
        """Return each row's fraction of the Hessian. In a linear model these are the hat values."""
        mean, variance = self._variation
        # A gradient's covariance is the square of its Hessian, and this takes the root.
        root = np.where(variance > 0, variance, np.inf)[:, None] ** 0.25
        return _compute_leverages(
            lambda: ((block - mean) / root for block in self.blocks()), self.rows, threshold
        )

    def find_nonlinear_rows(self) -> np.ndarray:
        """The rows whose loss is not linear over the region."""
        return np.unique(self.rows[self._variation[1] > 0])

    def find_exposed_rows(self) -> np.ndarray:
        """The rows that alone determine a direction of the loss."""
        squares = np.bincount(self.rows, sum((block**2).sum(axis=1) for block in self.blocks()))
        gradient = _compute_leverages(self.blocks, self.rows, MAX_LEVERAGE)
        alone = (gradient > MAX_GRADIENT_FRACTION) | (
            squares > MAX_OVERALL_FRACTION * squares.sum()
        )
        if (gradient > MAX_LEVERAGE).any():
            alone |= (gradient > MAX_LEVERAGE) & (
                self.compute_hessian_leverages(MAX_LEVERAGE) > MAX_LEVERAGE
            )
        return np.flatnonzero(alone)
