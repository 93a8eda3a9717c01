"""Reading the command line, and turning errors into messages."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from pymc_gibbs.errors import GibbsError

FAILED, INTERRUPTED = 1, 130
DESCRIPTION = """Run a regression over several sites that cannot share their rows.
Each site makes a key. The coordinator drafts the study file, and starts. Then every site answers,
 and the coordinator aggregates, until that exits with 0 and not with 3."""


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pymc-gibbs", description=DESCRIPTION)
    parser.add_argument("--version", action="version", version=version("pymc-gibbs"))
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, text: str, *, study: bool = False) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        if study:
            subparser.add_argument("study_file", metavar="study.toml", type=Path)
        return subparser

    def add_output(subparser: argparse.ArgumentParser, text: str, *, required: bool = True) -> None:
        subparser.add_argument("-o", "--output", type=Path, required=required, help=text)

    subparser = add_command("key", "make a site's private key, and print its public key")
    subparser.add_argument("site", help="the site's name")
    add_output(subparser, "the new file, by default SITE.key", required=False)

    subparser = add_command("draft", "print a study file to edit, from the coordinator's data")
    subparser.add_argument("data", metavar="data.csv", type=Path)
    subparser.add_argument("formula", help='such as "dead ~ age + sex"')
    subparser.add_argument("--loss", default="squared", help="as in pg.fit, by default squared")
    subparser.add_argument("--event", help="the level of a binary outcome that counts as 1")
    subparser.add_argument("--quantile", type=float, help="for the loss quantile, by default 0.5")
    subparser.add_argument("--person", help="the column that says whose each row is")

    subparser = add_command("start", "write the first request", study=True)
    subparser.add_argument(
        "data", metavar="data.csv", type=Path, nargs="?", help="the coordinator's"
    )
    subparser.add_argument(
        "--seed", type=_parse_seed, help="by default, every start is a new request"
    )
    add_output(subparser, "the request's file")

    subparser = add_command("answer", "answer a request with a masked share", study=True)
    subparser.add_argument("request", metavar="request.npz", type=Path)
    subparser.add_argument("data", metavar="data.csv", type=Path)
    subparser.add_argument("--key", dest="key_file", metavar="SITE.key", type=Path, required=True)
    add_output(subparser, "the share's file")

    subparser = add_command("show", "say in plain words what a file holds and reveals")
    subparser.add_argument("file", type=Path)

    subparser = add_command(
        "aggregate", "add up the shares: exit 0 with results, or 3 with a request", study=True
    )
    subparser.add_argument("shares", metavar="share.npz", type=Path, nargs="+")
    subparser.add_argument(
        "--seed", type=_parse_seed, default=0, help="another seed gives another request"
    )
    add_output(subparser, "the directory for the results, or for the next request")
    return parser


def _parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("a seed is a whole number, 0 or more")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = vars(_build_parser().parse_args(arguments))
    name = options.pop("command")
    try:
        # PyMC takes seconds to import, which --help should not wait for.
        return getattr(import_module("pymc_gibbs.cli.commands"), f"run_{name}")(**options) or 0
    except GibbsError as error:
        print(f"pymc-gibbs {name}: {error}", file=sys.stderr)
    except OSError as error:
        print(f"pymc-gibbs {name}: {error.filename!r}: {error.strerror}.", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED
    return FAILED
