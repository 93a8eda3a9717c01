"""Tracing the rows of a loss back through its graph to the data."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from copy import copy
from dataclasses import dataclass, field

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.traversal import toposort, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor, unflatten_index_variables

from pymc_gibbs.graph.copying import rebuild_node, substitute
from pymc_gibbs.graph.row_rules import RowDependency, get_row_dependency
from pymc_gibbs.graph.shapes import is_fill
from pymc_gibbs.graph.signs import is_always_true
from pymc_gibbs.graph.trace import Trace
from pymc_gibbs.graph.traversal import (
    collect_value_ancestors,
    compute_signature,
    get_inputs,
    get_op,
    is_data,
    list_ancestors,
)
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.losses.markers import DeclaredRows


@dataclass(eq=False)
class RowPaths:
    """The variables through which the rows of an output pass.

    Attributes
    ----------
    axes : dict
        Each of those variables, and the axis that has the rows.
    dependencies : dict
        For each of them that has a rule, its `RowDependency`. The others are the sources of the
        rows.
    coupling : str or None
        The operation by which one row's value depends on what other rows predict.
    mixing : str or None
        An operation that computes data from several rows, such as centring.
    shared : list of (tensor, str)
        Arrays of which a row reads another row's element, as with lags and pairs, and the
        operation.
    reads_all_rows : bool
        Whether a row needs the others to be computed, although it reads none of their data.
    """

    trace: Trace
    row_count: int
    axes: dict[Tensor, int] = field(default_factory=dict)
    dependencies: dict[Tensor, RowDependency] = field(default_factory=dict)
    coupling: str | None = None
    mixing: str | None = None
    shared: list[tuple[Tensor, str]] = field(default_factory=list)
    reads_all_rows: bool = False

    @classmethod
    def from_output(cls, output: Tensor, trace: Trace, axis: int = 0) -> RowPaths:
        """Find the paths of the rows that lie along an `axis` of a lowered graph's output."""
        paths = cls(trace, trace.get_shape(output)[axis])
        paths._trace_variable(output, axis)
        for check in [v for v in paths.dependencies if isinstance(get_op(v), CheckAndRaise)]:
            for condition in _iter_conditions(check):
                paths._trace_condition(condition)
        paths._find_other_uses()
        paths.reads_all_rows |= any(
            condition in paths.axes and not is_always_true(condition)
            for check in _list_masked_checks(output)
            for condition in _iter_conditions(check)
        )
        return paths

    @property
    def sources(self) -> list[Tensor]:
        """The variables at which the rows start."""
        return [variable for variable in self.axes if variable not in self.dependencies]

    @property
    def is_divisible(self) -> bool:
        """Whether any set of rows can be computed from their data alone."""
        return (
            self.coupling is None
            and not self.reads_all_rows
            and self.trace.fixed.issuperset(self.sources)
        )

    def _trace_variable(self, output: Tensor, axis: int) -> None:
        trace, pending = self.trace, [(output, axis, output)]
        while pending:
            variable, axis, consumer = pending.pop()
            if variable in self.axes or trace.get_shape(variable)[axis] % max(self.row_count, 1):
                if self.axes.get(variable) != axis:
                    self._record_coupling(consumer)
                continue
            self.axes[variable] = axis
            dependency = (
                get_row_dependency(variable, axis, trace)
                if variable.owner
                else RowDependency(opaque=True)
            )
            if dependency is None:
                self._record_coupling(variable)
            elif dependency.subset_axis is not None:
                full_paths = RowPaths.from_output(
                    variable.owner.inputs[0], trace, dependency.subset_axis
                )
                self.coupling = self.coupling or full_paths.coupling
                self.mixing = self.mixing or get_op_name(variable)
            elif not dependency.opaque:
                self.dependencies[variable] = dependency
                pending += [
                    (variable.owner.inputs[index], input_axis, variable)
                    for index, input_axis in dependency.rows.items()
                ]

    def _record_coupling(self, variable: Tensor) -> None:
        if variable in self.trace.fixed:
            self.mixing = self.mixing or get_op_name(variable)
        elif self._is_latent(variable):
            self.reads_all_rows = True
        else:
            self.coupling = self.coupling or get_op_name(variable)

    def _is_latent(self, variable: Tensor) -> bool:
        """Return whether only parameters and scalars determine a variable, as in a random walk."""
        trace = self.trace
        return variable not in trace.unsized and all(
            np.size(trace.values[ancestor]) == 1
            for ancestor in collect_value_ancestors(variable, trace.fixed)
            if ancestor in trace.fixed
        )

    def _trace_condition(self, condition: Tensor) -> None:
        """Find the rows of an array that a check requires to be true, if it has any."""
        if condition in self.trace.fixed or self.axes.keys().isdisjoint(
            list_ancestors([condition])
        ):
            return
        for axis in np.flatnonzero(
            np.equal(self.trace.get_shape(condition), self.row_count)
        ).tolist():
            trial = copy(self)
            trial.axes, trial.dependencies = dict(self.axes), dict(self.dependencies)
            trial._trace_variable(condition, axis)
            if trial.coupling == self.coupling:
                self.axes, self.dependencies = trial.axes, trial.dependencies
                self.reads_all_rows = trial.reads_all_rows
                return
        self._record_coupling(condition)

    def _list_full_inputs(self, variable: Tensor) -> list[Tensor]:
        dependency, inputs = self.dependencies[variable], variable.owner.inputs
        if isinstance(
            get_op(variable), DeclaredRows | CheckAndRaise | Alloc | Reshape | SpecifyShape
        ):
            return inputs[:1] if not dependency.rows else []
        taken = {*dependency.rows, dependency.arange_input, dependency.lookup_table}
        return [parent for index, parent in enumerate(inputs) if index not in taken]

    def _find_other_uses(self) -> None:
        """Find where the graph reads the rows' data in full, or in another order."""
        trace = self.trace
        data = [v for v in self.sources if is_data(v) and self.row_count > 1]

        def find_row_source(variable: Tensor) -> Tensor | None:
            if variable in self.axes:
                return variable
            copies = (v for v in data if is_data(variable) and _are_copies(trace, v, variable))
            return next(copies, None)

        full_reads = {
            parent: consumer
            for consumer in self.dependencies
            for parent in self._list_full_inputs(consumer)
        }
        reached = set(walk(list(full_reads), self._list_read_inputs))
        row_carriers = {
            variable
            for variable in reached
            if self.row_count > 1 and find_row_source(variable) is not None
        }
        for node in toposort(list(full_reads)):
            for variable in reached.intersection(node.outputs) - row_carriers:
                if any(
                    v in row_carriers or v in self.axes for v in self._list_read_inputs(variable)
                ):
                    self._record_coupling(variable)
                    if self.row_count in trace.get_shape(variable):
                        row_carriers.add(variable)
        for full_input in (full_input for full_input in full_reads if full_input in row_carriers):
            self._record_coupling(full_reads[full_input])

        lookups: dict[Tensor, dict[Hashable, Tensor]] = defaultdict(dict)
        for variable in self.axes:
            for array in self._list_lookup_tables(variable):
                indices = get_inputs(variable)[1:]
                lookup_key = (
                    compute_signature(trace.fold_constants(indices), {}),
                    getattr(get_op(variable), "idx_list", 0),
                )
                lookups[array if find_row_source(array) is None else find_row_source(array)][
                    lookup_key
                ] = variable
        self.shared = [
            (array, get_op_name(next(iter(consumers.values()))))
            for array, consumers in lookups.items()
            if len(consumers) + (array in self.axes) > 1
        ]

    def _list_read_inputs(self, variable: Tensor) -> list[Tensor]:
        """List the inputs whose values, or whose number of rows, a variable is computed from."""
        op, inputs = get_op(variable), get_inputs(variable)
        if isinstance(op, Subtensor) and (array := _get_shape_source(inputs[0])) is not None:
            values = [self.trace.values[index] for index in inputs[1:]]
            index = np.arange(array.ndim)[unflatten_index_variables(values, op.idx_list)]
            return [array] if self.axes.get(array, -1) in np.atleast_1d(index) else []
        if isinstance(op, Shape | Shape_i):
            axis = self.axes.get(inputs[0])
            return inputs if axis is not None and getattr(op, "i", axis) == axis else []
        if is_fill(variable) and variable not in self.axes and not variable.ndim:
            return inputs[1:]  # A gradient starts from ones in the shape of a total.
        return inputs[:1] if isinstance(op, CheckAndRaise) else inputs

    def _list_lookup_tables(self, variable: Tensor) -> list[Tensor]:
        dependency = self.dependencies.get(variable)
        if variable.owner is None or (dependency is not None and dependency.lookup_table is None):
            return []
        tables = get_inputs(variable)[
            : None if dependency is None and variable in self.trace.fixed else 1
        ]
        return [
            v for v in list_ancestors(tables) if is_data(v) and np.size(self.trace.values[v]) > 1
        ]

    def generalize_rows(self, output: Tensor) -> tuple[Tensor, dict[Tensor, np.ndarray]]:
        """Rewrite a divisible output as a function of any number of rows.

        Return it, and the data of each new input, with the rows on the first axis.
        """
        trace, new, arrays = self.trace, {}, {}
        order = [v for v in list_ancestors([output], trace.fixed) if v in trace.fixed]
        for variable in order:
            new[variable] = trace.make_constant(variable)
        on_rows = self._list_row_variables(output)
        for variable in (v for v in order if v in on_rows):
            array = np.moveaxis(trace.values[variable], self.axes[variable], 0)
            grouped = array.reshape(self.row_count, -1, *array.shape[1:])
            array = array if len(array) == self.row_count else grouped
            symbol = pt.tensor(dtype=variable.dtype, shape=(None, *array.shape[1:]))
            arrays[symbol] = array
            flat = symbol if array is not grouped else symbol.reshape((-1, *array.shape[2:]))
            on_rows[variable] = pt.moveaxis(flat, 0, self.axes[variable])
        if not arrays:
            arrays[pt.vector(dtype="int8")] = np.zeros(self.row_count, "int8")
        count = next(iter(arrays)).shape[0]
        for node in toposort([output], blockers=order):
            for variable in node.outputs:
                if variable in on_rows:
                    on_rows[variable] = self._rebuild_on_rows(variable, new, on_rows, count)
            if not all(variable in on_rows for variable in node.outputs):
                inputs = [new.get(parent, parent) for parent in node.inputs]
                new.update(zip(node.outputs, rebuild_node(node, inputs)))
        result = on_rows[output]
        if result.type.shape[0] == 1:
            result = pt.broadcast_to(result, (count, *trace.get_shape(output)[1:]))
        return result, arrays

    def _list_row_variables(self, output: Tensor) -> dict[Tensor, Tensor]:
        """List the variables with rows, up to the first that are fixed."""

        def list_row_inputs(variable: Tensor) -> list[Tensor]:
            if variable in self.trace.fixed:
                return []
            row_inputs = [
                variable.owner.inputs[index] for index in self.dependencies[variable].rows
            ]
            return row_inputs + [c for c in _iter_conditions(variable) if c in self.axes]

        return dict.fromkeys(walk([output], list_row_inputs))

    def _rebuild_on_rows(
        self,
        variable: Tensor,
        full_variables: dict[Tensor, Tensor],
        rows: dict[Tensor, Tensor],
        count: Tensor,
    ) -> Tensor:
        node, dependency, axis = variable.owner, self.dependencies[variable], self.axes[variable]
        op, shape = node.op, list(self.trace.get_shape(variable))
        inputs = [
            rows[parent] if index in dependency.rows else full_variables.get(parent, parent)
            for index, parent in enumerate(node.inputs)
        ]
        shape[axis] = (
            count * (shape[axis] // self.row_count) if shape[axis] > self.row_count else count
        )
        if isinstance(op, Alloc):
            return pt.alloc(inputs[0], *shape)
        if isinstance(op, Reshape | JoinDims | SplitDims):
            return inputs[0].reshape(shape)
        if isinstance(op, SpecifyShape):
            return inputs[0]
        if isinstance(op, DeclaredRows):
            declared = dict(zip(node.inputs[1:], inputs[1:]))
            return substitute(node.inputs[:1], declared)[0]
        if isinstance(op, CheckAndRaise):
            return self._rebuild_check(variable, inputs[0], full_variables, rows)
        if dependency.arange_input is not None:
            lengths = self.trace.get_shape(node.inputs[dependency.arange_input])
            pattern: list[str | int] = ["x"] * len(lengths)
            pattern[int(np.argmax(lengths))] = 0
            inputs[dependency.arange_input] = pt.arange(shape[axis]).dimshuffle(pattern)
        return rebuild_node(node, inputs)[variable.index]

    def _rebuild_check(
        self,
        check: Tensor,
        value: Tensor,
        full_variables: dict[Tensor, Tensor],
        rows: dict[Tensor, Tensor],
    ) -> Tensor:
        """Rebuild a check so that an invalid parameter gives -inf in its row only."""
        op, trace = check.owner.op, self.trace
        for condition in _iter_conditions(check):
            if condition in trace.fixed and np.all(trace.values[condition]):
                continue
            new: Tensor = rows.get(condition, full_variables.get(condition, condition))
            if condition in rows and isinstance(op, CheckParameterValue):
                valid = new.all([a for a in range(new.ndim) if a != self.axes[condition]])
                pattern = [0 if a == self.axes[check] else "x" for a in range(value.ndim)]
                value = pt.switch(valid.dimshuffle(pattern), value, -np.inf).astype(value.dtype)
            else:
                value = op(value, pt.all(new))
        return value


def get_op_name(variable: Tensor) -> str:
    """Name the operation that computes a variable."""
    op = get_op(variable)
    return str(variable if op is None else getattr(op, "core_op", op)).partition("{")[0]


def _get_shape_source(shape: Tensor) -> Tensor | None:
    """Return the array whose shape a vector is, perhaps as another type."""
    op, inputs = get_op(shape), get_inputs(shape)
    if isinstance(op, Elemwise) and len(inputs) == 1:
        return _get_shape_source(inputs[0])
    return inputs[0] if isinstance(op, Shape) else None


def _are_copies(trace: Trace, first: Tensor, second: Tensor) -> bool:
    first_values, second_values = (np.ravel(trace.values[variable]) for variable in (first, second))
    return np.array_equal(first_values, second_values) and bool(
        (first_values != first_values[0]).any()
    )


def _list_masked_checks(output: Tensor) -> list[Tensor]:
    """List the parameter checks whose -inf need not reach `output`, as in a mixture's component.

    PyMC fails such a check in every row if it fails in one, which changes the other rows' values.
    """
    masked: list[Tensor] = []

    def list_linear_inputs(variable: Tensor) -> list[Tensor]:
        op, inputs = get_op(variable), get_inputs(variable)
        scalar = getattr(op, "scalar_op", None)
        is_linear = isinstance(scalar, ps.Add | ps.Sub | ps.Neg | ps.Mul | ps.TrueDiv | ps.Cast)
        if is_linear or isinstance(op, DimShuffle | CheckAndRaise | SpecifyShape | Alloc | Reshape):
            return inputs
        masked.extend(inputs)
        return []

    for _ in walk([output], list_linear_inputs):
        pass
    return [v for v in list_ancestors(masked) if isinstance(get_op(v), CheckParameterValue)]


def _iter_conditions(check: Tensor) -> Iterator[Tensor]:
    """List the arrays that a check requires to be true throughout."""
    pending = get_inputs(check)[1:] if isinstance(get_op(check), CheckAndRaise) else []
    while pending:
        condition = pending.pop()
        op = get_op(condition)
        if isinstance(op, ScalarFromTensor | MakeVector | All):
            pending += get_inputs(condition)
        else:
            yield condition
