"""Supported data containers, and the error messages for invalid input."""

import re
from decimal import Decimal

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pymc as pm
import pytest
from scipy.optimize import linprog

import pymc_gibbs as pg
from pymc_gibbs.regression.identification import check_not_separated, is_constant_best
from pymc_gibbs.regression.losses import Outcome
from tests.regression.tables import FORMULA
from tests.support import QUIET

FORMS = {
    "polars": lambda d: pl.from_pandas(d).with_columns(pl.col("region").cast(pl.Categorical)),
    "dict": lambda d: d.to_dict("list"),
    "xarray": lambda d: d.to_xarray(),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda d: d.assign(age=d.age.map(Decimal)).astype(object),
    "unused level": lambda d: d.astype(
        {"region": pd.CategoricalDtype(["a", "east", "north", "south"])}
    ),
    "repeated index": lambda d: d.set_axis(["a"] * len(d)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_the_same_fit(fit, data, form):
    result = pg.fit(FORMULA, FORMS[form](data), **QUIET)
    pd.testing.assert_frame_equal(result.summary(), fit.summary())
    np.testing.assert_allclose(fit.predict(FORMS[form](data[:9])), fit.predict()[:9])


@pytest.mark.parametrize(
    "predictors",
    [
        "region * smoker + age:region + I(age ** 2) + np.log(dose)",
        "0 + region + I(age > 40) + center(dose)",
        "C(region, Treatment('south')) + C(smoker, Sum) + Q('dose')",
        "(age + dose + smoker) ** 2 - age:dose",
        "region / age + bs(dose, knots=[1, 2], degree=2)",
    ],
)
def test_designs_are_those_of_statsmodels(data, predictors):
    regression = pg.fit(f"y ~ {predictors}", data, **QUIET).regression
    expected = patsy.dmatrix(predictors, data, return_type="dataframe")
    assert sorted(regression.names) == sorted(expected.columns)
    # One row has one level of each factor, and no variance.
    for rows in (slice(None), slice(7, 8)):
        actual = regression.design(data[rows])
        np.testing.assert_allclose(actual, expected[regression.names][rows], atol=1e-9)


def test_special_characters_in_names_stay_text(data):
    names = {"y": "größe (cm)", "age": "âge/an", "dose": "scale", "region": "<b>", "firm": "a.b"}
    data = data.replace({"north": "<script>"}).rename(columns=names)
    result = pg.fit(
        "`größe (cm)` ~ scale(`âge/an`) + log(scale) + `<b>` + sqrt(a.b)", data, **QUIET
    )
    expected = ["scale(`âge/an`)", "log(scale)", "<b>[T.east]", "<b>[T.south]", "sqrt(a.b)"]
    assert list(result.summary().index[1:]) == expected
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()


def test_grades_are_labels(data):
    result = pg.fit("y ~ children", data.assign(children=["0", "1", "2", "3+"] * 150), **QUIET)
    assert result.summary().index[-1] == "children[T.3+]"


def test_formulas_in_r_syntax(data):
    data["grade"] = pd.Categorical(data.region, ["south", "north", "east"], ordered=True)
    result = pg.fit("y ~ I(1 + age^2) + I(grade > 'south')", data, **QUIET)
    expected = np.column_stack([1 + data.age**2, data.region != "south"])
    np.testing.assert_allclose(result.regression.design(data)[:, 1:], expected)


def test_the_printout_names_every_level_that_is_no_event(data):
    result = pg.fit("region ~ age", data, loss="logistic", event="north", draws=200, **QUIET)
    assert "The event is region = 'north', against 'east', 'south'." in repr(result)
    assert result.idata.posterior.sizes["draw"] == 200


def test_a_dot_is_every_other_column(data):
    result = pg.fit("y ~ . - dose", data[["y", "age", "dose", "firm"]], groups="firm", **QUIET)
    assert list(result.summary().index) == ["Intercept", "age"]


def test_missing_rows_are_dropped_counted_and_predicted_as_missing(data):
    incomplete = data.convert_dtypes()
    incomplete.loc[:2, "age"], incomplete.loc[2:3, "region"], incomplete.loc[4, "region"] = (
        None,
        None,
        " ",
    )
    incomplete.loc[10:, "dose"] = None
    before = incomplete.copy()
    result = pg.fit(FORMULA, incomplete, **QUIET)
    pd.testing.assert_frame_equal(incomplete, before)
    pd.testing.assert_frame_equal(result.summary(), pg.fit(FORMULA, data[5:], **QUIET).summary())
    assert "595 rows" in repr(
        result
    ) and "Dropped 5 with missing values (age: 3, region: 3)" in repr(result)
    assert result.predict(incomplete[:7])["lower"].isna().tolist() == [True] * 5 + [False] * 2
    assert list(result.predict().index) == list(range(5, 600))


def assign_columns(**columns):
    return lambda data: data.assign(**columns)


LOGISTIC, POISSON, COX = ({"loss": name} for name in ("logistic", "poisson", "cox"))
NONE_IN_THE_SOUTH = assign_columns(
    died=lambda d: d.died & (d.region != "south"), visits=lambda d: d.visits * (d.region != "south")
)
LONG_IDS, OUTSIDE = assign_columns(firm=lambda d: 10**18 + d.firm), np.linspace(1, 2, 600)
INVALID_INPUTS = [
    ("y ~ Age", None, {}, "no column 'Age'. Did you mean 'age'"),
    ("y ~ log(FORMS)", None, {}, "no column 'FORMS'"),
    ("y ~ age + (1|firm)", None, {}, "bambi.Model('y ~ age + (1|firm)', data)"),
    ("y ~ age + (age||firm)", None, {}, "groups=data['firm']"),
    ("age", None, {}, "one outcome"),
    ("y ~ age dose", None, {}, "backticks"),
    ("y ~ log(age", None, {}, "cannot be read"),
    ("y ~ 0", None, {}, "no coefficient"),
    ("y ~ lag(age)", None, {}, "calls 'lag'"),
    ("y ~ I(age - age.mean())", None, {}, "depends on other rows"),
    ("y ~ log(visits)", None, {}, "'log(visits)' is not finite"),
    (
        "y ~ age",
        assign_columns(age=lambda d: d.age.astype(str)),
        {},
        "'age' holds numbers stored as text",
    ),
    ("y ~ age", assign_columns(age=[*map(str, range(59)), "<5"] * 10), {}, "because of '<5'"),
    ("y ~ log(age)", assign_columns(age=["1,5", "2,5", "?"] * 200), {}, "because of '?'"),
    (
        "y ~ age",
        assign_columns(y=lambda d: d.y.astype(str)),
        {},
        "'y' holds numbers stored as text",
    ),
    ("y ~ age", assign_columns(age=pd.Timestamp("2020")), {}, "'age' has the type datetime"),
    ("y ~ age", assign_columns(age=np.nan), {}, "missing in 'age'"),
    ("y ~ age", assign_columns(age=0.1), {}, "'age' does not vary"),
    ("y ~ region", assign_columns(region="east"), {}, "'region' has only the level 'east'"),
    (
        "y ~ age + dose + z",
        assign_columns(z=lambda d: 3 * d.age),
        {},
        "'z' is collinear with 'age', so",
    ),
    ("y ~ age", assign_columns(y=lambda d: 3 * d.age), {}, "fits it exactly"),
    ("y ~ C(age):C(dose)", None, {}, "may have 1,000"),
    ("y ~ C(region, levels=['east', 'north'])", None, {}, "List every level"),
    ("y ~ C(region, Treatment('west'))", None, {}, "west"),
    ("y ~ C(age)", None, {}, "only 600 complete rows"),
    ("ill ~ age", None, {}, "'ill' must hold numbers"),
    ("region ~ age", None, LOGISTIC, "two levels in 'region'"),
    ("ill ~ age", assign_columns(ill="no"), LOGISTIC, "'ill' is 'no' in every row"),
    ("ill ~ age", None, LOGISTIC | {"event": "Yes"}, "'ill' holds 'no', 'yes'"),
    ("I(age > 40) ~ dose + age + region", None, LOGISTIC, "separated by 'age':"),
    ("died ~ age + region", NONE_IN_THE_SOUTH, LOGISTIC, "separated by 'region[T.south]':"),
    ("visits ~ age + region", NONE_IN_THE_SOUTH, POISSON, "separated by 'region[T.south]':"),
    ("Surv(time, died) ~ age + region", NONE_IN_THE_SOUTH, COX, "separated by 'region[T.south]':"),
    ("Surv(time, died) ~ smoker + strata(smoker)", None, COX, "does not vary within the strata"),
    ("Surv(time, died) ~ age", assign_columns(time=-99), COX, "'time' must not be negative"),
    ("Surv(age, time, died) ~ dose", None, COX, "Delayed entry"),
    ("Surv(time, died, type='left') ~ age", None, COX, "right-censored"),
    ("Surv(time, died) ~ age + cluster(firm)", None, COX, "as groups="),
    ("Surv(time, died) ~ age + strata(firm)", LONG_IDS, COX, "'firm' holds whole numbers that"),
    ("y ~ age + offset(dose, scale=2)", None, {}, "with no options"),
    ("y ~ I(age * OUTSIDE)", None, {}, "an array outside the data"),
    ("y ~ isin(firm, visits)", None, {}, "depends on other rows"),
    ("y ~ age", lambda d: d.set_index("firm"), {"groups": "firm"}, "reset_index"),
    ("dose ~ age", None, LOGISTIC, "For proportions"),
    (
        "ill ~ age",
        assign_columns(ill=["yes", "no", "Yes "] * 200),
        LOGISTIC | {"event": "yes"},
        "'Yes '",
    ),
    ("y ~ age", None, {"priors": {"age": pm.Normal.dist(0, pm.HalfNormal.dist())}}, "fixed"),
    ("Surv(time, died) ~ age", assign_columns(died=0), COX, "It needs events"),
    ("Surv(time, died) ~ age", assign_columns(died=["dead", "well"] * 300), COX, "with event="),
    ("Surv(time, died) ~ age", None, {}, 'loss="cox"'),
    ("visits ~ age", assign_columns(visits=-1), POISSON, "'visits' holds -1"),
    (
        "visits ~ smoker",
        assign_columns(visits=[0, 1, 1, 1, 2] * 120),
        {"loss": "quantile"},
        "360 rows at 1",
    ),
    ("y ~ age", None, {"loss": "ols"}, "loss must be one of"),
    ("y ~ age", None, {"quantile": 0.9}, "no option 'quantile'"),
    ("y ~ age", None, {"loss": "quantile", "quantile": 90}, "between 0 and 1"),
    ("y ~ age", None, {"loss": lambda y, p: ((y - p) ** 2).sum()}, "unsummed"),
    ("y ~ age", None, {"counts": "dose"}, "'dose' must be whole numbers"),
    ("y ~ age", None, {"groups": [1, 2]}, "each of the 600 rows"),
    ("y ~ age", None, {"priors": {"dose": (0, 1)}}, "Choose among 'Intercept', 'age'"),
    ("y ~ age", None, {"priors": {"age": pm.Poisson.dist(1)}}, "continuous distribution"),
]


@pytest.mark.parametrize(("formula", "change", "options", "message"), INVALID_INPUTS)
def test_bad_input_is_named(data, formula, change, options, message):
    with pytest.raises(pg.GibbsError, match=re.escape(message)):
        pg.fit(formula, change(data) if change else data, **options, **QUIET)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (assign_columns(region="North"), "'region' has the level 'North'"),
        (assign_columns(age=90), "age = 90.0. A spline ends at its bounds"),
        (assign_columns(age="40"), "'age' holds numbers stored as text"),
        (lambda d: d.drop(columns="smoker"), "no column 'smoker'"),
    ],
)
def test_bad_new_data_is_named(fit, data, change, message):
    with pytest.raises(pg.GibbsError, match=re.escape(message)):
        fit.predict(change(data))


