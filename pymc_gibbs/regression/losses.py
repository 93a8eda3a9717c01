"""The losses that `fit` knows: how each reads its outcome, and on what scale it works."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import special, stats

from pymc_gibbs import losses
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.validation import validate_number
from pymc_gibbs.regression.scales import function_scale, residual_scale
from pymc_gibbs.regression.table import Level, as_level, levels_of, tidy, with_levels

# Huber's threshold, in robust scales, that keeps 95% of least squares' efficiency on normal data.
HUBER_THRESHOLD = 1.345
FUNCTION = "function"


@dataclass(frozen=True)
class Family:
    """What a loss takes, what it predicts, and what the exponential of a coefficient is."""

    options: tuple[str, ...]
    predicts: str
    inverse_link: Callable[[np.ndarray], np.ndarray] = np.asarray
    ratio: str | None = None


FAMILIES = {
    "squared": Family((), "mean"),
    "huber": Family(("delta",), "robust mean"),
    "quantile": Family(("quantile",), "quantile"),
    "logistic": Family(("event",), "probability", special.expit, "odds ratio"),
    "poisson": Family((), "mean", np.exp, "rate ratio"),
    "hinge": Family(("event",), "score"),
    "cox": Family(("event", "ties"), "relative risk", np.exp, "hazard ratio"),
    FUNCTION: Family(("event",), "prediction"),
}


@dataclass(frozen=True, eq=False)
class Outcome:
    """The left side of a formula for some rows, with their offset and strata."""

    y: np.ndarray
    offset: np.ndarray
    time: np.ndarray | None = None
    strata: np.ndarray | None = None


@dataclass(frozen=True)
class Loss:
    """A loss with its options and its scales.

    Attributes
    ----------
    name : str
    quantile, delta, ties, function
        The options of `fit`.
    event : label, optional
        The level of a binary outcome that counts as 1.
    levels : list, optional
        All that outcome's levels, where they are known.
    centre, scale : float
        A typical value of the linear predictor, and a bound on how far it varies. They set priors.
    spread : float
        The size of a residual, which makes the loss free of units.
    """

    name: str
    quantile: float | list[float] | None = None
    delta: float | None = None
    ties: str = "efron"
    function: Callable[[Any, Any], Any] | None = None
    event: Level | None = None
    levels: list[Level] | None = None
    centre: float = 0.0
    scale: float = 1.0
    spread: float = 1.0

    @classmethod
    def of(cls, loss: Any, options: Mapping[str, Any]) -> Loss:
        """Check a loss and its options, as the user gave them."""
        known = [name for name in FAMILIES if name != FUNCTION]
        if not callable(loss) and loss not in known:
            raise GibbsError(
                f"loss must be one of {format_names(known)}, or a function of (y, prediction), "
                f"but is {loss!r}."
            )
        name = FUNCTION if callable(loss) else loss
        options = {key: value for key, value in options.items() if value is not None}
        if unknown := [key for key in options if key not in FAMILIES[name].options]:
            raise GibbsError(
                f"The loss {name!r} has no option {format_names(unknown)}. It takes "
                f"{format_names(FAMILIES[name].options) or 'none'}."
            )
        if name == "quantile":
            given = options.get("quantile", 0.5)
            each = sorted(validate_number(q, "Each quantile") for q in np.ravel(given))
            if not each or not 0 < each[0] <= each[-1] < 1 or len({*each}) < len(each):
                raise GibbsError(
                    f"quantile must hold distinct numbers between 0 and 1, but is {given}."
                )
            options["quantile"] = each if np.ndim(given) else each[0]
        if "delta" in options:
            options["delta"] = validate_number(options["delta"], "delta")
            if options["delta"] <= 0:
                raise GibbsError(f"delta must be positive, but is {options['delta']}.")
        if options.get("ties", "efron") not in ("efron", "breslow"):
            raise GibbsError(f"ties must be 'efron' or 'breslow', but is {options['ties']!r}.")
        if "event" in options:
            options["event"] = as_level(options["event"])
        return cls(name, function=loss if callable(loss) else None, **options)

    @property
    def family(self) -> Family:
        return FAMILIES[self.name]

    @property
    def is_binary(self) -> bool:
        return self.name in ("logistic", "hinge", "cox") or self.event is not None

    @property
    def in_outcome_units(self) -> bool:
        return self.name in ("squared", "huber", "quantile")

    @property
    def quantiles(self) -> list[float] | None:
        """The quantiles, if there is a list of them, and so a set of coefficients for each."""
        return self.quantile if isinstance(self.quantile, list) else None

    def with_event(self, values: Any, name: str) -> Loss:
        """Learn the levels of a binary outcome, and which is the event: by default, the second."""
        levels = levels_of(tidy(values, name))
        is_text = any(isinstance(level, str) for level in levels)
        if not self.is_binary and not (self.name == FUNCTION and is_text):
            return self
        if self.event is not None:
            same = [own for own in levels if own == self.event or str(own) == str(self.event)]
            if not same:
                raise GibbsError(
                    f"event is {self.event!r}, but {name!r} holds {format_names(levels)}."
                )
            if len(variants := [own for own in levels if _folded(own) == _folded(same[0])]) > 1:
                raise GibbsError(
                    f"{name!r} spells the event as {format_names(variants)}. Recode them as one."
                )
            return replace(self, event=same[0], levels=levels)
        if any(isinstance(level, float) for level in levels) and len(levels) > 2:
            raise GibbsError(
                f"The loss {self.name!r} needs two levels in {name!r}, which holds fractions. For "
                "proportions, give the events and the other outcomes a row each, and pass counts=."
            )
        if len(levels) > 2:
            raise GibbsError(
                f"The loss {self.name!r} needs two levels in {name!r}, which has "
                f"{format_names(levels)}. Recode it, or name the level that counts as 1 with "
                "event=."
            )
        if len(levels) < 2 and (self.name != "cox" or levels != [1]):
            lack = "It needs events" if self.name == "cox" else "It needs rows of both kinds"
            raise GibbsError(f"{name!r} is {levels[0]!r} in every row. {lack}.")
        folded = [_folded(level) for level in levels]
        # The wrong event turns a logistic fit round, but makes nonsense of a Cox fit.
        if (
            self.name == "cox"
            and is_text
            and folded not in (["no", "yes"], ["false", "true"], ["0", "1"])
        ):
            raise GibbsError(
                f"{name!r} holds {format_names(levels)}. Say which is the event, with event=."
            )
        return replace(self, event=levels[-1] if is_text else max(levels), levels=levels)

    def events(self, values: Any, name: str) -> np.ndarray:
        """Code a binary outcome as 0 and 1. Its levels are those of the coding, not of the rows."""
        values, levels = tidy(values, name), self.levels
        event = 1 if self.event is None else self.event
        if levels is None and event in (0, 1):
            levels = [0, 1]
        elif levels is None:
            # The other level is not declared, so any one will do that is no variant of the event.
            others = [own for own in levels_of(values) if _folded(own) != _folded(event)]
            levels = [
                *[own for own in others if isinstance(own, str) == isinstance(event, str)][:1],
                event,
            ]
        return np.asarray(with_levels(values, levels, name) == event, dtype=float)

    def scaled(self, outcome: Outcome, basis: np.ndarray, counts: np.ndarray, name: str) -> Loss:
        """Learn the scales from rows whose design has the orthonormal `basis`."""
        y, offset = outcome.y, outcome.offset
        if self.function is not None:
            centre, scale, spread = function_scale(self.pointwise, y, offset, counts)
            return replace(self, centre=centre, scale=scale, spread=spread)
        if self.name == "cox":
            return self
        mean = float(np.average(y - offset if self.in_outcome_units else y, weights=counts))
        if self.name == "poisson":
            if mean == 0:
                raise GibbsError(f"{name!r} is 0 in every row, so no rate can be estimated.")
            return replace(
                self, centre=float(np.log(y @ counts) - special.logsumexp(offset, b=counts))
            )
        if self.is_binary:
            if mean == 1:
                raise GibbsError(
                    f"{name!r} is {self.event!r} in every row. It needs rows of both kinds."
                )
            return replace(
                self, centre=float(special.logit(mean) - np.average(offset, weights=counts))
            )
        scale = float(np.sqrt(np.average((y - offset - mean) ** 2, weights=counts)))
        threshold = None if self.name == "squared" else HUBER_THRESHOLD
        spread = residual_scale(y - offset, basis, counts, threshold)
        if not spread > 0 or not scale > 0:
            raise GibbsError(
                f"{name!r} is constant, or the formula fits it exactly, so there is no error to "
                "estimate. Leave out any predictor that is computed from it."
            )
        return replace(self, centre=mean, scale=scale, spread=spread)

    @property
    def threshold(self) -> float:
        """Where Huber's loss turns from quadratic to linear."""
        return HUBER_THRESHOLD * self.spread if self.delta is None else self.delta

    def pointwise(self, y: np.ndarray, prediction: Tensor) -> Tensor:
        """Call the user's function."""
        if self.function is None:
            raise GibbsError(
                "This fit's loss was a function, which a file does not hold. Fit again."
            )
        return self.function(pt.constant(y), prediction)

    def of_rows(self, outcome: Outcome, prediction: Tensor) -> Tensor:
        """Write the loss, scaled to be about a negative log-likelihood."""
        y = outcome.y
        match self.name:
            case "squared":
                return losses.squared(y, prediction) / (2 * self.spread**2)
            case "huber":
                return losses.huber(y, prediction, self.threshold) / (
                    self.spread * min(self.spread, self.threshold)
                )
            case "quantile":
                q = np.array(self.quantile)
                # At this rate the intervals are right for normal errors, before any calibration.
                rate = stats.norm.pdf(stats.norm.ppf(q)) / (q * (1 - q) * self.spread)
                return rate * losses.pinball(y[:, None] if q.ndim else y, prediction, q)
            case "poisson":
                return pt.exp(prediction) - y * prediction + special.gammaln(y + 1)
            case "logistic" | "hinge":
                return getattr(losses, self.name)(y, prediction)
            case "cox":
                ranks = stats.rankdata(outcome.time, "dense")  # A time may then be 0.
                return losses.cox(ranks, y, prediction, strata=outcome.strata, ties=self.ties)
        return self.pointwise(y, prediction) / self.spread

    def describe(self) -> str:
        """Name the loss, for a printout."""
        details = {
            "quantile": f" at {', '.join(map(str, np.ravel(np.array(self.quantile))))}",
            "huber": f" with the threshold {self.threshold:.4g}",
            "cox": f" with {self.ties.title()}'s ties",
        }
        return "your own" if self.name == FUNCTION else self.name + details.get(self.name, "")

    def describe_event(self, name: str) -> str:
        """Say which level of the outcome `name` counts as 1 and, if several count as 0, which."""
        text = f"The event is {name} = {1 if self.event is None else self.event!r}"
        others = [level for level in self.levels or () if level != self.event]
        return f"{text}, against {format_names(others)}." if len(others) > 1 else f"{text}."

    def to_dict(self) -> dict[str, Any]:
        """Describe it in JSON's types, without the user's function."""
        return asdict(replace(self, function=None))


def _folded(level: Level) -> str:
    return str(level).strip().casefold()


def strata_codes(columns: list[Any]) -> np.ndarray | None:
    """Number the combinations of some columns of labels."""
    codes = [pd.factorize(pd.Series(column))[0] for column in columns]
    return np.unique(codes, axis=1, return_inverse=True)[1].ravel() if codes else None
