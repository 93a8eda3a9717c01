"""Treating the priors of latent variables as terms of the loss."""

from copy import copy
from dataclasses import replace

import numpy as np

from pymc_gibbs.density.blocks import NO_BLOCK, Blocks
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.term_evaluator import TermEvaluator


def move_priors_to_loss(density: Density, blocks: Blocks) -> tuple[Density, np.ndarray]:
    """Append the prior elements of `blocks` to the loss. Also return the block of each."""
    other, rows, is_moved = copy(density), blocks.prior.source, blocks.prior_labels != NO_BLOCK
    moved = replace(rows, loss=rows.loss[np.flatnonzero(is_moved)], shape=(int(is_moved.sum()),))
    kept = replace(rows, loss=rows.loss[np.flatnonzero(~is_moved)].sum(), shape=())
    other.prior_evaluator = TermEvaluator(kept, density.space, 0)
    other.evaluators, ones = (
        [*density.evaluators, TermEvaluator(moved, density.space, 0)],
        np.ones(moved.shape),
    )
    other.weights, other.counts = np.append(density.weights, ones), np.append(density.counts, ones)
    return other, blocks.prior_labels[is_moved]
