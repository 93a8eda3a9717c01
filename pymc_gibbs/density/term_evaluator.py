"""One term on its data, evaluated at many points in one pass over blocks of rows."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_gibbs.density.loss_graph import LossGraph, OutputKind, get_loss_graph
from pymc_gibbs.density.space import Space
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.evaluator.perform import perform_graphs
from pymc_gibbs.graph.copying import substitute
from pymc_gibbs.graph.indexing import OUT_OF_RANGE
from pymc_gibbs.graph.lowering import lift_data, lower_graphs
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.rows import Rows
from pymc_gibbs.numerics.threads import count_cores, map_parallel

# The elements of points × rows that are computed together. A few such arrays fit a core's cache.
TILE = 2**16
# Fewer points than this would read the data from memory more often than they compute with them.
POINTS_PER_TILE = 256
# A tile of fewer elements per point would spend its time in the overhead of each row of points.
MIN_TILE_WIDTH = 256
# A thread's task lasts some tens of milliseconds, so that Ctrl-C is noticed.
TILES_PER_TASK = 64
# An indivisible term is evaluated at this many points for each matrix product.
MIN_PROJECTED_POINTS = 8
# Compiled loops take about as long to load as NumPy takes for this many elements.
MIN_ELEMENTS_TO_COMPILE = 30_000_000
# The density is undefined where PyTensor raises one of these, as it is for nutpie.
UNDEFINED_ERRORS = ArithmeticError, AssertionError, IndexError, ValueError


class TermEvaluator:
    """A `LossGraph` bound to its data.

    Parameters
    ----------
    rows : Rows
        Its loss is a graph on the parameter blocks of `space`.
    evaluations : int
        The expected number of evaluated points, which decides whether loops are compiled.
    is_fallback : bool, default False
        Compile the graph anew with PyTensor, and do not use the batch interpreter.
    """

    def __init__(
        self, rows: Rows, space: Space, evaluations: int, *, is_fallback: bool = False
    ) -> None:
        [loss], static = lift_data([rows.loss])
        self.source = rows
        self.loss_graph = (LossGraph if is_fallback else get_loss_graph)(
            loss, list(space.blocks.values()), list(static), list(rows.arrays), rows.joint
        )
        self.uses_kernel = is_fallback or self.loss_graph.needs_kernel
        self.space, self.shape, self.width = space, rows.shape, rows.width
        self.static_arrays = list(static.values())
        self.arrays = [np.ascontiguousarray(array) for array in rows.arrays.values()]
        self.uses_compiled_loops = evaluations * self.width > MIN_ELEMENTS_TO_COMPILE

    @property
    def size(self) -> int:
        """The number of elements in the loss."""
        return prod(self.shape)

    @property
    def is_divisible(self) -> bool:
        """Whether a subset of the rows can be computed alone."""
        return bool(self.arrays) and not self.uses_kernel

    def with_evaluations(self, evaluations: int) -> TermEvaluator:
        """Return a copy for an expected number of `evaluations`."""
        other = copy(self)
        other.uses_compiled_loops = evaluations * self.width > MIN_ELEMENTS_TO_COMPILE
        return other

    def select_rows(self, rows: np.ndarray) -> TermEvaluator:
        """Return the evaluator of a subset of the rows. It must have `arrays`."""
        other = copy(self)
        other.arrays, other.shape = [a[rows] for a in self.arrays], (len(rows), *self.shape[1:])
        other.width = max(1, self.width * len(rows) // self.shape[0])
        return other

    def bind_data(self, graphs: list[Tensor]) -> list[Tensor]:
        """Replace the row inputs of `graphs` with their data, and joint weights with ones."""
        data = {s: pt.constant(array) for s, array in zip(self.source.arrays, self.arrays)}
        if self.source.joint is not None:
            data[self.source.joint] = pt.constant(np.ones(self.size))
        return substitute(graphs, data)

    def get_arguments(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return the values of the loss graph's arguments."""
        return [*self.static_arrays, *self.arrays, weights.reshape(self.shape)]

    def _split_rows(self, element_count: int) -> list[slice]:
        """Split the rows into slices of about `element_count` elements, if they are divisible."""
        if not self.is_divisible:
            return [slice(None)]
        step = max(1, element_count * self.shape[0] // self.width)
        return [slice(start, start + step) for start in range(0, self.shape[0], step)]

    def compute_totals(
        self, points: np.ndarray, weights: np.ndarray, *, gradient: bool
    ) -> np.ndarray:
        """Return Σ w·ℓ in the first column, followed by its gradient if `gradient` is set.

        `weights` has a row of elements for all the points, or one for each.
        """
        kind: OutputKind = "gradient" if gradient else "total"
        result = np.zeros((len(points), 1 + gradient * self.space.size))
        if not self.size or not len(points):
            return result
        # Each block of rows also computes a whole gradient, so it must be at least that large.
        has_blocks = len(self._split_rows(self.width // 2)) > 1
        min_points = int(np.clip(TILE // result.shape[1], 1, POINTS_PER_TILE)) if has_blocks else 1
        step = min(len(points), max(TILE // self.width, min_points))
        chunks = [slice(start, start + step) for start in range(0, len(points), step)]
        blocks = self._split_rows(max(TILE // step, result.shape[1]))
        span = int(np.clip(len(blocks) * len(chunks) // 4, 1, TILES_PER_TASK))
        tasks = [
            (c, blocks[first : first + span])
            for c in chunks
            for first in range(0, len(blocks), span)
        ]
        weights = weights.reshape(-1, *self.shape)

        def run_task(task: tuple[slice, list[slice]]) -> np.ndarray:
            chunk, task_blocks = task
            task_weights = weights[chunk] if len(weights) > 1 else weights
            return self._evaluate(kind, points[chunk], task_weights, task_blocks, result.shape[1])

        for (chunk, _), partial_sum in zip(tasks, map_parallel(run_task, tasks)):
            with np.errstate(invalid="ignore", over="ignore"):
                result[chunk] += partial_sum
        return result

    def compute_losses(
        self,
        points: np.ndarray,
        elements: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the loss of some elements, or of all, with a row for each element.

        Only a joint loss needs the `weights`.
        """
        evaluator, weights = (
            self,
            np.ones(1) if self.source.joint is None else np.atleast_2d(weights),
        )
        if elements is not None and self.is_divisible:
            per_row = prod(self.shape[1:])
            rows, positions = np.unique(elements // per_row, return_inverse=True)
            evaluator, elements = self.select_rows(rows), positions * per_row + elements % per_row
        self.loss_graph.build_outputs("pointwise")  # An error in building the graph is raised here.
        is_complete = elements is None or np.array_equal(elements, np.arange(evaluator.size))
        result = np.empty((evaluator.size if elements is None else len(elements), len(points)))
        step = max(1, TILE // evaluator.width)
        for start in range(0, len(points) if result.size else 0, step):
            chunk = points[start : start + step]
            losses = evaluator._evaluate("pointwise", chunk, weights, [slice(None)], evaluator.size)
            result[:, start : start + step] = losses.T if is_complete else losses.T[elements]
        return result

    def map_loss_tiles[R](
        self, points: np.ndarray, weights: np.ndarray, function: Callable[[int, np.ndarray], R]
    ) -> list[R]:
        """Apply `function` to each tile's first element index and its (points, elements) losses."""
        if not self.uses_kernel and self.source.joint is None:
            program = self.loss_graph.get_program("pointwise", loops=self.uses_compiled_loops)
            # The tiles have few distinct sizes, so that callers can cache what they need for each.
            tiles = self._split_rows(max(TILE >> (len(points) - 1).bit_length(), MIN_TILE_WIDTH))
            results = []
            with suppress(*UNDEFINED_ERRORS):
                run_late_stage = program.run_early_stage(
                    *self.space.split_blocks(points), *(array[None] for array in self.static_arrays)
                )
                for tile in tiles:
                    [losses] = run_late_stage(*(a[None, tile] for a in self.arrays), np.ones(1))
                    losses = np.broadcast_to(
                        losses.reshape(len(losses), -1), (len(points), losses[0].size)
                    )
                    results.append(function((tile.start or 0) * prod(self.shape[1:]), losses))
                return results
        return [function(0, self.compute_losses(points, weights=weights).T)]

    def project_losses(
        self, points: np.ndarray, matrix: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return each element's weighted losses times a matrix that has a row for each point."""
        result = np.zeros((self.size, matrix.shape[1]))
        elements = np.arange(self.size).reshape(self.shape or 1)

        def project_block(block: slice) -> None:
            selected = elements[block].ravel()
            result[selected] = self.compute_losses(points, selected) @ matrix

        if self.is_divisible:
            map_parallel(project_block, self._split_rows(4 * TILE // len(points)))
        else:
            step = max(MIN_PROJECTED_POINTS, TILE // self.width) * count_cores()
            for start in range(0, len(points), step):
                chunks = np.array_split(points[start : start + step], count_cores())
                losses = map_parallel(partial(self.compute_losses, weights=weights), chunks)
                result += np.hstack(losses) @ matrix[start : start + step]
        result[weights == 0] = 0
        result *= weights[:, None]
        return result

    def _evaluate(
        self,
        kind: OutputKind,
        points: np.ndarray,
        weights: np.ndarray,
        blocks: list[slice],
        width: int,
    ) -> np.ndarray:
        """Evaluate at `points`. The result is NaN only where PyTensor's own evaluation raises."""
        try:
            if self.uses_kernel and len(weights) == 1:
                return self._evaluate_compiled(kind, points, weights, width)
            if not self.uses_kernel:
                return self._evaluate_batched(kind, points, weights, blocks)
        except GibbsError, MemoryError:
            raise
        except Exception:
            if len(points) == 1:
                return self._evaluate_failed_point(kind, points, weights, blocks, width)
        halves = np.array_split(np.arange(len(points)), 2)
        return np.concatenate(
            [
                self._evaluate(
                    kind,
                    points[half],
                    weights[half] if len(weights) > 1 else weights,
                    blocks,
                    width,
                )
                for half in halves
            ]
        )

    def _evaluate_failed_point(
        self,
        kind: OutputKind,
        point: np.ndarray,
        weights: np.ndarray,
        blocks: list[slice],
        width: int,
    ) -> np.ndarray:
        """Evaluate with PyTensor at a `point` where the fast path raised."""
        graph, is_discrete = self.loss_graph, self.space.geometry.discrete.any()
        if self.uses_kernel and not is_discrete:
            return np.full((1, width), np.nan)
        inputs = [*graph.blocks, *graph.arguments]
        coordinates = [block[0, ...] for block in self.space.split_blocks(point)]
        evaluator = self
        if blocks != [slice(None)]:
            rows = np.arange(self.shape[0])[blocks[0].start : blocks[-1].stop]
            evaluator, weights = self.select_rows(rows), weights[:, rows]
        arguments = evaluator.get_arguments(np.resize(weights, evaluator.size))
        try:
            values = perform_graphs(
                lower_graphs(graph.build_outputs(kind), expand_all=True),
                dict(zip(inputs, coordinates + arguments)),
            )
        except GibbsError:
            raise
        except UNDEFINED_ERRORS as error:
            if is_discrete and isinstance(error, IndexError):
                raise GibbsError(OUT_OF_RANGE) from error
            return np.full((1, width), np.nan)
        return np.concatenate([np.ravel(value) for value in values])[None]

    def _evaluate_batched(
        self, kind: OutputKind, points: np.ndarray, weights: np.ndarray, blocks: list[slice]
    ) -> np.ndarray:
        program = self.loss_graph.get_program(kind, loops=self.uses_compiled_loops)
        run_late_stage = program.run_early_stage(
            *self.space.split_blocks(points), *(array[None] for array in self.static_arrays)
        )
        results: list[Any] = [0, 0]
        for block in blocks:
            block_weights = weights[:, block] if weights.ndim > 1 else weights
            outputs = run_late_stage(*(array[None, block] for array in self.arrays), block_weights)
            with np.errstate(invalid="ignore", over="ignore"):
                results = outputs if len(blocks) == 1 else [*map(np.add, results, outputs)]
        flat = [np.broadcast_to(x.reshape(len(x), -1), (len(points), x[0].size)) for x in results]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)

    def _evaluate_compiled(
        self, kind: OutputKind, points: np.ndarray, weights: np.ndarray, width: int
    ) -> np.ndarray:
        kernel = self.loss_graph.get_kernel(kind)
        if kind == "pointwise":
            return kernel(points, self.get_arguments(np.resize(weights, self.size)), width)[1]
        return np.column_stack(kernel(points, self.get_arguments(weights), width - 1))
