"""Gaussian fits to many small, independent densities at once, by Newton's method.

Arrays have the points of a batch on their first axis and the blocks on their last, so that each
operation runs over all the blocks. LAPACK would take the small matrices one at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from pymc_gibbs.numerics.gaussian import STENCIL

# From batch indices and nodes of shape (batch, count, size, blocks), to minus the log densities of
# shape (batch, count, blocks), or to their gradients in the shape of the nodes.
type BlockFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Up to this block size, differences of values cost less than differences of gradients.
MAX_VALUE_STENCIL_SIZE = 3
# Limits on the curvature in the current standard deviations. One step widens a scale at most
# tenfold, and beyond the upper limit the stencil is too wide to describe the centre.
MIN_CURVATURE, MAX_CURVATURE = 0.01, 1e8
# A fit has converged if its step is under this many standard deviations, and its scale changes by
# less than this factor.
STEP_TOLERANCE, SCALE_TOLERANCE = 1.0, 1.5


@dataclass(frozen=True, eq=False)
class BlockGaussians:
    """A Gaussian for each point of a batch and each block.

    Attributes
    ----------
    mean : ndarray
        Of shape (batch, size, blocks).
    root : ndarray
        Upper triangular square roots of the covariances, of shape (batch, size, size, blocks).
    """

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def from_points(cls, mean: np.ndarray, scale: float = 0.3) -> Self:
        """Return spherical Gaussians, as initial values."""
        count, size, block_count = mean.shape
        identity = np.eye(size)[:, :, None]
        return cls(mean, np.broadcast_to(scale * identity, (count, size, size, block_count)))

    def unwhiten(self, white: np.ndarray) -> np.ndarray:
        """Place standard coordinates of shape (batch or 1, count, size, blocks or 1)."""
        nodes = self.root[:, None, :, 0] * white[:, :, None, 0]
        nodes += self.mean[:, None]
        for axis in range(1, self.mean.shape[1]):
            nodes += self.root[:, None, :, axis] * white[:, :, None, axis]
        return nodes

    @property
    def log_volume(self) -> np.ndarray:
        """Minus the log density at the means, of shape (batch, blocks)."""
        diagonal = np.einsum("biig->big", self.root)
        return np.log(diagonal).sum(axis=1) + diagonal.shape[1] * np.log(2 * np.pi) / 2


def fit_blocks(
    compute_energies: BlockFunction,
    compute_gradients: BlockFunction,
    start: BlockGaussians,
    steps: int,
) -> tuple[BlockGaussians, np.ndarray]:
    """Return the fits, and a mask of shape (batch, blocks) of those that are near a mode.

    The result for one point of the batch does not depend on the others.
    """
    mean, root = np.array(start.mean), np.array(start.root)
    count, size, block_count = mean.shape
    is_near = np.zeros((count, block_count), bool)
    active, fit = np.arange(count), start
    is_done, level, move, growth = is_near.copy(), np.array(np.inf), np.zeros(()), np.zeros(())
    for _ in range(steps):
        if size <= MAX_VALUE_STENCIL_SIZE:
            energy, gradient, hessian = _difference_values(compute_energies, active, fit)
        else:
            energy = compute_energies(active, fit.mean[:, None])[:, 0]
            gradient, hessian = _difference_gradients(compute_gradients, active, fit)
        overshot = ~(energy < level + 0.5) & np.isfinite(level) & ~is_done
        is_usable = (np.abs(hessian) < MAX_CURVATURE).all(axis=(1, 2)) & ~(overshot | is_done)
        if not is_usable.all():
            gradient = np.where(is_usable[:, None], gradient, 0)
            curvature = np.where(overshot | is_done, 1, MAX_CURVATURE**0.25)[:, None, None]
            hessian = np.where(
                is_usable[:, None, None], hessian, curvature * np.eye(size)[..., None]
            )
        inverse_root = _invert_cholesky(hessian)
        step = -np.einsum("bijg,big->bjg", inverse_root, gradient)
        new_root = np.einsum("bijg,bjkg->bikg", fit.root, inverse_root)
        new_move = np.einsum("bijg,bjg->big", new_root, step)
        changes, distance = np.log(np.einsum("biig->big", inverse_root)), np.abs(step).max(axis=1)
        # Against a steep wall the scale would alternate, so a reversal is taken halfway.
        if (reversed_ := changes * growth < -(np.log(SCALE_TOLERANCE) ** 2)).any():
            changes = np.where(reversed_, changes / 2, changes)
            new_root *= np.where(reversed_, np.exp(-changes), 1)[:, None]
        is_small = np.abs(changes).max(axis=1) < np.log(SCALE_TOLERANCE)
        is_done = is_done | (is_usable & is_small & (distance < STEP_TOLERANCE))
        is_near[active] = is_done | (is_usable & (distance < 3 * STEP_TOLERANCE))
        new_mean = fit.mean + new_move
        if overshot.any():
            new_mean = np.where(overshot[:, None], fit.mean - 0.75 * move, new_mean)
            new_move = np.where(overshot[:, None], 0.25 * move, new_move)
        mean[active], root[active] = new_mean, new_root
        level = np.where(overshot, level, energy)
        # No step can leave a start whose energy is not finite.
        pending = ~is_done.all(axis=1) & np.isfinite(level).all(axis=1)
        if not pending.any():
            break
        active, is_done, level, move, growth = (
            array[pending] for array in (active, is_done, level, new_move, changes)
        )
        fit = BlockGaussians(mean[active], root[active])
    return BlockGaussians(mean, root), is_near


def _difference_values(
    compute_energies: BlockFunction, indices: np.ndarray, fit: BlockGaussians
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the energy at the means, and its gradient and Hessian in standard coordinates."""
    size = fit.mean.shape[1]
    axes, pairs = np.eye(size), list(combinations(range(size), 2))
    directions = STENCIL * np.array([*axes, *((axes[i] + axes[j]) / 2**0.5 for i, j in pairs)])
    white = np.concatenate([0 * axes[:1], directions, -directions])
    energies = compute_energies(indices, fit.unwhiten(white[None, :, :, None]))
    center, (ahead, behind) = energies[:, :1], np.split(energies[:, 1:], 2, axis=1)
    curvatures = (ahead + behind - 2 * center) / STENCIL**2
    hessian = curvatures[:, :size, None] * axes[:, :, None]
    for index, (i, j) in enumerate(pairs, size):
        mixed = curvatures[:, index] - (curvatures[:, i] + curvatures[:, j]) / 2
        hessian[:, i, j] = hessian[:, j, i] = mixed
    return center[:, 0], (ahead - behind)[:, :size] / (2 * STENCIL), hessian


