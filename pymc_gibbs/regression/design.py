"""The design matrix that a coding makes of some rows."""

import warnings
from dataclasses import dataclass
from math import prod
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor, Term

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.numerics.threads import GLOBAL_STATE_LOCK
from pymc_gibbs.regression.coding import Coding, unwrapped
from pymc_gibbs.regression.expression import Expression
from pymc_gibbs.regression.table import as_numbers, with_levels

# The design is dense, and the sandwich is a square matrix of this size.
MOST_COEFFICIENTS = 1000
# Splines of these kinds sum to one, so beside an intercept they lose their first column.
SUM_TO_ONE = ("cr", "cs", "cc")


@dataclass(frozen=True, eq=False)
class Design:
    """The numbers that a coding makes of some rows.

    Attributes
    ----------
    matrix : array of shape (rows, coefficients)
    names : list of str
        The name of each coefficient, such as ``region[T.south]``.
    terms : list of str
        The term that each comes from, such as ``region``.
    """

    matrix: np.ndarray
    names: list[str]
    terms: list[str]


def make_design(
    coding: Coding, terms: list[tuple[Expression, ...]], rows: pd.DataFrame, *, check: bool = True
) -> Design:
    """Code some `terms` of the formula for complete rows. Without `check`, it may give NaN."""
    values, widths = {}, {}
    for label, factor in coding.formula.factors.items():
        value = coding.evaluate(factor, rows)
        if label in coding.levels:
            coded = pd.Series(with_levels(unwrapped(value), coding.levels[label], label))
            contrasts = getattr(value, "__formulaic_metadata__", None)
            values[label] = FactorValues(coded, metadata=contrasts) if contrasts else coded
            widths[label] = len(coding.levels[label]) - 1
        else:
            values[label], matrix = _numeric(factor, value)
            widths[label] = matrix.shape[1]
            if check:
                coding.check_finite(factor, matrix, rows)
    labels = [[factor.label for factor in term] for term in terms]
    names = [":".join(term) or "Intercept" for term in labels]
    sizes = [prod(widths[label] for label in term) for term in labels]
    if sum(sizes) > MOST_COEFFICIENTS:
        raise GibbsError(
            f"The term {names[np.argmax(sizes)]!r} has {max(sizes):,} coefficients, and a formula "
            f"may have {MOST_COEFFICIENTS:,} in all. If it names clusters, pass it as groups=."
        )
    # Formulaic only looks the factors up, and evaluates nothing.
    one = [Factor("1", eval_method="literal")]
    lookups = [Term([Factor(own, eval_method="lookup") for own in term] or one) for term in labels]
    try:
        with (
            GLOBAL_STATE_LOCK,
            warnings.catch_warnings(action="error", category=DataMismatchWarning),
        ):
            made = formulaic.Formula(lookups).get_model_matrix(
                pd.DataFrame(index=range(len(rows))),
                context=values,
                output="numpy",
                na_action="ignore",
            )
    except DataMismatchWarning as error:
        listed = format_names(label for label in values if "levels=" in label)
        raise GibbsError(
            f"The data have a level that {listed} leaves out. List every level."
        ) from error
    except ValueError as error:
        raise GibbsError(f"The formula {coding.formula.text!r} cannot be coded: {error}") from error
    owners = [name for name, own in zip(names, made.model_spec.structure) for _ in own.columns]
    return Design(np.asarray(made, dtype=float), list(made.model_spec.column_names), owners)


def _numeric(factor: Expression, value: Any) -> tuple[Any, np.ndarray]:
    """Return a numeric factor for formulaic, and as a matrix. Columns count from 0, as in patsy."""
    bare = unwrapped(value)
    array = as_numbers(
        np.column_stack([*bare.values()]) if isinstance(bare, dict) else bare, factor.label
    )
    if array.ndim == 1:
        return array, array[:, None]
    spans = getattr(getattr(value, "__formulaic_metadata__", None), "spans_intercept", False)
    spans |= factor.function in SUM_TO_ONE and "constraints=" not in factor.label
    columns = dict(enumerate(array.T))
    return FactorValues(columns, kind="numerical", spans_intercept=spans, drop_field=0), array
