"""How far an aggregate is from the pooled posterior, and each site from the others.

When the summed error is small, KL(pooled ‖ aggregate) is half its variance under the aggregate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

import numpy as np
from scipy import special

from pymc_gibbs.federated.files.message import Share, Summary
from pymc_gibbs.federated.files.sums import AT_DRAWS, IN_BULK, TAILS, ShareSums
from pymc_gibbs.federated.surrogate.surrogate import unpack_triangle
from pymc_gibbs.results import Estimate

# An error measured at a request's draws applies to draws within NEAR_KL × (1 + rank / 10) nats.
NEAR_KL = 0.7
# Elsewhere the error's gradient is known only as an average over a shell, so it is given this
# margin.
MARGIN = 4.0
# Beyond the last shell, the squared gradient is taken to grow as that of a quartic does.
GROWTH = 6
# The correlation between two summaries' errors, with enough random features for every cubic term
# and with none. A single message cannot estimate it. In simulations, these values bounded the
# correlation between similar sites.
COHERENCE = (0.05, 0.6)
# A site is reported if its disagreement has a p-value under CHANCE and exceeds OUTLIER_RATIO times
# the median of the others, which one miscoded site also inflates.
CHANCE, OUTLIER_RATIO = 1e-3, 2.5


@dataclass(frozen=True, eq=False)
class Assessment:
    """The distortion of an aggregate, as estimated from the messages.

    Attributes
    ----------
    distortion : Estimate
    bound : float
        The value that is compared with `max_distortion`.
    measured : bool
        Whether the sites measured their errors where the aggregate lies.
    disagreements : ndarray
        Each site's disagreement: about 1, or less, if it differs from the rest by chance alone.
    site_distortions : ndarray
        The distortion that each site would cause alone. It is NaN for shares.
    """

    distortion: Estimate
    bound: float
    measured: bool
    disagreements: np.ndarray
    site_distortions: np.ndarray


def is_near(z: np.ndarray) -> bool:
    """Whether the whitened draws `z` are close to standard normal, in KL divergence."""
    rank, mean, covariance = z.shape[1], z.mean(axis=0), np.atleast_2d(np.cov(z.T))
    kl = (np.trace(covariance) - rank - np.linalg.slogdet(covariance)[1] + mean @ mean) / 2
    return bool(kl < NEAR_KL * (1 + rank / 10) + rank**2 / len(z))


def compute_departure(gaps: np.ndarray, masses: np.ndarray) -> float:
    """Twice the KL that a term causes, from the true loss less the term at weighted draws of it.

    That is the variance of `gaps`, unless the term is far too high in a region with few draws.
    """
    gaps = gaps - masses @ gaps
    log_masses = np.log(masses) - gaps
    kl = -special.softmax(log_masses) @ gaps - special.logsumexp(log_masses)
    return float(np.nan_to_num(max(masses @ gaps**2, 2 * kl), nan=np.inf))


def estimate_shell_variance(shares: Sequence[Share], sums: ShareSums, z: np.ndarray) -> float:
    """The variance to expect of the summed error over draws `z` that are not like the request's."""
    rows, shells = min(share.sketched for share in shares), shares[0].shells
    # A few points have most of a shell's error, and the draws are seldom among them.
    gradients = np.median(sums.sketch[:rows, AT_DRAWS:] ** 2, axis=0) / special.chdtri(1, 0.5)
    radii = np.linalg.norm(z, axis=1)
    inside = np.exp(np.interp(np.log(radii), np.log(shells), np.log(gradients + 1e-300)))
    return float(
        z.var(axis=0).sum() * np.mean(inside * np.maximum(radii / shells[-1], 1) ** GROWTH)
    )