def _difference_gradients(
    compute_gradients: BlockFunction, indices: np.ndarray, fit: BlockGaussians
) -> tuple[np.ndarray, np.ndarray]:
    axes = STENCIL * np.eye(fit.mean.shape[1])
    gradients = compute_gradients(indices, fit.unwhiten(np.r_[axes, -axes][None, :, :, None]))
    gradients = np.einsum("bkig,bijg->bkjg", gradients, fit.root, optimize=True)
    ahead, behind = np.split(gradients, 2, axis=1)
    hessian = (ahead - behind) / (2 * STENCIL)
    return gradients.mean(axis=1), (hessian + hessian.swapaxes(1, 2)) / 2


def _invert_cholesky(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangular U with Uᵀ·matrix·U = I, with pivots of at least MIN_CURVATURE."""
    result = np.zeros_like(matrix)
    for j in range(matrix.shape[1]):
        pivot = matrix[:, j, j]
        if j:
            products = np.einsum("bikg,big->bkg", result[:, :j, :j], matrix[:, :j, j])
            result[:, :j, j] = -np.einsum("bikg,bkg->big", result[:, :j, :j], products)
            pivot = pivot - np.square(products).sum(axis=1)
        result[:, j, j] = 1
        result[:, : j + 1, j] /= np.sqrt(np.maximum(np.abs(pivot), MIN_CURVATURE))[:, None]
    return result
