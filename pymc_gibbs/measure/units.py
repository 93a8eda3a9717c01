"""Which rows of which terms form one independent unit, such as a subject or a cluster."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.row_identity import hash_data, hash_rows
from pymc_gibbs.measure.rows import Rows
from pymc_gibbs.measure.site_names import (
    get_site_path,
)


@dataclass(frozen=True, eq=False)
class Units:
    """The independent units of a measure.

    Attributes
    ----------
    unit_indices : dict
        For each term, the unit of each of its rows, numbered from 0.
    frequency_weights : ndarray
        The number of identical, independent units that each represents, from the rows' counts.
    description : str
        What was taken as a unit, for printing.
    paired_by_length : list of str
        Terms that were given the same rows by their length alone. That would be wrong for a
        variance if they are separate samples and both are sorted, as by their outcome.
    labels : ndarray
        The label of each group. The groups are the first units.
    """

    unit_indices: dict[str, np.ndarray]
    frequency_weights: np.ndarray
    description: str
    paired_by_length: list[str]
    labels: np.ndarray

    @property
    def count(self) -> int:
        """The number of independent units."""
        return int(self.frequency_weights.sum())

    @classmethod
    def from_measure(cls, measure: Measure, rows: Mapping[str, Rows], groups: Any = None) -> Units:
        """Find the units of the terms in `rows`, or raise if they are ambiguous.

        Terms have the same rows if they have one first dim or, without dims, one length.
        """
        lengths = {name: (*values.shape, 1)[0] for name, values in rows.items()}
        labels = _split_labels_by_term(measure, groups, lengths)
        for name, values in rows.items():
            _check_separate(measure, name, values, is_declared=name in labels)
        counts = {
            n: measure.counts[n].reshape(lengths[n], -1)[:, :1].ravel() for n in rows if lengths[n]
        }
        # Rows that represent different numbers of subjects are not the same subjects.
        sets = {
            name: (key, hash_rows(counts.get(name, np.ones(1))))
            for name, key in assign_row_sets(measure, rows, lengths).items()
        }
        codes, names = pd.factorize(np.concatenate([np.empty(0, dtype=object), *labels.values()]))
        if (codes < 0).any():
            raise GibbsError("groups has missing labels. Give every row a group.")
        group_codes = dict(
            zip(labels, np.split(codes, np.cumsum([lengths[name] for name in labels])))
        )
        known, count = {sets[name]: values for name, values in group_codes.items()}, len(names)
        frequency_weights = [np.zeros(count)]
        for name in counts:
            if sets[name] not in known:
                known[sets[name]], count = count + np.arange(lengths[name]), count + lengths[name]
                frequency_weights.append(counts[name])
            elif name in group_codes:
                frequency_weights[0][group_codes[name][counts[name] > 0]] = 1

        parts = [f"{frequency_weights[0].sum():,.0f} groups"] * bool(labels)
        parts += [f"{sum(values.sum() for values in frequency_weights[1:]):,.0f} rows"] * (
            len(frequency_weights) > 1
        )
        sizes = Counter(sets[name] for name in rows if name not in group_codes)
        shared = [name for name in rows if sizes[sets[name]] > 1]
        sharing = f", where {format_names(shared)} share their rows" if shared else ""
        unit_indices = {
            name: group_codes.get(name, known.get(sets[name], codes[:0])) for name in rows
        }
        paired = _find_terms_paired_by_length(
            measure, rows, {n: sets[n] for n in shared if lengths[n] > 1}
        )
        return cls(
            unit_indices,
            np.concatenate(frequency_weights),
            " and ".join(parts) + sharing,
            paired,
            names,
        )


def _find_terms_paired_by_length(
    measure: Measure, rows: Mapping[str, Rows], sets: Mapping[str, Hashable]
) -> list[str]:
    """Find terms in one of the `sets` of rows that have neither a dim nor data in common."""
    members = defaultdict(list)
    for name, key in sets.items():
        members[key].append(name)
    for names in members.values():
        if len(names) == 1 or all(measure.dims.get(name) for name in names):
            continue
        data = {
            name: {hash_rows(a * 1.0) for a in rows[name].data if np.ptp(a * 1.0)} for name in names
        }
        linked = set(data[names[0]])
        for _ in names:
            linked = linked.union(*(values for values in data.values() if values & linked))
        if unlinked := [name for name in names[1:] if not data[name] & linked]:
            return [names[0], *unlinked]
    return []


def _check_separate(measure: Measure, name: str, rows: Rows, *, is_declared: bool) -> None:
    if measure.is_summed(name):
        raise GibbsError(
            f"The loss of {name!r} is one number, so its rows cannot be told apart. Give the "
            "pointwise losses, unsummed."
        )
    if rows.coupling and rows.joint is None:
        raise GibbsError(
            f"The rows of {name!r} are coupled by the operation {rows.coupling}, so they cannot be "
            "held out or resampled. If they are separate all the same, declare that with "
            "pg.losses.rowwise."
        )
    if rows.coupling_reason and not is_declared:
        raise GibbsError(
            f"The rows of {name!r} may be coupled: {rows.coupling_reason}. If they are "
            "independent, say so with groups=, or name the axes of the loss with dims=."
        )


def assign_row_sets(
    measure: Measure, rows: Mapping[str, Rows], lengths: Mapping[str, int]
) -> dict[str, Hashable]:
    """Give the same key to the terms that have the same rows."""
    dims: dict[str, Any] = {name: (*measure.dims.get(name, ()), None)[0] for name in rows}
    scopes = {name: (get_site_path(name), lengths[name]) for name in rows}
    named: dict[Hashable, set[str]] = {scope: set() for scope in scopes.values()}
    for name in filter(dims.get, rows):
        named[scopes[name]].add(dims[name])
    sets: dict[str, Hashable] = {}
    for name in rows:
        candidates = {dims[name]} if dims[name] else named[scopes[name]]
        if len(candidates) > 1 and lengths[name] > 1:
            raise GibbsError(
                f"The rows of {name!r} could be those of any of the dims "
                f"{format_names(sorted(candidates))}. Give it dims=."
            )
        alone = lengths[name] == 1 and not dims[name]
        sets[name] = ("term", name) if alone else next(iter(candidates), scopes[name])
    # Models that were combined may have been built on the same rows.
    sets_of_length = Counter(length for length, _ in {(lengths[name], sets[name]) for name in rows})
    first: dict[Hashable, str] = {}
    merged = {}
    for name in rows:
        if sets_of_length[lengths[name]] > 1 and (digest := hash_data(rows[name].data)):
            twin = first.setdefault(digest, name)
            if scopes[twin] != scopes[name]:
                merged[sets[name]] = sets[twin]
    return {name: merged.get(key, key) for name, key in sets.items()}


def align_to_index(groups: Any, rows: pd.Index) -> Any:
    """Look up the `rows` in labelled groups that have them all. Other groups are unchanged."""
    series = groups.to_series() if isinstance(groups, xr.DataArray) else groups
    if isinstance(series, pd.Series) and series.index.is_unique and rows.isin(series.index).all():
        return series.reindex(rows).to_numpy()
    return groups


def align_to_term(measure: Measure, name: str, groups: Any) -> np.ndarray:
    """Put labelled values in the order of the rows of the term `name`, if those are labelled."""
    labels = measure.coords.get((*measure.dims.get(name, ()), "")[0])
    # Coords that only number the rows do not identify rows in the groups' table.
    if labels is not None and not (rows := pd.Index(labels)).equals(pd.RangeIndex(len(labels))):
        groups = align_to_index(groups, rows)
    return np.asarray(groups, dtype=object)


def _split_labels_by_term(
    measure: Measure, groups: Any, lengths: Mapping[str, int]
) -> dict[str, np.ndarray]:
    if groups is None:
        return {}
    if not isinstance(groups, Mapping):
        labels = np.asarray(groups, dtype=object)
        if len(lengths) > 1 and labels.shape == (sum(lengths.values()),):
            return dict(zip(lengths, np.split(labels, np.cumsum(list(lengths.values())))))
        groups = dict.fromkeys(lengths, groups)
    result = {name: align_to_term(measure, name, labels) for name, labels in groups.items()}
    for name, labels in result.items():
        if name not in lengths:
            raise GibbsError(f"groups names {name!r}, but the terms are {format_names(lengths)}.")
        if labels.shape != (lengths[name],):
            raise GibbsError(
                f"groups has shape {labels.shape}, but {name!r} has {lengths[name]} rows. Give one "
                "label for each row, or a dict of such labels by term."
            )
    return result
