"""Comparing the priors of two models: are they equal, and does one cover the other?

Both are decided from the graphs. Densities that agree at some points may still differ elsewhere.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from functools import cached_property

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.evaluator.program import Program, lower_onto_symbols
from pymc_gibbs.graph.distributions import build_log_density, is_support_restricted
from pymc_gibbs.graph.lowering import stabilize_graphs
from pymc_gibbs.graph.traversal import (
    compute_signature,
    get_inputs,
    get_op,
    get_value,
    is_data,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.rows import trace_graph
from pymc_gibbs.measure.support import Support

# A discrete support of up to this many values is also searched for values of zero mass.
MAX_ENUMERATED_VALUES = 10_000


class ModelPrior:
    """The reference of one model. `private` names the variables that it shares with no other."""

    def __init__(self, label: str, measure: Measure, private: Collection[str] = ()) -> None:
        self.label = label
        self.measure = measure
        self.private = private
        self.verified: set[Hashable] = set()

    def get_factors(self, names: Collection[str]) -> list[Tensor]:
        """List the reference factors that involve only these variables."""
        measure = self.measure
        return [f for f in measure.factors.values() if set(measure.find_parents([f])) <= set(names)]

    @cached_property
    def identities(self) -> dict[Tensor, Hashable]:
        """The identifier of each variable when priors are compared."""
        names = self.measure.names
        return {
            rv: (self.label, name) if name in self.private else name for rv, name in names.items()
        }

    def compute_literal_signature(self, names: Collection[str]) -> Hashable:
        """Return the signature of the prior of `names` as it is written, without rewriting."""
        factors = [
            compute_signature([factor], self.identities) for factor in self.get_factors(names)
        ]
        forms = [self.measure.compute_prior_signature(name, self.identities) for name in names]
        return (*forms, frozenset(Counter(factors).items()))

    def compute_canonical_form(self, graph: Tensor) -> Hashable:
        """Describe a graph on the variables, whatever the dtypes and the order of its operands."""
        measure = self.measure
        [graph] = measure.substitute_observations([to_plain_tensor(graph)])
        plain, trace = trace_graph(
            measure, self.label, graph, measure.compute_initial_point(required_by=[graph])
        )
        [folded] = trace.fold_constants([plain])
        names = {measure.symbols[rv]: identity for rv, identity in self.identities.items()}
        return _canonicalize_graph(stabilize_graphs([folded])[0], names)

    def compute_canonical_prior(self, name: str) -> Hashable:
        """Describe a variable's prior: its log density, and any restriction by its transform."""
        parameter = self.measure.parameters[name]
        rv, transform = parameter.rv, parameter.transform
        cut = is_support_restricted(rv, transform) and self.compute_canonical_form(
            transform.forward(rv, *get_inputs(rv))
        )
        return self.compute_canonical_form(build_log_density(rv, self.measure.variables)), cut


def _canonicalize_graph(output: Tensor, names: dict[Tensor, Hashable]) -> Hashable:
    forms = dict(names)
    for leaf in (leaf for leaf in list_ancestors([output]) if isinstance(leaf, Constant)):
        if not is_data(leaf):
            forms[leaf] = compute_signature([leaf], {})
            continue
        # Twelve digits distinguish priors, and ignore the rounding error of a constant.
        digits = np.char.mod("%.11e", leaf.data + 0.0)
        is_uniform = digits.size and (digits == digits.flat[0]).all()
        forms[leaf] = str(digits.flat[0]) if is_uniform else (digits.shape, *digits.flat)
    for node in toposort([output]):
        scalar = getattr(node.op, "scalar_op", None) if isinstance(node.op, Elemwise) else None
        operands = [forms[variable] for variable in node.inputs]
        is_number = isinstance(node.inputs[0], Constant) and isinstance(operands[0], str)
        for variable in node.outputs:
            if (isinstance(scalar, ps.Cast) and variable.dtype == "float64") or (
                isinstance(node.op, DimShuffle) and is_number
            ):
                forms[variable] = operands[0]
            elif isinstance(scalar, ps.Add | ps.Mul):
                forms[variable] = _Form((scalar, frozenset(Counter(operands).items())))
            else:
                forms[variable] = _Form((node.op, variable.index, *operands))
    return forms[output]


