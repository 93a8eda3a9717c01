"""Running maxima and discounted sums, from which a cumulative log-sum-exp is built."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, FunctionGraph, Op, node_rewriter
from pytensor.graph.rewriting.basic import dfs_rewriter

from pymc_gibbs.losses.inputs import Tensor


class Recurrence(Op):
    """Along two vectors, ``r[i] = x[i] + c[i] * r[i - 1]``, starting from ``x[0]``.

    With `maximum` it is ``max(x[i], r[i - 1])``, which restarts wherever ``c[i]`` is zero.
    That serves only as a shift against overflow, so it has no gradient.
    """

    __props__ = ("maximum",)

    def __init__(self, maximum: bool) -> None:
        self.maximum = maximum

    def make_node(self, values: Any, carried: Any) -> Apply:
        inputs = [pt.as_tensor(vector).astype("float64") for vector in (values, carried)]
        return Apply(self, inputs, [inputs[0].type()])

    def evaluate_batches(self, values: np.ndarray, carried: np.ndarray) -> np.ndarray:
        """Run along each row of two matrices, either of which may have one row for all."""
        result = np.array(np.broadcast_arrays(values, carried)[0], order="C")
        _compile_recurrence()(result, np.require(carried, requirements=["C", "W"]), self.maximum)
        return result

    def perform(self, node: Apply, inputs: Any, output_storage: Any) -> None:
        [output_storage[0][0]] = self.evaluate_batches(*(vector[None] for vector in inputs))

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        return shapes[:1]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[not self.maximum]] * 2

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Tensor]:
        if self.maximum:
            return [DisconnectedType()() for _ in inputs]
        following = pt.concatenate([inputs[1][1:], [0.0]])
        adjoint = self(cotangents[0][::-1], following[::-1])[::-1]
        return [adjoint, adjoint * shift_right(outputs[0])]


def shift_right(vector: Tensor) -> Tensor:
    """Shift a vector by one index, with zero as its first element."""
    return pt.concatenate([pt.zeros(1, vector.dtype), vector[:-1]])


def _run_recurrence(result: np.ndarray, carried: np.ndarray, maximum: bool) -> None:
    for point in range(len(result)):
        r, c = result[point], carried[point % len(carried)]
        for i in range(1, len(r)):
            if c[i] != 0:
                r[i] = max(r[i], r[i - 1]) if maximum else r[i] + c[i] * r[i - 1]


@cache
def _compile_recurrence() -> Callable[..., None]:
    """Compile the loop and register it with PyTensor. numba is imported late, as it is slow."""
    import numba
    from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

    run = numba.njit(nogil=True)(_run_recurrence)

    @register_funcify_default_op_cache_key(Recurrence)
    def build_numba_function(op: Recurrence, **_: Any) -> Any:
        maximum = op.maximum

        @numba_njit
        def run_recurrence(values: np.ndarray, carried: np.ndarray) -> np.ndarray:
            result = values.copy()
            run(result.reshape(1, -1), carried.copy().reshape(1, -1), maximum)
            return result

        return run_recurrence

    return run


@node_rewriter([Recurrence])
def register_for_numba(fgraph: FunctionGraph, node: Apply) -> None:
    """Register the loop with numba, before a graph that contains it is compiled."""
    _compile_recurrence()


@node_rewriter([Recurrence])
def register_for_jax(fgraph: FunctionGraph, node: Apply) -> None:
    """Register the loop with JAX, which is optional, once a graph is compiled for it."""
    from jax import lax, numpy
    from pytensor.link.jax.dispatch import jax_funcify

    @jax_funcify.register(Recurrence)
    def build_jax_function(op: Recurrence, **_: Any) -> Any:
        def run_step(before: Any, row: Any) -> Any:
            value, carried = row
            after = numpy.maximum(value, before) if op.maximum else value + carried * before
            return (numpy.where(carried == 0, value, after),) * 2

        start = numpy.float64(-np.inf if op.maximum else 0)
        return lambda *vectors: lax.scan(run_step, start, vectors)[1]


optdb.register("recurrence_for_numba", dfs_rewriter(register_for_numba), "numba", position=100)
optdb.register("recurrence_for_jax", dfs_rewriter(register_for_jax), "jax", position=100)
