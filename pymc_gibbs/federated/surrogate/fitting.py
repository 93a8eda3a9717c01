"""Choose a basis for a loss, and fit a surrogate on it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.federated.surrogate.design import SamplingDesign
from pymc_gibbs.federated.surrogate.projection import (
    Projection,
    compute_excess_losses,
    compute_fit_weights,
    fit_gradients,
    to_whitened_gradients,
)
from pymc_gibbs.federated.surrogate.reparameterization import Reparameterization, iter_candidates
from pymc_gibbs.federated.surrogate.surrogate import MAX_FEATURES, RandomFeatures, Surrogate

# Above this rank, random features are too few to cover the directions.
MAX_FEATURE_RANK = 30
# Above this size, a quadratic has too many coefficients to be fitted to values.
MAX_VALUE_FIT_SIZE = 60
# With fewer points than these for each, a fit is much worse between its points than at them.
POINTS_PER_FEATURE, POINTS_PER_SQUARE = 6, 3
# Where every value of the loss is an integral, fewer random features keep the time down.
MAX_EXPENSIVE_FEATURES = 300
# A direction whose gradient is this small, next to the largest, is not in the loss.
NULL = 1e-6
# A mean squared error that only rounding explains, and one that adds nothing to a distortion.
EXACT, COARSE_ERROR = 1e-14, 1e-4
# The squared length of that error's gradient, if the error is a cubic.
COARSE_GRADIENT_ERROR = 1e-3


class LossTarget(Protocol):
    """A loss, on the unconstrained points of some model."""

    ranges: np.ndarray
    scalars: np.ndarray

    def constrain(self, points: np.ndarray) -> np.ndarray:
        """The constrained values of the points."""

    def find_finite_limits(self, origin: np.ndarray) -> np.ndarray:
        """The coordinates in which the loss has a finite limit at zero."""

    def unconstrain(self, x: np.ndarray) -> np.ndarray:
        """The points of constrained values."""

    def compute_loss(self, points: np.ndarray) -> np.ndarray:
        """The loss at the points."""

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        """The gradient of the loss with respect to the constrained values."""


@dataclass(frozen=True, eq=False)
class LossSample:
    """Constrained points, with the loss or its gradient at each."""

    x: np.ndarray
    y: np.ndarray

    @classmethod
    def from_finite(cls, x: np.ndarray, y: np.ndarray) -> LossSample:
        """Keep the points at which all is finite, which must be a third of them."""
        keep = (np.abs(np.column_stack([x, y])) < 1e100).all(axis=1)
        if 3 * keep.sum() < len(keep):
            raise ConvergenceError(
                "The loss is infinite or undefined over most of the region to summarize. Express "
                "hard constraints through the supports of the priors, and not through the loss."
            )
        return cls(x[keep], y[keep])


def count_features(rank: int) -> int:
    """The number of random features that a loss of ``rank`` parameters can use."""
    return min(MAX_FEATURES, 30 * rank**2) if rank <= MAX_FEATURE_RANK else 0


def count_fit_points(size: int, feature_count: int) -> int:
    """The number of values, or for many parameters of gradients, that a fit takes."""
    if size > MAX_VALUE_FIT_SIZE:
        return 6 * size
    return (
        200 + POINTS_PER_SQUARE * (size + 1) * (size + 2) // 2 + POINTS_PER_FEATURE * feature_count
    )


def fit_surrogate(
    target: LossTarget,
    design: SamplingDesign,
    rng: np.random.Generator,
    *,
    seed: str,
    max_features: int,
    allow_coarse: bool = False,
) -> Surrogate:
    """Fit the best quadratic. Add random features unless it is exact or `allow_coarse` holds."""

    def sample_values(count: int) -> LossSample:
        points = design.sample(count, rng)
        return LossSample.from_finite(target.constrain(points), target.compute_loss(points))

    origin = target.constrain(design.core.mean[None])[0]
    size = min(len(origin), len(design.core.mean))
    core = target.constrain(design.core.sample(max(2000, 20 * size), rng))
    plain = Reparameterization(target.ranges, origin, target.find_finite_limits(origin))
    points = design.sample(
        2 * size + 40 if size <= MAX_VALUE_FIT_SIZE else count_fit_points(size, 0), rng
    )
    if size > MAX_VALUE_FIT_SIZE:  # In mirrored pairs, cubic terms cancel out of the Hessian.
        points = np.concatenate([points, 2 * design.core.mean - points])
    gradients = LossSample.from_finite(target.constrain(points), target.compute_gradient(points))

    def make_basis(reparameterization: Reparameterization) -> Surrogate:
        matrix = compute_whitening(reparameterization, core, gradients)
        return Surrogate.from_basis(
            reparameterization, matrix, RandomFeatures(seed, 0, matrix.shape[1], design.width), 1.0
        )

    # Gradients are the cheap way to a quadratic, which is all that a sum of many sites needs.
    fit = replace(fit_gradients(make_basis(plain), gradients.x, gradients.y), trust_radius=np.inf)
    residuals = to_whitened_gradients(
        fit, gradients.x, gradients.y - fit.compute_gradient(gradients.x)
    )
    if size > MAX_VALUE_FIT_SIZE or (
        allow_coarse and np.mean(residuals**2) * size < COARSE_GRADIENT_ERROR
    ):
        near = sample_values(size)
        fit = replace(fit, trust_radius=2 * compute_trust_radius(fit.whiten(gradients.x)))
        return replace(fit, constant=float(np.mean(near.y - fit(near.x))))

    sample = sample_values(count_fit_points(size, 0))
    best, min_error = None, np.inf
    for reparameterization in iter_candidates(
        plain, target.scalars, partial(_find_unscaled_indices, target, origin, core)
    ):
        surrogate, error = _fit_values(make_basis(reparameterization), sample, gradients)
        # Unlinked coordinates are skewed, which only a nearly exact quadratic makes up for.
        if best is None or error < (0.9 if reparameterization.linked else 0.05) * min_error:
            best, min_error = surrogate, error
        if min_error < EXACT:
            break
    assert best is not None
    count = max(0, min(count_features(best.rank), max_features))
    if min_error < (COARSE_ERROR if allow_coarse else EXACT) or not count:
        return best
    more = sample_values(max(POINTS_PER_FEATURE * count, 1500))
    sample = LossSample(np.concatenate([sample.x, more.x]), np.concatenate([sample.y, more.y]))
    features = replace(best.features, count=count)
    return _fit_values(
        Surrogate.from_basis(best.reparameterization, best.whitening, features, 1.0),
        sample,
        gradients,
    )[0]


def _find_unscaled_indices(
    target: LossTarget, origin: np.ndarray, core: np.ndarray, scale: int
) -> tuple[int, ...]:
    """The coordinates along which the loss has much the same Hessian at any `scale`."""
    steps = np.diag(np.nanstd(core, axis=0))
    curvatures = []
    for factor in (np.e**-1.5, 1.0):
        center = np.where(np.arange(len(origin)) == scale, factor * origin, origin)
        loss = target.compute_loss(
            target.unconstrain(np.vstack([center + steps, center - steps, center]))
        )
        curvatures.append(loss[:-1].reshape(2, -1).sum(axis=0) - 2 * loss[-1])
    unchanged = (curvatures[1] > 1e-6) & (np.abs(np.log2(curvatures[0] / curvatures[1])) < 1)
    return tuple(np.flatnonzero(unchanged).tolist())


def find_active_directions(gradients: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the gradients, leaving out what only rounding put there."""
    lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    floor = max(float(np.median(lengths)), 1e-300)
    _, singular, vectors = np.linalg.svd(gradients / np.maximum(lengths, floor), False)
    if not singular.any():  # A step function has a zero gradient.
        return np.eye(gradients.shape[1])
    return vectors[singular > NULL * singular[0]].T


