"""The point estimate of a regression: where its loss is least."""

import numpy as np
import pymc as pm

from pymc_gibbs.calibration.frame import spaced
from pymc_gibbs.calibration.result import Calibration
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.deterministics import compute_deterministics
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.optimize import maximize
from pymc_gibbs.sampling.draws import to_points
from pymc_gibbs.sampling.progress import track_computation

# At this multiple of the calibrated power, the default prior only breaks ties.
COLDER = 100.0
# The search ends within a hundredth of a standard error, or after these steps.
TOLERANCE, MOST_STEPS = 1e-5, 100
# A smooth loss ends with a squared slope far below this.
STUCK = 1e-3
# A kinked loss is averaged over these pairs of points, at these shrinking shares of the spread.
PAIRS, RADII = 16, (0.3, 0.1, 0.03, 0.01)


def least_loss(model: pm.Model, calibration: Calibration) -> np.ndarray | None:
    """Return the coefficients that minimize a model's loss, or None if it has no gradient.

    In a small sample the posterior mean lies further out than that, along the loss's flatter side.
    """
    density = Density(read_measure(model))
    if not density.differentiable:
        return None
    draws = to_points(density, calibration.idata).reshape(-1, density.size)
    near, alpha = Gaussian.from_draws(draws), COLDER * calibration.alpha
    arms = spaced(draws, PAIRS) - near.mean

    def climb(start: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        def averaged(points: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            found = density.evaluate(points + offsets, alpha)
            return found.logp.mean(keepdims=True) / COLDER, found.gradient.mean(axis=0)[
                None
            ] / COLDER

        smooth = density.geometry.continuous_mask
        return maximize(averaged, start, smooth, near, steps=MOST_STEPS, tolerance=TOLERANCE)[0]

    with track_computation("Minimizing", False):
        best = climb(near.mean[None], 0 * arms[:1])
        # A slope that remains is a kink, at which the search sticks. Blurring the loss frees it.
        if (
            np.square(near.whiten_gradients(density.evaluate(best, alpha).gradient / COLDER)).sum()
            > STUCK
        ):
            for radius in RADII:
                best = climb(best, radius * np.concatenate([arms, -arms]))
    return compute_deterministics(density, best, ["beta"])["beta"][0]
