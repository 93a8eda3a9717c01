"""Checking the evaluator against PyTensor, and repeating a call with PyTensor if they disagree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps

import numpy as np

from pymc_gibbs.density.density import USE_FALLBACK, Density
from pymc_gibbs.density.term_evaluator import UNDEFINED_ERRORS
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.perform import perform_graphs
from pymc_gibbs.graph.traversal import is_random, list_ancestors
from pymc_gibbs.numerics.threads import GLOBAL_STATE_LOCK

# Log densities agree within this many nats, plus this fraction of the sum of their terms' sizes.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-3, 1e-8


class EvaluatorMismatchError(GibbsError):
    """The evaluator's log density differs from PyTensor's."""


def verify_density(density: Density, points: np.ndarray) -> None:
    """Raise unless the log density at two of `points` is the one that PyTensor computes.

    The graphs are first run as the model states them, which needs no compilation. They can
    overflow in that form, so a mismatch must be confirmed by PyTensor's compiled function.
    """
    if density.is_fallback or not len(points):
        return
    # Extreme draws are the most likely to differ from the point at which the graphs were traced.
    points = points[[points.sum(axis=1).argmin(), points.sum(axis=1).argmax()]]
    actual = density.evaluate(points, gradient=False).logp
    with suppress(*UNDEFINED_ERRORS, NotImplementedError):
        expected, magnitudes = np.transpose([_perform_log_density(density, x) for x in points])
        if _are_close(actual, expected, magnitudes):
            return
    if any(map(is_random, list_ancestors(e.loss_graph.loss for e in density.evaluators))):
        return  # A simulator gives another value at each evaluation.
    with _use_fallback():
        fallback = Density(density.measure)
    for name, term_slice in fallback.term_slices.items():
        fallback.weights[term_slice] = density.weights[density.term_slices[name]]
    state = fallback.evaluate(density.space.reorder_points(points, fallback.space), gradient=False)
    if not _are_close(actual, state.logp, np.abs(state.loss) + np.abs(state.log_reference)):
        raise EvaluatorMismatchError(
            f"The log density at two draws is {actual}, but PyTensor computes {state.logp}. "
            "Sample this model with pm.sample, and report it as a fault."
        )


def _are_close(actual: np.ndarray, expected: np.ndarray, magnitudes: np.ndarray) -> bool:
    actual, expected = (np.where(np.isnan(x), -np.inf, x) for x in (actual, expected))
    tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.nan_to_num(magnitudes, posinf=0)
    return bool(np.isclose(actual, expected, rtol=0, atol=tolerance).all())


def _perform_log_density(density: Density, point: np.ndarray) -> tuple[float, float]:
    """Return the log density from the original graphs, and the sum of its terms' magnitudes."""
    space = density.space
    blocks = zip(space.blocks.values(), space.split_blocks(point[None]))
    jacobian, *values = perform_graphs(
        [space.jacobian, *space.values.values()], {block: x[0, ...] for block, x in blocks}
    )
    by_name = dict(zip(space.values, values))
    known = {
        symbol: by_name[name] if index is None else by_name[name][index, ...]
        for symbol, (name, index) in space.symbol_locations.items()
    }
    factors = perform_graphs([rows.original for rows in density.prior_factors.values()], known)
    totals = [jacobian, *map(np.sum, factors)]
    for name, rows in density.rows.items():
        weights = density.weights[density.term_slices[name]]
        known[rows.joint] = weights
        [loss] = perform_graphs([rows.original], known)
        if rows.joint is None:
            loss = np.ravel(loss)[weights != 0] @ weights[weights != 0]
        totals.append(-loss)
    return float(np.sum(totals)), float(np.abs(totals).sum())


@contextmanager
def _use_fallback() -> Iterator[None]:
    token = USE_FALLBACK.set(True)
    try:
        yield
    finally:
        USE_FALLBACK.reset(token)


def guard_evaluation[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run a public `function` under `GLOBAL_STATE_LOCK`, and again with PyTensor on a mismatch."""

    @wraps(function)
    def call_guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        with GLOBAL_STATE_LOCK:
            with suppress(EvaluatorMismatchError):
                return function(*args, **kwargs)
            with _use_fallback():
                return function(*args, **kwargs)

    return call_guarded
