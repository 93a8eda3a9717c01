"""Standard errors from deleting one block of draws at a time.

A *replicated* number is a vector. Its first element uses every draw, and each later element leaves
one block out. Any function of replicated numbers is replicated too. An exact number has one
element.
"""

import numpy as np

from pymc_gibbs.results import Estimate

BLOCKS = 32


def assign_blocks(count: int) -> np.ndarray:
    """Assign draws to contiguous blocks, which keeps correlated neighbours together."""
    return np.arange(count) * BLOCKS // count


def build_inclusion_matrix(blocks: np.ndarray) -> np.ndarray:
    """Return a matrix that says which draws each replicate uses."""
    return (blocks != np.arange(-1, BLOCKS)[:, None]).astype(float)


def compute_replicated_mean(values: np.ndarray) -> np.ndarray:
    """Average a sequence of draws."""
    used = build_inclusion_matrix(assign_blocks(len(values)))
    return (used / used.sum(axis=1, keepdims=True)) @ values


def to_estimate(replicated: np.ndarray) -> Estimate:
    """Return the value and its jackknife standard error."""
    value, others = replicated[0], replicated[1:]
    if not len(others) or not np.isfinite(value):
        return Estimate(value, 0.0 if not np.isnan(value) else np.nan)
    standard_error = np.sqrt((len(others) - 1) * np.var(others))
    # Bridging a Gaussian has no Monte Carlo error, but it still has rounding error.
    return Estimate(value, max(standard_error, 1e-9 * abs(value)))
