"""Whole studies, against pooled losses and estimators that are written out by hand."""

from dataclasses import replace

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import special

import pymc_gibbs as pg
from pymc_gibbs.federated.site.site import Site
from pymc_gibbs.federated.surrogate.surrogate import Surrogate
from pymc_gibbs.measure.reading import read_measure
from tests.federated.federation import (
    aggregate,
    build_linear_model,
    build_logistic_model,
    compute_log_density,
    compute_logistic_loss,
    compute_loss,
    estimate_kl,
    get_draws,
    run_masked_round,
    simulate_patients,
    simulate_rows,
    start_masked_study,
    summarize,
)
from tests.support import QUIET, SEED


def assert_measured(result, true_kl, limit=0.01):
    assert result.measured and true_kl < limit
    assert true_kl < 0.005 or true_kl / 2 < result.distortion.value < 2 * true_kl


def test_sites_that_never_see_the_middle_category():
    def build_ordinal_model(counts=None):
        with pm.Model() as model:
            ordered = pm.distributions.transforms.ordered
            cuts = pm.Normal("cuts", [-1, 1], 3, transform=ordered, initval=[-1, 1])
            if counts is not None:
                probabilities = pt.diff(pt.concatenate([[0], pt.sigmoid(cuts), [1]]))
                pm.Categorical("y", probabilities, observed=np.repeat([0, 1, 2], counts))
        return model

    counts = np.array([(30, 0, 30), (31, 0, 29), (28, 4, 28)])
    grid = np.stack(np.meshgrid(np.linspace(-2, 2, 150), np.linspace(-7, 2, 150)), -1).reshape(
        -1, 2
    )
    pooled = special.log_softmax(compute_log_density(build_ordinal_model(counts.sum(axis=0)), grid))

    def compute_true_kl(result):
        return np.exp(pooled) @ (
            pooled - special.log_softmax(compute_log_density(result._model, grid))
        )

    first = aggregate(
        [
            summarize(build_ordinal_model(site_counts), index)
            for index, site_counts in enumerate(counts)
        ],
        build_ordinal_model(),
    )
    # One round of summaries is inaccurate here, and must be rejected.
    assert compute_true_kl(first) > first.max_distortion
    assert not first.accepted and first.at_fault == ["2"]
    result = pg.federated.run([build_ordinal_model(site_counts) for site_counts in counts], **QUIET)
    assert_measured(result, compute_true_kl(result), 0.02)


RARE = [
    simulate_patients(seed, count, (-4, 0.5, -0.8)) for seed, count in enumerate((200, 150, 150, 3))
]
RARE_MODELS = {str(index): build_logistic_model(*site) for index, site in enumerate(RARE)}


@pytest.fixture(scope="module")
def rare_kl():
    """KL(pooled ‖ aggregate) on a grid that extends into the tails, which few draws cover."""
    axes = np.linspace(-16, -2, 29), np.linspace(-3, 6, 21), np.linspace(-10, 8, 25)
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
    pooled = special.log_softmax(-(grid**2).sum(axis=1) / 12.5 - compute_logistic_loss(grid, RARE))
    return lambda result: (
        np.exp(pooled) @ (pooled - special.log_softmax(compute_log_density(result._model, grid)))
    )


@pytest.mark.parametrize(
    ("from_coordinator", "max_rounds", "seed"),
    [(True, 2, SEED), (True, 2, SEED + 2), (False, 6, SEED)],
)
def test_a_rare_outcome_finishes_with_every_row(from_coordinator, max_rounds, seed, rare_kl):
    assert sorted(y.sum() for _, y in RARE)[1] < 3
    first = RARE_MODELS["0"] if from_coordinator else build_logistic_model()
    request, keys = start_masked_study(first, RARE_MODELS, random_seed=seed)
    for _ in range(max_rounds):
        result = aggregate(
            run_masked_round(RARE_MODELS, request, keys), build_logistic_model(), random_seed=seed
        )
        request = result.request
        if result.measured and result.accepted:
            break
    assert_measured(result, rare_kl(result))
    assert result.sites["rows"].sum() == 503


