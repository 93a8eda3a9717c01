"""Saved fits, and regressions that are declared as in a study file."""

import json
import pickle

import arviz as az
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr

import pymc_gibbs as pg
from pymc_gibbs.regression.declaration import declare
from pymc_gibbs.regression.regression import Regression
from tests.regression.tables import assert_agrees
from tests.support import QUIET, assert_same_density

COLUMNS = {
    "age": {"centre": 50, "scale": 10, "range": [18, 80]},
    "region": {"levels": ["south", "east", "north"]},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def rewrite_attributes(path, change):
    with xr.open_datatree(path) as opened:
        tree = opened.load()
    change(tree.attrs)
    tree.to_netcdf(path)


def test_a_loaded_fit_is_the_same_and_holds_no_rows(fit, data, path):
    fit.save(path)
    loaded = pg.load(path)
    assert repr(loaded) == repr(fit) == repr(pickle.loads(pickle.dumps(fit)))
    pd.testing.assert_frame_equal(loaded.predict(data), fit.predict())
    tree = az.from_netcdf(path)
    assert list(tree.posterior["term"]) == list(fit.summary().index)
    assert all(len(data) not in group.sizes.values() for group in tree.subtree)
    tree.close()
    with pytest.raises(pg.GibbsError, match="needs new_data"):
        loaded.predict()
    fit.save(path, data=True)
    pd.testing.assert_frame_equal(pg.load(path).predict(), fit.predict())


@pytest.mark.parametrize("label", [int, "person {}".format])
def test_saved_rows_keep_their_labels_and_give_the_model_again(data, path, label):
    data = data.rename(index=label).assign(age=lambda d: d.age.where(d.dose < 2))
    fit = pg.fit("y ~ age + region", data, groups="firm", **QUIET)
    fit.save(path, data=True)
    loaded = pg.load(path)
    pd.testing.assert_frame_equal(loaded.predict(), fit.predict())
    with pytest.raises(pg.GibbsError, match=r"call pg.fit on fit.data .* coding=fit"):
        _ = loaded.model
    refit = pg.fit("y ~ age + region", loaded.data, groups="firm", coding=loaded, **QUIET)
    assert pg.loo(loaded.idata, refit.model).n_data_points == len(fit.data) < len(data)


def test_every_transform_keeps_its_fitted_state(data, path):
    knots = np.array([30, 60])  # noqa: F841
    formula = (
        "y ~ ns(age, knots=knots) + poly(dose, 2) + cr(firm, df=3) + scale(time) + C(visits > 2)"
    )
    fit = pg.fit(formula, data, loss="quantile", quantile=[0.3, 0.6], **QUIET)
    fit.save(path)
    np.testing.assert_allclose(pg.load(path).predict(data[5:6]), fit.predict().xs(5, level=1))


def test_saving_says_what_loading_needs(data, path):
    def divide_by_two(x):
        return x / 2

    fit = pg.fit("y ~ divide_by_two(age) + I(dose.clip(0, 2))", data, **QUIET)
    with pytest.warns(
        UserWarning, match=r"context=\{'divide_by_two': divide_by_two\}, trusted=True"
    ):
        fit.save(path)
    with pytest.raises(pg.GibbsError, match="your own 'divide_by_two'"):
        pg.load(path)
    with pytest.raises(pg.GibbsError, match="not allowed"):
        pg.load(path, context={"divide_by_two": divide_by_two})
    loaded = pg.load(path, context={"divide_by_two": divide_by_two}, trusted=True)
    pd.testing.assert_frame_equal(loaded.predict(data), fit.predict())
    with pytest.warns(UserWarning, match="your loss function"):
        pg.fit("y ~ age", data, loss=pg.losses.squared, **QUIET).save(path)
    assert pg.load(path).predict(data).notna().all(axis=None)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ open('ran', 'w')",
        "open('ran', 'w') ~ age",
        "y ~ Q(open('ran', 'w'))",
        "y ~ np.save('ran', age)",
        "y ~ I(age.to_csv('ran'))",
        "y ~ bs(age, df=open('ran', 'w'))",
        "y ~ {[open('ran', 'w') for _ in age]}",
        "y ~ I((lambda: open('ran', 'w'))())",
        "y ~ offset(__import__('os').mkdir('ran'))",
    ],
)
def test_a_formula_from_a_file_runs_no_code(fit, path, formula, monkeypatch):
    def replace_formula(attrs):
        contents = json.loads(attrs["pymc_gibbs_fit"])
        contents["regression"]["coding"]["formula"] = formula
        attrs["pymc_gibbs_fit"] = json.dumps(contents)

    monkeypatch.chdir(path.parent)
    fit.save(path)
    rewrite_attributes(path, replace_formula)
    for read in (lambda: pg.load(path), lambda: declare(formula, COLUMNS)):
        with pytest.raises(pg.GibbsError, match="not allowed"):
            read()
    assert list(path.parent.iterdir()) == [path]


