"""Removing whole terms, with their data and everything computed from them."""

from collections.abc import Collection
from dataclasses import replace

from pytensor.graph import Constant

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.graph.traversal import get_value, is_data, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.site_names import (
    get_outer_site,
    get_site_path,
    is_in_sites,
)


def remove_terms(measure: Measure, names: Collection[str], sites: Collection[str] = ()) -> Measure:
    """Remove some terms and their missing values, and the local variables of `sites`."""
    optional = {name for name, term in measure.imputed.items() if term in names}
    optional |= {n for n, p in measure.parameters.items() if p.local and is_in_sites(n, sites)}
    terms = {name: term for name, term in measure.terms.items() if name not in names}
    factors = {
        n: f for n, f in measure.factors.items() if optional.isdisjoint(measure.find_parents([f]))
    }

    kept = [p.rv for name, p in measure.parameters.items() if name not in optional]
    kept += [*factors.values(), *(g for term in terms.values() for g in (*term.graphs, term.rate))]
    needed = set(list_ancestors(kept))
    removed = {name: measure.terms[name] for name in names}
    if used := [name for name, term in removed.items() if term.observed and term.source in needed]:
        raise GibbsError(
            f"Other variables are computed from the observations {format_names(used)}, so those "
            "cannot be removed alone. Remove the terms that use them too."
        )
    roots = [graph for term in removed.values() for graph in (*term.graphs, term.rate)]
    roots += [measure.parameters[name].rv for name in optional]
    dropped = {
        v for v in list_ancestors(roots) if v in measure.variables or _is_observation_data(v)
    } - needed

    parameters = {name: p for name, p in measure.parameters.items() if p.rv in needed}
    row_dims = {measure.dims[name][0] for name in names if name in measure.dims}
    row_dims -= {dim for name in (*terms, *parameters) for dim in measure.dims.get(name, ())}
    counts = {len(measure.weights[name]) for name in names if measure.weights[name].ndim}
    # The data of a scalar loss are scalars, which only their use distinguishes from literals.
    scalar_graphs = [
        g for name, term in removed.items() if not measure.weights[name].ndim for g in term.graphs
    ]
    dropped |= {leaf for leaf in list_ancestors(scalar_graphs, needed) if is_data(leaf)} - needed
    other_sites = {get_outer_site(name) for name in terms if get_site_path(name)}

    def has_removed_rows(name: str, graph: Tensor) -> bool:
        if graph in needed:
            return False
        if is_in_sites(name, sites) or row_dims.intersection(measure.dims.get(name, ())):
            return True
        exclusive = [
            ancestor for ancestor in list_ancestors([graph], needed) if ancestor not in needed
        ]
        # An array with as many rows as the loss may be a second copy of its predictors.
        suspect = get_outer_site(name) not in other_sites and any(
            counts.intersection(get_value(leaf).shape) for leaf in exclusive if is_data(leaf)
        )
        return suspect or not dropped.isdisjoint(exclusive)

    result = replace(
        measure,
        parameters=parameters,
        terms=terms,
        factors=factors,
        data={n: graph for n, graph in measure.data.items() if not has_removed_rows(n, graph)},
        deterministics={
            n: g for n, g in measure.deterministics.items() if not has_removed_rows(n, g)
        },
    )
    orphans = {dim for dims in measure.dims.values() for dim in dims}
    orphans |= {
        dim
        for dim, length in measure.lengths.items()
        if is_in_sites(dim, sites) or not dropped.isdisjoint(list_ancestors([length]))
    }
    return _remove_unused_dims(result, orphans)


def _is_observation_data(variable: Tensor) -> bool:
    """Distinguish data from the literals that any graph may share."""
    return is_data(variable) and (not isinstance(variable, Constant) or variable.type.ndim > 0)


def _remove_unused_dims(measure: Measure, candidates: set[str]) -> Measure:
    """Remove the labels of those of the `candidates` that no variable has as a dim any more."""
    present = {*measure.parameters, *measure.terms, *measure.factors}
    present |= {*measure.data, *measure.deterministics}
    dims = {name: variable_dims for name, variable_dims in measure.dims.items() if name in present}
    unused = candidates - {dim for variable_dims in dims.values() for dim in variable_dims}
    return replace(
        measure,
        dims=dims,
        coords={dim: labels for dim, labels in measure.coords.items() if dim not in unused},
        lengths={dim: length for dim, length in measure.lengths.items() if dim not in unused},
    )
