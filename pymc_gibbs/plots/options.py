"""The keywords that all plots share with ArviZ: their values and their documentation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from textwrap import fill
from typing import Any

from arviz_plots import PlotCollection

SELECTION_DOC = """\
var_names : str or sequence of str, optional
    Variables to plot, by default all. A leading ``~`` excludes a variable.
filter_vars : {None, "like", "regex"}, optional
    Interpret `var_names` as exact names, substrings or regular expressions."""

OPTIONS_DOC = Template("""\
plot_collection : PlotCollection, optional
$plot_collection
backend : {"matplotlib", "bokeh", "plotly"}, optional
    Plotting library, by default ArviZ's ``rcParams["plot.backend"]``.
labeller : labeller, optional
$labeller
aes_by_visuals : mapping of {str : sequence of str}, optional
    Aesthetics of the collection to apply to each visual.
visuals : mapping of {str : mapping or False}, optional
$visuals
**pc_kwargs
    Passed to ``PlotCollection.wrap``.""")

DOC_WIDTH = 96


@dataclass(frozen=True)
class PlotOptions:
    """The last keywords of every plot, in signature order. `Canvas` validates and applies them."""

    plot_collection: PlotCollection | None
    backend: str | None
    labeller: Any
    aes_by_visuals: Mapping[str, Sequence[str]] | None
    visuals: Mapping[str, Any] | None
    pc_kwargs: Mapping[str, Any]


def add_keyword_docs[F: Callable[..., Any]](
    visuals: Sequence[str], *, panels: str, labelled: str = "variable names"
) -> Callable[[F], F]:
    """Return a decorator that expands ``$selection`` and ``$options`` in a plot's docstring.

    Parameters
    ----------
    visuals : sequence of str
        The plot's valid keys of ``visuals``.
    panels : str
        Description of the coordinates that the ``panel`` dimension must contain.
    labelled : str
        Description of the names that the labeller receives.
    """
    keys = ", ".join(f'"{visual}"' for visual in visuals)
    descriptions = {
        "plot_collection": f"Collection to draw on. Its ``panel`` dimension must contain {panels}.",
        "labeller": f"ArviZ labeller, applied to the {labelled}.",
        "visuals": f"Style keywords for each visual, or False to hide it. The keys are {keys}.",
    }
    options = OPTIONS_DOC.substitute(
        {
            keyword: fill(text, DOC_WIDTH, initial_indent="    ", subsequent_indent="    ")
            for keyword, text in descriptions.items()
        }
    )

    def expand_docstring(function: F) -> F:
        if function.__doc__ is not None:  # `python -OO` strips docstrings.
            template = Template(function.__doc__)
            function.__doc__ = template.substitute(selection=SELECTION_DOC, options=options)
        return function

    return expand_docstring
