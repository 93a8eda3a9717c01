"""Verifying that the draws that a user passes belong to the model that is passed with them."""

from typing import Any

import numpy as np

from pymc_gibbs.density.density import Density
from pymc_gibbs.errors import GibbsError
from pymc_gibbs.numerics.replicates import compute_replicated_mean
from pymc_gibbs.sampling.draws import to_points
from pymc_gibbs.sampling.smc_setup import make_tempering_kernel

MIN_DRAWS = 64
# The stored log density is compared at this many draws, and may differ by this many nats.
COMPARED_DRAWS, TOLERANCE = 64, 1e-3
# Statistics of PyMC's other step methods. Beside them, lp is that of a half-finished step.
COMPOUND_STEP = {"accepted", "nstep_in", "p_jump"}
# In standard errors, and high because a false alarm would stop honest work.
MAX_Z_SCORE = 6
# Each round leaves at most 0.3 of any error that the draws had.
ROUNDS = 3


def get_verified_points(
    density: Density, idata: Any, rng: np.random.Generator, model_name: str = "model"
) -> np.ndarray:
    """Return a posterior as points of shape (chains, draws, size), that are this density's.

    The log density that a sampler stored with its draws decides that exactly. Draws without one are
    moved by MCMC until they are decorrelated, and are rejected if their distribution changed.
    """
    points = to_points(density, idata)
    flat = points.reshape(-1, density.size)
    if len(flat) < MIN_DRAWS:
        raise GibbsError(f"idata has {len(flat)} draws, but at least {MIN_DRAWS} are needed.")
    if get_matching_logp(density, idata, points) is not None:
        return points
    has_stored_logp = (
        _get_stored_logp(idata, points) is not None
        and COMPOUND_STEP.isdisjoint(idata["sample_stats"])
        and density.geometry.continuous_mask.all()
    )
    moved = None if has_stored_logp else _move_draws(density, flat, rng)
    if moved is None:
        raise GibbsError(
            f"The draws do not come from {model_name}: they do not fit its density. Pass the model "
            "that was sampled, with the data and the weights that it had then. For Bambi's draws, "
            "that is the bambi.Model itself."
        )
    return moved.reshape(points.shape)


def _get_stored_logp(idata: Any, points: np.ndarray) -> np.ndarray | None:
    statistics = idata.children.get("sample_stats", {})
    stored = next((statistics[name] for name in ("lp", "logp") if name in statistics), None)
    return None if stored is None or stored.shape != points.shape[:2] else stored.to_numpy().ravel()


def get_matching_logp(density: Density, idata: Any, points: np.ndarray) -> np.ndarray | None:
    """Return the stored log density of `points`, if it is that of `density` up to a constant."""
    if (stored := _get_stored_logp(idata, points)) is None:
        return None
    chosen = np.linspace(0, len(stored) - 1, COMPARED_DRAWS).astype(int)
    logp = density.evaluate(points.reshape(len(stored), -1)[chosen], gradient=False).logp
    # NumPyro stores the potential energy, and a file may hold single precision.
    tolerance = TOLERANCE + 4 * np.finfo(stored.dtype).eps * np.abs(stored[chosen]).max()
    with np.errstate(invalid="ignore"):
        signs = [sign for sign in (1, -1) if np.std(logp - sign * stored[chosen]) < tolerance]
    return signs[0] * stored if signs else None


def _move_draws(
    density: Density, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Move the draws by MCMC, which leaves the right distribution as it is. None if it did not."""
    before = density.evaluate(points, gradient=False).logp
    if not np.isfinite(before).all():
        return None
    population = make_tempering_kernel(density, rng).make_population(points, 1.0)
    for _ in range(ROUNDS):
        population.burn_in()
    center, scale = points.mean(axis=0), np.maximum(points.std(axis=0), 1e-300)
    old, new = (np.clip((batch - center) / scale, -9, 9) for batch in (points, population.points))
    changes = [new - old, (np.abs(new) - np.abs(old)).mean(axis=1), population.state.logp - before]
    means = compute_replicated_mean(np.column_stack(changes))
    errors = np.sqrt((len(means) - 2) * means[1:].var(axis=0))
    return None if (np.abs(means[0]) > MAX_Z_SCORE * errors + 0.03).any() else population.points
