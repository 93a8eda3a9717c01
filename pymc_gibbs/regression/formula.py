"""A formula, split into its outcome, its terms, its offsets and its strata."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.regression.expression import QUOTED, Expression

SPECIAL = ("offset", "strata", "Surv")


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula. Parsing evaluates nothing.

    Attributes
    ----------
    text : str
    outcome : list of Expression
        The outcome, or the time and the event of ``Surv(time, event)``.
    terms : list of tuple of Expression
        The factors of each term. The intercept has none.
    offsets, strata : list of Expression
    """

    text: str
    outcome: list[Expression]
    terms: list[tuple[Expression, ...]]
    offsets: list[Expression]
    strata: list[Expression]

    @classmethod
    def parse(cls, text: str, columns: Iterable[str] = ()) -> Formula:
        """Read a formula, in which a dot stands for those `columns` that the outcome leaves."""
        if not isinstance(text, str):
            raise GibbsError(f'The formula must be text, such as "y ~ x", but is {text!r}.')
        try:
            tokens = _tokens(text)
            if any("|" in token for token in tokens if isinstance(token, str)):
                raise GibbsError(_hierarchical(text))
            if tokens[1:2] != ["~"] or tokens.count("~") > 1 or isinstance(tokens[0], str):
                raise GibbsError(
                    f'The formula {text!r} needs one outcome and one "~", as in "y ~ x". Put a '
                    "column's name between backticks if it has spaces, and arithmetic inside I()."
                )
            outcome = tokens[0]
            others = [name for name in columns if name not in outcome.names]
            if "." in tokens and others:
                spelled = " + ".join(f"`{name}`" for name in others)
                dot = re.compile(rf"{QUOTED.pattern}|(?<![\w.)])\.(?![\w.])")
                return cls.parse(dot.sub(lambda m: f"({spelled})" if m[0] == "." else m[0], text))
            terms = _terms(tokens[2:])
        except FormulaicError as error:
            reason = re.sub(r"`v\d+`", "a term", str(error).partition("\n")[0])
            raise GibbsError(
                f"The formula {text!r} cannot be read. {reason} Put a column's name between "
                "backticks if it has spaces."
            ) from error

        special: dict[str, list[Expression]] = {"offset": [], "strata": []}
        for term in [term for term in terms if any(f.function in SPECIAL for f in term)]:
            is_alone = len(term) == 1 and term[0].arguments and not term[0].keywords
            if not is_alone or term[0].function not in special:
                raise GibbsError(
                    f"In {text!r}, offset(column) and strata(column) must be terms of their own, "
                    "with no options, and Surv(time, event) the outcome."
                )
            special[term[0].function] += term[0].arguments
            terms.remove(term)
        parts = _time_and_event(outcome) if outcome.function == "Surv" else [outcome]
        return cls(text, parts, terms, special["offset"], special["strata"])

    @property
    def factors(self) -> dict[str, Expression]:
        """The factors of the terms, by their labels."""
        return {factor.label: factor for term in self.terms for factor in term}

    @property
    def expressions(self) -> list[Expression]:
        """All that is evaluated."""
        return [*self.outcome, *self.factors.values(), *self.offsets, *self.strata]

    def refused(self, functions: Collection[str] = ()) -> list[str]:
        """List the terms that do more than arithmetic, the allowed transforms and `functions`."""
        return [e.label for e in self.expressions if not e.is_plain or e.called - set(functions)]

    def check(self, functions: Collection[str] = ()) -> None:
        """Refuse a formula that could run code. One that comes from a file must pass this."""
        if refused := self.refused(functions):
            raise GibbsError(
                f"The term {refused[0]!r} is not allowed in a formula from a file, since it could "
                "run code. Use arithmetic, comparisons and transforms such as log, bs and C, or "
                "compute the column beforehand."
            )


def names_in(expressions: Iterable[Expression]) -> list[str]:
    """List the names that some expressions read, once each."""
    return list(dict.fromkeys(name for expression in expressions for name in expression.names))


def _time_and_event(outcome: Expression) -> list[Expression]:
    parts = dict(zip(["time", "event"], outcome.arguments)) | outcome.keywords
    if set(parts) != {"time", "event"} or len(outcome.arguments) + len(outcome.keywords) != 2:
        raise GibbsError(
            f"{outcome.label} must be Surv(time, event), for right-censored times. Delayed entry, "
            "as in Surv(start, stop, event), and other kinds of censoring are not supported."
        )
    return [parts["time"], parts["event"]]


def _tokens(text: str) -> list[Expression | str]:
    """Split a formula into factors and the operators between them."""
    # Formulaic's tokenizer trips over brackets inside quotes, so it never sees what is quoted.
    quoted = iter(QUOTED.findall(text))
    tokens: list[Expression | str] = []
    for token in tokenize(QUOTED.sub("__quoted__", text)):
        own, kind = re.sub("__quoted__", lambda m: next(quoted, m[0]), token.token), token.kind
        if kind is token.Kind.PYTHON or (kind is token.Kind.NAME and own != token.token):
            tokens.append(Expression.parse(own))
        elif kind is token.Kind.NAME:
            tokens.append(Expression.column(own))
        elif own[0] == "~" and own[1:]:
            tokens += ["~", own[1:]]
        else:
            tokens.append("%in%" if own == "in" else own)
    return tokens


def _terms(tokens: list[Expression | str]) -> list[tuple[Expression, ...]]:
    """Expand the operators. Formulaic sees only a short name for each factor."""
    factors = {token.label: token for token in tokens if not isinstance(token, str)}
    short = {label: f"v{index}" for index, label in enumerate(factors)}
    by_short = dict(zip(short.values(), factors.values()))
    spelled = " ".join(token if isinstance(token, str) else short[token.label] for token in tokens)
    terms = [[f.expr for f in term.factors if f.expr != "1"] for term in formulaic.Formula(spelled)]
    if not tokens or any(name not in by_short for term in terms for name in term):
        raise FormulaicError("The right side needs terms, and a number belongs inside I().")
    return [tuple(by_short[name] for name in term) for term in terms]


def _hierarchical(text: str) -> str:
    group = re.search(r"\|+\s*([^()]+)", text)
    column = group[1].strip() if group else "g"
    return (
        "pg.fit has no random effects, such as (1|g). For intervals that allow for clusters, leave "
        "the term out and pass groups=. For the effects themselves, use Bambi:\n"
        f"    model = bambi.Model({text!r}, data)\n"
        f'    pg.calibrate(model, method="sandwich", groups=data[{column!r}])'
    )