def test_a_prior_regularizes_separation(data):
    priors = {"region[T.south]": (0, 2.5)}
    with pytest.warns(match="no minimum") as caught:
        result = pg.fit(
            "died ~ region", NONE_IN_THE_SOUTH(data), **LOGISTIC, priors=priors, **QUIET
        )
    assert "region[T.south]" in str(caught[0].message) and str(caught[0].message) in repr(result)
    south = result.summary().loc["region[T.south]"]
    rows, grid = (data.region == "south").sum(), np.linspace(-20, 0, 4001)
    logp = (
        -rows * np.logaddexp(0, grid + result.summary().loc["Intercept", "estimate"])
        - grid**2 / 12.5
    )
    endpoints = np.interp([0.025, 0.975], np.cumsum(np.exp(logp)) / np.exp(logp).sum(), grid)
    np.testing.assert_allclose(south[["lower", "upper"]], endpoints, atol=0.25 * np.ptp(endpoints))


@pytest.mark.parametrize("loss", ["logistic", "cox"])
def test_separation_is_that_of_the_whole_linear_program(loss):
    rng, decisions = np.random.default_rng(0), []
    for _ in range(60):
        x, y = rng.integers(0, 3, (9, 3)) * 1.0, rng.permutation([1.0] * 3 + [0.0] * 6)
        time, strata = rng.integers(1, 4, 9), rng.integers(0, 2, 9)
        at_risk = (y[:, None] > 0) & (time[:, None] <= time) & (strata[:, None] == strata)
        margins = (x[:, None] - x)[at_risk] if loss == "cox" else x * (2 * y - 1)[:, None]
        solution = linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
        outcome = Outcome(y, np.zeros(9), time if loss == "cox" else None, strata)
        try:
            check_not_separated(loss, outcome, x, list("abc"), "y")
            decisions.append(False)
        except pg.GibbsError:
            decisions.append(True)
        assert decisions[-1] == (solution.fun < -1e-6 or np.linalg.matrix_rank(margins) < 3)
    assert 5 < sum(decisions) < 55


def test_a_constant_is_best_just_where_the_hinges_linear_program_says():
    rng, decisions = np.random.default_rng(0), []
    for slope in np.linspace(0, 2, 20):
        x = np.column_stack([np.ones(200), rng.normal(size=200)])
        y = (rng.logistic(size=200) < x @ [-1, slope]) * 1.0
        min_loss = -linprog(-np.ones(200), A_eq=x.T * (2 * y - 1), b_eq=[0, 0], bounds=(0, 1)).fun
        decisions.append(is_constant_best(y, x))
        assert decisions[-1] == (min_loss > 2 * y.sum() - 1e-6)
    assert 2 < sum(decisions) < 18
