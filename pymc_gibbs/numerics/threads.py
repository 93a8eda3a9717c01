"""Running short tasks on all the cores."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from threading import Lock, RLock
from typing import Any

from threadpoolctl import ThreadpoolController

# The warning filters and PyTensor's configuration belong to the process, and our dependencies save
# and restore them. Two threads that did so at once would restore each other's temporary settings.
GLOBAL_STATE_LOCK = RLock()


def count_cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _get_executor(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(count_cores())


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


class _BlasLimit:
    """A limit that overlapping callers share. The last to leave restores the original setting."""

    def __init__(self) -> None:
        self._lock, self._holder_count, self._stack = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holder_count:
                limit = _get_threadpool_controller().limit(limits=1, user_api="blas")
                self._stack.enter_context(limit)
            self._holder_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                self._stack.close()


_BLAS_LIMIT = _BlasLimit()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Keep BLAS on one thread. On small matrices, its threads compete with the thread pool."""
    return _BLAS_LIMIT


def map_parallel[T, R](function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """Return the results of some tasks in order. An error or Ctrl-C stops it after the current."""
    if min(len(tasks), count_cores()) < 2:
        return list(map(function, tasks))
    pending, results = deque(enumerate(tasks)), {}

    def run_tasks() -> None:
        try:
            while True:
                try:
                    index, task = pending.popleft()
                except IndexError:
                    return
                results[index] = function(task)
        finally:
            pending.clear()

    with limit_blas_threads():
        futures = [
            _get_executor(os.getpid()).submit(run_tasks)
            for _ in range(min(count_cores(), len(tasks)) - 1)
        ]
        run_tasks()
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[index] for index in range(len(tasks))]
