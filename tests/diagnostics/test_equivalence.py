import pickle

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_gibbs as pg
from tests import simulated_runs
from tests.simulated_runs import make_correlation_transform, make_run, simulate_chains
from tests.support import SEED


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


def compare_arrays(a, b, **options):
    return pg.equivalence(make_run(x=a), make_run(x=b), **options)


def get_different_statistics(result):
    return set(result.summary.query("verdict == 'different'").index.get_level_values("statistic"))


@pytest.mark.parametrize("case", simulated_runs.TARGETED)
def test_error_rates(case):
    counts = simulated_runs.count_verdicts(
        3, *simulated_runs.TARGETED[case][1:], repeats=20, seed=SEED
    )
    expected, opposite = ("equivalent", "different")[:: 1 if case.startswith("same") else -1]
    assert counts[expected] >= 19
    assert counts[opposite] == 0


@pytest.mark.parametrize("case", simulated_runs.OTHER_SHAPES)
def test_skewed_heavy_tailed_and_discrete_draws(case):
    counts = simulated_runs.count_verdicts(
        1, *simulated_runs.OTHER_SHAPES[case][1:], repeats=8, seed=SEED
    )
    expected, opposite = ("equivalent", "different")[:: 1 if case.startswith("same") else -1]
    assert counts[expected] >= 6
    assert counts[opposite] == 0


def test_differences_and_errors_match_normal_theory(rng):
    a, b = rng.normal(size=(2, 4, 10_000, 2))
    summary = (
        compare_arrays(1.1 * make_correlation_transform(0.3)(a) + 0.15, b)
        .summary.loc["x[0]"]
        .droplevel("detail")
    )
    expected = {
        "mean": (0.15 / np.sqrt(1.105), 1),
        "sd": (np.log(1.1), np.sqrt(0.5)),
        "lower_tail": (-0.014, 2.11),
        "upper_tail": (0.3, 2.11),
        "correlation": (np.arctanh(0.3), 1),
    }
    for statistic, (difference, asymptotic_sd) in expected.items():
        se = asymptotic_sd * np.sqrt(2 / 40_000)
        assert summary.loc[statistic, "difference"] == pytest.approx(difference, abs=4 * se)
        assert summary.loc[statistic, "se"] == pytest.approx(se, rel=0.1)
    assert summary["margin"].tolist() == [0.2, 0.2, 0.4, 0.4, 0.2]


def test_errors_count_effective_draws(rng):
    se = compare_arrays(simulate_chains(rng, 1), simulate_chains(rng, 1)).summary["se"].iloc[0]
    assert se == pytest.approx(np.sqrt(2 / simulated_runs.ESS), rel=0.15)


@pytest.mark.parametrize(("scale", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e9)])
def test_units_do_not_matter(rng, scale, offset):
    a, b = simulate_chains(rng, 2), simulate_chains(rng, 2)
    original, rescaled = (
        compare_arrays(a, b),
        compare_arrays(scale * a + offset, scale * b + offset),
    )
    np.testing.assert_allclose(rescaled.summary["upper"], original.summary["upper"], atol=1e-5)


def test_tolerance_sets_the_margin(rng):
    a, b = simulate_chains(rng, 1), simulate_chains(rng, 1) + 0.4
    verdicts = [compare_arrays(a, b, tolerance=t).verdict for t in (0.2, 0.4, 0.6)]
    assert verdicts == ["different", "inconclusive", "equivalent"]
    with pytest.raises(pg.GibbsError, match="tolerance"):
        compare_arrays(a, b, tolerance=0)


def test_equal_moments_with_other_tails_are_different(rng):
    result = compare_arrays(rng.exponential(size=(4, 2000)) - 1, rng.normal(size=(4, 2000)))
    assert get_different_statistics(result) == {"lower_tail"}


def test_equal_moments_with_other_categories_are_different(rng):
    a = rng.choice(5, (4, 2000), p=[0.2, 0.2, 0.2, 0.2, 0.2])
    b = rng.choice(5, (4, 2000), p=[0.23, 0.08, 0.38, 0.08, 0.23])
    assert get_different_statistics(compare_arrays(a, b)) == {"level"}


