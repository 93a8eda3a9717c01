"""Hierarchical models: speed against tuned NUTS, `loo(groups=)`, size, and rank uniformity."""

import resource
import sys

import numpy as np
from scipy import special, stats

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    compute_min_ess,
    print_records,
    sample_with_nutpie,
    suppress_warnings,
    time_call,
    time_warm_call,
)
from benchmarks.hierarchical_problems import (
    GLOBAL_NAMES,
    PROBLEMS,
    Problem,
    draw_outcomes,
    simulate_problem,
)

DATA_SET_COUNT, THINNING, REFIT_COUNT = 100, 20, 100


def compute_global_ess(idata):
    names = [name for name in GLOBAL_NAMES if name in idata.posterior]
    idata["posterior"] = idata.posterior.dataset[names]
    return compute_min_ess(idata)


def compare_with_nuts(name):
    problem, baselines = PROBLEMS[name](), {}
    for is_centred in (False, True):

        def sample_baseline(adaptation, is_centred=is_centred, **options):
            return sample_with_nutpie(
                problem.build_model(is_centred=is_centred), adaptation, **options
            )

        sample_baseline("diag", draws=1, tune=1)  # Warm the disk cache.
        # On thousands of effects, the low-rank adaptation takes many times as long.
        for adaptation in ("diag", "low_rank")[: 1 + (problem.group_count <= 1000)]:
            idata, seconds = time_call(sample_baseline, adaptation)
            label = f"{'centred' if is_centred else 'non-centred'}, {adaptation}"
            baselines[label] = compute_global_ess(idata) / seconds
    idata, seconds = time_warm_call(lambda: pg.sample(problem.build_model(), **SAMPLE_OPTIONS))
    method, best = idata.posterior.attrs["method"], max(baselines, key=baselines.get)
    rate = compute_global_ess(idata) / seconds
    record = {
        "Problem": f"{name} ({problem.family})",
        "Rows, groups": f"{len(problem.y):,}, {problem.group_count:,}",
        "Method": method,
        "Seconds": seconds,
        "ESS/s": round(rate),
        "Best nutpie": best,
        "nutpie ESS/s": round(baselines[best]),
        "Ratio": rate / baselines[best],
    }
    print(record, file=sys.stderr, flush=True)
    return record


def compare_with_refits():
    """Refit without each group. Its effect is integrated over the prior by quadrature."""
    problem = simulate_problem("logistic", REFIT_COUNT, 20)
    model, (nodes, weights) = problem.build_model(), special.roots_hermitenorm(41)
    idata = pg.sample(model, **SAMPLE_OPTIONS)
    result, seconds = time_warm_call(pg.loo, idata, model, groups=problem.groups)

    def score_refit(group):
        rows = problem.groups == group
        posterior = pg.sample(pg.unlearn(model, "y", rows=rows), **SAMPLE_OPTIONS).posterior
        means = posterior["beta"].to_numpy() @ problem.x[rows].T
        means = (
            means[..., None, :] + posterior["scale"].to_numpy()[..., None, None] * nodes[:, None]
        )
        densities = np.exp(special.log_expit((2 * problem.y[rows] - 1) * means).sum(axis=-1))
        return np.log((densities @ weights).mean() / weights.sum())

    expected, refit_seconds = time_call(lambda: [*map(score_refit, range(REFIT_COUNT))])
    errors = result.elpd_i.to_numpy() - expected
    return {
        "`pg.loo`, s": seconds,
        "Refits, s": refit_seconds,
        "Ratio": refit_seconds / seconds,
        "Largest error of a score": float(np.abs(errors).max()),
        "Error of the total": float(errors.sum()),
    }


def measure_size(group_count):
    model = simulate_problem("logistic", group_count, 5).build_model()
    idata, seconds = time_call(pg.sample, model, **SAMPLE_OPTIONS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {
        "Groups": group_count,
        "Method": idata.posterior.attrs["method"],
        "Seconds": seconds,
        "Peak GB": peak,
    }


def measure_rank_uniformity(family, group_count, group_size):
    ranks, count, groups = [], 0, np.repeat(np.arange(group_count), group_size)
    for seed in range(DATA_SET_COUNT):
        rng, x = np.random.default_rng([seed, 1]), np.ones((len(groups), 1))
        truth = {
            "beta": rng.normal(0, 2.5, 1),
            "scale": abs(rng.normal(size=1)),
            "effects": rng.normal(size=group_count),
        }
        y = draw_outcomes(family, truth["beta"] + truth["scale"] * truth["effects"][groups], rng)
        model = Problem(family, x, y, groups).build_model()
        posterior = pg.sample(model, random_seed=seed, progressbar=False).posterior
        count += posterior.attrs["method"] == "marginalized"
        below = [
            posterior[name].to_numpy().reshape(4000, -1)[::THINNING, 0] < value[0]
            for name, value in truth.items()
        ]
        ranks.append((np.sum(below, axis=1) + rng.random(3)) / (4000 / THINNING + 1))
    return {
        "Model": f"{family}, {group_count} groups of {group_size}",
        "Marginalized": f"{count / DATA_SET_COUNT:.0%}",
        "p: intercept, scale, effect": ", ".join(
            f"{stats.kstest(r, 'uniform').pvalue:.2f}" for r in np.transpose(ranks)
        ),
    }


def main(parts=("size", "speed", "loo", "ranks")):
    suppress_warnings()
    if "size" in parts:  # First, since the peak memory is that of the whole process.
        print_records(
            "Groups of 5 binary rows", [measure_size(n) for n in (2000, 2000, 20_000)][1:]
        )
    if names := (PROBLEMS if "speed" in parts else [name for name in parts if name in PROBLEMS]):
        print_records(
            "ESS per second of the worst global parameter", [*map(compare_with_nuts, names)]
        )
    if "loo" in parts:
        print_records(f"{REFIT_COUNT} groups, each held out", [compare_with_refits()])
    if "ranks" in parts:
        designs = ("logistic", 30, 4), ("Poisson", 8, 5)
        print_records(
            f"Ranks on {DATA_SET_COUNT} data sets from the prior",
            [measure_rank_uniformity(*d) for d in designs],
        )


if __name__ == "__main__":
    main(*[sys.argv[1:]] if sys.argv[1:] else [])
