import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.sparse import as_sparse, structured_dot
from scipy.sparse import csr_matrix

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.sampling.convergence import find_convergence_problems
from tests.support import QUIET, SEED, Y, assert_mean, assert_moments, make_gibbs_model


def test_result_is_labelled_like_pymcs_and_can_be_stored(tmp_path):
    with pm.Model(coords={"k": ["a", "b", "c"]}) as model:
        proportions = pm.Dirichlet("proportions", pm.Data("prior", Y, dims="k"), dims="k")
        pm.Deterministic("largest", pt.argmax(proportions))
        pm.Multinomial("counts", 6, proportions, observed=[3, 2, 1], dims="k")
    idata = pg.sample(model, **QUIET)
    assert_moments(idata.posterior.proportions, 1 / 3, 2 / 9 / 13)
    np.testing.assert_array_equal(idata.posterior.largest, idata.posterior.proportions.argmax("k"))
    assert idata.observed_data.counts.sel(k="a") == 3 and idata.constant_data.prior.sel(k="c") == 3
    assert az.summary(idata, var_names="proportions").shape[0] == 3
    idata.to_netcdf(tmp_path / "draws.nc")
    xr.testing.assert_equal(
        xr.load_datatree(tmp_path / "draws.nc").posterior.dataset, idata.posterior.dataset
    )
    assert list(pg.sample(model, var_names="largest", **QUIET).posterior.data_vars) == ["largest"]


def test_the_seed_determines_the_draws():
    first, same, other = (
        pg.sample(
            make_gibbs_model(), random_seed=seed, progressbar=False, cores=cores
        ).posterior.theta
        for seed, cores in [
            (np.random.default_rng(SEED), 1),
            (np.random.default_rng(SEED), 2),
            (SEED + 1, 2),
        ]
    )
    assert first.equals(same) and not first.equals(other)
    assert_moments(first, 1.5, 0.25)


def test_compiled_code_is_shared_but_data_are_not():
    for y in (Y, 2 * Y, np.arange(7.0)):
        assert_moments(
            pg.sample(make_gibbs_model(y), **QUIET).posterior.theta,
            y.sum() / (len(y) + 1),
            1 / (len(y) + 1),
        )


def test_a_quantile_is_found():
    with pm.Model() as model:
        pg.Gibbs(
            "q",
            pm.Normal.dist(0, 100),
            lambda q: pg.losses.pinball(range(1, 102), q, 0.9),
            lam=1e-4,
        )
    # The gradient of the summed pinball loss is -0.9 to the left of 91, and 0.1 to the right.
    draws = pg.sample(model, draws=4000, **QUIET).posterior.q
    assert_mean(draws, 91 + 101e-4 * (1 / 0.1 - 1 / 0.9))


def test_chains_that_disagree_are_reported():
    with pm.Model() as model:
        pg.Loss("bimodal", 200 * (pm.Normal("x") ** 2 - 1) ** 2)
    with pytest.warns(pg.ConvergenceWarning, match="disagree on 'x'"):
        idata = pg.sample(model, chains=8, method="nuts", **QUIET)
    assert "R-hat" in idata.posterior.attrs["convergence"]
    assert_mean(pg.sample(model, **QUIET).posterior.x > 0, 0.5)


def test_one_element_of_thousands_that_disagrees_is_reported():
    with pm.Model() as model:
        pm.Normal("b", shape=(1500, 2))
    points = np.random.default_rng(0).normal(size=(4, 1000, 3000))
    density = Density(read_measure(model))
    assert find_convergence_problems(density, points) == []
    points[0, :, 1777] += 1
    assert "disagree on 'b'" in find_convergence_problems(density, points)[0]


@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_chains_have_distinct_initial_points(method):
    model = make_gibbs_model(np.random.default_rng(0).normal(size=20_000))
    for seed in range(SEED, SEED + 5):
        with pytest.warns(pg.ConvergenceWarning):
            idata = pg.sample(
                model, draws=4, tune=1, method=method, random_seed=seed, progressbar=False
            )
        assert len(np.unique(idata.posterior.theta[:, 0])) == 4


def test_a_loss_that_is_never_finite_is_named():
    with pytest.raises(pg.GibbsError, match=r"'theta_loss'.*elements 1"):
        pg.sample(make_gibbs_model([1, np.inf, 3]), **QUIET)


@pytest.mark.parametrize("options", [{"draws": 0}, {"var_names": ["nope"]}, {"target_accept": 2}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(pg.GibbsError, match=next(iter(options))):
        pg.sample(make_gibbs_model(), **options)


@pytest.mark.parametrize(
    ("labels", "message"), [([1, 2, 1], "0/1"), ([1, 0], "shape|fit together")]
)
def test_invalid_data_from_set_data_are_reported(labels, message):
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.logistic(pm.Data("y", [0, 1, 1]), Y * pm.Normal("slope")))
        pm.set_data({"y": labels})
    with pytest.raises(pg.GibbsError, match=message):
        pg.sample(model, **QUIET)


@pytest.mark.parametrize(
    ("groups", "message"), [([1, 2, 3], "out of range"), ([1], "fit together")]
)
def test_data_that_compiled_code_would_misread(groups, message):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effects", shape=3)[pm.Data("groups", np.arange(3))], observed=Y)
        pm.set_data({"groups": groups})
    with pytest.raises(pg.GibbsError, match=message):
        pg.sample(model, **QUIET)


def test_a_sparse_design():
    with pm.Model() as model:
        design = as_sparse(csr_matrix(np.ones((3, 1))))
        pm.Normal("y", structured_dot(design, pm.Normal("b", shape=(1, 1)))[:, 0], observed=Y)
    assert_moments(pg.sample(model, **QUIET).posterior.b, 1.5, 0.25)


def test_a_large_hierarchy_is_drawn_exactly_and_mixes():
    """With known scales the posterior is Gaussian. `mu` and `z` are strongly correlated."""
    y = np.random.default_rng(0).normal(2, 1, 150)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10)
        pm.Normal("y", mu + pm.Normal("z", shape=150), 0.05, observed=y)
    idata = pg.sample(model, **QUIET)
    precision = 150 / (1 + 0.05**2) + 1 / 100
    assert_moments(idata.posterior["mu"], y.sum() / (1 + 0.05**2) / precision, 1 / precision)
    assert az.ess(idata)["mu"] > 1000


@pytest.mark.parametrize("observed", [None, np.ones(3)], ids=["prior", "likelihood"])
def test_a_parent_that_is_no_variable_of_the_model_is_rejected(observed):
    with pm.Model() as model:
        pm.Normal("a", pm.Normal("mean"), pm.HalfNormal.dist(1), observed=observed)
    with pytest.raises(pg.GibbsError, match="density of 'a' is random"):
        pg.sample(model, **QUIET)
