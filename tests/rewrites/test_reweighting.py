"""A power for each term, and a weight for each row."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_gibbs as pg
from tests.support import QUIET

TRIAL, SURVEY = np.array([1.0, 2, 4]), np.array([0.5, 777.25, -1, 3])


def make_model(**rate):
    with pm.Model() as model:
        mean = pm.Normal("mean")
        pm.Normal("trial", mean, observed=TRIAL)
        pg.Loss("survey", pg.losses.squared(SURVEY, mean) / 2, **rate)
    return model


def assert_weights(model, trial_weights, survey_weights):
    logp = model.compile_logp()
    weights = np.r_[np.broadcast_to(trial_weights, 3), np.broadcast_to(survey_weights, 4)]
    expected = weights @ (np.r_[TRIAL, SURVEY] - 0.5) - 0.5
    assert logp({"mean": 1.0}) - logp({"mean": 0.0}) == pytest.approx(expected)


def test_a_power_for_each_term_or_site():
    assert_weights(pg.renormalize(make_model(), {"survey": 0.1}), 1, 0.1)
    assert_weights(pg.renormalize(make_model(lam=0.5), {"trial": 2, "survey": 0}), 2, 0)
    sites = pg.nest({"a": make_model(), "b": make_model()})
    assert_weights(pg.renormalize(sites, {"a": 0.5, "b::trial": 3}), 3.5, 1.5)
    with pytest.raises(pg.GibbsError, match="'a::trial' two powers"):
        pg.renormalize(sites, {"a": 0.5, "a::trial": 3})
    with pytest.raises(pg.GibbsError, match="'poll' is neither"):
        pg.renormalize(sites, {"poll": 0.5})


@pytest.mark.parametrize("rate", [{"learning_rate": 0.5}, {"lam": 0.5}])
@pytest.mark.parametrize("weights", [[2, 1, 0.5, 3], [2, 0, 0.5, 1], [0, 0, 0, 0]])
def test_row_weights_multiply_the_rate(rate, weights):
    assert_weights(pg.reweight(make_model(**rate), "survey", weights), 1, np.multiply(weights, 0.5))


def test_a_likelihood_is_reweighted_and_a_zero_removes_its_row():
    model = pg.reweight(make_model(), "trial", [0.25, 0, 2])
    assert_weights(model, [0.25, 0, 2], 1)
    assert pg.describe(model).n == 6


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1, 1], "negative in rows 1"), ([1, 1, None], "missing"), ([1, 1], "'trial' has 3 rows")],
)
def test_invalid_weights(weights, message):
    with pytest.raises(pg.GibbsError, match=message):
        pg.reweight(make_model(), "trial", weights)


def test_the_log_likelihood_has_the_weighted_losses():
    model = make_model(learning_rate=0.01)
    idata = pg.compute_log_likelihood(pg.sample(model, **QUIET), model)
    expected = -0.005 * (SURVEY - idata.posterior["mean"].to_numpy()[..., None]) ** 2
    np.testing.assert_allclose(idata.log_likelihood["survey"], expected)
    assert az.psense(idata, group="likelihood")["mean"] > 0.05
