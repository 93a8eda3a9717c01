"""Simulated data sets with a known risk minimizer, and the frequentist fit of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import statsmodels.api as sm
from scipy import optimize, stats

import pymc_gibbs as pg

ROW_COUNT = 500
# The observation times of each group under random slopes, and the sd of those slopes.
TIMES, SLOPE_SD = np.linspace(-1, 1, 10), 0.8


@dataclass
class Problem:
    """`simulate` returns arrays by name, with a ``group`` for each row if they are clustered.

    `fit_estimate` returns the frequentist estimate, and `fit_robust` adds its standard errors.
    `risk_minimizer` has the elements of `var_names`, of which `fit_robust` may omit the last.
    """

    risk_minimizer: list[float]
    simulate: Callable
    build_model: Callable
    fit_estimate: Callable
    fit_robust: Callable
    var_names: tuple[str, ...] = ("beta",)


def simulate_predictors(rng, row_count=ROW_COUNT):
    return np.column_stack(
        [np.ones(row_count), rng.normal(size=row_count), rng.uniform(-1, 1, row_count)]
    )


def build_regression_model(loss, data):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 30, shape=data["x"].shape[1])
        pg.Loss("fit", loss(data["y"], data["x"] @ beta))
    return model


def get_estimates_and_errors(fit):
    return fit.params, fit.bse


def simulate_heteroscedastic(rng):
    x = simulate_predictors(rng)
    return {"x": x, "y": x @ [1, 2, -1] + rng.normal(size=ROW_COUNT) * np.exp(0.5 * x[:, 1])}


def simulate_quantile_data(quantile, rng):
    x = simulate_predictors(rng)
    noise = (rng.normal(size=ROW_COUNT) - stats.norm.ppf(quantile)) * (1 + 0.6 * x[:, 2])
    return {"x": x, "y": x @ [1, 2, -1] + noise}


def simulate_clustered(cluster_count, rng, cluster_size=20):
    """The last predictor and half of the noise variance are constant within a cluster."""
    group = np.repeat(np.arange(cluster_count), cluster_size)
    x = simulate_predictors(rng, len(group))
    x[:, 2] = x[:cluster_count, 2][group]
    noise = rng.normal(size=cluster_count)[group] + rng.normal(size=len(group))
    return {"x": x, "y": x @ [1, 2, -1] + noise, "group": group}


def fit_quantile(quantile, data):
    """Solve the dual linear program, which is far faster than statsmodels' iteration."""
    x, y = data["x"], data["y"]
    dual = optimize.linprog(-y, A_eq=x.T, b_eq=(1 - quantile) * x.sum(axis=0), bounds=(0, 1))
    return -dual.eqlin.marginals


def fit_quantile_robust(quantile, data):
    """Use statsmodels' kernel errors or, for clusters, those of Parente and Santos Silva (2016)."""
    x, fit = data["x"], sm.QuantReg(data["y"], data["x"]).fit(quantile)
    if "group" not in data:
        return get_estimates_and_errors(fit)
    in_bandwidth = np.abs(fit.resid) <= fit.bandwidth
    inverse_hessian = np.linalg.inv(x[in_bandwidth].T @ x[in_bandwidth] / (2 * fit.bandwidth))
    scores = (
        sum_by_group(x * (quantile - (fit.resid < 0))[:, None], data["group"]) @ inverse_hessian
    )
    return fit.params, np.sqrt(np.square(scores).sum(axis=0))


def sum_by_group(values, group):
    totals = np.zeros((group.max() + 1, *values.shape[1:]))
    np.add.at(totals, group, values)
    return totals


def build_quantile_problem(quantile, simulate):
    build_model = partial(build_regression_model, partial(pg.losses.pinball, quantile=quantile))
    fits = (partial(function, quantile) for function in (fit_quantile, fit_quantile_robust))
    return Problem([1, 2, -1], simulate, build_model, *fits)


def simulate_overdispersed(rng):
    x = simulate_predictors(rng)
    return {"x": x, "y": rng.poisson(np.exp(x @ [1, 0.4, -0.3]) * rng.gamma(2, 0.5, ROW_COUNT))}


def fit_poisson(data):
    x, y, beta = data["x"], data["y"], np.array([np.log(data["y"].mean()), 0, 0])
    for _ in range(8):
        mean = np.exp(x @ beta)
        beta = beta + np.linalg.solve(x.T * mean @ x, x.T @ (y - mean))
    return beta


