"""The time and the result of `pg.loo`, against `pm.compute_log_likelihood` and `az.loo`."""

import arviz as az
import pymc as pm

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    print_table,
    simulate_data,
    suppress_warnings,
    time_warm_call,
)

ROW_COUNTS = (1000, 20_000)


def compute_arviz_loo(idata, model):
    idata = pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False)
    return az.loo(idata, pointwise=True)


def compare_with_arviz(row_count):
    x, y = simulate_data("logistic", row_count, 10)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", 0, 2.5, shape=10), observed=y)
    idata = pg.sample(model, **SAMPLE_OPTIONS)
    actual, seconds = time_warm_call(pg.loo, idata, model)
    expected, baseline_seconds = time_warm_call(compute_arviz_loo, idata, model)
    difference = abs(actual.elpd - expected.elpd)
    return f"{row_count:,}", seconds, baseline_seconds, baseline_seconds / seconds, difference


def main():
    suppress_warnings()
    header = ["Rows", "`pg.loo`, s", "PyMC and ArviZ, s", "Ratio", "Difference in elpd"]
    rows = map(compare_with_arviz, ROW_COUNTS)
    print_table("Leave-one-out scores of a logistic regression", header, rows)


if __name__ == "__main__":
    main()
