"""Federated learning: each site sends one small message a round, and none sends a row."""

from pymc_gibbs.federated.files.loading import load
from pymc_gibbs.federated.files.message import Message, Share, Summary
from pymc_gibbs.federated.files.request import Request
from pymc_gibbs.federated.opening import start
from pymc_gibbs.federated.rounds import run
from pymc_gibbs.federated.server.aggregation import aggregate
from pymc_gibbs.federated.server.result import Aggregate, DistortionError
from pymc_gibbs.federated.site.answering import own_effects, summarize
from pymc_gibbs.federated.site.disclosure import DisclosureError
from pymc_gibbs.federated.site.keys import Key
from pymc_gibbs.federated.workers import SiteFailure
from pymc_gibbs.plots.sites import plot_sites

__all__ = [
    "Aggregate",
    "DisclosureError",
    "DistortionError",
    "Key",
    "Message",
    "Request",
    "Share",
    "SiteFailure",
    "Summary",
    "aggregate",
    "load",
    "own_effects",
    "plot_sites",
    "run",
    "start",
    "summarize",
]
