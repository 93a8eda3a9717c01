"""A model, seen as a reference and a list of weighted loss terms."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import walk
from pytensor.scalar import Mul
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.graph.copying import map_shared_to_constants, substitute
from pymc_gibbs.graph.distributions import build_log_density, is_built_in
from pymc_gibbs.graph.traversal import compute_signature, get_inputs, get_op, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.markers import WeightedLoss
from pymc_gibbs.measure.validation import check_counts, multiply_rate

UNKNOWN_CODING = "unknown"


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free variable.

    A `local` one belongs to one site: no other site's is the same. Its `coding` describes the
    data-dependent part of its meaning, such as the knots of a spline. Only equal codings can be
    shared.
    """

    rv: Tensor
    transform: Any = None
    initval: Any = None
    local: bool = False
    coding: str = ""

    @property
    def discrete(self) -> bool:
        return not self.rv.type.dtype.startswith("float")


@dataclass(frozen=True, eq=False)
class Term:
    """A loss with its weight.

    Attributes
    ----------
    source : tensor
        The pointwise loss or, if there are `observations`, the observed variable.
    rate : tensor
        The weight of each element or, if `averaged`, of them all together.
    counts : tensor, optional
        The frequency weight of each row. A scalar loss that has counts is a joint loss.
    """

    source: Tensor
    rate: Tensor
    averaged: bool = False
    observations: Tensor | None = None
    counts: Tensor | None = None

    @property
    def joint(self) -> bool:
        return self.counts is not None and not self.source.type.ndim

    @property
    def weight_inputs(self) -> list[Tensor]:
        """The inputs of a `WeightedLoss` after the loss."""
        return [self.rate] if self.counts is None else [self.rate, self.counts]

    def build_log_factor(self, loss: Tensor) -> Tensor:
        """Return what the term adds to the log density, given its loss."""
        return WeightedLoss(self.averaged).expand_inputs([loss, *self.weight_inputs])

    @property
    def observed(self) -> bool:
        return self.observations is not None

    @property
    def graphs(self) -> list[Tensor]:
        """The graphs that hold the term's data, without the rate."""
        return [g for g in (self.source, self.observations, self.counts) if g is not None]

    def scale_rate(self, factor: float) -> Term:
        """Raise the term's factor of the density to a power."""
        return self if factor == 1 else replace(self, rate=multiply_rate(self.rate, factor))

    def replace_graphs(self, new: Mapping[Tensor, Tensor]) -> Term:
        """Swap each graph for its counterpart in `new`."""
        source, rate = new[self.source], new.get(self.rate, self.rate)
        return Term(source, rate, self.averaged, new.get(self.observations), new.get(self.counts))


