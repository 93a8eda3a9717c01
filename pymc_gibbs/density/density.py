"""A measure's density, evaluated in batches."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import prod

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.density.fusion import fuse_terms
from pymc_gibbs.density.snapshot import check_indices, take_snapshot
from pymc_gibbs.density.space import Space
from pymc_gibbs.density.stacking import find_stacks
from pymc_gibbs.density.term_evaluator import TermEvaluator
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.distributions import build_log_density
from pymc_gibbs.losses.inputs import to_plain_tensor
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.rows import Rows, trace_density
from pymc_gibbs.numerics.target import Evaluation, Geometry
from pymc_gibbs.numerics.threads import map_parallel

# The approximate number of points that one run of a sampler evaluates.
DEFAULT_EVALUATIONS = 10_000
# The number of elements (points × rows) in a block: 4 MB, which fits the CPU cache, or 128 MB.
SMALL_BLOCK, LARGE_BLOCK = 2**19, 2**24
# Whether new densities evaluate the model's graphs as they are, with PyTensor's compiler.
USE_FALLBACK = ContextVar("use_fallback", default=False)


class Density:
    """A snapshot of a measure, as numerical functions on its unconstrained `space`.

    Parameters
    ----------
    evaluations : int, optional
        The expected number of evaluated points, which decides whether loops are compiled.

    Attributes
    ----------
    rows : dict
        The `Rows` of each term.
    prior_factors : dict
        The `Rows` of each prior and of each factor of the reference.
    is_fallback : bool
        The value of `USE_FALLBACK` when it was made.
    weights : ndarray
        The weight of every element of every loss, in one vector.
    counts : ndarray
        The frequency weight of each element. `weights` already includes it.
    term_slices : dict
        The slice of that vector that belongs to each term.
    discontinuities : tuple of bool, optional
        The cached result of `detect_discontinuities`.
    """

    discontinuities: tuple[bool, bool] | None = None

    def __init__(self, measure: Measure, evaluations: int = DEFAULT_EVALUATIONS) -> None:
        if not measure.parameters:
            raise GibbsError("The model has no free variables. Declare a prior first.")
        self.measure = measure = take_snapshot(measure)
        self.is_fallback = is_fallback = USE_FALLBACK.get()
        self.space = space = Space(measure, () if is_fallback else find_stacks(measure))
        self.size = space.size
        self.prior_factors = factors = trace_prior_factors(space)
        if is_fallback:
            factors = {name: _restore_original(rows) for name, rows in factors.items()}
        self.prior_evaluator = TermEvaluator(
            build_negative_log_reference(space, factors),
            space,
            evaluations,
            is_fallback=is_fallback,
        )
        check_indices(
            measure, {n: [g] for n, g in measure.deterministics.items()}, space.initial_values
        )
        self.rows = {
            name: Rows.from_term(measure, name, space.initial_values) for name in measure.terms
        }
        terms = (
            {n: _restore_original(r) for n, r in self.rows.items()} if is_fallback else self.rows
        )
        groups = list(fuse_terms(terms, space))
        self.evaluators = [
            TermEvaluator(rows, space, evaluations, is_fallback=is_fallback) for _, rows in groups
        ]

        weights = measure.weights
        order = [name for names, _ in groups for name in names]
        self.term_slices = dict(
            zip(order, make_consecutive_slices(weights[name].size for name in order))
        )
        self.weights = np.concatenate([np.empty(0), *(weights[name].ravel() for name in order)])
        self.counts = np.concatenate([np.empty(0), *(measure.counts[n].ravel() for n in order)])

    @property
    def geometry(self) -> Geometry:
        return self.space.geometry

    @property
    def cost(self) -> int:
        """The approximate number of array elements that are computed for one point."""
        return self.prior_evaluator.width + sum(evaluator.width for evaluator in self.evaluators)

    @cached_property
    def differentiable(self) -> bool:
        """Whether every Op has a derivative. The gradient of one that has none is taken as zero."""
        return all(
            evaluator.loss_graph.gradient is not None
            for evaluator in (self.prior_evaluator, *self.evaluators)
        )

    def iter_evaluators(self) -> Iterable[tuple[TermEvaluator, slice]]:
        """Yield each evaluator with its slice of `weights`."""
        return zip(
            self.evaluators,
            make_consecutive_slices(evaluator.size for evaluator in self.evaluators),
        )

    def with_weights(self, weights: np.ndarray) -> Density:
        """Return a shallow copy with other `weights`."""
        other = copy(self)
        other.weights = np.asarray(weights, dtype=np.float64).reshape(self.weights.shape)
        return other

    def expand_to_elements(self, row_values: dict[str, np.ndarray]) -> np.ndarray:
        """Repeat each term's `row_values` over the elements of its rows. Other terms get -1."""
        result = np.full(self.weights.size, -1)
        for name, values in row_values.items():
            result[self.term_slices[name]] = np.repeat(values, prod(self.rows[name].shape[1:]))
        return result

    def compute_log_reference(self, points: np.ndarray, *, gradient: bool = False) -> np.ndarray:
        """Return the reference's log density in the first column, and its gradient after it."""
        geometry = self.geometry
        inside = ~((points < geometry.lower) | (points > geometry.upper)).any(axis=1)
        result = np.zeros((len(points), 1 + gradient * self.size))
        result[:, 0] = -np.inf
        result[inside] = -self.prior_evaluator.compute_totals(
            points[inside], np.ones(1), gradient=gradient
        )
        return result

    def compute_total_loss(
        self, points: np.ndarray, weights: np.ndarray | None = None, *, gradient: bool = False
    ) -> np.ndarray:
        """Return Σ w·ℓ in the first column, and its gradient after it.

        `weights` may have a row for each point.
        """
        weights = np.atleast_2d(self.weights if weights is None else weights)
        result = np.zeros((len(points), 1 + gradient * self.size))
        for evaluator, term_slice in self.iter_evaluators():
            totals = evaluator.compute_totals(points, weights[:, term_slice], gradient=gradient)
            with np.errstate(invalid="ignore", over="ignore"):
                result += totals
        return result

    def evaluate(
        self, points: np.ndarray, alpha: float = 1.0, *, gradient: bool = True
    ) -> Evaluation:
        """Evaluate at each row of `points`, with every weight multiplied by `alpha`.

        ``loss`` is Σ w·ℓ, without `alpha`. It is infinite where the reference has no mass, and is
        not computed there. Where the density is undefined, ``logp`` is NaN.
        """
        reference = self.compute_log_reference(points, gradient=gradient)
        inside = reference[:, 0] > -np.inf
        loss = np.zeros_like(reference)
        loss[inside] = self.compute_total_loss(points[inside], gradient=gradient)
        with np.errstate(invalid="ignore", over="ignore"):
            total = reference - alpha * loss if alpha else reference.copy()
        return Evaluation(
            total[:, 0], reference[:, 0], np.where(inside, loss[:, 0], np.inf), total[:, 1:]
        )

    def compute_losses(self, points: np.ndarray, elements: np.ndarray | None = None) -> np.ndarray:
        """Return the unweighted loss of some elements, or of all, with a row for each point."""
        elements = np.arange(self.weights.size) if elements is None else elements
        results = [
            (
                selected,
                evaluator.compute_losses(
                    points, elements[selected] - term_slice.start, self.weights[term_slice]
                ),
            )
            for evaluator, term_slice in self.iter_evaluators()
            if (selected := (elements >= term_slice.start) & (elements < term_slice.stop)).any()
        ]
        if len(results) == 1:
            return results[0][1].T
        result = np.empty((len(elements), len(points)))
        for selected, losses in results:
            result[selected] = losses
        return result.T

    def project_losses(self, points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Return each element's weighted losses times a matrix that has a row for each point."""
        results = [
            evaluator.project_losses(points, matrix, self.weights[term_slice])
            for evaluator, term_slice in self.iter_evaluators()
        ]
        return results[0] if len(results) == 1 else np.concatenate(results)

    def map_loss_blocks(
        self,
        points: np.ndarray,
        function: Callable[[np.ndarray, np.ndarray], np.ndarray],
        units: np.ndarray | None = None,
        report: Callable[[float], None] = lambda _: None,
    ) -> np.ndarray:
        """Apply `function` to the losses at all `points`, one block of elements at a time.

        `function` takes some elements and their losses, and returns a row for each element. The
        elements of one of the `units` come together, and those whose unit is -1 are left as NaN.
        """
        units = np.arange(self.weights.size) if units is None else units
        order = np.argsort(units, kind="stable")[(units < 0).sum() :]
        # An indivisible term is recomputed in full for each block, so its blocks are large.
        is_divisible = all(
            evaluator.is_divisible or evaluator.size < len(points) for evaluator in self.evaluators
        )
        unit_starts = np.flatnonzero(np.diff(units[order], prepend=-1))
        step = max(1, (SMALL_BLOCK if is_divisible else LARGE_BLOCK) // len(points))
        blocks = np.split(order, unit_starts[np.flatnonzero(np.diff(unit_starts // step)) + 1])
        finished = count(1)

        def process_block(elements: np.ndarray) -> np.ndarray:
            values = function(elements, self.compute_losses(points, elements).T)
            report(next(finished) / len(blocks))
            return values

        results = map_parallel(process_block, blocks)
        output = np.full((len(units), *results[0].shape[1:]), np.nan)
        for elements, values in zip(blocks, results):
            output[elements] = values
        return output


def make_consecutive_slices(sizes: Iterable[int]) -> list[slice]:
    """Return the slices of vectors of the given `sizes` within their concatenation."""
    edges = np.cumsum([0, *sizes]).tolist()
    return list(map(slice, edges, edges[1:]))


def _restore_original(rows: Rows) -> Rows:
    return replace(rows, loss=rows.original, arrays={})


def trace_prior_factors(space: Space) -> dict[str, Rows]:
    prior = space.prior
    graphs = {name: build_log_density(rv, prior.variables) for rv, name in prior.names.items()}
    graphs |= prior.factors | prior.unclassified
    return {
        name: Rows.from_trace(*trace_density(prior, name, graph, space.initial_values))
        for name, graph in zip(
            graphs, prior.substitute_observations([to_plain_tensor(g) for g in graphs.values()])
        )
    }


def build_negative_log_reference(space: Space, factors: dict[str, Rows]) -> Rows:
    totals = space.substitute_blocks([factor.loss.sum() for factor in factors.values()])
    width = max((factor.width for factor in factors.values()), default=1)
    return Rows((), -pt.add(space.jacobian, *totals), {}, width)
