"""Plot of a regression's fitted value against one column."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from math import ceil
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.plots.canvas import COLORS, GREY, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs
from pymc_gibbs.plots.parameters import format_parameter
from pymc_gibbs.regression.result import Fit

VISUALS = (
    "data",
    "band",
    "line",
    "interval",
    "point",
    "labels",
    "title",
    "xlabel",
    "ylabel",
    "figure_title",
)
# Limits overplotting, and the rendering time in a browser.
MAX_POINTS = 2000
# Fraction of rows in each tail that the y limits ignore, so that outliers do not set the range.
TRIM_FRACTION = 0.025
# Font size and maximum length of the title that lists the values of the other columns.
TITLE_FONT_SIZE, MAX_TITLE_LENGTH = 10, 75


@add_keyword_docs(VISUALS, panels='"fit"', labelled="column names")
def plot_fit(
    fit: Fit,
    column: str,
    *,
    at: Mapping[str, Any] | None = None,
    ci_prob: float = 0.95,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the fitted value against one column, with its calibrated band.

    The visual "title" lists the values at which the other columns are fixed.

    Parameters
    ----------
    fit : Fit
        Result of `fit` or `load`. Its rows are drawn too, if they are on the scale of the fit.
    column : str
        Predictor to vary. The plot is a curve if it is numeric, or else one interval per level.
    at : dict, optional
        Values for other columns. By default, each is at its mean or its first level.
    ci_prob : float, default 0.95
        Probability of the intervals.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    fit : Fit a calibrated regression from a formula.
    Fit.profile : Compute the plotted values as a table.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame({"dose": rng.uniform(0, 3, 200), "y": rng.normal(size=200)})
    >>> fit = pg.fit("y ~ bs(dose, df=4)", data, random_seed=1, progressbar=False)
    >>> figure = pg.plot_fit(fit, "dose", backend="none")
    """
    if not isinstance(fit, Fit):
        raise GibbsError(
            "plot_fit requires the result of pg.fit(formula, data), or of pg.load(path), "
            f"but received {type(fit).__name__}."
        )
    profile = fit.profile(column, at=at, ci_prob=ci_prob)
    coding, loss = fit.regression.coding, fit.regression.loss
    levels = coding.columns[column].levels
    curves = {q: profile.loc[q] for q in loss.quantiles} if loss.quantiles else {None: profile}
    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        ["fit"],
        VISUALS,
        options,
        size=(7, 4.2 if levels is None else max(2.6, 1.6 + 0.25 * len(profile))),
    )
    outcome_label = canvas.escape_text(_format_outcome_label(fit, labeller))
    fixed_values = coding.typical | dict(at or {})
    fixed_values.pop(column, None)
    if fixed_values:
        subtitle = canvas.escape_text(_format_fixed_values(fixed_values, labeller))
        canvas.draw("title", "title", "fit", subtitle, size=TITLE_FONT_SIZE)
    if levels is None:
        _draw_observations(canvas, fit, column, profile)
        _draw_curves(canvas, curves)
        if loss.name == "cox":
            canvas.select_scale("fit", "y", profile.to_numpy().ravel())
        canvas.draw("xlabel", "xlabel", "fit", canvas.format_label(column))
        canvas.draw("ylabel", "ylabel", "fit", outcome_label)
    else:
        _draw_levels(canvas, curves)
        canvas.label_rows(["fit"], [str(level) for level in levels])
        canvas.draw("xlabel", "xlabel", "fit", outcome_label)
        canvas.draw("ylabel", "ylabel", "fit", canvas.format_label(column))
    title = f"Fitted {loss.family.predicts}{'s' * (len(curves) > 1)}"
    title += f", with {100 * ci_prob:g}% intervals"
    return canvas.finalize_figure(title)


def _format_fixed_values(values: Mapping[str, Any], labeller: Any) -> str:
    assignments = []
    for name, value in values.items():
        text = f"{value:.4g}" if isinstance(value, float) else value
        assignments.append(f"{format_parameter(name, labeller)}={text}")
    return shorten("At " + ", ".join(assignments), MAX_TITLE_LENGTH, placeholder=" ...")


def _format_outcome_label(fit: Fit, labeller: Any) -> str:
    loss = fit.regression.loss
    outcome = format_parameter(fit.regression.coding.formula.outcome[-1].label, labeller)
    if loss.name == "cox":
        return loss.family.predicts
    if loss.is_binary:
        return f"{loss.family.predicts} of {outcome} = {1 if loss.event is None else loss.event}"
    return (
        f"{loss.quantile:g} quantile of {outcome}" if isinstance(loss.quantile, float) else outcome
    )


def _draw_observations(canvas: Canvas, fit: Fit, column: str, profile: pd.DataFrame) -> None:
    loss, formula = fit.regression.loss, fit.regression.coding.formula
    if fit.data is None or formula.offsets or not (loss.in_outcome_units or loss.name == "poisson"):
        return
    rows = fit.data.iloc[:: ceil(len(fit.data) / MAX_POINTS)]
    y = fit.regression.outcome(rows).y
    canvas.draw(
        "data", "scatter", "fit", rows[column].to_numpy(), y, color=GREY, alpha=0.3, size=8, width=0
    )
    low, high = np.quantile(y, [TRIM_FRACTION, 1 - TRIM_FRACTION])
    low, high = min(low, profile["lower"].min()), max(high, profile["upper"].max())
    margin = (high - low) / 4
    low, high = max(low - margin, min(low, y.min())), min(high + margin, max(high, y.max()))
    canvas.set_limits("fit", "y", low - margin / 8, high + margin / 8)


def _draw_curves(canvas: Canvas, curves: Mapping[Any, pd.DataFrame]) -> None:
    # Label the curves at the index that maximizes the minimum gap between adjacent curves.
    gaps = np.diff([curve["estimate"] for curve in curves.values()], axis=0)
    index = gaps.min(axis=0, initial=np.inf).argmax()
    for (quantile, curve), color in zip(curves.items(), cycle(COLORS)):
        x, (estimate, lower, upper) = curve.index.to_numpy(), curve.to_numpy().T
        canvas.draw("band", "fill_between_y", "fit", x, lower, upper, color=color, alpha=0.25)
        canvas.draw("line", "line", "fit", x, estimate, color=color)
        _label_quantile(
            canvas, quantile, x[index], estimate[index], color=color, vertical_align="bottom"
        )


def _draw_levels(canvas: Canvas, curves: Mapping[Any, pd.DataFrame]) -> None:
    offsets = np.linspace(0.5, -0.5, len(curves) + 2)[1:-1]
    for (quantile, curve), offset, color in zip(curves.items(), offsets, cycle(COLORS)):
        rows = offset - np.arange(len(curve))
        for row, bounds in zip(rows, curve[["lower", "upper"]].to_numpy()):
            canvas.draw("interval", "line", "fit", bounds, [row, row], color=color, width=2)
        canvas.draw("point", "scatter", "fit", curve["estimate"].to_numpy(), rows, color=color)
        _label_quantile(canvas, quantile, curve["upper"].iloc[0], offset, color=color)


def _label_quantile(
    canvas: Canvas, quantile: float | None, x: float, y: float, **style: Any
) -> None:
    if quantile is not None:
        canvas.draw(
            "labels", "text", "fit", x, y, f" {quantile:g}", horizontal_align="left", **style
        )
