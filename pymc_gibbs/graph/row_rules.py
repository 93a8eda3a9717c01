"""For each Op, the inputs from which the rows of its output are computed.

A rule says which part of each input is needed to compute some indices of the output along `axis`.
An Op without a rule is assumed to couple its rows.
"""

from dataclasses import dataclass, field
from functools import singledispatch
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import basic, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp

from pymc_gibbs.graph.trace import Trace
from pymc_gibbs.graph.traversal import get_op
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import DeclaredRows


@dataclass(frozen=True)
class RowDependency:
    """How a node's output rows depend on its inputs, by input index. Others are read in full.

    Attributes
    ----------
    rows : dict
        The inputs of which it needs the same rows, and the axis that they lie on.
    counts : dict
        The inputs that hold the number of rows, and where in them if they are vectors.
    arange_input : int or None
        An input that equals ``arange`` along the rows.
    lookup_table : int or None
        An input that the rows look values up in.
    subset_axis : int or None
        If the rows are a subset of the first input's rows, the axis that holds those.
    opaque : bool
        Whether the rows are separate, but a subset of them cannot be computed alone.
    """

    rows: dict[int, int] = field(default_factory=dict)
    counts: dict[int, int | None] = field(default_factory=dict)
    arange_input: int | None = None
    lookup_table: int | None = None
    subset_axis: int | None = None
    opaque: bool = False


def get_row_dependency(variable: Tensor, axis: int, trace: Trace) -> RowDependency | None:
    """Apply the rule of the operation that computes a variable, if it has one for this axis."""
    return _trace_rows(variable.owner.op, variable.owner, axis, variable, trace)


