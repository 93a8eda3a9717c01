"""Converting between points in a density's coordinates and ArviZ DataTrees."""

from collections.abc import Collection
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_base import make_attrs

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.deterministics import compute_deterministics
from pymc_gibbs.density.verification import verify_density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.graph.traversal import is_sparse_data, list_ancestors
from pymc_gibbs.measure.bambi import with_offset
from pymc_gibbs.measure.labels import find_label_order
from pymc_gibbs.measure.measure import Measure

type Seed = int | np.random.Generator | None


def make_generator(random_seed: Any) -> np.random.Generator:
    """Make a generator as PyMC does: one that is passed in is copied, not advanced."""
    return pm.util.get_random_generator(random_seed)


def make_dataset(
    measure: Measure, values: dict[str, np.ndarray], sample_dims: list[str]
) -> xr.Dataset:
    """Give arrays the dims and coords that their variables have in the model."""
    variables, coords = {}, {}
    for name, value in values.items():
        variable_dims = measure.dims.get(name) or [None] * (value.ndim - len(sample_dims))
        dims = [
            *sample_dims,
            *(dim or f"{name}_dim_{axis}" for axis, dim in enumerate(variable_dims)),
        ]
        variables[name] = dims, value
        for dim, length in zip(dims, value.shape):
            labels = measure.coords.get(dim)
            if labels is not None and len(labels) != length:
                raise GibbsError(
                    f"{name!r} has {length} elements along {dim!r}, which has {len(labels)} "
                    "labels. Give the dim one label for each."
                )
            if dim not in coords:
                coords[dim] = (
                    np.arange(length) if labels is None else pd.Index(labels, tupleize_cols=False)
                )
    # ArviZ's converter merges the variables one by one, which is slow for many sites.
    return xr.Dataset(variables, coords, make_attrs(sample_dims=sample_dims))


def split_elements(dataset: xr.Dataset, dim: str) -> dict[str, np.ndarray]:
    """Return the values along `dim` of each scalar element, under a name such as ``beta[age]``."""
    result = {}
    for name, values in dataset.items():
        elements = values.transpose(..., dim)
        array, labels = elements.to_numpy(), [elements[item].to_numpy() for item in elements.dims]
        for index in np.ndindex(array.shape[:-1]):
            element = ", ".join(str(item[i]) for item, i in zip(labels, index))
            result[f"{name}[{element}]" if index else str(name)] = array[index]
    return result


def to_datatree(
    density: Density, points: np.ndarray, var_names: Collection[str] | None = None
) -> xr.DataTree:
    """Turn points of shape (chains, draws, size) into a posterior, with the model's data.

    The result shares memory with `points`.
    """
    measure = density.measure
    flat = points.reshape(-1, density.size)
    verify_density(density, flat)
    names = [*measure.parameters, *measure.deterministics] if var_names is None else var_names
    values = density.space.constrain(flat, copy=False)
    values |= compute_deterministics(
        density, flat, [n for n in measure.deterministics if n in names]
    )
    posterior = {n: values[n].reshape(*points.shape[:2], *values[n].shape[1:]) for n in names}
    groups = {"posterior": make_dataset(measure, posterior, ["chain", "draw"])}
    groups["posterior"].attrs["evaluator"] = "pytensor" if density.is_fallback else "batched"
    return xr.DataTree.from_dict(groups | make_data_groups(measure))


def make_data_groups(measure: Measure) -> dict[str, xr.Dataset]:
    """Return a measure's data, as the groups of a DataTree."""
    observed = {name: term.observations for name, term in measure.terms.items() if term.observed}
    observed_ancestors = set(list_ancestors(observed.values()))
    constant = {
        name: data
        for name, data in measure.data.items()
        if data not in observed_ancestors and not is_sparse_data(data)
    }
    groups = {}
    for group, graphs in (("observed_data", observed), ("constant_data", constant)):
        if graphs:
            arrays = [array.copy() for array in evaluate_graphs(list(graphs.values()))]
            groups[group] = make_dataset(measure, dict(zip(graphs, arrays)), [])
    return groups


def get_posterior_values(
    measure: Measure, idata: Any, shapes: dict[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """Return the draws of some variables as (chains, draws, ...), aligned to the model's coords."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise GibbsError("idata must be a DataTree with a posterior group, as pg.sample returns.")
    posterior = idata["posterior"].to_dataset()
    for name in (name for name in shapes if name not in posterior):
        posterior = with_offset(posterior, measure, name)
    if missing := [name for name in shapes if name not in posterior.data_vars]:
        raise GibbsError(
            f"The posterior has no draws of {format_names(missing)}. Sample this model, and keep "
            "all its free variables."
        )
    values = {}
    for name, shape in shapes.items():
        draws = posterior[name]
        if not {"chain", "draw"} <= set(draws.dims):
            raise GibbsError(f"The draws of {name!r} need the dims chain and draw.")
        dims = [dim for dim in measure.dims.get(name, ()) if dim in draws.dims]
        draws = draws.transpose("chain", "draw", ..., *(dims if len(dims) == len(shape) else ()))
        for dim in dims:
            labels = measure.coords[dim]
            if labels is not None and dim in draws.indexes:
                if (order := find_label_order(draws.indexes[dim], labels)) is not None:
                    draws = draws.isel({dim: order})
                elif list(map(str, draws.indexes[dim])) != list(map(str, labels)):
                    raise GibbsError(
                        f"The draws of {name!r} have other labels along {dim!r} than the model. "
                        "Pass the draws of this model."
                    )
        if draws.shape[2:] != shape:
            raise GibbsError(
                f"The draws of {name!r} have shape {draws.shape[2:]}, but the model's variable has "
                f"shape {shape}. Pass the draws of this model."
            )
        values[name] = draws.to_numpy()
        if not np.isfinite(values[name]).all():
            raise GibbsError(f"The draws of {name!r} are not all finite. Sample the model again.")
    return values


def to_points(density: Density, idata: Any, *, allow_outside: bool = False) -> np.ndarray:
    """Return a posterior as points of shape (chains, draws, size), NaN outside the support."""
    space = density.space
    values = get_posterior_values(density.measure, idata, space.shapes)
    leading = next(iter(values.values())).shape[:2]
    flat = {name: value.reshape(prod(leading), *value.shape[2:]) for name, value in values.items()}
    points = space.unconstrain(flat)
    outside = [name for name, span in space.slices.items() if np.isnan(points[:, span]).any()]
    if outside and not allow_outside:
        raise GibbsError(
            f"Some draws of {format_names(outside)} lie outside the model's support. Pass the "
            "draws of this model."
        )
    return clip_infinite_coordinates(points).reshape(*leading, density.size)


def clip_infinite_coordinates(points: np.ndarray) -> np.ndarray:
    """Replace the infinite coordinates of values that were rounded onto a bound."""
    return np.nan_to_num(points, nan=np.nan, posinf=36.0, neginf=-700.0)


def count_total_draws(draws: int, chains: int) -> int:
    """Validate `draws` and `chains`, and return their product."""
    if not all(isinstance(count, int | np.integer) and count > 0 for count in (draws, chains)):
        raise GibbsError(
            f"draws and chains must be positive integers, but are {draws} and {chains}."
        )
    return draws * chains
