"""The power at which a posterior is sampled before it is calibrated: one that is about right."""

from dataclasses import dataclass

import numpy as np

from pymc_gibbs.calibration.frame import spaced
from pymc_gibbs.calibration.latent import coarse_steps
from pymc_gibbs.calibration.posteriors import (
    LARGEST_STEP,
    MOST_POWERS,
    NO_VARIATION,
    Posteriors,
    no_solution,
)
from pymc_gibbs.density.density import SMALL_BLOCK, Density
from pymc_gibbs.measure.units import Units
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.units import sum_by_unit

# The pairs of opposite points at which the spread is compared. A rough power is all it gives.
PAIRS = 16
# A power is taken if it is within this factor, which is wider where every trial is a run of MCMC.
CLOSE_BY_NEWTON, CLOSE_BY_SAMPLING = 1.5, 2.5
# The ratio rises at least as the power does, unless the posterior has shrunk into a kink. It has
# if a rise of the power by the first factor raises the ratio by less than the second.
TIED_OVER, TIED_RISE = 1e4, 10.0
# The effects are moved by this share of their spread, at this many draws.
STEP, DRAWS_MOVED = 0.5, 256
# Their power is taken if it is within this factor, or within half of its standard error.
CLOSE_FOR_EFFECTS = 1.03


@dataclass
class _Search:
    """Secant steps toward the power at which a ratio, which rises with it, is one.

    A ratio that jumps, or has noise, may never come close to one. So the power is also bracketed.
    """

    alpha: float
    least_slope: float
    slope: float = 1.0
    low: float = 0.0
    high: float = np.inf
    before: tuple[float, float] | None = None

    def step(self, excess: float) -> None:
        """Move on from the present power, at which the log of the ratio is `excess`."""
        alpha = self.alpha
        self.low, self.high = (alpha, self.high) if excess < 0 else (self.low, alpha)
        if self.before is not None and np.isfinite(excess + self.before[1]):
            slope = (excess - self.before[1]) / np.log(alpha / self.before[0])
            self.slope = np.clip(slope, self.least_slope, 2)
        self.before = alpha, excess
        alpha *= np.clip(np.exp(-excess / self.slope), LARGEST_STEP**-2, LARGEST_STEP)
        self.alpha = alpha if self.low < alpha < self.high else np.sqrt(self.low * self.high)


def working_power(posteriors: Posteriors, units: Units) -> float:
    """Find the power at which the posterior is, on average, as wide as the estimate varies."""
    search = _Search(posteriors.natural_power, least_slope=1)
    too_low: dict[float, float] = {}
    for _ in range(MOST_POWERS):
        alpha = search.alpha
        gaussian, is_cheap = posteriors.approximate(alpha)
        ratio = _variance_ratio(posteriors.tempered(alpha), gaussian, units, posteriors.rng)
        if ratio is not None and ratio < CLOSE_BY_SAMPLING**-2:
            earlier = [own for power, own in too_low.items() if alpha > TIED_OVER * power]
            if ratio < TIED_RISE * max(earlier, default=0):
                raise no_solution(NO_VARIATION)
            too_low[alpha] = ratio
        excess = np.log(ratio or 1 / LARGEST_STEP)
        if abs(excess) < np.log(CLOSE_BY_NEWTON if is_cheap else CLOSE_BY_SAMPLING):
            return float(alpha * np.exp(-excess * is_cheap))
        search.step(excess)
        if search.high < CLOSE_BY_SAMPLING * search.low:
            return float(search.low)
    raise no_solution(NO_VARIATION)


