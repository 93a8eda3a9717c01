"""Plot of the differences that determine an equivalence verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pymc_gibbs.diagnostics.equivalence import Equivalence
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.plots.backends import CIRCLE, PLUS, TRIANGLE
from pymc_gibbs.plots.canvas import GREY, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs
from pymc_gibbs.plots.parameters import FilterMode, format_parameter, select_parameters

# statistic: (title, unit)
PANELS = {
    "mean": ("Mean", "difference, in sd"),
    "sd": ("Standard deviation", "log ratio"),
    "lower_tail": ("5% quantile", "difference, in sd"),
    "upper_tail": ("95% quantile", "difference, in sd"),
    "level": ("Worst level", "difference, in sd"),
    "correlation": ("Worst correlation", "difference in Fisher z"),
}
STYLES = {
    "equivalent": {"color": "#1f6fb2", "marker": CIRCLE},
    "inconclusive": {"color": "#c98a00", "marker": PLUS},
    "different": {"color": "#c1272d", "marker": TRIANGLE},
}
VISUALS = ("margin", "zero", "interval", "point", "labels", "title", "xlabel", "figure_title")


@add_keyword_docs(VISUALS, panels="the statistics of ``result.summary``")
def plot_equivalence(
    result: Equivalence,
    *,
    var_names: Any = None,
    filter_vars: FilterMode = None,
    max_parameters: int = 20,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the 90% interval of each difference between two runs against its margin.

    There is a row for each parameter and a panel for each statistic. An interval is blue inside
    the shaded margin, red when clearly outside it, and amber otherwise.

    Parameters
    ----------
    result : Equivalence
        Result of `equivalence`.
    $selection
    max_parameters : int, default 20
        Maximum number of parameters. Those that rank first in ``result.worst()`` are kept.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    equivalence : Test whether two runs agree within margins.
    federated.plot_sites : Plot each site's posterior beside the aggregate.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> runs = [pg.sample(model, random_seed=seed, progressbar=False) for seed in (1, 2)]
    >>> figure = pg.plot_equivalence(pg.equivalence(*runs))
    """
    if not isinstance(result, Equivalence):
        raise GibbsError(
            "plot_equivalence requires the result of pg.equivalence(a, b), "
            f"but received {type(result).__name__}."
        )
    if result.summary.empty:
        raise GibbsError(
            f"result.summary is empty, so there is no comparison to plot. {result.reason}"
        )
    if max_parameters < 1:
        raise GibbsError(f"max_parameters must be at least 1, but is {max_parameters}.")
    rows = _select_worst_rows(result)
    selected = pd.Index(
        select_parameters(result.summary.index.unique("parameter"), var_names, filter_vars)
    )
    rows = rows[rows["parameter"].isin(selected)]
    plotted = selected[selected.isin(rows["parameter"].unique()[:max_parameters])]
    rows = rows[rows["parameter"].isin(plotted)]
    panels = [statistic for statistic in PANELS if statistic in set(rows["statistic"])]

    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        panels,
        VISUALS,
        options,
        size=(max(6, 1.5 + 1.9 * len(panels)), 1.5 + 0.28 * len(plotted)),
        sharey=True,
    )
    for panel in panels:
        _draw_panel(canvas, panel, rows[rows["statistic"] == panel], plotted)
    canvas.label_rows(panels, [format_parameter(parameter, labeller) for parameter in plotted])

    suffix = f", {len(plotted)} worst of {len(selected):,}" if len(plotted) < len(selected) else ""
    return canvas.finalize_figure(
        f"Verdict: {result.verdict} (90% intervals, margins shaded{suffix})"
    )


def _select_worst_rows(result: Equivalence) -> pd.DataFrame:
    """Return the worst row for each parameter and statistic, sorted from worst to best.

    A correlation is listed under both of its parameters.
    """
    rows = result.worst(None).reset_index()
    pairs = rows[rows["statistic"] == "correlation"]
    rows = pd.concat([rows, pairs.assign(parameter=pairs["detail"])]).sort_index(kind="stable")
    return rows.drop_duplicates(["parameter", "statistic"])


def _draw_panel(canvas: Canvas, panel: str, rows: pd.DataFrame, parameters: pd.Index) -> None:
    margin = rows["margin"].iloc[0]
    magnitudes = rows[["lower", "upper"]].abs().to_numpy()
    limit = 1.1 * magnitudes.max(where=np.isfinite(magnitudes), initial=1.5 * margin)
    canvas.draw("margin", "vspan", panel, -margin, margin, color=GREY, alpha=0.18)
    canvas.draw("zero", "vline", panel, 0, color=GREY, width=0.8)
    for row in rows.to_dict("records"):
        y, style = -parameters.get_loc(row["parameter"]), STYLES[row["verdict"]]
        # Unequal constants have an infinite standardized difference, clipped to the axis limit.
        x = np.clip([row["lower"], row["difference"], row["upper"]], -limit, limit)
        canvas.draw("interval", "line", panel, x[::2], [y, y], color=style["color"], width=2)
        canvas.draw("point", "scatter", panel, x[1:2], [y], **style)
    title, unit = PANELS[panel]
    canvas.draw("title", "title", panel, title)
    canvas.draw("xlabel", "xlabel", panel, unit)
    canvas.set_limits(panel, "x", -limit, limit)
