"""Freezing a measure's data, and checking its indices before any compiled code reads them."""

from collections.abc import Mapping

from pymc_gibbs.evaluator.program import lower_onto_symbols
from pymc_gibbs.evaluator.tracing import evaluate_trace
from pymc_gibbs.graph.copying import map_shared_to_constants
from pymc_gibbs.graph.indexing import is_indexing
from pymc_gibbs.graph.traversal import get_inputs, is_data, list_ancestors
from pymc_gibbs.losses.inputs import Tensor, to_plain_tensor
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.rows import Point, explain_data_errors, trace_graph


def take_snapshot(measure: Measure) -> Measure:
    """Replace each ``pm.Data`` with its value, and require that the data fit together."""
    for name, term in measure.terms.items():
        # Data of length 1 would broadcast once they are constants.
        arrays = map_shared_to_constants(term.graphs).items()
        if any(
            is_data(old) and old.type.broadcastable != new.type.broadcastable for old, new in arrays
        ):
            with explain_data_errors(name):
                loss = measure.build_loss(term)
                trace_graph(measure, name, loss, measure.compute_initial_point(required_by=[loss]))
    with explain_data_errors(", ".join(measure.data)):
        return measure.freeze_data()


def check_indices(
    measure: Measure, graphs: Mapping[str, list[Tensor]], point: Point | None = None
) -> None:
    """Evaluate the indexing in `graphs`. An index that is data is then valid at every point."""
    lookups = {
        name: [
            variables
            for variables in list_ancestors(named_graphs, measure.names)
            if is_indexing(variables)
        ]
        for name, named_graphs in graphs.items()
    }
    for name, variables in lookups.items():
        if variables := measure.substitute_observations(
            [to_plain_tensor(variable) for variable in variables]
        ):
            with explain_data_errors(name):
                if point is None:
                    point = measure.compute_initial_point(
                        required_by=[v for named_graphs in lookups.values() for v in named_graphs]
                    )
                evaluate_trace(lower_onto_symbols(variables, measure.symbols), point)


def check_all_indices(measure: Measure) -> None:
    """Run the indexing in the priors, the terms, the Potentials and the Deterministics."""
    others = measure.factors | measure.unclassified | measure.deterministics
    graphs = {name: get_inputs(parameter.rv) for name, parameter in measure.parameters.items()}
    graphs |= {name: term.graphs for name, term in measure.terms.items()}
    check_indices(measure, graphs | {name: [graph] for name, graph in others.items()})
