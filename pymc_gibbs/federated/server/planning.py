"""Writing a request: the basis that all sites will use, and the points that they evaluate."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pymc_gibbs.federated.files.message import Round
from pymc_gibbs.federated.files.request import (
    MAX_REQUEST_WIDTH,
    EvaluationPlan,
    Request,
    count_score_points,
)
from pymc_gibbs.federated.files.sums import SHELLS, TAILS
from pymc_gibbs.federated.surrogate import fitting
from pymc_gibbs.federated.surrogate.coordinates import Coordinates
from pymc_gibbs.federated.surrogate.design import SamplingDesign
from pymc_gibbs.federated.surrogate.projection import compute_excess_losses, compute_fit_weights
from pymc_gibbs.federated.surrogate.reparameterization import Reparameterization
from pymc_gibbs.federated.surrogate.surrogate import RandomFeatures, Surrogate

# The draws at which the error is measured, the points in each tail, and the pairs in each shell.
DRAWS, TAIL_POINTS, PAIRS = 1000, 96, 96
# Where every loss value is an integral, the number of points is divided by this factor.
SUBSAMPLING_FACTOR = 3
# The step within a pair, in standard deviations: about the width of a posterior of ten sites.
STEP = 0.3
# The last shell lies beyond the design, to measure the extrapolation error.
OUTER_SHELL_FACTOR = 1.5
# Past this quantile of their radii, the points are too sparse to constrain the random features.
SUPPORTED_QUANTILE = 0.95
# Where few points constrain it, a fit can have a spurious minimum. So this fraction of the points
# lies near the trust radius, between these multiples of it.
BOUNDARY_FRACTION, BOUNDARY_RADII = 0.2, (0.6, 1.25)
# Random features narrower than this many standard deviations oscillate between the outer points.
MIN_FEATURE_WIDTH = 3.2


def plan_request(
    space: Coordinates,
    reparameterization: Reparameterization,
    design: SamplingDesign,
    study_round: Round,
    rng: np.random.Generator,
    *,
    is_expensive: bool,
    pilot: fitting.LossTarget | None = None,
) -> Request:
    """Request a fit over `design`, down-weighting points at which the `pilot` loss is high.

    Set `is_expensive` if local variables must be integrated out of the loss.
    """
    core, size, subsampling_factor = (
        design.core,
        len(space.ranges),
        SUBSAMPLING_FACTOR if is_expensive else 1,
    )
    draws = core.sample(4 * DRAWS, rng) if core.draws is None else rng.permutation(core.draws)
    draws = draws[np.isfinite(reparameterization(space.constrain(draws))).all(axis=1)]
    whitening = fitting.compute_whitening(reparameterization, space.constrain(draws))
    rank = whitening.shape[1]
    count = 0 if size > fitting.MAX_VALUE_FIT_SIZE else fitting.count_features(rank)
    count = min(count, fitting.MAX_EXPENSIVE_FEATURES) if is_expensive else count
    if not count:  # Wider distributions would only bias a bare quadratic.
        design, pilot = replace(design, distributions=design.distributions[:1]), None
    features = RandomFeatures(
        str(rng.integers(2**62)), count, rank, max(design.width, MIN_FEATURE_WIDTH)
    )
    basis = Surrogate.from_basis(reparameterization, whitening, features, 1.0)

    def is_usable(points: np.ndarray) -> np.ndarray:
        return fitting.is_representable(basis, space.constrain(points))

    def compute_radii(points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(basis.whiten(space.constrain(points)), axis=1)

    # In mirrored pairs, the Hessian cancels out of a gradient, and cubic terms out of a Hessian.
    total = fitting.count_fit_points(size, count)
    mirrored = total if size > fitting.MAX_VALUE_FIT_SIZE else count_score_points(size)
    offsets = core.draw_noise(mirrored // 2, rng)
    points = core.mean + np.stack([offsets, -offsets], axis=1).reshape(mirrored, -1)
    boundary_count = int(BOUNDARY_FRACTION * total) * (pilot is not None)
    if total > mirrored:
        points = np.concatenate([points, design.sample(total - boundary_count, rng)])
    points = points[is_usable(points)]
    trust_radius = max(
        np.quantile(compute_radii(points), SUPPORTED_QUANTILE), compute_radii(draws[:DRAWS]).max()
    ) * (1 if count else 2)
    outward = rng.standard_normal((boundary_count, len(core.mean)))
    outward *= rng.uniform(*BOUNDARY_RADII, (boundary_count, 1)) / np.linalg.norm(
        outward, axis=1, keepdims=True
    )
    edge = core.mean + trust_radius * outward @ core.scale.T
    points = np.concatenate([points, edge[is_usable(edge)]]) if boundary_count else points
    x = space.constrain(points)
    z, excess_losses = basis.whiten(x), np.zeros(len(x))
    if pilot is not None:
        loss = np.nan_to_num(pilot.compute_loss(points), nan=1e30, posinf=1e30)
        gradient = np.linalg.lstsq(np.insert(z, 0, 1.0, axis=1)[:mirrored], loss[:mirrored])[0][1:]
        excess_losses = compute_excess_losses(z, loss, gradient)

    outer = (
        design.distributions[-1]
        .scale_by(OUTER_SHELL_FACTOR)
        .sample(PAIRS // subsampling_factor, rng)
    )
    near = np.concatenate([design.sample((SHELLS - 1) * len(outer), rng), outer])
    pairs = np.stack([near, near + STEP * core.draw_noise(len(near), rng)])
    pairs = pairs[:, is_usable(pairs[0]) & is_usable(pairs[1])]
    lengths = compute_radii(pairs[0])
    order = np.argsort(lengths)[: len(lengths) // SHELLS * SHELLS].reshape(SHELLS, -1)
    tails, edges = _draw_tail_points(
        draws, compute_radii, trust_radius, TAIL_POINTS // subsampling_factor, rng
    )
    plan = EvaluationPlan(
        basis=replace(basis, trust_radius=float(trust_radius)),
        points=x,
        # Rounding keeps the pilot's values from being read off the weights.
        weights=2.0 ** np.round(np.log2(compute_fit_weights(z, excess_losses))),
        probes=np.stack([space.constrain(side) for side in pairs])[:, order],
        shells=np.median(lengths[order], axis=1),
        tails=np.stack([space.constrain(tail) for tail in tails]),
        edges=edges,
        checked=min(len(draws), DRAWS // subsampling_factor),
    )
    width = float(np.clip(design.width, 1.0, MAX_REQUEST_WIDTH))
    return Request(study_round, tuple(space.variables), space.constrain(draws[:DRAWS]), width, plan)


def _draw_tail_points(
    draws: np.ndarray,
    compute_radii: Callable[[np.ndarray], np.ndarray],
    trust_radius: float,
    count: int,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return `count` points in each tail of some draws, and the radius at which each begins.

    A fit's error grows quickly outwards, so most of it can lie where there are hardly any draws.
    The outer draws are therefore augmented with points further out in the same directions.
    """
    center, lengths = draws.mean(axis=0), compute_radii(draws)
    edges = np.quantile(lengths[lengths <= trust_radius], 1 - np.array(TAILS), method="lower")
    outer = draws[lengths >= edges[0]]
    factors = (edges[-1] / edges[-2]) ** rng.random((len(outer), 1))
    pool = np.concatenate([outer, center + factors * (outer - center)])
    lengths = np.concatenate([lengths[lengths >= edges[0]], compute_radii(pool[len(outer) :])])
    bands = pairwise([*edges, trust_radius])
    return [rng.choice(pool[(a <= lengths) & (lengths <= b)], count) for a, b in bands], edges
