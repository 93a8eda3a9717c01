"""The result of a round, which guards its model until the distortion is small enough."""

from dataclasses import dataclass

import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files.request import Request
from pymc_gibbs.results import CloudpickleMixin, Estimate, PrintableResult

# The sites at fault are the smallest set that accounts for this fraction of the distortion.
FAULT_FRACTION = 0.8


class DistortionError(GibbsError):
    """The aggregate may be too far from the pooled measure. ``aggregate`` is that result."""

    def __init__(self, text: str, aggregate: Aggregate | None = None) -> None:
        super().__init__(text)
        self.aggregate = aggregate


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate(CloudpickleMixin, PrintableResult):
    """The sites' messages, combined.

    Attributes
    ----------
    distortion : Estimate
        KL(pooled ‖ aggregate) in nats, from the messages alone.
    measured : bool
        Whether the sites measured that where the aggregate lies. Otherwise it is estimated.
    max_distortion : float
    robust : bool
        Whether `model` and `idata` have the widths of a sandwich estimator.
    cautions : list of str
        Which robust intervals may not hold their level, and why.
    round : int
    request : Request
        Pass it to `summarize` as ``around=`` at every site, for another round.
    sites : DataFrame
        Each site's rows, its power and its disagreement, which is about 1 or less for a site that
        differs from the rest by chance alone, and NaN for a masked site of under 20 subjects. For
        summaries, also the distortion that it causes.
    disagreeing : list of str
        The sites whose disagreement is significant, and an outlier. Check their coding.
    moments : Dataset
        The mean and standard deviation of each parameter in the aggregate and, for summaries, at
        each site. They are there to diagnose a round, even one that is not accepted.
    """

    distortion: Estimate
    measured: bool
    max_distortion: float
    robust: bool
    cautions: list[str]
    round: int
    request: Request
    sites: pd.DataFrame
    disagreeing: list[str]
    moments: xr.Dataset
    _rejection_reason: str
    _model: pm.Model
    _idata: xr.DataTree

    @property
    def accepted(self) -> bool:
        """Whether the distortion is known to be within the limit."""
        return not self._rejection_reason

    @property
    def model(self) -> pm.Model:
        """The reference times the pooled loss. It raises if the aggregate is not accepted."""
        self.require_accepted()
        return self._model

    @property
    def idata(self) -> xr.DataTree:
        """Draws of `model`. It raises if the aggregate is not accepted."""
        self.require_accepted()
        return self._idata

    @property
    def at_fault(self) -> list[str]:
        """The smallest set of sites that explains most of an excess distortion, worst first."""
        if "distortion" not in self.sites or self.distortion.value <= self.max_distortion:
            return []
        distortions = self.sites["distortion"].sort_values()[::-1]
        return list(
            distortions.index[
                distortions.cumsum() - distortions <= FAULT_FRACTION * distortions.sum()
            ]
        )

    def require_accepted(self) -> None:
        """Raise a `DistortionError` that says why, if the aggregate is not accepted."""
        if not self.accepted:
            raise DistortionError(self._describe_rejection(), self)

    def _describe_rejection(self) -> str:
        fault = f"The sites at fault are {format_names(self.at_fault)}. " * bool(self.at_fault)
        return (
            f"The aggregate of round {self.round} is not accepted: {self._rejection_reason}. "
            f"{fault}For another round, send .request to every site, and aggregate their "
            "summarize(..., around=request)."
        )

    def _get_sections(self) -> list[str | pd.DataFrame]:
        how = "measured" if self.measured else "estimated"
        lines = [
            f"Aggregate of {len(self.sites)} sites and {self.sites['rows'].sum():,} rows, round "
            f"{self.round}: distortion {self.distortion.value:.2g} ± {self.distortion.se:.2g} "
            f"nats, {how}",
            f"Within the limit of {self.max_distortion:g}."
            if self.accepted
            else self._describe_rejection(),
        ]
        lines += ["The intervals are robust."] * self.robust + self.cautions
        if self.disagreeing:
            lines.append(
                f"The sites {format_names(self.disagreeing)} disagree with the rest. Check that "
                "they code their data as the others do."
            )
        return [*lines, self.sites]
