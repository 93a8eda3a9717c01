"""The batch interpreter: evaluates a graph with NumPy at many points, without compiling."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import Shape, Shape_i

from pymc_gibbs.evaluator.batching import Batch, make_constant_batch, make_step
from pymc_gibbs.evaluator.loops import Loop, fuse_loops, make_loop_step
from pymc_gibbs.graph.copying import cast_like, substitute
from pymc_gibbs.graph.lowering import lower_graphs
from pymc_gibbs.graph.traversal import get_value, is_data, list_ancestors
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor


def collect_leaf_batches(
    outputs: Sequence[Tensor], stop: Collection[Tensor] = ()
) -> dict[Tensor, Batch]:
    """Return the batches of the constants and the shared variables."""
    return {
        leaf: make_constant_batch(
            leaf, leaf.data if isinstance(leaf, Constant) else leaf.get_value(borrow=True)
        )
        if not is_data(leaf)
        else get_value(leaf)[None]
        for leaf in list_ancestors(outputs, stop)
        if isinstance(leaf, Constant | SharedVariable) and leaf not in stop
    }


class Program:
    """A function from batches to batches.

    It runs in two stages, so that what does not depend on the `late` inputs is computed once for
    all their values, such as for all the blocks of a term's rows.

    Parameters
    ----------
    early, late : sequence of tensors
        The inputs of each stage.
    outputs : sequence of tensors
    varying : collection of tensors, optional
        The inputs that may differ between points. By default, all.
    loops : bool, default False
        Compile the elementwise operations on rows. Loading them has a fixed cost.
    """

    def __init__(
        self,
        early: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        late: Sequence[Tensor] = (),
        varying: Collection[Tensor] | None = None,
        loops: bool = False,
    ) -> None:
        self._early, self._late = list(early), list(late)
        self._outputs = lower_graphs(outputs, expand_all=True)
        self._constants = collect_leaf_batches(self._outputs)
        varies, late_variables = set([*early, *late] if varying is None else varying), set(late)
        stages: tuple[list[Apply], list[Apply]] = [], []
        for node in toposort(self._outputs):
            if not isinstance(node.op, Shape | Shape_i) and not varies.isdisjoint(node.inputs):
                varies.update(node.outputs)
            if is_late := not late_variables.isdisjoint(node.inputs):
                late_variables.update(node.outputs)
            stages[is_late].append(node)
        needed = {*self._outputs, *(variable for node in stages[1] for variable in node.inputs)}
        self._stages = [
            _build_steps(fuse_loops(nodes, varies, kept) if loops else nodes, varies, kept)
            for nodes, kept in zip(stages, (needed, set(self._outputs)))
        ]

    def run_early_stage(self, *early: Batch) -> Callable[..., list[Batch]]:
        """Run the first stage. Return the function from the `late` inputs to the outputs."""
        known = _run_steps(self._stages[0], self._constants | dict(zip(self._early, early)))

        def run_late_stage(*late: Batch) -> list[Batch]:
            values = _run_steps(self._stages[1], known | dict(zip(self._late, late)))
            return [values[output] for output in self._outputs]

        return run_late_stage

    def __call__(self, *early: Batch) -> list[Batch]:
        """Run a program that has no late inputs, and give every output all the points."""
        count = max(map(len, early), default=1)
        return [np.broadcast_to(x, (count, *x.shape[1:])) for x in self.run_early_stage(*early)()]


type _Steps = list[tuple[Callable[..., Any], list[Tensor], list[Tensor], list[Tensor]]]


def _build_steps(nodes: Sequence[Apply | Loop], varying: set[Tensor], kept: set[Tensor]) -> _Steps:
    """List each step with its inputs, its outputs, and the values that can be freed after it."""
    steps, needed = [], set(kept)
    for node in reversed(nodes):
        if isinstance(node, Loop):
            step = make_loop_step(node)
        else:
            step = make_step(node, [variable in varying for variable in node.inputs])
        steps.append((step, node.inputs, node.outputs, list(set(node.inputs) - needed)))
        needed.update(node.inputs)
    return steps[::-1]


def _run_steps(steps: _Steps, values: dict[Tensor, Batch]) -> dict[Tensor, Batch]:
    with np.errstate(all="ignore"):
        for step, inputs, outputs, freed in steps:
            result = step(*[values[variable] for variable in inputs])
            if len(outputs) == 1:
                values[outputs[0]] = result
            else:
                values.update(zip(outputs, result))
            for variable in freed:
                del values[variable]
    return values


def lower_onto_symbols(
    outputs: Sequence[Tensor], symbols: Mapping[Tensor, Tensor], **options: bool
) -> list[Tensor]:
    """Lower graphs, with plain `symbols` in place of the random variables that they stand for."""
    used = [variable for variable in list_ancestors(outputs, symbols) if variable in symbols]
    plain = substitute(
        [to_plain_tensor(x) for x in outputs], {rv: cast_like(rv, symbols[rv]) for rv in used}
    )
    return lower_graphs(plain, **options)


def evaluate_graphs(
    outputs: Sequence[Tensor], values: Mapping[Tensor, np.ndarray] | None = None
) -> list[np.ndarray]:
    """Evaluate graphs once, with `values` given for their random variables."""
    if all(is_data(output) for output in outputs):
        return [get_value(output) for output in outputs]
    values = values or {}
    used = [variable for variable in list_ancestors(outputs, values) if variable in values]
    symbols = {rv: to_plain_tensor(rv).type.clone(shape=np.shape(values[rv]))() for rv in used}
    program = Program(list(symbols.values()), lower_onto_symbols(outputs, symbols), varying=())
    batches = [make_constant_batch(symbols[rv], values[rv]) for rv in used]
    return [np.array(batch[0]) for batch in program(*batches)]
