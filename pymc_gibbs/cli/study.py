"""The study file, which makes every site code its data alike."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gibbs.cli.tables import Table, read_text
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files.message import Round
from pymc_gibbs.federated.opening import make_first_round
from pymc_gibbs.measure.loss import Loss
from pymc_gibbs.regression.columns import Column
from pymc_gibbs.regression.declaration import declare
from pymc_gibbs.regression.formula import names_in
from pymc_gibbs.regression.regression import Regression, digest
from pymc_gibbs.regression.table import complete, select

MAX_CHARACTERS = 2**20
NUMBER = (int, float)
LOSS_OPTIONS: dict[str, Any] = {
    "event": (str, *NUMBER),
    "quantile": (list, *NUMBER),
    "delta": NUMBER,
    "ties": str,
}
KEYS: dict[str, Any] = LOSS_OPTIONS | {
    **dict.fromkeys(["formula", "loss", "person", "title"], str),
    **dict.fromkeys(["columns", "sites", "priors"], dict),
    "robust": bool,
    "max_distortion": NUMBER,
}
# A site whose median is this many of the study's scales from its centre has other units.
MAX_MEDIAN_DISTANCE = 10.0
# Up to this many nonzero values may sum to the last row by coincidence.
MAX_COINCIDENT_VALUES = 5


@dataclass(frozen=True, eq=False)
class Study:
    """What a study file says. Its `digest` does not depend on comments, spacing or order."""

    regression: Regression
    columns: dict[str, Column]
    sites: dict[str, str]
    person: str | None
    robust: bool
    max_distortion: float
    digest: str

    @classmethod
    def from_file(cls, path: Path) -> Study:
        """Read a study file, which may be untrusted: nothing in it is run as code."""
        text = read_text(path, MAX_CHARACTERS + 1)
        try:
            if len(text) > MAX_CHARACTERS:
                raise GibbsError(f"It has over {MAX_CHARACTERS:,} characters.")
            return cls._from_dict(tomllib.loads(text))
        except (GibbsError, tomllib.TOMLDecodeError, RecursionError) as error:
            raise GibbsError(f"{str(path)!r} is not a valid study file. {error}") from error

    @classmethod
    def _from_dict(cls, content: dict[str, Any]) -> Study:
        if unknown := [key for key in content if key not in KEYS]:
            raise GibbsError(
                f"It has {format_names(unknown)}, but its keys are {format_names(KEYS, len(KEYS))}."
            )
        if wrong := [key for key, value in content.items() if not isinstance(value, KEYS[key])]:
            raise GibbsError(f"The value of {format_names(wrong)} is of the wrong type.")
        if absent := [key for key in ("formula", "sites") if not content.get(key)]:
            raise GibbsError(
                f"It needs {format_names(absent)}. Each line under [sites] is a public key."
            )
        limit = float(content.get("max_distortion", 0.05))
        if not 0 < limit < np.inf:
            raise GibbsError(f"max_distortion must be a positive number, but is {limit}.")
        declared = content.get("columns", {})
        regression = declare(
            content["formula"],
            declared,
            loss=content.get("loss", "squared"),
            priors=content.get("priors"),
            **{key: content[key] for key in LOSS_OPTIONS if key in content},
        )
        columns = {
            name: Column.from_dict(name, declaration) for name, declaration in declared.items()
        }
        sites = dict(make_first_round(content["sites"]).keys)
        settings = sites, content.get("person"), content.get("robust", True), limit
        identity = digest([regression.identity, content.get("title"), *settings])
        return cls(regression, columns, *settings, identity[:32])

    def check_same_study(self, study_round: Round, path: Path) -> None:
        """Reject a file of another study."""
        if study_round.study != self.digest:
            raise GibbsError(
                f"{str(path)!r} is from another study, or from another version of the study file: "
                f"its digest is {study_round.study!r}, and this study's is {self.digest!r}. Every "
                "site needs the same study file, with the same roster."
            )
        if dict(study_round.keys) != self.sites:
            raise GibbsError(
                f"{str(path)!r} has another roster than the study's. Ask the coordinator why."
            )

    def build_model(self, path: Path) -> tuple[pm.Model, np.ndarray | None, str]:
        """Return the model of a site's CSV, each row's subject id, and a one-line report."""
        table, regression = Table(path), self.regression
        frame = pd.DataFrame({name: self._read_column(table, name) for name in regression.columns})
        frame = select(frame, frame.columns)
        if self.person is not None:
            frame[f"{self.person} (person)"] = table.read_strings(self.person).to_numpy()
        rows, missing = complete(frame)
        if _has_total_row(rows.select_dtypes("number").to_numpy()):
            raise GibbsError(f"The last row of {table.name} is the total of the others. Remove it.")
        subject_ids = None if self.person is None else pd.factorize(rows.iloc[:, -1])[0]
        report = f"Read {len(rows):,} rows"
        report += "" if subject_ids is None else f" of {subject_ids.max() + 1:,} subjects"
        events = regression.outcome(rows).y.sum() if regression.loss.is_binary else None
        report += "." if events is None else f", with {events:,.0f} events."
        if missing:
            by_column = ", ".join(f"{name}: {count:,}" for name, count in missing.items())
            report += f" Dropped {len(frame) - len(rows):,} with missing values ({by_column})."
        if regression.loss.name == "cox" and not events:  # No row is ever compared with another.
            with regression.model() as model:
                Loss("loss", np.zeros(regression.design(rows).shape) @ model["beta"])
            return model, subject_ids, report
        return regression.model(rows), subject_ids, report

    def _read_column(self, table: Table, name: str) -> pd.Series:
        column, loss = self.columns.get(name, Column()), self.regression.loss
        formula = self.regression.coding.formula
        if column.levels is not None:
            return table.read_labels(name, column.levels)
        if name == formula.outcome[-1].label and isinstance(loss.event, str):
            return table.read_labels(name, [loss.event], closed=False)
        if name in names_in(formula.strata) and not table.is_numeric(name):
            return table.read_labels(name, [], closed=False)
        numbers = table.read_numbers(name, column.centre)
        if (
            column.scale
            and abs(numbers.median() - column.centre) > MAX_MEDIAN_DISTANCE * column.scale
        ):
            raise GibbsError(
                f"The median of {name!r} in {table.name} is {numbers.median():g}, but the study "
                f"has the centre {column.centre:g} and the scale {column.scale:g}. Convert it to "
                "the study's units."
            )
        return numbers


def _has_total_row(numbers: np.ndarray) -> bool:
    """Whether the last row is the sum of the others in every column."""
    above, last = numbers[:-1], numbers[-1]
    return bool(np.allclose(last, above.sum(axis=0)) and (above != 0).sum() > MAX_COINCIDENT_VALUES)
