"""The batched optimizers, against closed forms and SciPy."""

import numpy as np
import pytest
from scipy import optimize, special

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.optimize import maximize, maximize_without_gradient
from tests.support import SEED


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


def make_unit_metric(size):
    return Gaussian(np.zeros(size), np.ones(size))


def run_lbfgs(density, starts, *, continuous=None, metric=None, steps=500):
    continuous = np.ones(starts.shape[1], bool) if continuous is None else continuous
    metric = metric or make_unit_metric(continuous.sum())
    return maximize(density, starts, continuous, metric, steps=steps, tolerance=1e-14)


def make_quadratic(means, precision):
    """Return Gaussian log densities with a maximum of 0, at `means[i]` for problem i."""

    def evaluate_quadratic(points, problem_indices):
        residuals = points - means[problem_indices]
        return -(residuals @ precision * residuals).sum(axis=1) / 2, -residuals @ precision

    return evaluate_quadratic


def test_each_problem_converges_to_its_maximizer(rng):
    means, factor = rng.normal(0, 5, (20, 6)), np.random.default_rng(0).normal(size=(6, 6))
    starts = np.zeros((20, 6))
    points, values = run_lbfgs(make_quadratic(means, factor @ factor.T + np.eye(6)), starts)
    np.testing.assert_allclose(points, means, atol=1e-5)
    np.testing.assert_allclose(values, 0, atol=1e-10)
    assert not starts.any()


def test_the_metric_removes_ill_conditioning(rng):
    sds = np.geomspace(1e-6, 1e6, 5)
    means = sds * rng.normal(size=(8, 5))
    density, metric = make_quadratic(means, np.diag(sds**-2)), Gaussian(np.zeros(5), sds)
    points, _ = run_lbfgs(density, np.zeros((8, 5)), metric=metric, steps=5)
    np.testing.assert_allclose((points - means) / sds, 0, atol=1e-8)


def test_the_rosenbrock_function(rng):
    def evaluate_rosenbrock(points, _):
        return -optimize.rosen(points.T), -optimize.rosen_der(points.T).T

    points, _ = run_lbfgs(evaluate_rosenbrock, rng.uniform(-2, 2, (20, 2)))
    np.testing.assert_allclose(points, 1, atol=1e-5)


def test_logistic_regression_matches_scipy(rng):
    data_rng = np.random.default_rng(0)
    x = data_rng.normal(size=(200, 15))
    y = data_rng.random(200) < special.expit(x[:, 0])

    def evaluate_likelihood(points, _=None):
        scores = points @ x.T
        return (y * scores - np.logaddexp(0, scores)).sum(axis=-1), (y - special.expit(scores)) @ x

    expected = optimize.root(lambda point: evaluate_likelihood(point)[1], np.zeros(15), tol=1e-12).x
    points, values = run_lbfgs(evaluate_likelihood, rng.normal(0, 3, (10, 15)))
    np.testing.assert_allclose(points - expected, 0, atol=1e-5)
    np.testing.assert_allclose(values, evaluate_likelihood(expected)[0], rtol=1e-11)


def test_discrete_coordinates_are_fixed():
    """Given the second coordinate k, the maximizer of the first is -k/2."""
    density = make_quadratic(np.zeros((3, 2)), np.array([[2.0, 1], [1, 2]]))
    starts = np.array([[5.0, 1], [5, 2], [5, -3]])
    points, _ = run_lbfgs(density, starts, continuous=np.array([True, False]))
    np.testing.assert_array_equal(points[:, 1], starts[:, 1])
    np.testing.assert_allclose(points[:, 0], -starts[:, 1] / 2, atol=1e-6)


def test_steps_outside_the_support_are_rejected():
    """The Gamma(3, 100) log density has its mode at 0.02, and is NaN below 0."""

    def evaluate_gamma(points, _):
        return (2 * np.log(points) - 100 * points)[:, 0], 2 / points - 100

    points, values = run_lbfgs(evaluate_gamma, np.array([[1e-4], [0.5], [30], [-1]]))
    np.testing.assert_allclose(points[:3], 0.02, rtol=1e-5)
    assert (points[3, 0], values[3]) == (-1, -np.inf)


def test_the_evolution_strategy_finds_a_nondifferentiable_maximum(rng):
    """The sum of absolute deviations is minimal at the median. The last coordinate is discrete."""
    y = np.random.default_rng(0).normal([3, -2], 1, (11, 2))

    def compute_log_density(points):
        return -np.abs(points[:, None, :2] - y).sum(axis=(1, 2)) - points[:, 2] ** 2

    starts = np.column_stack([rng.normal(size=(6, 2)), np.arange(6)])
    continuous = np.array([True, True, False])
    points, values = maximize_without_gradient(
        compute_log_density, starts, continuous, make_unit_metric(2), rng, steps=300
    )
    np.testing.assert_allclose(points[:, :2] - np.median(y, axis=0), 0, atol=1e-6)
    np.testing.assert_array_equal(points[:, 2], np.arange(6))
    np.testing.assert_allclose(values, compute_log_density(points))


def test_the_evolution_strategy_prefers_the_nearest_maximum_to_a_plateau(rng):
    """The starts are lower than the plateau beyond |x| = 1, which is lower than the mode at 0."""

    def compute_log_density(points):
        return np.where(abs(points) < 1, -abs(points), -0.1)[:, 0]

    starts = np.array([[-0.3], [0.2], [0.3]])
    points, _ = maximize_without_gradient(
        compute_log_density, starts, np.array([True]), make_unit_metric(1), rng, steps=400
    )
    np.testing.assert_allclose(points, 0, atol=1e-6)
