"""Extending tempered SMC over a range of powers."""

from collections.abc import Iterable

import numpy as np

from pymc_gibbs.sampling.mode_verification import verify_modes
from pymc_gibbs.sampling.progress import ProgressCallback, ignore_progress
from pymc_gibbs.sampling.tempered_smc import TemperedSMC


def cover_powers(
    smc: TemperedSMC, alphas: Iterable[float], report: ProgressCallback = ignore_progress
) -> None:
    """Add stages until there are enough draws between the least and the greatest power."""
    alphas = sorted(alphas)
    low, high = alphas[0], alphas[-1]
    for alpha in {low, high, *([0.0] if low < 0 < high else [])}:
        smc.check_power(alpha)
    if smc.exact:
        return
    nearest = float(np.clip(0, low, high))

    def run_annealing() -> None:
        if not smc.stages and not smc.try_start_at(nearest):
            is_requested = nearest == 0 or not smc.proper
            smc.start_at(0.0 if smc.proper else nearest, smc.draws if is_requested else 0)
        # On the way to the range, the stages only carry particles.
        for goal, draws in ((nearest, 0), (high, smc.draws), (low, smc.draws)):
            origin = min(smc.stages, key=lambda stage: abs(stage.alpha - goal))
            for _ in smc.anneal(origin, goal, draws, smc.draws):
                report(1 - 1 / (1 + len(smc.stages) / 8))

    run_annealing()
    verify_modes(smc, run_annealing)
