"""Detecting discontinuities, which make a density's gradient useless for sampling.

The graph shows where there can be one. A step such as that of ``switch(r > 0, r, 0)`` need not be a
jump, so the loss is compared on the two sides of the step's threshold.
"""

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.reference import draw_dispersed_points
from pymc_gibbs.density.subsampling import MAX_SEARCH_ROWS, subsample_density
from pymc_gibbs.density.term_evaluator import TermEvaluator
from pymc_gibbs.evaluator.nodes import needs_compiling
from pymc_gibbs.evaluator.tracing import evaluate_trace
from pymc_gibbs.graph.lowering import lower_graphs
from pymc_gibbs.graph.steps import list_steps
from pymc_gibbs.graph.traversal import collect_value_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.rows import Rows
from pymc_gibbs.numerics.jumps import bracket_changes

# Thresholds are sought between this many points, and each step is measured at this many of them.
SEARCH_POINTS, THRESHOLDS_PER_STEP = 32, 4
# A smaller jump, in nats and as a fraction of the loss, is the seam between two approximations.
MIN_JUMP = 1e-3
# Gradient-free moves cost about the square of the dimension. Past this, NUTS mixes better.
MAX_GRADIENT_FREE_SIZE = 64


def detect_discontinuities(density: Density) -> tuple[bool, bool]:
    """Return whether `density` is discontinuous, and whether its reference is.

    An Op without a derivative counts as a discontinuity. The reference can be discontinuous
    through its factors, which may be the loss of earlier data.
    """
    if density.discontinuities is None:
        rng = np.random.default_rng(0)
        is_searched = density.size <= MAX_GRADIENT_FREE_SIZE or not density.differentiable
        in_reference = (
            is_searched
            and bool(density.measure.factors)
            and _has_jumps(density.prior_evaluator, rng)
        )
        evaluators = subsample_density(density, MAX_SEARCH_ROWS, rng).evaluators
        anywhere = is_searched and (
            in_reference
            or not density.differentiable
            or any(_has_jumps(e, rng) for e in evaluators)
        )
        density.discontinuities = anywhere, in_reference
    return density.discontinuities


def has_discontinuities(density: Density) -> bool:
    """Return whether `density` has no gradient, or jumps that its gradient does not show."""
    return detect_discontinuities(density)[0]


def _has_jumps(evaluator: TermEvaluator, rng: np.random.Generator) -> bool:
    if not evaluator.size:
        return False
    space = evaluator.space
    [loss] = lower_graphs([evaluator.source.loss], expand_all=True)
    steps = list_steps(loss, set(space.blocks.values()))
    continuous = {block for block in evaluator.loss_graph.blocks if block.dtype.startswith("float")}
    if any(continuous & collect_value_ancestors(v) for v in evaluator.loss_graph.size_inputs):
        return True
    if continuous & collect_value_ancestors(evaluator.loss_graph.loss) and _is_piecewise_constant(
        evaluator
    ):
        return True
    if not steps:
        return False
    # The threshold of a step inside an inner graph cannot be located from outside.
    if any(needs_compiling(step.owner) for step in steps):
        return True
    points = draw_dispersed_points(space, SEARCH_POINTS, rng)
    ends = np.where(space.geometry.discrete, points, np.roll(points, 1, axis=0))
    return any(_is_jump(evaluator, step, points, ends, rng) for step in steps)


def _is_jump(
    evaluator: TermEvaluator,
    step: Tensor,
    starts: np.ndarray,
    ends: np.ndarray,
    rng: np.random.Generator,
) -> bool:
    """Return whether the loss changes across a threshold of `step` by more than beside it."""
    [graph] = evaluator.bind_data([step.astype("float64").ravel()])
    shape = evaluate_trace([graph], evaluator.space.origin_blocks).get_shape(graph)
    indicator = TermEvaluator(Rows(shape, graph, {}, evaluator.width), evaluator.space, 0)

    def evaluate_step(points: np.ndarray) -> np.ndarray:
        return indicator.compute_losses(points).T

    is_crossed = (np.abs(evaluate_step(ends) - evaluate_step(starts)) > 0).any(axis=1)
    crossing = np.flatnonzero(is_crossed)[:THRESHOLDS_PER_STEP]
    if not len(crossing):
        return False
    left, right = bracket_changes(evaluate_step, starts[crossing], ends[crossing], rng)
    stencil = np.concatenate([2 * left - right, left, right, 2 * right - left])
    losses = evaluator.compute_losses(stencil, weights=np.ones(evaluator.size)).reshape(
        -1, 4, len(left)
    )
    with np.errstate(invalid="ignore"):
        changes, size = np.abs(np.diff(losses, axis=1)), np.abs(losses[:, 1])
        allowed = 4 * (changes[:, 0] + changes[:, 2]) + MIN_JUMP * np.minimum(size, 1) + 1e-9 * size
        return bool((np.isfinite(changes[:, 1]) & (changes[:, 1] > allowed)).any())


def _is_piecewise_constant(evaluator: TermEvaluator) -> bool:
    """Return whether the gradient's graph reads no continuous parameter, and is zero.

    A search can miss the thresholds, which may occupy a small part of a wide prior.
    """
    loss_graph, origin = evaluator.loss_graph, evaluator.space.origin[None]
    if evaluator.compute_totals(origin, np.ones(evaluator.size), gradient=True)[0, 1:].any():
        return False
    continuous = {block for block in loss_graph.blocks if block.dtype.startswith("float")}
    return continuous.isdisjoint(collect_value_ancestors(loss_graph.build_outputs("gradient")[1]))
