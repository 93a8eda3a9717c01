"""NUTS on a density, by nutpie."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from pymc.progress_bar import NutpieProgressBarManager

from pymc_gibbs.density.compilation import compile_kernel
from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.evaluator.nutpie import run_nutpie
from pymc_gibbs.numerics import threads
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import NEGLIGIBLE_MASS
from pymc_gibbs.numerics.preconditioner import apply_preconditioner, estimate_preconditioner
from pymc_gibbs.numerics.target import make_conditional_density
from pymc_gibbs.numerics.threads import limit_blas_threads
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.modes import search_modes

# Learning correlations costs the cube of the size. Past this, it pays only if gradients are
# expensive.
MAX_LOW_RANK_SIZE = 100
# nutpie's default.
TUNE = 400
# In nats per parameter. No volume makes up for a density that is lower by this much.
MAX_LEVEL_GAP = 100
# The draws of each chain from which a large model's stiff directions are found.
PILOT_DRAWS = 25
# Divergences mark a region that the chains cannot enter, so its mass is missing from the draws.
MAX_DIVERGENT_FRACTION, CAUTIOUS_TARGET_ACCEPT = 0.001, 0.97
# PyMC's width first, then narrower for a tight support, then wider for a far one.
JITTERS = (1, 1, 1, 1, 1, 0.3, 0.1, 0.01, 1e-4, 0, 3, 3, 10, 10, 100, 100)
ARVIZ_NAMES = {
    "logp": "lp",
    "mean_tree_accept": "acceptance_rate",
    "depth": "tree_depth",
    "maxdepth_reached": "reached_max_treedepth",
}


def draw_starting_points(
    density: Density,
    alpha: float,
    count: int,
    rng: np.random.Generator,
    near: Gaussian | None = None,
) -> np.ndarray:
    """Jitter the initial point, as PyMC does, or draw `near` a mode, keeping the density finite."""
    origin, discrete = density.space.origin, density.geometry.discrete
    points, pending = np.tile(origin, (count, 1)), np.arange(count)
    for attempt, width in enumerate(JITTERS):
        jitter = rng.uniform(-width, width, (len(pending), len(origin)))
        points[pending] = origin + np.where(discrete, np.round(jitter), jitter)
        if near is not None and attempt < JITTERS.count(1):
            points[pending] = near.draw(len(pending), rng)
        pending = pending[~density.evaluate(points[pending], alpha).finite]
        if not len(pending):
            return points
    valid = np.delete(points, pending, axis=0)
    if len(valid):
        return valid[np.arange(count) % len(valid)]
    raise GibbsError(_explain_non_finite(density))


def _explain_non_finite(density: Density) -> str:
    origin = density.space.origin[None]
    remedy = "Check the data, or give the variables an initval."
    if not np.isfinite(density.compute_log_reference(origin)).all():
        return f"The prior has no finite density at the initial point. {remedy}"
    [losses] = density.compute_losses(origin)
    for name, term_slice in density.term_slices.items():
        rows = np.flatnonzero(
            ~np.isfinite(losses[term_slice]) & (density.weights[term_slice] != 0)
        ).tolist()
        if rows:
            cause = f"The loss {name!r} is not finite at the initial point"
            return f"{cause}, in elements {format_names(rows)}. {remedy}"
    return f"The gradient is not finite at the initial point. {remedy}"


def run_nuts(
    density: Density,
    rng: np.random.Generator,
    *,
    alpha: float = 1.0,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    near: Gaussian | None = None,
    progressbar: Any = False,
    **settings: Any,
) -> tuple[np.ndarray, xr.Dataset]:
    """Sample the density at the power `alpha`, from starts `near` a mode if one is given.

    Return points of shape (chains, draws, size) and the sampler's statistics. `settings` go to
    ``nutpie.sample``.
    """
    [fallback] = draw_starting_points(density, alpha, 1, rng, near)

    def draw_start(seed: int) -> np.ndarray:
        # nutpie gives each chain its own seed, but no number.
        point = fallback
        with suppress(GibbsError):
            [point] = draw_starting_points(density, alpha, 1, np.random.default_rng(seed), near)
        return apply_preconditioner(point, preconditioner, inverse=True)

    kernel, values = compile_kernel(density, alpha)
    data_size = sum(array.size for array in values)
    low_rank = 1 < density.size <= max(MAX_LOW_RANK_SIZE, (2 * data_size) ** (1 / 3))
    settings.setdefault("adaptation", "low_rank" if low_rank else "diag")
    settings |= {"chains": chains, "cores": cores or min(chains, threads.count_cores())}
    tune, preconditioner = max(TUNE if tune is None else tune, 1), np.empty((0, 2, density.size))

    def run_chains(**options: Any) -> xr.DataTree:
        seed = int(rng.integers(2**62))
        return run_nutpie(
            kernel,
            values,
            density.size,
            draw_start,
            preconditioner,
            seed=seed,
            **settings,
            **options,
        )

    bars = NutpieProgressBarManager(chains=chains, draws=draws, progressbar=progressbar)
    with bars, limit_blas_threads():
        if density.size > MAX_LOW_RANK_SIZE and not low_rank and tune >= TUNE:
            # The first third of tuning finds the directions that a diagonal would follow slowly.
            pilot = run_chains(tune=tune // 3 - PILOT_DRAWS, draws=PILOT_DRAWS)["posterior"][
                "point"
            ].to_numpy()
            function = make_conditional_density(
                density.evaluate, alpha, fallback, density.geometry.continuous_mask
            )
            with np.errstate(all="ignore"):
                preconditioner = estimate_preconditioner(
                    function, pilot.reshape(-1, density.size), rng
                )
            tune -= tune // 3
        callback = bars.update if progressbar else None
        trace = run_chains(tune=tune, draws=draws, progress_callback=callback)
    statistics = trace["sample_stats"].to_dataset()
    # netCDF cannot store a column that mixes text and None.
    statistics = statistics.drop_vars([n for n, v in statistics.items() if v.dtype == object])
    statistics = statistics.assign({new: statistics[old] for old, new in ARVIZ_NAMES.items()})
    points = apply_preconditioner(trace["posterior"]["point"].to_numpy(), preconditioner)
    return density.geometry.wrap_angles(points), statistics


def _fit_highest_chain(run: Chains) -> Gaussian | None:
    """Return the Gaussian of the highest chain, if another is stuck or far below it."""
    is_stuck = ~np.ptp(run.points, axis=1).any(axis=1)
    levels = run.statistics["lp"].mean("draw").to_numpy()
    is_stuck |= levels < levels.max() - MAX_LEVEL_GAP * run.points.shape[2]
    if is_stuck.all() or not is_stuck.any():
        return None
    return Gaussian.from_draws(run.points[np.where(is_stuck, -np.inf, levels).argmax()])


def sample_nuts(
    density: Density,
    rng: np.random.Generator,
    *,
    alpha: float = 1.0,
    escalate: bool = False,
    **settings: Any,
) -> Chains:
    """Run NUTS, and run it again on another mode if that turns out to have nearly all the mass.

    With `escalate`, divergences also cause another run, with shorter steps.
    """
    for _ in range(2):
        result = Chains(*run_nuts(density, rng, alpha=alpha, **settings), "nuts")
        if (near := _fit_highest_chain(result)) is not None:
            settings["near"] = near
            result = Chains(*run_nuts(density, rng, alpha=alpha, **settings), "nuts")
        if escalate and result.statistics["diverging"].mean() > MAX_DIVERGENT_FRACTION:
            settings["target_accept"], escalate = CAUTIOUS_TARGET_ACCEPT, False
            result = Chains(*run_nuts(density, rng, alpha=alpha, **settings), "nuts")
        missed, maxima = search_modes(density, result.flat, rng, alpha)
        if not missed or missed[0].is_wide or missed[0].log_odds < -np.log(NEGLIGIBLE_MASS):
            break
        settings["near"] = missed[0].gaussian
    return replace(result, missed=missed, maxima=maxima)
