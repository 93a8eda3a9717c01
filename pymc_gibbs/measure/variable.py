"""The random variable behind `Gibbs`: a reference, tilted by a loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import (
    SymbolicRandomVariable,
    _support_point,
    support_point,
)
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob, _logprob_helper
from pymc.logprob.transforms import Transform
from pytensor.graph import Apply, Op
from pytensor.graph.traversal import truncated_graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.type import RandomType

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Term

_refuse_draws = CheckAndRaise(
    GibbsError,
    "A Gibbs variable has no forward draws: its reference alone would ignore the loss. "
    "Sample it with pg.sample or pm.sample.",
)


@dataclass(frozen=True, eq=False)
class _Recipe:
    """How to rebuild the reference and the loss from the inputs of a Gibbs node."""

    reference_op: Op
    reference_inputs: int
    reference_output: int
    loss_inputs: list[Tensor]
    loss: Tensor
    averaged: bool
    counted: bool


class GibbsRV(SymbolicRandomVariable):
    """Its inputs are the reference's, then what the loss closes over, the weighting and an RNG."""

    default_output = 0
    _print_name = ("Gibbs", "\\operatorname{Gibbs}")

    def __init__(self, *args: Any, recipe: _Recipe, **kwargs: Any) -> None:
        self.recipe = recipe
        plain, latex = getattr(recipe.reference_op, "_print_name", ("", ""))
        self._print_name = (f"Gibbs[{plain}]", f"\\operatorname{{Gibbs}}[{latex}]")
        super().__init__(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GibbsRV) and self.recipe is other.recipe and super().__eq__(other)

    __hash__ = SymbolicRandomVariable.__hash__

    def build_reference(self, inputs: Sequence[Tensor]) -> Tensor:
        """Rebuild the reference distribution."""
        node = self.recipe.reference_op.make_node(*inputs[: self.recipe.reference_inputs])
        return node.outputs[self.recipe.reference_output]

    def build_term(self, value: Tensor, inputs: Sequence[Tensor]) -> Term:
        """Return the loss at `value`, with its weight."""
        *closure, _ = inputs[self.recipe.reference_inputs :]
        counts, rate = closure.pop() if self.recipe.counted else None, closure.pop()
        if not value.dtype.startswith("float"):
            # Metropolis proposes values outside the support, where a table of losses ends.
            reference = self.build_reference(inputs)
            inside = pt.all(pt.isfinite(_logprob_helper(reference, value)))
            value = pt.switch(inside, value, support_point(reference))
        replacements = dict(zip(self.recipe.loss_inputs, [value, *closure]))
        [loss] = substitute([self.recipe.loss], replacements)
        return Term(loss, rate, self.recipe.averaged, counts=counts)

    def dist_params(self, node: Apply) -> tuple[Tensor, ...]:
        """Show the reference's parameters when a model is printed."""
        reference = self.build_reference(node.inputs).owner
        if isinstance(reference.op, GibbsRV) or reference.op.signature is not None:
            return tuple(reference.op.dist_params(reference))
        return ()

    def update(self, node: Apply) -> dict[Tensor, Tensor]:
        rngs = [variable for variable in node.inputs if isinstance(variable.type, RandomType)]
        return dict(zip(rngs, node.outputs[1:]))


class ReferenceTransform(Transform):
    """A reference's transform, given only the reference's inputs, with a summed Jacobian."""

    def __init__(self, transform: Any, count: int) -> None:
        self.transform = transform
        self.count = count
        self.name = transform.name

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self.transform.forward(value, *inputs[: self.count])

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self.transform.backward(value, *inputs[: self.count])

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self.transform.log_jac_det(value, *inputs[: self.count]).sum()


def build_gibbs_variable(reference: Tensor, value: Tensor, term: Term) -> Tensor:
    """Tilt a reference by a term, whose loss is a graph on `value`."""
    loss = term.source
    closure = [leaf for leaf in truncated_graph_inputs([loss], [value]) if leaf is not value]
    placeholders = [leaf.type() for leaf in closure]
    node = reference.owner
    recipe = _Recipe(
        reference_op=node.op,
        reference_inputs=len(node.inputs),
        reference_output=reference.index,
        loss_inputs=[value, *placeholders],
        loss=substitute([loss], dict(zip(closure, placeholders)))[0],
        averaged=term.averaged,
        counted=term.counts is not None,
    )
    inputs = [
        pt.random.shared_rng(seed=None) if isinstance(variable.type, RandomType) else variable
        for variable in node.inputs
    ]
    inputs += [*closure, *term.weight_inputs, pt.random.shared_rng(seed=None)]

    # The inner graph has the reference's shape, and raises when it is run. Its condition is
    # random so that no rewrite evaluates it early.
    inner = [variable.type() for variable in inputs]
    draws = [
        pt.random.uniform(rng=rng, return_next_rng=True)
        for rng in inner
        if isinstance(rng.type, RandomType)
    ]
    shape = node.op.make_node(*inner[: len(node.inputs)]).outputs[reference.index].shape
    zeros = pt.specify_shape(
        pt.zeros(pm.pytensorf.resolve_shapes(tuple(shape)), dtype=reference.dtype),
        reference.type.shape,
    )
    outputs = [_refuse_draws(zeros, draws[-1][1] < 0), *(next_rng for next_rng, _ in draws)]
    return GibbsRV(inner, outputs, recipe=recipe, ndim_supp=reference.ndim)(*inputs)


def wrap_reference_transform(
    transform: Any, reference: Tensor, *, nested: bool = False
) -> Transform:
    """Make a transform of a reference fit the Gibbs variable that is built on it."""
    op = reference.owner.op
    if nested and isinstance(op, GibbsRV):
        transform = wrap_reference_transform(
            transform, op.build_reference(reference.owner.inputs), nested=True
        )
    return ReferenceTransform(transform, len(reference.owner.inputs))


@_logprob.register(GibbsRV)
def _build_gibbs_logp(
    op: GibbsRV, values: Sequence[Tensor], *inputs: Tensor, **kwargs: Any
) -> Tensor:
    [value] = values
    term = op.build_term(value, inputs)
    return (
        _logprob_helper(op.build_reference(inputs), value).sum()
        + term.build_log_factor(term.source).sum()
    )


@_support_point.register(GibbsRV)
def _get_gibbs_support_point(op: GibbsRV, variable: Tensor, *inputs: Tensor) -> Tensor:
    return support_point(op.build_reference(inputs))


@_default_transform.register(GibbsRV)
def _get_gibbs_transform(op: GibbsRV, variable: Tensor) -> Transform | None:
    reference = op.build_reference(variable.owner.inputs)
    transform = _default_transform(reference.owner.op, reference)
    return None if transform is None else wrap_reference_transform(transform, reference)


@_change_dist_size.register(GibbsRV)
def _reject_resizing(op: GibbsRV, variable: Tensor, new_size: Any, expand: bool) -> Tensor:
    raise GibbsError(
        "A Gibbs.dist is not normalized, so it cannot be resized or be part of another "
        "distribution, such as a mixture. Use it as a variable or as the reference of a Gibbs."
    )
