"""Joining the local variables of many sites into one variable with a leading axis."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from pymc.distributions.shape_utils import change_dist_size

from pymc_gibbs.graph.distributions import is_built_in
from pymc_gibbs.graph.traversal import get_inputs
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.measure import Measure

MIN_STACK_MEMBERS = 4
# Each row gets its own copy of its site's variable, which is wasteful for a large one.
MAX_MEMBER_SIZE = 32


@dataclass(frozen=True, eq=False)
class Stack:
    """One variable whose elements along the first axis are the variables named `members`."""

    rv: Tensor
    members: list[str]

    @property
    def name(self) -> str:
        return f"stack::{self.members[0]}"


def find_stacks(measure: Measure) -> list[Stack]:
    """Group the local variables that have one prior, and on which no other prior depends."""
    parents = set(
        measure.find_parents([parent for rv in measure.names for parent in get_inputs(rv)])
    )
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, parameter in measure.parameters.items():
        rv = parameter.rv
        if (
            parameter.local
            and not parameter.discrete
            and parameter.initval is None
            and name not in parents
            and is_built_in(rv)
            and None not in rv.type.shape
            and math.prod(rv.type.shape) <= MAX_MEMBER_SIZE
        ):
            groups[measure.compute_prior_signature(name)].append(name)
    return [
        Stack(change_dist_size(measure.parameters[names[0]].rv, (len(names),), expand=True), names)
        for names in groups.values()
        if len(names) >= MIN_STACK_MEMBERS
    ]


def apply_stacks(measure: Measure, stacks: Sequence[Stack]) -> Measure:
    """Replace the members of each stack with elements of the stack's variable."""
    if not stacks:
        return measure
    parameters = dict(measure.parameters)
    elements: dict[Tensor, Tensor] = {}
    for stack in stacks:
        members = [parameters.pop(name) for name in stack.members]
        elements |= {member.rv: stack.rv[index] for index, member in enumerate(members)}
        parameters[stack.name] = replace(members[0], rv=stack.rv)
    return replace(measure, parameters=parameters).substitute(elements)
