"""Every function takes a bambi.Model, and reads its centring, coding and weights from it."""

from functools import cache

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.log_densities import assert_equals_model
from tests.support import QUIET, assert_close, assert_mean, assert_moments

# Bambi uses deprecated features of pandas and xarray.
pytestmark = pytest.mark.filterwarnings(
    "ignore:For backward compatibility, 'str' dtypes", "ignore:DataTree.ds is deprecated"
)

PRIOR_SD = 20.0
KNOTS = [28.0, 33.0]


def simulate_data(seed=0, rows=90, low=20, high=40):
    """The predictor is far from zero, so centring changes the intercept by a large amount."""
    rng = np.random.default_rng(seed)
    x, index = rng.uniform(low, high, rows), np.arange(rows)
    score = (x - x.mean()) / x.std()
    return pd.DataFrame(
        {
            "x": x,
            "arm": np.array(["control", "treated"])[index % 2],
            "clinic": np.array(list("abcdefghi"))[index % 9],
            "y": 3 + 0.5 * x + index % 2 + rng.normal(size=rows),
            "clustered": 0.5 * x + 0.6 * np.cos(2 * (index % 9)) + rng.normal(size=rows),
            "choice": np.array(list("pqr"))[np.digitize(score + rng.logistic(size=rows), [-1, 1])],
            "died": np.where(score + rng.logistic(size=rows) > 0, "yes", "no"),
            "w": rng.choice([0.5, 1.0, 3.0], rows),
        }
    )


DATA = simulate_data()
NEW_DATA = pd.DataFrame({"x": [22.0, 37.0], "arm": ["control", "treated"], "clinic": ["a", "e"]})


def make_regression(formula="y ~ x + arm", data=DATA, **options):
    """Make a model with data-independent priors. A Gaussian model has `sigma` fixed at 1."""
    priors = {name: bmb.Prior("Normal", mu=0, sigma=PRIOR_SD) for name in ("Intercept", "common")}
    if "family" not in options:
        priors["sigma"] = 1.0
    return bmb.Model(formula, data, priors=priors, extra_namespace={"KNOTS": KNOTS}, **options)


def build_backend_model(model):
    model.build()
    return model.backend.model


def build_design(data, centre=0.0):
    return np.column_stack([np.ones(len(data)), data["x"], data["arm"] == "treated"]) - centre


# Bambi's prior is on the intercept at the mean of the predictors.
CENTRE = build_design(DATA).mean(axis=0) * [0, 1, 1]


def compute_exact_posterior(data=DATA, weights=1.0, centre=CENTRE):
    """Return the coefficients' mean and covariance, with the intercept taken at `centre`."""
    x = build_design(data, centre)
    covariance = np.linalg.inv((x.T * weights) @ x + np.eye(3) / PRIOR_SD**2)
    return covariance @ (x.T * weights) @ data["y"].to_numpy(), covariance


def assert_predicts(model, idata, data=DATA, weights=1.0, centre=CENTRE):
    mean, covariance = compute_exact_posterior(data, weights, centre)
    origin = np.eye(3)[0] - centre
    assert_moments(idata.posterior["Intercept"], origin @ mean, origin @ covariance @ origin)
    predicted = model.predict(idata, data=NEW_DATA, inplace=False).posterior["mu"]
    assert_mean(predicted, build_design(NEW_DATA, centre) @ mean)


@cache
def sample_with_bambi():
    return make_regression().fit(chains=4, cores=1, **QUIET)


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("centred", [True, False])
def test_draws_of_sample_work_in_predict(centred, built):
    model = make_regression(center_predictors=centred)
    if built:
        model.build()
    assert_predicts(model, pg.sample(model, **QUIET), centre=CENTRE * centred)


def test_draws_of_rewritten_models_work_in_predict():
    model = make_regression()
    assert pg.describe(model).n == len(DATA)
    assert_predicts(model, pg.sample(pg.renormalize(model, 0.3), **QUIET), weights=0.3)
    unlearned = pg.unlearn(model, "y", rows=np.arange(30))
    assert_predicts(model, pg.sample(unlearned, **QUIET), DATA[30:])


def test_draws_of_a_calibrated_model_work_in_predict():
    model = make_regression()
    calibration = pg.calibrate(model, **QUIET)
    assert_predicts(model, pg.sample(calibration.model, **QUIET), weights=calibration.alpha)


def test_draws_of_the_path_work_in_predict():
    model = make_regression()
    assert_predicts(model, pg.temperature_path(model, [0.5, 1], **QUIET).draws(0.5), weights=0.5)


def test_update_takes_bambis_draws():
    model = make_regression()
    idata = pg.update(sample_with_bambi(), model, pg.renormalize(model, 0.7), **QUIET)
    assert_predicts(model, idata, weights=0.7)


