"""Plot that compares each site with the aggregate."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.plots.canvas import GREY, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs
from pymc_gibbs.plots.parameters import FilterMode, select_parameters
from pymc_gibbs.results import Estimate

VISUALS = ("band", "interval", "point", "labels", "title", "figure_title")
DISAGREEMENT = "disagreement"
SITE_COLOR, FLAGGED_COLOR, AGGREGATE_COLOR = "#1f6fb2", "#c1272d", "#222222"


@runtime_checkable
class AggregateLike(Protocol):
    """The attributes of ``federated.Aggregate`` that `plot_sites` reads, documented there."""

    @property
    def round(self) -> int: ...
    @property
    def distortion(self) -> Estimate: ...
    @property
    def accepted(self) -> bool: ...
    @property
    def at_fault(self) -> list[str]: ...
    @property
    def disagreeing(self) -> list[str]: ...
    @property
    def sites(self) -> pd.DataFrame: ...
    @property
    def moments(self) -> xr.Dataset: ...


@add_keyword_docs(VISUALS, panels="the parameters of ``result.moments``")
def plot_sites(
    result: AggregateLike,
    *,
    var_names: Any = None,
    filter_vars: FilterMode = None,
    max_parameters: int = 12,
    max_sites: int = 50,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot each site's local posterior beside the aggregate, as the mean ± 2 standard deviations.

    Masked shares contain no local posterior, so for them the plot shows each site's disagreement
    statistic. Sites in ``result.disagreeing`` or ``result.at_fault`` are red.

    Parameters
    ----------
    result : Aggregate
        Result of `aggregate` or `run`.
    $selection
    max_parameters : int, default 12
        Maximum number of parameters, taken in selection order.
    max_sites : int, default 50
        Maximum number of sites. Those with the largest distortion or disagreement are kept.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    aggregate : Combine the sites' messages or shares.
    run : Run a federated study in one process.
    pymc_gibbs.plot_equivalence : Plot the differences between two runs.

    Examples
    --------
    >>> def build_model(y):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Normal("theta"), observed=y)
    ...     return model
    >>> models = [build_model([1, 2]), build_model([0])]
    >>> result = pg.federated.run(models, random_seed=1, progressbar=False)
    >>> figure = pg.federated.plot_sites(result)
    """
    if not isinstance(result, AggregateLike):
        raise GibbsError(
            "plot_sites requires the result of pg.federated.aggregate or run, "
            f"but received {type(result).__name__}."
        )
    if min(max_parameters, max_sites) < 1:
        raise GibbsError(
            "max_parameters and max_sites must be at least 1, "
            f"but are {max_parameters} and {max_sites}."
        )
    parameters = result.moments["parameter"].values.tolist()
    panels = select_parameters(parameters, var_names, filter_vars)[:max_parameters]
    uses_shares = "distortion" not in result.sites
    site_scores = result.sites["disagreement" if uses_shares else "distortion"]
    panels = [DISAGREEMENT] if uses_shares else panels
    sites = sorted(
        site_scores.dropna().nlargest(max_sites).index,
        key=lambda site: (len(site), site) if site.isdigit() else (0, site),
    )

    column_count = min(len(panels), 4)
    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        panels,
        VISUALS,
        options,
        size=(
            max(7, 1.5 + 2.2 * column_count),
            0.6 + ceil(len(panels) / column_count) * (1.1 + 0.2 * len(sites)),
        ),
        column_count=column_count,
        sharey=True,
    )
    flagged_sites = {*result.at_fault, *result.disagreeing}
    colors = [FLAGGED_COLOR if site in flagged_sites else SITE_COLOR for site in sites]
    if uses_shares:
        _draw_disagreement(canvas, site_scores[sites], colors)
    else:
        _draw_posteriors(canvas, result.moments.sel(site=sites), panels, colors)

    status = "" if result.accepted else ", not accepted"
    details = [] if uses_shares else ["mean ± 2 sd"]
    details += [f"{len(sites)} of {len(site_scores):,} sites"] * (len(sites) < len(site_scores))
    return canvas.finalize_figure(
        f"Round {result.round}: distortion {result.distortion.value:.2g} nats{status}"
        + f" ({', '.join(details)})" * bool(details)
    )


def _draw_posteriors(
    canvas: Canvas, moments: xr.Dataset, panels: list[str], colors: list[str]
) -> None:
    colors = [AGGREGATE_COLOR, *colors]
    for panel in panels:
        parameter_moments = moments.sel(parameter=panel)
        means = np.append(parameter_moments["mean"], parameter_moments["site_mean"])
        half_widths = 2 * np.append(parameter_moments["sd"], parameter_moments["site_sd"])
        bounds = np.column_stack([means - half_widths, means + half_widths])
        canvas.draw("band", "vspan", panel, *bounds[0], color=GREY, alpha=0.25)
        for row in np.flatnonzero(np.isfinite(means)):
            canvas.draw("interval", "line", panel, bounds[row], [-row, -row], color=colors[row])
            canvas.draw("point", "scatter", panel, means[[row]], [-row], color=colors[row])
        canvas.draw_title(panel, panel)
    canvas.label_rows(panels, ["aggregate", *moments["site"].values.tolist()])


def _draw_disagreement(canvas: Canvas, values: pd.Series, colors: list[str]) -> None:
    panel = DISAGREEMENT
    canvas.draw("band", "vspan", panel, 0.0, 1.0, color=GREY, alpha=0.25)
    for row, (value, color) in enumerate(zip(values, colors)):
        canvas.draw("interval", "line", panel, [0.0, value], [-row, -row], color=color)
        canvas.draw("point", "scatter", panel, [value], [-row], color=color)
    canvas.draw(
        "title", "title", panel, "Disagreement with the other sites (about 1 if they agree)"
    )
    canvas.label_rows([panel], list(values.index))
