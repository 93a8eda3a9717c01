"""Turn one round's messages into a model, its draws, its distortion and the next request."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import CalibrationWarning, GibbsError, warn_caller
from pymc_gibbs.federated.files.message import Message, Share, Summary, hash_roster
from pymc_gibbs.federated.files.request import Request
from pymc_gibbs.federated.files.sums import ShareSums
from pymc_gibbs.federated.server import distortion, pooling
from pymc_gibbs.federated.server.planning import plan_request
from pymc_gibbs.federated.server.pooled import PooledLoss, SurrogatePosterior, SurrogateSampler
from pymc_gibbs.federated.server.reference import (
    check_reference_excludes_sites,
    check_reference_variables,
)
from pymc_gibbs.federated.server.result import Aggregate
from pymc_gibbs.federated.server.robust import sample_robust_posterior
from pymc_gibbs.federated.server.stepping import choose_next_design, make_covering_design
from pymc_gibbs.federated.surrogate.design import DesignDistribution, SamplingDesign
from pymc_gibbs.federated.surrogate.fitting import fit_surrogate
from pymc_gibbs.federated.surrogate.reparameterization import POSITIVE, REAL, UNIT
from pymc_gibbs.federated.surrogate.variables import describe_variables, get_ranges
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.validation import validate_probability
from pymc_gibbs.measure.writing import to_model
from pymc_gibbs.rewrites.merging import merge_measures
from pymc_gibbs.sampling.convergence import report_convergence
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.posterior import build_datatree
from pymc_gibbs.sampling.progress import track_computation

# The number of draws at which each summary is assessed, and the minimum for an aggregate.
ASSESSED_DRAWS, MIN_DRAWS = 200, 500
# Integrals over local variables are slow, so the first rounds ask for few. Most studies end there.
SUBSAMPLED_ROUNDS = 2


@guard_evaluation
def aggregate(
    messages: Any,
    reference: Model,
    *,
    lam: float | None = None,
    robust: bool = False,
    max_distortion: float = 0.05,
    check: bool = True,
    draws: int = 1000,
    chains: int = 4,
    target_accept: float = 0.9,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Aggregate:
    """Combine the sites' messages into the measure of their pooled rows.

    Parameters
    ----------
    messages : sequence of Summary, of Share or of paths
        One for each site, all from one round. Leaving out a summary unlearns its site.
    reference : pm.Model or bambi.Model
        The prior, which counts once. Any terms that it has are part of it, so it must not hold a
        site's rows.
    lam : float, optional
        The λ of the pooled rows (Corollary 13 of RR-9613). Without it, rows must have the same
        weight at every site, and keep it.
    robust : bool, default False
        Give every direction the width of a sandwich estimator, by row or by the sites' `groups`.
        That takes shares from near the posterior, so an earlier round is not accepted.
    max_distortion : float, default 0.05
        The KL(pooled ‖ aggregate), in nats, above which the result is not accepted.
    check : bool, default True
        As in `summarize`, for the reference.
    draws, chains, target_accept
        As in ``pm.sample``.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    Aggregate
        Its ``.model`` and ``.idata`` raise if it is not accepted. Then send ``.request`` to the
        sites.

    See Also
    --------
    start : Make the first request of a study.
    summarize : Answer a request at one site.
    run : Run all the rounds in one call.

    References
    ----------
    Bermudez, Perlaza and Esnaola (2026), Inria report RR-9613, Corollary 13.

    Examples
    --------
    >>> def build(y=None):
    ...     with pm.Model() as model:
    ...         theta = pm.Normal("theta")
    ...         if y is not None:
    ...             pm.Normal("y", theta, observed=y)
    ...     return model
    >>> quiet = {"random_seed": 1, "progressbar": False}
    >>> sites = {"north": np.linspace(0, 2, 40), "south": np.linspace(-1, 2, 30)}
    >>> summaries = [pg.federated.summarize(build(y), site=s, **quiet) for s, y in sites.items()]
    >>> pg.federated.aggregate(summaries, build(), **quiet).accepted
    True
    """
    settings = {"draws": draws, "chains": chains, "target_accept": target_accept}
    check_settings(max_distortion, **settings)
    messages = pooling.gather_messages(messages)
    powers, rng = pooling.compute_powers(messages, lam), make_generator(random_seed)
    if reference is None:
        raise GibbsError("aggregate needs the reference: a pm.Model that holds the priors.")
    with track_computation("Aggregating", progressbar) as report:
        reference_measure = read_measure(reference, check=check)
        prior = merge_measures({}, reference=reference_measure)
        check_reference_variables(prior, messages)
        sums = pooling.sum_shares(messages, powers) if isinstance(messages[0], Share) else None
        pooled = _build_pooled_loss(Density(prior), messages, powers, sums)
        # The term is the mean loss at the pooled λ, which is what pg.describe then reports.
        rate = sum(power / message.lam for message, power in zip(messages, powers))
        has_constant = sums is not None or all(message.has_constant for message in messages)
        sampler = SurrogateSampler(
            prior, pooled, rate if rate > 0 else 1.0, has_constant, rng, settings
        )
        report(0.2)
        posterior = (
            sampler.sample_shares(partial(distortion.estimate_shell_variance, messages, sums))
            if sums
            else sampler.refit_and_sample(pooled, pooled.locate_posterior())
        )
        check_reference_excludes_sites(reference_measure, messages, pooled, posterior.chains.flat)
        report(0.6)
        assessment = _assess_aggregate(messages, powers, sums, pooled, posterior, rng)
        rejection_reason = _explain_rejection(assessment, max_distortion, robust)
        request = _build_next_request(messages, sums, pooled, posterior, assessment, rng)
        robust = robust and not rejection_reason
        cautions: list[str] = []
        if robust:
            assert sums is not None
            posterior, cautions = sample_robust_posterior(sampler, posterior, messages, sums)
        idata = build_datatree(posterior.density, posterior.chains)
        x = pooled.constrain(posterior.chains.flat)
    idata["posterior"].attrs.update(distortion=assessment.distortion.value, sites=len(messages))
    if not rejection_reason:
        report_convergence(
            idata, posterior.density, posterior.chains.points, posterior.chains.missed
        )
    if cautions:
        warn_caller(" ".join(cautions), CalibrationWarning)
    table = {
        "rows": [m.rows for m in messages],
        "power": powers,
        "disagreement": assessment.disagreements,
    }
    table |= {"distortion": assessment.site_distortions} if sums is None else {}
    sites = pd.DataFrame(table, pd.Index([message.site for message in messages], name="site"))
    return Aggregate(
        distortion=assessment.distortion,
        measured=assessment.measured,
        max_distortion=max_distortion,
        robust=robust,
        cautions=cautions,
        round=messages[0].round.number,
        request=replace(request, final=not rejection_reason),
        sites=sites,
        disagreeing=list(
            sites.index[distortion.find_disagreeing_sites(assessment.disagreements, x.shape[1])]
        ),
        moments=_collect_moments(messages, pooled, x),
        _rejection_reason=rejection_reason,
        _model=to_model(posterior.measure),
        _idata=idata,
    )


def check_settings(max_distortion: Any, draws: Any, chains: Any, target_accept: float) -> None:
    """Reject bad settings before any work is done."""
    if not isinstance(max_distortion, int | float | np.number) or not max_distortion > 0:
        raise GibbsError(f"max_distortion must be a positive number, but is {max_distortion!r}.")
    validate_probability(target_accept, "target_accept")
    if chains < 1 or draws * chains < MIN_DRAWS:
        raise GibbsError(
            f"Assessing an aggregate takes {MIN_DRAWS} draws in all, but draws={draws} and "
            f"chains={chains}."
        )


def _build_pooled_loss(
    reference: Density, messages: Sequence[Any], powers: Sequence[float], sums: ShareSums | None
) -> PooledLoss:
    variables = describe_variables(reference, {v.name for m in messages for v in m.variables})
    columns = pooling.align_messages(messages, variables)
    finite_at_zero = np.isin(get_ranges(variables), (POSITIVE, UNIT))
    if sums is not None:
        finite_at_zero[columns[0]] &= sums.unbounded_counts < 0.5
        parts = [(messages[0].basis.with_coefficients(sums.coefficients), columns[0], 1.0)]
        return PooledLoss(reference, variables, parts, finite_at_zero)
    parts = list(zip((message.surrogate for message in messages), columns, powers))
    for surrogate, site_columns, _ in parts:
        mapping = surrogate.reparameterization
        finite_at_zero[site_columns] &= mapping.finite_at_zero | (mapping.ranges == REAL)
    return PooledLoss(reference, variables, parts, finite_at_zero)


def _assess_aggregate(
    messages: Sequence[Any],
    powers: Sequence[float],
    sums: ShareSums | None,
    pooled: PooledLoss,
    posterior: SurrogatePosterior,
    rng: np.random.Generator,
) -> distortion.Assessment:
    points = rng.permutation(posterior.chains.flat)
    if sums is None:
        distribution, x = (
            DesignDistribution.from_draws(points),
            pooled.constrain(points[:ASSESSED_DRAWS]),
        )
        perturbations = pooled.constrain(
            distribution.mean + np.concatenate([distribution.scale.T, -distribution.scale.T])
        )
        return distortion.assess_summaries(
            messages, pooled.components, x, perturbations, posterior.variance
        )
    # The sites measured the fit without its tail, so the tail's departure from it counts too.
    [(surrogate, columns, _)], x = pooled.components, pooled.constrain(points)
    gap = replace(surrogate, trust_radius=np.inf)(x[:, columns]) - posterior.surrogate(
        x[:, posterior.columns]
    )
    server_error = distortion.compute_departure(gap, np.full(len(gap), 1 / len(gap)))
    return distortion.assess_shares(messages, powers, sums, x[:, columns], server_error)


def _explain_rejection(assessment: distortion.Assessment, limit: float, robust: bool) -> str:
    value = assessment.distortion.value
    if limit < np.inf and not value <= limit:
        return f"its distortion is about {value:.3g} nats, over max_distortion={limit:g}"
    if limit < np.inf and not assessment.bound <= limit:
        return (
            f"its distortion may be about {value:.2g} nats, but is not yet measured where it lies"
        )
    if robust and not assessment.measured:
        return "robust intervals need the sites' scores from where it lies"
    return ""


def _build_next_request(
    messages: Sequence[Any],
    sums: ShareSums | None,
    pooled: PooledLoss,
    posterior: SurrogatePosterior,
    assessment: distortion.Assessment,
    rng: np.random.Generator,
) -> Request:
    study_round, names = messages[0].round, [message.site for message in messages]
    study_round = replace(
        study_round,
        number=study_round.number + 1,
        request="",
        sites=len(names),
        roster=hash_roster(names),
        keys=study_round.keys or tuple((name, "") for name in names),
    )
    distribution, pilot = (
        DesignDistribution.from_draws(posterior.chains.flat),
        pooled.with_surrogate(posterior.surrogate, posterior.columns),
    )
    design, followed = (
        make_covering_design(distribution, assessment.distortion.value, len(pooled.ranges)),
        True,
    )
    if sums is not None and not (assessment.measured and assessment.bound < len(pooled.ranges)):
        design, followed = choose_next_design(
            pooled, distribution, partial(distortion.estimate_shell_variance, messages, sums), rng
        )
        pilot = pilot if followed else pooled
    reparameterization = fit_surrogate(
        pilot, SamplingDesign.from_core(design.core), rng, seed="", max_features=0
    ).reparameterization
    study_round = replace(study_round, follows=followed)
    is_expensive = (
        any(message.local for message in messages) and study_round.number <= SUBSAMPLED_ROUNDS
    )
    request = plan_request(
        pooled,
        reparameterization,
        design,
        study_round,
        rng,
        is_expensive=is_expensive,
        pilot=pilot if followed else None,
    )
    codings = {variable.name: variable.coding for variable in messages[0].variables}
    variables = tuple(replace(v, coding=codings[v.name]) for v in request.variables)
    return replace(request, variables=variables)


def _collect_moments(messages: Sequence[Message], pooled: PooledLoss, x: np.ndarray) -> xr.Dataset:
    site_moments = np.full((2, len(messages), x.shape[1]), np.nan)
    for index, (message, (_, columns, _)) in enumerate(zip(messages, pooled.components)):
        if isinstance(message, Summary) and message.moments.size:
            site_moments[:, index, columns] = message.moments
    return xr.Dataset(
        {
            "site_mean": (("site", "parameter"), site_moments[0]),
            "site_sd": (("site", "parameter"), site_moments[1]),
            "mean": ("parameter", x.mean(axis=0)),
            "sd": ("parameter", x.std(axis=0)),
        },
        {
            "site": [message.site for message in messages],
            "parameter": [
                name for variable in pooled.variables for name in variable.list_element_names()
            ],
        },
    )
