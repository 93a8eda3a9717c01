"""Unit-free differences between two runs, with Monte Carlo errors, on NumPy arrays.

A run of one scalar parameter is an array of shape (chains, draws). Differences are a minus b.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy import special, stats

TAIL = 0.05
MAX_LEVELS = 20
MAX_PAIRS = 300


class Difference(NamedTuple):
    """One statistic of a minus the same statistic of b."""

    statistic: str
    value: float
    se: float
    detail: str = ""


@dataclass(frozen=True)
class ElementComparison:
    """How two runs of one scalar parameter differ, and how well each has mixed."""

    differences: list[Difference]
    ess: tuple[float, float]
    r_hat: tuple[float, float]
    heavy_tailed: bool = False


class _Run:
    """The moments of one run, and the smallest effective sample size behind its errors."""

    def __init__(self, draws: np.ndarray) -> None:
        self.draws = draws
        self.min_ess = float(draws.size)
        self.constant = draws.min() == draws.max()
        self.mean = draws.mean()
        self.sd = 0.0 if self.constant else draws.std()
        self.standard = (draws - self.mean) / (self.sd or np.inf)
        self.squares = self.standard**2
        self.kurtosis = np.mean(self.squares**2)

    def compute_ess(self, series: np.ndarray) -> float:
        ess = float(array_stats.ess(series, method="mean"))
        self.min_ess = min(self.min_ess, ess)
        return ess

    def compute_mcse(self, series: np.ndarray) -> float:
        return series.std() / np.sqrt(self.compute_ess(series))

    def compute_rhat(self) -> float:
        if self.constant:
            return 1.0
        chains = self.draws
        if len(chains) == 1:
            half = chains.size // 2
            chains = chains[0, : 2 * half].reshape(2, half)
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(array_stats.rhat(chains))

    def compute_log_sd(self, other: _Run) -> tuple[float, float]:
        if self.constant:
            # An event may be too rare to have been drawn, so impute one from the other run.
            moves = other.draws[other.draws != self.draws.flat[0]] - self.mean
            return np.log(np.mean(moves**2) / self.draws.size) / 2, np.sqrt(0.5)
        return np.log(self.sd), self.compute_mcse(self.squares) / 2

    def compute_log_iqr(self) -> tuple[float, float]:
        iqr = stats.iqr(self.draws)
        low, high = (array_stats.mcse(self.draws, method="quantile", prob=p) for p in (0.25, 0.75))
        # The errors of the two quartiles have a correlation of 1/3.
        return np.log(iqr), np.sqrt(low**2 + high**2 - 2 / 3 * low * high) / iqr

    def compute_probit(self, event: np.ndarray) -> tuple[float, float]:
        p = (event.sum() + 0.5) / (event.size + 1)
        z = special.ndtri(p)
        return z, np.sqrt(p * (1 - p) / self.compute_ess(event) * 2 * np.pi) * np.exp(z**2 / 2)


def compare_marginals(a: np.ndarray, b: np.ndarray) -> ElementComparison:
    """Compare the location, scale and tails of one scalar parameter."""
    pooled = np.concatenate([a.ravel(), b.ravel()])
    levels = np.unique(pooled)
    if levels.size == 1:
        return ElementComparison([Difference("mean", 0.0, 0.0)], (a.size, b.size), (1.0, 1.0))
    discrete = bool(np.all(levels == np.round(levels)))
    first_run, second_run = _Run(a), _Run(b)
    heavy_tailed = not discrete and _has_unreliable_moments(first_run, second_run)

    if heavy_tailed:
        differences = [_compare_means(*map(_Run, compute_normal_scores(a, b)))]
        differences.append(
            _subtract_estimates("sd", first_run.compute_log_iqr(), second_run.compute_log_iqr())
        )
    else:
        differences = [_compare_means(first_run, second_run)]
        if first_run.sd or second_run.sd:
            differences.append(
                _subtract_estimates(
                    "sd", first_run.compute_log_sd(second_run), second_run.compute_log_sd(first_run)
                )
            )

    # For normal draws, a difference of probits is the difference of the quantiles in sd. Unlike
    # that, it keeps its precision under skewness and does not jump between discrete values.
    low, high = np.quantile(pooled, [TAIL, 1 - TAIL], method="inverted_cdf")
    if low < levels[-1]:
        differences.append(
            _subtract_estimates(
                "lower_tail",
                second_run.compute_probit(b <= low),
                first_run.compute_probit(a <= low),
            )
        )
    if high > levels[0]:
        differences.append(
            _subtract_estimates(
                "upper_tail",
                first_run.compute_probit(a >= high),
                second_run.compute_probit(b >= high),
            )
        )

    if discrete and 2 < levels.size <= MAX_LEVELS:  # Categories have no order to take moments of.
        for level in levels:
            frequency = _compare_means(_Run(1.0 * (a == level)), _Run(1.0 * (b == level)))
            differences.append(Difference("level", frequency.value, frequency.se, f"{level:.0f}"))
    return ElementComparison(
        differences,
        (first_run.min_ess, second_run.min_ess),
        (first_run.compute_rhat(), second_run.compute_rhat()),
        heavy_tailed,
    )


def _subtract_estimates(
    statistic: str, a: tuple[float, float], b: tuple[float, float]
) -> Difference:
    return Difference(statistic, a[0] - b[0], np.hypot(a[1], b[1]))


def _compare_means(first_run: _Run, second_run: _Run) -> Difference:
    unit = np.hypot(first_run.sd, second_run.sd) / np.sqrt(2)
    if unit == 0:
        return Difference("mean", np.copysign(np.inf, first_run.mean - second_run.mean), 0.0)
    a, b = (
        (run.mean / unit, run.sd / unit * run.compute_mcse(run.standard))
        for run in (first_run, second_run)
    )
    return _subtract_estimates("mean", a, b)


def _has_unreliable_moments(first_run: _Run, second_run: _Run) -> bool:
    """Whether both runs have tails so heavy that a few draws determine the sd."""
    lighter, heavier = sorted((first_run.kurtosis, second_run.kurtosis))
    if (
        lighter < 6
        or heavier < 12
        or stats.iqr(first_run.draws) == 0
        or stats.iqr(second_run.draws) == 0
    ):
        return False
    # Size / kurtosis is the effective number of draws for the variance. If large, a difference
    # in sd is real, and ranks would hide it. The threshold is high as errors are underestimated.
    ratio = _subtract_estimates(
        "sd", first_run.compute_log_sd(second_run), second_run.compute_log_sd(first_run)
    )
    carriers = min(run.draws.size / run.kurtosis for run in (first_run, second_run))
    return not (carriers >= 25 and abs(ratio.value) > 6 * ratio.se)


def compute_normal_scores(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map both runs through the one increasing function that makes their pooled draws normal."""
    ranks = stats.rankdata(np.concatenate([a.ravel(), b.ravel()]))
    scores = special.ndtri((ranks - 0.5) / ranks.size)
    return scores[: a.size].reshape(a.shape), scores[a.size :].reshape(b.shape)


