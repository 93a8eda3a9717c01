"""A mode far from the start gets its correct weight, or else its location is reported."""

import re
import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_gibbs as pg
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.sampling.modes import find_missed_modes
from tests.support import QUIET, SEED, assert_close, assert_mean

GRID, STEP = np.linspace(-60, 60, 24001, retstep=True)
LOG_PRIOR = stats.norm.logpdf(GRID, 0, 20)
MODE_LOCATIONS = [15, -15, 40]


def make_clusters(location):
    """Return 10 rows at the initial point, and 12 at `location`, whose mode dominates."""
    return np.r_[np.linspace(-0.3, 0.3, 10), location + np.linspace(-0.3, 0.3, 12)]


def make_robust_location_model(y):
    with pm.Model() as model:
        pm.StudentT("y", nu=2, mu=pm.Normal("t", 0, 20), sigma=0.3, observed=y)
    return model


def compute_log_likelihoods(y, t=GRID):
    return stats.t.logpdf(y, 2, t[..., None], 0.3)


def compute_log_density(y):
    return LOG_PRIOR + compute_log_likelihoods(y).sum(axis=-1)


def draw_from_near_mode(y):
    """Simulate chains that stay in the initial mode, with their exact log density."""
    rng = np.random.default_rng(SEED)
    probabilities = softmax(np.where(abs(GRID) < 5, compute_log_density(y), -np.inf))
    t = rng.choice(GRID, size=(4, 1000), p=probabilities) + rng.uniform(
        -STEP / 2, STEP / 2, (4, 1000)
    )
    lp = stats.norm.logpdf(t, 0, 20) + compute_log_likelihoods(y, t).sum(axis=-1)
    return az.from_dict({"posterior": {"t": t}, "sample_stats": {"lp": lp}})


