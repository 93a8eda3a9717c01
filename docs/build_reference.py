"""Write docs/api.md from the docstrings: python docs/build_reference.py."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pymc_gibbs as pg

SECTIONS = {
    "Regression": ["fit", "Fit", "load"],
    "Building": ["Gibbs", "Loss", "describe", "Description", "classify"],
    "Losses": [f"losses.{name}" for name in pg.losses.__all__],
    "Rewriting": ["renormalize", "nest", "combine", "reweight", "unlearn"],
    "Sampling and diagnosing": [
        "sample",
        "update",
        "equivalence",
        "Equivalence",
        "loo",
        "compute_log_likelihood",
    ],
    "Temperature": [
        "calibrate",
        "Calibration",
        "temperature_path",
        "TemperaturePath",
        "log_partition",
        "constrain",
    ],
    "Borrowing and certificates": ["borrow", "Borrowing", "certify", "Certificate"],
    "f-divergences": ["regularize", "Regularization", "FDivergence"],
    "Federated learning": [f"federated.{name}" for name in pg.federated.__all__],
    "Plots": [name for name in pg.__all__ if name.startswith("plot_")],
    "Estimates and errors": [
        "Estimate",
        *(name for name in pg.__all__ if name.endswith(("Error", "Warning"))),
    ],
}


# Members that only the package calls.
INTERNAL_MEMBERS = {"Key.check", "Key.mask", "Request.answered", "Message.source"}


def format_signature(item):
    """Show the arguments without their annotations, which the docstring describes."""
    parameters = inspect.signature(item).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(plain))


def convert_to_markdown(docstring):
    """Turn numpydoc sections into bold headings over lists."""
    text = re.sub(r":\w+:`(.+?)`", r"`\1`", docstring).replace("``", "`")
    text = re.sub(
        r"\.\. math:: (.+?)\n\n", lambda m: f"$${' '.join(m[1].split())}$$\n\n", text, flags=re.S
    )
    summary, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", text, flags=re.M)
    parts = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2]):
        if title == "Examples":
            body = f"```pycon\n{body.strip()}\n```"
        elif title == "See Also":
            entries = [entry.partition(" : ") for entry in re.split(r"\n(?=\S)", body.strip())]
            body = "\n".join(
                f"- `{names}` {' '.join(text.split())}".rstrip() for names, _, text in entries
            )
        elif title not in ("Notes", "References"):
            entries = [entry.partition("\n") for entry in re.split(r"\n(?=\S)", body.strip())]
            body = "\n".join(
                f"- `{head}` {' '.join(rest.split())}".rstrip() for head, _, rest in entries
            )
        parts.append(f"**{title}**\n\n{body.strip()}")
    return "\n\n".join(parts)


def iter_entries(name, item, level="###"):
    is_built = not inspect.isclass(item) or name in ("pg.Gibbs", "pg.FDivergence")
    callee = item.__new__ if name == "pg.Gibbs" else item
    call = f"`{name}{format_signature(callee)}`\n\n" if is_built and callable(item) else ""
    yield f"{level} {name}\n\n{call}{convert_to_markdown(inspect.getdoc(item))}"
    for member, value in vars(item).items() if inspect.isclass(item) else ():
        documented = inspect.isroutine(value) or isinstance(value, property)
        is_internal = member.startswith("_") or f"{item.__name__}.{member}" in INTERNAL_MEMBERS
        if documented and not is_internal and inspect.getdoc(value):
            yield from iter_entries(
                f"{name.removeprefix('pg.')}.{member}", getattr(item, member), "####"
            )


def build_page():
    parts = [
        "# API reference\n\n`python docs/build_reference.py` builds this page from the docstrings."
    ]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            parts.extend(iter_entries(f"pg.{name}", attrgetter(name)(pg)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build_page(), encoding="utf-8")
