"""Effective draws per second against tuned NUTS, and the cost of the pass over the data."""

import sys
import timeit

import numpy as np

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    build_gibbs_model,
    measure_ess_rate,
    measure_tuned_nuts,
    print_table,
    simulate_data,
    suppress_warnings,
)
from benchmarks.real_problems import LARGE_PROBLEMS, SMALL_PROBLEMS
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.numerics.threads import map_parallel

# nutpie's two adaptations are both run on at most this many rows. The better one is run on all.
MAX_TRIAL_ROWS = 5000


def compare_with_nuts(name, problem):
    x, y = problem.x, problem.y
    trial_rows = np.random.default_rng(0).permutation(len(y))[:MAX_TRIAL_ROWS]
    pg.sample(problem.build_model(x[:20_000], y[:20_000]), **SAMPLE_OPTIONS)  # Warm the disk cache.
    adaptation = measure_tuned_nuts(lambda: problem.build_baseline(x[trial_rows], y[trial_rows]))[0]
    _, baseline_rate, baseline_seconds = measure_tuned_nuts(
        lambda: problem.build_baseline(x, y), [adaptation]
    )
    idata, ess_rate, seconds = measure_ess_rate(
        lambda: pg.sample(problem.build_model(x, y), **SAMPLE_OPTIONS)
    )
    method = idata.posterior.attrs["method"]
    size = f"{len(y):,} × {sum(value[0, 0].size for value in idata.posterior.values())}"
    return (
        name,
        size,
        method,
        seconds,
        round(ess_rate),
        adaptation,
        baseline_seconds,
        baseline_rate,
        ess_rate / baseline_rate,
    )


def compute_blocked_loss(x, y, points):
    """Compute the logistic loss in NumPy, on blocks that fit the CPU cache and on all cores."""
    signed = x * (1 - 2 * y)[:, None]

    def compute_chunk(chunk):
        total = np.zeros(len(chunk))
        for start in range(0, len(signed), 256):
            margins = chunk @ signed[start : start + 256].T
            total += np.log1p(np.exp(margins, out=margins), out=margins).sum(axis=1)
        return total

    return np.concatenate(map_parallel(compute_chunk, np.array_split(points, len(points) // 256)))


def time_loss_evaluation():
    for row_count, dimension in [(4000, 10), (100_000, 10), (100_000, 30)]:
        x, y = simulate_data("logistic", row_count, dimension)
        density = Density(read_measure(build_gibbs_model("logistic", x, y)))
        points = np.random.default_rng(0).normal(0, 0.1, (1024, dimension))
        np.testing.assert_allclose(
            density.compute_total_loss(points)[:, 0], compute_blocked_loss(x, y, points)
        )
        calls = [
            lambda: density.compute_total_loss(points),  # noqa: B023
            lambda: density.compute_total_loss(points, gradient=True),  # noqa: B023
            lambda: compute_blocked_loss(x, y, points),  # noqa: B023
        ]
        times = [min(timeit.repeat(call, number=1, repeat=5)) for call in calls]
        yield (
            f"{row_count:,} × {dimension}",
            *(1e9 * time / row_count / len(points) for time in times),
        )


def main(names=()):
    suppress_warnings()
    problems = {
        name: load
        for name, load in (SMALL_PROBLEMS | LARGE_PROBLEMS).items()
        if name in names or not names
    }
    if not names:
        header = ["Logistic loss", "Value", "With the gradient", "Value, hand-written NumPy"]
        print_table("Nanoseconds per row and point", header, time_loss_evaluation())
    header = [
        "Problem",
        "Size",
        "Method",
        "Seconds",
        "ESS/s",
        "nutpie",
        "Seconds",
        "ESS/s",
        "Ratio",
    ]
    print_table(
        "Minimum ESS per second",
        header,
        (compare_with_nuts(n, load()) for n, load in problems.items()),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
