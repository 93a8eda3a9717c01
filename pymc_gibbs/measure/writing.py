"""Writing a measure as a new PyMC model."""

from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.printing import str_for_dist, str_for_potential_or_deterministic
from pytensor.compile import SharedVariable
from pytensor.graph import Constant

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.copying import copy_with_value, substitute
from pymc_gibbs.graph.distributions import build_log_density, create_empty_model
from pymc_gibbs.graph.traversal import list_ancestors
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.markers import (
    FusedLosses,
    NonGibbsFactor,
    ReferenceFactor,
    TemperedLikelihood,
    WeightedLoss,
)
from pymc_gibbs.measure.measure import Measure, Term
from pymc_gibbs.measure.metadata import get_metadata
from pymc_gibbs.measure.rows import Rows, concatenate_rows, group_equal_losses

# A model with fewer losses of one structure keeps a Potential for each.
MIN_TERMS_TO_FUSE = 8


def to_model(measure: Measure) -> pm.Model:
    """Build an ordinary model that shares no mutable state with any other."""
    measure = measure.substitute({}, copy=True)
    model = create_empty_model(measure.coords, measure.lengths)
    model.check_bounds = measure.check_bounds
    for dim, length in measure.lengths.items():
        if length.owner is None and not isinstance(length, Constant):
            length.name = dim
    try:
        _register_variables(measure, model)
    except ValueError as error:
        raise GibbsError(f"The models cannot be written as one: {error} Rename it.") from error
    return model


def _register_variables(measure: Measure, model: pm.Model) -> None:
    def add_variable(name: str, variable: Tensor) -> None:
        variable.name = name
        model.add_named_variable(variable, measure.dims.get(name))

    for name, variable in measure.data.items():
        if isinstance(variable, Constant):
            variable = copy_with_value(variable, variable.data)
        model.data_vars.append(variable)
        add_variable(name, variable)

    for name, parameter in measure.parameters.items():
        rv = parameter.rv
        metadata = get_metadata(rv, measure.variables)
        metadata.local, metadata.coding = parameter.local, parameter.coding
        add_variable(name, rv)
        model.free_RVs.append(rv)
        model.create_value_var(rv, default_transform=None, transform=parameter.transform)
        model.set_initval(rv, parameter.initval)

    for name, term in measure.terms.items():
        if term.observed:
            data = term.observations
            if isinstance(data, Constant):  # Two variables may not share one value.
                data = copy_with_value(data, data.data)
            add_variable(name, term.source)
            term.source.tag.observations = data
            model.observed_RVs.append(term.source)
            model.create_value_var(
                term.source, default_transform=None, transform=None, value_var=data
            )

    for rv in model.basic_RVs:
        _set_printer(str_for_dist, rv)

    # pm.Deterministic would name a copy, which pm.do could replace without affecting its consumers.
    named = set(model.named_vars.values())
    for name, variable in measure.deterministics.items():
        variable = variable.copy() if variable in named or variable.owner is None else variable
        named.add(variable)
        model.deterministics.append(variable)
        add_variable(name, variable)
        _set_printer(str_for_potential_or_deterministic, variable)
    for name, potential in _build_potentials(measure, model).items():
        pm.Potential(name, potential, model=model, dims=measure.dims.get(name))


def _set_printer(function: Callable[..., str], variable: Tensor) -> None:
    variable.str_repr = MethodType(function, variable)
    variable._repr_latex_ = MethodType(partial(function, formatting="latex"), variable)


def _build_potentials(measure: Measure, model: pm.Model) -> dict[str, Tensor]:
    potentials = {name: ReferenceFactor()(factor) for name, factor in measure.factors.items()}
    for name, factor in measure.unclassified.items():
        # Naming a Potential renames its variable, which may be in use elsewhere.
        is_marked = isinstance(getattr(factor.owner, "op", None), NonGibbsFactor)
        potentials[name] = factor if is_marked else factor.copy()
    for name, term in measure.terms.items():
        if not term.observed:
            potentials[name] = WeightedLoss(term.averaged)(term.source, *term.weight_inputs)
        elif not (isinstance(term.rate, Constant) and np.all(term.rate.data == 1)):
            potentials[f"{name}::tempering"] = _build_tempering_potential(measure, term)

    # Compile time grows with the number of Potentials. So many terms of one structure share a
    # Potential, and each stays in the model under its name, to be read back.
    for index, (names, fused) in enumerate(_fuse_losses(measure)):
        for name in names:
            member = potentials.pop(name)
            member.name = name
            model.add_named_variable(member, measure.dims.get(name))
        potentials[f"fused::{index}"] = FusedLosses()(fused)
    return potentials


def _build_tempering_potential(measure: Measure, term: Term) -> Tensor:
    loglik = build_log_density(term.source, {*measure.variables, *measure.deterministics.values()})
    return TemperedLikelihood()(loglik, term.rate, to_plain_tensor(term.source))


def _fuse_losses(measure: Measure) -> Iterator[tuple[list[str], Tensor]]:
    """Fuse the large groups of losses in which nothing can be set or intervened on."""
    named = {*measure.deterministics.values(), *measure.observations}
    graphs = {
        name: term.source
        for name, term in measure.terms.items()
        if not term.observed
        and not any(
            ancestor in named or isinstance(ancestor, SharedVariable)
            for ancestor in list_ancestors([term.source, *term.weight_inputs], measure.names)
        )
    }
    # A local variable makes a site's loss differ from every other.
    local = {name for name, parameter in measure.parameters.items() if parameter.local}
    graphs = {name: g for name, g in graphs.items() if local.isdisjoint(measure.find_parents([g]))}
    if len(graphs) < MIN_TERMS_TO_FUSE:
        return
    point = measure.compute_initial_point(required_by=list(graphs.values()))
    rows = {name: Rows.from_term(measure, name, point) for name in graphs}
    variables = {symbol: to_plain_tensor(rv) for rv, symbol in measure.symbols.items()}
    for names in group_equal_losses(rows, {}):
        if len(names) >= MIN_TERMS_TO_FUSE:
            joined = concatenate_rows([rows[name] for name in names])
            data = {symbol: pt.constant(array) for symbol, array in joined.arrays.items()}
            [loss] = substitute([joined.loss], variables | data)
            weights = pt.constant(np.concatenate([measure.weights[name] for name in names]))
            yield names, WeightedLoss(False).expand_inputs([loss, weights])
