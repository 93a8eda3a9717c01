"""Finding coefficients that the data cannot determine: collinear columns and separated outcomes."""

import numpy as np
from scipy.optimize import linprog

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.regression.losses import Outcome

# Columns of unit length are collinear below this singular value. The cube of a year is well above.
SINGULAR = 1e-11
# A margin under this, in standard deviations of the linear predictor, is the solver's rounding.
MARGIN = 1e-6
# The linear program takes on this many of the violated rows at a time.
ROWS_AT_A_TIME = 200


def collinear(root: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the first set of collinear columns, from a design's QR factor and their `lengths`."""
    unit = root / np.where(lengths > 0, lengths, 1)
    low, high = 0, unit.shape[1]

    def is_singular(count: int) -> bool:
        return (
            count > len(unit)
            or np.linalg.svd(unit[:count, :count], compute_uv=False)[-1] < SINGULAR
        )

    if not high or not is_singular(high):
        return np.empty(0, dtype=int)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_singular(middle) else (middle, high)
    shares = np.abs(np.linalg.svd(unit[:high, :high])[2][-1])
    return np.flatnonzero(shares > np.sqrt(SINGULAR) * shares.max())


def check_not_separated(
    loss: str, outcome: Outcome, matrix: np.ndarray, names: list[str], label: str
) -> None:
    """Refuse an outcome whose loss falls for ever as some coefficients grow.

    The prior alone would then set their size, and no row's error would show how unsure they are.

    References
    ----------
    Albert and Anderson (1984), On the existence of maximum likelihood estimates in logistic
    regression models, Biometrika 71(1).
    """
    if loss not in ("logistic", "hinge", "poisson", "cox") or not names:
        return
    margins = _margins(loss, outcome, matrix)
    if not _has_direction(margins):
        return
    needed = list(range(len(names)))
    for column in reversed(range(len(names))):
        rest = [other for other in needed if other != column]
        if names[column] != "Intercept" and rest and _has_direction(margins[:, rest]):
            needed = rest
    blamed = [names[column] for column in needed if names[column] != "Intercept"] or names
    raise GibbsError(
        f"{label!r} is separated by {format_names(blamed)}: some rows' outcomes are predicted "
        "perfectly, as when a level has no events, so the best coefficient is infinite. Merge "
        "levels, drop the term, or bound it with a prior, such as "
        f"priors={{{blamed[0]!r}: (0, 2.5)}}."
    )


def is_constant_best(y: np.ndarray, x: np.ndarray) -> bool:
    """Tell whether the hinge loss is least where every row is put in the commoner class.

    It is if shares of that class's rows add up to all the other rows.
    """
    common = y == round(y.mean())
    x = np.linalg.qr(x)[0] * np.sqrt(len(x))
    wanted = x[~common].sum(axis=0)
    return linprog(np.zeros(common.sum()), A_eq=x[common].T, b_eq=wanted, bounds=(0, 1)).success


def _margins(loss: str, outcome: Outcome, x: np.ndarray) -> np.ndarray:
    """Return rows m such that the loss never rises along a direction d just if all m·d ≥ 0."""
    y = outcome.y
    if loss == "poisson":
        return np.concatenate([-x, x[y > 0]])
    if outcome.time is None:
        return x * (2 * y - 1)[:, None]
    # Each event must score at least as high as all who are at risk. A chain of pairs implies that.
    strata = np.zeros(len(y)) if outcome.strata is None else outcome.strata
    order = np.lexsort((-y, outcome.time, strata))
    x, y, time, strata = x[order], y[order], outcome.time[order], strata[order]
    rows = np.arange(1, len(y))
    last = np.maximum.accumulate(np.where(y > 0, np.arange(len(y)), -1))[:-1]
    paired = (last >= 0) & (strata[last] == strata[rows])
    tied = paired & (y[rows] > 0) & (time[last] == time[rows])
    differences = x[last] - x[rows]
    return np.concatenate([differences[paired], -differences[tied]])


def _has_direction(margins: np.ndarray) -> bool:
    """Tell whether some direction makes no margin negative, and some positive."""
    margins = np.linalg.qr(margins)[0] * np.sqrt(len(margins))
    gain, active = margins.mean(axis=0), np.empty(0, dtype=int)
    # Rows that are left out only widen the search, so a few hundred usually rule it out.
    while True:
        solution = linprog(-gain, -margins[active], np.zeros(len(active)), bounds=(-1, 1))
        if -solution.fun < MARGIN:
            return False
        values = margins @ solution.x
        violated = np.setdiff1d(np.flatnonzero(values < -MARGIN), active)
        if not len(violated):
            return True
        worst_first = violated[np.argsort(values[violated])]
        active = np.append(active, worst_first[:: -(-len(violated) // ROWS_AT_A_TIME)])
