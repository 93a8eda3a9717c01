"""Drawing from a solution as a mixture over the stages of the SMC run.

A solution can be a narrow spike on a wide slab, on which NUTS does not mix. Each stage, however,
has one scale. So the draws are allocated to the stages by weight, and moved within each.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_gibbs.divergences.problem import RegularizationProblem
from pymc_gibbs.divergences.solver import DensityRatio, Solution, solve_for_beta
from pymc_gibbs.numerics.moves import FixedPowerTarget
from pymc_gibbs.numerics.target import Evaluation
from pymc_gibbs.numerics.weights import resample_indices

# The fraction of the draws that may fall below the last stage, and be represented by it.
UNRESOLVED = 1e-3
SWEEPS = 4


def draw_solution(
    problem: RegularizationProblem, solution: Solution, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` points from a solution, in random order."""
    ratio, atom = solution.ratio, solution.atom[0]
    if problem.smc.exact:
        estimator = problem.smc.estimator
        return rng.choice(
            estimator.points,
            count,
            p=softmax(
                estimator.log_mass + ratio.compute_log(problem.compute_log_excess(estimator.loss))
            ),
        )
    while _compute_log_mass_below_cut(problem, ratio) > np.log(UNRESOLVED):
        deeper = problem.extend_by(1e3 if problem.distribution.exponent < 3 else 10)
        if deeper is problem:
            break
        problem = deeper
        ratio = solve_for_beta(
            problem.distribution, ratio.divergence, ratio.lam, relaxed=atom > 0
        ).ratio
    points = np.tile(problem.minimum.point, (count, 1))
    if continuous_count := rng.binomial(count, 1 - atom):
        points[:continuous_count] = _draw_continuous_part(problem, ratio, continuous_count, rng)
    return rng.permutation(points)


def _compute_log_mass_below_cut(problem: RegularizationProblem, ratio: DensityRatio) -> float:
    """Return the log probability of the part that the power law approximates."""
    distribution = problem.distribution
    return (
        float(logsumexp(ratio.compute_log_masses(distribution)[2][len(distribution.excess) :]))
        if distribution.cut
        else -np.inf
    )


def _draw_continuous_part(
    problem: RegularizationProblem, ratio: DensityRatio, count: int, rng: np.random.Generator
) -> np.ndarray:
    smc, distribution = problem.smc, problem.distribution
    estimator = smc.estimator
    core = (
        _compute_log_mass_below_cut(problem, ratio) - distribution.log_mass[-1]
        if distribution.cut
        else 0.0
    )

    def compute_log_ratio(loss: np.ndarray) -> np.ndarray:
        log_excess = problem.compute_log_excess(loss)
        return np.where(np.exp(log_excess) < distribution.cut, core, ratio.compute_log(log_excess))

    order = np.argsort(estimator.loss)
    order = order[np.isfinite(estimator.loss[order])]
    losses, masses = estimator.loss[order], estimator.log_mass[order]

    def compute_log_weight(loss: np.ndarray) -> np.ndarray:
        return compute_log_ratio(loss) + np.interp(loss, losses, masses)

    chosen = resample_indices(estimator.log_mass + compute_log_ratio(estimator.loss), count, rng)
    points = estimator.points[chosen]
    for stage in smc.stages:
        in_stage = estimator.powers[chosen] == stage.alpha
        if len(np.unique(chosen[in_stage])) < 0.98 * in_stage.sum() or in_stage.sum() > 0.05 * len(
            stage.loss
        ):
            kernel = smc.fork(rng).kernel
            population = kernel.make_population(
                stage.points[:: max(1, len(stage.loss) // kernel.particles)], stage.alpha
            )
            population.burn_in(max_sweeps=4)
            population.reset_particles(
                points[in_stage], _reweight_target(population.target, compute_log_weight)
            )
            points[in_stage] = population.record_draws(2, thin=SWEEPS)[0][1::2]
    return points


def _reweight_target(
    target: FixedPowerTarget, log_weight: Callable[[np.ndarray], np.ndarray]
) -> FixedPowerTarget:
    """Multiply a stage's density by a slowly varying weight, which its gradient can ignore."""

    def evaluate_reweighted(points: np.ndarray, *, gradient: bool = True) -> Evaluation:
        state = target(points, gradient=gradient)
        return state._replace(logp=state.logp + log_weight(state.loss))

    return evaluate_reweighted
