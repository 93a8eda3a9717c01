import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import integrate, special, stats

import pymc_gibbs as pg
from pymc_gibbs import losses

Y = np.array([1.0, 0.0, 0.0, 1.0])
PREDICTION = np.array([-1.5, 0.25, -3.0, 2.0])
RESIDUAL, MARGIN = Y - PREDICTION, (2 * Y - 1) * PREDICTION

LOSSES = {
    "squared": (losses.squared, RESIDUAL**2),
    "absolute": (losses.absolute, abs(RESIDUAL)),
    "huber": (lambda y, f: losses.huber(y, f, 1.3), special.huber(1.3, RESIDUAL)),
    "pinball": (lambda y, f: losses.pinball(y, f, 0.9), [2.25, 0.025, 2.7, 0.1]),
    "hinge": (losses.hinge, [2.5, 1.25, 0, 0]),
    "logistic": (losses.logistic, -stats.bernoulli.logpmf(Y, special.expit(PREDICTION))),
    "density_power": (
        lambda y, f: losses.density_power(y, pm.Normal.dist(f, 1), 1),
        0.5 / np.sqrt(np.pi) - 2 * stats.norm.pdf(RESIDUAL),
    ),
}
parametrize_losses = pytest.mark.parametrize(("loss", "expected"), LOSSES.values(), ids=LOSSES)


def evaluate_tensor(tensor):
    return tensor.eval(mode="FAST_COMPILE")


def assert_value(tensor, expected, rtol=1e-12):
    np.testing.assert_allclose(
        evaluate_tensor(tensor), np.asarray(expected, float), rtol=rtol, strict=True
    )


@parametrize_losses
def test_every_form_of_data_gives_the_same_loss(loss, expected):
    shuffled = [3, 0, 2, 1]
    forms = [
        Y,
        Y.tolist(),
        *(Y.astype(dtype) for dtype in ("uint8", "int64", "bool", "float32", "object")),
        *(pd.Series(Y, shuffled).astype(dtype) for dtype in ("Int64", "boolean", "category")),
        xr.DataArray(Y, coords={"row": shuffled}),
        np.ma.masked_array(Y),
        pytensor.shared(Y.astype("uint8")),
    ]
    for y in forms:
        assert_value(loss(y, PREDICTION), expected)


@parametrize_losses
def test_missing_values_become_nan(loss, expected):
    forms = [
        [1, np.nan, 0, 1],
        [1, None, 0, 1],
        pd.Series([True, pd.NA, False, True], dtype="boolean"),
        np.ma.masked_array([1, 7, 0, 1], [0, 1, 0, 0]),
        pytensor.shared(np.array([1, np.nan, 0, 1])),
    ]
    for y in forms:
        assert_value(loss(y, PREDICTION), np.where([0, 1, 0, 0], np.nan, expected))


@parametrize_losses
def test_a_term_refuses_missing_values(loss, expected):
    with pm.Model(), pytest.raises(pg.GibbsError, match=r"'fit'.* rows 1"):
        pg.Loss("fit", loss([1, None, 0, 1], pm.Normal("theta")))


@parametrize_losses
@pytest.mark.parametrize("wrap", [np.asarray, pytensor.shared])
def test_mismatched_shapes_are_both_shown(loss, expected, wrap):
    with pytest.raises(pg.GibbsError, match=r"\(4,\).*\(4, 1\)"):
        loss(wrap(Y[:, None]), wrap(PREDICTION))
    with pytest.raises(pg.GibbsError, match=r"\(4, 1\).*\(4,\)"):
        loss(wrap(Y), wrap(PREDICTION[:, None]))
    with pytest.raises(pg.GibbsError, match=r"\(4,\).*\(1,\)"):
        loss(wrap(Y[:1]), wrap(PREDICTION))


def test_shapes_are_found_without_drawing():
    with pm.Model(coords={"k": range(2)}):
        prediction = pm.Data("X", np.ones((4, 2))) @ pm.Flat("b", dims="k")
        with pytest.raises(pg.GibbsError, match=r"\(4,\).*\(4, 1\)"):
            losses.squared(pm.Data("y", Y[:, None]), prediction)


def test_predictions_broadcast_to_y():
    assert_value(losses.squared(Y, 2), [1, 4, 4, 1])
    assert_value(losses.squared(Y, [2]), [1, 4, 4, 1])
    assert_value(losses.squared([[1, 2], [3, 4], [5, 6]], [1, 2]), [[0, 0], [4, 4], [16, 16]])
    assert_value(losses.squared(1, [2, 3]), [1, 4])


def test_the_data_are_copied():
    y = Y.copy()
    loss = losses.absolute(y, 0)
    y[:] = 9
    assert_value(loss, Y)


