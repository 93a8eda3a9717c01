"""The ``pymc-gibbs`` command, with which a site takes part in a study with a CSV and no Python."""

from pymc_gibbs.cli.arguments import main

__all__ = ["main"]
