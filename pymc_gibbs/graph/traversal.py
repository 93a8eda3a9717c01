"""Reading and comparing graphs, in time linear in their size."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from types import NoneType
from typing import Any

import numpy as np
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.logprob.abstract import MeasurableOp
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import walk
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType
from pytensor.xtensor.type import XTensorType

from pymc_gibbs.losses.inputs import Tensor


def get_op(variable: Tensor) -> Any:
    """Return the Op that computes `variable`, or None for a leaf."""
    return None if variable.owner is None else variable.owner.op


def get_inputs(variable: Tensor) -> list[Tensor]:
    """Return the inputs of the node that computes `variable`, or an empty list for a leaf."""
    return [] if variable.owner is None else list(variable.owner.inputs)


def is_data(variable: Variable) -> bool:
    """Return whether a variable is a dense array held by the graph: a constant or a ``pm.Data``."""
    return isinstance(variable, Constant | SharedVariable) and isinstance(
        variable.type, DenseTensorType | XTensorType
    )


def is_sparse_data(variable: Variable) -> bool:
    """Return whether a variable is a sparse matrix held by the graph."""
    return isinstance(variable, Constant | SharedVariable) and isinstance(
        variable.type, SparseTensorType
    )


def is_random(variable: Variable) -> bool:
    """Return whether a variable is drawn from a distribution."""
    return isinstance(get_op(variable), MeasurableOp | RNGConsumerOp)


def get_value(leaf: Tensor) -> np.ndarray:
    """Return the array that a constant or shared variable holds, without copying it."""
    return np.asarray(leaf.data if isinstance(leaf, Constant) else leaf.get_value(borrow=True))


def list_ancestors(outputs: Iterable[Tensor], stop: Collection[Tensor] = ()) -> list[Tensor]:
    """List `outputs` and their ancestors in a deterministic order, without passing `stop`."""
    seen: dict[Tensor, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        variable = pending.pop()
        if variable not in seen:
            seen[variable] = None
            if variable.owner is not None and variable not in stop:
                pending.extend(variable.owner.inputs[::-1])
    return list(seen)


def compute_signature(
    outputs: Sequence[Tensor], names: Mapping[Tensor, Hashable], *, values: bool = True
) -> tuple[Hashable, ...]:
    """Return a hashable key for a computation. Equal keys imply equal computations.

    Variables in `names` are keyed by their name. Without `values`, arrays of one dtype and rank
    have equal keys.
    """
    order = {variable: index for index, variable in enumerate(list_ancestors(outputs, names))}
    steps: list[Hashable] = [tuple(order[output] for output in outputs)]
    for variable in order:
        if variable in names:
            steps.append(names[variable])
        elif variable.owner is not None:
            op = variable.owner.op
            # The density of PyMC's built-in wrappers follows from their class and inputs, whereas
            # their equality also compares static shapes.
            kind: Any = type(op) if isinstance(op, CensoredRV | _BaseMixtureRV) else op
            # A user's Op may hold data that its equality ignores, so each instance is distinct.
            kind = kind if is_random(variable) else (kind, *map(id, _iter_custom_ops(op)))
            steps.append((kind, variable.index, tuple(order[v] for v in variable.owner.inputs)))
        elif is_data(variable):
            array = get_value(variable)
            content = (array.shape, sha256(array.tobytes()).digest()) if values else array.ndim
            steps.append((array.dtype.str, content, getattr(variable.type, "dims", None)))
        elif is_sparse_data(variable):
            matrix = variable.data if isinstance(variable, Constant) else variable.get_value()
            arrays = matrix.data, matrix.indices, matrix.indptr
            steps.append(
                (variable.type, matrix.shape, *(sha256(a.tobytes()).digest() for a in arrays))
            )
        elif isinstance(variable.type, RandomType):
            steps.append("rng")
        else:
            # None, a slice or an index is keyed by its value, and anything else by its identity.
            literal = isinstance(variable, Constant) and isinstance(
                variable.data, NoneType | slice | np.generic
            )
            steps.append((variable.type, repr(variable.data)) if literal else variable)
    return tuple(steps)


def _iter_custom_ops(op: Any) -> Iterator[Any]:
    """Yield `op` and the Ops in it, unless PyTensor, PyMC or this package defines them."""
    if type(op).__module__.partition(".")[0] not in ("pytensor", "pymc", "pymc_gibbs"):
        yield op
    for name in ("scalar_op", "core_op"):
        if (wrapped := getattr(op, name, None)) is not None:
            yield from _iter_custom_ops(wrapped)
    if isinstance(op, HasInnerGraph):
        for node in op.fgraph.toposort():
            yield from _iter_custom_ops(node.op)


def is_shape(variable: Tensor) -> bool:
    """Return whether a variable is the shape of an array, or one of its lengths."""
    return isinstance(get_op(variable), Shape | Shape_i)


def collect_value_ancestors(graph: Tensor, stop: Collection[Tensor] = ()) -> set[Tensor]:
    """Return the ancestors whose values, and not only shapes, `graph` reads, up to `stop`."""
    return set(walk([graph], lambda v: () if is_shape(v) or v in stop else get_inputs(v)))
