"""The variables whose intervals are to cover, as the columns of one matrix."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.deterministics import compute_deterministics
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.measure.validation import select_names
from pymc_gibbs.sampling.draws import make_dataset, split_elements


@dataclass(frozen=True, eq=False)
class Quantities:
    """A function from points to every entry of some variables and Deterministics."""

    density: Density
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, density: Density, var_names: Any, without: Collection[str] = ()) -> Quantities:
        """Resolve `var_names`. The default is the continuous free variables, `without` some."""
        measure = density.measure
        graphs = {name: p.rv for name, p in measure.parameters.items()} | measure.deterministics
        left_out = {*without, *measure.imputed}
        default = [n for n, p in measure.parameters.items() if not p.discrete and n not in left_out]
        names = select_names(var_names, graphs, default)
        if not names:
            raise GibbsError("There is no continuous variable to cover. Name some in var_names.")
        return cls(
            density, dict(zip(names, measure.compute_shapes([graphs[name] for name in names])))
        )

    def __call__(self, points: np.ndarray) -> np.ndarray:
        derived = [name for name in self.shapes if name in self.density.measure.deterministics]
        values = self.density.space.constrain(points) | compute_deterministics(
            self.density, points, derived
        )
        return np.hstack(
            [values[name].reshape(len(points), -1) for name in self.shapes], dtype=float
        )

    def labelled(self, matrix: np.ndarray, dim: str) -> xr.Dataset:
        """Split the columns of a matrix into the variables. Its rows lie along `dim`."""
        edges = np.cumsum([prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), np.split(matrix, edges, axis=1))
        arrays = {name: part.reshape(len(matrix), *shape) for (name, shape), part in parts}
        return make_dataset(self.density.measure, arrays, [dim]).drop_attrs()

    @cached_property
    def labels(self) -> list[str]:
        """The name of each column, such as ``beta[age]``."""
        size = sum(prod(shape) for shape in self.shapes.values())
        return list(split_elements(self.labelled(np.zeros((1, size)), "__draw__"), "__draw__"))
