"""Local maximization from many starting points at once."""

from collections.abc import Callable

import numpy as np

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.target import LogDensities

# The usual settings of L-BFGS: the pairs that it remembers, and the fraction of the predicted gain
# that a step must achieve.
MEMORY = 10
ARMIJO = 1e-4
# Without a gradient: the moves tried at each step, their first length in the metric's standard
# deviations, and how far failures may take them from the last length that served.
OFFSPRING, INITIAL_STEP, MAX_DOUBLINGS = 12, 1e-4, 8


def maximize(
    density: LogDensities,
    starts: np.ndarray,
    continuous: np.ndarray,
    metric: Gaussian,
    *,
    steps: int,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Run L-BFGS over the `continuous` coordinates. Return each start's best point and value.

    SciPy's takes one point at a time, whereas a density is far cheaper in batches. A search ends
    when a full step promises less than `tolerance`. The `metric` gives the scale of the first.
    """

    def evaluate_whitened(
        batch: np.ndarray, problem_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = density(batch, problem_indices)
        slopes = np.nan_to_num(
            metric.whiten_gradients(gradients[:, continuous]), posinf=0, neginf=0
        )
        return np.where(np.isfinite(values), values, -np.inf), slopes

    points, active = starts.copy(), np.arange(len(starts))
    with np.errstate(all="ignore"):
        values, slopes = evaluate_whitened(points, active)
        moves, changes = np.zeros((2, MEMORY, *slopes.shape))
        scales = 1 / np.maximum(np.linalg.norm(slopes, axis=1), 1e-300)
        directions, lengths = slopes * scales[:, None], np.ones(len(points))
        active = active[np.isfinite(values) & slopes.any(axis=1)]
        for _ in range(steps):
            if not active.size:
                break
            move, trial = lengths[active, None] * directions[active], points[active]
            trial[:, continuous] += metric.unwhiten(move)
            new_values, new_gradients = evaluate_whitened(trial, active)
            predicted, gain = _multiply_rows(move, slopes[active]), new_values - values[active]
            better = gain > ARMIJO * predicted
            # A failed step shrinks to the top of the parabola through what was seen.
            shrink = np.nan_to_num(predicted / (2 * (predicted - gain)))
            lengths[active] = np.where(better, 1, lengths[active] * np.clip(shrink, 0.05, 0.5))
            moved, move, change = (
                active[better],
                move[better],
                (slopes[active] - new_gradients)[better],
            )
            points[moved], values[moved], slopes[moved] = (
                trial[better],
                new_values[better],
                new_gradients[better],
            )
            # Without Hessian to go by, the next step is longer.
            curved = _multiply_rows(move, change) > 1e-3 * predicted[better]
            longer = 4 * np.sqrt(
                _multiply_rows(move, move) / _multiply_rows(slopes[moved], slopes[moved])
            )
            scales[moved] = np.where(
                curved, _multiply_rows(move, change) / _multiply_rows(change, change), longer
            )
            for memory, newest in ((moves, move), (changes, change)):
                memory[:, moved] = (
                    np.concatenate([newest[None], memory[:-1, moved]]) * curved[:, None]
                )
            directions[moved] = _compute_direction(
                slopes[moved], moves[:, moved], changes[:, moved], scales[moved]
            )
            next_gain = lengths[active] * _multiply_rows(directions[active], slopes[active])
            active = active[next_gain > tolerance + 1e-16 * np.abs(values[active])]
    return points, values


def maximize_without_gradient(
    log_density: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    continuous: np.ndarray,
    metric: Gaussian,
    rng: np.random.Generator,
    *,
    steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Maximize by an evolution strategy: keep the best of several random moves from each point.

    Moves start short and grow by degrees, so that each search ends at its nearest local maximum,
    and not on a plateau that is higher than its start. After each failure they vary more in length.
    """
    points, start_indices = starts.copy(), np.arange(len(starts))
    values = np.nan_to_num(log_density(points), nan=-np.inf, neginf=-np.inf)
    lengths, failures = np.full(len(points), INITIAL_STEP), np.zeros(len(points))
    for _ in range(steps):
        tried = lengths * 2 ** rng.uniform(-2 - failures, 1 + failures, (OFFSPRING, len(points)))
        trials = np.tile(points, (OFFSPRING, 1, 1))
        noise = rng.standard_normal((*tried.shape, continuous.sum()))
        trials[..., continuous] += tried[..., None] * metric.unwhiten(noise)
        new_values = log_density(trials.reshape(-1, points.shape[1])).reshape(tried.shape)
        best = np.argmax(np.nan_to_num(new_values, nan=-np.inf), axis=0), start_indices
        better = new_values[best] > values
        points[better], values[better] = trials[best][better], new_values[best][better]
        lengths = np.where(better, tried[best], lengths)
        failures = np.where(better, 0, np.minimum(failures + 1, MAX_DOUBLINGS))
    return points, values


def _multiply_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", first, second)


def _compute_direction(
    gradients: np.ndarray, moves: np.ndarray, changes: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Apply the two-loop recursion. The pairs come newest first, and absent ones are zero."""
    products = _multiply_rows(moves, changes)
    inverses = np.where(products > 0, 1 / products, 0)
    direction, coefficients = gradients.copy(), []
    for move, change, inverse in zip(moves, changes, inverses):
        coefficients.append(inverse * _multiply_rows(move, direction))
        direction -= coefficients[-1][:, None] * change
    direction *= scales[:, None]
    for move, change, inverse, coefficient in reversed(
        [*zip(moves, changes, inverses, coefficients)]
    ):
        direction += (coefficient - inverse * _multiply_rows(change, direction))[:, None] * move
    return direction
