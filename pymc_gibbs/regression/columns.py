"""What is known of a column, whether it was learned from data or declared."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from hashlib import shake_128
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.validation import validate_number
from pymc_gibbs.regression.table import Level, as_level, as_numbers, levels_of, with_levels

# Enough for every cell of an interaction with the most coefficients allowed to get some.
IMAGINED_ROWS = 2**14
# Enough for a spline to look smooth.
GRID_POINTS = 101
KEYS = ("centre", "scale", "range", "levels")


@dataclass(frozen=True)
class Column:
    """A column of numbers, with a centre and a scale, or of labels, with levels.

    Attributes
    ----------
    centre, scale : float
        A typical value, and a typical distance from it.
    range : pair of float, optional
        Where its values lie.
    levels : list
        The labels. The first is the reference.
    """

    centre: float | None = None
    scale: float | None = None
    range: tuple[float, float] | None = None
    levels: list[Level] | None = None

    @classmethod
    def learn(cls, values: pd.Series, *, as_labels: bool = False) -> Column:
        """Describe a column that `table.select` gave."""
        if as_labels or isinstance(values.dtype, pd.CategoricalDtype):
            return cls(levels=levels_of(values))
        finite = values[np.isfinite(values)].to_numpy()
        if not len(finite) or not np.ptp(finite):
            return cls(float(finite[0]) if len(finite) else 0.0, 1.0)
        # The range is rounded inward, so that a stored coding holds nobody's exact value.
        digits = 2 - int(np.floor(np.log10(finite.std())))
        low, high = np.ceil(finite.min() * 10.0**digits), np.floor(finite.max() * 10.0**digits)
        ends = np.clip(np.array([low, high]) / 10.0**digits, finite.min(), finite.max())
        return cls(float(finite.mean()), float(finite.std()), (float(ends[0]), float(ends[1])))

    @classmethod
    def from_dict(cls, name: str, given: Any) -> Column:
        """Read a declaration, such as ``{"centre": 60, "scale": 10}`` or ``{"levels": [...]}``."""
        keys = set(given) if isinstance(given, Mapping) else set()
        if keys == {"levels"}:
            listed = given["levels"] if isinstance(given["levels"], list | tuple) else []
            levels = [as_level(level) for level in listed]
            if not levels or len({*levels}) < len(levels) or len({*map(str, levels)}) < len(levels):
                raise GibbsError(f"The levels of {name!r} must be a list of distinct labels.")
            return cls(levels=levels)
        if keys - {"range"} != {"centre", "scale"}:
            raise GibbsError(
                f"The column {name!r} needs a centre and a scale (and may have a range), or else "
                f"levels, but has {format_names(sorted(keys)) or repr(given)}."
            )
        centre, scale = (validate_number(given[key], f"The {key} of {name!r}") for key in KEYS[:2])
        if scale <= 0:
            raise GibbsError(f"The scale of {name!r} must be positive, but is {scale}.")
        if "range" not in given:
            return cls(centre, scale)
        ends = [
            validate_number(end, f"Each end of the range of {name!r}")
            for end in np.ravel(given["range"])
        ]
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise GibbsError(f"The range of {name!r} must be a low and a high number.")
        return cls(centre, scale, (ends[0], ends[1]))

    def to_dict(self) -> dict[str, Any]:
        """Give what `from_dict` reads."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    def grid(self) -> list[Any]:
        """List the levels, or values across the range, which is by default two scales each way."""
        if self.centre is None or self.scale is None:
            return list(self.levels or ())
        low, high = self.range or (self.centre - 2 * self.scale, self.centre + 2 * self.scale)
        return np.linspace(low, high, GRID_POINTS).tolist()

    def values(self, given: pd.Series) -> pd.Series:
        """Check data against this column, and give them the type that a formula computes with."""
        if self.centre is not None:
            return pd.Series(as_numbers(given, str(given.name)))
        if self.levels is not None:
            given = pd.Series(with_levels(given, self.levels, str(given.name)).as_ordered())
        is_labels = isinstance(given.dtype, pd.CategoricalDtype)
        if is_labels and not any(isinstance(level, str) for level in given.cat.categories):
            return pd.Series(np.asarray(given))
        return given


def imagined_rows(columns: Mapping[str, Column]) -> pd.DataFrame:
    """Make up independent columns: normal within their range, or with equally common levels."""
    shares = (np.arange(IMAGINED_ROWS) + 0.5) / IMAGINED_ROWS
    rows: dict[str, Any] = {}
    for name, column in columns.items():
        # A hash shuffles alike in every version of NumPy, which a random generator need not.
        keys = np.frombuffer(shake_128(name.encode()).digest(8 * IMAGINED_ROWS), "<u8")
        order = np.argsort(keys, kind="stable")
        if column.levels is not None:
            codes = (shares * len(column.levels)).astype(int)
            rows[name] = pd.Categorical.from_codes(codes[order], column.levels)
            continue
        values = column.centre + column.scale * ndtri(shares)
        if column.range is not None:
            values = np.clip(values, *column.range)
            values[[0, -1]] = column.range
        rows[name] = values[order]
    return pd.DataFrame(rows, index=range(IMAGINED_ROWS))
