"""Writing a solution as a PyMC model, if ``pm.sample`` can sample it reliably."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax

from pymc_gibbs.divergences.families import KL
from pymc_gibbs.divergences.problem import RegularizationProblem
from pymc_gibbs.divergences.solver import DensityRatio, Solution
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.losses.inputs import Tensor
from pymc_gibbs.measure.markers import NonGibbsFactor
from pymc_gibbs.measure.writing import to_model
from pymc_gibbs.numerics.modes import MIN_BARRIER, compute_barriers

# In nats: how far a solution may be from the nearest Gibbs measure, which has a single scale.
MAX_GIBBS_DISTANCE = 0.1
# The fraction of the nearest Gibbs measure that may lie where the solution is zero.
MAX_CLIPPED_MASS = 0.002
MAX_CATEGORICAL_STATES = 64
KNOTS = 4000


def build_solution_model(problem: RegularizationProblem, solution: Solution) -> pm.Model:
    """Return a model with the solution's density, or raise if MCMC on it would be biased."""
    ratio = solution.ratio
    if ratio.divergence.name == KL.name and type(ratio.divergence) is type(KL):
        return to_model(problem.measure.scale_weights(problem.measure.lam / ratio.lam))
    if reason := _explain_mcmc_failure(problem, solution):
        raise GibbsError(
            f"pm.sample cannot be trusted with this solution, because {reason}. Use its .sample()."
        )
    # β is valid only for the current data, so the model stores them as constants.
    density = problem.smc.density
    measure, estimator = density.measure, problem.smc.estimator
    totals = [
        -term.build_log_factor(measure.build_loss(term)).sum() for term in measure.terms.values()
    ]
    excess = pt.add(0.0, *totals) * problem.measure.lam - problem.distribution.min_risk
    factor = (
        _build_table_factor(problem, ratio, excess)
        if estimator.exact
        else _build_spline_factor(problem, ratio, excess)
    )
    log_weights = estimator.log_mass + ratio.compute_log(problem.compute_log_excess(estimator.loss))
    typical = np.argsort(estimator.loss)[
        np.searchsorted(np.cumsum(softmax(log_weights)[np.argsort(estimator.loss)]), 0.3)
    ]
    start = density.space.constrain(estimator.points[[typical]])
    solved = replace(
        measure,
        parameters={
            name: replace(p, initval=start[name][0]) for name, p in measure.parameters.items()
        },
        terms={},
        data={},
        unclassified={"density_ratio": NonGibbsFactor()(factor)},
    )
    return to_model(solved.substitute(measure.observations))


def _explain_mcmc_failure(problem: RegularizationProblem, solution: Solution) -> str | None:
    if solution.atom[0] > 0:
        return "it has an atom, which no density describes"
    smc = problem.smc
    log_excess, log_q, log_p = solution.ratio.compute_log_masses(problem.distribution)
    if smc.exact and len(log_q) <= MAX_CATEGORICAL_STATES:
        # PyMC proposes every state of one Categorical, but only the neighbours of other integers.
        name = next(iter(problem.measure.names)).owner.op.name
        if smc.density.size == 1 and name in ("categorical", "bernoulli"):
            return None
    if smc.has_mode_jumps:
        return "the loss has separate minima"
    if not smc.exact and _has_separate_modes(problem, solution.ratio):
        return "it has separate modes"
    if not problem.bounded:
        return "the loss is unbounded below"

    present = np.isfinite(log_p)
    excess, p = np.exp(log_excess), softmax(log_p[present])

    def compute_gibbs_logp(log_power: float) -> np.ndarray:
        log_weights = log_q - np.exp(log_power) * excess
        return log_weights - logsumexp(log_weights)

    center = -np.log(max(p @ excess[present], 1e-300))
    nearest = minimize_scalar(
        lambda log_power: p @ (log_p[present] - compute_gibbs_logp(log_power)[present]),
        bounds=(center - 15, center + 15),
    )
    if nearest.fun > MAX_GIBBS_DISTANCE:
        return "it is a narrow spike on a wide slab, and a chain would stay on one of them"
    if np.exp(compute_gibbs_logp(nearest.x)[~present]).sum() > MAX_CLIPPED_MASS:
        return "its density ends at a hard edge, where a chain gets stuck"
    return None


def _has_separate_modes(problem: RegularizationProblem, ratio: DensityRatio) -> bool:
    density, estimator = problem.smc.density, problem.smc.estimator

    def compute_logp(points: np.ndarray) -> np.ndarray:
        state = density.evaluate(points, gradient=False)
        return state.log_reference + ratio.compute_log(problem.compute_log_excess(state.loss))

    rng = np.random.default_rng(problem.seed)
    weights = softmax(
        estimator.log_mass + ratio.compute_log(problem.compute_log_excess(estimator.loss))
    )
    points = rng.choice(estimator.points, 200, p=weights)
    return bool(
        compute_barriers(
            compute_logp, points[1:], points[0], density.geometry.continuous_mask
        ).max()
        > 2 * MIN_BARRIER
    )


def _build_table_factor(
    problem: RegularizationProblem, ratio: DensityRatio, excess: Tensor
) -> Tensor:
    values = np.unique(problem.distribution.excess)
    with np.errstate(divide="ignore"):
        logs = ratio.compute_log(np.log(values))
    return pt.as_tensor(logs)[(excess > (values[1:] + values[:-1]) / 2).sum()]


def _build_spline_factor(
    problem: RegularizationProblem, ratio: DensityRatio, excess: Tensor
) -> Tensor:
    """Interpolate log dP/dQ, since it need not have a closed form that PyTensor knows."""
    law = problem.distribution
    unit = ratio.lam * min(1.0, np.exp(ratio.shift) if ratio.divergence.has_pole else 1.0)
    top = np.log1p(10 * law.excess[np.isfinite(law.excess)].max() / unit)
    knots = np.linspace(0, top, KNOTS)
    with np.errstate(divide="ignore"):
        logs = ratio.compute_log(np.log(unit * np.expm1(knots)))
    knots = knots[np.isfinite(logs)]
    coefficients = CubicSpline(knots, logs[: len(knots)]).c.T
    position = pt.log1p(pt.maximum(excess, 0) / unit)
    index = pt.clip(pt.switch(position < top, position, 0) // knots[1], 0, len(knots) - 2).astype(
        "int64"
    )
    offset, (cubic, square, linear, constant) = (
        position - index * knots[1],
        pt.as_tensor(coefficients)[index],
    )
    value = ((cubic * offset + square) * offset + linear) * offset + constant
    return pt.switch(position <= knots[-1], value, -np.inf)
