"""Reading a file of either version, and checking all that it says."""

import os
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from pymc_gibbs.errors import GibbsError
from pymc_gibbs.federated.files import container, masks
from pymc_gibbs.federated.files.container import MASKED, PathLike
from pymc_gibbs.federated.files.message import Message, Round, Share, Summary
from pymc_gibbs.federated.files.request import MAX_REQUEST_WIDTH, EvaluationPlan, Request
from pymc_gibbs.federated.files.sums import SHELLS, SKETCH_ROWS, TAILS, ShareSums
from pymc_gibbs.federated.surrogate.accuracy import MAX_KNOTS, Accuracy
from pymc_gibbs.federated.surrogate.reparameterization import (
    POSITIVE,
    POWERS,
    REAL,
    UNIT,
    Reparameterization,
)
from pymc_gibbs.federated.surrogate.surrogate import MAX_FEATURES, RandomFeatures, Surrogate
from pymc_gibbs.federated.surrogate.variables import MAX_COORDINATES, VariableInfo, get_ranges

# What version 2 added. A file of version 1 has these values.
HEADER_DEFAULTS = {"package": "0.1.0", "final": False}
ROUND_DEFAULTS: dict[str, Any] = {"keys": [], "study": "", "start": "", "follows": False}
OPTIONAL_MEMBERS = ("constant", "error_side", "error_axes", "points")
# The longest sketch in an answer of version 1.
MAX_VERSION_1_SKETCH = 48


def load(path: PathLike) -> Message | Request:
    """Read a summary, a share or a request. Loading runs no code from the file.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    Summary, Share or Request

    Raises
    ------
    GibbsError
        If the file is truncated, altered, too large, inconsistent or of a newer version.

    Examples
    --------
    >>> import tempfile
    >>> with pm.Model() as prior:
    ...     theta = pm.Normal("theta")
    >>> request = pg.federated.start(prior, ["north", "south"], progressbar=False)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     pg.federated.load(request.save(f"{directory}/request.npz"))
    Request for round 1 to 2 sites, unmasked, on 'theta'
    """
    header, arrays = container.read_file(path)
    try:
        file = _FileReader(
            HEADER_DEFAULTS | header, dict.fromkeys(OPTIONAL_MEMBERS, np.zeros(0)) | arrays
        )
        if header["kind"] == "request":
            return file.read_request()
        _require_valid(header["kind"] in ("message", "share"), "its kind is unknown")
        message = file.read_share() if header["kind"] == "share" else file.read_summary()
        return replace(message, path=os.fspath(path))
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise GibbsError(f"{os.fspath(path)!r} is not a valid file: {cause}.") from error


