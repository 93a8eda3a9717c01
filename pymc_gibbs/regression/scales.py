"""Finding the scale of a regression's errors, so that nothing depends on the data's units."""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from scipy.special import ndtri

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.losses.inputs import Tensor

# Residuals this small against the outcome are rounding errors.
ROUNDING = 1e-13
# The scale settles to this share in about ten steps, and needs no more.
SETTLED, MOST_STEPS = 1e-4, 30
# A user's loss is probed on this many rows, at this many constant predictions in each pass.
PROBED_ROWS, PROBES = 2000, 65


def residual_scale(
    y: np.ndarray, basis: np.ndarray, counts: np.ndarray, threshold: float | None
) -> float:
    """Return the residuals' standard deviation or, given Huber's `threshold`, their robust scale.

    That is the scaled median absolute residual of Huber's own fit, as in R's ``MASS::rlm``.
    """
    tiny = ROUNDING * np.abs(y).max()

    def residuals(weights: np.ndarray) -> np.ndarray:
        weighted = basis.T * weights
        return np.abs(y - basis @ np.linalg.solve(weighted @ basis, weighted @ y))

    sizes = residuals(counts)
    scale = float(np.sqrt(np.average(sizes**2, weights=counts)))
    if threshold is None or scale <= tiny:
        return scale * (scale > tiny)
    # If most outcomes are equal, Huber's fit runs through them and their residuals vanish.
    values, at = np.unique(y, return_inverse=True)
    tied = np.bincount(at, counts)
    used = y != values[tied.argmax()] if tied.max() >= counts.sum() / 2 else np.full(len(y), True)
    for _ in range(MOST_STEPS):
        median = np.quantile(sizes[used], 0.5, weights=counts[used], method="inverted_cdf")
        if median <= tiny:
            break
        previous, scale = scale, float(median / ndtri(0.75))
        if abs(scale / previous - 1) < SETTLED:
            break
        sizes = residuals(counts / np.maximum(sizes / (threshold * scale), 1))
    return scale


def function_scale(
    loss: Callable[[np.ndarray, Tensor], Tensor],
    y: np.ndarray,
    offset: np.ndarray,
    counts: np.ndarray,
) -> tuple[float, float, float]:
    """Find the scales of a user's loss, whose prediction may be in any units or on any link.

    Returns
    -------
    centre : float
        The best constant prediction.
    scale : float
        How far from it the prediction must move for the loss to rise by more than that rise varies
        between rows. For squared errors, this is twice their standard deviation.
    rise : float
        That rise in the mean loss.
    """
    order = np.argsort(y, kind="stable")
    shares = (np.arange(PROBED_ROWS) + 0.5) / PROBED_ROWS * counts.sum()
    chosen = order[np.searchsorted(np.cumsum(counts[order]), shares)]
    chosen[[0, -1]] = order[[0, -1]]
    y, offset = y[chosen], offset[chosen]
    prediction = pt.vector(shape=y.shape)
    try:
        graph = pt.as_tensor(loss(y, prediction))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise GibbsError(
            f"The loss function failed ({error}). It gets y and the prediction as tensors, so "
            "write it with pg.losses, arithmetic or pytensor.tensor."
        ) from error

    def at(constants: np.ndarray) -> np.ndarray:
        values = np.array(
            [evaluate_graphs([graph], {prediction: offset + c})[0] for c in constants]
        )
        if values.shape != (len(constants), len(y)):
            raise GibbsError(
                "The loss function must give one loss for each row, unsummed. For a joint loss, "
                "write the model with pg.Loss."
            )
        return np.where(np.isfinite(values), values, np.inf)

    size = float(np.std(y - offset)) or 1.0
    powers = 2.0 ** np.arange(-20, 21)
    steps = np.unique([powers, size * powers])
    with np.errstate(all="ignore"):
        grid = np.unique([0, *steps, *-steps, *np.quantile(y - offset, np.linspace(0, 1, PROBES))])
        for _ in range(2):
            risks = at(grid).mean(axis=1)
            least = np.flatnonzero(risks == risks.min())
            best = least[np.abs(grid[least] - np.median(y - offset)).argmin()]
            centre = float(grid[best])
            grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], PROBES)
        if not np.isfinite(risks.min()):
            raise GibbsError("The loss function is not finite at any constant prediction.")
        # Both directions count, since the loss may be bounded or undefined on one side.
        rises = np.array([at(centre + sign * steps) - at(np.array([centre])) for sign in (1, -1)])
        is_clear = (rises.mean(axis=2) > rises.std(axis=2)) & np.isfinite(rises).all(axis=2)
    found = [
        (steps[own.argmax()], rise[own.argmax()].mean())
        for own, rise in zip(is_clear, rises)
        if own.any()
    ]
    scale, rise = max(found, default=(size, 1.0))
    return centre, float(scale), float(rise)
