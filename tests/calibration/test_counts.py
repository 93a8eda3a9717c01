"""A frequency table gives what its expanded rows give."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_gibbs as pg
from tests.support import QUIET, assert_same_density

ROWS = np.sort(np.random.default_rng(0).poisson(3, 500))
VALUES, COUNTS = np.unique(ROWS, return_counts=True)


def build_mean_model(y, **options):
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.squared(y, pm.Normal("mean", 0, 10)) / 6, **options)
    return model


@pytest.mark.parametrize("method", ["sandwich", "coverage", "information"])
def test_calibration(method):
    result = pg.calibrate(build_mean_model(VALUES, counts=COUNTS), method=method, **QUIET)
    assert result.units == "500 rows"
    assert result.idata.posterior["mean"].std() == pytest.approx(ROWS.std() / 500**0.5, rel=0.08)


def test_repeated_rows_within_a_group_are_not_independent():
    groups = np.arange(len(VALUES))
    table = pg.calibrate(
        build_mean_model(VALUES, counts=COUNTS), method="sandwich", groups=groups, **QUIET
    )
    rows = pg.calibrate(build_mean_model(ROWS), method="sandwich", groups=ROWS, **QUIET)
    np.testing.assert_allclose(table.summary["needed"], rows.summary["needed"], rtol=0.08)


def test_loo():
    table, rows = build_mean_model(VALUES, counts=COUNTS), build_mean_model(ROWS)
    idata = pg.sample(rows, **QUIET)
    scores = {"table": pg.loo(idata, table), "rows": pg.loo(idata, rows)}
    np.testing.assert_allclose(scores["table"].elpd_i, scores["rows"].elpd_i)
    assert scores["table"].se == pytest.approx(scores["rows"].se)
    assert len(az.compare(scores)) == 2


@pytest.mark.parametrize("container", [np.asarray, lambda counts: pm.Data("counts", counts)])
def test_unlearning_removes_the_whole_frequency_weight(container):
    with pm.Model() as table:
        loss = pg.losses.squared(VALUES, pm.Normal("mean", 0, 10)) / 6
        pg.Loss("fit", loss, lam=0.1, counts=container(COUNTS))
    expected = build_mean_model(ROWS[VALUES[2] != ROWS], learning_rate=1 / 50)
    assert_same_density(pg.unlearn(table, "fit", rows=[2]), expected)


def test_pooling():
    pooled = pg.combine(
        [build_mean_model(VALUES, counts=COUNTS), build_mean_model(ROWS[:7], lam=3)], lam=0.2
    )
    assert_same_density(pooled, build_mean_model(np.r_[ROWS, ROWS[:7]], lam=0.2))
