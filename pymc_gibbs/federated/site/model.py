"""What a site's model says about its variables and its rows."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.surrogate.surrogate import generate_seeded_normals
from pymc_gibbs.graph.traversal import get_inputs, get_value, is_data, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.units import Units

# A row with more duplicates than this does not identify a subject.
MAX_DUPLICATES = 4
MAX_NAME_LENGTH = 200


def _collect_ancestor_names(measure: Measure, graphs: Iterable[Tensor]) -> set[str]:
    return {
        measure.names[ancestor] for ancestor in list_ancestors(graphs) if ancestor in measure.names
    }


def find_private_variables(measure: Measure, local: Collection[str]) -> list[str]:
    """List the local variables: those in `local`, those marked as local, and missing values."""
    if unknown := [name for name in local if name not in measure.parameters]:
        raise GibbsError(
            f"local names {format_names(unknown)}, which is no free variable of the model."
        )
    missing = measure.imputed
    return [n for n, p in measure.parameters.items() if p.local or n in local or n in missing]


def split_variables(measure: Measure, local: Collection[str]) -> tuple[list[str], list[str]]:
    """Name the variables that a message is about, and those that are integrated out.

    Hyperpriors that only shape the site's own prior are neither.
    """
    private = find_private_variables(measure, local)
    public = {n: p.rv for n, p in measure.parameters.items() if n not in private}
    above = _collect_ancestor_names(
        measure, [parent for rv in public.values() for parent in get_inputs(rv)]
    )
    if parents := [name for name in private if name in above]:
        raise GibbsError(
            f"The prior of a shared variable depends on the local {format_names(parents)}. Name "
            "that variable in local= too, or take its parents out of local=."
        )
    consumers = [measure.build_loss(term) for term in measure.terms.values()]
    consumers += [parent for name in private for parent in get_inputs(measure.parameters[name].rv)]
    consumers += [
        f for f in measure.factors.values() if set(measure.find_parents([f])) & set(private)
    ]
    used = set(measure.find_parents(consumers))
    if used.isdisjoint(public):
        raise GibbsError(
            "The model's losses involve no shared variable, so there is nothing to send."
        )
    return [name for name in public if name in used or name not in above], private


def extract_shared_prior(measure: Measure, private: Collection[str]) -> Measure:
    """The prior of the variables that are not `private`, without the site's rows."""
    parameters = {name: p for name, p in measure.parameters.items() if name not in private}
    factors = {
        name: factor
        for name, factor in measure.factors.items()
        if set(measure.find_parents([factor])) <= parameters.keys()
    }
    dims = {name: measure.dims[name] for name in parameters if name in measure.dims}
    used = [
        dim
        for dim in measure.coords
        if any(dim in variable_dims for variable_dims in dims.values())
    ]
    return replace(
        measure,
        parameters=parameters,
        factors=factors,
        terms={},
        data={},
        deterministics={},
        dims=dims,
        coords={dim: measure.coords[dim] for dim in used},
        lengths={dim: measure.lengths[dim] for dim in used},
    ).freeze_data()


def assign_subject_ids(density: Density, groups: Any) -> tuple[np.ndarray, np.ndarray, bool]:
    """Assign a subject id to each element of the loss. A scalar loss is one subject.

    Also return each id's frequency weight, and whether the subjects are known to be independent.
    """
    measure = density.measure
    summed = [name for name in density.rows if measure.is_summed(name)]
    independent = not summed and not any(
        (term_rows.coupling and term_rows.joint is None)
        or (term_rows.coupling_reason and groups is None)
        for term_rows in density.rows.values()
    )
    # A site's loss is only ever evaluated whole, so its rows may be coupled.
    rows = {
        name: replace(term_rows, coupling=None, coupling_reason=None)
        for name, term_rows in density.rows.items()
        if name not in summed
    }
    units = Units.from_measure(measure, rows, groups)
    alone = {
        name: np.array([len(units.frequency_weights) + index]) for index, name in enumerate(summed)
    }
    frequency_weights = np.append(units.frequency_weights, np.ones(len(summed)))
    return (
        density.expand_to_elements(units.unit_indices | alone),
        frequency_weights,
        independent and not units.paired_by_length,
    )


