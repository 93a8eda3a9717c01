"""Terms of one structure whose rows are coupled must not be concatenated."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.log_densities import assert_logps
from tests.support import QUIET, assert_moments

# Each row's exposure as a function of the doses. `xp` is NumPy or PyTensor.
EXPOSURES = {
    "cumulative": lambda xp, dose: xp.cumsum(dose),
    "lagged": lambda xp, dose: xp.concatenate([xp.zeros(1), dose[:-1]]),
    "reversed": lambda xp, dose: dose[::-1],
    "sorted": lambda xp, dose: xp.sort(dose),
    "centred": lambda xp, dose: dose - dose.mean(),
    "maximum": lambda xp, dose: dose * dose.max(),
}
SLOPES = np.array([0.5, -1.2])
POINTS = [{"b": slope} for slope in SLOPES]


def simulate_groups(exposure, lengths, control):
    """Simulate each group's doses, exposures and outcomes. The control's doses are all zero."""
    rng = np.random.default_rng(0)
    for group, length in enumerate(lengths):
        dose = rng.uniform(size=length) * (group != control)
        x = EXPOSURES[exposure](np, dose)
        yield dose, x, 0.5 * x + rng.normal(size=length)


def make_trial_model(exposure, data):
    with pm.Model() as model:
        b = pm.Normal("b")
        for group, (dose, _, y) in enumerate(data):
            x = EXPOSURES[exposure](pt, pm.Data(f"dose{group}", dose))
            pm.Normal(f"y{group}", b * x, 1, observed=y)
    return model


def pool_groups(data):
    return (np.concatenate(column) for column in list(zip(*data))[1:])


@pytest.mark.parametrize("control", [0, 1])
@pytest.mark.parametrize("exposure", EXPOSURES)
def test_a_group_of_zero_doses_does_not_hide_the_coupling(exposure, control):
    data = list(simulate_groups(exposure, [30, 40], control))
    x, y = pool_groups(data)
    expected = stats.norm.logpdf(SLOPES) + stats.norm.logpdf(y, SLOPES[:, None] * x).sum(axis=1)
    assert_logps(make_trial_model(exposure, data), POINTS, expected)


def test_a_cumulative_dose_has_the_exact_posterior():
    data = list(simulate_groups("cumulative", [30, 40], control=1))
    x, y = pool_groups(data)
    idata = pg.sample(make_trial_model("cumulative", data), **QUIET)
    assert_moments(idata.posterior["b"], x @ y / (1 + x @ x), 1 / (1 + x @ x))


@pytest.mark.parametrize(
    ("exposure", "count", "control"),
    [("cumulative", 7, 0), ("cumulative", 12, 11), *((name, 8, 0) for name in EXPOSURES)],
)
def test_many_sites_with_coupled_losses_combine_exactly(exposure, count, control):
    def make_site(dose, y):
        with pm.Model() as model:
            x = EXPOSURES[exposure](pt, pt.as_tensor(dose))
            pg.Loss("fit", pg.losses.squared(y, pm.Normal("b") * x))
        return model

    data = list(simulate_groups(exposure, [10] * count, control))
    x, y = pool_groups(data)
    expected = stats.norm.logpdf(SLOPES) - ((y - SLOPES[:, None] * x) ** 2).sum(axis=1)
    assert_logps(pg.combine([make_site(dose, y) for dose, _, y in data]), POINTS, expected)
