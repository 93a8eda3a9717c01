"""Detecting from their data whether two parts of a model hold the same rows."""

from collections.abc import Hashable, Sequence
from hashlib import sha256

import numpy as np
import pandas as pd
from scipy.stats import binom

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.traversal import get_inputs, get_value, is_data, list_ancestors
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.rows import Rows

# Two arrays have rows in common if their matches have a lower probability than this. A few equal
# elements prove nothing, since a prior's parameters and the data may both be round numbers.
MAX_COINCIDENCE_PROBABILITY, MIN_COMMON_ROWS = 1e-4, 8
# Two samples that are sorted by class can have equal labels, which change value at most this often.
SORTED_CHANGES = 2


def are_same_rows(first: Rows, second: Rows) -> bool:
    """Return whether the arrays shared with `second` determine all those of `first`."""
    arrays = [array for array in first.data if array.shape[:1] == first.shape[:1]]
    shared = [a for a in arrays if any(_are_equal(a, b) for b in second.data)]
    if not shared or second.mixing or first.shape[:1] != second.shape[:1]:
        return False
    kinds = [
        np.unique(list(map(compute_row_ids, columns)), axis=1).shape for columns in (shared, arrays)
    ]
    return kinds[0][1] == kinds[1][1]


def check_reference_excludes_rows(measure: Measure, arrays: Sequence[np.ndarray]) -> None:
    """Reject a reference whose graph holds some rows of the `arrays`."""
    measure = measure.with_fixed_sizes()
    graphs = {name: parameter.rv for name, parameter in measure.parameters.items()}
    arrays = list({(a.shape, a.tobytes()): a for a in arrays if a.size > 1}.values())
    for name, graph in (graphs | measure.factors).items():
        ancestors = list_ancestors(
            measure.substitute_observations(get_inputs(graph)), measure.names
        )
        held = [get_value(leaf) for leaf in ancestors if is_data(leaf) and get_value(leaf).size > 1]
        copied = [a for a in arrays if any(_are_equal(a, b) for b in held)]
        # A factor on different rows is recognized by the rest of its data.
        by_design = SORTED_CHANGES * (name in measure.factors and len(copied) < len(arrays))
        if any(np.count_nonzero(np.diff(compute_row_ids(a))) > by_design for a in copied) or any(
            _has_common_rows(a, b) for a in arrays for b in held
        ):
            raise GibbsError(
                f"The prior, in {name!r}, depends on rows that the error is measured on, so no "
                "bound holds. Give it fixed numbers or other rows. pg.certify can fit a reference "
                "to part of the rows by itself: see nest=."
            )


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first.squeeze(), second.squeeze())


def compute_row_ids(array: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Return an identifier for each row, which is equal for rows that are equal in `dtype`."""
    table = pd.DataFrame(array.reshape(len(array), -1).astype(dtype) + 0.0)
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def hash_rows(array: np.ndarray) -> Hashable:
    """Identify all the rows of `array` in order. An array of ones, the default count, has None."""
    if (array == 1).all():
        return None
    return sha256(compute_row_ids(array.ravel(), np.float64).tobytes()).digest()


def hash_data(arrays: Sequence[np.ndarray]) -> Hashable:
    """Identify a term's data, unless they are integers, which can coincide by chance."""
    if all(array.size < 2 or np.array_equal(array, np.round(array * 1.0)) for array in arrays):
        return None
    return frozenset(map(hash_rows, arrays))


def _has_common_rows(first: np.ndarray, second: np.ndarray) -> bool:
    """Test the rows that occur exactly twice. Chance duplicates also occur within one array."""
    if first.size // len(first) != second.size // len(second):
        return False
    codes, values = pd.factorize(np.concatenate([compute_row_ids(first), compute_row_ids(second)]))
    duplicates = np.bincount(codes) == 2
    across = np.sum(duplicates & (np.bincount(codes[: len(first)], minlength=len(values)) == 1))
    cross_probability = 2 * len(first) * len(second) / (len(codes) * (len(codes) - 1))
    return bool(
        across >= MIN_COMMON_ROWS
        and binom.sf(across - 1, duplicates.sum(), cross_probability) < MAX_COINCIDENCE_PROBABILITY
    )
