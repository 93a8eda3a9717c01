"""Adapters for the gaps and differences in ArviZ's backends, so that a figure matches on each."""

from collections.abc import Mapping
from html import escape
from importlib import import_module
from math import ceil
from typing import Any, ClassVar

from arviz_plots import PlotCollection

PIXELS_PER_INCH = 100
# Estimates for sizing labels before they are rendered.
PIXELS_PER_CHARACTER = 6
LEGEND_SYMBOL_PIXELS, LEGEND_ROW_PIXELS = 70, 26
# ArviZ's style aliases, which each backend resolves to its native names.
DASHED = "C1"
CIRCLE, PLUS, TRIANGLE, CROSS = "C0", "C1", "C2", "C3"


class Backend:
    """Adapter for an ArviZ backend. The base class serves "none", which only records the calls.

    Attributes
    ----------
    api : module
        ArviZ's drawing functions, such as ``line`` and ``yticks``.
    styles : dict
        Default keywords by drawing function, which reproduce matplotlib's appearance. They use
        the library's native names where possible, so that ArviZ's names also override them.
    """

    styles: ClassVar[dict[str, dict[str, Any]]] = {}

    def __init__(self, name: str) -> None:
        self.api = import_module(f"arviz_plots.backend.{name}")

    def get_figure_kwargs(self, inches: tuple[float, float]) -> dict[str, Any]:
        """Return the ``figure_kwargs`` for a figure whose width and height are `inches`."""
        return {"figsize": [round(PIXELS_PER_INCH * x) for x in inches], "figsize_units": "dots"}

    def configure_figure(self, figure: Any) -> None:
        """Set the layout defaults of a new figure."""

    def draw_artist(self, primitive: str, target: Any, *args: Any, **style: Any) -> Any:
        """Call ArviZ's drawing function named `primitive` on `target`, and return the artist."""
        return getattr(self.api, primitive)(*args, target, **style)

    def escape_text(self, text: str) -> Any:
        """Escape `text`, so that the backend does not parse it as markup."""
        return text

    def convert_marker_size(self, area: float) -> float:
        """Convert a marker's `area` in square points to the backend's unit."""
        return area

    def set_log_scale(self, target: Any, axis: str, ticks: list[float]) -> None:
        """Make the "x" or "y" axis logarithmic. `ticks` replace default ticks that overlap."""
        getattr(self.api, f"{axis}scale")(target, "log")

    def set_limits(self, target: Any, axis: str, lower: float, upper: float) -> None:
        """Set the range of the linear "x" or "y" axis."""
        getattr(self.api, f"{axis}lim")((lower, upper), target)

    def add_left_margin(self, target: Any, pixels: int) -> None:
        """Widen the figure by `pixels`, for tick labels to the left of `target`."""

    def get_legend_style(self, label: str, index: int, is_first: bool) -> dict[str, Any]:
        """Return the drawing keywords that assign an artist to the legend entry at `index`."""
        return {}

    def add_legend(
        self, collection: PlotCollection, artists: Mapping[str, Any], **style: Any
    ) -> Any:
        """Add a legend below the panels from a mapping of label to artist, and return it.

        ArviZ's legends require an aesthetic mapped to a dimension, and have only line symbols.
        """
        return {"labels": list(artists), **style}


class Matplotlib(Backend):
    """Adapter for matplotlib, whose constrained layout sizes the margins."""

    def get_figure_kwargs(self, inches: tuple[float, float]) -> dict[str, Any]:
        return {"figsize": inches, "layout": "constrained"}

    def escape_text(self, text: str) -> str:
        return text.replace("$", r"\$")

    def add_legend(
        self, collection: PlotCollection, artists: Mapping[str, Any], **style: Any
    ) -> Any:
        figure = _get_targets(collection)[0].figure  # A SubFigure, if the panels are in one.
        width = PIXELS_PER_INCH * figure.bbox.width / figure.dpi
        column_count = _count_legend_columns(list(artists), width)
        defaults = {"loc": "outside lower center", "ncols": column_count, "frameon": False}
        labels = [self.escape_text(label) for label in artists]
        return figure.legend(list(artists.values()), labels, **defaults | style)


