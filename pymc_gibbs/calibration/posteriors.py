"""A model's posterior at any power."""

from functools import cached_property

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.discontinuities import has_discontinuities
from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.convergence import require_mixing
from pymc_gibbs.sampling.independence import fit_gaussian_approximation
from pymc_gibbs.sampling.posterior import draw_posterior
from pymc_gibbs.sampling.power_range import cover_powers
from pymc_gibbs.sampling.progress import ProgressCallback
from pymc_gibbs.sampling.smc_draws import draw_chains
from pymc_gibbs.sampling.tempered_smc import MIN_STAGE_DRAWS, TemperedSMC

NO_VARIATION = "the estimates do not vary between samples, as when a quantile falls on tied values"
MOST_POWERS = 25
LARGEST_STEP = 100.0


class Posteriors:
    """Draws of one density at the powers that are asked for, each starting from the one before."""

    def __init__(
        self, density: Density, draws: int, rng: np.random.Generator, report: ProgressCallback
    ):
        self.density, self.draws, self.rng, self._report = density, draws, rng, report
        needs_ladder = has_discontinuities(density) or density.geometry.discrete.any()
        self._ladder = TemperedSMC(density, rng, draws=MIN_STAGE_DRAWS) if needs_ladder else None
        self._near: tuple[float, Gaussian] | None = None
        self._last: tuple[float, Chains] | None = None
        self._mixed: Chains | None = None
        self._runs = 0

    def tempered(self, alpha: float) -> Density:
        """Return the density with every weight multiplied by `alpha`."""
        return self.density.with_weights(alpha * self.density.weights)

    def _start(self, alpha: float) -> Gaussian | None:
        if self._near is None:
            return None
        power, gaussian = self._near
        return gaussian.with_mean(gaussian.mean, min(np.sqrt(power / alpha), 2))

    def trial(self, alpha: float) -> Chains:
        """Draw four chains. A search can go by them even if they mix poorly."""
        if self._last is None or self._last[0] != alpha:
            if self._ladder is None:
                density, start = self.tempered(alpha), self._start(alpha)
                run = draw_posterior(density, self.rng, draws=self.draws, gaussian=start)
            else:
                cover_powers(self._ladder, [alpha])
                run = draw_chains(self._ladder, alpha, self.rng, self.draws, 4)
            self._last, self._runs = (alpha, run), self._runs + 1
            self._report(self._runs / (self._runs + 1))
        return self._last[1]

    def chains(self, alpha: float) -> Chains:
        """Draw four chains, and require that they mix."""
        run = self.trial(alpha)
        # The independence sampler has checked its own weights.
        if run.method != "independent" and run is not self._mixed:
            require_mixing(self.density, run.points, "the model")
            self._mixed = run
        return run

    def approximate(self, alpha: float) -> tuple[Gaussian, bool]:
        """Fit a Gaussian as cheaply as can be. Also say whether that took no sampling."""
        if self._ladder is not None:
            cover_powers(self._ladder, [alpha])
            rung = min(self._ladder.stages, key=lambda rung: abs(rung.alpha - alpha), default=None)
            return Gaussian.from_draws(
                self.trial(alpha).flat if rung is None else rung.points
            ), False
        if self._near is not None and self._near[0] == alpha:
            return self._near[1], True
        is_sampled = self._last is not None and self._last[0] == alpha
        if not is_sampled and (
            gaussian := fit_gaussian_approximation(
                self.density, alpha, self.rng, self._start(alpha)
            )
        ):
            self._near = alpha, gaussian
            return gaussian, True
        return Gaussian.from_draws(self.trial(alpha).flat), False

    @property
    def is_likelihood(self) -> bool:
        """Whether every term is an observed variable."""
        return all(term.observed for term in self.density.measure.terms.values())

    @cached_property
    def natural_power(self) -> float:
        """A first power that depends neither on the model's λ nor on the loss's units."""
        density = self.density
        rate = density.weights.sum() / density.counts.sum()
        if self.is_likelihood:
            return float(1 / rate)
        sizes = np.abs(density.project_losses(density.space.origin[None], np.ones((1, 1))))
        size = sizes[np.isfinite(sizes)].sum() / density.counts.sum() or rate
        # The estimate under a loss with jumps converges at the cube root of the number of rows.
        return float(1 / size / density.counts.sum() ** (has_discontinuities(density) / 3))


def no_solution(reason: str) -> ConvergenceError:
    """Return the error for a search that cannot end."""
    return ConvergenceError(
        f"Calibration failed: {reason}. Name the parameters of interest in var_names, or check "
        "that the data determine them."
    )
