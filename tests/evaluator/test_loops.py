"""Fused loops, against NumPy and SciPy."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import toposort
from scipy import special

from pymc_gibbs.evaluator.loops import Loop, fuse_loops, make_loop_step
from pymc_gibbs.evaluator.program import Program

MAGNITUDES = np.array([0, 1e-310, 1e-300, 1e-17, 1e-8, 0.3, 1, 2.5, 40, 700, 709.7, 750, 1e300])
EXTREME_VALUES = np.r_[MAGNITUDES, -MAGNITUDES, np.inf, -np.inf, np.nan]


def list_loops(outputs):
    """Return the loops of a graph in which every variable differs between points."""
    nodes = list(toposort(outputs))
    varying = {output for node in nodes for output in node.outputs}
    return [step for step in fuse_loops(nodes, varying, set(outputs)) if isinstance(step, Loop)]


def run_single_loop(outputs, batches):
    """Evaluate `outputs`, which must fuse into one loop. `batches` maps each input to its batch."""
    [loop] = list_loops(outputs)
    results = make_loop_step(loop)(*(batches[variable] for variable in loop.inputs))
    by_output = dict(zip(loop.outputs, results if len(loop.outputs) > 1 else [results]))
    return [by_output[output] for output in outputs]


UNARY_FUNCTIONS = {
    "exp": (pt.exp, np.exp),
    "log": (pt.log, np.log),
    "log1p": (pt.log1p, np.log1p),
    "softplus": (pt.softplus, lambda x: np.logaddexp(0, x)),
    "sigmoid": (pt.sigmoid, special.expit),
    "tanh": (pt.tanh, np.tanh),
}


@pytest.mark.parametrize("name", UNARY_FUNCTIONS)
def test_simd_functions_keep_their_accuracy_inside_a_loop(name):
    """A loop may reorder sums, which must not undo the functions' rounding corrections."""
    build_graph, compute_expected = UNARY_FUNCTIONS[name]
    magnitudes = 10 ** np.random.default_rng(0).uniform(-20, 2.8, 500)
    # The extreme values come first and last, to run in the vectorized body and in its remainder.
    values, x = np.r_[EXTREME_VALUES, magnitudes, -magnitudes, EXTREME_VALUES], pt.dvector()
    [actual] = run_single_loop([build_graph(x)], {x: values[None]})
    with np.errstate(all="ignore"):
        expected = compute_expected(values)
    np.testing.assert_allclose(actual[0], expected, rtol=2e-15, atol=1e-320)


# `xp` is NumPy or PyTensor.
BINARY_FUNCTIONS = {
    "arithmetic": lambda xp, x, y: [x + y, x - y, x * y, x / y],
    "comparisons": lambda xp, x, y: [x < y, x >= y, (x <= y) & ~(x > y), xp.isnan(x) | xp.isinf(y)],
    "selection": lambda xp, x, y: [xp.maximum(x, y), xp.minimum(x, y), xp.where(x > y, -x, y)],
    "signs": lambda xp, x, y: [xp.sign(x) * abs(y), xp.sqrt(x) * xp.sign(y)],
}


@pytest.mark.parametrize("name", BINARY_FUNCTIONS)
def test_a_loop_propagates_infinities_and_nan_as_numpy_does(name):
    x, y = pt.dvector(), pt.dvector()
    x_values, y_values = (grid.reshape(1, -1) for grid in np.meshgrid(*[EXTREME_VALUES] * 2))
    results = run_single_loop(BINARY_FUNCTIONS[name](pt, x, y), {x: x_values, y: y_values})
    with np.errstate(all="ignore"):
        expected_results = BINARY_FUNCTIONS[name](np, x_values, y_values)
    for actual, expected in zip(results, expected_results, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_loop_stores_only_the_outputs_that_are_needed():
    x = pt.dvector()
    exponential = pt.exp(x)
    total = pt.log1p(exponential * x).sum()
    [loop] = list_loops([total])
    assert (loop.inputs, loop.outputs) == ([x], [total])
    [loop] = list_loops([total, exponential])
    assert loop.outputs == [exponential, total]


def test_arrays_of_unrelated_lengths_get_separate_loops():
    assert len(list_loops([pt.exp(pt.dvector()), pt.exp(pt.dvector())])) == 2


@pytest.mark.parametrize("x", [pt.fvector(), pt.dvector(shape=(3,))], ids=["float32", "static"])
def test_float32_and_static_shapes_are_not_fused(x):
    assert list_loops([pt.exp(x)]) == []


@pytest.mark.parametrize("row_count", [0, 1, 37])
def test_a_program_of_loops_broadcasts_points_rows_and_columns(row_count):
    """The loss needs the sum of an earlier loop, and mixes floats, integers and booleans."""

    def compute_outputs(xp, coefficients, x, counts):
        weights = xp.exp(coefficients[0] * x)
        score = (weights / weights.sum())[:, None] * coefficients
        loss = xp.where((counts > 1)[:, None], score**2, counts[:, None] * xp.log1p(abs(score)))
        return [loss, loss.sum(), loss.sum(axis=1)]

    rng = np.random.default_rng(0)
    points = rng.normal(size=(4, 3))
    data = rng.normal(size=row_count), rng.poisson(2, row_count)
    inputs = [pt.dvector(shape=(3,)), pt.dvector(), pt.lvector()]
    outputs = compute_outputs(pt, *inputs)
    assert len(list_loops(outputs)) > 1
    program = Program(inputs, outputs, varying=inputs[:1], loops=True)
    results = program(points, *(column[None] for column in data))
    expected_results = zip(*(compute_outputs(np, point, *data) for point in points))
    for actual, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(actual, np.array(expected), rtol=1e-13, strict=True)
