"""The verdict on whether two runs sample the same distribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from pymc_gibbs.diagnostics import differences, pairing
from pymc_gibbs.diagnostics.kl import estimate_kl
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.reading import Model, is_model
from pymc_gibbs.results import Estimate, PrintableResult

type Verdict = Literal["equivalent", "different", "inconclusive"]

INTERVAL_Z = special.ndtri(0.95)
FALSE_ALARM_RATE = 0.01
MIN_DRAWS = 8  # per chain, for a split R-hat of a single chain
MIN_ESS = 100
MAX_R_HAT = 1.05  # for any verdict
MAX_R_HAT_EQUIVALENT = 1.01
MAX_DIVERGENT_FRACTION = 0.01
MAX_CORRELATED = 2000  # elements whose pairs are compared, at a cost that grows with the square

_INDEX = ["parameter", "statistic", "detail"]
_SHOWN = ["difference", "lower", "upper", "margin", "verdict"]


@dataclass(frozen=True, eq=False, repr=False)
class Equivalence(PrintableResult):
    """The result of `equivalence`.

    Attributes
    ----------
    verdict : {"equivalent", "different", "inconclusive"}
    reason : str
        Why, and for "inconclusive" what to do about it.
    summary : DataFrame
        A row for each comparison, indexed by parameter, statistic and detail (the other parameter
        of a correlation, or a level). It has the ``difference`` a - b, its ``se``, the ``lower``
        and ``upper`` ends of its 90% interval, the ``margin``, the row's ``verdict``, and the
        worse ``ess`` and ``r_hat`` of the two runs.
    kl : Estimate or None
        The divergence of a from b in nats, if the models were given.
    skipped : tuple of str
        Variables that were not compared, because one run has no draws of them.
    notes : tuple of str
        Other limitations of the verdict.
    """

    verdict: Verdict
    reason: str
    summary: pd.DataFrame
    kl: Estimate | None = None
    skipped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def worst(self, rows: int | None = 5) -> pd.DataFrame:
        """Return the `rows` comparisons with the most evidence against equivalence, worst first."""
        return _sort_worst_first(self.summary).iloc[:rows]

    def _get_sections(self) -> list[str | pd.DataFrame]:
        lines = [f"Verdict: {self.verdict}", self.reason, *self.notes]
        if self.skipped:
            lines.append(f"Skipped, as one run has no draws of them: {format_names(self.skipped)}.")
        if self.kl is not None:
            lines.append(f"KL(a ‖ b) = {self.kl} nats.")
        return [*lines, self.worst()[_SHOWN].round(3)] if len(self.summary) else [*lines]


def equivalence(
    a: xr.DataTree,
    b: xr.DataTree,
    *,
    models: tuple[Model, Model] | None = None,
    var_names: str | Sequence[str] | None = None,
    tolerance: float = 0.2,
) -> Equivalence:
    r"""Test whether two independent runs sample the same distribution, to within a tolerance.

    Each parameter's mean, sd and 5% tails are compared, and each pair's correlation. The runs are
    *equivalent* if the 90% interval of every difference lies inside its margin. They are
    *different* if some interval lies wholly outside, and that difference is non-zero at a
    Bonferroni 1% level. Anything else, and any run that has not converged, is *inconclusive*.

    .. math:: \text{equivalent} \iff |d_j| + 1.645\, \mathrm{se}_j < \text{margin}_j
        \quad \text{for every difference } d_j

    Parameters
    ----------
    a, b : DataTree
        Runs with a ``posterior`` group, of any numbers of chains and draws. Elements are matched by
        their coordinate labels.
    models : pair of Model, optional
        The models of ``a`` and ``b``, to estimate the Kullback-Leibler divergence as well.
    var_names : str or sequence of str, optional
        The variables to compare, by default all that the runs share. ``"~name"`` leaves one out.
    tolerance : float, default 0.2
        The margin for a difference of means (in sd), of log sds and of Fisher-z correlations. A
        tail quantile has twice this margin. The default needs an effective sample size of about
        2,000 in each run, and half the tolerance needs four times that.

    Returns
    -------
    Equivalence
        With ``verdict``, ``reason``, ``summary`` and ``kl``.

    Raises
    ------
    GibbsError
        If the runs share no variable, or a shared one has other shapes or labels in each.

    See Also
    --------
    plot_equivalence : Plot the differences against their margins.
    arviz.rhat : Compare the chains within one run.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> runs = [pg.sample(model, random_seed=seed, progressbar=False) for seed in (1, 2)]
    >>> pg.equivalence(*runs).verdict
    'equivalent'
    """
    if not isinstance(tolerance, Real) or not 0 < float(tolerance) < np.inf:
        raise GibbsError(f"tolerance must be a positive number, not {tolerance!r}.")
    if models is not None and not (
        isinstance(models, Sequence) and list(map(is_model, models)) == [True] * 2
    ):
        raise GibbsError("models must be a pair: (the model of a, the model of b).")
    draws_a, draws_b = pairing.get_posterior(a, "a"), pairing.get_posterior(b, "b")
    names, skipped = pairing.choose_variables(draws_a, draws_b, var_names)
    variables = [pairing.align_variables(draws_a[name], draws_b[name]) for name in names]

    problems = [*_find_run_problems(a, draws_a, "a"), *_find_run_problems(b, draws_b, "b")]
    long_enough = min(draws_a.sizes["draw"], draws_b.sizes["draw"]) >= MIN_DRAWS
    comparison = _Comparison(variables if long_enough else [])
    summary = comparison.build_summary(tolerance)
    verdict, reason = _decide_verdict(comparison, summary, problems)

    kl = None if models is None else estimate_kl(a, b, *models)
    return Equivalence(verdict, reason, summary, kl, tuple(skipped), tuple(comparison.notes))


def _find_run_problems(run: xr.DataTree, draws: xr.Dataset, label: str) -> list[str]:
    """Return the problems that invalidate a whole run, whichever variables are compared."""
    if draws.sizes["draw"] < MIN_DRAWS:
        return [f"Run {label} is too short, with {draws.sizes['draw']} draws a chain. Draw more."]
    if pairing.is_stuck(draws):
        return [f"The chains of run {label} never moved, so it has not converged."]
    if isinstance(run, xr.DataTree) and "diverging" in run.children.get("sample_stats", ()):
        fraction = float(run["sample_stats"]["diverging"].mean())
        if fraction > MAX_DIVERGENT_FRACTION:
            return [
                f"{fraction:.1%} of the draws of run {label} are divergent, so it may be biased. "
                "Raise target_accept or reparameterize."
            ]
    return []


class _Comparison:
    """All the differences between two runs, before any margin is applied."""

    def __init__(self, variables: list[tuple[xr.DataArray, xr.DataArray]]) -> None:
        self.marginals: list[tuple[str, differences.ElementComparison]] = []
        self.not_finite: list[str] = []
        self.notes: list[str] = []
        varying = []
        sizes = [a.size // a.shape[-1] // a.shape[-2] for a, _ in variables]
        for (a, b), chosen in zip(variables, _select_elements(sizes, MAX_CORRELATED), strict=True):
            for position, (label, x, y) in enumerate(pairing.iter_elements(a, b)):
                if not (np.isfinite(x).all() and np.isfinite(y).all()):
                    self.not_finite.append(label)
                    continue
                marginal = differences.compare_marginals(x, y)
                self.marginals.append((label, marginal))
                if position in chosen and np.ptp(x) and np.ptp(y):
                    runs = (
                        differences.compute_normal_scores(x, y) if marginal.heavy_tailed else (x, y)
                    )
                    varying.append((label, marginal, *runs))

        self.rows = [
            (label, d.statistic, d.detail, d.value, d.se, min(m.ess), max(m.r_hat))
            for label, m in self.marginals
            for d in m.differences
        ]
        self.tests = len(self.rows) + len(varying) * (len(varying) - 1) // 2
        pairs = differences.compare_correlations([v[2] for v in varying], [v[3] for v in varying])
        for i, j, d in pairs:
            (label, one, *_), (other, two, *_) = varying[i], varying[j]
            mixing = min(*one.ess, *two.ess), max(*one.r_hat, *two.r_hat)
            self.rows.append((label, d.statistic, other, d.value, d.se, *mixing))

        if heavy := [label for label, marginal in self.marginals if marginal.heavy_tailed]:
            self.notes.append(
                "Heavy tails, so compared by ranks and quartiles, not moments: "
                f"{format_names(heavy)}."
            )
        if sum(sizes) > MAX_CORRELATED:
            self.notes.append(
                f"Correlations cover {MAX_CORRELATED:,} of the {sum(sizes):,} elements, spread "
                "evenly over the largest variables."
            )

    def build_summary(self, tolerance: float) -> pd.DataFrame:
        numbers = ["difference", "se", "ess", "r_hat"]
        table = pd.DataFrame(self.rows, columns=[*_INDEX, *numbers])
        table = table.astype(dict.fromkeys(numbers, float))
        size, half_width = table["difference"].abs(), INTERVAL_Z * table["se"]
        table["lower"], table["upper"] = (
            table["difference"] - half_width,
            table["difference"] + half_width,
        )
        margin = tolerance * (1 + table["statistic"].isin(["lower_tail", "upper_tail"]))
        critical = -special.ndtri(FALSE_ALARM_RATE / 2 / max(self.tests, 1))
        outside = (size - half_width > margin) & (size > critical * table["se"])
        table["margin"] = margin
        table["verdict"] = np.select(
            [size + half_width < margin, outside], ["equivalent", "different"], "inconclusive"
        )
        return table.set_index(_INDEX)[["difference", "se", *_SHOWN[1:], "ess", "r_hat"]]

    def find_mixing_problems(self, max_r_hat: float) -> list[str]:
        """Return a message for each run with too high an R-hat or too few effective draws."""
        problems = []
        for side, run in enumerate("ab" if self.marginals else ""):
            r_hat, unmixed = max((m.r_hat[side], label) for label, m in self.marginals)
            ess, slowest = min((m.ess[side], label) for label, m in self.marginals)
            if not r_hat <= max_r_hat:
                problems.append(
                    f"Run {run} has not converged: R-hat is {r_hat:.3f} for {unmixed} (limit "
                    f"{max_r_hat}), and its least ESS is {ess:.0f}. Tune and draw for longer."
                )
            elif not ess >= MIN_ESS:
                problems.append(
                    f"Run {run} is too short: ESS is {ess:.0f} for {slowest}, under {MIN_ESS}. "
                    "Take more draws."
                )
        return problems


def _select_elements(sizes: list[int], budget: int) -> list[set[int]]:
    """Choose elements of each variable within a budget: all of the small, and some of the large."""
    chosen: list[set[int]] = [set() for _ in sizes]
    for done, variable in enumerate(np.argsort(sizes)):
        count = min(sizes[variable], budget // (len(sizes) - done))
        chosen[variable] = set(np.linspace(0, sizes[variable] - 1, count).round().astype(int))
        budget -= count
    return chosen


def _sort_worst_first(summary: pd.DataFrame) -> pd.DataFrame:
    """Sort "different" rows by their interval's end nearest to zero, then others by the far end."""
    different, ends = summary["verdict"] == "different", summary[["lower", "upper"]].abs()
    relative_end = ends.min(axis=1).where(different, ends.max(axis=1)) / summary["margin"]
    return summary.iloc[np.lexsort((-relative_end, ~different))]


