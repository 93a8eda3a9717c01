"""How `groups` finds its rows, and how far a loss shrinks the effects of the groups."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_gibbs as pg
from tests.support import QUIET

RNG = np.random.default_rng(0)
FIRM = np.repeat(np.arange(30), 5)
DATA = pd.DataFrame({"firm": FIRM, "x": RNG.normal(size=150)}, index=np.arange(150) + 1000)
DATA["y"] = DATA["x"] + RNG.normal(size=30)[FIRM] + RNG.normal(size=150)
SHUFFLED = DATA.sample(frac=1, random_state=0)


def compute_widths(model, groups):
    return pg.calibrate(model, method="sandwich", groups=groups, **QUIET).summary["width"]


def build_mean_model(data, rows):
    with pm.Model(coords={"row": rows}) as model:
        pg.Loss("fit", pg.losses.squared(data["y"], pm.Normal("mean", 0, 10)), dims="row")
    return model


@pytest.mark.parametrize("form", [pd.Series, xr.DataArray])
def test_labelled_rows_are_matched_by_label(form):
    model = build_mean_model(DATA, DATA.index)
    pd.testing.assert_series_equal(
        compute_widths(model, form(SHUFFLED["firm"])), compute_widths(model, FIRM)
    )


def test_counted_rows_are_matched_by_position():
    data = SHUFFLED.set_axis(SHUFFLED.index - 1000)
    model = build_mean_model(data, range(150))
    pd.testing.assert_series_equal(
        compute_widths(model, data["firm"]), compute_widths(model, list(data["firm"]))
    )
    with pytest.raises(pg.GibbsError, match="the column itself"):
        compute_widths(model, "firm")


def test_groups_may_name_data_of_the_model():
    with build_mean_model(DATA, DATA.index) as model:
        pm.Data("firm", pd.factorize(FIRM)[0])
    pd.testing.assert_series_equal(compute_widths(model, "firm"), compute_widths(model, FIRM))


def test_bambis_rows_are_found_after_it_drops_some():
    data = DATA.assign(x=DATA["x"].mask(np.arange(150) == 3))
    model = bambi.Model("y ~ x", data, dropna=True)
    expected = compute_widths(model, np.delete(FIRM, 3))
    for groups in ("firm", FIRM, SHUFFLED["firm"]):
        pd.testing.assert_series_equal(compute_widths(model, groups), expected)
    with pytest.raises(pg.GibbsError, match="the columns are"):
        compute_widths(model, "plant")


@pytest.mark.filterwarnings("ignore::pymc_gibbs.errors.CalibrationWarning")
def test_a_squared_loss_shrinks_effects_as_the_analysis_of_variance_does():
    rng, group = np.random.default_rng(1), np.repeat(np.arange(150), 3)
    y = 7 * (rng.normal(size=150)[group] + rng.normal(size=450))
    with pm.Model() as model:
        effects = pm.Normal("effects", pm.Normal("mu", 0, 50), pm.HalfNormal("tau", 50), shape=150)
        pg.Loss("fit", pg.losses.squared(y, effects[group]))
    result = pg.calibrate(model, groups=group, **QUIET)
    within = y.reshape(150, 3).var(axis=1, ddof=1).mean()
    between = y.reshape(150, 3).mean(axis=1).var(ddof=1) - within / 3
    # The variance itself has a standard error of 8%.
    assert result.alpha == pytest.approx(0.5 / within, rel=0.08)
    assert result.summary.loc["tau", "mean"] == pytest.approx(np.sqrt(between), rel=0.04)


@pytest.mark.filterwarnings("ignore::pymc_gibbs.errors.CalibrationWarning")
def test_a_well_specified_frailty_model_keeps_its_posterior():
    rng = np.random.default_rng(0)
    treated = rng.normal(size=30)[FIRM]
    time = rng.exponential(np.exp(-0.5 * treated - rng.normal(size=30)[FIRM]))
    with pm.Model() as model:
        frailty = pm.Normal("frailty", 0, pm.HalfNormal("tau", 2), shape=30)
        score = pm.Normal("beta", 0, 5) * treated + frailty[FIRM]
        pg.Loss("fit", pg.losses.cox(time, np.ones(150), score))
    result, uncalibrated = (
        pg.calibrate(model, groups=FIRM, **QUIET),
        pg.sample(model, **QUIET).posterior,
    )
    assert result.model is None
    for name in ("beta", "tau"):
        draws, sd = result.idata.posterior[name], float(uncalibrated[name].std())
        assert abs(draws.mean() - uncalibrated[name].mean()) < 0.6 * sd
        # From 30 groups, a sandwich's standard error is itself uncertain by 13% or more.
        assert float(draws.std()) == pytest.approx(sd, rel=0.4)
