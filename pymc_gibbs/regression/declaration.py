"""A regression that is declared, as in a study file, and not learned from data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.regression.coding import Coding
from pymc_gibbs.regression.columns import Column, imagined_rows
from pymc_gibbs.regression.formula import Formula
from pymc_gibbs.regression.losses import Loss
from pymc_gibbs.regression.regression import (
    PRIOR_WIDTH,
    Regression,
    check_outcome,
    design_for,
    digest,
)


def declare(
    formula: str,
    columns: Mapping[str, Mapping[str, Any]],
    *,
    loss: str = "squared",
    priors: Mapping[str, Any] | None = None,
    prior_width: float = PRIOR_WIDTH,
    **loss_options: Any,
) -> Regression:
    """Define a regression with no data, from values that a file may hold. It runs no code.

    Parameters
    ----------
    formula : str
    columns : dict
        For each predictor, ``{"centre": 60, "scale": 10}`` or ``{"levels": ["f", "m"]}``. A
        ``"range"`` gives a spline its bounds. An outcome in its own units needs a centre and a
        scale too, a count may have a centre, and a binary one may have levels. A transformed
        outcome may be declared under its own text, such as ``"log(wage)"``.
    loss, priors, **loss_options
        As in `fit`. Without ``event``, a binary outcome is 0 and 1, or its second level.
    prior_width : float
    """
    parsed, chosen = Formula.parse(formula), Loss.of(loss, loss_options)
    parsed.check()
    check_outcome(parsed, chosen)
    declared = {name: Column.from_dict(name, given) for name, given in columns.items()}
    coding = Coding.declare(parsed, declared)
    design = design_for(coding, chosen, imagined_rows(coding.columns), check=False)
    design = replace(design, matrix=design.matrix[np.isfinite(design.matrix).all(axis=1)])
    if len(design.matrix) <= len(design.names):
        raise GibbsError(f"{formula!r} is not finite near the declared centres. Check them.")
    chosen = _declared_loss(chosen, coding, declared)
    regression = Regression.of(coding, chosen, design, np.ones(len(design.matrix)), priors)
    # Only what was declared is digested, since computed numbers differ between machines.
    identity = digest(
        [
            formula,
            {name: column.to_dict() for name, column in declared.items()},
            loss,
            loss_options,
            prior_width,
            [prior.to_dict() for prior in regression.priors],
        ]
    )
    return replace(regression, prior_width=prior_width, identity=identity)


def _declared_loss(loss: Loss, coding: Coding, declared: Mapping[str, Column]) -> Loss:
    """Take the outcome's levels or scales from its declaration."""
    last = coding.formula.outcome[-1]
    column = declared.get(last.label, Column())
    if loss.is_binary:
        levels = column.levels
        return (
            loss if levels is None else loss.with_event(pd.Categorical(levels, levels), last.label)
        )
    if column.centre is None and all(name in declared for name in last.names):
        rows = imagined_rows({name: declared[name] for name in last.names})
        column = Column.learn(pd.Series(coding.evaluate(last, rows)))
    if loss.name == "poisson":
        is_known = column.centre is not None and column.centre > 0 and not coding.formula.offsets
        return replace(loss, centre=float(np.log(column.centre or 1))) if is_known else loss
    if column.centre is None or column.scale is None:
        raise GibbsError(f"The outcome {last.label!r} needs a centre and a scale. Declare them.")
    return replace(loss, centre=column.centre, scale=column.scale, spread=column.scale)
