"""A least-squares proxy for a density, whose minima are starts for a mode search."""

from copy import copy

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.term_evaluator import TermEvaluator
from pymc_gibbs.graph.traversal import list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.residuals import find_residual
from pymc_gibbs.measure.rows import Rows


def build_residual_density(density: Density) -> tuple[Density, np.ndarray]:
    """Replace each loss with its squared residual, if any. Also return each element's row.

    Both are minimal where a row is fitted exactly, but the square has a gradient far from
    there.
    """
    other = copy(density)
    other.evaluators, other.term_slices = (
        [_build_residual_evaluator(evaluator) for evaluator in density.evaluators],
        {},
    )
    counts = [(*evaluator.shape, 1)[0] for evaluator in other.evaluators]
    sizes = [evaluator.size // max(count, 1) for evaluator, count in zip(other.evaluators, counts)]
    rows = np.repeat(np.arange(sum(counts)), np.repeat(sizes, counts).astype(int))
    other.weights = np.ones(len(rows))
    return other, rows


def _build_residual_evaluator(evaluator: TermEvaluator) -> TermEvaluator:
    symbols = dict(zip(evaluator.source.arrays, evaluator.arrays))

    def has_rows(data: Tensor) -> bool:
        if not symbols:
            return bool(evaluator.shape) and data.type.shape[:1] == evaluator.shape[:1]
        return data.type.shape[:1] == (None,) and not symbols.keys().isdisjoint(
            list_ancestors([data])
        )

    residual = find_residual(evaluator.source.loss, set(evaluator.space.blocks.values()), has_rows)
    if residual is None:
        return evaluator
    square = (residual**2).sum(tuple(range(1, residual.ndim)))
    return TermEvaluator(
        Rows(evaluator.shape[:1], square, symbols, evaluator.width), evaluator.space, 0
    )
