"""How often the exact value lies within two reported standard errors of an estimate."""

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_gibbs as pg
from benchmarks.common import print_table, suppress_warnings

SEED_COUNT = 1000


def measure_coverage(seed_count):
    with pm.Model() as bernoulli_model:
        pm.Bernoulli("y", pm.Beta("p", 2, 5), observed=np.arange(100) % 2)
    with pm.Model() as exponential_model:
        pg.Gibbs("x", pm.Exponential.dist(1, shape=5), lambda x: x, learning_rate=20)
    exact_log_partition = special.betaln(52, 55) - special.betaln(2, 5)
    results = []
    for seed in range(seed_count):
        options = {"random_seed": seed, "progressbar": False}
        from_model, from_draws = (
            pg.log_partition(bernoulli_model, draws=2048, **options),
            pg.log_partition(bernoulli_model, pg.sample(bernoulli_model, **options), **options),
        )
        path = pg.temperature_path(
            exponential_model, [0.05, 0.3, 1], draws=2048, **options
        ).summary.sel(alpha=0.3)
        exact = {"log_partition": -5 * np.log(7), "risk": 1 / 7, "kl": 5 * (np.log(7) - 6 / 7)}
        results.append(
            [
                (estimate.value - exact_log_partition, estimate.se)
                for estimate in (from_model, from_draws)
            ]
            + [(path[name] - value, path[f"{name}_se"]) for name, value in exact.items()]
        )
    errors, reported = np.array(results, dtype=float).T
    ratios = np.linalg.norm(errors, axis=1) / np.linalg.norm(reported, axis=1)
    names = ["`log_partition`", "`log_partition`, given draws", "path: K", "path: risk", "path: KL"]
    return zip(
        names,
        100 * np.mean(abs(errors) < 2 * reported, axis=1),
        ratios,
        stats.variation(reported, axis=1),
    )


def main():
    suppress_warnings()
    title = f"Exact value within 2 standard errors, over {SEED_COUNT} seeds"
    columns = ["Estimate", "Covered, %", "True / reported error", "CV of the reported error"]
    print_table(title, columns, measure_coverage(SEED_COUNT))


if __name__ == "__main__":
    main()
