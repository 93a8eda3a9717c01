"""Exact results on a finite support."""

import numpy as np
from scipy.special import logsumexp

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.reference import enumerate_support
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.numerics.mbar import MBAREstimator


def build_exact_estimator(density: Density) -> MBAREstimator | None:
    """Weight every point of the support. Return None unless it is small enough to enumerate."""
    points = enumerate_support(density.geometry)
    if points is None:
        return None
    state = density.evaluate(points, 0.0, gradient=False)
    support = np.isfinite(state.log_reference)
    if not support.any() or np.isnan(state.loss[support]).any():
        raise GibbsError("The loss or the prior is NaN on the support. Define them on all of it.")
    log_mass = state.log_reference[support] - logsumexp(state.log_reference[support])
    ones = np.ones((1, len(log_mass)))
    return MBAREstimator(
        points[support], state.loss[support], log_mass, ones, {0.0: np.zeros(1)}, 0 * ones[0]
    )
