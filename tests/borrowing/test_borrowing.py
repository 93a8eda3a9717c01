"""The normalized power prior, against conjugate answers and quadrature."""

import pickle

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import pymc_gibbs as pg
from tests.support import QUIET, assert_close, assert_mean, assert_moments, compile_logp

# Midpoints in u, where the power is sin²(πu/2). They are densest near 0 and 1.
EDGES = np.sin(np.linspace(0, np.pi / 2, 4001)) ** 2
POWERS = (EDGES[1:] + EDGES[:-1]) / 2


def compute_power_posterior(log_evidence, prior=None):
    prior = prior or stats.uniform()
    return special.softmax(log_evidence, axis=0) * np.diff(prior.cdf(EDGES))


def assert_matches_quadrature(result, log_evidence, name, mean, variance, prior=None):
    """Compare with the evidence, and a parameter's mean and variance, at each of the POWERS."""
    mass = compute_power_posterior(log_evidence, prior)
    mass /= mass.sum()
    posterior, power, marginal_mean = result.idata.posterior, mass @ POWERS, mass @ mean
    assert_close(result.power, power)
    assert_moments(posterior["power"], power, mass @ (POWERS - power) ** 2)
    assert_moments(posterior[name], marginal_mean, mass @ (variance + (mean - marginal_mean) ** 2))
    assert_mean((posterior["power"] - power) * posterior[name], mass @ ((POWERS - power) * mean))


def make_binomial_model(events, patients):
    with pm.Model() as model:
        pm.Binomial("y", patients, pm.Beta("rate", 1, 1), observed=events)
    return model


def compute_binomial_solution(events, patients):
    """Return the log evidence, name, mean and variance, given 20 current events in 100."""
    a, b = 1 + POWERS * events, 1 + POWERS * (patients - events)
    posterior = stats.beta(a + 20, b + 80)
    return special.betaln(a + 20, b + 80) - special.betaln(a, b), "rate", *posterior.stats()


def make_normal_model(mean, row_count, prior=lambda: pm.Normal("mu", 0, 10)):
    with pm.Model() as model:
        pm.Normal("y", prior(), 1, observed=mean + np.linspace(-1, 1, row_count))
    return model


def compute_normal_solution(power, historical, historical_rows, current=0.3, current_rows=20):
    """Return the log evidence, and the posterior mean and variance, at `power`."""
    precision = 0.01 + power * historical_rows
    center = power * historical_rows * historical / precision
    evidence = stats.norm.logpdf(current, center, np.sqrt(1 / precision + 1 / current_rows))
    variance = 1 / (precision + current_rows)
    return evidence, (precision * center + current_rows * current) * variance, variance


@pytest.fixture(scope="module")
def agreeing_result():
    return pg.borrow(make_normal_model(0.3, 20), make_normal_model(0.5, 60), **QUIET)


@pytest.mark.parametrize(
    ("events", "power", "prior"),
    [
        (200, None, None),
        (900, None, None),
        (250, pm.Beta.dist(0.1, 0.1), stats.beta(0.1, 0.1)),
        (300, pm.Uniform.dist(0.2, 0.7), stats.uniform(0.2, 0.5)),
    ],
    ids=["agreement", "conflict", "poles", "part of the range"],
)
def test_binomial(events, power, prior):
    result = pg.borrow(
        make_binomial_model(20, 100), make_binomial_model(events, 1000), power=power, **QUIET
    )
    assert_matches_quadrature(result, *compute_binomial_solution(events, 1000), prior)


@pytest.mark.parametrize("historical_mean", [3, 12])
def test_poisson(historical_mean):
    def make_poisson_model(y):
        with pm.Model() as model:
            pm.Poisson("y", pm.Gamma("rate", 1, 0.1), observed=y)
        return model

    rng = np.random.default_rng(0)
    current, historical = rng.poisson(3, 30), rng.poisson(historical_mean, 80)
    shape, rate = 1 + POWERS * historical.sum(), 0.1 + POWERS * len(historical)
    evidence = stats.nbinom.logpmf(current.sum(), shape, rate / (rate + len(current)))
    posterior = stats.gamma(shape + current.sum(), scale=1 / (rate + len(current)))
    assert_matches_quadrature(
        pg.borrow(make_poisson_model(current), make_poisson_model(historical), **QUIET),
        evidence,
        "rate",
        *posterior.stats(),
    )


