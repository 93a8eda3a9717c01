"""The values of a graph's variables at one point, which the row analysis reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant
from pytensor.tensor.type import DenseTensorType

from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.traversal import list_ancestors
from pymc_gibbs.losses.inputs import Tensor


def is_dense(variable: Tensor) -> bool:
    """Return whether a variable's batch is an array."""
    return isinstance(variable.type, DenseTensorType | ps.ScalarType)


@dataclass(frozen=True, eq=False)
class Trace:
    """The value of every variable of a lowered graph, at one point.

    Attributes
    ----------
    fixed : set of tensors
        The variables that have that value at every point, since only data and shapes determine
        them.
    unsized : set of tensors
        The variables whose shape may be different at another point.
    """

    values: dict[Tensor, Any]
    fixed: set[Tensor]
    unsized: set[Tensor]

    def get_shape(self, variable: Tensor) -> tuple[int, ...]:
        """Return a variable's shape."""
        return getattr(self.values[variable], "shape", ())

    def make_constant(self, variable: Tensor) -> Tensor:
        """Return the constant that a fixed variable equals."""
        value = self.values[variable]
        if not is_dense(variable) or isinstance(variable, Constant):
            return variable
        if isinstance(variable.type, ps.ScalarType):
            return variable.type.make_constant(value)
        return variable.type.clone(shape=np.shape(value)).make_constant(np.asarray(value))

    def fold_constants(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Replace the `fixed` variables in `outputs` with constants."""
        boundary = [
            variable for variable in list_ancestors(outputs, self.fixed) if variable in self.fixed
        ]
        return substitute(
            outputs, {variable: self.make_constant(variable) for variable in boundary}
        )