def simulate_random_slopes(rng, cluster_count=30):
    """The slopes vary between groups, which the random-intercept model omits."""
    group, time = np.repeat(np.arange(cluster_count), len(TIMES)), np.tile(TIMES, cluster_count)
    coefficients = rng.normal([1, 2], [1, SLOPE_SD], (cluster_count, 2))[group]
    x = np.column_stack([np.ones(len(group)), time])
    return {
        "x": x,
        "y": (x * coefficients).sum(axis=1) + rng.normal(size=len(group)),
        "group": group,
    }


def build_random_intercept_model(data):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 30, shape=2)
        effects = pm.Normal("effects", beta[0], pm.HalfNormal("tau", 5), shape=30)
        mean = effects[data["group"]] + beta[1] * data["x"][:, 1]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=data["y"])
    return model


def fit_least_squares(data):
    return np.linalg.lstsq(data["x"], data["y"])[0]


def fit_variance_components(data):
    """Return the coefficients and both ANOVA scales. Each group's rows must be contiguous."""
    beta = fit_least_squares(data)
    residuals = (data["y"] - data["x"] @ beta).reshape(-1, len(TIMES))
    within = residuals.var(axis=1, ddof=1).mean()
    between = max(residuals.mean(axis=1).var(ddof=1) - within / len(TIMES), 0)
    return np.append(beta, np.sqrt([between, within]))


def compute_random_intercept_minimizer():
    """The slope variance adds to the within-group variance, but not to that of a group's mean."""
    within = 1 + SLOPE_SD**2 * TIMES.var(ddof=1)
    return [1, 2, np.sqrt(1 + (1 - within) / len(TIMES)), np.sqrt(within)]


def simulate_clustered_survival(rng, cluster_count=40, cluster_size=12):
    """A Gaussian copula correlates a cluster's times, so the marginal hazards are proportional."""
    group = np.repeat(np.arange(cluster_count), cluster_size)
    x = np.column_stack([rng.normal(size=len(group)), rng.normal(size=cluster_count)[group]])
    normal = (rng.normal(size=cluster_count)[group] + rng.normal(size=len(group))) / np.sqrt(2)
    time = -stats.norm.logcdf(normal) * np.exp(-x @ [0.5, -0.5])
    censoring_time = rng.exponential(3, len(group))
    return {
        "x": x,
        "time": np.minimum(time, censoring_time),
        "event": time < censoring_time,
        "group": group,
    }


def build_cox_model(data):
    with pm.Model() as model:
        score = data["x"] @ pm.Normal("beta", 0, 10, shape=2)
        pg.Loss("fit", pg.losses.cox(data["time"], data["event"], score))
    return model


def fit_cox(data):
    order = np.argsort(-data["time"])
    x, event, beta = data["x"][order], data["event"][order], np.zeros(2)
    risk_set_ends = (
        np.searchsorted(-data["time"][order], -data["time"][order], side="right")[event] - 1
    )
    for _ in range(6):
        hazard = np.exp(x @ beta)[:, None]
        total = np.cumsum(hazard, axis=0)[risk_set_ends]
        mean = np.cumsum(hazard * x, axis=0)[risk_set_ends] / total
        second_moments = (
            np.cumsum((hazard * x)[:, None] * x[..., None], axis=0)[risk_set_ends]
            / total[..., None]
        )
        beta = beta + np.linalg.solve(
            second_moments.sum(axis=0) - mean.T @ mean, (x[event] - mean).sum(0)
        )
    return beta


def fit_cox_robust(data):
    import lifelines
    import pandas as pd

    table = pd.DataFrame(data["x"], columns=["a", "b"])
    table = table.assign(**{key: data[key] for key in ("time", "event", "group")})
    fit = lifelines.CoxPHFitter().fit(table, "time", "event", cluster_col="group")
    return fit.params_.to_numpy(), fit.standard_errors_.to_numpy()


def simulate_instrumented(rng):
    z, confounder = simulate_predictors(rng), rng.normal(size=ROW_COUNT)
    x = np.column_stack([np.ones(ROW_COUNT), z @ [0, 0.6, 0.8] + confounder])
    noise = (confounder + rng.normal(size=ROW_COUNT)) * np.exp(0.3 * z[:, 1])
    return {"x": x, "z": z, "y": x @ [1, 2] + noise}


