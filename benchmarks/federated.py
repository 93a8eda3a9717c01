"""Accuracy of shares against the pooled posterior, with all sites, initialized at the largest.

Run as ``python -m benchmarks.federated``. Arguments select the problems whose names contain them.
"""

import sys
from itertools import chain

import numpy as np

import pymc_gibbs as pg
from benchmarks.common import SAMPLE_OPTIONS, print_records, suppress_warnings
from benchmarks.federated_problems import (
    PooledPosterior,
    Problem,
    load_problems,
    load_sparse_problems,
    select_problems,
)
from pymc_gibbs.federated.site.site import Site
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.sampling.progress import track_computation


def measure_distortion(problem: Problem) -> dict[str, object]:
    pooled = PooledPosterior(problem.build_model(np.arange(len(problem.y))))
    row: dict[str, object] = {"Problem": f"{problem.name} ({problem.loss})"}
    # Masks cancel in the sum, so the shares are unmasked, as in `pg.federated.run`.
    sites = [
        Site(read_measure(problem.build_model(rows)), name, min_subjects=None)
        for name, rows in problem.sites.items()
    ]
    coordinator_model = problem.build_model(max(problem.sites.values(), key=len))
    request = pg.federated.start(coordinator_model, problem.sites.keys(), **SAMPLE_OPTIONS)
    row |= {"Sites": len(sites), "Parameters": pooled.points.shape[1]}
    for name in ("Round 1", "Round 2"):
        with track_computation("", False):
            shares = [site.compute_share(request) for site in sites]
        result = pg.federated.aggregate(
            shares, problem.build_model(), max_distortion=np.inf, **SAMPLE_OPTIONS
        )
        request, suffix = result.request, "" if result.measured else " (estimated)"
        row[f"{name}, true"] = f"{pooled.compute_kl(result):.2g}"
        row[f"{name}, reported"] = f"{result.distortion.value:.2g}{suffix}"
    print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
    return row


def main() -> None:
    suppress_warnings()
    rows = [
        measure_distortion(problem)
        for problem in select_problems(chain(load_problems(), load_sparse_problems()))
    ]
    print_records("KL from the pooled posterior", rows)


if __name__ == "__main__":
    main()