def test_an_error_in_the_tails_is_measured(rare_kl):
    request = pg.federated.run(RARE_MODELS, build_logistic_model(), **QUIET).request
    basis = request.plan.basis
    coarse_basis = Surrogate.from_basis(
        basis.reparameterization,
        basis.whitening,
        replace(basis.features, count=30),
        basis.trust_radius,
    )
    request = replace(request, plan=replace(request.plan, basis=coarse_basis))
    shares = [
        Site(read_measure(m), name, min_subjects=None).compute_share(request)
        for name, m in RARE_MODELS.items()
    ]
    result = aggregate(shares, build_logistic_model())
    assert rare_kl(result) > 0.005
    assert_measured(result, rare_kl(result), 0.1)


def test_a_coordinator_that_lacks_a_level_under_a_vague_prior():
    sites = [simulate_patients(0, 400), simulate_patients(1, 100), simulate_patients(2, 100)]
    sites[0] = tuple(array[::2] for array in sites[0])
    assert not sites[0][0][:, 2].any()
    result = pg.federated.run(
        [build_logistic_model(*site, sd=25) for site in sites], max_rounds=2, **QUIET
    )
    beta = get_draws(result)
    assert_measured(
        result, estimate_kl(compute_logistic_loss(beta, sites) - compute_loss(result.model, beta))
    )


def test_stratified_cox_with_small_institutions():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(6), [36, 23, 12, 6, 4, 2])
    X = np.column_stack([rng.normal(size=83), rng.random(83) < 0.4])
    time = rng.exponential(np.exp(0.3 * site - X @ [0.4, -0.5]))
    event = (rng.random(83) < 0.8) & (site < 5)

    def build_cox_model(mask):
        with pm.Model() as model:
            score = X[mask] @ pm.Normal("beta", 0, 100, shape=2)
            has_events = event[mask].any()
            pg.Loss(
                "fit", pg.losses.cox(time[mask], event[mask], score) if has_events else 0 * score
            )
        return model

    result = pg.federated.run([build_cox_model(site == index) for index in range(6)], **QUIET)
    peer, beta = sm.PHReg(time, X, event, strata=site), get_draws(result)[::8]
    true_losses = np.array([-peer.loglike(draw) for draw in beta])
    assert_measured(result, estimate_kl(true_losses - compute_loss(result.model, beta)))
    assert result.sites["rows"].sum() == 83


@pytest.mark.parametrize("by_subject", [False, True])
def test_robust_intervals_are_the_sandwich_s(by_subject):
    rng, subject_ids = np.random.default_rng(0), np.arange(600) // 4
    X = np.column_stack([np.ones(600), rng.normal(size=150)[subject_ids], rng.normal(size=600)])
    y = X @ [1, -0.5, 0.3] + 2 * rng.normal(size=150)[subject_ids] + X[:, 2] * rng.normal(size=600)
    site_slices = {str(index): slice(200 * index, 200 * index + 200) for index in range(3)}
    groups = {name: subject_ids[rows] for name, rows in site_slices.items()} if by_subject else None
    models = {name: build_linear_model(X[rows], y[rows]) for name, rows in site_slices.items()}
    result = pg.federated.run(models, groups=groups, robust=True, **QUIET)
    labels = subject_ids if by_subject else np.arange(600)
    peer, beta = (
        sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": labels}),
        get_draws(result),
    )
    np.testing.assert_allclose(beta.std(axis=0), peer.bse, rtol=0.06)
    assert np.abs((beta.mean(axis=0) - peer.params) / peer.bse).max() < 0.15
    with pytest.raises(pg.GibbsError, match="up to a constant"):
        pg.log_partition(result.model, **QUIET)


