"""The search for infinite mass.

That cannot be decided in general. The search follows rays and ridges out to where a proper density
must have fallen away. So it finds the usual causes: a negative weight that beats the reference, and
an improper reference in a direction that the loss leaves flat.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.optimize import maximize
from pymc_gibbs.numerics.target import Evaluation, Geometry, Target, make_conditional_density

# Pairs of distances along a ray. Transformed values overflow long before their coordinates do.
FAR, MIDDLE = (1e29, 1e30), (1e6, 1e7)
TRANSFORMED = ((150.0, 300.0), (16.0, 32.0))
# The oblique directions cost the square of this many coordinates.
MAX_AXES = 200
# A ridge is followed in steps that multiply a scale by e³, until it has changed by 10¹⁵.
RIDGE_STEP, RIDGE_STEPS = 3.0, 12
MAX_RIDGES = 8


@dataclass(frozen=True, eq=False)
class MassSearch:
    """A search on one density.

    Attributes
    ----------
    improper : ndarray of bool
        The coordinates without a proper prior.
    scales : ndarray of bool
        Those of them that may be the scale of others.
    """

    target: Target
    geometry: Geometry
    origin: np.ndarray
    improper: np.ndarray
    scales: np.ndarray
    alpha: float

    def _evaluate_rounded(self, points: np.ndarray, *, gradient: bool = False) -> Evaluation:
        rounded = np.where(self.geometry.discrete, np.round(points), points)
        return self.target(rounded, self.alpha, gradient=gradient)

    def find_direction(self) -> np.ndarray | None:
        """Return a direction in which the mass is infinite, or None if none is found."""
        with np.errstate(all="ignore"):
            return next(self._iter_directions(), None)

    def _iter_directions(self) -> Iterator[np.ndarray]:
        geometry, rng = self.geometry, np.random.default_rng(0)
        continuous = geometry.continuous_mask & ~geometry.periodic
        # The rays start off centre, because the very axis of a funnel rises forever.
        start = self.origin + continuous * rng.uniform(-0.5, 0.5, len(continuous))
        start = start if np.isfinite(self._evaluate_rounded(start[None]).logp[0]) else self.origin
        coordinates = [
            *np.flatnonzero(self.improper),
            *rng.permutation(np.flatnonzero(~geometry.periodic)),
        ]
        axes = np.equal.outer(list(dict.fromkeys(coordinates))[:MAX_AXES], range(len(start))) * 1.0
        yield from self._iter_divergent_rays(start, np.concatenate([axes, -axes]))
        plain = continuous & ~geometry.transformed
        if 1 < plain.sum() <= MAX_AXES:
            yield from self._search_oblique_rays(start, plain)
        if 1 < continuous.sum() <= 3 * MAX_AXES:
            for coordinate in np.flatnonzero(self.scales & continuous)[:MAX_RIDGES]:
                yield from self._search_ridges(start, coordinate, continuous)

    def _iter_divergent_rays(self, start: np.ndarray, rays: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the rays along which the density falls no faster than one over the distance."""
        geometry = self.geometry
        # An integer coordinate must stay within int64.
        rays = rays * np.where(rays[:, geometry.discrete].any(axis=1), 1e-18, 1)[:, None]
        diverges, outer = self._test_decay(start, rays, FAR, np.log(10))
        # So far out, a density that is computed as a difference can be all rounding error.
        diverges[diverges] = self._test_decay(start, rays[diverges], MIDDLE, np.log(10))[0]
        yield from rays[diverges]
        # An infinity counts only if finite values grow toward it. The log of an underflow does not.
        for ray in rays[outer == np.inf]:
            log_densities = self._evaluate_rounded(
                start + np.outer(2.0 ** np.arange(100), ray)
            ).safe_logp
            if log_densities.max() > 1e100:
                yield ray
        rays = rays[~np.isfinite(outer) & ~rays[:, ~geometry.transformed].any(axis=1)]
        for radii in TRANSFORMED:
            diverges, outer = self._test_decay(start, rays, radii, 1e-9)
            yield from rays[diverges]
            rays = rays[~(outer < np.inf)]

    def _test_decay(
        self, start: np.ndarray, rays: np.ndarray, radii: tuple[float, float], max_drop: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mark the rays whose log density drops by at most `max_drop` between two radii.

        Also return the log density at the outer radius.
        """
        inner, outer = (self._evaluate_rounded(start + radius * rays) for radius in radii)
        magnitudes = np.abs(outer.log_reference) + np.abs(self.alpha * np.nan_to_num(outer.loss))
        rounding = 1e-14 * (magnitudes - np.abs(outer.logp))
        drop = inner.logp - outer.logp
        return np.isfinite(drop) & (drop <= 1.001 * max_drop + rounding), outer.logp

    def _compute_offset_gradients(
        self, center: np.ndarray, step: float, plain: np.ndarray
    ) -> list[np.ndarray]:
        perturbations = step * np.eye(len(center))[plain]
        return np.split(
            self._evaluate_rounded(
                center + np.vstack([perturbations, -perturbations]), gradient=True
            ).gradient[:, plain],
            2,
        )

    def _search_oblique_rays(self, start: np.ndarray, plain: np.ndarray) -> Iterator[np.ndarray]:
        # The secant Hessian far out is exact for a quadratic, and flat wherever a loss of linear
        # predictors is.
        gradients = self._compute_offset_gradients(start, 1e3, plain)
        ahead, behind = (
            gradients
            if np.isfinite(gradients).all()
            else self._compute_offset_gradients(start, 1, plain)
        )
        ahead, behind = (np.nan_to_num(side, posinf=0, neginf=0) for side in (ahead, behind))
        rays = np.zeros((2, len(start)))
        rays[0, plain] = np.linalg.eigh(ahead - behind + (ahead - behind).T)[1][:, -1]
        rays[1, plain] = np.linalg.svd(np.vstack([ahead, behind]), full_matrices=False)[2][-1]
        yield from self._iter_divergent_rays(start, np.concatenate([rays, -rays]))
        if not self.improper.any():
            return
        # A flat direction is known to a few digits only, too few to follow it as far as the others.
        log_densities = self._evaluate_rounded(
            start + MIDDLE[0] * np.outer([0, -1, 1], rays[1])
        ).logp
        if np.ptp(log_densities) < 1e-6 + 1e-12 * abs(log_densities[0]):
            yield rays[1]

        # On separable data, an optimizer runs off along the direction that is sought.
        def evaluate_points(points: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._evaluate_rounded(points, gradient=True)[::3]

        unit = Gaussian(start[plain], np.ones(plain.sum()))
        [mode], _ = maximize(evaluate_points, start[None], plain, unit, steps=100, tolerance=1e-12)
        if mode[plain].any():
            yield from self._iter_divergent_rays(
                start, (mode * plain / np.linalg.norm(mode[plain]))[None]
            )
        yield from self._search_flat_direction(mode, plain)

    def _search_flat_direction(self, mode: np.ndarray, plain: np.ndarray) -> Iterator[np.ndarray]:
        """Follow the flattest direction at a mode to where the Hessian predicts a large drop."""
        state, (ahead, behind) = (
            self._evaluate_rounded(mode[None], gradient=True),
            self._compute_offset_gradients(mode, 1e-5, plain),
        )
        hessian = (behind - ahead + (behind - ahead).T) / 4e-5
        scales = np.sqrt(np.abs(np.diag(hessian)))
        if not np.isfinite(hessian).all() or not scales.all():
            return
        values, vectors = np.linalg.eigh(hessian / np.outer(scales, scales))
        values, vectors = np.maximum(np.abs(values), 1e-13), vectors / scales[:, None]
        if (
            np.sum((state.gradient[0, plain] @ vectors) ** 2 / values) > 0.01
        ):  # It is not a mode yet.
            return
        ray = np.zeros(len(mode))
        ray[plain] = vectors[:, np.argmin(values)]
        distances = np.array([[10, 100], [-10, -100]]) / np.sqrt(values.min())
        log_densities = self._evaluate_rounded(mode + np.outer(distances, ray)).logp.reshape(2, 2)
        if (log_densities > state.logp[0] - 0.5).all(axis=1).any():
            yield ray

    def _search_ridges(
        self, start: np.ndarray, coordinate: int, continuous: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Follow one coordinate with the others integrated out, as the neck of a funnel needs."""
        others = continuous & (np.arange(len(start)) != coordinate)
        for sign in (-1, 1):
            point, fit = start.copy(), Gaussian.from_point(start[others])
            log_marginals, volumes = [], []
            for _ in range(RIDGE_STEPS + 1):
                fit, converged = Gaussian.from_density(
                    make_conditional_density(self.target, self.alpha, point, others), fit, steps=30
                )
                if not converged:
                    break
                point[others] = fit.mean
                volumes.append(fit.log_volume)
                log_marginals.append(self._evaluate_rounded(point[None]).logp[0] + fit.log_volume)
                point[coordinate] += sign * RIDGE_STEP
                if log_marginals[-1] < max(log_marginals) - 1e3:
                    break
            # At its end, the width still changes while the marginal mass does not decay.
            increments, changes = np.diff(log_marginals[-3:]), np.abs(np.diff(volumes[-3:]))
            is_steady = len(log_marginals) > 4 and np.ptp(increments) < 0.3 and changes.min() > 1
            if is_steady and increments.mean() > -0.15:
                yield sign * (continuous & ~others)
