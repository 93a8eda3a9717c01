"""Reading a Bambi model's coding of the data, which its PyMC model does not contain.

Bambi is never imported, since it is optional.
"""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import support_point
from pytensor.graph import Constant
from pytensor.tensor.math import Dot

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.distributions import build_log_density
from pymc_gibbs.graph.traversal import get_inputs, get_op, list_ancestors
from pymc_gibbs.measure.measure import UNKNOWN_CODING, Measure, Term
from pymc_gibbs.measure.units import align_to_index

PASS_THE_MODEL = "Pass the bambi.Model itself, and not its backend.model."
# The position of the location among each family's parameters.
LOCATIONS = {pm.Normal: 0, pm.Cauchy: 0, pm.Laplace: 0, pm.Logistic: 0, pm.StudentT: 1}
# Calls in a term's name whose result for a row does not depend on the data set.
FIXED_CALLS = {"I", "np.log", "np.log1p", "np.log2", "np.log10", "np.exp", "np.sqrt", "np.abs"}
FIXED_CALLS |= {"log", "log2", "log10", "exp", "exp2", "abs", "offset", "np.sin", "np.cos"}
# The text that marks a data-dependent transform in a coding.
LEARNED = r" has \{| depends on all the rows"


def is_bambi(model: Any) -> bool:
    """Return whether an object is a ``bambi.Model``."""
    return any(kind.__module__ == "bambi.models" for kind in type(model).__mro__)


def ensure_built(model: Any) -> Any:
    """Return a Bambi model with a built backend, without modifying `model`."""
    if not model.built:
        model = copy(model)
        model.build()
    return model


def align_groups(model: Any, groups: Any) -> Any:
    """Match `groups` to Bambi's data by name or index, without the rows that it dropped."""
    if groups is None or isinstance(groups, Mapping):
        return groups
    if isinstance(groups, str) and groups not in model.data:
        raise GibbsError(f"groups is {groups!r}, but the columns are {format_names(model.data)}.")
    groups = model.data[groups] if isinstance(groups, str) else groups
    labels = np.asarray(align_to_index(groups, model.data.index), dtype=object)
    used = next(iter(model.conditional_parameters.values())).design.data.columns
    complete = model.data[used].notna().all(axis=1).to_numpy()
    return labels[complete] if labels.shape == complete.shape else labels


def with_coding(measure: Measure, model: Any) -> Measure:
    """Turn the measure of a Bambi model's backend into one whose draws Bambi can predict from."""
    response = model.response_term
    outcome = _describe_outcome_coding(response)
    codings: dict[str, str] = {}
    for component in model.conditional_parameters.values():
        terms = component.common_terms | component.group_specific_terms | component.hsgp_terms
        for term in terms.values():
            variable = model.backend.model.named_vars.get(term.alias or term.name)
            coding = _describe_term_coding(getattr(term.term, "expr", term.term), model.data)
            codings |= dict.fromkeys(
                measure.find_parents([] if variable is None else [variable]), coding
            )
    linked = {c.alias or name for name, c in model.conditional_parameters.items()}
    measure = replace(
        measure,
        parameters={
            name: replace(parameter, coding=outcome + codings.get(name, ""))
            for name, parameter in measure.parameters.items()
        },
        # Bambi's draws omit these too. They would store a value for every row and draw.
        deterministics={n: graph for n, graph in measure.deterministics.items() if n not in linked},
    )
    if response.is_weighted:
        measure = _with_weights(measure, response.alias or response.name, response.data[:, 1])
    for component in model.backend.distributional_components.values():
        if component.design_matrix_without_intercept is not None:
            measure = _undo_centering(measure, component)
    return measure


def _describe_outcome_coding(response: Any) -> str:
    numeric = response.success in (None, 1)
    event = "" if numeric else f"the event is {response.success!r}. "
    return event + "".join(map(_describe_transform_state, getattr(response.term, "components", ())))


def _describe_term_coding(term: Any, data: Any) -> str:
    """Describe how the columns of a term depend on the data."""
    parts = []
    for component in getattr(term, "components", ()):
        parts.append(_describe_transform_state(component))
        if component.levels is not None:
            matrix = component.contrast_matrix.matrix.tolist()
            parts.append(f"{component.name} has the levels {component.levels}, coded {matrix}. ")
        elif hasattr(component, "call") and not parts[-1] and len(component.value) == len(data):
            # A plain function can still depend on the whole column, as x - x.mean() does.
            halves = [component.eval_new_data(data.iloc[start::2]) for start in (0, 1)]
            expected = component.value[0::2], component.value[1::2]
            if not all(map(np.allclose, halves, expected)):
                digest = sha256(np.ascontiguousarray(component.value).tobytes()).hexdigest()
                parts.append(f"{component.name} depends on all the rows ({digest[:8]}). ")
    return "".join(parts)


def _describe_transform_state(node: Any) -> str:
    """Describe the fitted state of the transforms in an expression, such as scale or bs."""
    call = getattr(node, "call", node)
    transform = getattr(call, "stateful_transform", None)
    state = vars(transform) if transform is not None else {}
    learned = {key.strip("_"): np.asarray(value).tolist() for key, value in state.items()}
    learned.pop("params_set", None)
    arguments = [*getattr(call, "args", ()), *getattr(call, "kwargs", {}).values()]
    return f"{call} has {learned}. " * bool(learned) + "".join(
        map(_describe_transform_state, arguments)
    )


