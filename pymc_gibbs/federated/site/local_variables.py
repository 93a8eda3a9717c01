"""The limits on integrating a site's local variables out of its loss."""

import numpy as np

from pymc_gibbs.density.blocks import BlockFinder
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.marginal import MAX_BLOCK_SIZE, Marginal
from pymc_gibbs.density.marginal_accuracy import choose_rule
from pymc_gibbs.errors import ConvergenceError, GibbsError

# The variance of the total loss that is aimed for, and the most that one block's may have. That
# noise is included when the surrogate's error is measured.
TARGET_VARIANCE, MAX_BLOCK_VARIANCE = 1e-4, 0.2


def build_marginal(density: Density, names: list[str], start: np.ndarray) -> Marginal:
    """Integrate out the variables `names`. Each row outside their blocks is its own component."""
    blocks = BlockFinder(density, names).partition()
    if blocks.sizes.max() > MAX_BLOCK_SIZE:
        raise GibbsError(
            f"The local variables have {blocks.sizes.max()} elements that depend on each other, "
            f"and at most {MAX_BLOCK_SIZE} can be integrated out. Split the site into several."
        )
    return Marginal(density, blocks, np.arange(density.weights.size), start)


def prepare_marginal(marginal: Marginal, point: np.ndarray, rng: np.random.Generator) -> None:
    """Anchor `marginal` at `point` and choose its rule, or raise if no rule is accurate."""
    points = np.tile(point, (4, 1))
    if not (
        marginal.set_anchor(point)
        and choose_rule(marginal, points, rng, TARGET_VARIANCE).max() < MAX_BLOCK_VARIANCE
    ):
        raise ConvergenceError(
            "The local variables cannot be integrated out reliably: they are too many, too far "
            "from Gaussian, or improper. Give them proper priors, or split the site."
        )
