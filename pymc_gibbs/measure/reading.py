"""Reading a PyMC model as a measure."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import ChainedTransform
from pymc.model.core import BaseModel
from pymc.variational.minibatch_rv import MinibatchRandomVariable

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.graph.shapes import ShapeAnalysis
from pymc_gibbs.graph.traversal import get_inputs, get_op, get_value, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure import bambi
from pymc_gibbs.measure.markers import (
    Approximation,
    FusedLosses,
    NonGibbsFactor,
    ReferenceFactor,
    TemperedLikelihood,
    WeightedLoss,
)
from pymc_gibbs.measure.measure import Measure, Parameter, Term, make_unit_rate
from pymc_gibbs.measure.metadata import get_metadata
from pymc_gibbs.measure.validation import check_data, check_not_random
from pymc_gibbs.measure.variable import GibbsRV, ReferenceTransform

type Model = Any  # A pm.Model or a bambi.Model.


def is_model(model: Any) -> bool:
    """Return whether an object is a PyMC or a Bambi model."""
    return isinstance(model, BaseModel) or bambi.is_bambi(model)


def read_measure(
    model: Model | None,
    *,
    unclassified: bool = False,
    check: bool = True,
    extra: Mapping[str, Tensor] | None = None,
    allow_aggregate: bool = False,
) -> Measure:
    """Read a model as a reference and weighted terms.

    Plain Potentials are an error, unless `unclassified` says that the caller needs only their sum.
    So is the bare backend of a Bambi model that may be centred, unless `check` is off. So is a
    federated aggregate, unless either `unclassified` or `allow_aggregate` says that no weight will
    change. The `extra` graphs on the model's variables are read as further Deterministics.
    """
    model = pm.modelcontext(model)
    if not is_model(model):
        raise GibbsError(
            f"Expected a pm.Model or a bambi.Model, but got the type {type(model).__name__}."
            + " Pass its .model." * ("model" in dir(model))
        )
    bambi_model = bambi.ensure_built(model) if bambi.is_bambi(model) else None
    model = model if bambi_model is None else bambi_model.backend.model
    if model.parent is not None:
        raise GibbsError(f"The model {model.name!r} is nested in another. Pass the outer model.")
    measure = Measure(
        parameters=_read_parameters(model),
        terms={rv.name: _read_observed_term(model, rv) for rv in model.observed_RVs},
        data={variable.name: variable for variable in model.data_vars},
        deterministics={variable.name: variable for variable in model.deterministics}
        | {**(extra or {})},
        dims={name: tuple(dims) for name, dims in model.named_vars_to_dims.items() if dims},
        coords=dict(model.coords),
        lengths=dict(model.dim_lengths),
        check_bounds=model.check_bounds,
    )
    _read_potentials(model, measure)
    if bambi_model is not None:
        measure = bambi.with_coding(measure, bambi_model)
    elif check and _is_bare_backend(model):
        bambi.check_not_centred(measure)
        measure = bambi.with_unknown_coding(measure)
    if measure.unclassified and not unclassified:
        require_gibbs(measure)
        names = list(measure.unclassified)
        raise GibbsError(
            f"The Potentials {format_names(names)} could be data or prior. Say which, with "
            "pg.classify(model, loss=[...], reference=[...]), or write them with pg.Loss."
        )
    if not (unclassified or allow_aggregate) and (names := list(find_approximations(measure))):
        raise GibbsError(
            f"{format_names(names)} is a federated aggregate, which has no rows, and is accurate "
            "only around its own posterior. For another λ, prior or set of sites, call "
            "pg.federated.aggregate or run with that lam=, reference or those sites."
        )
    measure = _sum_variable_length_losses(lower_gibbs_variables(measure))
    for name, term in measure.terms.items():
        check_not_random(name, "The weight", term.rate)
        if not term.observed:
            check_data(name, term.source, measure.variables)
    return measure


def _sum_variable_length_losses(measure: Measure) -> Measure:
    """Reduce each loss whose length depends on a parameter to one number. It has no fixed rows."""
    terms, dims = dict(measure.terms), dict(measure.dims)
    for name, term in measure.terms.items():
        loss = term.source
        if (
            term.observed
            or None not in loss.type.shape
            or term.rate.ndim
            or term.counts is not None
        ):
            continue
        [graph] = measure.substitute_observations([loss])
        parameters = {measure.parameters[parent].rv for parent in measure.find_parents([graph])}
        if graph in ShapeAnalysis.from_graphs([graph], parameters).resized:
            total = loss.sum() / pt.maximum(loss.size, 1) if term.averaged else loss.sum()
            terms[name] = replace(term, source=total)
            dims.pop(name, None)
    return replace(measure, terms=terms, dims=dims)


def resolve_groups(model: Model | None, groups: Any) -> Any:
    """Look up `groups` in a model's data: a ``pm.Data``, a coord, or the table of a Bambi model."""
    model = pm.modelcontext(model)
    if bambi.is_bambi(model):
        return bambi.align_groups(model, groups)
    if not isinstance(groups, str):
        return groups
    if any(variable.name == groups for variable in model.data_vars):
        return get_value(model[groups])
    if model.coords.get(groups) is None:
        raise GibbsError(
            f"groups is {groups!r}, which is neither a pm.Data nor a coord of the model. Give such "
            "a name, or the column itself: a label for each row."
        )
    return list(model.coords[groups])