def test_log_partition_takes_bambis_draws():
    x = build_design(DATA, CENTRE)
    evidence = stats.multivariate_normal(cov=np.eye(len(x)) + PRIOR_SD**2 * x @ x.T)
    estimate = pg.log_partition(make_regression(), sample_with_bambi(), **QUIET)
    assert estimate.se < 0.05
    assert_close(estimate, evidence.logpdf(DATA["y"]))


def assert_exact_loo(result, weights):
    """Compare with the unweighted score of each row, under the posterior without that row."""
    scores = []
    for row, (x, y) in enumerate(zip(build_design(DATA, CENTRE), DATA["y"])):
        mean, covariance = compute_exact_posterior(weights=weights * (np.arange(len(DATA)) != row))
        scores.append(stats.norm.logpdf(y, x @ mean, np.sqrt(1 + x @ covariance @ x)))
    # A residual of 3 and a prediction's sd of 0.25 give an error of 0.02, at 1,500 effective draws.
    np.testing.assert_allclose(result.elpd_i, scores, atol=0.08)


def test_loo_takes_bambis_draws():
    assert_exact_loo(pg.loo(sample_with_bambi(), make_regression()), 1.0)


def test_bambis_draws_of_other_data_are_refused():
    with pytest.raises(pg.GibbsError, match="do not come from"):
        pg.loo(sample_with_bambi(), make_regression(data=DATA[1:]))


def test_weights_are_learning_rates():
    model, weights = make_regression("weighted(y, w) ~ x + arm"), DATA["w"].to_numpy()
    assert pg.describe(model).lam == pytest.approx(1 / weights.sum())
    idata = pg.sample(model, **QUIET)
    assert_predicts(model, idata, weights=weights)
    assert_exact_loo(pg.loo(idata, model), weights)


def test_weights_of_counts_are_learning_rates():
    z = (DATA["x"].to_numpy() - 30) / 6
    data = DATA.assign(z=z, visits=np.random.default_rng(0).poisson(np.exp(z / 2)))
    priors = {"z": bmb.Prior("Normal", mu=0, sigma=PRIOR_SD)}
    model = bmb.Model("weighted(visits, w) ~ 0 + z", data, family="poisson", priors=priors)
    with pm.Model() as expected:
        distribution = pm.Poisson.dist(pm.math.exp(pm.Normal("z", 0, PRIOR_SD) * z))
        pg.Loss(
            "fit",
            -pm.logp(distribution, data["visits"].to_numpy()),
            learning_rate=data["w"].to_numpy(),
        )
    assert_equals_model(pg.renormalize(model, 1), expected)
    idata = pg.sample(expected, **QUIET)
    np.testing.assert_allclose(pg.loo(idata, model).elpd_i, pg.loo(idata, expected).elpd_i)


# Each has Bambi's default priors and centring, and the parameters that `predict` gives.
STYLES = {
    "group-specific": (lambda: bmb.Model("clustered ~ x + (1|clinic)", DATA), ["mu"]),
    "categorical": (lambda: bmb.Model("choice ~ x + arm", DATA, family="categorical"), ["p"]),
    "distributional": (
        lambda: bmb.Model(bmb.Formula("y ~ x * arm", "sigma ~ x"), DATA),
        ["mu", "sigma"],
    ),
}


@pytest.mark.filterwarnings("ignore::pymc_gibbs.errors.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:pymc")  # Raised in bmb.Model.fit.
@pytest.mark.parametrize("name", STYLES)
def test_draws_are_interchangeable_with_bambis(name):
    build, parameters = STYLES[name]
    model, options = build(), {"target_accept": 0.95, "chains": 4, "cores": 1, **QUIET}
    gibbs_idata, bambi_idata = pg.sample(model, **options), model.fit(**options)
    predicted = [
        model.predict(run, data=NEW_DATA, inplace=False).posterior
        for run in (gibbs_idata, bambi_idata)
    ]
    for variable in ["Intercept", *parameters]:
        first, second = (run[variable] for run in predicted)
        errors = np.hypot(*(az.mcse(run.to_dataset())[variable] for run in (first, second)))
        difference = first.mean(("chain", "draw")) - second.mean(("chain", "draw"))
        assert (abs(difference) < 4.5 * errors).all(), variable

    expected = az.loo(model.compute_log_likelihood(bambi_idata, inplace=False), pointwise=True)
    # The draws are the same, so only the smoothing of the largest ratios can differ.
    np.testing.assert_allclose(pg.loo(bambi_idata, model).elpd_i, expected.elpd_i, atol=0.01)


