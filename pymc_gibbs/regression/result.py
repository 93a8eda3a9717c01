"""A fitted regression: its table, its predictions and its file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_gibbs.errors import GibbsError, format_names, warn_caller
from pymc_gibbs.measure.validation import validate_probability
from pymc_gibbs.regression.files import read_file, write_file
from pymc_gibbs.regression.losses import FUNCTION
from pymc_gibbs.regression.regression import Regression
from pymc_gibbs.regression.table import as_frame, select
from pymc_gibbs.results import CloudpickleMixin, PrintableResult
from pymc_gibbs.sampling.convergence import PASSED

# Predictions are made in blocks of about this many numbers, to bound their memory.
BLOCK = 2**22


class Fit(CloudpickleMixin, PrintableResult):
    """What `fit` and `load` return.

    Attributes
    ----------
    idata : xarray.DataTree
        The calibrated draws. ``"beta"`` holds the coefficients in the data's units, along the dim
        ``"term"``. The other variables are those that the model samples.
    data : pandas.DataFrame or None
        The rows and columns that were used.
    notes : list of str
        What the printout says about the rows and the intervals.
    """

    def __init__(
        self,
        regression: Regression,
        idata: xr.DataTree,
        *,
        estimate: Any = None,
        model: pm.Model | None = None,
        data: pd.DataFrame | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """Wrap draws of ``regression.model(...)``, from wherever they come.

        Without an `estimate` of "beta", it is their mean.
        """
        beta = idata["posterior"].data_vars.get("beta") if "posterior" in idata.children else None
        labels = {"term": regression.names, "quantile": regression.loss.quantiles}
        if beta is None or any(
            own and (dim not in beta.dims or beta[dim].to_numpy().tolist() != own)
            for dim, own in labels.items()
        ):
            raise GibbsError(
                f"The draws must hold 'beta', with the terms {format_names(regression.names)}."
            )
        self.regression, self.idata, self.data, self.notes = regression, idata, data, list(notes)
        self._model = model
        mean = self._draws().mean(axis=2)
        self._estimate = mean if estimate is None else np.transpose(estimate).reshape(mean.shape)

    @property
    def model(self) -> pm.Model:
        """The calibrated model, for any other function of this package or of PyMC."""
        if self._model is None:
            rows = "its rows" if self.data is None else "fit.data"
            raise GibbsError(
                "This fit has draws but no model: a model is code, which a file does not hold. To "
                f"get one, call pg.fit on {rows} with the same formula and options, and coding=fit."
            )
        return self._model

    def _draws(self) -> np.ndarray:
        """Return the coefficients in the shape (quantiles, terms, draws)."""
        beta = self.idata["posterior"]["beta"].transpose(..., "term", "chain", "draw")
        return beta.to_numpy().reshape(
            -1, beta.sizes["term"], beta.sizes["chain"] * beta.sizes["draw"]
        )

    def _table(self, columns: Mapping[str, np.ndarray], index: pd.Index) -> pd.DataFrame:
        """Lay out arrays of shape (quantiles, rows)."""
        tables = [pd.DataFrame(dict(zip(columns, own)), index) for own in zip(*columns.values())]
        quantiles = self.regression.loss.quantiles
        return pd.concat(tables, keys=quantiles, names=["quantile"]) if quantiles else tables[0]

    def summary(self, ci_prob: float = 0.95, *, ratios: bool = False) -> pd.DataFrame:
        """Tabulate the coefficients, in the data's units.

        The estimate minimizes the loss, as a classical one does. Under priors of your own, it is
        the posterior mean. The rest is from the calibrated draws.

        Parameters
        ----------
        ci_prob : float, default 0.95
            The probability of the equal-tailed intervals.
        ratios : bool, default False
            Show odds, rate or hazard ratios. Their ``se`` is by the delta method.

        Returns
        -------
        pandas.DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, indexed by term. With several
            quantiles, the quantile is the first level of the index.
        """
        draws, loss = self._draws(), self.regression.loss
        estimate, se = self._estimate, draws.std(axis=2, ddof=1)
        lower, upper = np.quantile(draws, _tails(ci_prob), axis=2)
        if ratios:
            if loss.family.ratio is None:
                raise GibbsError(
                    f"ratios are for the losses 'logistic', 'poisson' and 'cox', not {loss.name!r}."
                )
            with np.errstate(over="ignore"):
                estimate, lower, upper = np.exp([estimate, lower, upper])
            se = se * estimate
        columns = {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
        return self._table(columns, pd.Index(self.regression.names, name="term"))

    def predict(self, new_data: Any = None, ci_prob: float = 0.95) -> pd.DataFrame:
        """Give the fitted mean, probability, quantile or relative risk, with its interval.

        The interval is for that fitted value, and not for a new outcome. A relative risk is
        against the mean of the design's columns. The hinge loss, and your own, give the linear
        predictor.

        Parameters
        ----------
        new_data : data frame, optional
            By default, the rows of the fit. A row with a missing value gets NaN.
        ci_prob : float, default 0.95

        Returns
        -------
        pandas.DataFrame
            The columns ``estimate``, ``lower`` and ``upper``, with the index of `new_data`. With
            several quantiles, the quantile is the first level of the index. They never cross.

        References
        ----------
        Chernozhukov, Fernández-Val and Galichon (2010), Quantile and probability curves without
        crossing, Econometrica 78(3).
        """
        if new_data is None and self.data is None:
            raise GibbsError("This fit holds no rows, so predict needs new_data.")
        frame, tails = as_frame(self.data if new_data is None else new_data), _tails(ci_prob)
        regression, coding, draws = self.regression, self.regression.coding, self._draws()
        rows = select(
            frame, coding.needs([*coding.formula.factors.values(), *coding.formula.offsets])
        )
        rows = rows[rows.notna().all(axis=1)]
        result = np.full((3, len(draws), len(frame)), np.nan)
        if len(rows):
            x, offset, at = regression.design(rows), coding.offset(rows), rows.index.to_numpy()
            result[0][:, at] = self._estimate @ x.T
            step = max(BLOCK // draws[:, 0].size, 1)
            for block in (slice(start, start + step) for start in range(0, len(x), step)):
                result[1:, :, at[block]] = np.quantile(np.sort(x[block] @ draws), tails, axis=2)
            result[:, :, at] += offset
        with np.errstate(over="ignore"):
            result = regression.loss.family.inverse_link(np.sort(result, axis=1))
        return self._table(dict(zip(["estimate", "lower", "upper"], result)), frame.index)

    def profile(
        self, column: str, *, at: Mapping[str, Any] | None = None, ci_prob: float = 0.95
    ) -> pd.DataFrame:
        """Predict along one column, as `plot_fit` draws it.

        Parameters
        ----------
        column : str
            It runs over its range, or its levels.
        at : dict, optional
            Values for other columns. By default, each is at its mean or its first level.
        ci_prob : float, default 0.95

        Returns
        -------
        pandas.DataFrame
            As from `predict`, indexed by the values of `column`.
        """
        coding, at = self.regression.coding, dict(at or {})
        known = coding.needs([*coding.formula.factors.values(), *coding.formula.offsets])
        unknown = [name for name in at if name not in known]
        if unknown := unknown if column in coding.columns else [column]:
            raise GibbsError(
                f"{format_names(unknown)} is no predictor. Choose among "
                f"{format_names(coding.columns)}."
            )
        if column in at or not all(map(np.isscalar, at.values())):
            raise GibbsError(
                f"at must give one value for each of some other columns than {column!r}."
            )
        grid = pd.Index(coding.columns[column].grid(), name=column)
        return self.predict(pd.DataFrame(coding.typical | at | {column: grid}, index=grid), ci_prob)

    def save(self, path: str | os.PathLike[str], *, data: bool = False) -> None:
        """Write one netCDF file, which `load` and ``az.from_netcdf`` open.

        Parameters
        ----------
        path : str or path
        data : bool, default False
            Store the rows of the fit too.

        Warns
        -----
        UserWarning
            If the fit uses code of yours, which a file cannot hold. It says what loading will need.
        """
        if data and self.data is None:
            raise GibbsError("This fit holds no rows, so save it without data=True.")
        coding = self.regression.coding
        own = ", ".join(f"{name!r}: {name}" for name in coding.context)
        needs = [f"context={{{own}}}"] * bool(own)
        needs += ["trusted=True"] * bool(coding.formula.refused(coding.context))
        if needs:
            message = (
                f"The formula runs code of yours. Load it with pg.load(path, {', '.join(needs)})."
            )
            warn_caller(message)
        elif self.regression.loss.name == FUNCTION:
            warn_caller(
                "The file does not hold your loss function. Loading needs nothing more to "
                "summarize and predict, but you will need the function to fit again."
            )
        contents: dict[str, Any] = {"regression": self.regression.to_dict(), "notes": self.notes}
        contents["estimate"] = self._estimate.T.tolist()
        write_file(path, self.idata, contents, self.data if data else None)

    def _get_sections(self) -> list[str | pd.DataFrame]:
        regression, loss = self.regression, self.regression.loss
        lines = [regression.coding.formula.text, f"Loss: {loss.describe()}."]
        if loss.is_binary:
            lines[1] += " " + loss.describe_event(regression.coding.formula.outcome[-1].label)
        convergence = self.idata["posterior"].attrs.get("convergence", PASSED)
        lines += [*self.notes, *[convergence] * (convergence != PASSED)]
        table = self.summary()
        if loss.family.ratio:
            table[loss.family.ratio] = self.summary(ratios=True)["estimate"]
        table["prior"] = regression.describe_priors() * len(loss.quantiles or [None])
        return [*lines, table.rename(columns={"lower": "2.5%", "upper": "97.5%"})]


def _tails(ci_prob: float) -> list[float]:
    validate_probability(ci_prob, "ci_prob")
    return [(1 - ci_prob) / 2, (1 + ci_prob) / 2]


def load(
    path: str | os.PathLike[str], *, context: Mapping[str, Any] | None = None, trusted: bool = False
) -> Fit:
    """Open a fit that `Fit.save` wrote. It can summarize, predict and plot, and runs no code.

    Parameters
    ----------
    path : str or path
    context : dict, optional
        Your own functions that the formula calls, by name.
    trusted : bool, default False
        Accept a formula with any Python in it. Use this only for a file that you wrote yourself.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import tempfile
    >>> data = pd.DataFrame({"x": np.arange(100), "y": np.arange(100) + np.tile([-1, 1], 50)})
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pg.fit("y ~ x", data, random_seed=1, progressbar=False).save(f"{directory}/fit.nc")
    ...     pg.load(f"{directory}/fit.nc").predict({"x": [40]})["estimate"].round().tolist()
    [40.0]
    """
    idata, contents, data = read_file(path)
    try:
        regression = Regression.from_dict(contents["regression"], context, trusted=trusted)
        return Fit(
            regression, idata, estimate=contents["estimate"], data=data, notes=contents["notes"]
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise GibbsError(f"{path} is damaged ({error!r}). Save the fit again.") from error
