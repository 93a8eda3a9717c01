"""Tail quantiles of `pg.sample` on irregular posteriors, against exact draws.

An error is counted when the 2.5% or 97.5% quantile of the first or the last element is off by over
4 of ArviZ's Monte Carlo standard errors. Exact independent draws show what chance allows.
"""

import sys
import time
import warnings
from collections import Counter

import arviz as az
import numpy as np

import pymc_gibbs as pg
from tests.irregular_targets import TARGETS

SEED_COUNT, MAX_Z_SCORE, PROBABILITIES = 25, 4, (0.025, 0.975)


def compute_z_scores(draws, expected):
    """Standardize the quantile errors of draws of shape (chains, draws, 2)."""
    errors = [
        [az.mcse(draws[..., index], method="quantile", prob=p) for index in range(2)]
        for p in PROBABILITIES
    ]
    return (np.quantile(draws, PROBABILITIES, axis=(0, 1)) - expected) / np.array(errors, float)


def measure_target(name, seed_count):
    model, draw_exact = TARGETS[name]()
    rng = np.random.default_rng(0)
    expected = np.quantile(draw_exact(rng, 4_000_000), PROBABILITIES, axis=0)
    actual, exact, methods, seconds, warning_count = [], [], Counter(), [], 0
    for seed in range(seed_count):
        started = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            posterior = pg.sample(model, random_seed=seed, progressbar=False).posterior
        seconds.append(time.perf_counter() - started)
        methods[posterior.attrs["method"]] += 1
        warning_count += posterior.attrs["convergence"] != "All checks passed."
        actual.append(compute_z_scores(posterior["x"].to_numpy()[..., [0, -1]], expected))
        exact.append(compute_z_scores(draw_exact(rng, 4000).reshape(4, 1000, 2), expected))
    error_counts = [int((np.abs(z) > MAX_Z_SCORE).sum()) for z in (actual, exact)]
    print(
        f"{name:28} errors {error_counts[0]:2} (exact {error_counts[1]}) of {4 * seed_count}, "
        f"largest {np.abs(actual).max():5.1f}, rms {np.sqrt(np.mean(np.square(actual))):4.2f}, "
        f"warnings {warning_count:2}, {np.median(seconds):.2f} s, {dict(methods)}",
        flush=True,
    )
    return error_counts


def main(names=TARGETS, seed_count=SEED_COUNT):
    actual, exact = np.sum([measure_target(name, seed_count) for name in names], axis=0)
    print(f"In all: {actual} errors, and {exact} with exact draws.")


if __name__ == "__main__":
    main(sys.argv[1:] or TARGETS)
