"""Joining terms of one structure into one term over all their rows.

The cost of preparing a density grows with the number of terms, and hardly with the number of rows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph

from pymc_gibbs.density.space import Space
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.traversal import list_ancestors
from pymc_gibbs.measure.rows import Rows, concatenate_rows, group_equal_losses


def fuse_terms(rows: Mapping[str, Rows], space: Space) -> Iterator[tuple[list[str], Rows]]:
    """Yield the names of the terms in each group, and their joined rows on the space's pieces."""
    stacks = {
        symbol: name
        for symbol, (name, stack_index) in space.symbol_locations.items()
        if stack_index is not None
    }
    for names in group_equal_losses(rows, stacks):
        members = [rows[name] for name in names]
        joined = concatenate_rows(members)
        if len(members) > 1 and not stacks.keys().isdisjoint(list_ancestors([joined.loss])):
            joined = _vectorize_local_variables(joined, members, space)
        yield names, replace(joined, loss=space.substitute_blocks([joined.loss])[0])


def _vectorize_local_variables(joined: Rows, members: list[Rows], space: Space) -> Rows:
    """Vectorize the loss of one row over rows that each index their site's local variables."""
    local = [
        [
            v
            for v in list_ancestors([member.loss])
            if v in space.symbol_locations and space.symbol_locations[v][1] is not None
        ]
        for member in members
    ]
    singles = {
        symbol: symbol.type.clone(shape=(1, *symbol.type.shape[1:]))() for symbol in joined.arrays
    }
    batches = {single: symbol[:, None] for symbol, single in singles.items()}
    arrays = dict(joined.arrays)
    for symbols in zip(*local):
        sites = pt.vector(dtype="int64")
        stack_indices = np.array([space.symbol_locations[symbol][1] for symbol in symbols])
        arrays[sites] = np.repeat(stack_indices, [member.shape[0] for member in members])
        batches[symbols[0]] = space.values[space.symbol_locations[symbols[0]][0]][sites]
    [one_row] = substitute([joined.loss], singles)
    return replace(joined, loss=vectorize_graph(one_row[0], batches), arrays=arrays)
