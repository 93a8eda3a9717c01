import pickle
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import pymc_gibbs as pg
from tests.support import (
    QUIET,
    REFERENCE_VALUES,
    assert_close,
    assert_mean,
    compile_logp,
    make_gibbs_model,
)

FINITE = REFERENCE_VALUES["a_finite_support"]
PRIOR, LOSS_TABLE = np.array(FINITE["reference_probabilities"]), np.array(FINITE["losses"])
GENERATORS = {
    "kl": lambda x: x * pt.log(x),
    "reverse_kl": lambda x: -pt.log(x),
    "jeffreys": lambda x: (x - 1) * pt.log(x),
    "hellinger": lambda x: (1 - pt.sqrt(x)) ** 2,
    "jensen_shannon": lambda x: x * pt.log(2 * x / (x + 1)) + pt.log(2 / (x + 1)),
    "chi_squared": lambda x: (x - 1) ** 2,
}
RATIOS = {
    "reverse_kl": (lambda u: 1 / u, 0),
    "hellinger": (lambda u: (1 + u) ** -2.0, 1),
    "jensen_shannon": (lambda u: np.exp(-u) / (2 - np.exp(-u)), np.log(2)),
    "jeffreys": (lambda u: 1 / special.wrightomega(1 + u), 50),
    "chi_squared": (lambda u: np.maximum(1 - u / 2, 0), 1e5),
}


def make_model(reference, loss, lam=1):
    with pm.Model() as model:
        pg.Gibbs("theta", reference, loss, lam=lam)
    return model


def make_finite_model(table=LOSS_TABLE, prior=PRIOR):
    return make_model(pm.Categorical.dist(prior), lambda k: pt.as_tensor(table)[k])


@cache
def make_custom_divergence(name):
    return pg.FDivergence(GENERATORS[name])


@cache
def solve_reference_problem(group):
    if group == "a_finite_support":
        model = make_finite_model()
    elif group == "b_normal_1d":
        model = make_model(pm.Normal.dist(), lambda theta: (theta - 1) ** 2)
    else:
        center = np.array(REFERENCE_VALUES[group]["m"], dtype=float)
        model = make_model(
            pm.Normal.dist(shape=len(center)), lambda theta: ((theta - center) ** 2).sum() / 2
        )
    return pg.regularize(model, "kl", **QUIET)


@pytest.mark.parametrize("divergence", [str, make_custom_divergence], ids=["named", "custom"])
def test_finite_supports_are_exact(divergence):
    for case in FINITE["cases"]:
        result = solve_reference_problem("a_finite_support").regularize(
            divergence(case["divergence"]), lam=case["lam"]
        )
        actual = [
            result.beta.value,
            result.risk.value,
            result.divergence.value,
            *result.probabilities,
        ]
        expected = [
            case["beta"],
            case["expected_risk"],
            case["f_divergence"],
            *case["probabilities"],
        ]
        np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0, err_msg=str(case))
        assert result.risk.se == 0 and result.probabilities.dims == ("theta",)


@pytest.mark.parametrize("group", [name for name in REFERENCE_VALUES if name[0] in "bc"])
def test_continuous_reference_values(group):
    for case in REFERENCE_VALUES[group]["cases"]:
        for divergence in (case["divergence"], make_custom_divergence(case["divergence"])):
            if not case["exists"]:
                with pytest.raises(pg.NoSolutionError, match="relaxed=True") as caught:
                    solve_reference_problem(group).regularize(divergence, lam=case["lam"])
                critical = pickle.loads(pickle.dumps(caught.value)).lam_critical
                assert critical == pytest.approx(case["lam_critical"], rel=0.03)
            result = solve_reference_problem(group).regularize(
                divergence, lam=case["lam"], relaxed=not case["exists"]
            )
            expected = case.get("relaxed_solution", case)
            assert result.risk.value == pytest.approx(expected["expected_risk"], rel=0.03), case
            assert_close(result.risk, expected["expected_risk"])
            assert_close(result.beta, expected["beta"])
            assert_close(result.divergence, expected["f_divergence"])
            assert (result.atom is None) == case["exists"]
            if result.atom is not None:
                assert_close(result.atom.mass, expected["atom_mass_at_minimiser"])
                np.testing.assert_allclose(
                    result.atom.place.theta, REFERENCE_VALUES[group]["m"], atol=1e-6
                )


def solve_by_quadrature(name, lam, density, loss, minimizer, limits):
    """Return the grid and the solution's mass on it, with nodes densest at `minimizer`."""
    offsets = np.geomspace(1e-13, limits[1] - limits[0], 40_000)
    edges = np.unique(np.clip([*(minimizer - offsets), *(minimizer + offsets)], *limits))
    grid = (edges[1:] + edges[:-1]) / 2
    mass, excess = density(grid) * np.diff(edges), loss(grid) - loss(minimizer)
    ratio, pole = RATIOS[name]

    def compute_mass(log_gap):
        return mass * ratio((excess + np.exp(log_gap)) / lam - pole)

    return grid, compute_mass(
        optimize.brentq(lambda gap: compute_mass(gap).sum() - 1, -30 if pole else -60, 20)
    )


