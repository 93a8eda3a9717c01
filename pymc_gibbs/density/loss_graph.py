"""The graph of a loss without its data, and its compiled functions, shared by all data sets."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.traversal import toposort

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.kernel import COMPILE_LOCK, Kernel, get_numba_options
from pymc_gibbs.evaluator.nodes import needs_compiling
from pymc_gibbs.evaluator.program import Program
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.lowering import lower_graphs, stabilize_graphs
from pymc_gibbs.graph.shapes import ShapeAnalysis, add_size_checks
from pymc_gibbs.graph.simplification import simplify_switches
from pymc_gibbs.graph.traversal import compute_signature
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.markers import apply_weight

type OutputKind = Literal["pointwise", "total", "gradient"]

# The least recently used is dropped past this many, so that a long process does not keep growing.
MAX_CACHED_GRAPHS = 512
GRAPH_CACHE: OrderedDict[Hashable, LossGraph] = OrderedDict()


class LossGraph:
    """A pointwise loss of the parameter `blocks`, of `static_inputs` and of `row_inputs`.

    With `joint` weights, the loss is a weighted total that is a function of them.
    """

    def __init__(
        self,
        loss: Tensor,
        blocks: Sequence[Tensor],
        static_inputs: Sequence[Tensor],
        row_inputs: Sequence[Tensor],
        joint: Tensor | None,
    ) -> None:
        self.blocks, self.static_inputs, self.row_inputs = (
            list(blocks),
            list(static_inputs),
            list(row_inputs),
        )
        analysis = ShapeAnalysis.from_graphs([loss], self.blocks)
        self.size_inputs = [v for inputs in analysis.resizing.values() for v in inputs]
        checked = add_size_checks([loss.astype("float64")], analysis)
        [self.loss] = simplify_switches(stabilize_graphs(checked))
        self.joint, self.weights = joint, self.loss.type() if joint is None else joint
        self._programs: dict[Hashable, Program] = {}
        self.kernels: dict[Hashable, Kernel] = {}

    @property
    def arguments(self) -> list[Tensor]:
        """The inputs besides the point."""
        return [*self.static_inputs, *self.row_inputs, self.weights]

    @cached_property
    def total(self) -> Tensor:
        """The sum of the weighted losses."""
        return apply_weight(self.loss, self.weights).sum() if self.joint is None else self.loss

    @cached_property
    def pointwise_losses(self) -> Tensor:
        """The pointwise losses or, for a joint loss, its derivatives in the weights."""
        try:
            return (
                self.loss
                if self.joint is None
                else stabilize_graphs([grad(self.loss, self.joint)])[0]
            )
        except (NotImplementedError, NullTypeGradError) as error:
            raise GibbsError(
                "A joint loss has no derivative in its weights, so the influence of its rows is "
                "unknown. Apply the weights with PyTensor's own operations."
            ) from error

    @cached_property
    def gradient(self) -> Tensor | None:
        """The gradient of the total, unless some operation has no derivative."""
        try:
            return build_flat_gradient(self.total, self.blocks)
        except NotImplementedError, NullTypeGradError:
            return None

    def build_outputs(self, kind: OutputKind) -> list[Tensor]:
        """Return the losses, their weighted total, or that total and its gradient."""
        if kind != "gradient":
            return [self.pointwise_losses if kind == "pointwise" else self.total]
        if self.gradient is None:
            return [
                self.total,
                pt.zeros(sum(np.prod(p.type.shape, dtype=int) for p in self.blocks)),
            ]
        return stabilize_graphs([self.total, self.gradient])

    @cached_property
    def needs_kernel(self) -> bool:
        """Whether PyTensor must compile it: a shape varies, or it has an inner graph."""
        nodes = toposort(lower_graphs([self.loss], expand_all=True))
        return bool(self.size_inputs) or any(map(needs_compiling, nodes))

    def get_program(self, kind: OutputKind, *, loops: bool) -> Program:
        """Return the two-stage program: blocks and static inputs, then row inputs and weights."""
        if (kind, loops) not in self._programs:
            self._programs[kind, loops] = Program(
                [*self.blocks, *self.static_inputs],
                self.build_outputs(kind),
                late=[*self.row_inputs, self.weights],
                varying=[*self.blocks, self.weights],
                loops=loops,
            )
        return self._programs[kind, loops]

    def get_kernel(self, kind: OutputKind) -> Kernel:
        """Return the compiled function of one point."""
        with COMPILE_LOCK:
            if kind not in self.kernels:
                outputs = self.build_outputs(kind)
                pair = (
                    [pt.zeros(()), self.pointwise_losses.ravel()]
                    if kind == "pointwise"
                    else [*outputs, pt.zeros(1)]
                )
                self.kernels[kind] = _compile_kernel(self.blocks, pair[:2], self.arguments)
        return self.kernels[kind]

    def __reduce__(self) -> tuple[Any, ...]:
        return get_loss_graph, (
            self.loss,
            self.blocks,
            self.static_inputs,
            self.row_inputs,
            self.joint,
        )


def get_loss_graph(
    loss: Tensor,
    blocks: Sequence[Tensor],
    static_inputs: Sequence[Tensor],
    row_inputs: Sequence[Tensor],
    joint: Tensor | None,
) -> LossGraph:
    """Return the `LossGraph` of `loss`, from the cache if an equal one was built before."""
    inputs = {v: (index, v.type) for index, v in enumerate([*blocks, *static_inputs, *row_inputs])}
    key = (
        len(static_inputs),
        get_numba_options(),
        *inputs.values(),
        compute_signature([loss], inputs | {joint: "weights"}),
    )
    cached = GRAPH_CACHE.pop(key, None)
    loss_graph = GRAPH_CACHE[key] = cached or LossGraph(
        loss, blocks, static_inputs, row_inputs, joint
    )
    if len(GRAPH_CACHE) > MAX_CACHED_GRAPHS:
        GRAPH_CACHE.popitem(last=False)
    return loss_graph


def build_flat_gradient(total: Tensor, blocks: Sequence[Tensor]) -> Tensor:
    """Differentiate in all the coordinates. The gradient in a discrete one is zero."""
    continuous = [block for block in blocks if block.dtype.startswith("float")]
    gradients = dict(
        zip(continuous, grad(total, continuous, disconnected_inputs="ignore") if continuous else ())
    )
    all_gradients = [gradients.get(block, pt.zeros(block.type.shape)) for block in blocks]
    return pt.concatenate([gradient.ravel().astype("float64") for gradient in all_gradients])


def _compile_kernel(
    blocks: Sequence[Tensor], outputs: list[Tensor], arguments: list[Tensor]
) -> Kernel:
    edges = np.cumsum([0, *(np.prod(block.type.shape, dtype=int) for block in blocks)]).tolist()
    point, replacements = pt.vector(shape=(edges[-1],), dtype="float64"), {}
    for block, start, stop in zip(blocks, edges, edges[1:]):
        flat_block = point[start:stop] if block.ndim else point[start]
        replacements[block] = (
            flat_block.reshape(block.type.shape) if block.ndim > 1 else flat_block
        ).astype(block.dtype)
    return Kernel(point, substitute(outputs, replacements), arguments)


def compile_joint_kernel(loss_graphs: Sequence[LossGraph], uniform: Sequence[bool]) -> Kernel:
    """Compile minus the sum of some totals, with its gradient. It takes each one's arguments.

    Where the weights are `uniform`, and not zero, it takes them as one number, which is faster.
    """
    first, key = loss_graphs[0], (*loss_graphs[1:], *uniform)
    if key not in first.kernels:
        totals, arguments = list[Tensor](), list[Tensor]()
        for loss_graph, is_uniform in zip(loss_graphs, uniform):
            fresh_inputs = {argument: argument.type() for argument in loss_graph.arguments}
            total = loss_graph.total
            if is_uniform:
                fresh_inputs[loss_graph.weights] = pt.dscalar()
                total = fresh_inputs[loss_graph.weights] * loss_graph.loss.sum()
            totals += substitute([total], fresh_inputs | dict(zip(loss_graph.blocks, first.blocks)))
            arguments += fresh_inputs.values()
        logp = -pt.add(np.float64(0), *totals)
        first.kernels[key] = _compile_kernel(
            first.blocks, [logp, build_flat_gradient(logp, first.blocks)], arguments
        )
    return first.kernels[key]
