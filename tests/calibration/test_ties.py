"""Quantiles of outcomes with ties, whose spacing in standard errors is known from the density."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.support import QUIET, SEED

RNG = np.random.default_rng(0)
ROWS = 3000
COUNTS, NOISE, PREDICTOR = RNG.poisson(4.2, ROWS), RNG.normal(size=ROWS), RNG.normal(size=ROWS)
ONES = np.ones((ROWS, 1))
# The standard error of the median of NOISE.
ERROR = 0.5 / stats.norm.pdf(0) / np.sqrt(ROWS)


def build_quantile_model(y, level=0.5, x=ONES, **options):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 1e4, shape=x.shape[1])
        pg.Loss("fit", pg.losses.pinball(y, x @ beta, level), **options)
    return model


def calibrate_sandwich(model, **options):
    return pg.calibrate(model, method="sandwich", **options, **QUIET)


def round_noise(spacing):
    return np.round(NOISE / (spacing * ERROR)) * spacing * ERROR


@pytest.mark.parametrize("seed", range(SEED, SEED + 4))
@pytest.mark.parametrize("rate", [3, 0.3])
def test_a_median_of_counts_is_refused_on_every_seed(rate, seed):
    y = np.random.default_rng(0).poisson(rate, ROWS)
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.absolute(y, pm.Normal("median", 0, 100)))
    with pytest.raises(pg.ConvergenceError, match="tied values"):
        pg.calibrate(model, method="sandwich", random_seed=seed, progressbar=False)


@pytest.mark.parametrize("errors", [-5, -3, -0.2, 0, 0.05, 1.5, 2.5])
def test_a_quantile_of_counts_is_refused_wherever_it_lies_between_two_values(errors):
    fraction = np.mean(COUNTS <= 6)
    level = fraction + errors * np.sqrt(fraction * (1 - fraction) / ROWS)
    with pytest.raises(pg.ConvergenceError, match=r"tied values hold 'beta\[0\]'"):
        calibrate_sandwich(build_quantile_model(COUNTS, level))


@pytest.mark.parametrize("method", ["coverage", "information"])
def test_ties_are_refused_with_predictors_and_a_scalar_power(method):
    model = build_quantile_model(COUNTS, x=np.column_stack([ONES, NOISE, PREDICTOR]))
    with pytest.raises(pg.ConvergenceError, match="tied values"):
        pg.calibrate(model, method=method, **QUIET)


def test_a_frequency_table_has_the_ties_of_its_rows():
    values, counts = np.unique(COUNTS, return_counts=True)
    with pytest.raises(pg.ConvergenceError, match="tied values"):
        calibrate_sandwich(build_quantile_model(values, 0.85, ONES[: len(values)], counts=counts))


def test_only_the_tied_group_is_named():
    tied = np.arange(ROWS) % 2 == 1
    model = build_quantile_model(
        np.where(tied, COUNTS, NOISE), x=np.column_stack([~tied, tied]) * 1.0
    )
    with pytest.raises(pg.ConvergenceError, match=r"hold 'beta\[1\]' in place"):
        calibrate_sandwich(model)


def test_ties_that_a_weak_predictor_perturbs_are_found():
    tied = np.arange(ROWS) % 10 == 0
    y = np.where(tied, np.minimum(COUNTS, 4), NOISE + 0.08 * PREDICTOR)
    model = build_quantile_model(y, 0.45, np.column_stack([~tied, tied, PREDICTOR]))
    with pytest.warns(pg.CalibrationWarning, match=r"'beta\[1\]'.* move in steps"):
        calibrate_sandwich(model)


def test_rounding_matters_by_its_size_in_standard_errors():
    width = calibrate_sandwich(build_quantile_model(round_noise(1))).summary["width"].item()
    assert width == pytest.approx(3.92 * ERROR, rel=0.25)
    with pytest.warns(pg.CalibrationWarning, match="move in steps"):
        calibrate_sandwich(build_quantile_model(round_noise(2.7)))
    with pytest.raises(pg.ConvergenceError, match="tied values"):
        calibrate_sandwich(build_quantile_model(round_noise(6)))


def test_mild_ties_in_many_groups_do_not_add_up():
    groups = np.eye(10)[np.arange(ROWS) % 10]
    assert not calibrate_sandwich(build_quantile_model(round_noise(np.sqrt(10)), x=groups)).cautions


@pytest.mark.filterwarnings(
    "ignore:.*(One unit alone|few units):pymc_gibbs.errors.CalibrationWarning"
)
def test_the_kinks_of_single_rows_in_small_groups_are_no_ties():
    data = pd.DataFrame({"g": np.arange(40) // 5, "y": np.random.default_rng(16).normal(size=40)})
    fit = pg.fit("y ~ C(g)", data, loss="quantile", quantile=0.1, **QUIET)
    assert "Tied values" not in str(fit)


def test_a_small_variance_far_from_zero_is_no_tie():
    width = calibrate_sandwich(build_quantile_model(1000 + NOISE / 1000)).summary["width"].item()
    assert width == pytest.approx(3.92 * ERROR / 1000, rel=0.25)


def test_fit_names_the_outcome_and_its_remedy_works():
    data = pd.DataFrame({"visits": COUNTS})
    with pytest.raises(pg.GibbsError, match="'visits' has many ties"):
        pg.fit("visits ~ 1", data, loss="quantile", quantile=0.85, **QUIET)
    data["visits"] += np.random.default_rng(1).uniform(size=ROWS)
    row = pg.fit("visits ~ 1", data, loss="quantile", quantile=0.85, **QUIET).summary().iloc[0]
    distribution = stats.poisson(4.2)
    assert row["estimate"] == pytest.approx(
        6 + (0.85 - distribution.cdf(5)) / distribution.pmf(6), abs=3 * row["se"]
    )
