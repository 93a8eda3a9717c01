"""Match the variables of two runs, element by element."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.labels import find_label_order
from pymc_gibbs.measure.validation import select_names, to_names


def get_posterior(run: xr.DataTree | xr.Dataset, label: str) -> xr.Dataset:
    """Return the posterior draws, truncated to the shortest chain if chains are NaN-padded."""
    draws = run
    if isinstance(run, xr.DataTree):
        draws = run.children.get("posterior", run).to_dataset()
    if not isinstance(draws, xr.Dataset) or not {"chain", "draw"} <= set(draws.dims):
        raise GibbsError(
            f"Run {label} has no posterior group with chain and draw dims. "
            "Pass the DataTree that pg.sample or pm.sample returned."
        )
    drawn = np.zeros((draws.sizes["chain"], draws.sizes["draw"]), bool)
    for values in draws.data_vars.values():
        if values.dtype.kind == "f" and _is_sampled(values):
            present = values.notnull().transpose("chain", "draw", ...).values
            drawn |= present.any(axis=tuple(range(2, present.ndim)))
    complete = np.flatnonzero(drawn.all(axis=0))
    return draws.isel(draw=slice(complete[-1] + 1)) if complete.size else draws


def _is_sampled(values: xr.DataArray) -> bool:
    return values.dtype.kind in "biuf" and values.size > 0 and {"chain", "draw"} <= set(values.dims)


def is_stuck(draws: xr.Dataset) -> bool:
    """Whether every variable keeps its first value throughout each chain."""
    sampled = filter(_is_sampled, draws.data_vars.values())
    return all((values == values.isel(draw=0)).all() for values in sampled)


def choose_variables(
    a: xr.Dataset, b: xr.Dataset, var_names: str | Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """Return the variables to compare, and the selected ones that one run has no draws of."""
    known = [str(name) for name in {**a.data_vars, **b.data_vars}]
    shared = {name for name in known if all(name in r and _is_sampled(r[name]) for r in (a, b))}
    selected = select_names(var_names, known, known)
    requested = [] if var_names is None else to_names(var_names)
    if absent := [name for name in requested if name in selected and name not in shared]:
        raise GibbsError(
            f"var_names has {format_names(absent)}, which the runs don't both have draws of. "
            f"Choose from {format_names(sorted(shared))}."
        )
    if not shared.intersection(selected):
        raise GibbsError(
            f"The runs share no variable to compare: a has {format_names(a.data_vars)} and b has "
            f"{format_names(b.data_vars)}. Give them the same names, and leave one in var_names."
        )
    return [n for n in selected if n in shared], [n for n in selected if n not in shared]


def align_variables(a: xr.DataArray, b: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Transpose both to (..., chain, draw), with the elements of b in the order of a's labels."""
    a, b = a.transpose(..., "chain", "draw"), b.transpose(..., "chain", "draw")
    remedy = f"Make them agree, or leave it out with var_names=['~{a.name}']."
    shapes = f"{a.name!r} has shape {a.shape[:-2]} in run a and {b.shape[:-2]} in run b. {remedy}"
    if a.ndim != b.ndim:
        raise GibbsError(shapes)
    unmatched = (dim for dim in b.dims if dim not in a.dims)
    b = b.transpose(*(dim if dim in b.dims else next(unmatched) for dim in a.dims))
    if a.shape[:-2] != b.shape[:-2]:
        raise GibbsError(shapes)
    for dim_a, dim_b in zip(a.dims[:-2], b.dims[:-2], strict=True):
        unnamed = dim_a != dim_b and any(f"{a.name}_dim_" in str(d) for d in (dim_a, dim_b))
        if unnamed or dim_a not in a.indexes or dim_b not in b.indexes:
            continue
        labels_a, labels_b = a.indexes[dim_a], b.indexes[dim_b]
        if (order := find_label_order(labels_b, labels_a)) is None:
            raise GibbsError(
                f"The dim {dim_a!r} of {a.name!r} has labels {format_names(labels_a)} in run a and "
                f"{format_names(labels_b)} in run b. {remedy}"
            )
        b = b.isel({dim_b: order})
    return a, b


def iter_elements(a: xr.DataArray, b: xr.DataArray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the label of each scalar element of two aligned variables, and its draws in each."""
    values_a, values_b = a.values, b.values
    precision = max(np.finfo(v.dtype).eps if v.dtype.kind == "f" else 0 for v in (a, b))
    labels = itertools.product(*(a.get_index(dim) for dim in a.dims[:-2]))
    for position, label in zip(np.ndindex(a.shape[:-2]), labels, strict=True):
        x, y = values_a[position].astype(float), values_b[position].astype(float)
        low, high = np.minimum(x.min(), y.min()), np.maximum(x.max(), y.max())
        if np.isfinite([low, high]).all() and high - low <= 8 * precision * abs(high):
            x[:] = y[:] = high  # A constant up to rounding, such as the sum of a simplex.
        yield f"{a.name}[{', '.join(map(str, label))}]" if label else str(a.name), x, y
