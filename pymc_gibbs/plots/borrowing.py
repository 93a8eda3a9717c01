"""Plot of a normalized power prior: the power's posterior, and the sensitivity to the power."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pymc_gibbs.borrowing.borrowing import Borrowing
from pymc_gibbs.borrowing.power_distribution import POWER
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.plots.backends import DASHED
from pymc_gibbs.plots.canvas import COLORS, GREY, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs
from pymc_gibbs.plots.parameters import FilterMode, format_parameter, select_parameters
from pymc_gibbs.sampling.draws import split_elements

VISUALS = (
    "prior",
    "line",
    "band",
    "point",
    "interval",
    "threshold",
    "tipping_point",
    "title",
    "xlabel",
    "legend",
    "figure_title",
)
BIN_COUNT, MAX_COLUMNS = 100, 3


@add_keyword_docs(VISUALS, panels='"power" and each parameter')
def plot_borrowing(
    result: Borrowing,
    *,
    var_names: Any = None,
    filter_vars: FilterMode = None,
    threshold: float | None = None,
    ci_prob: float = 0.95,
    max_parameters: int = 5,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the posterior of the power, and each parameter's interval at every fixed power.

    The point and bar in a parameter's panel are its median and interval under the random power.

    Parameters
    ----------
    result : Borrowing
        Result of `borrow`.
    $selection
    threshold : float, optional
        Reference value to draw, with the tipping point at which each interval crosses it.
    ci_prob : float, default 0.95
        Probability of the equal-tailed intervals.
    max_parameters : int, default 5
        Maximum number of parameters, taken in selection order.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    borrow : Fit the normalized power prior.
    Borrowing.tipping_point : Find the smallest power that changes a conclusion.

    Examples
    --------
    >>> def build_model(y):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Normal("effect"), 1, observed=y)
    ...     return model
    >>> current, historical = build_model([0.2, 1.1]), build_model([0.9, 1.4])
    >>> result = pg.borrow(current, historical, random_seed=1, progressbar=False)
    >>> figure = pg.plot_borrowing(result, threshold=0)
    """
    if not isinstance(result, Borrowing):
        raise GibbsError(
            "plot_borrowing requires the result of pg.borrow(current, historical), "
            f"but received {type(result).__name__}."
        )
    posterior = result.idata["posterior"].to_dataset().drop_vars(POWER)
    draws = split_elements(posterior.stack(sample=("chain", "draw")), "sample")
    names = select_parameters(draws, var_names, filter_vars)[: max(max_parameters, 1)]
    curves = {name: result.intervals(name, ci_prob) for name in names}
    column_count = 2 if len(names) == 3 else min(1 + len(names), MAX_COLUMNS)
    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        [POWER, *names],
        VISUALS,
        options,
        size=(4 * column_count, 1.1 + 3 * ceil((1 + len(names)) / column_count)),
        column_count=column_count,
    )

    summary, edges, mean = result.summary, np.linspace(0, 1, BIN_COUNT + 1), result.power.value
    midpoints = (edges[1:] + edges[:-1]) / 2
    prior, density = (
        BIN_COUNT * np.diff(np.interp(edges, summary[POWER], mass.cumsum() - mass / 2, 0, 1))
        for mass in (summary["prior"].values, summary["posterior"].values)
    )
    canvas.draw(
        "band",
        "fill_between_y",
        POWER,
        midpoints,
        0 * density,
        density,
        color=COLORS[0],
        alpha=0.25,
    )
    canvas.draw("line", "line", POWER, midpoints, density, color=COLORS[0])
    prior_style = {"color": GREY, "linestyle": DASHED}
    canvas.draw(
        "prior", "line", POWER, midpoints, prior, legend="prior of the power", **prior_style
    )
    canvas.draw("point", "scatter", POWER, [mean], [0.0], color=COLORS[1], legend="mean power")
    canvas.draw("title", "title", POWER, "Posterior of the power")
    canvas.draw("xlabel", "xlabel", POWER, "power")

    for name, curve in curves.items():
        quantiles = np.quantile(draws[name] * 1.0, (1 + ci_prob * np.array([-1, 0, 1])) / 2)
        _draw_intervals(canvas, name, curve, mean, quantiles)
        if threshold is not None:
            _draw_threshold(canvas, name, threshold, result.tipping_point(name, threshold, ci_prob))
        canvas.draw_title(name, name)
        canvas.draw("xlabel", "xlabel", name, "power")
    return canvas.finalize_figure(
        f"Borrowing: mean power {mean:.2g}, with {100 * ci_prob:g}% intervals"
    )


def _draw_intervals(
    canvas: Canvas, panel: str, curve: pd.DataFrame, mean_power: float, quantiles: np.ndarray
) -> None:
    """Draw the fixed-power `curve`, and the random-power `quantiles` at x = `mean_power`."""
    powers, medians = curve.index.to_numpy(), curve["median"].to_numpy()
    band = curve[["lower", "upper"]].to_numpy().T
    canvas.draw("band", "fill_between_y", panel, powers, *band, color=COLORS[0], alpha=0.25)
    label = "median and interval, fixed power"
    canvas.draw("line", "line", panel, powers, medians, color=COLORS[0], legend=label)
    x, (lower, median, upper) = [mean_power] * 2, quantiles
    label = "median and interval, random power"
    canvas.draw(
        "interval", "line", panel, x, [lower, upper], color=COLORS[1], width=2, legend=label
    )
    canvas.draw("point", "scatter", panel, [mean_power], [median], color=COLORS[1])


def _draw_threshold(
    canvas: Canvas, panel: str, threshold: float, tipping_point: float | None
) -> None:
    label = f"threshold {threshold:g}"
    canvas.draw("threshold", "line", panel, [0, 1], [threshold] * 2, color=GREY, legend=label)
    if tipping_point is not None:
        label = f"tipping point of {format_parameter(panel, canvas.labeller)}: {tipping_point:.2g}"
        style = {"color": COLORS[2], "linestyle": DASHED}
        canvas.draw("tipping_point", "vline", panel, tipping_point, legend=label, **style)
