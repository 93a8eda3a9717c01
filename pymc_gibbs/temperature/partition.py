"""The log partition function, K of equation 3 in RR-9613."""

from functools import partial

import numpy as np
import xarray as xr

from pymc_gibbs.density.density import DEFAULT_EVALUATIONS, Density
from pymc_gibbs.density.reference import is_normalized
from pymc_gibbs.density.verification import guard_evaluation, verify_density
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.measure.reading import Model, find_approximations, read_measure
from pymc_gibbs.numerics import bridge
from pymc_gibbs.numerics.replicates import to_estimate
from pymc_gibbs.results import Estimate
from pymc_gibbs.sampling.convergence import require_mixing
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.matching import get_verified_points
from pymc_gibbs.sampling.modes import find_missed_modes
from pymc_gibbs.sampling.power_range import cover_powers
from pymc_gibbs.sampling.progress import track_computation
from pymc_gibbs.sampling.tempered_smc import SMC_EVALUATIONS, TemperedSMC
from pymc_gibbs.temperature.marginal_powers import MarginalPowers


@guard_evaluation
def log_partition(
    model: Model | None = None,
    idata: xr.DataTree | None = None,
    *,
    draws: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Estimate:
    r"""Estimate the log partition function, which for a likelihood is the log marginal likelihood.

    .. math:: K = \log \int \exp\Big(-\sum_i w_i\, \ell_i(\theta)\Big)\, dQ(\theta)

    Q is normalized whenever it is proper. On a finite support the sum is exact. The effects of
    a large hierarchical model are integrated out, and only its global variables are sampled.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default, the model in context.
    idata : xarray.DataTree, optional
        Draws of the model, to be reused by bridge sampling. Without them, or if they miss a mode,
        tempered SMC runs from the reference, which estimates the mass of each mode.
    draws : int, optional
        The number of draws to make. The default decreases with the model's size.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    Estimate

    Raises
    ------
    ImproperError
        If the integral diverges.

    See Also
    --------
    temperature_path : K over a range of powers.
    loo : Compare models by leave-one-out scores.

    References
    ----------
    Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity,
    Statistica Sinica 6(4).

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> round(pg.log_partition(model, random_seed=1, progressbar=False).value, 1)
    -3.2
    """
    rng = make_generator(random_seed)
    # The coding of a formula does not change the integral.
    measure = read_measure(model, check=False, allow_aggregate=True)
    if not all(term.has_constant for term in find_approximations(measure).values()):
        raise GibbsError(
            "This aggregate knows its loss only up to a constant, since it is robust or from files "
            "of version 1. Aggregate the answers to its .request, without robust=True."
        )
    density = Density(measure, SMC_EVALUATIONS if idata is None else DEFAULT_EVALUATIONS)
    smc = TemperedSMC(density, rng, draws, max_bridge_draws=np.inf)
    with track_computation("Integrating", progressbar and not smc.exact) as report:
        smc.check_power(1.0)
        chains = None if idata is None or smc.exact else get_verified_points(density, idata, rng)
        marginal = MarginalPowers.from_smc(smc)
        if marginal and (statistics := marginal.compute_statistics(1.0)):
            return to_estimate(statistics["log_partition"])
        if chains is not None:
            require_mixing(density, chains, "idata")
            points = chains.reshape(-1, density.size)
            verify_density(density, points)
            if not find_missed_modes(density, points, rng):
                log_mass = partial(
                    bridge.estimate_log_normalizer, density.evaluate, density.geometry, rng=rng
                )
                log_normalizer = log_mass(1.0, points)
                if smc.proper and not is_normalized(density.space):
                    log_normalizer = log_normalizer - log_mass(
                        0.0, smc.start_at(0.0, smc.draws).points
                    )
                return to_estimate(log_normalizer)
        cover_powers(smc, [1.0], report)
        return to_estimate(smc.estimator.compute_statistics(1.0)["log_partition"])
