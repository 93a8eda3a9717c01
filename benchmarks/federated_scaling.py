"""Size and time of federated learning, on simulated logistic regressions.

Run as ``python -m benchmarks.federated_scaling``.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    print_records,
    suppress_warnings,
    time_call,
    time_warm_call,
)
from benchmarks.federated_problems import (
    Problem,
    compute_gaussian_kl,
    compute_moments,
    estimate_kl,
    fit_laplace,
    multiply_gaussians,
)
from pymc_gibbs.density.density import Density
from pymc_gibbs.federated.site.site import Site
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.sampling.posterior import draw_posterior
from pymc_gibbs.sampling.progress import track_computation


def simulate_problem(site_count: int, rows_per_site: int, dimension: int) -> Problem:
    rng = np.random.default_rng(dimension)
    X = np.column_stack(
        [
            np.ones(site_count * rows_per_site),
            rng.normal(size=(site_count * rows_per_site, dimension - 1)),
        ]
    )
    y = rng.logistic(size=len(X)) < X @ rng.normal(size=dimension) / np.sqrt(dimension)
    return Problem(
        "simulated", "logistic", X, y.astype(float), np.repeat(np.arange(site_count), rows_per_site)
    )


def measure_kilobytes(message: pg.federated.Message) -> str:
    with tempfile.TemporaryDirectory() as directory:
        return f"{message.save(Path(directory) / 'message.npz').stat().st_size / 1000:.0f}"


def time_summarize(row_count: int) -> dict[str, object]:
    model = simulate_problem(1, row_count, 10).build_model(np.arange(row_count))
    message, summarize_seconds = time_warm_call(
        pg.federated.summarize, model, site="a", **SAMPLE_OPTIONS
    )
    _, sample_seconds = time_warm_call(pm.sample, model=model, **SAMPLE_OPTIONS)
    return {
        "Rows": f"{row_count:,}",
        "Message, KB": measure_kilobytes(message),
        "summarize, s": f"{summarize_seconds:.1f}",
        "pm.sample, s": f"{sample_seconds:.1f}",
        "Ratio": f"{summarize_seconds / sample_seconds:.2f}",
    }


def time_aggregate() -> list[dict[str, object]]:
    """Time `aggregate` on up to 1,000 message files, which are renamed copies of ten summaries."""
    problem = simulate_problem(10, 500, 10)
    summaries = [
        pg.federated.summarize(problem.build_model(rows), site=s, **SAMPLE_OPTIONS)
        for s, rows in problem.sites.items()
    ]
    times = {}
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            replace(summaries[k % 10], site=str(k)).save(f"{directory}/{k}.npz")
            for k in range(1000)
        ]
        for count in (10, 100, 1000):
            _, times[count] = time_warm_call(
                pg.federated.aggregate, paths[:count], problem.build_model(), **SAMPLE_OPTIONS
            )
    return [
        {"Message files": f"{count:,}", "aggregate, s": f"{t:.1f}", "Ratio": f"{t / times[10]:.1f}"}
        for count, t in times.items()
    ]


def time_masked_round(site_count: int = 100) -> dict[str, object]:
    """Time one round, at every site and the coordinator, with and without masks."""
    problem = simulate_problem(site_count, 400, 5)
    models = {name: problem.build_model(rows) for name, rows in problem.sites.items()}
    keys = {name: pg.federated.Key.generate(name) for name in models}

    def run_round(request, keys):
        shares = [
            pg.federated.summarize(
                model, site=name, around=request, key=keys.get(name), **SAMPLE_OPTIONS
            )
            for name, model in models.items()
        ]
        pg.federated.aggregate(shares, problem.build_model(), **SAMPLE_OPTIONS)
        return shares[0]

    rosters = list(models), {name: key.public for name, key in keys.items()}
    unmasked, masked = (
        pg.federated.start(models["0"], roster, **SAMPLE_OPTIONS) for roster in rosters
    )
    _, unmasked_seconds = time_call(run_round, unmasked, {})
    share, masked_seconds = time_call(run_round, masked, keys)
    return {
        "Sites": site_count,
        "Masked share, KB": measure_kilobytes(share),
        "Request, KB": measure_kilobytes(masked),
        "Unmasked, s": f"{unmasked_seconds:.1f}",
        "Masked, s": f"{masked_seconds:.1f}",
        "Ratio": f"{masked_seconds / unmasked_seconds:.2f}",
    }


def measure_distortion(dimension: int) -> dict[str, object]:
    problem, rng = simulate_problem(4, 20 * dimension, dimension), np.random.default_rng(0)
    pooled = Density(read_measure(problem.build_model(np.arange(len(problem.y)))))
    points = draw_posterior(pooled, rng, draws=500, chains=2).flat
    sites = [
        Site(read_measure(problem.build_model(rows)), name, min_subjects=None)
        for name, rows in problem.sites.items()
    ]
    # Draws are too noisy to compare Gaussians in high dimension, so both sides are Laplace fits.
    fits = [fit_laplace(s.density, (s.core.mean, s.core.scale @ s.core.scale.T)) for s in sites]
    baseline_kl = compute_gaussian_kl(
        fit_laplace(pooled, compute_moments(points)), multiply_gaussians(fits)
    )
    row: dict[str, object] = {
        "Parameters": dimension,
        "Rows per site": 20 * dimension,
        "MAP + Hessian": f"{baseline_kl:.3g}",
    }
    request, true_loss = None, pooled.evaluate(points).loss
    for round_number in (1, 2):
        with track_computation("", False):
            messages = [
                site.compute_share(request) if request else site.compute_summary(rng)
                for site in sites
            ]
        result = pg.federated.aggregate(
            messages, problem.build_model(), max_distortion=np.inf, **SAMPLE_OPTIONS
        )
        request = result.request
        loss = (
            Density(read_measure(result.model, allow_aggregate=True))
            .evaluate(points, gradient=False)
            .loss
        )
        row[f"Round {round_number}, true (estimate)"] = (
            f"{estimate_kl(loss - true_loss):.2g} ({result.distortion.value:.2g})"
        )
    return row | {"Message, KB": measure_kilobytes(messages[0])}


def main() -> None:
    suppress_warnings()
    print_records(
        "One site with 10 parameters", [time_summarize(rows) for rows in (200, 2_000, 20_000)]
    )
    print_records("The coordinator, with 10 parameters", time_aggregate())
    print_records("A round of shares, with 5 parameters", [time_masked_round()])
    print_records(
        "KL from the pooled posterior of four sites", [measure_distortion(d) for d in (10, 50, 200)]
    )


if __name__ == "__main__":
    main()
