"""Locating the points at which a piecewise constant function changes, by subdivision."""

from collections.abc import Callable

import numpy as np

# Each round subdivides a segment, and keeps a part on which the function changes.
SUBDIVISIONS, ROUNDS = 8, 10


def bracket_changes(
    function: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    ends: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Shrink segments whose ends have different values of `function`, a row for each point."""
    segments = np.arange(len(starts))
    for _ in range(ROUNDS):
        points = np.linspace(starts, ends, SUBDIVISIONS + 1)
        values = function(points.reshape(-1, starts.shape[1])).reshape(*points.shape[:2], -1)
        has_changed = (values[1:] != values[:-1]).any(axis=2)
        chosen = np.argmax(has_changed * rng.uniform(1, 2, has_changed.shape), axis=0)
        starts, ends = points[chosen, segments], points[chosen + 1, segments]
    return starts, ends
