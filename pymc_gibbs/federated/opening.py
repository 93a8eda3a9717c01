"""The first request of a study."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files import masks
from pymc_gibbs.federated.files.message import Round, hash_roster
from pymc_gibbs.federated.files.request import Request
from pymc_gibbs.federated.server.planning import plan_request
from pymc_gibbs.federated.site.model import (
    compute_fingerprint,
    extract_shared_prior,
    find_private_variables,
    validate_site_name,
)
from pymc_gibbs.federated.site.site import MIN_ROWS, Site
from pymc_gibbs.federated.surrogate.coordinates import Coordinates
from pymc_gibbs.federated.surrogate.design import (
    DesignDistribution,
    SamplingDesign,
    iter_designs,
    locate_bulk,
    make_initial_gaussian,
)
from pymc_gibbs.federated.surrogate.fitting import fit_surrogate
from pymc_gibbs.federated.surrogate.reparameterization import Reparameterization
from pymc_gibbs.federated.surrogate.variables import describe_variables
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.reading import Model, read_measure, resolve_groups
from pymc_gibbs.measure.validation import to_names
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.progress import track_computation

# Posteriors are seldom wider than this fraction of the prior. Most losses curve at unit scale.
PRIOR_FRACTION, MAX_PRIOR_SCALE = 0.15, 0.4
PRIOR_WIDTH = 5.0
# The coordinator's design is not widened past this, since other sites' losses may overflow there.
MAX_START_WIDTH = 8.0
# A direction is unidentified if its posterior width exceeds this fraction of its prior width.
UNIDENTIFIED_FRACTION = 0.3
# It is narrowed to this multiple of the widest identified one, if it exceeds the multiple squared.
MAX_WIDTH_RATIO = 3.0

logger = logging.getLogger("pymc_gibbs")


@guard_evaluation
def start(
    model: Model | None,
    roster: Mapping[str, str] | Iterable[str],
    *,
    local: Any = (),
    groups: Any = None,
    study: str = "",
    check: bool = True,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Request:
    """Make a study's first request, around the coordinating site's posterior or the prior.

    Every site will see the request, and so that posterior. Subjects whom it would disclose, such
    as a single event, are left out of the start, though never out of an answer. A coordinator with
    under 20 subjects starts from the prior, which takes a few more rounds.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        The coordinating site's model, or the prior alone.
    roster : dict or list
        Each site's public key, by its name. With the names alone, the shares are not masked.
    local, groups, check
        As in `summarize`.
    study : str, optional
        A name or a digest that every file of the study will carry.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    Request
        Send it to every site of the roster, the coordinator included.

    See Also
    --------
    summarize : Answer a request at one site.
    aggregate : Combine the sites' messages.
    run : Run all the rounds in one call.

    References
    ----------
    Bonawitz et al. (2017), Practical secure aggregation for privacy-preserving machine learning.

    Examples
    --------
    >>> keys = [pg.federated.Key.generate(site) for site in ("north", "south", "west")]
    >>> with pm.Model() as prior:
    ...     theta = pm.Normal("theta")
    >>> pg.federated.start(prior, {key.site: key.public for key in keys}, progressbar=False)
    Request for round 1 to 3 sites, masked, on 'theta'
    """
    study_round, rng = make_first_round(roster, str(study)), make_generator(random_seed)
    with track_computation("Starting", progressbar):
        measure, local = read_measure(model, check=check), to_names(local)
        if not measure.terms:
            return plan_from_prior(
                measure,
                [n for n in local if n in measure.parameters],
                study_round,
                rng,
                bool(local),
            )
        coordinator = Site(measure, "lead", local, resolve_groups(model, groups), MIN_ROWS)
        exposure = coordinator.find_exposure()
        if not exposure:  # A few subjects' rows could be guessed from their fingerprint.
            study_round = replace(study_round, start=compute_fingerprint(coordinator.density))
        while exposure:
            if (
                exposure.subject_ids is None
                or len(np.unique(exposure.subject_ids)) > coordinator.rows / 2
            ):
                logger.info(
                    "The start is the prior, and not the coordinator's data: %s.", exposure.reason
                )
                return plan_from_prior(measure, local, study_round, rng, bool(coordinator.private))
            coordinator = coordinator.exclude_subjects(exposure.subject_ids)
            exposure = coordinator.find_exposure()
        return plan_from_site(coordinator, study_round, rng)


def make_first_round(roster: Any, study: str = "") -> Round:
    """Check a roster, and return the round that it opens."""
    if isinstance(roster, str) or not isinstance(roster, Iterable):
        raise GibbsError(
            "roster must be a dict of the sites' public keys, or a list of their names."
        )
    names = [validate_site_name(name) for name in roster]
    if not names or len(set(names)) < len(names):
        raise GibbsError(
            f"The roster needs a different name for each site, but has {format_names(names)}."
        )
    keys = [""] * len(names)
    if isinstance(roster, Mapping):
        keys = [str(key).strip().lower() for key in roster.values()]
        masks.check_roster(list(zip(names, keys)))
    return Round(1, "", len(names), hash_roster(names), tuple(sorted(zip(names, keys))), study)


def plan_from_site(coordinator: Site, study_round: Round, rng: np.random.Generator) -> Request:
    """A request around a site's posterior, wide enough to cover the other sites' posteriors."""
    loss = coordinator.loss
    loss.prepare_at(coordinator.core.mean, rng)
    if coordinator.private:  # Trying several designs is too expensive.
        design = next(iter_designs(loss.make_tempered_density, coordinator.core, coordinator.rows))
        surrogate = fit_surrogate(loss, design, rng, seed="", max_features=0)
    else:
        surrogate, _, design = coordinator.explore_designs("", rng, MAX_START_WIDTH)
    design = design if len(design.distributions) > 1 else SamplingDesign.from_core(coordinator.core)
    if not coordinator.private:  # A random effect's scale may stay unidentified in the study.
        design = _narrow_unidentified(design, _approximate_prior(loss.prior))
    reparameterization = replace(
        surrogate.reparameterization, origin=loss.constrain(design.core.mean[None])[0]
    )
    return plan_request(
        loss,
        reparameterization,
        design,
        study_round,
        rng,
        is_expensive=bool(coordinator.private),
        pilot=loss,
    )


def _narrow_unidentified(design: SamplingDesign, prior: DesignDistribution) -> SamplingDesign:
    """Shrink the directions that only a vague prior constrains, such as an unobserved level."""
    axes, lengths, _ = np.linalg.svd(design.core.scale)
    is_open = lengths > UNIDENTIFIED_FRACTION * np.linalg.norm(axes.T @ prior.scale, axis=1)
    width = MAX_WIDTH_RATIO * lengths[~is_open].max() if not is_open.all() else np.inf
    axes = axes[:, is_open & (lengths > MAX_WIDTH_RATIO * width)]
    if not axes.size:
        return design

    def condition_on_prior(distribution: DesignDistribution, sd: float) -> DesignDistribution:
        """The distribution, given an observation of the prior's centre along those axes."""
        scale = distribution.scale * distribution.scale_factor
        gradients = axes.T @ scale / sd
        scale = scale @ np.linalg.inv(np.linalg.qr(np.vstack([np.eye(len(scale)), gradients]), "r"))
        prior_shift = axes @ axes.T @ (prior.mean - distribution.mean) / sd**2
        return DesignDistribution(distribution.mean + scale @ scale.T @ prior_shift, scale)

    widths = width * np.geomspace(1.0, design.width, len(design.distributions))
    distributions = tuple(map(condition_on_prior, design.distributions, widths))
    return SamplingDesign(distributions[0], distributions, design.width)


