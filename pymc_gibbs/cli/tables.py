"""Reading and writing CSV files, in any common delimiter and decimal convention."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files import container
from pymc_gibbs.regression.table import Level

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "."}
TRUTHS = {"true": "1", "false": "0"}
PLAIN_NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?"
# Such as 1,234 and 1.234, which are a thousand in one country and one in another.
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"


def read_text(path: Path, max_count: int = -1) -> str:
    """Read up to `max_count` characters of a file that is not a private key."""
    if container.is_key_file(path):
        raise GibbsError(f"{str(path)!r} is a private key. Pass it only as --key.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            return unicodedata.normalize("NFC", file.read(max_count))
    except UnicodeDecodeError as error:
        raise GibbsError(
            f"{str(path)!r} is not text in UTF-8. Save it with that encoding."
        ) from error


class Table:
    """A CSV file's cells as trimmed text, indexed by their rows' numbers."""

    def __init__(self, path: Path) -> None:
        self.name, text = repr(str(path)), io.StringIO(read_text(path).lstrip("\n"))
        try:
            cells = pd.read_csv(
                text, sep=None, engine="python", header=None, dtype=str, na_filter=False
            )
        except (ValueError, csv.Error) as error:
            raise GibbsError(
                f"{self.name} is not a table ({error}). It needs the columns' names in its first "
                "line, and as many fields in every line."
            ) from error
        cells = cells.apply(lambda column: column.str.strip())
        cells.index += 1
        cells = cells[(cells.fillna("") != "").any(axis=1)]
        if len(cells) < 2:
            raise GibbsError(f"{self.name} has no rows below the columns' names.")
        self.names, self.cells = cells.iloc[0].fillna("").tolist(), cells.iloc[1:]

    def get_column(self, name: str) -> pd.Series:
        """Find a column by its name, in any letter case."""
        matches = [index for index, item in enumerate(self.names) if item == name]
        matches = matches or [
            index for index, item in enumerate(self.names) if item.casefold() == name.casefold()
        ]
        if len(matches) != 1:
            raise GibbsError(
                f"{self.name} has {len(matches) or 'no'} columns named {name!r}. Its first line "
                f"must name each column once, and has {format_names(self.names)}."
            )
        values = self.cells.iloc[:, matches[0]].rename(name)
        self._reject_invalid(
            values, values.isna(), "the row ends before it. Is the file cut short?"
        )
        return values

    def _reject_invalid(self, values: pd.Series, invalid: pd.Series, reason: str) -> None:
        if invalid.any():
            row = invalid.idxmax()
            raise GibbsError(
                f"{self.name} has {values[row]!r} for {values.name!r} in row {row}: {reason}"
            )

    def read_strings(self, name: str) -> pd.Series:
        """A column of any labels, with NaN where they are missing."""
        values = self.get_column(name)
        return values.mask(values.str.casefold().isin(MISSING))

    def is_numeric(self, name: str) -> bool:
        """Whether most of a column's values are written as numbers."""
        return bool(
            self.read_strings(name).dropna().str.fullmatch(PLAIN_NUMBER, case=False).mean() > 0.5
        )

    def read_numbers(self, name: str, center: float | None = None) -> pd.Series:
        """A column of numbers, with decimal points or commas. `center` is a typical one."""
        cells = self.read_strings(name).dropna()
        values = cells.str.casefold().replace(TRUTHS).str.replace("−", "-")
        plain = "Write plain numbers, with no units and no thousands separators."
        self._reject_invalid(
            cells, ~values.str.fullmatch(PLAIN_NUMBER), f"that is not a number. {plain}"
        )
        numbers = values.str.replace(",", ".").astype(float)
        commas, points = values.str.contains(","), values.str.contains(".", regex=False)
        self._reject_invalid(
            cells, commas & points.any(), f"other rows have a decimal point. {plain}"
        )
        marked, grouped = commas | points, values.str.fullmatch(GROUPED)
        if marked.any() and grouped[marked].all():
            readings = numbers, numbers.mask(marked, 1000 * numbers)
            gaps = [np.abs(item - center).mean() if center is not None else 0 for item in readings]
            if gaps[1] < gaps[0] or (commas.any() and center is None):
                self._reject_invalid(cells, marked, f"that may be thousands or a decimal. {plain}")
        return numbers.reindex(self.cells.index)

    def read_labels(self, name: str, levels: Sequence[Level], *, closed: bool = True) -> pd.Series:
        """A column of `levels`, in any letter case. Unless it is `closed`, it may have others."""
        cells = self.get_column(name)
        known = {_normalize_label(str(level)): level for level in levels} | {
            str(item): item for item in levels
        }
        matches = {
            item: known.get(item, known.get(_normalize_label(item))) for item in cells.unique()
        }
        others = [
            item
            for item, level in matches.items()
            if level is None and item.casefold() not in MISSING
        ]
        if closed:
            reason = f"the study's levels are {format_names(levels)}. Recode it, or leave it empty."
            self._reject_invalid(cells, cells.isin(others), reason)
        matches |= {item: item.casefold() for item in others}
        return pd.Series([matches[item] for item in cells], cells.index, dtype=object)


def _normalize_label(label: str) -> str:
    """One text for the ways in which a label is written, such as 1, 1.0 and TRUE."""
    label = TRUTHS.get(label.casefold(), label.casefold())
    try:
        return repr(float(label.replace(",", ".")))
    except ValueError:
        return label


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV whose labels a spreadsheet will not take for formulas, numbers or dates."""

    def quote_labels(labels: Iterable[object]) -> list[object]:
        return [
            f"'{item}" if isinstance(item, str) and not item[:1].isalpha() else item
            for item in labels
        ]

    flat = table.reset_index()
    container.write_atomically(path, flat.apply(quote_labels).to_csv(index=False).encode())
