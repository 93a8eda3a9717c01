"""Properties of PyMC's random variables: log density, support, total mass and forward draws."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import discrete, multivariate
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.distribution import DiracDeltaRV, PartialObservedRV
from pymc.distributions.transforms import _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import _logprob
from pymc.logprob.basic import conditional_logp
from pymc.pytensorf import compile as compile_pymc
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile import Mode
from pytensor.graph import Constant
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random import basic
from pytensor.tensor.random.op import RandomVariable

from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.lowering import MAX_SHAPE_LENGTH
from pymc_gibbs.graph.traversal import (
    compute_signature,
    get_inputs,
    get_op,
    get_value,
    is_data,
    is_random,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor

_COUNTS = basic.PoissonRV | basic.NegBinomialRV | basic.GeometricRV | discrete.DiscreteWeibullRV


def get_distribution_op(rv: Tensor) -> Any:
    """Return a variable's distribution, whether or not it has named dims."""
    return getattr(get_op(rv), "core_op", get_op(rv))


def is_built_in(rv: Tensor) -> bool:
    """Return whether a variable is drawn in one step from a family that PyMC defines."""
    return isinstance(get_op(rv), RandomVariable) and not isinstance(get_op(rv), CustomDistRV)


def build_log_density(variable: Tensor, variables: Collection[Tensor]) -> Tensor:
    """Return the pointwise log density of a model's random variable, given the other `variables`.

    The result is written on those variables themselves, as a Potential is.
    """
    node = variable.owner
    if is_built_in(variable):
        return _logprob(node.op, (variable,), *map(_fold_broadcast_scalar, node.inputs))
    # Imputation can split one distribution into an observed and an unobserved output.
    valued = [output for output in node.outputs if output in variables]
    # PyMC rewrites the graph that it is given, which would lose its Deterministics and its data.
    parents = {parent: parent.type() for parent in _iter_parameters(node.inputs, variables)}
    values = {output: output.type() for output in valued}
    detached = substitute(valued, parents)
    densities = conditional_logp(dict(zip(detached, values.values())), warn_rvs=False)
    originals = {placeholder: original for original, placeholder in (parents | values).items()}
    return to_plain_tensor(substitute([densities[values[variable]]], originals)[0])


def _fold_broadcast_scalar(parameter: Tensor) -> Tensor:
    """Fold a broadcast scalar into a constant, so that a logp can detect an infinite bound."""
    *steps, leaf = list_ancestors([parameter])
    if (
        steps
        and isinstance(leaf, Constant)
        and all(isinstance(get_op(s), DimShuffle) for s in steps)
    ):
        return (
            pt.constant(leaf.data.reshape(parameter.type.shape))
            if leaf.data.size == 1
            else parameter
        )
    return parameter


def _iter_parameters(inputs: Sequence[Tensor], variables: Collection[Tensor]) -> Iterator[Tensor]:
    """Yield the parameters of a distribution and its components, except literals and shapes."""
    for parameter in inputs:
        graph = list_ancestors([parameter], variables)
        if any(is_random(ancestor) and ancestor not in variables for ancestor in graph):
            yield from _iter_parameters(get_inputs(parameter), variables)
        elif any(ancestor in variables for ancestor in graph) or (
            parameter.owner is not None
            and any(
                is_data(v)
                and get_value(v).size > ("int" in parameter.type.dtype) * MAX_SHAPE_LENGTH + 1
                for v in graph
            )
        ):
            yield parameter


def get_size_inputs(rv: Tensor) -> list[Tensor]:
    """List the inputs that give a random variable the length of its first axis, if any do."""
    node = rv.owner
    if isinstance(node.op, TruncatedRV):
        return get_size_inputs(node.op.base_rv_op.make_node(*node.inputs[:-2]).default_output())
    if hasattr(node.op, "size_params"):
        return list(node.op.size_params(node)[:1])
    has_size = isinstance(node.op, RandomVariable) or getattr(node.op, "extended_signature", None)
    size = node.op.size_param(node) if has_size else None
    return [] if size is None else [size]


def get_default_transform(rv: Tensor) -> Any:
    """Return the transform that maps the whole support of a distribution to the real line."""
    return None if hasattr(rv.type, "dims") else _default_transform(rv.owner.op, rv)


