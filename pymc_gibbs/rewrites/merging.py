"""Merging the terms of several measures onto one reference."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.errors import GibbsError, format_names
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
    qualify_name,
)
from pymc_gibbs.rewrites.compatibility import check_same_basis, check_same_coding, check_same_layout
from pymc_gibbs.rewrites.priors import ModelPrior, check_equal_priors, check_support

REFERENCE = "reference"


@dataclass(eq=False)
class _MergeInput:
    """One input of a merge. `private` names the variables that no other site shares."""

    label: str
    measure: Measure
    private: set[str]
    is_reference: bool = False
    prior: ModelPrior = field(init=False)

    def __post_init__(self) -> None:
        self.prior = ModelPrior(self.label or "model", self.measure, self.private)

    @property
    def shared(self) -> list[str]:
        return [name for name in self.measure.parameters if name not in self.private]

    @property
    def has_data(self) -> bool:
        measure = self.measure
        return bool(measure.terms) or any(is_in_sites(n, [REFERENCE]) for n in measure.factors)

    def add_label(self, name: str) -> str:
        return qualify_name(self.label, name)


def merge_measures(
    measures: dict[str, Measure],
    *,
    reference: Measure | None = None,
    local: Collection[str] = (),
    equal_priors: bool = False,
) -> Measure:
    """Put the terms of all the `measures` on one set of variables.

    Each variable takes its prior from the `reference`, or else from the first measure that has
    it. With `equal_priors`, the other measures must then agree.
    """
    if unknown := [n for n in local if not any(n in m.parameters for m in measures.values())]:
        raise GibbsError(f"local names {format_names(unknown)}, which is no model's free variable.")
    sites = [
        _MergeInput(label, m.with_fixed_sizes(), _find_private_variables(m, local))
        for label, m in measures.items()
    ]
    if reference is not None:
        if clash := [name for name in local if name in reference.parameters]:
            raise GibbsError(
                f"{format_names(clash)} is local, but the reference has it too. Remove it from one."
            )
        if REFERENCE in measures:
            raise GibbsError(f"The label {REFERENCE!r} is taken by the reference. Choose another.")
        # Without labels, the model keeps its local variables' names, which the reference may use.
        for site in sites:
            site.private -= (
                set() if site.label else reference.parameters.keys() - reference.imputed.keys()
            )
        sites.insert(
            0,
            _MergeInput(
                REFERENCE,
                move_terms_to_reference(reference, reference.terms),
                set(reference.imputed),
                True,
            ),
        )

    result = Measure(check_bounds=any(site.measure.check_bounds for site in sites))
    owners: dict[str, _MergeInput] = {}
    common = _find_common_deterministics(sites)
    coded: dict[str, _MergeInput] = {}
    for site in sites:
        for name in site.shared if site.has_data else ():
            if coded.setdefault(name, site) is not site:
                check_same_coding(name, coded[name].prior, site.prior)
        _check_against_owners(site, owners, equal_priors)
        _add_site(result, site, owners, common)
    _check_connected(sites)
    for name, site in coded.items():
        coding = site.measure.parameters[name].coding
        if name in result.parameters:
            result.parameters[name] = replace(result.parameters[name], coding=coding)
    return replace(result)  # Drop the properties that were cached while sites were added.


def _find_private_variables(measure: Measure, local: Collection[str]) -> set[str]:
    marked = {name for name, p in measure.parameters.items() if p.local or name in local}
    return marked | measure.imputed.keys()


def move_terms_to_reference(measure: Measure, names: Collection[str]) -> Measure:
    """Make some of a measure's terms part of its reference."""
    factors, terms = dict(measure.factors), dict(measure.terms)
    folded = {name: terms.pop(name) for name in names}
    for name, term in folded.items():
        factor = term.build_log_factor(measure.build_loss(term))
        factors[f"{REFERENCE}::{name}"] = factor
    observations = {term.source: term.observations for term in folded.values() if term.observed}
    return replace(measure, terms=terms, factors=factors).substitute(observations)


