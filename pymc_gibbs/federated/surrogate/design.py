"""Where a loss is evaluated in order to fit its surrogate."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.target import LogDensity

# A design is wider than the posterior that it is for, so that the fit holds in the tails.
MIN_WIDTH = 1.6
# Draws of an earlier aggregate may lack a heavy tail, so a Gaussian this much wider goes with them.
FILLING_WIDTH = 2.5


@dataclass(frozen=True, eq=False)
class DesignDistribution:
    """A distribution to draw points from: a Gaussian, or smoothed draws if it has ``draws``."""

    mean: np.ndarray
    scale: np.ndarray
    draws: np.ndarray | None = None
    scale_factor: float = 1.0

    @classmethod
    def from_draws(cls, draws: np.ndarray) -> DesignDistribution:
        """The distribution that follows ``draws``."""
        mean = draws.mean(axis=0)
        return cls(mean, np.linalg.qr(draws - mean, mode="r").T / np.sqrt(len(draws)), draws)

    def scale_by(self, factor: float) -> DesignDistribution:
        """The same distribution, ``factor`` times as wide."""
        return replace(self, scale_factor=self.scale_factor * factor)

    def draw_noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Centred Gaussian noise with the covariance of the distribution before `scale_factor`."""
        return rng.standard_normal((count, len(self.mean))) @ self.scale.T

    def sample(self, count: int, rng: np.random.Generator, blur: float = 0.0) -> np.ndarray:
        """Draw points. ``blur`` is the sd of each one's random log scale factor."""
        offsets = self.draw_noise(count, rng)
        if self.draws is not None:
            picked = self.draws[rng.integers(len(self.draws), size=count)] - self.mean
            offsets = 0.92 * picked + np.sqrt(1 - 0.92**2) * offsets
        return self.mean + offsets * self.scale_factor * np.exp(
            blur * rng.standard_normal((count, 1))
        )


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """Distributions of growing width. The widest is about ``width`` times as wide as ``core``."""

    core: DesignDistribution
    distributions: tuple[DesignDistribution, ...]
    width: float

    @classmethod
    def from_core(cls, core: DesignDistribution, width: float = 1.0) -> SamplingDesign:
        """A design for a posterior that may be up to ``width`` standard deviations off."""
        width = max(width, MIN_WIDTH)
        factors = np.geomspace(1.0, width, 1 + int(np.ceil(np.log(width) / 0.9)))
        # Skewed draws leave one side of the region uncovered, so add a Gaussian.
        filling = [DesignDistribution(core.mean, core.scale, scale_factor=FILLING_WIDTH)] * (
            core.draws is not None
        )
        narrowest, *wider = (core.scale_by(factor) for factor in factors)
        return cls(core, (narrowest, *filling, *wider), width)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw about ``count`` points, an equal number from each distribution."""
        each = -(-count // len(self.distributions))
        blur = min(0.2, 1.0 / np.sqrt(len(self.core.mean)))
        return np.concatenate(
            [distribution.sample(each, rng, blur) for distribution in self.distributions]
        )


def fit_design_gaussian(
    density: LogDensity, start: DesignDistribution, capped: bool = False
) -> tuple[DesignDistribution, bool]:
    """Approximate one density by a Gaussian. Also return whether the iteration converged."""
    fit, converged = Gaussian.from_density(
        density, Gaussian(start.mean, start.scale), capped=capped
    )
    return DesignDistribution(fit.mean, fit.root), converged


def make_initial_gaussian(point: np.ndarray) -> DesignDistribution:
    """Return a narrow Gaussian at `point`, as the initial value for `fit_design_gaussian`."""
    return DesignDistribution(point, 0.01 * np.eye(len(point)))


def locate_bulk(density: LogDensity, start: DesignDistribution) -> DesignDistribution:
    """Find the bulk of a site's posterior, even if a flat prior leaves it improper."""
    distribution, converged = fit_design_gaussian(density, start)
    return distribution if converged else fit_design_gaussian(density, start, capped=True)[0]


def iter_designs(
    tempered: Callable[[float], LogDensity], core: DesignDistribution, rows: float
) -> Iterator[SamplingDesign]:
    """First-round designs of growing width: the site's posterior, and tempered versions of it.

    The more rows a site has, the more of its standard deviations may lie between it and the other
    sites. The first design extends to the posterior of six rows for each parameter.
    """
    first = float(np.clip(np.sqrt(rows / len(core.mean) / 6), 1.0, 16.0))
    for width in first * 2.0 ** np.arange(5):
        distributions = [core]
        for factor in np.geomspace(1.0, width, 1 + int(np.ceil(np.log(width / 1.1) / 0.9)))[1:]:
            distribution, converged = fit_design_gaussian(tempered(factor**-2), distributions[-1])
            # Under a flat prior a search can diverge, and leave the intermediate region uncovered.
            distributions.append(
                distribution if converged else DesignDistribution(core.mean, factor * core.scale)
            )
        yield SamplingDesign(core, tuple(distributions), float(width))
