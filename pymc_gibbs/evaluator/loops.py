"""The loop compiler: fuses elementwise Ops on rows into one loop without temporary arrays."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Constant
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum

from pymc_gibbs.evaluator import simd
from pymc_gibbs.evaluator.kernel import get_numba_options
from pymc_gibbs.losses.inputs import Tensor

# Source for each scalar operation. A string without fields goes between all the operands.
SOURCES: dict[type, str] = {
    ps.Add: " + ",
    ps.Mul: " * ",
    ps.Sub: " - ",
    ps.TrueDiv: " / ",
    ps.LT: " < ",
    ps.GT: " > ",
    ps.LE: " <= ",
    ps.GE: " >= ",
    ps.EQ: " == ",
    ps.NEQ: " != ",
    ps.AND: " & ",
    ps.OR: " | ",
    ps.Neg: "-{0}",
    ps.Invert: "~{0}",
    ps.Abs: "abs({0})",
    ps.Sqr: "{0} * {0}",
    ps.Sqrt: "np.sqrt({0})",
    ps.Reciprocal: "1.0 / {0}",
    ps.Sign: "1.0 if {0} > 0 else -1.0 if {0} < 0 else {0}",
    ps.Switch: "{1} if {0} else {2}",
    ps.Maximum: "{0} if ({0} > {1}) | ({0} != {0}) else {1}",
    ps.Minimum: "{0} if ({0} < {1}) | ({0} != {0}) else {1}",
    ps.Clip: "{1} if {0} < {1} else {2} if {0} > {2} else {0}",
    ps.IsNan: "{0} != {0}",
    ps.IsInf: "abs({0}) == np.inf",
    ps.Cast: "{0}",
    ps.Identity: "{0}",
    ps.Second: "{1}",
    ps.Exp: "exp({0})",
    ps.Log: "log({0})",
    ps.Log1p: "log1p({0})",
    ps.Softplus: "softplus({0})",
    ps.Sigmoid: "sigmoid({0})",
    ps.Tanh: "tanh({0})",
}


def _get_source_template(node: Apply) -> str | None:
    scalar = node.op.scalar_op
    if isinstance(scalar, ps.Pow) and isinstance(exponent := node.inputs[1], Constant):
        power = float(exponent.data.flat[0])
        if exponent.data.size == 1 and power.is_integer():
            return f"{{0}} ** {int(power)}"
    return SOURCES.get(type(scalar))


def _can_fuse(node: Apply) -> bool:
    output = node.outputs[0]
    return (
        isinstance(node.op, Elemwise)
        and None in output.type.shape
        and (output.dtype == "float64" or np.dtype(output.dtype).kind in "bi")
        and not any(v.dtype.startswith(("complex", "float16")) for v in node.inputs)
        and _get_source_template(node) is not None
    )


@dataclass(eq=False)
class Loop:
    """Elementwise nodes of one shape, in order, and the sums of some of their results."""

    nodes: list[Apply]
    sums: list[Apply] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


def fuse_loops(
    nodes: Sequence[Apply], varying: Collection[Tensor], kept: Collection[Tensor]
) -> list[Apply | Loop]:
    """Group sorted `nodes` into loops where possible. `kept` are the variables needed later."""
    # Each node runs in the earliest phase that it can. Loops have the odd phases.
    phases: dict[Apply, int] = {}
    loops: dict[Apply, Loop] = {}
    for node in nodes:
        parents = [variable.owner for variable in node.inputs if variable.owner in phases]
        if isinstance(node.op, Sum) and parents and parents[0] in loops:
            [output] = node.outputs
            if not output.ndim and output.dtype == "float64":
                phases[node] = phases[parents[0]] + 1
                loops[parents[0]].sums.append(node)
                continue
        looped = node.outputs[0] in varying and _can_fuse(node)
        pattern = looped and node.outputs[0].type.broadcastable
        compatible = [
            p for p in parents if p in loops and p.outputs[0].type.broadcastable == pattern
        ]
        phase = max((phases[p] + (p in loops and p not in compatible) for p in parents), default=0)
        phases[node] = phase + (phase % 2 != looped)
        if looped:
            # Nodes have one shape if they share an array that neither of them broadcasts.
            full_inputs = {v for v in node.inputs if v.type.broadcastable == pattern}
            joined = [
                other
                for other in loops
                if phases[other] == phases[node]
                and other.outputs[0].type.broadcastable == pattern
                and not full_inputs.isdisjoint([*other.inputs, *other.outputs])
            ]
            merged = list(dict.fromkeys(loops[other] for other in joined))
            loop = Loop([*(n for other_loop in merged for n in other_loop.nodes), node])
            loop.sums = [total for other_loop in merged for total in other_loop.sums]
            loops.update(dict.fromkeys(loop.nodes, loop))

    summed = {total for loop in loops.values() for total in loop.sums}
    plain = [node for node in sorted(nodes, key=phases.__getitem__) if node not in summed]
    for loop in set(loops.values()):
        loop_outputs = [node.outputs[0] for node in loop.nodes]
        used = {v for node in plain if loops.get(node) is not loop for v in node.inputs}
        inputs = (v for node in loop.nodes for v in node.inputs if v not in loop_outputs)
        loop.inputs = list(dict.fromkeys(inputs))
        loop.outputs = [v for v in loop_outputs if v in used or v in kept]
        loop.outputs += [total.outputs[0] for total in loop.sums]
    return list(dict.fromkeys(loops.get(node, node) for node in plain))


def make_loop_step(loop: Loop) -> Callable[..., Any]:
    """Return the function from the batches of a loop's inputs to those of its outputs."""
    function = compile_loop_source(
        _generate_loop_source(loop), _get_loop_types(loop), *get_numba_options()
    )
    kinds = [(output.dtype, output.ndim > 0) for output in loop.outputs]

    def step(*batches: np.ndarray) -> Any:
        shape = np.broadcast_shapes(*(batch.shape for batch in batches))
        outputs = [np.empty(shape if is_array else shape[0], dtype) for dtype, is_array in kinds]
        function(*shape, *map(np.ascontiguousarray, batches), *outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    return step


def _format_dtype(dtype: str) -> str:
    return "np.bool_" if dtype == "bool" else f"np.{dtype}"


def _generate_loop_source(loop: Loop) -> str:
    ndim = loop.nodes[0].outputs[0].ndim
    axes = range(1, ndim + 1)
    names = {variable: f"x{index}" for index, variable in enumerate(loop.inputs)}
    stored = [output for output in loop.outputs if output.ndim]
    before = [f"total{index} = 0.0" for index in range(len(loop.sums))]
    inside: list[str] = []
    for variable, name in names.items():
        before.append(f"{name}_point = {name}_all[min(i0, len({name}_all) - 1)]")
        fixed = variable.type.broadcastable
        subscript = ", ".join("0" if same else f"i{axis}" for axis, same in zip(axes, fixed))
        (before if all(fixed) else inside).append(f"{name} = {name}_point[{subscript}]")
    arguments = [f"n{axis}" for axis in (0, *axes)] + [f"{name}_all" for name in names.values()]
    for index, node in enumerate(loop.nodes):
        [output], source = node.outputs, str(_get_source_template(node))
        operands = [names[variable] for variable in node.inputs]
        if output.dtype != "bool":
            first = isinstance(node.op.scalar_op, ps.Switch)
            operands[first:] = [
                f"{_format_dtype(output.dtype)}({name})" for name in operands[first:]
            ]
        value = source.format(*operands) if "{" in source else source.join(operands)
        names[output] = f"y{index}"
        inside.append(f"y{index} = {_format_dtype(output.dtype)}({value})")
    subscript = ", ".join(f"i{axis}" for axis in (0, *axes))
    inside += [f"out{index}[{subscript}] = {names[output]}" for index, output in enumerate(stored)]
    inside += [f"total{i} += {names[total.inputs[0]]}" for i, total in enumerate(loop.sums)]
    arguments += [f"out{index}" for index in range(len(loop.outputs))]
    lines = [(0, f"def function({', '.join(arguments)}):"), (1, "for i0 in range(n0):")]
    lines += [(2, line) for line in before]
    lines += [(1 + axis, f"for i{axis} in range(n{axis}):") for axis in axes]
    lines += [(2 + ndim, line) for line in inside]
    lines += [(2, f"out{len(stored) + i}[i0] = total{i}") for i in range(len(loop.sums))]
    return "\n".join("    " * depth + line for depth, line in lines)


def _get_loop_types(loop: Loop) -> tuple[tuple[str, int, bool], ...]:
    lengths = [("int64", 0, True)] * (loop.nodes[0].outputs[0].ndim + 1)
    arrays = [(v.dtype, v.ndim + 1, v in loop.inputs) for v in (*loop.inputs, *loop.outputs)]
    return (*lengths, *arrays)


@cache
def compile_loop_source(
    source: str, types: tuple[tuple[str, int, bool], ...], fastmath: bool, use_cache: bool
) -> Any:
    """Compile the source of ``function``, or load it from PyTensor's cache on disk.

    `types` gives each argument's dtype and number of axes, and whether it is only read.
    """
    import numba
    from pytensor.link.numba.cache import compile_numba_function_src

    # Infinities, NaN and quotients keep their meaning. Vector instructions need reordered sums.
    flags = ["contract", "reassoc"] if fastmath else []
    # A cached function imports its module when it is loaded, so the key includes the module name.
    key = sha256(f"{__name__}{source}{types}{flags}{simd.VERSION}".encode()).hexdigest()
    scope = {"np": np, "__name__": __name__, **simd.build_functions(fastmath)}
    function = compile_numba_function_src(source, "function", scope, cache_key=key)
    kinds = [(numba.from_dtype(np.dtype(dtype)), ndim, read) for dtype, ndim, read in types]
    arguments = [
        numba.types.Array(kind, ndim, "C", readonly=read) if ndim else kind
        for kind, ndim, read in kinds
    ]
    options = {"nogil": True, "cache": use_cache, "fastmath": set(flags), "error_model": "numpy"}
    return numba.njit(numba.void(*arguments), **options)(function)
