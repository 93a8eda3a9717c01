"""Robust intervals: an affine adjustment that gives the pooled loss the sandwich's Hessian.

The adjusted loss is that of Chandler and Bate (2007), ℓ(θ̂ + C(θ − θ̂)), whose Hessian is
H J⁻¹ H. The prior stays as it is.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special, stats

from pymc_gibbs.calibration.frame import DRAWS_PER_COORDINATE, FEWEST_DRAWS, Frame, spaced
from pymc_gibbs.calibration.latent import UnitLosses
from pymc_gibbs.calibration.quantities import Quantities
from pymc_gibbs.calibration.report import NOTABLE_SHARE
from pymc_gibbs.calibration.reshaping import reshaped
from pymc_gibbs.calibration.sandwich import Sandwich
from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files.message import Share
from pymc_gibbs.federated.files.sums import ShareSums
from pymc_gibbs.federated.server.pooled import TERM, SurrogatePosterior, SurrogateSampler
from pymc_gibbs.federated.surrogate.surrogate import unpack_triangle
from pymc_gibbs.graph.traversal import get_inputs
from pymc_gibbs.measure.markers import Approximation
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.sandwich import Scores
from pymc_gibbs.sampling.posterior import draw_posterior

# The lower bound on each direction's variance, as a fraction of its unadjusted variance.
MIN_VARIANCE_RATIO = 1e-6
# The draws of a symmetric posterior show less skewness than this by chance.
MAX_SKEWNESS = 0.3


def sample_robust_posterior(
    sampler: SurrogateSampler, plain: SurrogatePosterior, shares: Sequence[Share], sums: ShareSums
) -> tuple[SurrogatePosterior, list[str]]:
    """Sample with the sandwich covariance of the units' scores. Also return the cautions."""
    density, points, one = plain.density, plain.chains.flat, np.zeros(1, int)
    frame = Frame.of(UnitLosses(density, one, np.ones(density.size, bool), []), points)
    if not len(frame.shares):
        return plain, []
    # The scores are gradients in the request's z, and are needed along the axes of the loss.
    [(basis, columns, _)] = sampler.pooled.components
    z = basis.whiten(sampler.pooled.constrain(points)[:, columns])
    change = np.linalg.lstsq(frame.coordinates(points), z - z.mean(axis=0))[0]
    change = change[: len(frame.shares)] / np.sqrt(frame.shares)[:, None]
    ratios, axes = np.linalg.eigh(change @ _estimate_score_covariance(shares, sums) @ change.T)
    # Where the prior dominates, as for a level with no events, the scores vanish although the data
    # are uninformative. The prior's fraction of the precision bounds such a variance from below.
    prior_fraction = np.maximum(1 - frame.shares @ axes**2, MIN_VARIANCE_RATIO)
    variances = np.maximum(ratios, prior_fraction * ratios.mean())
    is_nonlinear, cautions = _find_nonlinear_axes(density, frame, points, axes, variances)
    # If it is skewed too, narrowing toward the mean would leave the loss's minimum outside.
    is_skewed = np.abs(stats.skew(frame.coordinates(points)[:, : len(axes)] @ axes)) > MAX_SKEWNESS
    root = axes * np.sqrt(np.maximum(variances, (is_nonlinear & is_skewed) * max(ratios.mean(), 1)))
    scores = Scores(root.T, np.ones(len(root)), root[:0], one[:0], root[:0])
    sandwich = Sandwich(frame, scores, root @ root.T, root @ root.T, root[:, :0])

    measure = reshaped(plain.measure, density.space, sandwich)
    term = measure.terms[TERM]
    term = replace(term, source=Approximation(False)(*get_inputs(term.source)))
    measure, target = replace(measure, terms={TERM: term}), sandwich.target
    density = Density(measure)
    start = Gaussian(frame.centre + frame.axes @ target.mean, frame.axes @ target.root)
    chains = draw_posterior(density, sampler.rng, gaussian=start, **sampler.settings)
    return replace(plain, measure=measure, density=density, chains=chains), cautions


def _find_nonlinear_axes(
    density: Density, frame: Frame, points: np.ndarray, axes: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Mark the axes along which the gradient is further from linear than it varies between samples.

    A sandwich takes it to be linear, so also return a caution that names the variables concerned.
    """
    points = spaced(points, FEWEST_DRAWS + DRAWS_PER_COORDINATE * density.size)
    design = np.column_stack([np.ones(len(points)), frame.coordinates(points)])
    gradients = density.compute_total_loss(points, gradient=True)[:, 1:] @ frame.loss_axes @ axes
    is_nonlinear = (gradients - design @ np.linalg.lstsq(design, gradients)[0]).var(
        axis=0
    ) > variances
    if not is_nonlinear.any():
        return is_nonlinear, []
    quantities = Quantities.of(
        density, [*density.measure.deterministics, *density.measure.parameters]
    )
    values = np.nan_to_num(quantities(points), posinf=0, neginf=0)
    loadings = np.linalg.lstsq(design, values - values[0])[0][1 : len(axes) + 1]
    explained = np.square(axes[:, is_nonlinear].T @ loadings).sum(axis=0)
    fractions = explained / np.maximum(values.var(axis=0), 1e-300)
    names = np.compress(
        fractions >= min(NOTABLE_SHARE, fractions.max()), quantities.labels
    ).tolist()
    return is_nonlinear, [
        f"The interval of {format_names(names)} may not hold its level, since the loss is far from "
        "quadratic over the posterior. Merge a level with no events or with one unit, add uniform "
        "noise to a quantile's tied values, or lower a λ that is far too large for the outcome."
    ]


def _estimate_score_covariance(shares: Sequence[Share], sums: ShareSums) -> np.ndarray:
    """J, with the usual corrections for few units: Stata's factor, and Student's t at 95%."""
    if coupled := [share.site for share in shares if not share.units]:
        raise GibbsError(
            f"The loss at {format_names(coupled)} has no independent rows that can be told apart, "
            "or is infinite near the posterior, so it has no robust intervals. Give the pointwise "
            "losses, with groups= if rows depend on each other, and with dims= if several terms "
            "have equally many rows. Or leave out robust=True."
        )
    units, rank = sum(share.units for share in shares), len(sums.gradient)
    if units <= rank + 1:
        raise GibbsError(
            f"Robust intervals for {rank} parameters need more than the study's {units} "
            "independent units. Leave out robust=True."
        )
    elements = max(sum(share.n or 0 for share in shares), units)
    factor = units / (units - 1) * (elements - 1) / (elements - rank)
    factor *= (special.stdtrit(units - 1, 0.975) / special.ndtri(0.975)) ** 2
    return factor * (
        unpack_triangle(sums.products) - np.outer(sums.gradient, sums.gradient) / units
    )
