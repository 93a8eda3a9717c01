"""Approximating a density by a random subset of its rows."""

from copy import copy

import numpy as np

from pymc_gibbs.density.density import Density

# Searches subsample a large term to this many rows, which shows any mode that many rows share.
MAX_SEARCH_ROWS = 1024


def subsample_density(density: Density, max_rows: int, rng: np.random.Generator) -> Density:
    """Approximate the density by at most `max_rows` random rows of each divisible term."""
    other, weights = copy(density), [np.empty(0)]
    other.evaluators, other.term_slices = [], {}
    for evaluator, term_slice in density.iter_evaluators():
        term_weights = density.weights[term_slice]
        if evaluator.is_divisible and evaluator.shape[0] > max_rows:
            rows = np.sort(rng.choice(evaluator.shape[0], max_rows, replace=False))
            term_weights = term_weights.reshape(evaluator.shape)[rows].ravel() * (
                evaluator.shape[0] / max_rows
            )
            evaluator = evaluator.select_rows(rows)
        other.evaluators.append(evaluator)
        weights.append(term_weights)
    other.weights = np.concatenate(weights)
    return other
