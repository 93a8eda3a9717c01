"""The efficient weight matrix of some moment conditions, as a function of the data alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.abstract import MeasurableOp
from pytensor.compile import Mode, SharedVariable
from pytensor.graph import Apply, Constant, Op, graph_replace
from pytensor.graph.traversal import ancestors, truncated_graph_inputs
from pytensor.tensor.random.op import RNGConsumerOp
from scipy import linalg, optimize

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.losses.inputs import Tensor, get_current_shape
from pymc_gibbs.losses.residuals import find_residual

PYTHON_MODE = Mode("py", "fast_compile")
# Iterated GMM stops when the relative change in the weight matrix is below this.
TOLERANCE, MAX_ITERATIONS = 1e-4, 30
# Nelder-Mead's initial steps move the predictions by this fraction of their error.
INITIAL_STEP = 0.25
# The largest accepted ratio of the moments' squared mean to their second moment, which is 1 on a
# plateau.
MAX_OBJECTIVE = 0.9


class EfficientWeight(Op):
    """The weight at the iterated GMM estimate, from the counts and the data.

    Being part of the graph, it follows ``pm.set_data``.
    """

    def __init__(
        self, moments: Tensor, variables: list[Tensor], data: list[Tensor], start: list[np.ndarray]
    ) -> None:
        self.graph, self.start = ([*variables, *data], moments), start
        self._last: tuple[Sequence[np.ndarray], np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def make_node(self, *inputs: Tensor) -> Apply:
        return Apply(self, list(inputs), [pt.dmatrix()])

    def perform(self, node: Apply, inputs: Any, output_storage: Any) -> None:
        if self._last is None or not all(map(np.array_equal, self._last[0], inputs)):
            self._last = [np.copy(array) for array in inputs], self._estimate_weight(*inputs)
        output_storage[0][0] = self._last[1].copy()

    def _bind_data(self, graph: Tensor, data: Sequence[np.ndarray]) -> Callable[..., np.ndarray]:
        function = pytensor.function(
            self.graph[0], graph, mode=PYTHON_MODE, on_unused_input="ignore"
        )
        edges = np.cumsum([start.size for start in self.start])

        def evaluate_point(point: np.ndarray) -> np.ndarray:
            parts = zip(np.split(point, edges), self.start)
            return function(*(x.reshape(s.shape).astype(s.dtype) for x, s in parts), *data)

        return evaluate_point

    def _compute_initial_simplex(self, data: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return a vertex and step vectors. An indicator has no gradient: fit its residual."""
        point = np.concatenate([start.ravel() for start in self.start]).astype(float)
        variables, arrays = self.graph[0][: len(self.start)], self.graph[0][len(self.start) :]
        residual = find_residual(
            self.graph[1], variables, lambda v: any(a in arrays for a in ancestors([v]))
        )
        if residual is None:
            return point, np.eye(len(point))
        fit = optimize.least_squares(self._bind_data(residual.ravel(), data), point, x_scale="jac")
        values, axes = np.linalg.eigh(fit.jac.T @ fit.jac / (2 * fit.cost))
        return fit.x, (axes / np.sqrt(np.where(values > 1e-14 * values[-1], values, 1))).T

    def _estimate_weight(self, counts: np.ndarray, *data: np.ndarray) -> np.ndarray:
        moments, row_weights = self._bind_data(self.graph[1], data), counts / counts.sum()

        def compute_whitening(point: np.ndarray) -> np.ndarray:
            values = moments(point)
            try:
                return linalg.inv(linalg.cholesky(values.T * row_weights @ values, lower=True))
            except ValueError as error:
                raise GibbsError(
                    "gmm: the moments are collinear or not finite, so they have no efficient "
                    "weight. Drop those that repeat others, check the data, or give weight=."
                ) from error

        def compute_residuals(point: np.ndarray) -> np.ndarray:
            return root @ (row_weights @ moments(point))

        def compute_objective(point: np.ndarray) -> float:
            return float(np.square(compute_residuals(point)).sum())

        point, steps = np.concatenate([start.ravel() for start in self.start]), None
        root = compute_whitening(point)
        for _ in range(MAX_ITERATIONS):
            with np.errstate(all="ignore"):
                if steps is None:
                    fit = optimize.least_squares(compute_residuals, point, x_scale="jac")
                    if not fit.jac.any(axis=0).all():
                        point, steps = self._compute_initial_simplex(data)
                        root = compute_whitening(point)
                if steps is not None:
                    simplex = {"initial_simplex": np.vstack([point, point + INITIAL_STEP * steps])}
                    fit = optimize.minimize(
                        compute_objective, point, method="Nelder-Mead", options=simplex
                    )
            point, before, root = fit.x, root, compute_whitening(fit.x)
            if np.abs(root @ linalg.inv(before) - np.eye(len(root))).max() < TOLERANCE:
                break
        if not compute_objective(point) < MAX_OBJECTIVE:
            raise GibbsError(
                "gmm: no point was found at which the moments are near zero, so they have no "
                "efficient weight. Check the moments, centre the priors nearer, or give weight=."
            )
        return root.T @ root


def build_efficient_weight(moments: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the function from the rows' counts to the weight. Reject too few moments."""
    variables = _find_variables([moments])
    if not variables:
        raise GibbsError("gmm: the moments do not depend on any variable of the model.")
    # The placeholder that a Gibbs variable passes to its loss stores the reference.
    priors = [getattr(variable.tag, "reference", variable) for variable in variables]
    random_variables = list(dict.fromkeys(v for v in ancestors(priors) if _is_random(v)))[::-1]
    graphs = make_initial_point_expression(
        free_rvs=random_variables, rvs_to_transforms={}, initval_strategies={}
    )
    starts = dict(zip(random_variables, graphs))
    start = pytensor.function([], [starts[prior] for prior in priors], mode=PYTHON_MODE)()
    _check_identified(moments, variables, start)

    data = [v for v in truncated_graph_inputs([moments], variables) if v not in variables]
    data = [v for v in data if not isinstance(v, Constant) or np.size(v.data) > 1]
    placeholders = {variable: variable.type() for variable in (*variables, *data)}
    inputs = [[placeholders[variable] for variable in group] for group in (variables, data)]
    op = EfficientWeight(graph_replace(moments, placeholders), inputs[0], inputs[1], start)
    return lambda counts: op(counts, *data)


def _is_random(variable: Tensor) -> bool:
    is_draw = isinstance(getattr(variable.owner, "op", None), MeasurableOp | RNGConsumerOp)
    return is_draw and hasattr(variable.type, "shape")


def _find_variables(graphs: list[Tensor]) -> list[Tensor]:
    """List the random variables, and the placeholders for them, that some graphs directly use."""
    draws = [variable for variable in ancestors(graphs) if _is_random(variable)]
    return [
        v
        for v in ancestors(graphs, blockers=draws)
        if _is_random(v) or (v.owner is None and not isinstance(v, Constant | SharedVariable))
    ]


def _check_identified(moments: Tensor, variables: list[Tensor], start: list[np.ndarray]) -> None:
    model, size = pm.Model.get_context(error_if_none=False), 0
    for variable, value in zip(variables, start):
        # A simplex, say, has fewer free coordinates than elements.
        shape = getattr(model, "rvs_to_values", {}).get(variable, variable).type.shape
        size += value.size if None in shape else int(np.prod(shape))
    count = get_current_shape(moments)[1]
    if count is not None and count < size:
        raise GibbsError(
            f"gmm: there are {count} moments for {size} parameters, so these are not identified. "
            "Give at least as many moments as parameters."
        )
