"""A term's rows: whether they are separate, and its loss as a function of any number of them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.simulator import SimulatorRV
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.op import RandomVariable

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.program import lower_onto_symbols
from pymc_gibbs.evaluator.tracing import evaluate_trace
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.rows import RowPaths
from pymc_gibbs.graph.trace import Trace
from pymc_gibbs.graph.traversal import (
    collect_value_ancestors,
    compute_signature,
    get_inputs,
    get_op,
    is_data,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.markers import apply_weight, find_joint_totals
from pymc_gibbs.measure.measure import Measure

type Point = Mapping[Tensor, np.ndarray]  # A value for each of a measure's symbols.


@contextmanager
def explain_data_errors(name: str) -> Iterator[None]:
    """Turn an error from the first evaluation of `name` into a `GibbsError` that names it."""
    try:
        yield
    except IndexError as error:
        raise GibbsError(
            f"An index in {name!r} is out of range: {str(error).splitlines()[0]}. Count groups "
            "from 0."
        ) from error
    except GibbsError:
        raise
    except (AssertionError, TypeError, ValueError) as error:
        raise GibbsError(
            f"The data of {name!r} do not fit together. Set all that share their rows to the same "
            f"length. {(str(error) or 'A check failed.').splitlines()[0]}"
        ) from error


def trace_graph(measure: Measure, name: str, graph: Tensor, point: Point) -> tuple[Tensor, Trace]:
    """Lower `graph` onto the measure's symbols, and evaluate it once, which checks its indices."""
    with explain_data_errors(name):
        [plain] = lower_onto_symbols([graph], measure.symbols, check_bounds=measure.check_bounds)
        return plain, evaluate_trace([plain], point)


def trace_density(measure: Measure, name: str, graph: Tensor, point: Point) -> tuple[Tensor, Trace]:
    """Trace a log density or a loss, and reject one that contains a draw, as PyMC does."""
    plain, trace = trace_graph(measure, name, graph, point)
    ops = map(get_op, collect_value_ancestors(plain))
    if any(isinstance(op, RandomVariable) and not isinstance(op, SimulatorRV) for op in ops):
        raise GibbsError(
            f"The density of {name!r} is random: it holds a .dist() that is no variable of this "
            "model. Declare that variable in the model, with a name."
        )
    return plain, trace


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a term, which lie on the first axis of its loss.

    Attributes
    ----------
    loss : tensor
        The pointwise loss, on the measure's symbols and the keys of `arrays`.
    arrays : dict
        If any set of rows can be computed alone, their data. Otherwise it is empty.
    width : int
        The size of the largest intermediate array of the loss at one point.
    coupling : str or None
        An operation through which the rows depend on each other.
    coupling_reason : str or None
        Why the rows may not be the independent units, although they are computed separately.
    data : list of ndarray
        The arrays that the rows come from.
    joint : tensor or None
        For a joint loss, the input that takes the rows' weights. `loss` is then the weighted total.
        It is proportional to a common factor of the weights, so that the weights times its
        derivatives in them add up to it. Those derivatives replace the pointwise losses.
    mixing : str or None
        An operation that computes data from several rows, as centring does.
    original : tensor or None
        `loss` as the model states it, before any data are folded or any rows are generalized.
    """

    shape: tuple[int, ...]
    loss: Tensor
    arrays: dict[Tensor, np.ndarray]
    width: int
    coupling: str | None = None
    coupling_reason: str | None = None
    data: Sequence[np.ndarray] = ()
    joint: Tensor | None = None
    mixing: str | None = None
    original: Tensor | None = None

    @classmethod
    def from_trace(cls, graph: Tensor, trace: Trace) -> Rows:
        """Wrap a traced graph as one indivisible block, without row analysis."""
        sizes = [
            np.size(value)
            for variable, value in trace.values.items()
            if variable not in trace.fixed
        ]
        shape = trace.get_shape(graph)
        [loss] = trace.fold_constants([graph])
        return cls(shape, loss, {}, max([1, prod(shape), *sizes]), original=graph)

    @classmethod
    def from_term(cls, measure: Measure, name: str, point: Point) -> Rows:
        """Analyze a term at a point of the support."""
        term = measure.terms[name]
        if term.joint:
            return cls._from_joint_term(measure, name, point)
        with explain_data_errors(name):
            loss, trace = trace_density(measure, name, measure.build_loss(term), point)
        rows = cls.from_trace(loss, trace)
        if loss in trace.unsized:
            rows = replace(rows, loss=require_shape(name, rows.loss, rows.shape))
        if not rows.shape or not prod(rows.shape):
            return rows
        paths = RowPaths.from_output(loss, trace)
        outcomes = set(list_ancestors([term.observations])) if term.observed else None
        graph, arrays = paths.generalize_rows(loss) if paths.is_divisible else (rows.loss, {})
        data = [trace.values[start] for start in paths.sources if is_data(start)]
        coupling_reason = _find_coupling_reason(
            loss, paths, outcomes, len(set(measure.dims.get(name, ())) - {None}) > 1
        )
        return cls(
            rows.shape,
            graph,
            arrays,
            rows.width,
            paths.coupling,
            coupling_reason,
            data,
            mixing=paths.mixing,
            original=loss,
        )

    @classmethod
    def _from_joint_term(cls, measure: Measure, name: str, point: Point) -> Rows:
        term, counts = measure.terms[name], measure.counts[name]
        weights = pt.dvector()
        rate = weights.sum() / counts.sum()
        multiples = pt.specify_shape(weights / pt.switch(pt.eq(rate, 0), 1, rate), counts.shape)
        replacements = {
            joint.owner.inputs[1]: multiples for joint in find_joint_totals(term.source)
        }
        [total] = substitute([term.source], {v: v for v in measure.variables} | replacements)
        [total] = measure.substitute_observations([apply_weight(total, rate)])
        loss, trace = trace_graph(measure, name, total, {**point, weights: counts})
        data = [trace.values[v] for v in list_ancestors([loss]) if is_data(v)]
        data = [array for array in data if array.shape[:1] == counts.shape]
        rows = cls.from_trace(loss, trace)
        return replace(rows, shape=counts.shape, coupling="a joint loss", data=data, joint=weights)


def require_shape(name: str, graph: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Make `graph` raise at a point where it does not have `shape`."""
    check = CheckAndRaise(
        GibbsError,
        f"The length of {name!r} depends on a parameter. Reduce it to one number, with .sum().",
    )
    return check(graph, pt.eq(graph.shape, shape).all())


