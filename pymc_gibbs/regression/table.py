"""Data as people hold them, turned into columns of numbers or of labels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from difflib import get_close_matches
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pymc_gibbs.errors import GibbsError, format_names

type Level = str | bool | int | float

# A number as a spreadsheet may have written it: "1,5", " 12 ", "$1,200.00", "3e4" or "45%".
NUMBER = re.compile(r"\s*[-+−]?[$€£]?\s*[\d.,' ]*\d\.?([eE][-+]?\d+)?\s*[%$€£]?\s*")
# Up to this many labels such as "0", "1", "2" and "3+" are grades, and not damaged numbers.
MOST_GRADES = 12
# From here on, floats skip some whole numbers.
LARGEST_WHOLE = 2**53


def as_frame(data: Any) -> pd.DataFrame:
    """Accept a pandas or polars data frame, or anything else that is a table by columns."""
    if hasattr(data, "to_pandas"):
        data = pd.DataFrame(data.to_pandas())
        # Polars lists unordered categories as it meets them, which depends on the rows' order.
        for name, column in data.select_dtypes("category").items():
            if not column.cat.ordered:
                data[name] = column.cat.reorder_categories(sorted(column.cat.categories))
    elif isinstance(data, Mapping | list | np.ndarray | pd.Series):
        one_row = isinstance(data, Mapping) and all(map(np.isscalar, data.values()))
        try:
            data = pd.DataFrame([data] if one_row else data)
        except ValueError as error:
            raise GibbsError(f"The data are not a table: {error}.") from error
    if not isinstance(data, pd.DataFrame):
        raise GibbsError(f"The data must be a data frame, but are a {type(data).__name__}.")
    return data.rename(columns=str)


def select(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Take some columns, each as floats or as a Categorical, with the rows numbered from 0."""
    columns = {}
    for name in names:
        if name not in frame.columns:
            folded = {own.casefold(): own for own in frame.columns}
            close = [folded[own] for own in get_close_matches(name.casefold(), folded, 1)]
            hint = (
                f"Did you mean {close[0]!r}?"
                if close
                else f"They have {format_names(frame.columns)}."
            )
            if name in frame.index.names:
                hint = "It is in the index: pass data.reset_index()."
            raise GibbsError(f"The data have no column {name!r}. {hint}")
        if frame[name].ndim > 1:
            raise GibbsError(f"The data have several columns named {name!r}. Rename them.")
        columns[name] = tidy(frame[name], name)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)))


def tidy(values: Any, name: str) -> np.ndarray | pd.Categorical:
    """Convert to floats or, for text, booleans and categories, to labels. Blank text is missing."""
    column = pd.Series(values)
    if column.dtype.kind in "iuf":
        return _as_floats(column, name)
    if column.dtype.kind in "mMc":
        raise GibbsError(
            f"{name!r} has the type {column.dtype}. Convert it to numbers, such as days, or text."
        )
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    try:
        codes, found = pd.factorize(column, sort=is_declared)
    except TypeError as error:
        raise GibbsError(f"{name!r} must hold one number or label in each row.") from error
    if not is_declared and all(map(_is_number, found)):
        return np.append(_as_floats(pd.Series(found), name), np.nan)[codes]
    levels = [as_level(value) for value in found]
    if not is_declared and len({type(level) for level in levels}) > 1:
        levels = [str(level) for level in levels]
    kept = list(dict.fromkeys(level for level in levels if str(level).strip()))
    index = pd.Index(kept if is_declared else sorted(kept))
    codes = np.append(index.get_indexer(levels), -1)[codes]
    return pd.Categorical.from_codes(codes, index, ordered=is_declared and column.cat.ordered)


def _as_floats(column: pd.Series, name: str) -> np.ndarray:
    """Convert numbers, unless that would merge identifiers."""
    floats = column.to_numpy(float, na_value=np.nan)
    if (np.abs(floats) >= LARGEST_WHOLE).any() and pd.Series(floats).nunique() < column.nunique():
        raise GibbsError(
            f"{name!r} holds whole numbers that are too long to tell apart as floats. Convert it "
            'with .astype("category") if they are labels, or else with .astype(float).'
        )
    return floats


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def as_level(value: Any) -> Level:
    """Give a label a type that JSON keeps. A whole number is the same label as float or integer."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if _is_number(value):
        return int(value) if float(value).is_integer() else float(value)
    return str(value)


def levels_of(values: Any) -> list[Level]:
    """List the labels that occur, in the order of their categories, or else sorted."""
    return [as_level(v) for v in pd.Categorical(values).remove_unused_categories().categories]


def with_levels(values: Any, levels: Sequence[Level], name: str) -> pd.Categorical:
    """Code labels by `levels`. The text "2" is the level 2, and 1 is the level True."""
    position = {key: at for at, level in enumerate(levels) for key in (str(level), level)}
    labels = pd.Categorical(values).remove_unused_categories()
    found = levels_of(labels)
    known = [position.get(level, position.get(str(level), -1)) for level in found]
    if unseen := [level for level, at in zip(found, known) if at < 0]:
        raise GibbsError(
            f"{name!r} has the level {format_names(unseen)}, which the model does not know. Its "
            f"levels are {format_names(levels)}. Recode or drop those rows."
        )
    return pd.Categorical.from_codes(np.append(known, -1).astype(int)[labels.codes], list(levels))


def as_numbers(values: Any, name: str) -> np.ndarray:
    """Convert to floats, with booleans as 0 and 1, or say that `name` holds text."""
    values = values if np.ndim(values) > 1 else tidy(values, name)
    if isinstance(values, pd.Categorical):
        check_not_numbers_as_text(values, name)
        if text := [level for level in levels_of(values) if isinstance(level, str)]:
            raise GibbsError(
                f"{name!r} must hold numbers, but holds {format_names(text, 3)}. Recode it."
            )
    return np.asarray(values, dtype=float)


def check_not_numbers_as_text(values: Any, name: str, *, may_be_grades: bool = False) -> None:
    """Refuse text that is mostly numbers, which would get a coefficient for each value."""
    text = [level for level in levels_of(values) if isinstance(level, str)]
    others = [level for level in text if not NUMBER.fullmatch(level)]
    are_grades = may_be_grades and others and len(text) <= MOST_GRADES
    if 2 * len(others) < len(text) and not are_grades:
        cause = f", perhaps because of {format_names(others, 3)}" if others else ""
        numbers = format_names([level for level in text if level not in others][:3])
        raise GibbsError(
            f"{name!r} holds numbers stored as text, such as {numbers}{cause}. Convert it with "
            f"pd.to_numeric or, if they are labels, write C({name}) in the formula."
        )


def complete(frame: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, int]]:
    """Drop the rows that have a missing value, and count the missing values of each column."""
    absent = frame.isna()
    missing = {str(name): int(count) for name, count in absent.sum().items() if count}
    if absent.any(axis=1).all():
        cause = f"Values are missing in {format_names(missing)}." if missing else "They are empty."
        raise GibbsError(f"The data have no complete row. {cause}")
    return frame[~absent.any(axis=1)], missing
