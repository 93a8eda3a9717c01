"""Checking that variables of one name mean the same thing in two models."""

from typing import Any

import numpy as np

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.graph.traversal import get_value, is_data, list_ancestors
from pymc_gibbs.measure.bambi import PASS_THE_MODEL
from pymc_gibbs.measure.labels import find_label_order
from pymc_gibbs.measure.measure import UNKNOWN_CODING, Measure
from pymc_gibbs.rewrites.priors import ModelPrior


def check_same_layout(name: str, first: ModelPrior, second: ModelPrior) -> None:
    """Require one kind, one shape and the same labels of a variable that two models share."""
    models = f"{first.label!r} and {second.label!r}"
    first_parameter, second_parameter = (
        prior.measure.parameters[name] for prior in (first, second)
    )
    if first_parameter.discrete != second_parameter.discrete:
        raise GibbsError(
            f"{name!r} is discrete in only one of {models}, so neither prior has a density against "
            "the other. Give it priors of one kind."
        )
    first_dims, second_dims = (prior.measure.dims.get(name, ()) for prior in (first, second))
    for first_dim, second_dim in zip(first_dims, second_dims):
        first_labels = _to_python_labels(first.measure.coords.get(first_dim))
        second_labels = _to_python_labels(second.measure.coords.get(second_dim))
        if first_dim != second_dim and first_dim in second_dims:
            raise GibbsError(
                f"{name!r} has the dims {first_dims} and {second_dims} in {models}. Order them "
                "alike."
            )
        if first_labels and second_labels and first_labels != second_labels:
            is_permuted = find_label_order(first_labels, second_labels) is not None
            order = " in another order" if is_permuted else ""
            raise GibbsError(
                f"The dim {second_dim!r} of {name!r} has the labels {format_names(first_labels)} "
                f"in {first.label!r}, but {format_names(second_labels)}{order} in "
                f"{second.label!r}. Build every model with the same coords, or name {name!r} in "
                "local=."
            )
    shapes = [
        prior.measure.compute_shapes([p.rv])[0]
        for prior, p in ((first, first_parameter), (second, second_parameter))
    ]
    if shapes[0] != shapes[1]:
        raise GibbsError(
            f"{name!r} has the shapes {shapes[0]} and {shapes[1]} in {models}. Give it one shape, "
            "or name it in local=."
        )
    if type(first_parameter.rv.type) is not type(second_parameter.rv.type):
        raise GibbsError(
            f"{name!r} is a pymc.dims variable in only one of {models}. Declare it the same way in "
            "both."
        )


def _to_python_labels(labels: Any) -> list[Any]:
    return [
        label.item() if isinstance(label, np.str_ | np.number) else label for label in labels or ()
    ]


def check_same_basis(name: str, first: ModelPrior, second: ModelPrior) -> None:
    """Require that the coefficients of a Gaussian process multiply the same functions in both."""
    process, approximate, _ = name.partition("_hsgp_coeffs")
    process = process.removesuffix("_rotated_")
    if process == name or not all(process in p.measure.deterministics for p in (first, second)):
        return

    def classify_arrays(measure: Measure) -> dict[bytes, bool]:
        """List the process's arrays, each with whether it defines the basis."""
        graph = measure.deterministics[process]
        rows = measure.compute_shapes([graph])[0][:1] if approximate else None
        values = (
            get_value(leaf) for leaf in list_ancestors([graph], measure.names) if is_data(leaf)
        )
        # The centre of inputs that were centred outside the graph is unknown.
        return {
            value.tobytes(): value.shape[:1] != rows or np.allclose(value.max(0), -value.min(0))
            for value in values
            if value.dtype.kind == "f"
        }

    first_arrays, second_arrays = classify_arrays(first.measure), classify_arrays(second.measure)
    if any(
        defines
        for key, defines in (first_arrays | second_arrays).items()
        if key not in first_arrays or key not in second_arrays
    ):
        raise GibbsError(
            f"The basis of the process {process!r} is built on each model's own inputs, so "
            f"{name!r} means something else in {first.label!r} and {second.label!r}. Give the "
            "inputs as pm.Data with one range, compute the basis once for all sites, or name it "
            "in local=."
        )


def check_same_coding(name: str, first: ModelPrior, second: ModelPrior) -> None:
    """Require that a coefficient multiplies the same columns, for the same event, in two models."""
    first_coding, second_coding = (
        prior.measure.parameters[name].coding for prior in (first, second)
    )
    if UNKNOWN_CODING in (first_coding, second_coding):
        raise GibbsError(
            f"What {name!r} means in {first.label!r} and {second.label!r} rests on how Bambi coded "
            f"each data set, which its PyMC model does not say. {PASS_THE_MODEL}"
        )
    if first_coding != second_coding:
        raise GibbsError(
            f"{name!r} has another coding in {first.label!r} "
            f"({first_coding[:300].strip() or 'plain numbers'}) than in {second.label!r} "
            f"({second_coding[:300].strip() or 'plain numbers'}). Code every data set alike: give "
            "transforms fixed constants, knots and bounds, give factors the same levels, and give "
            "a binary outcome as 0 and 1."
        )
