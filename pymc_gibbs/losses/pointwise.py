"""Pointwise losses, for use in `Gibbs` and `Loss`.

Each returns one loss for each element of ``y``, which may be an array, a list, a pandas or xarray
object, ``pm.Data`` or any other tensor. Rows are matched by position, and ``pymc.dims`` tensors
by dim name. The other arguments must broadcast to the shape of ``y``, so a column of shape (n, 1)
against n predictions is an error. A missing element of ``y`` gives a NaN loss, which `Gibbs` and
`Loss` refuse.
"""

from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import undefined_grad
from pytensor.graph.basic import Constant
from pytensor.tensor.type_other import NoneConst
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.vectorization import XRV

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.losses.inputs import (
    Dims,
    Tensor,
    apply_pointwise,
    assert_valid_values,
    check_shape,
    get_current_shape,
    get_named_dims,
    to_tensor,
    with_dims,
)
from pymc_gibbs.losses.power_integrals import POWER_INTEGRALS


def squared(y: Any, prediction: Any) -> Tensor:
    """The squared error ``(y - prediction)**2``, whose minimizer is the mean.

    See Also
    --------
    losses.huber, losses.absolute : Losses that are less sensitive to outliers.

    Examples
    --------
    >>> pg.losses.squared([1, 4], 2).eval()
    array([1., 4.])
    """
    return apply_pointwise(lambda y, mean: (y - mean) ** 2, "squared", y, prediction=prediction)


def absolute(y: Any, prediction: Any) -> Tensor:
    """The absolute error ``|y - prediction|``, whose minimizer is the median.

    See Also
    --------
    losses.pinball : The loss for any quantile.
    losses.huber : A loss that is quadratic near zero.

    Examples
    --------
    >>> pg.losses.absolute([1, 4], 2).eval()
    array([1., 2.])
    """
    return apply_pointwise(lambda y, median: abs(y - median), "absolute", y, prediction=prediction)


def huber(y: Any, prediction: Any, delta: Any) -> Tensor:
    """Huber's loss: ``r**2 / 2`` up to ``|r| = delta``, then ``delta * (|r| - delta / 2)``.

    Parameters
    ----------
    y, prediction : array_like or tensor
        The residual is ``r = y - prediction``.
    delta : float or tensor
        Positive, in the units of ``y``.

    See Also
    --------
    losses.squared, losses.absolute : Its limits for large and small `delta`, up to a factor.

    References
    ----------
    Huber (1964), Robust estimation of a location parameter, Ann. Math. Statist. 35(1).

    Examples
    --------
    >>> pg.losses.huber([1, 6], 2, delta=2).eval()
    array([0.5, 6. ])
    """

    def compute_loss(y: Tensor, prediction: Tensor, delta: Tensor) -> Tensor:
        delta = assert_valid_values(
            delta, lambda d: pt.all(d > 0), "huber: delta must be positive."
        )
        size = abs(y - prediction)
        return pt.switch(size <= delta, size**2 / 2, delta * (size - delta / 2))

    return apply_pointwise(compute_loss, "huber", y, prediction=prediction, delta=delta)


def pinball(y: Any, prediction: Any, quantile: Any) -> Tensor:
    """The loss of quantile regression: ``quantile * r`` if r ≥ 0, else ``(quantile - 1) * r``.

    Parameters
    ----------
    y, prediction : array_like or tensor
        The residual is ``r = y - prediction``.
    quantile : float, sequence of float or tensor
        Strictly between 0 and 1. The minimizer is this quantile of ``y``. For k quantiles at once,
        give predictions of shape (n, k), and ``y`` as a vector or a column.

    See Also
    --------
    losses.absolute : Twice this loss at the median.
    fit : A calibrated quantile regression from a formula.

    References
    ----------
    Koenker and Bassett (1978), Regression quantiles, Econometrica 46(1).

    Examples
    --------
    >>> pg.losses.pinball([1, 4], 2, 0.75).eval()
    array([0.25, 1.5 ])
    """
    if get_named_dims("pinball", y, prediction, quantile) is None:
        y = _repeat_for_quantiles(y, prediction, quantile)

    def compute_loss(y: Tensor, prediction: Tensor, quantile: Tensor) -> Tensor:
        message = "pinball: quantile must lie strictly between 0 and 1."
        quantile = assert_valid_values(quantile, lambda q: pt.all((q > 0) & (q < 1)), message)
        residual = y - prediction
        return residual * (quantile - (residual < 0))

    return apply_pointwise(compute_loss, "pinball", y, prediction=prediction, quantile=quantile)


