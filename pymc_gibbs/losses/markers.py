"""Marker Ops, which label a part of a graph with its role.

Markers survive ``pm.do``, cloning and pickling. They are replaced by plain arithmetic before
anything is compiled, so they cost nothing to evaluate.
"""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode
from pytensor.gradient import DisconnectedType, grad
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.rewriting.basic import register_canonicalize, register_useless

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor, with_dims


class MarkerOp(Op):
    """A value with the type of its first input."""

    __props__: tuple[str, ...] = ()

    def build_expression(self, *inputs: Tensor) -> Tensor:
        """Return the arithmetic that replaces this marker."""
        return inputs[0]

    def expand_inputs(self, inputs: list[Tensor]) -> Tensor:
        return self.build_expression(*inputs).astype(inputs[0].dtype)

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [to_plain_tensor(variable) for variable in inputs]
        return Apply(self, tensors, [tensors[0].type()])

    def perform(self, node: Apply, inputs: Any, output_storage: Any) -> None:
        value = self.expand_inputs([pt.as_tensor(value) for value in inputs])
        output_storage[0][0] = pytensor.function([], value, mode=Mode("py", "minimum_compile"))()

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        return shapes[:1]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index == 0] for index in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        first = inputs[0].copy()
        known = {self.expand_inputs([first, *inputs[1:]]): cotangents[0]}
        return [grad(None, first, known_grads=known), *(DisconnectedType()() for _ in inputs[1:])]


@register_useless
@register_canonicalize("fast_compile")
@node_rewriter([MarkerOp])
def expand_marker(fgraph: FunctionGraph, node: Apply) -> list[Tensor]:
    """Replace a marker with its arithmetic."""
    return [node.op.expand_inputs(node.inputs)]


class JointTotal(MarkerOp):
    """A scalar loss. The other inputs are its rows' weights and their counts."""

    __props__ = ("nonnegative",)

    def __init__(self, nonnegative: bool) -> None:
        self.nonnegative = nonnegative


class DeclaredRows(MarkerOp):
    """Row i of the first input is computed from row i of the others, and from no other row."""


def rowwise(value: Tensor, *inputs: Any) -> Tensor:
    """Declare that the rows of a tensor are separate, where its graph cannot show that.

    `calibrate`, `loo` and ``unlearn(rows=)`` follow a loss's rows through its operations, and
    refuse one that they have no rule for, such as a custom ``Op``. They rely on this declaration,
    which is not checked.

    Parameters
    ----------
    value : tensor
        Its first axis runs over the rows.
    *inputs : tensor or array
        All that `value` is computed from that has rows, each with them on its first axis. Row i of
        `value` must depend on row i of these alone, whatever their number of rows. Without any,
        `value` counts as a latent effect of each row, as a Gaussian process is: rows can then be
        held out and resampled, but not unlearned.

    Returns
    -------
    tensor
        Equal to `value`.

    See Also
    --------
    losses.joint : Declare a loss whose rows are not separate.

    Examples
    --------
    >>> from pytensor.compile.ops import wrap_py
    >>> black_box = wrap_py([pt.dvector], [pt.dvector])(np.abs)
    >>> with pm.Model() as model:
    ...     residual = np.array([1.0, 2.0, 4.0]) - pm.Normal("centre")
    ...     fit = pg.Loss("fit", pg.losses.rowwise(black_box(residual), residual))
    >>> pg.describe(pg.unlearn(model, "fit", rows=[0])).n
    2
    """
    if not isinstance(value, Variable) or not value.type.ndim:
        raise GibbsError("rowwise: value must be a tensor with its rows on the first axis.")
    graph, declared = list(ancestors([value])), []
    for position, declared_input in enumerate(inputs, 1):
        matches = [
            variable
            for variable in graph
            if variable is declared_input
            or (
                isinstance(variable, Constant)
                and not isinstance(declared_input, Variable)
                and np.array_equal(variable.data, declared_input)
            )
        ]
        if not matches or not matches[0].type.ndim:
            raise GibbsError(
                f"rowwise: value is not computed from the rows of input {position}. Pass the very "
                "tensors or arrays that you gave the operation."
            )
        declared += matches
    return with_dims(DeclaredRows()(value, *declared), getattr(value.type, "dims", None))