def is_support_restricted(rv: Tensor, transform: Any) -> bool:
    """Return whether a transform may leave out part of the support, as ``ordered`` does."""
    if transform is None:
        return False
    if hasattr(rv.type, "dims"):
        return transform.name not in ("log", "logodds", "simplex", "zerosum", "interval")
    default = get_default_transform(rv)
    if type(default) is not type(transform) or transform.name == "chain":
        return True
    forms = [
        compute_signature([t.forward(rv, *rv.owner.inputs)], {rv: "rv"})
        for t in (default, transform)
    ]
    return forms[0] != forms[1]


def can_be_improper(rv: Tensor) -> bool:
    """Return whether a distribution is not known to have a finite mass."""
    unknown = FlatRV | HalfFlatRV | multivariate.ICARRV | CustomDistRV | PartialObservedRV
    return isinstance(get_distribution_op(rv), unknown)


def has_negative_scales(rv: Tensor) -> bool:
    """Return whether an LKJCholeskyCov prior puts mass on negative standard deviations."""
    if not isinstance(get_op(rv), multivariate._LKJCholeskyCovRV):
        return False
    return getattr(get_default_transform(get_inputs(rv)[-1]), "name", None) not in (
        "log",
        "logodds",
    )


def get_discrete_bounds(rv: Tensor) -> tuple[Any, Any]:
    """Return graphs of the minimum and maximum of a discrete variable, which may be ±inf."""
    node, op = rv.owner, get_distribution_op(rv)
    if isinstance(op, TruncatedRV | CensoredRV):
        lower, upper = node.inputs[-2:] if isinstance(op, TruncatedRV) else node.inputs[1:3]
        is_count = isinstance(getattr(op, "base_rv_op", None), _COUNTS)
        return (pt.maximum(lower, 0) if is_count else lower), upper
    if isinstance(op, basic.BernoulliRV):
        return 0, 1
    if isinstance(op, basic.CategoricalRV):
        return 0, to_plain_tensor(node.op.dist_params(node)[0]).shape[-1] - 1
    if isinstance(op, basic.BinomialRV | basic.BetaBinomialRV):
        return 0, node.op.dist_params(node)[0]
    if isinstance(op, basic.MultinomialRV | multivariate.DirichletMultinomialRV):
        return 0, node.op.dist_params(node)[0][..., None]
    if isinstance(op, basic.HyperGeometricRV):
        return 0, node.op.dist_params(node)[2]
    if isinstance(op, discrete.DiscreteUniformRV):
        return tuple(node.op.dist_params(node))
    if isinstance(op, DiracDeltaRV):
        return node.inputs[-1], node.inputs[-1]
    return (int(isinstance(op, basic.GeometricRV)) if isinstance(op, _COUNTS) else -np.inf), np.inf


def draw_repeatedly(vector: Tensor, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Draw a random vector repeatedly, in Python. A draw that fails is NaN."""
    [vector] = substitute([vector], {}, copy=True)
    reseed_rngs(find_rng_nodes([vector]), int(rng.integers(2**62)))
    mode = Mode(linker="py", optimizer="fast_compile")
    function = compile_pymc([], vector, mode=mode, random_seed=False)
    draws = np.full(shape, np.nan)
    for row in draws:
        # The inverse of a gamma draw that underflowed raises.
        with suppress(ZeroDivisionError), np.errstate(all="ignore"):
            row[:] = function()
    return draws


def create_empty_model(
    coords: Mapping[str, Sequence[Any]], lengths: Mapping[str, Tensor]
) -> pm.Model:
    """Create a model whose dims have the given graphs as their lengths."""
    model = pm.Model(model=None)
    model._coords.update(coords)
    model._dim_lengths.update(lengths)
    return model


def is_fixed_dist(dist: Any) -> bool:
    """Return whether something is a ``.dist()`` with no random parameter."""
    if not (hasattr(dist, "owner") and is_random(dist) and dist.name is None):
        return False
    # A mixture holds its components, which are not parameters.
    parents = [v for v in list_ancestors(get_inputs(dist)) if is_random(v)]
    return not any(v.name or is_built_in(dist) for v in parents)
