"""A regression without its data: a coding, a loss and priors, which write a PyMC model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure import loss as terms
from pymc_gibbs.measure.metadata import FIT_CODING, get_metadata
from pymc_gibbs.regression.coding import Coding
from pymc_gibbs.regression.design import Design, make_design
from pymc_gibbs.regression.formula import Formula
from pymc_gibbs.regression.identification import check_not_separated, collinear
from pymc_gibbs.regression.losses import Loss, Outcome, strata_codes
from pymc_gibbs.regression.priors import Prior, Standardization, read_priors
from pymc_gibbs.regression.table import as_frame, select

# The default prior's sd for the linear predictor along each direction, in the loss's own scales:
# standard deviations of the outcome, or units of a log. It weighs as about a hundredth of a row.
PRIOR_WIDTH = 10.0


@dataclass(frozen=True, eq=False)
class Regression:
    """All that defines a regression but its rows. Its models for different rows can be combined.

    Attributes
    ----------
    coding : Coding
    loss : Loss
    priors : list of Prior
        The user's own.
    names, terms : list of str
        The name of each coefficient, and the term that it comes from.
    origin : array
        What is taken from each column of the design: its mean for Cox's loss, and otherwise 0.
    root : array
        The triangular factor of the design's second moments about the `origin`.
    ones : array
        The nearest that the design comes to a constant 1, as ``root @ coefficients``.
    prior_width : float
    identity : str
        A digest of all this.
    """

    coding: Coding
    loss: Loss
    priors: list[Prior]
    names: list[str]
    terms: list[str]
    origin: np.ndarray
    root: np.ndarray
    ones: np.ndarray
    prior_width: float = PRIOR_WIDTH
    identity: str = ""

    @classmethod
    def learn(
        cls,
        formula: Formula,
        rows: pd.DataFrame,
        loss: Loss,
        *,
        counts: np.ndarray | None = None,
        priors: Mapping[str, Any] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Regression:
        """Learn the coding and the scales from complete `rows`, as `table.select` gives them."""
        check_outcome(formula, loss)
        coding, last = Coding.learn(formula, rows, counts, context), formula.outcome[-1]
        loss = loss.with_event(coding.evaluate(last, rows), last.label)
        outcome, design = _outcome(coding, loss, rows), design_for(coding, loss, rows)
        counts = np.ones(len(rows)) if counts is None else counts
        if counts.sum() <= len(design.names):
            raise GibbsError(
                f"The formula has {len(design.names)} coefficients, but there are only "
                f"{counts.sum():.0f} complete rows. Use fewer terms or levels."
            )
        regression = cls.of(coding, loss, design, counts, priors, outcome.strata)
        basis = (design.matrix - regression.origin) @ np.linalg.inv(regression.root)
        regression = replace(regression, loss=loss.scaled(outcome, basis, counts, last.label))
        regression.check_not_separated(design.matrix, outcome)
        return replace(regression, identity=digest(regression.to_dict()))

    @classmethod
    def of(
        cls,
        coding: Coding,
        loss: Loss,
        design: Design,
        counts: np.ndarray,
        priors: Mapping[str, Any] | None,
        strata: np.ndarray | None = None,
    ) -> Regression:
        """Set the default prior by a design, whose columns must not be collinear."""
        x, shares = design.matrix, counts / counts.sum()
        origin = shares @ x if loss.name == "cox" else np.zeros(x.shape[1])
        weights = np.sqrt(shares)[:, None]
        factor = np.linalg.qr(weights * np.column_stack([x - origin, np.ones(len(x))]), "r")
        factor = (factor * np.where(np.diag(factor) < 0, -1, 1)[:, None])[: x.shape[1]]
        root = within = factor[:, :-1]
        if strata is not None:
            within = np.linalg.qr(
                weights * (x - x[np.unique(strata, return_index=True)[1]][strata]), "r"
            )
        if len(columns := collinear(within, np.sqrt(shares @ x**2))):
            *others, last = (design.names[column] for column in columns)
            problem = f"is collinear with {format_names(others)}"
            if others in ([], ["Intercept"]):
                problem = "does not vary" + " within the strata" * (strata is not None)
            raise GibbsError(
                f"{last!r} {problem}, so its coefficient cannot be estimated. Leave out the term "
                f"{design.terms[columns[-1]]!r}, or merge its levels."
            )
        own = read_priors(priors, design.names, design.terms)
        return cls(coding, loss, own, design.names, design.terms, origin, root, factor[:, -1])

    @property
    def columns(self) -> list[str]:
        """The columns that the rows must have."""
        return self.coding.needs(self.coding.formula.expressions)

    @property
    def chosen(self) -> list[int]:
        """The positions of the coefficients that have the user's priors."""
        return [column for prior in self.priors for column in prior.columns]

    @cached_property
    def standardization(self) -> Standardization:
        width = self.prior_width * self.loss.scale
        return Standardization.of(self.root, self.loss.centre * self.ones, self.chosen, width)

    def design(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the matrix that multiplies the coefficients, for complete rows."""
        design = design_for(self.coding, self.loss, rows)
        if design.names != self.names:
            raise GibbsError(
                f"These rows give the terms {format_names(design.names)}, not "
                f"{format_names(self.names)}."
            )
        return design.matrix - self.origin

    def outcome(self, rows: pd.DataFrame) -> Outcome:
        """Return the outcome of complete rows, as numbers."""
        return _outcome(self.coding, self.loss, rows)

    def check_not_separated(self, matrix: np.ndarray, outcome: Outcome) -> None:
        """Refuse rows that push a coefficient with the default prior to infinity."""
        rest = [column for column in range(len(self.names)) if column not in self.chosen]
        label = self.coding.formula.outcome[-1].label
        check_not_separated(
            self.loss.name, outcome, matrix[:, rest], [self.names[c] for c in rest], label
        )

    def model(self, data: Any = None, *, counts: np.ndarray | None = None) -> pm.Model:
        """Write the model of some complete rows or, without data, the prior alone.

        The coefficients in the data's units are the Deterministic "beta", and the loss is "loss".
        """
        quantiles, standard = self.loss.quantiles, self.standardization
        dims, shape = (("quantile",), (len(quantiles),)) if quantiles else ((), ())
        coords = {"term": self.names} | ({"quantile": quantiles} if quantiles else {})
        coding = f"{FIT_CODING}, {self.identity[:8]}. To share one, pass coding= to pg.fit"
        with pm.Model(coords=coords, model=None) as model:
            size = standard.default.shape[1]
            parts = [pm.Normal("standardized", shape=(size, *shape))] if size else []
            parts += [p.register((len(p.columns), *shape), model) for p in self.priors]
            for variable in parts:
                get_metadata(variable, parts).coding = coding
            free = pt.concatenate(parts) if len(parts) > 1 else parts[0]
            slopes = np.column_stack([standard.default, standard.own])
            by_row = (slice(None), None) if quantiles else slice(None)
            pm.Deterministic(
                "beta", standard.shift[by_row] + pt.dot(slopes, free), dims=("term", *dims)
            )
            if data is not None:
                rows = select(as_frame(data), self.columns)
                if missing := [name for name in rows if rows[name].isna().any()]:
                    raise GibbsError(
                        f"{format_names(missing)} has missing values. Drop those rows."
                    )
                x, outcome = self.design(rows), self.outcome(rows)
                prediction = (outcome.offset + x @ standard.shift)[by_row] + pt.dot(
                    x @ slopes, free
                )
                extra: dict[str, Any] = {} if counts is None else {"counts": counts}
                terms.Loss("loss", self.loss.of_rows(outcome, prediction), **extra)
        return model

    def reach(self, idata: xr.DataTree) -> float:
        """Return how far some draws take the linear predictor from its centre, in loss scales."""
        if "standardized" not in idata["posterior"]:
            return 0.0
        squares = np.square(idata["posterior"]["standardized"].to_numpy()).sum(axis=2)
        return self.prior_width * float(np.sqrt(squares.mean(axis=(0, 1)).max()))

    def widened(self, factor: float) -> Regression:
        """Make the default prior wider."""
        wider = replace(self, loss=replace(self.loss, scale=factor * self.loss.scale))
        return replace(wider, identity=digest(wider.to_dict()))

    def unbounded(self) -> Regression:
        """Put a weak normal in place of each of the user's priors that has bounds."""
        if all(prior.dist is None for prior in self.priors):
            return self
        model, default = self.model(), replace(self, priors=[]).standardization
        sds, priors = np.linalg.norm(default.default, axis=1), []
        for prior in self.priors:
            weak = (float(default.shift[prior.columns].mean()), float(sds[prior.columns].max()))
            is_bounded = model.rvs_to_transforms[model[prior.name]] is not None
            priors.append(replace(prior, normal=weak, dist=None) if is_bounded else prior)
        is_same = all(new is old for new, old in zip(priors, self.priors))
        return self if is_same else replace(self, priors=priors)

    def describe_priors(self) -> list[str]:
        """Give each coefficient's prior. A default one is given with the user's terms at zero."""
        standard = self.standardization
        sds = np.linalg.norm(standard.default, axis=1)
        means = np.where(np.abs(standard.shift) > 1e-6 * sds, standard.shift, 0)
        own = {column: prior.text for prior in self.priors for column in prior.columns}
        return [
            own.get(at, f"Normal({mean:.3g}, {sd:.3g})")
            for at, (mean, sd) in enumerate(zip(means, sds))
        ]

    def to_dict(self) -> dict[str, Any]:
        """Describe it in JSON's types."""
        return {
            **{key: getattr(self, key) for key in ("names", "terms", "prior_width", "identity")},
            **{key: getattr(self, key).tolist() for key in ("origin", "root", "ones")},
            "coding": self.coding.to_dict(),
            "loss": self.loss.to_dict(),
            "priors": [prior.to_dict() for prior in self.priors],
        }

    @classmethod
    def from_dict(
        cls,
        stored: Mapping[str, Any],
        context: Mapping[str, Any] | None = None,
        *,
        trusted: bool = False,
    ) -> Regression:
        """Restore what `to_dict` gave. Unless it is `trusted`, check that it runs no code."""
        return cls(
            **{key: stored[key] for key in ("names", "terms", "prior_width", "identity")},
            origin=np.array(stored["origin"], dtype=float),
            root=np.array(stored["root"], dtype=float),
            ones=np.array(stored["ones"], dtype=float),
            coding=Coding.from_dict(stored["coding"], context, trusted=trusted),
            loss=Loss(**stored["loss"]),
            priors=[Prior(**prior) for prior in stored["priors"]],
        )


def digest(value: Any) -> str:
    """Identify a value of JSON's types."""
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def check_outcome(formula: Formula, loss: Loss) -> None:
    """Require that Cox's loss and Cox's terms come together."""
    if loss.name == "cox" and len(formula.outcome) == 1:
        raise GibbsError('The loss "cox" needs the outcome Surv(time, event).')
    if loss.name != "cox" and (len(formula.outcome) > 1 or formula.strata):
        raise GibbsError('Surv() and strata() belong to a Cox model. Pass loss="cox".')


def design_for(coding: Coding, loss: Loss, rows: pd.DataFrame, *, check: bool = True) -> Design:
    """Make the design. Cox's baseline hazard takes the place of the intercept."""
    is_cox = loss.name == "cox"
    own = [(), *filter(None, coding.formula.terms)] if is_cox else coding.formula.terms
    if len(own) == is_cox:
        raise GibbsError(f"The formula {coding.formula.text!r} has no coefficient. Add a term.")
    design = make_design(coding, own, rows, check=check)
    return Design(design.matrix[:, is_cox:], design.names[is_cox:], design.terms[is_cox:])


def _outcome(coding: Coding, loss: Loss, rows: pd.DataFrame) -> Outcome:
    formula, last = coding.formula, coding.formula.outcome[-1]
    y = (
        loss.events(coding.evaluate(last, rows), last.label)
        if loss.is_binary
        else coding.numbers(last, rows)
    )
    if loss.name == "poisson" and y.min() < 0:
        raise GibbsError(f"The loss 'poisson' needs counts, but {last.label!r} holds {y.min():g}.")
    time = coding.numbers(formula.outcome[0], rows) if loss.name == "cox" else None
    if time is not None and time.min() < 0:
        raise GibbsError(
            f"The times in {formula.outcome[0].label!r} must not be negative, but one is "
            f"{time.min():g}. Drop or recode those rows."
        )
    strata = strata_codes([coding.evaluate(own, rows) for own in formula.strata])
    return Outcome(y, coding.offset(rows), time, strata)
