"""Turn what users pass to a loss into float64 tensors whose shapes and values are checked."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.pytensorf import resolve_shapes
from pytensor.compile import Mode, SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor import as_xtensor
from pytensor.xtensor.type import XTensorVariable

from pymc_gibbs.errors import GibbsError

type Tensor = Any
"""A PyTensor tensor, or a ``pymc.dims`` tensor with named dims."""

type Dims = tuple[str, ...] | None


def to_plain_tensor(variable: Any) -> Tensor:
    """Convert to a tensor, dropping the dims of a ``pymc.dims`` variable."""
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def apply_pointwise(
    formula: Callable[..., Tensor], loss: str, y: Any, /, **operands: Any
) -> Tensor:
    """Apply ``formula(y, *operands)`` with one result for each element of ``y``.

    The result has named dims if any argument has.
    """
    dims = get_named_dims(loss, y, *operands.values())
    y = to_tensor(y, f"{loss}: y", dims)
    tensors = [
        assert_matching_shape(to_tensor(value, f"{loss}: {name}", dims), y, f"{loss}: {name}")
        for name, value in operands.items()
    ]
    return with_dims(formula(y, *tensors), dims)


def get_named_dims(loss: str, y: Any, *operands: Any) -> Dims:
    """Return the dims of the loss when it is written with ``pymc.dims``, otherwise None."""
    named = [value.dims for value in (y, *operands) if isinstance(value, XTensorVariable)]
    if not named:
        return None
    y_dims = y.dims if isinstance(y, XTensorVariable | xr.DataArray) else None
    dims = tuple(map(str, y_dims or max(named, key=len)))
    if y_dims is None and dims and (ndim := to_tensor(y, f"{loss}: y").ndim) not in (0, len(dims)):
        raise GibbsError(
            f"{loss}: y has {ndim} unnamed axes, but the other arguments have dims {dims}. "
            "Name the axes of y, with pymc.dims.Data or a DataArray."
        )
    return dims or None


def with_dims(tensor: Tensor, dims: Dims) -> Tensor:
    """Give a result the dims that `get_named_dims` found."""
    return tensor if dims is None else as_xtensor(tensor, dims=dims)


def to_tensor(value: Any, argument: str, dims: Dims = None) -> Tensor:
    """Convert data or a tensor to a float64 tensor, with named axes laid out as ``dims``."""
    if isinstance(value, xr.DataArray) and dims is not None:
        value = as_xtensor(to_array(value, argument), dims=value.dims)
    if isinstance(value, XTensorVariable):
        if dims is not None:
            if not set(value.dims) <= set(dims):
                raise GibbsError(
                    f"{argument} has dims {value.dims}, but y has dims {dims}. "
                    "A loss has one element for each element of y, so use the dims of y."
                )
            absent = [axis for axis, dim in enumerate(dims) if dim not in value.dims]
            ordered = value.transpose(*(dim for dim in dims if dim in value.dims))
            value = pt.expand_dims(ordered.values, absent) if value.ndim else value.values
        else:
            value = value.values
    if isinstance(value, list | tuple) and any(isinstance(item, Variable) for item in value):
        value = pt.stack(value)
    if isinstance(value, Variable):
        return pt.cast(value, "float64")
    return pt.constant(to_array(value, argument))


def to_array(value: Any, argument: str) -> np.ndarray:
    """Return a float64 copy of the data, with NaN for every kind of missing element."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise GibbsError(
            f"{argument} has rows of unequal length. Pass a rectangular array."
        ) from error
    missing = np.asarray(pd.isna(array))
    if isinstance(value, np.ma.MaskedArray):
        missing = missing | np.ma.getmaskarray(value)
    present = array[~missing]
    if array.dtype.kind not in "biuf":
        for item in present.tolist() if array.dtype.kind in "US" else present:
            if array.dtype.kind != "O" or not isinstance(item, Real | np.bool_):
                raise GibbsError(
                    f"{argument} must be numeric and hold real numbers, but it holds {item!r}. "
                    "Convert it first."
                )
    result = np.full(array.shape, np.nan)
    result[~missing] = present
    return result


def get_current_value(tensor: Tensor) -> np.ndarray | None:
    """Return the value of a tensor that depends on data alone, otherwise None."""
    if isinstance(tensor, Constant):
        return np.asarray(tensor.data)
    for leaf in graph_inputs([tensor]):
        if isinstance(leaf.type, RandomType) or not isinstance(leaf, Constant | SharedVariable):
            return None
    return pytensor.function([], tensor, mode=Mode("py", "minimum_compile"))()


def get_current_shape(tensor: Tensor) -> tuple[int | None, ...]:
    """Return the shape under the current data, with None for a length that cannot be known yet."""
    if None not in tensor.type.shape:
        return tensor.type.shape
    lengths = map(get_current_value, resolve_shapes(tuple(tensor.shape)))
    return tuple(None if length is None else int(length) for length in lengths)


def check_shape(tensor: Tensor, y: Tensor, argument: str) -> None:
    """Raise unless the tensor broadcasts to the shape of ``y``, or ``y`` is a scalar."""
    if y.ndim == 0 or tensor.ndim == 0:
        return
    shape, y_shape = get_current_shape(tensor), get_current_shape(y)
    axes = zip(shape[::-1], y_shape[::-1], tensor.type.broadcastable[::-1], strict=False)
    if tensor.ndim > y.ndim or any(
        length != expected and None not in (length, expected) and not broadcasts
        for length, expected, broadcasts in axes
    ):
        raise GibbsError(
            f"{argument} has shape {shape}, but y has shape {y_shape}. A loss has one element for "
            "each element of y: give both the same shape (ravel a column), or pass a scalar."
        )


def assert_matching_shape(tensor: Tensor, y: Tensor, argument: str) -> Tensor:
    """Check the shape against ``y`` now, and again whenever ``pm.set_data`` may have changed it."""
    check_shape(tensor, y, argument)
    conditions = [
        pt.eq(tensor.shape[axis], y.shape[axis])
        for axis in range(-min(tensor.ndim, y.ndim), 0)
        if tensor.type.shape[axis] != 1 and None in (tensor.type.shape[axis], y.type.shape[axis])
    ]
    message = f"{argument} no longer has the shape of y. Set all the data of a loss together."
    return CheckAndRaise(GibbsError, message)(tensor, *conditions) if conditions else tensor


def assert_valid_values(
    tensor: Tensor, is_valid: Callable[[Tensor], Tensor], message: str
) -> Tensor:
    """Check the values of data now, and at every evaluation if ``pm.set_data`` can change them."""
    condition = is_valid(tensor)
    valid = get_current_value(condition)
    if valid is None:
        return tensor
    if not valid:
        values = np.unique(np.asarray(get_current_value(tensor)))
        shown = ", ".join(f"{number:g}" for number in values[:6]) + ", ..." * (values.size > 6)
        raise GibbsError(f"{message} Found {shown}.")
    if all(isinstance(leaf, Constant) for leaf in graph_inputs([tensor])):
        return tensor
    return CheckAndRaise(GibbsError, message)(tensor, condition)
