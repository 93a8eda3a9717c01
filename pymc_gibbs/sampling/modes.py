"""The starting points of the search for missed modes, and the report of its results."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.density.reference import draw_dispersed_points
from pymc_gibbs.density.residual_density import build_residual_density
from pymc_gibbs.density.subsampling import MAX_SEARCH_ROWS, subsample_density
from pymc_gibbs.errors import ConvergenceWarning, warn_caller
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import Mode, ModeSearch
from pymc_gibbs.numerics.optimize import maximize
from pymc_gibbs.sampling.exploration import explore_density

# The starts: the highest of many wide draws, a few others, and what single rows prefer.
DISPERSED_DRAWS = 64
MIN_STARTS, MAX_STARTS = 4, 16
# The elements of points × rows that one step of the search may take.
BUDGET = 200_000


def find_missed_modes(
    density: Density, draws: np.ndarray, rng: np.random.Generator, alpha: float = 1.0
) -> list[Mode]:
    """Find the modes that some draws have missed, the heaviest first."""
    return search_modes(density, draws, rng, alpha)[0]


def search_modes(
    density: Density,
    draws: np.ndarray,
    rng: np.random.Generator,
    alpha: float = 1.0,
    *,
    explore: bool = True,
) -> tuple[list[Mode], np.ndarray]:
    """Return the missed modes, and all local maxima if there are several, whatever their mass.

    With `explore`, a wide region of low density beyond the draws also counts as a mode.
    """
    if not density.geometry.continuous_mask.any():
        return [], draws[:0]
    sample = subsample_density(density, MAX_SEARCH_ROWS, rng)
    search = ModeSearch(
        density.evaluate, alpha, density.geometry, draws, has_discontinuities(density), rng
    )
    with np.errstate(all="ignore"):
        maxima, sampled_mode = search.find_other_maxima(
            sample.evaluate, choose_search_starts(sample, draws, alpha, rng)
        )
        missed = search.find_missed_modes(maxima, sampled_mode)
        if not missed:
            candidates = np.vstack([sampled_mode, draws.mean(axis=0), density.space.origin])
            is_discrete = density.geometry.discrete
            mode = search.find_narrow_mode(np.where(is_discrete, sampled_mode, candidates))
            if mode is None and explore and not is_discrete.any():
                search = replace(search, draws=density.geometry.unwrap_angles(draws))
                mode = search.find_wide_mode(explore_density(density, search.metric, alpha, rng))
            missed = [mode] if mode else []
    return missed, np.concatenate([maxima, sampled_mode]) if len(maxima) else maxima


def choose_search_starts(
    density: Density,
    draws: np.ndarray,
    alpha: float,
    rng: np.random.Generator,
    scale_factors: Sequence[float] = (1, 2, 4),
) -> np.ndarray:
    """Choose an optimizer's starts, from the reference at `scale_factors` and from the rows."""
    count = int(np.clip(BUDGET // (3 * density.cost), MIN_STARTS, MAX_STARTS))
    dispersed, continuous = (
        draw_dispersed_points(density.space, DISPERSED_DRAWS, rng),
        density.geometry.continuous_mask,
    )
    center = np.median(dispersed, axis=0)
    # Where the prior contradicts the data, the other mode lies beyond the prior's bulk.
    dispersed = np.concatenate(
        [np.where(continuous, center + k * (dispersed - center), dispersed) for k in scale_factors]
    )
    highest = np.argsort(-density.evaluate(dispersed, alpha, gradient=False).safe_logp)[
        : count // 2
    ]
    return np.concatenate(
        [
            dispersed[highest],
            rng.choice(dispersed, count),
            # A loss that is nearly even in some parameters has a mode opposite the draws.
            np.where(continuous, 2 * density.space.origin - draws[:1], draws[:1]),
            _minimize_row_subsets(density, draws, count, rng),
        ]
    )


def _minimize_row_subsets(
    density: Density, draws: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Minimize the loss of single rows, and of as many as determine the parameters, and of all."""
    residuals, rows = build_residual_density(subsample_density(density, 8 * MAX_STARTS, rng))
    if not rows.size:
        return draws[:0]
    total = rows.max() + 1
    sizes = [total, *np.resize([1, min(density.size, total)], count - 1)]
    weights = (
        np.array([np.isin(rows, rng.choice(total, size, replace=False)) for size in sizes]) * 1.0
    )

    def evaluate_subsets(
        points: np.ndarray, subset_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        totals = -residuals.compute_total_loss(points, weights[subset_indices], gradient=True)
        return totals[:, 0], totals[:, 1:]

    continuous = density.geometry.continuous_mask
    metric = Gaussian.from_draws(draws[:, continuous])
    return maximize(
        evaluate_subsets, rng.choice(draws, count), continuous, metric, steps=16, tolerance=1e-6
    )[0]


def describe_point(density: Density, point: np.ndarray) -> str:
    """Give the values of the first few variables."""
    return ", ".join(
        f"{name} = {np.array2string(value[0], precision=3, threshold=8, separator=', ')}"
        for name, value in list(density.space.constrain(point[None]).items())[:8]
    )


def describe_modes(density: Density, modes: Sequence[Mode]) -> list[str]:
    """Say where the heaviest missed mode is, if there is one, and what to do."""
    if not modes:
        return []
    location = describe_point(density, modes[0].point)
    return [
        f"The draws miss a mode at {location}, with about "
        f"{np.exp(min(modes[0].log_odds, 700)):.2g} times their mass. If it only swaps labels, "
        "order the variables."
    ]


def warn_of_modes(density: Density, modes: Sequence[Mode]) -> None:
    """Warn of a mode that a result leaves out."""
    for problem in describe_modes(density, modes):
        warn_caller(problem, ConvergenceWarning)
