"""The error that a certificate bounds, and the checks that its rows can certify it."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.graph.copying import cast_like, substitute
from pymc_gibbs.graph.traversal import get_value, is_data, is_random, list_ancestors
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure import bambi
from pymc_gibbs.measure.markers import find_adjusted_points
from pymc_gibbs.measure.measure import Measure, Term, make_unit_rate
from pymc_gibbs.measure.metadata import FIT_CODING
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.row_identity import are_same_rows, check_reference_excludes_rows
from pymc_gibbs.measure.units import Units
from pymc_gibbs.measure.validation import check_data, to_loss
from pymc_gibbs.sampling.tempered_smc import SMC_EVALUATIONS

ERROR = "the error"
# The error may leave [0, 1] by the rounding error of single precision.
ROUNDING = 1e-6


def read_with_error(model: Model, error: Any) -> tuple[Measure, Tensor]:
    """Read a model, and its `error` as a graph on the measure's variables."""
    extra = {"": error} if isinstance(error, Variable) else {}
    if bambi.is_bambi(model):  # Reading it leaves out each row's prediction, which an error needs.
        model = bambi.ensure_built(model)
        extra |= {variable.name: variable for variable in model.backend.model.deterministics}
    measure = read_measure(model, extra={ERROR + name: graph for name, graph in extra.items()})
    if bambi.is_bambi(model):
        bambi.check_fixed_priors(measure, model)
    if any(parameter.coding.startswith(FIT_CODING) for parameter in measure.parameters.values()):
        raise GibbsError(
            "pg.fit scales its prior and its columns to the rows, so no bound holds for its model. "
            "Write the model with pg.Loss and a prior that is fixed beforehand."
        )
    # A sandwich adjustment is a statistic of all the rows, which nesting would put in the
    # reference.
    if adjusted := find_adjusted_points([term.source for term in measure.terms.values()]):
        measure = measure.substitute(adjusted)
    deterministics = dict(measure.deterministics)
    extra = {name: deterministics.pop(ERROR + name) for name in extra}
    measure, error = replace(measure, deterministics=deterministics), extra.pop("", error)
    variables = {name: parameter.rv for name, parameter in measure.parameters.items()}
    named = variables | deterministics | extra | measure.data
    if isinstance(error, str):
        named |= {name: measure.build_loss(term) for name, term in measure.terms.items()}
        error = _lookup_names([error], named, "error")[error]
    elif callable(error):
        error = _call_error_function(error, variables, named)
    error = to_loss(ERROR, error)

    # An error may be written on the model that this one was rewritten from.
    foreign = [v for v in list_ancestors([error], measure.variables) if is_random(v) and v.name]
    foreign = [
        v for v in list_ancestors([error], foreign) if v in foreign and v not in measure.variables
    ]
    model_variables = _lookup_names([v.name for v in foreign], variables, "A variable of the error")
    kept = {variable: variable for variable in measure.variables}
    [error] = substitute(
        [error], kept | {v: cast_like(v, to_plain_tensor(model_variables[v.name])) for v in foreign}
    )
    check_data(ERROR, error, measure.variables)
    if not measure.find_parents([error]):
        raise GibbsError("The error depends on no variable of the model. Build it from them.")
    return measure, measure.substitute_observations([error])[0]


def _call_error_function(
    function: Any, variables: dict[str, Tensor], named: dict[str, Tensor]
) -> Any:
    """Call a function on the variables that its arguments name. A sole variable matches any."""
    arguments = inspect.signature(function).parameters.values()
    names = [a.name for a in arguments if a.default is a.empty and a.kind != a.VAR_KEYWORD]
    if len(names) == len(variables) == 1 and names[0] not in named:
        return function(*variables.values())
    values = _lookup_names(names, named, "An argument of error")
    return function(**(named if any(a.kind == a.VAR_KEYWORD for a in arguments) else values))


def _lookup_names(names: list[str], named: dict[str, Tensor], argument: str) -> dict[str, Tensor]:
    if unknown := [name for name in names if name not in named]:
        raise GibbsError(
            f"{argument} is {format_names(unknown)}, but the model has only {format_names(named)}."
        )
    return {name: named[name] for name in names}


