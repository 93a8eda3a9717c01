"""The result of a sampler, before its draws are labelled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pymc_gibbs.numerics.independence import IndependenceRun
from pymc_gibbs.numerics.modes import Mode


@dataclass(frozen=True, eq=False)
class Chains:
    """Draws of shape (chains, draws, size), the sampler's statistics, and the modes it missed.

    `maxima` holds all the separate modes that were found, if the sampler searched for them.
    `is_checked` marks the coordinates whose convergence implies that of the others, if not all do.
    """

    points: np.ndarray
    statistics: xr.Dataset
    method: str
    missed: Sequence[Mode] = ()
    maxima: np.ndarray | None = None
    is_checked: np.ndarray | None = None

    @classmethod
    def from_points(cls, points: np.ndarray, method: str, **statistics: np.ndarray) -> Chains:
        """Label the statistics, each of which has a value for every draw."""
        shape, dims = points.shape[:2], ("chain", "draw")
        variables = {name: (dims, values.reshape(shape)) for name, values in statistics.items()}
        return cls(points, xr.Dataset(variables, dict(zip(dims, map(np.arange, shape)))), method)

    @classmethod
    def from_independence_run(cls, run: IndependenceRun, method: str) -> Chains:
        """Label a run. It has no trajectory that could diverge."""
        diverging = np.zeros(run.logp.shape, bool)
        return cls.from_points(
            run.points, method, lp=run.logp, acceptance_rate=run.acceptance, diverging=diverging
        )

    @property
    def flat(self) -> np.ndarray:
        """The draws, chain after chain."""
        return self.points.reshape(-1, self.points.shape[-1])
