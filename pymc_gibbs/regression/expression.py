"""One factor of a formula, such as ``log(dose)``: what it uses, whether it is safe, and its value.

A factor is Python. It is parsed once, and the tree that is checked is the tree that is evaluated.
"""

import ast
import re
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from pymc_gibbs.errors import GibbsError

QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`""")
# Transforms that learn something from the rows, such as knots. The coding stores it.
LEARNING = {
    name: TRANSFORMS[name] for name in ["cc", "cr", "cs", "poly", "center", "scale", "standardize"]
} | {
    "bs": partial(TRANSFORMS["bs"], extrapolation="na"),
    "ns": partial(TRANSFORMS["cr"], constraints="center"),
}
CONTRASTS = {name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")} | {
    f"contr.{name}": getattr(TRANSFORMS["contr"], name)
    for name in ("treatment", "sum", "helmert", "diff", "poly", "SAS")
}
ELEMENTWISE = [
    *("abs", "arcsin", "arcsinh", "arctan", "ceil", "clip", "cos", "exp", "exp2", "expm1", "floor"),
    *("isin", "log", "log10", "log1p", "log2", "maximum", "minimum", "power", "round", "sign"),
    *("sin", "sqrt", "square", "tan", "tanh", "where"),
]
# All that a formula from a file may name. None of it reads or writes anything but its arguments.
ALLOWED = {
    **LEARNING,
    **CONTRASTS,
    **{prefix + name: getattr(np, name) for name in ELEMENTWISE for prefix in ("", "np.")},
    **{"np.pi": np.pi, "np.e": np.e, "I": TRANSFORMS["I"]},
    **dict.fromkeys(["C", "factor"], TRANSFORMS["C"]),
    **dict.fromkeys(["Surv", "strata", "offset"], lambda *values: values),
}
PLAIN_SYNTAX = (
    *(ast.Call, ast.Name, ast.Constant, ast.List, ast.Tuple, ast.keyword, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)


class Expression:
    """A parsed factor.

    Attributes
    ----------
    label : str
        Its text in a standard spelling, which names its coefficients.
    names : list of str
        The columns that it reads, and any other names that are not `ALLOWED`.
    called : set of str
        Those of the `names` that it calls.
    """

    def __init__(self, tree: ast.expr) -> None:
        self.tree, self.label = tree, ast.unparse(tree)
        self.is_column = isinstance(tree, ast.Name)
        self.label = self.label[1:-1] if self.is_column else self.label
        resolver = _Resolver()
        self._resolved = resolver.visit(deepcopy(tree))
        self.names, self.called = list(resolver.names), resolver.called

    @classmethod
    def column(cls, name: str) -> Expression:
        """Stand for a column, whatever its name."""
        return cls(ast.Name(f"`{name}`", ast.Load()))

    @classmethod
    def parse(cls, text: str) -> Expression:
        """Read Python in which a column's name may stand between backticks, and ^ is a power."""
        code = QUOTED.sub(lambda m: f"_Q({m[0][1:-1]!r})" if m[0][0] == "`" else m[0], text)
        code = re.sub(rf"{QUOTED.pattern}|\^", lambda m: "**" if m[0] == "^" else m[0], code)
        try:
            return cls._of(_Backticks().visit(ast.parse(code.strip(), mode="eval").body))
        except (SyntaxError, RecursionError) as error:
            raise GibbsError(
                f"The term {text!r} cannot be read. Inside a call, write Python, and put a "
                "column's name between backticks if it has spaces. R's as.factor is C."
            ) from error

    @classmethod
    def _of(cls, tree: ast.expr) -> Expression:
        name = _dotted(tree)
        return cls(tree) if name is None else cls.column(name.strip("`"))

    @property
    def function(self) -> str | None:
        """The name of the function that is called last."""
        return _dotted(self.tree.func) if isinstance(self.tree, ast.Call) else None

    @property
    def arguments(self) -> list[Expression]:
        """The positional arguments of that call."""
        return [self._of(argument) for argument in getattr(self.tree, "args", ())]

    @property
    def keywords(self) -> dict[str | None, Expression]:
        """Its other arguments."""
        return {own.arg: self._of(own.value) for own in getattr(self.tree, "keywords", ())}

    @property
    def is_plain(self) -> bool:
        """Whether it only does arithmetic, and calls functions by their names."""
        return all(
            isinstance(node, PLAIN_SYNTAX)
            and (not isinstance(node, ast.Call) or isinstance(node.func, ast.Name))
            and (not isinstance(node, ast.keyword) or (node.arg or "_")[0] != "_")
            for node in ast.walk(self._resolved)
        )

    def evaluate(self, values: Mapping[str, Any], states: dict[str, Any]) -> Any:
        """Compute it from its names' `values`. Transforms keep what they learn in `states`."""
        scope = {"__builtins__": {}, "np": np, "contr": TRANSFORMS["contr"], **ALLOWED}
        scope |= {f"`{name}`": values[name] for name in self.names} | {"**": np.float_power}
        tree = deepcopy(self._resolved)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in LEARNING:
                key = ast.unparse(node)
                scope[key] = partial(
                    LEARNING[ast.unparse(node.func)], _state=states.setdefault(key, {})
                )
                node.func = ast.Name(key, ast.Load())
        try:
            with np.errstate(all="ignore"):
                return eval(
                    compile(ast.fix_missing_locations(ast.Expression(tree)), "", "eval"), scope
                )
        except Exception as error:
            raise GibbsError(
                f"The term {self.label!r} cannot be computed ({type(error).__name__}: {error}). "
                "Check its arguments, and that its columns hold numbers where it needs them."
            ) from error


