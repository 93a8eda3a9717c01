"""Plot that compares the solutions for several f-divergences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_gibbs.divergences.regularization import Regularization
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.plots.backends import CROSS
from pymc_gibbs.plots.canvas import COLORS, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs
from pymc_gibbs.plots.parameters import FilterMode, select_parameters
from pymc_gibbs.sampling.draws import split_elements

VISUALS = (
    "line",
    "point",
    "relaxed",
    "interval",
    "labels",
    "title",
    "xlabel",
    "legend",
    "figure_title",
)
PROBABILITIES = (0.025, 0.25, 0.5, 0.75, 0.975)


@add_keyword_docs(VISUALS, panels='"risk", and "posterior of NAME" for each parameter')
def plot_divergences(
    results: Regularization | Sequence[Regularization],
    *,
    var_names: Any = None,
    filter_vars: FilterMode = None,
    lam: float | None = None,
    max_parameters: int = 3,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the risk against λ for each divergence, and the posteriors at one λ.

    A cross marks a relaxed solution. The posteriors are shown by their median and their central
    50% and 95% intervals, since a density plot would hide a spike or an atom.

    Parameters
    ----------
    results : Regularization or list of Regularization
        Solutions for one model.
    $selection
    lam : float, optional
        Each posterior is drawn at its λ nearest to `lam` on a log scale, by default the median λ.
    max_parameters : int, default 3
        Maximum number of parameters, taken in selection order.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    regularize : Solve the problem regularized by an f-divergence.
    plot_path : Plot the risk against the power for the relative entropy.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> solution = pg.regularize(model, "jeffreys", random_seed=1, progressbar=False)
    >>> figure = pg.plot_divergences(solution)
    """
    results = [results] if isinstance(results, Regularization) else list(results)
    if not results or not all(isinstance(result, Regularization) for result in results):
        types = dict.fromkeys(type(result).__name__ for result in results)
        raise GibbsError(
            "plot_divergences requires one or more results of pg.regularize, "
            f"but received {format_names(types) if types else 'an empty sequence'}."
        )
    series: dict[str, list[Regularization]] = {}
    for result in sorted(results, key=lambda result: result.lam):
        series.setdefault(result.name, []).append(result)
    series = {name: series[name] for name in dict.fromkeys(result.name for result in results)}
    lams = np.unique([result.lam for result in results])
    target_lam = lams[(len(lams) - 1) // 2] if lam is None else lam
    selected = [
        min(solutions, key=lambda r: abs(np.log(r.lam / target_lam)))
        for solutions in series.values()
    ]
    quantiles = [split_elements(result.quantiles(PROBABILITIES), "quantile") for result in selected]
    parameters = select_parameters(quantiles[0], var_names, filter_vars)[:max_parameters]
    panels = {f"posterior of {parameter}": parameter for parameter in parameters}

    size = (5 + 3 * len(panels), max(4.1, 2.1 + 0.35 * len(series)))
    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        ["risk", *panels],
        VISUALS,
        options,
        size=size,
    )
    relaxed_points = []
    for index, (name, solutions) in enumerate(series.items()):
        color = COLORS[index % len(COLORS)]
        x, y = np.array([(result.lam, result.risk.value) for result in solutions]).T
        is_relaxed = np.array([result.atom is not None for result in solutions])
        canvas.draw("line", "line", "risk", x, y, color=color, legend=name)
        canvas.draw(
            "point", "scatter", "risk", x[~is_relaxed], y[~is_relaxed], color=color, size=16
        )
        relaxed_points.append((x[is_relaxed], y[is_relaxed], color))
    # Drawn after all the lines, so that the legend lists the divergences first.
    for index, (x, y, color) in enumerate(relaxed_points):
        label = "no solution: relaxed limit" if len(x) else None
        canvas.draw("relaxed", "scatter", "risk", x, y, color=color, marker=CROSS, legend=label)
        for panel, parameter in panels.items():
            if parameter in quantiles[index]:
                _draw_posterior(canvas, panel, quantiles[index][parameter], -index, color)
    canvas.draw("title", "title", "risk", "Expected risk")
    canvas.draw("xlabel", "xlabel", "risk", "λ")
    canvas.select_scale("risk", "x", lams)
    if not np.ptp(lams):  # The default tick labels around a single small λ overlap.
        canvas.draw("labels", "xticks", "risk", lams[:1], [f"{lams[0]:.3g}"])

    for panel, parameter in panels.items():
        canvas.draw_title(panel, parameter)
        canvas.draw("xlabel", "xlabel", panel, "parameter value")
    canvas.label_rows(list(panels), [f"{result.name}, λ = {result.lam:.3g}" for result in selected])
    return canvas.finalize_figure("Regularization by f-divergences")


def _draw_posterior(canvas: Canvas, panel: str, quantiles: np.ndarray, y: int, color: str) -> None:
    for bounds, width, label in (
        (quantiles[[0, 4]], 1.2, "95% interval"),
        (quantiles[[1, 3]], 5, "50% interval"),
    ):
        canvas.draw(
            "interval", "line", panel, bounds, [y, y], color=color, width=width, legend=label
        )
    canvas.draw(
        "point", "scatter", panel, quantiles[[2]], [y], color=color, size=60, legend="median"
    )
