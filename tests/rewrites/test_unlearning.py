import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg
from tests.support import (
    Y,
    assert_gaussian,
    assert_same_density,
    make_gibbs_model,
    make_likelihood_model,
)

RNG = np.random.default_rng(0)
X, OUTCOME, GROUP = RNG.normal(size=(8, 3)), RNG.normal(size=8), RNG.integers(3, size=8)
LABELS = np.array([f"person-{index}" for index in range(8)])


def make_regression(rows, style):
    x, y, group = X[rows], OUTCOME[rows], GROUP[rows]
    with pm.Model(coords={"row": LABELS[rows]}) as model:
        if style == "data":
            x, y = pm.Data("x", x, dims=("row", None)), pm.Data("outcome", y, dims="row")
            pm.Data("unused", X[rows, 0], dims="row")
        beta, effects = pm.Normal("beta", shape=3), pm.Normal("effects", shape=3)
        pm.Deterministic("copy", beta @ X[rows].T, dims="row")
        mean = pm.Deterministic("mean", x @ beta + effects[group], dims="row")
        if style == "loss":
            pg.Loss(
                "y", pg.losses.pinball(y, mean, 0.9), learning_rate=np.abs(X[rows, 1]), dims="row"
            )
        else:
            pm.Normal("y", mean, pm.HalfNormal("sd"), observed=y, dims="row")
    return model


def find_stored_rows(model, rows):
    """List the rows that have a value or a label anywhere in the pickled model."""
    stored = cloudpickle.dumps(model)
    byte_patterns = {
        row: [
            *(np.float64(v).tobytes() for v in (*X[row], OUTCOME[row])),
            LABELS[row].encode(),
            LABELS[row].encode("utf-32-le"),
        ]
        for row in rows
    }
    return [row for row in rows if any(pattern in stored for pattern in byte_patterns[row])]


@pytest.mark.parametrize("style", ["constant", "data", "loss"])
def test_unlearned_rows_are_not_stored(style):
    model = pg.renormalize(make_regression(np.arange(8), style), 0.5)
    kept_rows = [0, 1, 3, 4, 6, 7]
    unlearned = pg.unlearn(model, "y", rows=[2, 5])
    assert_same_density(unlearned, pg.renormalize(make_regression(kept_rows, style), 0.5))
    assert find_stored_rows(unlearned, range(8)) == kept_rows
    assert find_stored_rows(model, range(8)) == list(range(8))
    assert unlearned.coords["row"] == tuple(LABELS[kept_rows])
    assert {"mean", "copy"} <= unlearned.named_vars.keys()


@pytest.mark.parametrize("style", ["constant", "data", "loss"])
def test_an_unlearned_site_is_not_stored(style):
    sites = {"a": make_regression([0, 1, 2], style), "b": make_regression([3, 4, 5, 6, 7], style)}
    unlearned = pg.unlearn(pg.combine(sites, local="effects"), "a")
    assert_same_density(unlearned, sites["b"], {"effects": "b::effects"})
    assert find_stored_rows(unlearned, range(8)) == [3, 4, 5, 6, 7]
    assert "b::copy" in unlearned.named_vars
    assert find_stored_rows(pg.unlearn(sites["a"], "y"), range(8)) == []


@pytest.mark.parametrize(
    "rows",
    [[2], -1, [2, 2], {2}, [False, False, True], pd.Series([False, False, True], dtype="boolean")],
)
def test_row_selectors(rows):
    assert_gaussian(pg.unlearn(make_gibbs_model(lam=1 / 3), "theta", rows=rows), 1, 1 / 3)


def test_remaining_rows_keep_their_weights():
    assert_gaussian(
        pg.unlearn(make_gibbs_model(learning_rate=[1, 2, 1]), "theta_loss", rows=[1]), 4 / 3, 1 / 3
    )
    assert_gaussian(pg.unlearn(make_likelihood_model(), "y", rows=[0, 1]), 1.5, 0.5)
    assert_gaussian(pg.unlearn(make_likelihood_model(), "y", rows=[]), 1.5, 0.25)


