"""Models on which a shortcut of the evaluator could give another density than PyMC's."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.conditional.op import ifelse
from pytensor.graph import Apply, Op
from pytensor.scan import until
from scipy import sparse, stats
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.deterministics import compute_deterministics
from pymc_gibbs.density.loss_graph import GRAPH_CACHE
from pymc_gibbs.evaluator import batching
from pymc_gibbs.measure.reading import read_measure
from tests.support import QUIET, Y, assert_moments, make_gibbs_model

TIME = np.arange(40.0)
OUTCOME = np.where(TIME < 30, 0, 3) + np.random.default_rng(0).normal(size=40)


def make_model(compute_loss, shape=(), **strength):
    with pm.Model() as model:
        pg.Loss("fit", compute_loss(pm.Flat("x", shape=shape)), **strength)
    return model


def compute_loss(model, points, evaluations=1):
    density = Density(read_measure(model), evaluations)
    return density.evaluate(np.reshape(points, (len(points), -1)) * 1.0, gradient=False).loss


def compute_stopped_sum(x):
    def add_step(total, x):
        return total + 1, until(total + 1 > x)

    return pytensor.scan(
        add_step, outputs_info=pt.zeros(()), non_sequences=x, n_steps=50, return_updates=False
    )


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: pt.as_tensor(OUTCOME)[x > TIME] ** 2, lambda x: (OUTCOME[x > TIME] ** 2).sum()),
        (
            lambda x: pt.as_tensor(OUTCOME)[: x.astype("int64")] ** 2,
            lambda x: (OUTCOME[: int(x)] ** 2).sum(),
        ),
        (lambda x: pt.arange(0, x + 1, 0.5).mean(), lambda x: np.arange(0, x + 1, 0.5).mean()),
        (lambda x: compute_stopped_sum(x).mean(), lambda x: (np.floor(x) + 2) / 2),
    ],
    ids=["mask", "slice", "arange", "until"],
)
def test_a_shape_may_depend_on_a_parameter(build, expected):
    points = [0.2, 7.3, 29.6]
    np.testing.assert_allclose(compute_loss(make_model(build), points), list(map(expected, points)))


def test_a_mean_loss_divides_by_its_length_at_each_point():
    model = make_model(lambda x: pt.as_tensor(OUTCOME)[x > TIME] ** 2, lam=0.5)
    expected = [0, 2 * np.mean(OUTCOME[:8] ** 2)]
    np.testing.assert_allclose(compute_loss(model, [-1, 7.3]), expected)


def test_a_huge_length_is_not_allocated():
    model = make_model(lambda x: pt.arange(0, x + 1, 0.5).mean())
    assert np.isnan(compute_loss(model, [1e12, np.inf])).all()


def test_sparse_data_are_read_anew():
    X = np.random.default_rng(0).normal(size=(20, 2))
    matrix = pytensor.shared(sparse.csr_matrix(X))
    model = make_model(lambda x: pytensor.sparse.structured_dot(matrix, x[:, None])[:, 0], (2,))
    for sign in (1, -1):
        matrix.set_value(sparse.csr_matrix(sign * X))
        np.testing.assert_allclose(compute_loss(model, [[1, 2]]), sign * (X @ [1, 2]).sum())


class SquaredDistance(Op):
    __props__ = ()

    def __init__(self, center):
        self.center = center

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray((inputs[0] - self.center) ** 2)


def test_equal_ops_may_hold_different_data():
    losses = [compute_loss(make_model(SquaredDistance(center)), [0])[0] for center in (2, 3)]
    assert losses == [4, 9]


def test_deterministics_are_stabilized():
    with pm.Model() as model:
        x, data = pm.Flat("x", shape=2), pm.Data("data", [0.0, 0.0])
        pm.Deterministic("softplus", pt.log(1 + pt.exp(800 + x[0])))
        pm.Deterministic("total", pt.log(pt.exp(x - 1000).sum()))
        pm.Deterministic("of_data", pt.log(pt.exp(data - 1000).sum()))
    names = ["softplus", "total", "of_data"]
    values = compute_deterministics(Density(read_measure(model)), np.zeros((1, 2)), names)
    np.testing.assert_allclose(np.ravel(list(values.values())), [800, *[np.log(2) - 1000] * 2])


X = np.random.default_rng(0).normal(size=(70, 50))


@pytest.mark.parametrize("evaluations", [1, 10**9], ids=["numpy", "loops"])
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: sum(x[i % 3] * X[i] for i in range(40)), lambda x: np.resize(x, 40) @ X[:40]),
        (pt.median, np.median),
        (lambda x: ifelse(x[0] > 0, x[1], x[2] ** 2), lambda x: x[1] if x[0] > 0 else x[2] ** 2),
        (lambda x: abs(x[0] + 1j * X[0]), lambda x: abs(x[0] + 1j * X[0])),
        (lambda x: pt.angle(x[0] + 1j * X[0]), lambda x: np.angle(x[0] + 1j * X[0])),
        (lambda x: 1.0 * ((x[0] + 0 * X[0]) / x[0] >= 1), lambda _: 50),
    ],
    ids=["many inputs", "median", "ifelse", "abs", "angle", "quotient"],
)
def test_uncommon_ops(build, expected, evaluations):
    points = np.array([[49.0, -0.3, 2], [-0.7, 0.2, 1.5]])
    actual = compute_loss(make_model(build, (3,)), points, evaluations)
    np.testing.assert_allclose(actual, [np.sum(expected(x)) for x in points], rtol=1e-6)


def test_a_sum_of_booleans_is_what_pymc_compiles():
    model = make_model(
        lambda x: (X[0] - (x[2] + (pt.gt(X[0], x[0]) + pt.gt(X[0], x[1])))) ** 2, (3,)
    )
    point = np.array([-0.7, 0.2, 1.5])
    np.testing.assert_allclose(-compute_loss(model, [point]), model.compile_logp()({"x": point}))


def test_a_mixture_component_is_invalid_in_all_rows_or_in_none():
    with pm.Model() as model:
        components = [pm.Normal.dist(0, pm.Flat("x") + TIME), pm.Normal.dist(1, 2, shape=40)]
        pm.Mixture("y", [0.5, 0.5], components, observed=OUTCOME)
    expected = -np.log(0.5 * stats.norm.pdf(OUTCOME, 1, 2)).sum()
    np.testing.assert_allclose(compute_loss(model, [-5.5]), expected)


@pytest.mark.parametrize(
    "observe",
    [
        lambda eta, y: pm.Poisson("y", pt.exp(eta), observed=y),
        lambda eta, y: pm.Binomial("y", 4, logit_p=eta, observed=y),
        lambda eta, y: pm.Normal("y", 0, eta, observed=y),
        lambda eta, y: pm.ZeroInflatedPoisson("y", 0.4, pt.exp(eta), observed=y),
        lambda eta, y: pm.Censored("y", pm.Normal.dist(0, pt.exp(eta)), lower=0, observed=y),
    ],
)
def test_a_likelihood_with_a_check_in_each_row_is_evaluated_in_blocks(observe):
    with pm.Model() as model:
        observe(pm.HalfNormal("x") * np.linspace(1, 2, 20), np.arange(20) % 3)
    assert Density(read_measure(model)).evaluators[0].is_divisible


def test_a_cumulative_sum_of_booleans_counts():
    with pm.Model() as model:
        pg.Loss("fit", 1.5 * pt.cumsum(pm.Flat("x") > np.arange(4)))
    np.testing.assert_allclose(compute_loss(model, [2.5]), 1.5 * (1 + 2 + 3 + 3))


def test_a_car_prior():
    adjacency = np.roll(np.eye(6), 1, axis=0) + np.roll(np.eye(6), -1, axis=0)
    with pm.Model() as model:
        pm.CAR("x", np.zeros(6), adjacency, 0.5, 1.0)
    points = np.random.default_rng(0).normal(size=(2, 6))
    actual = Density(read_measure(model)).evaluate(points, gradient=False).logp
    expected = stats.multivariate_normal(cov=np.linalg.inv(2 * np.eye(6) - adjacency / 2)).logpdf(
        points
    )
    np.testing.assert_allclose(np.diff(actual), np.diff(expected))


@pytest.fixture
def empty_graph_cache():
    GRAPH_CACHE.clear()
    yield
    GRAPH_CACHE.clear()


def test_a_wrong_rule_is_detected_and_replaced(monkeypatch, empty_graph_cache):
    assert pg.sample(make_gibbs_model(), **QUIET).posterior.attrs["evaluator"] == "batched"
    GRAPH_CACHE.clear()
    get_function = batching._get_scalar_function

    def get_wrong_function(op):
        is_difference = isinstance(op, pytensor.scalar.Sub)
        return (lambda a, b: a - b + 1) if is_difference else get_function(op)

    monkeypatch.setattr(batching, "_get_scalar_function", get_wrong_function)
    posterior = pg.sample(make_gibbs_model(), **QUIET).posterior
    assert posterior.attrs["evaluator"] == "pytensor"
    assert_moments(posterior["theta"], 1.5, 0.25)


def test_an_exception_in_a_rule_is_not_zero_density(monkeypatch, empty_graph_cache):
    density = Density(read_measure(make_model(lambda x: (Y - x) ** 2)))

    def raise_error(*_):
        raise ValueError

    monkeypatch.setattr(batching, "_get_scalar_function", lambda _: raise_error)
    np.testing.assert_allclose(density.compute_total_loss(np.array([[0.0], [1.0]]))[:, 0], [14, 5])


@pytest.mark.parametrize("flag", ["numba__cache", "numba__fastmath"])
def test_numba_settings_are_honoured(flag):
    model = make_model(lambda x: pt.exp(x * X[0]))
    programs = []
    for value in (True, False):
        with pytensor.config.change_flags(**{flag: value}):
            density = Density(read_measure(model), 10**9)
            [loss] = density.evaluate(np.ones((1, 1)), gradient=False).loss
        assert loss == pytest.approx(np.exp(X[0]).sum())
        programs.append(density.evaluators[0].loss_graph)
    assert programs[0] is not programs[1]


def test_threads_leave_the_process_as_it_was():
    data = pd.DataFrame({"x": X[:, 0], "y": X[:, 1]})
    pg.fit("y ~ x", data, **QUIET)
    with threadpool_limits(2):
        before = list(warnings.filters), warnings.showwarning, threadpool_info()
        with ThreadPoolExecutor(4) as executor:
            fits = list(executor.map(lambda _: pg.fit("y ~ x", data, **QUIET), range(8)))
        assert (warnings.filters, warnings.showwarning, threadpool_info()) == before
    assert all(fit.summary().equals(fits[0].summary()) for fit in fits)
