"""Metadata of a free variable: whether it is local to a site, and the coding of its columns.

The metadata are stored on the variable's random generator, which PyMC's model transformations
preserve even when they rebuild the variable.
"""

from collections.abc import Collection
from typing import Any

from pytensor.tensor.random.type import RandomType

from pymc_gibbs.graph.traversal import get_inputs, list_ancestors
from pymc_gibbs.losses.inputs import Tensor

# The prefix of the coding of a variable of `pg.fit`.
FIT_CODING = "that of pg.fit"


def get_metadata(rv: Tensor, variables: Collection[Tensor]) -> Any:
    """Return the object whose attributes hold the metadata of one of a model's `variables`."""
    generators = (
        ancestor
        for ancestor in list_ancestors(get_inputs(rv), variables)
        if isinstance(ancestor.type, RandomType)
    )
    return next(generators, rv).tag
