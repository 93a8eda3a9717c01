"""A site, ready to answer any round."""

import hashlib
from collections.abc import Collection
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_gibbs.density.density import DEFAULT_EVALUATIONS, Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files.message import Round, Share, Summary
from pymc_gibbs.federated.files.request import Request
from pymc_gibbs.federated.files.sums import SKETCH_ROWS, ShareSums
from pymc_gibbs.federated.site import model
from pymc_gibbs.federated.site.disclosure import (
    DisclosureError,
    Exposure,
    find_influential_row,
    find_small_cell,
)
from pymc_gibbs.federated.site.loss import SiteLoss
from pymc_gibbs.federated.site.sharing import compute_share_sums
from pymc_gibbs.federated.surrogate.accuracy import MAX_KNOTS, Accuracy, validate_surrogate
from pymc_gibbs.federated.surrogate.design import DesignDistribution, SamplingDesign, iter_designs
from pymc_gibbs.federated.surrogate.fitting import (
    MAX_EXPENSIVE_FEATURES,
    MAX_FEATURE_RANK,
    fit_surrogate,
)
from pymc_gibbs.federated.surrogate.surrogate import MAX_FEATURES, Surrogate
from pymc_gibbs.federated.surrogate.variables import align_columns, check_coding, describe_variables
from pymc_gibbs.measure.bambi import PASS_THE_MODEL
from pymc_gibbs.measure.markers import find_adjusted_points
from pymc_gibbs.measure.measure import UNKNOWN_CODING, Measure

MIN_ROWS = 20
# The error's squared gradient at the site's own posterior that a wider design may cost, and
# the one that calls for a narrower design.
NEGLIGIBLE_ERROR, MAX_CORE_ERROR = 5e-5, 1e-3
# Two rows of a sketch are four projections at the draws, which still tell the error's magnitude.
MIN_SKETCH_ROWS = 2


