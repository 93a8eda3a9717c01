"""The theorems of RR-9613, against answers that share no graph with the rewrites."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats

import pymc_gibbs as pg
from tests.simulated_runs import make_run
from tests.support import QUIET

ROWS = [np.array([1.0, 2.0, 3.0]), np.array([-0.5, 0.7]), np.array([2.5, 0.1, 1.4, 1.9])]


def compute_log_density(model, points):
    """Return the log density, with the Jacobian, at unconstrained `points` of the one variable."""
    [variable] = model.value_vars
    logp = model.compile_logp(mode="FAST_COMPILE")
    return np.array([logp({variable.name: point}) for point in points])


def assert_proportional(log_p, log_q):
    assert np.isfinite(log_p).all()
    np.testing.assert_allclose(log_p - log_p[0], log_q - log_q[0], rtol=1e-9, atol=1e-9)


def assert_normal(model, precision, shift):
    """The model is the normal with density proportional to exp(shift θ - precision θ² / 2)."""
    grid = np.linspace(-3, 4, 8)
    expected = stats.norm.logpdf(grid, shift / precision, precision**-0.5)
    assert_proportional(compute_log_density(model, grid), expected)


def make_location_model(y, form="Gibbs", mu=0, sigma=1, **options):
    """θ ~ N(mu, sigma²) with the loss (y - θ)² / 2, in any of the three ways to write it."""
    with pm.Model() as model:
        if form == "Gibbs":
            pg.Gibbs("theta", pm.Normal.dist(mu, sigma), lambda t: (y - t) ** 2 / 2, **options)
        elif form == "Loss":
            pg.Loss("fit", (y - pm.Normal("theta", mu, sigma)) ** 2 / 2, **options)
        else:
            pm.Normal("y", pm.Normal("theta", mu, sigma), 1, observed=y)
    return model


def make_prior_model(family, *parameters):
    with pm.Model() as model:
        family("theta", *parameters)
    return model


# Closed forms


@pytest.mark.parametrize("form", ["Gibbs", "Loss", "observed"])
@pytest.mark.parametrize("alpha", [0, 0.5, 3, -0.05])
def test_theorem_1_scales_the_loss_and_swaps_the_reference(form, alpha):
    model = pg.renormalize(
        make_location_model(ROWS[0], form), alpha, reference=make_prior_model(pm.Normal, 1, 2)
    )
    assert_normal(model, precision=1 / 4 + 3 * alpha, shift=1 / 4 + 6 * alpha)


def test_theorem_1_divides_lambda_by_alpha():
    model = pg.renormalize(make_location_model(ROWS[0], lam=0.5), 4)
    assert pg.describe(model).lam == pytest.approx(0.5 / 4)
    assert_normal(model, precision=1 + 8, shift=8 * 2)


def test_theorem_6_adds_the_losses_on_the_innermost_reference():
    inner = make_location_model(ROWS[0], mu=1, sigma=2, lam=0.5)
    outer = make_location_model(ROWS[1], "Loss", mu=-5, sigma=0.1, lam=4)
    assert_normal(pg.nest([inner, outer]), 1 / 4 + 2 + 1 / 4, 1 / 4 + 2 * 2 + 0.1 / 4)


def test_theorem_8_adds_powers_of_the_losses_on_a_new_reference():
    sites = [
        make_location_model(ROWS[0], mu=3, lam=0.5),
        make_location_model(ROWS[1], "observed", sigma=5),
    ]
    model = pg.combine(sites, [1.5, -0.25], reference=make_prior_model(pm.Normal, 1, 2))
    assert_normal(model, 1 / 4 + 1.5 * 2 - 0.25 * 2, 1 / 4 + 1.5 * 2 * 2 - 0.25 * 0.2)


def test_corollary_13_gives_the_pooled_measure_whatever_the_sites_lambdas():
    sites = [make_location_model(ROWS[0], lam=0.1), make_location_model(ROWS[1], "Loss", lam=7)]
    model = pg.combine([*sites, make_location_model(ROWS[2], "observed")], lam=0.25)
    assert_normal(model, precision=1 + 4, shift=4 * np.concatenate(ROWS).mean())


def test_powers_do_not_change_the_prior_or_the_jacobian():
    def make_count_model(y):
        with pm.Model() as model:
            pm.Poisson("y", pm.Gamma("theta", 3, 1), observed=y)
        return model

    model = pg.combine([make_count_model([2, 5]), make_count_model([0, 1, 3])], [0.5, 2])
    log_theta = np.linspace(-2, 2, 7)
    conjugate = stats.gamma(3 + 0.5 * 7 + 2 * 4, scale=1 / (1 + 0.5 * 2 + 2 * 3))
    expected = conjugate.logpdf(np.exp(log_theta)) + log_theta
    assert_proportional(compute_log_density(model, log_theta), expected)


def test_a_finite_support_by_enumeration():
    q, losses = np.array([0.5, 0.3, 0.2]), np.array([[0.0, 1.0, 2.5], [3.0, 0.5, 0.0]])

    def make_site(table, lam):
        with pm.Model() as model:
            pg.Gibbs("k", pm.Categorical.dist(q), lambda k: pm.math.as_tensor(table)[k], lam=lam)
        return model

    # Definition 6 as it is written: normalize each site, then multiply powers of dP/dQ.
    p_1, p_2 = special.softmax(np.log(q) - losses / [[0.5], [-2]], axis=1)
    model = pg.combine([make_site(losses[0], 0.5), make_site(losses[1], -2)], [0.7, -1.2])
    expected = np.log(q * (p_1 / q) ** 0.7 * (p_2 / q) ** -1.2)
    assert_proportional(compute_log_density(model, range(3)), expected)


# Quadrature, from the definitions and not from the theorems


def normalize_density(density):
    mass = integrate.quad(density, 0, 40, points=np.concatenate(ROWS).clip(0))[0]
    return lambda theta: density(theta) / mass


def test_the_definitions_by_quadrature():
    def make_site(family, parameters, loss, lam):
        with pm.Model() as model:
            pg.Gibbs("theta", family.dist(*parameters), loss, lam=lam)
        return model

    def compute_pinball_risk(theta):
        return np.maximum(0.8 * (ROWS[0] - theta), 0.2 * (theta - ROWS[0])).mean()

    def compute_huber_risk(theta):
        return special.huber(0.5, ROWS[2] - theta).mean()

    first_site = make_site(pm.Gamma, (2, 1), lambda t: pg.losses.pinball(ROWS[0], t, 0.8), 0.3)
    second_site = make_site(pm.Exponential, (0.5,), lambda t: pg.losses.huber(ROWS[2], t, 0.5), 0.6)
    q_1, q_2, q = stats.gamma(2).pdf, stats.expon(0, 2).pdf, stats.halfnorm(0, 3).pdf
    p_1 = normalize_density(lambda t: q_1(t) * np.exp(-compute_pinball_risk(t) / 0.3))
    p_2 = normalize_density(lambda t: q_2(t) * np.exp(-compute_huber_risk(t) / 0.6))
    reference = make_prior_model(pm.HalfNormal, 3)
    cases = [
        (
            pg.renormalize(first_site, 2, reference=reference),
            lambda t: q(t) * (p_1(t) / q_1(t)) ** 2,
        ),
        (
            pg.nest([first_site, second_site]),
            lambda t: p_1(t) * np.exp(-compute_huber_risk(t) / 0.6),
        ),
        (
            pg.combine([first_site, second_site], [1.5, -0.5], reference=reference),
            lambda t: q(t) * (p_1(t) / q_1(t)) ** 1.5 * (p_2(t) / q_2(t)) ** -0.5,
        ),
    ]
    log_theta = np.linspace(-7, 3.5, 400)
    for model, definition in cases:
        weights = special.softmax(compute_log_density(model, log_theta))
        density = normalize_density(definition)
        for power in (1, 2):
            moment = integrate.quad(
                lambda t, k, p: t**k * p(t), 0, 40, args=(power, density), points=ROWS[0]
            )[0]
            # The kinks of the losses limit the accuracy of the sum over the grid.
            assert weights @ np.exp(power * log_theta) == pytest.approx(moment, rel=1e-3)


# Hand-written models


def assert_same_model(model, expected):
    start, rng = expected.initial_point(), np.random.default_rng(0)
    assert {v.name for v in model.value_vars} == set(start)
    points = [{name: rng.normal(size=v.shape) for name, v in start.items()} for _ in range(6)]
    logps = [m.compile_logp(mode="FAST_COMPILE") for m in (model, expected)]
    assert_proportional(*(np.array([logp(point) for point in points]) for logp in logps))


def make_hierarchical_model(rows_by_offset):
    with pm.Model() as model:
        mu, tau, sigma = pm.Normal("mu"), pm.HalfNormal("tau"), pm.Exponential("sigma", 1)
        for name, y in rows_by_offset.items():
            pm.StudentT(f"{name}_y", nu=4, mu=pm.Normal(name, mu, tau), sigma=sigma, observed=y)
    return model


@pytest.mark.parametrize("rewrite", [pg.nest, pg.combine])
def test_sites_with_local_variables_make_the_hierarchical_model(rewrite):
    model = rewrite([make_hierarchical_model({"offset": y}) for y in ROWS], local="offset")
    assert_same_model(
        model, make_hierarchical_model({f"{k}::offset": y for k, y in enumerate(ROWS)})
    )


def test_tempering_a_censored_likelihood():
    y = np.minimum(ROWS[2], 1.9)
    with pm.Model() as model:
        latent = pm.Normal.dist(pm.Normal("mu"), pm.HalfNormal("sigma"))
        pm.Censored("y", latent, lower=None, upper=1.9, observed=y)
    with pm.Model() as expected:
        latent = pm.Normal.dist(pm.Normal("mu"), pm.HalfNormal("sigma"))
        censored = 2 * pm.logccdf(latent, 1.9)
        pm.Potential("fit", 0.3 * (pm.logp(latent, y[y < 1.9]).sum() + censored))
    assert_same_model(pg.renormalize(model, 0.3), expected)


@pytest.mark.parametrize("data", [np.asarray, pm.Data])
def test_pooled_classifiers_and_unlearning_rows(data):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12, 3)), rng.integers(2, size=12)

    def make_site(rows, labels):
        with pm.Model() as model:
            arrays = [X[rows], labels[rows]]
            features, labels = arrays if data is np.asarray else map(pm.Data, "Xy", arrays)
            loss = lambda b: pg.losses.logistic(labels, features @ b)  # noqa: E731
            pg.Gibbs("b", pm.Laplace.dist(0, 2), loss, shape=3)
        return model

    def make_expected_model(rows):
        with pm.Model() as model:
            pm.Bernoulli("y", logit_p=X[rows] @ pm.Laplace("b", 0, 2, shape=3), observed=y[rows])
        return model

    model = pg.combine([make_site(slice(5), y), make_site(slice(5, 12), 2 * y - 1)])
    assert_same_model(model, make_expected_model(slice(12)))
    assert_same_model(
        pg.unlearn(model, "1", rows=[0, 3]), make_expected_model(np.delete(range(12), [5, 8]))
    )


def test_corollary_12_a_gibbs_reference_is_a_combination():
    def build_first_loss(p):
        return pg.losses.absolute([0.1, 0.2, 0.7], p)

    def build_second_loss(p):
        return pg.losses.squared([0.5, 0.3, 0.2], p) * p[0]

    def make_model(reference, loss, lam):
        with pm.Model() as model:
            pg.Gibbs("p", reference, loss, lam=lam)
        return model

    def make_reference():
        return pm.Dirichlet.dist([2, 3, 4])

    with pm.Model() as expected:
        p = pm.Dirichlet("p", [2, 3, 4])
        pm.Potential("fit", -build_first_loss(p).mean() / 0.2 - build_second_loss(p).mean() / 3)
    stacked = make_model(
        pg.Gibbs.dist(make_reference(), build_first_loss, lam=0.2), build_second_loss, 3
    )
    combined = pg.combine(
        [
            make_model(make_reference(), build_first_loss, 0.2),
            make_model(make_reference(), build_second_loss, 3),
        ]
    )
    assert_same_model(stacked, expected)
    assert_same_model(combined, expected)
    assert_same_model(pg.renormalize(stacked, 0.5), pg.renormalize(combined, 0.5))


# Draws, against exact draws of the conjugate posterior

PRIOR_SD = 0.3


def make_one_row_sites():
    return [make_location_model(row, sigma=PRIOR_SD) for row in ROWS[0][:, None]]


def make_model_with_duplicate_prior():
    first, *rest = make_one_row_sites()
    with first:
        pm.Potential("again", pm.logp(pm.Normal.dist(0, PRIOR_SD), first["theta"]))
    return pg.nest([pg.classify(first, reference=["again"]), *rest])


def make_stacked_references():
    reference = pm.Normal.dist(0, PRIOR_SD)
    for y in ROWS[0][:2]:
        reference = pg.Gibbs.dist(reference, lambda t, y=y: (y - t) ** 2 / 2)
    with pm.Model() as model:
        pg.Gibbs("theta", reference, lambda t: (ROWS[0][2] - t) ** 2 / 2)
    return model


@pytest.mark.parametrize(
    ("build", "verdict"),
    [
        pytest.param(lambda: pg.combine(make_one_row_sites()), "equivalent", id="combined"),
        pytest.param(make_stacked_references, "equivalent", id="stacked references"),
        pytest.param(
            lambda: pg.combine(make_one_row_sites(), [0.5] * 3), "different", id="alpha 0.5"
        ),
        pytest.param(make_model_with_duplicate_prior, "different", id="prior counted twice"),
    ],
)
def test_verdicts_and_negative_controls(build, verdict):
    precision = PRIOR_SD**-2 + 3
    exact = np.random.default_rng(0).normal(6 / precision, precision**-0.5, size=(4, 2000))
    run = pg.sample(build(), draws=2000, **QUIET)
    assert pg.equivalence(run, make_run(theta=exact)).verdict == verdict


# The algebra, on random sites


@dataclass
class Site:
    """A model of a 2-vector under a standard normal prior, and its weighted losses in NumPy."""

    model: pm.Model
    X: np.ndarray
    y: np.ndarray
    weight: float
    form: str

    @classmethod
    def from_rng(cls, rng, form):
        n, lam = rng.integers(2, 6), rng.uniform(0.1, 2)
        X, y = rng.normal(size=(n, 2)), rng.normal(size=n)
        with pm.Model() as model:
            if form == "Gibbs":
                loss = lambda b: pg.losses.huber(y, X @ b, 0.7)  # noqa: E731
                pg.Gibbs("b", pm.Normal.dist(), loss, lam=lam, shape=2)
            elif form == "Loss":
                prediction = pm.Data("X", X) @ pm.Normal("b", shape=2)
                pg.Loss("fit", pg.losses.absolute(pm.Data("y", y), prediction), lam=lam)
            else:
                pm.Logistic("y", X @ pm.Normal("b", shape=2), 1, observed=y)
        return cls(model, X, y, 1 if form == "observed" else 1 / (n * lam), form)

    def compute_losses(self, b):
        r = self.y - self.X @ b
        by_form = {"Gibbs": special.huber(0.7, r), "Loss": abs(r)}
        return self.weight * by_form.get(self.form, -stats.logistic.logpdf(r))


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def sites(rng):
    return [Site.from_rng(rng, form) for form in rng.permutation(["Gibbs", "Loss", "observed"])]


def assert_powers(model, sites, powers):
    """The model is the prior, once, with each site's (or each row's) loss at the given power."""
    points = np.random.default_rng(0).normal(size=(6, 2))
    expected = [
        -b @ b / 2
        - sum(np.sum(a * site.compute_losses(b)) for site, a in zip(sites, powers, strict=True))
        for b in points
    ]
    assert_proportional(compute_log_density(model, points), np.array(expected))


def test_order_does_not_matter(rng, sites):
    powers, order = rng.uniform(0.2, 2, 3), rng.permutation(3)
    models = [sites[k].model for k in order]
    assert_powers(pg.combine(models, powers[order]), sites, powers)
    assert_powers(pg.nest(models[::-1]), sites, [1, 1, 1])


def test_grouping_does_not_matter(rng, sites):
    a, b, c = (site.model for site in sites)
    p, q, r, s = rng.uniform(0.2, 2, 4)
    assert_powers(pg.combine([pg.combine([a, b], [p, q]), c], [r, s]), sites, [r * p, r * q, s])
    assert_powers(pg.nest([a, pg.combine([b, c], [p, q])]), sites, [1, p, q])


def test_renormalizing_twice_multiplies_the_powers(rng, sites):
    first, second = rng.uniform(0.2, 3, 2)
    once = pg.renormalize(pg.nest([site.model for site in sites]), first)
    assert_powers(pg.renormalize(once, second), sites, [first * second] * 3)
    assert_powers(pg.renormalize(once, 1 / first), sites, [1, 1, 1])


def test_a_reference_is_never_tempered(rng, sites):
    first, second = rng.uniform(0.2, 3, 2)
    model = pg.renormalize(sites[1].model, first, reference=sites[0].model)
    assert_powers(pg.renormalize(model, second), sites, [1, first * second, 0])


def test_a_negative_power_cancels_a_site(sites):
    a, b, _ = (site.model for site in sites)
    assert_powers(pg.combine([pg.nest([a, b]), b], [1, -1]), sites, [1, 0, 0])


def test_unlearning_undoes_nesting(rng, sites):
    nested = pg.nest([site.model for site in sites])
    for k in range(3):
        assert_powers(pg.unlearn(nested, str(k)), sites, np.arange(3) != k)
    k, alpha = rng.integers(3), rng.uniform(0.2, 2)
    removed = np.arange(len(sites[k].y)) == rng.integers(len(sites[k].y))
    model = pg.unlearn(pg.renormalize(nested, alpha), str(k), rows=removed)
    assert_powers(model, sites, [alpha * ~removed if j == k else alpha for j in range(3)])
    assert_powers(nested, sites, [1, 1, 1])
