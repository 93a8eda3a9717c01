"""Scores of new groups and log partitions of a Gaussian hierarchy, against their closed forms."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_gibbs as pg
from tests.support import QUIET, SEED

SCALES = np.linspace(0.002, 4, 1000)


def simulate_groups(group_count):
    rng = np.random.default_rng(SEED)
    return rng.normal(rng.normal(0, 0.8, (group_count, 1)), 1, (group_count, 5))


def make_model(y, *, is_centred=True):
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        z = pm.Normal("z", 0, scale if is_centred else 1, shape=len(y))
        pm.Normal("y", (z if is_centred else scale * z)[np.arange(y.size) // 5], observed=y.ravel())
    return model


def compute_log_marginals(y, power=1.0):
    """Return each group's integral of the tempered likelihood, at each of SCALES."""
    means, variances = y.mean(axis=1, keepdims=True), SCALES**2 + 1 / (5 * power)
    within = power * stats.norm.logpdf(y, means).sum(axis=1, keepdims=True)
    return within - (means**2 / variances + np.log(5 * power * variances)) / 2


def compute_log_partition(y, power):
    log_densities = compute_log_marginals(y, power).sum(axis=0) + stats.halfnorm.logpdf(SCALES)
    return special.logsumexp(log_densities) + np.log(SCALES[1] - SCALES[0])


@pytest.mark.parametrize(("is_centred", "power"), [(True, 1), (False, 1), (False, 0.5)])
def test_a_new_group_is_scored_with_its_effect_integrated_out(is_centred, power):
    y = simulate_groups(40)
    model = pg.renormalize(make_model(y, is_centred=is_centred), power)
    labels = [f"school {index // 5}" for index in range(y.size)]
    result = pg.loo(pg.sample(model, **QUIET), model, groups=labels)
    marginals, scores = compute_log_marginals(y, power), compute_log_marginals(y)
    weights = special.softmax(marginals.sum(axis=0) - marginals - SCALES**2 / 2, axis=1)
    expected = special.logsumexp(scores, b=weights, axis=1)
    relative_variances = (weights * np.exp(2 * (scores - expected[:, None]))).sum(axis=1) - 1
    assert (np.abs(result.elpd_i - expected) < 5 * np.sqrt(relative_variances / 1000)).all()
    assert result.elpd_i["group"][3] == "school 3"


def test_groups_without_effects():
    y = simulate_groups(40)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), 2, observed=y.ravel())
    result = pg.loo(pg.sample(model, **QUIET), model, groups=np.arange(200) // 5)
    residuals = y - (y.sum() - y.sum(axis=1, keepdims=True)) / 195
    expected = stats.multivariate_normal.logpdf(residuals, cov=4 * np.eye(5) + 4 / 195)
    errors = np.abs(residuals.sum(axis=1)) / 4 * np.sqrt(4 / 195 / 1000) + 1e-3
    assert (np.abs(result.elpd_i - expected) < 5 * errors).all()


def test_the_log_partition_and_path_of_a_thousand_effects():
    y = simulate_groups(1000)
    estimate = pg.log_partition(make_model(y), **QUIET)
    assert abs(estimate.value - compute_log_partition(y, 1)) < 4 * estimate.se < 0.1
    path = pg.temperature_path(make_model(y, is_centred=False), [0.5], **QUIET)
    row = path.summary.sel(alpha=0.5)
    slope = (compute_log_partition(y, 0.5001) - compute_log_partition(y, 0.4999)) / 0.0002
    assert abs(row["log_partition"] - compute_log_partition(y, 0.5)) < 4 * row["log_partition_se"]
    assert abs(row["risk"] + slope / y.size) < 4 * row["risk_se"]
    assert path.draws(0.5, draws=50).posterior["z"].shape == (4, 50, 1000)