@pytest.mark.parametrize(
    "y", [["1", "0"], pd.Series(["a", "b"]), [1j, 0], pd.to_datetime([0, 1]), [[1], [0, 1]]]
)
def test_data_that_are_not_numbers_raise(y):
    with pytest.raises(pg.GibbsError, match="squared: y"):
        losses.squared(y, 0)


@pytest.mark.parametrize("name", ["hinge", "logistic"])
@pytest.mark.parametrize("wrap", [np.asarray, pytensor.shared])
def test_labels(name, wrap):
    loss, expected = LOSSES[name]
    assert_value(loss(wrap(2 * Y - 1), PREDICTION), expected)
    for labels in ([1, 2, 2, 1], [-1, 0, 1, 1], [0.5, 1, 0, 1]):
        with pytest.raises(pg.GibbsError, match=f"{name}: y must hold 0/1"):
            loss(wrap(np.array(labels)), PREDICTION)


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA"])
def test_data_are_checked_again_after_set_data(mode):
    with pm.Model() as model:
        score = pm.Data("x", PREDICTION) * pm.Flat("b")
        pm.Potential("fit", -losses.logistic(pm.Data("y", Y), score))
        gradient = model.compile_dlogp(mode=mode)
        pm.set_data({"x": [2.0, 4.0], "y": [1.0, -1.0]})
        assert gradient({"b": 0.0}) == pytest.approx(-1)
        pm.set_data({"y": [1.0, 2.0]})
        with pytest.raises(pg.GibbsError, match="y must hold 0/1"):
            gradient({"b": 0.0})
        pm.set_data({"y": [1.0]})
        with pytest.raises(pg.GibbsError, match="score no longer has the shape of y"):
            gradient({"b": 0.0})


def test_logistic_does_not_overflow():
    assert_value(losses.logistic([0, 1], [1000.0, 1000.0]), [1000, 0])


@pytest.mark.parametrize(
    ("loss", "option", "invalid_values"),
    [
        (losses.huber, "delta", [0, -1, np.nan]),
        (losses.pinball, "quantile", [0, 1, 90, np.nan, pytensor.shared(1.5)]),
        (lambda y, f, beta: losses.density_power(y, pm.Normal.dist(f), beta), "beta", [0, np.inf]),
    ],
)
def test_options_out_of_range_raise(loss, option, invalid_values):
    for setting in invalid_values:
        with pytest.raises(pg.GibbsError, match=f"{option} must"):
            loss(Y, PREDICTION, setting)


def test_named_dims_are_aligned_by_name():
    y = xr.DataArray([[1.0, 2.0], [3.0, 4.0]], dims=("row", "output"))
    with pm.Model(coords={"row": range(2), "output": range(2)}):
        data = pmd.Data("y", y.values, dims=y.dims)
        by_row = pmd.Data("by_row", np.array([1.0, 3.0]), dims="row")
        for observed in (y, data):
            loss = losses.absolute(observed, by_row)
            assert loss.dims == y.dims
            assert_value(loss, [[0, 1], [0, 1]])
            assert_value(losses.absolute(observed, data.T), np.zeros((2, 2)))
            loss = losses.density_power(observed, pmd.Normal.dist(by_row, 1), 1)
            assert_value(loss, 0.5 / np.sqrt(np.pi) - 2 * stats.norm.pdf([[0, 1], [0, 1]]))
        assert_value(losses.absolute([1, 2], by_row), [0, 1])
        assert_value(losses.absolute([1, 2], by_row.sum()), [3, 2])
        with pytest.raises(pg.GibbsError, match="dims"):
            losses.absolute(by_row, data)
        with pytest.raises(pg.GibbsError, match="unnamed axes"):
            losses.absolute(y.values, by_row)


