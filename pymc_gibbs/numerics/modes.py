"""The search for modes that some draws have missed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtri, expit, logsumexp, softmax
from scipy.stats import entropy

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.optimize import maximize, maximize_without_gradient
from pymc_gibbs.numerics.target import Geometry, Target, make_conditional_density
from pymc_gibbs.numerics.weights import WeightedPoints

type LogDensityValues = Callable[[np.ndarray], np.ndarray]

# Two local maxima are separate modes if a barrier of this many nats lies between them.
MIN_BARRIER = 2.0
# A mode with less than this fraction of the mass changes no estimate that draws can give.
NEGLIGIBLE_MASS = 1e-3
MAX_MODES = 8
# Maxima whose log densities differ by less than this are taken to be relabellings of one mode.
SYMMETRY_TOLERANCE = 0.1
# The steps of the optimizer from each start.
OPTIMIZER_STEPS = 40
# With more coordinates than this, a mode's mass is first estimated along this many of them.
SAMPLED_AXES = 32
# The size of the importance sample that estimates a mode's mass.
IMPORTANCE_DRAWS = 128
# Weighing a mode takes the cube of its number of coordinates.
MAX_COORDINATES = 1000
# A region is missed if it lies this factor beyond the farthest draw, and should hold this many.
OUTSIDE_FACTOR, MIN_OUTSIDE_DRAWS = 1.2, 16


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum, the Gaussian of its continuous coordinates, and its log odds.

    A mode that `is_wide` is a region of low density around the draws, which contains `point`.
    """

    point: np.ndarray
    gaussian: Gaussian
    log_odds: float
    is_wide: bool = False


def compute_barriers(
    compute_logp: LogDensityValues, firsts: np.ndarray, second: np.ndarray, continuous: np.ndarray
) -> np.ndarray:
    """Return how far the log density drops below both ends, from each of `firsts` to `second`."""
    lines = np.where(continuous, np.linspace(firsts, second, 9), firsts)
    lines[-1] = second
    log_densities = np.nan_to_num(
        compute_logp(lines.reshape(-1, len(second))), nan=-1e300, neginf=-1e300
    )
    log_densities = log_densities.reshape(9, -1)
    return np.minimum(log_densities[0], log_densities[-1]) - log_densities.min(axis=0)


def select_separate_maxima(
    compute_logp: LogDensityValues,
    maxima: np.ndarray,
    known: np.ndarray,
    continuous: np.ndarray,
    depth: float = MIN_BARRIER,
) -> np.ndarray:
    """Keep the maxima that a barrier separates from the `known` points and from earlier maxima."""
    kept: list[np.ndarray] = []
    others = list(known)
    while len(maxima) and len(kept) <= MAX_MODES:
        if not others:
            kept.append(maxima[0])
            others, maxima = [maxima[0]], maxima[1:]
        if len(maxima):
            maxima = maxima[
                compute_barriers(compute_logp, maxima, others.pop(), continuous) > depth
            ]
    return np.reshape(kept, (-1, len(continuous)))


