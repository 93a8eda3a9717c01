"""A proposal that follows a regular posterior closely, and has heavier tails."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import gammaln, logsumexp, softmax

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import LogDensityValues

# The fraction of the proposals that come from a Student t, which bounds the importance weights, and
# its degrees of freedom.
HEAVY_WEIGHT = 0.02
HEAVY_DEGREES = 2.0
# For an underproposed point, a component is copied, moved this fraction of the way to it, and given
# this relative weight. At most MAX_TAIL_COMPONENTS points get one.
TAIL_OFFSET, TAIL_WEIGHT, MAX_TAIL_COMPONENTS = 0.6, 0.03, 4
# A fitted mixture has this many effective points for each entry of its means and covariances. Its
# log weights are multiplied by FLATTENING. Its wider copy has WIDE_WEIGHT of the proposals.
POINTS_PER_ENTRY, MAX_COMPONENTS, EM_STEPS = 5, 6, 20
FLATTENING, WIDE_FACTOR, WIDE_WEIGHT = 0.85, 1.7, 0.08

# Each axis is probed at these distances, in standard deviations. It gets a tabulated distribution
# if the square root of the log density's drop differs from a Gaussian's by these factors.
PROBE_DISTANCES = np.array([-8.0, -3.0, 3.0, 8.0])
PROBE_TOLERANCES = np.array([1.5, 1.15, 1.15, 1.5])
# That distribution is evaluated at sinh(KNOTS) and tabulated on sinh(EDGES), out to 10⁸.
KNOTS = np.linspace(-19, 19, 115)
EDGES = np.linspace(-19, 19, 3801)


@dataclass(frozen=True, eq=False)
class Histogram:
    """A distribution on the line with a constant density between each two of ``sinh(EDGES)``."""

    log_masses: np.ndarray

    @classmethod
    def from_log_drops(cls, drops: np.ndarray) -> Histogram:
        """Interpolate minus the log density at ``sinh(KNOTS)``."""
        drops = np.sqrt(np.minimum(drops - drops.min(), 1e4) + 1)
        middles = PchipInterpolator(KNOTS, drops)((EDGES[1:] + EDGES[:-1]) / 2)
        log_masses = np.log(np.diff(np.sinh(EDGES))) - middles**2
        return cls(log_masses - logsumexp(log_masses))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        cumulative = np.append(0, np.cumsum(np.exp(self.log_masses)))
        return np.interp(rng.random(count) * cumulative[-1], cumulative, np.sinh(EDGES))

    def logpdf(self, values: np.ndarray) -> np.ndarray:
        densities = np.pad(
            self.log_masses - np.log(np.diff(np.sinh(EDGES))), 1, constant_values=-np.inf
        )
        return densities[np.searchsorted(np.sinh(EDGES), values)]


@dataclass(frozen=True, eq=False)
class ProposalComponent:
    """Independent distributions on a Gaussian's principal axes: normal, or tabulated `shapes`."""

    gaussian: Gaussian
    shapes: dict[int, Histogram]

    @classmethod
    def from_density(cls, gaussian: Gaussian, log_density: LogDensityValues) -> ProposalComponent:
        """Follow a density along each axis, so that a skewed or heavy one keeps its shape."""
        gaussian = gaussian.with_principal_axes()
        peak_value = log_density(gaussian.mean[None])[0]

        def compute_drops(axes: np.ndarray, distances: np.ndarray) -> np.ndarray:
            points = gaussian.mean + gaussian.root.T[axes, None] * distances[:, None]
            return peak_value - log_density(points.reshape(-1, len(gaussian.mean))).reshape(
                len(axes), -1
            )

        ratios = np.sqrt(
            2 * np.maximum(compute_drops(np.arange(len(gaussian.mean)), PROBE_DISTANCES), 1e-9)
        )
        ratios /= np.abs(PROBE_DISTANCES)
        non_gaussian = np.flatnonzero(
            (np.maximum(ratios, 1 / ratios) > PROBE_TOLERANCES).any(axis=1)
        )
        shapes = (
            map(Histogram.from_log_drops, compute_drops(non_gaussian, np.sinh(KNOTS)))
            if non_gaussian.size
            else ()
        )
        return cls(gaussian, dict(zip(non_gaussian.tolist(), shapes)))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        white = rng.standard_normal((count, len(self.gaussian.mean)))
        heavy = rng.random(count) < HEAVY_WEIGHT
        white[heavy] /= np.sqrt(rng.chisquare(HEAVY_DEGREES, (heavy.sum(), 1)) / HEAVY_DEGREES)
        for axis, shape in self.shapes.items():
            white[~heavy, axis] = shape.draw(count - int(heavy.sum()), rng)
        return self.gaussian.mean + self.gaussian.unwhiten(white)

    def logpdf(self, points: np.ndarray) -> np.ndarray:
        white, degrees = self.gaussian.whiten(points), HEAVY_DEGREES
        squares, size = np.square(white), white.shape[1]
        heavy = (
            gammaln((degrees + size) / 2) - gammaln(degrees / 2) - size / 2 * np.log(degrees / 2)
        )
        heavy -= (degrees + size) / 2 * np.log1p(squares.sum(axis=1) / degrees)
        for axis, shape in self.shapes.items():
            squares[:, axis] = -2 * shape.logpdf(white[:, axis]) - np.log(2 * np.pi)
        main = np.log1p(-HEAVY_WEIGHT) - squares.sum(axis=1) / 2
        return np.logaddexp(main, np.log(HEAVY_WEIGHT) + heavy) - self.gaussian.log_volume


