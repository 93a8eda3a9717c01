"""A low-rank preconditioner for the few directions in which a posterior's scale is atypical.

A hierarchical model has such directions, as where the mean rises and every effect falls. A diagonal
mass matrix cannot follow them, and to learn a full one takes more draws than coordinates.
"""

import numpy as np

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.target import LogDensity

# The Hessian is averaged over this many draws, and explored along this many Lanczos vectors.
DRAWS, VECTORS = 4, 40
# A direction counts if its Hessian is off the typical one by the first factor. The second bounds
# the correction, since the Hessian at a few draws may be nothing like the posterior's.
MIN_RATIO, MAX_RATIO = 3.0, 400.0
# In standard deviations.
STEP = 0.1


def estimate_preconditioner(
    density: LogDensity, draws: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return pairs (a, b) such that z + Σ a (b @ z) maps a more isotropic z to the draws."""
    scale = np.sqrt(draws.std(axis=0) / density(draws)[1].std(axis=0))
    gaussian = Gaussian(draws.mean(axis=0), np.where((scale > 0) & (scale < np.inf), scale, 1))
    anchors = rng.choice(draws, DRAWS, replace=False)
    basis, products = np.empty((2, VECTORS, draws.shape[1]))
    vector: np.ndarray = rng.standard_normal(len(scale))
    for index in range(VECTORS):
        for _ in range(2):
            vector = vector - basis[:index] @ vector @ basis[:index]
        basis[index] = vector / np.linalg.norm(vector)
        step = gaussian.unwhiten(STEP * basis[index])
        behind, ahead = np.split(density(np.concatenate([anchors - step, anchors + step]))[1], 2)
        products[index] = gaussian.whiten_gradients((behind - ahead).mean(axis=0)) / (2 * STEP)
        vector = products[index] + 1e-6 * rng.standard_normal(len(vector))
    hessian = basis @ products.T
    if not np.isfinite(hessian).all() or hessian[0, 0] <= 0:
        return np.empty((0, 2, draws.shape[1]))
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    # The first vector is random, so most of it lies in typical directions.
    typical = abs(values[np.searchsorted(np.cumsum(vectors[0] ** 2), 0.5)])
    ratios = np.clip(np.abs(values) / typical, 1 / MAX_RATIO, MAX_RATIO)
    notable = np.abs(np.log(ratios)) > np.log(MIN_RATIO)
    directions, gains = vectors[:, notable].T @ basis, ratios[notable, None] ** -0.5 - 1
    return np.stack([gains * gaussian.unwhiten(directions), directions / gaussian.root], axis=1)


def apply_preconditioner(
    points: np.ndarray, preconditioner: np.ndarray, *, inverse: bool = False
) -> np.ndarray:
    """Apply the map of `estimate_preconditioner` to `points`, or its inverse."""
    projections = points @ preconditioner[:, 1].T
    if inverse:
        projections = -projections / (1 + (preconditioner[:, 0] * preconditioner[:, 1]).sum(axis=1))
    return points + projections @ preconditioner[:, 0]
