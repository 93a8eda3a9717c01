"""The Ops through which a graph can be discontinuous in its continuous parameters."""

from collections.abc import Collection

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.math import Argmax
from pytensor.tensor.sort import ArgSortOp

from pymc_gibbs.graph.shapes import is_fill
from pymc_gibbs.graph.traversal import get_inputs, get_op, is_shape
from pymc_gibbs.losses.inputs import Tensor

_SCALAR_STEPS = (
    *(ps.LT, ps.GT, ps.LE, ps.GE, ps.Sign, ps.Floor, ps.Ceil, ps.Trunc, ps.IntDiv, ps.Mod),
    *(ps.RoundHalfToEven, ps.RoundHalfAwayFromZero),
)


def list_steps(output: Tensor, parameters: Collection[Tensor]) -> list[Tensor]:
    """List the piecewise constant functions of the continuous `parameters` that `output` reads.

    Wherever none of them changes, `output` is continuous. The boundary of a support is left out.
    An Op with a step in its inner graph is listed as a whole.
    """
    read = set(walk([output], _list_value_inputs))
    continuous = {parameter for parameter in parameters if _is_float(parameter)}
    steps = []
    for node in toposort([output]):
        if read.isdisjoint(node.outputs) or continuous.isdisjoint(
            _list_value_inputs(node.outputs[0])
        ):
            continue
        op, result = getattr(node.op, "core_op", node.op), node.outputs[0]
        scalar = getattr(op, "scalar_op", op)
        is_rounded = (
            isinstance(scalar, ps.Cast) and result.dtype != "bool" and not _is_float(result)
        )
        if isinstance(scalar, ps.Mod):
            steps.append(pt.floor(node.inputs[0] / node.inputs[1]))
        elif is_rounded or isinstance(scalar, (*_SCALAR_STEPS, Argmax, ArgSortOp, SearchsortedOp)):
            steps.append(result)
            continue
        elif isinstance(op, HasInnerGraph) and any(
            list_steps(inner, op.fgraph.inputs) for inner in op.fgraph.outputs
        ):
            steps.append(result)
        continuous.update(filter(_is_float, node.outputs))
    return steps


def _is_float(variable: Tensor) -> bool:
    return getattr(variable.type, "dtype", "").startswith(("float", "complex"))


def _list_value_inputs(variable: Tensor) -> list[Tensor]:
    """List the inputs whose values a variable reads, other than conditions on the support."""
    op, inputs = get_op(variable), get_inputs(variable)
    if is_shape(variable):
        return []
    if isinstance(op, CheckAndRaise):
        return inputs[:1]
    is_switch = isinstance(getattr(op, "scalar_op", None), ps.Switch)
    if is_fill(variable) or (is_switch and any(map(_is_non_finite, inputs[1:]))):
        return inputs[1:]
    return inputs


def _is_non_finite(variable: Tensor) -> bool:
    while isinstance(get_op(variable), DimShuffle):
        [variable] = get_inputs(variable)
    return isinstance(variable, Constant) and not np.isfinite(variable.data).any()