@dataclass(frozen=True, eq=False)
class Measure:
    """The measure with density exp(-Σ w·loss) against a reference.

    It shares graphs with the model that it was read from, and never changes them. Names are the
    dict keys, not attributes of the variables.

    Attributes
    ----------
    parameters : dict
        The free variables, parents first. Their priors and the `factors` are the reference.
    terms : dict
        The weighted losses.
    factors : dict
        Potentials that belong to the reference.
    unclassified : dict
        Potentials that may be either.
    data, deterministics, dims, coords, lengths : dict
        The rest of the model, which does not affect the measure.
    """

    parameters: dict[str, Parameter] = field(default_factory=dict)
    terms: dict[str, Term] = field(default_factory=dict)
    factors: dict[str, Tensor] = field(default_factory=dict)
    unclassified: dict[str, Tensor] = field(default_factory=dict)
    data: dict[str, Tensor] = field(default_factory=dict)
    deterministics: dict[str, Tensor] = field(default_factory=dict)
    dims: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    coords: dict[str, Any] = field(default_factory=dict)
    lengths: dict[str, Tensor] = field(default_factory=dict)
    check_bounds: bool = True

    @cached_property
    def names(self) -> dict[Tensor, str]:
        """The name of each free variable."""
        return {parameter.rv: name for name, parameter in self.parameters.items()}

    @cached_property
    def observations(self) -> dict[Tensor, Tensor]:
        """The data of each observed variable."""
        return {term.source: term.observations for term in self.terms.values() if term.observed}

    @cached_property
    def variables(self) -> set[Tensor]:
        """The free and the observed variables."""
        return {*self.names, *self.observations}

    @cached_property
    def symbols(self) -> dict[Tensor, Tensor]:
        """A plain symbolic input for each free variable."""
        shapes = self.compute_shapes(list(self.names))
        return {rv: pt.TensorType(rv.type.dtype, shape)() for rv, shape in zip(self.names, shapes)}

    @cached_property
    def imputed(self) -> dict[str, str]:
        """The variables that hold missing values, and the term that each is missing from."""
        pairs = ((name, re.sub("_unobserved$", "_observed", name)) for name in self.parameters)
        return {name: term for name, term in pairs if term in self.terms}

    @property
    def graphs(self) -> list[Tensor]:
        """Every graph that the measure holds."""
        initvals = [parameter.initval for parameter in self.parameters.values()]
        return [
            *self.names,
            *(initval for initval in initvals if isinstance(initval, Variable)),
            *(graph for term in self.terms.values() for graph in (*term.graphs, term.rate)),
            *self.factors.values(),
            *self.unclassified.values(),
            *self.data.values(),
            *self.deterministics.values(),
            *self.lengths.values(),
        ]

    def substitute(self, replacements: Mapping[Tensor, Tensor], *, copy: bool = False) -> Measure:
        """Rebuild every graph on other inputs."""
        return self.with_graphs(substitute(self.graphs, replacements, copy=copy))

    def with_graphs(self, graphs: list[Tensor]) -> Measure:
        """Return the measure with `graphs` replacing its graphs, in the same order."""
        new = dict(zip(self.graphs, graphs))

        def map_group(group: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: new[graph] for name, graph in group.items()}

        return replace(
            self,
            parameters={
                name: replace(
                    old,
                    rv=new[old.rv],
                    initval=new[old.initval] if isinstance(old.initval, Variable) else old.initval,
                )
                for name, old in self.parameters.items()
            },
            terms={name: term.replace_graphs(new) for name, term in self.terms.items()},
            factors=map_group(self.factors),
            unclassified=map_group(self.unclassified),
            data=map_group(self.data),
            deterministics=map_group(self.deterministics),
            lengths=map_group(self.lengths),
        )

    def freeze_data(self) -> Measure:
        """Replace each ``pm.Data`` with its current value."""
        return self.substitute(map_shared_to_constants(self.graphs))

    def with_fixed_sizes(self) -> Measure:
        """Fix the sizes that priors take from the shape of data, so that they hold no data."""

        def is_size(variable: Tensor) -> bool:
            op, inputs = getattr(variable.owner, "op", None), get_inputs(variable)
            if isinstance(op, Subtensor):
                return is_size(inputs[0]) and all(isinstance(i, Constant) for i in inputs[1:])
            return isinstance(op, Shape | Shape_i) and all(
                ancestor not in self.variables
                for ancestor in list_ancestors(inputs, self.variables)
            )

        def list_inputs(variable: Tensor) -> list[Tensor]:
            return (
                [] if is_size(variable) or variable in self.observations else get_inputs(variable)
            )

        sizes = list(filter(is_size, walk(self.names, list_inputs)))
        if not sizes:
            return self
        return self.substitute(
            {
                size: pt.constant(value, dtype="int64")
                for size, value in zip(sizes, evaluate_graphs(sizes))
            }
        )

    def extract_reference(self) -> Measure:
        """Keep the priors and the factors, and only the observed variables that those need."""
        graphs = [*self.names, *self.factors.values(), *self.unclassified.values()]
        # Imputation makes an observed and a free variable of one node.
        needed = {*list_ancestors(graphs), *(v for rv in self.names for v in rv.owner.outputs)}
        terms = {
            n: term for n, term in self.terms.items() if term.observed and term.source in needed
        }
        return replace(self, terms=terms, data={}, deterministics={})

    def scale_weights(self, alpha: float) -> Measure:
        """Multiply every weight by `alpha`."""
        return replace(
            self, terms={name: term.scale_rate(alpha) for name, term in self.terms.items()}
        )

    def substitute_observations(self, graphs: list[Tensor]) -> list[Tensor]:
        """Replace the observed variables in `graphs` with their data, keeping the free ones."""
        used = [
            variable
            for variable in list_ancestors(graphs, self.variables)
            if variable in self.variables
        ]
        return substitute(
            graphs, {variable: self.observations.get(variable, variable) for variable in used}
        )

    def build_loss(self, term: Term) -> Tensor:
        """Return a term's unweighted pointwise loss, as a graph on the free variables."""
        if not term.observed:
            return self.substitute_observations([term.source])[0]
        return self.substitute_observations([-build_log_density(term.source, self.variables)])[0]

    def find_parents(self, graphs: list[Tensor]) -> list[str]:
        """Name the free variables that `graphs` are directly computed from."""
        return [
            self.names[ancestor]
            for ancestor in list_ancestors(graphs, self.names)
            if ancestor in self.names
        ]

    @cached_property
    def hierarchical_names(self) -> set[str]:
        """The vectors whose prior free variables set, or which they multiply as a scale."""
        vectors = {rv for rv in self.names if rv.type.ndim}
        products = [
            get_inputs(ancestor)
            for ancestor in list_ancestors(
                [term.source for term in self.terms.values()], self.names
            )
            if isinstance(getattr(get_op(ancestor), "scalar_op", None), Mul)
        ]
        scaled = {v for factors in products if len(self.find_parents(factors)) > 1 for v in factors}
        return {
            self.names[rv] for rv in vectors if rv in scaled or self.find_parents(get_inputs(rv))
        }

    def compute_prior_signature(
        self, name: str, identities: Mapping[Tensor, Hashable] | None = None
    ) -> Hashable:
        """Return the signature of a prior and its transform. `identities` name its parents."""
        rv, transform = self.parameters[name].rv, self.parameters[name].transform
        parents = [self.parameters[parent].rv for parent in self.find_parents(get_inputs(rv))]
        graph = rv if transform is None else transform.forward(rv, *get_inputs(rv))
        return compute_signature(
            [graph], {parent: (identities or self.names)[parent] for parent in parents}
        )

    def compute_initial_point(
        self, required_by: list[Tensor] | None = None
    ) -> dict[Tensor, np.ndarray]:
        """Return `compute_initial_values`, keyed by symbol."""
        return {
            self.symbols[rv]: value
            for rv, value in self.compute_initial_values(required_by).items()
        }

    def compute_initial_values(
        self, required_by: list[Tensor] | None = None
    ) -> dict[Tensor, np.ndarray]:
        """Return the initial values of the free variables, or of those that `required_by` reads."""
        needed = self.names if required_by is None else set(list_ancestors(required_by))
        selected = [rv for rv in self.names if rv in needed]
        if not selected:
            return {}
        rvs = substitute(selected, self.observations)
        parameters = {new: self.parameters[self.names[rv]] for new, rv in zip(rvs, selected)}
        graphs = make_initial_point_expression(
            free_rvs=rvs,
            rvs_to_transforms={rv: parameter.transform for rv, parameter in parameters.items()},
            initval_strategies={rv: parameter.initval for rv, parameter in parameters.items()},
        )
        graphs = replace_rng_nodes(graphs)
        reseed_rngs(find_rng_nodes(graphs), 0)
        return dict(zip(selected, evaluate_graphs(graphs)))

    def compute_shapes(self, graphs: list[Tensor]) -> list[tuple[int, ...]]:
        """Return the shapes of graphs on this measure's variables, under the current data."""
        shapes = [graph.type.shape for graph in graphs]
        if unknown := [index for index, shape in enumerate(shapes) if None in shape]:
            pending = [graphs[index] for index in unknown]
            for index, graph in zip(unknown, substitute(pending, map_shared_to_constants(pending))):
                shapes[index] = graph.type.shape
        if unknown := [index for index, shape in enumerate(shapes) if None in shape]:
            pending = self.substitute_observations([graphs[index] for index in unknown])
            for index, value in zip(
                unknown, evaluate_graphs(pending, self.compute_initial_values(required_by=pending))
            ):
                shapes[index] = value.shape
        return shapes

    @cached_property
    def counts(self) -> dict[str, np.ndarray]:
        """The frequency weight of each element of each term, in the shape of its loss.

        A joint loss has an element for each row.
        """
        shapes = self.compute_shapes(
            [self._get_loss_shaped_graph(term) for term in self.terms.values()]
        )
        counts = {}
        for (name, term), shape in zip(self.terms.items(), shapes):
            row_counts = np.ones(())
            if term.counts is not None:
                [row_counts] = evaluate_graphs(
                    [term.counts], self.compute_initial_values(required_by=[term.counts])
                )
                check_counts(name, row_counts, shape[0])
            counts[name] = np.broadcast_to(row_counts, shape[::-1]).T
        return counts

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The weight of each element of each term, including its frequency weight."""
        weights = {}
        for name, term in self.terms.items():
            [rate], counts = evaluate_graphs([term.rate]), self.counts[name]
            shape = counts.shape
            if not np.isfinite(rate).all():
                raise GibbsError(
                    f"The weight of {name!r} is not finite. Its lam must be finite and non-zero, "
                    "and its learning_rate finite."
                )
            if rate.ndim and len(rate) != shape[0]:
                raise GibbsError(
                    f"{name!r} has {shape[0]} rows, but {len(rate)} learning rates. Set both."
                )
            rate = rate / max(counts.sum(), 1) if term.averaged else rate
            weights[name] = np.broadcast_to(rate if term.counts is None else rate * counts, shape)
        return weights

    def is_summed(self, name: str) -> bool:
        """Return whether a term is a scalar that may be a sum over many rows."""
        term = self.terms[name]
        return not self.weights[name].ndim and (not term.observed or term.source.type.ndim > 0)

    def _get_loss_shaped_graph(self, term: Term) -> Tensor:
        if term.joint:
            return term.counts
        if term.observed and is_built_in(term.source) and not term.source.owner.op.ndim_supp:
            return term.observations  # Deriving the density of each of many sites is slow.
        return self.build_loss(term)

    @property
    def lam(self) -> float:
        """1/Σw, or NaN if the weights have mixed signs or are all zero."""
        positive = any((weight > 0).any() for weight in self.weights.values())
        negative = any((weight < 0).any() for weight in self.weights.values())
        if positive == negative:
            return np.nan
        return 1 / float(sum(weight.sum() for weight in self.weights.values()))


def make_unit_rate() -> Tensor:
    """Return the rate of an untempered term."""
    return pt.constant(np.float64(1))