def assert_correct_or_reported(call, check, locations):
    """Require a result that passes `check`, or a message that names one of `locations`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pg.ConvergenceWarning)
        warnings.simplefilter("always", pg.CalibrationWarning)
        try:
            result, messages = call(), []
        except pg.ConvergenceError as error:
            result, messages = None, [str(error)]
    messages += [str(w.message) for w in caught]
    text = " ".join(messages).replace("−", "-")
    numbers = [float(number) for number in re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", text)]
    if "mode" in text and any(abs(number - p) < 0.5 for number in numbers for p in locations):
        return
    assert result is not None, text
    check(result)


def make_mean_check(y):
    return lambda idata: assert_mean(idata.posterior["t"], softmax(compute_log_density(y)) @ GRID)


@pytest.mark.parametrize("location", MODE_LOCATIONS)
def test_sample(location):
    y = make_clusters(location)
    model = make_robust_location_model(y)
    assert_correct_or_reported(lambda: pg.sample(model, **QUIET), make_mean_check(y), [location])


def test_sample_with_modes_of_similar_mass():
    y = np.r_[np.linspace(-0.3, 0.3, 10), np.linspace(14.7, 15.3, 10)]
    model = make_robust_location_model(y)
    assert_correct_or_reported(lambda: pg.sample(model, **QUIET), make_mean_check(y), [0, 15])


@pytest.mark.parametrize("with_draws", [False, True])
@pytest.mark.parametrize("location", MODE_LOCATIONS)
def test_log_partition(location, with_draws):
    y = make_clusters(location)
    idata = draw_from_near_mode(y) if with_draws else None
    estimate = pg.log_partition(make_robust_location_model(y), idata, **QUIET)
    assert estimate.se < 0.1
    assert_close(estimate, logsumexp(compute_log_density(y)) + np.log(STEP))


@pytest.mark.parametrize("location", MODE_LOCATIONS)
def test_update(location):
    y = make_clusters(location)
    source, target = make_robust_location_model(y), make_robust_location_model(y[1:])
    assert_correct_or_reported(
        lambda: pg.update(draw_from_near_mode(y), source, target, **QUIET),
        make_mean_check(y[1:]),
        [location],
    )


def test_calibrate():
    """In a third of the resamples the near cluster is the larger, so intervals must span both."""
    y = make_clusters(15)

    def check_coverage(calibration):
        counts = np.random.default_rng(0).multinomial(22, np.full(22, 1 / 22), size=400)
        probabilities = softmax(
            LOG_PRIOR + calibration.alpha * counts @ compute_log_likelihoods(y).T, axis=1
        )
        cdf_values = probabilities[:, GRID < 15].sum(axis=1)
        # The nominal 0.95, less four standard errors of 400 and of 1,000 resamples.
        assert np.mean((cdf_values > 0.025) & (cdf_values < 0.975)) > 0.9

    assert_correct_or_reported(
        lambda: pg.calibrate(make_robust_location_model(y), **QUIET), check_coverage, [0, 15]
    )


def test_federated_run():
    y = make_clusters(15)

    def check_far_mode(result):
        # A distortion of 0.05 nats allows a third of the posterior's sd, which is 0.1.
        assert float(result.idata.posterior["t"].mean()) == pytest.approx(15, abs=0.1)

    assert_correct_or_reported(
        lambda: pg.federated.run({"only": make_robust_location_model(y)}, **QUIET),
        check_far_mode,
        [15],
    )


@pytest.mark.parametrize("seed", range(SEED, SEED + 4))
def test_a_narrow_mode_is_reported_though_no_barrier_separates_it_from_the_draws(seed):
    # The log prior decreases by 0.5 between the origin and the mode, which has nearly all the mass.
    y = np.full((60, 3), 6.0)
    with pm.Model() as model:
        t = pm.Normal("t", 0, 10, shape=3)
        pg.Loss("fit", -pt.exp(-2 * ((y - t) ** 2).sum(axis=1)))
    rng = np.random.default_rng(seed)
    draws = rng.normal(0, 10, (4000, 3))
    draws = draws[np.linalg.norm(draws - 6, axis=1) > 2]
    (mode,) = find_missed_modes(Density(read_measure(model)), draws, rng)
    np.testing.assert_allclose(mode.point, 6, atol=0.02)


@pytest.mark.parametrize("center", [[12, 12, 12], [-9, 14, 3], [20, -20]], ids=str)
def test_a_tight_cluster_under_a_bounded_loss_is_found(center):
    """The loss is flat between the clusters, so only a start at a data row finds the mode."""
    rng, size = np.random.default_rng(0), len(center)
    y = np.r_[rng.normal(center, 0.05, (60, size)), rng.normal(0, 1, (40, size))]
    with pm.Model() as model:
        t = pm.Normal("t", 0, 10, shape=size)
        pg.Loss("fit", -pt.exp(-2 * ((y - t) ** 2).sum(axis=1)))

    # Importance sampling of the tight mode. All the rest has less than e⁻³⁰ of its mass.
    proposal = stats.multivariate_normal(y[:60].mean(axis=0), 0.08**2)
    points = proposal.rvs(20_000, random_state=rng)
    log_weights = np.exp(-2 * ((y - points[:, None]) ** 2).sum(axis=2)).sum(axis=1)
    log_weights += stats.norm.logpdf(points, 0, 10).sum(axis=1) - proposal.logpdf(points)
    weights = softmax(log_weights)
    reference_se = np.sqrt(len(weights)) * weights.std()

    estimate = pg.log_partition(model, **QUIET)
    assert estimate.se < 0.2
    error = estimate.value - logsumexp(log_weights, b=1 / len(points))
    assert abs(error) < 4 * np.hypot(estimate.se, reference_se)
    draws = pg.temperature_path(model, [0.1, 1], **QUIET).draws(1).posterior["t"]
    np.testing.assert_allclose(draws.mean(("chain", "draw")), weights @ points, atol=0.03)


@pytest.mark.parametrize(
    ("shape", "index"),
    [((150, 2), np.s_[:, 1]), ((140, 3), np.s_[:, 2]), ((401,), np.s_[1:30:3])],
    ids=["second column", "third column", "a few elements"],
)
def test_convergence_is_checked_on_every_element(shape, index):
    with pm.Model() as model:
        squares = pm.Normal("b", shape=shape)[index] ** 2
        pm.Normal("y", squares, 0.2, observed=np.full(np.empty(shape)[index].shape, 4.0))
    with pytest.warns(pg.ConvergenceWarning, match="'b'|b = "):
        idata = pg.sample(model, **QUIET)
    assert "passed" not in idata.posterior.attrs["convergence"]