def power_for_effects(posteriors: Posteriors, latent: np.ndarray) -> float:
    """Find the power that shrinks the `latent` coordinates as far as the data call for.

    A likelihood keeps its own. A loss gets the one at which, over the posterior, the rows' squared
    slopes in the effects add up to their curvature, as a likelihood's do. For a squared loss that
    is the EM estimate of the residual variance, which allows for the effects having been fitted.
    """
    if posteriors.is_likelihood:
        return posteriors.natural_power
    # The more the effects shrink, the less the ratio follows the power.
    search = _Search(posteriors.natural_power, least_slope=0.25)
    close = max(np.log(CLOSE_FOR_EFFECTS), (2 * posteriors.density.counts.sum()) ** -0.5)
    for _ in range(MOST_POWERS):
        alpha = search.alpha
        draws, density = posteriors.trial(alpha).flat, posteriors.tempered(alpha)
        excess = np.log(_information_ratio(density, draws, latent, posteriors.rng))
        search.step(excess)
        if abs(excess) < close or search.high < np.exp(close) * search.low:
            return float(alpha)
    raise no_solution("the rows do not say how far the effects should shrink")


def _information_ratio(
    density: Density, draws: np.ndarray, latent: np.ndarray, rng: np.random.Generator
) -> float:
    points = spaced(draws, DRAWS_MOVED)
    steps = (
        STEP * coarse_steps(Gaussian.from_draws(draws)) * latent * rng.choice([-1, 1], points.shape)
    )
    squares = curvature = 0.0
    chunks = min(len(points), 1 + len(points) * density.weights.size // SMALL_BLOCK)
    for own in np.array_split(np.arange(len(points)), chunks):
        behind, middle, ahead = (
            density.compute_losses(points[own] + sign * steps[own]) * density.weights
            for sign in (-1, 0, 1)
        )
        finite = np.isfinite(behind + middle + ahead)
        squares += (np.square((ahead - behind) / 2) / np.maximum(density.counts, 1))[finite].sum()
        curvature += (ahead + behind - 2 * middle)[finite].sum()
    return squares / curvature if squares > 0 and curvature > 0 else 1 / LARGEST_STEP


def _variance_ratio(
    density: Density, gaussian: Gaussian, units: Units, rng: np.random.Generator
) -> float | None:
    """Divide the variance of the units' slopes by the loss's curvature, if that is positive."""
    white = rng.standard_normal((PAIRS, density.size))
    white *= np.sqrt(density.size) / np.linalg.norm(white, axis=1, keepdims=True)
    ends = gaussian.mean + np.multiply.outer([-1.5, 1.5], gaussian.unwhiten(white))
    points = _along_chords(density, ends, np.linspace(0, 1, 4))
    points = np.where(density.geometry.discrete, np.round(points), points)
    points = np.clip(points, density.geometry.lower, density.geometry.upper)
    stencils = np.array([[-0.3, -0.1, 0.1, 0.3], [0.5, -0.5, -0.5, 0.5]])
    finite = np.isfinite(density.compute_total_loss(points)).reshape(4, -1).all(axis=0)
    if not finite.any():
        return None
    matrix = np.kron(stencils.T, np.eye(finite.sum()))
    slopes, curvatures = np.hsplit(density.project_losses(points[np.tile(finite, 4)], matrix), 2)
    totals = sum_by_unit(
        slopes, density.expand_to_elements(units.unit_indices), len(units.frequency_weights)
    )
    # A group's slope vanishes in an effect of its own, so single rows set a floor.
    spreads = np.maximum(_spread(totals, units.frequency_weights), _spread(slopes, density.counts))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.median(spreads / curvatures.sum(axis=0))
    return float(ratio) if ratio > 0 else None


def _spread(totals: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Return the variance of a sum of independent units, from the totals of their copies."""
    each = totals / np.maximum(copies, 1)[:, None]
    return copies @ np.square(each - copies @ each / copies.sum())


def _along_chords(density: Density, ends: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Place points between pairs of `ends`, on lines that are straight on the variables' own scale.

    Beside a bound, the sampler's coordinates would add a curvature that is not the loss's.
    """

    def between(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.concatenate([first + place * (last - first) for place in places])

    space, geometry = density.space, density.geometry
    first, last = (space.constrain(end) for end in ends)
    points = space.unconstrain({name: between(first[name], last[name]) for name in first})
    is_bent = geometry.transformed & ~geometry.periodic & np.isfinite(points).all(axis=0)
    return np.where(is_bent, points, between(*ends))
