"""Giving a posterior the width that the data support."""

from dataclasses import replace
from math import prod
from typing import Any

import pandas as pd

from pymc_gibbs.calibration.bootstrap import Bootstrap
from pymc_gibbs.calibration.latent import UnitLosses
from pymc_gibbs.calibration.posteriors import Posteriors
from pymc_gibbs.calibration.quantities import Quantities
from pymc_gibbs.calibration.report import Needs, intervals
from pymc_gibbs.calibration.reshaping import (
    draws_with_effects,
    fresh_draws,
    reshaped,
    stretched_draws,
)
from pymc_gibbs.calibration.result import Calibration
from pymc_gibbs.calibration.rivals import rival_minima
from pymc_gibbs.calibration.searches import Search
from pymc_gibbs.calibration.ties import check_ties
from pymc_gibbs.calibration.working_power import power_for_effects, working_power
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.propriety import check_density_is_proper
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import CalibrationWarning, GibbsError, format_names, warn_caller
from pymc_gibbs.measure.markers import find_adjusted_points
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.reading import Model, read_measure, resolve_groups
from pymc_gibbs.measure.units import Units
from pymc_gibbs.measure.validation import select_names, validate_probability
from pymc_gibbs.rewrites.result import finalize_model
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.convergence import report_convergence
from pymc_gibbs.sampling.draws import Seed, count_total_draws, make_generator
from pymc_gibbs.sampling.posterior import build_datatree
from pymc_gibbs.sampling.progress import track_computation

METHODS = ("coverage", "sandwich", "information", "loo")
# A variance from fewer units has under four degrees of freedom.
FEWEST_UNITS = 5
MOST_RESAMPLES = 100_000
# The sandwich takes a covariance from the draws, so each chain gets one for every parameter, up to
# this many.
MOST_RAISED_DRAWS = 1000
# A Deterministic that `var_names` leaves out is stored only if its draws fit in 256 MB.
MAX_STORED_VALUES = 2**25


