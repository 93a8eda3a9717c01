"""Seconds for every public function as the rows, the parameters and the sites grow."""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    build_gibbs_model,
    print_table,
    simulate_data,
    suppress_warnings,
    time_call,
)

SIZES = [(100, 2), (10_000, 10), (2_000, 50), (100_000, 2)]
SITE_COUNTS = [2, 60, 1000]


def time_public_functions(row_count, dimension):
    """Time each function at one size. Call it in a new process, to isolate the peak memory."""
    suppress_warnings()
    x, y = simulate_data("squared", row_count, dimension)
    pg.log_partition(
        build_gibbs_model("squared", *simulate_data("squared", 50, 2)), **SAMPLE_OPTIONS
    )  # Finish importing.
    seconds = {}

    def run_timed(name, function, *args, **kwargs):
        result, seconds[name] = time_call(function, *args, **kwargs)
        print(f"{row_count} × {dimension}: {name} {seconds[name]:.2f}", file=sys.stderr)
        return result

    model = run_timed("Gibbs", build_gibbs_model, "squared", x, y)
    run_timed("describe", pg.describe, model)
    tempered = run_timed("renormalize", pg.renormalize, model, 0.95)
    run_timed("unlearn", pg.unlearn, model, "beta", rows=[0])
    idata = run_timed("sample", pg.sample, model, **SAMPLE_OPTIONS)
    updated = run_timed("update", pg.update, idata, model, tempered, **SAMPLE_OPTIONS)
    run_timed("equivalence", pg.equivalence, idata, updated)
    run_timed("loo", pg.loo, idata, model)
    run_timed("log_partition, given draws", pg.log_partition, model, idata, **SAMPLE_OPTIONS)
    run_timed("temperature_path", pg.temperature_path, model, [0.3, 1], **SAMPLE_OPTIONS)
    run_timed("constrain", pg.constrain, model, 2.0, **SAMPLE_OPTIONS)
    run_timed("calibrate", pg.calibrate, model, **SAMPLE_OPTIONS)
    run_timed("regularize", pg.regularize, model, "jeffreys", **SAMPLE_OPTIONS)
    return seconds | {"Peak memory, GB": get_max_rss_gigabytes()}


def time_million_rows():
    """Time the functions that evaluate every row at every draw."""
    suppress_warnings()
    model = build_gibbs_model("squared", *simulate_data("squared", 1_000_000, 2))
    idata, seconds = time_call(pg.sample, model, **SAMPLE_OPTIONS)
    rows = [("sample", seconds, get_max_rss_gigabytes())]
    jobs = {
        "unlearn": lambda: pg.unlearn(model, "beta", rows=[0]),
        "update": lambda: pg.update(idata, model, pg.renormalize(model, 0.95), **SAMPLE_OPTIONS),
        "log_partition, given draws": lambda: pg.log_partition(model, idata, **SAMPLE_OPTIONS),
        "loo": lambda: pg.loo(idata, model),
        "calibrate": lambda: pg.calibrate(model, **SAMPLE_OPTIONS),
    }
    for name, job in jobs.items():
        rows.append((name, time_call(job)[1], get_max_rss_gigabytes()))
        print(rows[-1], file=sys.stderr)
    return rows


def time_many_parameters():
    """Time the functions that need no annealing from the reference."""
    x, y = simulate_data("squared", 2_000, 200)
    model = build_gibbs_model("squared", x, y)
    idata, seconds = time_call(pg.sample, model, **SAMPLE_OPTIONS)
    yield "sample", seconds
    jobs = {
        "update": lambda: pg.update(idata, model, pg.renormalize(model, 0.95), **SAMPLE_OPTIONS),
        "loo": lambda: pg.loo(idata, model),
        "log_partition": lambda: pg.log_partition(model, **SAMPLE_OPTIONS),
        "temperature_path": lambda: pg.temperature_path(model, [0.7, 1], **SAMPLE_OPTIONS),
        "calibrate": lambda: pg.calibrate(model, resamples=200, **SAMPLE_OPTIONS),
    }
    for name, job in jobs.items():
        yield name, time_call(job)[1]


def get_max_rss_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )


def time_site_operations(site_count):
    x, y = simulate_data("squared", 30 * site_count, 5)
    sites = [
        build_gibbs_model("squared", x[rows], y[rows])
        for rows in np.split(np.arange(len(y)), site_count)
    ]
    model, combine_seconds = time_call(pg.combine, sites)
    return {
        "combine": combine_seconds,
        "nest": time_call(pg.nest, sites)[1],
        "unlearn a site": time_call(pg.unlearn, model, "1")[1],
        "sample": time_call(pg.sample, model, **SAMPLE_OPTIONS)[1],
    }


def transpose_columns(columns):
    return [(name, *(column[name] for column in columns)) for name in columns[0]]


def main():
    suppress_warnings()
    # This comes first, since a process starts with its parent's peak memory.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        columns = list(pool.map(time_public_functions, *zip(*SIZES)))
        million = pool.submit(time_million_rows).result()
    print_table(
        "Seconds, by rows × parameters",
        ["", *(f"{n:,} × {d}" for n, d in SIZES)],
        transpose_columns(columns),
    )
    print_table("2,000 rows × 200", ["", "Seconds"], time_many_parameters())
    print_table("1,000,000 rows × 2", ["", "Seconds", "Peak memory so far, GB"], million)
    time_site_operations(2)
    print_table(
        "Seconds, by sites of 30 rows",
        ["", *(f"{n:,}" for n in SITE_COUNTS)],
        transpose_columns([time_site_operations(n) for n in SITE_COUNTS]),
    )


if __name__ == "__main__":
    main()
