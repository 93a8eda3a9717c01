"""How often each method's 95% intervals cover the risk minimizer, and how wide they are."""

import sys

import numpy as np

import pymc_gibbs as pg
from benchmarks.common import print_table, suppress_warnings
from benchmarks.coverage_problems import PROBLEMS, sum_by_group
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.sampling.draws import to_points

DATA_SET_COUNT, SLOW_METHOD_DATA_SET_COUNT, REFIT_COUNT = 500, 100, 200
METHODS = ["sandwich", "analytic", "one λ", "jackknife", "bootstrap"]


def compute_normal_interval(estimate, standard_error):
    return estimate, estimate - 1.96 * standard_error, estimate + 1.96 * standard_error


def calibrate_model(problem, model, data, method, seed):
    options = {"groups": data.get("group"), "random_seed": seed, "progressbar": False}
    return pg.calibrate(model, method=method, var_names=problem.var_names, **options)


def compute_jackknife_interval(problem, model, data, seed):
    """Use the posterior covariance of the parameters with each unit's loss, as in R's IJSE."""
    idata, density = (
        pg.sample(model, random_seed=seed, progressbar=False),
        Density(read_measure(model)),
    )
    draws = np.hstack(
        [idata.posterior[name].values.reshape(4000, -1) for name in problem.var_names]
    )
    points = to_points(density, idata).reshape(4000, -1)
    influence = density.project_losses(points, (draws - draws.mean(axis=0)) / 4000)
    influence = sum_by_group(influence, data["group"]) if "group" in data else influence
    return compute_normal_interval(
        draws.mean(axis=0), influence.std(axis=0, ddof=1) * len(influence) ** 0.5
    )


def compute_bootstrap_interval(problem, data, rng):
    """Return percentile intervals from refitting the frequentist estimate to resampled units."""
    row_count = len(next(iter(data.values())))
    unit_rows = np.arange(row_count).reshape(
        data["group"].max() + 1 if "group" in data else row_count, -1
    )
    estimates = []
    for _ in range(REFIT_COUNT):
        indices = rng.choice(unit_rows, len(unit_rows)).ravel()
        estimates.append(
            problem.fit_estimate({key: column[indices] for key, column in data.items()})
        )
    return problem.fit_estimate(data), *np.quantile(
        estimates, [0.025, 0.975], axis=0, method="weibull"
    )


def compute_intervals(problem, seed):
    """Return the estimates, lower bounds and upper bounds of each method on one data set."""
    rng = np.random.default_rng([2027, seed])
    data = problem.simulate(rng)
    model, columns = problem.build_model(data), ["mean", "lower", "upper"]
    result = calibrate_model(problem, model, data, "sandwich", seed)
    intervals = {"sandwich": result.summary[columns].to_numpy().T}
    intervals["analytic"] = compute_normal_interval(*problem.fit_robust(data))
    if seed < SLOW_METHOD_DATA_SET_COUNT:
        intervals["jackknife"] = compute_jackknife_interval(
            problem, pg.renormalize(model, result.alpha), data, seed
        )
        intervals["bootstrap"] = compute_bootstrap_interval(problem, data, rng)
        if result.model is not None:
            scalar = calibrate_model(problem, model, data, "coverage", seed)
            intervals["one λ"] = scalar.summary[columns].to_numpy().T
    return intervals


def format_coverage(problem, runs):
    """Format each parameter's coverage and, in parentheses, its mean width over 3.92 true sds."""
    estimate, lower, upper = np.swapaxes(runs, 0, 1)
    truth = problem.risk_minimizer[: estimate.shape[1]]
    covered = np.mean((lower < truth) & (truth < upper), axis=0)
    widths = (upper - lower).mean(axis=0) / (3.92 * estimate.std(axis=0))
    return ", ".join(f"{100 * c:.1f} ({w:.2f})" for c, w in zip(covered, widths))


def summarize_runs(name, runs):
    for method in METHODS:
        if method_runs := [run[method] for run in runs if method in run]:
            yield name, method, len(method_runs), format_coverage(PROBLEMS[name], method_runs)


def main(names=tuple(PROBLEMS)):
    suppress_warnings()
    header = ["Problem", "Method", "Data sets", "Coverage in % (width) of each parameter"]
    simulated = (
        (n, [compute_intervals(PROBLEMS[n], seed) for seed in range(DATA_SET_COUNT)]) for n in names
    )
    print_table(
        "Coverage", header, (row for name, runs in simulated for row in summarize_runs(name, runs))
    )


if __name__ == "__main__":
    main(sys.argv[1:] or tuple(PROBLEMS))
