"""Small federations with known answers. Their models share structures, and so compiled code."""

import hashlib

import numpy as np
import pymc as pm

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from tests.support import QUIET

LABELS = ("one", "age", "dose")


def simulate_rows(seed, count=60):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(count), rng.normal(size=(count, 2))])
    return X, X @ [1.0, -0.5, 0.3 * seed] + rng.normal(size=count)


def build_linear_model(
    X=None, y=None, *, labels=LABELS, name="beta", mean=(0.1, 0.0, -0.1), **strength
):
    """beta ~ N(mean, 2²) with the loss (y - X beta)²/2, or that prior alone."""
    with pm.Model(coords={"term": list(labels)}) as model:
        beta = pm.Normal(name, np.array(mean), 2, dims="term")
        if X is not None:
            pg.Loss("fit", pg.losses.squared(y, X @ beta) / 2, **strength)
    return model


def compute_linear_posterior(sites, weight=1.0):
    """The mean and precision of the pooled rows' measure, in closed form."""
    X, y = np.concatenate([X for X, _ in sites]), np.concatenate([y for _, y in sites])
    precision = weight * X.T @ X + np.eye(3) / 4
    return np.linalg.solve(precision, weight * X.T @ y + np.array([0.1, 0, -0.1]) / 4), precision


def assert_gaussian(model, mean, precision):
    """Compare a model's exact log density with a Gaussian's, up to ten standard deviations away."""
    cholesky_factor = np.linalg.cholesky(np.linalg.inv(precision))
    z = np.random.default_rng(0).normal(size=(12, 3)) * np.geomspace(0.1, 6, 12)[:, None]
    differences = compute_log_density(model, mean + z @ cholesky_factor.T) + (z * z).sum(axis=1) / 2
    np.testing.assert_allclose(differences, differences[0], atol=1e-6, rtol=0)


def compute_log_density(model, points):
    return Density(read_measure(model, allow_aggregate=True)).evaluate(points).logp


def compute_loss(model, points):
    return Density(read_measure(model, allow_aggregate=True)).evaluate(points).loss


def estimate_kl(errors):
    """KL(P ‖ Q) from the true loss minus Q's loss, at draws of Q."""
    errors = errors - errors.mean()
    weights = np.exp(-errors)
    return float(-np.average(errors, weights=weights) - np.log(weights.mean()))


def summarize(model, site, **options):
    return pg.federated.summarize(model, site=site, **QUIET | options)


def aggregate(messages, reference=None, **options):
    reference = build_linear_model() if reference is None else reference
    return pg.federated.aggregate(messages, reference, **QUIET | options)


def build_logistic_model(X=None, y=None, size=3, sd=2.5):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, sd, shape=size if X is None else X.shape[1])
        if X is not None:
            pm.Bernoulli("y", logit_p=X @ beta, observed=y)
    return model


def compute_logistic_loss(beta, sites):
    return sum((np.logaddexp(0, beta @ X.T) - y * (beta @ X.T)).sum(axis=1) for X, y in sites)


def simulate_patients(seed, count, beta=(0.0, 0.5, -0.8)):
    """An intercept, an age and a treatment, with a binary outcome."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(count), rng.normal(size=count), np.arange(count) % 2])
    return X, (rng.logistic(size=count) < X @ beta).astype(int)


def get_draws(result, name="beta"):
    values = result.idata.posterior[name].values
    return values.reshape(values.shape[0] * values.shape[1], -1)


def run_masked_round(models, request, keys, **options):
    return [
        summarize(m, name, around=request, key=keys[name], **options) for name, m in models.items()
    ]


def make_key(site, secret=""):
    """A key that is the same in every run."""
    return pg.federated.Key(site, hashlib.sha256(f"{site} {secret}".encode()).digest())


def start_masked_study(model, names, secret="", **options):
    keys = {name: make_key(name, secret) for name in names}
    roster = {name: key.public for name, key in keys.items()}
    return pg.federated.start(model, roster, **QUIET | options), keys
