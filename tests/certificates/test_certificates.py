"""PAC-Bayes certificates, against sums over a grid and known true risks."""

import pickle

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special

import pymc_gibbs as pg
from tests.support import QUIET, SEED, assert_moments, compile_logp

STEPS, FLIP_PROBABILITY = 40, 0.15


def simulate_rows(count=200, seed=0):
    """Return `count` values of x and the labels x > 0.3, flipped with `FLIP_PROBABILITY`."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=count)
    return x, ((x > 0.3) ^ (rng.random(count) < FLIP_PROBABILITY)) * 1.0


def make_stump_model(x, y, **strength):
    with pm.Model() as model:
        cutoff = pm.DiscreteUniform("step", 0, STEPS) / STEPS
        error = pm.Deterministic("misclassified", pt.neq(x > cutoff, y) * 1.0)
        pg.Loss("fit", error, **strength)
    return model, error


def make_logistic_model(x, y, prior=lambda: pm.Normal("cutoff")):
    with pm.Model() as model:
        score = 10 * (x - prior())
        pg.Loss("fit", pg.losses.logistic(y, score))
    return model, pg.losses.zero_one(y, score)


def compute_maurer_bound(risk, kl, n, delta):
    def compute_excess(p):
        binary_kl = special.rel_entr(risk, p) + special.rel_entr(1 - risk, 1 - p)
        return n * binary_kl - kl - np.log(2 * np.sqrt(n) / delta)

    return optimize.brentq(compute_excess, risk, 1 - 1e-12)


def compute_risk_and_kl(log_reference, losses, errors, alpha):
    prior, posterior = (special.log_softmax(log_reference - a * losses) for a in (0, alpha))
    return np.exp(posterior) @ errors, np.exp(posterior) @ (posterior - prior)


def evaluate_log_density(model, name, grid):
    function = compile_logp(model)
    return np.array([function({name: value}) for value in grid])


@pytest.fixture(scope="module")
def baseline():
    return pg.certify(*make_stump_model(*simulate_rows()), nest=0, **QUIET)


def test_a_finite_class_gets_the_tightest_exact_bound(baseline):
    x, y = simulate_rows()
    errors = ((x > np.arange(STEPS + 1)[:, None] / STEPS) != y).mean(axis=1)

    def compute_exact(alpha):
        return compute_risk_and_kl(0 * errors, 200 * errors, errors, alpha)

    np.testing.assert_allclose([baseline.risk, baseline.kl], compute_exact(baseline.alpha))
    assert baseline.bound == pytest.approx(
        compute_maurer_bound(baseline.risk, baseline.kl, 200, 0.05), abs=1e-9
    )
    min_bound = min(
        compute_maurer_bound(*compute_exact(alpha), 200, 0.05)
        for alpha in np.geomspace(1e-3, 100, 500)
    )
    assert baseline.bound == pytest.approx(min_bound, abs=2e-4)
    assert pg.describe(baseline.model).lam == pytest.approx(baseline.lam)
    assert pickle.loads(pickle.dumps(baseline)).bound == baseline.bound
    assert "200 of 200 rows" in repr(baseline)


@pytest.mark.parametrize("form", ["name", "term", "function", "any name", "other model", "lam"])
def test_every_form_of_the_error_and_any_lam_give_one_bound(baseline, form):
    x, y = simulate_rows()
    model, error = make_stump_model(
        pd.Series(x).to_numpy(), y, **({"lam": 1e-5} if form == "lam" else {})
    )
    forms = {
        "name": "misclassified",
        "term": "fit",
        "function": lambda step: pt.neq(x > step / STEPS, y),
        "any name": lambda k: pt.neq(x > k / STEPS, y),
        "other model": make_stump_model(x, y)[1],
    }
    result = pg.certify(model, forms.get(form, error), nest=0, **QUIET)
    np.testing.assert_allclose([result.bound, result.lam], [baseline.bound, baseline.lam])


@pytest.mark.parametrize("nest", [0, 0.5])
def test_sampled_bounds_lie_just_above_those_of_quadrature(nest):
    x, y = simulate_rows()
    # With so many draws, the margin for Monte Carlo error is about half of the 0.005 allowed below.
    result = pg.certify(*make_logistic_model(x, y), nest=nest, draws=32_768, **QUIET)
    steps, certifying = np.linspace(-8, 8, 20_001), result.certifying
    grid = 0.3 + np.sinh(steps) / 300  # Densest near the risk minimizer.
    scores = 10 * (x - grid[:, None])
    losses, errors = (
        np.logaddexp(0, (1 - 2 * y) * scores),
        ((scores > 0) != y)[:, certifying].mean(axis=1),
    )
    # The model's density is the prior, the certifying rows at alpha, and the others at some power.
    indices = np.array([1000, 5000, 10_000, 16_000, 19_000])
    residuals = evaluate_log_density(result.model, "cutoff", grid[indices]) + grid[indices] ** 2 / 2
    residuals += result.alpha * losses[indices] @ certifying + np.log(2 * np.pi) / 2
    powers = -residuals / np.maximum(losses[indices] @ ~certifying, 1)
    np.testing.assert_allclose(powers, powers[0], atol=1e-9)
    assert (powers[0] > 0.01) == bool(nest) and result.n == certifying.sum() == 200 * (1 - nest)

    reference = np.log(np.cosh(steps)) - grid**2 / 2 - powers[0] * losses @ ~certifying
    table = result.summary.loc[nest]
    exact = np.array(
        [compute_risk_and_kl(reference, losses @ certifying, errors, a) for a in table.index]
    )
    for name, values in zip(("risk", "kl"), exact.T):
        np.testing.assert_array_less(abs(table[name] - values), 5 * table[f"{name}_se"] + 1e-4)
    bounds = np.array([compute_maurer_bound(*statistics, result.n, 0.05) for statistics in exact])
    assert (table["bound"] >= bounds).all() and result.bound < bounds.min() + 0.005
    draws = pg.sample(result.model, **QUIET).posterior["cutoff"]
    mass = special.softmax(reference - result.alpha * losses @ certifying)
    assert_moments(draws, mass @ grid, mass @ (grid - mass @ grid) ** 2)


def test_delta_is_split_among_fractions_and_the_reference_ignores_the_certifying_rows():
    x, y = simulate_rows()
    result = pg.certify(*make_stump_model(x, y), **QUIET)
    assert list(result.summary.index.unique("nest")) == [0, 0.25, 0.5]
    assert result.bound == result.summary["bound"].min()
    assert result.bound == pytest.approx(
        compute_maurer_bound(result.risk, result.kl, result.n, 0.05 / 3)
    )

    def compute_reference(labels):
        nested = pg.certify(*make_stump_model(x, labels), nest=0.5, **QUIET)
        return nested, evaluate_log_density(
            pg.renormalize(nested.model, 0), "step", np.arange(STEPS + 1)
        )

    nested, before = compute_reference(y)
    np.testing.assert_allclose(compute_reference(np.where(nested.certifying, 1 - y, y))[1], before)
    assert not np.allclose(compute_reference(np.where(nested.certifying, y, 1 - y))[1], before)
    assert pg.temperature_path(nested.model, [1]).summary["kl"].item() == pytest.approx(nested.kl)


def test_a_sandwich_does_not_carry_the_certifying_rows_into_the_reference():
    model, error = make_logistic_model(*simulate_rows())
    calibrated = pg.calibrate(model, method="sandwich", **QUIET)
    actual, expected = (
        pg.certify(candidate, error, nest=0.5, draws=256, **QUIET).model
        for candidate in (calibrated.model, pg.renormalize(model, calibrated.alpha))
    )
    grid = np.linspace(0, 1, 5)
    np.testing.assert_allclose(
        *(evaluate_log_density(candidate, "cutoff", grid) for candidate in (actual, expected)), 1e-6
    )


def test_the_bound_holds_for_the_true_risk_where_the_error_on_the_rows_does_not():
    true_risks, slacks = (
        FLIP_PROBABILITY + (1 - 2 * FLIP_PROBABILITY) * abs(np.arange(STEPS + 1) / STEPS - 0.3),
        [],
    )
    for seed in range(20):
        x, y = simulate_rows(30, seed)
        result = pg.certify(
            *make_stump_model(x, y), delta=0.1, nest=0, random_seed=SEED + seed, progressbar=False
        )
        errors = ((x > np.arange(STEPS + 1)[:, None] / STEPS) != y).sum(axis=1)
        true_risk = special.softmax(-result.alpha * errors) @ true_risks
        slacks.append([result.bound - true_risk, result.risk - true_risk])
    failures = (np.array(slacks) < 0).mean(axis=0)
    assert failures[0] <= 0.1 < failures[1]


def test_duplicates_in_a_group_or_along_a_row_count_once(baseline):
    x, y = simulate_rows()
    groups = np.repeat(np.arange(200), np.arange(200) % 3 + 1)
    weights = 1 / np.bincount(groups)[groups]
    model, error = make_stump_model(x[groups], y[groups], learning_rate=weights)
    assert pg.certify(model, error, groups=groups, nest=0).bound == pytest.approx(baseline.bound)
    nested = pg.certify(model, error, groups=groups, nest=0.5, **QUIET)
    assert nested.n == 100 == len(set(groups[nested.certifying]) - set(groups[~nested.certifying]))
    wide = make_stump_model(np.column_stack([x, x]), np.column_stack([y, y]))
    assert pg.certify(*wide, nest=0).bound == pytest.approx(baseline.bound)


def test_counts_are_equivalent_to_repeated_rows():
    x, y = simulate_rows()
    table, counts = np.unique([x.round(1), y], axis=1, return_counts=True)
    expanded = pg.certify(*make_stump_model(x.round(1), y), nest=0)
    model, error = make_stump_model(*table, counts=counts)
    result = pg.certify(model, error, nest=0)
    np.testing.assert_allclose(
        [result.bound, result.n, result.lam], [expanded.bound, 200, expanded.lam]
    )

    # Each count is split between the reference and the term. The error uses the term's counts.
    nested = pg.certify(*make_stump_model(*table, counts=counts, lam=0.1), nest=0.25, **QUIET)
    path = pg.temperature_path(nested.model, [1]).summary
    assert nested.n == pg.describe(nested.model).n == 150
    np.testing.assert_allclose([path["risk"].item(), path["kl"].item()], [nested.risk, nested.kl])
    steps = np.arange(STEPS + 1)
    reference = evaluate_log_density(pg.renormalize(nested.model, 0), "step", steps)
    term_errors = (reference - evaluate_log_density(nested.model, "step", steps)) * 150 * nested.lam
    reference_errors = ((table[0] > steps[:, None] / STEPS) != table[1]) @ counts - term_errors
    assert np.corrcoef(reference_errors, reference)[0, 1] == pytest.approx(-1, abs=1e-9)
    with pytest.raises(pg.GibbsError, match="which count"):
        pg.certify(model, make_stump_model(table[0], 1 - table[1])[1])


def test_a_nest_fraction_that_fails_is_skipped():
    """A reference fitted to a few rows at a high power has no mass above the others' maximum."""
    y = np.linspace(0, 2, 20)
    with pm.Model() as model:
        pm.Uniform("y", 0, upper := pm.HalfNormal("upper", 3), observed=y)
    error = pt.minimum(abs(y - upper / 2), 1)
    result = pg.certify(model, error, nest=[0, 0.1], draws=256, **QUIET)
    assert result.nest == 0 and "Left out nest=0.1" in repr(result)


