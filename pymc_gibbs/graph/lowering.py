"""Lowering a graph to the plain tensor Ops in which it is analyzed, evaluated and compiled."""

from collections.abc import Callable, Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import resolve_shapes
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.symbolic import FusibleSymbolicOp
from pytensor.xtensor.type import XTensorType

from pymc_gibbs.graph.copying import rebuild_node, substitute
from pymc_gibbs.graph.traversal import get_op, is_data, is_random, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import DeclaredRows, MarkerOp

type Rule = Callable[[Apply, list[Tensor]], Sequence[Tensor] | None]

# An integer vector no longer than this may be a shape, which operations need as a constant.
MAX_SHAPE_LENGTH = 8
# numba's compile time grows quickly past this many array arguments.
MAX_ARGUMENTS = 100


def rewrite_nodes(outputs: Sequence[Tensor], rule: Rule) -> list[Tensor]:
    """Rebuild a graph in topological order, applying `rule` to each node.

    `rule` takes a node and its new inputs, and returns the replacements for its outputs, or None
    to keep the Op.
    """
    new: dict[Tensor, Tensor] = {}
    for node in toposort(outputs):
        inputs = [new.get(variable, variable) for variable in node.inputs]
        results = rule(node, inputs)
        if results is None and any(a is not b for a, b in zip(inputs, node.inputs)):
            results = rebuild_node(node, inputs)
        new.update(zip(node.outputs, results or ()))
    return [new.get(output, output) for output in outputs]


def lower_graphs(
    outputs: Sequence[Tensor], *, expand_all: bool = False, check_bounds: bool = True
) -> list[Tensor]:
    """Write graphs in ordinary tensor operations, without named dims or nested graphs.

    Softmax and similar Ops are kept for the stabilizing rewrites, as are the row markers, unless
    `expand_all` is set. Without `check_bounds`, parameter checks are removed.
    """
    kept = () if expand_all else (FusibleSymbolicOp, DeclaredRows)

    def rewrite_node(node: Apply, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        op = node.op
        if isinstance(op, Shape | Shape_i) and is_random(inputs[0]):
            [shape] = resolve_shapes([op(inputs[0])])  # A draw need not be made for its shape.
            return [shape]
        if isinstance(op, CumOp) and inputs[0].dtype == "bool":
            return [op(inputs[0].astype("int64"))]  # PyTensor counts, but declares booleans.
        if isinstance(op, CheckParameterValue) and not check_bounds:
            return inputs[:1]
        if isinstance(op, kept) or not isinstance(op, MarkerOp | OpFromGraph):
            return None
        if isinstance(op, MarkerOp):
            return [op.expand_inputs(inputs)]
        template = [kind() for kind in op.input_types]
        inner = lower_graphs(
            op.fgraph.bind(template), expand_all=expand_all, check_bounds=check_bounds
        )
        return substitute(inner, dict(zip(template, inputs)))

    if any(isinstance(variable.type, XTensorType) for variable in list_ancestors(outputs)):
        outputs = rewrite_graph(list(outputs), include=("lower_xtensor",), clone=True)
    return rewrite_nodes(outputs, rewrite_node)


def stabilize_graphs(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Canonicalize and stabilize, as PyMC does. A parameter out of range then gives -inf."""
    stages = ["merge", "canonicalize", "stabilize", "local_check_parameter_to_ninf_switch"]
    # A sum of booleans is a logical or, until this later stage merges it into a sum of numbers.
    if any(
        isinstance(getattr(get_op(variable), "scalar_op", None), ps.Add)
        and variable.type.dtype == "bool"
        for variable in list_ancestors(outputs)
    ):
        stages.append("add_mul_fusion")
    return rewrite_graph(list(outputs), include=stages, clone=True)


def lift_data(outputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """Replace a graph's arrays with inputs of any length. Return it, and each input's array.

    Code that is compiled from the result serves every data set, and contains none.
    """
    leaves = [
        leaf
        for leaf in list_ancestors(outputs)
        if isinstance(leaf, Constant)
        and is_data(leaf)
        and leaf.data.size > (1 if leaf.data.dtype.kind == "f" else MAX_SHAPE_LENGTH)
    ]
    largest = set(sorted(leaves, key=lambda leaf: -leaf.data.size)[:MAX_ARGUMENTS])
    inputs = {
        leaf: pt.tensor(dtype=leaf.dtype, shape=[1 if n == 1 else None for n in leaf.data.shape])
        for leaf in leaves
        if leaf in largest
    }
    return substitute(outputs, inputs), {new: leaf.data for leaf, new in inputs.items()}