class Bokeh(Backend):
    """Adapter for bokeh, where ArviZ ignores log scales and takes marker sizes as diameters."""

    styles: ClassVar = {
        "line": {"line_width": 2},
        "vline": {"line_width": 2},
        "scatter": {"line_width": 1.5, "size": 36},
        "vspan": {"line_alpha": 0, "level": "underlay"},
        "title": {"align": "center", "text_font_style": "normal", "text_font_size": "15px"},
        "xlabel": {"text_font_style": "normal"},
        "figure_title": {"align": "center", "styles": {"font_size": "16px"}},
    }

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.models = import_module("bokeh.models")  # bokeh is an optional dependency.

    def draw_artist(self, primitive: str, target: Any, *args: Any, **style: Any) -> Any:
        if primitive == "vline":  # Autoscaling ignores ArviZ's annotation, so add a hidden glyph.
            target.vspan(x=list(args), line_alpha=0)
        return super().draw_artist(primitive, target, *args, **style)

    def escape_text(self, text: str) -> Any:
        return self.models.PlainText(text)

    def convert_marker_size(self, area: float) -> float:
        return area**0.5

    def set_log_scale(self, target: Any, axis: str, ticks: list[float]) -> None:
        setattr(target, f"{axis}_scale", self.models.LogScale())
        axis_model = getattr(target, f"{axis}axis")
        axis_model.ticker, axis_model.formatter = ticks, self.models.LogTickFormatter()

    def set_limits(self, target: Any, axis: str, lower: float, upper: float) -> None:
        if axis == "x":  # ArviZ's xlim replaces the range, which unlinks panels that share it.
            target.x_range.update(start=lower, end=upper)
        else:
            super().set_limits(target, axis, lower, upper)

    def add_left_margin(self, target: Any, pixels: int) -> None:
        target.width += pixels

    def add_legend(
        self, collection: PlotCollection, artists: Mapping[str, Any], **style: Any
    ) -> Any:
        # A bokeh legend belongs to one plot, so an empty plot below the grid holds it.
        models, targets = self.models, _get_targets(collection)
        column_count = collection.viz["col_index"].max() + 1 if "col_index" in collection.viz else 1
        width = sum(target.width for target in targets[: int(column_count)])
        legend_columns = _count_legend_columns(list(artists), width)
        legend_pixels = LEGEND_ROW_PIXELS * ceil(len(artists) / legend_columns) + 10
        plot = models.Plot(
            width=width,
            height=legend_pixels,
            min_border=0,
            toolbar_location=None,
            outline_line_alpha=0,
        )
        items = [
            models.LegendItem(label=label, renderers=[self._add_legend_symbol(plot, artist)])
            for label, artist in artists.items()
        ]
        defaults = {"location": "center", "ncols": legend_columns, "border_line_alpha": 0}
        spacing = {"padding": 0, "margin": 0, "spacing": 12, "glyph_height": 12, "label_height": 12}
        legend = models.Legend(items=items, **defaults | spacing | style)
        plot.add_layout(legend)
        figure = collection.get_viz("figure") if "figure" in collection.viz else None
        collection.viz["figure"] = models.Column(children=[figure or targets[0], plot])
        return legend

    def _add_legend_symbol(self, plot: Any, artist: Any) -> Any:
        """Add a glyph with the style of `artist` and no data to `plot`. Return its renderer."""
        if isinstance(artist, self.models.Span):
            names = ("line_color", "line_alpha", "line_width", "line_dash")
            glyph = self.models.Line(**{name: getattr(artist, name) for name in names})
            columns = ["x", "y"]
        else:
            glyph, columns = artist.glyph, list(artist.data_source.data)
        source = self.models.ColumnDataSource({name: [float("nan")] for name in columns})
        return plot.add_glyph(source, glyph)


class Plotly(Backend):
    """Adapter for plotly, where ArviZ ignores log scales."""

    styles: ClassVar = {
        "vline": {"exclude_empty_subplots": False},
        "scatter": {"width": 1.5},
        "vspan": {"layer": "below"},
        "title": {"font": {"size": 15}},
    }

    def configure_figure(self, figure: Any) -> None:
        # The default margins total 180 pixels vertically, which is too much for a short figure.
        figure.update_layout(margin={"l": 50, "r": 20, "t": 70, "b": 50})
        for update_axes in (figure.update_xaxes, figure.update_yaxes):
            update_axes(zeroline=False, ticks="outside")

    def draw_artist(self, primitive: str, target: Any, *args: Any, **style: Any) -> Any:
        if style.get("marker") in (PLUS, CROSS):  # The filled symbols resemble circles when small.
            style["marker"] = "cross-thin" if style["marker"] == PLUS else "x-thin"
        artist = super().draw_artist(primitive, target, *args, **style)
        if primitive == "line":  # Autoscaling pads the range only for traces with markers.
            target.figure.data[-1].update(mode="lines+markers", marker={"opacity": 0})
        return artist

    def escape_text(self, text: str) -> str:
        # Plotly decodes numeric entities, but not &quot;.
        return escape(text, quote=False).replace("$", "&#36;")

    def set_log_scale(self, target: Any, axis: str, ticks: list[float]) -> None:
        getattr(target, f"update_{axis}axes")(type="log", tickvals=ticks, exponentformat="power")

    def add_left_margin(self, target: Any, pixels: int) -> None:
        figure = target.figure
        left, width = next(target.select_xaxes()).domain[0], figure.layout.width
        if left > 0:  # Plotly expands the margin of the first column automatically.
            figure.layout.width += pixels
            for axis in figure.select_xaxes(row=target.row):
                axis.domain = [
                    (x * width + pixels * (x >= left)) / (width + pixels) for x in axis.domain
                ]

    def get_legend_style(self, label: str, index: int, is_first: bool) -> dict[str, Any]:
        name = self.escape_text(label)
        return {"name": name, "legendgroup": name, "legendrank": index, "showlegend": is_first}

    def add_legend(
        self, collection: PlotCollection, artists: Mapping[str, Any], **style: Any
    ) -> Any:
        figure = _get_targets(collection)[0].figure
        position = {"x": 0.5, "xanchor": "center", "y": 0, "yanchor": "bottom", "yref": "container"}
        defaults = position | {"orientation": "h", "traceorder": "normal"}
        figure.update_layout(showlegend=True, legend=defaults | style)
        return figure.layout.legend


def _get_targets(collection: PlotCollection) -> list[Any]:
    """Return the backend's subplot object for each panel."""
    panels = collection.viz["plot"]["panel"].values
    return [collection.get_viz("plot", panel=panel) for panel in panels]


def _count_legend_columns(labels: list[str], width: float) -> int:
    """Return the column count that fits `labels` in `width` pixels with the minimum row count."""
    widths = [LEGEND_SYMBOL_PIXELS + PIXELS_PER_CHARACTER * len(label) for label in labels]
    widths.sort(reverse=True)
    for row_count in range(1, len(labels)):
        column_count = ceil(len(labels) / row_count)
        if sum(widths[:column_count]) <= width:
            return column_count
    return 1


BACKENDS = {"matplotlib": Matplotlib, "bokeh": Bokeh, "plotly": Plotly, "none": Backend}
