"""The batch rules: each Op as a NumPy function of many points at once.

A *batch* holds a variable's value at each point along a new first axis. That axis has length 1
if the value is the same at all of them. Values that are not dense arrays come in lists.
"""

from collections.abc import Callable, Sequence
from functools import reduce, singledispatch
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import Log1mexp, TriGamma
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp
from pytensor.tensor.type import DenseTensorType
from scipy import special
from scipy.linalg import lapack

from pymc_gibbs.evaluator.nodes import make_node_function
from pymc_gibbs.graph.trace import is_dense
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import MarkerOp
from pymc_gibbs.losses.recurrence import Recurrence

type Batch = Any
type Step = Callable[..., Any]

# NumPy reduces a short axis far more slowly than it combines that many slices.
MAX_UNROLLED_AXIS = 8


def make_constant_batch(variable: Tensor, value: Any) -> Batch:
    """Return the batch of length 1 for a value that is the same at every point."""
    return np.asarray(value, variable.type.dtype)[None] if is_dense(variable) else [value]


def make_step(node: Apply, varying: Sequence[bool]) -> Step:
    """Return the function from the batches of a node's inputs to the batch of its output.

    It returns a list of batches if the node has several outputs. `varying` says which inputs may
    differ between points.
    """
    return _make_batched_step(node.op, node, varying) or _make_looped_step(node)


def _make_looped_step(node: Apply) -> Step:
    perform = make_node_function(node)

    def select_point(point: int, batches: Sequence[Batch]) -> list[Any]:
        return [
            batch[point % len(batch), ...]
            if isinstance(variable.type, DenseTensorType)
            else batch[point % len(batch)]
            for variable, batch in zip(node.inputs, batches)
        ]

    def step(*batches: Batch) -> Any:
        count = max(map(len, batches), default=1)
        results = [perform(select_point(index, batches)) for index in range(count)]
        outputs = [
            np.array(column, variable.type.dtype) if is_dense(variable) else list(column)
            for variable, column in zip(node.outputs, zip(*results))
        ]
        return outputs if len(outputs) > 1 else outputs[0]

    return step


@singledispatch
def _make_batched_step(op: Op, node: Apply, varying: Sequence[bool]) -> Step | None:
    return None


_SCALAR_FUNCTIONS: dict[type, Step] = {
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    ps.Second: lambda like, x: np.broadcast_to(x, np.broadcast_shapes(like.shape, x.shape)),
    ps.Identity: lambda x: x,
    ps.Cast: lambda x: x,
    ps.Softplus: lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    TriGamma: lambda x: special.polygamma(1, x).astype(x.dtype),
}


def _get_scalar_function(op: Any) -> Step | None:
    if specification := getattr(op, "nfunc_spec", None):
        module, _, name = specification[0].rpartition(".")
        return getattr(special if module else np, name, None)
    return _SCALAR_FUNCTIONS.get(type(op))


