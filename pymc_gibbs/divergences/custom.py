"""A user-defined f, with its derivative inverted numerically."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import grad
from scipy.interpolate import PchipInterpolator

from pymc_gibbs.divergences.families import Divergence
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.program import Program
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.results import CloudpickleMixin

# f is tabulated at these values of log x. It must be strictly convex where |log x| ≤ CORE.
LOG_GRID = np.sinh(np.linspace(-1, 1, 8001) * np.arcsinh(300))
CORE = 3.0
# A difference of two derivatives is reliable while it keeps about half of their digits.
RESOLUTION = 1e-7


class FDivergence(CloudpickleMixin, Divergence):
    """The divergence D_f(P‖Q) = E_Q[f(dP/dQ)] of a user-defined f, for `regularize`.

    Parameters
    ----------
    f : callable
        Maps a PyTensor tensor of positive numbers to f of each. It must be differentiable and
        strictly convex, with f(1) = 0.
    name : str, optional
        For tables and figures.

    See Also
    --------
    regularize : Solve the problem for this divergence, or for a built-in one.

    Examples
    --------
    >>> cubic = pg.FDivergence(lambda x: (x**3 - 1) / 6)
    """

    def __init__(self, f: Callable[[Tensor], Tensor], name: str = "custom") -> None:
        table = _TabulatedGenerator(f)
        super().__init__(
            name,
            table.compute_log_ratio,
            table.evaluate_below_one,
            table.evaluate_above_one,
            table.slope,
            table.order,
        )


class _TabulatedGenerator:
    """f and f' on a grid, continued beyond it by their asymptotes."""

    def __init__(self, f: Callable[[Tensor], Tensor]) -> None:
        x = pt.vector("x", dtype="float64")
        try:
            value = to_plain_tensor(f(x))
            derivative = grad(value.sum(), x, disconnected_inputs="ignore")
            second_derivative = grad(derivative.sum(), x, disconnected_inputs="ignore")
            self._graphs = x, [value, derivative, second_derivative]
            values, derivatives, _ = self._evaluate_derivatives(np.exp(LOG_GRID))
        except (TypeError, AttributeError, NotImplementedError) as error:
            raise GibbsError(
                "f must be written with differentiable PyTensor operations, such as pt.log: "
                f"{error}"
            ) from error
        core, middle = np.abs(LOG_GRID) <= CORE, len(LOG_GRID) // 2
        with np.errstate(invalid="ignore"):
            steps, noise = np.diff(derivatives), 1e-12 * (1 + np.abs(derivatives[1:]))
        if values.shape != LOG_GRID.shape or not (
            np.all(np.diff(derivatives[core]) > 0)
            and not np.any((steps < -1e6 * noise)[np.abs(LOG_GRID[1:]) < 14])
        ):
            raise GibbsError(
                "f is not strictly convex on (0, ∞), so the solution is not unique, or has no "
                "density. Total variation is such a case. Use a strictly convex f."
            )
        if abs(values[middle]) > 1e-10:
            raise GibbsError(f"f(1) must be 0, but is {values[middle]:g}. Subtract that from f.")

        finite = _select_run(np.isfinite(values) & np.isfinite(derivatives), middle)
        self._ends = LOG_GRID[finite][[0, -1]]
        self.slope = _extrapolate_limit(LOG_GRID[finite], derivatives[finite], 1)
        self._floor = _extrapolate_limit(LOG_GRID[finite], derivatives[finite], -1)
        with np.errstate(all="ignore"):
            resolved = np.isfinite(self._compute_position(derivatives))
            if np.isfinite(self.slope):
                resolved &= self.slope - derivatives > RESOLUTION * abs(self.slope)
            if np.isfinite(self._floor):
                resolved &= derivatives - self._floor > RESOLUTION * max(abs(self._floor), 1e-4)
            resolved[1:] &= (steps > 0) | core[1:]
        trusted = _select_run(resolved & finite, middle)
        self._log_x, self._positions = (
            LOG_GRID[trusted][::-1],
            self._compute_position(derivatives[trusted])[::-1],
        )
        self._inverse = PchipInterpolator(np.arcsinh(self._positions), self._log_x)
        self._rate = float(np.diff(self._log_x[[0, 20]])[0] / np.diff(self._positions[[0, 20]])[0])
        self.order = round(-self._rate, 3) if np.isfinite(self.slope) else 0.0

    @cached_property
    def _program(self) -> Program:
        return Program(self._graphs[:1], self._graphs[1])

    def _evaluate_derivatives(self, x: np.ndarray) -> list[np.ndarray]:
        return [batch[0] for batch in self._program(x[None])]

    def _compute_position(self, derivatives: np.ndarray) -> np.ndarray:
        return np.log(self.slope - derivatives) if np.isfinite(self.slope) else -derivatives

    def compute_log_ratio(self, position: np.ndarray) -> np.ndarray:
        inside = np.clip(position, *self._positions[[0, -1]])
        log_x = self._inverse(np.arcsinh(inside))
        for _ in range(2):  # Newton's method takes the interpolant to full precision.
            x = np.exp(log_x)
            _, derivatives, second_derivatives = self._evaluate_derivatives(x)
            scale = self.slope - derivatives if np.isfinite(self.slope) else 1
            step = (self._compute_position(derivatives) - inside) * scale / (second_derivatives * x)
            log_x = log_x + np.where(np.abs(step) < 1e-3, step, 0)
        log_x = log_x + np.minimum(position - inside, 0) * (-self.order or self._rate)
        return np.where(position > inside, -np.inf, log_x)

    def evaluate_below_one(self, log_x: np.ndarray) -> np.ndarray:
        return self._evaluate_derivatives(np.exp(np.maximum(log_x, self._ends[0])))[0]

    def evaluate_above_one(self, log_x: np.ndarray) -> np.ndarray:
        inside = np.minimum(log_x, self._ends[1])
        beyond = 0 if np.isfinite(self.slope) else (inside - log_x) / self._rate
        return self._evaluate_derivatives(np.exp(inside))[0] / np.exp(inside) + beyond


def _select_run(mask: np.ndarray, index: int) -> np.ndarray:
    """Keep the run of true elements that contains `index`."""
    labels = np.cumsum(~mask)
    return mask & (labels == labels[index])


def _extrapolate_limit(log_x: np.ndarray, derivatives: np.ndarray, side: int) -> float:
    """Return the limit of f' at infinity or, for `side` -1, at zero. It may be infinite."""
    end = int(np.argmax(side * log_x))
    first, second, third = np.interp(log_x[end] * np.array([0.5, 0.75, 1]), log_x, derivatives)
    earlier, later = abs(second - first), abs(third - second)
    if later <= 1e-13 * (1 + abs(third)):
        return 0.0 if abs(third) < 1e-13 else float(third)
    if later < 0.5 * earlier:
        return float(third + side * later**2 / (earlier - later))
    return side * np.inf
