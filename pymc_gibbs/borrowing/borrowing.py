"""Borrowing from historical data, with a power that is inferred from the data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gibbs.borrowing import power_draws
from pymc_gibbs.borrowing.power_distribution import GRID, POWER, LogPartition, PowerPrior
from pymc_gibbs.borrowing.studies import Studies, count_rows
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import GibbsError, ImproperError, format_names
from pymc_gibbs.measure.reading import Model
from pymc_gibbs.measure.validation import to_names, validate_number, validate_probability
from pymc_gibbs.numerics.replicates import to_estimate
from pymc_gibbs.results import CloudpickleMixin, Estimate, PrintableResult
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.convergence import report_convergence
from pymc_gibbs.sampling.draws import Seed, count_total_draws, make_data_groups, make_generator
from pymc_gibbs.sampling.posterior import build_datatree
from pymc_gibbs.sampling.power_range import cover_powers
from pymc_gibbs.sampling.progress import track_computation
from pymc_gibbs.sampling.smc_draws import draw_chains
from pymc_gibbs.sampling.tempered_smc import SMC_EVALUATIONS, TemperedSMC

# With this many draws in a stage, a 2.5% quantile has an error of 0.04 standard deviations.
MIN_STAGE_DRAWS = 4096
# With this fraction of them, the error of K is small relative to that of the power's draws.
PRIOR_DRAW_FRACTION = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class Borrowing(CloudpickleMixin, PrintableResult):
    """The result of `borrow`.

    Attributes
    ----------
    idata : xarray.DataTree
        The joint posterior of the parameters and of ``power``.
    power : Estimate
        The posterior mean of the power.
    rows_borrowed : float
        That mean, times the number of historical rows. NaN if a historical loss is already summed.
    summary : xarray.Dataset
        Over a fine grid of ``power``: the ``prior`` and ``posterior`` mass at each point, and
        ``log_partition``, the K that normalizes the power prior.
    """

    idata: xr.DataTree
    power: Estimate
    rows_borrowed: float
    summary: xr.Dataset
    _studies: Studies
    _prior: PowerPrior
    _partition: LogPartition
    _smc: TemperedSMC
    _seed: int

    @cached_property
    def model(self) -> pm.Model:
        """The current model with the normalized power prior as its prior. `idata` are its draws."""
        return self._studies.build_model(
            self._prior.density.measure.parameters[POWER], self._partition
        )

    def at(
        self, power: float, *, draws: int = 1000, chains: int = 4, random_seed: Seed = None
    ) -> xr.DataTree:
        """Draw from the posterior at a fixed power.

        Parameters
        ----------
        power : float
            From 0, which ignores the historical data, to 1, which pools them.
        draws, chains : int
            The shape of the sample.
        random_seed : int or Generator, optional
            By default, derived from the seed of `borrow`.

        Returns
        -------
        xarray.DataTree
        """
        power = validate_number(power, "power")
        if not 0 <= power <= 1:
            raise GibbsError(f"power must lie between 0 and 1, but is {power:g}.")
        rng = make_generator(self._seed if random_seed is None else random_seed)
        with track_computation("Sampling", False):
            return _build_borrowing_datatree(
                self._studies, self._smc, draw_chains(self._smc, power, rng, draws, chains)
            )

    def intervals(self, var_name: str, ci_prob: float = 0.95) -> pd.DataFrame:
        """Compute one parameter's median and interval at the fixed powers from 0 to 1.

        Parameters
        ----------
        var_name : str
            A scalar variable or Deterministic, or one element, such as ``"beta[age]"``.
        ci_prob : float, default 0.95

        Returns
        -------
        pandas.DataFrame
            By power: the ``median``, and the equal-tailed interval from ``lower`` to ``upper``.

        See Also
        --------
        Borrowing.tipping_point : The power at which the interval crosses a threshold.
        """
        tail = (1 - validate_probability(ci_prob, "ci_prob")) / 2
        return power_draws.compute_quantiles(
            self._smc.estimator, self._get_element(var_name), median=0.5, lower=tail, upper=1 - tail
        )

    def tipping_point(
        self, var_name: str, threshold: float = 0, ci_prob: float = 0.95
    ) -> float | None:
        """Find the smallest fixed power at which the conclusion differs from that at the power 0.

        The conclusion is whether the equal-tailed interval lies above `threshold`, lies below it,
        or includes it.

        Parameters
        ----------
        var_name : str
            A scalar variable or Deterministic, or one element, such as ``"beta[age]"``.
        threshold : float, default 0
        ci_prob : float, default 0.95

        Returns
        -------
        float or None
            None if the conclusion is the same at every power.

        See Also
        --------
        Borrowing.intervals : The interval at each power.
        """
        tail = (1 - validate_probability(ci_prob, "ci_prob")) / 2
        excess = self._get_element(var_name) - validate_number(threshold, "threshold")
        return power_draws.find_tipping_point(self._smc.estimator, excess, tail)

    def _get_element(self, var_name: Any) -> np.ndarray:
        """Return the value of one scalar at every point of the estimator."""
        density, name = self._smc.density, ", ".join(to_names(var_name))
        known = [*density.measure.parameters, *density.measure.deterministics]
        variables = [
            variable for variable in known if name == variable or name.startswith(f"{variable}[")
        ]
        elements = power_draws.compute_elements(density, self._smc.estimator.points, variables)
        if name not in elements:
            raise GibbsError(
                f"var_name is {name!r}, which is not one number of the model. Choose among "
                f"{format_names(elements or known)}."
            )
        return elements[name]

    def _get_sections(self) -> list[str | pd.DataFrame]:
        low, high = self.idata["posterior"][POWER].quantile([0.025, 0.975]).values
        rows = self.rows_borrowed / self.power.value
        return [
            f"Normalized power prior on {format_names(self._studies.historical)}, from the current "
            "model's priors",
            f"Power: mean {self.power.value:.3g} (Monte Carlo error {self.power.se:.1g}), "
            f"95% interval {low:.2g} to {high:.3g}",
            *[f"Rows borrowed: {self.rows_borrowed:.3g} of {rows:,.0f}"] * bool(rows > 0),
        ]


@guard_evaluation
def borrow(
    current: Model,
    historical: Any,
    *,
    power: Any = None,
    local: Any = (),
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Borrowing:
    r"""Borrow from historical data to the extent that they agree with the current data.

    The historical likelihood, or loss, is raised to a power a, which has the prior p(a). This
    is the normalized power prior, where K(a) makes the prior of θ integrate to one at each power:

    .. math:: p(\theta, a) = p(a) \exp\big(-a\, \ell_0(\theta) - K(a)\big)\, q(\theta)

    Parameters
    ----------
    current : pm.Model or bambi.Model
        Its priors are the initial prior q. They replace those of the historical models.
    historical : pm.Model or bambi.Model, or a list or dict of them
        Variables are matched by name. Several studies share one power. A study's terms and local
        variables are labelled ``historical::name``, ``historical_0::name`` in a list, or by its key
        in a dict.
    power : distribution, optional
        A ``.dist()`` on [0, 1]. By default, uniform.
    local : str or sequence of str
        Free variables that are separate in each study, and therefore not borrowed.
    draws, chains : int
        The shape of the sample.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    Borrowing

    Raises
    ------
    ImproperError
        If a variable that the historical terms depend on has an improper prior.

    See Also
    --------
    plot_borrowing : Plot the result.
    combine : Combine studies at fixed powers.

    References
    ----------
    Duan, Ye and Smith (2006), Evaluating water quality using power priors to incorporate
    historical information, Environmetrics 17(1).

    Examples
    --------
    >>> def trial(events, patients):
    ...     with pm.Model() as model:
    ...         pm.Bernoulli("y", pm.Beta("rate", 1, 1), observed=np.arange(patients) < events)
    ...     return model
    >>> result = pg.borrow(trial(20, 100), trial(150, 300), random_seed=1, progressbar=False)
    >>> round(result.power.value, 2), round(result.rows_borrowed)
    (0.03, 9)
    """
    count, rng = count_total_draws(draws, chains), make_generator(random_seed)
    prior, studies = (
        PowerPrior.from_dist(power),
        Studies.from_models(current, historical, to_names(local)),
    )
    stage_draws = max(count, MIN_STAGE_DRAWS)
    with track_computation("Borrowing", progressbar) as report:
        before = TemperedSMC(
            Density(studies.build_prior_measure(), SMC_EVALUATIONS),
            rng,
            int(PRIOR_DRAW_FRACTION * stage_draws),
        )
        if not before.proper:
            raise ImproperError(
                f"The prior of {format_names(before.density.measure.parameters)} is improper, so "
                "the power prior cannot be normalized near a power of zero. Give proper priors to "
                "the variables that the historical data bear on."
            )
        after = TemperedSMC(
            Density(studies.build_posterior_measure(), SMC_EVALUATIONS), rng, stage_draws
        )
        if not after.proper:
            raise ImproperError(
                "The current model's own posterior is improper. Give its variables proper priors."
            )
        cover_powers(before, [0.0, 1.0], lambda done: report(done / 2))
        cover_powers(after, [0.0, 1.0], lambda done: report((1 + done) / 2))
        partition = LogPartition.from_estimator(before.estimator)
        log_partitions = partition(prior.powers)
        mass = prior.compute_posterior(
            LogPartition.from_estimator(after.estimator)(prior.powers) - log_partitions
        )
        chosen, odds = power_draws.draw_joint(after.estimator, prior.powers, mass[:, 0], count, rng)
        odds = np.interp(odds, np.arange(len(GRID)), GRID)[:, None]

    estimator, powers = after.estimator, prior.density.space.constrain(odds)[POWER]
    logp = after.density.compute_log_reference(
        estimator.points[chosen]
    ) + prior.density.compute_log_reference(odds)
    logp = logp[:, 0] - powers * estimator.loss[chosen] - partition(powers)[:, 0]
    run = Chains.from_points(
        estimator.points[chosen].reshape(chains, draws, -1), "tempering", lp=logp
    )
    idata = _build_borrowing_datatree(studies, after, run)
    idata["posterior"][POWER] = xr.Variable(("chain", "draw"), powers.reshape(chains, draws))
    report_convergence(idata, after.density, run.points)
    mean = to_estimate(prior.powers @ mass)
    columns = {
        "prior": prior.compute_posterior(np.zeros(1))[:, 0],
        "posterior": mass[:, 0],
        "log_partition": log_partitions[:, 0],
    }
    summary = (
        pd.DataFrame(columns)
        .groupby(prior.powers)
        .agg({"prior": "sum", "posterior": "sum", "log_partition": "first"})
    )
    rows = mean.value * count_rows(before.density)
    return Borrowing(
        idata,
        mean,
        rows,
        summary.rename_axis(POWER).to_xarray(),
        studies,
        prior,
        partition,
        after,
        int(rng.integers(2**62)),
    )


def _build_borrowing_datatree(studies: Studies, smc: TemperedSMC, run: Chains) -> xr.DataTree:
    """Label draws, and add the current data, which the SMC density has only in its reference."""
    idata = build_datatree(smc.density, run)
    return idata.assign({k: xr.DataTree(v) for k, v in make_data_groups(studies.measure).items()})
