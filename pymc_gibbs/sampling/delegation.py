"""Handing a model to ``pm.sample``, for discrete variables and for options that only it has."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Apply

from pymc_gibbs.density.density import Density
from pymc_gibbs.graph.copying import cast_like, rebuild_node
from pymc_gibbs.graph.indexing import add_index_checks
from pymc_gibbs.graph.lowering import rewrite_nodes
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.reading import Model
from pymc_gibbs.measure.support import compute_discrete_ranges
from pymc_gibbs.measure.validation import to_names
from pymc_gibbs.measure.writing import to_model
from pymc_gibbs.sampling.draws import to_points


def sample_with_pymc(
    model: Model, density: Density, measure: Measure, **options: Any
) -> tuple[Any, xr.DataTree]:
    """Return what ``pm.sample`` returns, and the same draws as a DataTree."""
    # Step methods are chosen by the reference, which a Gibbs variable hides. A step that the user
    # made is tied to the original model.
    if "step" not in options:
        model = to_model(_add_support_guards(measure))
    if (initvals := options.get("initvals")) is not None:
        options["initvals"] = (
            _key_by_name(initvals)
            if isinstance(initvals, dict)
            else list(map(_key_by_name, initvals))
        )
    result = pm.sample(model=model, compute_convergence_checks=False, **options)
    idata = result if isinstance(result, xr.DataTree) else pm.to_inference_data(result, model=model)
    # After Ctrl-C, pm.sample returns the draws that it has, padded with NaN.
    posterior = idata.children.get("posterior")
    if (
        posterior is None
        or posterior.sizes["chain"] < options["chains"]
        or posterior.sizes["draw"] < options["draws"]
        or any(posterior[name].isnull().any() for name in measure.parameters)
    ):
        raise KeyboardInterrupt
    if density.geometry.discrete.any():
        points = to_points(density, idata)
        logp = density.evaluate(points.reshape(-1, density.size), gradient=False).logp
        idata["sample_stats"]["lp"] = ("chain", "draw"), logp.reshape(points.shape[:2])
    return result, idata


def _key_by_name(values: Any) -> Any:
    """Key initial values by name, so that they apply to a copy of the model."""
    return values and dict(zip(to_names(list(values)), values.values()))


def _add_support_guards(measure: Measure) -> Measure:
    """Add index checks, and clip Metropolis proposals to the support before losses read them."""
    ranges = {
        measure.parameters[name].rv: bounds
        for name, bounds in compute_discrete_ranges(measure).items()
    }
    limit = np.iinfo("int32").max

    def clip_to_support(old: Tensor, new: Tensor) -> Tensor:
        lower, upper = (
            np.nan_to_num(end, posinf=limit, neginf=-limit).astype(int) for end in ranges[old]
        )
        return cast_like(new, pt.clip(to_plain_tensor(new), lower, upper))

    def rewrite_node(node: Apply, inputs: list[Tensor]) -> list[Tensor] | None:
        if ranges.keys().isdisjoint(node.inputs):
            return None
        pairs = zip(node.inputs, inputs)
        return rebuild_node(
            node, [clip_to_support(old, new) if old in ranges else new for old, new in pairs]
        )

    measure = measure.with_graphs(rewrite_nodes(measure.graphs, rewrite_node))
    return measure.with_graphs(add_index_checks(measure.graphs, measure.names))
