"""The frequentist coverage of `pg.fit`, by repeated sampling."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import pymc_gibbs as pg
from tests.support import SEED

DATASET_COUNT, GROUP_COUNT, GROUP_SIZE = 20, 10, 100
# One slope per group. The groups are disjoint, so the number of covering intervals is binomial.
FORMULA = "y ~ 0 + group:x"
TRUE_SLOPE = 1.0


def simulate_heteroskedastic_data(seed):
    rng, row_count = np.random.default_rng(seed), GROUP_COUNT * GROUP_SIZE
    x, group = rng.uniform(-1, 1, row_count), pd.Categorical(np.arange(row_count) % GROUP_COUNT)
    y = TRUE_SLOPE * x + x**2 * rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "group": group, "y": y})


def count_covering_intervals(intervals):
    lower, upper = np.concatenate(intervals).T
    assert len(lower) == DATASET_COUNT * GROUP_COUNT
    return np.sum((lower < TRUE_SLOPE) & (upper > TRUE_SLOPE))


# Among 200 intervals a few get this warning by chance. They count like the others.
@pytest.mark.filterwarnings("ignore:The data cannot support the interval")
def test_intervals_have_nominal_coverage_under_heteroskedasticity():
    robust_intervals, model_intervals = [], []
    for index in range(DATASET_COUNT):
        data = simulate_heteroskedastic_data(index)
        fit = pg.fit(FORMULA, data, random_seed=SEED + index, progressbar=False)
        robust_intervals.append(fit.summary()[["lower", "upper"]])
        model_intervals.append(smf.ols(FORMULA, data).fit().conf_int())
    min_count, max_count = stats.binom.interval(0.999, DATASET_COUNT * GROUP_COUNT, 0.95)
    assert min_count <= count_covering_intervals(robust_intervals) <= max_count
    # Model-based intervals cover about 82% of the time, which this tolerance detects.
    assert count_covering_intervals(model_intervals) < min_count
