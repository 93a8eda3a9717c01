"""The relative entropy between two sampled models."""

import numpy as np
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import ConvergenceError, GibbsError, format_names
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.numerics import bridge
from pymc_gibbs.numerics.replicates import compute_replicated_mean, to_estimate
from pymc_gibbs.results import Estimate
from pymc_gibbs.sampling.draws import to_datatree, to_points
from pymc_gibbs.sampling.matching import get_verified_points


def estimate_kl(a: xr.DataTree, b: xr.DataTree, model_a: Model, model_b: Model) -> Estimate:
    """Estimate D(P_a ‖ P_b), the criterion of RR-9613, from draws of both models."""
    densities = [Density(read_measure(model, unclassified=True)) for model in (model_a, model_b)]
    first, second = densities
    if unshared := sorted(first.measure.parameters.keys() ^ second.measure.parameters.keys()):
        raise GibbsError(
            f"Only one of the models has the free variables {format_names(unshared)}, so there is "
            "no relative entropy between them. Leave out models=."
        )
    rng = np.random.default_rng(0)
    chains = [
        get_verified_points(density, idata, rng, f"the model of {label}")
        for density, idata, label in zip(densities, (a, b), "ab")
    ]
    runs = [
        to_datatree(d, points, list(d.measure.parameters)) for d, points in zip(densities, chains)
    ]
    at_a, at_b = (
        _compute_constrained_logp(first, run) - _compute_constrained_logp(second, run)
        for run in runs
    )
    if np.isposinf(at_a).any():
        return Estimate(np.inf, 0)
    try:
        log_ratio = bridge.estimate_log_ratio(at_a, at_b)
    except ConvergenceError:  # Too far apart to be bridged to each other.
        masses = [
            bridge.estimate_log_normalizer(
                d.evaluate, d.geometry, 1.0, points.reshape(-1, d.size), rng
            )
            for d, points in zip(densities, chains)
        ]
        log_ratio = masses[0] - masses[1]
    return to_estimate(compute_replicated_mean(at_a) - log_ratio)


def _compute_constrained_logp(density: Density, idata: xr.DataTree) -> np.ndarray:
    """Evaluate on the variables' own scale, since two models may transform them differently."""
    points = to_points(density, idata, allow_outside=True).reshape(-1, density.size)
    inside = ~np.isnan(points).any(axis=1)
    result = np.full(len(points), -np.inf)
    log_density = density.evaluate(points[inside], gradient=False).safe_logp
    result[inside] = log_density - density.space.compute_log_jacobian(points[inside])
    return result
