"""Adding bounds checks to a graph before it is compiled, since numba does not check indices."""

from collections.abc import Collection, Sequence

import pytensor.tensor as pt
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarType
from pytensor.tensor.subtensor import AdvancedIncSubtensor, BaseSubtensor, IncSubtensor
from pytensor.xtensor.indexing import Index, IndexUpdate

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.copying import cast_like, rebuild_node
from pymc_gibbs.graph.lowering import rewrite_nodes
from pymc_gibbs.graph.traversal import get_op, is_random
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor

OUT_OF_RANGE = (
    "An index that depends on a variable is out of range. Give that variable a prior on the "
    "positions that exist, counted from 0."
)
_in_range = CheckAndRaise(GibbsError, OUT_OF_RANGE)


def is_indexing(variable: Tensor) -> bool:
    """Return whether a variable is computed by indexing, or by a nested graph that may index."""
    op = get_op(variable)
    return isinstance(op, BaseSubtensor | Index | IndexUpdate | HasInnerGraph) and not is_random(
        variable
    )


def _add_node_index_checks(
    node: Apply, inputs: list[Tensor], varying: Collection[Tensor]
) -> list[Tensor]:
    op, inputs = node.op, list(inputs)
    if hasattr(op, "clone_with_inner_graph"):
        template = [variable.type() for variable in op.fgraph.inputs]
        inner = add_index_checks(op.fgraph.bind(template), template)
        op = op.clone_with_inner_graph(FunctionGraph(template, inner, clone=True))
        node = Apply(op, node.inputs, [output.type() for output in node.outputs])
    first = 1 + isinstance(op, IncSubtensor | AdvancedIncSubtensor | IndexUpdate)
    elements = range(len(inputs) - first) if isinstance(op, Index | IndexUpdate) else ()
    axis = 0
    for element in op.idx_list if isinstance(op, BaseSubtensor) else elements:
        kind = inputs[first + element].type if isinstance(element, int) else None
        dtype = getattr(kind, "dtype", "")
        if "int" in dtype and node.inputs[first + element] in varying:
            index, length = inputs[first + element], to_plain_tensor(inputs[0]).shape[axis]
            plain = to_plain_tensor(index)
            checked = _in_range(plain, pt.all((plain >= -length) & (plain < length)))
            is_scalar = isinstance(kind, ScalarType)
            inputs[first + element] = (
                pt.scalar_from_tensor(checked) if is_scalar else cast_like(index, checked)
            )
        axis += kind.ndim if kind is not None and dtype == "bool" else 1
    return rebuild_node(node, inputs)


def add_index_checks(outputs: Sequence[Tensor], variables: Collection[Tensor]) -> list[Tensor]:
    """Make every index that depends on some `variables` raise if it is out of range."""
    varying = set(variables)

    def rewrite_node(node: Apply, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        return (
            _add_node_index_checks(node, inputs, varying) if is_indexing(node.outputs[0]) else None
        )

    return rewrite_nodes(outputs, rewrite_node)
