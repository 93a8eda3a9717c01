"""The sum of the sites' surrogates, as a loss on the reference's coordinates and as a posterior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.propriety import check_density_is_proper
from pymc_gibbs.errors import ImproperError, format_names
from pymc_gibbs.federated.server.distortion import compute_departure, is_near
from pymc_gibbs.federated.surrogate.accuracy import (
    MAX_KNOTS,
    compute_bulk_radius,
    validate_surrogate,
)
from pymc_gibbs.federated.surrogate.coordinates import Coordinates
from pymc_gibbs.federated.surrogate.design import (
    DesignDistribution,
    SamplingDesign,
    fit_design_gaussian,
    make_initial_gaussian,
)
from pymc_gibbs.federated.surrogate.fitting import (
    MAX_FEATURE_RANK,
    count_fit_points,
    fit_surrogate,
    is_representable,
)
from pymc_gibbs.federated.surrogate.projection import (
    Projection,
    compute_fit_weights,
    with_fitted_trend,
)
from pymc_gibbs.federated.surrogate.surrogate import MAX_FEATURES, Surrogate
from pymc_gibbs.federated.surrogate.variables import VariableInfo
from pymc_gibbs.losses.inputs import to_plain_tensor
from pymc_gibbs.measure.markers import Approximation
from pymc_gibbs.measure.measure import Measure, Term
from pymc_gibbs.numerics.gaussian import MAX_SCALE, Gaussian
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.posterior import draw_posterior

TERM = "federated_loss"
# The error variance that the server's refit may add (twice its KL), and the draws that measure it.
MAX_SERVER_ERROR, CHECKED_DRAWS = 2e-3, 150
# It may always add this fraction of the variance that the sites' own errors have.
SERVER_ERROR_FRACTION = 0.1
# The random features of each attempt at that fit. A sum of many summaries is expensive, and seldom
# needs two.
ATTEMPTS = (300, MAX_FEATURES, MAX_FEATURES)
# The draws that set how the term continues beyond its trust radius.
TREND_DRAWS = 300
# Short blocks of points keep the random features' intermediate arrays in the processor's cache.
BLOCK = 128
# Each step of the search for an aggregate widens the trust region by this factor.
GROWTH = 1.25


class PooledLoss(Coordinates):
    """The sum of some surrogates.

    Each of the `components` is a surrogate, the columns that line the values up with it, and its
    power. `finite_at_zero` marks the coordinates in which the loss has a finite limit at zero.
    """

    def __init__(
        self,
        reference: Density,
        variables: Sequence[VariableInfo],
        components: Sequence[tuple[Surrogate, np.ndarray, float]],
        finite_at_zero: np.ndarray,
    ) -> None:
        super().__init__(reference, variables)
        self.reference, self.components, self.finite_at_zero = reference, components, finite_at_zero

    def with_surrogate(self, surrogate: Surrogate, columns: np.ndarray) -> PooledLoss:
        """The loss of one surrogate, on the same coordinates."""
        return PooledLoss(
            self.reference, self.variables, [(surrogate, columns, 1.0)], self.finite_at_zero
        )

    def find_finite_limits(self, origin: np.ndarray) -> np.ndarray:
        """The coordinates in which every site's loss has a finite limit at zero."""
        return self.finite_at_zero

    def compute_constrained_loss(self, x: np.ndarray) -> np.ndarray:
        """The loss at constrained values."""
        total = np.zeros(len(x))
        for start in range(0, len(x), BLOCK):
            for surrogate, columns, power in self.components:
                total[start : start + BLOCK] += power * surrogate(x[start : start + BLOCK, columns])
        return total

    def compute_loss(self, points: np.ndarray) -> np.ndarray:
        """The loss at points."""
        return self.compute_constrained_loss(self.constrain(points))

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        """Its gradient with respect to the constrained values."""
        x = self.constrain(points)
        total = np.zeros_like(x)
        for surrogate, columns, power in self.components:
            total[:, columns] += power * surrogate.compute_gradient(x[:, columns])
        return total

    def compute_log_density(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The aggregate's log density and its gradient."""
        prior = self.reference.evaluate(points)
        gradient = self.convert_gradients(points, self.compute_gradient(points), inverse=False)
        return prior.logp - self.compute_loss(points), prior.gradient - gradient

    def locate_posterior(self, start: DesignDistribution | None = None) -> DesignDistribution:
        """Find the bulk of the aggregate, from `start` or the best of the components' origins."""
        if start is None:
            origins = np.empty((len(self.components), len(self.ranges)))
            for origin, (surrogate, columns, _) in zip(origins, self.components):
                origin[columns] = surrogate.reparameterization.origin
            starts = self.unconstrain(np.vstack([origins[:4], origins.mean(axis=0)]))
            starts = np.vstack([starts, self.space.origin])
            start = make_initial_gaussian(
                starts[np.nan_to_num(self.compute_log_density(starts)[0], nan=-np.inf).argmax()]
            )
        distribution, converged = fit_design_gaussian(self.compute_log_density, start)
        scale = np.abs(distribution.scale).max(axis=1)
        if not converged and scale.max() > 1e-3 * MAX_SCALE:
            slices = self.space.slices
            undetermined = [
                name for name in slices if scale[slices[name]].max() > 1e-3 * scale.max()
            ]
            raise ImproperError(
                f"The aggregate is improper: neither the sites nor the reference determine "
                f"{format_names(undetermined)}. Give it a proper prior in the reference."
            )
        return distribution


@dataclass(frozen=True, eq=False)
class SurrogatePosterior:
    """The reference with one surrogate as its term, and its draws.

    Attributes
    ----------
    variance : float
        The variance of that term's error against the messages.
    """

    surrogate: Surrogate
    columns: np.ndarray
    measure: Measure
    density: Density
    chains: Chains
    variance: float = 0.0


@dataclass(frozen=True, eq=False)
class SurrogateSampler:
    """Samples the `SurrogatePosterior` of a mean loss, at the pooled learning `rate`."""

    prior: Measure
    pooled: PooledLoss
    rate: float
    has_constant: bool
    rng: np.random.Generator
    settings: dict[str, Any]

    def sample_surrogate(
        self, surrogate: Surrogate, columns: np.ndarray, near: DesignDistribution
    ) -> SurrogatePosterior:
        """Sample the reference under a surrogate."""
        surrogate = with_fitted_trend(
            surrogate, self.pooled.constrain(near.sample(TREND_DRAWS, self.rng))[:, columns]
        )
        rvs = [to_plain_tensor(self.prior.parameters[v.name].rv) for v in self.pooled.variables]
        x = pt.concatenate([rv.ravel().astype("float64") for rv in rvs])
        x = pt.specify_shape(x, len(columns))
        x = x if (np.diff(columns) > 0).all() else x[columns]
        loss = Approximation(self.has_constant)(surrogate.scale_by(1 / self.rate)(x, pt))
        term = Term(loss, pt.constant(np.float64(self.rate)), True)
        measure = replace(self.prior, terms={TERM: term})
        density = Density(measure)
        check_density_is_proper(density)
        start = Gaussian(near.mean, near.scale)
        chains = draw_posterior(density, self.rng, gaussian=start, **self.settings)
        return SurrogatePosterior(surrogate, columns, measure, density, chains)

    def sample_shares(self, variance: Callable[[np.ndarray], float]) -> SurrogatePosterior:
        """Sample the sum of some shares, whose error has a `variance` over draws of their z.

        Far from the posterior, a fit can have local minima that the loss has not. So the search
        widens from the request's centre, and an aggregate that has moved is fitted again where it
        lies.
        """
        pooled, distribution = self.pooled, None
        [(summed, columns, _)] = pooled.components
        trust_radius = min(compute_bulk_radius(summed), summed.trust_radius)

        def whiten_points(points: np.ndarray) -> np.ndarray:
            z = summed.whiten(pooled.constrain(points)[:, columns])
            return z[np.isfinite(z).all(axis=1)]

        while True:
            pooled = pooled.with_surrogate(replace(summed, trust_radius=trust_radius), columns)
            distribution = pooled.locate_posterior(distribution)
            z = whiten_points(distribution.sample(max(1000, 10 * summed.rank), self.rng))
            if trust_radius >= min(summed.trust_radius, np.linalg.norm(z, axis=1).max()):
                break
            trust_radius = min(summed.trust_radius, GROWTH * trust_radius)
        if is_near(z):
            result = self.sample_surrogate(
                self._make_bounded(summed, columns, distribution), columns, distribution
            )
            if is_near(whiten_points(result.chains.flat)):
                return result
        # A sum whose error is many nats is only an intermediate step, so a quadratic suffices.
        attempts = ATTEMPTS if variance(z) < 2 * summed.rank else (0,)
        return self.refit_and_sample(
            pooled,
            distribution,
            attempts,
            max(MAX_SERVER_ERROR, SERVER_ERROR_FRACTION * variance(z)),
        )

    def _make_bounded(
        self, summed: Surrogate, columns: np.ndarray, near: DesignDistribution
    ) -> Surrogate:
        """Project any log term that is unbounded below onto the rest of the basis."""
        if summed.is_bounded:
            return summed
        count = count_fit_points(summed.rank, summed.features.count)
        points = SamplingDesign.from_core(
            near, summed.trust_radius / compute_bulk_radius(summed) * 2
        ).sample(count, self.rng)
        x = self.pooled.constrain(points)[:, columns]
        x = x[is_representable(summed, x)]
        none = np.zeros(summed.log_weights.size, bool)
        projection = Projection(summed, x, compute_fit_weights(summed.whiten(x)), logs=none)
        return projection(replace(summed, trust_radius=np.inf)(x))[0]

    def refit_and_sample(
        self,
        pooled: PooledLoss,
        distribution: DesignDistribution,
        attempts: Sequence[int] = ATTEMPTS,
        allowed: float = MAX_SERVER_ERROR,
    ) -> SurrogatePosterior:
        """Fit one surrogate around `distribution`, and refit on the draws if it is inaccurate."""
        columns = np.arange(len(pooled.ranges))
        best = None
        for feature_count in attempts:
            design, seed = SamplingDesign.from_core(distribution), str(self.rng.integers(2**62))
            if (
                len(columns) > MAX_FEATURE_RANK
            ):  # Wider distributions would only bias a bare quadratic.
                design = replace(design, distributions=design.distributions[:1])
            fit = fit_surrogate(
                pooled, design, self.rng, seed=seed, max_features=feature_count, allow_coarse=True
            )
            if fit.features.count and best is None:
                fit = replace(fit, trust_radius=compute_bulk_radius(fit))
            elif (
                fit.features.count
            ):  # A longer trust radius has to be measured, which is expensive.
                fit = validate_surrogate(pooled, fit, design, MAX_KNOTS, self.rng)[0]
            result = self.sample_surrogate(fit, columns, distribution)
            flat = result.chains.flat
            x = pooled.constrain(flat)
            x, masses = _thin_draws(x, np.linalg.norm(fit.whiten(x), axis=1))
            variance = compute_departure(
                pooled.compute_constrained_loss(x) - result.surrogate(x), masses
            )
            if best is None or variance < best.variance:
                best = replace(result, variance=variance)
            if variance < allowed:
                break
            distribution = DesignDistribution.from_draws(flat)
        assert best is not None
        return best


def _thin_draws(x: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Subsample the draws `x`, more densely in the tails. Also return each one's weight."""
    ranks = np.unique(np.ceil(len(x) * np.linspace(0, 1, CHECKED_DRAWS + 1)[1:] ** 2).astype(int))
    return x[np.argsort(-radii)[ranks - 1]], np.diff(ranks, prepend=0) / len(x)
