"""Signs and bounds that a graph shows to hold for all values of the parameters."""

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape

from pymc_gibbs.graph.traversal import get_inputs, get_op, is_data
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import JointTotal


def skip_broadcasts(variable: Tensor) -> Tensor:
    """Return the variable whose values `variable` has, without changes of shape or dtype."""
    while isinstance(op := get_op(variable), DimShuffle | SpecifyShape) or (
        isinstance(getattr(op, "scalar_op", None), ps.Cast) and variable.dtype == "float64"
    ):
        variable = variable.owner.inputs[0]
    return variable


def get_scalar_op(variable: Tensor) -> ps.ScalarOp | None:
    """Return the scalar Op of the elementwise operation that computes `variable`, if any."""
    return getattr(get_op(variable), "scalar_op", None)


def is_constant(variable: Tensor, value: float) -> bool:
    """Return whether `variable` is a constant whose elements all equal `value`."""
    variable = skip_broadcasts(variable)
    return isinstance(variable, Constant) and bool(np.all(variable.data == value))


def is_nonnegative(variable: Tensor, *, strict: bool = False, depth: int = 20) -> bool:
    """Return whether `variable` is never negative. With `strict`, nor is it 0, underflow aside."""
    variable = skip_broadcasts(variable)
    if isinstance(variable, Constant):
        return is_data(variable) and bool(
            np.all(variable.data > 0 if strict else variable.data >= 0)
        )
    op, scalar, inputs = get_op(variable), get_scalar_op(variable), get_inputs(variable)
    if isinstance(scalar, ps.Exp | ps.Softplus | ps.Sigmoid):
        return True
    if isinstance(op, JointTotal):
        return op.nonnegative and not strict
    if isinstance(scalar, ps.Abs | ps.Sqr | ps.Pow):
        return not strict and (not isinstance(scalar, ps.Pow) or is_constant(inputs[1], 2))
    known = (depth and is_nonnegative(v, strict=strict, depth=depth - 1) for v in inputs)
    if isinstance(scalar, ps.Maximum):
        return any(known)
    return isinstance(scalar, ps.Add | ps.Mul | ps.TrueDiv) and all(known)


def is_always_true(condition: Tensor) -> bool:
    """Recognize the bounds that a link function guarantees, such as ``exp(x) > 0``."""
    scalar, inputs = get_scalar_op(condition), get_inputs(condition)
    if isinstance(scalar, ps.AND):
        return all(map(is_always_true, inputs))
    if not isinstance(scalar, ps.GE | ps.GT | ps.LE | ps.LT):
        return False
    high, low = inputs if isinstance(scalar, ps.GE | ps.GT) else inputs[::-1]
    if is_constant(low, 0):
        return is_nonnegative(high, strict=isinstance(scalar, ps.GT | ps.LT))
    return is_constant(high, 1) and isinstance(get_scalar_op(skip_broadcasts(low)), ps.Sigmoid)
