"""Which coordinates each element of a density's losses reads."""

from functools import reduce

import numpy as np
from pytensor.graph.traversal import toposort
from scipy import sparse

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.term_evaluator import TermEvaluator
from pymc_gibbs.evaluator.tracing import evaluate_trace
from pymc_gibbs.graph.dependencies import Dependency, trace_dependencies
from pymc_gibbs.graph.lowering import lower_graphs
from pymc_gibbs.graph.trace import Trace
from pymc_gibbs.losses.inputs import Tensor


def find_dependencies(density: Density, mask: np.ndarray, *, by_row: bool = False) -> Dependency:
    """Return the coordinates in `mask` that each element of `density.weights` depends on.

    Every element of a joint loss reads all that the loss reads. With `by_row`, it reads only what
    enters the loss through its own row.
    """
    space, start = density.space, 0
    identity, seeds = sparse.diags_array(mask * 1.0, format="csr").astype(bool), {}
    identity.eliminate_zeros()
    for block, value in space.origin_blocks.items():
        span, start = slice(start, start + value.size), start + value.size
        if mask[span].any():
            seeds[block] = Dependency.from_matrix(identity[span], value.shape)
    empty = Dependency(np.zeros(0, int), sparse.csr_array((1, density.size), dtype=bool))
    terms = [
        _trace_term(evaluator, seeds, by_row) or empty.with_ids(np.zeros(evaluator.size, int))
        for evaluator in density.evaluators
    ]
    offsets = np.cumsum([1, *(term.sets.shape[0] for term in terms)])
    ids = np.concatenate(
        [empty.ids, *(t.ids.ravel() + offset for t, offset in zip(terms, offsets))]
    )
    sets = sparse.vstack([term.sets for term in (empty, *terms)], format="csr")
    return Dependency(ids * (density.weights != 0), sets)


def _trace_term(
    evaluator: TermEvaluator, seeds: dict[Tensor, Dependency], by_row: bool
) -> Dependency | None:
    source = evaluator.source
    [loss] = lower_graphs([source.loss], expand_all=True)
    data = dict(zip(source.arrays, evaluator.arrays))
    if source.joint is not None:
        data[source.joint] = np.ones(evaluator.size)
    trace = evaluate_trace([loss], evaluator.space.origin_blocks, data)
    row_variables = set(source.arrays)
    for node in toposort([loss]):
        if not row_variables.isdisjoint(node.inputs):
            row_variables.update(
                v for v in node.outputs if trace.get_shape(v)[:1] == evaluator.shape[:1]
            )
    known = trace_dependencies([loss], trace, seeds, row_variables)
    if loss not in known:
        return None
    result = known[loss]
    if source.joint is not None and by_row:
        result = _trace_joint_rows(loss, trace, known, seeds, evaluator.size)
    return result.with_ids(np.broadcast_to(result.ids, evaluator.shape))


def _trace_joint_rows(
    loss: Tensor,
    trace: Trace,
    known: dict[Tensor, Dependency],
    seeds: dict[Tensor, Dependency],
    row_count: int,
) -> Dependency:
    """Follow the parameters to the first arrays that have a row for each of a joint loss's rows."""
    nothing = known[loss].with_ids(np.zeros((), int))
    rows, downstream = [], set[Tensor]()
    candidates = [*seeds, *(v for node in toposort([loss]) for v in node.outputs)]
    for variable in filter(known.__contains__, candidates):
        if variable.owner is not None and not downstream.isdisjoint(variable.owner.inputs):
            downstream.add(variable)
        elif known[variable].ids.shape[:1] == (row_count,):
            downstream.add(variable)
            rows.append(variable)
    # Whatever reaches the loss by another path, all the rows read.
    blocked = {v: nothing.with_ids(np.zeros(known[v].ids.shape, int)) for v in rows}
    others = trace_dependencies([loss], trace, seeds | blocked).get(loss, nothing)
    merged = (known[v].reduce_axes(range(1, v.ndim)) for v in rows)
    return reduce(Dependency.union, (d.with_ids(d.ids.ravel()) for d in merged), others)
