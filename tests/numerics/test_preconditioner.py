"""The low-rank preconditioner, on Gaussians with a known precision matrix."""

import numpy as np
import pytest

from pymc_gibbs.numerics.preconditioner import (
    MAX_RATIO,
    apply_preconditioner,
    estimate_preconditioner,
)
from tests.support import SEED

SIZE = 256
# Two orthonormal directions that load equally on all coordinates, so no diagonal can scale them.
DIRECTIONS = np.array([np.ones(SIZE), (-1.0) ** np.arange(SIZE)]) / np.sqrt(SIZE)


def make_precision(eigenvalues):
    """Return a matrix with these `eigenvalues` along `DIRECTIONS`, and 1 in other directions."""
    return np.eye(SIZE) + DIRECTIONS.T * (np.array(eigenvalues) - 1) @ DIRECTIONS


def estimate_for_gaussian(precision, sds=1.0):
    """Estimate the preconditioner of 3 + `sds` * z, where z has this `precision`."""
    rng = np.random.default_rng(SEED)
    draws = 3 + sds * rng.multivariate_normal(np.zeros(SIZE), np.linalg.inv(precision), 4000)

    def evaluate_gaussian(points):
        residuals = (points - 3) / sds
        return -(residuals @ precision * residuals).sum(axis=1) / 2, -residuals @ precision / sds

    return estimate_preconditioner(evaluate_gaussian, draws, rng)


@pytest.mark.parametrize("sds", [1.0, np.geomspace(1e-3, 1e3, SIZE)], ids=["unit", "mixed scales"])
def test_atypical_directions_are_whitened(sds):
    precision = make_precision([100, 0.02])
    preconditioner = estimate_for_gaussian(precision, sds)
    assert preconditioner.shape == (2, 2, SIZE)
    # The map in units of `sds`, which a diagonal mass matrix would learn.
    root = apply_preconditioner(sds * np.eye(SIZE), preconditioner) / sds
    # The condition number falls from 5,000 to 1, up to the sampling error of the diagonal scales.
    assert np.linalg.cond(root @ precision @ root.T) < 1.5


def test_directions_within_the_minimum_ratio_are_not_corrected():
    preconditioner = estimate_for_gaussian(make_precision([2, 0.5]))
    assert preconditioner.shape == (0, 2, SIZE)
    np.testing.assert_array_equal(apply_preconditioner(DIRECTIONS, preconditioner), DIRECTIONS)


def test_the_correction_is_bounded_by_the_maximum_ratio():
    preconditioner = estimate_for_gaussian(make_precision([100 * MAX_RATIO, 1]))
    determinant = np.linalg.det(apply_preconditioner(np.eye(SIZE), preconditioner))
    assert determinant == pytest.approx(MAX_RATIO**-0.5)


def test_the_inverse_matches_the_matrix_inverse():
    preconditioner = estimate_for_gaussian(make_precision([100, 0.02]))
    matrix = np.eye(SIZE) + sum(np.outer(b, a) for a, b in preconditioner)
    for inverse, expected in [(False, matrix), (True, np.linalg.inv(matrix))]:
        actual = apply_preconditioner(np.eye(SIZE), preconditioner, inverse=inverse)
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("factor", [np.nan, 1.0], ids=["NaN gradient", "convex log density"])
def test_an_invalid_hessian_gives_no_correction(factor):
    rng = np.random.default_rng(SEED)
    preconditioner = estimate_preconditioner(
        lambda points: (factor * (points**2).sum(axis=1) / 2, factor * points),
        rng.normal(size=(100, SIZE)),
        rng,
    )
    assert preconditioner.shape == (0, 2, SIZE)
