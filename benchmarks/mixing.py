"""The time and the results of the vectorized R-hat and bulk ESS, against those of ArviZ."""

import arviz as az
import numpy as np
import xarray as xr

from benchmarks.common import print_records, suppress_warnings, time_call
from pymc_gibbs.numerics.mixing import compute_rhat_and_ess

ELEMENT_COUNTS = (10, 1000, 10_000)
CHAIN_COUNT, DRAW_COUNT, MAX_AUTOCORRELATION = 4, 1000, 0.9


def simulate_chains(element_count):
    """Return stationary AR(1) chains of shape (elements, chains, draws).

    The autocorrelation increases over the elements, from 0 to `MAX_AUTOCORRELATION`.
    """
    draws = np.random.default_rng(0).normal(size=(element_count, CHAIN_COUNT, DRAW_COUNT))
    autocorrelation = np.linspace(0, MAX_AUTOCORRELATION, element_count)[:, None]
    draws[..., 1:] *= np.sqrt(1 - autocorrelation**2)[..., None]
    for index in range(1, DRAW_COUNT):
        draws[..., index] += autocorrelation * draws[..., index - 1]
    return draws


def compute_arviz_rhat_and_ess(draws):
    posterior = xr.Dataset({"x": (("element", "chain", "draw"), draws)})
    rhat, ess = az.rhat(posterior, method="rank"), az.ess(posterior, method="bulk")
    return rhat["x"].values, ess["x"].values


def time_diagnostics(compute_diagnostics, draws):
    """Return the result and the median seconds of up to five calls, stopping after two seconds."""
    compute_diagnostics(draws[:2])  # Exclude lazy imports and any compilation.
    times = []
    while len(times) < 5 and sum(times) < 2:
        result, seconds = time_call(compute_diagnostics, draws)
        times.append(seconds)
    return result, float(np.median(times))


def compare_with_arviz(element_count):
    draws = simulate_chains(element_count)
    (rhat, ess), seconds = time_diagnostics(compute_rhat_and_ess, draws)
    (arviz_rhat, arviz_ess), arviz_seconds = time_diagnostics(compute_arviz_rhat_and_ess, draws)
    return {
        "Elements": f"{element_count:,}",
        "Vectorized, s": seconds,
        "ArviZ, s": arviz_seconds,
        "Ratio": arviz_seconds / seconds,
        "Maximum difference in R-hat": abs(rhat - arviz_rhat).max(),
        "Maximum difference in ESS, %": 100 * abs(ess / arviz_ess - 1).max(),
    }


def main():
    suppress_warnings()
    records = [compare_with_arviz(element_count) for element_count in ELEMENT_COUNTS]
    print_records(f"R-hat and bulk ESS of {CHAIN_COUNT} chains of {DRAW_COUNT:,} draws", records)


if __name__ == "__main__":
    main()