FAMILIES = [
    (pm.Normal, (1, 2), stats.norm(1, 2)),
    (pm.HalfNormal, (2,), stats.halfnorm(0, 2)),
    (pm.LogNormal, (1, 0.7), stats.lognorm(0.7, 0, np.e)),
    (pm.Cauchy, (1, 2), stats.cauchy(1, 2)),
    (pm.StudentT, {"nu": 3, "mu": 1, "sigma": 2}, stats.t(3, 1, 2)),
    (pm.Laplace, (1, 2), stats.laplace(1, 2)),
    (pm.Logistic, (1, 2), stats.logistic(1, 2)),
    (pm.Gumbel, (1, 2), stats.gumbel_r(1, 2)),
    (pm.Uniform, (1, 4), stats.uniform(1, 3)),
    (pm.Exponential, (2,), stats.expon(0, 0.5)),
    (pm.Gamma, (3, 2), stats.gamma(3, 0, 0.5)),
    (pm.InverseGamma, (3, 2), stats.invgamma(3, 0, 2)),
    (pm.Weibull, (3, 2), stats.weibull_min(3, 0, 2)),
    (pm.Beta, (3, 2), stats.beta(3, 2)),
    (pm.Bernoulli, (0.2,), stats.bernoulli(0.2)),
    (pm.Categorical, ([0.64, 0.32, 0.04],), stats.binom(2, 0.2)),
    (pm.Geometric, (0.2,), stats.geom(0.2)),
    *((pm.Poisson, (mu,), stats.poisson(mu)) for mu in (0.01, 3, 40, 1e5)),
    *(
        (pm.Binomial, parameters, stats.binom(*parameters))
        for parameters in [(3, 0.2), (900, 0.98), (10**5, 0.3)]
    ),
    *(
        (pm.NegativeBinomial, {"n": n, "p": p}, stats.nbinom(n, p))
        for n, p in [(2, 0.4), (0.1, 0.001), (1, 0.0002), (500, 0.9), (4000, 0.2)]
    ),
]


@pytest.mark.parametrize(("family", "parameters", "scipy_dist"), FAMILIES)
def test_density_power_against_scipy(family, parameters, scipy_dist):
    dist = family.dist(**parameters) if isinstance(parameters, dict) else family.dist(*parameters)
    y, beta = scipy_dist.ppf([0.1, 0.5, 0.99]), 0.3
    if hasattr(scipy_dist, "pmf"):
        density = scipy_dist.pmf
        integral = np.sum(density(np.arange(scipy_dist.ppf(1 - 1e-13) + 1)) ** (1 + beta))
    else:
        density = scipy_dist.pdf
        with np.errstate(over="ignore"):
            integral = integrate.quad(lambda x: density(x) ** (1 + beta), *scipy_dist.support())[0]
    expected = integral - (1 + 1 / beta) * density(y) ** beta
    assert_value(losses.density_power(y, dist, beta), expected, rtol=1e-7)


def test_density_power_of_a_multivariate_normal():
    cov, y = np.array([[2, 0.5], [0.5, 1]]), np.array([[0, 1], [2, 3], [np.nan, 0]])
    scipy_dist = stats.multivariate_normal([0, 1], cov)
    grid = np.mgrid[-10:10:0.25, -10:10:0.25].T
    expected = np.sum(scipy_dist.pdf(grid) ** 1.5) / 16 - 3 * np.sqrt(scipy_dist.pdf(y))
    assert_value(losses.density_power(y, pm.MvNormal.dist([0, 1], cov), 0.5), expected, 1e-9)


def test_density_power_is_infinite_where_the_integral_diverges():
    for dist in (pm.Gamma.dist(0.4, 1), pm.Beta.dist(2, 0.4), pm.Weibull.dist(0.4, 1)):
        assert_value(losses.density_power([0.5], dist, 1), [np.inf])


@pytest.mark.parametrize(
    "make_dist",
    [
        lambda mu: pm.Normal.dist(mu, mu, shape=3),
        pm.Poisson.dist,
        lambda mu: pm.Binomial.dist(60, mu / 100),
        lambda mu: pm.NegativeBinomial.dist(mu=mu, alpha=2),
    ],
)
def test_density_power_adds_no_randomness_and_has_the_right_gradient(make_dist):
    with pm.Model() as model:
        theta = pm.Flat("theta")
        loss = losses.density_power([0, 4, 50], make_dist(pt.exp(theta * np.arange(1, 4))), 0.5)
        pm.Potential("fit", -loss)
    generators = [v for v in ancestors([loss]) if isinstance(v.type, pt.random.type.RandomType)]
    assert generators == [theta.owner.inputs[0]]
    logp = model.compile_logp(mode="FAST_COMPILE")
    finite_difference = (logp({"theta": 1.2 + 1e-5}) - logp({"theta": 1.2 - 1e-5})) / 2e-5
    assert model.compile_dlogp(mode="FAST_COMPILE")({"theta": 1.2}) == pytest.approx(
        finite_difference, 1e-5
    )


def test_density_power_refuses_what_it_cannot_integrate():
    with pytest.raises(pg.GibbsError, match="not known for"):
        losses.density_power(Y, pm.Censored.dist(pm.Normal.dist(), 0, 1), 0.5)
    with pytest.raises(pg.GibbsError, match="whole numbers"):
        losses.density_power([0.5], pm.Poisson.dist(1), 0.5)
    with pm.Model(), pytest.raises(pg.GibbsError, match="unnamed distribution"):
        losses.density_power(Y, pm.Normal("x"), 0.5)
