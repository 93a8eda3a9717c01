"""Current and historical studies on one set of variables, and the measures made of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pymc as pm

from pymc_gibbs.borrowing.power_distribution import POWER, LogPartition
from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.graph.distributions import (
    can_be_improper,
    has_negative_scales,
    is_support_restricted,
)
from pymc_gibbs.graph.traversal import list_ancestors
from pymc_gibbs.losses.inputs import to_plain_tensor
from pymc_gibbs.measure.measure import Measure, Parameter
from pymc_gibbs.measure.reading import Model, is_model, read_measure
from pymc_gibbs.measure.site_names import (
    get_outer_site,
)
from pymc_gibbs.measure.units import assign_row_sets
from pymc_gibbs.rewrites.merging import REFERENCE, merge_measures, move_terms_to_reference
from pymc_gibbs.rewrites.operations import read_sites
from pymc_gibbs.rewrites.result import check_imputation, finalize_model

HISTORICAL = "historical"


@dataclass(frozen=True, eq=False)
class Studies:
    """All the terms at full weight, under the current model's priors.

    Attributes
    ----------
    historical : list of str
        The terms that the power discounts.
    """

    measure: Measure
    historical: list[str]

    @classmethod
    def from_models(cls, current: Model, historical: Any, local: Collection[str]) -> Studies:
        """Read the user's models. The current one keeps its names, and the others are labelled."""
        if is_model(historical) or isinstance(historical, str) or not np.iterable(historical):
            historical = {HISTORICAL: historical}
        elif not isinstance(historical, Mapping):
            historical = {f"{HISTORICAL}_{index}": model for index, model in enumerate(historical)}
        current_measure, sites = read_measure(current), read_sites(historical, check=True)
        for label, site in sites.items():
            weights = [weight for weight in site.weights.values() if weight.any()]
            if not weights or any((weight < 0).any() for weight in weights):
                raise GibbsError(
                    f"The model {label!r} has no data to borrow, or has a negative weight. Give it "
                    "an observed variable, or a pg.Loss with a positive weight."
                )
        measure = merge_measures({"": current_measure} | sites, local=local)
        if any(
            POWER in names
            for names in (
                measure.parameters,
                measure.terms,
                measure.data,
                measure.deterministics,
                measure.coords,
            )
        ):
            raise GibbsError(f"The name {POWER!r} is taken by a part of the model. Rename that.")
        studies = cls(
            measure.freeze_data(),
            [name for name in measure.terms if name not in current_measure.terms],
        )
        if current_measure.parameters.keys().isdisjoint(studies.build_prior_measure().parameters):
            raise GibbsError(
                "The historical data bear on no variable of the current model, so nothing can be "
                "borrowed. Give a variable the same name in both, and leave it out of local=."
            )
        check_imputation(studies.build_prior_measure().scale_weights(0.5))
        return studies

    def build_prior_measure(self) -> Measure:
        """Return the initial prior and the historical terms, whose log partition is K.

        Variables that do not affect K are omitted, so that their prior may be improper.
        """
        measure = self.measure
        terms = {name: measure.terms[name] for name in self.historical}
        needed = set(list_ancestors(graph for term in terms.values() for graph in term.graphs))
        # A density that need not integrate to one also reweights the variables that it depends on.
        unnormalized = [*measure.factors.values()]
        unnormalized += [
            p.rv
            for name, p in measure.parameters.items()
            if name not in measure.imputed
            and (
                can_be_improper(p.rv)
                or has_negative_scales(p.rv)
                or is_support_restricted(p.rv, p.transform)
            )
        ]
        pending = [set(list_ancestors([graph])) for graph in unnormalized]
        while linked := [
            ancestors for ancestors in pending if ancestors & needed & measure.variables
        ]:
            needed.update(*linked)
            pending = [ancestors for ancestors in pending if ancestors not in linked]
        for name, term in measure.terms.items():
            if name not in terms and term.observed and term.source in needed:
                raise GibbsError(
                    f"The historical model depends on the current data {name!r}, through a prior. "
                    "Give that prior fixed numbers."
                )
        return replace(
            measure,
            parameters={name: p for name, p in measure.parameters.items() if p.rv in needed},
            terms=terms,
            factors={name: f for name, f in measure.factors.items() if f in needed},
            data={},
            deterministics={},
        )

    def build_posterior_measure(self) -> Measure:
        """Return the historical terms, with the current posterior as their reference."""
        return move_terms_to_reference(
            self.measure, [n for n in self.measure.terms if n not in self.historical]
        )

    def build_model(self, power: Parameter, partition: LogPartition) -> pm.Model:
        """Write the current terms, with the normalized power prior as their reference."""
        measure = move_terms_to_reference(self.measure, self.historical)
        factors = dict(measure.factors)
        for name in self.historical:
            factors[f"{REFERENCE}::{name}"] = power.rv * to_plain_tensor(
                factors[f"{REFERENCE}::{name}"]
            )
        factors[f"{REFERENCE}::normalizer"] = -partition.build_graph(power.rv)
        parameters = measure.parameters | {POWER: power}
        return finalize_model(replace(measure, parameters=parameters, factors=factors), check=False)


def count_rows(density: Density) -> float:
    """Count the rows of a density's terms, counting shared rows once. Return NaN if unknown."""
    measure, rows = density.measure, density.rows
    if any(map(measure.is_summed, rows)):
        return np.nan
    lengths = {name: (*term_rows.shape, 1)[0] for name, term_rows in rows.items()}
    sets = assign_row_sets(measure, rows, lengths)
    totals = {
        name: measure.counts[name].sum() / prod(term_rows.shape[1:])
        for name, term_rows in rows.items()
        if lengths[name]
    }
    # Two studies have different rows, whatever their dims are called.
    distinct = {(get_outer_site(name), sets[name], total) for name, total in totals.items()}
    return float(sum(total for *_, total in distinct))
