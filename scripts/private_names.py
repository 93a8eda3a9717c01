"""An import-linter contract: only some modules may use the private names of other packages."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def iter_private_names(tree):
    """Yield each private name that a module imports or looks up, with its line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names = ".".join(paths).split(".")
        else:
            continue
        yield from ((name, node.lineno) for name in names if name[:1] == "_" != name[-1])


def collect_defined_names(tree):
    """Return the functions, fields and attributes of `self` that a module defines."""
    names = {"_replace", "_asdict"}  # A named tuple's public methods.
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            names.add(node.attr)
    return names


class PrivateNames(Contract):
    package = fields.StringField()
    allowed = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        uses = []
        for path in sorted(Path(self.package).rglob("*.py")):
            if not any(path.is_relative_to(allowed) for allowed in self.allowed):
                tree = ast.parse(path.read_text(encoding="utf-8"))
                defined = collect_defined_names(tree)
                uses += [
                    f"{path}:{line} {name}"
                    for name, line in iter_private_names(tree)
                    if name not in defined
                ]
        return ContractCheck(kept=not uses, metadata={"uses": uses})

    def render_broken_contract(self, check):
        for use in check.metadata["uses"]:
            output.print_error(use)
