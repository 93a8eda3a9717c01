"""Extract the contents of a panel from each backend's native objects into a common format."""

import re
from dataclasses import dataclass
from html import unescape
from itertools import pairwise

import numpy as np
from bokeh import models
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.colors import to_hex
from matplotlib.markers import MarkerStyle

MARKERS = {"o": "circle", "+": "cross", "^": "triangle", "x": "x"}


@dataclass
class Mark:
    x: list
    y: list
    color: str
    marker: str | None = None
    diameter: float | None = None


@dataclass
class Panel:
    """The contents of a subplot. A label that the backend would parse as markup is None."""

    title: str | None
    xlabel: str | None
    log: str  # the logarithmic axes, such as "xy"
    xlim: tuple | None  # None if autoscaled
    ylim: tuple | None
    rows: dict  # the visible y tick labels, by position
    lines: list
    points: list
    bands: list  # each a sorted list of vertices
    rules: list  # the x coordinate of each vertical line, and whether it is dashed
    spans: list


def read_panel(collection, panel):
    readers = {"matplotlib": _read_matplotlib, "bokeh": _read_bokeh, "plotly": _read_plotly}
    return readers[collection.backend](collection.get_viz("plot", panel=panel))


def get_figure_title(collection):
    title = collection.get_viz("figure_title")
    return title.get_text() if collection.backend == "matplotlib" else title.text


def read_legend(collection):
    """Return the color of each legend entry by its label, in display order."""
    if "legend" not in collection.viz:
        return {}
    legend = collection.get_viz("legend")
    if collection.backend == "matplotlib":
        labels = [text.get_text().replace(r"\$", "$") for text in legend.get_texts()]
        colors = [
            handle.get_facecolor()[0] if isinstance(handle, PathCollection) else handle.get_color()
            for handle in legend.legend_handles
        ]
    elif collection.backend == "bokeh":
        assert legend in collection.get_viz("figure").references()
        labels = [item.label.value for item in legend.items]
        colors = [item.renderers[0].glyph.line_color for item in legend.items]
    else:
        figure = collection.get_viz("figure")
        entries = [entry for entry in (*figure.data, *figure.layout.shapes) if entry.showlegend]
        entries.sort(key=lambda entry: entry.legendrank)
        labels = [unescape(entry.name) for entry in entries]
        colors = [entry.line.color or entry.marker.color for entry in entries]
    assert len(set(labels)) == len(labels)
    return dict(zip(labels, map(to_hex, colors), strict=True))


def _make_mark(x, y, color, *rest):
    return Mark(np.asarray(x, float).tolist(), np.asarray(y, float).tolist(), to_hex(color), *rest)


def _sort_vertices(x, low, high):
    return sorted({*zip(x, low), *zip(x, high)})


def _read_matplotlib(axes):
    def decode_label(text):
        return None if len(re.findall(r"(?<!\\)\$", text)) > 1 else text.replace(r"\$", "$")

    def identify_marker(scatter):
        for symbol, name in MARKERS.items():
            style = MarkerStyle(symbol)
            path = style.get_path().transformed(style.get_transform())
            if np.array_equal(path.vertices, scatter.get_paths()[0].vertices):
                return name

    lines = [line for line in axes.lines if line.get_transform() is axes.transData]
    scatters = [
        c for c in axes.collections if isinstance(c, PathCollection) and len(c.get_offsets())
    ]
    bands = [c for c in axes.collections if isinstance(c, PolyCollection)]
    has_row_labels = type(axes.yaxis.get_major_locator()).__name__ == "FixedLocator"
    ticks = axes.get_yticklabels() if has_row_labels else []
    return Panel(
        decode_label(axes.get_title()),
        decode_label(axes.get_xlabel()),
        "x" * (axes.get_xscale() == "log") + "y" * (axes.get_yscale() == "log"),
        None if axes.get_autoscalex_on() else axes.get_xlim(),
        None if axes.get_autoscaley_on() else axes.get_ylim(),
        {tick.get_position()[1]: decode_label(tick.get_text()) for tick in ticks},
        [_make_mark(*line.get_data(), line.get_color()) for line in lines],
        [
            _make_mark(
                *c.get_offsets().T,
                c.get_facecolor()[0],
                identify_marker(c),
                c.get_sizes()[0] ** 0.5,
            )
            for c in scatters
        ],
        [sorted({tuple(v) for path in c.get_paths() for v in path.vertices}) for c in bands],
        [(r.get_xdata()[0], r.get_linestyle() == "--") for r in axes.lines if r not in lines],
        [(span.get_x(), span.get_x() + span.get_width()) for span in axes.patches],
    )


