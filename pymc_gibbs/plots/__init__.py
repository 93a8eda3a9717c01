"""Plots of result objects. Each function returns an ArviZ PlotCollection."""

from pymc_gibbs.plots.borrowing import plot_borrowing
from pymc_gibbs.plots.calibration import plot_calibration
from pymc_gibbs.plots.certificate import plot_certificate
from pymc_gibbs.plots.divergences import plot_divergences
from pymc_gibbs.plots.equivalence import plot_equivalence
from pymc_gibbs.plots.fit import plot_fit
from pymc_gibbs.plots.temperature import plot_path

__all__ = [
    "plot_borrowing",
    "plot_calibration",
    "plot_certificate",
    "plot_divergences",
    "plot_equivalence",
    "plot_fit",
    "plot_path",
]
