"""Sums over the elements of each independent unit."""

import numpy as np
from scipy import sparse


def sum_by_unit(values: np.ndarray, units: np.ndarray, count: int | None = None) -> np.ndarray:
    """Add up the rows of `values` that have one unit. The units are numbered from 0."""
    indices, count = np.arange(len(units)), count or units.max() + 1
    if count == len(units) and np.array_equal(units, indices):
        return values
    return sparse.csr_array((np.ones(len(units)), (units, indices)), (count, len(units))) @ values


def compute_unit_log_ratios(
    losses: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """For (elements, draws) losses, return the log ratios that take each element's unit out."""
    with np.errstate(invalid="ignore"):
        ratios = np.where(weights[:, None] == 0, 0, weights[:, None] * losses)
    local = np.unique(units, return_inverse=True)[1]
    return sum_by_unit(ratios, local)[local]