def test_as_many_rows_as_parameters():
    assert_same_density(
        pg.unlearn(make_regression([0, 1, 2], "constant"), "y", rows=[1]),
        make_regression([0, 2], "constant"),
    )


def test_set_data_works_afterwards():
    with pm.Model() as model:
        y = pm.Data("data", Y)
        pm.Normal("y", pm.Normal("theta"), observed=y, shape=y.shape)
    unlearned = pg.unlearn(pg.renormalize(model, 0.5), "y", rows=[0])
    pm.set_data({"data": np.ones(4)}, model=unlearned)
    assert_gaussian(unlearned, 2 / 3, 1 / 3)


def test_data_that_another_term_uses_are_kept():
    with pm.Model(coords={"row": range(3)}) as model:
        residual = pm.Data("y", Y, dims="row") - pm.Normal("theta")
        pg.Loss("first", residual**2 / 2, dims="row")
        pg.Loss("second", residual**2 / 2, dims="row")
    assert_gaussian(pg.unlearn(model, "first", rows=[2]), 9 / 6, 1 / 6)
    assert_gaussian(pg.unlearn(model, ["first", "second"], rows=[2]), 6 / 5, 1 / 5)


def test_unlearning_everything_under_a_flat_reference_is_improper():
    model = make_gibbs_model(reference=pm.Flat.dist())
    assert_gaussian(model, 2, 1 / 3)
    with pytest.raises(pg.ImproperError):
        pg.unlearn(model, "theta", rows=[0, 1, 2])


def build_latent_process_loss():
    process = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, pm.HalfNormal("scale"))).prior(
        "f", X[:, :1]
    )
    return (OUTCOME - process) ** 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda: (lambda y: (y[1:] - pm.Normal("rho") * y[:-1]) ** 2)(pm.Data("y", OUTCOME)),
        lambda: (OUTCOME[1:] - pm.Normal("rho") * OUTCOME[:-1]) ** 2,
        lambda: (lambda x: (x - x.mean() - pm.Normal("b")) ** 2)(pm.Data("x", OUTCOME)),
        lambda: (OUTCOME - pm.Normal("steps", shape=8).cumsum()) ** 2,
        lambda: pt.sum((OUTCOME - pm.Normal("b")) ** 2),
        build_latent_process_loss,
    ],
    ids=["lags", "sliced_lags", "centring", "walk", "summed", "process"],
)
def test_coupled_rows_are_refused(loss):
    with pm.Model() as model:
        pg.Loss("fit", loss())
    with pytest.raises(pg.GibbsError, match=r"'fit'.*coupled"):
        pg.unlearn(model, "fit", rows=[-1])


@pytest.mark.parametrize(
    ("term", "rows"), [("other", None), ("y", [3]), ("y", [0.5]), ("y", [True, False])]
)
def test_bad_input(term, rows):
    with pytest.raises(pg.GibbsError, match="'y'"):
        pg.unlearn(make_likelihood_model(), term, rows=rows)


def test_a_repeating_design_is_not_mistaken_for_lags():
    dose, y = np.tile([0.0, 1, 2, 5, 10], 8), np.random.default_rng(0).normal(size=40)
    with pm.Model() as model:
        pg.Loss("fit", (y - dose * pm.Normal("theta")) ** 2)
    assert pg.describe(pg.unlearn(model, "fit", rows=[0])).n == 39


@pytest.mark.parametrize("size", ["shape", "dims"])
def test_a_prior_sized_by_the_data_does_not_keep_them(size):
    def make_site(rows):
        with pm.Model() as model:
            x = pm.Data("x", X[rows], dims=("row", "k"))
            beta = pm.Normal("beta", **{size: x.shape[1] if size == "shape" else "k"})
            pm.Normal("y", x @ beta, observed=OUTCOME[rows], dims="row")
        return model

    assert find_stored_rows(pg.unlearn(make_site([0, 1, 2, 3]), "y", rows=[1]), range(8)) == [
        0,
        2,
        3,
    ]
    assert find_stored_rows(
        pg.unlearn(pg.combine([make_site([0, 1]), make_site([2, 3])]), "0"), range(8)
    ) == [2, 3]


