"""The errors and warnings that pymc_gibbs raises."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type DeferredWarnings = list[tuple[str, type[Warning]]]
_DEFERRED_WARNINGS = ContextVar[DeferredWarnings | None]("deferred_warnings", default=None)


class GibbsError(ValueError):
    """The input does not define the measure that was asked for."""


class ImproperError(GibbsError):
    """The measure has infinite mass, so it is not a probability distribution."""


class ConvergenceError(GibbsError):
    """A Monte Carlo computation did not reach a result that can be trusted."""


class NoSolutionError(GibbsError):
    """No measure with a density against the reference solves the regularized problem.

    Attributes
    ----------
    lam_critical : float
        The least λ at which one does.
    lam_critical_se : float
        Its Monte Carlo standard error.
    """

    def __init__(self, message: str, lam_critical: float, lam_critical_se: float = 0.0) -> None:
        super().__init__(message)
        self.lam_critical = lam_critical
        self.lam_critical_se = lam_critical_se

    def __reduce__(self) -> tuple[type, tuple[str, float, float]]:
        return type(self), (str(self), self.lam_critical, self.lam_critical_se)


class ConvergenceWarning(UserWarning):
    """The draws failed a convergence check."""


class CalibrationWarning(UserWarning):
    """The data cannot support the claim that an interval holds its level."""


def format_names(items: Iterable[object], max_count: int = 8) -> str:
    """Quote the first `max_count` items for an error message, and count the remainder."""
    quoted = [repr(item) for item in items]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the first frame outside this package."""
    if (deferred := _DEFERRED_WARNINGS.get()) is not None:
        deferred.append((message, category))
    else:
        warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


@contextmanager
def defer_warnings() -> Iterator[DeferredWarnings]:
    """Collect this thread's calls to `warn_caller`, without changing the warning filters."""
    deferred: DeferredWarnings = []
    token = _DEFERRED_WARNINGS.set(deferred)
    try:
        yield deferred
    finally:
        _DEFERRED_WARNINGS.reset(token)
