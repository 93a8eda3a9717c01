"""The contents of `plot_borrowing` and `plot_certificate`."""

import re

import numpy as np
import pytest

import pymc_gibbs as pg
from tests.plots.panels import get_figure_title, read_legend, read_panel


def test_borrowing_shows_the_power_and_the_tipping_point(borrowing, backend):
    curve = borrowing.intervals("intercept", 0.9)
    threshold = curve["upper"].iloc[[0, -1]].mean()
    collection = pg.plot_borrowing(
        borrowing, var_names="intercept", threshold=threshold, ci_prob=0.9, backend=backend
    )
    posterior, prior = read_panel(collection, "power").lines
    np.testing.assert_allclose(prior.y, 1, atol=0.01)
    assert np.mean(posterior.y) == pytest.approx(1, abs=1e-3)
    assert np.dot(posterior.x, posterior.y) / 100 == pytest.approx(borrowing.power.value, abs=1e-3)

    panel = read_panel(collection, "intercept")
    median, interval, threshold_line = panel.lines
    np.testing.assert_allclose(median.y, curve["median"])
    np.testing.assert_allclose(
        interval.y, borrowing.idata.posterior["intercept"].quantile([0.05, 0.95])
    )
    [(tipping_point, _)] = panel.rules
    assert threshold_line.y == [threshold] * 2
    assert np.interp(tipping_point, curve.index, curve["upper"]) == pytest.approx(
        threshold, abs=0.005
    )
    legend = read_legend(collection)
    assert legend["median and interval, fixed power"] == median.color
    assert legend["median and interval, random power"] == interval.color
    assert f"tipping point of intercept: {tipping_point:.2g}" in legend


def test_the_certificate_is_the_minimum_bound(certificate, backend):
    collection = pg.plot_certificate(certificate, backend=backend)
    panels = {fraction: read_panel(collection, f"nest={fraction}") for fraction in (0, 0.5)}
    for fraction, panel in panels.items():
        table = certificate.summary.loc[fraction]
        np.testing.assert_allclose([line.y for line in panel.lines], table[["bound", "risk"]].T)
    [certificate_point] = panels.pop(certificate.nest).points
    assert (certificate_point.x, certificate_point.y) == ([certificate.alpha], [certificate.bound])
    assert certificate_point.color != panels.popitem()[1].points[0].color
    assert read_legend(collection)["certificate"] == certificate_point.color
    displayed_bound = float(re.search(r"at most ([\d.]+),", get_figure_title(collection))[1])
    assert 0 <= displayed_bound - certificate.bound < 0.001
