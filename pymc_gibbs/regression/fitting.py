"""From a formula and a data frame to a calibrated fit."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gibbs.calibration.calibration import calibrate
from pymc_gibbs.calibration.result import Calibration
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import (
    CalibrationWarning,
    ConvergenceError,
    GibbsError,
    defer_warnings,
    format_names,
    warn_caller,
)
from pymc_gibbs.regression.estimate import least_loss
from pymc_gibbs.regression.formula import Formula
from pymc_gibbs.regression.identification import is_constant_best
from pymc_gibbs.regression.inputs import Inputs
from pymc_gibbs.regression.losses import Loss
from pymc_gibbs.regression.regression import Regression
from pymc_gibbs.regression.result import Fit
from pymc_gibbs.rewrites.operations import combine
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.sample import sample

# While the linear predictor stays within this many of the loss's scales, the default prior moves a
# mean by under 0.05 standard deviations. A long-tailed column can take log odds into the hundreds.
FARTHEST_REACH = 3.0


@guard_evaluation
def fit(
    formula: str,
    data: Any,
    *,
    loss: str | Callable[[Any, Any], Any] = "squared",
    groups: Any = None,
    counts: Any = None,
    priors: Mapping[str, Any] | None = None,
    coding: Fit | None = None,
    draws: int = 1000,
    random_seed: Seed = None,
    progressbar: bool = True,
    **loss_options: Any,
) -> Fit:
    r"""Fit a regression under any loss, with intervals that hold even if the model is wrong.

    The intervals are for the minimizer of the expected loss,

    .. math:: \beta^* = \arg\min_\beta \mathbb{E}\, \ell(y, x^\top \beta).

    It writes an ordinary PyMC model, and calls ``calibrate(model, method="sandwich")``. Rows with a
    missing value are dropped and counted.

    Parameters
    ----------
    formula : str
        Such as ``"log(wage) ~ bs(age, df=4) + sex * region + offset(log(hours))"``, or
        ``"Surv(time, event) ~ age + strata(centre)"`` for Cox's loss.
    data : data frame
        From pandas or polars, or a dict of columns.
    loss : str or function, default "squared"
        ``"squared"``, ``"huber"``, ``"quantile"``, ``"logistic"``, ``"poisson"``, ``"hinge"`` or
        ``"cox"``. A function takes the tensors ``(y, prediction)``, and gives each row's loss.
    groups : str or array, optional
        The column that names each row's cluster. Only different clusters need be independent.
    counts : str or array, optional
        The column that says how many identical rows each row stands for.
    priors : dict, optional
        By term or by coefficient, in the data's units: a ``.dist()``, or a normal's mean and
        standard deviation. The rest get a prior that is weak on the data's own scale.
    coding : Fit, optional
        An earlier fit of this formula and loss, whose levels, knots, scales and priors to use. Only
        models with one coding can be combined, or updated from one to the other.
    draws : int, default 1000
        The length of each of four chains.
    random_seed : int or Generator, optional
    progressbar : bool, default True
    **loss_options
        ``quantile`` is a number or a list, by default 0.5. ``delta`` is Huber's threshold in the
        outcome's units, by default 1.345 robust scales. ``event`` is the outcome's level that
        counts as 1, by default the second. ``ties`` is ``"efron"`` or ``"breslow"``.

    Returns
    -------
    Fit

    Warns
    -----
    CalibrationWarning
        If the data cannot support an interval, or a prior strongly shifts the estimate.

    See Also
    --------
    calibrate : The same intervals for any PyMC model.
    load : Read a saved fit.
    plot_fit : Plot the fitted curve.

    References
    ----------
    Zellner (1986), On assessing prior distributions and Bayesian regression analysis with g-prior
    distributions, in Bayesian Inference and Decision Techniques.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame({"x": rng.uniform(0, 10, 500), "arm": rng.choice(["a", "b"], 500)})
    >>> data["y"] = 2 * data["x"] + rng.normal(size=500)
    >>> fit = pg.fit("y ~ x + arm", data, loss="quantile", random_seed=1, progressbar=False)
    >>> fit.summary().index.tolist(), round(float(fit.summary().loc["x", "estimate"]), 1)
    (['Intercept', 'x', 'arm[T.b]'], 2.0)
    """
    wrapper: Any = getattr(inspect.currentframe(), "f_back", None)  # That of `guard_evaluation`.
    caller = wrapper.f_back
    scope = ChainMap(caller.f_locals, caller.f_globals, caller.f_builtins)
    chosen, given = Loss.of(loss, loss_options), Inputs.of(formula, data, groups, counts, scope)
    rows, rng = given.rows, make_generator(random_seed)
    if coding is None:
        regression = Regression.learn(
            given.formula, rows, chosen, counts=given.counts, priors=priors, context=given.context
        )
    else:
        regression = _shared(coding, given.formula, chosen, priors)
        regression.check_not_separated(regression.design(rows), regression.outcome(rows))

    options: dict[str, Any] = {"draws": draws, "random_seed": rng, "progressbar": progressbar}
    while True:
        # The loss is defined beyond a prior's bounds, and only there shows its whole curvature.
        unbounded = regression.unbounded()
        model = unbounded.model(rows, counts=given.counts)
        try:
            with defer_warnings() as caught:
                calibration = calibrate(
                    model, method="sandwich", var_names="beta", groups=given.units, **options
                )
        except ConvergenceError as error:
            _blame_ties(regression, rows, error)
            raise
        # A shared prior must stay as it is, and a user's loss need have no minimum to reach.
        reach = regression.reach(calibration.idata)
        if reach <= FARTHEST_REACH or coding is not None or chosen.function is not None:
            break
        regression = regression.widened(reach)
    for warning in caught:
        warn_caller(*warning)

    idata, calibrated, cautions = calibration.idata, calibration.model, calibration.cautions
    if unbounded is not regression:
        calibrated = combine([calibrated], reference=regression.model())
        idata = sample(calibrated, **options)
        cautions = cautions + _pulled(calibration, idata)
    return Fit(
        regression,
        idata,
        estimate=None if regression.priors else least_loss(model, calibration),
        model=calibrated,
        data=rows,
        notes=[given.describe(regression), *cautions],
    )


def _pulled(unbounded: Calibration, idata: xr.DataTree) -> list[str]:
    """Warn of coefficients whose mean a bounded prior takes out of the interval without it."""
    table, means = unbounded.summary, np.mean(idata["posterior"]["beta"].to_numpy(), (0, 1)).ravel()
    names = table.index[(means < table["lower"]) | (means > table["upper"])]
    if names.empty:
        return []
    caution = f"The prior pulls {format_names(names)} out of the interval that the data alone give."
    warn_caller(caution, CalibrationWarning)
    return [caution]


def _blame_ties(regression: Regression, rows: pd.DataFrame, error: ConvergenceError) -> None:
    """Explain the failure of an estimate that sits on one value, whatever the sample."""
    y, name = regression.outcome(rows).y, regression.coding.formula.outcome[0].label
    if regression.loss.name == "hinge" and is_constant_best(y, regression.design(rows)):
        raise GibbsError(
            "No predictor lowers the hinge loss below that of always guessing the commoner level "
            f'of {name!r}. Every slope is then exactly 0, with no interval. Use loss="logistic".'
        ) from error
    values, tied = np.unique(y, return_counts=True)
    # A sample quantile wanders over about the square root of the number of rows.
    if regression.loss.name == "quantile" and tied.max() > np.sqrt(len(y)):
        raise GibbsError(
            f"{name!r} has many ties, such as {tied.max():,} rows at {values[tied.argmax()]:g}. A "
            "quantile that falls on a tie hardly varies between samples, so it has no interval of "
            "this kind. Choose another quantile or loss, or add uniform noise to a count."
        ) from error


def _shared(earlier: Any, formula: Formula, loss: Loss, priors: Any) -> Regression:
    """Take the regression of an earlier fit, if it is the one that is asked for."""
    if not isinstance(earlier, Fit):
        raise GibbsError(f"coding must be an earlier Fit, but is a {type(earlier).__name__}.")
    regression, own = earlier.regression, earlier.regression.loss
    theirs = regression.coding.formula
    if (
        priors is not None
        or theirs.text.split() != formula.text.split()
        or any(
            getattr(own, key) != getattr(loss, key) for key in ("name", "quantile", "delta", "ties")
        )
        or loss.event not in (None, own.event)
    ):
        raise GibbsError(
            f"coding= is a fit of {theirs.text!r} with the loss {own.describe()}. Give the same "
            "formula, loss and options, and no priors, since it brings its own."
        )
    return replace(regression, loss=replace(own, function=loss.function))