SHIFTED_DATA = simulate_data(seed=1, rows=60, low=50, high=90)
SAME_PREDICTORS = DATA.assign(y=DATA["y"].to_numpy()[::-1])
BINARY = {"family": "bernoulli"}
# A formula, the second site's data, and Bambi's options.
OTHER_CODING = {
    "scale": ("y ~ scale(x) + arm", SHIFTED_DATA, {}),
    "center": ("y ~ center(x)", SHIFTED_DATA, {}),
    "bs": ("y ~ bs(x, df=4)", SHIFTED_DATA, {}),
    "poly": ("y ~ poly(x, 2)", SHIFTED_DATA, {}),
    "interaction": ("y ~ scale(x):arm", SHIFTED_DATA, {}),
    "reference level": ("y ~ x + arm", SHIFTED_DATA.replace({"control": "placebo"}), {}),
    "missing level": ("y ~ x + clinic", SHIFTED_DATA[SHIFTED_DATA["clinic"] != "a"], {}),
    "one class": ("died ~ x", SHIFTED_DATA.assign(died="yes"), BINARY),
    "event level": ("died ~ x", SHIFTED_DATA.replace({"yes": "dead", "no": "living"}), BINARY),
}
SAME_CODING = {
    "plain": ("y ~ x + arm", SHIFTED_DATA, {}),
    "fixed shift": ("y ~ I(x - 30)", SHIFTED_DATA, {}),
    "raw powers": ("y ~ poly(x, 2, raw=True)", SHIFTED_DATA, {}),
    "fixed knots": ("y ~ bs(x, knots=KNOTS, lower_bound=0, upper_bound=99)", SHIFTED_DATA, {}),
    "scale of equal values": ("y ~ scale(x)", SAME_PREDICTORS, {}),
    "center of equal values": ("y ~ center(x)", SAME_PREDICTORS, {}),
    "binary": ("died ~ x", SHIFTED_DATA, BINARY),
    "only the first class": ("died ~ x", SHIFTED_DATA.assign(died="no"), BINARY),
    "weighted": ("weighted(y, w) ~ x", SHIFTED_DATA, {}),
}


def make_uncentred_models(formula, other, options):
    """Return the models of two sites, and the model of their pooled rows."""
    frames = DATA, other, pd.concat([DATA, other], ignore_index=True)
    return [make_regression(formula, data, center_predictors=False, **options) for data in frames]


@pytest.mark.parametrize("name", OTHER_CODING)
def test_sites_that_code_their_data_differently_are_refused(name):
    formula, other, options = OTHER_CODING[name]
    sites = [make_regression(formula, d, center_predictors=False, **options) for d in (DATA, other)]
    for merge in (pg.combine, pg.nest, lambda models: pg.federated.run(models, **QUIET)):
        with pytest.raises(
            pg.GibbsError, match=r"(?i)cod(e|ing)|level|label|basis|transform|shapes"
        ):
            merge(sites)


@pytest.mark.parametrize("name", SAME_CODING)
def test_sites_of_one_coding_equal_the_pooled_model(name):
    *sites, pooled = make_uncentred_models(*SAME_CODING[name])
    assert_equals_model(pg.combine(sites), build_backend_model(pooled))


def test_centred_sites_need_a_reference():
    """Equal priors on two centred intercepts are unequal priors on the uncentred one."""
    sites, pooled = (
        [make_regression(), make_regression(data=SHIFTED_DATA)],
        pd.concat([DATA, SHIFTED_DATA]),
    )
    with pytest.raises(pg.GibbsError, match="reference="):
        pg.combine(sites)
    with pm.Model(coords={"arm_dim": ["treated"]}) as reference:
        pm.Normal("Intercept", 0, PRIOR_SD)
        pm.Normal("x", 0, PRIOR_SD)
        pm.Normal("arm", 0, PRIOR_SD, dims="arm_dim")
    idata = pg.sample(pg.combine(sites, reference=reference), **QUIET)
    assert_predicts(sites[0], idata, pooled, centre=0.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: pg.sample(model, **QUIET),
        lambda model: pg.calibrate(model, **QUIET),
        lambda model: pg.temperature_path(model, [1], **QUIET),
        lambda model: pg.combine(
            [model, build_backend_model(make_regression("y ~ x", SHIFTED_DATA))]
        ),
    ],
    ids=["sample", "calibrate", "temperature_path", "combine"],
)
def test_a_bare_backend_model_that_may_be_centred_is_refused(call):
    model = build_backend_model(make_regression("y ~ x"))
    with pytest.raises(pg.GibbsError, match=r"(?i)bambi"):
        call(model)


@pytest.mark.parametrize("name", ["scale", "center", "bs", "poly", "reference level", "one class"])
def test_bare_backend_models_of_unknown_coding_are_not_combined(name):
    sites = [build_backend_model(model) for model in make_uncentred_models(*OTHER_CODING[name])[:2]]
    with pytest.raises(pg.GibbsError, match=r"(?i)bambi"):
        pg.combine(sites)


def test_bare_backend_models_of_plain_columns_are_combined():
    *sites, pooled = map(build_backend_model, make_uncentred_models("y ~ x", SHIFTED_DATA, {}))
    assert_equals_model(pg.combine(sites), pooled)
