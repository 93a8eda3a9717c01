"""Each figure shows its result, on every backend."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.plots.conftest import MARKUP
from tests.plots.panels import get_figure_title, read_legend, read_panel

NAMES = ["intercept", "beta[a]", "beta[b]", "beta[c]", f"beta[{MARKUP}]"]
ROWS = {-row: name for row, name in enumerate(NAMES)}


def test_path(path, backend):
    collection, summary = pg.plot_path(path, backend=backend), path.summary.sortby("alpha")
    for name, log in {"risk": "x", "kl": "x", "log_partition": "x", "risk_variance": "xy"}.items():
        panel, values, errors = read_panel(collection, name), summary[name], summary[f"{name}_se"]
        assert panel.log == log
        for (mark,) in (panel.lines, panel.points):
            assert (mark.x, mark.y) == ([0.1, 1, 10, 100], values.values.tolist())
        vertices = np.reshape(panel.bands, (4, 2, 2))
        np.testing.assert_allclose(vertices[..., 1].T, [values - 2 * errors, values + 2 * errors])
    assert read_panel(collection, "risk").title == "Expected risk"


def test_a_log_axis_has_ticks_at_powers_of_ten(divergences):
    bokeh, plotly = (
        pg.plot_divergences(divergences, backend=backend).get_viz("plot", panel="risk")
        for backend in ("bokeh", "plotly")
    )
    assert bokeh.xaxis.ticker.ticks == [0.1, 1, 10, 100]
    assert next(plotly.select_xaxes()).tickvals == (0.1, 1, 10, 100)


def test_a_band_omits_infinite_errors_and_needs_positive_bounds_for_a_log_axis(path, backend):
    summary = path.summary.sortby("alpha")
    summary["risk_variance_se"] = summary["risk_variance"] * [np.inf, 1, 0.1, 0.1]
    panel = read_panel(
        pg.plot_path(replace(path, summary=summary), backend=backend), "risk_variance"
    )
    assert {x for x, _ in panel.bands[0]} == {1, 10, 100}
    assert panel.log == "x"


def test_calibration(calibration, backend):
    collection = pg.plot_calibration(calibration, backend=backend)
    panel, coverage = read_panel(collection, "coverage"), calibration.table()[calibration.alpha]
    assert panel.rows == ROWS
    assert panel.rules == [(0.95, True)]
    assert [(p.x, p.y) for p in panel.points] == [([coverage[n]], [y]) for y, n in ROWS.items()]
    held_out = read_panel(collection, "held_out")
    assert held_out.lines[0].y == calibration.held_out.values.tolist()
    assert held_out.rules == [(calibration.alpha, True)]
    assert held_out.log == "x"


def test_the_nominal_level_is_within_the_axis_range_at_low_coverage(calibration, backend):
    undercovering = replace(
        calibration,
        summary=calibration.summary.assign(coverage=0.5, coverage_se=0.05),
        held_out=None,
    )
    collection = pg.plot_calibration(undercovering, backend=backend)
    panel = read_panel(collection, "coverage")
    np.testing.assert_allclose([line.x for line in panel.lines], [[0.4, 0.6]] * 5)
    assert {line.color for line in panel.lines} == {"#ee6677"}
    assert panel.rules == [(0.95, True)] and panel.xlim is None
    if backend == "bokeh":  # Autoscaling uses only glyphs, and the line is an annotation.
        glyphs = collection.get_viz("plot", panel="coverage").renderers
        assert [0.95] in [list(glyph.data_source.data["x"]) for glyph in glyphs]


def test_equivalence(equivalence, backend):
    collection = pg.plot_equivalence(equivalence, backend=backend)
    panel = read_panel(collection, "mean")
    assert "different" in get_figure_title(collection)
    assert panel.rows == ROWS and read_panel(collection, "sd").rows == {}
    assert panel.rules == [(0, False)]
    np.testing.assert_allclose(panel.spans, [(-0.2, 0.2)])
    expected = equivalence.summary.xs("mean", level="statistic").droplevel("detail")
    assert {ROWS[line.y[0]]: line.x for line in panel.lines} == {
        name: expected.loc[name, ["lower", "upper"]].tolist() for name in NAMES
    }
    points = {ROWS[point.y[0]]: point for point in panel.points}
    assert [points[name].marker for name in NAMES[:3]] == ["cross", "circle", "triangle"]
    assert len({point.color for point in panel.points}) == 3


def test_the_worst_parameters_are_kept(equivalence):
    assert read_panel(pg.plot_equivalence(equivalence, max_parameters=1), "mean").rows == {
        0: "beta[b]"
    }


def test_divergences(divergences, backend):
    collection = pg.plot_divergences(divergences, backend=backend)
    risk, risks = read_panel(collection, "risk"), [result.risk.value for result in divergences]
    assert risk.log == "x"
    assert [line.y for line in risk.lines] == [risks[2::-1], risks[:2:-1]]
    assert [(point.x, point.y) for point in risk.points if point.marker == "x"] == [
        ([0.5], risks[-1:])
    ]
    legend = read_legend(collection)
    assert [legend["kl"], legend["reverse_kl"]] == [line.color for line in risk.lines]
    assert "no solution: relaxed limit" in legend
    first = read_panel(collection, "posterior of beta[a]")
    assert first.rows == {0: "kl, λ = 5", -1: "reverse_kl, λ = 5"}
    low, lower, median, upper, high = divergences[1].quantiles()["beta"].sel(term="a").values
    assert [line.x for line in first.lines[:2]] == [[low, high], [lower, upper]]
    assert first.points[0].x == [median]
    last = read_panel(collection, f"posterior of beta[{MARKUP}]")
    assert (last.title, last.rows) == (f"beta[{MARKUP}]", {})


def test_a_single_panel_has_a_legend(sandwich, backend):
    collection = pg.plot_calibration(sandwich, backend=backend)
    assert "target: width ratio 1" in read_legend(collection)


def test_quantiles_are_those_of_the_solution(divergences):
    """At λ = 0.5, KL gives N(2/3, 1/3). Allow 4 standard errors of 2,000 effective draws."""
    probs = [0.1, 0.5, 0.9]
    beta = divergences[2].quantiles(probs, draws=2000)["beta"]
    assert beta.dims == ("quantile", "term") and beta["quantile"].values.tolist() == probs
    expected = stats.norm(2 / 3, 3**-0.5).ppf(probs)
    np.testing.assert_allclose(beta.T, [expected] * 3, atol=0.09)
    with pytest.raises(pg.GibbsError, match="between 0 and 1"):
        divergences[2].quantiles(95)


def test_sites(aggregate, backend):
    collection = pg.federated.plot_sites(
        aggregate, var_names=["intercept", "beta"], backend=backend
    )
    rows = {0: "aggregate", -1: MARKUP, -2: "north"}
    # The fifth panel begins the second row of the grid.
    assert [read_panel(collection, name).rows for name in NAMES] == [rows, {}, {}, {}, rows]
    panel, moments = read_panel(collection, NAMES[-1]), aggregate.moments.sel(parameter=NAMES[-1])
    means = np.append(moments["mean"], moments["site_mean"])
    sds = np.append(moments["sd"], moments["site_sd"])
    bounds = np.column_stack([means - 2 * sds, means + 2 * sds])
    np.testing.assert_allclose([line.x for line in panel.lines], bounds)
    np.testing.assert_allclose(panel.spans, bounds[:1])
    assert panel.title == NAMES[-1]
