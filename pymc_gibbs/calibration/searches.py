"""The search for a power, under each of the three calibration criteria."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pymc_gibbs.calibration.bootstrap import Bootstrap, Misses
from pymc_gibbs.calibration.latent import UnitLosses
from pymc_gibbs.calibration.posteriors import LARGEST_STEP, MOST_POWERS, Posteriors, no_solution
from pymc_gibbs.calibration.refitting import Refitter
from pymc_gibbs.calibration.report import Needs
from pymc_gibbs.calibration.sandwich import Sandwich
from pymc_gibbs.errors import ConvergenceWarning, warn_caller
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.numerics.units import compute_unit_log_ratios

# The search ends when the intervals are within this share of the width that covers. Each further
# trial allows half as much again, since the resamples' own noise is about as large.
CLOSE = 0.04
LOO_GRID_RATIO = 1.6
# A unit whose held-out loss rests on fewer effective draws is refitted, if few units need that.
FEWEST_HELD_OUT_DRAWS = 200
MOST_REFITS = 20


class Search:
    """What has been measured at each power, from a `start` that is roughly right.

    Attributes
    ----------
    misses : dict
        The `Misses`, on resamples of each power's own.
    held_out : dict
        The mean held-out loss.
    """

    def __init__(
        self,
        posteriors: Posteriors,
        losses: UnitLosses,
        bootstrap: Bootstrap,
        start: float,
        ci_prob: float,
    ) -> None:
        self.posteriors, self.bootstrap, self.start = posteriors, bootstrap, start
        self.losses = losses
        self.density, self.rng, self.ci_prob = posteriors.density, posteriors.rng, ci_prob
        self.misses: dict[float, Misses] = {}
        self.held_out: dict[float, float] = {}

    def run(self, method: str) -> float:
        """Choose a power, and measure the coverage there."""
        searches = {"coverage": self.by_coverage, "information": self.by_information}
        alpha = searches.get(method, self.by_loo)()
        if alpha not in self.misses:
            self._shortfall(alpha)
        return alpha

    def at(self, alpha: float) -> Refitter:
        """Return the draws at a power."""
        run = self.posteriors.chains(alpha)
        prior = self.density.compute_log_reference(run.flat)[:, 0]
        loss = (prior - run.statistics["lp"].to_numpy().ravel()) / alpha
        rung = Stage(alpha, run.flat, loss, prior)
        return Refitter(self.density, rung, self.rng)

    def sandwich(self, alpha: float) -> Sandwich | None:
        """Estimate the sandwich from the draws at a power, unless some variable is discrete."""
        geometry, units, posteriors = self.density.geometry, self.bootstrap.units, self.posteriors
        if geometry.discrete.any():
            return None
        points = geometry.unwrap_angles(posteriors.chains(alpha).flat)
        losses = self.losses.with_weights(alpha * self.density.weights)
        return Sandwich.of(losses, units.frequency_weights, points, self.ci_prob)

    def needs(self, alpha: float, widths: pd.Series) -> Needs:
        """Say by the bootstrap alone which widths are needed, where there is no sandwich."""
        needed = widths * self.misses[alpha].shortfalls(self.ci_prob)
        unknown = dict.fromkeys(["needed_se", "df", "prior_pull"], np.nan)
        return Needs(pd.DataFrame({"needed": needed, **unknown}), [])

    def coverage(self) -> xr.Dataset | None:
        """Return the coverage at every power where it was measured."""
        if not (powers := sorted(self.misses)):
            return None
        shares = np.array([self.misses[alpha].coverage for alpha in powers])
        dataset = self.bootstrap.quantities.labelled(shares, "__power__")
        # A variable may well be called alpha, which is the name of the dim here.
        if "alpha" in dataset:
            dataset = dataset.rename(alpha="alpha_")
        return dataset.assign_coords(__power__=powers).rename(__power__="alpha")

    def held_out_losses(self) -> xr.DataArray | None:
        """Return the held-out loss at every power where it was measured."""
        powers = sorted(self.held_out)
        losses = [self.held_out[alpha] for alpha in powers]
        return xr.DataArray(losses, {"alpha": powers}, name="held_out_loss") if powers else None

    def _shortfall(self, alpha: float) -> float:
        """Return the factor by which the intervals at a power fall short of covering."""
        self.misses[alpha] = self.bootstrap.misses(self.at(alpha), self.ci_prob)
        return self._worst(self.misses[alpha])

    def _worst(self, misses: Misses) -> float:
        return float(misses.shortfalls(self.ci_prob).max())

    @staticmethod
    def _widened(alpha: float, factor: float) -> float:
        """Widths go as one over the root of the power."""
        return alpha * float(np.clip(max(factor, 1e-9) ** -2, 1 / LARGEST_STEP, 10))

    def by_coverage(self) -> float:
        """Find the greatest power at which every quantity is covered."""
        guess = self.bootstrap.misses(self.at(self.start), self.ci_prob, linear=True)
        alpha, covering, failing = self._widened(self.start, self._worst(guess)), 0.0, np.inf
        for trial in range(MOST_POWERS):
            shortfall = self._shortfall(alpha)
            if abs(shortfall - 1) < CLOSE * (1 + trial / 2):
                return alpha
            covering, failing = (alpha, failing) if shortfall < 1 else (covering, alpha)
            if failing < covering * (1 + CLOSE):
                return covering
            alpha = self._widened(alpha, shortfall)
            if not covering <= alpha <= failing:
                alpha = float(np.sqrt(covering * failing))
        raise no_solution("no power gives the coverage that was asked for")

    def by_information(self) -> float:
        """Find the power tr(H J⁻¹ H) / tr(H), for curvature H and the scores' covariance J."""
        alpha = self.start
        for _ in range(MOST_POWERS):
            sandwich, points = self.sandwich(alpha), self.posteriors.chains(alpha).flat
            assert sandwich is not None
            # The traces are taken on the scale on which the variables were declared.
            frame, declared = sandwich.frame, self.density.space.constrain(points).values()
            values = np.hstack([value.reshape(len(points), -1) for value in declared])
            slopes = np.linalg.lstsq(values - values.mean(axis=0), frame.coordinates(points))[0]
            slopes = slopes[:, : len(frame.shares)] * np.sqrt(frame.shares)
            metric = slopes.T @ slopes
            factor = np.trace(np.linalg.solve(sandwich.plain, metric)) / np.trace(metric)
            alpha *= float(factor)
            if abs(np.log(factor)) < 3 * CLOSE:
                return alpha
        raise no_solution("the matched power does not settle")

    def by_loo(self) -> float:
        """Walk a grid of powers downhill in held-out loss, while it can be estimated."""
        start = self.start
        while not self._score(start):
            start /= LOO_GRID_RATIO
        at_edge = False
        for ratio in (LOO_GRID_RATIO, 1 / LOO_GRID_RATIO):
            alpha = start
            for _ in range(MOST_POWERS):
                alpha *= ratio
                trusted = self._score(alpha)
                best = min(self.held_out, key=self.held_out.__getitem__)
                if not trusted or abs(np.log(alpha / best)) > 1.5 * np.log(LOO_GRID_RATIO):
                    break
            at_edge = best in (min(self.held_out), max(self.held_out))
        if at_edge:
            warn_caller(
                f"The held-out loss is still falling at alpha = {best:.3g}, the last power at "
                "which it can be estimated. It often does under a weak prior. Check the "
                "coverage, or use "
                'method="coverage".',
                ConvergenceWarning,
            )
            return best
        powers = sorted(self.held_out)
        around = powers[powers.index(best) - 1 : powers.index(best) + 2]
        second, first, _ = np.polyfit(np.log(around), [self.held_out[power] for power in around], 2)
        return float(np.exp(-first / (2 * second)))

    def _score(self, alpha: float) -> bool:
        """Record the mean held-out loss at a power, and say whether it could be estimated."""
        density, refitter = self.density, self.at(alpha)
        units = density.expand_to_elements(self.bootstrap.units.unit_indices)
        weights = density.weights / np.maximum(self.bootstrap.units.frequency_weights, 1)[units]

        def held_out(own: np.ndarray, losses: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):
                shares = softmax(
                    compute_unit_log_ratios(losses, alpha * weights[own], units[own]), axis=1
                )
                return np.column_stack([(shares * losses).sum(axis=1), 1 / (shares**2).sum(axis=1)])

        loss, effective_draws = density.map_loss_blocks(refitter.rung.points, held_out, units).T
        poor = np.unique(units[~(effective_draws > FEWEST_HELD_OUT_DRAWS)])
        if not np.isfinite(loss).all() or len(poor) > MOST_REFITS:
            if alpha < 1e-300:
                raise no_solution("the held-out loss is not finite")
            return False
        for unit in poor:
            points = refitter.tempered(density.weights - weights * (units == unit))
            loss[units == unit] = density.compute_losses(
                points, np.flatnonzero(units == unit)
            ).mean(axis=0)
        self.held_out[alpha] = float(np.average(loss, weights=density.counts))
        return True
