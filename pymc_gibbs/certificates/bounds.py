"""The PAC-Bayes bound over a range of powers, and the stopping rule for annealing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logsumexp, rel_entr

from pymc_gibbs.numerics.replicates import BLOCKS, to_estimate
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.numerics.weights import compute_log_tilt
from pymc_gibbs.sampling.mode_verification import verify_modes
from pymc_gibbs.sampling.tempered_smc import TemperedSMC

type ErrorFunction = Callable[
    [np.ndarray], np.ndarray
]  # The mean error of some rows, at each point.

# The fraction of δ that is reserved for Monte Carlo error. It adds 0.1 nats to the bound's budget.
MONTE_CARLO_FRACTION = 0.1
# The ratio of consecutive candidate powers. The bound is flat near its minimum.
POWER_RATIO = 1.2
# The loss is negligible at powers below 1 / (EXTREME × its range). Only its minimum has mass at
# powers above EXTREME / (the gap between its smallest values).
EXTREME = 50.0
# Annealing ends once most draws have the minimum loss. Reweighting extrapolates by this many
# nats, since a higher power could concentrate on a lower loss that no draw has found.
PLATEAU_EXTRAPOLATION = 2.0
# A reference is narrow enough once its draws' errors differ by this fraction of 1/√n, which is the
# order of the bound's slack.
ERROR_SD_TOLERANCE = 0.1


def invert_binary_kl(risk: np.ndarray, budget: np.ndarray) -> np.ndarray:
    """Return the greatest p whose Bernoulli divergence kl(risk ‖ p) ≤ budget, rounded up."""
    low, high = np.array(risk, dtype=float), np.ones_like(risk, dtype=float)
    for _ in range(50):
        middle = (low + high) / 2
        within = rel_entr(risk, middle) + rel_entr(1 - risk, 1 - middle) <= budget
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return high


@dataclass(frozen=True, eq=False)
class BoundSearch:
    """An SMC run, the `error` on `n` independent units, and the failure probability `delta`."""

    smc: TemperedSMC
    error: ErrorFunction
    n: int
    delta: float

    @property
    def confidence(self) -> float:
        """The term that the bound adds to D(P‖Q), in nats (Maurer, 2004)."""
        delta = self.delta * (1 if self.smc.exact else 1 - MONTE_CARLO_FRACTION)
        return float(np.log(2 * np.sqrt(self.n) / delta))

    def _compute_bound(self, risk: np.ndarray, kl: np.ndarray) -> np.ndarray:
        return invert_binary_kl(np.clip(risk, 0, 1), (np.maximum(kl, 0) + self.confidence) / self.n)

    def _anneal_until_tight(self, draws: int, sd_tolerance: float = -1.0) -> None:
        """Add stages at higher powers until even the best draw could not lower the bound.

        Stop sooner if the standard deviation of the draws' errors falls to `sd_tolerance`.
        """
        smc, log_partition, best = self.smc, 0.0, 1.0
        last = smc.start_at(0.0, draws)
        for stage in smc.anneal(last, np.inf, draws):
            log_partition += logsumexp(
                compute_log_tilt(last.loss, stage.alpha - last.alpha)
            ) - np.log(len(last.loss))
            last, kl = stage, -log_partition - stage.alpha * stage.loss.mean()
            errors = self.error(stage.points[:: max(1, len(stage.points) // smc.kernel.particles)])
            bound, floor = self._compute_bound(
                np.array([errors.mean(), errors.min()]), np.array(kl)
            )
            best = min(best, bound)
            if kl > self.confidence and (
                floor >= best - 1 / self.n or errors.std() <= sd_tolerance
            ):
                break
        verify_modes(smc)

    def _list_powers(self) -> np.ndarray:
        """List the powers to which the estimator can be reweighted."""
        estimator = self.smc.estimator
        gaps = np.unique(estimator.loss[np.isfinite(estimator.loss)])
        gaps = gaps[1:] - gaps[0]
        if not gaps.size:
            return np.ones(1)
        stage_powers = [alpha for alpha in estimator.log_normalizers if alpha]
        low, high = (
            min(stage_powers, default=1 / gaps[-1]) / EXTREME,
            max(stage_powers, default=0.0),
        )
        if estimator.exact:
            high = EXTREME / gaps[0]
        elif np.isinf(self.smc.kernel.choose_next_power(self._last_stage, np.inf)):
            high += PLATEAU_EXTRAPOLATION / gaps[0]
        return np.geomspace(low, high, 2 + int(np.log(high / low) / np.log(POWER_RATIO)))

    @property
    def _last_stage(self) -> Stage:
        return max(self.smc.stages, key=lambda stage: stage.alpha)

    def compute_bounds(self) -> pd.DataFrame:
        """Return the bound at each power, up to one where even the best draw could not lower it."""
        smc = self.smc
        if not smc.exact:
            self._anneal_until_tight(smc.draws)
        estimator, powers = smc.estimator, self._list_powers()
        possible, errors = np.isfinite(estimator.loss), np.zeros(len(estimator.loss))
        errors[possible] = self.error(estimator.points[possible])
        log_partitions, losses, risks = estimator.compute_path(powers, errors)
        table = pd.DataFrame(index=pd.Index(powers, name="alpha"))
        # Both estimates are raised by enough standard errors to hold at all the powers at once.
        margin = stats.t.isf(self.delta * MONTE_CARLO_FRACTION / (2 * len(powers)), BLOCKS - 1)
        raised = []
        for name, values in (("risk", risks), ("kl", -log_partitions - powers[:, None] * losses)):
            table[name] = values[:, 0].clip(0)
            table[f"{name}_se"] = [to_estimate(replicated).se for replicated in values]
            raised.append((table[name] + margin * table[f"{name}_se"]).to_numpy())
        return table.assign(bound=self._compute_bound(*raised))

    def find_reference_power(self) -> tuple[float, np.ndarray | None]:
        """Find a power at which the draws' errors agree, or past which they only fit noise.

        Return it, and draws unless they are exact.
        """
        smc, tolerance = self.smc, ERROR_SD_TOLERANCE / np.sqrt(self.n)
        if smc.exact:
            estimator, powers = smc.estimator, self._list_powers()
            errors = self.error(estimator.points)
            _, _, mean, square = estimator.compute_path(powers, errors, errors**2)
            is_narrow = (square - mean**2)[:, 0] <= tolerance**2
            return float(powers[np.argmax(is_narrow) if is_narrow.any() else -1]), None
        self._anneal_until_tight(0, tolerance)
        top = self._last_stage
        return top.alpha, smc.kernel.move_to_power(top, top.alpha, smc.draws).points
