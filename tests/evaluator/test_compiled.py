"""The SIMD functions and compiled kernels, against NumPy and SciPy."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

from pymc_gibbs.evaluator import simd
from pymc_gibbs.evaluator.kernel import Kernel

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "softplus": lambda x: np.logaddexp(0, x),
    "sigmoid": special.expit,
    "tanh": np.tanh,
}


@pytest.mark.parametrize("name", EXACT)
def test_simd_functions_are_accurate_to_a_few_ulps(name):
    magnitudes = np.r_[10 ** np.random.default_rng(0).uniform(-20, 2.8, 2000), 0, 1, 1e-310, 1e300]
    values = np.r_[magnitudes, -magnitudes, np.inf, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        expected = EXACT[name](values)
    actual = [simd.build_functions(fastmath=True)[name](value) for value in values]
    np.testing.assert_allclose(actual, expected, rtol=2e-15, atol=1e-320)


@pytest.mark.parametrize("name", EXACT)
def test_simd_functions_at_overflow_underflow_and_range_reduction_boundaries(name):
    limits = np.finfo(float)
    boundaries = np.r_[
        limits.smallest_subnormal, limits.smallest_normal, limits.eps, limits.max,
        np.log(limits.max), -np.log(limits.smallest_normal), 710, 745, 746,
        np.log(2) / 2, np.sqrt(0.5), np.sqrt(2), np.log(np.sqrt(2) + 1), 1, 20,
        2.0 ** np.arange(-1074, 1024, 7),
    ]  # fmt: skip
    with np.errstate(all="ignore"):
        magnitudes = np.r_[
            np.nextafter(boundaries, 0), boundaries, np.nextafter(boundaries, np.inf)
        ]
        values = np.r_[magnitudes, -magnitudes]
        expected = EXACT[name](values)
        if name == "sigmoid":
            # SciPy flushes subnormal results to zero. Below -700, sigmoid equals exp in float64.
            expected = np.where(values < -700, np.exp(values), expected)
    actual = [simd.build_functions(fastmath=True)[name](value) for value in values]
    np.testing.assert_allclose(actual, expected, rtol=2e-15, atol=1e-320)


def test_a_kernel_takes_data_of_any_length_and_checks_its_indices():
    point, table = pt.vector(shape=(2,)), pt.dvector()
    selected = table[point[0].astype("int64")]
    kernel = Kernel(point, [selected * point[1], selected + point], [table])
    for data in (np.arange(3.0), np.arange(7.0)[::-1]):
        scalars, vectors = kernel(np.array([[1, 2.0], [2, -1.0]]), [data], 2)
        np.testing.assert_array_equal(scalars, [2 * data[1], -data[2]])
        np.testing.assert_array_equal(vectors[0], data[1] + np.array([1, 2]))
    with pytest.raises(ArithmeticError):
        kernel(np.array([[3, 1.0]]), [np.arange(3.0)], 2)
