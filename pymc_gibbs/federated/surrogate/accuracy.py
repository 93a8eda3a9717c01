"""A model of a summary's error: the size of its gradient, by radius and by direction.

When the summed error is small, KL(pooled ‖ aggregate) is half its variance under the aggregate.
A site that sends a summary does not know where the aggregate will lie, so it models its error.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_gibbs.federated.surrogate.design import SamplingDesign
from pymc_gibbs.federated.surrogate.fitting import LossTarget
from pymc_gibbs.federated.surrogate.projection import to_whitened_gradients
from pymc_gibbs.federated.surrogate.reparameterization import SIMPLEX, UNIT
from pymc_gibbs.federated.surrogate.surrogate import Surrogate, pack_triangle, unpack_triangle

MAX_KNOTS = 16
# A squared gradient at which measuring stops. It also stands for an infinite loss.
UNUSABLE_ERROR = 100.0
# Steeper errors are still recorded, since an aggregate may be far narrower than one site.
MAX_ERROR = 1e12
# The squared gradient at which random features can create a spurious minimum at the edge of the
# bulk. Further out the loss is steeper, so the error must be too.
POOR_ERROR = 0.5
# The points measured within the design, in each wider shell, and averaged for each knot.
INNER_POINTS, SHELL_POINTS, KNOT_POINTS = 800, 150, 60
# Nearer than this to 0 or 1, the gradient of a proportion's log is mostly rounding.
EDGE = 1e-4
# Squared gradients under this are rounding errors, whose logs are meaningless.
ROUNDING = 1e-16
# A step of about an aggregate's width, in a site's standard deviations, and the minimum fraction of
# the squared gradient that is assumed to persist over it.
STEP, MIN_PERSISTENCE = 0.7, 0.2


def _make_empty() -> np.ndarray:
    return np.zeros(0)


@dataclass(frozen=True, eq=False)
class Accuracy:
    """A model of an error's squared gradient, averaged over the axes of the surrogate's z.

    Attributes
    ----------
    limit : float
        The furthest radius at which the error was measured.
    squared_gradients : ndarray
        The mean squared gradient, at radii spaced geometrically from sqrt(rank) to ``limit``.
    side : ndarray
        How its log differs by the side that a point lies on: see `build_side_terms`. It may be
        empty.
    axes : ndarray
        The packed matrix that apportions the gradient among directions, or empty for equal parts.
    """

    limit: float
    squared_gradients: np.ndarray
    side: np.ndarray = field(default_factory=_make_empty)
    axes: np.ndarray = field(default_factory=_make_empty)

    def interpolate_error(self, radii: np.ndarray, rank: int) -> np.ndarray:
        """The mean squared gradient at ``radii``."""
        knots = np.geomspace(np.sqrt(rank), self.limit, len(self.squared_gradients))
        radii = np.maximum(radii, knots[0])
        smooth = np.exp(
            np.interp(np.log(radii), np.log(knots), np.log(self.squared_gradients + 1e-300))
        )
        # An error may set in anywhere between two knots, as where a Huber loss turns linear.
        after = np.minimum(np.searchsorted(knots, radii), len(knots) - 1)
        onset = self.squared_gradients[after] * np.minimum(radii / knots[after], 1e3) ** 8
        return np.maximum(np.maximum(smooth, onset), UNUSABLE_ERROR * (radii > self.limit))

    def estimate_variance(self, z: np.ndarray) -> float:
        """The variance to expect of the error over the draws ``z``."""
        rank, radii = z.shape[1], np.linalg.norm(z, axis=1)
        gradients, centred = self.interpolate_error(radii, rank), z - z.mean(axis=0)
        if self.side.size:
            gradients = gradients * np.exp(build_side_terms(z, self.side.size) @ self.side)
        weighted = centred @ unpack_triangle(self.axes) if self.axes.size else centred
        total_variance = (centred * weighted).sum() / len(z)
        # Past the limit nothing is known, however narrow the draws are.
        return float(
            max(gradients.mean() * total_variance, UNUSABLE_ERROR * np.mean(radii > self.limit))
        )


def build_side_terms(z: np.ndarray, count: int) -> np.ndarray:
    """The first `count` of the elements of each point's direction, and of their products."""
    rank = z.shape[1]
    unit = z / np.maximum(np.linalg.norm(z, axis=1, keepdims=True), np.sqrt(rank))
    if count <= rank:
        return unit[:, :count]
    rows, columns = np.tril_indices(rank)
    return np.column_stack([unit, unit[:, rows] * unit[:, columns] - (rows == columns) / rank])


def compute_bulk_radius(surrogate: Surrogate) -> float:
    """The radius within which a design's points are dense enough to constrain the features."""
    return float(np.sqrt(surrogate.rank) + 2.5)


