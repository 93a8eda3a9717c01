"""A progress bar for work whose length is not known in advance."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from pymc_gibbs.numerics.threads import limit_blas_threads

type ProgressCallback = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """Report nothing."""


@contextmanager
def track_computation(
    description: str, show: bool, *, transient: bool = False
) -> Iterator[ProgressCallback]:
    """Run a long computation: with BLAS on one thread and, if `show`, with a progress bar.

    Overflow is no error meanwhile, since samplers and searches try far points.
    Yield a function that takes the fraction of the work done so far.
    """
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with limit_blas_threads(), np.errstate(all="ignore"):
        if not show:
            yield ignore_progress
            return
        with Progress(*columns, TimeElapsedColumn(), transient=transient) as bar:
            task = bar.add_task(description, total=1)
            yield lambda fraction: bar.update(task, completed=fraction)
            bar.update(task, completed=1)
