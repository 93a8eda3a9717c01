"""Simulation-based calibration of pg.sample (Talts et al., 2018)."""

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_gibbs as pg
from benchmarks.common import print_table, simulate_design, suppress_warnings

DATA_SET_COUNT, ROW_COUNT, THINNING = 300, 2000, 10


def simulate_rare_level(x, rng):
    """The last column indicates 15 rows, which often have no events or only events."""
    x = np.column_stack([x[:, :3], np.arange(ROW_COUNT) < 15])
    truth = {"beta": rng.normal(0, [1, 1, 1, 4])}
    with pm.Model() as model:
        y = rng.random(ROW_COUNT) < special.expit(x @ truth["beta"])
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", 0, np.array([1, 1, 1, 4])), observed=y)
    return model, truth


def simulate_student_t(x, rng):
    truth = {"beta": rng.normal(size=5), "sigma": rng.lognormal(), "nu": rng.gamma(4, 2)}
    with pm.Model() as model:
        y = x @ truth["beta"] + truth["sigma"] * rng.standard_t(truth["nu"], ROW_COUNT)
        mean, sigma = x @ pm.Normal("beta", shape=5), pm.LogNormal("sigma")
        pm.StudentT("y", pm.Gamma("nu", 4, 0.5), mu=mean, sigma=sigma, observed=y)
    return model, truth


def simulate_near_boundary(x, rng):
    """The slope's prior is about as wide as its standard error, so the posterior is near zero."""
    truth = {"intercept": rng.normal(), "slope": abs(rng.normal(0, 0.03))}
    with pm.Model() as model:
        y = rng.poisson(np.exp(truth["intercept"] + truth["slope"] * x[:, 1]))
        rate = pm.math.exp(pm.Normal("intercept") + pm.HalfNormal("slope", 0.03) * x[:, 1])
        pm.Poisson("y", rate, observed=y)
    return model, truth


def measure_rank_uniformity(simulate):
    """Return the fraction of independence-sampler runs, the minimum p-value and the error rates."""
    ranks, independent_count = [], 0
    for seed in range(DATA_SET_COUNT):
        x, _, rng = simulate_design(ROW_COUNT, 5, seed)
        model, truth = simulate(x, rng)
        posterior = pg.sample(model, random_seed=seed, progressbar=False).posterior
        independent_count += posterior.attrs["method"] == "independent"
        below = [posterior[name].values[:, ::THINNING] < value for name, value in truth.items()]
        counts = np.hstack([is_below.sum(axis=(0, 1)) for is_below in below])
        ranks.append((counts + rng.random(len(counts))) / (4000 / THINNING + 1))
    rank_fractions = np.array(ranks)
    min_p_value = min(stats.kstest(column, "uniform").pvalue for column in rank_fractions.T)
    percent_outside = 100 * np.mean(np.abs(rank_fractions - 0.5) > 0.475, axis=0)
    return (
        f"{independent_count / DATA_SET_COUNT:.0%}",
        min_p_value,
        ", ".join(f"{percentage:.1f}" for percentage in percent_outside),
    )


def main():
    suppress_warnings()
    problems = {
        "Logistic, a rare level": simulate_rare_level,
        "Student t": simulate_student_t,
        "Boundary": simulate_near_boundary,
    }
    header = ["Model", "By independent proposals", "Minimum p of uniform ranks", "% outside 95%"]
    rows = ((name, *measure_rank_uniformity(simulate)) for name, simulate in problems.items())
    print_table(f"{DATA_SET_COUNT} data sets of {ROW_COUNT:,} rows from the prior", header, rows)


if __name__ == "__main__":
    main()
