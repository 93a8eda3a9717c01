"""Posteriors that are far from Gaussian, each with an exact sampler.

Each function returns a model of one vector `x`, and a function from a generator and a count to
exact draws of the first and the last element of `x`.
"""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import softmax

import pymc_gibbs as pg


def make_model(size, compute_loss, prior_scale=None):
    with pm.Model() as model:
        x = pm.Normal("x", 0, prior_scale, shape=size) if prior_scale else pm.Flat("x", shape=size)
        pg.Loss("fit", compute_loss(x))
    return model


def make_banana(size, curvature):
    """The last element is a parabola in the first, plus noise."""
    coefficients = np.array([curvature, 2.0])

    def compute_loss(x):
        return (x[:-1] ** 2).sum() / 2 + coefficients[1] * (
            x[-1] - coefficients[0] * x[0] ** 2
        ) ** 2

    def draw(rng, count):
        first = rng.normal(size=count)
        return np.column_stack([first, curvature * first**2 + rng.normal(0, 0.5, count)])

    return make_model(size, compute_loss), draw


def make_funnel(size, scale):
    """The first element is the log standard deviation of the others."""

    def compute_loss(x):
        squares = (x[1:] ** 2).sum() * pt.exp(-2 * x[0])
        return ((x[0] / scale) ** 2 + squares) / 2 + (size - 1) * x[0]

    def draw(rng, count):
        first = rng.normal(0, scale, count)
        return np.column_stack([first, np.exp(first) * rng.normal(size=count)])

    return make_model(size, compute_loss), draw


def make_ring():
    def draw(rng, count):
        grid = np.linspace(0, 6, 100_001)
        radius = rng.choice(grid, count, p=softmax(-2 * (grid - 3) ** 2 + np.log(grid + 1e-300)))
        angle = rng.uniform(0, 2 * np.pi, count)
        return radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])

    return make_model(2, lambda x: 2 * (pt.sqrt((x**2).sum()) - 3) ** 2), draw


def make_mixture_sampler(weights, means, scales):
    def draw(rng, count):
        labels = rng.choice(len(weights), count, p=weights)
        return means[labels, None] + scales[labels, None] * rng.normal(size=(count, 2))

    return draw


def make_mixture(size, weights, means, scales, prior_scale=10.0):
    """A mixture of spherical Gaussians, as a loss under a normal prior that the loss cancels."""
    weights, means, scales = (np.array(values, float) for values in (weights, means, scales))

    def compute_loss(x):
        squares = ((x - means[:, None]) ** 2).sum(axis=1) / scales**2
        log_density = pt.logsumexp(np.log(weights) - size * np.log(scales) - squares / 2)
        return -log_density - (x**2).sum() / (2 * prior_scale**2)

    return make_model(size, compute_loss, prior_scale), make_mixture_sampler(weights, means, scales)


def make_spike_and_slab(size):
    """The prior 0.5 N(0, 0.1²) + 0.5 N(0, 3²), and one observation of zero with a sd of 10."""
    variances = np.array([0.01, 9.0])
    with pm.Model() as model:
        components = [pm.MvNormal.dist(np.zeros(size), np.eye(size) * v) for v in variances]
        pm.Normal("y", pm.Mixture("x", [0.5, 0.5], components), 10, observed=np.zeros((1, size)))
    weights = softmax(-size / 2 * np.log(variances + 100))
    return model, make_mixture_sampler(weights, np.zeros(2), (1 / variances + 0.01) ** -0.5)


def make_bounded_loss(size, fraction, center=0.0):
    """A bounded loss, whose narrow minimum holds `fraction` of the mass. The rest is the prior."""
    variance = 1 / (1 / 0.3**2 + 1 / 10**2)
    log_evidence = size / 2 * (np.log(variance / 100) - center**2 / (100 + 0.3**2))
    depth = np.log(fraction / (1 - fraction)) - log_evidence
    y = np.full((3, size), center)
    model = make_model(size, lambda x: -pt.softplus(depth - ((y - x) ** 2).sum(1) / 0.18) / 3, 10)
    means, scales = np.array([center * variance / 0.3**2, 0]), np.array([variance**0.5, 10])
    return model, make_mixture_sampler([fraction, 1 - fraction], means, scales)


def make_student_t(size, degrees):
    def draw(rng, count):
        return rng.normal(size=(count, 2)) / np.sqrt(rng.chisquare(degrees, (count, 1)) / degrees)

    return make_model(size, lambda x: (degrees + size) / 2 * pt.log1p((x**2).sum() / degrees)), draw


def make_product(size, family, method, **parameters):
    """Independent elements from a PyMC `family`, which the generator's `method` draws."""
    with pm.Model() as model:
        family("x", **parameters, shape=size)
    return model, lambda rng, count: getattr(rng, method)(*parameters.values(), size=(count, 2))


TARGETS = {
    "slight banana, 2": partial(make_banana, 2, 0.15),
    "banana, 2": partial(make_banana, 2, 0.3),
    "banana, 10": partial(make_banana, 10, 0.3),
    "banana, 50": partial(make_banana, 50, 0.3),
    "funnel, 5": partial(make_funnel, 5, 0.3),
    "ring, 2": make_ring,
    "two modes, 2": partial(make_mixture, 2, [0.9, 0.1], [-4, 4], [0.5, 0.5]),
    "two widths, 10": partial(make_mixture, 10, [0.7, 0.3], [-3, 5], [0.8, 1.0]),
    "three modes, 4": partial(make_mixture, 4, [0.06, 0.6, 0.34], [-7, 0, 6], [1, 0.5, 1]),
    "overlapping modes, 2": partial(make_mixture, 2, [0.9, 0.1], [0, 3], [1, 1]),
    "contaminated normal, 10": partial(make_mixture, 10, [0.9, 0.1], [0, 0], [1, 4]),
    "spike and slab, 2": partial(make_spike_and_slab, 2),
    "spike and slab, 6": partial(make_spike_and_slab, 6),
    "bounded loss, 2": partial(make_bounded_loss, 2, 0.8),
    "bounded loss, 5": partial(make_bounded_loss, 5, 0.12),
    "bounded loss, 30": partial(make_bounded_loss, 30, 0.5),
    "bounded loss off centre, 4": partial(make_bounded_loss, 4, 0.8, 3.0),
    "beta, 10": partial(make_product, 10, pm.Beta, "beta", alpha=0.5, beta=0.5),
    "independent t(3), 10": partial(make_product, 10, pm.StudentT, "standard_t", nu=3),
    "Cauchy, 2": partial(make_student_t, 2, 1.0),
    "t(4), 10": partial(make_student_t, 10, 4.0),
    "t(10), 50": partial(make_student_t, 50, 10.0),
}
