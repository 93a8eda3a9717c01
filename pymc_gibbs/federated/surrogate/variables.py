"""The shared variables as a message describes them, and the alignment of two descriptions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import sha256
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.surrogate.reparameterization import POSITIVE, REAL, SIMPLEX, UNIT
from pymc_gibbs.graph.traversal import get_inputs
from pymc_gibbs.measure.labels import find_label_order
from pymc_gibbs.measure.support import BOX, Support

MAX_COORDINATES = 400
DEPENDENT = "bounds that depend on other variables"
CHOLESKY = "cholesky-cov-packed"
# Supports that stay the same when their elements are put in another order.
SYMMETRIC = (BOX, "simplex", "zerosum")


@dataclass(frozen=True, eq=False)
class VariableInfo:
    """A shared variable.

    Attributes
    ----------
    name : str
    shape : tuple of int
    dims, labels : tuple
        The name and the labels of each axis, or None where it has none.
    lower, upper : ndarray
        The bounds of each raveled element.
    structure : str
        "box" if the bounds are the whole support, and otherwise the name of the constraint.
    coding : str
        A digest of what its meaning takes from the data, such as a factor's levels, if anything.
    """

    name: str
    shape: tuple[int, ...]
    dims: tuple[str | None, ...]
    labels: tuple[tuple[str, ...] | None, ...]
    lower: np.ndarray
    upper: np.ndarray
    structure: str
    coding: str = ""

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def ranges(self) -> np.ndarray:
        """The range of each element, for `Reparameterization`."""
        if "simplex" in self.structure:
            return np.full(self.size, SIMPLEX)
        positive = np.where((self.upper <= 1) & (self.structure == BOX), UNIT, POSITIVE)
        return np.where((self.lower >= 0) & (self.upper > self.lower), positive, REAL)

    def list_element_names(self) -> list[str]:
        """A name such as ``beta[age]`` for each element."""
        axes = [labels or range(length) for labels, length in zip(self.labels, self.shape)]
        elements = [
            ", ".join(str(a[i]) for a, i in zip(axes, index)) for index in np.ndindex(self.shape)
        ]
        return [f"{self.name}[{element}]" if self.shape else self.name for element in elements]


def get_ranges(variables: Sequence[VariableInfo]) -> np.ndarray:
    """The `ranges` of all the variables, concatenated."""
    return np.concatenate([variable.ranges for variable in variables])


def mark_scalars(variables: Sequence[VariableInfo]) -> np.ndarray:
    """Which elements are a variable by themselves."""
    return np.concatenate([np.full(v.size, v.size == 1) for v in variables])


def ravel_values(variables: Sequence[VariableInfo], values: dict[str, np.ndarray]) -> np.ndarray:
    """Join batches of the variables' values into one matrix."""
    return np.concatenate([values[v.name].reshape(-1, v.size) for v in variables], axis=1)


def unravel_values(variables: Sequence[VariableInfo], x: np.ndarray) -> dict[str, np.ndarray]:
    """Invert `ravel_values`."""
    parts = np.split(x, np.cumsum([variable.size for variable in variables])[:-1], axis=1)
    return {v.name: part.reshape(len(x), *v.shape) for v, part in zip(variables, parts)}


def describe_variables(density: Density, names: Collection[str]) -> tuple[VariableInfo, ...]:
    """Describe some of a density's variables, in the order of their names."""
    measure, space = density.measure, density.space
    size = sum(prod(space.shapes[name]) for name in names)
    if size > MAX_COORDINATES:
        raise GibbsError(
            f"The shared variables have {size} elements, and a message holds at most "
            f"{MAX_COORDINATES}. Name those that belong to one site in local=."
        )
    variables = []
    for name in sorted(names):
        shape, support = space.shapes[name], Support.from_prior(measure, name)
        parameter = measure.parameters[name]
        rv, transform = parameter.rv, parameter.transform
        forward = rv if transform is None else transform.forward(rv, *get_inputs(rv))
        structure = (
            DEPENDENT if set(measure.find_parents([forward])) - {name} else support.structure
        )
        dims = tuple(measure.dims.get(name) or (None,) * len(shape))
        labels = tuple(_to_text_labels(measure.coords.get(dim or "")) for dim in dims)
        bounds = support.lower.flatten(), support.upper.ravel()
        if structure == CHOLESKY:  # Its diagonal holds standard deviations.
            rows, columns = np.tril_indices(int(np.sqrt(2 * shape[-1])))
            bounds[0].reshape(shape)[..., rows == columns] = 0.0
        coding = parameter.coding and sha256(parameter.coding.encode()).hexdigest()[:16]
        variables.append(VariableInfo(name, shape, dims, labels, *bounds, structure, coding))
    return tuple(variables)