def compare_correlations(
    a: Sequence[np.ndarray], b: Sequence[np.ndarray]
) -> Iterator[tuple[int, int, Difference]]:
    """Compare the Fisher z of every pair of varying parameters.

    Yields the positions and the difference of the `MAX_PAIRS` pairs that differ most. Only they
    get a standard error, which is the costly part.
    """
    if len(a) < 2:
        return
    first, second = np.triu_indices(len(a), 1)
    r_a, r_b = (np.corrcoef(np.reshape(run, (len(run), -1)))[first, second] for run in (a, b))
    gaps = _compute_fisher_z(r_a) - _compute_fisher_z(r_b)
    for pair in np.sort(np.argsort(-abs(gaps))[:MAX_PAIRS]):
        i, j = first[pair], second[pair]
        # A parameter and its transform have no dependence to compare, only a noisy correlation.
        direction = _get_monotone_direction(a[i], a[j])
        if direction == 0 or direction != _get_monotone_direction(b[i], b[j]):
            se = np.hypot(
                _compute_fisher_se(a[i], a[j], r_a[pair]), _compute_fisher_se(b[i], b[j], r_b[pair])
            )
            yield i, j, Difference("correlation", gaps[pair], se)


_PERFECT = 1 - 1e-10


def _compute_fisher_z(r: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(r, -_PERFECT, _PERFECT))


def _compute_fisher_se(x: np.ndarray, y: np.ndarray, r: float) -> float:
    """The error of a Fisher z from its influence function, so with no assumption of normality."""
    if abs(r) >= _PERFECT:
        return 0.0
    first_run, second_run = _Run(x), _Run(y)
    influence = (
        first_run.standard * second_run.standard - r * (first_run.squares + second_run.squares) / 2
    )
    return float(array_stats.mcse(influence / (1 - r**2), method="mean"))


def _get_monotone_direction(x: np.ndarray, y: np.ndarray) -> int:
    """+1 if y is an increasing function of x, -1 if a decreasing one, otherwise 0."""
    order = np.argsort(x, axis=None)
    x_steps, y_steps = np.sign(np.diff(x.flat[order])), np.sign(np.diff(y.flat[order]))
    return int(np.array_equal(x_steps, y_steps)) - int(np.array_equal(x_steps, -y_steps))
