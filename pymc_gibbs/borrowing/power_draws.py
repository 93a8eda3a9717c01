"""Draws and quantiles from an MBAR estimator, at a random power or at fixed powers in [0, 1]."""

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import ndtr, softmax

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.deterministics import compute_deterministics
from pymc_gibbs.numerics.mbar import MBAREstimator
from pymc_gibbs.numerics.weights import resample_indices
from pymc_gibbs.sampling.draws import make_dataset, split_elements

# Quantiles of the power that bound cells, within which θ's distribution is nearly constant.
CELL_EDGES = np.concatenate([[0], ndtr(np.linspace(-4, 4, 127)), [1]])
# The fixed powers that are evaluated: evenly spaced, and evenly between each two stages.
EVEN_POWERS, POWERS_PER_STAGE = 41, 4


def draw_joint(
    estimator: MBAREstimator,
    powers: np.ndarray,
    mass: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw points of the estimator, each with a power, given the `mass` at each of the `powers`.

    Return the points' indices, and the powers' fractional indices.
    """
    cumulative = np.append(0, np.cumsum(mass))

    def compute_quantile(probabilities: np.ndarray) -> np.ndarray:
        return np.interp(probabilities, cumulative, np.arange(len(cumulative)) - 0.5)

    middles = compute_quantile((CELL_EDGES[1:] + CELL_EDGES[:-1]) / 2)
    cells = np.interp(middles, np.arange(len(powers)), powers)
    weights, log_scales = np.zeros(len(estimator.loss)), []
    for power, cell_mass in zip(cells, np.diff(CELL_EDGES)):
        log_weights = estimator.compute_log_weights(power)
        relative = np.exp(log_weights - log_weights.max())
        weights += relative * (cell_mass / relative.sum())
        log_scales.append(np.log(cell_mass / relative.sum()) - log_weights.max())
    if estimator.exact:
        chosen = rng.choice(len(weights), count, p=weights / weights.sum())
    else:
        # The stages are interleaved, and neighbours within each stay close. So the draws keep their
        # autocorrelation, and have no trend.
        _, starts, sizes = np.unique(estimator.powers, return_index=True, return_counts=True)
        positions = np.arange(len(weights)) - np.repeat(starts, sizes) + rng.random(len(weights))
        order = np.argsort(positions / np.repeat(sizes, sizes))
        chosen = order[resample_indices(np.log(weights[order]), count, rng)]
    odds = log_scales - np.outer(estimator.loss[chosen], cells)
    cell = np.argmax(odds + rng.gumbel(size=odds.shape), axis=1)
    return chosen, compute_quantile(rng.uniform(CELL_EDGES[cell], CELL_EDGES[cell + 1]))


def compute_elements(
    density: Density, points: np.ndarray, names: list[str]
) -> dict[str, np.ndarray]:
    """Return each scalar element of some variables or Deterministics, at all the points."""
    values = density.space.constrain(points)
    values |= compute_deterministics(
        density, points, [name for name in names if name not in values]
    )
    return split_elements(
        make_dataset(density.measure, {n: values[n] for n in names}, ["draw"]), "draw"
    )


def _list_fixed_powers(estimator: MBAREstimator) -> np.ndarray:
    stages = sorted({0.0, 1.0, *estimator.log_normalizers})
    between = np.linspace(stages[:-1], stages[1:], POWERS_PER_STAGE, endpoint=False)
    return np.union1d(between, np.linspace(0, 1, EVEN_POWERS))


def compute_quantiles(
    estimator: MBAREstimator, values: np.ndarray, **levels: float
) -> pd.DataFrame:
    """Return some named quantiles of the `values`, at each fixed power."""
    powers, order = _list_fixed_powers(estimator), np.argsort(values)
    rows = [
        np.searchsorted(
            np.cumsum(softmax(estimator.compute_log_weights(a)[order]))[:-1], list(levels.values())
        )
        for a in powers
    ]
    return pd.DataFrame(values[order][np.array(rows)], pd.Index(powers, name="power"), list(levels))


def find_tipping_point(estimator: MBAREstimator, values: np.ndarray, tail: float) -> float | None:
    """Find the smallest power at which the mass on either side of zero crosses `tail`."""

    def compute_margin(power: float, side: int) -> float:
        return float(softmax(estimator.compute_log_weights(power)) @ (side * values <= 0)) - tail

    powers, roots = _list_fixed_powers(estimator), []
    for side in (1, -1):
        excludes = np.array([compute_margin(power, side) < 0 for power in powers])
        if index := np.argmax(excludes != excludes[0]):
            roots.append(
                brentq(compute_margin, powers[index - 1], powers[index], (side,), rtol=1e-6)
            )
    return min(roots, default=None)