def test_heavy_tails_hide_neither_a_shift_nor_a_distant_mode(rng):
    a, b = rng.standard_cauchy((2, 4, 1000))
    assert "mean" in get_different_statistics(compare_arrays(a + 1, b))
    assert compare_arrays(a, rng.normal(size=a.shape)).verdict == "different"
    a, b = rng.normal(size=(2, 4, 2000))
    rare = rng.random(a.shape) < 0.01
    assert get_different_statistics(compare_arrays(a + 100 * rare, b + 1000 * rare)) == {"sd"}


def test_transforms_and_constants_do_not_block_the_verdict(rng):
    def simulate_run():
        x, simplex = simulate_chains(rng, 1), rng.dirichlet([5, 5], (4, 1500))
        total = (0.1 + x) - x + 8
        return make_run(x=x, exp=np.exp(x / 2), minus=-x, simplex=simplex, total=total, c=0 * x)

    assert pg.equivalence(simulate_run(), simulate_run()).verdict == "equivalent"


def test_a_constant_is_different_from_anything_else(rng):
    x, y = rng.normal(size=(2, 4, 1000))
    for other in (0 * y + 0.3, rng.normal(0.1, 1, y.shape)):
        result = pg.equivalence(make_run(x=x, c=0 * x + 0.1), make_run(x=y, c=other))
        assert result.verdict == "different"


def test_an_event_too_rare_to_be_drawn_is_not_a_difference(rng):
    x, y = rng.normal(size=(2, 4, 1000))
    result = pg.equivalence(make_run(x=x, z=x > 9), make_run(x=y, z=y > np.sort(y.ravel())[-4]))
    assert result.verdict == "inconclusive"


def test_runs_may_have_any_chains_and_lengths(rng):
    assert (
        compare_arrays(rng.normal(size=(1, 3001)), rng.normal(size=(6, 700))).verdict
        == "equivalent"
    )
    padded = rng.normal(size=(4, 1000))
    padded[0, 900:] = np.nan
    assert compare_arrays(padded, rng.normal(size=(4, 1000))).verdict == "equivalent"


@pytest.mark.parametrize(
    ("degrade", "reason"),
    [
        (lambda x: x[:, :3], "too short"),
        (lambda x: x[:, :14], "ESS"),
        (lambda x: x[:1, :200] + 0.15, "more draws"),
        (lambda x: x + np.arange(4)[:, None], "not converged"),
        (lambda x: x + np.array([[0.25], [-0.25], [0], [0]]), "not converged"),
        (lambda x: x[:1] + np.linspace(-2, 2, 1000), "not converged"),
        (lambda x: 0 * x, "never moved"),
        (lambda x: np.where(x > 3, np.nan, x), "NaN or infinite"),
        (lambda x: np.where(x > 3, np.inf, x), "NaN or infinite"),
    ],
)
def test_an_unreliable_run_is_inconclusive_with_a_reason(degrade, reason):
    # The draws are fixed, since a short run can also be rightly found equivalent.
    good, degraded = np.random.default_rng(1).normal(size=(2, 4, 1000))
    for result in (
        compare_arrays(good, degrade(degraded)),
        compare_arrays(degrade(degraded), good),
    ):
        assert result.verdict == "inconclusive"
        assert reason in result.reason
        assert reason in repr(result)


def test_divergences_make_a_run_inconclusive(rng):
    a, b = make_run(x=simulate_chains(rng, 1)), make_run(x=simulate_chains(rng, 1))
    b["sample_stats"] = xr.Dataset({"diverging": (("chain", "draw"), rng.random((4, 1500)) < 0.05)})
    assert "run b are divergent" in pg.equivalence(a, b).reason


def make_labelled_run(values, labels, dim="k"):
    posterior = xr.Dataset({"x": (("chain", "draw", dim), values)}, {dim: list(labels)})
    return xr.DataTree.from_dict({"posterior": posterior})


