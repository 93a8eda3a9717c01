"""A backend-independent grid of named panels, on which every plot draws."""

from collections.abc import Sequence
from math import ceil, floor, log10
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.plots.backends import BACKENDS, PIXELS_PER_CHARACTER
from pymc_gibbs.plots.options import PlotOptions
from pymc_gibbs.plots.parameters import format_parameter

# Paul Tol's bright scheme, which is colour-blind safe.
COLORS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377")
GREY = "#8c8c8c"
MAX_LOG_TICKS = 7


class Canvas:
    """Draw on the panels of a PlotCollection, applying ArviZ's plotting keywords.

    A plot creates a canvas, calls `draw` for each artist, and returns `finalize_figure`. It passes
    user-supplied names through `format_label` or `escape_text`, and has no backend-specific code.

    Parameters
    ----------
    panels : sequence of str
        Coordinates of the collection's ``panel`` dimension, one for each subplot.
    valid_visuals : sequence of str
        Valid keys of ``options.visuals`` and ``options.aes_by_visuals``.
    options : PlotOptions
        The caller's ArviZ keywords.
    size : tuple of float
        Default width and height in inches.
    column_count : int, optional
        Number of panels in a row, by default all.
    sharey : bool
        Whether the panels share a y axis by default.
    """

    def __init__(
        self,
        panels: Sequence[str],
        valid_visuals: Sequence[str],
        options: PlotOptions,
        *,
        size: tuple[float, float],
        column_count: int | None = None,
        sharey: bool = False,
    ) -> None:
        self._visuals = dict(options.visuals or {})
        self._aes_by_visuals = dict(options.aes_by_visuals or {})
        self.labeller = options.labeller
        requested = self._visuals | self._aes_by_visuals
        if unknown := [name for name in requested if name not in valid_visuals]:
            raise GibbsError(
                f"This plot has no visual {format_names(unknown)}. The valid keys of visuals and "
                f"aes_by_visuals are {format_names(valid_visuals, len(valid_visuals))}."
            )
        collection = options.plot_collection
        backend = getattr(collection, "backend", options.backend) or rcParams["plot.backend"]
        if backend not in BACKENDS:
            raise GibbsError(
                f"backend must be one of {format_names(BACKENDS)}, but is {backend!r}."
            )
        self._backend = BACKENDS[backend](backend)
        figure_kwargs = options.pc_kwargs.get("figure_kwargs") or {}
        self._is_resizable = collection is None and "figsize" not in figure_kwargs
        if collection is None:
            defaults = self._backend.get_figure_kwargs(size) | {"sharey": sharey}
            if "figsize" in figure_kwargs:
                defaults.pop("figsize_units", None)
            pc_kwargs: dict[str, Any] = {
                "col_wrap": column_count or len(panels),
                **options.pc_kwargs,
                "figure_kwargs": defaults | figure_kwargs,
            }
            layout = xr.Dataset({"panels": ("panel", np.zeros(len(panels)))}, {"panel": [*panels]})
            collection = PlotCollection.wrap(layout, ["panel"], backend=backend, **pc_kwargs)
            self._backend.configure_figure(collection.get_viz("figure"))
        available = collection.viz["plot"].coords.get("panel", xr.DataArray([])).values
        if missing := [panel for panel in panels if panel not in available]:
            raise GibbsError(
                f"plot_collection has no {format_names(missing)} along its 'panel' dimension."
            )
        self.collection = collection
        self._artists: dict[str, list[Any]] = {}
        self._legend_artists: dict[str, Any] = {}
        # A second plot on the same collection keeps the first legend, which it would overlap.
        has_legend = "legend" in collection.viz and "panels" in collection.viz["legend"]
        self._needs_legend = self._get_overrides("legend") is not None and not has_legend

    def draw(
        self,
        visual: str,
        primitive: str,
        panel: str,
        *args: Any,
        legend: str | None = None,
        **style: Any,
    ) -> None:
        """Call ArviZ's function `primitive`, such as "line", unless `visual` is hidden.

        `legend` is the label of a legend entry. The first artist with that label is its symbol.
        """
        overrides = self._get_overrides(visual)
        if overrides is None:
            return
        style = self._backend.styles.get(primitive, {}) | style
        if primitive == "scatter" and "size" in style:
            style["size"] = self._backend.convert_marker_size(style["size"])
        label = legend if self._needs_legend else None
        if label is not None:
            index = [*self._legend_artists, label].index(label)
            style |= self._backend.get_legend_style(label, index, label not in self._legend_artists)
        aesthetics = self._aes_by_visuals.get(visual, ())
        style |= self.collection.get_aes_kwargs(aesthetics, "panels", {"panel": panel}) | overrides
        artist = self._backend.draw_artist(primitive, self._get_target(panel), *args, **style)
        self._artists.setdefault(visual, []).append(artist)
        if label is not None:
            self._legend_artists.setdefault(label, artist)

    def draw_title(self, panel: str, name: str, default: str | None = None) -> None:
        """Title `panel` with the label of `name`, or with `default` if the labeller keeps it."""
        label = format_parameter(name, self.labeller)
        title = default if default is not None and label == name else label
        self.draw("title", "title", panel, self.escape_text(title))

    def label_rows(self, panels: Sequence[str], labels: Sequence[str]) -> None:
        """Set `labels` as the ticks at y = 0, -1, -2, ... of `panels`, as the visual "labels".

        They are visible on ``panels[0]`` and on the panels in the first column of the grid.
        """
        ticks, tick_labels = -np.arange(len(labels)), [self.escape_text(text) for text in labels]
        has_grid = "col_index" in self.collection.viz
        for panel in panels:
            target = self._get_target(panel)
            self.draw("labels", "yticks", panel, ticks, tick_labels)
            self.set_limits(panel, "y", 0.4 - len(labels), 0.6)
            in_first_column = has_grid and self.collection.get_viz("col_index", panel=panel) == 0
            if panel != panels[0] and not in_first_column:
                self._backend.api.set_ticklabel_visibility(target, axis="y", visible=False)
            elif self._is_resizable:
                self._backend.add_left_margin(target, PIXELS_PER_CHARACTER * max(map(len, labels)))

    def set_limits(self, panel: str, axis: str, lower: float, upper: float) -> None:
        """Set the range of the linear "x" or "y" axis."""
        self._backend.set_limits(self._get_target(panel), axis, float(lower), float(upper))

    def select_scale(self, panel: str, axis: str, values: np.ndarray) -> None:
        """Make the "x" or "y" axis logarithmic if `values` are positive and span over a decade."""
        if len(values) and 0 < 10 * values.min() < values.max():
            lower, upper = floor(log10(values.min())), ceil(log10(values.max()))
            exponents = range(lower, upper + 1, ceil((upper - lower) / MAX_LOG_TICKS))
            ticks = [10.0**exponent for exponent in exponents]
            self._backend.set_log_scale(self._get_target(panel), axis, ticks)

    def escape_text(self, text: str) -> Any:
        """Escape `text`, so that the backend does not parse it as markup."""
        return self._backend.escape_text(text)

    def format_label(self, name: str) -> Any:
        """Apply the labeller to `name`, and escape the result."""
        return self.escape_text(format_parameter(name, self.labeller))

    def finalize_figure(self, title: str) -> PlotCollection:
        """Add the legend and `title`, store the artists in ``viz``, and return the collection."""
        if self._legend_artists:
            style = self._get_overrides("legend") or {}
            legend = self._backend.add_legend(self.collection, self._legend_artists, **style)
            self._artists["legend"] = [legend]
        if (overrides := self._get_overrides("figure_title")) is not None:
            style = self._backend.styles.get("figure_title", {}) | {"text": title}
            self.collection.add_title(**style | overrides)
        for visual, artists in self._artists.items():
            array = np.fromiter(artists, dtype=object)
            self.collection.viz[visual] = xr.Dataset({"panels": ("artist", array)})
        return self.collection

    def _get_overrides(self, visual: str) -> dict[str, Any] | None:
        """Return the caller's style keywords for `visual`, or None if it is hidden."""
        value = self._visuals.get(visual, True)
        if value is False:
            return None
        return {} if value is True else dict(value)

    def _get_target(self, panel: str) -> Any:
        return self.collection.get_viz("plot", panel=panel)