def test_normal(agreeing_result):
    evidence, mean, variance = compute_normal_solution(POWERS, 0.5, 60)
    assert_matches_quadrature(agreeing_result, evidence, "mu", mean, variance)
    assert agreeing_result.rows_borrowed == 60 * agreeing_result.power.value
    assert "of 60" in repr(agreeing_result)
    assert az.ess(agreeing_result.idata)["power"] > 2000


def test_several_studies_in_sharp_conflict_share_the_power():
    studies = {
        "north": make_normal_model(4, 30),
        "south": make_normal_model(5, 30, lambda: pm.Normal("mu", 9, 1)),
    }
    result = pg.borrow(make_normal_model(0.3, 20), studies, **QUIET)
    evidence, mean, variance = compute_normal_solution(POWERS, 4.5, 60)
    assert_matches_quadrature(result, evidence, "mu", mean, variance)
    assert result.rows_borrowed == 60 * result.power.value
    assert set(result.idata.observed_data) == {"y", "north::y", "south::y"}


@pytest.mark.parametrize("power", [0, 0.03, 1])
def test_a_fixed_power(agreeing_result, power):
    assert_moments(
        agreeing_result.at(power).posterior["mu"], *compute_normal_solution(power, 0.5, 60)[1:]
    )


def test_intervals_and_the_tipping_point(agreeing_result):
    def compute_lower_bound(power):
        _, mean, variance = compute_normal_solution(power, 0.5, 60)
        return mean - stats.norm.ppf(0.975) * np.sqrt(variance)

    # The Monte Carlo error of a 2.5% quantile of 4,000 draws is 0.04 sd, and the sd is under 0.23.
    table = agreeing_result.intervals("mu")
    np.testing.assert_allclose(
        table["lower"], compute_lower_bound(table.index.to_numpy()), atol=0.03
    )
    assert abs(compute_lower_bound(agreeing_result.tipping_point("mu"))) < 0.03
    assert compute_lower_bound(agreeing_result.tipping_point("mu", 0.15)) == pytest.approx(
        0.15, abs=0.02
    )
    assert optimize.brentq(compute_lower_bound, 0, 1) < agreeing_result.tipping_point(
        "mu", ci_prob=0.99
    )
    assert (
        agreeing_result.tipping_point("mu", -1) is None is agreeing_result.tipping_point("mu", 0.4)
    )
    # The interval can also tip by falling below the threshold.
    assert 0 < agreeing_result.tipping_point("mu", 0.7) < 1


def test_the_model_has_the_normalized_density_and_matches_the_draws(agreeing_result):
    function, historical, current = (
        compile_logp(agreeing_result.model),
        *(m + np.linspace(-1, 1, n) for m, n in ((0.5, 60), (0.3, 20))),
    )
    for power in (1e-9, 1e-4, 0.02, 0.5, 0.999):
        precision = 0.01 + power * len(historical)
        exact = stats.norm.logpdf(0.4, power * historical.sum() / precision, precision**-0.5)
        exact += stats.norm.logpdf(current, 0.4).sum() + np.log(power * (1 - power))
        actual = function({"mu": 0.4, "power_logodds__": special.logit(power)})
        assert actual == pytest.approx(exact, abs=0.03)
    assert pg.loo(agreeing_result.idata, agreeing_result.model).n_data_points == 20
    copy = pickle.loads(pickle.dumps(agreeing_result))
    assert copy.at(0.5).posterior["mu"].equals(agreeing_result.at(0.5).posterior["mu"])