def _repeat_for_quantiles(y: Any, prediction: Any, quantile: Any) -> Tensor:
    """Repeat `y` in a column for each quantile, if the predictions have such columns."""
    y, levels = to_tensor(y, "pinball: y"), to_tensor(quantile, "pinball: quantile")
    shape, columns = get_current_shape(y), get_current_shape(levels)[-1:]
    predicted = get_current_shape(to_tensor(prediction, "pinball: prediction"))
    is_column = shape[1:] == (1,) or (len(shape) == 1 and len(predicted) == 2)
    if not is_column or not columns or predicted[-1:] != columns:
        return y
    column = y[:, :1] if y.ndim == 2 else y[:, None]
    return pt.broadcast_to(column, (y.shape[0], levels.shape[-1]))


def zero_one(y: Any, score: Any) -> Tensor:
    """The misclassification loss: 1 if ``sign * score <= 0``, and otherwise 0.

    The sign is +1 for a label of 1, and -1 otherwise. A score of zero is always an error. The loss
    has no gradient, so `sample` draws from it by tempering.

    Parameters
    ----------
    y : array_like or tensor
        Labels as 0/1, booleans or -1/+1.
    score : array_like or tensor
        Positive values predict the label 1, and negative ones the other.

    See Also
    --------
    losses.hinge, losses.logistic : Convex surrogates that have a gradient.
    losses.auc : A ranking loss that needs no threshold.

    Examples
    --------
    >>> pg.losses.zero_one([1, 0, 0], [2.0, 0.5, -1.0]).eval()
    array([0., 1., 0.])
    """

    def compute_loss(y: Tensor, score: Tensor) -> Tensor:
        margin = to_signs(y, "zero_one") * score
        return undefined_grad(pt.switch(pt.isnan(margin), margin, margin <= 0))

    return apply_pointwise(compute_loss, "zero_one", y, score=score)


def hinge(y: Any, score: Any) -> Tensor:
    """The loss of a support vector machine, ``max(0, 1 - sign * score)``.

    Parameters
    ----------
    y : array_like or tensor
        Labels as 0/1, booleans or -1/+1. The sign is +1 for a label of 1, and -1 otherwise.
    score : array_like or tensor
        Positive values predict the label 1.

    See Also
    --------
    losses.zero_one : The misclassification loss, which this loss bounds from above.
    losses.logistic : A smooth alternative.

    Examples
    --------
    >>> pg.losses.hinge([1, 0], [2, 0.5]).eval()
    array([0. , 1.5])
    """
    return apply_pointwise(
        lambda y, score: pt.maximum(0, 1 - to_signs(y, "hinge") * score), "hinge", y, score=score
    )


def logistic(y: Any, score: Any) -> Tensor:
    """The negative log-likelihood of logistic regression, ``log(1 + exp(-sign * score))``.

    Parameters
    ----------
    y : array_like or tensor
        Labels as 0/1, booleans or -1/+1. The sign is +1 for a label of 1, and -1 otherwise.
    score : array_like or tensor
        The log odds of the label 1.

    See Also
    --------
    losses.hinge, losses.zero_one : Other classification losses.

    Examples
    --------
    >>> pg.losses.logistic([1, 0], [0, 2]).eval().round(2)
    array([0.69, 2.13])
    """
    return apply_pointwise(
        lambda y, score: pt.softplus(-to_signs(y, "logistic") * score), "logistic", y, score=score
    )


def to_signs(labels: Tensor, loss: str) -> Tensor:
    """Check binary labels and recode them as -1 and +1, keeping NaN."""

    def is_binary(y: Tensor) -> Tensor:
        # Sums compile to one vectorized pass over the rows, and a NaN passes both comparisons.
        return ~((abs(y * y - y).sum() > 0) & (abs(y * y - 1).sum() > 0))

    labels = assert_valid_values(
        labels, is_binary, f"{loss}: y must hold 0/1, booleans or -1/+1. Recode it."
    )
    if isinstance(labels, Constant):
        return pt.constant(np.where(labels.data == 0, -1.0, labels.data))
    return labels - pt.eq(labels, 0)


