"""A bound on the expected error of a Gibbs posterior, at the λ that makes it tightest."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_gibbs.certificates.bounds import BoundSearch
from pymc_gibbs.certificates.error_rows import ErrorRows, read_with_error
from pymc_gibbs.density.density import Density
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import ConvergenceError, GibbsError, ImproperError
from pymc_gibbs.measure.measure import Measure, Term
from pymc_gibbs.measure.reading import Model, resolve_groups
from pymc_gibbs.measure.validation import validate_number, validate_probability
from pymc_gibbs.results import CloudpickleMixin, PrintableResult
from pymc_gibbs.rewrites.merging import move_terms_to_reference
from pymc_gibbs.rewrites.result import finalize_model
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.progress import track_computation
from pymc_gibbs.sampling.sample import sample
from pymc_gibbs.sampling.tempered_smc import SMC_EVALUATIONS, TemperedSMC

# The fractions of the rows that are tried as a reference. Each adds under 1 nat to the budget.
NEST_FRACTIONS = (0.0, 0.25, 0.5)
MAX_NEST_FRACTIONS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Certificate(CloudpickleMixin, PrintableResult):
    """The result of `certify`.

    Attributes
    ----------
    bound : float
        With probability 1 - `delta` over the data, a draw of `model` errs on a new row by at most
        this much on average.
    model : pm.Model
        The measure that the bound holds for. If it nests, the other rows are in its reference.
    risk : float
        Its mean error on the certifying rows.
    kl : float
        Its D(P‖Q), in nats.
    alpha, lam : float
        The power of the loss on the certifying rows, and the λ that this gives.
    delta : float
    n : int
        The number of certifying rows, or groups.
    nest : float
        The fraction of the rows that went into the reference.
    certifying : ndarray of bool
        Which rows of the error the bound was measured on.
    summary : pandas.DataFrame
        For each ``nest`` and ``alpha`` that was tried: the ``bound``, and ``risk`` and ``kl`` with
        their Monte Carlo standard errors. All these bounds hold at once.
    """

    bound: float
    model: pm.Model
    risk: float
    kl: float
    alpha: float
    lam: float
    delta: float
    n: int
    nest: float
    certifying: np.ndarray
    summary: pd.DataFrame
    _units: str
    _failures: list[str]
    _seed: int

    @cached_property
    def idata(self) -> xr.DataTree:
        """Draws of `model`, which are made on first use."""
        return sample(self.model, random_seed=self._seed, progressbar=False, check=False)

    def _get_sections(self) -> list[str | pd.DataFrame]:
        reference = f"the posterior of the other {self.nest:.0%}" if self.nest else "the prior"
        return [
            f"With probability {1 - self.delta:.10g}, the expected error is at most "
            f"{np.ceil(self.bound * 1e4) / 1e4:.4f}",
            f"Certified on {self.n:,} of {self._units}, taken as independent",
            f"Reference: {reference}",
            f"At λ = {self.lam:.3g}: certifying error {self.risk:.4f}, D(P‖Q) {self.kl:.3g} nats",
            *self._failures,
        ]


@guard_evaluation
def certify(
    model: Model,
    error: Any,
    *,
    delta: float = 0.05,
    nest: Any = None,
    groups: Any = None,
    draws: int = 2048,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Certificate:
    r"""Bound the error that a Gibbs posterior will make on new rows, with no test set.

    For n independent rows and a reference Q that does not depend on them, with probability 1 - δ,

    .. math:: \mathrm{kl}(\text{error on the rows} \,\|\, \text{expected error})
        \le \big(D(P \| Q) + \log(2 \sqrt n / \delta)\big) / n

    for every P at once. So λ is chosen to make the bound tightest. It is a bound on the error of a
    random draw from P, not on that of the posterior mean.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        Gives the reference and the loss. Its λ is ignored. The prior must be proper, and
        neither it nor the model's form may have been chosen by looking at the rows.
    error : tensor, str or callable
        The error of each row, in [0, 1]: a tensor on the model's variables, the name of a term or a
        Deterministic, or a function whose arguments are named after the variables.
    delta : float, default 0.05
        The probability that the bound fails, including the choice of `nest` and Monte Carlo error.
    nest : float or sequence of float, optional
        The fraction of the rows, taken at random, whose Gibbs posterior becomes the reference. The
        rest certify. With several, the tightest is used. By default 0, 0.25 and 0.5, or only 0 if
        the error and the loss do not read the same data.
    groups : array or str, optional
        A label for each row, or a name as in `calibrate`, if only whole groups are independent.
        The bound is then on the mean error within a new group.
    draws : int, default 2048
        The number of draws in each run.
    random_seed : int or Generator, optional
        Fix it beforehand: the best of several splits is not a valid bound.
    progressbar : bool, default True

    Returns
    -------
    Certificate

    Raises
    ------
    GibbsError
        If the error leaves [0, 1], the rows are coupled, or the prior depends on those rows.

    See Also
    --------
    plot_certificate : Plot the bound against the power.
    loo : Estimate out-of-sample performance, without a bound.
    losses.zero_one : An error in [0, 1] for classifiers.

    References
    ----------
    Maurer (2004), A note on the PAC Bayesian theorem, arXiv cs/0411099.

    Examples
    --------
    >>> x = np.random.default_rng(0).uniform(size=500)
    >>> with pm.Model() as model:
    ...     wrong = pt.neq(x > pm.DiscreteUniform("tenths", 0, 10) / 10, x > 0.3)
    ...     fit = pg.Loss("fit", wrong)
    >>> round(pg.certify(model, wrong, random_seed=1, progressbar=False).bound, 3)
    0.02
    """
    delta, rng = validate_probability(delta, "delta"), make_generator(random_seed)
    measure, error = read_with_error(pm.modelcontext(model), error)
    if not measure.lam > 0:
        raise GibbsError("certify needs a loss with positive weights. Add one with pg.Loss.")
    with track_computation("Certifying", progressbar) as report:
        density = Density(measure, SMC_EVALUATIONS)
        rows = ErrorRows.from_error(density, measure, error, resolve_groups(model, groups))
        fractions, prior_smc = _parse_nest_fractions(nest, rows), TemperedSMC(density, rng, draws)
        if not prior_smc.proper:
            raise ImproperError(
                "The prior is improper, so D(P‖Q) bounds nothing. Give every variable a proper one."
            )

        frequency_weights, candidates, failures = rows.units.frequency_weights.astype(int), {}, {}
        splits = [
            rng.multivariate_hypergeometric(frequency_weights, round(s * frequency_weights.sum()))
            for s in fractions
        ]
        for done, (fraction, fitted) in enumerate(zip(fractions, splits), 1):
            try:
                candidates[fraction] = _certify_split(
                    measure, prior_smc, rows, fitted, delta / len(fractions)
                )
            except ConvergenceError as failure:  # The other bounds hold with their parts of δ.
                failures[fraction] = failure
            report(done / len(fractions))
    if not candidates:
        raise failures[fractions[0]]

    summary = pd.concat(
        {fraction: table for fraction, (*_, table) in candidates.items()}, names=["nest"]
    )
    fraction, alpha = map(float, summary["bound"].idxmin())
    (best_measure, held, _), best = candidates[fraction], summary.loc[fraction, alpha]
    return Certificate(
        bound=float(best["bound"]),
        model=finalize_model(best_measure.scale_weights(alpha), check=False),
        risk=float(best["risk"]),
        kl=float(best["kl"]),
        alpha=alpha,
        lam=best_measure.lam / alpha,
        delta=delta,
        n=int(held.sum()),
        nest=fraction,
        certifying=rows.compute_row_fractions(held) > 0,
        summary=summary,
        _units=rows.units.description,
        _seed=int(rng.integers(2**62)),
        _failures=[
            f"Left out nest={fraction:g}: {failure}" for fraction, failure in failures.items()
        ],
    )


def _certify_split(
    measure: Measure, prior_smc: TemperedSMC, rows: ErrorRows, fitted: np.ndarray, delta: float
) -> tuple[Measure, np.ndarray, pd.DataFrame]:
    """Move the frequency weight `fitted` of each unit to the reference, and certify on the rest.

    Return the measure, the remaining frequency weights, and the bound at each power.
    """
    density, rng, frequency_weights = (
        prior_smc.density,
        prior_smc.rng,
        rows.units.frequency_weights.astype(int),
    )

    def make_search(smc: TemperedSMC, chosen: np.ndarray) -> BoundSearch:
        mean = partial(rows.compute_mean, smc.density, chosen=chosen)
        return BoundSearch(smc, mean, int(chosen.sum()), delta)

    if not fitted.any():
        return (
            measure,
            frequency_weights,
            make_search(prior_smc, frequency_weights).compute_bounds(),
        )
    # The reference must not depend on the held-out rows.
    weights = np.zeros_like(density.weights)
    for name, term_slice in density.term_slices.items():
        weights[term_slice] = (
            measure.weights[name].T * rows.compute_row_fractions(fitted)
        ).T.ravel()
    power, points = make_search(
        TemperedSMC(density.with_weights(weights), rng, prior_smc.draws), fitted
    ).find_reference_power()
    nested = _nest_rows(measure, rows.compute_row_fractions(fitted), power)
    inner = Density(nested, SMC_EVALUATIONS)
    origin = None if points is None else density.space.reorder_points(points, inner.space)
    smc = TemperedSMC(inner, rng, prior_smc.draws, reference_draws=origin)
    return (
        nested,
        frequency_weights - fitted,
        make_search(smc, frequency_weights - fitted).compute_bounds(),
    )


def _parse_nest_fractions(nest: Any, rows: ErrorRows) -> list[float]:
    count = rows.units.count
    if nest is None:
        return list(NEST_FRACTIONS) if rows.is_aligned and count > 1 else [0.0]
    fractions = sorted(
        {
            validate_number(fraction, "nest")
            for fraction in np.ravel(nest)[: MAX_NEST_FRACTIONS + 1].tolist()
        }
    )
    if not 0 < np.size(nest) <= MAX_NEST_FRACTIONS or any(
        fraction and not 0 < round(fraction * count) < count for fraction in fractions
    ):
        raise GibbsError(
            f"nest must be 1 to {MAX_NEST_FRACTIONS} fractions, each of which is 0 or leaves some "
            f"of the {rows.units.description} on either side, such as 0.5. It is {nest!r}."
        )
    if any(fractions) and not rows.is_aligned:
        raise GibbsError(
            "Nesting needs each row of every loss to be that row of the error, and their data do "
            "not show this. Build them from the same arrays, or pass nest=0."
        )
    return fractions


def _nest_rows(measure: Measure, fractions: np.ndarray, power: float) -> Measure:
    """Move a fraction of each row from the terms to the reference, where it has a `power`."""

    def build_partial_term(name: str, fractions: np.ndarray, power: float) -> Term:
        term, weights, counts = measure.terms[name], measure.weights[name], measure.counts[name]
        fractions = fractions.reshape(-1, *[1] * (weights.ndim - 1))
        if term.counts is None:
            return replace(term, rate=pt.constant(power * weights * fractions), averaged=False)
        taken = pt.constant((counts * fractions).reshape(len(counts), -1)[:, 0].round())
        return Term(term.source, pt.constant(power * weights / counts.clip(1)), counts=taken)

    fitted = {name: build_partial_term(name, fractions, power) for name in measure.terms}
    factors = move_terms_to_reference(replace(measure, terms=fitted), fitted).factors
    terms = {name: build_partial_term(name, 1 - fractions, 1.0) for name in measure.terms}
    return replace(measure, terms=terms, factors=factors)
