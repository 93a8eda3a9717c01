"""Validation of a loss's weights, counts and data."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.graph.copying import map_shared_to_constants, substitute
from pymc_gibbs.graph.traversal import (
    collect_value_ancestors,
    get_value,
    is_data,
    is_random,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor, to_array, to_plain_tensor
from pymc_gibbs.measure.markers import find_joint_totals


def validate_number(value: Any, argument: str) -> float:
    """Convert to a finite float, or raise an error that names `argument`."""
    try:
        number = float(value) if np.ndim(value) == 0 and not isinstance(value, str) else np.nan
    except TypeError, ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise GibbsError(f"{argument} must be one finite number, but is {value!r}.")
    return number


def validate_probability(value: Any, argument: str) -> float:
    """Convert to a float strictly between 0 and 1, or raise an error that names `argument`."""
    number = validate_number(value, argument)
    if not 0 < number < 1:
        raise GibbsError(f"{argument} must lie between 0 and 1, but is {number:g}.")
    return number


def to_names(names: Any) -> list[str]:
    """Accept a name, a variable, or several of either."""
    several = (
        isinstance(names, Iterable) and not isinstance(names, str) and not hasattr(names, "owner")
    )
    return [str(getattr(name, "name", name)) for name in (names if several else [names])]


def select_names(var_names: Any, known: Collection[str], default: Iterable[str]) -> list[str]:
    """Resolve ``var_names`` as ArviZ does: a leading ``~`` leaves a name out of the `default`."""
    requested = [] if var_names is None else to_names(var_names)
    if unknown := [n for n in requested if n not in known and n.removeprefix("~") not in known]:
        raise GibbsError(
            f"var_names has {format_names(unknown)}. Choose among {format_names(known)}."
        )
    included = [name for name in requested if name in known]
    selected = dict.fromkeys(included or (default if requested or var_names is None else ()))
    return [name for name in selected if f"~{name}" not in requested or f"~{name}" in known]


def to_loss(name: str, loss: Any) -> Tensor:
    """Convert the user's loss to a floating-point tensor."""
    try:
        tensor = to_plain_tensor(loss)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise GibbsError(
            f"The loss of {name!r} must be a tensor, but is a {type(loss).__name__}. Build it with "
            "pg.losses, or with PyTensor operations on NumPy arrays."
        ) from error
    return tensor if tensor.dtype.startswith("float") else tensor.astype("floatX")


def with_counts(name: str, loss: Tensor, counts: Any) -> tuple[Tensor, Tensor | None]:
    """Return a loss and its counts. A joint loss is rebuilt on them, and always has some."""
    joints = find_joint_totals(loss)
    lengths = {
        infer_static_shape(rows)[:1] for rows in [j.owner.inputs[1] for j in joints] or [loss]
    }
    if joints:
        outside = list_ancestors([loss], [*joints, *filter(is_random, list_ancestors([loss]))])
        if (
            loss.ndim
            or len(lengths) > 1
            or any(is_data(v) and get_value(v).size > 1 for v in outside)
        ):
            raise GibbsError(
                f"The loss of {name!r} mixes a joint loss with other data, whose rows could not be "
                "resampled with it. Give each part a pg.Loss of its own."
            )
    if counts is not None:
        if lengths == {()}:
            raise GibbsError(f"The loss of {name!r} is one number, so it has no rows to count.")
        counts, value = _to_fixed_tensor(name, "counts", counts)
        check_counts(name, value, lengths.pop()[0])
    if not joints:
        return loss, counts
    counts = joints[0].owner.inputs[2] if counts is None else counts
    return substitute([loss], {joint.owner.inputs[2]: counts for joint in joints})[0], counts


def check_counts(name: str, counts: np.ndarray, rows: int | None) -> None:
    """Require an integer count for each row."""
    if counts.ndim != 1 or rows not in (None, len(counts)):
        raise GibbsError(
            f"counts of {name!r} has shape {counts.shape}, but the loss has {rows} rows. Give one "
            "count for each row."
        )
    if len(odd := counts[~(counts >= 0) | (counts != np.floor(counts))]) or not counts.any():
        raise GibbsError(
            f"counts of {name!r} must be whole numbers from 0 up, and not all 0, but holds "
            f"{[*odd, 0][0]:g}. A weight that is not a number of rows goes in learning_rate."
        )


