"""The time of `pg.sample` with compiled loops, against the same call with NumPy evaluation."""

import math
from unittest.mock import patch

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    build_gibbs_model,
    print_records,
    simulate_data,
    suppress_warnings,
    time_warm_call,
)
from pymc_gibbs.density import term_evaluator
from pymc_gibbs.evaluator.loops import compile_loop_source

LOSSES = ("logistic", "pinball", "squared")
ROW_COUNT, DIMENSION = 100_000, 10


def time_sampling(loss, x, y, *, use_compiled_loops):
    """Return the draws of `beta` and the seconds, which include loading but not compiling loops."""
    threshold = term_evaluator.MIN_ELEMENTS_TO_COMPILE if use_compiled_loops else math.inf
    with patch.object(term_evaluator, "MIN_ELEMENTS_TO_COMPILE", threshold):
        idata, seconds = time_warm_call(
            lambda: pg.sample(build_gibbs_model(loss, x, y), **SAMPLE_OPTIONS)
        )
    loop_count = compile_loop_source.cache_info().currsize
    if bool(loop_count) != use_compiled_loops:
        raise RuntimeError(
            f"Sampling the {loss} loss on {len(y):,} rows loaded {loop_count} compiled loops, "
            f"with {use_compiled_loops=} and MIN_ELEMENTS_TO_COMPILE={threshold}."
        )
    return idata.posterior["beta"].values.reshape(-1, x.shape[1]), seconds


def compare_with_numpy(loss, row_count=ROW_COUNT):
    x, y = simulate_data(loss, row_count, DIMENSION)
    actual, compiled_seconds = time_sampling(loss, x, y, use_compiled_loops=True)
    expected, numpy_seconds = time_sampling(loss, x, y, use_compiled_loops=False)
    differences = abs(actual.mean(axis=0) - expected.mean(axis=0)) / expected.std(axis=0)
    return {
        "Loss": loss,
        "Compiled loops, s": compiled_seconds,
        "NumPy, s": numpy_seconds,
        "Ratio": numpy_seconds / compiled_seconds,
        "Maximum difference in means, sd": differences.max(),
    }


def main():
    suppress_warnings()
    records = [compare_with_numpy(loss) for loss in LOSSES]
    print_records(f"`pg.sample` on {ROW_COUNT:,} rows × {DIMENSION}", records)


if __name__ == "__main__":
    main()
