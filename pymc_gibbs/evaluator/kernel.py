"""Compiling a graph to a C function of one point, for NUTS and for graphs with loops.

The data are arguments, not constants. So the machine code that PyTensor caches on disk serves
every model of the same structure, and nothing is left to compile on a later call.
"""

import ctypes
import warnings
from collections.abc import Sequence
from hashlib import sha256
from threading import RLock
from typing import Any

import numpy as np
from pytensor import config
from pytensor.compile import In, get_mode
from pytensor.compile.aliasing import add_supervisor_to_fgraph
from pytensor.graph import FunctionGraph

from pymc_gibbs.graph.indexing import add_index_checks
from pymc_gibbs.losses.inputs import Tensor

# The signature is that of a nutpie log density. `table` holds the point count, the length of the
# vector output, the rank and address of the preconditioner, and then each array's address and
# shape. The arrays are packed outside the `try`, where numba cannot compile a call of over 30
# arguments. The loop is outside it too, or exceptions would not be caught.
_SOURCE = """
def kernel(size, points_, vectors_, scalars_, table_):
    table = carray(table_, ({table_size},), np.int64)
    count, width = table[0], table[1]
    points = carray(points_, (count, np.int64(size)))
    scalars = carray(scalars_, (count,))
    vectors = carray(vectors_, (count, width))
    preconditioner = carray(pointer(table[3]), (table[2], 2, np.int64(size)), np.float64)
{arrays}
    arrays = ({arguments})
    status = 0
    for i in range(count):
        scalars[i] = np.nan
        point = points[i].copy()
        precondition(point, preconditioner, 0)
        try:
            scalar, vector = function(*((point,) + arrays))
        except Exception:
            return 1
        scalars[i] = total = scalar.item()
        for j in range(width):
            vectors[i, j] = vector[j]
            total += vector[j]
        precondition(vectors[i], preconditioner, 1)
        if not np.isfinite(total):
            status = 3
    return status
"""
# Compiling changes the warning filters, and worker threads may ask for one kernel at once.
COMPILE_LOCK = RLock()
_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)


def get_numba_options() -> tuple[bool, bool]:
    """Return PyTensor's settings for fast math and for the disk cache. Caches are keyed on them."""
    return config.numba__fastmath, config.numba__cache


def precondition_in_place(vector: np.ndarray, preconditioner: np.ndarray, side: int) -> None:
    """Add ``a * (b @ vector)`` for each pair (a, b) of `preconditioner`. `side` 1 transposes it.

    The a of one pair must be orthogonal to the b of every other.
    """
    for k in range(len(preconditioner)):
        projection = 0.0
        for j in range(len(vector)):
            projection += preconditioner[k, 1 - side, j] * vector[j]
        for j in range(len(vector)):
            vector[j] += preconditioner[k, side, j] * projection


class Kernel:
    """A compiled function from a point to a scalar and a vector.

    Indices that depend on the point are checked as it runs. The caller must check the others.

    Parameters
    ----------
    point : vector
        The input that varies within a batch.
    outputs : pair of tensors
        The scalar and the vector.
    arguments : sequence of tensors
        The other inputs, which are fixed within a batch.
    """

    def __init__(
        self, point: Tensor, outputs: Sequence[Tensor], arguments: Sequence[Tensor]
    ) -> None:
        self.dtypes = [argument.dtype for argument in arguments]
        with COMPILE_LOCK:
            self.function = _compile_graph(point, outputs, arguments)
        self._call = _CALL(self.function.address)

    def bind_arguments(
        self, values: Sequence[np.ndarray], width: int, preconditioner: Any = ()
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the argument table for one point, and the arrays that must outlive the table.

        With a `preconditioner`, the log density and gradient are those of the untransformed point.
        """
        preconditioner = np.ascontiguousarray(preconditioner, np.float64)
        arrays = [np.require(value, dtype, "C") for value, dtype in zip(values, self.dtypes)]
        elements = [element for array in arrays for element in (array.ctypes.data, *array.shape)]
        return np.array([1, width, len(preconditioner), preconditioner.ctypes.data, *elements]), [
            *arrays,
            preconditioner,
        ]

    def __call__(self, points: np.ndarray, values: Sequence[np.ndarray], width: int) -> Any:
        """Return the scalar and `width` elements of the vector, at each row of `points`."""
        points = np.require(points, np.float64, "C")
        scalars, vectors = np.empty(len(points)), np.empty((len(points), width))
        table, _arrays = self.bind_arguments(values, width)
        table[0] = len(points)
        addresses = (array.ctypes.data for array in (points, vectors, scalars, table))
        if self._call(points.shape[1], *addresses) == 1:
            raise ArithmeticError("The graph raised an error at one of the points.")
        return scalars, vectors


def _compile_graph(point: Tensor, outputs: Sequence[Tensor], arguments: Sequence[Tensor]) -> Any:
    import numba
    from nutpie.compile_pymc import address_as_void_pointer
    from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache

    graph = FunctionGraph([point, *arguments], add_index_checks(outputs, [point]), clone=True)
    add_supervisor_to_fgraph(
        graph, [In(variable) for variable in graph.inputs], accept_inplace=True
    )
    get_mode("NUMBA").optimizer.rewrite(graph)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        function, graph_key = numba_funcify_ensure_cache(graph)

    lines, table_size = [], 4
    for index, argument in enumerate(arguments):
        shape = "".join(f"table[{table_size + 1 + axis}], " for axis in range(argument.ndim))
        dtype = f"np.{argument.dtype}" + ("_" if argument.dtype == "bool" else "")
        lines.append(f"    a{index} = carray(pointer(table[{table_size}]), ({shape}), {dtype})")
        table_size += 1 + argument.ndim
    source = _SOURCE.format(
        table_size=table_size,
        arrays="\n".join(lines),
        arguments="".join(f"a{index}, " for index in range(len(arguments))),
    )
    scope = {"carray": numba.carray, "pointer": address_as_void_pointer, "function": function}
    scope["precondition"] = numba.njit(fastmath=config.numba__fastmath)(precondition_in_place)
    return compile_c_function(source, scope, graph_key, integers=1, vectors=3)


def compile_c_function(
    source: str, scope: dict[str, Any], key: str | None, *, integers: int, vectors: int
) -> Any:
    """Compile ``kernel``, which takes integers, vectors and a table, and cache it under `key`."""
    import numba
    from pytensor.link.numba.cache import compile_numba_function_src

    fastmath, use_cache = get_numba_options()
    # A cached function imports its module when it is loaded, so the key includes the module name.
    key = (
        sha256(f"{__name__}{key}{source}{fastmath}".encode()).hexdigest()
        if key and use_cache
        else None
    )
    scope = scope | {"np": np, "__name__": __name__}
    kernel = compile_numba_function_src(source, "kernel", scope, cache_key=key)
    doubles = numba.types.CPointer(numba.float64)
    c_type = numba.int64(*[numba.uint64] * integers, *[doubles] * vectors, numba.types.voidptr)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot cache compiled function", numba.NumbaWarning)
        warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
        return numba.cfunc(c_type, cache=key is not None, error_model="numpy")(kernel)