def _check_connected(sites: list[_MergeInput]) -> None:
    """Reject a site with no variable in common, which a misspelt or prefixed name would cause."""
    holders: dict[str, int] = defaultdict(int)
    for name in (name for site in sites for name in site.shared):
        holders[name] += 1
    for site in sites if len(sites) > 1 else ():
        if site.shared and all(holders[name] == 1 for name in site.shared):
            raise GibbsError(
                f"{site.prior.label!r} shares none of its variables {format_names(site.shared)} "
                "with the other models. Variables are matched by name: give them the same names."
            )


def _check_against_owners(
    site: _MergeInput, owners: dict[str, _MergeInput], equal_priors: bool
) -> None:
    by_owner: dict[_MergeInput, list[str]] = defaultdict(list)
    for name in site.shared:
        if name in owners:
            by_owner[owners[name]].append(name)
    for owner, names in by_owner.items():
        for name in names:
            check_same_layout(name, owner.prior, site.prior)
            check_same_basis(name, owner.prior, site.prior)
        must_agree = equal_priors and not owner.is_reference
        (check_equal_priors if must_agree else check_support)(owner.prior, site.prior, names)
    for name, factor in site.measure.factors.items():
        holders = {owners.get(parent) for parent in site.measure.find_parents([factor])}
        if equal_priors and len(holders) > 1 and None not in holders:
            raise GibbsError(
                f"The prior factor {name!r} of {site.prior.label!r} is in no other model. Put that "
                "model first, or give the whole prior as reference=."
            )


def _find_common_deterministics(sites: list[_MergeInput]) -> set[str]:
    """Name the Deterministics that are the same function of the shared variables everywhere."""
    forms: dict[str, set[Hashable]] = defaultdict(set)
    free = {name: site for site in sites for name in site.shared}
    for site in sites:
        measure = site.measure
        for name, graph in measure.deterministics.items():
            if name in free:
                raise GibbsError(
                    f"{name!r} is a free variable of {free[name].prior.label!r}, but a "
                    f"Deterministic of {site.prior.label!r}. Parametrize the models alike."
                )
            is_site_specific = _is_site_specific(site, name, graph)
            forms[name].add(None if is_site_specific else compute_signature([graph], measure.names))
    return {
        name
        for name, signatures in forms.items()
        if len(signatures) == 1 and None not in signatures
    }


def _is_site_specific(site: _MergeInput, name: str, graph: Tensor) -> bool:
    measure = site.measure
    ancestors = list_ancestors([graph], measure.variables)
    if any(measure.names.get(v) in site.private or v in measure.observations for v in ancestors):
        return True
    arrays = [get_value(leaf).shape for leaf in ancestors if is_data(leaf) and leaf.type.ndim]
    if not arrays or not graph.type.ndim:
        return False
    variable_dims = {dim for shared in site.shared for dim in measure.dims.get(shared, ())}
    if name in measure.dims and variable_dims.issuperset(measure.dims[name]):
        return False
    counts = {len(weights) for weights in measure.weights.values() if weights.ndim}
    return any(shape[0] in counts for shape in arrays)


