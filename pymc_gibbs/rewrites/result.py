"""Finalizing a rewrite: dropping zero-weight terms, checking the measure and writing a model."""

import numpy as np
import pymc as pm
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import MvNormalRV
from pytensor.graph import Constant

from pymc_gibbs.density.propriety import check_measure_is_proper
from pymc_gibbs.density.snapshot import check_all_indices
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.writing import to_model
from pymc_gibbs.rewrites.removal import remove_terms


def finalize_model(measure: Measure, *, check: bool) -> pm.Model:
    """Write the result of a rewrite as a model."""
    zero_weight = [
        name
        for name, term in measure.terms.items()
        if isinstance(term.rate, Constant) and not term.rate.data.any()
    ]
    if zero_weight:
        measure = remove_terms(measure, zero_weight)
    check_imputation(measure)
    check_all_indices(measure)
    if check:
        check_measure_is_proper(measure)
    return to_model(measure)


def check_imputation(measure: Measure) -> None:
    """Reject a weight that would also temper missing values."""
    for name, term in measure.terms.items():
        node = term.source.owner
        if not (term.observed and isinstance(node.op, PartialObservedRV) and node.op.ndim_supp):
            continue
        joint_node = node.inputs[0].owner
        has_fixed_covariance = isinstance(joint_node.op, MvNormalRV) and not measure.find_parents(
            joint_node.inputs[-1:]
        )
        if not has_fixed_covariance and np.any(measure.weights[name] != 1):
            raise GibbsError(
                f"{name!r} is a partly observed multivariate variable. A power would also temper "
                "its missing values, and bias its variance. Drop the incomplete rows, or observe "
                "each pattern of missing values as its own variable."
            )
