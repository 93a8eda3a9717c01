"""Drawing chains at one power from the stages of tempered SMC."""

import numpy as np
from scipy.special import softmax

from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.draws import count_total_draws
from pymc_gibbs.sampling.tempered_smc import TemperedSMC


def draw_chains(
    smc: TemperedSMC, alpha: float, rng: np.random.Generator, draws: int, chains: int
) -> Chains:
    """Draw from the measure at a power that the stages cover."""
    count = count_total_draws(draws, chains)
    if alpha == 0 and smc.rounded_names:
        points = smc.fork(rng).draw_reference(count)[0]
    elif smc.exact:
        points = rng.choice(
            smc.estimator.points, count, p=softmax(smc.estimator.compute_log_weights(alpha))
        )
    else:
        # A stage at that very power needs no reweighting, nor the normalizing constants of the
        # others.
        stage_points = next((stage.points for stage in smc.stages if stage.alpha == alpha), None)
        points, log_weights = (
            (smc.estimator.points, smc.estimator.compute_log_weights(alpha))
            if stage_points is None
            else (stage_points, 0 * stage_points[:, 0])
        )
        points = (
            smc.fork(rng)
            .kernel.resample_and_move(points, log_weights, alpha, count, thin=True)
            .points
        )
        points = points[np.arange(count) * len(points) // count]
    logp = smc.density.evaluate(points, alpha, gradient=False).logp
    return Chains.from_points(points.reshape(chains, draws, -1), "tempering", lp=logp)
