"""What `fit` is given, checked and cut down to the rows and the columns that it uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.regression.formula import Formula, names_in
from pymc_gibbs.regression.regression import Regression
from pymc_gibbs.regression.table import (
    as_frame,
    as_numbers,
    check_not_numbers_as_text,
    complete,
    select,
)

# What to write in place of a function of R's.
FROM_R = {
    "c": "Write a list, as in knots=[30, 60].",
    "cbind": "Give the events and the other outcomes a row each, and pass counts=.",
    "relevel": 'Write C(column, Treatment("level")).',
    **dict.fromkeys(["cluster", "frailty"], "Leave it out, and pass that column as groups=."),
    **dict.fromkeys(["s", "pspline", "rcs"], "For a spline, write ns(column, df=4)."),
}


@dataclass(frozen=True, eq=False)
class Inputs:
    """A formula with its complete rows.

    Attributes
    ----------
    context : dict
        The caller's functions and constants that the formula names.
    groups : str, optional
        The column of the rows that names their clusters.
    dropped : str
        A sentence on the rows that have missing values, if there are any.
    """

    formula: Formula
    context: dict[str, Any]
    rows: pd.DataFrame
    groups: str | None
    counts: np.ndarray | None
    dropped: str

    @classmethod
    def of(cls, text: str, data: Any, groups: Any, counts: Any, scope: Mapping[str, Any]) -> Inputs:
        """Read the arguments of `fit`, whose caller has the variables in `scope`."""
        frame, taken = as_frame(data), [own for own in (groups, counts) if isinstance(own, str)]
        formula = Formula.parse(text, [name for name in frame if name not in taken])
        context = _context(formula, frame, scope)
        names = [name for name in names_in(formula.expressions) if name not in context]
        frame, groups = _with_column(frame, groups, "groups")
        frame, counts = _with_column(frame, counts, "counts")
        if groups in frame and groups not in names:  # A date or a long number is a label here.
            frame = frame.astype({groups: "string"})
        rows, missing = complete(select(frame, [*names, *filter(None, [groups, counts])]))
        rows.index = frame.index[rows.index]
        where = ", ".join(f"{name}: {count:,}" for name, count in missing.items())
        dropped = f" Dropped {len(frame) - len(rows):,} with missing values ({where})."
        if counts is not None:
            counts = _as_counts(rows[counts], counts)
            rows, counts = rows[counts > 0], counts[counts > 0]
        _check_text(formula, frame, rows)
        return cls(formula, context, rows, groups, counts, dropped if missing else "")

    @property
    def units(self) -> np.ndarray | None:
        """The number of each row's cluster."""
        return None if self.groups is None else pd.factorize(self.rows[self.groups])[0]

    def describe(self, regression: Regression) -> str:
        """Count the rows, the events and the clusters, for a printout."""
        rows, groups = self.rows, self.groups
        counts = np.ones(len(rows)) if self.counts is None else self.counts
        text = f"{counts.sum():,.0f} rows"
        if regression.loss.is_binary:
            text += f" with {regression.outcome(rows).y @ counts:,.0f} events"
        if groups is not None:
            text += f", in {rows[groups].nunique():,} groups"
            text += "" if groups == "groups=" else f" by {groups}"
        return f"{text}.{self.dropped}"


def _context(formula: Formula, frame: pd.DataFrame, scope: Mapping[str, Any]) -> dict[str, Any]:
    """Find the caller's functions and constants that the formula names. Columns come first."""
    context = {}
    for expression in formula.expressions:
        for name in expression.names:
            if name in expression.called and name not in scope:
                raise GibbsError(
                    f"The term {expression.label!r} calls {name!r}, which is not defined. "
                    + FROM_R.get(name, "Define it, or compute the column beforehand.")
                )
            is_outside = name not in frame and name in scope and not expression.is_column
            if name in expression.called or is_outside:
                context[name] = scope[name]
        # A variable that happens to have a missing column's name must not stand in for it.
        if not set(expression.names) & set(frame):
            select(
                frame, [name for name in expression.names[::-1] if name not in expression.called]
            )
    return context


def _with_column(frame: pd.DataFrame, given: Any, argument: str) -> tuple[pd.DataFrame, str | None]:
    """Accept a column's name, or its values."""
    if given is None or isinstance(given, str):
        return frame, given
    if np.shape(given) != (len(frame),):
        raise GibbsError(
            f"{argument} must be the name of one column, or have a value for each of the "
            f"{len(frame)} rows, but has the shape {np.shape(given)}."
        )
    if isinstance(given, pd.Series) and not given.index.equals(frame.index):
        raise GibbsError(
            f"{argument} has another index than the data. Pass a column's name, or an array."
        )
    name = f"{argument}="
    return frame.assign(**{name: np.asarray(given)}), name


def _as_counts(values: pd.Series, name: str) -> np.ndarray:
    counts = as_numbers(values, name)
    if (
        not (np.isfinite(counts) & (counts >= 0) & (counts == np.round(counts))).all()
        or not counts.any()
    ):
        raise GibbsError(
            f"The counts in {name!r} must be whole numbers, none negative and not all 0."
        )
    return counts


def _check_text(formula: Formula, frame: pd.DataFrame, rows: pd.DataFrame) -> None:
    """Check the predictors that are text, unless they are declared as categories."""
    for name, factor in formula.factors.items():
        is_labels = factor.is_column and isinstance(rows[name].dtype, pd.CategoricalDtype)
        if is_labels and not isinstance(frame[name].dtype, pd.CategoricalDtype):
            check_not_numbers_as_text(rows[name], name, may_be_grades=True)
