"""Choosing how to draw from a posterior."""

from collections.abc import Collection
from typing import Any

import numpy as np
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.draws import to_datatree
from pymc_gibbs.sampling.independence import fit_gaussian_approximation, sample_independence
from pymc_gibbs.sampling.marginalized import sample_marginalized
from pymc_gibbs.sampling.multimodal import correct_mode_weights
from pymc_gibbs.sampling.nuts import sample_nuts
from pymc_gibbs.sampling.power_range import cover_powers
from pymc_gibbs.sampling.progress import track_computation
from pymc_gibbs.sampling.radial import move_radially
from pymc_gibbs.sampling.smc_draws import draw_chains
from pymc_gibbs.sampling.tempered_smc import MIN_STAGE_DRAWS, TemperedSMC

# In a larger model, looking for latent blocks costs less than fitting a Gaussian to everything.
MIN_LATENT_SIZE = 32


def draw_posterior(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: int = 1000,
    chains: int = 4,
    progressbar: Any = False,
    only_nuts: bool = False,
    weigh_modes: bool = True,
    gaussian: Gaussian | None = None,
    **settings: Any,
) -> Chains:
    """Use independent proposals where they fit, tempering without a useful gradient, else NUTS.

    The proposals are of the global variables alone, if the others can be integrated out.
    A `gaussian` that is near the posterior saves finding one. `settings` are for NUTS.
    """
    if not only_nuts:
        with track_computation("Sampling", bool(progressbar), transient=True) as report:
            size = {"draws": draws, "chains": chains}
            is_latent_first = density.measure.hierarchical_names or (
                gaussian is None and density.size > MIN_LATENT_SIZE
            )
            if is_latent_first and (
                result := sample_marginalized(density, rng, report=report, **size)
            ):
                return result
            gaussian = fit_gaussian_approximation(density, 1.0, rng, gaussian)
            result = (
                sample_independence(density, gaussian, rng, report=report, **size)
                if gaussian
                else None
            )
            if not (result or is_latent_first):
                result = sample_marginalized(density, rng, report=report, **size)
            if result:
                return result
            if density.geometry.discrete.any() or has_discontinuities(density):
                smc = TemperedSMC(density, rng, draws=MIN_STAGE_DRAWS)
                cover_powers(smc, [1.0], report)
                return draw_chains(smc, 1.0, rng, draws, chains)
    run = sample_nuts(
        density,
        rng,
        draws=draws,
        chains=chains,
        progressbar=progressbar,
        near=gaussian,
        escalate=not only_nuts,
        **settings,
    )
    if not weigh_modes:
        return run
    with track_computation("Weighing modes", show=False):
        run = correct_mode_weights(density, run, rng)
        return move_radially(density, run, rng, 1.0) if run.method == "nuts" else run


def build_datatree(
    density: Density, chains: Chains, var_names: Collection[str] | None = None
) -> xr.DataTree:
    """Label the draws, with the statistics by which they can later be matched to their model."""
    idata = to_datatree(density, chains.points, var_names)
    idata["sample_stats"] = xr.DataTree(chains.statistics)
    idata["posterior"].attrs["method"] = chains.method
    return idata
