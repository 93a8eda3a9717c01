"""The measure whose loss is stretched by a sandwich, and its draws."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.calibration.sandwich import Sandwich
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.space import Space
from pymc_gibbs.graph.copying import cast_like, substitute
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.markers import AdjustedPoint
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.weights import compute_ess_fraction, resample_indices
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.posterior import draw_posterior

# Stretched draws are reweighted by the prior if that keeps this share of them, else drawn afresh.
LEAST_EFFECTIVE_FRACTION = 0.8


def reshaped(measure: Measure, space: Space, sandwich: Sandwich) -> Measure:
    """Evaluate every loss at the point that the sandwich's stretch takes to the variables' own.

    The priors and the Deterministics keep the variables themselves. A likelihood becomes a loss.
    """
    variables = {
        name: to_plain_tensor(parameter.rv) for name, parameter in measure.parameters.items()
    }
    stacks = {name: pt.stack([variables[m] for m in own]) for name, own in space.stacks.items()}
    given = {
        rv: cast_like(rv, (variables | stacks)[name]) for rv, name in space.prior.names.items()
    }
    point = pt.concatenate(
        [x.ravel() for x in substitute(space.build_unconstrained_graphs(), given)]
    )
    estimate, periodic = pt.constant(sandwich.frame.estimate), space.geometry.periodic
    away, axes = point - estimate, sandwich.frame.loss_axes
    if periodic.any():
        away = pt.switch(periodic, (away + np.pi) % (2 * np.pi) - np.pi, away)
    moved = AdjustedPoint()(estimate + sandwich.stretch(-1) @ away, point, estimate, axes)
    places = np.arange(space.size)[None]
    pieces = {
        piece: moved[own[0].astype(int)].astype(piece.dtype)
        for piece, own in zip(space.blocks.values(), space.split_blocks(places))
    }
    values = dict(zip(space.values, substitute(list(space.values.values()), pieces)))
    values |= {
        m: values[name][at] for name, own in space.stacks.items() for at, m in enumerate(own)
    }
    new = {rv: _shaped(rv, values[name]) for rv, name in measure.names.items()}

    losses = substitute([measure.build_loss(term) for term in measure.terms.values()], new)
    terms = {
        name: replace(term, source=loss, observations=None)
        for (name, term), loss in zip(measure.terms.items(), losses)
    }
    return replace(measure, terms=terms).substitute(measure.observations)


def _shaped(rv: Tensor, value: Tensor) -> Tensor:
    return cast_like(rv, pt.specify_shape(value, rv.type.shape))


def stretched_draws(
    density: Density, sandwich: Sandwich, run: Chains, points: np.ndarray, rng: np.random.Generator
) -> Chains | None:
    """Stretch a run's `points`, and correct for the prior. Give up if that is too informative."""
    estimate = sandwich.frame.estimate
    moved = density.geometry.wrap_angles(estimate + (points - estimate) @ sandwich.stretch().T)
    log_weights = (density.compute_log_reference(moved) - density.compute_log_reference(points))[
        :, 0
    ]
    log_weights = np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf)
    if compute_ess_fraction(log_weights) < LEAST_EFFECTIVE_FRACTION or np.isinf(log_weights).any():
        return None
    kept = resample_indices(log_weights, len(points), rng)
    statistics = {
        name: run.statistics[name].to_numpy().ravel()[kept]
        for name in ("lp", "diverging")
        if name in run.statistics
    }
    statistics["lp"] += log_weights[kept]
    return Chains.from_points(moved[kept].reshape(run.points.shape), run.method, **statistics)


def fresh_draws(
    measure: Measure, sandwich: Sandwich, draws: int, rng: np.random.Generator
) -> Chains:
    """Sample the reshaped measure, starting from the Gaussian that it should be near."""
    frame, target = sandwich.frame, sandwich.target
    start = Gaussian(frame.centre + frame.axes @ target.mean, frame.axes @ target.root)
    return draw_posterior(Density(measure), rng, draws=draws, gaussian=start)


def draws_with_effects(
    density: Density, sandwich: Sandwich, run: Chains, points: np.ndarray
) -> Chains:
    """Give the shared parameters their target's mean and spread. The latent effects follow them."""
    frame, target = sandwich.frame, sandwich.target
    before = frame.coordinates(points)
    moved = points + (target.mean + target.unwhiten(before) - before) @ frame.axes.T
    statistics = run.statistics[[name for name in ["diverging"] if name in run.statistics]]
    return Chains(
        density.geometry.wrap_angles(moved).reshape(run.points.shape), statistics, run.method
    )
