"""Each loss against statsmodels, and the models against the rest of the package."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.optimize import linprog
from scipy.stats import truncnorm

import pymc_gibbs as pg
from tests.regression.tables import EXAMPLES, FORMULA, assert_agrees, assert_same, simulate_subjects
from tests.support import QUIET, SEED

PREDICTORS = "age + region + smoker"


def test_least_squares_with_a_spline(fit, data):
    peer = smf.ols(FORMULA, data).fit(cov_type="HC2")
    assert_agrees(fit.summary(), peer.params, peer.bse)
    prediction = peer.get_prediction(data[:20])
    assert_agrees(fit.predict(data[:20]), pd.Series(prediction.predicted_mean), prediction.se_mean)


def test_clusters(data):
    peer = smf.ols("y ~ firm + dose", data).fit(cov_type="cluster", cov_kwds={"groups": data.firm})
    result = pg.fit("y ~ firm + dose", data, groups="firm", **QUIET)
    assert_agrees(result.summary(), peer.params, peer.bse)
    assert peer.bse["firm"] > 1.5 * smf.ols("y ~ firm + dose", data).fit().bse["firm"]
    assert "100 groups by firm" in repr(result)
    for labels in (10**18 + data.firm, pd.to_datetime(data.firm, unit="D")):
        assert_same(
            pg.fit("y ~ firm + dose", data, groups=labels, **QUIET).summary(), result.summary()
        )


def test_logistic_with_a_text_outcome(data):
    coded = data.assign(ill=(data.ill == "yes") * 1)
    peer = smf.glm(f"ill ~ {PREDICTORS}", coded, family=sm.families.Binomial()).fit(cov_type="HC0")
    result = pg.fit(f"ill ~ {PREDICTORS}", data, loss="logistic", **QUIET)
    assert_agrees(result.summary(), peer.params, peer.bse)
    prediction = peer.get_prediction(coded[:20])
    assert_agrees(
        result.predict(data[:20]), pd.Series(prediction.predicted_mean), prediction.se_mean
    )
    columns = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(
        result.summary(ratios=True)[columns], np.exp(result.summary()[columns])
    )
    assert "The event is ill = 'yes'" in repr(result) and "odds ratio" in repr(result)
    reverse = pg.fit(f"ill ~ {PREDICTORS}", data, loss="logistic", event="no", **QUIET)
    assert_agrees(reverse.summary(), -peer.params, peer.bse)


def test_the_default_prior_stays_weak_under_a_long_tailed_column():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.lognormal(0, 3, 1000)})
    data["y"] = (rng.logistic(size=1000) < data.x - 1) * 1
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        peer = smf.logit("y ~ x", data).fit(cov_type="HC0", disp=False)
    assert_agrees(pg.fit("y ~ x", data, loss="logistic", **QUIET).summary(), peer.params, peer.bse)


def test_overdispersed_poisson_with_an_offset(data):
    peer = smf.glm(f"visits ~ {PREDICTORS}", data, family=sm.families.Poisson(), exposure=data.dose)
    peer = peer.fit(cov_type="HC0")
    result = pg.fit(f"visits ~ {PREDICTORS} + offset(log(dose))", data, loss="poisson", **QUIET)
    assert_agrees(result.summary(), peer.params, peer.bse)
    np.testing.assert_allclose(result.predict()["estimate"], peer.fittedvalues, rtol=0.02)


def test_a_custom_loss_with_a_log_link_in_tiny_units(data):
    peer = smf.glm(f"visits ~ {PREDICTORS}", data, family=sm.families.Poisson()).fit(cov_type="HC0")
    data["visits"] *= 1e-6
    result = pg.fit(
        f"visits ~ {PREDICTORS}", data, loss=lambda y, eta: pt.exp(eta) - y * eta, **QUIET
    )
    shift = np.log(1e-6) * (peer.params.index == "Intercept")
    assert_agrees(result.summary(), peer.params + shift, peer.bse)


def assert_agrees_with_sandwich(summary, estimates, robust_errors, model_errors):
    """Match `robust_errors` to 10%, on data where the `model_errors` of x would fail that check."""
    assert robust_errors[list(estimates.index).index("x")] > 1.3 * model_errors["x"]
    assert_agrees(summary, estimates, robust_errors, width=0.1)


def test_huber_has_a_robust_scale_and_sandwich_errors():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 2000)
    data = pd.DataFrame({"x": x, "y": 1 + x + (0.2 + x**2) * rng.normal(size=2000)})
    data.loc[:99, "y"] += 1000
    peer = smf.rlm("y ~ x", data).fit()
    result, threshold = pg.fit("y ~ x", data, loss="huber", **QUIET), 1.345 * peer.scale
    assert result.regression.loss.threshold == pytest.approx(threshold, rel=0.01)
    # The covariances of statsmodels' RLM all assume homoskedastic errors.
    design, residuals = peer.model.exog, peer.resid.to_numpy()
    hessian = design.T * (abs(residuals) < threshold) @ design
    scores = design.T * np.clip(residuals, -threshold, threshold)
    robust_errors = np.linalg.norm(np.linalg.solve(hessian, scores), axis=1)
    assert_agrees_with_sandwich(result.summary(), peer.params, robust_errors, peer.bse)


def test_hinge_is_near_the_linear_programs_optimum():
    data = simulate_subjects(2000)
    result = pg.fit("ill ~ age", data, loss="hinge", **QUIET).summary()
    signed = np.where(data.ill == "yes", 1, -1) * np.array([np.ones(2000), data.age])
    dual = linprog(-np.ones(2000), A_eq=signed, b_eq=[0, 0], bounds=(0, 1))
    assert (abs(result["estimate"] + dual.eqlin.marginals) < 0.1 * result["se"]).all()


def compute_cox_score_residuals(data, x, coefficients, ties):
    """Return each row's score residual, as in Lin and Wei (1989), with the shape of `x`."""
    risk, scores = np.exp(x @ coefficients), np.zeros(x.shape)
    for (region, time), deaths in data[data.died].groupby(["region", "time"]):
        at_risk = ((data.region == region) & (data.time >= time)).to_numpy()
        is_death = data.index.isin(deaths.index)
        for fraction in np.arange(len(deaths)) / len(deaths) * (ties == "efron"):
            weights = risk * (at_risk - fraction * is_death)
            weights /= weights.sum()
            scores += (is_death / len(deaths) - weights)[:, None] * (x - weights @ x)
    return scores


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_stratified_cox_has_sandwich_errors(ties):
    """The log hazard is not linear in x, so the inverse Hessian understates the variance."""
    rng, region = np.random.default_rng(0), np.arange(1500) % 3
    x = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["x", "z"])
    death = rng.exponential(np.exp(-3 * np.sin(2 * x.x) - 0.3 * x.z - 0.3 * region))
    censoring = rng.exponential(10, 1500)
    time = np.ceil(30 * np.minimum(death, censoring))
    data = x.assign(region=region, time=time, died=death < censoring)
    peer = sm.PHReg(data.time, x, data.died, strata=data.region, ties=ties).fit()
    formula = "Surv(time - 1, event=died) ~ x + z + strata(region)"  # Some times are 0.
    result = pg.fit(formula, data, loss="cox", ties=ties, **QUIET)
    scores = compute_cox_score_residuals(data, x.to_numpy(), peer.params, ties)
    np.testing.assert_allclose(scores.sum(axis=0), 0, atol=1e-4)
    robust_errors = np.linalg.norm(scores @ peer.cov_params(), axis=0)
    estimates, model_errors = pd.Series(peer.params, x.columns), pd.Series(peer.bse, x.columns)
    assert_agrees_with_sandwich(result.summary(), estimates, robust_errors, model_errors)
    risk = np.exp((x - x.mean()) @ result.summary()["estimate"])
    np.testing.assert_allclose(result.predict(x)["estimate"], risk)


