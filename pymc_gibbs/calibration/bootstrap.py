"""The coverage of credible intervals over bootstrap data sets, without refitting to each."""

from dataclasses import dataclass

import numpy as np

from pymc_gibbs.calibration.quantities import Quantities
from pymc_gibbs.calibration.refitting import Refitter
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.units import Units
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.numerics.units import sum_by_unit

# At least this many resamples are followed. The rest are predicted from their first-order shifts,
# once the error of that adds at most this share to the variance of the bootstrap itself.
FEWEST_FOLLOWED, ADDED_VARIANCE = 24, 0.5
# In posterior standard deviations. A resample this far off in every quantity is a sure miss.
HOPELESS_SHIFT = 4
# First-order shifts come from this many draws, and four for each coordinate.
INFLUENCE_DRAWS = 512
# Only so many units are resampled one by one to first order. The rest add up to a Gaussian.
MOST_RESAMPLED = 2000


@dataclass(frozen=True, eq=False)
class Misses:
    """How far the estimate lies from each resample's centre, in half-widths of its interval.

    Attributes
    ----------
    distances : ndarray
        A row for each resample and a column for each quantity. Up to 1 is covered.
    effective : float
        The number of resamples that, all followed, would be as precise.
    """

    distances: np.ndarray
    effective: float

    @property
    def coverage(self) -> np.ndarray:
        return (self.distances <= 1).mean(axis=0)

    @property
    def coverage_se(self) -> np.ndarray:
        return np.sqrt(self.coverage * (1 - self.coverage) / self.effective)

    def shortfalls(self, ci_prob: float) -> np.ndarray:
        """Return the factor by which each quantity's interval must grow to cover."""
        return np.quantile(self.distances, ci_prob, axis=0, method="higher")


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """Resamples of the units, and the `quantities` whose intervals are to cover."""

    units: Units
    quantities: Quantities
    resamples: int

    def misses(self, refitter: Refitter, ci_prob: float, *, linear: bool = False) -> Misses:
        """Draw fresh resamples. With `linear`, take them to first order, which gives a guess."""
        density, rung, rng = refitter.density, refitter.rung, refitter.rng
        values = self.quantities(rung.points)
        mean, sd = values.mean(axis=0), np.maximum(values.std(axis=0), 1e-300)
        values = (values - mean) / sd
        slopes = _influence(density, rung, np.column_stack([rung.points, values]))
        slopes = sum_by_unit(
            slopes,
            density.expand_to_elements(self.units.unit_indices),
            len(self.units.frequency_weights),
        )
        slopes[:, : density.size] *= ~density.geometry.discrete
        shifts = self._first_order(slopes[:, density.size :], rng)
        scales, effective = np.ones_like(shifts), float(self.resamples)
        if not linear:
            predicted, followed, spreads = self._follow(refitter, slopes, values, mean, sd)
            gain, errors, noise = _regression(predicted, followed, spreads)
            # The others get the errors and the spreads of followed ones.
            count, like = len(followed), rng.integers(len(followed), size=self.resamples)
            shifts, scales = gain * shifts + errors[like], spreads[like]
            shifts[:count], scales[:count] = followed, spreads
            effective = 1 / (1 / effective + noise * (1 / count - 1 / effective))
        tails = np.abs(np.quantile(values, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=0))
        distances = np.abs(shifts) / (scales * np.where(shifts > 0, *tails))
        return Misses(
            np.where(values.any(axis=0), np.nan_to_num(distances, nan=np.inf), 0), effective
        )

    def _follow(
        self,
        refitter: Refitter,
        slopes: np.ndarray,
        values: np.ndarray,
        mean: np.ndarray,
        sd: np.ndarray,
    ) -> np.ndarray:
        """Return the first-order shifts, the true shifts and the spreads of enough resamples."""
        density, copies = refitter.density, self.units.frequency_weights
        owners, results = density.expand_to_elements(self.units.unit_indices), []
        for count in range(1, self.resamples + 1):
            drawn = refitter.rng.multinomial(self.units.count, copies / copies.sum())
            multiples = drawn / np.maximum(copies, 1)
            step, predicted = np.split((multiples - 1) @ slopes, [density.size])
            if np.abs(predicted).min() > HOPELESS_SHIFT:
                results.append([predicted, predicted, np.ones_like(predicted)])
                continue
            chosen, points, shares = refitter.follow(density.weights * multiples[owners], step)
            # Differences from the same draws cancel most of their Monte Carlo error.
            before = values[chosen] if len(chosen) else values
            after = before if points is None else (self.quantities(points) - mean) / sd
            centre = shares @ after
            variance = shares @ np.square(after - centre) / (1 - shares @ shares)
            spread = np.sqrt(variance / np.maximum(before.var(axis=0, ddof=1), 1e-300))
            results.append([predicted, centre - before.mean(axis=0), spread])
            if not count % FEWEST_FOLLOWED:
                noise = _regression(*np.swapaxes(results, 0, 1))[2]
                if noise * self.resamples < ADDED_VARIANCE * count:
                    break
        return np.swapaxes(results, 0, 1)

    def _first_order(self, slopes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the first-order shifts of all the resamples."""
        copies = self.units.frequency_weights
        slopes = slopes / np.maximum(copies, 1)[:, None]
        slopes -= copies @ slopes / copies.sum()
        order = np.argsort(-np.square(slopes / np.maximum(slopes.std(axis=0), 1e-300)).max(axis=1))
        large, small = order[:MOST_RESAMPLED], order[MOST_RESAMPLED:]
        chances = np.append(copies[large], copies[small].sum()) / copies.sum()
        drawn = rng.multinomial(self.units.count, chances, self.resamples)[:, :-1] - copies[large]
        root = np.linalg.qr(slopes[small] * np.sqrt(copies[small, None]), mode="r")
        return drawn @ slopes[large] + rng.standard_normal((self.resamples, len(root))) @ root


def _regression(
    predicted: np.ndarray, followed: np.ndarray, spreads: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Regress the true shifts on the first-order ones.

    Return the gain, the errors, and the variance that one resample leaves in the intervals' needed
    width, relative to the bootstrap's own. Quantities that hardly shift need no precision.
    """
    power = np.maximum(np.square(predicted).mean(axis=0), 1e-300)
    gain = (predicted * followed).mean(axis=0) / power
    errors = followed - gain * predicted
    noise = np.square(errors).mean(axis=0) + power * spreads.var(axis=0)
    return gain, errors, float(np.mean(noise) / max(np.square(followed).mean(), 1e-300))


def _influence(density: Density, rung: Stage, values: np.ndarray) -> np.ndarray:
    """Return the change in the mean of each column of `values`, as an entry's weight grows."""
    every = slice(None, None, max(1, len(values) // (INFLUENCE_DRAWS + 4 * density.size)))
    some, centred = (x - x.mean(axis=0) for x in (rung.points[every], rung.points))
    # A regression on the points takes the noise out of the part of the values that is linear.
    linear = np.linalg.lstsq(centred, values - values.mean(axis=0))[0]
    rest = values[every] - some @ linear
    matrix = np.linalg.pinv(some).T @ (centred.T @ centred / len(centred)) @ linear
    matrix += (rest - rest.mean(axis=0)) / len(rest)
    return -rung.alpha * density.project_losses(rung.points[every], matrix)