def _approximate_prior(density: Density) -> DesignDistribution:
    def compute_log_prior(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result = density.compute_log_reference(points, gradient=True)
        return result[:, 0], result[:, 1:]

    return locate_bulk(compute_log_prior, make_initial_gaussian(density.space.origin))


def plan_from_prior(
    measure: Measure,
    local: list[str],
    study_round: Round,
    rng: np.random.Generator,
    is_expensive: bool,
) -> Request:
    """A request around the centre of the prior."""
    density = Density(extract_shared_prior(measure, find_private_variables(measure, local)))
    if density.geometry.discrete.any():
        raise GibbsError("A study needs continuous variables. Sum the discrete ones out.")
    space = Coordinates(density, describe_variables(density, density.measure.parameters))
    prior = _approximate_prior(density)
    axes, lengths, _ = np.linalg.svd(prior.scale)
    core = DesignDistribution(
        prior.mean, axes * np.minimum(PRIOR_FRACTION * lengths, MAX_PRIOR_SCALE)
    )
    reparameterization = Reparameterization(
        space.ranges, space.constrain(core.mean[None])[0], np.zeros(len(space.ranges), bool)
    )
    return plan_request(
        space,
        reparameterization,
        SamplingDesign.from_core(core, PRIOR_WIDTH),
        study_round,
        rng,
        is_expensive=is_expensive,
    )
