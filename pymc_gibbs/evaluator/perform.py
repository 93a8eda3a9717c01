"""Evaluating a graph at one point with each Op's ``perform`` method, without any rewrite."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply

from pymc_gibbs.evaluator.batching import make_step
from pymc_gibbs.evaluator.nodes import make_node_function
from pymc_gibbs.graph.lowering import lower_graphs
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import DeclaredRows

# PyTensor applies a scalar Op that has no ufunc element by element in Python. Past this many
# elements, the batch rule is used for it.
MAX_PYTHON_ELEMENTS = 256
_VARIADIC_UFUNCS = {ps.Add: np.add, ps.Mul: np.multiply}


def perform_graphs(outputs: Sequence[Tensor], known: Mapping[Tensor, Any]) -> list[Any]:
    """Return the values of lowered `outputs`, given the `known` values of their inputs.

    Only the branch that an ``ifelse`` takes is evaluated.
    """
    values: dict[Tensor, Any] = {}
    pending = list(outputs)
    with np.errstate(all="ignore"):
        while pending:
            variable = pending[-1]
            if variable in values:
                pending.pop()
            elif variable in known:
                values[variable] = known[variable]
            elif (node := variable.owner) is None:
                is_shared = isinstance(variable, SharedVariable)
                values[variable] = variable.get_value() if is_shared else variable.data
            elif missing := [v for v in list_needed_inputs(node, values) if v not in values]:
                pending += missing
            else:
                inputs = [values[v] for v in list_needed_inputs(node, values)]
                values.update(zip(node.outputs, _perform_node(node, inputs)))
    return [values[output] for output in outputs]


def list_needed_inputs(node: Apply, values: Mapping[Tensor, Any]) -> list[Tensor]:
    """List a node's inputs. For an ``ifelse``, list its condition, and then the branch taken."""
    if not isinstance(node.op, IfElse):
        return node.inputs
    if node.inputs[0] not in values:
        return node.inputs[:1]
    first = 1 if values[node.inputs[0]] else 1 + len(node.outputs)
    return node.inputs[first : first + len(node.outputs)]


def _perform_node(node: Apply, inputs: list[Any]) -> list[Any]:
    scalar, dtype = getattr(node.op, "scalar_op", None), getattr(node.outputs[0], "dtype", None)
    if isinstance(node.op, DeclaredRows | IfElse):
        return inputs[: len(node.outputs)]
    if isinstance(node.op, OpFromGraph):  # `perform` would compile it.
        template = [variable.type() for variable in node.inputs]
        inner = lower_graphs(node.clone_with_new_inputs(template).outputs, expand_all=True)
        return perform_graphs(inner, dict(zip(template, inputs)))
    if len(inputs) > 2 and type(scalar) in _VARIADIC_UFUNCS:  # `perform` takes at most 31.
        return [np.asarray(reduce(_VARIADIC_UFUNCS[type(scalar)], inputs), dtype)]
    is_slow = scalar is not None and not hasattr(scalar, "nfunc_spec") and len(node.outputs) == 1
    if is_slow and max(map(np.size, inputs)) > MAX_PYTHON_ELEMENTS:
        return [make_step(node, [False] * len(inputs))(*(x[None] for x in inputs))[0]]
    return make_node_function(node)(inputs)