# One household's income dominates, which puts the lower quartile at the edge of this warning.
@pytest.mark.filterwarnings("ignore:The data cannot support the interval")
def test_several_quantiles_of_engels_data_never_cross():
    engel, quantiles = pd.read_csv(EXAMPLES / "engel.csv"), [0.25, 0.5, 0.75]
    result = pg.fit("foodexp ~ income", engel, loss="quantile", quantile=quantiles[::-1], **QUIET)
    for quantile in quantiles:
        summary = result.summary().loc[quantile]
        peer = smf.quantreg("foodexp ~ income", engel).fit(quantile)
        assert (abs(summary["estimate"] - peer.params) < 0.1 * summary["se"]).all()
    new = pd.DataFrame({"income": np.linspace(-3000, 5000, 50)})
    lines = result.summary()["estimate"].unstack() @ np.array([np.ones(50), new.income])
    assert (np.diff(lines, axis=0) < 0).any()
    assert (np.diff(result.predict(new).to_numpy().reshape(3, -1), axis=0) >= 0).all()


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile", pg.losses.absolute])
def test_units_and_origins_change_nothing(data, loss):
    formula, options = "y ~ age * dose + I(age**2)", QUIET | {"loss": loss, "random_seed": SEED + 1}
    transformed = data.assign(y=1e6 + 1e-3 * data.y, age=2000 + data.age / 10, dose=1e9 * data.dose)
    actual, expected = (
        pg.fit(formula, frame, **options).predict()[:50] for frame in (transformed, data)
    )
    assert_same((actual - 1e6) * 1e3, expected)


