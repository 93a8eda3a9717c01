"""R-hat and the effective sample size (Vehtari et al., 2021), vectorized over all elements.

ArviZ takes them one at a time, which would cost more than drawing them.
"""

import numpy as np
from scipy import fft
from scipy.special import ndtri

from pymc_gibbs.numerics.threads import map_parallel

ELEMENTS_PER_TASK = 16


def compute_rhat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank-normalized split R-hat and the bulk ESS of (elements, chains, draws)."""
    tasks = np.array_split(draws, -(-len(draws) // ELEMENTS_PER_TASK))
    rhats, sizes = zip(*map_parallel(_compute_block_diagnostics, tasks))
    return np.concatenate(rhats), np.concatenate(sizes)


def _compute_block_diagnostics(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    half = draws.shape[-1] // 2
    split = np.concatenate([draws[..., :half], draws[..., -half:]], axis=1).astype(float)
    flat = split.reshape(len(split), -1)
    count = flat.shape[1]
    scores = ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))
    bulk, folded = (
        scores[_compute_doubled_ranks(values)].reshape(split.shape)
        for values in (flat, np.abs(flat - np.median(flat, axis=1, keepdims=True)))
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.fmax(_compute_rhat(bulk), _compute_rhat(folded)), compute_ess(bulk)


def _compute_doubled_ranks(values: np.ndarray) -> np.ndarray:
    """Rank each row from 0, with ties averaged. SciPy's stable sort takes three times as long."""
    order, positions = values.argsort(axis=1), np.arange(values.shape[1], dtype=np.int32)
    ordered = np.sort(values, axis=1)
    rises = np.pad(ordered[:, 1:] != ordered[:, :-1], [(0, 0), (1, 1)], constant_values=True)
    firsts = np.maximum.accumulate(positions * rises[:, :-1], axis=1)
    from_the_end = np.maximum.accumulate(positions * rises[:, :0:-1], axis=1)[:, ::-1]
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, firsts + positions[-1] - from_the_end, axis=1)
    return ranks


def _compute_rhat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[-1]
    between, within = chains.mean(axis=-1).var(axis=-1, ddof=1), chains.var(axis=-1, ddof=1)
    return np.sqrt(between / within.mean(axis=-1) + (length - 1) / length)


def compute_ess(chains: np.ndarray) -> np.ndarray:
    """Return the effective size of (elements, chains, draws), by Geyer's monotone sequence."""
    _, count, length = chains.shape
    means = chains.mean(axis=-1, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    power = (np.abs(fft.rfft(chains - means, padded)) ** 2).mean(axis=1)
    covariances = fft.irfft(power, padded)[:, :length] / length
    within = covariances[:, :1] * length / (length - 1)
    total = covariances[:, :1] + (means.var(axis=1, ddof=1) if count > 1 else 0)
    correlations = 1 - (within - covariances) / total
    correlations[:, 0] = 1
    pairs = correlations[:, : length // 2 * 2].reshape(len(chains), -1, 2).sum(axis=-1)
    time = 2 * np.maximum(np.minimum.accumulate(pairs, axis=1), 0).sum(axis=1) - 1
    return count * length / np.maximum(time, 1 / np.log10(count * length))