def test_a_joint_loss_is_rejected():
    x, y = simulate_rows()
    with pm.Model() as model:
        score = pm.Normal("slope") * x
        pg.Loss("pairs", pg.losses.auc(y, score))
    with pytest.raises(pg.GibbsError, match="'pairs' are coupled"):
        pg.certify(model, pg.losses.zero_one(y, score))
    with pytest.raises(pg.GibbsError, match="one number"):
        pg.certify(make_logistic_model(x, y)[0], lambda cutoff: pg.losses.auc(y, x * cutoff))


def test_an_error_on_rows_in_another_order_is_not_nested(baseline):
    x, y = simulate_rows()
    model, error = make_stump_model(x, y)[0], make_stump_model(x[::-1], y[::-1])[1]
    assert pg.certify(model, error).bound == pytest.approx(baseline.bound)
    with pytest.raises(pg.GibbsError, match="nest=0"):
        pg.certify(model, error, nest=0.5)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(
    ("earlier", "overlaps"),
    [(slice(200, 400), False), (slice(200), True), (slice(40), True), (slice(100, 400), True)],
)
def test_a_reference_may_depend_on_other_rows_only(earlier, overlaps, rounded):
    x, y = simulate_rows(400)
    x = x.round(3) if rounded else x
    model, error = make_stump_model(x[:200], y[:200])
    model = pg.renormalize(model, reference=make_stump_model(x[earlier], y[earlier])[0])
    if not overlaps:
        assert pg.certify(model, error, nest=0).kl < 1
    else:
        with pytest.raises(pg.GibbsError, match=r"'reference::fit', depends on rows"):
            pg.certify(model, error)


