"""Finding the blocks of latent variables that are independent, given the other variables."""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.dependencies import find_dependencies
from pymc_gibbs.density.term_evaluator import TermEvaluator
from pymc_gibbs.evaluator.program import Program
from pymc_gibbs.measure.rows import Rows

# The label of an element that reads no local coordinate, and the padding of a small block.
NO_BLOCK = -1
# A variable with fewer independent parts is an ordinary parameter.
MIN_BLOCKS = 3


@dataclass(frozen=True, eq=False)
class Blocks:
    """A partition of the local coordinates, such that no loss or prior element reads two parts.

    Attributes
    ----------
    names : list of str
        The local variables.
    coordinate_labels, loss_labels, prior_labels : ndarray of int
        The block of each coordinate, of each loss element and of each element of `prior`.
    prior : TermEvaluator
        Minus the log density of the reference, as a vector of its elements.
    """

    names: list[str]
    coordinate_labels: np.ndarray
    loss_labels: np.ndarray
    prior_labels: np.ndarray
    prior: TermEvaluator

    @property
    def is_local(self) -> np.ndarray:
        """The mask of the coordinates that are in blocks."""
        return self.coordinate_labels != NO_BLOCK

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of coordinates in each block."""
        return np.bincount(self.coordinate_labels[self.is_local])

    @cached_property
    def columns(self) -> np.ndarray:
        """The coordinates of each block, of shape (largest size, blocks), padded with NO_BLOCK."""
        order = np.argsort(self.coordinate_labels, kind="stable")[-self.sizes.sum() :]
        columns = np.full((len(self.sizes), self.sizes.max()), NO_BLOCK)
        columns[np.arange(self.sizes.max()) < self.sizes[:, None]] = order
        return np.ascontiguousarray(columns.T)

    def find_owners(self, units: np.ndarray) -> np.ndarray | None:
        """Return each block's unit, or -1 if it has none. Return None if two units share one."""
        is_used = self.loss_labels != NO_BLOCK
        owners, labels = np.full(len(self.sizes), -1), self.loss_labels[is_used]
        owners[labels] = units[is_used]
        return owners if np.array_equal(owners[labels], units[is_used]) else None


class BlockFinder:
    """The dependencies of a density's losses and priors on some candidate variables.

    Parameters
    ----------
    names : collection of str, optional
        The candidates. By default, all continuous variables that can have several blocks.
    by_row : bool, default False
        As in `find_dependencies`.
    """

    def __init__(
        self, density: Density, names: Collection[str] | None = None, *, by_row: bool = False
    ) -> None:
        self.density, space = density, density.space
        groups = [space.stacks.get(name, [name]) for name in space.blocks]
        groups = groups if names is None else [[name] for name in names]
        self._masks = {tuple(group): np.zeros(density.size, bool) for group in groups}
        for group, mask in self._masks.items():
            for name in group:
                mask[space.slices[name]] = True
        if names is None:
            is_excluded = density.geometry.discrete | density.geometry.periodic
            self._masks = {
                group: mask
                for group, mask in sorted(self._masks.items(), key=lambda item: -item[1].sum())
                if mask.sum() >= MIN_BLOCKS and not is_excluded[mask].any()
            }
        self._by_row = by_row

    @cached_property
    def _prior(self) -> TermEvaluator:
        density, space = self.density, self.density.space
        factors = density.prior_factors.values()
        graphs = space.substitute_blocks([factor.loss for factor in factors])
        jacobians = space.jacobians
        values = Program(list(space.blocks.values()), jacobians)(
            *space.split_blocks(space.origin[None])
        )
        size = sum(np.prod(f.shape, dtype=int) for f in factors) + sum(x.size for x in values)
        loss = -pt.concatenate([graph.ravel().astype("float64") for graph in graphs + jacobians])
        rows = Rows((int(size),), loss, {}, max(int(size), density.prior_evaluator.width))
        return TermEvaluator(rows, space, 0)

    @cached_property
    def _links(self) -> tuple[np.ndarray, sparse.csr_array]:
        """Each element's row in a matrix that marks the coordinates that it reads."""
        extended = copy(self.density)
        extended.evaluators = [*extended.evaluators, self._prior]
        extended.weights = np.append(extended.weights, np.ones(self._prior.size))
        mask = np.any(list(self._masks.values()), axis=0)
        dependency = find_dependencies(extended, mask, by_row=self._by_row)
        used, ids = np.unique(dependency.ids, return_inverse=True)
        return ids, dependency.sets[used]

    def partition(self, groups: Collection[tuple[str, ...]] | None = None) -> Blocks:
        """Return the blocks of the candidates, or of some `groups` of them."""
        groups = self._masks if groups is None else groups
        is_local, (ids, sets) = np.any([self._masks[g] for g in groups], axis=0), self._links
        links = sets[:, is_local].tocoo()
        set_count, local_count = links.shape
        graph = sparse.coo_array(
            (links.data, (links.col, local_count + links.row)), (local_count + set_count,) * 2
        )
        labels = connected_components(graph, directed=False)[1]
        labels[labels > labels[:local_count].max()] = NO_BLOCK
        coordinate_labels = np.full(self.density.size, NO_BLOCK)
        coordinate_labels[is_local] = labels[:local_count]
        loss_labels, prior_labels = np.split(labels[local_count:][ids], [self.density.weights.size])
        names = [name for group in groups for name in group]
        return Blocks(names, coordinate_labels, loss_labels, prior_labels, self._prior)

    def select(self, is_acceptable: Callable[[Blocks, np.ndarray], bool]) -> Blocks | None:
        """Add the candidates, largest first, for which the blocks stay acceptable.

        `is_acceptable` also gets the blocks that the new variable has coordinates in.
        """
        chosen: list[tuple[str, ...]] = []
        result = None
        for group, mask in self._masks.items():
            blocks = self.partition([*chosen, group])
            labels = np.unique(blocks.coordinate_labels[mask])
            if len(labels) >= MIN_BLOCKS and is_acceptable(blocks, labels):
                chosen.append(group)
                result = blocks
        return result


def find_unit_effects(
    density: Density, units: np.ndarray, *, by_row: bool = False
) -> Blocks | None:
    """Find the variables whose every element belongs to one of the loss elements' `units`."""

    def is_owned(blocks: Blocks, labels: np.ndarray) -> bool:
        owners = blocks.find_owners(units)
        return owners is not None and len(set(owners[labels]) - {-1}) >= MIN_BLOCKS

    return BlockFinder(density, by_row=by_row).select(is_owned)