def to_rate(name: str, loss: Tensor, lam: Any, learning_rate: Any) -> tuple[Tensor, bool]:
    """Turn `lam` or `learning_rate` into a rate, and return whether it applies to the mean loss."""
    if lam is not None and learning_rate is not None:
        raise GibbsError(
            f"{name!r} was given both lam and learning_rate. Give one: lam divides the mean "
            "loss, and learning_rate multiplies the summed loss."
        )
    if lam is not None:
        lam, value = _to_fixed_tensor(name, "lam", lam)
        if value.ndim:
            raise GibbsError(
                f"lam of {name!r} must be one number, but has shape {value.shape}. "
                "Use learning_rate for a weight on each row."
            )
        if value == 0:
            raise GibbsError(f"lam of {name!r} is zero. Give a small non-zero number.")
        return multiply_rate(1 / lam, 1.0), True
    rate, value = _to_fixed_tensor(
        name, "learning_rate", 1.0 if learning_rate is None else learning_rate
    )
    if value.ndim:
        shape = infer_static_shape(loss)
        if value.ndim not in (1, len(shape)) or not shape or not _can_broadcast(value.shape, shape):
            raise GibbsError(
                f"learning_rate of {name!r} has shape {value.shape}, but the loss has shape "
                f"{shape}. Give one number, or one for each row."
            )
        rate = pt.shape_padright(rate, loss.ndim - rate.ndim)
    return rate, False


def _can_broadcast(rate_shape: tuple[int, ...], loss_shape: tuple[int | None, ...]) -> bool:
    rows, *columns = zip(rate_shape, loss_shape)
    return rows[1] in (None, rows[0]) and all(
        rate_length == 1 or loss_length in (None, rate_length)
        for rate_length, loss_length in columns
    )


def infer_static_shape(variable: Tensor) -> tuple[int | None, ...]:
    """Return the shape that follows from the current data, with None where it is not known."""
    if None in variable.type.shape:
        [variable] = substitute([variable], map_shared_to_constants([variable]))
    return variable.type.shape


def multiply_rate(rate: Tensor, factor: float) -> Tensor:
    """Multiply a rate by a number, folding it into one constant where no ``pm.Data`` is in it."""
    if map_shared_to_constants([rate]):
        return rate if factor == 1 else rate * factor
    return pt.as_tensor(evaluate_graphs([rate])[0] * np.float64(factor))


def check_not_random(name: str, argument: str, strength: Tensor) -> None:
    """Reject a λ or a learning rate that depends on a random variable."""
    if any(is_random(variable) for variable in list_ancestors([strength])):
        raise GibbsError(
            f"{argument} of {name!r} is random. The normalizing constant depends on it and is "
            "unknown, so its posterior would be wrong. To put a prior on the power of historical "
            "data, use pg.borrow. Otherwise give a number or a pm.Data, and choose it with "
            "pg.calibrate."
        )


def _to_fixed_tensor(name: str, argument: str, source: Any) -> tuple[Tensor, np.ndarray]:
    if isinstance(source, Variable):
        tensor = to_plain_tensor(source).astype("float64")
        check_not_random(name, argument, tensor)
    else:
        tensor = pt.as_tensor(to_array(source, f"{argument} of {name!r}"))
    [value] = evaluate_graphs([tensor])
    if not np.isfinite(value).all():
        raise GibbsError(f"{argument} of {name!r} must be finite and not missing, but is {value}.")
    return tensor, value


def check_data(name: str, loss: Tensor, variables: Collection[Tensor]) -> None:
    """Reject a loss with missing data, or with noise that is not one of the model's `variables`."""
    graph = list_ancestors([loss], variables)
    nodes = [variable.owner for variable in graph if variable.owner and variable not in variables]
    # A distribution that is used only for its shape or its density adds no randomness.
    if any(
        is_random(ancestor)
        for ancestor in collect_value_ancestors(loss, variables)
        if ancestor not in variables
    ):
        raise GibbsError(
            f"The loss of {name!r} is random: it holds a .dist() that is no variable of this "
            "model. Declare that variable in the model, or use pm.logp for a density."
        )
    # A NaN that the loss tests for, or selects, is intentional.
    intended = {
        leaf
        for node in nodes
        if isinstance(getattr(node.op, "scalar_op", None), ps.IsNan)
        for leaf in list_ancestors(node.inputs, variables)
    }
    for leaf in graph:
        if not is_data(leaf) or not leaf.type.dtype.startswith("float") or leaf in intended:
            continue
        missing = np.isnan(get_value(leaf))
        if missing.any() and (missing.ndim or not _is_only_selected(leaf, nodes)):
            rows = np.unique(np.nonzero(np.atleast_1d(missing))[0]).tolist()
            label = f" {leaf.name!r}" if leaf.name else ""
            raise GibbsError(
                f"The data{label} of the term {name!r} have NaN in rows {format_names(rows)}. "
                "Drop or fill those rows first."
            )


def _is_only_selected(leaf: Tensor, nodes: list[Any]) -> bool:
    return any(
        isinstance(getattr(node.op, "scalar_op", None), ps.Switch)
        and any(
            leaf is branch or leaf in getattr(branch.owner, "inputs", ()) for branch in node.inputs
        )
        for node in nodes
    )
