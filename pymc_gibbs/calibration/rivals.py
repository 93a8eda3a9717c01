"""Other minima of the loss, which another sample of the data could well prefer."""

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.units import Units
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import MIN_BARRIER, compute_barriers
from pymc_gibbs.numerics.units import sum_by_unit
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.modes import describe_point, search_modes

# A minimum whose loss is higher by fewer standard errors than this wins in 1% of samples or more.
FEWEST_ERRORS = 2.33
# In nats. Swapping the labels of a mixture changes no unit's loss by more than the draws do.
LEAST_ERROR = 3.0
DRAWS_COMPARED = 32


def rival_minima(
    density: Density, units: Units, run: Chains, rng: np.random.Generator
) -> list[str]:
    """Say where a separate minimum lies that the data cannot tell from the one that was sampled."""
    if density.measure.hierarchical_names:  # Its peaks lie in funnels, and hold no mass.
        return []
    peaks = search_modes(density, run.flat, rng)[1] if run.maxima is None else run.maxima
    bulk = Gaussian.from_draws(run.flat)
    peaks = peaks[~bulk.with_mean(bulk.mean, 1.5).is_in_bulk(peaks)]
    if not len(peaks):
        return []
    own = rng.choice(run.flat, DRAWS_COMPARED)
    close = could_be_preferred(density, units, peaks, own, least_error=LEAST_ERROR)
    # A peak that the prior makes, as in the neck of a funnel, is no minimum of the loss.
    smooth = density.geometry.continuous_mask
    apart = (
        compute_barriers(lambda x: -density.compute_total_loss(x)[:, 0], peaks, own[0], smooth)
        > MIN_BARRIER
    )
    return [
        f"Another sample could well prefer the mode at {describe_point(density, peak)}, so no "
        "interval around one mode holds its level."
        for peak in peaks[close & apart][:1]
    ]


def could_be_preferred(
    density: Density, units: Units, peaks: np.ndarray, own: np.ndarray, *, least_error: float
) -> np.ndarray:
    """Mark the peaks whose loss another sample could well put below the mean at `own` points."""
    matrix = np.vstack([np.eye(len(peaks)), np.full((len(own), len(peaks)), -1 / len(own))])
    gaps = density.project_losses(np.vstack([peaks, own]), matrix)
    gaps = sum_by_unit(
        gaps, density.expand_to_elements(units.unit_indices), len(units.frequency_weights)
    )
    squares = (np.square(gaps) / np.maximum(units.frequency_weights, 1)[:, None]).sum(axis=0)
    errors = np.sqrt(squares - gaps.sum(axis=0) ** 2 / units.count)
    handicap = np.maximum(
        density.compute_log_reference(own).mean() - density.compute_log_reference(peaks)[:, 0], 0
    )
    return (gaps.sum(axis=0) + handicap < FEWEST_ERRORS * errors) & (errors > least_error)
