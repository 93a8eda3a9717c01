"""The Gibbs distribution."""

from collections.abc import Callable
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import Distribution, SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size, convert_shape
from pymc.util import UNSET
from pytensor.tensor.random.op import RandomVariable

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.graph.distributions import get_default_transform
from pymc_gibbs.graph.traversal import list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Measure, Parameter, Term
from pymc_gibbs.measure.reading import lower_gibbs_variables
from pymc_gibbs.measure.validation import (
    check_data,
    infer_static_shape,
    to_loss,
    to_rate,
    with_counts,
)
from pymc_gibbs.measure.variable import GibbsRV, build_gibbs_variable, wrap_reference_transform


class Gibbs(Distribution):
    r"""The Gibbs measure of a loss against a reference distribution.

    .. math:: \frac{dP}{dQ}(\theta) \propto
        \exp\Big(-\frac{1}{n\lambda} \sum_{i=1}^n \ell_i(\theta)\Big)

    The log density is not normalized. Hence neither the reference, nor the loss, nor its
    weight may depend on other random variables: use :func:`Loss` for those models.

    Parameters
    ----------
    name : str
        The variable's name. Its loss is the term ``f"{name}_loss"``.
    reference : unregistered distribution
        Q, from any ``.dist()``. It may be constrained, multivariate, discrete, improper, or a
        ``Gibbs.dist``.
    loss : callable
        Takes the variable and returns the pointwise losses. It may close over ``pm.Data``.
    lam : float or pm.Data, optional
        Divides the *mean* loss. Any non-zero number: a negative one favours high losses.
    learning_rate : float, array or pm.Data, optional
        Multiplies the *summed* loss, or each of its rows. It is 1 if `lam` is not given either.
    counts : array or pm.Data, optional
        The frequency weight of each row, as in a frequency table.
    dims, shape : optional
        Resize the reference, as for any PyMC variable.
    check : bool, default True
        Test a measure with a negative weight for infinite mass. Pass False for a measure that is
        only proper in combination with others.
    **kwargs
        ``initval``, ``transform`` and ``default_transform``, as for any PyMC variable.

    See Also
    --------
    Loss : A loss over several variables, or under a hierarchical prior.
    sample : Draw from the model.
    calibrate : Choose the learning rate from the data.

    Examples
    --------
    >>> with pm.Model():
    ...     y = pm.Data("y", [1.0, 2.0, 3.0])
    ...     median = pg.Gibbs("median", pm.Normal.dist(), lambda m: abs(y - m), lam=0.1)
    """

    rv_type = GibbsRV

    def __new__(  # type: ignore[misc]
        cls,
        name: str,
        reference: Tensor,
        loss: Callable[[Tensor], Tensor],
        *,
        lam: Any = None,
        learning_rate: Any = None,
        counts: Any = None,
        dims: Any = None,
        shape: Any = None,
        check: bool = True,
        **kwargs: Any,
    ) -> Tensor:
        if kwargs.get("observed") is not None:
            raise GibbsError(f"{name!r} cannot be observed. Put the data in its loss.")
        _check_reference(name, reference)
        for key in ("transform", "default_transform"):
            if kwargs.get(key) not in (None, UNSET):
                kwargs[key] = wrap_reference_transform(kwargs[key], reference, nested=True)
        return super().__new__(
            cls,
            name,
            reference,
            loss,
            lam=lam,
            learning_rate=learning_rate,
            counts=counts,
            dims=dims,
            shape=shape,
            check=check,
            label=name,
            **kwargs,
        )

    @classmethod
    def dist(  # type: ignore[override]
        cls,
        reference: Tensor,
        loss: Callable[[Tensor], Tensor],
        *,
        lam: Any = None,
        learning_rate: Any = None,
        counts: Any = None,
        shape: Any = None,
        check: bool = True,
        label: str = "Gibbs.dist",
    ) -> Tensor:
        """Create the distribution outside a model. `label` names it in error messages."""
        _check_reference(label, reference)
        if not callable(loss):
            raise GibbsError(
                f"The loss of {label!r} must be a function of the variable. For a tensor over "
                "variables that the model already has, use pg.Loss."
            )
        if shape is not None:
            reference = _resize_reference(label, reference, convert_shape(shape))
        value = reference.type(name=label)
        value.tag.reference = reference
        try:
            losses = to_loss(label, loss(value))
        except ValueError as error:
            if "with a sequence" not in str(error):
                raise
            raise GibbsError(
                f"The loss of {label!r} mixes a tensor with a pandas or xarray object. Convert the "
                "data with .to_numpy(), or use pg.losses."
            ) from error
        del value.tag.reference
        losses, counts = with_counts(label, losses, counts)
        rate, averaged = to_rate(label, losses, lam, learning_rate)
        _check_no_random_parents(label, [losses, *reference.owner.inputs])
        if value not in list_ancestors([losses]):
            losses = losses + 0 * value.sum()
        check_data(label, losses, ())
        variable = build_gibbs_variable(
            reference, value, Term(losses, rate, averaged, counts=counts)
        )
        if check and (evaluate_graphs([rate])[0] < 0).any():
            # density/ imports this package, so a module-level import would be circular.
            from pymc_gibbs.density.propriety import check_measure_is_proper

            parameter = Parameter(variable, get_default_transform(variable))
            check_measure_is_proper(lower_gibbs_variables(Measure(parameters={label: parameter})))
        return variable


def _check_reference(name: str, reference: Any) -> None:
    op = getattr(getattr(reference, "owner", None), "op", None)
    if not isinstance(op, RandomVariable | SymbolicRandomVariable):
        raise GibbsError(
            f"The reference of {name!r} must come from a .dist() call, such as "
            f"pm.Normal.dist(0, 1), but is {reference!r}. For any other prior, use pg.Loss."
        )
    _check_no_random_parents(name, [reference])


def _check_no_random_parents(name: str, graphs: list[Tensor]) -> None:
    model = pm.Model.get_context(error_if_none=False)
    known = set(model.root.basic_RVs) if model is not None else set()
    parents = [variable.name for variable in list_ancestors(graphs, known) if variable in known]
    if parents:
        raise GibbsError(
            f"{name!r} depends on the random variables {format_names(parents)}. Its normalizing "
            "constant would depend on them too, and their posterior would be wrong. Declare all "
            "the priors as usual, and add the loss with pg.Loss."
        )


def _resize_reference(name: str, reference: Tensor, shape: Any) -> Tensor:
    shape = tuple(shape)
    op = reference.owner.op
    if not isinstance(op, GibbsRV) and len(shape) >= op.ndim_supp:
        reference = change_dist_size(reference, shape[: len(shape) - op.ndim_supp])
    actual, expected = infer_static_shape(reference), infer_static_shape(pt.empty(shape))
    if len(actual) != len(expected) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(actual, expected)
    ):
        raise GibbsError(
            f"{name!r} should have shape {expected}, but its reference has shape {actual}. "
            "Give the reference that shape."
        )
    return reference
