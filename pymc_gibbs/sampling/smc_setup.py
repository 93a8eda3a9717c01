"""The kernel and the first stage of tempered SMC."""

from typing import Any

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.discontinuities import detect_discontinuities
from pymc_gibbs.numerics.replicates import BLOCKS
from pymc_gibbs.numerics.tempering import TemperingKernel
from pymc_gibbs.sampling.convergence import require_mixing
from pymc_gibbs.sampling.independence import fit_gaussian_approximation, sample_independence
from pymc_gibbs.sampling.nuts import draw_starting_points, sample_nuts

BURN_IN_ROUNDS = 12


def make_tempering_kernel(density: Density, rng: np.random.Generator) -> TemperingKernel:
    """Return the SMC kernel for a density, with a particle count that suits its size."""
    # More particles weigh separate modes better, and a covariance needs several for each axis.
    min_particles = max(1024 if density.weights.size <= 200 else 256, min(4 * density.size, 1536))
    particles = -(-min_particles // BLOCKS) * BLOCKS
    discontinuities = detect_discontinuities(density)
    return TemperingKernel(density.evaluate, density.geometry, rng, particles, *discontinuities)


def draw_initial_stage(
    density: Density, kernel: TemperingKernel, alpha: float, draws: int
) -> np.ndarray:
    """Return converged draws at a power: about `draws` from each of four chains."""
    rng = kernel.rng
    if kernel.has_discontinuities or density.geometry.discrete.any():
        population = kernel.make_population(
            draw_starting_points(density, alpha, kernel.particles, rng), alpha
        )
        for _ in range(BURN_IN_ROUNDS):
            population.burn_in()
        points = population.record_draws(8, thin=2)[0].reshape(4, -1, density.size)
    else:
        settings: dict[str, Any] = {"alpha": alpha, "draws": draws, "chains": 4}
        gaussian = fit_gaussian_approximation(density, alpha, rng)
        result = gaussian and sample_independence(density, gaussian, rng, **settings)
        result = result or sample_nuts(density, rng, near=gaussian, target_accept=0.85, **settings)
        points = result.points
    require_mixing(density, points, "the reference" if alpha == 0 else "the model")
    return points.reshape(-1, density.size)
