"""Describing a model as a measure, and classifying its Potentials."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.measure import Term, make_unit_rate
from pymc_gibbs.measure.reading import read_measure, require_gibbs
from pymc_gibbs.measure.validation import to_loss, to_names, with_counts
from pymc_gibbs.measure.writing import to_model
from pymc_gibbs.results import PrintableResult


@dataclass(frozen=True, eq=False, repr=False)
class Description(PrintableResult):
    """A model's reference and terms.

    Attributes
    ----------
    lam : float
        One over the sum of all weights. It is NaN if their signs are mixed, or all are zero.
    n : int
        The number of elements in all the losses.
    terms : pandas.DataFrame
        For each term: its ``kind``, its ``n``, its mean ``learning_rate`` and its ``lam``.
    reference : tuple of str
        The variables and Potentials that make up the reference.

    See Also
    --------
    describe : Build a description of a model.
    """

    lam: float
    n: int
    terms: pd.DataFrame
    reference: tuple[str, ...]

    def _get_sections(self) -> list[str | pd.DataFrame]:
        reference = format_names(self.reference)
        heading = f"Gibbs measure with λ = {self.lam:.6g}, n = {self.n}. Reference: {reference}"
        return [heading, self.terms if len(self.terms) else "No terms."]


def describe(model: pm.Model | None = None) -> Description:
    r"""Show a model as a reference and a table of weighted terms.

    .. math:: \frac{dP}{dQ}(\theta) \propto \exp\Big(-\sum_i w_i\, \ell_i(\theta)\Big),
        \qquad \lambda = 1 \Big/ \sum_i w_i

    Parameters
    ----------
    model : pm.Model, optional
        By default, the model in context.

    Returns
    -------
    Description
        With ``lam``, ``n``, ``terms`` and ``reference``.

    See Also
    --------
    classify : Classify plain Potentials, so that they can be described.
    renormalize : Multiply every weight by one power.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> round(pg.describe(model).lam, 3)
    0.333
    """
    measure = read_measure(model, check=False, allow_aggregate=True)
    rows = [
        (
            _get_term_kind(measure.terms[name]),
            int(measure.counts[name].sum()),
            weights.sum() / measure.counts[name].sum() if weights.size else np.nan,
            1 / weights.sum() if (weights > 0).any() != (weights < 0).any() else np.nan,
        )
        for name, weights in measure.weights.items()
    ]
    terms = pd.DataFrame(
        rows,
        index=pd.Index(list(measure.terms), name="term"),
        columns=["kind", "n", "learning_rate", "lam"],
    )
    reference = (*measure.parameters, *measure.factors)
    return Description(measure.lam, int(terms["n"].sum()), terms, reference)


def _get_term_kind(term: Term) -> str:
    return "likelihood" if term.observed else "joint loss" if term.joint else "loss"


def classify(model: pm.Model, *, loss: Any = (), reference: Any = ()) -> pm.Model:
    """Classify plain Potentials as loss terms or as factors of the reference.

    Parameters
    ----------
    model : pm.Model
        It is not modified.
    loss : str or sequence of str
        Potentials that are minus a loss. Each becomes a term with learning rate 1.
    reference : str or sequence of str
        Potentials that are part of the prior. They are never tempered, and count once.

    Returns
    -------
    pm.Model
        A model with the same density, which the rewrites accept.

    See Also
    --------
    Loss : Add a term that needs no classification.
    describe : Show the resulting reference and terms.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pm.Potential("fit", -abs(np.array([1, 2, 3]) - pm.Normal("median")))
    >>> pg.describe(pg.classify(model, loss="fit")).n
    3
    """
    measure = read_measure(model, unclassified=True)
    require_gibbs(measure)
    losses, factors = to_names(loss), to_names(reference)
    if both := [name for name in losses if name in factors]:
        raise GibbsError(f"{format_names(both)} cannot be both loss and reference. Choose one.")
    plain = measure.unclassified
    if unknown := [name for name in losses + factors if name not in plain]:
        raise GibbsError(
            f"{format_names(unknown)} is not a plain Potential of the model. "
            f"Choose among: {format_names(plain) or 'none are left to classify'}."
        )
    counted = {name: with_counts(name, -to_loss(name, plain[name]), None) for name in losses}
    terms = {
        name: Term(loss, make_unit_rate(), counts=term_counts)
        for name, (loss, term_counts) in counted.items()
    }
    return to_model(
        replace(
            measure,
            terms=measure.terms | terms,
            factors=measure.factors | {name: to_loss(name, plain[name]) for name in factors},
            unclassified={name: plain[name] for name in plain if name not in losses + factors},
        )
    )