def build_gmm_model(data):
    with pm.Model() as model:
        residual = data["y"] - data["x"] @ pm.Normal("beta", 0, 30, shape=2)
        pg.Loss("fit", pg.losses.gmm(data["z"] * residual[:, None]))
    return model


def fit_two_step_gmm(data):
    x, y, z = data["x"], data["y"], data["z"]
    moment_covariance = z.T @ z
    for _ in range(2):
        weighted = x.T @ z @ np.linalg.inv(moment_covariance)
        beta = np.linalg.solve(weighted @ z.T @ x, weighted @ z.T @ y)
        moment_covariance = z.T * (y - x @ beta) ** 2 @ z
    return beta


def fit_gmm_robust(data):
    from statsmodels.sandbox.regression.gmm import IVGMM

    model = IVGMM(data["y"], data["x"], data["z"])
    return get_estimates_and_errors(
        model.fit(fit_two_step_gmm(data), maxiter=2, optim_args={"disp": 0})
    )


def simulate_two_classes(rng, row_count=200):
    y = rng.random(row_count) < 0.35
    return {"y": y, "score": rng.normal(y * 1.0)}


def compute_concordance(data):
    """Return whether each case scores above each control, with shape (cases, controls)."""
    return data["score"][data["y"], None] > data["score"][~data["y"]]


def build_auc_model(data):
    """The AUC is the mean of an indicator over pairs (Wang and Martin, 2020)."""
    concordant, y = compute_concordance(data) * 1.0, data["y"]

    def compute_total_loss(weights):
        cases, controls = weights[np.flatnonzero(y)], weights[np.flatnonzero(~y)]
        pair_weight = cases.sum() * controls.sum()
        return (
            pair_weight * auc**2 + (1 - 2 * auc) * (cases @ concordant @ controls)
        ) / weights.sum()

    with pm.Model() as model:
        auc = pm.Uniform("beta", shape=1)[0]
        pg.Loss("fit", pg.losses.joint(compute_total_loss, len(y)))
    return model


def fit_auc_delong(data):
    concordant = compute_concordance(data)
    variance = sum(
        concordant.mean(axis).var(ddof=1) / concordant.shape[1 - axis] for axis in (0, 1)
    )
    return np.array([concordant.mean()]), np.sqrt([variance])


def make_ols_fitter(**options):
    def fit_robust(data):
        groups = {"cov_kwds": {"groups": data["group"]}} if "group" in data else {}
        return get_estimates_and_errors(sm.OLS(data["y"], data["x"]).fit(**options, **groups))

    return fit_robust


PROBLEMS = {
    "Heteroscedastic least squares": Problem(
        [1, 2, -1],
        simulate_heteroscedastic,
        partial(build_regression_model, pg.losses.squared),
        fit_least_squares,
        make_ols_fitter(cov_type="HC3"),
    ),
    "Median": build_quantile_problem(0.5, partial(simulate_quantile_data, 0.5)),
    "0.9 quantile": build_quantile_problem(0.9, partial(simulate_quantile_data, 0.9)),
    "Median, 20 clusters": build_quantile_problem(0.5, partial(simulate_clustered, 20)),
    "Median, 50 clusters": build_quantile_problem(0.5, partial(simulate_clustered, 50)),
    "Overdispersed Poisson": Problem(
        [1, 0.4, -0.3],
        simulate_overdispersed,
        partial(build_regression_model, lambda y, score: pt.exp(score) - y * score),
        fit_poisson,
        lambda data: get_estimates_and_errors(
            sm.Poisson(data["y"], data["x"]).fit(cov_type="HC0", disp=0)
        ),
    ),
    "Random intercepts, 30 groups": Problem(
        compute_random_intercept_minimizer(),
        simulate_random_slopes,
        build_random_intercept_model,
        fit_variance_components,
        make_ols_fitter(cov_type="cluster"),
        ("beta", "tau", "sigma"),
    ),
    "Cox, 40 clusters": Problem(
        [0.5, -0.5], simulate_clustered_survival, build_cox_model, fit_cox, fit_cox_robust
    ),
    "Instrumental variables": Problem(
        [1, 2], simulate_instrumented, build_gmm_model, fit_two_step_gmm, fit_gmm_robust
    ),
    "AUC": Problem(
        [stats.norm.cdf(0.5**0.5)],
        simulate_two_classes,
        build_auc_model,
        lambda data: fit_auc_delong(data)[0],
        fit_auc_delong,
    ),
}
