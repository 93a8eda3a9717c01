"""Checking that a reference suits the messages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files.message import Message, Share, Summary
from pymc_gibbs.federated.files.sums import ShareSums
from pymc_gibbs.federated.server.pooled import PooledLoss
from pymc_gibbs.federated.site.model import compute_fingerprint, count_elements
from pymc_gibbs.measure.measure import Measure

# Two losses with equal row counts are duplicates if they differ by less than this fraction of their
# variation.
MAX_RELATIVE_DIFFERENCE, COMPARED_DRAWS = 0.1, 200


def check_reference_variables(prior: Measure, messages: Sequence[Message]) -> None:
    """Require a continuous prior for each shared variable, and for no local one."""
    if discrete := [name for name, parameter in prior.parameters.items() if parameter.discrete]:
        raise GibbsError(
            f"The reference must be continuous, but {format_names(discrete)} is discrete."
        )
    for message in messages:
        if absent := [v.name for v in message.variables if v.name not in prior.parameters]:
            raise GibbsError(
                f"The reference has no prior for {format_names(absent)}, which {message.source} "
                "shares. Use the same names everywhere, or name it in local= at the site."
            )
        if clash := [name for name in message.local if name in prior.parameters]:
            raise GibbsError(
                f"{format_names(clash)} is local at {message.source}, but the reference has it "
                "too. Remove it from one."
            )


def make_double_count_error(source: str) -> GibbsError:
    """The error for a reference that has a site's rows."""
    return GibbsError(
        f"The reference already holds the rows of {source}, which would count twice and make the "
        "intervals too narrow. Give a model with the priors alone."
    )


def check_reference_excludes_sites(
    reference: Measure, messages: Sequence[Message], pooled: PooledLoss, points: np.ndarray
) -> None:
    """Reject a reference whose terms are a site's rows, or all of them, where that can be seen."""
    count = count_elements(reference)
    same_size = [message for message in messages if message.n == count]
    is_pooled_size = count == sum(message.n or 0 for message in messages)
    if not reference.terms or not (same_size or is_pooled_size):
        return
    density = Density(reference)
    if same_size and compute_fingerprint(density) == messages[0].round.start:
        raise make_double_count_error("the site that started the study")
    points = points[:: max(1, len(points) // COMPARED_DRAWS)]
    x = pooled.constrain(points)
    loss = density.compute_total_loss(density.space.unconstrain(pooled.space.constrain(points)))[
        :, 0
    ]

    def is_same_loss(other: np.ndarray, has_constant: bool) -> bool:
        gap = loss - other
        return bool(
            gap.std() < MAX_RELATIVE_DIFFERENCE * loss.std() and abs(gap.mean()) * has_constant < 1
        )

    if is_pooled_size and is_same_loss(pooled.compute_constrained_loss(x), False):
        raise make_double_count_error("all the sites")
    for index, message in enumerate(messages):
        if message in same_size and isinstance(message, Summary):
            if is_same_loss(
                message.surrogate(x[:, pooled.components[index][1]]), message.has_constant
            ):
                raise make_double_count_error(message.source)
        elif message in same_size and isinstance(message, Share) and not message.round.masked:
            site_loss = message.basis.with_coefficients(
                ShareSums.from_vector(message.content, message.basis).coefficients
            )
            unbounded = replace(site_loss, trust_radius=np.inf)
            if is_same_loss(unbounded(x[:, pooled.components[0][1]]), True):
                raise make_double_count_error(message.source)