def test_two_sorted_arms_of_one_size_are_not_treated_as_paired():
    arms = np.sort(np.random.default_rng(0).normal(size=(2, 200)))

    def build_trial_model(*dims):
        with pm.Model(coords={dim: range(200) for dim in dims if dim}) as model:
            level, effect = pm.Normal("level", 0, 10), pm.Normal("effect", 0, 10)
            pg.Loss("control", (arms[0] - level) ** 2, dims=dims[0])
            pg.Loss("treated", (arms[1] - level - effect) ** 2, dims=dims[1])
        return model

    with pytest.raises(pg.GibbsError, match="dims= if several terms"):
        pg.federated.run([build_trial_model(None, None)], robust=True, **QUIET)
    result = pg.federated.run([build_trial_model("controls", "cases")], robust=True, **QUIET)
    welch = np.sqrt(arms.var(axis=1, ddof=1).sum() / 200)
    np.testing.assert_allclose(result.idata.posterior["effect"].std(), welch, rtol=0.06)


def test_a_level_with_no_events_keeps_the_unadjusted_interval():
    def build_site_model(seed):
        rng, is_unexposed = np.random.default_rng(seed), np.arange(200) < 40
        with pm.Model() as model:
            rate = pm.math.exp(
                pm.Normal("level", 0, 2.5) + pm.Normal("unexposed", 0, 2.5) * is_unexposed
            )
            pm.Poisson("events", rate, observed=rng.poisson(2, 200) * ~is_unexposed)
        return model

    sites = [build_site_model(seed) for seed in range(3)]
    with pytest.warns(pg.CalibrationWarning, match="interval of 'unexposed' may not hold"):
        result = pg.federated.run(sites, robust=True, **QUIET)
    assert result.cautions[0] in str(result)
    grid = np.linspace(-20, 0, 2001)
    weights = special.softmax(-240 * np.exp(grid) - (grid / 2.5) ** 2 / 2)
    exact = np.sqrt(np.cov(grid, aweights=weights, ddof=0))
    assert result.idata.posterior["unexposed"].std() == pytest.approx(exact, rel=0.1)


def test_a_quantile_on_tied_values_is_not_narrowed_away_from_them():
    def build_site_model(y):
        with pm.Model() as model:
            pg.Loss("fit", pg.losses.pinball(y, pm.Normal("upper", 0, 10), 0.85))
        return model

    counts = np.random.default_rng(0).poisson(4.2, (3, 1000))
    with pytest.warns(pg.CalibrationWarning, match="'upper'.*tied values"):
        result = pg.federated.run([build_site_model(y) for y in counts], robust=True, **QUIET)
    lower, upper = np.quantile(result.idata.posterior["upper"], [0.025, 0.975])
    assert lower < np.quantile(counts, 0.85) < upper


def test_robust_intervals_stay_narrow_when_lambda_is_far_too_large():
    def build_site_model(y):
        with pm.Model() as model:
            pg.Loss("fit", pg.losses.huber(y, pm.Normal("centre", 0, 10), 1.345 * 0.02))
        return model

    samples = 0.02 * np.random.default_rng(0).normal(size=(3, 100))
    with pytest.warns(pg.CalibrationWarning, match="far too large"):
        result = pg.federated.run([build_site_model(y) for y in samples], robust=True, **QUIET)
    # Huber's estimate has an efficiency of 95%.
    error = 0.02 / np.sqrt(0.95 * samples.size)
    assert result.idata.posterior["centre"].std() == pytest.approx(error, rel=0.25)


def test_robust_intervals_require_shares(messages):
    with pytest.raises(pg.federated.DistortionError, match="robust intervals need"):
        aggregate(messages, robust=True).require_accepted()


def test_many_parameters_are_fitted_to_gradients():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3, 1500, 64))
    sites = [
        (site_X, rng.logistic(size=1500) < site_X @ np.linspace(-0.2, 0.2, 64)) for site_X in X
    ]
    result = pg.federated.run([build_logistic_model(*site) for site in sites], **QUIET)
    beta = get_draws(result)[::8]
    assert_measured(
        result,
        estimate_kl(compute_logistic_loss(beta, sites) - compute_loss(result.model, beta)),
        0.05,
    )


