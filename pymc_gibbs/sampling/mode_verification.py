"""Verifying that tempered SMC gave each mode its correct weight."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_gibbs.density.verification import verify_density
from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.modes import Mode, ModeSearch, are_relabellings
from pymc_gibbs.numerics.tempering import Stage
from pymc_gibbs.sampling.modes import describe_point, find_missed_modes, search_modes, warn_of_modes
from pymc_gibbs.sampling.tempered_smc import TemperedSMC

# In nats: the discrepancy that triggers a restart, and the one that is an error after it.
RESTART_DISCREPANCY = 0.15
MAX_DISCREPANCY = 1.0
MAX_RESTARTS = 3
# The largest ratio of a mode's mass to its fraction of the draws, beyond the error of either.
MAX_MASS_RATIO = 2.0


def verify_modes(
    smc: TemperedSMC, run_annealing: Callable[[], None] | None = None, *, search: bool = True
) -> bool:
    """Check that the particles missed no mode. Otherwise anneal again, with moves between modes.

    Particles can stay in one mode after another has taken over, as under a conflict between
    prior and data. Bridge sampling then contradicts the steps between the stages, or the
    optimizer finds a mode that has no particles. Return whether the stages were replaced.
    """
    first, top = smc.stages[0], max(smc.stages, key=lambda stage: abs(stage.alpha))
    verify_density(smc.density, top.points)
    if not top.alpha or smc.density.geometry.discrete.all():
        return False
    _check_rounding(smc, top)
    modes = find_missed_modes(smc.density, top.points, smc.rng, top.alpha) if search else []
    if (
        not modes
        and smc.estimator.discrepancy < RESTART_DISCREPANCY
        and not _is_mode_misweighted(smc, top)
    ):
        return False

    ends = {min(stage.alpha for stage in smc.stages), max(stage.alpha for stage in smc.stages)}
    kernel, branches = smc.kernel, [smc.kernel.fit_branch(smc.stages)]
    lowest = min((stage.alpha for stage in smc.stages if stage.alpha * top.alpha > 0), key=abs)
    # The top stage may span two modes, so the sampled one is resampled from its highest point.
    highest, continuous = top.points[np.argmax(top.logp)], smc.density.geometry.continuous_mask
    gaussian = Gaussian.from_draws(top.points[:, continuous]).with_mean(highest[continuous], 0.01)
    missed, modes = modes, [Mode(highest, gaussian, 0.0), *modes]
    for _ in range(MAX_RESTARTS):
        for mode in modes:
            seed = kernel.sample_mode(mode, top.alpha)
            branch = kernel.fit_branch([seed, *kernel.anneal(seed, lowest / 2)])
            # Particles can leave a mode at once, so its own Gaussian is kept as well.
            branches += [branch, {top.alpha: mode.gaussian}] if mode in missed else [branch]
        smc.kernel = replace(kernel, branches=branches)
        smc.clear_stages()
        if run_annealing is not None:
            run_annealing()
        else:
            first = smc.start_at(first.alpha, smc.draws)
            for end in ends:
                list(smc.anneal(first, end, smc.draws))
        top = max(smc.stages, key=lambda stage: abs(stage.alpha))
        missed = modes = (
            find_missed_modes(smc.density, top.points, smc.rng, top.alpha) if search else []
        )
        if not modes:
            break
    else:
        _reject_missed_modes(smc, top, modes)
    if smc.estimator.discrepancy > MAX_DISCREPANCY:
        raise ConvergenceError(
            f"Two estimates of the log partition differ by {smc.estimator.discrepancy:.2g}, "
            "so the particles do not mix. Raise draws, reparametrize the model, or check that "
            "the prior does not contradict the data."
        )
    return True


def _reject_missed_modes(smc: TemperedSMC, top: Stage, modes: list[Mode]) -> None:
    """Raise, or only warn if the `modes` relabel one that the particles occupy."""
    density = smc.density
    _, maxima = search_modes(density, top.points, smc.rng, top.alpha)
    if not are_relabellings(density.evaluate(maxima, top.alpha, gradient=False).safe_logp):
        raise ConvergenceError(
            f"The particles cannot reach the mode at {describe_point(density, modes[0].point)}, so "
            "its weight is unknown. Raise draws, or give the variables tighter priors."
        )
    warn_of_modes(density, modes)


def _is_mode_misweighted(smc: TemperedSMC, top: Stage) -> bool:
    """Return whether the fraction of draws in the highest mode contradicts that mode's mass.

    Without a gradient, particles find a narrow mode in a plateau only by chance.
    """
    if not smc.kernel.has_discontinuities:
        return False
    log_partition = smc.estimator.compute_statistics(top.alpha)["log_partition"][0]
    if (of_reference := smc.anchors.get(0.0, [0.0])) is None:
        return True
    density = smc.density
    search = ModeSearch(density.evaluate, top.alpha, density.geometry, top.points, True, smc.rng)
    highest = top.points[np.argmax(top.logp)]
    log_mass, draw_fraction = search.estimate_mode_mass(highest, search.fit_gaussian(highest)[0])
    mass_fraction, noise = (
        np.exp(min(log_mass - log_partition - of_reference[0], 1)),
        4 / len(top.points),
    )
    return bool(
        abs(np.log((mass_fraction + noise) / (draw_fraction + noise))) > np.log(MAX_MASS_RATIO)
    )


def _check_rounding(smc: TemperedSMC, top: Stage) -> None:
    """Reject a result that rests on values too close to a bound to be told from it."""
    space = smc.density.space
    for name in smc.rounded_names:
        if (np.abs(top.points[:, space.slices[name]]) > 25).any(axis=1).mean() > 0.01:
            raise ConvergenceError(
                f"The prior of {name!r} has much of its mass within rounding error of a bound, "
                "and the loss does not exclude it. Use a less extreme prior."
            )
