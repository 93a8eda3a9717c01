"""Leaving rows out by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017)."""

from functools import cache, reduce
from math import factorial

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.evaluator.program import Program
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.numerics.units import compute_unit_log_ratios
from pymc_gibbs.numerics.weights import FACTORS, multiply_factors, smooth_tails

# With many rows each loss hardly varies. Within this range, a short series gives exp to 1e-10.
MAX_SERIES_RANGE = 0.2


def _approximate_exp(x: Tensor) -> Tensor:
    return reduce(lambda total, order: total * x + 1 / factorial(order), range(6, -1, -1), 1 / 5040)


@cache
def _build_sum_program(compiled: bool, narrow: bool) -> Program:
    """Build each element's three sums over the draws, with its ratios truncated at `cutoff`."""
    exp = _approximate_exp if narrow else pt.exp
    losses, keys = pt.dvector(), pt.dvector()
    factor, cutoff, level, min_loss = pt.dscalars(4)
    ratios = pt.minimum(factor * keys - cutoff, 0)
    terms = exp(ratios), exp(ratios - losses - level), exp(min_loss - losses)
    inputs = [losses, keys, factor, cutoff, level, min_loss]
    return Program(inputs, [term.sum() for term in terms], loops=compiled)


@cache
def _build_log_product_program() -> Program:
    slopes, values = pt.drow(), [pt.dcol() for _ in range(FACTORS)]
    return Program([slopes, *values], [pt.log(multiply_factors(slopes, values))], loops=True)


def _compute_compiled_log_product(slopes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return _build_log_product_program()(slopes, *factors)[0]


def compute_held_out_scores(
    losses: np.ndarray, weights: np.ndarray, units: np.ndarray, tail: int, *, compiled: bool
) -> np.ndarray:
    """Return log E₋ᵢ[exp(-ℓᵢ)], log E[exp(-ℓᵢ)] and the Pareto k, for (elements, draws) losses.

    Each element is held out with its whole unit. The largest `tail` ratios are smoothed. The draws
    of each element may be reordered in place, since a copy would take a quarter of the time.
    """
    rows, draws = np.arange(len(losses))[:, None], losses.shape[1]
    if len(np.unique(units)) == len(units) and (weights > 0).all():
        # The ratios are in the order of the losses, whose values are quicker to select.
        keys, factors = losses, weights
        losses.partition(-tail - 1, axis=1)
        largest = tail_losses = np.sort(losses[:, -tail - 1 :], axis=1)
    else:
        keys, factors = compute_unit_log_ratios(losses, weights, units), np.ones(len(losses))
        order = np.argsort(keys, axis=1)[:, -tail - 1 :]
        largest, tail_losses = keys[rows, order], losses[rows, order]
    with np.errstate(all="ignore"):
        cutoff, best = factors * largest[:, 0], losses.argmin(axis=1)[:, None]
        excess, shapes = smooth_tails(
            factors[:, None] * largest[:, 1:] - cutoff[:, None],
            _compute_compiled_log_product if compiled else None,
        )
        min_loss = losses[rows, best][:, 0]
        at_best = np.minimum(factors * keys[rows, best][:, 0] - cutoff, 0) - min_loss
        level = np.maximum(at_best, -tail_losses.min(axis=1))
        narrow = keys is losses and bool(
            np.all((1 + factors) * (tail_losses[:, -1] - min_loss) < MAX_SERIES_RANGE)
        )
        total, score, fit = _build_sum_program(compiled, narrow)(
            losses, keys, factors, cutoff, level, min_loss
        )
        # Those sums counted each ratio in the tail as the cutoff.
        total = total + excess.sum(axis=1)
        score = score + (excess * np.exp(-tail_losses[:, 1:] - level[:, None])).sum(axis=1)
        return np.array([level + np.log(score / total), np.log(fit / draws) - min_loss, shapes])
