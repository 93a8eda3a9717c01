"""Which rows are separate, which are shared, and how they are named and weighted."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg
from tests.log_densities import assert_equals_model
from tests.support import QUIET, make_likelihood_model

Y = np.arange(10.0, 16.0)
SAMPLE = np.random.default_rng(0).normal(size=200)


@pytest.mark.parametrize("wrap", [pt.as_tensor, lambda x: pm.Data("x", x)], ids=["array", "Data"])
@pytest.mark.parametrize(
    ("operation", "op_name"),
    [
        (pt.cumsum, "cum"),
        (lambda x: pt.cumprod(x / 10), "cum"),
        (pt.sort, "sort"),
        (lambda x: x + x.max(), "max"),
        (lambda x: x + x.sum(), "sum"),
    ],
    ids=["cumsum", "cumprod", "sort", "max", "sum"],
)
def test_a_coupling_that_is_inactive_at_the_initial_point_is_refused(operation, op_name, wrap):
    with pm.Model() as model:
        threshold = pm.Normal("b", 2000, 100)
        pm.Normal("y", pt.maximum(0, operation(wrap(Y)) - threshold), observed=Y)
    with pytest.raises(pg.GibbsError, match="coupled") as error:
        pg.unlearn(model, "y", rows=[0])
    assert op_name in str(error.value).lower()


@pytest.mark.parametrize(
    "flags",
    [
        [0, 0, 0, 1, 0, 1],
        pd.Series([0, 0, 0, 1, 0, 1]),
        np.array([1, 0, 0, 0, 0, 0], dtype="uint8"),
        pd.Series([1, 1, 0, 1, 1, 1], dtype="Int64"),
        [0] * 6,
    ],
    ids=["list", "Series", "bytes", "nullable", "all zero"],
)
def test_a_column_of_flags_is_not_read_as_indices(flags):
    with pytest.raises(pg.GibbsError, match=r"mask|bool"):
        pg.unlearn(make_likelihood_model(Y), "y", rows=flags)


@pytest.mark.parametrize(
    ("rows", "kept_rows"),
    [(pd.Series([0, 0, 0, 1, 0, 1]).astype(bool), [0, 1, 2, 4]), ([1, 0], [2, 3, 4, 5])],
    ids=["mask", "indices"],
)
def test_masks_and_indices_are_accepted(rows, kept_rows):
    assert_equals_model(
        pg.unlearn(make_likelihood_model(Y), "y", rows=rows), make_likelihood_model(Y[kept_rows])
    )


@pytest.mark.parametrize(
    "weights",
    [
        np.ma.masked_equal([1, 1, 1, 1, 1, 9999], 9999),
        np.ma.masked_less([1.0, -99.0, 2.0, 1.0, 1.0, 1.0], 0),
        np.ma.masked_array(2.0, mask=True),
    ],
    ids=["integers", "floats", "scalar"],
)
def test_masked_weights_are_refused(weights):
    with pm.Model(), pytest.raises(pg.GibbsError, match=r"mask|missing"):
        pg.Loss("fit", (Y - pm.Normal("b")) ** 2, learning_rate=weights)
    with pm.Model(), pytest.raises(pg.GibbsError, match=r"mask|missing"):
        pg.Gibbs("b", pm.Normal.dist(), lambda b: (Y - b) ** 2, learning_rate=weights)


@pytest.mark.parametrize(
    "loss",
    [
        lambda g: g * g.mean() / 2,
        lambda g: g * g.sum() / 400,
        lambda g: g[:, None] * g / 400,
        lambda g: abs(g[:, None] + g) / 200,
        lambda g: pt.cumsum(g) ** 2 / 200,
    ],
    ids=["moment", "summed moment", "products of pairs", "sums of pairs", "cumulative"],
)
def test_calibrate_refuses_coupled_rows(loss):
    with pm.Model() as model:
        pg.Loss("fit", loss(SAMPLE - pm.Normal("mu", 0, 10)))
    with pytest.raises(pg.GibbsError, match="coupled"):
        pg.calibrate(model, **QUIET)


def compute_calibrated_width(model, rows):
    """Return the calibrated sd under `rows` squared losses, over the standard error of SAMPLE."""
    alpha = pg.calibrate(model, **QUIET).alpha
    return (alpha * rows) ** -0.5 / (SAMPLE.std() / np.sqrt(len(SAMPLE)))


# The 95% quantile of 1,000 resamples has a relative standard error of about 3%.
WIDTH_TOLERANCE = 0.13


@pytest.mark.parametrize("term_count", [2, 5])
@pytest.mark.parametrize("dims", [None, "row"])
def test_terms_of_one_dim_or_one_column_share_their_rows(term_count, dims):
    """Repeating the same rows adds no information."""
    with pm.Model(coords={"row": range(200)}) as model:
        mu = pm.Normal("mu", 0, 10)
        for index in range(term_count):
            pg.Loss(f"fit{index}", (SAMPLE - (mu - index)) ** 2 / 2, dims=dims)
    assert compute_calibrated_width(model, 200 * term_count) == pytest.approx(
        1, abs=WIDTH_TOLERANCE
    )


@pytest.mark.parametrize("separated_by", ["dims", "sites"])
def test_terms_of_other_dims_or_sites_have_independent_rows(separated_by):
    def build_model(*dims, seed=0):
        with pm.Model(coords={dim: range(200) for dim in dims if dim}) as model:
            mu = pm.Normal("mu", 0, 10)
            for dim in dims:
                pg.Loss(f"fit_{dim}", (np.roll(SAMPLE, seed) - mu) ** 2 / 2, dims=dim)
        return model

    model = (
        build_model(*"abcd")
        if separated_by == "dims"
        else pg.combine([build_model(None, seed=k) for k in range(4)])
    )
    assert compute_calibrated_width(model, 800) == pytest.approx(0.5, rel=WIDTH_TOLERANCE)


def test_models_of_the_same_rows_share_them_when_combined():
    with pm.Model() as model:
        pg.Loss("fit", (SAMPLE - pm.Normal("mu", 0, 10)) ** 2 / 2)
    assert compute_calibrated_width(pg.combine([model] * 4), 800) == pytest.approx(
        1, rel=WIDTH_TOLERANCE
    )


def test_several_quantiles_of_the_same_rows_need_no_dims():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = 2 * x + rng.normal(size=100)

    def calibrate_power(dims):
        with pm.Model(coords={"row": range(100)}) as model:
            a, b = pm.Normal("a", 0, 10, shape=5), pm.Normal("b", 0, 10)
            for k, level in enumerate([0.3, 0.4, 0.5, 0.6, 0.7]):
                pg.Loss(f"q{k}", pg.losses.pinball(y, a[k] + b * x, level), dims=dims)
        return pg.calibrate(model, var_names="b", **QUIET).alpha

    # As independent rows, they would get about four times the power.
    assert calibrate_power(None) == pytest.approx(calibrate_power("row"), rel=2 * WIDTH_TOLERANCE)
