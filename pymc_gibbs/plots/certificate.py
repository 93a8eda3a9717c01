"""Plot of a certificate: the bound against the power, for each candidate reference."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

from arviz_plots import PlotCollection

from pymc_gibbs.certificates.certificate import Certificate
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.plots.backends import DASHED
from pymc_gibbs.plots.canvas import COLORS, GREY, Canvas
from pymc_gibbs.plots.options import PlotOptions, add_keyword_docs

VISUALS = ("line", "risk", "band", "point", "title", "xlabel", "legend", "figure_title")
MAX_COLUMNS = 3


@add_keyword_docs(
    VISUALS,
    panels='each fraction, as in "nest=0" and "nest=0.5"',
    labelled="panel names. A changed name replaces the title",
)
def plot_certificate(
    result: Certificate,
    *,
    plot_collection: PlotCollection | None = None,
    backend: str | None = None,
    labeller: Any = None,
    aes_by_visuals: Mapping[str, Sequence[str]] | None = None,
    visuals: Mapping[str, Any] | None = None,
    **pc_kwargs: Any,
) -> PlotCollection:
    """Plot the bound and the error on the certifying rows against the power of the loss.

    Each panel is one value of ``nest``, the fraction of rows used to fit the reference. A point
    marks the panel's minimum bound, and is red for the certificate.

    Parameters
    ----------
    result : Certificate
        Result of `certify`.
    $options

    Returns
    -------
    PlotCollection

    See Also
    --------
    certify : Compute a PAC-Bayes bound on the expected error.
    plot_path : Plot the risk and relative entropy against the power.

    Examples
    --------
    >>> x = np.random.default_rng(0).uniform(size=500)
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pt.neq(x > pm.DiscreteUniform("tenths", 0, 10) / 10, x > 0.33))
    >>> figure = pg.plot_certificate(pg.certify(model, "fit", random_seed=1, progressbar=False))
    """
    if not isinstance(result, Certificate):
        raise GibbsError(
            "plot_certificate requires the result of pg.certify(model, error), "
            f"but received {type(result).__name__}."
        )
    panels = {f"nest={fraction:g}": fraction for fraction in result.summary.index.unique("nest")}
    column_count = min(len(panels), MAX_COLUMNS)
    options = PlotOptions(plot_collection, backend, labeller, aes_by_visuals, visuals, pc_kwargs)
    canvas = Canvas(
        list(panels),
        VISUALS,
        options,
        size=(2 + 4 * column_count, 1.0 + 3.4 * ceil(len(panels) / column_count)),
        column_count=column_count,
        sharey=True,
    )
    for panel, fraction in panels.items():
        table = result.summary.loc[fraction]
        alphas, risks, bounds = table.reset_index()[["alpha", "risk", "bound"]].to_numpy().T
        canvas.draw(
            "band", "fill_between_y", panel, alphas, risks, bounds, color=COLORS[0], alpha=0.15
        )
        canvas.draw("line", "line", panel, alphas, bounds, color=COLORS[0], legend="bound")
        label = "error on the certifying rows"
        canvas.draw(
            "risk", "line", panel, alphas, risks, color=GREY, linestyle=DASHED, legend=label
        )
        if fraction == result.nest:
            color, label = COLORS[1], "certificate"
        else:
            color, label = GREY, "minimum for this reference"
        best = [bounds.argmin()]
        canvas.draw(
            "point", "scatter", panel, alphas[best], bounds[best], color=color, legend=label
        )
        title = f"Reference: {fraction:.0%} of the rows" if fraction else "Reference: the prior"
        canvas.draw_title(panel, panel, default=title)
        canvas.draw("xlabel", "xlabel", panel, "power α")
        canvas.select_scale(panel, "x", alphas)
    bound = ceil(1000 * result.bound) / 1000
    return canvas.finalize_figure(
        f"Expected error at most {bound:g}, with probability {1 - result.delta:.10g}"
    )