class Site:
    """A site's compiled loss.

    Parameters
    ----------
    min_subjects : float or None
        The minimum number of subjects for a message. None disables the disclosure checks, for
        messages that are masked or sent to a trusted server.
    """

    def __init__(
        self,
        measure: Measure,
        name: str,
        local: Collection[str] = (),
        groups: Any = None,
        min_subjects: float | None = MIN_ROWS,
    ) -> None:
        self.name, self.min_subjects = model.validate_site_name(name), min_subjects
        if not any(weights.any() for weights in measure.weights.values()):
            raise GibbsError(f"Site {self.name!r} has no observed variable and no loss to send.")
        if discrete := [n for n, parameter in measure.parameters.items() if parameter.discrete]:
            raise GibbsError(
                f"A message needs continuous variables, but {format_names(discrete)} is discrete. "
                "Sum it out of the model, or drop the rows with missing counts."
            )
        if unknown := [n for n, p in measure.parameters.items() if p.coding == UNKNOWN_CODING]:
            raise GibbsError(
                f"What {format_names(unknown)} means rests on how Bambi coded the data of site "
                f"{self.name!r}. {PASS_THE_MODEL}"
            )
        if find_adjusted_points(measure.graphs):
            raise GibbsError(
                f"A sandwich calibration has adjusted the loss of site {self.name!r} to suit its "
                "own rows, so it is no part of the pooled loss. Give the model as it was before "
                "calibrating, and aggregate with robust=True."
            )
        self.density = density = Density(measure, DEFAULT_EVALUATIONS)
        shared, self.private = model.split_variables(density.measure, local)
        if not density.differentiable:
            raise GibbsError(f"The loss of site {self.name!r} has an operation with no gradient.")
        self.variables = describe_variables(density, shared)
        self._groups = groups
        self.loss = SiteLoss(density, self.variables, self.private, groups)
        self.rows = self.loss.count_subjects()

    def exclude_subjects(self, subject_ids: np.ndarray) -> Site:
        """The site less some subjects: for choosing where to start, and never for an answer."""
        other, kept = copy(self), ~np.isin(self.loss.subject_ids, subject_ids)
        vars(other).pop("core", None)
        other.density = self.density.with_weights(self.density.weights * kept)
        other.loss = SiteLoss(other.density, self.variables, self.private, self._groups)
        other.rows = other.loss.count_subjects()
        return other

    @cached_property
    def core(self) -> DesignDistribution:
        """The bulk of the site's own posterior."""
        return self.loss.approximate_posterior()

    @cached_property
    def _budget(self) -> float:
        """The size limit of an unmasked message, which holds fewer numbers than the data do."""
        if self.min_subjects is None or self.rows < MIN_ROWS:
            return np.inf
        return max(model.count_data_values(self.density), self.rows) - 1

    def find_exposure(self, asked: DesignDistribution | None = None) -> Exposure | None:
        """Find a disclosure risk at the site's posterior, or over the distribution `asked`."""
        if self.min_subjects is None:
            return None
        return (
            find_small_cell(self.loss, self.min_subjects)
            or find_influential_row(self.loss, self.core, kinks=False)
            or (find_influential_row(self.loss, asked, kinks=True) if asked else None)
        )

    def _reject_exposure(self, exposure: Exposure | None) -> None:
        if exposure:
            raise DisclosureError(
                f"Site {self.name!r} sends nothing without a mask, since a row could be read from "
                f"it: {exposure.reason}. With masks the server sees only the sum over the sites. "
                "Give each site a Key, begin with pg.federated.start, and answer with key=."
            )

    def _check_message_size(self, numbers: int) -> None:
        if numbers > self._budget:
            self._reject_exposure(
                Exposure(f"it would hold {numbers} numbers, and the data only {self._budget + 1}")
            )

    def _get_sender_fields(self) -> dict[str, Any]:
        measure = self.density.measure
        return {
            "site": self.name,
            "rows": self.rows,
            "n": model.count_elements(measure),
            "lam": measure.lam,
            "weights": model.list_distinct_weights(measure),
            "local": tuple(self.private),
        }

    def align_request(self, request: Request) -> np.ndarray:
        """The columns that turn a request's values into the site's."""
        unused = self.loss.space.slices.keys() - {variable.name for variable in self.variables}
        return align_columns(
            request.variables, self.variables, "the request", f"site {self.name!r}", unused
        )

    def _get_request_distribution(self, request: Request) -> DesignDistribution:
        return DesignDistribution.from_draws(
            self.loss.unconstrain(request.draws[:, self.align_request(request)])
        )

    def compute_share(self, request: Request) -> Share:
        """Answer a request, without a mask."""
        plan, feature_count, sketched = request.plan, None, SKETCH_ROWS
        assert plan is not None
        columns, blank = self.align_request(request), ShareSums.from_zeros(plan.basis)
        coded = [variable for variable in request.variables if variable.coding]
        check_coding(coded, self.variables, f"The request and site {self.name!r}")
        if self.min_subjects is not None:
            self._reject_exposure(
                self.find_exposure(self._get_request_distribution(request).scale_by(request.width))
            )
        if len(blank.vector) >= self._budget:
            min_size = len(blank.vector) + 1 - blank.sketch.size - plan.basis.features.count
            width, spare = blank.sketch.shape[1], int(self._budget) - min_size
            sketched = int(np.clip(spare // 3 // width, MIN_SKETCH_ROWS, SKETCH_ROWS))
            self._check_message_size(min_size + sketched * width)
            feature_count = spare - sketched * width
        sums, units = compute_share_sums(self.loss, request, columns, feature_count)
        sums.sketch[sketched:] = 0.0
        codings = {variable.name: variable.coding for variable in self.variables}
        return Share(
            **self._get_sender_fields(),
            round=request.answered,
            variables=tuple(replace(v, coding=codings.get(v.name, "")) for v in request.variables),
            basis=plan.basis,
            shells=plan.shells,
            edges=plan.edges,
            content=sums.vector,
            units=units,
            sketched=sketched,
            pull=float(2.0 ** np.round(np.log2(sums.gradient @ sums.gradient))),
        )

    def compute_summary(self, rng: np.random.Generator, request: Request | None = None) -> Summary:
        """Summarize the loss around the site's own posterior, or around a request of version 1."""
        # Sites that are given one seed must still draw different random features and points.
        seed = hashlib.sha256(f"{rng.integers(2**62)} {self.name}".encode()).hexdigest()[:32]
        rng = np.random.default_rng([int(seed, 16), int(rng.integers(2**62))])
        self._reject_exposure(self.find_exposure())
        if request is None:
            self.loss.prepare_at(self.core.mean, rng)
            surrogate, accuracy, design = self.explore_designs(seed, rng)
        else:
            design = SamplingDesign.from_core(
                self._get_request_distribution(request), request.width
            )
            self.loss.prepare_at(design.core.mean, rng)
            surrogate, accuracy = self._fit_surrogate(design, seed, rng)
        if self.min_subjects is not None:
            self._reject_exposure(
                find_influential_row(self.loss, design.distributions[-1], kinks=True)
            )
        x = self.loss.constrain(self.core.sample(1000, rng))
        moments = np.array([np.nanmean(x, axis=0), np.nanstd(x, axis=0)])
        summary = Summary(
            **self._get_sender_fields(),
            round=Round() if request is None else request.round,
            variables=self.variables,
            surrogate=surrogate,
            accuracy=accuracy,
            moments=moments,
        )
        if summary.numbers > self._budget or not np.isfinite(moments).all():
            summary = replace(summary, moments=moments[:0])
        self._check_message_size(summary.numbers)
        return summary

    def _fit_surrogate(
        self, design: SamplingDesign, seed: str, rng: np.random.Generator
    ) -> tuple[Surrogate, Accuracy]:
        size = len(self.loss.ranges)
        # The origin, the whitening matrix, the quadratic and the moments take priority over the
        # error model.
        spare = min(self._budget - (size**2 + 6 * size + 6), 1e6)
        mapped = int(min(spare // 3, MAX_KNOTS + size**2 + 2 * size))
        feature_count = min(
            int(spare) - max(mapped, 3), MAX_EXPENSIVE_FEATURES if self.private else MAX_FEATURES
        )
        surrogate = fit_surrogate(self.loss, design, rng, seed=seed, max_features=feature_count)
        return validate_surrogate(self.loss, surrogate, design, mapped, rng)

    def explore_designs(
        self, seed: str, rng: np.random.Generator, max_width: float = np.inf
    ) -> tuple[Surrogate, Accuracy, SamplingDesign]:
        """Fit over the widest design that costs no accuracy at the site's own posterior."""
        # A bare quadratic has nothing to gain from a wide design.
        rows = self.rows if len(self.loss.ranges) <= MAX_FEATURE_RANK else 1
        designs = iter_designs(self.loss.make_tempered_density, self.core, rows)
        surrogate, accuracy = self._fit_surrogate(design := next(designs), seed, rng)
        # Kinks can end the trust radius well inside the design, and random features beyond it are
        # wasted.
        used = surrogate.trust_radius / (np.sqrt(surrogate.rank) + 1) / design.width
        if (
            surrogate.features.count
            and used < 0.6
            and accuracy.squared_gradients[0] > MAX_CORE_ERROR
        ):
            design = next(iter_designs(self.loss.make_tempered_density, self.core, rows * used**2))
            surrogate, accuracy = self._fit_surrogate(design, seed, rng)
        is_expensive = self.private or self.rows * surrogate.features.count > 1e7
        for _ in range(1 if is_expensive else 4):
            spare = (
                surrogate.features.count and accuracy.squared_gradients[0] < NEGLIGIBLE_ERROR / 10
            )
            if not spare or 2 * design.width > max_width:
                break
            fit = self._fit_surrogate(wider := next(designs), seed, rng)
            if fit[1].squared_gradients[0] > NEGLIGIBLE_ERROR:
                break
            (surrogate, accuracy), design = fit, wider
        return surrogate, accuracy, design
