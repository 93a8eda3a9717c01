"""What the result objects share: estimates with errors, printing and pickling."""

import pickle
from dataclasses import dataclass
from html import escape
from typing import Any

import cloudpickle
import pandas as pd


@dataclass(frozen=True)
class Estimate:
    """A number that was estimated by simulation.

    Attributes
    ----------
    value : float
        The estimate. ``float(estimate)`` gives it too.
    se : float
        Its Monte Carlo standard error, which is zero for an exact result.
    """

    value: float
    se: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", float(self.value))
        object.__setattr__(self, "se", float(self.se))

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return f"{self.value:.6g} ± {self.se:.2g}" if self.se else f"{self.value:.10g} (exact)"


class CloudpickleMixin:
    """A base class for results that hold a PyMC model, whose functions require cloudpickle."""

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.__dict__)

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(pickle.loads(state))


class PrintableResult:
    """A base class for results that print as text and tables, in a terminal or a notebook."""

    def _get_sections(self) -> list[str | pd.DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(
            section
            if isinstance(section, str)
            else section.to_string(max_rows=60, float_format="%.4g")
            for section in self._get_sections()
        )

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{escape(section)}</p>"
            if isinstance(section, str)
            else section.to_html(max_rows=60, float_format="%.4g")
            for section in self._get_sections()
        )
