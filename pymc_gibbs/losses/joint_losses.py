"""Losses that are not sums over rows, each written as a function of the rows' weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.pytensorf import resolve_shapes
from pytensor.gradient import undefined_grad
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.losses.efficient_weight import build_efficient_weight
from pymc_gibbs.losses.inputs import (
    Tensor,
    assert_matching_shape,
    assert_valid_values,
    get_current_shape,
    to_plain_tensor,
    to_tensor,
)
from pymc_gibbs.losses.markers import JointTotal
from pymc_gibbs.losses.pointwise import to_signs
from pymc_gibbs.losses.recurrence import Recurrence, shift_right

TIES = ("efron", "breslow")


def joint(total: Callable[[Tensor], Tensor], rows: Any) -> Tensor:
    """Declare a loss that is not a sum over rows, so that its rows can still be resampled.

    Parameters
    ----------
    total : callable
        Takes a vector with a weight for each row, and returns the loss as a scalar. A weight of 2
        must count the row twice, and 0 must leave it out. The weights are ones, or the `counts`
        that `Loss` is given.
    rows : int or scalar tensor
        The number of rows. `lam` divides the total by it.

    Returns
    -------
    tensor
        A scalar, to pass to `Loss` or `Gibbs`.

    See Also
    --------
    losses.cox, losses.auc, losses.gmm : The built-in joint losses.
    losses.rowwise : Declare that the rows of a loss are separate.

    Examples
    --------
    The variance as a loss over all pairs of rows:

    >>> y = np.array([1.0, 2.0, 4.0, 8.0])
    >>> with pm.Model() as model:
    ...     errors = ((y[:, None] - y) ** 2 / 2 - pm.HalfNormal("variance", 20)) ** 2
    ...     fit = pg.Loss("fit", pg.losses.joint(lambda w: w @ errors @ w / w.sum(), 4))
    >>> pg.describe(model).n
    4
    """
    if not callable(total):
        raise GibbsError("joint: total must be a function of the rows' weights.")
    is_count = isinstance(rows, int | np.integer) and rows > 0
    if not is_count and not (isinstance(rows, Variable) and not rows.type.ndim):
        raise GibbsError(f"joint: rows must be the number of rows, but is {rows!r}.")
    return _make_joint_total(
        lambda weights, _: total(weights), to_plain_tensor(rows), nonnegative=False
    )


def _make_joint_total(
    total: Callable[[Tensor, Tensor], Tensor], rows: Tensor, *, nonnegative: bool = True
) -> Tensor:
    """Mark a function of the weights and of the counts, which resampling does not change."""
    counts = pt.ones(resolve_shapes([rows]), dtype="float64")
    weights = counts.copy()
    value = to_tensor(total(weights, counts), "joint: the result of total")
    if value.ndim or weights not in ancestors([value]):
        raise GibbsError("joint: total must return one number, computed from the weights.")
    return JointTotal(nonnegative)(value, weights, counts)


def _to_columns(loss: str, **columns: Any) -> list[Tensor]:
    """Convert to vectors of one length."""
    tensors = [to_tensor(value, f"{loss}: {name}") for name, value in columns.items()]
    for name, tensor in zip(columns, tensors):
        shape, (length, *_) = get_current_shape(tensor), (*get_current_shape(tensors[0]), None)
        if len(shape) != 1 or (None not in (length, *shape) and shape != (length,)):
            raise GibbsError(
                f"{loss}: {name} has shape {shape}. Give {', '.join(columns)} as vectors of one "
                "length, with an element for each row."
            )
    return [
        assert_matching_shape(t, tensors[0], f"{loss}: {name}") for name, t in zip(columns, tensors)
    ]


def cox(time: Any, event: Any, score: Any, *, strata: Any = None, ties: str = "efron") -> Tensor:
    r"""Minus the log partial likelihood of Cox's proportional hazards model. It is a joint loss.

    .. math:: \sum_{i:\, \text{event}} \Big(\log \sum_{j:\, t_j \ge t_i} e^{s_j} - s_i\Big)

    for times t and scores s, within each stratum, and with a correction for `ties`.

    Parameters
    ----------
    time : array_like or tensor
        The positive time of each row's event, or of its censoring.
    event : array_like or tensor
        1 or True for an event, and 0 or False for a censored row.
    score : tensor
        The log hazard ratio of each row. An intercept has no effect.
    strata : array_like or tensor, optional
        A label for each row. Each stratum has its own baseline hazard.
    ties : {"efron", "breslow"}

    Returns
    -------
    tensor
        A scalar, to pass to `Loss` or `Gibbs`.

    See Also
    --------
    losses.joint : Declare another loss that is not a sum over rows.
    fit : A calibrated regression from a formula.

    References
    ----------
    Cox (1972), Regression models and life-tables, JRSS B 34(2). Efron (1977), The efficiency of
    Cox's likelihood function for censored data, JASA 72(359).

    Examples
    --------
    >>> round(float(pg.losses.cox([2, 5, 9], [1, 1, 0], np.zeros(3)).eval()), 4)  # log(3 × 2)
    1.7918
    """
    if ties not in TIES:
        raise GibbsError(f"cox: ties must be 'efron' or 'breslow', but is {ties!r}.")
    optional = {} if strata is None else {"strata": _encode_strata(strata)}
    time, event, score, *codes = _to_columns("cox", time=time, event=event, score=score, **optional)
    time = assert_valid_values(
        time, lambda t: pt.all(t > 0), "cox: every time must be a positive number."
    )
    event = assert_valid_values(
        event,
        lambda e: pt.all(pt.eq(e, 0) | pt.eq(e, 1)),
        "cox: event must be 1 for an event and 0 for a censored row. Recode it.",
    )
    event = assert_valid_values(
        event,
        pt.any,
        "cox: there are no events, so the rows cannot be compared. Such a site of a federated "
        "study takes part with the loss 0 * score.",
    )
    stratum = codes[0] if codes else pt.zeros_like(time)

    # From the last time to the first, so that a risk set is a running sum within its stratum.
    order = pt.argsort(-time, kind="mergesort")
    order = order[pt.argsort(stratum[order], kind="mergesort")]
    same_stratum = _mark_repeats(stratum[order])
    tied = same_stratum & _mark_repeats(time[order])
    event, score, moment = event[order], score[order], pt.cumsum((~tied).astype("int64"))
    ends = pt.searchsorted(moment, moment, side="right") - 1

    shift = Recurrence(maximum=True)(score, same_stratum)
    discount = pt.exp(pt.switch(same_stratum, shift_right(shift) - shift, -np.inf))
    running_sum = Recurrence(maximum=False)

    def compute_total(weights: Tensor, counts: Tensor) -> Tensor:
        weights = weights[order]
        hazards = weights * pt.exp(score - shift)
        event_counts = counts[order] * event if ties == "efron" else event
        slots = pt.repeat(pt.arange(event.shape[0]), event_counts.astype("int64"))
        last = ends[slots]
        at_risk, event_weight = running_sum(hazards, discount)[last], weights[slots]
        if ties == "efron":  # The tied events leave the risk set evenly, and share their weight.
            before = pt.searchsorted(last, last)
            deaths = pt.searchsorted(last, last, side="right") - before
            removed_fraction = (pt.arange(last.shape[0]) - before) / deaths
            at_risk -= removed_fraction * running_sum(hazards * event, discount * tied)[last]
            event_weight = running_sum(weights * event, tied)[last] / deaths
        log_risk = shift[last] + pt.log(pt.maximum(at_risk, np.finfo(float).tiny))
        return (event_weight * log_risk).sum() - (weights * event * score).sum()

    return _make_joint_total(compute_total, time.shape[0])


def _encode_strata(labels: Any) -> Any:
    if isinstance(labels, Variable) or np.ndim(labels) != 1:
        return labels
    codes = pd.factorize(np.asarray(labels, dtype=object))[0]
    if (codes < 0).any():
        raise GibbsError("cox: strata has missing labels. Give every row a stratum.")
    return codes


def _mark_repeats(vector: Tensor) -> Tensor:
    return pt.concatenate([pt.zeros(1, "bool"), pt.eq(vector[1:], vector[:-1])])


def auc(y: Any, score: Any) -> Tensor:
    r"""The fraction of the pairs that a score ranks wrongly, times the number of rows.

    .. math:: \frac{n}{n_1 n_0} \sum_{i:\, y_i = 1} \sum_{j:\, y_j \ne 1}
        \Big(1[s_i < s_j] + \frac{1}{2}\, 1[s_i = s_j]\Big)

    for scores s, with n₁ rows of the label 1 and n₀ of the other.

    A pair is a row of each class, and a tie counts half. So the mean loss, which `lam` divides, is
    one minus the area under the ROC curve. It is a joint loss, with no gradient.

    Parameters
    ----------
    y : array_like or tensor
        Labels as 0/1, booleans or -1/+1.
    score : tensor
        Higher values predict the label 1.

    Returns
    -------
    tensor
        A scalar, to pass to `Loss` or `Gibbs`.

    See Also
    --------
    losses.zero_one : The misclassification loss at a fixed threshold.
    losses.joint : Declare another loss that is not a sum over rows.

    References
    ----------
    Ridgway, Alquier, Chopin and Liang (2014), PAC-Bayesian AUC classification and scoring, NeurIPS.

    Examples
    --------
    >>> float(pg.losses.auc([0, 1, 0, 1], [1, 2, 3, 4]).eval()) / 4
    0.25
    """
    y, score = _to_columns("auc", y=y, score=score)
    sign = assert_valid_values(
        to_signs(y, "auc"),
        lambda s: pt.any(s > 0) & pt.any(s < 0),
        "auc: y has one class only, so there are no pairs to rank.",
    )
    sign = assert_valid_values(
        sign, lambda s: ~pt.any(pt.isnan(s)), "auc: y has missing labels. Drop them."
    )
    [cases], [controls] = pt.nonzero(sign > 0), pt.nonzero(sign < 0)
    # The search is several times faster if the cases are sorted too.
    order, cases = (rows[pt.argsort(score[rows])] for rows in (controls, cases))
    lower, upper = (pt.searchsorted(score[order], score[cases], side) for side in ("left", "right"))

    def compute_total(weights: Tensor, _: Tensor) -> Tensor:
        below = pt.concatenate([[0.0], pt.cumsum(weights[order])])
        right = (weights[cases] * (below[lower] + below[upper])).sum() / 2
        pairs = weights[cases].sum() * weights[controls].sum()
        fraction = 1 - right / pt.maximum(pairs, np.finfo(float).tiny)
        # A missing score makes the loss NaN, and PyMC is told that there is no gradient.
        return pt.switch(
            pt.isnan(score).any(), undefined_grad(score).sum(), weights.sum() * fraction
        )

    return _make_joint_total(compute_total, y.shape[0])


def gmm(moments: Any, *, weight: Any = None) -> Tensor:
    r"""The criterion of the generalized method of moments.

    .. math:: \frac{n}{2}\, \bar g^\top W \bar g, \qquad \bar g = \frac{1}{n} \sum_{i=1}^n g_i

    for the rows g of `moments`, and the `weight` W. It is a joint loss. With the default weight
    and independent rows, ``learning_rate=1`` is calibrated.

    Parameters
    ----------
    moments : tensor
        Of shape (rows, k): the moment conditions, whose means are zero at the truth.
    weight : array_like, optional
        A positive definite matrix of shape (k, k). By default it is the efficient one: the inverse
        of the moments' mean square at the iterated GMM estimate. It is constant in the variables,
        since the loss would otherwise be flat far from that estimate.

    Returns
    -------
    tensor
        A scalar, to pass to `Loss` or `Gibbs`.

    See Also
    --------
    losses.joint : Declare another loss that is not a sum over rows.
    calibrate : Calibrate the posterior under another `weight`.

    References
    ----------
    Chernozhukov and Hong (2003), An MCMC approach to classical estimation, Journal of Econometrics
    115(2).

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> instruments, confounder = rng.normal(size=(200, 2)), rng.normal(size=200)
    >>> x = instruments.sum(axis=1) + confounder
    >>> with pm.Model() as model:
    ...     residual = 2 * x + confounder - pm.Normal("effect", 0, 10) * x
    ...     fit = pg.Loss("fit", pg.losses.gmm(instruments * residual[:, None]))
    """
    moments = to_tensor(moments, "gmm: moments")
    moments = moments[:, None] if moments.ndim == 1 else moments
    if moments.ndim != 2:
        raise GibbsError(
            f"gmm: moments must have shape (rows, k), not {get_current_shape(moments)}."
        )
    default = build_efficient_weight(moments)
    if weight is not None:
        weight, size = to_tensor(weight, "gmm: weight"), get_current_shape(moments)[1]
        if weight.ndim != 2 or size not in (None, *set(get_current_shape(weight))):
            raise GibbsError(f"gmm: weight must be a matrix of shape ({size}, {size}).")
        weight = assert_valid_values(
            weight,
            lambda w: pt.all(pt.linalg.eigh(w + w.T)[0] > 0),
            "gmm: weight must be positive definite.",
        )

    def compute_total(weights: Tensor, counts: Tensor) -> Tensor:
        sums = weights @ moments
        return sums @ (default(counts) if weight is None else weight) @ sums / (2 * weights.sum())

    return _make_joint_total(compute_total, moments.shape[0])
