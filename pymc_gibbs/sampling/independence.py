"""Independence Metropolis-Hastings, from a Gaussian approximation of each mode."""

from dataclasses import replace

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.subsampling import subsample_density
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.independence import MIN_EFFICIENCY, PILOT_DRAWS, IndependenceSampler
from pymc_gibbs.numerics.modes import MAX_MODES
from pymc_gibbs.numerics.target import make_conditional_density
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.exploration import explore_density
from pymc_gibbs.sampling.modes import search_modes
from pymc_gibbs.sampling.nuts import draw_starting_points
from pymc_gibbs.sampling.progress import ProgressCallback, ignore_progress

# A Gaussian fit costs the cube of the size, and a posterior is near one only if each parameter has
# some rows. A few parameters are always worth a try.
MAX_GAUSSIAN_SIZE, ROWS_PER_PARAMETER, ALWAYS_TRIED_SIZE = 300, 8, 16
# A hierarchical posterior is rarely Gaussian, and on fewer rows a fit costs as much as NUTS.
MIN_HIERARCHICAL_ROWS = 20_000
# Newton's method starts on this many rows, and a regular posterior takes it far fewer steps.
INITIAL_ROWS, NEWTON_STEPS = 2048, 40


def fit_gaussian_approximation(
    density: Density, alpha: float, rng: np.random.Generator, start: Gaussian | None = None
) -> Gaussian | None:
    """Fit a Gaussian by Newton's method, unless the posterior is too large or too irregular."""
    size, continuous = density.size, density.geometry.continuous_mask
    affordable = size <= max(
        ALWAYS_TRIED_SIZE, min(MAX_GAUSSIAN_SIZE, density.weights.size / ROWS_PER_PARAMETER)
    )
    if not (affordable and continuous.all() and density.differentiable):
        return None
    if (
        start is None
        and density.weights.size < MIN_HIERARCHICAL_ROWS
        and density.measure.hierarchical_names
    ):
        return None
    stages = [density]
    if start is None:
        subsample = subsample_density(
            density, max(INITIAL_ROWS, 2 * ROWS_PER_PARAMETER * size), rng
        )
        stages = [subsample, density] if subsample.cost < density.cost / 2 else stages
        # The initial point may be a saddle by symmetry, from which no step would lead away.
        origin = Gaussian.from_point(density.space.origin).draw(1, rng)[0]
        is_finite = density.evaluate(origin[None], alpha).finite[0]
        start = Gaussian.from_point(
            origin if is_finite else draw_starting_points(density, alpha, 1, rng)[0]
        )
    for stage in stages:
        function = make_conditional_density(stage.evaluate, alpha, start.mean, continuous)
        start, converged = Gaussian.from_density(function, start, steps=NEWTON_STEPS)
        if not converged:
            return None
    return start


def sample_independence(
    density: Density,
    gaussian: Gaussian,
    rng: np.random.Generator,
    *,
    alpha: float = 1.0,
    draws: int,
    chains: int,
    report: ProgressCallback = ignore_progress,
) -> Chains | None:
    """Propose from a fit to each mode, and correct by Metropolis. Return None on a poor fit."""

    def build_sampler(modes: list[tuple[Gaussian, float]]) -> IndependenceSampler:
        sampler = IndependenceSampler(density.evaluate, alpha, density.geometry, modes, rng)
        sampler.refit_gaussians()
        sampler.shape_axes()
        return sampler

    sampler = build_sampler([(gaussian, 0.0)])
    if sampler.efficiency < MIN_EFFICIENCY:
        return None
    pilot = sampler.proposal.components[0].gaussian.draw(PILOT_DRAWS, rng)
    others, maxima = search_modes(
        density, density.geometry.wrap_angles(pilot), rng, alpha, explore=False
    )
    if others:
        if len(others) >= MAX_MODES:
            return None
        modes = [(gaussian, 0.0), *((mode.gaussian, mode.log_odds) for mode in others)]
        sampler = build_sampler(modes)
    if not sampler.cover_tails(explore_density(density, gaussian, alpha, rng)):
        return None
    run = sampler.run(draws, chains, report)
    if run is None:
        return None
    return replace(Chains.from_independence_run(run, "independent"), maxima=maxima)
