"""The log partition under an LKJ prior, whose density PyMC need not normalize."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp

import pymc_gibbs as pg
from tests.support import SEED, assert_close

Y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 2]], size=30)


def make_covariance_model(eta):
    with pm.Model() as model:
        factor, _, _ = pm.LKJCholeskyCov("L", n=2, eta=eta, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", np.zeros(2), chol=factor, observed=Y)
    return model


def integrate_log_partition(eta):
    """Integrate over both standard deviations and the correlation, which is a scaled Beta."""
    sds, sd_step = np.linspace(0.3, 4, 150, retstep=True)
    rhos, rho_step = np.linspace(-0.995, 0.995, 200, retstep=True)
    first_sd, second_sd, rho = np.ix_(sds, sds, rhos)
    scatter = Y.T @ Y
    quadratic_form = scatter[0, 0] / first_sd**2 + scatter[1, 1] / second_sd**2
    quadratic_form = (quadratic_form - 2 * rho * scatter[0, 1] / (first_sd * second_sd)) / (
        1 - rho**2
    )
    likelihood = (
        -len(Y) * np.log(2 * np.pi * first_sd * second_sd * np.sqrt(1 - rho**2))
        - quadratic_form / 2
    )
    prior = stats.beta.logpdf(rho, eta, eta, loc=-1, scale=2) - first_sd - second_sd
    return logsumexp(likelihood + prior) + np.log(sd_step**2 * rho_step)


@pytest.mark.parametrize(("eta", "seed_count"), [(4, 8), (1, 2), (20, 2)])
def test_log_partition_is_within_its_error(eta, seed_count):
    model, exact = make_covariance_model(eta), integrate_log_partition(eta)
    estimates = [
        pg.log_partition(model, random_seed=s, progressbar=False)
        for s in range(SEED, SEED + seed_count)
    ]
    for estimate in estimates:
        assert estimate.se < 0.1
        assert_close(estimate, exact)
    # The mean z-score detects a bias that is smaller than each run's standard error.
    assert abs(np.mean([(e.value - exact) / e.se for e in estimates])) < 4 / np.sqrt(seed_count)
