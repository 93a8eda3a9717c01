"""Renormalizing, nesting and combining (RR-9613, section 3)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.measure.markers import find_adjusted_points
from pymc_gibbs.measure.measure import Measure
from pymc_gibbs.measure.reading import Model, is_model, read_measure
from pymc_gibbs.measure.site_names import (
    SEPARATOR,
)
from pymc_gibbs.measure.validation import to_names, validate_number
from pymc_gibbs.rewrites.merging import merge_measures
from pymc_gibbs.rewrites.result import finalize_model
from pymc_gibbs.rewrites.unlearning import find_terms

type Models = Sequence[Model] | Mapping[Any, Model]


def renormalize(
    model: Model,
    alpha: float | Mapping[str, float] = 1.0,
    *,
    reference: Model | None = None,
    check: bool = True,
) -> pm.Model:
    r"""Raise a model's density against its reference to a power, and change the reference.

    .. math:: \frac{dP'}{dQ'} \propto \Big(\frac{dP}{dQ}\Big)^\alpha

    This is Definition 4 of RR-9613: λ becomes λ/α. The prior is never tempered.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        It is not modified.
    alpha : float or dict of float, default 1
        Multiplies every weight. Zero gives the reference itself, without the data. A dict gives a
        power to each term, ``Gibbs`` variable or site that it names, and the others keep 1.
    reference : pm.Model, optional
        The new reference. Its whole measure is used: its terms become part of the prior.
    check : bool, default True
        Search the result for infinite mass.

    Returns
    -------
    pm.Model

    See Also
    --------
    combine : Give each of several models a power.
    reweight : Give each row a weight.
    temperature_path : The posterior at many powers, from one run.
    update : Reuse the draws of `model` for the result.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> round(pg.describe(pg.renormalize(model, 0.5)).lam, 3)
    0.667
    """
    measure = read_measure(model, check=check)
    if hasattr(alpha, "items"):
        measure = _scale_terms(measure, alpha)
    else:
        measure = measure.scale_weights(validate_number(alpha, "alpha"))
    if reference is not None:
        measure = merge_measures({"": measure}, reference=read_measure(reference, check=check))
    return finalize_model(measure, check=check)


def _scale_terms(measure: Measure, powers: Any) -> Measure:
    terms, labels = dict(measure.terms), dict[str, str]()
    for label, power in powers.items():
        for name in find_terms(measure, str(label)):
            if labels.setdefault(name, label) != label:
                raise GibbsError(
                    f"alpha gives the term {name!r} two powers, under {labels[name]!r} and "
                    f"{label!r}. Name it once."
                )
            terms[name] = terms[name].scale_rate(validate_number(power, f"The power of {label!r}"))
    return replace(measure, terms=terms)


def nest(models: Models, *, local: Any = (), check: bool = True) -> pm.Model:
    r"""Make each model the reference of the next (Definition 5 of RR-9613).

    .. math:: \frac{dP}{dQ_1} \propto \prod_k \frac{dP_k}{dQ_k}

    The innermost prior is used. Variables that only an outer model has keep their priors, and
    hyperpriors that are left unused are dropped.

    Parameters
    ----------
    models : list or dict of pm.Model or bambi.Model
        Innermost first. The keys, or "0", "1", ..., label each model's terms as ``label::name``.
    local : str or sequence of str
        Free variables that are separate in each model. All others are matched by name.
    check : bool, default True
        Search the result for infinite mass, and refuse a bare Bambi backend of unknown coding.

    Returns
    -------
    pm.Model

    See Also
    --------
    combine : Merge models with any powers, on a common reference.
    unlearn : Remove one of the models again.
    update : Reuse the draws of an inner model for the result.

    Examples
    --------
    >>> def make_site(y):
    ...     with pm.Model() as model:
    ...         pg.Loss("fit", pg.losses.squared(y, pm.Normal("mean")))
    ...     return model
    >>> nested = pg.nest({"old": make_site([1, 2]), "new": make_site([3])})
    >>> pg.describe(nested).terms.index.tolist()
    ['old::fit', 'new::fit']
    """
    return finalize_model(
        merge_measures(read_sites(models, check), local=to_names(local)), check=check
    )


def combine(
    models: Models,
    alphas: float | Sequence[float] | Mapping[Any, float] | None = None,
    *,
    lam: float | None = None,
    reference: Model | None = None,
    local: Any = (),
    check: bool = True,
) -> pm.Model:
    r"""Combine models log-linearly (Definition 6 of RR-9613).

    .. math:: \frac{dP}{dQ} \propto \prod_k \Big(\frac{dP_k}{dQ_k}\Big)^{\alpha_k}

    The reference counts once, whatever the number of models.

    Parameters
    ----------
    models : list or dict of pm.Model or bambi.Model
        The keys, or "0", "1", ..., label each model's terms as ``label::name``.
    alphas : float, or sequence or dict of float, optional
        The power of each model, or one for all: any real numbers.
        They are 1 by default, which equals nesting.
    lam : float, optional
        Choose the powers that give the measure of the pooled rows at this λ (Corollary 13).
    reference : pm.Model, optional
        The reference of the result. Without it, the models must have equal priors.
    local : str or sequence of str
        Free variables that are separate in each model. All others are matched by name.
    check : bool, default True
        Search the result for infinite mass, and refuse a bare Bambi backend of unknown coding.

    Returns
    -------
    pm.Model

    See Also
    --------
    nest : Merge models under the innermost prior.
    unlearn : Remove one of the models again.
    federated.run : Combine sites that cannot share their rows.

    Examples
    --------
    >>> def make_site(y):
    ...     with pm.Model() as model:
    ...         pg.Loss("fit", pg.losses.squared(y, pm.Normal("mean")))
    ...     return model
    >>> combined = pg.combine([make_site([1, 2]), make_site([3, 4])], [1, 0.5])
    >>> pg.describe(combined).terms["learning_rate"].tolist()
    [1.0, 0.5]
    """
    sites = read_sites(models, check)
    if lam is not None and alphas is not None:
        raise GibbsError("combine was given both alphas and lam. Give one: lam chooses the powers.")
    powers = (
        _parse_powers(alphas, list(sites)) if lam is None else _compute_pooling_powers(sites, lam)
    )
    measure = merge_measures(
        {label: site.scale_weights(powers[label]) for label, site in sites.items()},
        reference=None if reference is None else read_measure(reference, check=check),
        local=to_names(local),
        equal_priors=True,
    )
    return finalize_model(measure, check=check)


def read_sites(models: Models, check: bool) -> dict[str, Measure]:
    """Read a list or a dict of models, by label."""
    if is_model(models):
        raise GibbsError("Expected a list or a dict of models, but got one model.")
    pairs = list(models.items() if isinstance(models, Mapping) else enumerate(models))
    if not pairs:
        raise GibbsError("Expected at least one model, but got none.")
    sites: dict[str, Measure] = {}
    for key, model in pairs:
        label = str(key)
        if not label or label in sites or "/" in label or SEPARATOR in label or label.endswith(":"):
            raise GibbsError(
                f"{label!r} cannot label a model. Labels must be distinct and not empty, hold "
                "neither '/' nor '::', and not end with ':'."
            )
        if model is None:
            raise GibbsError(f"The model {label!r} is None. Does its function return the model?")
        try:
            sites[label] = read_measure(model, check=check)
        except GibbsError as error:
            raise GibbsError(f"In the model {label!r}: {error}") from error
    return sites


def _parse_powers(alphas: Any, labels: list[str]) -> dict[str, float]:
    if np.ndim(alphas) == 0 and not hasattr(alphas, "items"):
        return dict.fromkeys(labels, 1.0 if alphas is None else validate_number(alphas, "alphas"))
    if hasattr(alphas, "items"):
        powers = {str(label): alpha for label, alpha in alphas.items()}
    else:
        powers = dict(zip(labels, alphas)) if np.ndim(alphas) and len(alphas) == len(labels) else {}
    if powers.keys() != set(labels):
        raise GibbsError(
            f"alphas must hold one power for each of the models {format_names(labels)}."
        )
    return {label: validate_number(powers[label], f"The power of {label!r}") for label in labels}


def _compute_pooling_powers(sites: dict[str, Measure], lam: float) -> dict[str, float]:
    lam = validate_number(lam, "lam")
    if lam == 0:
        raise GibbsError("lam is zero. Give a small non-zero number.")
    total = sum(counts.sum() for site in sites.values() for counts in site.counts.values())
    return {
        label: 1 / (max(total, 1) * lam * get_row_weight(label, site))
        for label, site in sites.items()
    }


def get_row_weight(label: str, site: Measure) -> float:
    """Return the one weight that all of a site's rows have, as pooling needs."""
    if find_adjusted_points(site.graphs):
        raise GibbsError(
            f"A sandwich calibration has adjusted the loss of {label!r} to suit its own rows, so "
            "no power gives the pooled measure. Combine the models as they were, and calibrate "
            "the result."
        )
    for name in site.terms:
        if site.is_summed(name):
            raise GibbsError(
                f"The loss {name!r} of {label!r} is one number, so its count of rows is unknown "
                "and it cannot be pooled. Give the pointwise losses, or choose the powers with "
                "alphas."
            )
    row_weights = (
        site.weights[name][counts > 0] / counts[counts > 0] for name, counts in site.counts.items()
    )
    weights = np.concatenate([np.empty(0), *row_weights])
    if not weights.size:
        return 1.0
    if weights[0] == 0 or not np.allclose(weights, weights[0], rtol=1e-9, atol=0):
        raise GibbsError(
            f"The rows of {label!r} have weights from {weights.min():g} to {weights.max():g}, so "
            "no one power gives them the weight of the pooled rows. Choose the powers with "
            "alphas."
        )
    return float(weights[0])