def _to_text_labels(labels: Any) -> tuple[str, ...] | None:
    if labels is None:
        return None
    index = pd.Index(list(labels), tupleize_cols=False)
    return tuple(str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in index)


def align_columns(
    source: Sequence[VariableInfo],
    target: Sequence[VariableInfo],
    origin: str,
    destination: str,
    unused: Collection[str] = (),
) -> np.ndarray:
    """Return the columns that turn values laid out as ``source`` into values for ``target``.

    ``origin`` and ``destination`` say whose variables they are, for errors. The source's support
    must lie within the target's. It may also have variables that the target leaves ``unused``.
    """
    by_name = {variable.name: variable for variable in source}
    if by_name.keys() - set(unused) != {variable.name for variable in target}:
        raise GibbsError(
            f"The variables of {destination} are {format_names(v.name for v in target)}, but those "
            f"of {origin} are {format_names(by_name)}. Use the same names everywhere, and name a "
            "site's own variables in local=."
        )
    starts = dict(zip(by_name, np.cumsum([0, *(variable.size for variable in source)])))
    columns = []
    for target_variable in target:
        order = _compute_order(by_name[target_variable.name], target_variable, origin, destination)
        _check_support(by_name[target_variable.name], target_variable, order, origin, destination)
        columns.append(starts[target_variable.name] + order)
    return np.concatenate(columns)


def check_coding(
    first: Sequence[VariableInfo], second: Sequence[VariableInfo], subject: str
) -> None:
    """Require that two sites' coefficients multiply the same columns, for the same event."""
    codings = {variable.name: variable.coding for variable in first}
    if differ := [v.name for v in second if codings.get(v.name, v.coding) != v.coding]:
        raise GibbsError(
            f"{subject} have another coding of {format_names(differ)}. Code every data set alike: "
            "give transforms fixed constants, knots and bounds, give factors the same levels, and "
            "give a binary outcome as 0 and 1."
        )


def _compute_order(
    source_variable: VariableInfo, target_variable: VariableInfo, origin: str, destination: str
) -> np.ndarray:
    axes = list(range(len(source_variable.shape)))
    if (
        source_variable.dims != target_variable.dims
        and None not in source_variable.dims
        and set(source_variable.dims) == set(target_variable.dims)
    ):
        axes = [source_variable.dims.index(dim) for dim in target_variable.dims]
    order = np.arange(source_variable.size).reshape(source_variable.shape).transpose(axes)
    for axis, (source_labels, target_labels) in enumerate(
        zip((source_variable.labels[a] for a in axes), target_variable.labels)
    ):
        if source_labels is None or target_labels is None:
            continue
        if (label_order := find_label_order(source_labels, target_labels)) is None:
            raise GibbsError(
                f"The dim {target_variable.dims[axis]!r} of {target_variable.name!r} has the "
                f"labels {format_names(target_labels)} in {destination}, but "
                f"{format_names(source_labels)} in {origin}. Give every model the same labels, "
                "even those that a site has no rows for."
            )
        order = order.take(label_order, axis=axis)
    if order.shape != target_variable.shape:
        raise GibbsError(
            f"{target_variable.name!r} has the shape {target_variable.shape} in {destination}, but "
            f"{source_variable.shape} in {origin}. Give it one shape, or name it in local=."
        )
    if target_variable.structure not in SYMMETRIC and (np.diff(order.ravel()) < 0).any():
        raise GibbsError(
            f"The dims {target_variable.dims} of {target_variable.name!r} are in another order in "
            f"{destination} than in {origin}, and its constraint depends on the order. Use the "
            "same coords everywhere."
        )
    return order.ravel()


def _check_support(
    source_variable: VariableInfo,
    target_variable: VariableInfo,
    order: np.ndarray,
    origin: str,
    destination: str,
) -> None:
    lower, upper = source_variable.lower[order], source_variable.upper[order]
    below = (lower < target_variable.lower) & ~np.isclose(
        lower, target_variable.lower, rtol=1e-9, atol=0
    )
    above = (upper > target_variable.upper) & ~np.isclose(
        upper, target_variable.upper, rtol=1e-9, atol=0
    )
    below &= target_variable.structure != CHOLESKY  # Files of version 1 do not give its bounds.
    if (
        below.any()
        or above.any()
        or target_variable.structure not in (BOX, source_variable.structure)
    ):
        raise GibbsError(
            f"The prior of {target_variable.name!r} in {origin} "
            f"({_describe_support(source_variable)}) has mass where its prior in {destination} "
            f"({_describe_support(target_variable)}) has none, so Q ≪ Q_k fails: that site says "
            "nothing about such values. Narrow the reference, or widen the site's prior."
        )


def _describe_support(variable: VariableInfo) -> str:
    span = f"from {variable.lower.min():g} to {variable.upper.max():g}"
    return span if variable.structure == BOX else f"{variable.structure}, {span}"
