"""What is known of a reference without MCMC: its mass, its forward draws and its finite support."""

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.density.space import Space
from pymc_gibbs.graph.distributions import (
    can_be_improper,
    draw_repeatedly,
    has_negative_scales,
    is_support_restricted,
)
from pymc_gibbs.graph.traversal import list_ancestors
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.numerics.target import Geometry

# A finite support of up to about a million states is summed. One of 2²⁰ is included.
MAX_STATES = 1_100_000


def has_proper_priors(measure: Measure) -> bool:
    """Return whether the reference consists of distributions with a known finite mass."""
    return not (measure.factors or measure.unclassified) and not any(
        can_be_improper(variable)
        for variable in list_ancestors(measure.names, measure.observations)
        if variable not in measure.observations
    )


def is_normalized(space: Space) -> bool:
    """Return whether the reference has mass one, and is what forward draws would give."""
    prior = space.prior
    return (
        has_proper_priors(prior)
        and not prior.observations
        and not any(
            has_negative_scales(p.rv) or is_support_restricted(p.rv, p.transform)
            for p in prior.parameters.values()
        )
    )


def draw_from_reference(space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw points from a normalized reference. Those that round onto a bound are not finite."""
    flat = [graph.ravel().astype("float64") for graph in space.build_unconstrained_graphs()]
    return draw_repeatedly(pt.concatenate(flat), (count, space.size), rng)


def draw_dispersed_points(space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw from the reference or, if it has no forward draws, around the initial point."""
    if is_normalized(space):
        points = draw_from_reference(space, count, rng)
        if (finite := np.isfinite(points).all(axis=1)).any():
            return points[finite]
    noise = rng.normal(size=(count, space.size)) * 10 ** rng.uniform(0, 2, (count, 1))
    return space.origin + np.where(space.geometry.discrete, 0, noise)


def enumerate_support(geometry: Geometry) -> np.ndarray | None:
    """List a grid of points that holds the whole support, unless it is infinite or too large."""
    sizes = geometry.upper - geometry.lower + 1
    if not geometry.discrete.all() or np.log(sizes).sum() > np.log(MAX_STATES):
        return None
    varying = sizes > 1
    points = np.tile(geometry.lower, (int(sizes.prod()), 1))
    if varying.any():
        points[:, varying] += np.indices(sizes[varying].astype(int)).reshape(varying.sum(), -1).T
    return points
