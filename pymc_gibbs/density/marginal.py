"""A density with its conditionally independent blocks integrated out."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from pymc_gibbs.density.blocks import NO_BLOCK, Blocks
from pymc_gibbs.density.density import Density, make_consecutive_slices
from pymc_gibbs.density.element_sums import ElementSums
from pymc_gibbs.numerics.block_fit import BlockGaussians, fit_blocks
from pymc_gibbs.numerics.cubature import Rule, list_rules
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.target import Evaluation, Geometry
from pymc_gibbs.numerics.threads import map_parallel

# Newton steps from the initial point, and from the anchor's prediction.
COLD_STEPS, WARM_STEPS = 100, 16
# The conditional means are extrapolated up to this many standard deviations from the anchor.
TRUST_RADIUS = 6.0
# The approximate number of joint points that a run evaluates.
EXPECTED_EVALUATIONS = 50_000
# A task holds about this many coordinates of joint points, and at most this many row evaluations.
TASK_COORDINATES, TASK_ELEMENTS = 2**17, 2**24
# Fewer joint points would read the data from memory more often than they compute with them.
MIN_TASK_POINTS = 32
# Fitting a block costs the cube of its size.
MAX_BLOCK_SIZE = 250
# An unconverged fit may understate the marginal, so a result with more of them is not used.
MAX_UNCONVERGED_FRACTION = 0.005


@dataclass(frozen=True, eq=False)
class Integral:
    """The integrals of all blocks at some global points.

    Attributes
    ----------
    losses : ndarray
        Minus the log integral of each block, then each other sum of losses, and last minus the log
        density of the global variables' priors. Its shape is (batch, components).
    nodes, probabilities, energies : ndarray
        The nodes of shape (batch, count, size, blocks). Without the size axis, the fraction of each
        integral that they contribute, and minus their log density.
    is_converged : ndarray of bool
        Whether each point's blocks were all fitted.
    """

    losses: np.ndarray
    nodes: np.ndarray
    probabilities: np.ndarray
    energies: np.ndarray
    is_converged: np.ndarray


class Marginal:
    """A density of the global coordinates, which are those outside `blocks`.

    Given a global point, a Gaussian is fitted to each block, and a cubature `rule` corrects it. The
    fits start from an anchor, which `set_anchor` must place first.

    Parameters
    ----------
    labels : ndarray of int, optional
        For each loss element outside the blocks, which sum it belongs to. By default there is one.
    start : ndarray, optional
        A joint point of finite density. By default, the initial point.

    Attributes
    ----------
    components : ndarray of int
        For each loss element, its column in the result of `compute_losses`.
    rule : Rule
    """

    def __init__(
        self,
        density: Density,
        blocks: Blocks,
        labels: np.ndarray | None = None,
        start: np.ndarray | None = None,
    ) -> None:
        self.blocks, self.is_global = blocks, ~blocks.is_local
        self.size, (block_size, self.block_count) = int(self.is_global.sum()), blocks.columns.shape
        is_outside = blocks.loss_labels == NO_BLOCK
        labels = np.zeros(len(is_outside), int) if labels is None else labels
        self.components = blocks.loss_labels.copy()
        self.components[is_outside] = (
            self.block_count + np.unique(labels[is_outside], return_inverse=True)[1]
        )
        self._prior_component = max(self.components.max(initial=0) + 1, self.block_count)
        prior_labels = np.where(
            blocks.prior_labels == NO_BLOCK, self._prior_component, blocks.prior_labels
        )
        self._labels = np.append(self.components, prior_labels)
        self._evaluators = [e.with_evaluations(EXPECTED_EVALUATIONS) for e in density.evaluators]
        self._evaluators.append(blocks.prior)
        self._set_density(density)

        # Smaller blocks are padded with standard normal coordinates, which integrate to one.
        self._is_padding = blocks.columns == NO_BLOCK
        positions = np.append(np.flatnonzero(self.is_global), blocks.columns.ravel())
        self._order = np.argsort(positions, kind="stable")[self._is_padding.sum() :]
        start = density.space.origin if start is None else start
        self._anchor = self._initial_fit = self.start_from(start[None])
        self._prediction: tuple[Gaussian, np.ndarray] | None = None
        self.set_rule(list_rules(block_size)[2])

    def _set_density(self, density: Density) -> None:
        self.density = density
        self._weights = np.append(density.weights, np.ones(self.blocks.prior.size))
        self._sums = ElementSums(
            self._evaluators, self._weights, self._labels, self._prior_component + 1
        )

    def with_weights(self, weights: np.ndarray) -> Marginal:
        """Return a copy with other `weights`, which must be zero where the present ones are."""
        other = copy(self)
        other._set_density(self.density.with_weights(weights))
        return other

    def set_rule(self, rule: Rule) -> None:
        """Set the cubature rule, and the fixed nodes that `evaluate` uses."""
        self.rule = rule
        fixed = max(rule, list_rules(rule.size)[2], key=lambda rule: rule.count)
        self._fixed_nodes = fixed.draw_standardized(self.block_count, np.random.default_rng(0))

    @property
    def geometry(self) -> Geometry:
        """The kind of each global coordinate."""
        joint = self.density.geometry
        return Geometry(*(getattr(joint, field.name)[self.is_global] for field in fields(joint)))

    @property
    def cost(self) -> int:
        """The approximate number of array elements that are computed for one point."""
        return self.density.cost * (4 * self.rule.size + self.rule.count)

    def start_from(self, points: np.ndarray) -> BlockGaussians:
        """Return initial fits at the local coordinates of joint `points`."""
        return BlockGaussians.from_points(points[:, self.blocks.columns] * ~self._is_padding)

    def join_points(self, points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Return a joint point for each of the (batch, count, size, blocks) `nodes`."""
        batch_size, count = nodes.shape[:2]
        parts = (
            np.broadcast_to(points[:, None], (batch_size, count, self.size)),
            nodes.reshape(batch_size, count, -1),
        )
        return (
            np.concatenate(parts, axis=2).reshape(batch_size * count, -1).take(self._order, axis=1)
        )

    def compute_energies(self, points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Return minus the log density of each component, of shape (batch, count, components)."""
        energies = self._sums(self.join_points(points, nodes)).reshape(*nodes.shape[:2], -1)
        if self._is_padding.any():
            energies[..., : self.block_count] += self._compute_padding_energies(nodes)
        return energies

    def _compute_padding_energies(self, nodes: np.ndarray) -> np.ndarray:
        return ((np.square(nodes) + np.log(2 * np.pi)) / 2 * self._is_padding).sum(axis=-2)

    def fit_blocks(
        self, points: np.ndarray, start: BlockGaussians | None = None, steps: int = WARM_STEPS
    ) -> tuple[BlockGaussians, np.ndarray]:
        """Fit each block's conditional density, given each of `points`. See `fit_blocks`."""

        def compute_energies(indices: np.ndarray, nodes: np.ndarray) -> np.ndarray:
            return self.compute_energies(points[indices], nodes)[..., : self.block_count]

        def compute_gradients(indices: np.ndarray, nodes: np.ndarray) -> np.ndarray:
            gradients = self.density.evaluate(self.join_points(points[indices], nodes)).gradient
            local = -gradients[:, self.blocks.columns].reshape(nodes.shape)
            return np.where(self._is_padding, nodes, local)

        with np.errstate(all="ignore"):
            return fit_blocks(
                compute_energies, compute_gradients, start or self._predict(points), steps
            )

    def _predict(self, points: np.ndarray) -> BlockGaussians:
        mean, root = (
            np.broadcast_to(x, (len(points), *x.shape[1:]))
            for x in (self._anchor.mean, self._anchor.root)
        )
        if self._prediction is not None:
            region, slopes = self._prediction
            mean = mean + np.tensordot(
                np.clip(region.whiten(points), -TRUST_RADIUS, TRUST_RADIUS), slopes, 1
            )
        return BlockGaussians(mean, root)

    def set_anchor(self, point: np.ndarray, root: np.ndarray | None = None) -> bool:
        """Start later fits from that at `point`. Return whether that fit converged.

        With the `root` of a covariance around the point, the means are extrapolated linearly.
        """
        for start in (self._anchor, self._initial_fit):
            fit, is_converged = self.fit_blocks(point[None], start, COLD_STEPS)
            if is_converged.all():
                break
        else:
            return False
        self._anchor, self._prediction = fit, None
        if root is not None:
            means = self.map_chunks(
                lambda x, _: self.fit_blocks(x)[0].mean, point + np.r_[root.T, -root.T]
            )
            ahead, behind = np.split(means, 2)
            self._prediction = Gaussian(point, root), np.nan_to_num(ahead - behind) / 2
        return True

    def integrate(self, points: np.ndarray, rng: np.random.Generator | None) -> Integral:
        """Integrate at one chunk of `points`: without bias or, if `rng` is None, on fixed nodes."""
        fit, is_converged = self.fit_blocks(points)
        with np.errstate(all="ignore"):
            white, weights = (
                self._fixed_nodes
                if rng is None
                else self.rule.draw(len(points), self.block_count, rng)
            )
            nodes = fit.unwhiten(white)
            totals = self.compute_energies(points, nodes)
            energies = np.fmin(totals[..., : self.block_count], np.inf)
            lowest = energies.min(axis=1, keepdims=True)
            terms = weights * np.exp(lowest - energies)
            sums = terms.sum(axis=1, keepdims=True)
            losses = totals[:, 0].copy()
            losses[:, : self.block_count] = (lowest - np.log(sums))[:, 0] - fit.log_volume
            return Integral(
                np.fmin(losses, np.inf), nodes, terms / sums, energies, is_converged.all(axis=1)
            )

    def map_chunks(
        self,
        function: Callable[[np.ndarray, np.random.Generator | None], np.ndarray],
        points: np.ndarray,
        rng: np.random.Generator | None = None,
    ) -> np.ndarray:
        """Concatenate `function` of chunks of `points`, each with its own child of `rng`."""
        density, node_count = self.density, max(self.rule.count, 4 * self.rule.size)
        joint_count = min(TASK_COORDINATES // density.size, TASK_ELEMENTS // density.cost)
        count = -(-len(points) * node_count // max(joint_count, MIN_TASK_POINTS))
        chunks = np.array_split(points, max(1, min(count, len(points))))
        rngs = [None] * len(chunks) if rng is None else rng.spawn(len(chunks))
        return np.concatenate(map_parallel(lambda task: function(*task), list(zip(chunks, rngs))))

    def compute_losses(
        self, points: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return the loss of each component, with a row for each point. See `integrate`."""
        return self.map_chunks(lambda x, rng: self.integrate(x, rng).losses[:, :-1], points, rng)

    def _compute_totals(self, points: np.ndarray, _: object, *, gradient: bool) -> np.ndarray:
        """Return minus the global log prior, the total loss, and the gradient of their sum."""
        integral = self.integrate(points, None)
        with np.errstate(all="ignore"):
            totals = np.column_stack([integral.losses[:, -1], integral.losses[:, :-1].sum(axis=1)])
            return (
                np.hstack([totals, self._compute_gradient(points, integral)])
                if gradient
                else totals
            )

    def _compute_gradient(self, points: np.ndarray, integral: Integral) -> np.ndarray:
        """Average the joint gradient over each block's nodes, by Fisher's identity."""
        batch_size, count = integral.nodes.shape[:2]
        probabilities = np.full((batch_size, count, self._sums.count), 1 / count)
        probabilities[..., : self.block_count] = integral.probabilities
        # The gradient at a node of no weight may be infinite.
        is_used = (integral.probabilities > 1e-14)[:, :, None]
        means = np.einsum("bkg,bkig->big", integral.probabilities, integral.nodes)
        joint = self.join_points(points, np.where(is_used, integral.nodes, means[:, None]))
        weights = probabilities.reshape(len(joint), -1).take(self._labels, axis=1) * self._weights
        spans = make_consecutive_slices(evaluator.size for evaluator in self._evaluators)
        gradients = sum(
            evaluator.compute_totals(joint, weights[:, span], gradient=True)[:, 1:][
                :, self.is_global
            ]
            for evaluator, span in zip(self._evaluators, spans)
        )
        return np.reshape(gradients, (batch_size, count, -1)).sum(axis=1)

    def evaluate(
        self, points: np.ndarray, alpha: float = 1.0, *, gradient: bool = True
    ) -> Evaluation:
        """Evaluate on the fixed nodes. ``loss`` is minus the log of the blocks' integrals."""
        if alpha != 1:
            return self.with_weights(alpha * self.density.weights).evaluate(
                points, gradient=gradient
            )
        totals = np.empty((0, 2 + gradient * self.size))
        if len(points):
            totals = self.map_chunks(partial(self._compute_totals, gradient=gradient), points)
        with np.errstate(invalid="ignore"):
            return Evaluation(
                -totals[:, :2].sum(axis=1), -totals[:, 0], totals[:, 1], -totals[:, 2:]
            )

    def draw_effects(
        self, points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Complete each global point with one node of each block, chosen by its weight.

        Return the joint points, their log density, the log of an unbiased estimate of the marginal
        density, and the mask of the points whose fits converged.
        """

        def draw_chunk(chunk: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
            assert rng is not None
            integral = self.integrate(chunk, rng)
            uniform = rng.random((len(chunk), self.block_count))
            nodes, energies = integral.nodes[:, 0], integral.energies[:, 0]
            for index in range(1, self.rule.count):
                uniform -= integral.probabilities[:, index - 1]
                is_later = uniform > 0
                nodes = np.where(is_later[:, None], integral.nodes[:, index], nodes)
                energies = np.where(is_later, integral.energies[:, index], energies)
            with np.errstate(all="ignore"):
                if self._is_padding.any():
                    energies = energies - self._compute_padding_energies(nodes)
                joint_logp = -energies.sum(axis=1) - integral.losses[:, self.block_count :].sum(
                    axis=1
                )
                logp = -integral.losses.sum(axis=1)
            joint = self.join_points(chunk, nodes[:, None])
            return np.column_stack([joint_logp, logp, integral.is_converged, joint])

        result = self.map_chunks(draw_chunk, points, rng)
        logp = np.where(np.isfinite(result[:, 1]), result[:, 1], -np.inf)
        return result[:, 3:], result[:, 0], logp, result[:, 2] > 0
