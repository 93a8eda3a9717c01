"""A hierarchical model's statistics at single powers, with its latent blocks integrated out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_gibbs.density.reference import is_normalized
from pymc_gibbs.density.verification import verify_density
from pymc_gibbs.numerics.replicates import compute_replicated_mean
from pymc_gibbs.sampling.marginalized import MarginalSampler, find_latent_blocks
from pymc_gibbs.sampling.tempered_smc import MAX_ANNEALING_DIMENSIONS, TemperedSMC


@dataclass(frozen=True, eq=False)
class MarginalPowers:
    """An alternative to tempering, whose number of stages grows with the number of effects.

    Attributes
    ----------
    is_proper : bool
        Whether the reference has finite mass, to which the partition is then relative.
    """

    sampler: MarginalSampler
    draws: int
    is_proper: bool

    @classmethod
    def from_smc(cls, smc: TemperedSMC) -> MarginalPowers | None:
        """Return the alternative to `smc`, if its density is large and has latent blocks."""
        is_large = smc.density.size > MAX_ANNEALING_DIMENSIONS and not smc.exact
        blocks = find_latent_blocks(smc.density) if is_large else None
        return (
            cls(MarginalSampler(smc.density, blocks, smc.rng), smc.draws, smc.proper)
            if blocks
            else None
        )

    def _run(self, alpha: float) -> tuple[np.ndarray, np.ndarray] | None:
        """Return joint draws, and the replicated log mass by importance sampling."""
        if (run := self.sampler.run(alpha, self.draws, 1)) is None:
            return None
        verify_density(self.sampler.density, run.points[0])
        largest = run.log_weights.max()
        return run.points[0], largest + np.log(
            compute_replicated_mean(np.exp(run.log_weights - largest))
        )

    @cached_property
    def _reference_log_mass(self) -> np.ndarray | None:
        if not self.is_proper or is_normalized(self.sampler.density.space):
            return np.zeros(1)
        return None if (result := self._run(0.0)) is None else result[1]

    def compute_statistics(self, alpha: float) -> dict[str, np.ndarray] | None:
        """Return what `MBAREstimator.compute_statistics` does, or None if the sampler fails."""
        if not alpha or self._reference_log_mass is None or (result := self._run(alpha)) is None:
            return None
        losses = self.sampler.density.compute_total_loss(result[0])[:, 0]
        partition, centred = result[1] - self._reference_log_mass, losses - losses.mean()
        mean = compute_replicated_mean(losses)
        variance = compute_replicated_mean(centred**2) - (mean - losses.mean()) ** 2
        return {
            "log_partition": partition,
            "mean": mean,
            "variance": variance,
            "kl": -partition - alpha * mean,
        }