def test_a_frequency_table_gives_what_its_rows_give(data):
    rows = data.assign(age=data.age.round(-1))[["age", "smoker", "visits"]]
    table, formula = rows.value_counts().reset_index(), "visits ~ poly(age, 2) + smoker"
    result = pg.fit(formula, table, loss="poisson", counts="count", **QUIET)
    assert_same(result.summary(), pg.fit(formula, rows, loss="poisson", **QUIET).summary())
    assert "600 rows" in repr(result)


def test_priors_by_term_and_by_coefficient(data):
    priors = {"region": (3, 0.001), "region[T.south]": pm.Normal.dist(-2, 0.002), "age": (0, 5)}
    result = pg.fit("y ~ age + region", data, priors=priors, **QUIET)
    estimates = result.summary()["estimate"]
    np.testing.assert_allclose(
        estimates[["region[T.north]", "region[T.south]"]], [3, -2], atol=0.01
    )
    rest = data.assign(y=data.y - data.region.map({"east": 0, "north": 3, "south": -2}))
    peer = smf.ols("y ~ age", rest).fit(cov_type="HC2")
    assert_agrees(result.summary().loc[["Intercept", "age"]], peer.params, peer.bse)
    assert "Normal(3, 0.001)" in repr(result) and "Normal(-2, 0.002)" in repr(result)


def test_a_bound_truncates_the_calibrated_posterior(data):
    peer = smf.ols("y ~ age + dose", data).fit(cov_type="HC2")
    mean, se = peer.params["dose"], peer.bse["dose"]
    result = pg.fit("y ~ age + dose", data, priors={"dose": pm.HalfNormal.dist(10)}, **QUIET)
    endpoints = truncnorm(-mean / se, np.inf, mean, se).ppf([0.025, 0.975])
    np.testing.assert_allclose(
        result.summary().loc["dose", ["lower", "upper"]], endpoints, atol=0.3 * se
    )


def test_a_bound_that_the_data_contradict_is_reported(data):
    with pytest.warns(pg.CalibrationWarning, match="The prior pulls .*age"):
        result = pg.fit("y ~ age", data, priors={"age": pm.Uniform.dist(-1, 0)}, **QUIET)
    assert "The prior pulls" in repr(result)


def test_certify_rejects_a_data_dependent_prior(fit):
    with pytest.raises(pg.GibbsError, match="no bound holds"):
        pg.certify(fit.model, "loss")


def test_the_draws_and_the_model_work_elsewhere(fit):
    assert "beta[region[T.north]]" in az.summary(fit.idata, var_names="beta").index
    assert_same(pg.Fit(fit.regression, pg.sample(fit.model, **QUIET)).summary(), fit.summary())
    assert pg.loo(fit.idata, fit.model).n_data_points == 600
    assert np.isfinite(fit.model.compile_logp(mode="FAST_COMPILE")(fit.model.initial_point()))


def test_fits_combine_only_under_one_coding(data):
    first, other = (pg.fit("y ~ age", rows, **QUIET) for rows in (data[:300], data[300:]))
    with pytest.raises(pg.GibbsError, match="pass coding="):
        pg.combine([first.model, other.model])
    second = pg.fit("y ~ age", data[300:], coding=first, **QUIET)
    pooled = pg.sample(pg.combine([first.model, second.model]), **QUIET)
    peer = smf.ols("y ~ age", data).fit(cov_type="HC2")
    assert_agrees(pg.Fit(first.regression, pooled).summary(), peer.params, peer.bse, distance=0.5)
    with pytest.raises(pg.GibbsError, match="same formula"):
        pg.fit("y ~ dose", data, coding=first)