def validate_surrogate(
    target: LossTarget,
    surrogate: Surrogate,
    design: SamplingDesign,
    numbers: int,
    rng: np.random.Generator,
) -> tuple[Surrogate, Accuracy]:
    """Model the error in at most `numbers` values, and shrink the trust radius to the valid fit.

    Random features can create a spurious minimum where no point constrains them, and it would
    attract the aggregate.
    """
    z, errors = _measure_errors(target, surrogate, design, rng)
    radii = np.geomspace(compute_bulk_radius(surrogate), surrogate.trust_radius, 50)
    gradients = _summarize_errors(z, errors, MAX_KNOTS, 0).interpolate_error(radii, surrogate.rank)
    poor = radii[gradients > np.minimum(POOR_ERROR * (radii / radii[0]) ** 2, UNUSABLE_ERROR / 2)]
    if surrogate.features.count and poor.size and poor[0] < surrogate.trust_radius:
        surrogate = replace(surrogate, trust_radius=float(poor[0]))
        z, errors = _measure_errors(target, surrogate, design, rng)
    knots = int(np.clip(numbers // 3, 3, MAX_KNOTS))
    errors *= np.sqrt(_estimate_persistence(target, surrogate, design, rng))
    return surrogate, _summarize_errors(z, errors, knots, numbers - knots)


def _estimate_persistence(
    target: LossTarget, surrogate: Surrogate, design: SamplingDesign, rng: np.random.Generator
) -> float:
    """The fraction of the error's squared gradient that persists over the width of an aggregate.

    It is about 1 for a smooth loss. Between kinks, the gradient oscillates.
    """
    points = design.sample(2 * SHELL_POINTS, rng)
    steps = STEP / 2 * design.core.draw_noise(len(points), rng)
    ends = points + steps, points - steps
    (ahead, behind), x = map(target.constrain, ends), target.constrain(points)
    rises = (
        target.compute_loss(ends[0])
        - surrogate(ahead)
        - target.compute_loss(ends[1])
        + surrogate(behind)
    )
    tangents = (
        (target.compute_gradient(points) - surrogate.compute_gradient(x)) * (ahead - behind)
    ).sum(axis=1)
    secant, local = np.median(np.nan_to_num([rises**2, tangents**2]), axis=1)
    return float(np.clip(secant / (local + 1e-300), MIN_PERSISTENCE, 1.0))


def _measure_errors(
    target: LossTarget, surrogate: Surrogate, design: SamplingDesign, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return new points, outwards until `UNUSABLE_ERROR`, and the error's gradient at each."""
    positions, gradients, size = [], [], len(target.ranges)
    proportions = np.isin(target.ranges, (UNIT, SIMPLEX))
    for scale_factor in [0.0, *1.4 * 2.0 ** np.arange(13)]:
        if scale_factor:
            points = (
                design.distributions[-1]
                .scale_by(scale_factor)
                .sample(SHELL_POINTS + size, rng, blur=0.2)
            )
        else:
            points = design.sample(INNER_POINTS, rng)
        x = target.constrain(points)
        z = surrogate.whiten(x)
        errors = to_whitened_gradients(
            surrogate, x, target.compute_gradient(points) - surrogate.compute_gradient(x)
        )
        errors[~np.isfinite(errors).all(axis=1)] = np.sqrt(UNUSABLE_ERROR)
        # Far out, values round to their bounds, and the reparameterization may map them to a small
        # radius.
        radii = np.linalg.norm(z, axis=1) / np.sqrt(surrogate.rank)
        is_valid = (np.abs(x[:, proportions] - 0.5) <= 0.5 - EDGE * bool(scale_factor)).all(axis=1)
        is_valid &= (radii < 1e100) & (radii > 0.1 * scale_factor)
        positions.append(z[is_valid])
        gradients.append(np.clip(errors[is_valid], -np.sqrt(MAX_ERROR), np.sqrt(MAX_ERROR)))
        if 2 * is_valid.sum() < len(points) or np.median(gradients[-1] ** 2) > UNUSABLE_ERROR / 30:
            break
    return np.concatenate(positions), np.concatenate(gradients)


def _summarize_errors(z: np.ndarray, errors: np.ndarray, knots: int, spare: int) -> Accuracy:
    """Sum up the gradients of an error, with its directions if `spare` numbers hold them."""
    rank, square = z.shape[1], z.shape[1] * (z.shape[1] + 1) // 2
    gradients = (errors**2).mean(axis=1) + ROUNDING
    distance = np.log(np.maximum(np.linalg.norm(z, axis=1), np.sqrt(rank)))
    limit = max(np.quantile(distance, 0.97), np.log(3 * np.sqrt(rank)))
    grid = np.linspace(np.log(rank) / 2, limit, knots)
    # Each term of the regression needs some ten points.
    count = next((n for n in (rank + square, rank) if n <= min(spare, len(z) // 10)), 0)
    radial = np.column_stack([np.interp(distance, grid, unit) for unit in np.eye(knots)])
    # A small second-difference penalty extends the trend over knots with few points near them.
    bends = np.hstack([np.zeros((knots - 2, count)), np.diff(np.eye(knots), 2, axis=0)])
    terms = np.column_stack([build_side_terms(z, count), radial])
    targets = np.append(np.log(gradients), np.zeros(knots - 2))
    fit = np.linalg.lstsq(np.vstack([terms, bends]), targets, rcond=1e-4)[0]
    excess, axes = gradients * np.exp(-terms @ fit), _make_empty()
    if count > rank and spare >= count + square:
        unit = errors / np.sqrt((errors**2).mean(axis=1, keepdims=True) + 1e-300)
        axes = pack_triangle(unit.T @ unit / len(unit))
    gaps = np.abs(distance - grid[:, None])
    near = gaps <= np.maximum(0.15, np.sort(gaps)[:, [min(KNOT_POINTS, len(z) - 1)]])
    levels = np.exp(fit[count:]) * (near @ excess) / near.sum(axis=1)
    return Accuracy(float(np.exp(limit)), np.minimum(levels, MAX_ERROR), fit[:count], axes)
