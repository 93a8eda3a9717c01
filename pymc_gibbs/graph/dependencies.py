"""Which parameter coordinates each element of a variable reads, decided from the graph.

The result is a superset: an Op without a rule reads all the elements of its inputs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp
from scipy import sparse

from pymc_gibbs.graph.shapes import is_fill
from pymc_gibbs.graph.trace import Trace
from pymc_gibbs.losses.inputs import Tensor

_IDENTITIES = CheckAndRaise, SpecifyShape, TypeCastingOp, DeepCopyOp
# These only move the elements of their first input.
_REARRANGING = (
    DimShuffle,
    Reshape,
    JoinDims,
    SplitDims,
    Repeat,
    basic.Alloc,
    basic.Split,
    basic.ExtractDiag,
    subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
)


@dataclass(frozen=True, eq=False)
class Dependency:
    """The set of coordinates that each element of an array reads.

    Attributes
    ----------
    ids : ndarray of int
        For each element, its row of `sets`.
    sets : sparse array of bool
        A row for each set, and a column for each coordinate. The first set is empty.
    """

    ids: np.ndarray
    sets: sparse.csr_array

    @classmethod
    def from_matrix(cls, matrix: Any, shape: tuple[int, ...]) -> Dependency:
        """Give each element of an array of `shape` its own row of `matrix`."""
        empty = sparse.csr_array((1, matrix.shape[1]), dtype=bool)
        sets = sparse.vstack([empty, sparse.csr_array(matrix, dtype=bool)], format="csr")
        return cls(1 + np.arange(matrix.shape[0]).reshape(shape), sets)

    def with_ids(self, ids: np.ndarray) -> Dependency:
        return Dependency(np.asarray(ids), self.sets)

    def union(self, other: Dependency) -> Dependency:
        """Return the elementwise union, with broadcasting."""
        first, second = np.broadcast_arrays(self.ids, other.ids)
        if not second.any() or (self.sets is other.sets and np.array_equal(first, second)):
            return self.with_ids(first)
        if not first.any():
            return other.with_ids(second)
        count = other.sets.shape[0]
        pairs, ids = np.unique(np.append(0, first * count + second), return_inverse=True)
        sets = self.sets[pairs // count] + other.sets[pairs % count]
        return Dependency(ids[1:].reshape(first.shape), sets)

    def scatter(self, targets: np.ndarray, shape: tuple[int, ...]) -> Dependency:
        """Merge the elements into an array of `shape`, at the flat indices `targets`."""
        targets, ids = (array.ravel() for array in np.broadcast_arrays(targets, self.ids))
        incidence = sparse.csr_array(
            (np.ones(len(ids), bool), (targets, ids)), (prod(shape), self.sets.shape[0])
        )
        return Dependency.from_matrix(incidence @ self.sets, shape)

    def reduce_axes(self, axes: Collection[int] | None = None) -> Dependency:
        """Return the union along `axes`, or along all, which are kept with a length of 1."""
        shape = tuple(
            1 if axes is None or axis in axes else n for axis, n in enumerate(self.ids.shape)
        )
        return self.scatter(np.arange(prod(shape)).reshape(shape), shape)


def trace_dependencies(
    outputs: Sequence[Tensor],
    trace: Trace,
    seeds: Mapping[Tensor, Dependency],
    row_variables: Collection[Tensor] = (),
) -> dict[Tensor, Dependency]:
    """Return the dependency of each ancestor of `outputs` that reads one of the `seeds`.

    Each row of the `row_variables` is known to read only that row of the others.
    """
    known = dict(seeds)
    for node in toposort(outputs, blockers=seeds):
        if not any(variable in known for variable in node.inputs):
            continue
        for output in node.outputs:
            if output not in trace.fixed:
                result = _apply_rule(node, output, known, trace, row_variables)
                if result is not None:
                    known[output] = result.with_ids(
                        np.broadcast_to(result.ids, trace.get_shape(output))
                    )
    return known


def _apply_rule(
    node: Apply,
    output: Tensor,
    known: Mapping[Tensor, Dependency],
    trace: Trace,
    row_variables: Collection[Tensor],
) -> Dependency | None:
    op, shape, first = node.op, trace.get_shape(output), known.get(node.inputs[0])
    inputs = {index: known[v] for index, v in enumerate(node.inputs) if v in known}
    if is_fill(output):
        return inputs.get(1)
    if isinstance(op, _IDENTITIES):
        return first
    if isinstance(op, Elemwise):
        return _apply_elemwise(node, inputs, trace)
    if isinstance(op, CAReduce | Argmax) and first:
        merged = first.reduce_axes(op.axis)
        return merged.with_ids(merged.ids.reshape(shape))
    if isinstance(op, CumOp | SortOp | ArgSortOp) and first:
        return first.reduce_axes([op.axis % first.ids.ndim])
    if isinstance(getattr(op, "core_op", op), Dot | StructuredDot) and len(shape) == 2:
        return reduce(Dependency.union, (_apply_dot(node, i, d, trace) for i, d in inputs.items()))
    if isinstance(op, basic.Join | basic.MakeVector):
        return _rearrange(node, output, inputs, len(node.inputs), trace)
    if isinstance(op, _REARRANGING) and trace.fixed.issuperset(node.inputs[1:]):
        return _rearrange(node, output, inputs, 1, trace)
    is_update = isinstance(op, subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor)
    if is_update and trace.fixed.issuperset(node.inputs[2:]):
        index = subtensor.unflatten_index_variables(
            [trace.values[v] for v in node.inputs[2:]], op.idx_list
        )
        if 1 in inputs:
            inputs[1] = inputs[1].scatter(np.arange(prod(shape)).reshape(shape)[index], shape)
        return reduce(Dependency.union, inputs.values())

    def merge_input(index: int) -> Dependency:
        """Keep the leading axes that the Op maps over, and merge the others."""
        is_rowwise = output in row_variables and node.inputs[index] in row_variables
        kept = op.batch_ndim(node) if isinstance(op, Blockwise) else int(is_rowwise)
        merged = inputs[index].reduce_axes(range(kept, inputs[index].ids.ndim))
        leading = merged.ids.shape[:kept]
        return merged.with_ids(merged.ids.reshape((*leading, *[1] * (len(shape) - kept))))

    return reduce(Dependency.union, map(merge_input, inputs))


def _apply_elemwise(node: Apply, inputs: dict[int, Dependency], trace: Trace) -> Dependency:
    scalar, fixed = node.op.scalar_op, [v for v in node.inputs if v in trace.fixed]
    if isinstance(scalar, ps.Switch) and node.inputs[0] in fixed:
        is_true = trace.values[node.inputs[0]] != 0
        inputs = {i: d.with_ids(d.ids * (is_true == (i == 1))) for i, d in inputs.items()}
    result = reduce(Dependency.union, inputs.values())
    for factor in fixed if isinstance(scalar, ps.Mul) else ():
        result = result.with_ids(result.ids * (trace.values[factor] != 0))
    return result


def _apply_dot(node: Apply, index: int, dependency: Dependency, trace: Trace) -> Dependency:
    """Return what a matrix product reads through its input `index`. Zeros in data read nothing."""
    other = node.inputs[1 - index]
    pattern = trace.values[other] != 0 if other in trace.fixed else None
    if pattern is None or (not sparse.issparse(pattern) and pattern.all()):
        return dependency.reduce_axes([1 - index])
    ids, pattern = (dependency.ids, pattern) if index else (dependency.ids.T, pattern.T)
    pattern = sparse.csr_array(pattern)
    columns = sparse.vstack([pattern @ dependency.sets[column] for column in ids.T])
    result = Dependency.from_matrix(columns, (ids.shape[1], pattern.shape[0]))
    return result.with_ids(result.ids.T if index else result.ids)


def _rearrange(
    node: Apply, output: Tensor, inputs: dict[int, Dependency], moved_count: int, trace: Trace
) -> Dependency:
    """Apply an Op to the set ids of its first `moved_count` inputs, in place of their values."""
    values, offset = [trace.values[variable] for variable in node.inputs], 0
    for index in range(moved_count):
        values[index] = np.zeros(np.shape(values[index]), np.int64)
        if index in inputs:
            values[index] += inputs[index].ids + offset
            offset += inputs[index].sets.shape[0]
    symbols = [pt.tensor(dtype="int64", shape=v.type.shape) for v in node.inputs[:moved_count]]
    op = basic.MakeVector("int64") if isinstance(node.op, basic.MakeVector) else node.op
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    op.perform(op.make_node(*symbols, *node.inputs[moved_count:]), values, storage)
    sets = [dependency.sets for dependency in inputs.values()]
    stacked = sets[0] if len(sets) == 1 else sparse.vstack(sets, format="csr")
    return Dependency(np.asarray(storage[output.index][0]), stacked)
