"""The log density that the samplers see, and its comparison with PyMC's."""

import numpy as np
from pytensor.compile import Mode

from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure

# With almost no rewrites, PyMC evaluates the graph as written, and compiles it quickly.
UNOPTIMIZED_MODE = Mode(linker="py", optimizer="minimum_compile")


def get_value_names(model):
    return {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs}


def evaluate_density(model, points):
    """Return the evaluator's log densities, and its gradients in the order of `model.free_RVs`."""
    density = Density(read_measure(model, unclassified=True))
    slices, names = density.space.slices, get_value_names(model)
    flat = np.full((len(points), max(span.stop for span in slices.values())), np.nan)
    for row, point in zip(flat, points):
        for name, value_name in names.items():
            row[slices[name]] = np.ravel(point[value_name])
    result = density.evaluate(flat)
    return result.logp, np.hstack([result.gradient[:, slices[name]] for name in names])


def draw_points_near_start(model, count=2):
    rng = np.random.default_rng(0)
    start = model.initial_point(0)
    return [
        {name: value + 0.3 * rng.normal(size=value.shape) for name, value in start.items()}
        for _ in range(count)
    ]


def compute_pymc_logps(model, points):
    # The factors are added here, since PyTensor's interpreter cannot add more than 32.
    function = model.compile_logp(sum=False, mode=UNOPTIMIZED_MODE)
    return [sum(np.sum(factor) for factor in function(point)) for point in points]


def assert_logps(model, points, expected_logps, *, evaluator=True):
    """Require the log densities `expected_logps`, both of PyMC and of the evaluator."""
    assert np.isfinite(expected_logps).all()
    tolerances = {"rtol": 1e-8, "atol": 1e-8}
    np.testing.assert_allclose(
        compute_pymc_logps(model, points), expected_logps, **tolerances, err_msg="PyMC"
    )
    if evaluator:
        actual, _ = evaluate_density(model, points)
        np.testing.assert_allclose(actual, expected_logps, **tolerances, err_msg="evaluator")


def assert_equals_model(model, expected, *, evaluator=True):
    """Require the variables and the log density of a model that was built by hand."""
    assert get_value_names(model) == get_value_names(expected)
    points = draw_points_near_start(expected)
    assert_logps(model, points, compute_pymc_logps(expected, points), evaluator=evaluator)


def assert_evaluator_matches_pymc(model):
    """Require PyMC's log density and gradient of the evaluator."""
    points = draw_points_near_start(model)
    gradient = model.compile_dlogp(mode=UNOPTIMIZED_MODE)
    expected = compute_pymc_logps(model, points), [gradient(point) for point in points]
    for actual, reference in zip(evaluate_density(model, points), expected):
        assert np.isfinite(reference).all()
        np.testing.assert_allclose(actual, reference, rtol=1e-6, atol=1e-8)
