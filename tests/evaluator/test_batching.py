"""Operations on many points at once, against PyTensor's implementation at each point."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.blockwise import Blockwise

from pymc_gibbs.evaluator.program import Program
from tests.log_densities import UNOPTIMIZED_MODE


def build_diagonal_matrix(matrix):
    """Build the Blockwise Op that appears in the gradient of a Cholesky factor."""
    return Blockwise(pt.diag(matrix[0]).owner.op, signature="(n)->(n,n)")(matrix[0])


OPERATIONS = {
    "column sums": lambda m: m.sum(axis=0),
    "argsort": lambda m: pt.argsort(m, axis=0),
    "search from the left": lambda m: pt.searchsorted(pt.sort(m[0]), m, "left"),
    "search from the right": lambda m: pt.searchsorted(np.arange(-1.0, 3), m.round(), "right"),
    "Cholesky": lambda m: pt.linalg.cholesky(m),
    "upper Cholesky": lambda m: pt.linalg.cholesky(m, lower=False),
    "lower solve": lambda m: pt.linalg.solve_triangular(m, m[0], lower=True),
    "upper solve": lambda m: pt.linalg.solve_triangular(m, m.T, lower=False),
    "determinant": pt.linalg.det,
    "diagonal matrix": build_diagonal_matrix,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_batch_equals_its_points(name):
    """The matrices are not symmetric, and only some are positive definite."""
    batch = np.random.default_rng(0).normal(size=(20, 3, 3)) + 1.5 * np.eye(3)
    matrix = pt.matrix(shape=(3, 3))
    output = OPERATIONS[name](matrix)
    evaluate_point = pytensor.function([matrix], output, mode=UNOPTIMIZED_MODE)
    [actual] = Program([matrix], [output])(batch)
    np.testing.assert_allclose(
        actual, [evaluate_point(point) for point in batch], rtol=1e-9, atol=1e-12
    )


def test_a_singular_triangular_matrix_gives_nan_at_its_point_only():
    matrix = pt.matrix(shape=(2, 2))
    solved = pt.linalg.solve_triangular(matrix, np.ones(2), lower=True)
    [actual] = Program([matrix], [solved])(np.array([np.diag([1.0, 0.0]), np.diag([1.0, 2.0])]))
    np.testing.assert_array_equal(actual, [[np.nan, np.nan], [1, 0.5]])
