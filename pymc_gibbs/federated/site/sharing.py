"""Computing a share: the site's loss on a request's basis, its errors and its scores."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.federated.files.request import EvaluationPlan, Request, count_score_points
from pymc_gibbs.federated.files.sums import AT_DRAWS, IN_BULK, SKETCH_ROWS, ShareSums
from pymc_gibbs.federated.site.loss import SiteLoss
from pymc_gibbs.federated.surrogate.fitting import MAX_VALUE_FIT_SIZE, LossSample
from pymc_gibbs.federated.surrogate.projection import Projection, compute_fit_weights, fit_gradients
from pymc_gibbs.federated.surrogate.surrogate import (
    Surrogate,
    generate_seeded_normals,
    pack_triangle,
)

# The error charged to a point at which the loss is infinite. It overstates the KL from such points.
INFINITE_LOSS_ERROR = 3.0
# Weighted values that are this many times the typical one would dominate the fit.
MAX_VALUE_RATIO = 1e4


def compute_share_sums(
    loss: SiteLoss, request: Request, columns: np.ndarray, feature_count: int | None
) -> tuple[ShareSums, int]:
    """Answer a request with its first `feature_count` features. Also count the independent units.

    The `columns` turn the request's values into the site's.
    """
    plan = request.plan
    assert plan is not None
    seed = plan.basis.features.seed  # Unlike the request's digest, it does not depend on the keys.

    def to_points(x: np.ndarray) -> np.ndarray:
        return loss.unconstrain(x[:, columns])

    held_out = request.draws[: plan.checked]
    draws = to_points(held_out)
    if not np.isfinite(draws).all():
        raise GibbsError(
            "The request has draws outside the site's support, so Q ≪ Q_k fails. Narrow the "
            "reference, or widen the site's prior."
        )
    # The same data must give the same answer, since it gets the same mask.
    loss.prepare_at(
        draws.mean(axis=0), np.random.default_rng([*seed.encode(), len(loss.subject_ids)])
    )
    size = plan.points.shape[1]
    if size > MAX_VALUE_FIT_SIZE:
        gradients = np.zeros_like(plan.points)
        gradients[:, columns] = loss.compute_gradient(to_points(plan.points))
        finite = LossSample.from_finite(plan.points, gradients)
        fit = fit_gradients(plan.basis, finite.x, finite.y)
    else:
        fit = _fit_plan(plan, loss.compute_loss(to_points(plan.points)), feature_count)

    # Without its tail, the fit is linear in the loss, and so are its errors.
    fit = replace(fit, trust_radius=np.inf)
    errors = loss.compute_loss(draws) - fit(held_out)
    mean_error = np.mean(errors[np.isfinite(errors)]) if np.isfinite(errors).any() else 0.0
    bulk = errors[np.linalg.norm(fit.whiten(held_out), axis=1) < plan.edges[0]]
    bands = [bulk] * IN_BULK + [
        loss.compute_loss(to_points(tail)) - fit(tail) for tail in plan.tails
    ]
    sketches = [
        _sketch_errors(selected - mean_error, f"{seed} {column}")
        for column, selected in enumerate(bands)
    ]
    for shell, (near, far) in enumerate(plan.probes.swapaxes(0, 1)):
        rises = (
            loss.compute_loss(to_points(far))
            - loss.compute_loss(to_points(near))
            - fit(far)
            + fit(near)
        )
        runs = np.linalg.norm(fit.whiten(far) - fit.whiten(near), axis=1)
        # Each number mixes a disjoint group of pairs, so that the server can take a median.
        groups = min(SKETCH_ROWS, len(runs))
        selected = np.arange(len(runs)) % groups == np.arange(SKETCH_ROWS)[:, None] % groups
        sketches.append(_sketch_errors(rises / runs, f"{seed} {AT_DRAWS + shell}", selected))

    x = plan.points[: count_score_points(size)]
    gradients = np.linalg.pinv(np.column_stack([np.ones(len(x)), fit.whiten(x)]))[1:]
    scores, frequency_weights = loss.project_by_unit(to_points(x), gradients.T)
    usable = bool((np.abs(scores) < 1e20).all())
    scores = scores if usable else np.zeros_like(scores)
    unbounded = np.zeros(size)
    unbounded[columns] = ~loss.find_finite_limits(fit.reparameterization.origin[columns])
    sums = ShareSums(
        replace(fit, constant=fit.constant + mean_error).coefficients,
        np.column_stack(sketches),
        scores.sum(axis=0),
        pack_triangle(scores.T / frequency_weights @ scores),
        np.array([np.sum((scores**2).sum(axis=1) ** 2 / frequency_weights**3)]),
        unbounded,
    )
    return sums, int(frequency_weights.sum()) * (loss.independent and usable)


@lru_cache(maxsize=1)
def _get_projection(plan: EvaluationPlan) -> Projection:
    """The sites that run in one process share this work."""
    return Projection(plan.basis, plan.points, plan.weights)


def _fit_plan(plan: EvaluationPlan, values: np.ndarray, feature_count: int | None) -> Surrogate:
    sizes = np.abs(values - np.median(values)) * plan.weights
    if sizes.max() <= MAX_VALUE_RATIO * np.median(sizes):
        if feature_count is None:
            return _get_projection(plan)(values)[0]
        return Projection(plan.basis, plan.points, plan.weights, feature_count)(values)[0]
    # The loss overflows at some of the request's points, so fit where it is lowest.
    kept = LossSample.from_finite(plan.points, values)
    weights = compute_fit_weights(plan.basis.whiten(kept.x), kept.y - kept.y.min())
    return Projection(plan.basis, kept.x, weights, feature_count)(kept.y)[0]


def _sketch_errors(errors: np.ndarray, seed: str, mixed: np.ndarray | None = None) -> np.ndarray:
    """Add up the `mixed` errors with random signs, so that a square estimates their mean square."""
    errors = np.clip(np.where(np.isfinite(errors), errors, INFINITE_LOSS_ERROR), -1e20, 1e20)
    signs = np.sign(generate_seeded_normals(seed, (SKETCH_ROWS, len(errors))))
    signs = signs if mixed is None else signs * mixed
    return signs @ errors / np.sqrt(np.maximum(np.count_nonzero(signs, axis=1), 1))
