"""What plot_fit draws."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pymc_gibbs as pg
from tests.regression.tables import simulate_subjects
from tests.support import QUIET

MARKUP = r'$$\no$$ <b>"&'


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def quantiles():
    data = simulate_subjects().replace({"north": MARKUP})
    return pg.fit("y ~ age + region", data, loss="quantile", quantile=[0.25, 0.75], **QUIET)


def test_the_curve_is_the_prediction_even_after_loading(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    for result, has_rows in ((fit, True), (pg.load(tmp_path / "fit.nc"), False)):
        figure = pg.plot_fit(result, "age", at={"region": "south"}, backend="matplotlib")
        x, y = figure.get_viz("plot", panel="fit").lines[0].get_data()
        new = pd.DataFrame({"age": x, "region": "south", "smoker": False})
        np.testing.assert_allclose(y, fit.predict(new)["estimate"])
        np.testing.assert_allclose(x[[0, -1]], [20, 70], atol=1.01)
        assert figure.get_viz("plot", panel="fit").get_title() == "At region=south, smoker=False"
        assert ("data" in figure.viz.children) == has_rows


@pytest.mark.parametrize("backend", ["matplotlib", "bokeh", "plotly"])
def test_every_backend_draws_each_quantile(quantiles, backend):
    for column, visual, count in (("age", "band", 2), ("region", "interval", 6)):
        figure = pg.plot_fit(quantiles, column, backend=backend)
        assert figure.viz[visual]["panels"].size == count
        if backend == "matplotlib":
            figure.get_viz("figure").canvas.draw()


def test_an_unknown_column_is_named(fit):
    with pytest.raises(pg.GibbsError, match="'dose' is no predictor"):
        pg.plot_fit(fit, "dose")
