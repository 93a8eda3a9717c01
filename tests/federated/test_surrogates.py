"""The numerical cores, on losses written in NumPy."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special, stats

from pymc_gibbs.density.density import Density
from pymc_gibbs.federated.server.distortion import assess_summaries
from pymc_gibbs.federated.site.local_variables import build_marginal, prepare_marginal
from pymc_gibbs.federated.surrogate.accuracy import validate_surrogate
from pymc_gibbs.federated.surrogate.design import iter_designs, locate_bulk, make_initial_gaussian
from pymc_gibbs.federated.surrogate.fitting import fit_surrogate
from pymc_gibbs.federated.surrogate.reparameterization import (
    POSITIVE,
    REAL,
    SIMPLEX,
    UNIT,
    Reparameterization,
)
from pymc_gibbs.federated.surrogate.surrogate import RandomFeatures, Surrogate
from pymc_gibbs.measure.reading import read_measure
from tests.support import SEED


class Regression:
    """A loss of X @ beta, under a N(0, 2.5²) prior."""

    def __init__(self, kind, X, y):
        self.kind, self.X, self.y = kind, X, y
        self.ranges, self.scalars = np.full(X.shape[1], REAL), np.zeros(X.shape[1], bool)

    def constrain(self, points):
        return points

    def find_finite_limits(self, origin):
        return self.scalars

    def compute_loss_and_gradient(self, points):
        eta, y = points @ self.X.T, self.y
        if self.kind == "logistic":
            loss, gradient = np.logaddexp(0, eta) - y * eta, special.expit(eta) - y
        elif self.kind == "poisson":
            loss, gradient = np.exp(eta) - y * eta, np.exp(eta) - y
        elif self.kind == "pinball":
            gradient = (y < eta) - 0.9
            loss = gradient * (eta - y)
        else:
            loss, gradient = special.huber(6.0, eta - y), np.clip(eta - y, -6, 6)
        return loss.sum(axis=1), gradient @ self.X

    def compute_loss(self, points):
        return self.compute_loss_and_gradient(points)[0]

    def compute_gradient(self, points):
        return self.compute_loss_and_gradient(points)[1]

    def make_tempered_density(self, alpha):
        def compute_log_density(points):
            loss, gradient = self.compute_loss_and_gradient(points)
            return -alpha * loss - (points**2).sum(axis=1) / 12.5, -alpha * gradient - points / 6.25

        return compute_log_density

    def approximate_posterior(self):
        return locate_bulk(
            self.make_tempered_density(1.0), make_initial_gaussian(np.zeros(len(self.ranges)))
        )


def simulate_regression(kind, count, size, site_sd, rng):
    X = np.column_stack([np.ones(count), rng.normal(size=(count, size - 1))])
    eta = X @ (0.7 / np.sqrt(size) + site_sd * rng.normal(size=size))
    if kind == "poisson":
        return Regression(kind, X, rng.poisson(np.exp(eta)))
    noisy = eta + rng.logistic(size=count)
    return Regression(kind, X, noisy > 0 if kind == "logistic" else noisy)


def compute_true_and_estimated_kl(kind, sites, count, size, site_sd, seed):
    data_rng, rng = np.random.default_rng(seed), np.random.default_rng([SEED, seed])
    losses = [simulate_regression(kind, count, size, site_sd, data_rng) for _ in range(sites)]
    X, y = np.concatenate([s.X for s in losses]), np.concatenate([s.y for s in losses])
    x = Regression(kind, X, y).approximate_posterior().sample(400, rng)
    total, summaries, empty = 0.0, [], np.zeros(0)
    with np.errstate(all="ignore"):
        for index, loss in enumerate(losses):
            design = next(
                iter_designs(loss.make_tempered_density, loss.approximate_posterior(), count)
            )
            budget = count * size - size**2 - 6 * size
            fit = fit_surrogate(
                loss, design, rng, seed=f"{SEED} {index}", max_features=2 * budget // 3
            )
            fit, accuracy = validate_surrogate(loss, fit, design, budget // 3, rng)
            total += fit(x) - loss.compute_loss(x)
            summaries.append(
                SimpleNamespace(
                    surrogate=fit, accuracy=accuracy, rows=count, withheld_sizes=empty, sketch=empty
                )
            )
        components = [(None, np.arange(size), 1.0)] * sites
        return total.var() / 2, assess_summaries(
            summaries, components, x, x[:2], 0.0
        ).distortion.value


def assert_estimate_tracks_truth(estimated_kl, true_kl):
    """A site does not know where the aggregate will lie, so its estimate is conservative."""
    assert true_kl / 4 < estimated_kl < 30 * true_kl


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", [("logistic", 4, 300, 3, 0.3), ("poisson", 4, 300, 3, 0.1)])
def test_one_shot_is_accurate_and_passes(case, seed):
    true_kl, estimated_kl = compute_true_and_estimated_kl(*case, seed)
    assert true_kl < 0.02
    assert estimated_kl < 0.05
    assert_estimate_tracks_truth(estimated_kl, true_kl)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("poisson", 3, 300, 3, 1.0), id="outside the explored region"),
        pytest.param(("pinball", 6, 100, 2, 2.0), id="kinks"),
        pytest.param(("logistic", 60, 22, 8, 0.0), id="errors correlated across small sites"),
        pytest.param(("logistic", 3, 500, 64, 0.0), id="many parameters"),
        pytest.param(("huber", 2, 40, 2, 10.0), id="quadratic only nearby"),
    ],
)
def test_a_large_distortion_exceeds_the_limit(case):
    true_kl, estimated_kl = compute_true_and_estimated_kl(*case, seed=0)
    assert true_kl > 0.1
    assert estimated_kl > 0.05
    assert_estimate_tracks_truth(estimated_kl, true_kl)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"linked": False},
        {"scale": 2, "power": -0.5, "unscaled_indices": (1,)},
        {"scale": 2, "linked": False},
        {"scale": 3, "scale_offset": 0.3},
    ],
)
def test_gradients_in_every_reparameterization_inside_and_beyond_the_trust_radius(options):
    rng = np.random.default_rng(0)
    ranges = np.array([REAL, REAL, POSITIVE, POSITIVE, UNIT, UNIT, SIMPLEX])
    finite_at_zero = np.array([0, 0, 0, 1, 0, 1, 0], bool)
    reparameterization = Reparameterization(
        ranges, rng.uniform(0.3, 0.7, 7), finite_at_zero, **options
    )
    square = rng.normal(size=(4, 4))
    components = (
        rng.normal(size=(7, 4)),
        rng.normal(size=4),
        square + square.T,
        reparameterization.log_signs,
    )
    for trust_radius in (100.0, 0.2):
        surrogate = Surrogate(
            reparameterization,
            *components,
            RandomFeatures("seed", 9, 4, 1.0),
            rng.normal(size=9),
            trust_radius,
        )
        x = rng.uniform(0.1, 0.9, (1, 7))
        expected = optimize.approx_fprime(x[0], lambda point, f=surrogate: f(point[None])[0])
        np.testing.assert_allclose(surrogate.compute_gradient(x)[0], expected, rtol=1e-4, atol=1e-4)

    # The chain rule, with the Jacobians from finite differences.
    jacobian = optimize.approx_fprime(x[0], reparameterization)
    log_weights = rng.normal(size=len(reparameterization.log_signs))
    log_gradient = optimize.approx_fprime(
        x[0], lambda point: reparameterization.compute_log_terms(point) @ log_weights
    )
    gradient = rng.normal(size=(1, 7))
    pulled_back = reparameterization.pull_back_gradient(x, gradient, log_weights)
    np.testing.assert_allclose(
        pulled_back, gradient @ jacobian + log_gradient, rtol=1e-4, atol=1e-4
    )
    pushed = reparameterization.push_gradient(x, gradient)
    np.testing.assert_allclose(
        pushed[0], np.linalg.solve(jacobian.T, gradient[0]), rtol=1e-4, atol=1e-4
    )


def test_a_concave_fit_is_still_bounded_below():
    reparameterization = Reparameterization(np.full(2, REAL), np.zeros(2), np.zeros(2, bool))
    components = (
        np.eye(2),
        np.ones(2),
        -np.eye(2),
        np.zeros(0),
        RandomFeatures("seed", 5, 2, 1.0),
        -np.ones(5),
    )
    distant_points = 1e4 * np.random.default_rng(0).normal(size=(50, 2))
    assert Surrogate(reparameterization, *components, 5.0)(distant_points).min() > 1e5


def test_each_subject_s_skewed_effect_is_integrated_out_alone():
    """Counts with a gamma effect each are negative binomial. The last row has no effect."""
    y = np.tile([0, 1, 0, 7], 75)
    with pm.Model() as model:
        rate = pm.math.exp(pm.Normal("mean"))
        pm.Poisson("y", rate * pm.Gamma("effects", 2, 2, shape=300), observed=y)
        pm.Poisson("last", rate, observed=3)
    density = Density(read_measure(model))
    integral, means = (
        build_marginal(density, ["effects"], density.space.origin),
        np.c_[[-1, 0.5, 2]],
    )
    prepare_marginal(integral, means[1], rng := np.random.default_rng(0))
    losses = integral.compute_losses(means, rng)
    gradients = -(integral.evaluate(means).gradient + means)[:, 0]
    rate = np.exp(means)
    expected = np.c_[stats.nbinom.logpmf(y, 2, 2 / (2 + rate)), stats.poisson.logpmf(3, rate)]
    np.testing.assert_allclose(losses[:, integral.components], -expected, atol=0.02)
    np.testing.assert_allclose(losses.sum(axis=1), -expected.sum(axis=1), atol=0.2)
    expected = (2 * (rate - y) / (2 + rate)).sum(axis=1) + rate[:, 0] - 3
    np.testing.assert_allclose(gradients, expected, atol=0.5)
