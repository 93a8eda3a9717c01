"""Detecting unlearned values that would remain in a model."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.traversal import (
    compute_signature,
    get_inputs,
    get_value,
    is_data,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.site_names import (
    is_in_sites,
)
from pymc_gibbs.rewrites.selection import RowLayout, list_term_inputs

# Two years of monthly data. The first rows and columns suffice to detect a lag.
MAX_LAG, COMPARED_ROWS, COMPARED_COLUMNS = 24, 500, 200


def _describe_data(leaf: Tensor) -> str:
    return f"The data {leaf.name!r}" if leaf.name else "Some data"


def _find_selections(measure: Measure, graphs: list[Tensor]) -> list[Tensor]:
    """List the subarrays that graphs select from arrays."""
    return [
        selection
        for selection in list_ancestors(graphs, measure.names)
        if selection.owner is not None
        and isinstance(selection.owner.op, Subtensor | AdvancedSubtensor)
        and is_data(selection.owner.inputs[0])
    ]


def check_no_leaks(measure: Measure, names: Collection[str], sites: Collection[str]) -> None:
    """Reject unlearning terms whose arrays a prior or another selection still needs."""
    remaining = [
        parameter.rv
        for name, parameter in measure.parameters.items()
        if not (parameter.local and is_in_sites(name, sites)) and name not in measure.imputed
    ]
    priors = set(list_ancestors(remaining, measure.observations))
    others = [g for name, term in measure.terms.items() if name not in names for g in term.graphs]
    in_use = set(list_ancestors(others))
    shared = [
        selection
        for selection in _find_selections(
            measure, [g for n in names for g in measure.terms[n].graphs]
        )
        if selection.owner.inputs[0] in in_use
    ]
    taken = (
        {
            compute_signature([selection], measure.names)
            for selection in _find_selections(measure, others)
        }
        if shared
        else set()
    )
    for selection in shared:
        if compute_signature([selection], measure.names) not in taken:
            raise GibbsError(
                f"{_describe_data(selection.owner.inputs[0])} would stay whole, since another term "
                "uses another part of them. Give each term its own array."
            )
    for name in names:
        rows = measure.weights[name].shape[:1]
        for leaf in list_term_inputs(measure, measure.terms[name]):
            if (
                leaf in priors
                and is_data(leaf)
                and rows
                and get_value(leaf).shape[:1] == rows != (1,)
            ):
                raise GibbsError(
                    f"{_describe_data(leaf)} of {name!r} also enter a prior, where they cannot be "
                    "forgotten. Give the prior fixed numbers, or build the model again without "
                    "them."
                )


def check_no_lookups(measure: Measure, name: str, layout: RowLayout, keep: np.ndarray) -> None:
    """Reject rows that index a lookup table, if only unlearned rows read one of its elements."""
    for selection in _find_selections(measure, measure.terms[name].graphs):
        table, *indices = get_inputs(selection)
        for index in (get_value(i) for i in indices if i in layout.axes and table not in layout):
            if len(np.unique(index[keep])) < len(np.unique(index)):
                raise GibbsError(
                    f"{_describe_data(table)} hold elements that only the forgotten rows of "
                    f"{name!r} look up, and those would stay. Index the array before it goes into "
                    "the model."
                )


def drop_row_initvals(measure: Measure, names: Collection[str]) -> Measure:
    """Drop the initial values that have an element for each row, since they are often the data."""
    parameters = dict(measure.parameters)
    for name in names:
        rows = measure.weights[name].shape[:1]
        for parent in measure.find_parents(measure.terms[name].graphs):
            parameter = parameters[parent]
            free_to_start_anywhere = getattr(parameter.transform, "ndim_supp", 0) == 0
            if (
                rows
                and free_to_start_anywhere
                and getattr(parameter.initval, "shape", ())[:1] == rows
            ):
                parameters[parent] = replace(parameter, initval=None)
    return replace(measure, parameters=parameters)


def has_lagged_columns(layout: RowLayout) -> bool:
    """Return whether one column of the data is another, shifted by a few rows."""
    arrays = [
        np.moveaxis(get_value(leaf), axis, 0)[:COMPARED_ROWS].astype(float)
        for leaf, axis in layout.axes.items()
        if is_data(leaf)
    ]
    columns = [
        column for array in arrays for column in array.reshape(len(array), -1).T[:COMPARED_COLUMNS]
    ]
    columns = [column for column in columns if _is_irregular(column)]
    lags = range(1, min(MAX_LAG, len(columns[0]) - 4) + 1) if columns else ()
    heads = {column[:-lag].tobytes() for column in columns for lag in lags}
    return any(column[lag:].tobytes() in heads for column in columns for lag in lags)


def _is_irregular(column: np.ndarray) -> bool:
    """Rule out the grids, cycles and sparse indicators that match a shift by design or chance."""
    steps = np.diff(column).round(9)
    is_cycle = any(
        np.array_equal(steps[lag:], steps[:-lag]) for lag in range(1, len(steps) // 2 + 1)
    )
    return not is_cycle and bool(len(np.unique(column)) >= 5 or np.count_nonzero(steps) >= 30)