def test_a_frequency_table_counts_as_its_rows():
    (X, y), counts = simulate_rows(0, 30), np.arange(30) % 4 + 1
    table, expanded = (
        build_linear_model(X, y, counts=counts),
        build_linear_model(X.repeat(counts, 0), y.repeat(counts)),
    )
    actual, expected = (
        pg.federated.run([model, build_linear_model(*simulate_rows(1))], robust=True, **QUIET)
        for model in (table, expanded)
    )
    assert actual.sites["rows"].tolist() == expected.sites["rows"].tolist()
    np.testing.assert_allclose(
        get_draws(actual).std(axis=0), get_draws(expected).std(axis=0), rtol=0.07
    )


@pytest.mark.parametrize("swap", ["nothing", "treatment", "outcome"])
def test_a_site_that_swaps_its_codes_is_named(swap):
    sites = [simulate_patients(seed, 400) for seed in range(4)]
    X, y = sites[2]
    X[:, 2] = 1 - X[:, 2] if swap == "treatment" else X[:, 2]
    y[:] = 1 - y if swap == "outcome" else y
    result = pg.federated.run([build_logistic_model(*site) for site in sites], **QUIET)
    assert result.disagreeing == ([] if swap == "nothing" else ["2"])
    assert ("'2' disagree" in repr(result)) == (swap != "nothing")


