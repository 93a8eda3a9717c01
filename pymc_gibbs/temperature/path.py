"""The Gibbs measures of one model over a range of temperatures."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.validation import validate_number
from pymc_gibbs.numerics.replicates import to_estimate
from pymc_gibbs.numerics.threads import limit_blas_threads
from pymc_gibbs.results import CloudpickleMixin, PrintableResult
from pymc_gibbs.sampling.draws import Seed, count_total_draws, make_generator
from pymc_gibbs.sampling.posterior import build_datatree, draw_posterior
from pymc_gibbs.sampling.power_range import cover_powers
from pymc_gibbs.sampling.progress import track_computation
from pymc_gibbs.sampling.smc_draws import draw_chains
from pymc_gibbs.sampling.tempered_smc import SMC_EVALUATIONS, TemperedSMC
from pymc_gibbs.temperature.marginal_powers import MarginalPowers

MAX_POWERS = 10_000
# Above this Pareto k, an importance-weighted mean is unreliable (Vehtari et al., 2024).
MAX_PARETO_K = 0.7


@dataclass(frozen=True, eq=False, repr=False)
class TemperaturePath(CloudpickleMixin, PrintableResult):
    """The result of `temperature_path`.

    Attributes
    ----------
    summary : xarray.Dataset
        Over ``alpha``: ``lam``, ``log_partition``, ``risk``, ``risk_variance``, ``kl`` and
        ``objective``, which is ``risk + lam * kl``. Each has its standard error in ``*_se``,
        which is infinite where the risk has too heavy a tail to be averaged.
    """

    summary: xr.Dataset
    _smc: TemperedSMC = field(repr=False)
    _seed: int = field(repr=False)
    _is_marginalized: bool = field(repr=False)

    def draws(
        self, alpha: float, *, draws: int = 1000, chains: int = 4, random_seed: Seed = None
    ) -> xr.DataTree:
        """Draw from the measure at any power within the range of the path.

        Parameters
        ----------
        alpha : float
        draws, chains : int
            The shape of the sample.
        random_seed : int or Generator, optional
            By default, derived from the seed of `temperature_path`.

        Returns
        -------
        xarray.DataTree
        """
        alpha = validate_number(alpha, "alpha")
        low, high = self.summary["alpha"].min().item(), self.summary["alpha"].max().item()
        if not low - 1e-9 * abs(low) <= alpha <= high + 1e-9 * abs(high):
            raise GibbsError(
                f"alpha = {alpha:g} lies outside the path, which runs from {low:g} to {high:g}. "
                "Make a path that includes it."
            )
        count_total_draws(draws, chains)
        rng = make_generator(self._seed if random_seed is None else random_seed)
        density = self._smc.density
        if self._is_marginalized:
            density = density.with_weights(alpha * density.weights)
            return build_datatree(density, draw_posterior(density, rng, draws=draws, chains=chains))
        with limit_blas_threads():
            return build_datatree(density, draw_chains(self._smc, alpha, rng, draws, chains))

    def _get_sections(self) -> list[str | pd.DataFrame]:
        shown = ["lam", "log_partition", "risk", "risk_variance", "kl"]
        return ["Temperature path", self.summary[shown].to_dataframe()]


@guard_evaluation
def temperature_path(
    model: Model,
    alphas: Any,
    *,
    draws: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> TemperaturePath:
    r"""Estimate a model's Gibbs measures over a range of powers of its loss, by tempered SMC.

    .. math:: dP_\alpha = \exp\Big(-\alpha \sum_i w_i\, \ell_i(\theta) - K(\alpha)\Big)\, dQ(\theta)

    At the power α, the Gibbs measure minimizes ``risk + (λ/α) * kl`` (Corollaries 2, 4 and 9 of
    RR-9613), or maximizes it if λ/α is negative. The model is compiled once for all powers.

    Parameters
    ----------
    model : pm.Model or bambi.Model
    alphas : array of float
        The powers to report. They may be zero or negative, where those measures exist.
    draws : int, optional
        The number of draws in each run. The default decreases with the model's size.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    TemperaturePath

    See Also
    --------
    plot_path : Plot the result.
    log_partition : K at the power 1 only.
    constrain : Find the power with a given D(P‖Q).

    References
    ----------
    Shirts and Chodera (2008), Statistically optimal analysis of samples from multiple equilibrium
    states, Journal of Chemical Physics 129(12).

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> path = pg.temperature_path(model, [0.1, 1], random_seed=1, progressbar=False)
    >>> round(float(path.draws(1 / 3).posterior["mean"].mean()), 1)
    1.0
    """
    powers = np.array(
        [validate_number(alpha, "Each of alphas") for alpha in _validate_powers(alphas)]
    )
    measure, rng = read_measure(model), make_generator(random_seed)
    smc = TemperedSMC(Density(measure, SMC_EVALUATIONS), rng, draws)
    with track_computation("Tempering", progressbar and not smc.exact) as report:
        marginal, known = MarginalPowers.from_smc(smc), {}
        for index, alpha in enumerate(powers if marginal else ()):
            smc.check_power(alpha)
            if marginal and (statistics := marginal.compute_statistics(alpha)):
                known[alpha] = statistics
            report((index + 1) / len(powers))
        if remaining := [alpha for alpha in powers if alpha not in known]:
            cover_powers(smc, remaining, report)
        rows = [_summarize_power(smc, alpha, measure.lam, known.get(alpha)) for alpha in powers]
    columns = {name: ("alpha", [row[name] for row in rows]) for name in rows[0]}
    return TemperaturePath(
        xr.Dataset(columns, {"alpha": powers}), smc, int(rng.integers(2**62)), bool(known)
    )


def _validate_powers(alphas: Any) -> np.ndarray:
    powers = np.atleast_1d(np.asarray(alphas))
    if powers.ndim != 1 or not 0 < len(powers) <= MAX_POWERS:
        raise GibbsError(
            f"alphas must list 1 to {MAX_POWERS:,} powers, but has shape {powers.shape}."
        )
    return pd.unique(powers)


def _summarize_power(
    smc: TemperedSMC, alpha: float, lam: float, known: dict[str, np.ndarray] | None
) -> dict[str, float]:
    statistics = known or smc.estimator.compute_statistics(alpha)
    scale = 1.0 if np.isnan(lam) else lam  # The risk is Σwℓ/Σw, or Σwℓ under mixed signs.
    risk = scale * statistics["mean"]
    replicated = {
        "lam": np.array([lam / alpha if alpha else lam * np.inf]),
        "log_partition": statistics["log_partition"],
        "risk": risk,
        "risk_variance": scale**2 * statistics["variance"],
        "kl": statistics["kl"],
        "objective": -scale / alpha * statistics["log_partition"] if alpha else risk,
    }
    row: dict[str, float] = {}
    for name, values in replicated.items():
        estimate = to_estimate(values)
        row |= {name: estimate.value, f"{name}_se": estimate.se}
    # Only near the reference can the loss have a tail so heavy that its mean is unreliable.
    near = not (known or smc.exact) and abs(alpha) < min(
        (abs(a) for a in smc.estimator.log_normalizers if a), default=np.inf
    )
    shape = smc.estimator.estimate_pareto_k(alpha) if near else 0.0
    for name, moment in (("risk", 1), ("risk_variance", 2)):
        if moment * shape > MAX_PARETO_K:
            row[f"{name}_se"] = np.inf
    return row
