"""A first version of a study file, from the coordinator's data."""

import json
from typing import Any

import numpy as np
import pandas as pd

from pymc_gibbs.cli.tables import Table
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.regression.coding import Coding
from pymc_gibbs.regression.declaration import declare
from pymc_gibbs.regression.formula import Formula, names_in
from pymc_gibbs.regression.losses import Loss
from pymc_gibbs.regression.table import as_level, complete, levels_of, select

# A column with more levels is probably a subject id, which must not appear in a shared file.
MAX_LEVELS = 50
# A spline's range extends this many scales past the coordinator's, to cover other sites' values.
RANGE_MARGIN = 2


def draft_study(
    table: Table, text: str, loss: str, options: dict[str, Any], person: str | None
) -> str:
    """Write the text of a study file."""
    formula = Formula.parse(text, [name for name in table.names if name and name != person])
    formula.check()
    if person is not None:
        table.get_column(person)
    last, chosen = formula.outcome[-1], Loss.of(loss, options)
    needed = names_in([last, *formula.factors.values()])
    frame = pd.DataFrame({name: _read_values(table, name) for name in needed})
    rows = complete(select(frame, needed))[0]
    labelled = [
        f.arguments[0].label for f in formula.factors.values() if f.function in ("C", "factor")
    ]
    splined = names_in(f for f in formula.factors.values() if "bs(" in f.label)
    columns = {
        name: _declare_column(rows[name], as_labels=name in labelled, bounded=name in splined)
        for name in names_in(formula.factors.values())
    }
    outcome = Coding(formula, {}).evaluate(last, rows)
    if chosen.is_binary:
        chosen = chosen.with_event(outcome, last.label)
        options = options | {"event": chosen.event}
        if last.is_column and len(chosen.levels or ()) > 1:
            columns[last.label] = {"levels": chosen.levels}
    else:
        numbers = Coding(formula, {}).numbers(last, rows)
        columns[last.label] = _declare_column(pd.Series(numbers, name=last.label))
    options = {key: value for key, value in options.items() if value is not None}
    declare(formula.text, columns, loss=loss, **options)

    settings = {"formula": formula.text, "loss": loss, **options}
    lines = [f"{key} = {_format_toml(value)}" for key, value in settings.items()]
    lines += [
        f"person = {_format_toml(person)}"
        if person
        else '# person = "id"  # if a person has several rows',
        "",
        "# Every site will see this file. List every level that any site has, the reference first.",
        "# Centres and scales need only be approximate. Results are in the data's own units.",
        "[columns]",
        *(f"{_format_key(name)} = {_format_toml(column)}" for name, column in columns.items()),
        "",
        '# One line for each site, three at least, such as: north = "its public key"',
        "[sites]",
    ]
    return "\n".join(lines)


def _read_values(table: Table, name: str) -> pd.Series:
    if table.is_numeric(name):
        return table.read_numbers(name)
    values = table.read_strings(name)
    return values.groupby(values.str.casefold()).transform("first")


def _declare_column(
    values: pd.Series, *, as_labels: bool = False, bounded: bool = False
) -> dict[str, Any]:
    if as_labels or isinstance(values.dtype, pd.CategoricalDtype):
        levels = levels_of(values)
        if len(levels) > MAX_LEVELS:
            raise GibbsError(
                f"{values.name!r} has {len(levels)} different labels, and a study may list "
                f"{MAX_LEVELS}. Merge them or, if they name subjects, pass it as --person."
            )
        return {"levels": levels}
    # One or two significant digits suffice numerically, and disclose no subject's value.
    scale = float(f"{values.std(ddof=0) or 1.0:.1g}")
    digits = 1 - int(np.floor(np.log10(2 * scale)))
    center = float(f"{round(values.mean(), digits) or values.mean():.12g}")
    column: dict[str, Any] = {"centre": as_level(center), "scale": as_level(scale)}
    if bounded:
        low, high = np.floor(values.min() / scale), np.ceil(values.max() / scale)
        ends = (low - RANGE_MARGIN) * scale, (high + RANGE_MARGIN) * scale
        column["range"] = [as_level(round(end, digits)) for end in ends]
    return column


def _format_key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _format_toml(name)


def _format_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
