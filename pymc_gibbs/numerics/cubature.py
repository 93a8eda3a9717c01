"""Random cubature rules that are unbiased for any integrand, and exact for a standard Gaussian.

One node is drawn from the Gaussian, and the others complete a set around it: a lattice in one or
two dimensions, and antithetic draws of a Student t in more. The nodes' volumes are scaled so that
they integrate the Gaussian exactly. A set arises with a probability that is proportional to the
scaling factor's inverse, which makes the estimate unbiased. A node chosen in proportion to its term
of that estimate is then an exact draw under pseudo-marginal Metropolis (Andrieu and Roberts, 2009).
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rule:
    """A rule of `count` nodes in `size` dimensions.

    Attributes
    ----------
    generator : tuple of int
        The generating vector of a rank-1 lattice. It is empty for a rule of random nodes.
    scale : float
        A lattice point t in (-1, 1) is mapped to ``scale * t / (1 - t**2) ** 0.25``.
    """

    size: int
    count: int
    generator: tuple[int, ...] = ()
    scale: float = 1.0

    def draw(
        self, batch_size: int, block_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return nodes of shape (batch, count, size, blocks), and weights without the size axis.

        The weighted sum of exp(-‖x‖²/2) over a block's nodes is 1.
        """
        first = rng.standard_normal((batch_size, 1, self.size, block_count))
        if self.count == 1:
            return first, np.exp(np.square(first).sum(axis=2) / 2)
        nodes, volumes = (
            self._complete_lattice(first) if self.generator else self._add_draws(first, rng)
        )
        gaussian = volumes * np.exp(-0.5 * np.einsum("bkig,bkig->bkg", nodes, nodes))
        return nodes, volumes / gaussian.sum(axis=1, keepdims=True)

    def _complete_lattice(self, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squares = np.square(first / self.scale)
        start = np.copysign(np.sqrt(2 * squares / (np.sqrt(squares**2 + 4) + squares)), first)
        shifts = np.outer(np.arange(self.count), self.generator) / self.count % 1
        lattice = start + 2 * shifts[:, :, None]
        lattice -= 2.0 * (lattice >= 1)
        remainders = np.maximum(1 - np.square(lattice), 1e-16)
        stretches = self.scale / np.sqrt(np.sqrt(remainders))
        return lattice * stretches, (stretches * (1 + 1 / remainders)).prod(axis=2)

    def _add_draws(
        self, first: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        degrees, (batch_size, _, size, block_count) = 4.0 + 2 * self.size, first.shape
        others = rng.standard_normal((batch_size, self.count // 2 - 1, size, block_count))
        others *= np.sqrt(degrees / rng.chisquare(degrees, others[:, :, :1].shape))
        nodes = np.concatenate([first, others, -first, -others], axis=1)
        return nodes, (1 + np.square(nodes).sum(axis=2) / degrees) ** ((degrees + size) / 2)

    def draw_standardized(
        self, block_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one set as `draw` does, moved so that the Gaussian's two moments are exact too.

        It has a small bias, and serves where an integral must be smooth in its parameters.
        """
        [nodes], [weights] = self.draw(1, block_count, rng)
        weights = weights * np.exp(-np.square(nodes).sum(axis=1) / 2)
        nodes = nodes - np.einsum("kg,kig->ig", weights, nodes)
        covariances = np.einsum("kg,kig,kjg->gij", weights, nodes, nodes, optimize=True)
        nodes = np.linalg.solve(np.linalg.cholesky(covariances), nodes.T).T
        with np.errstate(divide="ignore"):
            weights = np.exp(np.log(weights) + np.square(nodes).sum(axis=1) / 2)
        return np.ascontiguousarray(nodes)[None], np.where(np.isfinite(weights), weights, 0)[None]


def list_rules(size: int) -> list[Rule]:
    """List the rules for blocks of `size` coordinates, by increasing accuracy and cost."""
    if size == 1:
        rules = [Rule(1, count, (1,), 1.4 * count**0.5) for count in (3, 4, 6, 10, 20, 40)]
    elif size == 2:
        fibonacci = (5, 2, 2), (8, 3, 2.5), (13, 5, 2.5), (21, 8, 3), (34, 13, 3), (89, 34, 4)
        rules = [Rule(2, count, (1, step), scale) for count, step, scale in fibonacci]
    else:
        rules = [Rule(size, 2 * (size + 1) * factor) for factor in (1, 2, 4, 8, 16)]
        rules = [rule for index, rule in enumerate(rules) if index < 2 or rule.count <= 512]
    return [Rule(size, 1), *rules]
