"""Running nutpie on a kernel that is already compiled."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

from pymc_gibbs.errors import ConvergenceError
from pymc_gibbs.evaluator.kernel import Kernel, compile_c_function

_STORE_POINT = """
def kernel(size, width, point, stored, table):
    for index in range(size):
        stored[index] = point[index]
    return 0
"""


@cache
def _compile_store_point() -> Any:
    return compile_c_function(_STORE_POINT, {}, "store", integers=2, vectors=2)


def run_nutpie(
    kernel: Kernel,
    values: Sequence[np.ndarray],
    size: int,
    start: Callable[[int], np.ndarray],
    preconditioner: Any = (),
    **settings: Any,
) -> xr.DataTree:
    """Sample the kernel's log density. `start` makes a chain's first point from its seed."""
    import nutpie
    from nutpie.compile_pymc import CompiledPyMCModel

    table, arrays = kernel.bind_arguments(values, size, preconditioner)
    model = CompiledPyMCModel(
        dims={},
        compiled_logp_func=kernel.function,
        compiled_expand_func=_compile_store_point(),
        initial_point_func=start,
        shared_data={str(index): array for index, array in enumerate(arrays)},
        shared_var_keys={},
        user_data=table,
        n_expanded=size,
        shape_info=(["point"], [slice(0, size)], [(size,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=size,
        _shapes={"point": (size,)},
        _coords={},
        reparameterized_names=[],
    )
    # Left to block, nutpie would swallow Ctrl-C and return chains that are padded with NaN.
    sampler = nutpie.sample(
        model, blocking=False, save_warmup=False, progress_bar=False, **settings
    )
    try:
        return sampler.wait()
    except KeyboardInterrupt:
        sampler.cancel()
        raise
    except BaseException as error:
        # A panic in Rust is no Exception, and its class cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise ConvergenceError(
            "NUTS broke down, as it does where the gradient is zero or not finite. Reparametrize "
            "the model, or give the loss less weight."
        ) from error
