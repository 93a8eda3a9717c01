"""Moving the centre of a calibrated loss's affine adjustment to the remaining rows' minimizer."""

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.evaluator.program import Program
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.lowering import lower_graphs
from pymc_gibbs.graph.traversal import get_value, list_ancestors
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.markers import find_adjusted_points
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.optimize import maximize

# Gradients are central differences over this many standard deviations, which smooths kinks.
STEP = 0.5
MAX_STEPS = 100


def move_adjustment_center(measure: Measure, names: list[str]) -> Measure:
    """Centre each adjustment on the terms' current minimizer, which any other centre would move."""
    centers = {
        adjusted.owner.inputs[2]: pt.constant(_find_minimizer(measure, adjusted))
        for adjusted in find_adjusted_points([measure.terms[name].source for name in names])
    }
    return measure.substitute(centers) if centers else measure


def _find_minimizer(measure: Measure, adjusted: Tensor) -> np.ndarray:
    center, axes = map(get_value, adjusted.owner.inputs[2:])
    terms = {
        name: term
        for name, term in measure.terms.items()
        if adjusted in list_ancestors([term.source])
    }
    total = pt.add(
        0.0, *(term.build_log_factor(measure.build_loss(term)).sum() for term in terms.values())
    )
    point = pt.dvector(shape=center.shape)
    program = Program([point], lower_graphs(substitute([total], {adjusted: point})))
    size, sign = axes.shape[1], np.sign(sum(measure.weights[name].sum() for name in terms))
    stencil = STEP * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])

    def evaluate_smoothed(starts: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = sign * np.array([program((center + axes @ z)[None])[0] for z in starts + stencil])
        return values[0], (values[1 : size + 1] - values[size + 1 :]).T / (2 * STEP)

    origin, continuous = np.zeros(size), np.ones(size, bool)
    metric = Gaussian(origin, np.ones(size))
    best = maximize(
        evaluate_smoothed, origin[None], continuous, metric, steps=MAX_STEPS, tolerance=1e-6
    )[0]
    return center + axes @ best[0]