def compute_whitening(
    reparameterization: Reparameterization, core: np.ndarray, gradients: LossSample | None = None
) -> np.ndarray:
    """Return a matrix that whitens `core`, within the directions that the `gradients` span."""
    t = reparameterization(core)
    t = t[np.isfinite(t).all(axis=1)]
    scales = t.std(axis=0)
    scales[scales < 1e-13 * np.abs(reparameterization.origin) + 1e-300] = np.inf
    _, singular, vectors = np.linalg.svd((t - t.mean(axis=0)) / scales, full_matrices=False)
    keep = singular > 1e-9 * singular[0]
    axes, lengths = vectors[keep].T, singular[keep] / np.sqrt(len(t))
    whitening = axes / lengths / scales[:, None]
    if gradients is not None:
        pushed = reparameterization.push_gradient(gradients.x, gradients.y) * np.where(
            np.isinf(scales), 0.0, scales
        )
        whitening = whitening @ find_active_directions(pushed @ axes * lengths)
    # A rotation makes the whitening matrix triangular, which halves its stored size.
    return np.linalg.qr(whitening.T, mode="r").T


def compute_trust_radius(z: np.ndarray) -> float:
    """The radius up to which the whitened points `z` constrain a fit."""
    far, furthest = np.quantile(np.linalg.norm(z, axis=1), [0.9, 0.995])
    return float(min(2.0 * far, 1.2 * furthest))


def is_representable(basis: Surrogate, x: np.ndarray) -> np.ndarray:
    """Mark the points that have not been rounded onto a bound, or out of it."""
    return (
        np.abs(np.column_stack([basis.whiten(x), basis.reparameterization.compute_log_terms(x)]))
        < 1e30
    ).all(axis=1)


def _fit_values(
    basis: Surrogate, sample: LossSample, gradients: LossSample
) -> tuple[Surrogate, float]:
    """Fit a surrogate that is bounded below. Also return its weighted mean squared error."""
    keep = is_representable(basis, sample.x)
    x, loss = sample.x[keep], sample.y[keep]
    z, gradient = (
        basis.whiten(x),
        np.median(np.nan_to_num(to_whitened_gradients(basis, gradients.x, gradients.y)), axis=0),
    )
    basis, weights = (
        replace(basis, trust_radius=compute_trust_radius(z)),
        compute_fit_weights(z, compute_excess_losses(z, loss, gradient)),
    )
    allowed = np.ones(basis.log_weights.size, bool)
    while True:
        fit, error = Projection(basis, x, weights, logs=allowed)(loss)
        if fit.is_bounded:
            return fit, error
        allowed &= fit.log_weights * basis.reparameterization.log_signs >= 0
