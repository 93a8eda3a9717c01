"""The time that the sandwich takes, against one pg.sample and against a bootstrap by NUTS."""

import numpy as np
import pymc as pm

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    build_baseline_loss,
    build_gibbs_model,
    print_table,
    simulate_data,
    suppress_warnings,
    time_call,
    time_warm_call,
)

PROBLEMS = [
    ("squared", 500, 3),
    ("pinball", 500, 3),
    ("logistic", 10_000, 10),
    ("pinball", 10_000, 10),
    ("logistic", 100_000, 30),
    ("squared", 5000, 200),
    ("logistic", 1_000_000, 5),
]
REFIT_COUNT = 200
# On larger problems the refits would take from many minutes to days.
BOOTSTRAP_PROBLEMS = PROBLEMS[:3]


def run_bootstrap(loss, x, y):
    """Compile once, and run each refit as two short parallel chains."""
    import nutpie

    rng = np.random.default_rng(0)
    with pm.Model() as model:
        prediction = x @ pm.Normal("beta", 0, 2.5, shape=x.shape[1])
        counts = pm.Data("counts", np.ones(len(y)))
        pm.Potential("fit", -(counts * build_baseline_loss(loss, y, prediction)).sum())
    compiled = nutpie.compile_pymc_model(model)
    options = {"chains": 2, "tune": 200, "draws": 250, "save_warmup": False, "progress_bar": False}
    for seed in range(REFIT_COUNT):
        counts = np.bincount(rng.integers(len(y), size=len(y)), minlength=len(y)) * 1.0
        nutpie.sample(compiled.with_data(counts=counts), seed=seed, **options)


def time_sandwich(loss, row_count, dimension):
    x, y = simulate_data(loss, row_count, dimension)
    _, sample_seconds = time_warm_call(
        lambda: pg.sample(build_gibbs_model(loss, x, y), **SAMPLE_OPTIONS)
    )
    _, sandwich_seconds = time_warm_call(
        lambda: pg.calibrate(build_gibbs_model(loss, x, y), method="sandwich", **SAMPLE_OPTIONS)
    )
    row = (
        f"{loss}, {row_count:,} × {dimension}",
        sandwich_seconds,
        sample_seconds,
        sandwich_seconds / sample_seconds,
    )
    if (loss, row_count, dimension) not in BOOTSTRAP_PROBLEMS:
        return *row, "", ""
    _, bootstrap_seconds = time_call(run_bootstrap, loss, x, y)
    return *row, bootstrap_seconds, bootstrap_seconds / sandwich_seconds


def main():
    suppress_warnings()
    header = ["Problem", "Seconds", "`pg.sample`", "Ratio", f"{REFIT_COUNT} refits", "Speed-up"]
    print_table("The sandwich", header, (time_sandwich(*problem) for problem in PROBLEMS))


if __name__ == "__main__":
    main()
