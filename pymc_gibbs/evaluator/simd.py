"""Exponentials and logarithms that LLVM can vectorize inside a compiled loop.

The C library's take one number at a time, which keeps the whole loop around them from using
vector instructions. These have no branch and no table, and are right to a few units in the last
place, including for infinities, NaN and subnormal numbers.
"""

from functools import cache
from math import factorial
from typing import Any

import numpy as np

# Part of the key under which compiled loops are cached. Raise it with any change below.
VERSION = 2
# log 2 in two parts, the first so short that its integer multiples are exact.
LOG2_HIGH = float(np.float32(np.log(2)))
LOG2_LOW = -1.904654299957768e-09
# Adding this rounds to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2.0**52
EXP_SERIES = tuple(1 / factorial(order) for order in range(13))
ATANH_SERIES = tuple(2 / (2 * order + 3) for order in range(9))


@cache
def build_functions(fastmath: bool) -> dict[str, Any]:
    """Return the numba functions by name."""
    import numba
    from llvmlite import ir
    from numba.extending import intrinsic

    # Reordering sums would undo the corrections for rounding.
    jit_inline = numba.njit(
        fastmath={"contract"} if fastmath else False, error_model="numpy", forceinline=True
    )

    @intrinsic
    def to_bits(typing: Any, x: Any) -> Any:
        return numba.int64(x), lambda _, code, __, args: code.bitcast(args[0], ir.IntType(64))

    @intrinsic
    def from_bits(typing: Any, x: Any) -> Any:
        return numba.float64(x), lambda _, code, __, args: code.bitcast(args[0], ir.DoubleType())

    @jit_inline
    def compute_expm1(r: float) -> float:
        """exp(r) - 1 for exp(r) within a factor √2 of 1."""
        c, r2 = EXP_SERIES, r * r
        r4 = r2 * r2
        high = (c[9] + c[10] * r) + r2 * (c[11] + c[12] * r)
        middle = (c[5] + c[6] * r) + r2 * (c[7] + c[8] * r) + r4 * high
        return r * ((c[1] + c[2] * r) + r2 * (c[3] + c[4] * r) + r4 * middle)

    @jit_inline
    def exp(x: float) -> float:
        x = -746.0 if x < -746.0 else x
        x = 710.0 if x > 710.0 else x
        shifted = x * (1 / np.log(2.0)) + ROUNDER
        k = shifted - ROUNDER
        series = 1.0 + compute_expm1((x - k * LOG2_HIGH) - k * LOG2_LOW)
        # The power of two comes in two factors, since it can be out of range by itself.
        biased = to_bits(shifted) - to_bits(ROUNDER) + 2046
        half = (biased & 4095) >> 1
        return series * from_bits(half << 52) * from_bits((biased - half) << 52)

    @jit_inline
    def compute_log1p(f: float) -> float:
        """log(1 + f) for 1 + f within a factor √2 of 1, as 2 atanh(f / (2 + f))."""
        s = f / (2.0 + f)
        c, z = ATANH_SERIES, s * s
        z2 = z * z
        z4 = z2 * z2
        high = (c[4] + c[5] * z) + z2 * (c[6] + c[7] * z) + z4 * c[8]
        return f + s * (z * ((c[0] + c[1] * z) + z2 * (c[2] + c[3] * z) + z4 * high) - f)

    @jit_inline
    def log(x: float) -> float:
        subnormal = x < 2.0**-1022
        bits = to_bits(x * 2.0**54 if subnormal else x)
        biased = ((bits + (to_bits(1.0) - to_bits(np.sqrt(0.5)))) >> 52) & 2047
        k = from_bits(biased + to_bits(ROUNDER)) - (ROUNDER + (1077.0 if subnormal else 1023.0))
        mantissa = from_bits(bits - ((biased - 1023) << 52))
        result = k * LOG2_HIGH + (compute_log1p(mantissa - 1.0) + k * LOG2_LOW)
        result = result if x < np.inf else x
        return result if x > 0.0 else -np.inf if x == 0.0 else np.nan

    @jit_inline
    def log1p(x: float) -> float:
        rounded = 1.0 + x
        correction = (x - (rounded - 1.0)) / rounded
        return log(rounded) + (correction if abs(x) < 1.0 else 0.0)

    @jit_inline
    def softplus(x: float) -> float:
        small = exp(-abs(x))
        halved = small > np.sqrt(2.0) - 1.0
        rest = compute_log1p((small - 1.0) * 0.5 if halved else small)
        return (x if x > 0.0 else 0.0) + (rest + (np.log(2.0) if halved else 0.0))

    @jit_inline
    def sigmoid(x: float) -> float:
        small = exp(-abs(x))
        return (1.0 if x > 0.0 else small) * (1.0 / (1.0 + small))

    @jit_inline
    def tanh(x: float) -> float:
        doubled = -40.0 if abs(x) > 20.0 else -2.0 * abs(x)
        shifted = doubled * (1 / np.log(2.0)) + ROUNDER
        k, power = shifted - ROUNDER, from_bits((to_bits(shifted) + 1023) << 52)
        # exp(doubled) - 1, without the cancellation near zero.
        less_one = (power - 1.0) + power * compute_expm1((doubled - k * LOG2_HIGH) - k * LOG2_LOW)
        return (less_one if x < 0.0 else -less_one) / (2.0 + less_one)

    return {f.__name__: f for f in (exp, log, log1p, softplus, sigmoid, tanh)}