def _decide_verdict(
    comparison: _Comparison, summary: pd.DataFrame, problems: list[str]
) -> tuple[Verdict, str]:
    if problems := problems or comparison.find_mixing_problems(MAX_R_HAT):
        return "inconclusive", " ".join(problems)
    against = _sort_worst_first(summary[summary["verdict"] != "equivalent"])
    if len(against) and against["verdict"].iloc[0] == "different":
        return "different", f"{_describe_first_row(against)} lies outside its margin."
    if comparison.not_finite:
        return "inconclusive", (
            f"Some draws of {format_names(comparison.not_finite)} are NaN or infinite. "
            "Fix the model, or leave them out with var_names."
        )
    if problems := comparison.find_mixing_problems(MAX_R_HAT_EQUIVALENT):
        return "inconclusive", " ".join(problems)
    if len(against):
        return "inconclusive", (
            f"{_describe_first_row(against)} is neither inside its margin nor clearly outside, at "
            f"an ESS of {against['ess'].iloc[0]:.0f}. Take more draws, or raise the tolerance."
        )
    return "equivalent", f"All {len(summary):,} intervals lie inside their margins."


def _describe_first_row(rows: pd.DataFrame) -> str:
    """Name the first row and its interval."""
    (parameter, statistic, detail), row = rows.index[0], rows.iloc[0]
    subject = {
        "correlation": f"correlation of {parameter} and {detail}",
        "level": f"probability that {parameter} = {detail}",
    }.get(statistic, f"{statistic.replace('_', ' ')} of {parameter}")
    return (
        f"The difference in the {subject} "
        f"({row['lower']:+.2f} to {row['upper']:+.2f}, against ±{row['margin']:g})"
    )