def _add_site(
    result: Measure, site: _MergeInput, owners: dict[str, _MergeInput], common: set[str]
) -> None:
    """Add one site to `result`."""
    source = site.measure
    replaced = {name for name in site.shared if name in owners}
    measure = _remove_replaced_priors(source, replaced)
    new = [name for name in measure.parameters if name not in site.private]
    new_common = [
        n for n in measure.deterministics if n in common and n not in result.deterministics
    ]

    # What the shared variables are built from keeps its name. The rest is local to the site.
    public = set(
        list_ancestors(
            [
                *(parent for name in new for parent in get_inputs(source.parameters[name].rv)),
                *(measure.deterministics[name] for name in new_common),
            ],
            source.variables,
        )
    )
    public_data = [name for name, data in measure.data.items() if data in public]
    public_data = [name for name in public_data if name not in result.data]
    kept_names = {*new, *new_common, *public_data}
    kept_names |= {
        n
        for n, f in measure.factors.items()
        if n not in result.factors and not site.private.intersection(source.find_parents([f]))
    }
    shared_dims = {
        dim for name in (*site.shared, *common, *public_data) for dim in source.dims.get(name, ())
    }
    dim_names = {dim: dim if dim in shared_dims else site.add_label(dim) for dim in source.coords}

    replacements = {source.parameters[name].rv: result.parameters[name].rv for name in replaced}
    # There is one of each, so that pm.do and pm.set_data affect every site.
    joined = {n for n in source.deterministics if n in common and n in result.deterministics}
    replacements |= {source.deterministics[n]: result.deterministics[n] for n in joined}
    above = set(list_ancestors(replacements, source.observations))
    same_data = {
        name
        for name, data in source.data.items()
        if data in above and name in result.data and _are_equal(data, result.data[name])
    }
    replacements |= {source.data[name]: result.data[name] for name in same_data}
    for dim, renamed in dim_names.items():
        if renamed in result.coords:
            _check_same_dim(renamed, result, site, dim)
            if source.lengths[dim].owner is None:
                replacements[source.lengths[dim]] = pt.as_tensor(result.lengths[renamed])
    # A copy, so that a model can be merged with itself.
    measure = measure.substitute(replacements, copy=True)

    for dim, renamed in dim_names.items():
        result.coords.setdefault(renamed, measure.coords[dim])
        result.lengths.setdefault(renamed, measure.lengths[dim])

    def add_items(group: dict[str, Tensor], items: Iterable[tuple[str, Tensor]]) -> None:
        for name, item in items:
            renamed = name if name in kept_names else site.add_label(name)
            if renamed in group:
                raise GibbsError(f"Two models would both have a {renamed!r}. Rename one.")
            group[renamed] = item
            if name in measure.dims:
                result.dims[renamed] = tuple(dim_names.get(dim) for dim in measure.dims[name])

    is_local = {name: name in site.private or p.local for name, p in measure.parameters.items()}
    add_items(
        result.parameters,
        ((n, replace(p, local=is_local[n])) for n, p in measure.parameters.items()),
    )
    add_items(result.terms, measure.terms.items())
    add_items(result.factors, measure.factors.items())
    add_items(result.data, ((n, data) for n, data in measure.data.items() if n not in same_data))
    add_items(
        result.deterministics,
        ((n, g) for n, g in measure.deterministics.items() if n not in common or n in new_common),
    )
    owners.update(dict.fromkeys(new, site))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.type == second.type and np.array_equal(get_value(first), get_value(second))


def _remove_replaced_priors(measure: Measure, replaced: set[str]) -> Measure:
    """Remove the priors that another model overrides, and whatever only they used."""
    if not replaced:
        return measure
    stop = {measure.parameters[name].rv for name in replaced}
    above = set(list_ancestors(parent for rv in stop for parent in get_inputs(rv)))
    kept = [rv for rv in measure.names if rv not in stop and rv not in above]
    kept += [graph for term in measure.terms.values() for graph in (*term.graphs, term.rate)]
    needed = set(list_ancestors(kept, stop))
    factors = {
        name: factor
        for name, factor in measure.factors.items()
        if any(
            variable in measure.names
            for variable in (needed - stop).intersection(list_ancestors([factor], measure.names))
        )
    }
    needed |= set(list_ancestors(factors.values(), stop))
    overridden = [factor for name, factor in measure.factors.items() if name not in factors]
    unused = {
        variable
        for variable in (above | set(list_ancestors(overridden, stop))) - needed - stop
        if variable in measure.names
    }
    deterministics = {
        name: graph
        for name, graph in measure.deterministics.items()
        if unused.isdisjoint(list_ancestors([graph], stop))
    }
    needed |= set(list_ancestors(deterministics.values(), stop))
    return replace(
        measure,
        parameters={
            n: p for n, p in measure.parameters.items() if p.rv in needed and p.rv not in stop
        },
        factors=factors,
        deterministics=deterministics,
        data={
            name: data for name, data in measure.data.items() if data in needed or data not in above
        },
    )


def _check_same_dim(name: str, result: Measure, site: _MergeInput, dim: str) -> None:
    merged_labels, site_labels = result.coords[name], site.measure.coords[dim]
    if (
        merged_labels is not None
        and site_labels is not None
        and tuple(merged_labels) != tuple(site_labels)
    ):
        raise GibbsError(
            f"The dim {dim!r} of {site.prior.label!r} has other labels than in the models before "
            "it, or has them in another order. Give every model the same coords."
        )