def _find_coupling_reason(
    loss: Tensor, paths: RowPaths, outcomes: Collection[Tensor] | None, has_dims: bool
) -> str | None:
    """Detect pairs and lags. A likelihood, which has `outcomes`, may share its predictors."""
    for array, operation in paths.shared:
        if outcomes is None or array in outcomes:
            return f"one row reads another's data through {operation}, as with lags or pairs"
    trace = paths.trace
    for axis, length in enumerate(
        trace.get_shape(loss) if outcomes is None and not has_dims else ()
    ):
        if not axis or length == 1:
            continue
        columns = RowPaths.from_output(loss, trace, axis)
        data = trace.fixed.intersection(columns.axes)
        predicted = any(
            variable not in paths.axes
            and variable not in data
            and not data.isdisjoint(get_inputs(variable))
            for variable in columns.dependencies
        )
        if length == paths.row_count or (predicted and data.isdisjoint(paths.axes)):
            return f"its shape {trace.get_shape(loss)} may run over pairs of rows"
    return None


def group_equal_losses(
    rows: Mapping[str, Rows], identities: Mapping[Tensor, Hashable]
) -> list[list[str]]:
    """Group the terms whose losses are one function of their rows' data.

    The symbols in `identities` count as what they map to.
    """
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, term_rows in rows.items():
        names = {symbol: (index, symbol.type) for index, symbol in enumerate(term_rows.arrays)}
        used = {v: identities[v] for v in list_ancestors([term_rows.loss]) if v in identities}
        groups[
            compute_signature([term_rows.loss], names | used) if term_rows.arrays else name
        ].append(name)
    return list(groups.values())


def concatenate_rows(members: Sequence[Rows]) -> Rows:
    """Concatenate the rows of terms from one group of `group_equal_losses`."""
    first = members[0]
    if len(members) == 1:
        return first
    columns = zip(*(member.arrays.values() for member in members))
    arrays = {symbol: np.concatenate(column) for symbol, column in zip(first.arrays, columns)}
    count, width = (
        sum(term_rows.shape[0] for term_rows in members),
        sum(term_rows.width for term_rows in members),
    )
    return replace(first, shape=(count, *first.shape[1:]), arrays=arrays, width=width)