@dataclass(frozen=True, eq=False)
class Proposal:
    """A mixture with a component for each mode."""

    components: Sequence[ProposalComponent]
    log_weights: np.ndarray

    @classmethod
    def from_weighted_points(
        cls, points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
    ) -> Proposal:
        """Fit a Gaussian mixture by weighted EM, and add a wider copy of each component."""
        # Flattened weights give a fit that is wider than the target, and has more effective points.
        weights = softmax(FLATTENING * log_weights)
        points, weights = points[weights > 1e-9], weights[weights > 1e-9]
        size, effective_count = points.shape[1], 1 / np.square(weights).sum()
        ridge = 1e-12 * np.diag(points.var(axis=0))
        overall = Gaussian(
            weights @ points,
            np.linalg.cholesky(
                np.atleast_2d(np.cov(points.T, aweights=weights, bias=True)) + ridge
            ),
        )
        white = overall.whiten(points)
        count = int(
            np.clip(
                effective_count // (POINTS_PER_ENTRY * (size + 1) * (size + 2) / 2),
                1,
                MAX_COMPONENTS,
            )
        )
        centers = white[rng.choice(len(white), count, replace=False, p=weights)]
        log_densities = -np.square(white - centers[:, None]).sum(axis=2) / 2
        for _ in range(EM_STEPS if count > 1 else 1):
            shares = softmax(log_densities, axis=0) * weights + 1e-300
            masses = shares.sum(axis=1)
            means = shares @ white / masses[:, None]
            centred = white - means[:, None]
            # One effective point of the overall covariance keeps a small component regular.
            covariances = (centred.swapaxes(1, 2) * shares[:, None]) @ centred + np.eye(
                size
            ) / effective_count
            roots = np.linalg.cholesky(covariances / (masses + 1 / effective_count)[:, None, None])
            levels = np.log(masses) - np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
            log_densities = (
                levels[:, None]
                - np.square(centred @ np.linalg.inv(roots).swapaxes(1, 2)).sum(axis=2) / 2
            )
        components = [
            ProposalComponent(
                Gaussian(overall.mean + overall.unwhiten(mean), factor * overall.root @ root), {}
            )
            for factor in (1, WIDE_FACTOR)
            for mean, root in zip(means, roots)
        ]
        return cls(components, np.log(np.outer([1 - WIDE_WEIGHT, WIDE_WEIGHT], masses).ravel()))

    def with_tail_components(self, points: np.ndarray) -> Proposal:
        """Add components on the way to some points, as the long tail of a skewed target needs."""
        components, points = list(self.components), points[:MAX_TAIL_COMPONENTS]
        nearest = np.argmax([component.logpdf(points) for component in components], axis=0)
        for point, index in zip(points, nearest):
            gaussian = components[index].gaussian
            moved = gaussian.with_mean(gaussian.mean + TAIL_OFFSET * (point - gaussian.mean))
            components.append(replace(components[index], gaussian=moved))
        added = self.log_weights[nearest] + np.log(TAIL_WEIGHT)
        return Proposal(components, np.append(self.log_weights, added))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw independent points."""
        counts = rng.multinomial(count, softmax(self.log_weights))
        return rng.permutation(
            np.concatenate([c.draw(n, rng) for c, n in zip(self.components, counts)])
        )

    def logpdf(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        log_weights = self.log_weights - logsumexp(self.log_weights)
        return np.logaddexp.reduce(
            [s + c.logpdf(points) for c, s in zip(self.components, log_weights)]
        )