def _read_bokeh(plot):
    def decode_label(text):
        if isinstance(text, models.PlainText):
            return text.text
        return None if re.search(r"\$\$|\\[(\[]", text or "") else text or ""

    def find_glyphs(kind):
        glyphs = [
            (r.glyph, r.data_source.data) for r in plot.renderers if isinstance(r.glyph, kind)
        ]
        return [(glyph, data) for glyph, data in glyphs if kind is models.VArea or len(data["x"])]

    def is_log(scale, axis):
        return isinstance(scale, models.LogScale) and isinstance(
            axis.formatter, models.LogTickFormatter
        )

    def get_limits(axis_range):
        return None if np.isnan(axis_range.start) else (axis_range.start, axis_range.end)

    (x,), (y,) = plot.xaxis, plot.yaxis
    has_row_labels = y.major_label_overrides and y.major_label_text_font_size != "0pt"
    return Panel(
        decode_label(plot.title.text),
        decode_label(x.axis_label),
        "x" * is_log(plot.x_scale, x) + "y" * is_log(plot.y_scale, y),
        get_limits(plot.x_range),
        get_limits(plot.y_range),
        {tick: decode_label(y.major_label_overrides[tick]) for tick in y.ticker.ticks}
        if has_row_labels
        else {},
        [_make_mark(d["x"], d["y"], g.line_color) for g, d in find_glyphs(models.Line)],
        [
            _make_mark(d["x"], d["y"], g.fill_color, g.marker, g.size)
            for g, d in find_glyphs(models.Scatter)
        ],
        [_sort_vertices(d["x"], d["y1"], d["y2"]) for _, d in find_glyphs(models.VArea)],
        [(r.location, bool(r.line_dash)) for r in plot.center if isinstance(r, models.Span)],
        [(b.left, b.right) for b in plot.center if isinstance(b, models.BoxAnnotation)],
    )


def _read_plotly(plot):
    """Read a plotly subplot. The default marker is a circle of diameter 6."""

    def decode_label(text):
        return None if re.search(r"[<$]|&quot;", text or "") else unescape(text or "")

    def get_symbol(marker):
        return (marker.symbol or "circle").partition("-")[0]

    (x,), (y,) = plot.select_xaxes(), plot.select_yaxes()
    traces = list(plot.select_traces())
    titles = [a.text for a in plot.layout.annotations if a.xref == f"{y.anchor} domain"]
    shapes = [shape for shape in plot.layout.shapes if shape.xref == y.anchor]
    has_row_labels = y.ticktext is not None and y.showticklabels is not False
    return Panel(
        decode_label("".join(titles)),
        decode_label(x.title.text),
        "x" * (x.type == "log") + "y" * (y.type == "log"),
        x.range,
        y.range,
        dict(zip(y.tickvals, map(decode_label, y.ticktext))) if has_row_labels else {},
        [
            _make_mark(t.x, t.y, t.line.color)
            for t in traces
            if "lines" in t.mode and t.line.width != 0
        ],
        [
            _make_mark(t.x, t.y, t.marker.color, get_symbol(t.marker), t.marker.size or 6)
            for t in traces
            if t.mode == "markers" and len(t.x)
        ],
        [_sort_vertices(t.x, lower_trace.y, t.y) for lower_trace, t in pairwise(traces) if t.fill],
        [(shape.x0, shape.line.dash == "dash") for shape in shapes if shape.type == "line"],
        [(shape.x0, shape.x1) for shape in shapes if shape.type == "rect"],
    )
