"""Choosing the next request's design when an aggregate is too inaccurate to centre it on.

A fit whose error is many nats has an arbitrary minimum, and iterating on it diverges. So the next
request takes a partial step: to the fit at the highest power at which it is still accurate, with
the remaining power on the last request. This is a trust region, measured in nats.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_gibbs.federated.server.pooled import PooledLoss
from pymc_gibbs.federated.surrogate.design import (
    DesignDistribution,
    SamplingDesign,
    fit_design_gaussian,
    make_initial_gaussian,
)

# A request is at most this many standard deviations wide, which covers the error that is allowed.
MAX_WIDTH = 3.0
# The powers that are tried grow by this factor.
FACTOR = 3.0
# A fit whose error's gradient is under this fraction of its Hessian is an exact quadratic.
EXACT = 1e-6
# An aggregate beyond this fraction of the trust radius may be an artefact of the fit's tail.
INSIDE = 0.9


def make_covering_design(distribution: DesignDistribution, kl: float, size: int) -> SamplingDesign:
    """Return a design that covers a posterior `kl` nats away, in `size` coordinates."""
    return SamplingDesign.from_core(
        distribution, float(np.fmin(2 * np.sqrt(2 * kl / size), MAX_WIDTH))
    )


def choose_next_design(
    pooled: PooledLoss,
    aggregate: DesignDistribution,
    variance: Callable[[np.ndarray], float],
    rng: np.random.Generator,
) -> tuple[SamplingDesign, bool]:
    """Return the design after some shares, and whether it is around their `aggregate`.

    `variance` gives that of the shares' error over draws of their z.
    """
    [(summed, columns, _)] = pooled.components
    rank, (gradient, hessian) = summed.rank, summed.tail
    central = rng.standard_normal((max(200, 2 * rank), rank))
    exact = variance(central) < (EXACT * np.trace(hessian)) ** 2 / rank

    def locate_draws(distribution: DesignDistribution) -> tuple[np.ndarray, bool]:
        z = summed.whiten(pooled.constrain(distribution.sample(len(central), rng))[:, columns])
        z = z[np.isfinite(z).all(axis=1)]
        return z, len(z) > 1 and bool(
            exact or np.linalg.norm(z.mean(axis=0)) < INSIDE * summed.trust_radius
        )

    z, inside = locate_draws(aggregate)
    if inside and (exact or variance(z) < 2 * rank):
        return make_covering_design(aggregate, 0.0 if exact else variance(z) / 2, rank), True

    anchor = replace(summed.with_coefficients(0 * summed.coefficients), quadratic=np.eye(rank))

    def fit_tempered(power: float, start: DesignDistribution) -> DesignDistribution:
        parts = [(summed, columns, power), (anchor, columns, 1 - power)]
        loss = PooledLoss(pooled.reference, pooled.variables, parts, pooled.finite_at_zero)
        return fit_design_gaussian(loss.compute_log_density, start, capped=True)[0]

    origin = pooled.unconstrain(summed.reparameterization.origin[np.argsort(columns)][None])[0]
    distribution = first = fit_tempered(0.0, make_initial_gaussian(origin))
    # The first step, of a few standard deviations, is always taken.
    power = min(1.0, rank / (np.linalg.norm(gradient) * np.sqrt(rank) + np.trace(hessian) / rank))
    distribution = fit_tempered(power, distribution)
    if (
        power**2 * variance(locate_draws(distribution)[0]) > 2 * rank
    ):  # Even the first step exceeds the valid region.
        return SamplingDesign.from_core(
            replace(distribution, scale=distribution.scale / MAX_WIDTH), MAX_WIDTH
        ), False
    while power < 1:
        power = min(1.0, FACTOR * power)
        z, inside = locate_draws(further := fit_tempered(power, distribution))
        if not power**2 * variance(z) < 2 * rank:
            break
        if not inside:
            # The posterior lies further on, so the next design is elongated in that direction.
            perturbations = np.column_stack([distribution.scale, (further.mean - first.mean) / 2])
            distribution = DesignDistribution(
                further.mean, np.linalg.qr(perturbations.T, mode="r").T
            )
            break
        distribution = further
    return SamplingDesign.from_core(distribution, MAX_WIDTH), False
