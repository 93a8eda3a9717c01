"""Minimizing the expected risk plus λ times an f-divergence from the reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy.special import softmax

from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.divergences import mixture
from pymc_gibbs.divergences.as_model import build_solution_model
from pymc_gibbs.divergences.families import NAMED, Divergence
from pymc_gibbs.divergences.problem import RegularizationProblem
from pymc_gibbs.divergences.solver import Solution, compute_critical_lam, solve_for_beta
from pymc_gibbs.errors import ConvergenceError, GibbsError, NoSolutionError, format_names
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.measure.validation import validate_number
from pymc_gibbs.numerics.replicates import to_estimate
from pymc_gibbs.results import CloudpickleMixin, Estimate, PrintableResult
from pymc_gibbs.sampling.draws import (
    Seed,
    count_total_draws,
    make_dataset,
    make_generator,
    to_datatree,
)
from pymc_gibbs.sampling.progress import track_computation

# Within this many standard errors of the critical λ, existence is left undecided.
UNDECIDED_Z_SCORE = 3


@dataclass(frozen=True, eq=False)
class Atom:
    """The point mass of a relaxed solution.

    Attributes
    ----------
    mass : Estimate
    place : xarray.Dataset
        The value of each variable at the minimizer of the risk.
    """

    mass: Estimate
    place: xr.Dataset


@dataclass(frozen=True, eq=False, repr=False)
class Regularization(CloudpickleMixin, PrintableResult):
    """The result of `regularize`.

    Attributes
    ----------
    name : str
        The name of the divergence.
    lam : float
    beta : Estimate
        The normalizing constant of Theorem 3.1: f'(dP/dQ) = -(β + L)/λ.
    risk : Estimate
        E_P[L].
    divergence : Estimate
        D_f(P‖Q).
    lam_critical : Estimate
        The smallest λ with a solution, which is 0 if every λ has one.
    atom : Atom or None
        The point mass of a relaxed solution.
    """

    name: str
    lam: float
    beta: Estimate
    risk: Estimate
    divergence: Estimate
    lam_critical: Estimate
    atom: Atom | None
    _problem: RegularizationProblem
    _solution: Solution

    def regularize(
        self, divergence: str | Divergence, *, lam: float | None = None, relaxed: bool = False
    ) -> Regularization:
        """Solve another problem for the same model, reusing its runs.

        The arguments are those of `regularize`. By default `lam` stays as it is here.
        """
        return _solve_problem(
            self._problem,
            _get_divergence(divergence),
            _validate_lam(self.lam if lam is None else lam),
            relaxed,
        )

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        random_seed: Seed = None,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Draw from the solution, whatever its shape.

        Parameters
        ----------
        draws, chains : int
            The shape of the sample.
        random_seed : int or Generator, optional
            By default, derived from the seed of `regularize`.
        progressbar : bool, default True

        Returns
        -------
        xarray.DataTree

        See Also
        --------
        Regularization.quantiles : Quantiles of each variable under the solution.
        Regularization.model : The solution as a PyMC model.
        """
        rng = make_generator(self._problem.seed if random_seed is None else random_seed)
        with track_computation("Drawing", progressbar and not self._problem.smc.exact):
            points = mixture.draw_solution(
                self._problem, self._solution, count_total_draws(draws, chains), rng
            )
        return to_datatree(self._problem.smc.density, points.reshape(chains, draws, -1))

    def quantiles(
        self,
        probs: float | Sequence[float] = (0.025, 0.25, 0.5, 0.75, 0.975),
        *,
        draws: int = 500,
        random_seed: Seed = None,
    ) -> xr.Dataset:
        """Estimate the quantiles of each variable under the solution, with its atom if it has one.

        Parameters
        ----------
        probs : float or sequence of float, optional
            Between 0 and 1. By default, the median and the central 50% and 95% intervals.
        draws : int, default 500
            The draws in each of the four chains that `sample` makes for this.
        random_seed : int or Generator, optional
            By default, derived from the seed of `regularize`.

        Returns
        -------
        xarray.Dataset
            Each variable, over the dim ``quantile`` and its own dims.
        """
        levels = np.atleast_1d(probs)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise GibbsError(f"probs must lie between 0 and 1, but is {probs}.")
        posterior = self.sample(draws, random_seed=random_seed, progressbar=False)["posterior"]
        return posterior.dataset.astype(float).quantile(levels, ("chain", "draw")).drop_attrs()

    @property
    def model(self) -> pm.Model:
        """The solution as a model. It raises where ``pm.sample`` would miss part of the mass."""
        return build_solution_model(self._problem, self._solution)

    @cached_property
    def probabilities(self) -> xr.DataArray:
        """On a finite support, the probability of each state, with a dim for each scalar."""
        problem = self._problem
        estimator, space = problem.smc.estimator, problem.smc.density.space
        if not estimator.exact:
            raise GibbsError("Only a finite support has probabilities. Use .sample() instead.")
        dims = [
            f"{name}[{', '.join(map(str, index))}]" if shape else name
            for name, shape in space.shapes.items()
            for index in np.ndindex(shape)
        ]
        labels, positions = zip(
            *(np.unique(column, return_inverse=True) for column in estimator.points.astype(int).T)
        )
        table = np.zeros([len(values) for values in labels])
        table[positions] = softmax(
            estimator.log_mass
            + self._solution.ratio.compute_log(problem.compute_log_excess(estimator.loss))
        )
        return xr.DataArray(table, dict(zip(dims, labels)), dims, name="probability")

    def _get_sections(self) -> list[str | pd.DataFrame]:
        rows = {"beta": self.beta, "risk": self.risk, "divergence": self.divergence}
        if self.lam_critical.value:
            rows["lam_critical"] = self.lam_critical
        if self.atom is not None:
            rows["atom"] = self.atom.mass
        table = pd.DataFrame([(e.value, e.se) for e in rows.values()], list(rows), ["value", "se"])
        kind = "Solution" if self.atom is None else "Relaxed solution"
        return [f"{kind} for {self.name} at λ = {self.lam:.6g}", table]


