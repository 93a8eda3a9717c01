"""Which values and shapes of a graph are the same at every point, decided from the graph alone."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.type import TensorType

from pymc_gibbs.graph.copying import rebuild_node
from pymc_gibbs.graph.lowering import rewrite_nodes
from pymc_gibbs.graph.traversal import (
    collect_value_ancestors,
    get_op,
    is_random,
    is_shape,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import DeclaredRows, MarkerOp

# The density is undefined where parameters ask for a longer array than this. Searches try extreme
# points, at which an unchecked length would exhaust the memory.
MAX_VARIABLE_SIZE = 2**22
_check_size = CheckAndRaise(OverflowError, "An array whose length is a parameter is too large.")
# The output shapes of these Ops follow from their input shapes.
_SHAPE_PRESERVING = (
    Elemwise,
    CAReduce,
    DimShuffle,
    CheckAndRaise,
    Dot,
    MarkerOp,
    SpecifyShape,
    basic.Join,
    subtensor.IncSubtensor,
    subtensor.AdvancedIncSubtensor,
)


@dataclass(eq=False)
class ShapeAnalysis:
    """How the variables of a graph depend on its parameters.

    Attributes
    ----------
    fixed : set of tensors
        The variables whose value only data and constant shapes determine.
    resizing : dict
        The nodes that compute a shape from a parameter's value, and the inputs that they read.
    resized : set of tensors
        The variables whose shape those nodes affect.
    unknown : set of tensors
        The variables whose shape comes from an Op without ``infer_shape``.
    """

    fixed: set[Tensor]
    resizing: dict[Apply, list[Tensor]] = field(default_factory=dict)
    resized: set[Tensor] = field(default_factory=set)
    unknown: set[Tensor] = field(default_factory=set)

    @classmethod
    def from_graphs(
        cls, outputs: Sequence[Tensor], parameters: Collection[Tensor]
    ) -> ShapeAnalysis:
        """Analyze `outputs`. Every leaf other than the `parameters` is data."""
        leaves = {v for v in list_ancestors(outputs, parameters) if v.owner is None}
        analysis = cls(leaves.difference(parameters))
        for node in toposort(outputs, blockers=parameters):
            analysis._add_node(node)
        return analysis

    def _add_node(self, node: Apply) -> None:
        inputs, output = node.inputs, node.outputs[0]
        if is_shape(output) or is_fill(output):
            has_constant_shape = inputs[0] not in self.resized and inputs[0] not in self.unknown
            inputs = inputs[has_constant_shape:]
        if self.fixed.issuperset(inputs) and not is_random(output):
            self.fixed.update(node.outputs)
            return
        unsized = [v for v in node.outputs if None in getattr(v.type, "shape", ())]
        if not unsized or isinstance(node.op, DeclaredRows):
            return
        size_inputs = list_size_inputs(node)
        if varying := [v for v in size_inputs or () if v not in self.fixed]:
            self.resizing[node] = varying
        if varying or not self.resized.isdisjoint(node.inputs):
            self.resized.update(unsized)
        elif size_inputs is None or not self.unknown.isdisjoint(node.inputs):
            self.unknown.update(unsized)


def is_fill(variable: Tensor) -> bool:
    """Return whether a variable broadcasts its second input to the shape of its first."""
    return isinstance(getattr(get_op(variable), "scalar_op", None), ps.Second)


def list_size_inputs(node: Apply) -> list[Tensor] | None:
    """List the inputs whose values set the output shapes, or return None if the Op does not say."""
    op = node.op
    if isinstance(op, _SHAPE_PRESERVING):
        return []
    if isinstance(op, basic.Nonzero | Unique):
        return list(node.inputs)
    if isinstance(op, subtensor.Subtensor | subtensor.AdvancedSubtensor):
        index = subtensor.unflatten_index_variables(node.inputs[1:], op.idx_list)
        slices = [item for item in index if isinstance(item, slice)]
        bounds = [v for item in slices for v in (item.start, item.stop, item.step) if v is not None]
        return bounds + [v for v in node.inputs[1:] if v.type.dtype == "bool"]
    if (lengths := _infer_lengths(node)) is None:
        return None
    if not set(node.outputs).isdisjoint(list_ancestors(lengths, node.inputs)):
        return list(node.inputs)  # Only running it gives its shape, as for a scan with `until`.
    read = set().union(*(collect_value_ancestors(length, node.inputs) for length in lengths))
    return [v for v in node.inputs if v in read]


def _infer_lengths(node: Apply) -> list[Tensor] | None:
    """Return graphs of the lengths of all the outputs' axes, or None if the Op cannot say."""
    if not hasattr(node.op, "infer_shape"):
        return None
    shapes = [tuple(v.shape) if isinstance(v.type, TensorType) else None for v in node.inputs]
    try:
        inferred = node.op.infer_shape(node, shapes)
    except ShapeError, NotImplementedError, TypeError:
        return None
    if any(shape is None for shape, v in zip(inferred, node.outputs) if hasattr(v.type, "shape")):
        return None
    return [pt.as_tensor(length) for shape in inferred for length in shape or ()]


def add_size_checks(outputs: Sequence[Tensor], analysis: ShapeAnalysis) -> list[Tensor]:
    """Make each node that allocates by a parameter's value raise past `MAX_VARIABLE_SIZE`."""

    def rewrite_node(node: Apply, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in analysis.resizing or len(node.outputs) > 1:
            return None
        if isinstance(node.op, subtensor.BaseSubtensor):  # It is no longer than its input.
            return None
        [output] = rebuild_node(node, inputs)
        lengths = _infer_lengths(output.owner)
        if not lengths or output in list_ancestors(lengths, inputs):
            return [output]
        index = node.inputs.index(analysis.resizing[node][0])
        size = pt.stack(lengths).astype("float64").prod()
        # An infinite or NaN length overflows when it is cast to an integer.
        magnitudes = [
            abs(pt.as_tensor(inputs[node.inputs.index(v)])) for v in analysis.resizing[node]
        ]
        conditions = [size <= MAX_VARIABLE_SIZE, *((x < 2.0**53).all() for x in magnitudes)]
        inputs[index] = _check_size(inputs[index], *conditions)
        return rebuild_node(node, inputs)

    return rewrite_nodes(outputs, rewrite_node) if analysis.resizing else list(outputs)
