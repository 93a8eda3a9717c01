"""A loss over any of a model's variables."""

from typing import Any

import pymc as pm

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.markers import WeightedLoss
from pymc_gibbs.measure.measure import Term
from pymc_gibbs.measure.validation import (
    check_data,
    infer_static_shape,
    to_loss,
    to_rate,
    with_counts,
)


def Loss(
    name: str,
    loss: Tensor,
    *,
    lam: Any = None,
    learning_rate: Any = None,
    counts: Any = None,
    dims: Any = None,
    model: pm.Model | None = None,
) -> Tensor:
    r"""Add a weighted loss to a model, whose priors are the reference.

    .. math:: \frac{dP}{dQ}(\theta) \propto \exp\Big(-\sum_i w_i\, \ell_i(\theta)\Big)

    Parameters
    ----------
    name : str
        The name of the term.
    loss : tensor
        The pointwise losses, with the rows on the first axis. Leave them unsummed, so that rows
        can be counted, held out and unlearned. Or a joint loss, such as `losses.cox`.
    lam : float or pm.Data, optional
        Divides the *mean* loss, so that ``w = 1 / (n * lam)``. Any non-zero number.
    learning_rate : float, array or pm.Data, optional
        Multiplies the *summed* loss, so that ``w = learning_rate``. It may differ by row, and is
        1 if `lam` is not given either.
    counts : array or pm.Data, optional
        The frequency weight of each row, as in a frequency table. A learning rate weights one row,
        whereas a count of k represents k independent rows.
    dims : str or tuple of str, optional
        The dims of the loss.
    model : pm.Model, optional
        By default, the model in context.

    Returns
    -------
    tensor
        The Potential ``-w * loss``.

    See Also
    --------
    Gibbs : One variable with its reference and loss, as a distribution.
    describe : Show each term's weight.
    calibrate : Choose the learning rate from the data.

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Normal("theta")
    ...     fit = pg.Loss("fit", pg.losses.absolute([1, 2, 3], theta), lam=0.1)
    """
    model = pm.modelcontext(model)
    if callable(loss):
        raise GibbsError(
            f"The loss of {name!r} must be a tensor, not a function. Call it on the variables."
        )
    named_dims = getattr(getattr(loss, "type", None), "dims", None)
    if named_dims is not None:
        dims = (dims,) if isinstance(dims, str) else dims or named_dims
        loss = loss.transpose(*dims)
    tensor, counts = with_counts(name, to_loss(name, loss), counts)
    rate, averaged = to_rate(name, tensor, lam, learning_rate)
    check_data(name, tensor, set(model.root.basic_RVs))
    if dims is not None:
        dims = (dims,) if isinstance(dims, str) else tuple(dims)
        _check_dims(name, infer_static_shape(tensor), dims, model)
    potential = WeightedLoss(averaged)(tensor, *Term(tensor, rate, counts=counts).weight_inputs)
    return pm.Potential(name, potential, model=model, dims=dims or None)


def _check_dims(name: str, shape: tuple[int | None, ...], dims: Any, model: pm.Model) -> None:
    if len(dims) != len(shape):
        raise GibbsError(
            f"The loss of {name!r} has shape {shape}, but its dims are {dims}. Name each axis once."
        )
    for dim, length in zip(dims, shape):
        if dim is not None and dim not in model.coords:
            raise GibbsError(f"The dim {dim!r} of {name!r} is unknown. Add it to the coords.")
        labels = model.coords.get(dim)
        if labels is not None and length not in (None, len(labels)):
            raise GibbsError(
                f"The loss of {name!r} has {length} elements along {dim!r}, which has "
                f"{len(labels)} labels. Give it one label for each."
            )
