"""Behaviour common to all plots: ArviZ's keywords, legends, and agreement between backends."""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
from arviz_base.labels import MapLabeller, NoVarLabeller

import pymc_gibbs as pg
from tests.plots.conftest import MARKUP
from tests.plots.panels import get_figure_title, read_legend, read_panel

PLOTS = {
    "path": pg.plot_path,
    "calibration": pg.plot_calibration,
    "equivalence": pg.plot_equivalence,
    "divergences": pg.plot_divergences,
    "aggregate": pg.federated.plot_sites,
    "borrowing": pg.plot_borrowing,
    "certificate": pg.plot_certificate,
}
WITH_VARIABLES = [kind for kind in PLOTS if kind not in ("path", "certificate")]
WITH_LEGEND = ["borrowing", "calibration", "certificate", "divergences"]


@pytest.fixture
def plot(kind, request):
    result = request.getfixturevalue(kind)
    return lambda **keywords: PLOTS[kind](result, **keywords)


def read_panels(collection):
    return [read_panel(collection, name) for name in collection.viz["plot"]["panel"].values]


def collect_labels(collection):
    return {
        text for panel in read_panels(collection) for text in (panel.title, *panel.rows.values())
    }


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("other_backend", ["bokeh", "plotly"])
@pytest.mark.parametrize("kind", PLOTS)
def test_the_figure_matches_matplotlib(plot, other_backend, tmp_path):
    actual, reference = plot(backend=other_backend), plot(backend="matplotlib")
    assert get_figure_title(actual) == get_figure_title(reference)
    assert list(read_legend(actual).items()) == list(read_legend(reference).items())
    for panel, expected in zip(read_panels(actual), read_panels(reference), strict=True):
        np.testing.assert_allclose(panel.spans, expected.spans)
        assert replace(panel, spans=[]) == replace(expected, spans=[])
    actual.savefig(tmp_path / "figure.html")


@pytest.mark.parametrize("kind", PLOTS)
def test_signature(kind):
    _, *keywords, var_keyword = inspect.signature(PLOTS[kind]).parameters.values()
    names = [keyword.name for keyword in keywords]
    assert {keyword.kind for keyword in keywords} == {inspect.Parameter.KEYWORD_ONLY}
    assert names[-5:] == ["plot_collection", "backend", "labeller", "aes_by_visuals", "visuals"]
    assert (names[:2] == ["var_names", "filter_vars"]) == (kind in WITH_VARIABLES)
    assert var_keyword.name == "pc_kwargs"


@pytest.mark.parametrize("function", [*PLOTS.values(), pg.plot_fit])
def test_the_docstring_lists_every_parameter_and_related_functions(function):
    docstring = inspect.getdoc(function)
    parameters = docstring.split("Parameters\n----------\n")[1].split("\n\n")[0]
    documented = re.findall(r"^\**(\w+)", parameters, re.MULTILINE)
    assert documented == list(inspect.signature(function).parameters)
    assert re.search(r"See Also\n-{8}\n([\w.]+ : .+\n)+\n", docstring)


@pytest.mark.parametrize("kind", WITH_LEGEND)
def test_the_legend_follows_the_visuals(plot, backend):
    collection = plot(backend=backend, visuals={"line": {"color": "#030303"}})
    legend = read_legend(collection)
    assert len(legend) >= 3
    assert not any(":" in panel.xlabel for panel in read_panels(collection))
    # A second plot on the collection adds no duplicate entries.
    assert read_legend(plot(plot_collection=collection)) == legend

    without_lines = read_legend(plot(backend=backend, visuals={"line": False}))
    assert list(without_lines) == [label for label, color in legend.items() if color != "#030303"]
    assert read_legend(plot(backend=backend, visuals={"legend": False})) == {}


@pytest.mark.parametrize("kind", PLOTS)
def test_a_labeller_gives_plain_text(plot, backend):
    names = {"beta": MARKUP} | dict.fromkeys(["kl", "nest=0"], f"{MARKUP}[a]")
    collection = plot(backend=backend, labeller=MapLabeller(names))
    assert f"{MARKUP}[a]" in collect_labels(collection)
    if backend == "matplotlib":
        collection.get_viz("figure").canvas.draw()  # Parsed as mathtext, the label would fail here.


@pytest.mark.parametrize("kind", ["calibration"])
def test_a_labeller_may_drop_the_variable(plot):
    assert "b" in collect_labels(plot(labeller=NoVarLabeller()))


@pytest.mark.parametrize("kind", PLOTS)
def test_visuals_and_aesthetics(plot, backend):
    collection = plot(
        backend=backend,
        visuals={"title": False, "figure_title": {"text": "Custom"}},
        aes={"color": ["panel"]},
        color=["#010101", "#020202"],
        aes_by_visuals={"point": ["color"]},
    )
    first = read_panels(collection)[0]
    assert {panel.title for panel in read_panels(collection)} == {""}
    assert first.points[0].color == "#010101" != first.lines[0].color
    assert get_figure_title(collection) == "Custom"

    restyled = {"point": {"color": "#030303"}, "figure_title": False}
    assert plot(plot_collection=collection, visuals=restyled) is collection
    assert "#030303" in {point.color for point in read_panels(collection)[0].points}


@pytest.mark.filterwarnings("ignore:Assuming dpi=100")
@pytest.mark.parametrize("kind", ["divergences"])
def test_an_explicit_figsize_is_kept(plot, backend):
    collection = plot(backend=backend, figure_kwargs={"figsize": (12, 3)})
    figure, plots = collection.get_viz("figure"), collection.viz["plot"].values
    width = {
        "matplotlib": lambda: 100 * figure.get_figwidth(),
        "bokeh": lambda: sum(subplot.width for subplot in plots),
        "plotly": lambda: figure.layout.width,
    }
    assert width[backend]() == 1200


@pytest.mark.parametrize("kind", WITH_VARIABLES)
def test_var_names_select_the_parameters(plot):
    labels = collect_labels(plot(var_names=["beta", "~beta[a]"]))
    assert "beta[b]" in labels and not {"beta[a]", "intercept"} & labels
    with pytest.raises(pg.GibbsError, match=r"'gamma'. Choose among .*'beta'"):
        plot(var_names="gamma")


@pytest.mark.parametrize("kind", ["calibration"])
@pytest.mark.parametrize(
    ("var_names", "filter_vars", "first", "count"),
    [
        (["beta", "intercept"], None, "beta[a]", 5),
        ("~beta", None, "intercept", 1),
        (["cep", "absent"], "like", "intercept", 1),
        ("~cep", "like", "beta[a]", 4),
        ("^b.*a$", "regex", "beta[a]", 4),
    ],
)
def test_filter_vars(plot, var_names, filter_vars, first, count):
    rows = read_panel(plot(var_names=var_names, filter_vars=filter_vars), "coverage").rows
    assert (rows[0], len(rows)) == (first, count)


@pytest.mark.parametrize("kind", ["calibration"])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"var_names": "b.ta", "filter_vars": "like"}, "nothing to plot"),
        ({"var_names": []}, "nothing to plot"),
        ({"filter_vars": "glob"}, "filter_vars must be"),
        ({"visuals": {"typo": False}}, "no visual 'typo'"),
        ({"backend": "numba"}, "backend must be"),
    ],
)
def test_invalid_keywords_are_rejected(plot, keywords, message):
    with pytest.raises(pg.GibbsError, match=message):
        plot(**keywords)


@pytest.mark.parametrize("function", PLOTS.values())
def test_other_objects_are_rejected(function):
    with pytest.raises(pg.GibbsError, match=function.__name__):
        function([1])