def test_other_files_are_refused(fit, path):
    fit.save(path)
    rewrite_attributes(path, lambda attrs: attrs.update(pymc_gibbs_fit_version=2))
    with pytest.raises(pg.GibbsError, match="version 2"):
        pg.load(path)
    for write in (
        lambda: path.write_bytes(path.read_bytes()[:999]),
        lambda: fit.idata.to_netcdf(path),
    ):
        write()
        with pytest.raises(pg.GibbsError, match="not a fit"):
            pg.load(path)


def test_sites_with_a_declared_coding_give_the_pooled_model(data):
    declared = declare("ill ~ age + region", COLUMNS, loss="logistic", event="yes")
    restored = Regression.from_dict(json.loads(json.dumps(declared.to_dict())))
    # The first site has one region and no event.
    is_first_site = (data.region == "east") & (data.ill == "no")
    pooled = pg.combine(
        [declared.model(data[is_first_site]), restored.model(data[~is_first_site])],
        reference=declared.model(),
    )
    assert_same_density(pooled, declared.model(data))
    coded = data.assign(
        ill=(data.ill == "yes") * 1, region=pd.Categorical(data.region, COLUMNS["region"]["levels"])
    )
    peer = smf.logit("ill ~ age + region", coded).fit(disp=False)
    assert_agrees(pg.Fit(declared, pg.sample(pooled, **QUIET)).summary(), peer.params, peer.bse)


def test_a_declared_spline_has_the_declared_bounds(data):
    regression = declare("visits ~ bs(age, df=3)", COLUMNS, loss="poisson")
    fraction = (data.age - 18) / 62
    np.testing.assert_allclose(regression.design(data)[:, -1], fraction**3)


def test_no_transform_learns_from_a_site(data):
    regression = declare("visits ~ age + offset(center(dose))", COLUMNS, loss="poisson")
    with pytest.raises(pg.GibbsError, match="Declare the centre and the scale of 'dose'"):
        regression.model(data)


@pytest.mark.parametrize("outcome", [["Yes", "no"], ["Yes", "Yes"], [0, 1], ["no", "maybe"]])
def test_a_site_cannot_code_the_event_otherwise(outcome):
    regression = declare("ill ~ age", COLUMNS, loss="logistic", event="yes")
    with pytest.raises(pg.GibbsError, match="'ill' has the level"):
        regression.model({"ill": outcome, "age": [30, 40]})


@pytest.mark.parametrize(
    ("formula", "columns", "message"),
    [
        ("y ~ dose", {}, "'dose' is not declared"),
        ("y ~ age", {}, "'y' needs a centre and a scale"),
        ("y ~ C(age)", {}, "levels of 'age'"),
        ("y ~ age", {"age": {"center": 1, "scale": 1}}, "has 'center', 'scale'"),
        ("y ~ age", {"age": {"centre": 1, "scale": 0}}, "must be positive"),
        ("y ~ age", {"age": {"levels": [1, "1"]}}, "distinct"),
    ],
)
def test_bad_declarations_are_named(formula, columns, message):
    with pytest.raises(pg.GibbsError, match=message):
        declare(formula, COLUMNS | columns)
