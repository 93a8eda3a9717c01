"""Checking that messages belong together, choosing their powers, and adding shares up."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files import masks
from pymc_gibbs.federated.files.loading import load
from pymc_gibbs.federated.files.message import Message, Share, hash_roster
from pymc_gibbs.federated.files.sums import ShareSums
from pymc_gibbs.federated.surrogate.variables import VariableInfo, align_columns, check_coding
from pymc_gibbs.measure.validation import validate_number


def gather_messages(messages: Any) -> list[Message]:
    """Load and check one round's messages, and put them in the order of their sites' names."""
    if isinstance(messages, Mapping):
        messages = messages.values()
    elif isinstance(messages, str | os.PathLike) or not isinstance(messages, Iterable):
        messages = [messages]
    by_site: dict[str, Message] = {}
    for item in messages:
        is_path = isinstance(item, str | os.PathLike)
        message = load(item) if is_path else item
        if not isinstance(message, Message):
            label = repr(os.fspath(item)) if is_path else "One of the messages"
            raise GibbsError(f"{label} is a {type(message).__name__}, and not a site's message.")
        if message.site in by_site:
            raise GibbsError(
                f"Duplicate messages: {by_site[message.site].source} and {message.source}. Their "
                "rows would count twice. Pass one message for each site, all from one round."
            )
        by_site[message.site] = message
    if not by_site:
        raise GibbsError("Expected at least one message, but got none.")
    ordered = [by_site[site] for site in sorted(by_site)]
    _check_round(ordered)
    return ordered


def _check_round(messages: Sequence[Message]) -> None:
    [(study_round, _)] = Counter(message.round for message in messages).most_common(1)
    usual = next(message for message in messages if message.round == study_round)
    for other in messages:
        if other.round != study_round or type(other) is not type(usual):
            cause = "answer different requests"
            if other.round.study != study_round.study:
                cause = "are from different studies"
            elif other.round.number != study_round.number:
                cause = f"are from rounds {study_round.number} and {other.round.number}"
            raise GibbsError(
                f"The messages of {usual.source} and {other.source} {cause}. Pass every site's "
                "answer to one request."
            )
        check_coding(usual.variables, other.variables, f"The {usual.source} and the {other.source}")
    names, asked = {message.site for message in messages}, dict(study_round.keys)
    if foreign := [m.source for m in messages if asked and m.site not in asked]:
        raise GibbsError(f"The request did not go to {', '.join(foreign)}. Leave that share out.")
    missing = sorted(asked.keys() - names)
    if missing or (study_round.sites and study_round.roster != hash_roster(names)):
        prefix = (
            f"There is no share from {format_names(missing, len(missing))}. " if missing else ""
        )
        raise GibbsError(
            f"{prefix}The request for round {study_round.number} went to {study_round.sites} "
            f"sites, but these {len(names)} answered: {format_names(sorted(names))}. Every site "
            "must answer. To add or forget a site, start again."
        )


def sum_shares(shares: Sequence[Share], powers: Sequence[float]) -> ShareSums:
    """The sums of the pooled rows."""
    basis = shares[0].basis
    if mismatched := [
        s.source
        for s in shares
        if not np.array_equal(s.basis.whitening, basis.whitening)
        or s.content.size != shares[0].content.size
    ]:
        raise GibbsError(
            f"The shares of {shares[0].source} and {mismatched[0]} are on different bases."
        )
    if not shares[0].round.masked:
        vectors = (
            ShareSums.from_vector(s.content, basis).scale_loss(p).vector
            for s, p in zip(shares, powers)
        )
        return ShareSums.from_vector(np.asarray(sum(vectors)), basis)
    if not np.allclose(powers, powers[0], rtol=1e-6, atol=0):
        raise GibbsError(
            "Masked shares cannot be weighed one by one, as lam= needs when the sites' rows have "
            "different weights. Give every site the same learning_rate."
        )
    total = masks.sum_masked_shares(share.content for share in shares)
    if total is None:
        raise GibbsError(
            f"The masks of {format_names(share.site for share in shares)} do not cancel, so a "
            "share was changed after it was made. Ask every site for its share again."
        )
    return ShareSums.from_vector(total, basis).scale_loss(powers[0])


def align_messages(
    messages: Sequence[Message], reference: Sequence[VariableInfo]
) -> list[np.ndarray]:
    """For each message, the column indices that reorder the reference's values to its layout."""
    columns = [align_columns(reference, m.variables, "the reference", m.source) for m in messages]
    # Where the reference has no labels, nothing says which site's order its prior means.
    for variable in reference:
        for axis in (axis for axis, labels in enumerate(variable.labels) if labels is None):
            seen = {
                (v.dims[axis], v.labels[axis]): message
                for message in messages
                for v in message.variables
                if v.name == variable.name and v.labels[axis] is not None
            }
            if len({labels for _, labels in seen}) > 1:
                raise GibbsError(
                    f"The dim {next(iter(seen))[0]!r} of {variable.name!r} has other labels or "
                    f"another order in {' and '.join(m.source for m in [*seen.values()][:2])}. "
                    "Give the reference coords for it, so that they can be aligned."
                )
    return columns


def compute_pooled_weight(
    lam: Any, sites: Mapping[str, tuple[int | None, tuple[float, ...]]]
) -> float:
    """The weight of a pooled row at `lam`, given each site's count of elements and its weights."""
    lam = validate_number(lam, "lam")
    if lam == 0:
        raise GibbsError("lam is zero. Give a small non-zero number.")
    for source, (count, weights) in sites.items():
        if count is None or len(weights) != 1:
            cause = "is one number" if count is None else "gives its rows different weights"
            raise GibbsError(
                f"The loss of {source} {cause}, so no one power gives it the weight of the pooled "
                "rows. Leave out lam=, and give every site the learning rate that you want."
            )
    return 1 / (lam * sum(count or 0 for count, _ in sites.values()))


def compute_powers(messages: Sequence[Message], lam: float | None) -> list[float]:
    """The power of each message that gives the pooled rows' measure (Corollary 13 of RR-9613)."""
    if lam is None:
        _check_equal_weights([message for message in messages if message.weights])
        return [1.0] * len(messages)
    weight = compute_pooled_weight(lam, {m.source: (m.n, m.weights) for m in messages})
    message_powers = [weight / message.weights[0] for message in messages]
    for message, power in zip(messages, message_powers):
        if message.local and not np.isclose(power, 1.0, rtol=1e-6):
            raise GibbsError(
                f"The message of {message.source} has the local {format_names(message.local)} "
                f"integrated out, so it is valid at power 1 only, and lam needs {power:.6g}. "
                f"Summarize pg.renormalize(model, {power:.9g}) there, or use pg.federated.run."
            )
    return message_powers


def _check_equal_weights(messages: Sequence[Message]) -> None:
    for first, other in pairwise(messages):
        same_count = len(first.weights) == len(other.weights)
        if not same_count or not np.allclose(first.weights, other.weights, rtol=1e-6, atol=0):
            raise GibbsError(
                f"A row has the weight {format_names(first.weights)} at {first.source}, but "
                f"{format_names(other.weights)} at {other.source}, so their product is not the "
                "pooled measure. Pass lam= for the pooled rows, or give the sites one "
                "learning_rate."
            )