SHAPES = {
    "constrained": (pm.Gamma.dist(3, 1), stats.gamma(3).pdf, lambda t: (t - 1) ** 2, 1, (0, 40)),
    "kink": (pm.Normal.dist(), stats.norm.pdf, lambda t: abs(t - 1) + 2, 1, (-9, 9)),
    "boundary": (pm.Exponential.dist(1), stats.expon.pdf, lambda t: t + t**2, 0, (0, 40)),
    "two_minima": (
        pm.Normal.dist(),
        stats.norm.pdf,
        lambda t: (t - 3) ** 2 * ((t + 1) ** 2 + 0.02) / 4,
        3,
        (-9, 9),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_against_quadrature(shape):
    reference, density, loss, minimizer, limits = SHAPES[shape]
    initial = pg.regularize(make_model(reference, loss), "kl", **QUIET)
    for name in RATIOS:
        for lam in (0.2, 2):
            grid, mass = solve_by_quadrature(name, lam, density, loss, minimizer, limits)
            result = initial.regularize(name, lam=lam)
            assert result.risk.value == pytest.approx(mass @ loss(grid), rel=0.03, abs=0)
            assert abs(result.risk.value - mass @ loss(grid)) < 4 * result.risk.se + 1e-4
    grid, mass = solve_by_quadrature("reverse_kl", 0.2, density, loss, minimizer, limits)
    assert_mean(
        initial.regularize("reverse_kl", lam=0.2).sample(**QUIET).posterior.theta, mass @ grid
    )


def test_no_solution_in_one_dimension_where_the_reference_vanishes():
    # Under Gamma(3, 1), E[1/theta] = 1/2, so the critical λ of reverse KL is 2.
    initial = pg.regularize(
        make_model(pm.Gamma.dist(3, 1), lambda theta: theta), "reverse_kl", relaxed=True, **QUIET
    )
    assert_close(initial.lam_critical, 2)
    assert_mean(initial.sample(**QUIET).posterior.theta < 1e-6, 0.5)
    with pytest.raises(pg.GibbsError, match="atom"):
        _ = initial.model
    with pytest.raises(pg.ConvergenceError, match="too close"):
        initial.regularize("reverse_kl", lam=initial.lam_critical.value * 1.0001)


def test_a_spike_on_a_slab():
    result = pg.regularize(
        make_model(pm.Normal.dist(), lambda theta: (theta - 6) ** 2 / 2), "reverse_kl", **QUIET
    )
    result = pickle.loads(pickle.dumps(result))
    draws = result.sample(**QUIET).posterior.theta
    assert_mean((draws - 6) ** 2 / 2, 1.0)
    assert len(np.unique(draws)) > 0.95 * draws.size
    assert draws.equals(result.sample(**QUIET).posterior.theta)
    with pytest.raises(pg.GibbsError, match=r"\.sample\(\)"):
        _ = result.model


def test_a_risk_with_no_minimum():
    initial = pg.regularize(make_model(pm.Normal.dist(), lambda theta: theta), "kl", **QUIET)
    assert_close(initial.regularize("kl", lam=0.25).risk, -4)
    with pytest.raises(pg.NoSolutionError, match="unbounded"):
        initial.regularize("reverse_kl")


def test_a_model_is_sampled_correctly_and_is_not_rewritten():
    result = solve_reference_problem("b_normal_1d").regularize("reverse_kl", lam=1)
    model, beta = result.model, result.beta.value
    for theta in (-2.0, 0.3, 1.0):
        expected = stats.norm.logpdf(theta) - np.log(beta + (theta - 1) ** 2)
        assert compile_logp(model)({"theta": theta}) == pytest.approx(expected, abs=1e-6)
    assert_mean(pm.sample(model=model, **QUIET).posterior.theta, 0.5962972)
    for rewrite in (
        lambda: pg.renormalize(model, 2),
        lambda: pg.nest([make_gibbs_model(), model]),
        lambda: pg.combine([make_gibbs_model()], reference=model),
        lambda: pg.classify(model, loss="density_ratio"),
    ):
        with pytest.raises(pg.GibbsError, match="KL only"):
            rewrite()


def test_a_finite_model_has_the_exact_probabilities():
    result = solve_reference_problem("a_finite_support").regularize("chi_squared", lam=0.5)
    function = compile_logp(result.model)
    np.testing.assert_allclose(
        np.exp([function({"theta": k}) for k in range(5)]), result.probabilities
    )


def test_nesting_equals_adding_losses_for_kl_only():
    second = LOSS_TABLE[::-1].copy()
    for name, holds in [("kl", True), ("reverse_kl", False), ("hellinger", False)]:
        inner = pg.regularize(make_finite_model(), name).probabilities.values
        nested = pg.regularize(make_finite_model(second, inner), name).probabilities
        difference = np.abs(
            nested - pg.regularize(make_finite_model(LOSS_TABLE + second), name).probabilities
        ).max()
        assert difference < 1e-12 if holds else difference > 0.01


def test_kl_agrees_with_gibbs():
    result = pg.regularize(make_gibbs_model(), "kl", lam=2 / 3, **QUIET)
    assert pg.describe(result.model).lam == pytest.approx(2 / 3)
    assert_mean(result.sample(**QUIET).posterior.theta, 1.2)
    assert_close(result.beta, 2 / 3 * (pg.log_partition(result.model, **QUIET).value - 1))


def test_probabilities_have_a_dim_for_each_scalar():
    with pm.Model() as model:
        pg.Loss("fit", pm.Bernoulli("z", 0.5, shape=2).sum() + pm.DiscreteUniform("k", -1, 1))
    table = pg.regularize(model, "kl").probabilities
    assert table.dims == ("z[0]", "z[1]", "k")
    np.testing.assert_allclose(table.sum(["z[0]", "z[1]"]), special.softmax([1, 0, -1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.FDivergence(lambda x: abs(x - 1) / 2), "strictly convex"),
        (lambda: pg.FDivergence(lambda x: pt.log(x)), "strictly convex"),
        (lambda: pg.FDivergence(lambda x: x**2), r"f\(1\)"),
        (lambda: pg.regularize(make_gibbs_model(), "total_variation"), "reverse_kl"),
        (lambda: pg.regularize(make_gibbs_model(), "kl", lam=-1), "positive"),
        (
            lambda: pg.regularize(make_gibbs_model(reference=pm.Flat.dist()), "kl"),
            "proper reference",
        ),
        (
            lambda: pg.regularize(
                pg.combine([make_gibbs_model(), make_gibbs_model()], [1, -0.5]), "kl"
            ),
            "mixed",
        ),
        (lambda: solve_reference_problem("b_normal_1d").probabilities, "finite support"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(pg.GibbsError, match=message):
        call()


def test_a_weakly_identified_direction_still_determines_existence():
    hessian_diagonal = np.array([1, 1, 1e-8])
    model = make_model(
        pm.Normal.dist(shape=3), lambda theta: (hessian_diagonal * theta**2).sum() / 2
    )
    # E[1/L] is the integral of the Laplace transform of L.
    powers = np.geomspace(1e-8, 1e22, 20_000)
    transform = np.prod(1 + np.outer(powers, hessian_diagonal), axis=1) ** -0.5
    critical = 1 / np.trapezoid(transform * powers, np.log(powers))
    assert_close(pg.regularize(model, "reverse_kl", relaxed=True, **QUIET).lam_critical, critical)


def test_a_minimum_below_rounding_error_is_rejected():
    model = make_model(pm.Normal.dist(shape=3), lambda theta: (theta**2).sum() / 2 + 1e11)
    with pytest.raises(pg.ConvergenceError, match="large constant"):
        pg.regularize(model, "reverse_kl", **QUIET)


def test_a_concave_risk_and_a_minimum_at_infinity():
    assert_close(
        pg.regularize(make_model(pm.Normal.dist(), lambda t: -(t**2), lam=4), "kl", **QUIET).risk,
        -2,
    )
    result = pg.regularize(
        make_model(pm.Normal.dist(), lambda t: pt.softplus(-t)), "reverse_kl", **QUIET
    )
    assert_close(
        result.lam_critical, 1 / stats.norm.expect(lambda t: 1 / np.logaddexp(0, -t), lb=-12, ub=12)
    )


def test_no_model_for_a_reference_with_two_modes():
    model = make_model(
        pm.NormalMixture.dist([0.5, 0.5], [-6, 6], 0.5), lambda theta: (theta - 1) ** 2
    )
    with pytest.raises(pg.GibbsError, match="separate modes"):
        _ = pg.regularize(model, "jeffreys", lam=30, **QUIET).model


def test_a_cubic_f_matches_its_optimality_condition_and_pickles():
    cubic = pickle.loads(pickle.dumps(pg.FDivergence(lambda x: (x**3 - 1) / 6)))
    result = pg.regularize(make_finite_model(), cubic, lam=1)
    ratio = np.sqrt(2 * np.maximum(-result.beta.value - LOSS_TABLE, 0))
    np.testing.assert_allclose(result.probabilities, PRIOR * ratio, atol=1e-9)