def test_a_prior_may_take_its_size_from_the_data_but_not_its_scale():
    x, y = simulate_rows()

    def make_classifier(scale):
        with pm.Model() as model:
            data = pm.Data("x", x[:, None])
            step = pm.Binomial("step", STEPS, scale(data), shape=data.shape[1])
            pm.Bernoulli("y", pt.sigmoid(10 * (data[:, 0] - step[0] / STEPS)), observed=y)
        return model, pg.losses.zero_one(model["y"], data[:, 0] - step[0] / STEPS)

    assert pg.certify(*make_classifier(lambda data: 0.3), nest=0.25, **QUIET).bound < 0.35
    with pytest.raises(pg.GibbsError, match="'step', depends on rows"):
        pg.certify(*make_classifier(lambda data: data.mean()))


def test_equal_numbers_in_the_prior_and_the_data_need_not_be_rows():
    x, y = simulate_rows(500)
    with pm.Model() as model:
        cutoff = (
            pm.Binomial("step", 1, np.array([0, 0, 0, 0.5, 0.5, 1, 1, 1, 1, 1, 1, 1])).mean() / 2
        )
        pg.Loss("fit", pg.losses.zero_one(y, x - cutoff))
    assert pg.certify(model, "fit", nest=0).bound < 0.35

    # Two samples with as many rows of each class, sorted by class.
    samples = [np.sort(x[offset::2]) for offset in (0, 1)]
    (earlier, _), (later, error) = (
        make_stump_model(sample, np.arange(250) > 75) for sample in samples
    )
    assert pg.certify(pg.renormalize(later, reference=earlier), error, nest=0).bound < 0.1
    with pytest.raises(pg.GibbsError, match="depends on rows"):
        pg.certify(pg.renormalize(later, reference=later), error)


