"""Draws of a nearby model are rejected, or else give the correct result."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.support import QUIET, SEED, assert_close, assert_moments

Y = np.random.default_rng(0).normal(size=100)
MEAN, SD = Y.sum() / 101, 101**-0.5
# The shift of the other posterior, in standard deviations, and its scale factor.
PERTURBATIONS = [(0.1, 1), (0.3, 1), (0, 0.9), (0, 0.8), (0, 1.2)]


def make_location_model(y=Y, noise_sd=1.0, prior_mean=0.0):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("t", prior_mean), noise_sd, observed=y)
    return model


def draw_exact_posterior(shift=0.0, scale=1.0, *, store_logp):
    """Draw from a model whose posterior differs from the target's by `shift` and `scale`."""
    precision = (scale * SD) ** -2
    noise_sd = np.sqrt(100 / (precision - 1))
    y = Y - Y.mean() + (MEAN + shift * SD) * precision / (precision - 1)
    t = np.random.default_rng(SEED).normal(MEAN + shift * SD, scale * SD, (4, 1000))
    lp = stats.norm.logpdf(t) + stats.norm.logpdf(y, t[..., None], noise_sd).sum(axis=-1)
    return az.from_dict(
        {"posterior": {"t": t}} | ({"sample_stats": {"lp": lp}} if store_logp else {})
    )


def check_update(idata):
    updated = pg.update(idata, make_location_model(), make_location_model(Y[1:]), **QUIET)
    assert_moments(updated.posterior["t"], Y[1:].sum() / 100, 1 / 100)


def check_loo(idata):
    exact = stats.norm.logpdf(Y, (Y.sum() - Y) / 100, np.sqrt(1.01)).sum()
    # The penalty is near the variance of 4,000 draws over SD², whose error is sqrt(2 / 4000).
    assert pg.loo(idata, make_location_model()).elpd == pytest.approx(
        exact, abs=4.5 * np.sqrt(2 / 4000)
    )


def check_log_partition(idata):
    estimate = pg.log_partition(make_location_model(), idata, **QUIET)
    assert estimate.se < 0.02
    assert_close(estimate, stats.multivariate_normal(cov=np.eye(100) + 1).logpdf(Y))


CHECKS = [check_update, check_loo, check_log_partition]


@pytest.mark.parametrize("store_logp", [False, True], ids=["no stored density", "stored density"])
@pytest.mark.parametrize("check", CHECKS)
def test_draws_of_the_same_model_are_accepted(check, store_logp):
    check(draw_exact_posterior(store_logp=store_logp))


@pytest.mark.parametrize(("shift", "scale"), [(0.01, 1), *PERTURBATIONS])
@pytest.mark.parametrize("check", CHECKS)
def test_the_stored_density_of_another_model_is_rejected(check, shift, scale):
    with pytest.raises(pg.GibbsError, match="do not come from"):
        check(draw_exact_posterior(shift, scale, store_logp=True))


@pytest.mark.parametrize(("shift", "scale"), PERTURBATIONS)
@pytest.mark.parametrize("check", CHECKS)
def test_draws_without_a_stored_density_are_rejected_or_give_the_correct_result(
    check, shift, scale
):
    try:
        check(draw_exact_posterior(shift, scale, store_logp=False))
    except pg.GibbsError as error:
        assert "do not come from" in str(error)


@pytest.mark.parametrize(
    "make_other_model",
    [
        lambda: make_location_model(Y[1:]),
        lambda: make_location_model(noise_sd=0.95),
        lambda: make_location_model(prior_mean=0.5),
        lambda: pg.renormalize(make_location_model(), 1.05),
    ],
    ids=["a row fewer", "other noise", "other prior", "other power"],
)
def test_sampled_draws_of_another_model_are_rejected(make_other_model):
    idata = pg.sample(make_other_model(), **QUIET)
    for check in CHECKS:
        with pytest.raises(pg.GibbsError, match="do not come from"):
            check(idata)


@pytest.mark.parametrize("sampler", ["pg", "nutpie", "pymc"])
def test_each_samplers_stored_density_is_recognized(sampler):
    """The variable is transformed, so the stored density includes a Jacobian."""
    counts = np.array([3, 1, 4, 1, 5])

    def make_poisson_model(y):
        with pm.Model() as model:
            pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=y)
        return model

    if sampler == "pg":
        idata = pg.sample(make_poisson_model(counts), **QUIET)
    else:
        idata = pm.sample(
            model=make_poisson_model(counts), nuts_sampler=sampler, chains=2, cores=1, **QUIET
        )
    updated = pg.update(idata, make_poisson_model(counts), make_poisson_model(counts[1:]), **QUIET)
    assert_moments(updated.posterior["rate"], 13 / 5, 13 / 25)
    with pytest.raises(pg.GibbsError, match="do not come from"):
        pg.loo(idata, make_poisson_model(np.array([3, 1, 4, 1, 6])))
