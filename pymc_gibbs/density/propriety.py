"""Detecting a measure of infinite mass."""

from dataclasses import replace

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.reference import has_proper_priors
from pymc_gibbs.errors import ImproperError, format_names
from pymc_gibbs.graph.distributions import can_be_improper
from pymc_gibbs.graph.signs import is_nonnegative
from pymc_gibbs.graph.traversal import get_inputs, list_ancestors
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.numerics.mass import MassSearch

# About how many points the search evaluates.
SEARCH_EVALUATIONS = 1_000


def is_surely_proper(measure: Measure, alpha: float = 1.0) -> bool:
    """Recognize a proper reference under likelihoods, or under losses that are never negative."""
    return has_proper_priors(measure) and all(
        (alpha * measure.weights[name] >= 0).all()
        and (not alpha or term.observed or is_nonnegative(term.source))
        for name, term in measure.terms.items()
    )


def check_measure_is_proper(measure: Measure) -> None:
    """Raise if a measure is found to be improper, preparing its density only if that is needed."""
    if measure.parameters and not is_surely_proper(measure):
        check_density_is_proper(Density(replace(measure, deterministics={}), SEARCH_EVALUATIONS))


def find_divergent_direction(density: Density, alpha: float) -> np.ndarray | None:
    """Return a direction in which the mass at a power is infinite, or None if none is found."""
    space, prior = density.space, density.space.prior
    if is_surely_proper(density.measure, alpha):
        return None
    improper = space.make_mask(lambda p: can_be_improper(p.rv))
    parents = set(list_ancestors(parent for rv in prior.names for parent in get_inputs(rv)))
    scales = space.make_mask(
        lambda p: p.transform is not None or p.rv in parents or not p.rv.type.ndim
    )
    search = MassSearch(
        density.evaluate, density.geometry, space.origin, improper, improper & scales, alpha
    )
    return search.find_direction()


def check_density_is_proper(density: Density, alpha: float = 1.0) -> None:
    """Raise if the density at the power `alpha` is found to have infinite mass."""
    ray = find_divergent_direction(density, alpha)
    if ray is None:
        return
    components = np.abs(ray) / np.abs(ray).max()
    names = [name for name, span in density.space.slices.items() if (components[span] > 1e-3).any()]
    negative = [
        name
        for name, span in density.term_slices.items()
        if (alpha * density.weights[span] < 0).any()
    ]
    cause = (
        f"The negative weight of {format_names(negative)} outweighs the rest: move it toward zero, "
        "or use a reference with lighter tails."
        if negative
        else "Neither the reference nor the losses confine it: add a proper prior, or more data."
    )
    raise ImproperError(
        f"The measure is improper: its density does not fall away along {format_names(names)}. "
        f"{cause} A rewrite takes check=False for an ingredient that is improper alone."
    )