@dataclass(frozen=True, eq=False)
class ErrorRows:
    """The error of each independent unit.

    Attributes
    ----------
    units : Units
        Those of the error's rows.
    is_aligned : bool
        Whether row i of every loss is known to be row i of the error.
    """

    density: Density
    units: Units
    is_aligned: bool

    @classmethod
    def from_error(cls, losses: Density, measure: Measure, error: Tensor, groups: Any) -> ErrorRows:
        """Prepare the error of a measure, whose density is `losses`, or reject it."""
        if joint := [name for name, term in measure.terms.items() if term.joint]:
            raise GibbsError(
                f"The rows of {format_names(joint)} are coupled, since it is a joint loss. Certify "
                "a model with a pointwise loss, such as pg.losses.logistic."
            )
        within = (error >= -ROUNDING) & (error <= 1 + ROUNDING)
        term = Term(pt.switch(within, error, np.inf), make_unit_rate())
        reference = measure.extract_reference().scale_weights(0.0)
        item = replace(reference, terms={ERROR: term} | reference.terms)
        density = Density(item, SMC_EVALUATIONS)
        rows = density.rows[ERROR]
        is_aligned = all(are_same_rows(rows, other) for other in losses.rows.values())
        counts = [
            item.reshape(*item.shape[:1], -1)[..., 0]
            for item in measure.counts.values()
            if item.size
        ]
        if any((item != 1).any() for item in counts):
            if not is_aligned or any((item != counts[0]).any() for item in counts):
                raise GibbsError(
                    "The model has counts=, but the data do not show which count each row of the "
                    "error has. Build the error and every loss from the same arrays and counts."
                )
            term = replace(term, counts=pt.constant(counts[0] * 1.0))
            density = Density(replace(item, terms=item.terms | {ERROR: term}), SMC_EVALUATIONS)
        units = Units.from_measure(density.measure, {ERROR: rows}, groups)
        if not units.count:
            raise GibbsError("The error has no rows. Give it the data that the model was fit to.")
        if rows.mixing:
            raise GibbsError(
                f"The rows of the error are coupled by the operation {rows.mixing}, which reads "
                "the data of several. Give it an array of just its rows, and take any centre or "
                "scale from other data."
            )
        for name, other in losses.rows.items():
            labels = groups if other.shape[:1] == rows.shape[:1] else None
            Units.from_measure(losses.measure, {name: other}, labels)
        others = [array for item in losses.rows.values() for array in item.data if is_aligned]
        # The rows may also be looked up in a longer array.
        leaves = [get_value(v) for v in list_ancestors([error], measure.names) if is_data(v)]
        tables = [array for array in leaves if array.shape[:1] >= (*rows.shape, 1)[:1]]
        check_reference_excludes_rows(measure, [*rows.data, *tables, *others])
        return cls(density, units, is_aligned)

    def compute_row_fractions(self, chosen: np.ndarray) -> np.ndarray:
        """Return the selected fraction of each row, given each unit's `chosen` frequency weight."""
        return (chosen / np.maximum(self.units.frequency_weights, 1))[
            self.units.unit_indices[ERROR]
        ]

    def compute_mean(self, other: Density, points: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Average the error with the frequency weights `chosen`, at `points` of `other`."""
        density, term_slice = self.density, self.density.term_slices[ERROR]
        units, counts = (
            density.expand_to_elements({ERROR: self.units.unit_indices[ERROR]})[term_slice],
            density.counts[term_slice],
        )
        weights = np.zeros_like(density.weights)
        weights[term_slice] = (
            counts * (chosen / np.bincount(units, counts).clip(1))[units] / chosen.sum()
        )
        means = density.compute_total_loss(
            other.space.reorder_points(points, density.space), weights
        )[:, 0]
        if not np.isfinite(means).all():
            raise GibbsError(
                "The error lies outside [0, 1], or is undefined, for some values that the prior "
                "allows. Use pg.losses.zero_one, or rescale and clip it with pt.clip(error, 0, 1)."
            )
        return means.clip(0, 1)
