"""Drawing from a posterior whose modes a Markov chain cannot move between."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.density.reference import is_normalized
from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics.mixing import compute_ess
from pymc_gibbs.numerics.modes import (
    MAX_MODES,
    MIN_OUTSIDE_DRAWS,
    Mode,
    ModeSearch,
    are_relabellings,
)
from pymc_gibbs.numerics.strata import Stratum, draw_from_strata, weigh_modes
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.convergence import find_convergence_problems
from pymc_gibbs.sampling.exploration import explore_density
from pymc_gibbs.sampling.marginalized import find_latent_blocks
from pymc_gibbs.sampling.modes import find_missed_modes
from pymc_gibbs.sampling.power_range import cover_powers
from pymc_gibbs.sampling.smc_draws import draw_chains
from pymc_gibbs.sampling.smc_setup import make_tempering_kernel
from pymc_gibbs.sampling.tempered_smc import MIN_STAGE_DRAWS, TemperedSMC

# Past this dimension, the Gaussian of a core costs too much to fit after every run.
MAX_CORE_SIZE = 64
# A search that finds more modes than this has probably left some out. Tempering then weighs them.
MAX_LISTED_MODES, ANNEALING_PARTICLES = 3, 2048
# With more coordinates, tempering a multimodal posterior takes minutes.
MAX_ANNEALED_SIZE = 12
# Chains cross too rarely if their effective sample size for it is under this fraction of the draws.
MIN_CROSSING_ESS = 0.05


def list_modes(
    density: Density,
    draws: np.ndarray,
    missed: Sequence[Mode],
    maxima: np.ndarray,
    alpha: float,
    rng: np.random.Generator,
) -> list[Mode]:
    """List the `missed` modes, and those that `draws` occupy, which may be several `maxima`."""
    continuous = density.geometry.continuous_mask
    search = ModeSearch(
        density.evaluate, alpha, density.geometry, draws, has_discontinuities(density), rng
    )
    modes, is_unexplained = list(missed), np.ones(len(draws), bool)
    for maximum in maxima:
        gaussian, _ = search.fit_gaussian(maximum)
        is_near = gaussian.is_in_bulk(draws[:, continuous])
        is_new = not any(mode.gaussian.is_in_bulk(maximum[None, continuous])[0] for mode in modes)
        if is_new and is_near.mean() > 1 / (4 * MAX_MODES):
            modes.append(Mode(maximum, gaussian, 0.0))
            is_unexplained &= ~is_near
    if is_unexplained.mean() > 0.5:
        modes = [*missed, Mode(draws[0], search.metric, 0.0)]
    return modes


def find_unmixed_scales(
    density: Density, run: Chains, alpha: float, rng: np.random.Generator
) -> list[Mode]:
    """Return a narrow core and the wide region around it, if chains rarely cross between them."""
    draws = run.flat
    if density.size > MAX_CORE_SIZE or density.geometry.periodic.any():
        return []
    search = ModeSearch(
        density.evaluate, alpha, density.geometry, draws, has_discontinuities(density), rng
    )
    if (core := search.fit_core()) is None:
        return []
    distances = np.linalg.norm(core.gaussian.whiten(draws), axis=1)
    is_outside = distances**2 > chdtri(density.size, 1 / len(draws))
    if not is_outside.any() or (~is_outside).sum() < MIN_OUTSIDE_DRAWS:
        return []
    # A chain that is stuck in the core repeats a few points, which do not show its volume.
    inner, wide = replace(search, draws=np.unique(draws[~is_outside], axis=0)), None
    if len(inner.draws) >= MIN_OUTSIDE_DRAWS:
        wide = inner.find_wide_mode(explore_density(density, core.gaussian, alpha, rng))
    if wide is not None and wide.log_odds > np.log(2 * is_outside.sum() / (~is_outside).sum()):
        return [core, wide]
    [ess] = compute_ess(is_outside.reshape(1, *run.points.shape[:2]) * 1.0)
    if ess > MIN_CROSSING_ESS * len(draws):
        return []
    scale = np.sqrt(np.mean(distances[is_outside] ** 2) / density.size)
    outer = core.gaussian.with_mean(core.gaussian.mean, scale)
    return [core, Mode(draws[is_outside][0], outer, 0.0, is_wide=True)]


def weigh_all_modes(
    density: Density, modes: Sequence[Mode], alpha: float, rng: np.random.Generator, count: int
) -> tuple[list[Stratum], Stage]:
    """Weigh `modes` and any more that a search then finds. Also return `count` draws."""
    kernel = make_tempering_kernel(density, rng)
    for _ in range(MAX_MODES):
        if len(modes) > MAX_MODES:
            break
        strata = weigh_modes(kernel, modes, alpha)
        stage = draw_from_strata(kernel, strata, count)
        modes = [Mode(s.stage.points[0], s.gaussian, 0.0) for s in strata]
        missed = _find_new_modes(density, strata, stage)
        if not missed:
            return strata, stage
        modes += missed
    raise ConvergenceError(
        f"The posterior has more than {MAX_MODES} separate modes, which is too many to weigh. If "
        'they only swap labels, order the variables. method="nuts" samples without weighing them.'
    )


def _find_new_modes(density: Density, strata: Sequence[Stratum], stage: Stage) -> list[Mode]:
    """Search from the heaviest region alone. A Gaussian over all would overstate their mass."""
    heaviest, continuous = (
        max(strata, key=lambda s: s.log_mass[0]),
        density.geometry.continuous_mask,
    )
    missed = find_missed_modes(density, heaviest.stage.points, heaviest.kernel.rng, stage.alpha)
    return [
        mode
        for mode in missed
        if not any(
            (
                s.gaussian.is_in_bulk(mode.point[None, continuous])[0]
                and mode.gaussian.is_in_bulk(s.stage.points[:, continuous]).any()
            )
            or (
                s.gaussian.log_volume > mode.gaussian.log_volume - continuous.sum() and mode.is_wide
            )
            for s in strata
        )
    ]


def correct_mode_weights(
    density: Density, run: Chains, rng: np.random.Generator, alpha: float = 1.0
) -> Chains:
    """Return `run`, or new draws if it missed a mode or its chains lie in different modes.

    Too many modes are an error, unless they may only swap labels. Then `run` keeps its warning.
    """
    maxima = run.flat[:0] if run.maxima is None else run.maxima
    is_split = bool(run.missed or (len(maxima) and find_convergence_problems(density, run.points)))
    is_symmetric = len(maxima) and are_relabellings(
        density.evaluate(maxima, alpha, gradient=False).safe_logp
    )
    # In many dimensions the optimizer stops too early for its heights to show a symmetry.
    if len(maxima) > MAX_MODES and (is_symmetric or density.size > MAX_ANNEALED_SIZE):
        return run
    modes = list_modes(density, run.flat, run.missed, maxima, alpha, rng) if is_split else []
    if len(modes) < 2 or not len(maxima):
        modes = find_unmixed_scales(density, run, alpha, rng) or modes
    if len(modes) < 2:
        return run
    # The modes of independent blocks combine in exponentially many ways, so no list holds them.
    if density.size > MAX_ANNEALED_SIZE and find_latent_blocks(density):
        return run
    can_anneal = (
        is_split
        and not is_symmetric
        and density.size <= MAX_ANNEALED_SIZE
        and is_normalized(density.space)
    )
    has_many_modes = max(len(modes), len(maxima)) > MAX_LISTED_MODES
    if can_anneal and has_many_modes:
        with suppress(ConvergenceError):
            return _anneal_from_reference(density, run, alpha, rng)
    try:
        _, stage = weigh_all_modes(density, modes, alpha, rng, len(run.flat))
    except ConvergenceError:
        if can_anneal and not has_many_modes:
            return _anneal_from_reference(density, run, alpha, rng)
        if is_split and not is_symmetric:
            raise
        return run
    result = Chains.from_points(stage.points.reshape(run.points.shape), "stratified", lp=stage.logp)
    return replace(result, maxima=run.maxima)


def _anneal_from_reference(
    density: Density, run: Chains, alpha: float, rng: np.random.Generator
) -> Chains:
    """Draw by tempered SMC, which needs no list of the modes."""
    smc, (chains, draws, _) = TemperedSMC(density, rng, draws=MIN_STAGE_DRAWS), run.points.shape
    smc.kernel = replace(smc.kernel, particles=max(smc.kernel.particles, ANNEALING_PARTICLES))
    cover_powers(smc, [alpha])
    return draw_chains(smc, alpha, rng, draws, chains)
