"""Sampling a model, with tuned defaults and checks."""

import time
from typing import Any

import pymc as pm
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.propriety import check_density_is_proper
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.validation import select_names, validate_probability
from pymc_gibbs.sampling.convergence import report_convergence
from pymc_gibbs.sampling.delegation import sample_with_pymc
from pymc_gibbs.sampling.draws import Seed, count_total_draws, make_generator, to_points
from pymc_gibbs.sampling.modes import find_missed_modes
from pymc_gibbs.sampling.posterior import build_datatree, draw_posterior

METHODS = ("auto", "nuts")


@guard_evaluation
def sample(
    model: Model | None = None,
    *,
    draws: int = 1000,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    method: str = "auto",
    target_accept: float | None = None,
    var_names: Any = None,
    random_seed: Seed = None,
    progressbar: Any = True,
    check: bool = True,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from a model by the fastest exact method that suits it, and check the result.

    A posterior that is close to Gaussian is drawn by Metropolis with independent proposals, which
    takes one pass over the data. So are the global variables of a hierarchical model, with each
    group's effects integrated out and then drawn. A loss with no useful gradient is drawn by
    tempering, and anything else by NUTS.
    If NUTS misses a mode or cannot cross between modes, each is sampled and weighed
    separately. ``posterior.attrs["method"]`` records the choice.

    The log density of some draws is compared with PyTensor's. If they differ, the call is repeated
    with PyTensor's compiled function, and ``posterior.attrs["evaluator"]`` is ``"pytensor"``.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        By default, the model in context.
    draws, tune, chains, cores, var_names, random_seed, progressbar
        As in ``pm.sample``, but with 4 chains by default. Only NUTS uses `tune` and `cores`.
    method : {"auto", "nuts"}
        ``"nuts"`` runs NUTS alone, and only warns of a mode that it misses.
    target_accept : float, optional
        As in ``pm.sample``. It selects NUTS.
    check : bool, default True
        Search the measure for infinite mass.
    **kwargs
        Any other argument of ``pm.sample``. With one of those, or with discrete variables,
        ``pm.sample`` does the sampling.

    Returns
    -------
    xarray.DataTree

    Warns
    -----
    ConvergenceWarning
        If R-hat exceeds 1.01, the effective sample size is under 100 for each chain, a transition
        diverged, or the draws miss a mode. The text is kept in ``posterior.attrs["convergence"]``.

    See Also
    --------
    update : Reuse the draws of a related model.
    calibrate : Choose the posterior's width from the data.
    equivalence : Test whether two runs have the same posterior.

    References
    ----------
    Tierney (1994), Markov chains for exploring posterior distributions, Annals of Statistics 22(4).

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> idata = pg.sample(model, random_seed=1, progressbar=False)
    >>> round(float(idata.posterior["mean"].mean()), 1), idata.posterior.attrs["convergence"]
    (1.5, 'All checks passed.')
    """
    model = pm.modelcontext(model)
    measure = read_measure(model, unclassified=True, check=check)
    chains = 4 if chains is None else chains
    count_total_draws(draws, chains)
    known = [*measure.parameters, *measure.deterministics]
    names = select_names(var_names, known, known)
    if method not in METHODS:
        raise GibbsError(f"method must be one of {format_names(METHODS)}, but is {method!r}.")
    options: dict[str, Any] = {"draws": draws, "tune": tune, "chains": chains, "cores": cores}
    if target_accept is not None:
        validate_probability(target_accept, "target_accept")
        options["target_accept"] = target_accept
    diagnose, quiet = kwargs.pop("compute_convergence_checks", True), kwargs.pop("quiet", False)
    only_nuts = (
        method == "nuts" or target_accept is not None or kwargs.get("nuts_sampler") == "nutpie"
    )
    if kwargs.get("nuts_sampler") in (None, "nutpie"):
        kwargs.pop("nuts_sampler", None)
    options["progressbar"] = False if quiet else progressbar

    density, rng = Density(measure), make_generator(random_seed)
    if check:
        check_density_is_proper(density)
    if only_nuts and not density.differentiable:
        raise GibbsError('NUTS needs a gradient, and the model has none. Leave method="auto".')
    if kwargs or density.geometry.discrete.any():
        stored_names = list(dict.fromkeys([*names, *measure.parameters]))
        result, idata = sample_with_pymc(
            model,
            density,
            measure,
            var_names=stored_names,
            random_seed=random_seed,
            quiet=quiet,
            **options,
            **kwargs,
        )
        points, is_checked = to_points(density, idata), None
        missed = (
            find_missed_modes(density, points.reshape(-1, density.size), rng) if diagnose else []
        )
        idata["posterior"].attrs["method"] = "pm.sample"
        for name in set(stored_names) - set(names):
            del idata["posterior"][name]
    else:
        started = time.perf_counter()
        run = draw_posterior(
            density, rng, only_nuts=only_nuts, weigh_modes=method == "auto", **options
        )
        result = idata = build_datatree(density, run, names)
        idata["posterior"].attrs["sampling_time"] = time.perf_counter() - started
        points, missed, is_checked = run.points, list(run.missed), run.is_checked
    if diagnose:
        report_convergence(idata, density, points, missed, is_checked)
    return result