def _make_fixed_points(density: Density, count: int) -> np.ndarray:
    noise = generate_seeded_normals("fingerprint", (count, density.size))
    return density.space.origin + noise * np.geomspace(0.01, 3, count)[:, None]


def compute_fingerprint(density: Density, subject_ids: np.ndarray | None = None) -> str:
    """Identify a loss by its values at fixed points, whatever the order of its rows."""
    points = _make_fixed_points(density, 32)
    values = density.evaluate(points, gradient=False).loss
    if subject_ids is not None:
        values = np.append(
            values, np.sum(np.bincount(subject_ids, density.compute_losses(points[:1])[0]) ** 2)
        )
    # Ten digits hide the rounding that depends on the order, and show one row among millions.
    return sha256(" ".join(f"{value:.9e}" for value in values).encode()).hexdigest()[:16]


def merge_duplicate_subjects(density: Density, subject_ids: np.ndarray) -> np.ndarray:
    """Give duplicate rows one subject id, if most rows are unique and so are identifiable."""
    losses = density.compute_losses(_make_fixed_points(density, 4))
    signatures = np.column_stack([np.bincount(subject_ids, loss) for loss in losses])
    # Single precision hides the rounding that depends on a row's position.
    _, first, group, multiplicities = np.unique(
        signatures.astype(np.float32),
        axis=0,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    merged = (multiplicities[group] <= MAX_DUPLICATES) & (len(first) > len(signatures) / 2)
    return np.where(merged, first[group], np.arange(len(signatures)))[subject_ids]


def iter_data_columns(density: Density) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each column of the data that has a value for every row of a term, with that term."""
    for name, rows in density.rows.items():
        count, term = (*rows.shape, 1)[0], density.measure.terms[name]
        graphs = [g for g in (term.source, term.observations) if g is not None]
        for leaf in filter(is_data, list_ancestors(graphs, density.measure.names)):
            value = get_value(leaf)
            if count > 1 and count in value.shape and value.dtype.kind in "biuf":
                columns = np.moveaxis(value, value.shape.index(count), -1).reshape(-1, count)
                yield from ((name, column) for column in columns if (column != column[0]).any())


def count_data_values(density: Density) -> int:
    """Count the numbers in a site's data, leaving out constant and repeated columns."""
    sizes = {hash(c.astype(float).tobytes()): len(c) for _, c in iter_data_columns(density)}
    return sum(sizes.values())


def count_elements(measure: Measure) -> int | None:
    """The number of elements in the loss, or None if a term is one number that may hide many."""
    if any(map(measure.is_summed, measure.terms)):
        return None
    return int(
        sum(measure.counts[name][weights != 0].sum() for name, weights in measure.weights.items())
    )


def list_distinct_weights(measure: Measure) -> tuple[float, ...]:
    """The terms' distinct weights by name, or nothing if they differ by row, and so are data."""
    distinct: list[float] = []
    for name in sorted(measure.weights):
        counted = measure.weights[name] != 0
        weights = measure.weights[name][counted] / measure.counts[name][counted]
        if weights.size and not np.allclose(weights, weights[0], rtol=1e-9, atol=0):
            return ()
        if weights.size and not np.isclose(distinct, weights[0], rtol=1e-9, atol=0).any():
            distinct.append(float(weights[0]))
    return tuple(distinct)


def validate_site_name(site: Any) -> str:
    """Check a site's name."""
    name = str(site)
    if site is None or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise GibbsError(
            f"site must be a name of 1 to {MAX_NAME_LENGTH} characters, but is {site!r}."
        )
    return name
