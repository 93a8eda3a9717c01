"""What a file holds and reveals, in words for a data officer."""

from pymc_gibbs.cli.study import Study
from pymc_gibbs.errors import format_names
from pymc_gibbs.federated import Key, Message, Request, Share, Summary

NOT_PRIVATE = "This is not differential privacy."


def describe_file(content: Key | Message | Request | Study) -> list[str]:
    """Return paragraphs that say what `content` holds and discloses."""
    if isinstance(content, Study):
        columns, sites = content.regression.columns, content.sites
        return [
            f"This is a study file, with the digest {content.digest!r}. It holds no rows of data "
            "and no secret, and nothing in it is run as code.",
            "Each site works out its answers from the columns "
            f"{format_names(columns, len(columns))}. They can be read only as a sum over "
            f"{format_names(sites, len(sites))}. Confirm each site's public key with that site.",
        ]
    if isinstance(content, Key):
        return [
            f"This is the PRIVATE key of site {content.site!r}. Never send it: whoever has it can "
            "take the mask off this site's shares.",
            f"Its public key, which is no secret, is {content.public}",
        ]
    study_round = content.round
    study = (
        f"Its study has the digest {study_round.study!r}."
        if study_round.study
        else "It names no study."
    )
    parameters = sum(variable.size for variable in content.variables)
    names = format_names(variable.name for variable in content.variables)
    about = (
        f"{study} It was made by version {content.package!r} of pymc-gibbs. It is about "
        f"{parameters} parameters, and gives their names ({names}), labels and bounds."
    )
    if isinstance(content, Request):
        return [*_describe_request(content), about]
    assert isinstance(content, Share | Summary)
    if isinstance(content, Share) and study_round.masked:
        return [*_describe_masked(content), about]
    return [*_describe_unmasked(content), about]


def _describe_request(request: Request) -> list[str]:
    study_round = request.round
    source = "the sum of all the sites' answers in the last round"
    if study_round.number == 1:
        source = "the coordinator's own data"
        if not study_round.start:
            source = f"the prior, or from {source} less any subjects who would stand out"
    names = (
        format_names((name for name, _ in study_round.keys), study_round.sites)
        or f"{study_round.sites} sites"
    )
    return [
        f"This is the request for round {study_round.number}, to {names}.",
        "It holds no rows of data. It holds trial values of the parameters, at which each site is "
        f"to work out its loss. They reveal the estimates so far, which come from {source}.",
        "The answers will be masked, and it lists the sites' public keys."
        if study_round.masked
        else "The answers will NOT be masked, so each site's can be read by itself.",
    ]


def _describe_counts(message: Message) -> str:
    elements = (
        "" if message.n in (None, message.rows) else f", with {message.n:,} terms in the loss"
    )
    return (
        f"the site's name, the weight of a row, and its number of rows or subjects "
        f"({message.rows:,}{elements})"
    )


def _describe_masked(share: Share) -> list[str]:
    disagreement = (
        " One more number, rounded to a power of 2, tells how far its data disagree with the rest."
    )
    disagreement = "" if share.pull is None else disagreement
    others = [name for name, _ in share.round.keys if name != share.site]
    return [
        f"This is the masked share of site {share.site!r}, for round {share.round.number}. It "
        "holds no rows of data.",
        f"Anyone who has it can read {_describe_counts(share)}.{disagreement}",
        f"Its other {share.numbers:,} numbers are hidden, and look random. They can only be read "
        "as part of the sum with the shares of all the others: "
        f"{format_names(others, len(others))}.",
        "That sum reveals what an analysis of the pooled rows would: totals over all the sites' "
        "rows. Someone who is the only one of a kind in the whole study can show in it. If all "
        f"the other sites pooled their keys, they could read this share. {NOT_PRIVATE}",
    ]


def _describe_unmasked(message: Share | Summary) -> list[str]:
    withheld = message.withheld if isinstance(message, Summary) else 0
    return [
        f"This is the {type(message).__name__.lower()} of site {message.site!r}, for round "
        f"{message.round.number}. It is NOT masked. It holds no rows of data."
        + f" It says that {withheld} rows were left out."
        * bool(withheld),
        f"Anyone who has it can read {_describe_counts(message)}. Its {message.numbers:,} numbers "
        "give the site's own estimates and totals over its rows, such as its count of events in "
        "each category.",
        "Someone who knows all but one of the rows can work out the last. So can someone who "
        f"compares files from before and after a row was added. {NOT_PRIVATE}",
    ]
