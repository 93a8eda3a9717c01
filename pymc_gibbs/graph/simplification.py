"""Rewrites that save work in the likelihoods that PyMC builds, and that PyTensor does not apply."""

from collections.abc import Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.tensor.basic import Alloc

from pymc_gibbs.graph.lowering import rewrite_nodes
from pymc_gibbs.graph.signs import get_scalar_op, is_always_true, is_constant
from pymc_gibbs.graph.traversal import get_inputs, get_op
from pymc_gibbs.losses.inputs import Tensor


def simplify_switches(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Drop checks that always pass, and compute a function that both branches apply only once."""

    def rewrite_node(node: Apply, inputs: list[Tensor]) -> list[Tensor] | None:
        if not isinstance(get_scalar_op(node.outputs[0]), ps.Switch):
            return None
        (condition, first, second), output = inputs, node.outputs[0]
        if _always_passes(condition) and is_constant(second, -float("inf")):
            return [first] if first.type == output.type else None
        return [_hoist_function(condition, first, second)]

    return rewrite_nodes(outputs, rewrite_node)


def _always_passes(condition: Tensor) -> bool:
    if isinstance(get_op(condition), Alloc):
        return is_constant(get_inputs(condition)[0], 1)
    # A strict inequality can fail by underflow.
    return isinstance(get_scalar_op(condition), ps.GE | ps.LE) and is_always_true(condition)


def _hoist_function(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    scalar = get_scalar_op(first)
    if isinstance(scalar, ps.Neg | ps.Softplus) and scalar == get_scalar_op(second):
        arguments = get_inputs(first) + get_inputs(second)
        if all(argument.dtype == "float64" for argument in arguments):
            return get_op(first)(_hoist_function(condition, *arguments))
    return pt.switch(condition, first, second)