def test_local_variables_and_a_flat_prior_on_what_only_the_current_study_has():
    """The slope is borrowed. Intercepts are local, and only the current study has a treatment."""
    rng = np.random.default_rng(0)
    x, treated = rng.normal(1, size=(2, 40)), np.arange(40) % 2
    y = rng.normal([0.5 * x[0] + treated, 3 + 0.9 * x[1]])

    def make_study(index):
        with pm.Model(coords={"term": ["dose"]}) as model:
            mean = pm.Normal("level", 0, 2) + pm.Normal("slope", 0, 2, dims="term") * x[index]
            if not index:
                mean += pm.Deterministic("double", 2 * pm.Flat("effect")) / 2 * treated
            pg.Loss("fit", (y[index] - mean) ** 2 / 2)
        return model

    def compute_gaussian_solution(design, outcome):
        """Return the log partition, mean and covariance at each power of the last 40 rows."""
        weights = np.where(np.arange(len(outcome))[::-1] < 40, POWERS[:, None], 1)
        prior = np.diag([0.25, 0.25, 0.25, 0][: design.shape[1]])
        covariance = np.linalg.inv(np.einsum("ar,ri,rj->aij", weights, design, design) + prior)
        score = weights * outcome @ design
        mean = np.einsum("aij,aj->ai", covariance, score)
        log_partition = (
            (mean * score).sum(1) + np.linalg.slogdet(covariance)[1] - weights @ outcome**2
        )
        return log_partition / 2, mean, covariance

    ones, zeros = np.ones(40), np.zeros(40)
    design = np.block([[x[0], x[1]], [zeros, ones], [ones, zeros], [treated, zeros]]).T
    log_partition, mean, covariance = compute_gaussian_solution(design, y.ravel())
    evidence = log_partition - compute_gaussian_solution(design[40:, :2], y[1])[0]
    result = pg.borrow(make_study(0), make_study(1), local="level", **QUIET)
    for index, name in ((1, "historical::level"), (2, "level"), (3, "effect")):
        assert_matches_quadrature(
            result, evidence, name, mean[:, index], covariance[:, index, index]
        )
    assert result.intervals("slope[dose]")["median"].iloc[-1] == pytest.approx(
        mean[-1, 0], abs=0.01
    )
    assert result.intervals("double").equals(2 * result.intervals("effect"))
    with pytest.raises(pg.GibbsError, match=r"'slope'.*'slope\[dose\]'"):
        result.tipping_point("slope")


@pytest.mark.parametrize("discrete", [True, False])
def test_a_cutoff_under_the_zero_one_loss(discrete):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (2, 60))
    y = (x > [[4], [6]]) ^ (rng.random((2, 60)) < 0.1)

    def make_study(index):
        with pm.Model() as model:
            cutoff = (pm.DiscreteUniform if discrete else pm.Uniform)("cutoff", 0, 10)
            pg.Loss("fit", pt.neq(x[index] > cutoff, y[index]))
        return model

    grid = np.arange(11) if discrete else np.linspace(0, 10, 2001)
    current, historical = ((x > grid[:, None, None]) != y).sum(-1).T
    joint = special.log_softmax(-np.outer(POWERS, historical), axis=1) - current
    mean, square = (special.softmax(joint, axis=1) @ grid**k for k in (1, 2))
    result = pg.borrow(make_study(0), make_study(1), **QUIET)
    mass = compute_power_posterior(special.logsumexp(joint, axis=1))
    for name, values in (("power", POWERS), ("cutoff", mean), ("cutoff", square)):
        draws = result.idata.posterior[name] ** (2 if values is square else 1)
        assert_mean(draws, mass @ values / mass.sum())
    assert_mean(result.at(0).posterior["cutoff"], special.softmax(-current) @ grid)


def test_counts_are_equivalent_to_repeated_rows():
    def make_study(events, patients):
        with pm.Model() as model:
            loss = -pm.logp(pm.Bernoulli.dist(pm.Beta("rate", 1, 1)), np.array([1, 0]))
            pg.Loss("fit", loss, counts=[events, patients - events])
        return model

    result = pg.borrow(make_study(20, 100), make_study(30, 90), **QUIET)
    assert_matches_quadrature(result, *compute_binomial_solution(30, 90))
    assert result.rows_borrowed == 90 * result.power.value


