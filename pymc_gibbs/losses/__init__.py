"""Losses, for use in `Gibbs` and `Loss`."""

from pymc_gibbs.losses.joint_losses import auc, cox, gmm, joint
from pymc_gibbs.losses.markers import rowwise
from pymc_gibbs.losses.pointwise import (
    absolute,
    density_power,
    hinge,
    huber,
    logistic,
    pinball,
    squared,
    zero_one,
)

__all__ = [
    "absolute",
    "auc",
    "cox",
    "density_power",
    "gmm",
    "hinge",
    "huber",
    "joint",
    "logistic",
    "pinball",
    "rowwise",
    "squared",
    "zero_one",
]
