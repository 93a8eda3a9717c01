"""The server's request for shares."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pymc_gibbs.errors import format_names
from pymc_gibbs.federated.files import container
from pymc_gibbs.federated.files.container import PathLike
from pymc_gibbs.federated.files.message import PACKAGE, Round, build_common_header, encode_basis
from pymc_gibbs.federated.surrogate.surrogate import Surrogate
from pymc_gibbs.federated.surrogate.variables import VariableInfo

MAX_REQUEST_WIDTH = 30.0


def count_score_points(size: int) -> int:
    """How many of a plan's first points are mirrored pairs, over which scores are averaged."""
    return 4 * max(size, 32)


@dataclass(frozen=True, eq=False)
class EvaluationPlan:
    """Where every site evaluates its loss, and what it fits to the values.

    Attributes
    ----------
    basis : Surrogate
    points, weights : ndarray
        The constrained points of the fit, and the weight of each.
    probes : ndarray
        Held-out pairs of nearby points, of shape (2, shells, pairs, size).
    shells : ndarray
        The typical radius of each shell of pairs.
    tails : ndarray
        Held-out points in the tails of the request's draws, of shape (tails, points, size).
    edges : ndarray
        The radius at which each tail begins.
    checked : int
        At how many of the request's draws the error is measured.
    """

    basis: Surrogate
    points: np.ndarray
    weights: np.ndarray
    probes: np.ndarray
    shells: np.ndarray
    tails: np.ndarray
    edges: np.ndarray
    checked: int


@dataclass(frozen=True, eq=False, repr=False)
class Request:
    """A round's evaluation points around the current posterior, and the sites that must answer.

    Pass it to `summarize` as ``around=``.

    Attributes
    ----------
    draws : ndarray
        Draws of the posterior so far, at which the answers' error is measured.
    final : bool
        Whether the draws are those of an accepted aggregate, so that it need not be answered.
    """

    round: Round
    variables: tuple[VariableInfo, ...]
    draws: np.ndarray
    width: float
    plan: EvaluationPlan | None  # None in version 1, which is answered by a summary.
    package: str = PACKAGE
    final: bool = False

    def _encode_request(self) -> bytes:
        header = build_common_header("request", self.round, self.variables, self.package)
        header["final"] = self.final
        arrays = {"draws": self.draws, "width": np.array(self.width)}
        if self.plan is not None:
            plan = self.plan
            basis_header, basis = encode_basis(plan.basis, [*plan.shells, *plan.edges])
            header |= basis_header | {"checked": plan.checked}
            arrays |= basis | {
                n: getattr(plan, n) for n in ("points", "weights", "probes", "tails")
            }
        return container.encode_file(header, arrays)

    @cached_property
    def answered(self) -> Round:
        """The round of its answers, with a digest that each site recomputes from the content."""
        if self.plan is None:
            return self.round
        return replace(self.round, request=hashlib.sha256(self._encode_request()).hexdigest())

    def save(self, path: PathLike) -> Path:
        """Write the request to a file, atomically. `load` reads it."""
        return container.write_atomically(path, self._encode_request())

    def __repr__(self) -> str:
        study_round, names = self.round, format_names(variable.name for variable in self.variables)
        masked = "masked" if study_round.masked else "unmasked"
        number, site_count = study_round.number, study_round.sites
        return f"Request for round {number} to {site_count} sites, {masked}, on {names}"
