"""Rebuilding graphs on other inputs. No function here modifies its input graph."""

from collections.abc import Mapping, Sequence

import numpy as np
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import ARange
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.type import XTensorType, as_xtensor

from pymc_gibbs.graph.traversal import is_data, list_ancestors
from pymc_gibbs.losses.inputs import Tensor


def cast_like(template: Tensor, tensor: Tensor) -> Tensor:
    """Give a plain tensor the dtype of `template`, and its dims if it has any."""
    tensor = tensor.astype(template.type.dtype)
    if isinstance(template.type, XTensorType):
        return as_xtensor(tensor, dims=template.type.dims)
    return tensor


def copy_with_value(leaf: Tensor, value: np.ndarray, *, constant: bool = False) -> Tensor:
    """Return a constant or shared variable of the same kind as `leaf`, with another `value`."""
    value = np.asarray(value, dtype=leaf.type.dtype)
    if constant or isinstance(leaf, Constant):
        return leaf.type.clone(shape=value.shape).make_constant(value)
    shape = [None if old is None else new for old, new in zip(leaf.type.shape, value.shape)]
    return type(leaf)(
        type=leaf.type.clone(shape=tuple(shape)), value=value.copy(), strict=False, name=leaf.name
    )


def substitute(
    outputs: Sequence[Tensor], replacements: Mapping[Tensor, Tensor], *, copy: bool = False
) -> list[Tensor]:
    """Rebuild `outputs` on other inputs, which may have other shapes.

    With `copy`, the result shares no node, tag or shared variable with the original.
    """
    memo = dict(replacements)
    if copy:
        for leaf in list_ancestors(outputs, memo):
            if isinstance(leaf, SharedVariable) and leaf not in memo:
                memo[leaf] = _copy_shared(leaf)
    for node in toposort(outputs, blockers=replacements):
        inputs = [memo.get(variable, variable) for variable in node.inputs]
        if copy or any(new is not old for new, old in zip(inputs, node.inputs)):
            for old, new in zip(
                node.outputs, rebuild_node(node, inputs, same_values=not replacements)
            ):
                memo.setdefault(old, new)
    return [memo.get(output, output) for output in outputs]


def _copy_shared(leaf: Tensor) -> Tensor:
    if isinstance(leaf.type, RandomType):
        return type(leaf)(type=leaf.type, value=np.random.default_rng(), strict=False)
    return type(leaf)(type=leaf.type, value=leaf.get_value(), strict=False, name=leaf.name)


def rebuild_node(node: Apply, inputs: list[Tensor], *, same_values: bool = False) -> list[Tensor]:
    """Apply a node's Op to other `inputs`, and return the new outputs."""
    op = node.op
    if not same_values and _has_new_size(node, inputs):
        new = Apply(op, inputs, [])
        return op.rebuild_rv(*op.dist_params(new), size=op.size_param(new)).owner.outputs
    if isinstance(op, TruncatedRV) and not same_values:  # Its inner graph has the old size.
        base = op.base_rv_op.make_node(*inputs[:-2]).default_output()
        return op.rv_op(base, *inputs[-2:], op.max_n_steps).owner.outputs
    same_types = all(new.type == old.type for new, old in zip(inputs, node.inputs))
    reads_values = op._output_type_depends_on_input_value or isinstance(op, ARange)
    if same_types and (same_values or not reads_values):
        return Apply(op, inputs, [output.type() for output in node.outputs]).outputs
    if isinstance(op, _BaseMixtureRV):  # Its inner graph holds sizes as constants.
        return op.rv_op(*inputs[1:]).owner.outputs
    if isinstance(op, SymbolicOp):
        return op(*inputs, return_list=True)
    if isinstance(op, OpFromGraph):
        # The inner graph has separate static shapes.
        inner_inputs = [variable.type() for variable in inputs]
        template = [kind() for kind in op.input_types]
        inner = substitute(op.fgraph.bind(template), dict(zip(template, inner_inputs)))
        op = op.clone_with_inner_graph(FunctionGraph(inner_inputs, inner, clone=True))
        return OpFromGraph.make_node(op, *inputs).outputs
    return op.make_node(*inputs).outputs


def _has_new_size(node: Apply, inputs: list[Tensor]) -> bool:
    """Return whether `inputs` change the size of a distribution whose inner graph fixes it."""
    if not isinstance(node.op, SymbolicRandomVariable) or node.op.extended_signature is None:
        return False
    if isinstance(node.op, CustomSymbolicDistRV):
        return False
    old = node.op.size_param(node)
    if old is None or None in node.default_output().type.shape:
        return False
    return inputs[node.inputs.index(old)] is not old


def map_shared_to_constants(outputs: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Map each shared array behind `outputs` to a constant with its current value."""
    return {
        leaf: copy_with_value(leaf, leaf.get_value(), constant=True)
        if is_data(leaf)
        else leaf.type.make_constant(leaf.get_value())
        for leaf in ancestors(outputs)
        if isinstance(leaf, SharedVariable) and not isinstance(leaf.type, RandomType)
    }
