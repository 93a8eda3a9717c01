"""The Gibbs measure with a given relative entropy from its reference."""

from functools import partial
from itertools import islice

import numpy as np
import pymc as pm
from scipy.optimize import brentq
from scipy.special import logsumexp

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.propriety import find_divergent_direction
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import ConvergenceError, GibbsError, ImproperError
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.validation import validate_number
from pymc_gibbs.numerics.tempering import MAX_STEPS
from pymc_gibbs.rewrites.result import finalize_model
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.mode_verification import verify_modes
from pymc_gibbs.sampling.progress import ProgressCallback, track_computation
from pymc_gibbs.sampling.tempered_smc import SMC_EVALUATIONS, TemperedSMC


@guard_evaluation
def constrain(
    model: Model,
    kl: float,
    *,
    maximize: bool = False,
    draws: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pm.Model:
    r"""Find the measure with the minimum risk among those within a budget of D(P‖Q).

    .. math:: \min_P E_P[L] \quad \text{subject to} \quad D(P \| Q) \le \mathtt{kl}

    It is the Gibbs measure whose D(P‖Q) equals the budget (Corollaries 3, 5 and 10 of RR-9613).

    Parameters
    ----------
    model : pm.Model or bambi.Model
        Gives the reference and the risk. Its λ is ignored, including the sign.
    kl : float
        The budget, in nats. It can be negative only against an improper reference.
    maximize : bool, default False
        Maximize the risk instead, which requires a negative λ.
    draws : int, optional
        The number of draws in each run. The default decreases with the model's size.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    pm.Model
        The model at the λ that was found, which ``pg.describe`` shows.

    Raises
    ------
    GibbsError
        If no λ meets the budget. The message gives the largest budget that can be met.

    See Also
    --------
    temperature_path : The risk and D(P‖Q) over a range of powers.
    renormalize : Set the power directly.
    calibrate : Choose the power for frequentist coverage.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> nearby = pg.constrain(model, 0.5, random_seed=1, progressbar=False)
    >>> pg.describe(nearby).lam > pg.describe(model).lam
    True
    """
    budget = validate_number(kl, "kl")
    measure = read_measure(model)
    if not any(weights.any() for weights in measure.weights.values()):
        raise GibbsError("The model has no weighted loss to constrain. Add one with pg.Loss.")
    # Under these weights, a positive power lowers the risk, or raises it if `maximize`.
    measure = measure.scale_weights(
        (-1.0 if measure.lam < 0 else 1.0) * (-1.0 if maximize else 1.0)
    )
    smc = TemperedSMC(Density(measure, SMC_EVALUATIONS), make_generator(random_seed), draws)
    if draws is None:
        smc.draws *= 2  # A small budget is a small difference between two estimates.
    if smc.proper and budget <= 0:
        if budget < 0:
            raise GibbsError(
                f"kl is {budget:g}, but D(P‖Q) is never negative for a proper reference."
            )
        return finalize_model(measure.scale_weights(0.0), check=False)
    with track_computation("Tempering", progressbar and not smc.exact) as report:
        low, high = (
            _bracket_exactly(smc, budget)
            if smc.exact
            else _bracket_by_annealing(smc, budget, report)
        )
        alpha = brentq(
            lambda power: _compute_kl(smc, power) - budget, low, high, xtol=1e-300, rtol=1e-12
        )
    return finalize_model(measure.scale_weights(alpha), check=False)


def _compute_kl(smc: TemperedSMC, alpha: float) -> float:
    return float(smc.estimator.compute_statistics(alpha)["kl"][0])


def _make_unreachable_error(budget: float, largest: float, reason: str) -> GibbsError:
    return GibbsError(
        f"No λ meets the budget kl = {budget:g}: {reason}. The largest reachable budget is "
        f"{largest:.6g}. Ask for less."
    )


def _check_plateau(smc: TemperedSMC, budget: float) -> None:
    """Raise if `budget` is at least the KL of the reference restricted to the minimizers."""
    estimator = smc.estimator
    total = logsumexp(estimator.log_mass) if smc.proper else 0.0
    best = np.isclose(estimator.loss, estimator.loss.min(), rtol=1e-13, atol=0)
    largest = total - logsumexp(estimator.log_mass[best])
    if budget >= largest * (1 - 1e-12):
        raise _make_unreachable_error(
            budget, largest, "all the mass is on the best risk before it is spent"
        )


def _check_finite_loss(smc: TemperedSMC, budget: float) -> None:
    estimator = smc.estimator
    min_kl = logsumexp(estimator.log_mass) - logsumexp(
        estimator.log_mass[np.isfinite(estimator.loss)]
    )
    if smc.proper and budget <= min_kl:
        raise GibbsError(
            f"No λ meets the budget kl = {budget:g}: avoiding the infinite losses already costs "
            f"{min_kl:.6g}. Ask for more."
        )


def _bracket_exactly(smc: TemperedSMC, budget: float) -> tuple[float, float]:
    smc.check_power(1.0)
    _check_plateau(smc, budget)
    _check_finite_loss(smc, budget)
    high = 1.0
    while _compute_kl(smc, high) < budget:
        high *= 4
    return 0.0, high


def _bracket_by_annealing(
    smc: TemperedSMC, budget: float, report: ProgressCallback
) -> tuple[float, float]:
    """Add stages until the budget lies between two of them."""
    if not smc.proper:
        smc.check_power(1.0)
    smc.start_at(0.0 if smc.proper else 1.0, smc.draws)
    verified = False
    _check_finite_loss(smc, budget)
    for _ in range(MAX_STEPS):
        low, high = min(r.alpha for r in smc.stages), max(r.alpha for r in smc.stages)
        min_kl, max_kl = _compute_kl(smc, low), _compute_kl(smc, high)
        if min_kl <= budget <= max_kl:
            if verified or not verify_modes(smc):
                return low, high
            verified = True
            continue
        report(max_kl / budget if 0 < max_kl < budget else 0)
        stage = next(r for r in smc.stages if r.alpha == (low if budget < min_kl else high))
        # Far from the budget, take several annealing steps between evaluations of the KL.
        gap = min(abs(budget - min_kl), abs(budget - max_kl)) / np.sqrt(2 * smc.density.size)
        goal = stage.alpha / 10 if budget < min_kl else np.inf
        steps = smc.anneal(
            stage, goal, smc.draws, allowed=partial(_limit_to_proper_power, smc, budget)
        )
        if not list(islice(steps, int(np.clip(gap, 1, 8)))):
            _check_plateau(smc, budget)
            return _bracket_exactly(smc, budget)
        if len(smc.stages) > MAX_STEPS:
            break
    raise ConvergenceError(
        f"The budget kl = {budget:g} was not reached in {MAX_STEPS} tempering steps. The largest "
        f"reachable budget is {max_kl:.6g}. Ask for less."
    )


def _limit_to_proper_power(smc: TemperedSMC, budget: float, reached: float, alpha: float) -> float:
    """Shorten a step that would exceed the power at which the measure becomes improper."""
    for _ in range(10):
        if find_divergent_direction(smc.density, alpha) is None:
            return alpha
        alpha = (reached + alpha) / 2
    error = _make_unreachable_error(
        budget, _compute_kl(smc, reached), "beyond it the measure is improper"
    )
    raise ImproperError(str(error))