def _with_weights(measure: Measure, name: str, weights: np.ndarray) -> Measure:
    """Replace Bambi's weighted likelihood with the unweighted one, and the weights as rates."""
    term = measure.terms[name]
    node = term.source.owner
    template = [kind() for kind in node.op.input_types]
    inner = node.op.fgraph.bind(template)[term.source.index]
    [plain] = substitute([inner], dict(zip(template, node.inputs)))
    rates = pt.as_tensor(np.array(weights, dtype=float))
    return replace(
        measure, terms=measure.terms | {name: Term(plain, rates, False, term.observations)}
    )


def _undo_centering(measure: Measure, backend: Any) -> Measure:
    """Make the intercept the value at zero. Its prior stays on the value at the mean."""
    intercept, terms = backend.component.intercept_term, backend.component.common_terms.values()
    name = intercept.alias or intercept.name
    parameter = measure.parameters[name]
    old = parameter.rv
    [shape] = measure.compute_shapes([old])
    variables = {n: p.rv for n, p in measure.parameters.items()} | measure.deterministics
    slopes = [variables[term.alias or term.name].reshape((-1, *shape)) for term in terms]
    means = backend.design_matrix_without_intercept.mean(axis=0)
    shift = pt.tensordot(means, pt.concatenate(slopes), 1)

    op, factors = old.owner.op, dict(measure.factors)
    location = next((index for kind, index in LOCATIONS.items() if isinstance(op, kind)), None)
    if location is None or parameter.transform is not None:
        new = pm.Flat.dist(shape=shape)
        factors[f"{name}_prior"] = build_log_density(old, measure.variables)
        parameter = replace(
            parameter, transform=None, initval=evaluate_graphs([support_point(old)])[0] - shift
        )
    else:
        inputs = list(old.owner.inputs)
        inputs[2 + location] = inputs[2 + location] - shift
        new = op.make_node(*inputs).default_output()
    others = {n: p for n, p in measure.parameters.items() if n != name}
    kept = {rv: rv for rv in measure.names if rv is not old}
    measure = replace(measure, parameters=others, factors=factors)
    measure = measure.substitute(kept | {old: new + shift})
    return replace(measure, parameters=measure.parameters | {name: replace(parameter, rv=new)})


def is_weighted(term: Term) -> bool:
    """Recognize the likelihood of a bare backend model whose density includes weights."""
    return term.observed and type(get_op(term.source)).__name__.startswith("Weighted")


def check_not_centred(measure: Measure) -> None:
    """Reject a bare backend model that Bambi may have built with ``center_predictors=True``."""
    has_intercept = any(name.endswith("Intercept") for name in measure.parameters)
    for variable in list_ancestors(measure.observations, measure.names) if has_intercept else ():
        design = variable.owner.inputs[0] if isinstance(get_op(variable), Dot) else None
        if isinstance(design, Constant) and design.data.ndim == 2 and design.data.size:
            size = np.abs(design.data).max(axis=0)
            if size.any() and np.all(np.abs(design.data.mean(axis=0)) <= 1e-9 * size):
                raise GibbsError(
                    "Bambi may have centred this model's predictors (center_predictors=True), and "
                    f"its intercept would then not be the one that Bambi reports. {PASS_THE_MODEL}"
                )


def check_fixed_priors(measure: Measure, model: Any) -> None:
    """Reject a Bambi model whose priors or columns were fitted to its rows, outside any graph."""
    components = model.backend.distributional_components.values()
    centred = any(component.design_matrix_without_intercept is not None for component in components)
    learned = any(re.search(LEARNED, p.coding) for p in measure.parameters.values())
    if model.auto_scale or centred or learned:
        raise GibbsError(
            "Bambi scales its default priors, centres the predictors and fits transforms such as "
            "scale() on the rows, so its prior depends on them. Build the model with "
            "auto_scale=False, center_predictors=False and your own priors, and with fixed "
            "constants in the formula."
        )


def with_unknown_coding(measure: Measure) -> Measure:
    """Mark the variables of a bare backend model whose coding may depend on its data."""
    observed = [
        term for term in measure.terms.values() if isinstance(get_op(term.source), pm.Bernoulli)
    ]
    one_class = any(np.ptp(evaluate_graphs([term.observations])[0]) == 0 for term in observed)

    def is_unknown(name: str) -> bool:
        calls = set(re.findall(r"([\w.]+)\(", name))
        has_levels = f"{name}_dim" in measure.dims.get(name, ()) and name != "threshold"
        return one_class or has_levels or not calls <= FIXED_CALLS

    parameters = {
        name: replace(parameter, coding=UNKNOWN_CODING * is_unknown(name))
        for name, parameter in measure.parameters.items()
    }
    return replace(measure, parameters=parameters)


def with_offset(posterior: xr.Dataset, measure: Measure, name: str) -> xr.Dataset:
    """Restore a standardized group effect, which Bambi drops from its draws, from its product."""
    effect = name.removesuffix("_offset")
    if effect not in posterior or effect not in measure.deterministics:
        return posterior
    [product] = get_inputs(measure.deterministics[effect])
    scales = [parent for parent in measure.find_parents([product]) if parent != name]
    if (
        getattr(get_op(product), "scalar_op", None) != ps.mul
        or len(scales) != 1
        or scales[0] not in posterior
    ):
        return posterior
    return posterior.assign({name: posterior[effect] / posterior[scales[0]]})
