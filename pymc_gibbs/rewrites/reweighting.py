"""Giving each row of a term its own weight."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.units import align_to_term
from pymc_gibbs.measure.validation import multiply_rate
from pymc_gibbs.rewrites.recentring import move_adjustment_center
from pymc_gibbs.rewrites.result import finalize_model
from pymc_gibbs.rewrites.unlearning import find_terms, remove_data


def reweight(model: Model, term: str, weights: Any, *, check: bool = True) -> pm.Model:
    r"""Weight the rows of a term, which generalizes unlearning.

    .. math:: \frac{dP'}{dQ}(\theta) \propto \exp\Big(-\sum_i r_i\, w_i\, \ell_i(\theta)\Big)

    for the given weights r. They multiply the weights w that the term has, so 1 leaves a row as it
    is. A row with a weight of 0 is removed as by `unlearn`. Only a joint loss keeps its values.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        It is not modified.
    term : str
        A term, a ``Gibbs`` variable, or a site whose terms have the same rows.
    weights : array of float
        A finite, non-negative number for each row.
    check : bool, default True
        Search the result for infinite mass.

    Returns
    -------
    pm.Model

    See Also
    --------
    renormalize : Give a whole term a power.
    unlearn : Remove rows or terms.

    References
    ----------
    Bermudez, Perlaza and Esnaola (2026), arXiv:2609.29409.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> pg.describe(pg.reweight(model, "fit", [1, 0.5, 0])).n
    2
    """
    measure = read_measure(model, check=check)
    names, terms = find_terms(measure, str(term)), dict(measure.terms)
    for name in names:
        factors, old = _validate_weights(measure, name, weights), terms[name]
        column = factors.reshape(-1, *[1] * (measure.weights[name].ndim - 1))
        terms[name] = replace(old, rate=multiply_rate(old.rate * pt.constant(column), 1))
    measure = replace(measure, terms=terms)
    if factors.all() or (factors.any() and any(terms[name].joint for name in names)):
        return finalize_model(move_adjustment_center(measure, names), check=check)
    return finalize_model(
        remove_data(measure, term, factors == 0 if factors.any() else None), check=check
    )


def _validate_weights(measure: Measure, name: str, weights: Any) -> np.ndarray:
    shape, values = measure.weights[name].shape[:1], align_to_term(measure, name, weights)
    if not shape:
        raise GibbsError(f"The loss of {name!r} is one number, so it has no rows. Use renormalize.")
    if values.shape != shape:
        raise GibbsError(
            f"weights has shape {values.shape}, but {name!r} has {shape[0]} rows. Give one weight "
            "for each row."
        )
    factors = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float, na_value=np.nan)
    for is_invalid, problem in (
        (~np.isfinite(factors), "missing or not finite"),
        (factors < 0, "negative"),
    ):
        if is_invalid.any():
            raise GibbsError(
                f"weights for {name!r} are {problem} in rows "
                f"{format_names(np.flatnonzero(is_invalid).tolist())}. Give each a "
                "number of at least 0."
            )
    return factors
