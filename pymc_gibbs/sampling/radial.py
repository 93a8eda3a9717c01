"""Metropolis moves along rays from the centre, which NUTS makes too slowly in a heavy tail.

NUTS changes the log density by about the square root of the dimension in one transition. Where it
varies by much more, the chains seldom reach the far tail, and look converged without it.
"""

from dataclasses import replace

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.sampling.chains import Chains

# The moves run if the log density's variance is this many times that of a Gaussian. With more
# coordinates, that usually means a funnel, which rays do not follow.
MIN_VARIANCE_RATIO, MAX_SIZE = 2.0, 64
# A step in the log radius has this many of its standard deviations.
SWEEPS, STEP = 32, 1.5


def move_radially(density: Density, run: Chains, rng: np.random.Generator, alpha: float) -> Chains:
    """Move every draw of a heavy-tailed `run` by steps that leave the target unchanged."""
    points, logp, size = run.flat.copy(), run.statistics["lp"].to_numpy().flatten(), density.size
    if (
        size > MAX_SIZE
        or density.geometry.periodic.any()
        or not logp.var() > MIN_VARIANCE_RATIO * size / 2
    ):
        return run
    center = np.median(points, axis=0)
    deviations = np.abs(points - center)
    radii = np.linalg.norm(deviations / (np.median(deviations, axis=0) + 1e-300), axis=1)
    scale = STEP * np.log(radii[radii > 0]).std()
    logp = density.evaluate(points, alpha, gradient=False).safe_logp
    for _ in range(SWEEPS):
        steps = rng.normal(0, scale, len(points))
        proposals = center + np.exp(steps)[:, None] * (points - center)
        new_logp = density.evaluate(proposals, alpha, gradient=False).safe_logp
        is_accepted = new_logp + size * steps + rng.exponential(size=len(points)) > logp
        points[is_accepted], logp[is_accepted] = proposals[is_accepted], new_logp[is_accepted]
    values = run.statistics["lp"].copy(data=logp.reshape(run.points.shape[:2]))
    statistics = run.statistics.assign(lp=values, logp=values)
    return replace(run, points=points.reshape(run.points.shape), statistics=statistics)
