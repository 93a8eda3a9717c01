"""Moving the draws of one model to another."""

import numpy as np
import xarray as xr

from pymc_gibbs.density.density import Density
from pymc_gibbs.density.propriety import check_density_is_proper
from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.measure.reading import Model, read_measure
from pymc_gibbs.numerics.gaussian import Gaussian
from pymc_gibbs.numerics.independence import PILOT_DRAWS
from pymc_gibbs.numerics.modes import perturb_draws
from pymc_gibbs.numerics.weights import compute_ess_fraction, resample_indices, smooth_log_weights
from pymc_gibbs.sampling.chains import Chains
from pymc_gibbs.sampling.convergence import report_convergence
from pymc_gibbs.sampling.draws import Seed, make_generator
from pymc_gibbs.sampling.independence import fit_gaussian_approximation, sample_independence
from pymc_gibbs.sampling.matching import get_matching_logp, get_verified_points
from pymc_gibbs.sampling.modes import find_missed_modes
from pymc_gibbs.sampling.posterior import build_datatree, draw_posterior
from pymc_gibbs.sampling.progress import ProgressCallback, track_computation
from pymc_gibbs.sampling.smc_setup import make_tempering_kernel

# Reweighting is enough while the weights have a finite variance, and keep this fraction of the
# draws.
MAX_PARETO_K = 0.5
MIN_ESS_FRACTION = 0.6
# If the target allows less than this fraction of the draws, they say too little about it.
MIN_SUPPORTED_FRACTION = 0.1


@guard_evaluation
def update(
    idata: xr.DataTree,
    source: Model,
    target: Model,
    *,
    random_seed: Seed = None,
    progressbar: bool = True,
    check: bool = True,
) -> xr.DataTree:
    r"""Turn draws of one model into draws of another: retemper, add data or forget data.

    Each draw gets the importance weight

    .. math:: w(\theta) \propto p_\text{target}(\theta) / p_\text{source}(\theta).

    Close models need only reweighting. Otherwise a target that is near Gaussian is drawn by
    independent proposals, whose fit starts from the old draws, and any other by tempered steps with
    MCMC moves. If the target has other variables, a wider support or a new mode, the old draws
    cannot lead there, and the target is sampled as by `sample`.

    Parameters
    ----------
    idata : xarray.DataTree
        Draws of `source`.
    source, target : pm.Model or bambi.Model
    random_seed : int or Generator, optional
    progressbar : bool, default True
    check : bool, default True
        Search the target for infinite mass.

    Returns
    -------
    xarray.DataTree
        As many draws as `idata` has. Copies of a draw are adjacent, so ArviZ's effective sample
        size accounts for them. ``posterior.attrs["update"]`` names the method used.

    See Also
    --------
    sample : Draw from a model without earlier draws.
    renormalize, nest, unlearn : Build the `target` model.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     fit = pg.Loss("fit", pg.losses.squared([1, 2, 3], pm.Normal("mean")) / 2)
    >>> options = {"random_seed": 1, "progressbar": False}
    >>> moved = pg.update(pg.sample(model, **options), model, pg.renormalize(model, 1.1), **options)
    >>> moved.posterior.attrs["update"]
    'reweighted'
    """
    rng = make_generator(random_seed)
    old, new = (
        Density(read_measure(model, unclassified=True, check=check)) for model in (source, target)
    )
    if check:
        check_density_is_proper(new)
    with track_computation("Updating", progressbar) as report:
        points = get_verified_points(old, idata, rng, "source")
        chains, draws, _ = points.shape
        logp = get_matching_logp(old, idata, points)
        if logp is None or logp.dtype != np.float64:
            logp = old.evaluate(points.reshape(-1, old.size), gradient=False).safe_logp
        run, route = _transport_draws(old, new, points, logp, rng, report)
    if run is None:
        run = draw_posterior(new, rng, draws=draws, chains=chains, progressbar=progressbar)
    result = build_datatree(new, run)
    result["posterior"].attrs["update"] = route
    report_convergence(result, new, run.points, run.missed)
    return result


