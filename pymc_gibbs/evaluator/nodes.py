"""Running one node with PyTensor's implementation of its Op."""

from collections.abc import Callable
from threading import RLock
from typing import Any

import pytensor
from pytensor.compile import Mode
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply
from pytensor.graph.op import HasInnerGraph
from pytensor.scalar.basic import ScalarInnerGraphOp

# `Op.perform` may keep state between calls, so it must not run in two threads at once.
_PERFORM_LOCK = RLock()


def needs_compiling(node: Apply) -> bool:
    """Return whether a node has an inner graph, such as a scan, which is slow unless compiled."""
    op = getattr(node.op, "core_op", getattr(node.op, "scalar_op", node.op))
    return isinstance(op, HasInnerGraph | ScalarInnerGraphOp)


def make_node_function(node: Apply) -> Callable[[list[Any]], list[Any]]:
    """Return the function from the values of a node's inputs to those of its outputs."""
    function = None
    # `perform` would compile an inner graph with numba, and IfElse has no such method.
    if needs_compiling(node) or isinstance(node.op, IfElse):
        inputs = [variable.type() for variable in node.inputs]
        mode = Mode(linker="py", optimizer="fast_compile")
        outputs = node.clone_with_new_inputs(inputs).outputs
        function = pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")

    def perform(values: list[Any]) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        with _PERFORM_LOCK:
            if function is not None:
                return function(*values)
            node.op.perform(node, values, storage)
        return [cell[0] for cell in storage]

    return perform
