"""The values of a measure's Deterministics at many points."""

from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.traversal import toposort

from pymc_gibbs.density.density import SMALL_BLOCK, Density
from pymc_gibbs.density.term_evaluator import TermEvaluator
from pymc_gibbs.evaluator.nodes import needs_compiling
from pymc_gibbs.evaluator.program import Program
from pymc_gibbs.graph.lowering import lower_graphs, stabilize_graphs
from pymc_gibbs.graph.shapes import ShapeAnalysis
from pymc_gibbs.losses.inputs import to_plain_tensor
from pymc_gibbs.measure.rows import Rows, require_shape, trace_graph

# Stabilizing takes milliseconds, and changes nothing in a graph without one of these.
_STABILIZED = ps.Log, ps.Log1p, ps.Exp, ps.Expm1, ps.Sigmoid, ps.Softplus, ps.Erf, ps.Erfc


def compute_deterministics(
    density: Density, points: np.ndarray, names: list[str]
) -> dict[str, np.ndarray]:
    """Return the value of some Deterministics, for each row of `points`."""
    return {name: _compute_deterministic(density, points, name) for name in names}


def _compute_deterministic(density: Density, points: np.ndarray, name: str) -> np.ndarray:
    measure, space = density.measure, density.space
    [graph] = measure.substitute_observations([to_plain_tensor(measure.deterministics[name])])
    graph, trace = trace_graph(measure, name, graph, space.initial_values)
    rows = Rows.from_trace(graph, trace)
    folded = require_shape(name, rows.loss, rows.shape) if graph in trace.unsized else rows.loss
    [graph] = space.substitute_blocks([folded])
    blocks, nodes = (
        list(space.blocks.values()),
        list(toposort(lower_graphs([graph], expand_all=True))),
    )
    is_resized = bool(trace.unsized and ShapeAnalysis.from_graphs([graph], blocks).resizing)
    if density.is_fallback or is_resized or any(map(needs_compiling, nodes)):
        evaluator = TermEvaluator(
            replace(rows, loss=graph), space, 0, is_fallback=density.is_fallback
        )
        flat = evaluator.compute_losses(points).T.astype(graph.dtype)
        return flat.reshape(len(points), *rows.shape)
    if any(isinstance(getattr(node.op, "scalar_op", None), _STABILIZED) for node in nodes):
        [graph] = stabilize_graphs([graph])
    program, step = Program(blocks, [graph]), SMALL_BLOCK // rows.width + 1
    values = np.empty((len(points), *rows.shape), graph.dtype)
    for start in range(0, len(points), step):
        [values[start : start + step]] = program(*space.split_blocks(points[start : start + step]))
    return values