def _transport_draws(
    old: Density,
    new: Density,
    chains: np.ndarray,
    old_logp: np.ndarray,
    rng: np.random.Generator,
    report: ProgressCallback,
) -> tuple[Chains | None, str]:
    """Return draws of `new` and the route. There are none if the old `chains` cannot lead there."""
    points, failure = chains.reshape(-1, old.size), (None, "sampled afresh")
    if not _has_same_coordinates(old, new, points[:: max(1, len(points) // 16)]):
        return failure
    pilot = slice(None, None, max(1, len(points) // PILOT_DRAWS))
    log_ratios = new.evaluate(points[pilot], gradient=False).safe_logp - old_logp[pilot]
    if np.isfinite(log_ratios).mean() < MIN_SUPPORTED_FRACTION or _has_wider_support(
        old, new, points, rng
    ):
        return failure
    # Copies of a draw, as an earlier update makes, count as one.
    distinct_fraction, moved = len(np.unique(points, axis=0)) / len(points), None
    if distinct_fraction * compute_ess_fraction(log_ratios) > MIN_ESS_FRACTION:
        moved, route = _reweight_draws(new, points, old_logp, rng), "reweighted"
    if moved is None:
        gaussian = fit_gaussian_approximation(new, 1.0, rng, Gaussian.from_draws(points))
        size = dict(zip(("chains", "draws"), chains.shape))
        if run := gaussian and sample_independence(new, gaussian, rng, report=report, **size):
            return run, "independent proposals"
        for stage in make_tempering_kernel(new, rng).anneal_from(points, old.evaluate, len(points)):
            report(stage.alpha)
        kept = np.arange(len(points)) * len(stage.points) // len(points)
        moved, route = (stage.points[kept], stage.logp[kept]), "tempered"
    if find_missed_modes(new, moved[0], rng):
        return failure
    return Chains.from_points(moved[0].reshape(chains.shape), "update", lp=moved[1]), route


def _reweight_draws(
    new: Density, points: np.ndarray, old_logp: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return resampled `points` and their log density, unless the weights vary too much."""
    logp = new.evaluate(points, gradient=False).safe_logp
    log_ratios = logp - old_logp
    log_weights, shape = smooth_log_weights(log_ratios)
    is_light_tailed = shape < MAX_PARETO_K or np.ptp(log_ratios) < 1
    if not is_light_tailed or compute_ess_fraction(log_ratios) < MIN_ESS_FRACTION:
        return None
    chosen = resample_indices(log_weights, len(points), rng)
    return points[chosen], logp[chosen]


def _has_same_coordinates(old: Density, new: Density, points: np.ndarray) -> bool:
    """Return whether a point means the same values, under the same labels, in both models."""

    def describe_layout(density: Density) -> list[object]:
        measure = density.measure
        return [
            (
                name,
                shape,
                measure.parameters[name].coding,
                [measure.coords.get(dim) for dim in measure.dims.get(name, ())],
            )
            for name, shape in density.space.shapes.items()
        ]

    if describe_layout(old) != describe_layout(new) or not np.array_equal(
        old.geometry.discrete, new.geometry.discrete
    ):
        return False
    old_values, new_values = old.space.constrain(points), new.space.constrain(points)
    return all(
        np.allclose(old_values[name], new_values[name], rtol=1e-12, atol=0) for name in old_values
    )


def _has_wider_support(
    old: Density, new: Density, points: np.ndarray, rng: np.random.Generator
) -> bool:
    """Look around the draws for points that only the target allows. Weights cannot show those."""
    nearby = perturb_draws(old.geometry, points, 96, rng)
    excluded = ~np.isfinite(old.evaluate(nearby, gradient=False).logp)
    return bool(
        excluded.any() and np.isfinite(new.evaluate(nearby[excluded], gradient=False).logp).any()
    )
