"""Evaluating every variable of a graph at one point."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

from pymc_gibbs.evaluator.batching import Batch, make_constant_batch, make_step
from pymc_gibbs.evaluator.perform import list_needed_inputs
from pymc_gibbs.evaluator.program import Program, collect_leaf_batches
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.lowering import stabilize_graphs
from pymc_gibbs.graph.shapes import ShapeAnalysis
from pymc_gibbs.graph.trace import Trace
from pymc_gibbs.graph.traversal import get_op, list_ancestors
from pymc_gibbs.losses.inputs import Tensor

# These overflow or round to a bound for finite inputs, which PyTensor's rewrites can avoid.
_SATURATING = ps.Exp, ps.Expm1, ps.Sigmoid, ps.Erf, ps.Erfc


def evaluate_trace(
    outputs: Sequence[Tensor],
    point: Mapping[Tensor, np.ndarray],
    data: Mapping[Tensor, np.ndarray] | None = None,
) -> Trace:
    """Evaluate `outputs` at `point`, which also checks every index that is data.

    `data` holds the values of inputs that are the same at every point. An error in a branch
    that an ``ifelse`` does not take is ignored, as in PyTensor.
    """
    analysis = ShapeAnalysis.from_graphs(outputs, point)
    batches = collect_leaf_batches(outputs, point)
    batches |= {v: make_constant_batch(v, value) for v, value in (data or {}).items()}
    batches |= {
        v: make_constant_batch(v, point[v]) for v in list_ancestors(outputs, point) if v in point
    }
    errors: dict[Tensor, Exception] = {}
    for node in toposort(outputs, blockers=point):
        inputs = node.inputs
        if isinstance(node.op, IfElse) and inputs[0] not in errors:
            inputs = list_needed_inputs(node, {inputs[0]: batches[inputs[0]][0]})
        try:
            for variable in errors.keys() & inputs:
                raise errors[variable]
            values = [batches[v] for v in inputs]
            values = values if isinstance(node.op, IfElse) else _evaluate_node(node, values)
        except (AssertionError, IndexError, ValueError) as error:
            errors |= dict.fromkeys(node.outputs, error)
            values = [[None]] * len(node.outputs)
        else:
            if node.outputs[0] in analysis.fixed:
                values = _repair_overflow(node, values, batches)
        batches |= zip(node.outputs, values)
    for variable in filter(errors.__contains__, outputs):
        raise errors[variable]
    return Trace(
        {variable: batch[0] for variable, batch in batches.items()},
        analysis.fixed - errors.keys(),
        analysis.resized | analysis.unknown,
    )


def _repair_overflow(node: Apply, values: list[Batch], batches: dict[Tensor, Batch]) -> list[Batch]:
    """Recompute a logarithm or a ratio of data with PyTensor's rewrites, if it is not finite."""
    is_candidate = isinstance(getattr(node.op, "scalar_op", None), ps.Log | ps.Log1p | ps.TrueDiv)
    if not is_candidate or np.isfinite(values[0]).all():
        return values
    # As constants, the arguments of the saturating functions would be folded before any rewrite.
    ancestors = list_ancestors(node.inputs)
    arguments = [
        v.owner.inputs[0]
        for v in ancestors
        if isinstance(getattr(get_op(v), "scalar_op", None), _SATURATING)
    ]
    if not arguments:
        return values
    arguments += [v for v in ancestors if v.owner is None and not isinstance(v, Constant)]
    inputs = {argument: argument.type() for argument in arguments}
    program = Program(list(inputs.values()), stabilize_graphs(substitute(node.outputs, inputs)))
    return program(*(batches[argument] for argument in inputs))


def _evaluate_node(node: Apply, batches: list[Batch]) -> list[Batch]:
    if hasattr(node.op, "build_inner_graph"):
        inputs = [variable.type() for variable in node.inputs]
        return Program(inputs, node.clone_with_new_inputs(inputs).outputs)(*batches)
    if isinstance(node.op, Elemwise):
        node.op._check_runtime_broadcast(node, [batch[0] for batch in batches])
    with np.errstate(all="ignore"):
        result = make_step(node, [False] * len(batches))(*batches)
    return result if len(node.outputs) > 1 else [result]
