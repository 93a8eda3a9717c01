"""Selection and labelling of parameters, whose names have the form ``sigma`` or ``beta[age]``."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.validation import to_names

type FilterMode = Literal["like", "regex"] | None


def select_parameters(
    parameters: Iterable[str], var_names: Any, filter_vars: FilterMode
) -> list[str]:
    """Return the parameters that `var_names` and `filter_vars` select, in `var_names` order."""
    if filter_vars not in (None, "like", "regex"):
        raise GibbsError(f"filter_vars must be None, 'like' or 'regex', but is {filter_vars!r}.")
    variables = {parameter: parameter.partition("[")[0] for parameter in parameters}
    if var_names is None:
        return list(variables)

    def find_matches(name: str) -> list[str]:
        if filter_vars is None:
            return [p for p in variables if p == name or p.startswith(f"{name}[")]
        pattern = name if filter_vars == "regex" else re.escape(name)
        return [p for p, variable in variables.items() if re.search(pattern, variable)]

    names = to_names(var_names)
    excluded = [name[1:] for name in names if name.startswith("~") and not find_matches(name)]
    included = [name for name in names if not name.startswith("~") or find_matches(name)]
    remedy = f"Choose among {format_names(dict.fromkeys(variables.values()))}."
    unknown = [name for name in included + excluded if not find_matches(name)]
    if unknown and filter_vars is None:
        raise GibbsError(f"var_names contains the unknown {format_names(unknown)}. {remedy}")
    candidates = (
        [p for name in included for p in find_matches(name)] if included else list(variables)
    )
    excluded_parameters = {p for name in excluded for p in find_matches(name)}
    selected = [p for p in dict.fromkeys(candidates) if p not in excluded_parameters]
    if not names or not selected:
        raise GibbsError(f"var_names={names} leaves nothing to plot. {remedy}")
    return selected


def format_parameter(parameter: str, labeller: Any) -> str:
    """Apply an ArviZ `labeller`, which may rename or drop the variable name in `parameter`."""
    if labeller is None:
        return parameter
    variable, bracket, coordinates = parameter.partition("[")
    name = labeller.var_name_to_str(variable)
    return coordinates.removesuffix("]") if name is None else f"{name}{bracket}{coordinates}"
