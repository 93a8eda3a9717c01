"""Keeping only some rows of a term, and of the arrays, labels and Deterministics on them."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.graph.copying import copy_with_value, substitute
from pymc_gibbs.graph.traversal import get_value, is_data, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Measure, Term, make_unit_rate
from pymc_gibbs.measure.rows import Point, explain_data_errors
from pymc_gibbs.measure.site_names import (
    qualify_name,
)
from pymc_gibbs.measure.validation import multiply_rate
from pymc_gibbs.rewrites.leaks import check_no_lookups, has_lagged_columns
from pymc_gibbs.rewrites.recentring import move_adjustment_center
from pymc_gibbs.rewrites.selection import RowLayout, rebuild_terms


def keep_rows(measure: Measure, names: list[str], keep: np.ndarray) -> Measure:
    """Keep only some rows of the terms, and of the arrays, labels and Deterministics on them."""
    point = measure.compute_initial_point()
    count = len(measure.weights[names[0]])
    layout = RowLayout()
    for name in names:
        layout |= _build_checked_layout(measure, name, point, keep)
        arrays = [
            leaf for leaf in list_ancestors(measure.terms[name].weight_inputs) if is_data(leaf)
        ]
        layout.axes |= {leaf: 0 for leaf in arrays if get_value(leaf).shape[:1] == (count,)}

    # Arrays that other terms or priors use keep all their rows. These terms get a shorter copy.
    others = {name: term for name, term in measure.terms.items() if name not in names}
    rest = [*measure.names, *measure.factors.values()]
    rest += [graph for term in others.values() for graph in (*term.graphs, term.rate)]
    needed = set(list_ancestors(rest))
    row_dims = {measure.dims[name][0] for name in names if name in measure.dims}
    row_dims |= {
        measure.dims[name][layout.axes[data]]
        for name, data in measure.data.items()
        if data in layout.axes and name in measure.dims
    }
    row_dims |= {dim for dim, length in measure.lengths.items() if length in layout}
    row_dims.discard(None)
    for name, data in measure.data.items():
        dims = measure.dims.get(name, (None,) * data.type.ndim)
        for axis, dim in enumerate(dims):
            unlabelled_rows = dim is None and axis == 0 and len(get_value(data)) == count
            if data not in needed and (dim in row_dims or unlabelled_rows):
                layout.axes.setdefault(data, axis)

    deterministics, shrunk = _select_deterministics(measure, names, layout, needed, point)
    for name, item in shrunk.items():
        layout = item | layout
        row_dims |= set(measure.dims.get(name, ())[:1]) - {None}
    new = layout.select_rows(keep)
    # Together, so that each Deterministic remains the same variable that the terms are built on.
    old_terms = [
        *(measure.terms[n] for n in names),
        *(Term(deterministics[n], make_unit_rate()) for n in shrunk),
    ]
    with explain_data_errors(names[0]):
        new_terms = rebuild_terms(measure, old_terms, new)
    terms = dict(measure.terms)
    for name, term in zip(names, new_terms):
        [rate] = substitute([term.rate], new)
        fraction = measure.counts[name][keep].sum() / measure.counts[name].sum()
        terms[name] = replace(term, rate=multiply_rate(rate, fraction if term.averaged else 1))
    deterministics |= {name: term.source for name, term in zip(shrunk, new_terms[len(names) :])}

    dims = {
        name: item
        for name, item in measure.dims.items()
        if name in deterministics or name not in measure.deterministics
    }
    result = replace(measure, terms=terms, deterministics=deterministics, dims=dims)
    _check_unchanged(measure, result, names, keep)
    return move_adjustment_center(
        _resize_data_and_dims(result, new, needed, [*names, *shrunk], row_dims, keep), names
    )


def _make_coupling_error(name: str, coupling_reason: str) -> GibbsError:
    return GibbsError(
        f"The rows of {name!r} cannot be taken apart: they are coupled by {coupling_reason}. "
        "Unlearn the whole term, or build the model again without those rows. An Op of your own "
        "can declare its rows with pg.losses.rowwise."
    )


def _check_unchanged(old: Measure, new: Measure, names: list[str], keep: np.ndarray) -> None:
    """Reject a density that stores rows in a function, where the graph does not show them."""
    values = old.compute_initial_values()
    for name in names:
        [before] = evaluate_graphs([old.build_loss(old.terms[name])], values)
        try:
            [after] = evaluate_graphs([new.build_loss(new.terms[name])], values)
        except AssertionError, IndexError, TypeError, ValueError:
            after = before[:0]
        if after.shape != before[keep].shape or not np.allclose(
            after, before[keep], equal_nan=True
        ):
            raise _make_coupling_error(name, "a function that holds some of them itself")


def _resize_data_and_dims(
    measure: Measure,
    new: dict[Tensor, Tensor],
    needed: set[Tensor],
    names: list[str],
    row_dims: set[str],
    keep: np.ndarray,
) -> Measure:
    """Shorten the named data and the row dims, or a copy of those that are `needed` in full."""
    data, dims, resized_names = dict(measure.data), dict(measure.dims), set(names)
    for name, leaf in measure.data.items():
        if leaf in new:
            new_name = qualify_name(names[0], name) if leaf in needed else name
            data[new_name] = new[leaf]
            resized_names.add(new_name)
            if name in dims:
                dims[new_name] = dims[name]
    coords = dict(measure.coords)
    # The length of any dim may be computed from the data.
    lengths = dict(zip(measure.lengths, substitute(list(measure.lengths.values()), new)))
    lengths |= {dim: measure.lengths[dim] for dim in row_dims}
    for dim in row_dims:
        shared = measure.lengths[dim] in needed or any(
            dim in variable_dims
            for name, variable_dims in dims.items()
            if name not in resized_names
        )
        new_dim = qualify_name(names[0], dim) if shared else dim
        labels, length = measure.coords[dim], measure.lengths[dim]
        coords[new_dim] = None if labels is None else tuple(labels[row] for row in keep)
        lengths[new_dim] = _resize_length(length, new, len(keep))
        for name in resized_names & dims.keys():
            dims[name] = tuple(new_dim if old == dim else old for old in dims[name])
    return replace(measure, data=data, dims=dims, coords=coords, lengths=lengths)


def _resize_length(length: Tensor, new: dict[Tensor, Tensor], count: int) -> Tensor:
    if length in new:
        return new[length]
    if is_data(length):
        return copy_with_value(length, np.array(count))
    leaves = [
        leaf
        for leaf in list_ancestors([length])
        if not isinstance(leaf, Constant) and leaf.owner is None
    ]
    return (
        substitute([length], new)[0]
        if leaves and all(leaf in new for leaf in leaves)
        else pt.constant(count, dtype="int64")
    )


def _build_checked_layout(measure: Measure, name: str, point: Point, keep: np.ndarray) -> RowLayout:
    term = measure.terms[name]
    consumers = [other.source for key, other in measure.terms.items() if key != name]
    if term.observed and term.source in list_ancestors([*consumers, *measure.names]):
        raise _make_coupling_error(name, "the variables that are computed from them")
    layout = RowLayout.from_term(measure, name, term, point)
    if layout.coupling_reason:
        raise _make_coupling_error(name, f"the operation {layout.coupling_reason}")
    if has_lagged_columns(layout):
        raise _make_coupling_error(name, "a column that repeats another some rows later")
    check_no_lookups(measure, name, layout, keep)
    return layout


def _select_deterministics(
    measure: Measure,
    names: list[str],
    layout: RowLayout,
    needed: set[Tensor],
    point: Point,
) -> tuple[dict[str, Tensor], dict[str, RowLayout]]:
    """Keep the Deterministics without the rows, and those whose rows can be selected.

    Return them, and the layout of each of the second kind.
    """
    count = len(measure.weights[names[0]])
    observed = {measure.terms[name].source for name in names if measure.terms[name].observed}
    feeding = set(list_ancestors(measure.terms[name].source for name in names)) - needed
    kept, shrunk = {}, {}
    for name, graph in measure.deterministics.items():
        has_rows = any(
            ancestor in observed
            or (ancestor in layout and graph in feeding)
            or (
                ancestor not in needed
                and is_data(ancestor)
                and (ancestor in layout or count in get_value(ancestor).shape)
            )
            for ancestor in list_ancestors([graph], measure.variables)
        )
        if has_rows:
            if measure.compute_shapes([graph])[0][:1] != (count,):
                continue
            row_layout = RowLayout.from_term(measure, name, Term(graph, make_unit_rate()), point)
            if row_layout.coupling_reason:
                continue
            shrunk[name] = row_layout
        kept[name] = graph
    return kept, shrunk