@guard_evaluation
def calibrate(
    model: Model,
    *,
    method: str | None = None,
    ci_prob: float = 0.95,
    var_names: Any = None,
    groups: Any = None,
    resamples: int = 1000,
    draws: int = 1000,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Calibration:
    r"""Calibrate a posterior's covariance, so that its intervals cover the risk minimizer.

    With :math:`H` the Hessian of the total loss, :math:`H_g` that of unit :math:`g` and
    :math:`s_g` its score, the sandwich method gives the loss the CR2 covariance

    .. math:: V = H^{-1} \left(\sum_g A_g s_g s_g^\top A_g^\top\right) H^{-1}, \quad
        A_g = (I - H_g H^{-1})^{-1/2}.

    Intervals are then widened to Student's t, with Satterthwaite's degrees of freedom.

    The rows, or the `groups`, must be independent. The result depends neither on the model's own λ
    nor on the units of its loss.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        Its terms must be pointwise or joint losses, with positive weights.
    method : {"coverage", "sandwich", "information", "loo"}, optional
        ``"sandwich"`` gives each direction a width, by an affine map in the loss. The others
        choose one λ. ``"coverage"`` finds the narrowest posterior whose intervals cover every
        parameter over bootstrap resamples. ``"information"`` matches the information of the
        loss-likelihood bootstrap. ``"loo"`` minimizes the held-out loss, which says nothing about
        coverage. The default is ``"coverage"``, or ``"sandwich"`` if each unit has latent effects.
    ci_prob : float, default 0.95
        The probability of the equal-tailed intervals.
    var_names : str or sequence of str, optional
        The free variables or Deterministics to cover and to report. A leading ``~`` excludes one.
        By default, the continuous free variables that are not latent effects.
    groups : array, dict of arrays or str, optional
        A label for each row, such labels by term, or the name of a ``pm.Data``, of a coord or of
        a column of a Bambi model's data. Rows of one group may depend on each other. A Series is
        matched by its index if the rows have labels.
    resamples : int, default 1000
        The number of bootstrap data sets. The sandwich needs none.
    draws : int, default 1000
        The length of each of four chains.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    Calibration

    Warns
    -----
    CalibrationWarning
        If the data cannot support an interval, or the prior strongly shifts the estimate.

    See Also
    --------
    fit : A calibrated regression from a formula.
    plot_calibration : Plot the widths and the coverage.
    temperature_path : The posterior at every λ.

    References
    ----------
    Chandler and Bate (2007), Inference for clustered data using the independence loglikelihood,
    Biometrika 94(1). Bell and McCaffrey (2002), Bias reduction in standard errors for linear
    regression with multi-stage samples, Survey Methodology 28(2). Syring and Martin (2019),
    Calibrating general posterior credible regions, Biometrika 106(2). Lyddon, Holmes and Walker
    (2019), General Bayesian updating and the loss-likelihood bootstrap, Biometrika 106(2).

    Examples
    --------
    >>> y = np.random.default_rng(0).normal(size=400)
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared(y, pm.Normal("mean", 0, 10)))
    >>> result = pg.calibrate(model, method="sandwich", random_seed=1, progressbar=False)
    >>> round(float(result.summary.loc["mean", "width"]), 1)  # 3.92 / √400
    0.2
    """
    _check_options(method, ci_prob, resamples, draws)
    measure, rng = read_measure(model), make_generator(random_seed)
    if stretched := find_adjusted_points(
        measure.graphs
    ):  # A calibrated model starts again from its loss.
        measure = measure.substitute(stretched)
    density = _density(measure, method)
    units = _units(density, resolve_groups(model, groups))
    Quantities.of(density, var_names)
    check_density_is_proper(density)
    draws = max(draws, min(density.size, MOST_RAISED_DRAWS))

    with track_computation("Calibrating", progressbar) as report:
        posteriors = Posteriors(density, draws, rng, report)
        first = posteriors.natural_power
        near = posteriors.approximate(first)[0]
        losses = UnitLosses.of(density, density.expand_to_elements(units.unit_indices))
        method = _method_for(method, losses.latent)
        quantities = Quantities.of(density, var_names, without=losses.latent)
        ties: list[str] = []
        if losses.latent:
            alpha = power_for_effects(posteriors, ~losses.shared)
        else:
            if method != "loo":
                ties = check_ties(posteriors.tempered(first), near, units, quantities)
            alpha = working_power(posteriors, units)
        search = Search(posteriors, losses, Bootstrap(units, quantities, resamples), alpha, ci_prob)
        alpha = alpha if method == "sandwich" else search.run(method)
        run, tempered, summary, cautions = _at_power(search, alpha, measure, method == "sandwich")
        cautions += ties

    idata = build_datatree(density, run, _select_stored_names(density, run, var_names))
    report_convergence(idata, density, run.points, run.missed)
    if cautions and method != "loo":  # That method claims nothing of intervals.
        warn_caller(" ".join(cautions), CalibrationWarning)
    coverage = search.coverage()
    return Calibration(
        idata=idata,
        summary=summary,
        model=None if losses.latent else finalize_model(tempered, check=False),
        lam=measure.lam / alpha,
        alpha=alpha,
        units=units.description,
        cautions=cautions,
        coverage=coverage,
        held_out=search.held_out_losses(),
        method=method,
        ci_prob=ci_prob,
        resamples=0 if coverage is None else resamples,
    )


def _select_stored_names(density: Density, run: Chains, var_names: Any) -> list[str]:
    """Name every variable, except the very large Deterministics that `var_names` leaves out."""
    measure = density.measure
    names = [*measure.parameters, *measure.deterministics]
    if var_names is None:
        return names
    selected = select_names(var_names, names, names)
    others = [name for name in measure.deterministics if name not in selected]
    shapes = measure.compute_shapes([measure.deterministics[name] for name in others])
    omitted = {
        n for n, shape in zip(others, shapes) if len(run.flat) * prod(shape) > MAX_STORED_VALUES
    }
    return [name for name in names if name not in omitted]


def _at_power(
    search: Search, alpha: float, measure: Measure, reshape: bool
) -> tuple[Chains, Measure, pd.DataFrame, list[str]]:
    """Return the calibrated draws, their measure, their table, and the cautions."""
    posteriors, density, rng = search.posteriors, search.density, search.rng
    quantities, units = search.bootstrap.quantities, search.bootstrap.units
    run, measure, sandwich = (
        posteriors.chains(alpha),
        measure.scale_weights(alpha),
        search.sandwich(alpha),
    )
    points = density.geometry.unwrap_angles(run.flat)
    summary = intervals(values := quantities(points), quantities.labels, search.ci_prob)
    if sandwich is None:
        needs = search.needs(alpha, summary["width"])
    else:
        needs = Needs.of(sandwich, points, values, summary["width"], reshaped=reshape)
    cautions = needs.cautions + rival_minima(posteriors.tempered(alpha), units, run, rng)
    if reshape and sandwich is not None:
        if search.losses.latent:
            moved = draws_with_effects(density, sandwich, run, points)
        else:
            measure = reshaped(measure, density.space, sandwich)
            moved = stretched_draws(density, sandwich, run, points, rng) or fresh_draws(
                measure, sandwich, posteriors.draws, rng
            )
        run = replace(moved, missed=run.missed)
        summary = intervals(quantities(run.flat), quantities.labels, search.ci_prob)
    summary = summary.join(needs.table)
    summary.insert(5, "ratio", summary["width"] / summary["needed"])
    if misses := search.misses.get(alpha):
        summary = summary.assign(coverage=misses.coverage, coverage_se=misses.coverage_se)
    return run, measure, summary, cautions


def _units(density: Density, groups: Any) -> Units:
    units = Units.from_measure(density.measure, density.rows, groups)
    if units.paired_by_length:
        raise GibbsError(
            f"{format_names(units.paired_by_length)} have equally many rows, which may be the same "
            "people or others. Say which with dims=: one dim for the same rows, and one each for "
            "separate samples. Or give groups=."
        )
    if units.count < FEWEST_UNITS:
        raise GibbsError(
            f"calibrate needs at least {FEWEST_UNITS} independent units to measure a spread, but "
            f"there are {units.description}."
        )
    return units


def _check_options(method: str | None, ci_prob: float, resamples: int, draws: int) -> None:
    if method not in (None, *METHODS):
        raise GibbsError(f"method must be one of {format_names(METHODS)}, but is {method!r}.")
    validate_probability(ci_prob, "ci_prob")
    if method != "sandwich" and not 2 / (1 - ci_prob) <= resamples <= MOST_RESAMPLES:
        raise GibbsError(
            f"resamples must lie between {2 / (1 - ci_prob):.0f} and {MOST_RESAMPLES:,} for this "
            f"ci_prob, but is {resamples}."
        )
    count_total_draws(draws, 4)


def _density(measure: Measure, method: str | None) -> Density:
    if not measure.lam > 0:
        raise GibbsError(
            "calibrate needs terms with positive weights, but the model's are absent, negative or "
            "of mixed signs. See pg.describe(model)."
        )
    discrete = [name for name, parameter in measure.parameters.items() if parameter.discrete]
    if discrete and method in ("sandwich", "information"):
        raise GibbsError(
            f"method={method!r} needs continuous variables, unlike {format_names(discrete)}. Sum "
            "them "
            'out, or use method="coverage".'
        )
    if joint := [name for name, term in measure.terms.items() if term.joint and method == "loo"]:
        raise GibbsError(f"{format_names(joint)} is a joint loss, so no row has a held-out loss.")
    return Density(measure)


def _method_for(method: str | None, effects: list[str]) -> str:
    if effects and method not in (None, "sandwich"):
        raise GibbsError(
            f"Each unit has its own entries of {format_names(effects)}, which reweighting the unit "
            "does "
            'not copy. Use method="sandwich", which integrates them out.'
        )
    return method or ("sandwich" if effects else "coverage")
