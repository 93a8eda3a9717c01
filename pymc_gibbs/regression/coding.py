"""The coding of a formula: all that turns any data set into the same columns of numbers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.regression.columns import Column, imagined_rows
from pymc_gibbs.regression.expression import Expression
from pymc_gibbs.regression.formula import Formula, names_in
from pymc_gibbs.regression.table import (
    Level,
    as_numbers,
    check_not_numbers_as_text,
    levels_of,
    tidy,
)

# Transforms learn from a frequency table as from its rows, thinned to about this many.
MOST_EXPANDED_ROWS = 1_000_000
# A row's value may differ by this share of the largest when it is computed among other rows.
ROUNDING = 1e-10


@dataclass(frozen=True, eq=False)
class Coding:
    """A formula, with what it has learned from data or was told.

    Attributes
    ----------
    formula : Formula
    columns : dict
        The predictors' columns.
    levels : dict
        The levels of each categorical factor.
    states : dict
        What each transform has learned, such as the knots of a spline.
    constants : dict
        The user's numbers and lists that the formula names.
    context : dict
        The user's functions and other objects that it names. These are not stored.
    """

    formula: Formula
    columns: dict[str, Column]
    levels: dict[str, list[Level]] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def learn(
        cls,
        formula: Formula,
        rows: pd.DataFrame,
        counts: np.ndarray | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Coding:
        """Learn from complete `rows`, as `table.select` gives them."""
        context = dict(context or {})
        constants = {name: _plain(value) for name, value in context.items() if _is_constant(value)}
        context = {name: value for name, value in context.items() if name not in constants}
        if counts is not None:
            repeats = np.ceil(counts * min(1, MOST_EXPANDED_ROWS / counts.sum())).astype(int)
            rows = rows.iloc[np.repeat(np.arange(len(rows)), repeats)]
        factors = formula.factors.values()
        labelled = {
            f.arguments[0].label for f in factors if f.function in ("C", "factor") and f.arguments
        }
        columns = {
            name: Column.learn(rows[name], as_labels=name in labelled)
            for name in names_in([*factors, *formula.offsets])
            if name in rows
        }
        coding = cls(formula, columns, constants=constants, context=context)._trained(rows)
        for expression in formula.expressions:
            if not expression.is_column:
                coding._check_row_by_row(expression, rows)
        return coding

    @classmethod
    def declare(cls, formula: Formula, columns: Mapping[str, Column]) -> Coding:
        """Code the declared `columns`. Transforms learn from rows that are imagined from them."""
        needed = names_in(formula.factors.values())
        if missing := [name for name in needed if name not in columns]:
            raise GibbsError(
                f"The column {format_names(missing)} is not declared. Give its centre and scale, "
                "or its levels."
            )
        for factor in formula.factors.values():
            first = factor.arguments[0] if factor.function in ("C", "factor") else None
            if first is not None and first.is_column and columns[first.label].levels is None:
                raise GibbsError(
                    f"{factor.label} needs the levels of {first.label!r}. Declare them."
                )
        own = {name: columns[name] for name in needed}
        return cls(formula, own)._trained(imagined_rows(columns))

    def _trained(self, rows: pd.DataFrame) -> Coding:
        states: dict[str, Any] = {}
        levels = {}
        for expression in self.formula.expressions:
            is_factor = self.formula.factors.get(expression.label) is expression
            if is_factor or all(name in rows or name in self.given for name in expression.names):
                value = self._compute(expression, rows, states)
            if is_factor and (own := self._levels(expression, value, rows)) is not None:
                levels[expression.label] = own
        return replace(self, levels=levels, states=_plain(states))

    def _levels(self, factor: Expression, value: Any, rows: pd.DataFrame) -> list[Level] | None:
        """Return the levels of a factor, or None if it is numeric."""
        if factor.is_column:
            is_labels = isinstance(rows[factor.label].dtype, pd.CategoricalDtype)
            levels = self.columns[factor.label].levels if is_labels else None
        elif factor.function in ("C", "factor"):
            levels = levels_of(tidy(value.__wrapped__, factor.label))
        else:
            is_labels = np.ndim(value) == 1 and pd.Series(unwrapped(value)).dtype.kind not in "iuf"
            levels = levels_of(tidy(unwrapped(value), factor.label)) if is_labels else None
        if levels is not None and len(levels) < 2:
            raise GibbsError(
                f"{factor.label!r} has only the level {format_names(levels)}, so its effect cannot "
                "be estimated. Leave it out of the formula."
            )
        return levels

    def _check_row_by_row(self, expression: Expression, rows: pd.DataFrame) -> None:
        """Refuse a term that looks beyond its own row, as ``x - x.mean()`` or an array does."""
        whole = _as_table(self.evaluate(expression, rows))
        for part in (slice(0, 1), slice(-1, None), slice(0, None, 2), slice(1, None, 2)):
            try:
                own = _as_table(self.evaluate(expression, rows.iloc[part]))
                is_same = _are_close(own, whole[part])
            except GibbsError:
                is_same = False
            if not is_same:
                raise GibbsError(
                    f"The term {expression.label!r} depends on other rows than its own, or on an "
                    "array outside the data, so it would mean something else for new data. Use "
                    "center(), scale() or fixed numbers, or make it a column of the data."
                )

    @property
    def given(self) -> dict[str, Any]:
        """The values of the names that are not columns."""
        return self.constants | self.context

    @property
    def typical(self) -> dict[str, Any]:
        """Each predictor's centre, or its first level."""
        return {
            name: own.levels[0] if own.levels else own.centre for name, own in self.columns.items()
        }

    def needs(self, expressions: list[Expression]) -> list[str]:
        """Name the columns that some of the formula's expressions read."""
        return [name for name in names_in(expressions) if name not in self.given]

    def _compute(self, expression: Expression, rows: pd.DataFrame, states: dict[str, Any]) -> Any:
        columns = {
            name: self.columns.get(name, Column()).values(rows[name].reset_index(drop=True))
            for name in self.needs([expression])
        }
        try:
            return expression.evaluate(self.given | columns, states)
        except GibbsError:
            for name, values in columns.items():
                check_not_numbers_as_text(values, name)
            raise

    def evaluate(self, expression: Expression, rows: pd.DataFrame) -> Any:
        """Compute one of the formula's expressions for complete rows."""
        states = _restored(self.states)
        value = self._compute(expression, rows, states)
        if len(states) > len(self.states):
            raise GibbsError(
                f"{expression.label!r} would learn from each data set anew. Declare the centre and "
                f"the scale of {format_names(self.needs([expression]))}."
            )
        bare = unwrapped(value)
        first = next(iter(bare.values())) if isinstance(bare, dict) else bare
        if np.shape(first)[:1] != (len(rows),):
            raise GibbsError(f"The term {expression.label!r} must give one value for each row.")
        return value

    def numbers(self, expression: Expression, rows: pd.DataFrame) -> np.ndarray:
        """Compute an expression that must give one finite number for each row."""
        values = as_numbers(unwrapped(self.evaluate(expression, rows)), expression.label)
        if values.ndim > 1:
            raise GibbsError(f"{expression.label!r} must be one column.")
        self.check_finite(expression, values, rows)
        return values

    def offset(self, rows: pd.DataFrame) -> np.ndarray:
        """Add up the offsets."""
        return sum((self.numbers(own, rows) for own in self.formula.offsets), np.zeros(len(rows)))

    def check_finite(self, expression: Expression, values: np.ndarray, rows: pd.DataFrame) -> None:
        """Refuse values such as the log of 0, naming the first row's data."""
        bad = ~np.isfinite(values).reshape(len(rows), -1).all(axis=1)
        if bad.any():
            first = rows[bad].iloc[0]
            where = ", ".join(f"{name} = {first[name]}" for name in self.needs([expression]))
            remedy = "Drop or recode those rows."
            if "bs(" in expression.label:
                remedy = (
                    "A spline ends at its bounds: widen them with lower_bound= and upper_bound=."
                )
            raise GibbsError(
                f"{expression.label!r} is not finite in {bad.sum()} of the rows, the first with "
                f"{where}. {remedy}"
            )

    def to_dict(self) -> dict[str, Any]:
        """Describe it in JSON's types."""
        return {
            "formula": self.formula.text,
            "columns": {name: column.to_dict() for name, column in self.columns.items()},
            "levels": self.levels,
            "states": self.states,
            "constants": self.constants,
            "context": list(self.context),
        }

    @classmethod
    def from_dict(
        cls,
        stored: Mapping[str, Any],
        context: Mapping[str, Any] | None = None,
        *,
        trusted: bool = False,
    ) -> Coding:
        """Restore what `to_dict` gave. Unless it is `trusted`, check that it runs no code."""
        context = context or {}
        if absent := [name for name in stored["context"] if name not in context]:
            given = ", ".join(f"{name!r}: ..." for name in absent)
            raise GibbsError(
                f"The formula uses your own {format_names(absent)}. Pass context={{{given}}}."
            )
        context = {name: context[name] for name in stored["context"]}
        formula = Formula.parse(stored["formula"])
        if not trusted:
            formula.check(context)
        columns = {name: Column.from_dict(name, own) for name, own in stored["columns"].items()}
        return cls(
            formula, columns, stored["levels"], stored["states"], stored["constants"], context
        )


def unwrapped(value: Any) -> Any:
    """Take a factor's values out of formulaic's wrapper."""
    return value.__wrapped__ if isinstance(value, FactorValues) else value


def _as_table(value: Any) -> np.ndarray:
    table = pd.DataFrame(unwrapped(value))
    is_numeric = all(dtype.kind in "biuf" for dtype in table.dtypes)
    return table.astype(float if is_numeric else str).to_numpy()


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.dtype != float:
        return pd.DataFrame(first).equals(pd.DataFrame(second))
    rounding = ROUNDING * np.abs(second[np.isfinite(second)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=rounding, equal_nan=True)


def _is_constant(value: Any) -> bool:
    return isinstance(value, str | int | float | np.number) or (
        isinstance(value, list | tuple | np.ndarray)
        and np.ndim(value) > 0
        and all(map(_is_constant, value))
    )


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def _restored(state: Any) -> Any:
    """Undo what JSON does to a transform's state, on a copy."""
    if isinstance(state, dict):
        return {int(key) if key.isdigit() else key: _restored(own) for key, own in state.items()}
    return np.array(state) if isinstance(state, list) else state
