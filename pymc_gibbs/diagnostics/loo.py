"""Leave-one-out scores that are valid under any weights."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDData, ELPDDataLOO

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.term_evaluator import MIN_ELEMENTS_TO_COMPILE
from pymc_gibbs.density.verification import guard_evaluation, verify_density
from pymc_gibbs.diagnostics.group_scores import compute_group_scores
from pymc_gibbs.diagnostics.psis_loo import compute_held_out_scores
from pymc_gibbs.errors import ConvergenceWarning, GibbsError, format_names, warn_caller
from pymc_gibbs.evaluator.program import evaluate_graphs
from pymc_gibbs.measure.bambi import PASS_THE_MODEL, is_weighted
from pymc_gibbs.measure.reading import Model, read_measure, resolve_groups
from pymc_gibbs.measure.row_identity import hash_data
from pymc_gibbs.measure.units import Units
from pymc_gibbs.measure.validation import to_names
from pymc_gibbs.numerics.mixing import compute_ess
from pymc_gibbs.numerics.modes import perturb_draws
from pymc_gibbs.numerics.weights import compute_tail_length
from pymc_gibbs.sampling.draws import Seed, make_dataset, make_generator
from pymc_gibbs.sampling.matching import get_verified_points
from pymc_gibbs.sampling.modes import find_missed_modes, warn_of_modes
from pymc_gibbs.sampling.progress import track_computation

# A row with a frequency weight of k gets k scores, as the k repeated rows would.
MAX_SCORES = 100_000_000
# The mean effective sample size is taken over at most this many coordinates.
MAX_ESS_COORDINATES = 256


@guard_evaluation
def loo(
    idata: xr.DataTree,
    model: Model | None = None,
    *,
    groups: Any = None,
    var_name: Any = None,
    random_seed: Seed = 0,
    progressbar: bool = False,
) -> ELPDData:
    r"""Estimate leave-one-out scores by Pareto-smoothed importance sampling (PSIS).

    .. math:: \mathrm{elpd}_i = \log E_{-i}\big[\exp(-\ell_i(\theta))\big]

    For a likelihood this is the usual pointwise predictive density. ``az.loo`` assumes that every
    weight is 1, and is wrong for a tempered posterior. Here the weights enter the importance
    ratios, and the scores are unweighted. Scores compare only under one loss.

    The elements that losses compute from one row, as for several quantiles, are held out together.

    Parameters
    ----------
    idata : xarray.DataTree
        Draws of `model`.
    model : pm.Model or bambi.Model, optional
        By default, the model in context.
    groups : array, dict or str, optional
        A label for each row, or a name as in `calibrate`. Each group is then held out and scored as
        a whole, with its own latent effects integrated out. That scores a new group.
    var_name : str or sequence of str, optional
        The terms to score. By default, all of them, one after the other.
    random_seed : int or Generator, default 0
        For the checks on the draws.
    progressbar : bool, default False

    Returns
    -------
    ELPDData
        With pointwise values, ready for ``az.compare``.

    See Also
    --------
    arviz.compare : Rank models by these scores.
    arviz.loo : The same estimate, if every weight is 1.
    unlearn : Remove rows from a model exactly.

    References
    ----------
    Vehtari, Gelman and Gabry (2017), Practical Bayesian model evaluation using leave-one-out
    cross-validation and WAIC, Statistics and Computing 27(5).

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared(np.linspace(0, 1, 50), pm.Normal("mean")))
    >>> pg.loo(pg.sample(model, random_seed=1, progressbar=False), model).n_data_points
    50
    """
    density, rng = Density(read_measure(model, check=False)), make_generator(random_seed)
    measure = density.measure
    names = list(measure.terms) if var_name is None else to_names(var_name)
    if not names or any(name not in measure.terms for name in names):
        raise GibbsError(
            f"loo needs terms to score. The model has: {format_names(measure.terms) or 'none'}."
        )
    if hidden := [name for name in names if is_weighted(measure.terms[name])]:
        raise GibbsError(
            f"The density of {format_names(hidden)} hides Bambi's weights. {PASS_THE_MODEL}"
        )
    if joint := [name for name in names if measure.terms[name].joint]:
        raise GibbsError(
            f"{format_names(joint)} is a joint loss, whose rows are coupled and have no score of "
            "their own. Compare such models on other data, or name other terms in var_name."
        )
    if groups is not None:
        return _leave_groups_out(density, idata, names, resolve_groups(model, groups), rng)
    units = _assign_holdout_units(density, names)
    elements = np.concatenate(
        [np.arange(density.weights.size)[density.term_slices[n]] for n in names]
    )
    frequency_weights = density.counts[elements].astype(np.int64)
    if frequency_weights.sum() > MAX_SCORES:
        raise GibbsError(f"loo gives at most {MAX_SCORES:,} scores, but the counts add up to more.")
    weights = density.weights / np.maximum(density.counts, 1)  # Hold out a count of 1 at a time.
    with track_computation("Leaving out", progressbar) as report:
        points, tail = _read_draws(density, idata, rng)
        warn_of_modes(density, find_missed_modes(density, points, rng))
        compiled = len(points) * len(elements) > MIN_ELEMENTS_TO_COMPILE

        def score_block(block: np.ndarray, losses: np.ndarray) -> np.ndarray:
            return compute_held_out_scores(
                losses, weights[block], units[block], tail, compiled=compiled
            ).T

        results = density.map_loss_blocks(points, score_block, units, report)
        results[
            _find_support_bounding_elements(density, points, rng) & (density.counts == 1), 2
        ] = np.inf
    elements = np.repeat(elements, frequency_weights)

    def label_values(values: np.ndarray) -> xr.DataArray:
        if len(names) > 1:
            terms = np.repeat(names, [int(measure.counts[name].sum()) for name in names])
            return xr.DataArray(values, dims="entry", coords={"term": ("entry", terms)})
        [name] = names
        counts, last_copies = measure.counts[name], np.cumsum(frequency_weights) - 1
        table = make_dataset(measure, {name: values[last_copies].reshape(counts.shape)}, [])[name]
        if measure.terms[name].counts is None:
            return table
        table = table[np.repeat(np.arange(len(counts)), frequency_weights[:: counts[0].size])]
        return table.assign_coords({table.dims[0]: np.arange(len(table))})

    return _build_result(results[elements], len(points), label_values)


def _read_draws(density: Density, idata: Any, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Return the draws as points, and the number of importance ratios to smooth."""
    chains = get_verified_points(density, idata, rng)
    points = chains.reshape(-1, density.size)
    verify_density(density, points)
    sampled = chains[..., :: -(-density.size // MAX_ESS_COORDINATES)]
    with np.errstate(invalid="ignore"):
        sizes = np.nan_to_num(compute_ess(np.moveaxis(sampled, -1, 0)), nan=len(points))
    return points, compute_tail_length(len(points), sizes.mean() / len(points))


def _leave_groups_out(
    density: Density, idata: Any, names: list[str], groups: Any, rng: np.random.Generator
) -> ELPDData:
    measure = density.measure
    grouping = Units.from_measure(measure, density.rows, groups)
    units, is_scored = (
        density.expand_to_elements(grouping.unit_indices),
        np.zeros(density.weights.size, bool),
    )
    for name in names:
        is_scored[density.term_slices[name]] = True
    scored = np.unique(units[is_scored & (density.counts > 0)])
    if scored.max() >= len(grouping.labels):
        raise GibbsError(
            f"groups does not label all the rows of {format_names(names)}. Give it a dict with "
            "labels for each of those terms, or name the labelled terms in var_name."
        )
    points, tail = _read_draws(density, idata, rng)
    results = compute_group_scores(density, points, units, density.counts * is_scored, tail, rng)
    coords = {"group": pd.Index(grouping.labels[scored].tolist(), tupleize_cols=False)}
    return _build_result(results[scored], len(points), lambda x: xr.DataArray(x, coords, "group"))


def _build_result(
    results: np.ndarray, draw_count: int, label_values: Callable[[np.ndarray], xr.DataArray]
) -> ELPDData:
    """Summarize rows of held-out scores, in-sample scores and Pareto shapes."""
    scores, fits, shapes = results.T
    good_k = min(1 - 1 / np.log10(draw_count), 0.7)
    if unreliable := int((shapes > good_k).sum()):
        warn_caller(
            f"The Pareto k of {unreliable} of {len(scores)} elements exceeds {good_k:.2f}, so "
            "their scores are unreliable. Refit without them, with pg.unlearn.",
            ConvergenceWarning,
        )
    return ELPDDataLOO(
        elpd=float(scores.sum()),
        se=float(np.sqrt(len(scores) * scores.var(ddof=min(1, len(scores) - 1)))),
        p=float((fits - scores).sum()),
        n_samples=draw_count,
        n_data_points=len(scores),
        scale="log",
        warning=bool(unreliable),
        good_k=good_k,
        elpd_i=label_values(scores),
        pareto_k=label_values(shapes),
        p_loo_i=label_values(fits - scores),
    )


def _assign_holdout_units(density: Density, names: list[str]) -> np.ndarray:
    """Number the elements of the terms `names`, equally if they depend on the same data.

    Each observation of a likelihood is held out alone, as in ArviZ.
    """
    measure = density.measure
    rows = {
        name: term_rows
        for name, term_rows in density.rows.items()
        if name in names or not measure.is_summed(name)
    }
    rows |= {
        name: replace(term_rows, coupling=None, coupling_reason=None)
        for name, term_rows in rows.items()
        if name not in names
    }
    units = density.expand_to_elements(Units.from_measure(measure, rows).unit_indices)
    first_offsets: dict[Hashable, int] = {}
    for name, term in measure.terms.items():
        if term.observed and name in rows:
            term_slice = density.term_slices[name]
            key = hash_data([evaluate_graphs([term.observations])[0]]) or name
            first = first_offsets.setdefault(key, term_slice.start)
            units[term_slice] = len(units) + first + np.arange(term_slice.stop - term_slice.start)
    scored = np.concatenate([units[density.term_slices[name]] for name in names])
    return np.where(np.isin(units, scored), units, -1)


def _find_support_bounding_elements(
    density: Density, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Mark the elements that alone exclude some values. Reweighting cannot recover those."""
    probes = perturb_draws(density.geometry, points, 192, rng)
    state = density.evaluate(probes, gradient=False)
    probes = probes[np.isfinite(state.log_reference) & np.isposinf(state.loss)]
    if not len(probes) or density.weights.size == 1:
        return np.zeros(density.weights.size, dtype=bool)
    excludes = (
        density.map_loss_blocks(probes, lambda _, losses: np.isposinf(losses))
        * (density.weights != 0)[:, None]
    )
    return excludes[:, excludes.sum(axis=0) == 1].any(axis=1)