def assess_shares(
    shares: Sequence[Share],
    powers: Sequence[float],
    sums: ShareSums,
    x: np.ndarray,
    server_error: float,
) -> Assessment:
    """Assess the summed site errors plus `server_error`, at the aggregate's draws `x`."""
    first, rows = shares[0], min(share.sketched for share in shares)
    z, squares = first.basis.whiten(x), sums.sketch[:rows] ** 2
    radii, total_variance = np.linalg.norm(z, axis=1), z.var(axis=0).sum()
    measured = first.round.follows and is_near(z)
    if measured:
        # Weight each band's mean squared error by its fraction of the aggregate's draws. A fit that
        # is too high in a tail excludes the draws from it, so the request's fraction is a lower
        # bound.
        beyond = np.maximum(np.mean(radii[:, None] >= first.edges, axis=0), TAILS)
        masses = np.append(np.full(IN_BULK, (1 - beyond[0]) / IN_BULK), -np.diff(beyond, append=0))
        terms = masses * squares[:, :AT_DRAWS].mean(axis=0)
        variance = bound = terms.sum()
        noise = np.sqrt(2 / rows) * np.linalg.norm(terms) / (variance + 1e-300)
    else:
        variance, noise = (
            estimate_shell_variance(shares, sums, z),
            np.sqrt(2 / rows + 2 / z.shape[1]),
        )
        shells, gradients = first.shells, squares[:, AT_DRAWS:].mean(axis=0)
        # It is accepted only if the error is small all over a region that holds the draws.
        needed = np.searchsorted(shells, np.quantile(radii, 0.99)) + 1
        worst_case = MARGIN * gradients[:needed].max() * max(total_variance, z.shape[1])
        bound = max(worst_case, variance) if needed <= len(shells) else np.inf

    sizes = np.array([share.units or share.rows for share in shares])
    fraction, total = sizes / sizes.sum(), max(np.trace(unpack_triangle(sums.products)), 1e-300)
    # The expectation under homogeneity: from the site's scores, the total score and one unit.
    chance = (
        fraction * (1 - fraction) * total
        + fraction**2 * (sums.gradient @ sums.gradient)
        + sums.fourth / total
    )
    disagreements = (
        np.array([share.pull for share in shares], float) * np.square(powers) / (chance + 1e-300)
    )
    distortion = Estimate((variance + server_error) / 2, noise * (variance + server_error) / 2)
    return Assessment(
        distortion,
        (bound + server_error) / 2,
        measured,
        disagreements,
        np.full(len(shares), np.nan),
    )


def assess_summaries(
    summaries: Sequence[Summary],
    parts: Sequence[tuple[object, np.ndarray, float]],
    x: np.ndarray,
    perturbations: np.ndarray,
    server_error: float,
) -> Assessment:
    """Assess the sites' error maps. `perturbations` lie one sd to either side of the mean."""
    variances, shared, withheld, disagreements, sketches = [], [], [], [], []
    for summary, (_, columns, power) in zip(summaries, parts):
        surrogate = summary.surrogate
        z = surrogate.whiten(x[:, columns])
        variances.append(power**2 * summary.accuracy.estimate_variance(z))
        lack = max(0.0, 1.0 - surrogate.features.count / comb(surrogate.rank + 2, 3))
        shared.append(variances[-1] * np.interp(lack**3, [0, 1], COHERENCE))
        withheld.append(power**2 * _estimate_withheld_variance(summary, x[:, columns], z))
        above, below = np.split(power * surrogate(perturbations[:, columns]), 2)
        disagreements.append(np.mean((above - below) ** 2) / 4)
        sketches.append(power * summary.sketch[: None if summary.sketch.size and is_near(z) else 0])
    variance, noise = np.sum(variances) - np.sum(shared) + np.sqrt(shared).sum() ** 2, x.shape[1]
    # The later rounds of version 1 sketched their errors at one request's draws.
    if count := min(map(len, sketches)):
        variance, noise = np.mean(np.sum([s[:count] for s in sketches], axis=0) ** 2), count
    # Sites tended to withhold rows for one rare covariate, and then the effects add up.
    lost = np.sqrt(withheld) * np.sqrt(withheld).sum()
    distortion = Estimate((variance + lost.sum() + server_error) / 2, variance / np.sqrt(2 * noise))
    fraction = np.array([summary.rows for summary in summaries]) / sum(s.rows for s in summaries)
    chance = np.where(fraction < 1, fraction * (1 - fraction), np.inf)
    return Assessment(
        distortion, distortion.value, False, disagreements / chance, (variances + lost) / 2
    )


def _estimate_withheld_variance(summary: Summary, x: np.ndarray, z: np.ndarray) -> float:
    """The variance of the loss of the rows that a site of version 1 left out."""
    sizes, surrogate, total_variance = (
        summary.withheld_sizes,
        summary.surrogate,
        z.var(axis=0).sum(),
    )
    if sizes.size < 2:
        return float(sizes.sum() * max(1.0, total_variance / surrogate.rank))
    outside = (
        surrogate.reparameterization(x) @ np.linalg.svd(surrogate.whitening)[0][:, surrogate.rank :]
    )
    return float(sizes @ [total_variance, outside.var(axis=0).sum()])


def find_disagreeing_sites(disagreements: np.ndarray, size: int) -> np.ndarray:
    """Mark the sites that disagree beyond chance, and more than the others do."""
    beyond = disagreements > special.chdtri(size, CHANCE) / size
    for index in np.flatnonzero(beyond) if np.isfinite(disagreements).sum() > 2 else ():
        beyond[index] = disagreements[index] > OUTLIER_RATIO * np.nanmedian(
            np.delete(disagreements, index)
        )
    return beyond