def test_initial_values_and_single_observations_are_removed():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=4, initval=OUTCOME[:4]), observed=OUTCOME[:4])
        pg.Loss("one", pm.Deterministic("residual", OUTCOME[7] - pm.Normal("b")) ** 2)
    assert find_stored_rows(pg.unlearn(pg.unlearn(model, "y", rows=[1]), "one"), range(8)) == [
        0,
        2,
        3,
    ]


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    ("build", "rows", "message"),
    [
        (lambda y: pm.Normal("y", pm.Normal("b", y.mean()), observed=y), [3], "enter a prior"),
        (lambda y: pg.Loss("y", (y[np.arange(5)] - pm.Normal("b")) ** 2), [3], "look up"),
        (
            lambda y: [
                pg.Loss(n, (values - pm.Normal(f"{n}0")) ** 2)
                for n, values in [("y", y[:4]), ("z", y[4:])]
            ],
            None,
            "stay whole",
        ),
        (
            lambda y: pm.Normal("y", pm.Normal("b"), observed=np.array([1, np.nan, 2, 3])),
            [2],
            "skip the missing",
        ),
    ],
)
def test_incomplete_or_ambiguous_removal_is_refused(build, rows, message):
    with pm.Model() as model:
        build(pm.Data("data", OUTCOME))
    with pytest.raises(pg.GibbsError, match=message):
        pg.unlearn(model, "y", rows=rows)


def test_rows_of_a_zero_inflated_likelihood():
    def make_count_model(y):
        with pm.Model() as model:
            pm.ZeroInflatedPoisson("y", 0.5, pm.HalfNormal("rate"), observed=y)
        return model

    assert_same_density(
        pg.unlearn(make_count_model([0, 3, 1, 0]), "y", rows=[1]), make_count_model([0, 1, 0])
    )


@pytest.mark.parametrize("rows", [[3], [0, 1, 2, 4, 5, 6, 7]])
def test_outcomes_that_only_give_a_size_are_removed(rows):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("slope") * X[:, 0], observed=OUTCOME)
    assert find_stored_rows(pg.unlearn(pg.renormalize(model, 0.5), "y", rows=rows), rows) == []


@pytest.mark.parametrize("arange", [np.arange, pt.arange])
def test_rows_that_each_select_a_column(arange):
    def make_selection_model(rows):
        with pm.Model() as model:
            scores = X[rows] * pm.Normal("beta", shape=3)
            pg.Loss("fit", pg.losses.squared(OUTCOME[rows], scores[arange(len(rows)), GROUP[rows]]))
        return model

    unlearned = pg.unlearn(make_selection_model(np.arange(8)), "fit", rows=[0, 5])
    assert_same_density(unlearned, make_selection_model(np.array([1, 2, 3, 4, 6, 7])))


def test_a_mean_over_columns_does_not_couple_rows():
    def build_model(rows):
        with pm.Model() as model:
            mean = (pm.Normal("beta", shape=3)[:, None] * pm.Data("x", X[rows, 0])).mean(axis=0)
            pg.Loss("fit", (pm.Data("y", OUTCOME[rows]) - mean) ** 2)
        return model

    assert_same_density(pg.unlearn(build_model(np.s_[:]), "fit", rows=[0]), build_model(np.s_[1:]))


def test_rows_that_every_row_reads_through_another_column_are_refused():
    with pm.Model() as model:
        smoothed = pt.outer(*map(pt.as_tensor, X.T[:2])) @ pt.dot(X, pm.Normal("beta", shape=3))
        pg.Loss("fit", (OUTCOME - smoothed) ** 2)
    with pytest.raises(pg.GibbsError, match="reads all of an array"):
        pg.unlearn(model, "fit", rows=[0])
