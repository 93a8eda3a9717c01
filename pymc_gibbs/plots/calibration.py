"""Plot of each parameter's interval width and coverage after calibration."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pymc_gibbs.calibration.result import Calibration
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.plots.backends import DASHED
from pymc_gibbs.plots.canvas import COLORS, GREY, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs
from pymc_gibbs.plots.parameters import FilterMode, format_parameter, select_parameters

VISUALS = (
    "nominal",
    "interval",
    "point",
    "line",
    "chosen",
    "labels",
    "title",
    "xlabel",
    "legend",
    "figure_title",
)


@add_keyword_docs(VISUALS, panels='those of "width", "coverage" and "held_out" that apply')
def plot_calibration(
    result: Calibration,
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
    """Plot each parameter's width relative to its required width, and its bootstrap coverage.

    ``method="sandwich"`` has no coverage panel. ``method="loo"`` adds a panel of the held-out loss.

    Parameters
    ----------
    result : Calibration
        Result of `calibrate`.
    $selection
    max_parameters : int, default 20
        Maximum number of parameters. Those with the largest absolute log width ratio are kept.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    calibrate : Calibrate the width of a Gibbs posterior.
    plot_path : Plot the risk and relative entropy against the power.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared(np.linspace(0, 1, 50), pm.Normal("mean")))
    >>> figure = pg.plot_calibration(pg.calibrate(model, random_seed=1, progressbar=False))
    """
    if not isinstance(result, Calibration):
        raise GibbsError(
            "plot_calibration requires the result of pg.calibrate(model), "
            f"but received {type(result).__name__}."
        )
    summary = result.summary.loc[select_parameters(result.summary.index, var_names, filter_vars)]
    log_ratio = np.abs(np.log(summary["ratio"])).fillna(0)
    summary = summary[summary.index.isin(log_ratio.nlargest(max(max_parameters, 1)).index)]
    panels = ["width"] if result.coverage is None else ["coverage", "width"]
    size = (
        2 + 4 * (len(panels) + (result.held_out is not None)),
        max(3.0, 2.0 + 0.28 * len(summary)),
    )
    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        panels + ([] if result.held_out is None else ["held_out"]),
        VISUALS,
        options,
        size=size,
    )

    ratio = summary["ratio"]
    errors = (ratio * summary["needed_se"] / summary["needed"]).fillna(0)
    target_label = "target: width ratio 1"
    if result.coverage is not None:
        target_label += f", coverage {result.ci_prob:g}"
    _draw_estimates(canvas, "width", ratio, errors, 1.0, np.inf, target_label)
    canvas.draw("xlabel", "xlabel", "width", "width / required width")
    if result.coverage is not None:
        coverage, errors = summary["coverage"], summary["coverage_se"]
        _draw_estimates(canvas, "coverage", coverage, errors, result.ci_prob, 1, target_label)
        canvas.draw("xlabel", "xlabel", "coverage", "bootstrap coverage")
    canvas.label_rows(panels, [format_parameter(name, labeller) for name in summary.index])
    if result.held_out is not None:
        alphas = result.held_out["alpha"].values
        canvas.draw("line", "line", "held_out", alphas, result.held_out.values, color=COLORS[0])
        style = {"color": COLORS[2], "linestyle": DASHED}
        label = f"selected α = {result.alpha:.3g}"
        canvas.draw("chosen", "vline", "held_out", result.alpha, legend=label, **style)
        canvas.draw("title", "title", "held_out", "Mean held-out loss")
        canvas.draw("xlabel", "xlabel", "held_out", "power α")
        canvas.select_scale("held_out", "x", alphas)
    return canvas.finalize_figure(f"Calibrated by {result.method}: λ = {result.lam:.3g}")


def _draw_estimates(
    canvas: Canvas,
    panel: str,
    values: pd.Series,
    errors: pd.Series,
    nominal: float,
    max_value: float,
    nominal_label: str,
) -> None:
    """Draw `values` ± 2 `errors`, clipped to [0, `max_value`], in red if below `nominal`."""
    bounds = np.column_stack([values - 2 * errors, values + 2 * errors]).clip(0, max_value)
    style = {"color": GREY, "linestyle": DASHED}
    canvas.draw("nominal", "vline", panel, nominal, legend=nominal_label, **style)
    for row, value in enumerate(values):
        if bounds[row, 1] >= nominal:
            color, label = COLORS[0], "estimate ± 2 se"
        else:
            color, label = COLORS[1], "± 2 se, below target"
        y = [-row, -row]
        canvas.draw("interval", "line", panel, bounds[row], y, color=color, width=2, legend=label)
        canvas.draw("point", "scatter", panel, [value], [-row], color=color)