@dataclass(frozen=True, eq=False)
class ModeSearch:
    """A search for modes of `target` at the power `alpha` that `draws` have missed."""

    target: Target
    alpha: float
    geometry: Geometry
    draws: np.ndarray
    has_discontinuities: bool
    rng: np.random.Generator

    @cached_property
    def metric(self) -> Gaussian:
        return Gaussian.from_draws(self.draws[:, self.geometry.continuous_mask])

    @cached_property
    def _draw_log_densities(self) -> np.ndarray:
        return self._bind_log_density(self.target)(self.rng.choice(self.draws, 16))

    @cached_property
    def log_mass(self) -> float:
        """The log mass that the draws cover, with a Gaussian's entropy, which is an upper bound."""
        continuous = self.geometry.continuous_mask
        discrete = (np.unique(x, return_counts=True)[1] for x in self.draws[:, ~continuous].T)
        draw_entropy = self.metric.log_volume + continuous.sum() / 2 + sum(map(entropy, discrete))
        return float(self._draw_log_densities.mean() + draw_entropy)

    def _bind_log_density(self, target: Target) -> LogDensityValues:
        return lambda points: target(points, self.alpha, gradient=False).logp

    def _maximize_from(self, target: Target, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        arguments = points, self.geometry.continuous_mask, self.metric
        if self.has_discontinuities:
            maxima, values = maximize_without_gradient(
                self._bind_log_density(target), *arguments, self.rng, steps=OPTIMIZER_STEPS
            )
        else:
            maxima, values = maximize(
                lambda batch, _: target(batch, self.alpha)[::3],
                *arguments,
                steps=OPTIMIZER_STEPS,
                tolerance=0.01,
            )
        return self.geometry.wrap_angles(maxima), values

    def _select_separate(self, target: Target, maxima: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Keep the separate maxima. One that is far above the `known` points needs no barrier."""
        if not len(maxima):
            return maxima
        compute_logp, continuous = self._bind_log_density(target), self.geometry.continuous_mask
        higher = compute_logp(maxima) > compute_logp(known).max() + MIN_BARRIER
        highest = select_separate_maxima(compute_logp, maxima[higher], known[:0], continuous)
        return np.vstack(
            [
                highest,
                select_separate_maxima(
                    compute_logp, maxima[~higher], np.vstack([known, highest]), continuous
                ),
            ]
        )

    def find_other_maxima(
        self, surrogate: Target, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the maxima that are separate from the sampled mode, and that mode.

        The optimizer runs from `starts` on the target, or on a cheaper `surrogate` for it.
        """
        maxima, values = self._maximize_from(
            surrogate, np.vstack([self.rng.choice(self.draws, 4), starts])
        )
        sampled_mode = maxima[[np.argmin(values[:4])]]
        order = np.argsort(-values)[: np.isfinite(values).sum()]
        maxima = self._select_separate(surrogate, maxima[order], sampled_mode)
        if not len(maxima) or self.geometry.continuous_mask.sum() > MAX_COORDINATES:
            return maxima[:0], sampled_mode
        return self._select_separate(
            self.target, self._maximize_from(self.target, maxima)[0], sampled_mode
        ), sampled_mode

    def find_missed_modes(
        self, maxima: np.ndarray, sampled_mode: np.ndarray, *, require_convergence: bool = False
    ) -> list[Mode]:
        """Keep the maxima whose mass exceeds their fraction of the draws, largest mass first."""
        if not len(maxima):
            return []
        target, alpha, draws, rng = self.target, self.alpha, self.draws, self.rng
        continuous, compute_logp = self.geometry.continuous_mask, self._bind_log_density(target)
        log_densities = self._draw_log_densities
        modes: list[Mode] = []
        # No mode that is so much lower than the draws can be wide enough to count.
        for maximum in maxima[
            compute_logp(maxima) > log_densities.min() - 20 - 5 * continuous.sum()
        ]:
            if continuous.sum() > SAMPLED_AXES and not self.has_discontinuities:
                log_volume_ratio = _bound_log_volume_ratio(
                    target, alpha, maximum, draws, continuous, rng
                )
                if (
                    compute_logp(maximum[None])[0] - continuous.sum() / 4 + log_volume_ratio
                    < log_densities.mean() - 20
                ):
                    continue
            fit, converged = self.fit_gaussian(maximum)
            if require_convergence and not converged:
                continue
            mode_log_mass, draw_fraction = self.estimate_mode_mass(maximum, fit)
            point, log_odds = maximum.copy(), mode_log_mass - self.log_mass
            point[continuous] = fit.mean
            known = np.array([*sampled_mode, *(mode.point for mode in modes)])
            is_missed = expit(log_odds) > max(NEGLIGIBLE_MASS, 3 * draw_fraction)
            if is_missed and (
                not len(known) or len(self._select_separate(target, point[None], known))
            ):
                modes.append(Mode(point, fit, float(log_odds)))
        return sorted(modes, key=lambda mode: -mode.log_odds)

    def find_narrow_mode(self, candidates: np.ndarray) -> Mode | None:
        """Return a spike that the draws surround but miss, if one of `candidates` lies in it.

        No barrier separates it from them. Only its small volume keeps them out.
        """
        continuous = self.geometry.continuous_mask
        log_densities = self.target(candidates, self.alpha, gradient=False).safe_logp
        # A Gaussian's maximum lies half a nat per dimension above its mean log density.
        size = continuous.sum()
        excess = log_densities.max() - self._draw_log_densities.mean() - size / 2
        if self.has_discontinuities or size > MAX_COORDINATES or excess < MIN_BARRIER + size**0.5:
            return None
        [maximum], _ = self._maximize_from(self.target, candidates[[log_densities.argmax()]])
        # The top of a funnel is high too, but has no Gaussian.
        modes = self.find_missed_modes(maximum[None], candidates[:0], require_convergence=True)
        return modes[0] if modes else None

    def fit_core(self) -> Mode | None:
        """Fit the maximum above the draws, if their tails are heavier than its Gaussian's."""
        draws, size = self.draws, self.draws.shape[1]
        farthest = np.square(self.metric.whiten(draws)).sum(axis=1).argmax()
        points = np.vstack([draws[:: -(-len(draws) // IMPORTANCE_DRAWS)], draws[farthest]])
        log_densities = self._bind_log_density(self.target)(points)
        [maximum], [height] = self._maximize_from(self.target, points[[log_densities.argmax()]])
        if height - log_densities.min() < chdtri(size, 1e-3 / len(draws)) / 2:
            return None
        gaussian, converged = self.fit_gaussian(maximum)
        return Mode(maximum, gaussian, 0.0) if converged else None

    def find_wide_mode(self, exploration: WeightedPoints) -> Mode | None:
        """Return the region beyond all the draws, if `exploration` shows that it has mass."""
        draws, metric = self.draws, self.metric
        if len(draws) < 20 * draws.shape[1]:  # A covariance would overfit.
            metric = Gaussian(metric.mean, np.maximum(draws.std(axis=0), 1e-150))
        distances = np.linalg.norm(metric.whiten(exploration.points), axis=1)
        is_outside = distances > OUTSIDE_FACTOR * np.linalg.norm(metric.whiten(draws), axis=1).max()
        log_weights = exploration.log_weights[is_outside]
        log_odds = logsumexp(log_weights) - self.log_mass
        if not log_odds > np.log(max(MIN_OUTSIDE_DRAWS / len(draws), NEGLIGIBLE_MASS)):
            return None
        scale = softmax(log_weights) @ distances[is_outside] / np.sqrt(draws.shape[1])
        point = exploration.points[is_outside][log_weights.argmax()]
        return Mode(point, metric.with_mean(metric.mean, scale), float(log_odds), is_wide=True)

    def estimate_mode_mass(self, maximum: np.ndarray, fit: Gaussian) -> tuple[float, float]:
        """Return the log mass in the bulk of `fit`, and the fraction of the draws there."""
        continuous, draws = self.geometry.continuous_mask, self.draws
        points = np.tile(maximum, (IMPORTANCE_DRAWS, 1))
        points[:, continuous] = proposals = fit.draw(IMPORTANCE_DRAWS, self.rng)
        ratios = self.target(points, self.alpha, gradient=False).safe_logp - fit.logpdf(proposals)
        draw_fraction = np.mean(
            fit.is_in_bulk(draws[:, continuous]) & (draws == maximum)[:, ~continuous].all(axis=1)
        )
        return (
            float(logsumexp(ratios[fit.is_in_bulk(proposals)]) - np.log(IMPORTANCE_DRAWS)),
            float(draw_fraction),
        )

    def fit_gaussian(self, maximum: np.ndarray) -> tuple[Gaussian, bool]:
        """Return the Gaussian of a mode, and whether its fit converged."""
        continuous = self.geometry.continuous_mask
        if not self.has_discontinuities:
            # The fit grows from a small scale. From a large one it would step over a narrow mode.
            function = make_conditional_density(self.target, self.alpha, maximum, continuous)
            return Gaussian.from_density(
                function, self.metric.with_mean(maximum[continuous], 1e-4), steps=30
            )
        # Along each axis, the density first falls by two nats at two standard deviations.
        axes, lengths = self.metric.unwhiten(np.eye(continuous.sum())), np.geomspace(1e-6, 4, 24)
        points = np.tile(maximum, (2, len(lengths), len(axes), 1))
        points[..., continuous] += np.multiply.outer(np.outer([1, -1], lengths), axes)
        compute_logp = self._bind_log_density(self.target)
        log_densities = compute_logp(points.reshape(-1, len(maximum))).reshape(points.shape[:3])
        has_dropped = ~(log_densities > compute_logp(maximum[None]) - 2)
        has_dropped[:, -1] = True
        return Gaussian(
            maximum[continuous], axes.T * lengths[has_dropped.argmax(axis=1)].mean(axis=0) / 2
        ), True


def are_relabellings(heights: np.ndarray) -> bool:
    """Return whether several maxima share the greatest of `heights`, as under label switching."""
    return bool(np.sum(heights > heights.max(initial=-np.inf) - SYMMETRY_TOLERANCE) > 1)


def _bound_log_volume_ratio(
    target: Target,
    alpha: float,
    maximum: np.ndarray,
    draws: np.ndarray,
    continuous: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """Bound from above the log ratio of a mode's volume to the draws', from a sample of axes.

    The top of a funnel is high but narrow along nearly all of them, and is expensive to integrate
    in full.
    """
    axes = rng.choice(np.flatnonzero(continuous), SAMPLED_AXES, replace=False)
    steps = np.zeros((SAMPLED_AXES, len(maximum)))
    steps[np.arange(SAMPLED_AXES), axes] = 0.5 * draws[:, axes].std(axis=0)

    def compute_hessian_diagonal(point: np.ndarray) -> np.ndarray:
        behind, ahead = (target(point + sign * steps, alpha).gradient for sign in (-1, 1))
        return np.abs((behind - ahead)[np.arange(SAMPLED_AXES), axes])

    logs = (
        np.log(compute_hessian_diagonal(rng.choice(draws)) / compute_hessian_diagonal(maximum)) / 2
    )
    return float(continuous.sum() * (logs.mean() + 3 * logs.std() / np.sqrt(SAMPLED_AXES)))


def perturb_draws(
    geometry: Geometry, points: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` random perturbations of `points`, at up to three times their scale."""
    size = points.shape[1]
    centers, scale = points[rng.integers(len(points), size=count)], points.std(axis=0)
    noise = rng.normal(size=centers.shape) * rng.choice([0.3, 1, 3], (count, 1))
    single = np.arange(size) == rng.integers(size, size=(count, 1))
    steps = single * np.round(noise + np.sign(noise) / 2) * (1 + np.round(scale))
    return centers + np.where(geometry.discrete, steps, noise * scale)
