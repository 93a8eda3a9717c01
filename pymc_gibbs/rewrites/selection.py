"""Which of a graph's arrays hold its rows, and the arrays that hold only some of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import walk
from pytensor.tensor.basic import MakeVector

from pymc_gibbs.graph.copying import cast_like, copy_with_value, substitute
from pymc_gibbs.graph.distributions import get_size_inputs
from pymc_gibbs.graph.rows import RowPaths, get_op_name
from pymc_gibbs.graph.traversal import (
    collect_value_ancestors,
    get_inputs,
    get_op,
    get_value,
    is_data,
    is_random,
    is_shape,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.measure import Measure, Term
from pymc_gibbs.measure.rows import Point, trace_graph


@dataclass(eq=False)
class RowLayout:
    """The arrays and axes that hold the rows of some graphs.

    Attributes
    ----------
    axes : dict
        The arrays and free variables that run over the rows, and along which axis.
    counts : dict
        The integers that are the number of rows, and where in them if they are vectors.
    arange_arrays : set
        The arrays that only number the rows, as in ``x[np.arange(n), group]``.
    coupling_reason : str or None
        Why a subset of the rows cannot be selected.
    """

    axes: dict[Tensor, int] = field(default_factory=dict)
    counts: dict[Tensor, int] = field(default_factory=dict)
    arange_arrays: set[Tensor] = field(default_factory=set)
    coupling_reason: str | None = None

    def __contains__(self, leaf: Tensor) -> bool:
        return leaf in self.axes or leaf in self.counts

    def __or__(self, other: RowLayout) -> RowLayout:
        return RowLayout(
            self.axes | other.axes,
            self.counts | other.counts,
            self.arange_arrays | other.arange_arrays,
        )

    @classmethod
    def from_term(cls, measure: Measure, name: str, term: Term, point: Point) -> RowLayout:
        """Follow the rows of a term to the arrays of its model."""
        leaves = set(list_term_inputs(measure, term))
        # Lowering would replace the arrays that have named dims with new ones.
        plain = {
            v: pt.constant(get_value(v)) for v in leaves if is_data(v) and hasattr(v.type, "dims")
        }
        [graph] = substitute(
            [measure.build_loss(term)],
            {v: v for v in measure.names} | {v: cast_like(v, c) for v, c in plain.items()},
        )
        loss, trace = trace_graph(measure, name, graph, point)
        paths = RowPaths.from_output(loss, trace)
        variables = {symbol: original for original, symbol in (measure.symbols | plain).items()}
        layout = cls(coupling_reason=paths.coupling or paths.mixing)
        for start in paths.sources:
            leaf = variables.get(start, start)
            if leaf in leaves and trace.get_shape(start)[paths.axes[start]] == paths.row_count:
                layout.axes[leaf] = paths.axes[start]
            elif start.owner is not None or leaf in leaves:
                layout.coupling_reason = layout.coupling_reason or get_op_name(start)
        sizes = [
            (variable.owner.inputs[input_index], position)
            for variable, dependency in paths.dependencies.items()
            for input_index, position in dependency.counts.items()
        ]
        for variable, dependency in paths.dependencies.items():
            if dependency.arange_input is not None:
                sizes.append((numbers := variable.owner.inputs[dependency.arange_input], 0))
                layout.arange_arrays |= {
                    leaf
                    for leaf in collect_value_ancestors(numbers)
                    if is_data(leaf) and np.array_equal(get_value(leaf), np.arange(paths.row_count))
                }
        if term.observed:
            draws = (
                v for v in list_ancestors([term.source], measure.names) if v not in measure.names
            )
            sizes += [(size, 0) for rv in draws if is_random(rv) for size in get_size_inputs(rv)]
        read = collect_value_ancestors(loss)
        if _has_full_row_reads(loss, paths, read):
            layout.coupling_reason = (
                layout.coupling_reason or "that reads all of an array as long as they are"
            )
        for size, position in sizes:
            layout.counts |= dict(_find_count_literals(size, position or 0, paths.row_count))
            measured = _find_shape_sources(size, paths.row_count, measure)
            layout.axes |= {v: 0 for v in measured if plain.get(v, v) not in read}
        layout.counts = {
            c: input_index for c, input_index in layout.counts.items() if c not in layout.axes
        }
        return layout

    def select_rows(self, rows: np.ndarray) -> dict[Tensor, Tensor]:
        """Map each array and count to one with just these rows."""
        new = {
            leaf: copy_with_value(leaf, get_value(leaf).take(rows, axis))
            if is_data(leaf)
            else cast_like(leaf, to_plain_tensor(leaf).take(rows, axis))
            for leaf, axis in self.axes.items()
        }
        new |= {leaf: copy_with_value(leaf, np.arange(len(rows))) for leaf in self.arange_arrays}
        for leaf, position in self.counts.items():
            value = get_value(leaf).copy()
            value.flat[position] = len(rows)
            new[leaf] = copy_with_value(leaf, value)
        return new


def _has_full_row_reads(loss: Tensor, paths: RowPaths, read: set[Tensor]) -> bool:
    """Look for data as long as the rows that every row reads in full, as a kernel's columns are.

    They may be something else if another axis of the loss, or a free variable, is that long too.
    """
    trace = paths.trace
    others: list[Any] = [
        np.delete(trace.get_shape(v), paths.axes[v]) for v in (loss, *paths.sources)
    ]
    others += [trace.get_shape(v) for v in read if v.owner is None and v not in trace.fixed]
    if any(paths.row_count in shape for shape in others):
        return False
    tables = [
        v.owner.inputs[dependency.lookup_table]
        for v, dependency in paths.dependencies.items()
        if dependency.lookup_table is not None
    ]
    return any(
        is_data(leaf)
        and leaf.dtype.startswith("float")
        and paths.row_count in trace.get_shape(leaf)
        for leaf in read - paths.axes.keys() - set(list_ancestors(tables))
    )


def _find_count_literals(size: Tensor, position: int, count: int) -> Iterator[tuple[Tensor, int]]:
    """Find the literal that sets a length. A length taken from an array's shape needs none."""

    def list_sources(variable: Tensor) -> list[Tensor]:
        op, inputs = get_op(variable), get_inputs(variable)
        if isinstance(op, MakeVector):
            return inputs[position : position + 1]
        return [] if is_shape(variable) else inputs

    for leaf in filter(is_data, walk([size], list_sources)):
        value = np.ravel(get_value(leaf))
        index = position if len(value) > 1 else 0
        if value.dtype.kind == "i" and index < len(value) and value[index] == count:
            yield leaf, index