def test_random_intercepts_and_slopes():
    rng, x = np.random.default_rng(0), np.linspace(-1.5, 1.5, 12)
    Z = np.column_stack([np.ones(12), x])
    pupils = (rng.normal(size=(12, 2)) * [0.6, 0.4] + [1, 0.5]) @ Z.T + rng.normal(0, 0.5, (12, 12))

    def build_school_model(y):
        with pm.Model() as model:
            beta, tau = pm.Normal("beta", 0, 2, shape=2), pm.Gamma("tau", 4, 8, shape=2)
            pm.Normal(
                "y", (beta + tau * pm.Normal("effects", shape=(len(y), 2))) @ Z.T, 0.5, observed=y
            )
        return model

    result = pg.federated.run(
        [build_school_model(pupils[:7]), build_school_model(pupils[7:])], local="effects", **QUIET
    )
    beta, tau = get_draws(result)[::8], get_draws(result, "tau")[::8]
    covariance = (Z * tau[:, None] ** 2) @ Z.T + 0.25 * np.eye(12)
    residuals = pupils - (beta @ Z.T)[:, None]
    squares = (residuals @ np.linalg.inv(covariance) * residuals).sum(axis=(1, 2))
    true_losses = (squares + 12 * np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    errors = true_losses - compute_loss(result.model, np.column_stack([beta, np.log(tau)]))
    assert_measured(result, estimate_kl(errors))
    assert abs(errors.mean()) < 0.05  # So the log partition is right too.


def test_an_effect_for_each_patient():
    rng, visits = np.random.default_rng(0), np.linspace(-1, 1, 4)
    y = rng.logistic(size=(110, 4)) < 1.5 * rng.normal(size=(110, 1)) + visits

    def build_clinic_model(y):
        with pm.Model() as model:
            slope, tau = pm.Normal("slope", 0, 2), pm.HalfNormal("tau", 2)
            effects = tau * pm.Normal("effects", shape=(len(y), 1))
            pm.Bernoulli("y", logit_p=effects + slope * visits, observed=y)
        return model

    result = pg.federated.run(
        [build_clinic_model(y[:55]), build_clinic_model(y[55:])], local="effects", **QUIET
    )
    slope, tau = (get_draws(result, name)[::10] for name in ("slope", "tau"))
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    eta = (tau * nodes)[..., None] + (slope * visits)[:, None]
    log_likelihood = eta @ y.T - np.logaddexp(0, eta).sum(axis=2, keepdims=True)
    true_losses = -special.logsumexp(log_likelihood, axis=1, b=weights[:, None]).sum(axis=1)
    assert_measured(
        result, estimate_kl(true_losses - compute_loss(result.model, np.c_[slope, np.log(tau)]))
    )


def test_large_sites_that_lie_many_standard_deviations_apart():
    def build_quantile_model(X=None, y=None):
        with pm.Model() as model:
            beta = pm.Normal("beta", 0, 5, shape=2)
            if X is not None:
                pg.Loss("fit", pg.losses.pinball(y, X @ beta, 0.9))
        return model

    rng = np.random.default_rng(0)
    X = np.stack([np.ones((8, 3500)), rng.normal(size=(8, 3500))], axis=2)
    y = (X * rng.normal(1, 0.25, (8, 1, 2))).sum(axis=2) + rng.normal(size=(8, 3500))
    summaries = [
        summarize(build_quantile_model(*site), index) for index, site in enumerate(zip(X, y))
    ]
    first = aggregate(summaries, build_quantile_model(), max_distortion=np.inf)
    beta = get_draws(first)[::10]
    residuals = y.ravel() - beta @ X.reshape(-1, 2).T
    true_kl = estimate_kl(
        (residuals * (0.9 - (residuals < 0))).sum(axis=1) - compute_loss(first.model, beta)
    )
    assert true_kl / 4 < first.distortion.value < 30 * true_kl
    assert true_kl < 0.1 or first.distortion.value > 0.05
    # The product of the sites' Gaussians is biased by many standard deviations.
    means, sds = first.moments["site_mean"].values, first.moments["site_sd"].values
    product = np.average(means, axis=0, weights=sds**-2)
    assert true_kl < np.sum(((product - beta.mean(axis=0)) / beta.std(axis=0)) ** 2) / 2 / 10


def build_bambi_model(data, **options):
    priors = {name: bambi.Prior("Normal", mu=0, sigma=2) for name in ("Intercept", "x")}
    return bambi.Model(
        "y ~ x", data, family="bernoulli", priors=priors, center_predictors=False, **options
    )


@pytest.mark.filterwarnings("ignore:For backward compatibility")  # pandas, about Bambi
def test_a_site_with_no_events_does_not_invert_a_text_outcome():
    x = np.linspace(-1, 1, 116)
    outcomes = np.where(np.arange(116) % 3, "living", "dead"), np.full(116, "living")
    frames = [pd.DataFrame({"x": x, "y": y}) for y in outcomes]
    models = [build_bambi_model(frame) for frame in frames]
    with pm.Model() as prior:
        pm.Normal("Intercept"), pm.Normal("x")
    with pytest.raises(pg.GibbsError, match="coding"):
        pg.federated.run(models, prior, **QUIET)
    with pytest.raises(pg.GibbsError, match="coding"):
        aggregate([summarize(model, index) for index, model in enumerate(models)], prior)


def test_balanced_predictors_run_without_the_check():
    x, backends = np.tile([-1.0, 1.0], 30), []
    for period in (3, 5):
        model = build_bambi_model(pd.DataFrame({"x": x, "y": (np.arange(60) % period == 0) * 1}))
        model.build()
        backends.append(model.backend.model)
    result = pg.federated.run(backends, check=False, **QUIET)
    assert get_draws(result, "Intercept").mean() == pytest.approx(special.logit(32 / 120), abs=0.05)


@pytest.mark.filterwarnings("ignore:For backward compatibility")  # pandas, about Bambi
def test_a_bambi_site_counts_the_subjects_of_the_rows_that_it_keeps():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=120), "y": rng.integers(2, size=120)})
    data["person"] = np.arange(120) // 2
    data.loc[:59, "x"] = np.nan
    model = build_bambi_model(data, dropna=True)
    for groups in ("person", data["person"].sample(frac=1, random_state=0)):
        with pytest.raises(pg.GibbsError, match="has 30 "):
            summarize(model, "a", groups=groups, min_rows=40)
