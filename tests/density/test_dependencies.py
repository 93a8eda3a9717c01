"""What the graph says about which coordinates each loss reads, and about discontinuities."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.dependencies import find_dependencies
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.measure.reading import read_measure
from tests.support import QUIET

GROUP = np.array([0, 0, 2, 1, 3, 2])
Y = np.random.default_rng(0).normal(size=6)


def make_density(compute_loss, shape):
    with pm.Model() as model:
        pg.Loss("fit", compute_loss(pm.Normal("x", shape=shape)))
    return Density(read_measure(model))


@pytest.mark.parametrize(
    "predict",
    [
        lambda x: x[GROUP],
        lambda x: np.eye(4)[GROUP] @ x,
        lambda x: (np.eye(4)[GROUP] * x).sum(axis=1),
        lambda x: x[GROUP] * pt.exp(x[0]),
        lambda x: pt.concatenate([x[:2] ** 2, [1.0, 2.0]])[GROUP],
        lambda x: x.reshape((2, 2)).T.ravel()[GROUP],
        lambda x: pt.zeros(6)[np.array([0, 0, 5, 1])].inc(x),
        lambda x: pt.switch(Y > 0, x[1], x[GROUP]),
        lambda x: (x - x.mean())[GROUP],
        lambda x: pt.special.softmax(x.reshape((2, 2)), axis=1).ravel()[GROUP],
    ],
)
def test_dependencies_equal_the_nonzero_differences(predict):
    density = make_density(lambda x: (Y - predict(x)) ** 2, 4)
    point = np.array([0.3, -1.1, 0.7, 1.9])
    losses = density.compute_losses(np.vstack([point, point + np.eye(4)]))
    dependency = find_dependencies(density, np.ones(4, bool))
    expected = ~np.isclose(losses[1:], losses[0], rtol=1e-12, atol=0).T
    np.testing.assert_array_equal(dependency.sets[dependency.ids].toarray(), expected)


@pytest.mark.parametrize(
    ("compute_loss", "expected"),
    [
        (lambda x: (Y - x) ** 2, False),
        (lambda x: (Y - x) * (0.9 - (x > Y)), False),
        (lambda x: pt.switch(abs(Y - x) < 1, (Y - x) ** 2 / 2, abs(Y - x) - 0.5), False),
        (lambda x: pt.switch(x > 0, x**2, np.inf), False),
        (lambda x: pt.switch(abs(Y - x) < 1, (Y - x) ** 2 / 2, abs(Y - x)), True),
        (lambda x: 1000 * x**2 + (x > 1.2), True),
        (lambda x: (Y - pt.floor(x)) ** 2, True),
        (lambda x: (x % 0.5) ** 2, True),
    ],
)
def test_only_a_step_that_changes_the_loss_is_a_discontinuity(compute_loss, expected):
    assert has_discontinuities(make_density(compute_loss, ())) is expected


@pytest.mark.filterwarnings("ignore::pymc_gibbs.errors.ConvergenceWarning")
def test_a_cumulative_sum_of_parameters_couples_no_rows():
    y = np.random.default_rng(0).normal(size=12).cumsum()
    scores = []
    for accumulate in (pt.cumsum, lambda z: np.tri(12) @ z):
        with pm.Model() as model:
            pm.Normal("y", accumulate(pm.Normal("z", shape=12)), 2, observed=y)
        scores.append(pg.loo(pg.sample(model, **QUIET), model, **QUIET).elpd)
    assert scores[0] == pytest.approx(scores[1], abs=0.3)


def test_score_matching_has_separate_rows():
    y = np.random.default_rng(0).normal(1, 1, 200)
    with pm.Model() as model:
        mean, data = pm.Normal("mean", 0, 10), pm.Data("data", y)
        score = pt.grad((-((data - mean) ** 2) / 2).sum(), data)
        pg.Loss("fit", score**2 / 2 + pt.grad(score.sum(), data))
    width = pg.calibrate(model, method="sandwich", **QUIET).summary.loc["mean", "width"]
    assert width == pytest.approx(3.92 * y.std() / 200**0.5, rel=0.1)
