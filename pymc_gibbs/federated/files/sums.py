"""The numbers in a share, all of which add up over the sites.

A sketch holds sums of a fit's errors with random signs. The sites use the same signs, so the square
of their total estimates the mean squared error of the pooled fit, without showing any one error.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from pymc_gibbs.federated.surrogate.surrogate import Surrogate

# Part of the file format. A sketch has two columns for the bulk of the request's draws, then one
# for each of their tails, which hold these fractions of them, then one for each shell.
SKETCH_ROWS, IN_BULK, TAILS, SHELLS = 32, 2, (0.1, 0.01, 0.001), 4
AT_DRAWS = IN_BULK + len(TAILS)


@dataclass(frozen=True, eq=False)
class ShareSums:
    """A loss's additive statistics for one request.

    Attributes
    ----------
    coefficients : ndarray
        The loss on the request's basis.
    sketch : ndarray
        Random projections of that fit's errors at the request's held-out points.
    gradient : ndarray
        The sum of the units' scores. A score is a unit's mean gradient over the request, in z.
    products : ndarray
        The packed sum of the scores' outer products.
    fourth : ndarray
        The sum of the fourth powers of their lengths.
    unbounded_counts : ndarray
        For each coordinate, the number of sites whose loss has no finite limit at zero.
    """

    coefficients: np.ndarray
    sketch: np.ndarray
    gradient: np.ndarray
    products: np.ndarray
    fourth: np.ndarray
    unbounded_counts: np.ndarray

    @classmethod
    def from_zeros(cls, basis: Surrogate) -> ShareSums:
        """The sums of no rows."""
        rank, sketch = basis.rank, (SKETCH_ROWS, AT_DRAWS + SHELLS)
        shapes: Any = (
            len(basis.coefficients),
            sketch,
            rank,
            rank * (rank + 1) // 2,
            1,
            len(basis.whitening),
        )
        return cls(*map(np.zeros, shapes))

    @classmethod
    def from_vector(cls, vector: np.ndarray, basis: Surrogate) -> ShareSums:
        """Undo `vector`."""
        blanks = cls.from_zeros(basis)._arrays
        arrays = np.split(vector, np.cumsum([blank.size for blank in blanks])[:-1])
        return cls(*(array.reshape(blank.shape) for array, blank in zip(arrays, blanks)))

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]

    @property
    def vector(self) -> np.ndarray:
        """All the fields, concatenated."""
        return np.concatenate([array.ravel() for array in self._arrays])

    def scale_loss(self, power: float) -> ShareSums:
        """The sums of the loss times `power`."""
        return ShareSums(*(array * power**k for array, k in zip(self._arrays, (1, 1, 1, 2, 4, 0))))
