"""Joint losses against their definitions, and through every function that takes a model."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax
from statsmodels.duration.hazard_regression import PHReg

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from tests.log_densities import evaluate_density
from tests.support import QUIET, assert_close, assert_mean, assert_same_density, compile_logp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
TIME = np.ceil(4 * RNG.exponential(np.exp(-X[:, 0])))
EVENT, STRATA = RNG.random(60) < 0.7, RNG.choice(["a", "b", "c"], 60)
Z = np.column_stack([X, RNG.normal(size=60)])
Y = X @ [1, -1] + RNG.normal(size=60)
ALL_ROWS = np.arange(60)

LOSSES = {
    "cox": lambda b, r: pg.losses.cox(TIME[r], EVENT[r], X[r] @ b, strata=STRATA[r]),
    "breslow": lambda b, r: pg.losses.cox(TIME[r], EVENT[r], X[r] @ b, ties="breslow"),
    "auc": lambda b, r: pg.losses.auc(EVENT[r], X[r].round() @ b),
    "gmm": lambda b, r: pg.losses.gmm(Z[r] * (Y[r] - X[r] @ b)[:, None]),
    "pointwise": lambda b, r: pg.losses.pinball(Y[r], (X[r] @ b)[:, None] + [-1, 1], [0.2, 0.8]),
}


def make_model(name, rows=ALL_ROWS, gibbs=False, **options):
    with pm.Model() as model:
        if gibbs:
            pg.Gibbs("b", pm.Normal.dist(shape=2), lambda b: LOSSES[name](b, rows), **options)
        else:
            pg.Loss("b_loss", LOSSES[name](pm.Normal("b", shape=2), rows), **options)
    return model


def compute_loss(model, b):
    return stats.norm.logpdf(b).sum() - evaluate_density(model, [{"b": np.array(b, float)}])[0][0]


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("strata", [None, STRATA], ids=["plain", "stratified"])
def test_cox_equals_statsmodels(ties, strata):
    with pm.Model() as model:
        score = X @ pm.Normal("b", shape=2)
        pg.Loss("fit", pg.losses.cox(pd.Series(TIME), EVENT, score, strata=strata, ties=ties))
    reference_model, b = PHReg(TIME, X, EVENT * 1, strata=strata, ties=ties), np.array([0.7, -0.4])
    assert compute_loss(model, b) == pytest.approx(-reference_model.loglike(b))
    np.testing.assert_allclose(
        evaluate_density(model, [{"b": b}])[1][0], reference_model.score(b) - b
    )


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_cox_under_pymcs_backends(mode):
    model, point = make_model("cox"), {"b": np.array([0.7, -0.4])}
    value, gradient = evaluate_density(model, [point])
    function = model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars, mode=mode)
    np.testing.assert_allclose(np.hstack(function(point)), np.r_[value, gradient[0]])


def test_cox_is_stable():
    b = np.array([900.0, -700.0])
    score = X @ b
    expected = sum(logsumexp(score[TIME[i] <= TIME]) - score[i] for i in np.flatnonzero(EVENT))
    assert compute_loss(make_model("breslow"), b) == pytest.approx(expected)


def test_cox_follows_set_data():
    with pm.Model() as model:
        time, event, x = pm.Data("time", TIME), pm.Data("event", EVENT * 1), pm.Data("x", X)
        pg.Loss(
            "fit", pg.losses.cox(time, event, x @ pm.Normal("b", shape=2), ties="breslow"), lam=2
        )
        pm.set_data({"time": TIME[:35], "event": EVENT[:35] * 1, "x": X[:35]})
    assert_same_density(model, make_model("breslow", ALL_ROWS[:35], lam=2))


def test_auc_counts_the_pairs():
    score = X.round() @ [1, 2]
    differences = score[EVENT, None] - score[~EVENT]
    misranked_fraction = np.mean(differences < 0) + np.mean(differences == 0) / 2
    assert compute_loss(make_model("auc", lam=1), [1, 2]) == pytest.approx(misranked_fraction)


def test_gmm_has_the_efficient_weight_whatever_the_moments_units():
    b = np.zeros(2)
    for _ in range(50):
        weight = np.linalg.inv(Z.T * (Y - X @ b) ** 2 @ Z / 60)
        b = np.linalg.solve(X.T @ Z @ weight @ Z.T @ X, X.T @ Z @ weight @ Z.T @ Y)
    mean = Z.T @ (Y - X @ [0.5, 0]) / 60
    with pm.Model() as model:
        pg.Loss(
            "fit", pg.losses.gmm(Z * [1e4, 1, 1e-3] * (Y - X @ pm.Normal("b", shape=2))[:, None])
        )
    assert compute_loss(model, [0.5, 0]) == pytest.approx(30 * mean @ weight @ mean, rel=1e-3)


@pytest.mark.parametrize("gibbs", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_counts_equal_the_expanded_rows(name, gibbs):
    counts = np.arange(60) % 4
    table = make_model(name, gibbs=gibbs, counts=counts, lam=0.1)
    rows = make_model(name, np.repeat(ALL_ROWS, counts), lam=0.1)
    assert compute_loss(table, [0.5, 0.2]) == pytest.approx(
        compute_loss(rows, [0.5, 0.2]), rel=1e-4
    )
    point = {"b": np.array([0.5, 0.2])}
    assert compile_logp(table)(point) == pytest.approx(compile_logp(rows)(point), rel=1e-4)
    assert pg.describe(table).n == pg.describe(rows).n


@pytest.mark.parametrize("name", ["cox", "auc", "gmm"])
def test_joint_losses_are_computed_within_each_site(name):
    sites, b = (
        [make_model(name, ALL_ROWS[:25]), make_model(name, ALL_ROWS[25:], gibbs=True)],
        [0.5, 0.2],
    )
    first, second = (compute_loss(site, b) for site in sites)
    combined = pg.renormalize(pg.combine(sites, [2, 1]), 0.5)
    assert compute_loss(combined, b) == pytest.approx(first + second / 2)
    assert compute_loss(pg.unlearn(combined, "0"), b) == pytest.approx(second / 2)
    assert compute_loss(pg.combine(sites, lam=0.1), b) == pytest.approx((first + second) / 6)


@pytest.mark.parametrize("name", ["cox", "auc"])
def test_sampling_against_quadrature(name):
    model, axis = make_model(name, learning_rate=0.5), np.linspace(-5, 5, 201)
    grid = np.stack(np.meshgrid(axis, axis + 0.01), axis=-1).reshape(-1, 2)
    logps = Density(read_measure(model)).evaluate(grid, gradient=False).logp
    idata = pg.sample(model, **QUIET)
    assert_mean(idata.posterior["b"], softmax(logps) @ grid)
    assert_close(pg.log_partition(model, **QUIET), logsumexp(logps) + 2 * np.log(10 / 200))
    prior = stats.norm.logpdf(grid).sum(axis=1)
    tempered_mean = softmax(prior + 0.8 * (logps - prior)) @ grid
    updated = pg.update(idata, model, pg.renormalize(model, 0.8), **QUIET)
    assert_mean(updated.posterior["b"], tempered_mean)
    path = pickle.loads(pickle.dumps(pg.temperature_path(model, [0.8, 1], **QUIET)))
    assert_mean(path.draws(0.8).posterior["b"], tempered_mean)
    with pytest.raises(pg.GibbsError, match="joint loss"):
        pg.loo(idata, model)
    with pytest.raises(pg.GibbsError, match="coupled"):
        pg.unlearn(model, "b_loss", rows=[1])


def test_zero_one_is_sampled_with_no_option():
    labels = Y > 0
    with pm.Model() as model:
        pg.Loss("fit", pg.losses.zero_one(labels, X @ pm.Normal("b", shape=2)))
    angles = np.linspace(-np.pi, np.pi, 20_000)
    errors = (np.outer(np.cos(angles), X[:, 0]) + np.outer(np.sin(angles), X[:, 1]) > 0) != labels
    draws = pg.sample(model, **QUIET).posterior["b"]
    assert_mean(np.arctan2(draws[..., 1], draws[..., 0]), softmax(-errors.sum(axis=1)) @ angles)
    assert_mean((draws**2).sum("b_dim_0"), 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b: pg.losses.cox(TIME - 1, EVENT, X @ b), "positive"),
        (lambda b: pg.losses.cox(TIME, 0 * EVENT, X @ b), "no events"),
        (lambda b: pg.losses.cox(TIME, EVENT + 1, X @ b), "event must be"),
        (lambda b: pg.losses.cox(TIME, EVENT[1:], X @ b), "event has shape"),
        (lambda b: pg.losses.cox(TIME, EVENT, X @ b, strata=[None, *STRATA[1:]]), "missing"),
        (lambda b: pg.losses.cox(TIME, EVENT, X @ b, ties="exact"), "ties"),
        (lambda b: pg.losses.auc(np.ones(60), X @ b), "one class"),
        (lambda b: pg.losses.gmm(Y - X @ b), "1 moments for 2"),
        (lambda b: pg.losses.gmm(X * (Y - X @ b)[:, None], weight=-np.eye(2)), "positive definite"),
        (lambda b: pg.losses.joint(lambda w: b.sum(), 60), "from the weights"),
        (lambda b: pg.losses.joint(lambda w: w * (X @ b), 60), "one number"),
        (lambda b: LOSSES["cox"](b, ALL_ROWS) + pt.square(Y - X @ b).sum(), "of its own"),
    ],
)
def test_bad_input(build, message):
    with pm.Model(), pytest.raises(pg.GibbsError, match=message):
        pg.Loss("fit", build(pm.Normal("b", shape=2)))


@pytest.mark.parametrize("counts", [np.full(60, 1.5), -np.ones(60), np.zeros(60), [1, 2]])
def test_bad_counts(counts):
    with pytest.raises(pg.GibbsError, match="counts of 'b_loss'"):
        make_model("pointwise", counts=counts)
