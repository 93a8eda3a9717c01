"""Each parameter's width beside the width that it needs, and what the data cannot support."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pymc_gibbs.calibration.sandwich import Sandwich
from pymc_gibbs.errors import format_names

# By Edgeworth's expansion, an estimate with this skewness loses over a point of 95% coverage. A
# sample understates its own skewness, so the true loss is greater. Few units show some skewness by
# chance, up to the next number over their degrees of freedom. The last means one dominant unit.
NOTABLE_SKEWNESS, BY_CHANCE, GROSS_SKEWNESS = 0.22, 8.0, 0.6
# An estimate that is this many standard deviations off is covered 92% and 83% of the time.
NOTABLE_PULL, HARD_PULL = 0.5, 1.0
# In standard errors, between the prior and the loss.
CONFLICT = 2.0
# A parameter counts as unmeasured, or as unbounded, if this share of its variance is.
NOTABLE_SHARE = 0.5
TOO_WIDE = 1.5


def intervals(values: np.ndarray, labels: list[str], ci_prob: float) -> pd.DataFrame:
    """Summarize each column of some draws."""
    lower, upper = np.quantile(values, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=0)
    columns = {"mean": values.mean(axis=0), "lower": lower, "upper": upper, "width": upper - lower}
    return pd.DataFrame(columns, index=pd.Index(labels, name="parameter"))


@dataclass(frozen=True, eq=False)
class Needs:
    """What a sandwich says of some quantities.

    Attributes
    ----------
    table : pandas.DataFrame
        The ``needed`` width, its standard error, its degrees of freedom, and the ``prior_pull``.
    cautions : list of str
        Why some intervals may not hold their level.
    """

    table: pd.DataFrame
    cautions: list[str]

    @classmethod
    def of(
        cls,
        sandwich: Sandwich,
        points: np.ndarray,
        values: np.ndarray,
        widths: pd.Series,
        *,
        reshaped: bool,
    ) -> Needs:
        """Take the quantities' `values` and `widths` at the draws that the sandwich came from."""
        frame, target, size = sandwich.frame, sandwich.target, len(sandwich.frame.shares)
        design = np.column_stack([np.ones(len(points)), frame.coordinates(points)])
        fit = np.linalg.lstsq(design, values)[0]
        slopes, rest = fit[1:], (values - design @ fit).var(axis=0)
        before = np.maximum(np.square(slopes).sum(axis=0) + rest, 1e-300)
        after = np.maximum(np.square(target.root.T @ slopes).sum(axis=0) + rest, 1e-300)
        directions = np.sqrt(frame.shares)[:, None] * slopes[:size]
        from_data = np.square(directions).sum(axis=0) / before
        along = sandwich.one_sided.T @ directions
        support = sandwich.scores.compute_diagnostics(directions - sandwich.one_sided @ along)
        # The optimum means nothing in a direction in which the loss has no minimum.
        offset = (target.mean[:size] * reshaped - frame.optimum) * np.sqrt(frame.shares)
        offset -= sandwich.one_sided @ (offset @ sandwich.one_sided)
        pull = (
            offset / np.sqrt(frame.shares) @ slopes[:size] / np.sqrt(after if reshaped else before)
        )
        # Skewed scores matter less to a parameter that the prior mostly determines.
        limit = np.clip(BY_CHANCE / support.degrees, NOTABLE_SKEWNESS, GROSS_SKEWNESS)
        skewed = np.abs(support.skewness) * from_data**1.5 > limit
        unbounded = (
            np.square(along).sum(axis=0) > NOTABLE_SHARE * from_data * before + 1e-3 * before
        )
        # A prior that is right pulls too, by an amount whose variance is known.
        conflict = np.square(pull) * from_data > CONFLICT**2 * (1 - from_data)
        conflict &= np.abs(pull) > HARD_PULL
        needed = widths * np.sqrt(after / before)
        table = pd.DataFrame(
            {
                "needed": needed,
                "needed_se": needed * from_data / np.sqrt(2 * support.degrees),
                "df": np.where(from_data > 1e-3, support.degrees, np.inf),
                "prior_pull": pull * (from_data > 1e-3),
            }
        )
        reasons = {
            "The data cannot support the interval of {}: its spread comes from a few units on one "
            "side, as with too few rows beyond a quantile, a heavy tail or one dominant unit.": (
                skewed & ~unbounded
            ),
            "One unit alone determines {}, so its spread is the model's own guess.": (
                support.unmeasured * from_data > NOTABLE_SHARE
            ),
            "The loss has no minimum in {}, as at a bound or for a level with no events. The "
            "prior sets one end of the interval, and the other has only the average "
            "calibration.": unbounded,
            "The prior pulls {} over a standard deviation from where the loss is least, so the "
            "interval will often miss that value.": conflict,
        }
        names = widths.index
        return cls(
            table, [t.format(format_names(names[at])) for t, at in reasons.items() if at.any()]
        )


def remarks(summary: pd.DataFrame, method: str) -> list[str]:
    """Point out what is no fault, but may not be what the user wants."""
    found = []
    if method != "sandwich" and len(wide := summary.index[summary["ratio"] > TOO_WIDE]):
        found.append(
            f"One λ leaves {format_names(wide)} up to {summary['ratio'].max():.1f} times too wide. "
            'method="sandwich" gives each parameter its own width.'
        )
    if len(pulled := summary.index[summary["prior_pull"].abs() > NOTABLE_PULL]):
        found.append(
            f"The prior moves {format_names(pulled)} by up to "
            f"{summary['prior_pull'].abs().max():.1f} standard deviations. Calibration corrects "
            "the width, not that pull."
        )
    return found
