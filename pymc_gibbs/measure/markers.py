"""The marker Ops that identify the role of each of a model's Potentials."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant

from pymc_gibbs.graph.traversal import get_op, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import JointTotal, MarkerOp


def apply_weight(loss: Tensor, weight: Tensor) -> Tensor:
    """Return ``weight * loss``, which is zero for a zero weight even if the loss is infinite."""
    if isinstance(weight, Constant) and np.all(weight.data):
        return weight * loss
    return pt.switch(pt.eq(weight, 0), 0.0, weight * loss)


def find_joint_totals(loss: Tensor) -> list[Tensor]:
    """List the joint losses that a loss is made of."""
    return [
        variable for variable in list_ancestors([loss]) if isinstance(get_op(variable), JointTotal)
    ]


class WeightedLoss(MarkerOp):
    """``-rate * loss``. If `averaged`, the rate is divided by the loss's element count.

    A third input holds the count of each row. A joint loss has already applied its counts.
    """

    __props__ = ("averaged",)

    def __init__(self, averaged: bool) -> None:
        self.averaged = averaged

    def build_expression(self, *inputs: Tensor) -> Tensor:
        loss, rate, *counts = inputs
        if not counts:
            return loss * (-rate / loss.size) if self.averaged else -apply_weight(loss, rate)
        if not loss.ndim:
            return -apply_weight(loss, rate / counts[0].sum() if self.averaged else rate)
        rate = rate / (counts[0].sum() * loss[0].size) if self.averaged else rate
        return -apply_weight(loss, rate * pt.shape_padright(counts[0], loss.ndim - 1))


class TemperedLikelihood(MarkerOp):
    """``(rate - 1) * loglik``, which turns an observed variable's weight of 1 into `rate`.

    The third input is that variable.
    """

    def build_expression(self, *inputs: Tensor) -> Tensor:
        loglik, rate, _ = inputs
        return (rate - 1) * pt.switch(pt.isinf(loglik), 0.0, loglik)


class ReferenceFactor(MarkerOp):
    """A Potential that belongs to the prior, and is never tempered."""


class NonGibbsFactor(MarkerOp):
    """The log density ratio of an f-divergence solution, which is not linear in the loss."""


class AdjustedPoint(MarkerOp):
    """The point at which a calibrated loss is evaluated.

    The other inputs are the point itself, the centre of the affine adjustment, and a matrix that
    whitens the Hessian of the loss.
    """


def find_adjusted_points(graphs: list[Tensor]) -> dict[Tensor, Tensor]:
    """Map each `AdjustedPoint` in `graphs` to the unadjusted point."""
    return {
        v: v.owner.inputs[1] for v in list_ancestors(graphs) if isinstance(get_op(v), AdjustedPoint)
    }


class Approximation(MarkerOp):
    """A loss that is only known near its posterior, and perhaps only up to a constant."""

    __props__ = ("has_constant",)

    def __init__(self, has_constant: bool) -> None:
        self.has_constant = has_constant


class FusedLosses(MarkerOp):
    """The terms of many sites, computed as one. The model also names each of them."""
