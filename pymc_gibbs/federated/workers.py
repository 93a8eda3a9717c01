"""The work of each site in `run`, here or on an executor."""

import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files.message import Round, Share
from pymc_gibbs.federated.files.request import Request
from pymc_gibbs.federated.opening import plan_from_site
from pymc_gibbs.federated.site.model import (
    count_elements,
    extract_shared_prior,
    list_distinct_weights,
)
from pymc_gibbs.federated.site.site import Site
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.reading import Model, is_model, read_measure, resolve_groups
from pymc_gibbs.measure.row_identity import hash_data
from pymc_gibbs.measure.writing import to_model
from pymc_gibbs.sampling.progress import ProgressCallback, track_computation

type Source = Model | Callable[[], Model]


class SiteFailure(GibbsError):
    """Some sites did not answer. No aggregate is made without them."""


def hash_site_data(density: Density) -> Hashable:
    """A digest of a loss's rows, or None if other rows could have the same values by chance."""
    return hash_data([array for rows in density.rows.values() for array in rows.data])


@dataclass(frozen=True, eq=False)
class Survey:
    """The metadata that `run` needs from a site before the first round."""

    names: list[str]
    n: int | None
    weights: tuple[float, ...]
    data: Hashable
    prior: Model | None


@dataclass(eq=False)
class Worker:
    """One site. `data` identifies the rows that it had when it was surveyed."""

    name: str
    source: Source
    local: Sequence[str]
    groups: Any
    check: bool
    power: float = 1.0
    data: Hashable = None
    _built: tuple[float, Site] | None = None

    @cached_property
    def model(self) -> Model:
        return self.source if is_model(self.source) else self.source()

    @cached_property
    def measure(self) -> Measure:
        return read_measure(self.model, check=self.check)

    @property
    def site(self) -> Site:
        if self._built is None or self._built[0] != self.power:
            local = [name for name in self.local if name in self.measure.parameters]
            groups = resolve_groups(self.model, self.groups)
            site = Site(self.measure.scale_weights(self.power), self.name, local, groups, None)
            if self.data not in (None, hash_site_data(site.density)):
                raise GibbsError(
                    "It read other rows than in the first round, as when it runs on another "
                    "worker. Give each site the executor that has its data: executor={site: ...}."
                )
            self._built = self.power, site
        return self._built[1]

    def get_survey(self, with_prior: bool) -> Survey:
        site, measure = self.site, self.measure
        prior = to_model(extract_shared_prior(measure, site.private)) if with_prior else None
        counts = count_elements(measure), list_distinct_weights(measure)
        return Survey(list(measure.parameters), *counts, hash_site_data(site.density), prior)

    def plan_first_request(self, study_round: Round, seed: int) -> Request:
        return plan_from_site(self.site, study_round, np.random.default_rng(seed))

    def compute_share(self, request: Request) -> Share:
        return self.site.compute_share(request)


def call_workers(
    workers: list[Worker],
    executors: Mapping[str, Executor | None],
    report: ProgressCallback,
    method: str,
    *args: Any,
) -> dict[str, Any]:
    """Call a method at every site, and return all the answers or name all the failures."""
    futures, answers, failures = {}, {}, {}
    for worker in workers:
        if (executor := executors[worker.name]) is not None:
            try:
                task = cloudpickle.dumps((worker, method, args))
                # The nonce stops Dask from returning a cached result or error for a repeated task.
                futures[worker.name] = executor.submit(
                    _run_remote_task, task, secrets.token_hex(16)
                )
            except Exception as error:
                failures[worker.name] = error
    for done, worker in enumerate(workers, 1):
        try:
            if executors[worker.name] is None:
                answers[worker.name] = getattr(worker, method)(*args)
            elif worker.name in futures:
                answers[worker.name] = cloudpickle.loads(futures[worker.name].result())
        except Exception as error:
            failures[worker.name] = error
        report(done / len(workers))
    if failures:
        name, cause = next(iter(failures.items()))
        raise SiteFailure(
            f"{format_names(failures, len(failures))} failed, and no aggregate is made without "
            f"every site. At {name!r}: {type(cause).__name__}: {cause}"
        ) from cause
    return answers


def _run_remote_task(task: bytes, nonce: str) -> bytes:
    """Run a task on a worker. Models need cloudpickle, which not every executor uses."""
    worker, method, args = cloudpickle.loads(task)
    with track_computation(method, False):
        return cloudpickle.dumps(getattr(worker, method)(*args))