def _dotted(node: ast.AST) -> str | None:
    """Spell a name such as ``np.log`` or ``Sepal.Length``."""
    if isinstance(node, ast.Attribute):
        return (start := _dotted(node.value)) and f"{start}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


class _Backticks(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _dotted(node.func) == "_Q" and node.args and isinstance(node.args[0], ast.Constant):
            return ast.Name(f"`{node.args[0].value!s}`", ast.Load())
        return self.generic_visit(node)


class _Resolver(ast.NodeTransformer):
    """Put backticks around each name that is not ours, so that a column may be ``scale``."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.called: set[str] = set()

    def _foreign(self, name: str) -> ast.Name:
        self.names[name] = None
        return ast.Name(f"`{name}`", ast.Load())

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        name = _dotted(node)
        if name is None:
            return self.generic_visit(node)
        if name.partition(".")[0] in ("np", "contr") and "." in name:
            return ast.Name(name, ast.Load()) if name in ALLOWED else node
        return self._foreign(name.strip("`"))

    visit_Attribute = visit_Name

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        # Python's own power of whole numbers can take for ever.
        is_power = isinstance(node.op, ast.Pow)
        return (
            ast.Call(ast.Name("**", ast.Load()), [node.left, node.right], []) if is_power else node
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _dotted(node.func)
        if name == "Q" and node.args and isinstance(node.args[0], ast.Constant):
            return self._foreign(str(node.args[0].value))
        if name in ALLOWED:
            node.func = ast.Name(str(name), ast.Load())
        elif isinstance(node.func, ast.Name):
            self.called.add(node.func.id.strip("`"))
            node.func = self._foreign(node.func.id.strip("`"))
        elif not isinstance(node.func, ast.Attribute):
            node.func = self.visit(node.func)
        elif _dotted(node.func.value) not in ("np", "contr"):
            node.func.value = self.visit(node.func.value)

        def argument(value: ast.expr) -> ast.expr:
            is_contrast = (
                name in ("C", "factor") and value is not first and _dotted(value) in CONTRASTS
            )
            return ast.Name(str(_dotted(value)), ast.Load()) if is_contrast else self.visit(value)

        first = node.args[0] if node.args else None
        node.args = [argument(value) for value in node.args]
        for keyword in node.keywords:
            keyword.value = argument(keyword.value)
        return node
