"""The priors of a regression: a weak default that ignores units, and the user's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pymc.printing import str_for_dist

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.graph.distributions import is_fixed_dist
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.validation import validate_number
from pymc_gibbs.regression.expression import Expression


@dataclass(frozen=True, eq=False)
class Prior:
    """A user's prior on each of some coefficients, in the data's units.

    Attributes
    ----------
    columns : list of int
        The coefficients' positions.
    text : str
    normal : pair of float, optional
        The mean and the standard deviation, if it was given so. Only this form can be stored.
    dist : tensor, optional
    """

    columns: list[int]
    text: str
    normal: tuple[float, float] | None = None
    dist: Tensor | None = None

    @property
    def name(self) -> str:
        """The name of its variable. A term's own may hold a slash, which netCDF refuses."""
        return f"beta_{self.columns[0]}"

    def register(self, shape: tuple[int, ...], model: pm.Model) -> Tensor:
        """Add it to a model, as a variable of this shape."""
        if self.normal is not None:
            return pm.Normal(self.name, *self.normal, shape=shape, model=model)
        if self.dist is None:
            raise GibbsError(f"A file does not hold the prior {self.text}. Fit again with priors=.")
        return model.register_rv(change_dist_size(self.dist, shape), self.name)

    def to_dict(self) -> dict[str, Any]:
        """Describe it in JSON's types."""
        return {"columns": self.columns, "text": self.text, "normal": self.normal}


def read_priors(given: Mapping[str, Any] | None, names: list[str], terms: list[str]) -> list[Prior]:
    """Match priors to coefficients. One that names a coefficient overrides one for its term."""
    if given is not None and not isinstance(given, Mapping):
        raise GibbsError('priors must be a dict by term, such as {"age": pm.Normal.dist(0, 1)}.')
    owners: dict[int, str] = {}
    for key in sorted(given or {}, key=lambda key: key in names):
        is_call = (
            isinstance(key, str)
            and key.endswith(")")
            and key not in {*names, *terms}
            and ":" not in key
        )
        label = Expression.parse(key).label if is_call else key
        matched = [at for at, own in enumerate(zip(names, terms)) if label in own]
        if not matched:
            choices = dict.fromkeys([*terms, *names])
            raise GibbsError(f"priors names {key!r}. Choose among {format_names(choices, 30)}.")
        owners |= dict.fromkeys(matched, key)
    keys = dict.fromkeys(owners[at] for at in sorted(owners))
    return [
        _prior(key, (given or {})[key], sorted(at for at in owners if owners[at] == key))
        for key in keys
    ]


def _prior(key: str, given: Any, columns: list[int]) -> Prior:
    if isinstance(given, tuple | list) and len(given) == 2:
        mean, sd = (
            validate_number(value, f"Each number in the prior of {key!r}") for value in given
        )
        if sd > 0:
            return Prior(columns, f"Normal({mean:g}, {sd:g})", (mean, sd))
    if is_fixed_dist(given) and given.ndim == 0 and given.dtype.startswith("float"):
        return Prior(columns, str_for_dist(given).rpartition("~ ")[2], dist=given)
    raise GibbsError(
        f"The prior of {key!r} must be a continuous distribution of one number with fixed "
        "parameters, such as pm.Normal.dist(0, 1), or a mean and a positive standard deviation."
    )


@dataclass(frozen=True, eq=False)
class Standardization:
    """The coefficients as a linear function of the model's variables.

    ``beta = shift + default @ z + own @ b``, where z is standard normal and b has the user's
    priors. Each entry of z moves the linear predictor along one orthonormal direction of the
    design, so the default is Zellner's g-prior, given b. No change of units, origin or reference
    level alters it.
    """

    shift: np.ndarray
    default: np.ndarray
    own: np.ndarray

    @classmethod
    def of(
        cls, root: np.ndarray, centre: np.ndarray, chosen: list[int], width: float
    ) -> Standardization:
        """Build it from the design's second moments ``root.T @ root``.

        Without the user's priors, ``root @ beta`` has the mean `centre` and the sd `width`.
        """
        size = len(centre)
        rest = [column for column in range(size) if column not in chosen]
        q, r = np.linalg.qr(root[:, rest])
        signs = np.sign(np.diag(r))
        inverse = np.zeros((size, len(rest)))
        inverse[rest] = np.linalg.inv(r) * signs
        projection = inverse @ (q * signs).T
        own = np.eye(size)[:, chosen] - projection @ root[:, chosen]
        return cls(projection @ centre, width * inverse, own)