def density_power(y: Any, dist: Tensor, beta: float) -> Tensor:
    """The density power loss ``∫ p^(1 + beta) - (1 + 1 / beta) * p(y)^beta``, robust to outliers.

    This is the objective of Basu, Harris, Hjort and Jones (1998). As ``beta`` falls to zero it
    tends to the negative log-likelihood, up to a constant.

    Parameters
    ----------
    y : array_like or tensor
        The observations.
    dist : tensor
        An unnamed distribution with density p, such as ``pm.Normal.dist(mu, sigma)``, whose
        parameters may depend on the model's variables. The integral has a closed form for Normal,
        HalfNormal, LogNormal, MvNormal, StudentT, Cauchy, Laplace, Logistic, Gumbel, Uniform,
        Exponential, Gamma, InverseGamma, Weibull, Beta, Bernoulli, Categorical and Geometric. It
        is summed numerically for Poisson, Binomial and NegativeBinomial. Where it diverges, the
        loss is infinite.
    beta : float
        Positive. Larger values discount outliers more, and lose efficiency.

    Returns
    -------
    tensor
        One loss for each observation, which for MvNormal is a row of ``y``.

    See Also
    --------
    losses.huber : A robust loss that needs no distribution.

    Examples
    --------
    >>> with pm.Model():
    ...     normal = pm.Normal.dist(pm.Normal("mean", 0, 10), pm.HalfNormal("sd"))
    ...     fit = pg.Loss("fit", pg.losses.density_power([0.1, -0.3, 50.0], normal, 0.5))
    """
    if not isinstance(beta, Real) or not 0 < float(beta) < np.inf:
        raise GibbsError(f"density_power: beta must be a positive number, not {beta!r}.")
    beta = float(beta)
    dims = get_named_dims("density_power", y, dist)
    y = to_tensor(y, "density_power: y", dims)
    family, dist = _to_positional_dist(dist, dims)
    check_shape(dist, y, "density_power: dist")
    op, parameters = dist.owner.op, dist.owner.op.dist_params(dist.owner)
    if op.ndim_supp and (y.ndim == 0 or dims is not None):
        raise GibbsError("density_power: MvNormal needs y as a plain array of shape (n, d).")

    # Not isnan, which would tell Gibbs and Loss that a NaN in the data is intentional.
    missing, value = ~((y <= 0) | (y > 0)), y
    if dist.dtype.startswith("int"):
        message = f"density_power: y must hold whole numbers for {family.__name__}."
        value = assert_valid_values(y, lambda y: ~pt.any(y > pt.floor(y)), message)
        value = pt.switch(missing, 0, value).astype("int64")
    density_raised = pt.exp(beta * pm.logp(dist, value))
    loss = POWER_INTEGRALS[family](beta, *parameters) - (1 + 1 / beta) * density_raised
    return with_dims(pt.switch(missing.any(-1) if op.ndim_supp else missing, np.nan, loss), dims)


def _to_positional_dist(dist: Any, dims: Dims) -> tuple[Any, Tensor]:
    """Return a supported distribution's family, and a float64 copy with its axes as ``dims``."""
    node = getattr(dist, "owner", None)
    if node is not None and isinstance(node.op, Transpose):
        node = node.inputs[0].owner
    model = pm.Model.get_context(error_if_none=False)
    if node is None or (model is not None and any(dist is rv for rv in model.basic_RVs)):
        raise GibbsError(
            "density_power: dist must be an unnamed distribution, like pm.Normal.dist(mu, sigma)."
        )
    op = node.op.core_op if isinstance(node.op, XRV) else node.op
    family = next((family for family in POWER_INTEGRALS if isinstance(op, family)), None)
    if family is None:
        known = ", ".join(family.__name__ for family in POWER_INTEGRALS)
        raise GibbsError(
            f"density_power: the integral of p^(1 + beta) is not known for {op}. Pass the .dist() "
            f"of one of {known}, or write the loss yourself with pm.logp."
        )
    if isinstance(node.op, XRV) and any(op.ndims_params):
        raise GibbsError(f"density_power: use pm.{family.__name__}.dist, not that of pymc.dims.")
    parameters = [to_tensor(p, "density_power: dist", dims) for p in node.op.dist_params(node)]
    return family, op.make_node(node.inputs[0], NoneConst, *parameters).default_output()