def _find_shape_sources(size: Tensor, count: int, measure: Measure) -> Iterator[Tensor]:
    """Find the row arrays whose shape gives a length. They may have no other use."""
    for ancestor in list_ancestors([size], measure.variables):
        if is_shape(ancestor):
            for leaf in filter(is_data, list_ancestors(get_inputs(ancestor), measure.variables)):
                if get_value(leaf).shape[:1] == (count,):
                    yield leaf


def list_term_inputs(measure: Measure, term: Term) -> list[Tensor]:
    """List the arrays and the model's other variables that a term's loss is computed from."""
    start = [*get_inputs(term.source), term.observations] if term.observed else [term.source]
    return [
        variable
        for variable in list_ancestors(start, measure.variables)
        if is_data(variable) or variable in measure.variables
    ]


def rebuild_terms(
    measure: Measure, terms: list[Term], replacements: dict[Tensor, Tensor]
) -> list[Term]:
    """Rebuild the losses of some terms on other inputs, leaving the priors and the rates."""
    sources = {term.source for term in terms}
    kept = {variable: variable for variable in measure.variables - sources}
    graphs = [graph for term in terms for graph in term.graphs]
    new = dict(zip(graphs, substitute(graphs, kept | replacements)))
    return [term.replace_graphs(new) for term in terms]
