"""The weighted losses as ArviZ's log_likelihood group."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.verification import guard_evaluation, verify_density
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.validation import to_names
from pymc_gibbs.rewrites.unlearning import find_terms
from pymc_gibbs.sampling.draws import make_dataset, to_points


@guard_evaluation
def compute_log_likelihood(
    idata: xr.DataTree,
    model: Model | None = None,
    *,
    var_names: Any = None,
    extend_inferencedata: bool = True,
) -> xr.DataTree | xr.Dataset:
    """Store minus each term's weighted pointwise losses as its log likelihood, for ``az.psense``.

    They include the learning rates, so their total is what the data add to the log density, and
    power-scaling it changes λ. For predictive scores use `loo`, which leaves the weights out. The
    elements of a joint loss are its rows' contributions, which add up to it.

    Parameters
    ----------
    idata : xarray.DataTree
        Draws of the model's free variables.
    model : pm.Model or bambi.Model, optional
        By default, the model in context.
    var_names : str or sequence of str, optional
        Terms, ``Gibbs`` variables or sites. By default, all the terms.
    extend_inferencedata : bool, default True
        Set the ``log_likelihood`` group of `idata`, and return `idata`. Otherwise return the group.

    Returns
    -------
    xarray.DataTree or xarray.Dataset

    See Also
    --------
    arviz.psense : The sensitivity of each parameter to the power of the loss.
    loo : Leave-one-out scores under any weights.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> idata = pg.sample(model, random_seed=1, progressbar=False)
    >>> pg.compute_log_likelihood(idata, model).log_likelihood["fit"].shape
    (4, 1000, 3)
    """
    measure = read_measure(model, check=False)
    labels = list(measure.terms) if var_names is None else to_names(var_names)
    density, values = Density(measure), {}
    chains = to_points(density, idata)
    points = chains.reshape(-1, density.size)
    verify_density(density, points)
    for name in (name for label in labels for name in find_terms(measure, label)):
        elements = np.arange(density.weights.size)[density.term_slices[name]]
        losses, weights = density.compute_losses(points, elements), density.weights[elements]
        losses[:, weights == 0] = 0
        losses *= -weights
        values[name] = losses.reshape(*chains.shape[:2], *measure.weights[name].shape)
    group = make_dataset(density.measure, values, ["chain", "draw"])
    group = group.assign_coords(
        {dim: idata["posterior"][dim].to_numpy() for dim in ("chain", "draw")}
    )
    if not extend_inferencedata:
        return group
    idata["log_likelihood"] = xr.DataTree(group)
    return idata
