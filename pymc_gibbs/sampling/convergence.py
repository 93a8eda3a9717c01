"""Convergence checks, on every element of every variable."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import ConvergenceError, ConvergenceWarning, format_names, warn_caller
from pymc_gibbs.numerics.mixing import compute_rhat_and_ess
from pymc_gibbs.numerics.modes import Mode
from pymc_gibbs.sampling.modes import describe_modes

# The limits of Vehtari et al. (2021).
MAX_RHAT, MIN_ESS_PER_CHAIN = 1.01, 100
# R-hat wanders above 1.01 by chance in one of many parameters. Draws past these are of no use.
UNUSABLE_RHAT, UNUSABLE_ESS_PER_CHAIN = 1.1, 10
# A split R-hat needs two halves with a variance each.
MIN_CHAIN_LENGTH = 8
PASSED = "All checks passed."


def find_convergence_problems(
    density: Density,
    points: np.ndarray,
    max_rhat: float = MAX_RHAT,
    ess_per_chain: float = MIN_ESS_PER_CHAIN,
    is_checked: np.ndarray | None = None,
) -> list[str]:
    """Say what is wrong with points of shape (chains, draws, size), and what to do about it."""
    chains, draws, _ = points.shape
    if draws < MIN_CHAIN_LENGTH:
        return [f"{draws} draws are too few to check. Take more."]
    indices = np.arange(density.size) if is_checked is None else np.flatnonzero(is_checked)
    points = points if is_checked is None else points[..., indices]
    rhat, ess = compute_rhat_and_ess(np.moveaxis(points, -1, 0))
    # A discrete element may rightly keep one value.
    constant = np.ptp(points, axis=(0, 1)) == 0
    rhat = np.where(constant, np.where(density.geometry.discrete[indices], 1, np.inf), rhat)
    ess[constant] = np.inf

    def format_variables(elements: np.ndarray) -> str:
        mask = np.isin(np.arange(density.size), indices[elements])
        return format_names(n for n, span in density.space.slices.items() if mask[span].any())

    problems = []
    if (unmixed := rhat > max_rhat).any():
        problems.append(
            f"The chains disagree on {format_variables(unmixed)} (R-hat up to "
            f"{rhat[unmixed].max():.3g}). Run them longer, or reparametrize."
        )
    if (low_ess := ess < ess_per_chain * min(chains, 4)).any():
        problems.append(
            f"The effective sample size of {format_variables(low_ess)} is as low as "
            f"{ess[low_ess].min():.0f}. Raise draws."
        )
    return problems


def report_convergence(
    idata: xr.DataTree,
    density: Density,
    points: np.ndarray,
    missed: Sequence[Mode] = (),
    is_checked: np.ndarray | None = None,
) -> None:
    """Warn the user of any problem, and keep the text with the draws."""
    problems = describe_modes(density, missed) + find_convergence_problems(
        density, points, is_checked=is_checked
    )
    statistics: Any = idata.children.get("sample_stats", {})
    if count := int(np.sum(statistics.get("diverging", 0))):
        problems.append(f"{count} transitions diverged. Raise target_accept, or reparametrize.")
    idata["posterior"].attrs["convergence"] = " ".join(problems) or PASSED
    if problems:
        warn_caller(" ".join(problems), ConvergenceWarning)


def require_mixing(density: Density, points: np.ndarray, description: str) -> None:
    """Raise if chains of shape (chains, draws, size) are of no use for further computation."""
    if problems := find_convergence_problems(
        density, points, UNUSABLE_RHAT, UNUSABLE_ESS_PER_CHAIN
    ):
        raise ConvergenceError(
            f"The draws of {description} have not converged. {' '.join(problems)}"
        )