class _Form(tuple[Hashable, ...]):
    """A tuple that caches its hash, since it nests as deeply as the graph does."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()


def check_equal_priors(first: ModelPrior, second: ModelPrior, names: list[str]) -> None:
    """Require that two models give the variables `names` the same prior."""
    written = second.compute_literal_signature(names)
    if written in first.verified or written == first.compute_literal_signature(names):
        return
    factors = [
        Counter(map(p.compute_canonical_form, p.get_factors(names))) for p in (first, second)
    ]
    for name in names:
        if (
            first.compute_canonical_prior(name) == second.compute_canonical_prior(name)
            and factors[0] == factors[1]
        ):
            continue
        for prior in (first, second):
            parents = prior.measure.find_parents(get_inputs(prior.measure.parameters[name].rv))
            if unshared := [parent for parent in parents if parent in prior.private]:
                raise GibbsError(
                    f"{name!r} is shared, but its prior depends on the local "
                    f"{format_names(unshared)}. Name {name!r} in local= too, or give its prior as "
                    "reference=."
                )
        raise GibbsError(
            f"The prior of {name!r} differs between {first.label!r} and {second.label!r}, or is "
            "written in another way. Give the prior of the result as reference=, or name the "
            "variable in local=."
        )
    first.verified.add(written)


def check_support(reference: ModelPrior, site: ModelPrior, names: list[str]) -> None:
    """Require that the `reference` has no mass where the prior of a `site` has none."""
    written = site.compute_literal_signature(names)
    if (written, "support") in reference.verified or written == reference.compute_literal_signature(
        names
    ):
        return
    # A factor's support cannot be inferred, so the reference must have the same factor.
    constraints = [factor for factor in site.get_factors(names) if _is_constraint(factor)]
    reference_factors = (
        set(map(reference.compute_canonical_form, reference.get_factors(names)))
        if constraints
        else set()
    )
    constrained = site.measure.find_parents(
        [
            constraint
            for constraint in constraints
            if site.compute_canonical_form(constraint) not in reference_factors
        ]
    )
    for name in names:
        inner, outer = (Support.from_prior(prior.measure, name) for prior in (reference, site))
        if (
            name in constrained
            or not inner.is_within(outer)
            or _has_unsupported_value(reference, site, name, inner)
        ):
            raise GibbsError(
                f"The prior of {name!r} in {reference.label!r} has mass where its prior in "
                f"{site.label!r} has none, so Q ≪ Q_k fails: that model says nothing about such "
                f"values. Narrow the first prior, or widen the second."
            )
    reference.verified.add((written, "support"))


def _is_constraint(factor: Tensor) -> bool:
    """Recognize a constraint, as opposed to a penalty or a density: it selects an infinity."""
    return any(
        is_data(parent) and np.isneginf(get_value(parent)).any()
        for variable in list_ancestors([factor])
        if isinstance(getattr(get_op(variable), "scalar_op", None), ps.Switch)
        for branch in get_inputs(variable)[1:]
        for parent in (branch, *get_inputs(branch)[:1])
    )


def _has_unsupported_value(
    inner: ModelPrior, outer: ModelPrior, name: str, support: Support
) -> bool:
    """Try every value of a discrete variable, for one that only `inner` allows."""
    minimum, maximum = support.lower.min(initial=0), support.upper.max(initial=0)
    if not inner.measure.parameters[name].discrete or not maximum - minimum < MAX_ENUMERATED_VALUES:
        return False
    values = np.multiply.outer(
        np.arange(int(minimum), int(maximum) + 1), np.ones(support.lower.shape, int)
    )
    allowed = []
    for measure in (inner.measure, outer.measure):
        rv = measure.parameters[name].rv
        if measure.find_parents(get_inputs(rv)):
            return False
        graphs = lower_onto_symbols(
            measure.substitute_observations([build_log_density(rv, measure.variables)]),
            measure.symbols,
        )
        allowed.append(np.isfinite(Program([measure.symbols[rv]], graphs)(values)[0]))
    return bool((allowed[0] & ~allowed[1]).any())
