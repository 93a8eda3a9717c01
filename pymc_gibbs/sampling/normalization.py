"""The normalizing constant of one stage, by bridge sampling."""

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics import bridge
from pymc_gibbs.numerics.tempering import Stage


def estimate_stage_normalizer(
    density: Density, stage: Stage, max_draws: float, rng: np.random.Generator
) -> np.ndarray | None:
    """Return the replicated log normalizing constant, from at most `max_draws` of `stage`.

    Return None if the draws do not overlap the proposal. MBAR then derives the constant from the
    other stages.
    """
    stride = max(1, int(np.ceil(len(stage.loss) / max_draws)))
    try:
        return bridge.estimate_log_normalizer(
            density.evaluate, density.geometry, stage.alpha, stage.points[::stride], rng
        )
    except ConvergenceError:
        return None
