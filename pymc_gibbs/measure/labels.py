"""Aligning two sequences of coordinate labels."""

from collections.abc import Iterable

import numpy as np
import pandas as pd


def find_label_order(source: Iterable[object], target: Iterable[object]) -> np.ndarray | None:
    """Return the index in `source` of each label of `target`.

    Return None unless the two are equal, or are permutations of the same unique labels.
    """
    source_index, target_index = (
        pd.Index(list(labels), tupleize_cols=False) for labels in (source, target)
    )
    if source_index.equals(target_index):
        return np.arange(len(source_index))
    if len(source_index) != len(target_index) or not (
        source_index.is_unique and target_index.is_unique
    ):
        return None
    order = source_index.get_indexer(target_index)
    return order if (order >= 0).all() else None
