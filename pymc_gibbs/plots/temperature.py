"""Plot of a temperature path."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.plots.canvas import COLORS, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs
from pymc_gibbs.temperature.path import TemperaturePath

PANELS = {
    "risk": "Expected risk",
    "kl": "D(P‖Q), in nats",
    "log_partition": "Log partition K",
    "risk_variance": "Variance of the risk",
}
VISUALS = ("band", "line", "point", "title", "xlabel", "figure_title")


@add_keyword_docs(
    VISUALS,
    panels='"risk", "kl", "log_partition" and "risk_variance"',
    labelled="panel names. A changed name replaces the title",
)
def plot_path(
    result: TemperaturePath,
    *,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the risk, D(P‖Q), K and the risk's variance against the power, within 2 standard errors.

    Parameters
    ----------
    result : TemperaturePath
        Result of `temperature_path`.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    temperature_path : Estimate the posterior at a sequence of powers.
    plot_calibration : Plot the width and coverage at the calibrated power.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> path = pg.temperature_path(model, [0.1, 1], random_seed=1, progressbar=False)
    >>> figure = pg.plot_path(path)
    """
    if not isinstance(result, TemperaturePath):
        raise GibbsError(
            "plot_path requires the result of pg.temperature_path(model, alphas), "
            f"but received {type(result).__name__}."
        )
    summary = result.summary.sortby("alpha")
    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        list(PANELS),
        VISUALS,
        options,
        size=(9, 6),
        column_count=2,
    )
    color = COLORS[0]
    for panel, title in PANELS.items():
        finite = summary.isel(alpha=np.isfinite(summary[panel].values))
        alphas, values, errors = (finite[key].values for key in ("alpha", panel, f"{panel}_se"))
        band = np.array([alphas, values - 2 * errors, values + 2 * errors])[:, np.isfinite(errors)]
        canvas.draw("band", "fill_between_y", panel, *band, color=color, alpha=0.25)
        canvas.draw("line", "line", panel, alphas, values, color=color)
        canvas.draw("point", "scatter", panel, alphas, values, color=color, size=12)
        canvas.draw_title(panel, panel, default=title)
        canvas.draw("xlabel", "xlabel", panel, "power α (λ = λ₀ / α)")
        canvas.select_scale(panel, "x", alphas)
        # A log scale requires the band's lower bound to be positive.
        if panel.startswith("risk") and (band[1] > 0).all():
            canvas.select_scale(panel, "y", values)
    return canvas.finalize_figure("Temperature path")
