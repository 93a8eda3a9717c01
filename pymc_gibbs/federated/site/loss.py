"""A site's loss, as a function of the variables that it shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_gibbs.density.density import Density
from pymc_gibbs.federated.site.local_variables import build_marginal, prepare_marginal
from pymc_gibbs.federated.site.model import assign_subject_ids, extract_shared_prior
from pymc_gibbs.federated.surrogate.coordinates import Coordinates
from pymc_gibbs.federated.surrogate.design import (
    DesignDistribution,
    locate_bulk,
    make_initial_gaussian,
)
from pymc_gibbs.federated.surrogate.fitting import find_active_directions
from pymc_gibbs.federated.surrogate.reparameterization import POSITIVE, UNIT
from pymc_gibbs.federated.surrogate.variables import VariableInfo
from pymc_gibbs.numerics.target import LogDensity
from pymc_gibbs.numerics.units import sum_by_unit
from pymc_gibbs.sampling.modes import find_missed_modes
from pymc_gibbs.sampling.nuts import draw_starting_points


class SiteLoss(Coordinates):
    """A site's weighted loss on its shared coordinates, with the `private` ones integrated out.

    Attributes
    ----------
    subject_ids : ndarray of int
        The subject of each element of the loss.
    frequency_weights : ndarray
        The number of subjects that each id represents, as in a frequency table.
    independent : bool
        Whether the subjects' losses are independent.
    """

    def __init__(
        self, density: Density, variables: Sequence[VariableInfo], private: list[str], groups: Any
    ) -> None:
        self.density = density
        self.prior = Density(extract_shared_prior(density.measure, private)) if private else density
        super().__init__(self.prior, variables)
        self.subject_ids, self.frequency_weights, self.independent = assign_subject_ids(
            density, groups
        )
        self.start = density.space.origin
        if not density.evaluate(self.start[None]).finite[0]:
            self.start = draw_starting_points(density, 1.0, 8, np.random.default_rng(0))[0]
        self.marginal = build_marginal(density, private, self.start) if private else None
        self.rng = np.random.default_rng(0)

    def prepare_at(self, point: np.ndarray, rng: np.random.Generator) -> None:
        """Prepare to be evaluated around a point."""
        if self.marginal is not None:
            self.rng = rng
            prepare_marginal(self.marginal, point, rng)

    def approximate_posterior(self) -> DesignDistribution:
        """The bulk of the site's own posterior."""
        rng = np.random.default_rng(0)
        if self.marginal is not None:
            self.marginal.set_anchor(self.start[self.marginal.is_global])
            return locate_bulk(
                self.make_tempered_density(1.0),
                make_initial_gaussian(self.start[self.marginal.is_global]),
            )
        core = locate_bulk(self.make_tempered_density(1.0), make_initial_gaussian(self.start))
        others = find_missed_modes(self.density, core.sample(256, rng), rng)
        if others and others[0].log_odds > 0:
            return locate_bulk(
                self.make_tempered_density(1.0), make_initial_gaussian(others[0].point)
            )
        return core

    def _compute_with_gradient(self, points: np.ndarray) -> np.ndarray:
        if self.marginal is not None:
            state, prior = (
                self.marginal.evaluate(points),
                self.prior.compute_log_reference(points, gradient=True),
            )
            return np.column_stack([state.loss, prior[:, 1:] - state.gradient])
        return self.density.compute_total_loss(points, gradient=True)

    def make_tempered_density(self, alpha: float) -> LogDensity:
        """The log density of the site's prior times exp(-alpha × loss)."""

        def compute_log_density(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            prior = self.prior.compute_log_reference(points, gradient=True)
            total = prior - alpha * self._compute_with_gradient(points)
            return total[:, 0], total[:, 1:]

        return compute_log_density

    def compute_loss(self, points: np.ndarray) -> np.ndarray:
        """The weighted loss."""
        if self.marginal is None:
            return self.density.evaluate(points, gradient=False).loss
        return self.marginal.compute_losses(points, self.rng).sum(axis=1)

    def compute_gradient(self, points: np.ndarray) -> np.ndarray:
        """Its gradient with respect to the constrained values."""
        return self.convert_gradients(
            points, self._compute_with_gradient(points)[:, 1:], inverse=True
        )

    def find_finite_limits(self, origin: np.ndarray) -> np.ndarray:
        """The coordinates in which the loss has a finite limit at zero."""
        is_finite = np.isin(self.ranges, (POSITIVE, UNIT)) & (self.lower == 0)
        if is_finite.any():
            factors = [np.exp(-depth * np.eye(len(origin))[is_finite]) for depth in (7, 10)]
            near, nearer = (
                self.compute_loss(self.unconstrain(origin * factor)) for factor in factors
            )
            is_finite[is_finite] = np.abs(nearer - near) < 0.5
        return is_finite

    def count_subjects(self, elements: np.ndarray | slice = slice(None)) -> int:
        """Count the subjects behind some elements of the loss."""
        counted = self.subject_ids[elements][self.density.weights[elements] != 0]
        return int(self.frequency_weights[np.unique(counted)].sum())

    def project_by_unit(
        self, points: np.ndarray, contrasts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each independent unit's loss at the points times `contrasts`, and its frequency.

        A unit is a subject or, where local variables couple subjects, a connected group of them.
        """
        subject_ids, counted = self.subject_ids, self.density.weights != 0
        if self.marginal is None:
            totals, units, frequency_weights = (
                self.density.project_losses(points, contrasts),
                subject_ids,
                self.frequency_weights,
            )
            used = np.unique(subject_ids[counted])
        else:
            totals, components = (
                self.marginal.compute_losses(points, self.rng).T @ contrasts,
                self.marginal.components,
            )
            shape = (len(totals) + len(self.frequency_weights),) * 2
            links = sparse.coo_array(
                (np.ones(len(subject_ids)), (components, len(totals) + subject_ids)), shape
            )
            count, labels = connected_components(links, directed=False)
            units, frequency_weights = labels[: len(totals)], np.ones(count)
            used = np.unique(units[components][counted])
        return sum_by_unit(totals, units, len(frequency_weights))[used], frequency_weights[used]

    def sample_region(
        self, distribution: DesignDistribution, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw full points from `distribution`. Also return a basis of the loss's directions."""
        points = distribution.sample(2 * len(distribution.mean) + 50, rng)
        gradients = self._compute_with_gradient(points)[:, 1:] @ distribution.scale
        finite = np.isfinite(gradients).all(axis=1)
        points, axes = (
            points[finite],
            distribution.scale @ find_active_directions(gradients[finite]),
        )
        if self.marginal is None:
            return points, axes
        # The local variables follow the shared ones, as they do under the integral.
        full_points = self.marginal.draw_effects(points, rng)[0]
        response = np.linalg.lstsq(
            points - points.mean(axis=0), full_points - full_points.mean(axis=0)
        )[0]
        return full_points, response.T @ axes
