"""Unlearning a term, a site, or some rows."""

from typing import Any

import numpy as np
import pymc as pm

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.site_names import (
    is_in_sites,
    resolve_site,
)
from pymc_gibbs.measure.validation import to_names
from pymc_gibbs.rewrites.leaks import check_no_leaks, drop_row_initvals
from pymc_gibbs.rewrites.removal import remove_terms
from pymc_gibbs.rewrites.result import finalize_model
from pymc_gibbs.rewrites.row_removal import keep_rows


def unlearn(model: Model, term: Any, *, rows: Any = None, check: bool = True) -> pm.Model:
    r"""Return the model as if some data had never been seen.

    .. math:: \frac{dP'}{dQ}(\theta) \propto \exp\Big(-\sum_{i \notin R} w_i\, \ell_i(\theta)\Big)

    for the unlearned rows R. The result does not store their values, and the other rows keep their
    weights. A statistic computed outside the model, such as a mean used for centring, remains.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        It is not modified.
    term : str or sequence of str
        A term, a ``Gibbs`` variable, or a site's label for all of that site's terms. In nested
        models the innermost labels are enough, if they name one site.
    rows : array of int or of bool, optional
        Indices, or a mask, on the first axis of the loss. By default, every row. A row with a
        frequency weight is removed entirely.
    check : bool, default True
        Search the result for infinite mass.

    Returns
    -------
    pm.Model

    See Also
    --------
    update : Reuse the draws of `model` for the result.
    loo : Score each row as if it were held out.
    losses.rowwise : Declare the rows of a custom ``Op``.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> pg.describe(pg.unlearn(model, "fit", rows=[2])).n
    2
    """
    return finalize_model(remove_data(read_measure(model, check=check), term, rows), check=check)


def remove_data(measure: Measure, term: Any, rows: Any) -> Measure:
    """Remove the terms that `term` names, or their `rows`, as `unlearn` describes."""
    measure = measure.with_fixed_sizes()
    labels = [resolve_site(label, measure.terms) for label in to_names(term)]
    terms_by_label = {label: find_terms(measure, label) for label in labels}
    names = list(dict.fromkeys(name for group in terms_by_label.values() for name in group))
    sites = [label for label in terms_by_label if label not in measure.terms]
    gaps = [n for label in sites for n in terms_by_label[label] if n in measure.imputed.values()]
    if gaps and rows is not None:
        raise GibbsError(
            f"The positions in {format_names(gaps)} skip the missing values. Name that term, and "
            "count only its observed rows."
        )
    keep = np.arange(0) if rows is None else _compute_kept_rows(measure, names, rows)
    check_no_leaks(measure, names, () if len(keep) else sites)
    measure = drop_row_initvals(measure, names)
    return keep_rows(measure, names, keep) if len(keep) else remove_terms(measure, names, sites)


def find_terms(measure: Measure, label: str) -> list[str]:
    """Name the terms of a term, a ``Gibbs`` variable or a site."""
    label = resolve_site(label, measure.terms)
    if label in measure.terms:
        return [label]
    names = [
        name
        for name in measure.terms
        if is_in_sites(name, [label])
        or name == f"{label}_observed"
        or name.rstrip("_0123456789") == f"{label}_loss"
    ]
    if not names:
        raise GibbsError(
            f"{label!r} is neither a term nor a site of the model. Its terms are: "
            f"{format_names(measure.terms) or 'none'}. What came in as reference= is part of "
            "the prior."
        )
    return names


def _compute_kept_rows(measure: Measure, names: list[str], rows: Any) -> np.ndarray:
    counts = {measure.weights[name].shape[:1] for name in names}
    if () in counts or any(measure.terms[name].joint for name in names):
        raise GibbsError(
            f"The loss of {format_names(names)} is one number, so its rows are coupled or summed. "
            "Unlearn the whole term, or build the model again without those rows."
        )
    if len(counts) > 1:
        raise GibbsError(
            f"The terms {format_names(names)} differ in their number of rows. Name one."
        )
    [(count,)] = counts
    chosen = np.atleast_1d(np.array(sorted(rows) if isinstance(rows, set) else rows))
    if chosen.dtype == object:
        chosen = np.array(chosen.tolist())
    if chosen.dtype == bool:
        valid = chosen.shape == (count,)
    else:
        valid = not chosen.size or (
            chosen.dtype.kind in "iu"
            and chosen.ndim == 1
            and -count <= chosen.min() <= chosen.max() < count
        )
    if (
        valid
        and chosen.dtype != bool
        and chosen.shape == (count,)
        and count > 1
        and np.isin(chosen, (0, 1)).all()
    ):
        raise GibbsError(
            f"rows has a 0 or a 1 for each of the {count} rows of {format_names(names)}, so it "
            "could be positions or flags. Pass flags as booleans, with .astype(bool)."
        )
    if not valid:
        raise GibbsError(
            f"rows must be integer positions, or a boolean mask, for the {count} rows of "
            f"{format_names(names)}, but is {chosen}."
        )
    return np.delete(np.arange(count), chosen if chosen.size else [])
