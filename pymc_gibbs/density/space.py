"""The flat vector of unconstrained coordinates in which samplers work."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.density.stacking import Stack, apply_stacks
from pymc_gibbs.evaluator.program import Program, evaluate_graphs, lower_onto_symbols
from pymc_gibbs.graph.copying import cast_like, substitute
from pymc_gibbs.graph.lowering import lower_graphs
from pymc_gibbs.graph.traversal import get_inputs, list_ancestors
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.measure import Measure, Parameter
from pymc_gibbs.measure.rows import explain_data_errors
from pymc_gibbs.measure.support import compute_discrete_ranges
from pymc_gibbs.numerics.target import Geometry


class Space:
    """The coordinates of a frozen measure: every free variable, transformed and raveled.

    The variables in `stacks` are computed as one, and shown to callers as their members.

    Attributes
    ----------
    prior : Measure
        The measure's reference, with the stacks in place of their members.
    size : int
        The length of a point.
    slices, shapes : dict
        Where each variable lies in a point, and the shape of its value.
    blocks : dict
        The parameter blocks: a graph input for the coordinates of each of the prior's variables.
    jacobians : list of tensors
        The elementwise log Jacobian of each of the prior's variables. `jacobian` is their total.
    origin : ndarray
        The model's initial point.
    """

    def __init__(self, measure: Measure, stacks: Sequence[Stack] = ()) -> None:
        self.measure, self.prior = measure, apply_stacks(measure.extract_reference(), stacks)
        prior = self.prior
        with explain_data_errors("the priors"):
            values = prior.compute_initial_values()
            starts = evaluate_graphs(self.build_unconstrained_graphs(), values)
        edges = np.cumsum([0, *(start.size for start in starts)]).tolist()
        self.size: int = edges[-1]
        self._slices = dict(zip(prior.parameters, map(slice, edges, edges[1:])))
        self.origin = np.concatenate([np.empty(0), *(start.ravel() for start in starts)])
        self.blocks = {
            name: pt.TensorType(parameter.rv.type.dtype, start.shape)()
            for (name, parameter), start in zip(prior.parameters.items(), starts)
        }
        self.stacks = {stack.name: stack.members for stack in stacks}
        self.slices = dict(self._slices)
        self.shapes = {name: values[rv].shape for rv, name in prior.names.items()}
        for name, members in self.stacks.items():
            span, shape = self.slices.pop(name), self.shapes.pop(name)
            edges = (
                np.linspace(span.start, span.stop, len(members) + 1).round().astype(int).tolist()
            )
            self.slices |= dict(zip(members, map(slice, edges, edges[1:])))
            self.shapes |= dict.fromkeys(members, shape[1:])
        self._values: dict[Tensor, Tensor] = dict(prior.observations)
        jacobians = [
            self._build_constrained_value(name, values[rv].shape)
            for rv, name in prior.names.items()
        ]
        plain = lower_graphs(
            [*(to_plain_tensor(self._values[rv]) for rv in prior.names), *jacobians]
        )
        self.values = dict(zip(prior.parameters, plain))
        self.jacobians = plain[len(self.values) :]
        self.jacobian = pt.add(np.float64(0), *(jacobian.sum() for jacobian in self.jacobians))

    def make_mask(self, predicate: Callable[[Parameter], bool]) -> np.ndarray:
        """Return the mask of the coordinates whose variable satisfies `predicate`."""
        mask = np.zeros(self.size, dtype=bool)
        for name, parameter in self.prior.parameters.items():
            mask[self._slices[name]] = predicate(parameter)
        return mask

    @cached_property
    def geometry(self) -> Geometry:
        """The kind of each coordinate."""
        lower, upper = np.full(self.size, -np.inf), np.full(self.size, np.inf)
        for name, (minimum, maximum) in compute_discrete_ranges(self.prior).items():
            lower[self._slices[name]], upper[self._slices[name]] = minimum.ravel(), maximum.ravel()
        return Geometry(
            discrete=self.make_mask(lambda p: p.discrete),
            periodic=self.make_mask(lambda p: getattr(p.transform, "name", None) == "circular"),
            transformed=self.make_mask(lambda p: p.transform is not None),
            lower=lower,
            upper=upper,
        )

    def build_unconstrained_graphs(self) -> list[Tensor]:
        """Write each variable's coordinates as a graph on the prior's variables."""
        graphs = [
            p.rv if p.transform is None else p.transform.forward(p.rv, *get_inputs(p.rv))
            for p in self.prior.parameters.values()
        ]
        return self.prior.substitute_observations([to_plain_tensor(graph) for graph in graphs])

    def _build_constrained_value(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Build a variable's value as a graph on the blocks, and return its log Jacobian."""
        parameter = self.prior.parameters[name]
        rv, transform, block = parameter.rv, parameter.transform, self.blocks[name]
        if transform is None:
            self._values[rv] = cast_like(rv, block)
            return pt.constant(np.float64(0))
        used = [
            parent
            for parent in list_ancestors(get_inputs(rv), self._values)
            if parent in self._values
        ]
        inputs = substitute(get_inputs(rv), {parent: self._values[parent] for parent in used})
        block = cast_like(transform.forward(rv, *get_inputs(rv)), block)
        value = to_plain_tensor(transform.backward(block, *inputs))
        self._values[rv] = cast_like(rv, pt.specify_shape(value, shape))
        return to_plain_tensor(transform.log_jac_det(block, *inputs))

    @cached_property
    def symbol_locations(self) -> dict[Tensor, tuple[str, int | None]]:
        """For each symbol, its variable's name in `prior`, and its index if that is a stack."""
        members = {
            m: (name, index)
            for name, member_names in self.stacks.items()
            for index, m in enumerate(member_names)
        }
        return {
            measure.symbols[rv]: members.get(name, (name, None))
            for measure in (self.measure, self.prior)
            for rv, name in measure.names.items()
        }

    def substitute_blocks(self, graphs: list[Tensor]) -> list[Tensor]:
        """Rewrite graphs on the symbols as graphs on the coordinates."""
        used = {
            symbol: self.symbol_locations[symbol]
            for symbol in list_ancestors(graphs)
            if symbol in self.symbol_locations
        }
        values = {
            symbol: self.values[name] if index is None else self.values[name][index]
            for symbol, (name, index) in used.items()
        }
        return substitute(graphs, values)

    @cached_property
    def initial_values(self) -> dict[Tensor, np.ndarray]:
        """The value of each symbol at the origin."""
        values = self._compute_stacked_values(self.origin[None])
        return {
            symbol: values[name][0] if index is None else values[name][0, index]
            for symbol, (name, index) in self.symbol_locations.items()
        }

    @property
    def origin_blocks(self) -> dict[Tensor, np.ndarray]:
        """The value of each parameter block at the origin."""
        batches = self.split_blocks(self.origin[None])
        return {block: batch[0, ...] for block, batch in zip(self.blocks.values(), batches)}

    def _compute_stacked_values(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.blocks, self._constraining_program(*self.split_blocks(points))))

    def constrain(self, points: np.ndarray, *, copy: bool = True) -> dict[str, np.ndarray]:
        """Return the value of each free variable, for each row of `points`.

        Without `copy`, the values of variables that have no transform are views of `points`.
        """
        values = dict(zip(self.blocks, self.split_blocks(points)))
        for name, value in self._compute_stacked_values(points).items():
            if copy or self.prior.parameters[name].transform is not None:
                values[name] = np.array(value)
        for name, members in self.stacks.items():
            values |= dict(zip(members, np.moveaxis(values.pop(name), 1, 0)))
        return values

    def unconstrain(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the points for values of the variables. They are NaN outside the support."""
        values = dict(values) | {
            name: np.stack([values[member] for member in members], axis=1)
            for name, members in self.stacks.items()
        }
        batches = [np.asarray(values[name], block.dtype) for name, block in self.blocks.items()]
        flat = [
            block.reshape(len(block), -1)
            for block in self._unconstraining_program(*batches)
            if block.size
        ]
        return np.concatenate(flat, axis=1, dtype=np.float64)

    def reorder_points(self, points: np.ndarray, other: Space) -> np.ndarray:
        """Reorder `points` for a space of the same variables, which may be stacked differently."""
        result = np.empty_like(points)
        for name, span in self.slices.items():
            result[:, other.slices[name]] = points[:, span]
        return result

    def compute_log_jacobian(self, points: np.ndarray) -> np.ndarray:
        """Return what the change of coordinates adds to the log density, for each point."""
        return Program(list(self.blocks.values()), [self.jacobian])(*self.split_blocks(points))[0]

    def split_blocks(self, points: np.ndarray) -> list[np.ndarray]:
        """Return the batch of each parameter block."""
        return [
            points[:, self._slices[name]]
            .reshape(len(points), *block.type.shape)
            .astype(block.dtype, copy=False)
            for name, block in self.blocks.items()
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not isinstance(value, Program)}

    @cached_property
    def _constraining_program(self) -> Program:
        return Program(list(self.blocks.values()), list(self.values.values()))

    @cached_property
    def _unconstraining_program(self) -> Program:
        symbols = self.prior.symbols
        return Program(
            list(symbols.values()), lower_onto_symbols(self.build_unconstrained_graphs(), symbols)
        )