@guard_evaluation
def regularize(
    model: Model,
    divergence: str | Divergence,
    *,
    lam: float | None = None,
    relaxed: bool = False,
    draws: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Regularization:
    r"""Minimize the expected risk plus an f-divergence from the reference (RR-9521, Theorem 3.1).

    .. math:: \min_P\; E_P[L] + \lambda\, E_Q\big[f(dP/dQ)\big]

    Parameters
    ----------
    model : pm.Model or bambi.Model
        Gives the risk L = Σwℓ/Σw and the reference Q, which must be proper.
    divergence : str or FDivergence
        "kl", "reverse_kl", "jeffreys", "hellinger", "jensen_shannon" or "chi_squared".
    lam : float, optional
        Positive. By default, the model's λ.
    relaxed : bool, default False
        Where there is no solution, return the limit of a minimizing sequence: a density, plus an
        atom at the minimizer of the risk.
    draws : int, optional
        The number of draws in each run. The default decreases with the model's size.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    Regularization

    Raises
    ------
    NoSolutionError
        If λ is below the critical value, which reverse KL, Hellinger and Jensen-Shannon can have.
    ConvergenceError
        If λ is too close to that value to decide whether a solution exists.

    See Also
    --------
    FDivergence : Define another divergence.
    plot_divergences : Compare the solutions for several divergences.
    renormalize : Change λ under the KL divergence, with no sampling.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> solution = pg.regularize(model, "jeffreys", random_seed=1, progressbar=False)
    >>> idata = solution.sample(random_seed=1, progressbar=False)
    """
    family, measure = _get_divergence(divergence), read_measure(model)
    if np.isnan(measure.lam):
        raise GibbsError(
            "regularize needs terms whose weights have one sign, but the model's are absent or "
            "mixed, so it has no risk. See pg.describe(model)."
        )
    lam = _validate_lam(measure.lam if lam is None else lam)
    problem = RegularizationProblem.from_measure(
        measure.scale_weights(np.sign(measure.lam)), make_generator(random_seed), draws, progressbar
    )
    return _solve_problem(problem, family, lam, relaxed)


def _get_divergence(divergence: str | Divergence) -> Divergence:
    if isinstance(divergence, Divergence):
        return divergence
    if not isinstance(divergence, str) or divergence not in NAMED:
        raise GibbsError(
            f"divergence must be one of {format_names(NAMED)} or a pg.FDivergence, but is "
            f"{divergence!r}."
        )
    return NAMED[divergence]


def _validate_lam(lam: float) -> float:
    if not validate_number(lam, "lam") > 0:
        raise GibbsError(f"regularize needs a positive λ, but it is {lam:g}. Pass a positive lam=.")
    return float(lam)


def _solve_problem(
    problem: RegularizationProblem, family: Divergence, lam: float, relaxed: bool
) -> Regularization:
    if family.has_pole and not problem.bounded:
        raise NoSolutionError(
            f"The risk is unbounded below, so {family.name} has no solution at any λ. Use a loss "
            "that is bounded below, or kl, jeffreys or chi_squared.",
            np.inf,
        )
    problem = problem.extend_to(lam)
    if family.has_pole and not problem.minimum.converged:
        raise ConvergenceError(
            f"Whether {family.name} has a solution depends on the loss very near its minimum, "
            "which could not be resolved. Subtract any large constant from the loss, put the "
            "variables on similar scales, or use kl, jeffreys or chi_squared."
        )
    critical = to_estimate(compute_critical_lam(problem.distribution, family))
    if not relaxed:
        _require_solution(family, lam, critical)
    solution = solve_for_beta(problem.distribution, family, lam, relaxed=lam < critical.value)
    if not np.isfinite(solution.divergence[0]):
        raise NoSolutionError(
            f"The loss is infinite on part of the reference, and {family.name} is infinite for any "
            "measure that avoids it. Narrow the reference, or use another divergence.",
            np.inf,
        )
    atom = None
    if lam < critical.value:
        density = problem.smc.density
        location = {
            n: v[0] for n, v in density.space.constrain(problem.minimum.point[None]).items()
        }
        atom = Atom(
            to_estimate(solution.atom), make_dataset(density.measure, location, []).drop_attrs()
        )
    beta, risk, value = map(to_estimate, (solution.beta, solution.risk, solution.divergence))
    return Regularization(family.name, lam, beta, risk, value, critical, atom, problem, solution)


def _require_solution(family: Divergence, lam: float, critical: Estimate) -> None:
    if abs(lam - critical.value) < UNDECIDED_Z_SCORE * critical.se:
        raise ConvergenceError(
            f"λ = {lam:g} is too close to the critical λ = {critical} to tell whether "
            f"{family.name} has a solution. Raise lam or draws, or pass relaxed=True, which is "
            "right on both sides."
        )
    if lam < critical.value:
        raise NoSolutionError(
            f"{family.name} has no solution at λ = {lam:g}: below the critical λ = {critical}, "
            "ever better measures pile their mass on the minimizer. Raise lam, pass relaxed=True "
            "for that limit, or use kl, jeffreys or chi_squared, which always have a solution.",
            critical.value,
            critical.se,
        )