class _FileReader:
    """A header and its vectors, as the objects that they describe."""

    def __init__(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self.header, self.arrays = header, arrays
        self.variables = _read_variables(header["variables"])
        self.size = sum(variable.size for variable in self.variables)
        self.package = _check_type(header["package"], str)
        round_fields = ROUND_DEFAULTS | header["round"]
        self.round = Round(
            number=_check_type(round_fields["number"], int, 1),
            sites=_check_type(round_fields["sites"], int, 0),
            follows=_check_type(round_fields["follows"], bool),
            keys=tuple(
                (_check_type(site, str), _check_type(key, str))
                for site, key in round_fields["keys"]
            ),
            **{
                name: _check_type(round_fields[name], str)
                for name in ("request", "roster", "study", "start")
            },
        )

    def read_vector(self, name: str, *sizes: int) -> np.ndarray:
        _require_valid(not sizes or self.arrays[name].size in sizes, f"{name!r} has the wrong size")
        _require_valid((np.abs(self.arrays[name]) < 1e120).all(), f"{name!r} is out of range")
        return self.arrays[name]

    def read_points(self, name: str, *shape: int) -> np.ndarray:
        points = self.read_vector(name).reshape(*shape, -1, self.size)
        _require_valid(points.size, f"{name!r} is empty")
        return points

    def read_basis(self, rank: int, feature_count: int) -> Surrogate:
        ranges, size = get_ranges(self.variables), self.size
        origin, form = self.read_vector("origin", size), self.header["chart"]
        _require_valid(
            (origin[ranges != REAL] > 0).all() and (origin[ranges == UNIT] < 1).all(),
            "its origin is outside its support",
        )
        scale = _check_type(form["scale"], int, -1, size - 1)
        _require_valid(scale < 0 or ranges[scale] in (POSITIVE, UNIT), "its scale is not positive")
        _require_valid(form["power"] in POWERS, "its reparameterization is unknown")
        finite_at_zero, unscaled = (
            [_check_type(index, int, 0, size - 1) for index in form[k]] for k in ("level", "spared")
        )
        reparameterization = Reparameterization(
            ranges,
            origin,
            np.isin(np.arange(size), finite_at_zero),
            _check_type(form["linked"], bool),
            scale,
            float(form["power"]),
            tuple(unscaled),
            _check_type(float(self.read_vector("knee", 0, 1).sum()), float, 0, 1e100),
        )
        whitening, triangle = np.zeros((size, rank)), np.tril_indices(size, 0, rank)
        whitening[triangle] = self.read_vector("frame", len(triangle[0]))
        width, trust_radius = (
            _check_type(float(radius), float, 1e-6) for radius in self.read_vector("radii")[:2]
        )
        seed = _check_type(self.header["seed"], str)
        return Surrogate.from_basis(
            reparameterization,
            whitening,
            RandomFeatures(seed, feature_count, rank, width),
            trust_radius,
        )

    def read_declared_basis(self) -> dict[str, Any]:
        """The basis of a request or a share, and the radii of its shells and its tails."""
        rank = _check_type(self.header["rank"], int, 1, self.size)
        radii = self.read_vector("radii", 2 + SHELLS + len(TAILS))[2:]
        _require_valid((radii > 0).all(), "its radii are out of range")
        basis = self.read_basis(rank, _check_type(self.header["ridges"], int, 0, MAX_FEATURES))
        return {"basis": basis, "shells": radii[:SHELLS], "edges": radii[SHELLS:]}

    def read_request(self) -> Request:
        draws, plan = self.read_points("draws"), None
        _require_valid(len(draws) > self.size, "it has too few draws")
        width = _check_type(float(self.read_vector("width", 1)[0]), float, 1, MAX_REQUEST_WIDTH)
        if self.arrays["points"].size:
            declared, points = self.read_declared_basis(), self.read_points("points")
            basis = declared["basis"]
            _require_valid(
                len(points) > len(basis.coefficients) or not basis.features.count, "it is short"
            )
            plan = EvaluationPlan(
                **declared,
                points=points,
                weights=self.read_vector("weights", len(points)),
                probes=self.read_points("probes", 2, SHELLS),
                tails=self.read_points("tails", len(TAILS)),
                checked=_check_type(self.header["checked"], int, 2, len(draws)),
            )
        _require_valid(self.round.keys if plan else self.round.number > 1, "it names no sites")
        final = _check_type(self.header["final"], bool)
        return Request(self.round, self.variables, draws, width, plan, self.package, final)

    def read_sender(self) -> dict[str, Any]:
        header = self.header
        _require_valid(header["lam"] != 0 and 0 not in header["weights"], "a weight is zero")
        return {
            "site": _check_type(header["site"], str),
            "round": self.round,
            "variables": self.variables,
            "package": self.package,
            "rows": _check_type(header["rows"], int, 1, 1e15),
            "n": None if header["n"] is None else _check_type(header["n"], int, 1, 1e15),
            "lam": np.nan if header["lam"] is None else _check_type(header["lam"], float),
            "weights": tuple(_check_type(weight, float) for weight in header["weights"]),
            "local": tuple(_check_type(name, str) for name in header["local"]),
        }

    def read_share(self) -> Share:
        declared = self.read_declared_basis()
        count = len(ShareSums.from_zeros(declared["basis"]).vector)
        if self.round.masked:
            words = self.read_vector(MASKED, masks.WORDS * (count + 1))
        return Share(
            **self.read_sender(),
            **declared,
            content=words if self.round.masked else self.read_vector("sums", count),
            units=_check_type(self.header["units"], int, 0, 1e15),
            sketched=_check_type(self.header["sketched"], int, 1, SKETCH_ROWS),
            pull=None
            if self.header["pull"] is None
            else _check_type(self.header["pull"], float, 0),
        )

    def read_summary(self) -> Summary:
        sender, vector = self.read_sender(), self.read_vector
        linear = vector("linear", *range(1, self.size + 1))
        rank, square = linear.size, linear.size * (linear.size + 1) // 2
        feature_weights, constant = (
            vector("ridges", *range(MAX_FEATURES + 1)),
            vector("constant", 0, 1),
        )
        basis = self.read_basis(rank, feature_weights.size)
        quadratic, logs = vector("quadratic", square), vector("logs", basis.log_weights.size)
        surrogate = basis.with_coefficients(
            np.concatenate([[constant.sum()], linear, quadratic, logs, feature_weights])
        )
        _require_valid(surrogate.is_bounded, "its loss is not bounded below")
        accuracy = Accuracy(
            float(vector("radii", 3)[2]),
            vector("error_slopes", *range(2, MAX_KNOTS + 1)),
            vector("error_side", 0, rank, rank + square),
            vector("error_axes", 0, square),
        )
        later, withheld = self.round.number > 1, _check_type(self.header["withheld"], int, 0, 1e15)
        sizes = vector("error_withheld", (1 if later else 2) * (withheld > 0))
        _require_valid(
            accuracy.limit > np.sqrt(rank)
            and (accuracy.squared_gradients >= 0).all()
            and (sizes >= 0).all(),
            "its errors are out of range",
        )
        return Summary(
            **sender,
            surrogate=surrogate,
            accuracy=accuracy,
            moments=vector("moments", 0, 2 * self.size).reshape(-1, self.size),
            has_constant=bool(constant.size),
            withheld=withheld,
            withheld_sizes=sizes,
            sketch=vector("error_sketch", *range(MAX_VERSION_1_SKETCH + 1 if later else 1)),
        )


def _require_valid(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_type(value: Any, kind: type, minimum: float = -1e300, maximum: float = 1e300) -> Any:
    value = float(value) if kind is float and type(value) is int else value
    _require_valid(type(value) is kind, f"{str(value)[:40]!r} is not of the type {kind.__name__}")
    _require_valid(
        kind not in (int, float) or minimum <= value <= maximum, f"{value} is out of range"
    )
    return value


def _read_variables(records: Any) -> tuple[VariableInfo, ...]:
    variables, remaining = [], MAX_COORDINATES
    for record in _check_type(records, list):
        _require_valid(len(record["shape"]) <= 32, "a variable has too many axes")
        shape = tuple(_check_type(length, int, 1) for length in record["shape"])
        remaining -= prod(shape)
        _require_valid(remaining >= 0, f"its variables have more than {MAX_COORDINATES} elements")
        dims = tuple(dim and _check_type(dim, str) for dim in record["dims"])
        labels = tuple(
            None if axis is None else tuple(_check_type(label, str) for label in axis)
            for axis in record["labels"]
        )
        _require_valid(
            len(dims) == len(labels) == len(shape)
            and all(axis is None or len(axis) == n for axis, n in zip(labels, shape)),
            "its labels do not match its shapes",
        )
        lower, upper = (
            np.broadcast_to(
                [far if b is None else _check_type(b, float) for b in record[side]], prod(shape)
            )
            for side, far in (("lower", -np.inf), ("upper", np.inf))
        )
        name, structure = _check_type(record["name"], str), _check_type(record["structure"], str)
        coding = _check_type(record["coding"], str) if "coding" in record else ""
        variables.append(VariableInfo(name, shape, dims, labels, lower, upper, structure, coding))
    _require_valid(
        0 < len({v.name for v in variables}) == len(variables), "its names are not distinct"
    )
    return tuple(variables)