def test_a_joint_loss():
    rng = np.random.default_rng(0)
    arm = np.arange(60) % 2
    times = rng.exponential(np.exp(-np.outer([0.3, 1.2], arm)))

    def make_study(time):
        with pm.Model() as model:
            pg.Loss("cox", pg.losses.cox(time, np.ones(60), pm.Normal("effect") * arm))
        return model

    grid = np.linspace(-6, 6, 601)
    scores = grid[:, None, None] * arm[np.argsort(-times)]
    current, historical = (np.logaddexp.accumulate(scores, axis=-1) - scores).sum(axis=-1).T
    joint = special.log_softmax(-np.outer(POWERS, historical) - grid**2 / 2, axis=1) - current
    mean, square = (special.softmax(joint, axis=1) @ grid**k for k in (1, 2))
    result = pg.borrow(*map(make_study, times), **QUIET)
    assert_matches_quadrature(
        result, special.logsumexp(joint, axis=1), "effect", mean, square - mean**2
    )
    assert result.rows_borrowed == 60 * result.power.value
    assert np.isfinite(compile_logp(result.model)(result.model.initial_point()))


def test_bambi_takes_the_current_priors():
    def make_study(events, patients):
        frame = pd.DataFrame({"y": np.arange(patients) < events}).astype(int)
        priors = {"Intercept": bmb.Prior("Logistic", mu=0, s=1)} if patients == 100 else None
        return bmb.Model("y ~ 1", frame, family="bernoulli", priors=priors)

    result = pg.borrow(make_study(20, 100), [make_study(30, 90)], **QUIET)
    result.idata["posterior"]["rate"] = special.expit(result.idata.posterior["Intercept"])
    assert_matches_quadrature(result, *compute_binomial_solution(30, 90))


def test_later_changes_to_the_data_do_not_affect_the_result():
    with pm.Model() as current:
        pm.Binomial("y", 100, pm.Beta("rate", 1, 1), observed=pm.Data("events", 20))
    result = pg.borrow(current, make_binomial_model(30, 100), draws=500, **QUIET)
    pm.set_data({"events": 90}, current)
    assert result.at(0.5).observed_data["y"] == 20
    assert result.model.rvs_to_values[result.model["y"]].eval() == 20


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"power": 0.5}, r"\.at\(power\)"),
        ({"power": pm.Normal.dist()}, "power must be"),
        ({"power": pm.Uniform.dist(0, 2)}, "power must be"),
        ({"power": pm.Bernoulli.dist(0.5)}, "power must be"),
        ({"power": pm.Beta.dist(1, 1, shape=2)}, "power must be"),
        ({"power": pm.Beta.dist(pm.Gamma.dist(1, 1), 1)}, "power must be"),
        ({"power": make_binomial_model(1, 2)["rate"]}, "power must be"),
        ({"historical": []}, "at least one"),
        ({"historical": "old"}, "Expected a pm.Model"),
        ({"historical": pg.renormalize(make_normal_model(0, 5), 0)}, "no data to borrow"),
        ({"historical": make_normal_model(0, 5, lambda: pm.Normal("nu"))}, "shares none"),
        ({"local": "mu"}, "nothing can be borrowed"),
        (
            {"current": make_normal_model(0, 5, lambda: pm.Normal("mu") + pm.Normal("power"))},
            "Rename",
        ),
        (
            dict.fromkeys(
                ["current", "historical"], make_normal_model(0, 5, lambda: pm.Flat("mu"))
            ),
            "'mu' is improper",
        ),
    ],
)
def test_invalid_input_is_rejected(keywords, message):
    with pytest.raises(pg.GibbsError, match=message):
        pg.borrow(
            **{"current": make_normal_model(0, 5), "historical": make_normal_model(1, 5)}
            | keywords,
            **QUIET,
        )


def test_powers_and_levels_outside_their_range_are_rejected(agreeing_result):
    with pytest.raises(pg.GibbsError, match="between 0 and 1"):
        agreeing_result.at(1.5)
    with pytest.raises(pg.GibbsError, match="ci_prob"):
        agreeing_result.tipping_point("mu", ci_prob=95)


def test_the_error_for_a_random_learning_rate_suggests_borrow():
    with pm.Model(), pytest.raises(pg.GibbsError, match=r"pg\.borrow"):
        pg.Loss("fit", pm.Normal("mu") ** 2, learning_rate=pm.Beta("a", 1, 1))