@singledispatch
def _trace_rows(
    op: Op, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    return None


def _find_aligned_inputs(
    node: Apply, positions: Any, from_end: int, length: int, trace: Trace
) -> dict[int, int]:
    """Select the inputs that have an axis `from_end` of their last, and do not broadcast it."""
    return {
        position: len(shape) - from_end
        for position in positions
        if len(shape := trace.get_shape(node.inputs[position])) >= from_end
        and shape[-from_end] == length
        and (length > 1 or _has_row_axis(node.inputs[position], len(shape) - from_end))
    }


def _has_row_axis(variable: Tensor, axis: int) -> bool:
    """With a single row, return whether `axis` holds it, and was not added for broadcasting."""
    op = get_op(variable)
    if isinstance(op, DimShuffle):
        source_axis = op.new_order[axis]
        return source_axis != "x" and _has_row_axis(variable.owner.inputs[0], source_axis)
    if isinstance(op, Elemwise):
        return any(_has_row_axis(parent, axis) for parent in variable.owner.inputs)
    return True


@_trace_rows.register(Elemwise)
@_trace_rows.register(special.LogAddExp)
@_trace_rows.register(special.XLogY)
@_trace_rows.register(special.XLog1PY)
def _trace_elemwise(op: Any, node: Apply, axis: int, output: Tensor, trace: Trace) -> RowDependency:
    all_inputs = range(len(node.inputs))
    return RowDependency(
        _find_aligned_inputs(
            node, all_inputs, output.ndim - axis, trace.get_shape(output)[axis], trace
        )
    )


@_trace_rows.register(TypeCastingOp)
@_trace_rows.register(DeepCopyOp)
@_trace_rows.register(CheckAndRaise)
def _trace_identity(op: Any, node: Apply, axis: int, output: Tensor, trace: Trace) -> RowDependency:
    return RowDependency({0: axis})


@_trace_rows.register(SpecifyShape)
def _trace_specify_shape(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency:
    return RowDependency({0: axis}, {1 + axis: None})


@_trace_rows.register(DeclaredRows)
def _trace_declared_rows(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    rows = dict.fromkeys(range(1, len(node.inputs)), 0)
    return None if axis else RowDependency(rows, opaque=not rows)


@_trace_rows.register(DimShuffle)
def _trace_dimshuffle(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency:
    return RowDependency({} if op.new_order[axis] == "x" else {0: op.new_order[axis]})


@_trace_rows.register(CAReduce)
@_trace_rows.register(Argmax)
@_trace_rows.register(special.LogSumExp)
def _trace_reduction(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency:
    return RowDependency(
        {
            0: [
                source_axis
                for source_axis in range(node.inputs[0].ndim)
                if source_axis not in op.axis
            ][axis]
        }
    )


@_trace_rows.register(special.Softmax)
@_trace_rows.register(special.LogSoftmax)
@_trace_rows.register(CumOp)
@_trace_rows.register(Repeat)
@_trace_rows.register(basic.Split)
def _trace_axis_op(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    return None if axis in np.atleast_1d(op.axis) else RowDependency({0: axis})


@_trace_rows.register(SortOp)
@_trace_rows.register(ArgSortOp)
def _trace_sort(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    sort_axis = op.axis if hasattr(op, "axis") else trace.values[node.inputs[1]]
    return None if sort_axis % output.ndim == axis else RowDependency({0: axis})


@_trace_rows.register(basic.Join)
def _trace_join(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    return None if op.axis == axis else RowDependency(dict.fromkeys(range(len(node.inputs)), axis))


@_trace_rows.register(basic.ExtractDiag)
def _trace_diagonal(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    others = [
        source_axis
        for source_axis in range(output.ndim + 1)
        if source_axis not in (op.axis1, op.axis2)
    ]
    return RowDependency({0: others[axis]}) if axis < len(others) else None


@_trace_rows.register(basic.Alloc)
def _trace_alloc(op: Any, node: Apply, axis: int, output: Tensor, trace: Trace) -> RowDependency:
    rows = _find_aligned_inputs(node, [0], output.ndim - axis, trace.get_shape(output)[axis], trace)
    return RowDependency(rows, {1 + axis: None})


@_trace_rows.register(Reshape)
@_trace_rows.register(JoinDims)
@_trace_rows.register(SplitDims)
def _trace_reshape(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    # Rows stay separate if equally many elements precede their axis, which may absorb later axes.
    before, after = trace.get_shape(node.inputs[0]), trace.get_shape(output)
    matches = [
        source_axis
        for source_axis in range(len(before))
        if prod(before[:source_axis]) == prod(after[:axis])
    ]
    longer = (
        [source_axis for source_axis in matches if before[source_axis] > 1]
        if after[axis] > 1
        else matches
    )
    counts: dict[int, int | None] = {1: axis} if isinstance(op, Reshape) else {}
    return RowDependency({0: longer[0]}, counts) if longer else None


@_trace_rows.register(Dot)
@_trace_rows.register(Blockwise)
def _trace_blockwise(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    batch_ndim = op.batch_ndim(node) if isinstance(op, Blockwise) else 0
    if axis < batch_ndim:
        length = trace.get_shape(output)[axis]
        rows = {
            position: axis
            for position, variable in enumerate(node.inputs)
            if _find_aligned_inputs(node, [position], variable.ndim - axis, length, trace)
        }
        return RowDependency(rows)
    return (
        RowDependency({axis - batch_ndim: axis})
        if isinstance(getattr(op, "core_op", op), Dot)
        else None
    )


@_trace_rows.register(StructuredDot)
def _trace_sparse_dot(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    return RowDependency(opaque=True) if not axis and node.inputs[0] in trace.fixed else None


def _is_full_slice(element: Any) -> bool:
    return isinstance(element, slice) and element == slice(None)


@_trace_rows.register(subtensor.Subtensor)
@_trace_rows.register(subtensor.AdvancedSubtensor)
def _trace_subtensor(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    source = node.inputs[0]
    index_list = [*op.idx_list, *[slice(None)] * (source.ndim - len(op.idx_list))]
    indices = {
        source_axis: 1 + item
        for source_axis, item in enumerate(index_list)
        if isinstance(item, int)
    }
    masks = [
        source_axis
        for source_axis, input_index in indices.items()
        if node.inputs[input_index].type.dtype == "bool"
    ]
    if any(node.inputs[indices[source_axis]].ndim > 1 for source_axis in masks):
        return None
    # As in NumPy, the axes of adjacent advanced indices replace them. Otherwise they come first.
    index_ndim = output.ndim - (source.ndim - len(indices))
    adjacent = not indices or max(indices) - min(indices) < len(indices)
    start = min(indices, default=0) if adjacent else 0
    if not start <= axis < start + index_ndim:
        source_axis = [a for a in range(source.ndim) if a not in indices][
            axis - index_ndim * (axis >= start)
        ]
        return (
            RowDependency({0: source_axis})
            if _is_full_slice(index_list[source_axis])
            else RowDependency(subset_axis=source_axis)
        )
    if masks:
        return (
            RowDependency(subset_axis=masks[0])
            if node.inputs[indices[masks[0]]] in trace.fixed
            else None
        )

    length = trace.get_shape(output)[axis]
    rows = _find_aligned_inputs(node, indices.values(), start + index_ndim - axis, length, trace)
    for source_axis, input_index in indices.items() if len(indices) > 1 else ():
        # As in take_along_axis, each row indexes only the same row of the source.
        index = node.inputs[input_index]
        if (
            index in trace.fixed
            and trace.get_shape(source)[source_axis] == length
            and input_index
            in _find_aligned_inputs(node, [input_index], start + index_ndim - axis, length, trace)
            and np.array_equal(np.ravel(trace.values[index]), np.arange(length))
        ):
            return RowDependency(
                {0: source_axis} | {p: a for p, a in rows.items() if p != input_index},
                arange_input=input_index,
            )
    return RowDependency(rows, lookup_table=0)


@_trace_rows.register(subtensor.IncSubtensor)
def _trace_inc_subtensor(
    op: Any, node: Apply, axis: int, output: Tensor, trace: Trace
) -> RowDependency | None:
    index_list = [*op.idx_list, *[slice(None)] * (output.ndim - len(op.idx_list))]
    if not _is_full_slice(index_list[axis]):
        return None
    from_end = sum(isinstance(item, slice) for item in index_list[axis:])
    return RowDependency(
        {0: axis} | _find_aligned_inputs(node, [1], from_end, trace.get_shape(output)[axis], trace)
    )