def test_elements_are_matched_by_label(rng):
    a, b = rng.normal([0, 5, 10], size=(2, 4, 1000, 3))
    run = make_labelled_run(a, "uvw")
    for other in (
        make_labelled_run(b[..., [2, 0, 1]], "wuv"),
        make_labelled_run(b[..., ::-1], "wvu", "j"),
    ):
        assert pg.equivalence(run, other).verdict == "equivalent"
    assert pg.equivalence(run, make_run(x=b)).verdict == "equivalent"
    assert pg.equivalence(run, make_labelled_run(b, "wuv")).verdict == "different"
    with pytest.raises(pg.GibbsError, match="dim 'k' of 'x'"):
        pg.equivalence(run, make_labelled_run(b, "uvz"))
    with pytest.raises(pg.GibbsError, match=r"'x' has shape \(3,\) in run a and \(2,\)"):
        pg.equivalence(run, make_labelled_run(b[..., :2], "uv"))


def test_axes_are_matched_by_name(rng):
    a, b = (make_run(x=x) for x in rng.normal([[0, 1], [2, 3]], size=(2, 4, 1000, 2, 2)))
    assert pg.equivalence(a, b["posterior"].to_dataset().transpose()).verdict == "equivalent"


def test_choosing_variables(rng):
    x = rng.normal(size=(6, 4, 1000))
    a, b = make_run(u=x[0], v=x[1], only_a=x[2]), make_run(u=x[3], v=x[4] + 1, only_b=x[5])
    result = pg.equivalence(a, b)
    assert (result.verdict, result.skipped, result.kl) == ("different", ("only_a", "only_b"), None)
    assert "only_b" in repr(result)
    for var_names in ("u", ["u"], "~v", ["u", "v", "~v"]):
        assert pg.equivalence(a, b, var_names=var_names).verdict == "equivalent"
    for var_names in ("only_a", "typo", "~typo"):
        with pytest.raises(pg.GibbsError, match="var_names has"):
            pg.equivalence(a, b, var_names=var_names)
    with pytest.raises(pg.GibbsError, match="share no variable"):
        pg.equivalence(a, make_run(other=x[0]))
    with pytest.raises(pg.GibbsError, match="Run b has no posterior"):
        pg.equivalence(a, xr.DataTree())


def test_one_pair_among_thousands_is_found(rng):
    a, b = rng.normal(size=(2, 4, 500, 100))
    result = compare_arrays(make_correlation_transform(0.5)(a)[..., ::-1], b)
    assert result.worst(1).index[0] == ("x[98]", "correlation", "x[99]")
    assert len(result.summary) <= 4 * 100 + 300


def test_small_variables_keep_their_correlations_beside_a_large_one(rng, monkeypatch):
    monkeypatch.setattr("pymc_gibbs.diagnostics.equivalence.MAX_CORRELATED", 6)
    a, b = rng.normal(size=(2, 4, 500, 22))
    a = make_correlation_transform(0.5)(a)
    result = pg.equivalence(*(make_run(large=x[..., 2:], small=x[..., :2]) for x in (a, b)))
    assert get_different_statistics(result) == {"correlation"}
    assert "6 of the 22 elements" in repr(result)


def test_the_result_pickles_and_escapes_labels(rng):
    a, b = rng.normal(size=(2, 4, 500, 1))
    result = pg.equivalence(
        make_labelled_run(a, ["<script>"]), make_labelled_run(b + 1, ["<script>"])
    )
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert "<script>" not in result._repr_html_()
    assert "x[&lt;script&gt;]" in result._repr_html_()


def test_models_add_the_divergence_of_a_from_b(rng):
    def make_normal_model(mu, sigma):
        with pm.Model() as model:
            pm.Normal("x", mu, sigma)
        return model

    a, b = rng.normal(size=(2, 4, 1000))
    kl = compare_arrays(a, 1 + 2 * b, models=(make_normal_model(0, 1), make_normal_model(1, 2))).kl
    assert kl.se < 0.03
    assert kl.value == pytest.approx(np.log(2) + 2 / 8 - 1 / 2, abs=4 * kl.se)
    with pytest.raises(pg.GibbsError, match="pair"):
        compare_arrays(a, b, models=make_normal_model(0, 1))