def test_bambi_needs_priors_that_ignore_the_rows():
    x, y = simulate_rows()
    frame, fixed = pd.DataFrame({"x": x, "y": y}), {"auto_scale": False, "center_predictors": False}
    priors = dict.fromkeys(["Intercept", "common"], bmb.Prior("Normal", mu=0, sigma=5))

    def compute_certificate(formula="y ~ x", **options):
        model = bmb.Model(formula, frame, family="bernoulli", priors=priors, **options)
        return pg.certify(model, lambda p: pt.neq(p > 0.5, y), nest=0.5, draws=256, **QUIET)

    assert FLIP_PROBABILITY < compute_certificate(**fixed).bound < 0.45
    for options in (
        {"auto_scale": False},
        {"center_predictors": False},
        {"formula": "y ~ scale(x)"} | fixed,
    ):
        with pytest.raises(pg.GibbsError, match="auto_scale=False"):
            compute_certificate(**options)


X, Y = simulate_rows(50)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"error": "fit"}, r"outside \[0, 1\]"),
        ({"error": lambda cutoff: pt.sigmoid(X - cutoff) - 0.2}, r"outside \[0, 1\]"),
        ({"error": lambda cutoff: pt.sqrt(pt.tanh(X - cutoff))}, "undefined"),
        ({"error": lambda cutoff: pt.neq(cutoff < X, Y).mean()}, "one number"),
        ({"error": lambda cutoff: pt.sigmoid(pt.cumsum(X - cutoff))}, "coupled"),
        ({"error": lambda cutoff: pt.sigmoid((X[:, None] - X) * cutoff)}, "pairs"),
        ({"error": lambda cutoff: pt.sigmoid(X - pt.mean(X) - cutoff)}, "coupled"),
        ({"error": lambda cutoff, slope: cutoff}, "'slope'"),
        ({"error": "typo"}, "'typo'"),
        ({"error": Y}, "no variable"),
        ({"error": None}, "must be a tensor"),
        ({"delta": 0}, "delta"),
        ({"nest": 1}, "nest must be"),
        ({"nest": -0.5}, "nest must be"),
        ({"nest": np.linspace(0, 0.5, 100)}, "nest must be"),
        ({"model": make_logistic_model(X, Y, lambda: pm.Flat("cutoff"))[0]}, "improper"),
        ({"model": pg.renormalize(make_logistic_model(X, Y)[0], 0)}, "positive weights"),
    ],
)
def test_invalid_input_is_rejected(keywords, message):
    arguments = dict(zip(("model", "error"), make_logistic_model(X, Y))) | keywords
    with pytest.raises(pg.GibbsError, match=message):
        pg.certify(**arguments, draws=256, **QUIET)
