"""The distribution of a power in [0, 1]: its prior on a grid, and the log partition as a spline."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import CubicHermiteSpline
from scipy.special import softmax

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.distributions import get_default_transform, is_fixed_dist
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Measure, Parameter
from pymc_gibbs.measure.support import Support
from pymc_gibbs.numerics.mbar import MBAREstimator

POWER = "power"
# Log odds of the power's position in its range. Higher ones are lost to rounding.
GRID = np.linspace(-60, 25, 17_001)
# The maximum knot spacing in log power. The cubic spline is then accurate to about 0.001 nats.
KNOT_SPACING = 0.5
# The knots extend this far in log power below the first stage, where K decays to zero.
FADING = 8.0


@dataclass(frozen=True, eq=False)
class PowerPrior:
    """The prior of the power, and its log mass around each of the `powers`, which follow `GRID`."""

    density: Density
    powers: np.ndarray
    log_mass: np.ndarray

    @classmethod
    def from_dist(cls, dist: Any) -> PowerPrior:
        """Check and tabulate the user's distribution."""
        density = Density(_to_power_measure(pm.Beta.dist(1, 1) if dist is None else dist), 0)
        logp = np.nan_to_num(
            density.compute_log_reference(GRID[:, None])[:, 0], nan=-np.inf, neginf=-np.inf
        )
        # A density with a pole has an exponential tail in the log odds. The end gets its mass.
        step = round(1 / (GRID[1] - GRID[0]))
        for end, inner in ((0, step), (-1, -1 - step)):
            if -np.inf < logp[end] < logp[inner]:
                logp[end] += np.log1p(step / (logp[inner] - logp[end]))
        return cls(density, density.space.constrain(GRID[:, None])[POWER], logp)

    def compute_posterior(self, log_evidence: np.ndarray) -> np.ndarray:
        """Return the mass at each of the powers, given a column of evidence for each replicate."""
        return softmax(self.log_mass[:, None] + log_evidence, axis=0)


def _to_power_measure(dist: Any) -> Measure:
    if is_fixed_dist(dist):
        parameter = Parameter(dist, get_default_transform(dist))
        measure = Measure({POWER: parameter})
        if not (parameter.discrete or dist.type.ndim or parameter.transform is None):
            support = Support.from_prior(measure, POWER)
            if support.lower >= 0 and support.upper <= 1:
                return measure
    raise GibbsError(
        "power must be the .dist() of one continuous number in [0, 1], with fixed parameters, such "
        "as pm.Beta.dist(2, 2). For a fixed power, use the result's .at(power)."
    )


@dataclass(frozen=True, eq=False)
class LogPartition:
    """K(a) on (0, 1]: ``-a * slope``, plus a replicated cubic spline in log a.

    K has a large second derivative near zero, where it decreases like a multiple of log a.
    """

    slope: float
    spline: CubicHermiteSpline

    @classmethod
    def from_estimator(cls, estimator: MBAREstimator) -> LogPartition:
        """Interpolate between knots that subdivide the intervals between the stages."""
        stages = sorted({1.0, *(alpha for alpha in estimator.log_normalizers if alpha)})
        first = (
            1 / max(1, np.ptp(estimator.loss[np.isfinite(estimator.loss)]))
            if estimator.exact
            else stages[0]
        )
        edges = np.log([first * np.exp(-FADING), *stages])
        segments = [
            np.linspace(low, high, 1 + int((high - low) / KNOT_SPACING), endpoint=False)
            for low, high in pairwise(edges)
        ]
        knots = np.append(np.concatenate(segments), 0.0)
        powers = np.exp(knots)[:, None]
        log_partitions, means = estimator.compute_path(powers[:, 0])
        slope = float(means[-1, 0])
        return cls(
            slope,
            CubicHermiteSpline(knots, log_partitions + powers * slope, powers * (slope - means)),
        )

    def __call__(self, powers: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(powers, np.exp(self.spline.x[0])))
        return self.spline(logs) - self.slope * powers[:, None]

    def build_graph(self, power: Tensor) -> Tensor:
        """Build K(`power`) as a sum of the segments' increments, which needs no indexing."""
        knots, (cubic, square, linear, level) = self.spline.x, self.spline.c[..., 0]
        past = pt.clip(pt.log(power) - knots[:-1], 0, np.diff(knots))
        added = ((cubic * past + square) * past + linear) * past
        return level[0] + added.sum() - self.slope * power