def find_approximations(measure: Measure) -> dict[str, Approximation]:
    """Find the terms that approximate a loss near their posterior only."""
    ops = {name: get_op(term.source) for name, term in measure.terms.items()}
    return {name: op for name, op in ops.items() if isinstance(op, Approximation)}


def require_gibbs(measure: Measure) -> None:
    """Reject the solution of a problem regularized by a divergence other than KL."""
    for name, factor in measure.unclassified.items():
        if isinstance(getattr(factor.owner, "op", None), NonGibbsFactor):
            raise GibbsError(
                f"{name!r} comes from pg.regularize with a divergence other than KL, so the model "
                "is not a Gibbs measure. Tempering, nesting and combining hold for KL only. "
                "Rewrite the Gibbs model first, and regularize the result."
            )


def _is_bare_backend(model: pm.Model) -> bool:
    """Recognize a model that Bambi built, and whose coding no rewrite has recorded."""
    variables = set(model.basic_RVs)
    return "__obs__" in model.coords and not any(
        hasattr(get_metadata(rv, variables), "coding") for rv in model.free_RVs
    )


def _read_parameters(model: pm.Model) -> dict[str, Parameter]:
    variables, parameters = set(model.basic_RVs), {}
    for rv in model.free_RVs:
        metadata = get_metadata(rv, variables)
        parameters[rv.name] = Parameter(
            rv,
            model.rvs_to_transforms[rv],
            model.rvs_to_initial_values.get(rv),
            local=getattr(metadata, "local", False),
            coding=getattr(metadata, "coding", ""),
        )
    return parameters


def _read_observed_term(model: pm.Model, rv: Tensor) -> Term:
    if isinstance(rv.owner.op, MinibatchRandomVariable):
        raise GibbsError(f"{rv.name!r} is observed in minibatches. Give it all of its data.")
    return Term(rv, make_unit_rate(), observations=model.rvs_to_values[rv])


def _read_potentials(model: pm.Model, measure: Measure) -> None:
    potentials = set(model.potentials)
    observed = {rv: rv.name for rv in model.observed_RVs}
    listed = {*model.basic_RVs, *model.deterministics, *model.data_vars}
    for name, variable in model.named_vars.items():
        op = getattr(variable.owner, "op", None)
        if isinstance(op, WeightedLoss):
            loss, rate, *counts = variable.owner.inputs
            measure.terms[name] = Term(loss, rate, op.averaged, None, *counts)
        elif isinstance(op, ReferenceFactor):
            measure.factors[name] = variable.owner.inputs[0]
        elif isinstance(op, TemperedLikelihood):
            _, rate, target = variable.owner.inputs
            owner = next(
                (observed[rv] for rv in (target, *get_inputs(target)) if rv in observed), None
            )
            if owner is None:
                raise GibbsError(
                    f"{name!r} tempers a variable that is no longer observed. Intervene on the "
                    "model first, and temper it afterwards."
                )
            measure.terms[owner] = replace(measure.terms[owner], rate=rate)
        elif variable in potentials and not isinstance(op, FusedLosses):
            measure.unclassified[name] = variable
        elif variable not in listed:
            measure.dims.pop(name, None)


def lower_gibbs_variables(measure: Measure) -> Measure:
    """Turn each Gibbs variable into its reference and a term."""
    parameters, terms, references = dict(measure.parameters), {}, {}
    taken = {*parameters, *measure.terms, *measure.data, *measure.deterministics, *measure.factors}
    for name, parameter in measure.parameters.items():
        rv, layers = parameter.rv, []
        while isinstance(op := rv.owner.op, GibbsRV):
            layers.append(op.build_term(parameter.rv, rv.owner.inputs))
            rv = op.build_reference(rv.owner.inputs)
        if not layers:
            continue
        if parents := measure.find_parents(get_inputs(parameter.rv)):
            raise GibbsError(
                f"The Gibbs variable {name!r} depends on the random variables "
                f"{format_names(parents)}. Declare all the priors as usual, and add the loss with "
                "pg.Loss."
            )
        references[parameter.rv] = rv
        parameters[name] = replace(parameter, transform=_unwrap_transform(parameter.transform))
        for depth, term in enumerate(reversed(layers)):
            term_name = f"{name}_loss" + (f"_{depth + 1}" if depth else "")
            while term_name in taken:
                term_name += "_"
            terms[term_name] = term
    if references:
        measure = replace(measure, parameters=parameters, terms=terms | measure.terms)
        measure = measure.substitute(references)
    if any(isinstance(get_op(variable), GibbsRV) for variable in list_ancestors(measure.graphs)):
        raise GibbsError(
            "A Gibbs.dist is observed, or is part of another distribution, where its unknown "
            "normalizing constant matters. Use it as a free variable or as the reference of a "
            "Gibbs."
        )
    return measure


def _unwrap_transform(transform: Any) -> Any:
    if isinstance(transform, ReferenceTransform):
        return _unwrap_transform(transform.transform)
    if isinstance(transform, ChainedTransform):
        return ChainedTransform([_unwrap_transform(step) for step in transform.transform_list])
    return transform
