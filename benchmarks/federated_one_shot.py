"""Accuracy of summaries, against the pooled posterior and three baselines.

Run as ``python -m benchmarks.federated_one_shot``. Arguments select problems by name.
"""

import sys
from contextlib import suppress

import numpy as np

import pymc_gibbs as pg
from benchmarks.common import SAMPLE_OPTIONS, print_records, suppress_warnings
from benchmarks.federated_problems import (
    PooledPosterior,
    Problem,
    compute_gaussian_kl,
    compute_moments,
    fit_baselines,
    load_problems,
    select_problems,
)
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure

DRAWS = 8_000


def compare_with_baselines(problem: Problem) -> dict[str, object]:
    """Compare the methods on the sites whose summaries pass the disclosure checks."""
    summaries = {}
    for name, rows in problem.sites.items():
        with suppress(pg.federated.DisclosureError):
            summaries[name] = pg.federated.summarize(
                problem.build_model(rows), site=name, **SAMPLE_OPTIONS
            )
    sites = [problem.sites[name] for name in summaries]
    pooled = PooledPosterior(problem.build_model(np.concatenate(sites)), DRAWS)
    settings = {"max_distortion": np.inf, "draws": DRAWS // 4} | SAMPLE_OPTIONS
    result = pg.federated.aggregate(summaries, problem.build_model(), **settings)
    fits = fit_baselines(problem, sites, DRAWS, np.random.default_rng(0))
    baseline_kls = {
        name: compute_gaussian_kl(compute_moments(pooled.points), fit) for name, fit in fits.items()
    }
    # The baselines are Gaussian, so the aggregate's Gaussian fit is also compared.
    values = {name: draws.values for name, draws in result.idata.posterior.items()}
    values = {name: draws.reshape(-1, *draws.shape[2:]) for name, draws in values.items()}
    points = Density(read_measure(problem.build_model())).space.unconstrain(values)
    gaussian_fit_kl = compute_gaussian_kl(compute_moments(pooled.points), compute_moments(points))
    row = {
        "Problem": problem.name,
        "Sites": f"{len(sites)} of {len(problem.sites)}",
        **{name: f"{kl:.2g}" for name, kl in baseline_kls.items()},
        "One shot": f"{pooled.compute_kl(result):.2g}",
        "One shot, Gaussian fit": f"{gaussian_fit_kl:.2g}",
        "Reported": f"{result.distortion.value:.2g}",
    }
    print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
    return row


def main() -> None:
    suppress_warnings()
    print_records(
        "KL from the pooled posterior",
        [compare_with_baselines(problem) for problem in select_problems(load_problems())],
    )


if __name__ == "__main__":
    main()
