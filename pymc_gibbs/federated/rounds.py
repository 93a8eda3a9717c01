"""Run a whole study between sites that trust each other, until its distortion is measured."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import pymc as pm

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.opening import make_first_round
from pymc_gibbs.federated.server.aggregation import aggregate, check_settings
from pymc_gibbs.federated.server.pooling import compute_pooled_weight
from pymc_gibbs.federated.server.reference import make_double_count_error
from pymc_gibbs.federated.server.result import Aggregate, DistortionError
from pymc_gibbs.federated.workers import Source, Survey, Worker, call_workers, hash_site_data
from pymc_gibbs.measure.reading import Model, is_model, read_measure
from pymc_gibbs.measure.validation import to_names
from pymc_gibbs.rewrites.compatibility import check_same_coding
from pymc_gibbs.rewrites.priors import ModelPrior, check_equal_priors
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.progress import track_computation


def run(
    models: Sequence[Source] | Mapping[Any, Source],
    reference: Model | None = None,
    *,
    lam: float | None = None,
    local: Any = (),
    groups: Any = None,
    robust: bool = False,
    max_distortion: float = 0.05,
    max_rounds: int = 8,
    executor: Executor | Mapping[Any, Executor] | None = None,
    check: bool = True,
    draws: int = 1000,
    chains: int = 4,
    target_accept: float = 0.9,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Aggregate:
    """Exchange requests and shares, from the largest site's start, until the distortion is met.

    It sends code to the sites, so they must trust it anyway. It therefore needs no keys, takes
    sites of any size, and keeps only the sum of their shares.

    Parameters
    ----------
    models : list or dict
        Each site's model, or a function of no arguments that builds it. A function runs on the
        worker, so the data that it loads stay there. The keys, or "0", "1", ..., name the sites.
    reference : pm.Model or bambi.Model, optional
        The prior. Without it, the sites must have equal priors.
    lam : float, optional
        The λ of the pooled rows. The sites are renormalized to it before they answer.
    local : str or sequence of str
        Site-specific variables, such as random effects. They are integrated out.
    groups : str or dict, optional
        The subject of each row, for `robust`: the name of a ``pm.Data``, coord or Bambi column
        in every model, or each site's labels.
    robust : bool, default False
    max_distortion : float, default 0.05
    max_rounds : int, default 8
    executor : concurrent.futures.Executor or dict, optional
        Where the sites run, such as a Dask client's ``get_executor()``. A dict gives each site
        its own, so that it runs where its data are. By default, here in turn.
    check, draws, chains, target_accept
        As in `summarize` and `aggregate`.
    random_seed : int or Generator, optional
        The same seed gives the same result on any executor.
    progressbar : bool, default True

    Returns
    -------
    Aggregate
        The first one whose distortion is measured, and within `max_distortion`. In the last round
        allowed, it is enough that the sites found small errors all around it.

    Raises
    ------
    SiteFailure
        If any site fails. It names them all.
    DistortionError
        If `max_rounds` do not suffice. Its ``aggregate`` is the last round's.

    See Also
    --------
    start : Make the first request of a study.
    summarize : Answer a request at one site.
    aggregate : Combine the sites' messages.

    Examples
    --------
    >>> def build(y):
    ...     with pm.Model() as model:
    ...         pm.Poisson("y", pm.math.exp(pm.Normal("level")), observed=y)
    ...     return model
    >>> result = pg.federated.run([build([2, 0, 3]), build([1])], random_seed=1, progressbar=False)
    >>> result.measured and result.distortion.value < 0.05
    True
    """
    check_settings(max_distortion, draws, chains, target_accept)
    if isinstance(max_rounds, bool) or not hasattr(max_rounds, "__index__") or max_rounds < 1:
        raise GibbsError(f"max_rounds must be a positive integer, but is {max_rounds!r}.")
    sources, local, rng = _name_sites(models), to_names(local), make_generator(random_seed)
    if not (groups is None or isinstance(groups, str | Mapping)):
        raise GibbsError("groups must be a name in every model, or a dict of labels by site.")
    labels, executors = (
        _expand_by_site(groups, sources, "groups"),
        _expand_by_site(executor, sources, "executor"),
    )
    workers = [Worker(n, source, local, labels[n], check) for n, source in sources.items()]
    with track_computation("Reading the sites", progressbar) as report:
        surveys: dict[str, Survey] = call_workers(
            workers, executors, report, "get_survey", reference is None
        )
        if unknown := [n for n in local if not any(n in s.names for s in surveys.values())]:
            raise GibbsError(
                f"local names {format_names(unknown)}, which is no site's free variable."
            )
        for worker in workers:
            worker.data = surveys[worker.name].data
        _check_distinct(workers, executors, reference, check)
        if reference is None:
            reference = _get_common_prior({name: survey.prior for name, survey in surveys.items()})
        if lam is not None:
            weight = compute_pooled_weight(
                lam, {f"site {n!r}": (s.n, s.weights) for n, s in surveys.items()}
            )
            for worker in workers:
                worker.power = weight / surveys[worker.name].weights[0]
        coordinator = max(workers, key=lambda worker: surveys[worker.name].n or 0)
        opening = make_first_round(list(sources)), int(rng.integers(2**62))
        [request] = call_workers(
            [coordinator], executors, report, "plan_first_request", *opening
        ).values()

    for number in range(1, max_rounds + 1):
        with track_computation(f"Round {number}", progressbar) as report:
            shares = call_workers(workers, executors, report, "compute_share", request)
        result = aggregate(
            shares,
            reference,
            lam=lam,
            robust=robust,
            max_distortion=max_distortion,
            check=check,
            draws=draws,
            chains=chains,
            target_accept=target_accept,
            random_seed=int(rng.integers(2**62)),
            progressbar=progressbar,
        )
        if result.accepted and (result.measured or number == max_rounds):
            return result
        request = result.request
    raise DistortionError(
        f"After max_rounds={max_rounds}, the distortion is about {result.distortion.value:.3g} "
        f"nats, and is not known to be within max_distortion={max_distortion:g}. Raise either.",
        result,
    )


def _expand_by_site(value: Any, sites: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(sites, value)
    by_site = {str(site): item for site, item in value.items()}
    if differ := sorted(by_site.keys() ^ sites.keys()):
        raise GibbsError(
            f"{name} must have an entry for each site, but differs in {format_names(differ)}."
        )
    return by_site


def _check_distinct(
    workers: list[Worker], executors: dict[str, Any], reference: Model | None, check: bool
) -> None:
    """Reject rows that would count twice."""
    measure = None if reference is None else read_measure(reference, check=check)
    held = hash_site_data(Density(measure)) if measure is not None and measure.terms else None
    first: dict[Any, str] = {}
    for worker in (worker for worker in workers if worker.data is not None):
        if worker.data == held:
            raise make_double_count_error(f"site {worker.name!r}")
        twin = first.setdefault(worker.data, worker.name)
        if twin != worker.name and executors[twin] is not None and not is_model(worker.source):
            raise GibbsError(
                f"The sites {format_names([twin, worker.name])} read the same rows, as when both "
                "run on "
                "one worker. Give each site the executor that has its data: executor={site: ...}."
            )


def _name_sites(models: Any) -> dict[str, Source]:
    if is_model(models) or callable(models):
        raise GibbsError("Expected a list or a dict of sites, but got one model.")
    pairs = list(models.items() if isinstance(models, Mapping) else enumerate(models))
    named = {str(name): source for name, source in pairs}
    if not named or len(named) < len(pairs):
        raise GibbsError("Expected at least one site, and a different name for each.")
    if wrong := [n for n, s in named.items() if not (is_model(s) or callable(s))]:
        raise GibbsError(
            f"The sites {format_names(wrong)} are neither a pm.Model nor a function that builds "
            "one."
        )
    return named


def _get_common_prior(models: dict[str, pm.Model]) -> pm.Model:
    first, *others = (
        ModelPrior(name, read_measure(model, check=False)) for name, model in models.items()
    )
    for other in others:
        if other.measure.parameters.keys() != first.measure.parameters.keys():
            raise GibbsError(
                f"Site {first.label!r} has the variables {format_names(first.measure.parameters)}, "
                f"but site {other.label!r} has {format_names(other.measure.parameters)}. Name a "
                "site's own in local=, or give the prior as reference=."
            )
        for name in first.measure.parameters:
            check_same_coding(name, first, other)
        first_shapes, other_shapes = (
            dict(zip(m.parameters, m.compute_shapes(list(m.names))))
            for m in (first.measure, other.measure)
        )
        if first_shapes != other_shapes:
            raise GibbsError(
                f"The variables have the shapes {first_shapes} at site {first.label!r}, but "
                f"{other_shapes} at site {other.label!r}. Name a site's own in local=."
            )
        check_equal_priors(first, other, list(first.measure.parameters))
    return models[first.label]
