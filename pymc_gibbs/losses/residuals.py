"""Finding the residual inside a loss, whose square has a gradient where the loss may have none."""

from collections.abc import Callable, Collection

import pytensor.scalar as ps
from pytensor.graph.traversal import ancestors, toposort

from pymc_gibbs.losses.inputs import Tensor


def find_residual(
    loss: Tensor, variables: Collection[Tensor], has_rows: Callable[[Tensor], bool]
) -> Tensor | None:
    """Return the first difference between data and a prediction that a loss takes or tests."""
    for node in toposort([loss]):
        if isinstance(getattr(node.op, "scalar_op", None), ps.Sub | ps.LT | ps.LE | ps.GT | ps.GE):
            data = [v for v in node.inputs if not any(a in variables for a in ancestors([v]))]
            if len(data) == 1 and has_rows(data[0]):
                return node.inputs[0].astype("float64") - node.inputs[1]
    return None