@_make_batched_step.register(Elemwise)
@_make_batched_step.register(ps.ScalarOp)
def _batch_elemwise(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    scalar, dtype = getattr(op, "scalar_op", op), node.outputs[0].type.dtype
    function = _get_scalar_function(scalar)
    if function is None or len(node.outputs) > 1:
        return None
    if isinstance(scalar, ps.Add | ps.Mul):
        return lambda *batches: reduce(function, [x.astype(dtype, copy=False) for x in batches])
    # NumPy would take the log of a small integer in half precision.
    is_widening = all(
        np.can_cast(variable.type.dtype, dtype, "same_kind") for variable in node.inputs
    )
    if is_widening and dtype != "bool" and not isinstance(scalar, ps.Switch | ps.Second):
        if all(variable.type.dtype == dtype for variable in node.inputs):
            return function
        return lambda *batches: function(*(x.astype(dtype, copy=False) for x in batches))
    return lambda *batches: function(*batches).astype(dtype, copy=False)


@_make_batched_step.register(MarkerOp)
@_make_batched_step.register(TypeCastingOp)
@_make_batched_step.register(DeepCopyOp)
@_make_batched_step.register(basic.TensorFromScalar)
@_make_batched_step.register(basic.ScalarFromTensor)
def _batch_identity(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    return lambda x, *_: x


@_make_batched_step.register(IfElse)
def _batch_ifelse(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    if varying[0] or op.n_outs > 1:
        return None
    return lambda condition, first, second: first if condition[0] else second


@_make_batched_step.register(CheckAndRaise)
def _batch_check(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    def step(value: Batch, *conditions: Batch) -> Batch:
        valid = reduce(np.logical_and, conditions, np.ones(1, bool))
        if valid.all():
            return value
        if isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
            return np.where(_expand_batch_dims(valid, value.ndim), value, -np.inf)
        raise op.exc_type(op.msg)

    return step


def _expand_batch_dims(batch: np.ndarray, ndim: int) -> np.ndarray:
    """Insert axes after the first until `batch` has `ndim`, to broadcast like one point."""
    return batch.reshape(len(batch), *(1,) * (ndim - batch.ndim), *batch.shape[1:])


@_make_batched_step.register(DimShuffle)
def _batch_dimshuffle(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    order = [0, *(axis + 1 for axis in (*op.shuffle, *op.drop))]
    shape = op.new_order
    return lambda x: x.transpose(order).reshape(
        len(x), *[1 if axis == "x" else x.shape[axis + 1] for axis in shape]
    )


@_make_batched_step.register(CAReduce)
def _batch_reduction(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    function: Any = _get_scalar_function(op.scalar_op)
    # As in NumPy, a scalar may be reduced along the axis 0 that it does not have.
    axes = tuple(a + 1 for a in range(node.inputs[0].ndim) if op.axis is None or a in op.axis)
    dtype = node.outputs[0].dtype
    is_integer = np.dtype(dtype).kind in "iu"
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    options = {ps.Maximum: {"initial": low}, ps.Minimum: {"initial": high}}
    initial = {} if dtype == "bool" else options.get(type(op.scalar_op), {})

    def step(x: np.ndarray) -> np.ndarray:
        if axes == (x.ndim - 1,) and 0 < x.shape[-1] <= MAX_UNROLLED_AXIS:
            return reduce(function, np.moveaxis(x.astype(dtype, copy=False), -1, 0))
        if function is np.add and axes == (x.ndim - 2,) and x.dtype == dtype == "float64":
            return (
                np.ones(x.shape[-2]) @ x
            )  # NumPy also sums the columns of a narrow matrix slowly.
        return function.reduce(x, axis=axes, dtype=dtype, **initial)

    return function and step


def _multiply_matrices(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply batches of matrices, with one BLAS call if either is the same at all points."""
    if prod(second.shape[:-2]) == 1:
        flat = first.reshape(prod(first.shape[:-1]), first.shape[-1])
        return (flat @ second.reshape(second.shape[-2:])).reshape(
            *first.shape[:-1], second.shape[-1]
        )
    return (
        _multiply_matrices(second.mT, first.mT).mT
        if prod(first.shape[:-2]) == 1
        else first @ second
    )


@_make_batched_step.register(Dot)
def _batch_dot(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    dtype = node.outputs[0].dtype
    return lambda *pair: _multiply_matrices(*(x.astype(dtype, copy=False) for x in pair))


@_make_batched_step.register(Blockwise)
def _batch_blockwise(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    core = op.core_op
    if isinstance(core, Dot):
        return _batch_dot(core, node, varying)
    if not isinstance(core, SolveTriangular) or core.unit_diagonal or _is_complex(node):
        # On one small matrix, the loop over no axes takes longer than the operation.
        return None if op.batch_ndim(node) else make_step(core.make_node(*node.inputs), varying)

    def invert(matrix: np.ndarray) -> np.ndarray:
        inverse, singular = lapack.dtrtri(matrix, lower=core.lower)
        return inverse * np.nan if singular else inverse

    def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
        # One matrix usually serves all the rows of the data, so it is inverted once.
        triangle = np.tril(matrix) if core.lower else np.triu(matrix)
        flat = triangle.reshape(-1, *matrix.shape[-2:])
        inverse = np.array([*map(invert, flat)], node.outputs[0].dtype).reshape(matrix.shape)
        if core.b_ndim == 2:
            return _multiply_matrices(inverse, right)
        if inverse.ndim > 3 and inverse.shape[-3:-2] == (1,):
            return right @ inverse[..., 0, :, :].mT
        return _multiply_matrices(inverse, right[..., None])[..., 0]

    return solve


@_make_batched_step.register(Shape)
@_make_batched_step.register(Shape_i)
def _batch_shape(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    axes = getattr(op, "i", slice(None))
    return (lambda x: np.array([x.shape[1:][axes]], "int64")) if is_dense(node.inputs[0]) else None


@_make_batched_step.register(SpecifyShape)
def _batch_specify_shape(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    def step(x: Batch, *lengths: Batch) -> Batch:
        if any(n[0] is not None and n[0] != actual for n, actual in zip(lengths, x[0].shape)):
            raise ValueError(f"An array of shape {x[0].shape} was declared to have another.")
        return x

    return step


@_make_batched_step.register(Reshape)
def _batch_reshape(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    return None if varying[1] else lambda x, shape: x.reshape(len(x), *shape[0])


@_make_batched_step.register(basic.Alloc)
def _batch_alloc(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    def step(x: np.ndarray, *shape: np.ndarray) -> np.ndarray:
        return np.broadcast_to(
            _expand_batch_dims(x, 1 + len(shape)), (len(x), *(n[0] for n in shape))
        )

    return None if any(varying[1:]) else step


def _broadcast_batches(batches: Sequence[np.ndarray]) -> list[np.ndarray]:
    count = max(map(len, batches))
    return [x if len(x) == count else np.broadcast_to(x, (count, *x.shape[1:])) for x in batches]


@_make_batched_step.register(basic.MakeVector)
def _batch_make_vector(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    return (lambda *x: np.stack(_broadcast_batches(x), 1, dtype=op.dtype)) if node.inputs else None


@_make_batched_step.register(basic.Join)
def _batch_join(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    dtype = node.outputs[0].dtype
    return lambda *x: np.concatenate(_broadcast_batches(x), op.axis + 1, dtype=dtype)


@_make_batched_step.register(basic.Split)
def _batch_split(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    if varying[1] or op.len_splits == 1:
        return None
    return lambda x, sizes: np.split(x, np.cumsum(sizes[0])[:-1], op.axis + 1)


@_make_batched_step.register(CumOp)
def _batch_cumulative(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    function, dtype = np.cumsum if op.mode == "add" else np.cumprod, node.outputs[0].dtype
    return lambda x: function(x, op.axis + 1, dtype)


@_make_batched_step.register(ArgSortOp)
def _batch_argsort(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    return lambda x: np.argsort(x, op.axis + 1, op.kind)


@_make_batched_step.register(SearchsortedOp)
def _batch_searchsorted(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    def step(*batches: np.ndarray) -> np.ndarray:
        return np.array([x.searchsorted(v, op.side) for x, v in zip(*_broadcast_batches(batches))])

    return step if len(node.inputs) == 2 else None


@_make_batched_step.register(Recurrence)
def _batch_recurrence(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    return op.evaluate_batches


@_make_batched_step.register(basic.ExtractDiag)
def _batch_extract_diag(op: Any, node: Apply, varying: Sequence[bool]) -> Step:
    return lambda x: x.diagonal(op.offset, op.axis1 + 1, op.axis2 + 1)


@_make_batched_step.register(basic.AllocDiag)
def _batch_alloc_diag(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    if op.offset or node.inputs[0].ndim > 1:
        return None
    return lambda x: np.where(np.eye(x.shape[1], dtype=bool), x[:, None], x.dtype.type(0))


def _build_index(op: Any, indices: Sequence[Batch]) -> tuple[Any, ...]:
    return subtensor.unflatten_index_variables([index[0] for index in indices], op.idx_list)


def _compute_flat_indices(op: Any, x: np.ndarray, indices: Sequence[Batch]) -> np.ndarray:
    """Return the flat indices that the Op's index selects from one value of `x`."""
    return np.arange(prod(x.shape[1:])).reshape(x.shape[1:])[_build_index(op, indices)]


@_make_batched_step.register(subtensor.Subtensor)
@_make_batched_step.register(subtensor.AdvancedSubtensor)
def _batch_subtensor(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    if not any(varying[1:]):
        if isinstance(op, subtensor.Subtensor):
            return lambda x, *indices: x[:, *_build_index(op, indices)]
        return lambda x, *indices: x.reshape(len(x), -1).take(
            _compute_flat_indices(op, x, indices), axis=1
        )
    if op.idx_list != tuple(range(len(op.idx_list))) or any(
        index.type.dtype == "bool" for index in node.inputs[1:]
    ):
        return None

    def step(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        ndim = max(index.ndim for index in indices)
        return x[tuple(_expand_batch_dims(index, ndim) for index in (np.arange(len(x)), *indices))]

    return step


@_make_batched_step.register(subtensor.IncSubtensor)
@_make_batched_step.register(subtensor.AdvancedIncSubtensor)
def _batch_inc_subtensor(op: Any, node: Apply, varying: Sequence[bool]) -> Step | None:
    def step(x: np.ndarray, y: np.ndarray, *indices: Batch) -> np.ndarray:
        positions = np.asarray(_compute_flat_indices(op, x, indices))
        count, size = max(len(x), len(y)), prod(x.shape[1:])
        y = np.broadcast_to(_expand_batch_dims(y, 1 + positions.ndim), (count, *positions.shape))
        result = np.broadcast_to(x, (count, *x.shape[1:])).copy()
        flat = result.reshape(count, size)
        if op.set_instead_of_inc:
            flat[:, positions] = y
        elif isinstance(op, subtensor.IncSubtensor) or op.ignore_duplicates:
            flat[:, positions] += y
        else:
            flat_indices = (size * np.arange(count)[:, None] + positions.ravel()).ravel()
            flat += (
                np.bincount(flat_indices, y.ravel(), flat.size).reshape(flat.shape).astype(x.dtype)
            )
        return result

    # An integer array is rounded after each increment.
    is_float = node.outputs[0].dtype.startswith("float") and not _is_complex(node)
    return step if is_float and not any(varying[2:]) else None


def _is_complex(node: Apply) -> bool:
    return any(variable.type.dtype.startswith("complex") for variable in node.inputs[:2])
