"""Discontinuous losses that are flat over nearly all of a wide prior, against quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy.special import logsumexp, softmax

import pymc_gibbs as pg
from tests.support import QUIET, assert_close, assert_moments


def make_grid(center, half_width):
    offsets = np.linspace(-half_width, half_width, 201)
    return center + np.stack(np.meshgrid(offsets, offsets), axis=-1).reshape(-1, 2), np.diff(
        offsets
    )[0] ** 2


def assert_matches_quadrature(draws, grid, log_density):
    """The plateau has under 1e-4 of the mass, so up to 3 draws may lie on it."""
    mean = softmax(log_density) @ grid
    is_near = (abs(draws - mean) < 3).all("b_dim_0")
    assert (~is_near).sum() < 4
    assert_moments(draws.where(is_near, mean), mean, softmax(log_density) @ (grid - mean) ** 2)


@pytest.mark.parametrize(("shift", "default_weight"), [(0, False), (10, False), (50, True)])
def test_quantile_moments(shift, default_weight):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(400), rng.normal(size=400)])
    y = X @ [shift, 2] + rng.normal(size=400)
    weight = np.linalg.inv(X.T @ X / 400 * 0.09)
    with pm.Model() as model:
        moments = X * (0.9 - (y < X @ pm.Normal("b", 0, 30, shape=2)))[:, None]
        pg.Loss("fit", pg.losses.gmm(moments, weight=None if default_weight else weight))
    grid, _ = make_grid([shift + 1.3, 2], 0.8)
    sums = (0.9 - (y < grid @ X.T)) @ X
    log_density = -(sums @ weight * sums).sum(axis=1) / 800 - (grid**2).sum(axis=1) / 1800
    draws = pg.sample(model, **QUIET).posterior["b"]
    if default_weight:  # An estimate, which only approximates the theoretical `weight`.
        variance = softmax(log_density) @ (grid - softmax(log_density) @ grid) ** 2
        np.testing.assert_allclose(draws.std(("chain", "draw")), np.sqrt(variance), rtol=0.25)
    else:
        assert_matches_quadrature(draws, grid, log_density)


@pytest.mark.parametrize("center", [0, 70])
def test_a_count_of_distant_rows(center):
    y = np.random.default_rng(0).normal(center, 0.3, (30, 2))
    with pm.Model() as model:
        is_distant = ((y - pm.Normal("b", 0, 100, shape=2)) ** 2).sum(axis=1) > 1
        pg.Loss("fit", is_distant * 1.0, learning_rate=0.7)
    grid, cell_area = make_grid(center, 2.0)
    log_density = -0.7 * (((y - grid[:, None]) ** 2).sum(axis=2) > 1).sum(axis=1)
    log_density -= (grid**2).sum(axis=1) / 2e4 + np.log(2e4 * np.pi)
    assert_matches_quadrature(pg.sample(model, **QUIET).posterior["b"], grid, log_density)
    assert_close(pg.log_partition(model, **QUIET), logsumexp(log_density, b=cell_area))
