"""Weighted sums of losses by label, such as over the rows of each group."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from pymc_gibbs.density.density import make_consecutive_slices
from pymc_gibbs.density.term_evaluator import TermEvaluator

type Adder = Callable[[np.ndarray], np.ndarray]

# Runs of one label are summed in place if they are this long on average. A sparse product must
# transpose the losses first.
MIN_RUN_LENGTH = 6


class ElementSums:
    """A function from points to `count` sums of the elements of `evaluators`.

    Each element has one of the `weights`, and one of the `labels`, which names its sum.
    """

    def __init__(
        self,
        evaluators: Sequence[TermEvaluator],
        weights: np.ndarray,
        labels: np.ndarray,
        count: int,
    ) -> None:
        self.count = count
        spans = make_consecutive_slices(evaluator.size for evaluator in evaluators)
        self._terms = [
            _TermSums(evaluator, weights[span], labels[span])
            for evaluator, span in zip(evaluators, spans)
            if weights[span].any()
        ]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the sums, with a row for each point."""
        totals = np.zeros((self.count, len(points)))
        for term in self._terms:
            for span, sums in term.compute_tiles(points):
                totals[span] += sums
        return np.ascontiguousarray(totals.T)


class _TermSums:
    def __init__(self, evaluator: TermEvaluator, weights: np.ndarray, labels: np.ndarray) -> None:
        if evaluator.is_divisible:
            # In the order of their labels, the rows of a tile add to a short range of the sums.
            weights, labels = (x.reshape(evaluator.shape[0], -1) for x in (weights, labels))
            order = np.argsort(labels[:, 0], kind="stable")
            order = order[weights[order].any(axis=1)]
            evaluator = evaluator.select_rows(order)
            weights, labels = weights[order].ravel(), labels[order].ravel()
        self._evaluator, self._weights, self._labels = evaluator, weights, labels
        self._adders: dict[tuple[int, int], tuple[slice, Adder]] = {}

    def compute_tiles(self, points: np.ndarray) -> list[tuple[slice, np.ndarray]]:
        return self._evaluator.map_loss_tiles(points, self._weights, self._add_tile)

    def _add_tile(self, start: int, losses: np.ndarray) -> tuple[slice, np.ndarray]:
        key = start, start + losses.shape[1]
        if key not in self._adders:
            self._adders[key] = _build_adder(self._weights[slice(*key)], self._labels[slice(*key)])
        span, add_losses = self._adders[key]
        return span, add_losses(losses)


def _build_adder(weights: np.ndarray, labels: np.ndarray) -> tuple[slice, Adder]:
    """Return the range of the `labels`, and the function from losses to their weighted sums."""
    low, high, steps = labels.min(), labels.max() + 1, np.diff(labels)
    has_long_runs = np.isin(steps, (0, 1)).all() and len(labels) >= MIN_RUN_LENGTH * (high - low)
    if has_long_runs and weights[0] and not np.ptp(weights):
        starts = np.append(0, np.flatnonzero(steps) + 1)
        return slice(low, high), lambda x: weights[0] * np.add.reduceat(x, starts, axis=1).T
    used = np.flatnonzero(weights)
    matrix = sparse.csr_array(
        (weights[used], (labels[used] - low, used)), (high - low, len(labels))
    )
    return slice(low, high), lambda x: matrix @ x.T
