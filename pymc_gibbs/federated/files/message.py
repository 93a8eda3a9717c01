"""A site's messages: a summary, which needs no request, or a share, which answers one."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gibbs.errors import format_names
from pymc_gibbs.federated.files import container, masks
from pymc_gibbs.federated.files.container import MASKED, PathLike
from pymc_gibbs.federated.surrogate.accuracy import Accuracy
from pymc_gibbs.federated.surrogate.surrogate import Surrogate, pack_triangle
from pymc_gibbs.federated.surrogate.variables import VariableInfo

PACKAGE = version("pymc-gibbs")

type Content = tuple[dict[str, Any], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Round:
    """Which round of which study a file belongs to. The default is that of a summary.

    Attributes
    ----------
    number : int
    request : str
        The digest of the request.
    sites, roster : int and str
        The number of sites that the request went to, and a digest of their names.
    keys : tuple
        Each of those sites' names with its public key, which is empty if there are no masks.
    study : str
        The digest of the study file, if there is one.
    start : str
        The fingerprint of the rows that the study was started from, if there were any.
    follows : bool
        Whether the request is centred on an aggregate's draws, and not on an initial estimate.
    """

    number: int = 1
    request: str = ""
    sites: int = 0
    roster: str = ""
    keys: tuple[tuple[str, str], ...] = ()
    study: str = ""
    start: str = ""
    follows: bool = False

    @property
    def masked(self) -> bool:
        """Whether the shares of this round are masked."""
        return any(key for _, key in self.keys)


def hash_roster(sites: Iterable[Any]) -> str:
    """A digest of the sites, in any order."""
    return hashlib.sha256(json.dumps(sorted(sites)).encode()).hexdigest()[:32]


def build_common_header(
    kind: str, study_round: Round, variables: Sequence[VariableInfo], package: str
) -> Any:
    """Return the header fields that every file has."""

    def encode_bounds(values: np.ndarray) -> list[float | None]:
        values = values[:1] if (values == values[0]).all() else values
        return [float(value) if np.isfinite(value) else None for value in values]

    described = [
        vars(v) | {"lower": encode_bounds(v.lower), "upper": encode_bounds(v.upper)}
        for v in variables
    ]
    return {"kind": kind, "package": package, "round": vars(study_round), "variables": described}


def encode_basis(basis: Surrogate, radii: Iterable[float]) -> Content:
    """The header's elements and the vectors that define a basis, with some further `radii`."""
    reparameterization = basis.reparameterization
    form = {name: getattr(reparameterization, name) for name in ("linked", "scale", "power")}
    form["spared"] = reparameterization.unscaled_indices
    header = {
        "chart": {"level": np.flatnonzero(reparameterization.finite_at_zero).tolist()} | form,
        "seed": basis.features.seed,
        "rank": basis.rank,
        "ridges": basis.features.count,
    }
    return header, {
        "origin": reparameterization.origin,
        "knee": np.array(
            [reparameterization.scale_offset] if reparameterization.scale_offset else []
        ),
        "frame": basis.whitening[np.tril_indices(len(basis.whitening), 0, basis.rank)],
        "radii": np.array([basis.features.width, basis.trust_radius, *radii]),
    }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Message:
    """A `Summary` or a `Share`. `summarize` makes it, and `aggregate` takes a list of them.

    Attributes
    ----------
    site : str
    rows : int
        The site's independent rows or, if it gave `groups`, its subjects.
    n : int or None
        The number of elements in the loss, or None if it is one number.
    lam : float
        1/Σw, or NaN if the weights have mixed signs.
    weights : tuple of float
        The distinct weights of the terms. It is empty if they differ by row.
    local : tuple of str
        The variables that were integrated out.
    package : str
        The version of pymc_gibbs that made it.
    path : str or None
        The file that it was loaded from.
    """

    site: str
    round: Round
    variables: tuple[VariableInfo, ...]
    rows: int
    n: int | None
    lam: float
    weights: tuple[float, ...]
    local: tuple[str, ...]
    package: str = PACKAGE
    path: str | None = None

    @property
    def source(self) -> str:
        """The message's name in errors."""
        return f"site {self.site!r}" + (f" ({self.path!r})" if self.path else "")

    @property
    def numbers(self) -> int:
        """How many numbers the message holds about the site's data."""
        raise NotImplementedError

    def _get_content(self) -> Content:
        raise NotImplementedError

    def save(self, path: PathLike) -> Path:
        """Write the message to a file, atomically. `load` reads it."""
        specific_header, arrays = self._get_content()
        header = build_common_header(
            specific_header["kind"], self.round, self.variables, self.package
        )
        header |= {name: getattr(self, name) for name in ("site", "rows", "n", "weights", "local")}
        header["lam"] = None if np.isnan(self.lam) else self.lam
        return container.write_atomically(
            path, container.encode_file(header | specific_header, arrays)
        )

    def __repr__(self) -> str:
        kind = "Masked share" if self.round.masked else type(self).__name__
        return (
            f"{kind} from site {self.site!r}, round {self.round.number}: {self.numbers:,} numbers "
            f"on {format_names(v.name for v in self.variables)}, from {self.rows:,} rows at "
            f"λ = {self.lam:.4g}"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Summary(Message):
    """A site's loss in site-specific coordinates, with a model of its error.

    Attributes
    ----------
    moments : ndarray
        The mean and standard deviation of the site's posterior, if the size budget allowed them.
    withheld : int
        The number of rows that were left out, which is zero except in files of version 1.
    """

    surrogate: Surrogate
    accuracy: Accuracy
    moments: np.ndarray
    # Only files of version 1 have other values than these.
    has_constant: bool = True
    withheld: int = 0
    withheld_sizes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    sketch: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def numbers(self) -> int:
        """How many numbers the message holds about the site's data."""
        return sum(array.size for array in self._get_content()[1].values())

    def _get_content(self) -> Content:
        surrogate, accuracy = self.surrogate, self.accuracy
        header, arrays = encode_basis(surrogate, [accuracy.limit])
        return header | {"kind": "message", "withheld": self.withheld}, arrays | {
            "constant": np.array([surrogate.constant] * self.has_constant),
            "linear": surrogate.linear,
            "quadratic": pack_triangle(surrogate.quadratic),
            "logs": surrogate.log_weights,
            "ridges": surrogate.feature_weights,
            "error_slopes": accuracy.squared_gradients,
            "error_side": accuracy.side,
            "error_axes": accuracy.axes,
            "error_sketch": self.sketch,
            "error_withheld": self.withheld_sizes,
            "moments": self.moments,
        }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Share(Message):
    """A site's loss on a request's basis. The shares of one request add up, number by number.

    Attributes
    ----------
    content : ndarray
        The numbers or, in a masked round, their masked 32-bit words.
    units : int
        The independent units behind the robust intervals, or 0 if the loss has none.
    pull : float or None
        The site's squared score norm at the request, to the nearest power of 2. It is
        never masked, so a small site leaves it out.
    """

    basis: Surrogate
    shells: np.ndarray
    edges: np.ndarray
    content: np.ndarray
    units: int
    sketched: int
    pull: float | None

    @property
    def numbers(self) -> int:
        """How many numbers the message holds about the site's data."""
        if self.round.masked:
            return self.content.size // masks.WORDS
        return int(np.count_nonzero(self.content)) + 1

    def _get_content(self) -> Content:
        header, arrays = encode_basis(self.basis, [*self.shells, *self.edges])
        header |= {name: getattr(self, name) for name in ("units", "sketched", "pull")}
        member = MASKED if self.round.masked else "sums"
        return header | {"kind": "share"}, arrays | {member: self.content}
