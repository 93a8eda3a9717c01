"""One model's SMC run and risk distribution, shared by every divergence and every λ."""

from dataclasses import dataclass, field

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.divergences.descent import LossMinimum, anneal_to_minimum, find_loss_minimum
from pymc_gibbs.divergences.risk_distribution import RiskDistribution
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.numerics.threads import limit_blas_threads
from pymc_gibbs.sampling.power_range import cover_powers
from pymc_gibbs.sampling.progress import track_computation
from pymc_gibbs.sampling.tempered_smc import SMC_EVALUATIONS, TemperedSMC


@dataclass(frozen=True, eq=False)
class RegularizationProblem:
    """A risk and a reference.

    Attributes
    ----------
    measure : Measure
        With positive weights. Its loss Σ w·ℓ times ``measure.lam`` is the risk.
    seed : int
        Seeds whatever is drawn later, so that no result depends on the order of the calls.
    """

    measure: Measure
    smc: TemperedSMC
    minimum: LossMinimum
    distribution: RiskDistribution
    seed: int
    _deeper: dict[float, RegularizationProblem] = field(default_factory=dict)

    @classmethod
    def from_measure(
        cls, measure: Measure, rng: np.random.Generator, draws: int | None, progressbar: bool
    ) -> RegularizationProblem:
        """Run tempered SMC on `measure`, down to the minimum of its loss."""
        smc = TemperedSMC(Density(measure, SMC_EVALUATIONS), rng, draws)
        if not smc.proper:
            raise GibbsError(
                "An f-divergence needs a proper reference, but the model's has infinite mass. Give "
                "every variable a proper prior."
            )
        with track_computation("Tempering", progressbar and not smc.exact) as report:
            minimum = find_loss_minimum(smc, report)
            return cls._from_smc(measure, smc, minimum, int(rng.integers(2**62)))

    @classmethod
    def _from_smc(
        cls, measure: Measure, smc: TemperedSMC, minimum: LossMinimum, seed: int
    ) -> RegularizationProblem:
        min_loss = minimum.loss if np.isfinite(minimum.loss) else smc.estimator.loss.min()
        return cls(
            measure,
            smc,
            minimum,
            RiskDistribution.from_estimator(smc.estimator, measure.lam, min_loss, minimum.exponent),
            seed,
        )

    @property
    def bounded(self) -> bool:
        """Whether the risk is bounded below."""
        return bool(np.isfinite(self.minimum.loss))

    def _fork_smc(self) -> TemperedSMC:
        return self.smc.fork(np.random.default_rng([self.seed, len(self.smc.stages)]))

    def extend_to(self, lam: float) -> RegularizationProblem:
        """Return a problem whose stages cover the Gibbs measure at `lam`."""
        alpha = 2 * self.measure.lam / lam
        if self.smc.exact or self.smc.stages[-1].alpha >= alpha:
            return self
        if self.bounded:
            decades = np.ceil(np.log10(alpha / self.smc.stages[-1].alpha))
            return self.extend_by(10**decades) if self.distribution.cut else self
        smc = self._fork_smc()
        cover_powers(smc, [0.0, alpha / 2])
        return self._from_smc(self.measure, smc, self.minimum, self.seed)

    def extend_by(self, factor: float) -> RegularizationProblem:
        """Anneal until the power has grown by `factor`, or as far as precision allows."""
        if factor not in self._deeper:
            smc = self._fork_smc()
            with limit_blas_threads():
                minimum = anneal_to_minimum(smc, self.minimum, factor * smc.stages[-1].alpha)
                has_grown = len(smc.stages) > len(self.smc.stages)
                deeper = has_grown and self._from_smc(self.measure, smc, minimum, self.seed)
                self._deeper[factor] = deeper or self
        return self._deeper[factor]

    def compute_log_excess(self, loss: np.ndarray) -> np.ndarray:
        """Return log ℓ for values of Σ w·ℓ."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(np.maximum(loss * self.measure.lam - self.distribution.min_risk, 0))
