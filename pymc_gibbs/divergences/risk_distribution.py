"""The distribution of the excess risk under the reference, which determines β."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from pymc_gibbs.numerics.mbar import MBAREstimator

BINS = 1500
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(4)


@dataclass(frozen=True, eq=False)
class RiskDistribution:
    """Masses at values of ℓ = L - `min_risk`, and below `cut` a power law with this `exponent`.

    Attributes
    ----------
    log_mass : ndarray
        The mass at each `excess`. The last element is that of the power law.
    factors : ndarray
        For each replicate, the multiplier of each mass.
    """

    min_risk: float
    excess: np.ndarray
    log_mass: np.ndarray
    factors: np.ndarray
    cut: float = 0.0
    exponent: float = 0.0

    @classmethod
    def from_estimator(
        cls, estimator: MBAREstimator, scale: float, min_loss: float, exponent: float
    ) -> RiskDistribution:
        """Bin an estimator's losses, which are at least `min_loss`. Risk is loss × `scale`."""
        order = np.argsort(estimator.loss, kind="stable")
        excess = np.maximum(estimator.loss[order] - min_loss, 0) * scale
        log_mass = estimator.log_mass[order] - logsumexp(estimator.log_mass)
        if estimator.exact:
            return cls(
                min_loss * scale,
                excess,
                np.append(log_mass, -np.inf),
                np.ones((1, len(excess) + 1)),
            )

        # Below the bulk of the last stage, the power law is more precise than the draws.
        deepest = estimator.loss[estimator.powers == estimator.powers.max()]
        cut = (np.quantile(deepest, 0.4) - min_loss) * scale if exponent else 0.0
        first = np.searchsorted(excess, cut)
        # A bin contains few draws, and is narrow on the log scale too.
        with np.errstate(divide="ignore", invalid="ignore"):
            coarse = np.floor(np.log(excess) * 50)
        breaks = (coarse[1:] != coarse[:-1]) | (
            np.arange(1, len(excess)) % max(1, len(excess) // BINS) == 0
        )
        starts = np.flatnonzero(breaks) + 1
        starts = np.unique([0, first, *starts[starts > first]])
        counts = np.diff([*starts, len(excess)])
        maxima = np.maximum.reduceat(log_mass, starts)
        mass = np.exp(log_mass - np.repeat(maxima, counts))
        binning = sparse.csr_array((mass, order, [*starts, len(order)]))
        totals = np.stack([binning @ factor for factor in estimator.factors])
        means = np.add.reduceat(mass * excess, starts) / totals[0]
        log_mass, factors = maxima + np.log(totals[0]), totals / totals[0]
        factors /= (factors @ np.exp(log_mass))[:, None]
        if not first:
            return cls(
                min_loss * scale,
                means,
                np.append(log_mass, -np.inf),
                np.pad(factors, [(0, 0), (0, 1)]),
            )
        return cls(
            min_loss * scale,
            means[1:],
            np.roll(log_mass, -1),
            np.roll(factors, -1, axis=1),
            cut,
            exponent,
        )

    def build_nodes(self, focus: float) -> tuple[np.ndarray, np.ndarray]:
        """Return log ℓ and the log mass of every node, the power law's after the others.

        The power law is resolved finely just below the cut, and around log ℓ = `focus`.
        """
        with np.errstate(divide="ignore"):
            log_excess = np.log(self.excess)
        if not self.cut:
            return log_excess, self.log_mass[:-1]
        width = 0.5 / np.sqrt(np.clip(self.exponent, 1, 400))
        center = max(np.log(self.cut) - focus, 0)
        near = np.arange(0, 24, width)
        far = 24 * 1.5 ** np.arange(np.log(max(center, 400) / 10) / np.log(1.5))
        steep = width * 0.5 ** np.arange(np.log2(max(self.exponent, 1)))
        edges = np.unique(
            np.concatenate(
                [
                    steep,
                    near,
                    far,
                    *(center + sign * offsets for sign in (1, -1) for offsets in (near, far)),
                ]
            )
        )
        edges = edges[edges >= 0]
        halves = np.diff(edges)[:, None] / 2
        depths = (edges[:-1, None] + halves * (1 + _NODES)).ravel()
        masses = np.log(halves * _WEIGHTS * self.exponent).ravel() - self.exponent * depths
        return np.append(log_excess, np.log(self.cut) - depths), np.append(
            self.log_mass[:-1], self.log_mass[-1] + masses
        )

    def sum_nodes(self, values: np.ndarray) -> np.ndarray:
        """Sum a value at each of the `nodes`, for each replicate."""
        count = len(self.excess)
        return self.factors @ np.append(values[:count], values[count:].sum())
