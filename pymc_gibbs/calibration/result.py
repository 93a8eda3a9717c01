"""The result of a calibration."""

from dataclasses import dataclass

import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gibbs.calibration.report import remarks
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.results import CloudpickleMixin, PrintableResult
from pymc_gibbs.sampling.draws import split_elements


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(PrintableResult, CloudpickleMixin):
    """What `calibrate` returns.

    Attributes
    ----------
    idata : xarray.DataTree
        The calibrated draws of every variable and Deterministic, except a Deterministic of over
        256 MB that `var_names` leaves out.
    summary : pandas.DataFrame
        The interval and its diagnostics, by parameter. The manual's page on calibration defines
        the columns.
    model : pm.Model or None
        The model whose posterior `idata` holds. With latent effects for each unit there is none.
    lam : float
        Its λ.
    alpha : float
        The power of the original model that it has, or that the sandwich reshaped.
    units : str
        What was taken to be independent.
    cautions : list of str
        Why some intervals may not hold their level. They are also raised as a warning.
    coverage : xarray.Dataset or None
        The bootstrap coverage of each parameter, at `alpha` and at the other powers tried.
    held_out : xarray.DataArray or None
        For ``method="loo"``, the mean held-out loss at each power tried.
    method : str
    ci_prob : float
    resamples : int
    """

    idata: xr.DataTree
    summary: pd.DataFrame
    model: pm.Model | None
    lam: float
    alpha: float
    units: str
    cautions: list[str]
    coverage: xr.Dataset | None
    held_out: xr.DataArray | None
    method: str
    ci_prob: float
    resamples: int

    def table(self) -> pd.DataFrame:
        """Return the coverage with a row for each parameter and a column for each power."""
        if self.coverage is None:
            raise GibbsError("The sandwich resamples nothing, so it has no coverage. See .summary.")
        rows = split_elements(self.coverage, "alpha")
        return pd.DataFrame(rows, index=self.coverage.indexes["alpha"]).T

    def _get_sections(self) -> list[str | pd.DataFrame]:
        heading = (
            f"Calibrated by {self.method}: λ = {self.lam:.4g}, the power α = {self.alpha:.4g}. "
            f"Independent units: {self.units}. {100 * self.ci_prob:g}% intervals:"
        )
        return [heading, self.summary, *self.cautions, *remarks(self.summary, self.method)]
