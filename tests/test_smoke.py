"""One short call of each main function, against closed forms. It uses no optional extra."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.support import QUIET

Y = np.random.default_rng(0).normal(1, 2, size=60)


def make_location_model(y=Y, **options):
    """theta ~ N(0, 1) with the loss (y - theta)²/2."""
    with pm.Model() as model:
        pg.Loss("fit", (y - pm.Normal("theta")) ** 2 / 2, **options)
    return model


def compute_posterior(y=Y, weight=1.0):
    precision = 1 + weight * len(y)
    return stats.norm(weight * y.sum() / precision, precision**-0.5)


def assert_density(model, expected):
    logp, points = model.compile_logp(mode="FAST_COMPILE"), np.array([-1.0, 0.5, 2.0])
    values = [logp({"theta": point}) for point in points]
    np.testing.assert_allclose(np.diff(values), np.diff(expected.logpdf(points)), rtol=1e-6)


def assert_draws(idata, expected):
    """Allow 4 standard errors of 700 independent draws."""
    z = (idata["posterior"]["theta"].values - expected.mean()) / expected.std()
    assert z.mean() == pytest.approx(0, abs=0.15)
    assert z.std() == pytest.approx(1, abs=0.11)


@pytest.fixture(scope="module")
def idata():
    return pg.sample(make_location_model(), chains=4, cores=1, **QUIET)


def test_gibbs():
    with pm.Model() as model:
        pg.Gibbs("theta", pm.Normal.dist(), lambda theta: (Y - theta) ** 2 / 2, learning_rate=0.5)
    assert_density(model, compute_posterior(weight=0.5))


def test_combine():
    assert_density(
        pg.combine([make_location_model(Y[:25]), make_location_model(Y[25:])]), compute_posterior()
    )


def test_unlearn():
    assert_density(
        pg.unlearn(make_location_model(), "fit", rows=np.arange(10)), compute_posterior(Y[10:])
    )


def test_sample(idata):
    assert_draws(idata, compute_posterior())


def test_update(idata):
    updated = pg.update(idata, make_location_model(), make_location_model(learning_rate=4), **QUIET)
    assert_draws(updated, compute_posterior(weight=4))


def test_loo(idata):
    loo_posteriors = [compute_posterior(np.delete(Y, row)) for row in range(len(Y))]
    predictive = stats.norm(
        [p.mean() for p in loo_posteriors], np.sqrt(1 + loo_posteriors[0].var())
    )
    expected = predictive.logpdf(Y).sum() + len(Y) * np.log(2 * np.pi) / 2
    assert pg.loo(idata, make_location_model()).elpd == pytest.approx(expected, abs=0.6)


def test_log_partition():
    evidence = stats.multivariate_normal(cov=np.eye(len(Y)) + 1).logpdf(Y)
    expected = evidence + len(Y) * np.log(2 * np.pi) / 2
    assert pg.log_partition(make_location_model(), **QUIET).value == pytest.approx(
        expected, abs=0.05
    )


def test_calibrate_and_its_plot():
    result = pg.calibrate(make_location_model(), method="information", resamples=400, **QUIET)
    assert result.alpha == pytest.approx(1 / Y.var(), rel=0.15)
    collection = pg.plot_calibration(result, backend="matplotlib")
    collection.get_viz("figure").canvas.draw()
    plotted = {point.get_offsets()[0, 0] for point in collection.get_viz("point").values}
    assert plotted == set(result.summary[["coverage", "ratio"]].iloc[0])
    plt.close("all")


def test_regularize():
    expected = compute_posterior(weight=2 / len(Y))
    risk = np.mean((Y - expected.mean()) ** 2 + expected.var()) / 2
    result = pg.regularize(make_location_model(), "kl", lam=0.5, **QUIET)
    assert result.risk.value == pytest.approx(risk, abs=0.02)


def test_federated(tmp_path):
    files = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for file, y in zip(files, (Y[:25], Y[25:])):
        pg.federated.summarize(make_location_model(y), site=file.stem, **QUIET).save(file)
    with pm.Model() as reference:
        pm.Normal("theta")
    assert_density(pg.federated.aggregate(files, reference, **QUIET).model, compute_posterior())


def test_fit_and_its_file(tmp_path):
    data = {"y": Y, "arm": ["a", "b"] * 30}
    pg.fit("y ~ arm", data, **QUIET).save(tmp_path / "fit.nc", data=True)
    estimates = pg.load(tmp_path / "fit.nc").predict()["estimate"][:2]
    np.testing.assert_allclose(estimates, [Y[::2].mean(), Y[1::2].mean()], atol=0.01)
