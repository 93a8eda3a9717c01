"""Files that release 0.1.0 wrote, with the posteriors and the distortions that it computed."""

from pathlib import Path

import numpy as np
import pymc as pm
import pytest

import pymc_gibbs as pg
from tests.federated.federation import aggregate, compute_log_density, summarize
from tests.support import QUIET

DIRECTORY = Path(__file__).parent / "version_1"
POINTS = np.array([[0.7, 0, 0], [0.6, 0.1, 0.1], [0.8, -0.1, -0.2], [0.65, -0.05, 0.2]])
RELEASED = {
    1: ([0.0, -3.5296, -1.3212, -0.5121], 0.638, [160, 176, 176]),
    2: ([0.0, -3.5280, -1.3217, -0.5112], 0.0473, [177, 176, 176]),
}


def build_poisson_model(site=None):
    """The first site has one row with the last covariate, which that release withheld."""
    with pm.Model() as model:
        b = pm.Normal("b", 0, 2, shape=3)
        if site is not None:
            row = np.arange(60)
            x, marked = np.cos(row * (site + 1.3)), row % 3 == 0 if site else row == 7
            pm.Poisson(
                "y", pm.math.exp(b[0] + b[1] * x + b[2] * marked), observed=row * (site + 2) % 5
            )
    return model


@pytest.mark.parametrize("number", RELEASED)
def test_messages_load_completely_and_give_the_same_posterior(number, tmp_path):
    expected, distortion, numbers = RELEASED[number]
    paths = [DIRECTORY / f"{site}_{number}.npz" for site in "abc"]
    messages = [pg.federated.load(path) for path in paths]
    assert [(m.withheld, m.numbers) for m in messages] == list(zip([1, 0, 0], numbers))
    for message, path in zip(messages, paths):
        with np.load(path) as old, np.load(message.save(tmp_path / "new.npz")) as new:
            for name in set(old) - {"header"}:
                np.testing.assert_array_equal(new[name], old[name])
    result = aggregate(paths, build_poisson_model(), max_distortion=np.inf)
    actual = compute_log_density(result.model, POINTS)
    # Each release fits one term to the sum of the messages, to within about this.
    np.testing.assert_allclose(actual - actual[0], expected, atol=0.02)
    assert result.distortion.value == pytest.approx(distortion, rel=0.2)
    with pytest.raises(pg.GibbsError, match="up to a constant"):
        pg.log_partition(result.model, **QUIET)


def test_a_request_loads_completely_and_can_be_answered_beside_old_answers():
    for name in ("request_3.npz", "request_2.npz"):
        request = pg.federated.load(DIRECTORY / name)
        with np.load(DIRECTORY / name) as old:
            np.testing.assert_array_equal(request.draws.ravel(), old["draws"])
    answers = [
        DIRECTORY / "a_2.npz",
        DIRECTORY / "b_2.npz",
        summarize(build_poisson_model(2), "c", around=request),
    ]
    actual = compute_log_density(
        aggregate(answers, build_poisson_model(), max_distortion=np.inf).model, POINTS
    )
    np.testing.assert_allclose(actual - actual[0], RELEASED[2][0], atol=0.02)
    with pytest.raises(pg.GibbsError, match="went to 3 sites"):
        aggregate(answers[:2], build_poisson_model())
