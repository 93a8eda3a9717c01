"""Compiling a density to one kernel, which NUTS calls."""

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.loss_graph import compile_joint_kernel
from pymc_gibbs.evaluator.kernel import Kernel


def compile_kernel(density: Density, alpha: float) -> tuple[Kernel, list[np.ndarray]]:
    """Return the compiled log density and gradient at a power, and the arrays that it reads."""
    parts = [(density.prior_evaluator, np.ones(1))]
    parts += [
        (evaluator, alpha * density.weights[term_slice])
        for evaluator, term_slice in density.iter_evaluators()
        if alpha and evaluator.size
    ]
    uniform = [
        evaluator.source.joint is None and weights[0] != 0 and not np.ptp(weights)
        for evaluator, weights in parts
    ]
    values = []
    for (evaluator, weights), is_uniform in zip(parts, uniform):
        *data, element_weights = evaluator.get_arguments(weights)
        values += [*data, weights[0] if is_uniform else element_weights]
    return compile_joint_kernel([evaluator.loss_graph for evaluator, _ in parts], uniform), values
