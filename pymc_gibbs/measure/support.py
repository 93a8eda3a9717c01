"""The values that a variable's prior allows, read from its distribution and its transform."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import rewrite_graph

from pymc_gibbs.evaluator.program import evaluate_graphs, lower_onto_symbols
from pymc_gibbs.graph.copying import cast_like
from pymc_gibbs.graph.distributions import get_default_transform, get_discrete_bounds
from pymc_gibbs.graph.traversal import get_inputs, list_ancestors
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.measure import Measure

BOX = "box"
# These map the real line onto an interval, element by element.
ELEMENTWISE = ("log", "logodds", "interval", "log_exp_m1", "circular")
# These leave fewer dimensions than the variable has elements.
SURFACES = {"simplex", "zerosum", "sumto1", "cholesky_corr"}

type Range = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Support:
    """The bounds of each element, and the name of any further constraint, such as a simplex.

    A bound that depends on another continuous variable counts as infinite.
    """

    lower: np.ndarray
    upper: np.ndarray
    structure: str = BOX

    @classmethod
    def from_prior(cls, measure: Measure, name: str) -> Support:
        """Describe a free variable's support."""
        parameter = measure.parameters[name]
        rv = parameter.rv
        if parameter.discrete:
            return cls(*compute_discrete_ranges(measure)[name])
        [shape] = measure.compute_shapes([rv])
        lower, upper, constraints = np.full(shape, -np.inf), np.full(shape, np.inf), []
        transforms = [parameter.transform, get_default_transform(rv)]
        steps = [s for t in transforms if t is not None for s in getattr(t, "transform_list", [t])]
        for step in steps:
            if step.name in ELEMENTWISE or getattr(step, "ndim_supp", None) == 0:
                minimum, maximum = _compute_transform_range(measure, rv, step, shape)
            else:
                minimum, maximum = (0, 1) if step.name == "simplex" else (-np.inf, np.inf)
                constraints.append(step.name)
            lower, upper = np.maximum(lower, minimum), np.minimum(upper, maximum)
        return cls(lower, upper, "+".join(dict.fromkeys(constraints)) or BOX)

    def is_within(self, other: Support) -> bool:
        """Return whether `other` contains this support, and not as a set of measure zero."""
        is_surface = not SURFACES.isdisjoint(self.structure.split("+"))
        allowed = (self.structure,) if is_surface else (self.structure, BOX)
        return other.structure in allowed and all(
            np.all((inner <= outer) | np.isclose(inner, outer, rtol=1e-9, atol=0))
            for inner, outer in ((other.lower, self.lower), (self.upper, other.upper))
        )


def _compute_transform_range(
    measure: Measure, rv: Tensor, transform: Any, shape: tuple[int, ...]
) -> list[Any]:
    if transform.name == "circular":
        return [-np.pi, np.pi]
    ends = []
    for side, far in enumerate((-np.inf, np.inf)):
        end = transform.backward(cast_like(rv, pt.full(shape, far)), *get_inputs(rv))
        if getattr(transform, "args_fn", None) is not None and measure.find_parents([end]):
            bound = transform.args_fn(*get_inputs(rv))[side]
            end = pt.full(shape, far if bound is None else bound)
        [end] = measure.substitute_observations([to_plain_tensor(end)])
        ends.append(
            np.nan_to_num(
                far if measure.find_parents([end]) else evaluate_graphs([end])[0],
                nan=far,
                posinf=np.inf,
                neginf=-np.inf,
            )
        )
    return [np.minimum(*ends), np.maximum(*ends)]


def compute_discrete_ranges(measure: Measure) -> dict[str, Range]:
    """Return the minimum and maximum of each discrete variable, infinite where unknown."""
    ranges: dict[str, Range] = {}
    for name, parameter in measure.parameters.items():
        if not parameter.discrete:
            continue
        [shape] = measure.compute_shapes([parameter.rv])
        lower, upper = (
            np.broadcast_to(
                _compute_extreme_bound(measure, to_plain_tensor(bound), ranges, side), shape
            ).astype(float)
            for bound, side in zip(get_discrete_bounds(parameter.rv), (-1, 1))
        )
        ranges[name] = lower, upper
    return ranges


def _compute_extreme_bound(
    measure: Measure, bound: Tensor, ranges: dict[str, Range], side: int
) -> Any:
    """Return the extreme of a `bound` over the ranges of the variables that it depends on."""
    [bound] = lower_onto_symbols(measure.substitute_observations([bound]), measure.symbols)
    if bound.owner is not None:  # A variable that gives only a shape then drops out.
        bound = rewrite_graph(bound, include=("ShapeOpt", "canonicalize"), clone=True)
    names = {measure.symbols[rv]: name for rv, name in measure.names.items()}
    used = [symbol for symbol in list_ancestors([bound]) if symbol in names]
    ends: list[Any] = [ranges.get(names[symbol], (np.inf,)) for symbol in used]
    if not all(np.isfinite(pair).all() for pair in ends):
        return side * np.inf
    corner_values = [
        evaluate_graphs([bound], dict(zip(used, corner)))[0] for corner in product(*ends)
    ]
    return np.max(corner_values, axis=0) if side > 0 else np.min(corner_values, axis=0)
