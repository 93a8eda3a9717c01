"""The integral (or sum) of p^(1 + beta) over the support of a distribution, as a graph."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import betaln

from pymc_gibbs.losses.inputs import Tensor


def _integrate_normal(beta: float, mu: Tensor, sigma: Tensor) -> Tensor:
    return pt.exp(-beta * pt.log(sigma * math.sqrt(2 * math.pi))) / math.sqrt(1 + beta)


def _integrate_lognormal(beta: float, mu: Tensor, sigma: Tensor) -> Tensor:
    return _integrate_normal(beta, mu, sigma) * pt.exp(
        (beta * sigma) ** 2 / (2 + 2 * beta) - beta * mu
    )


def _integrate_mv_normal(beta: float, mu: Tensor, cov: Tensor) -> Tensor:
    scales = pt.diagonal(pt.linalg.cholesky(cov), axis1=-2, axis2=-1)
    return pt.exp(pt.log(_integrate_normal(beta, mu, scales)).sum(-1))


def _integrate_student_t(beta: float, nu: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
    return pt.exp(
        betaln(((1 + beta) * (nu + 1) - 1) / 2, np.float64(0.5))
        - (1 + beta) * betaln(nu / 2, np.float64(0.5))
        - beta * pt.log(sigma * pt.sqrt(nu))
    )


def _make_location_scale_integral(standard: Callable[[float], float]) -> Callable[..., Tensor]:
    """Scale the integral of a standard density, given as a function of the power 1 + beta."""
    return lambda beta, mu, scale: standard(1 + beta) * pt.exp(-beta * pt.log(scale))


def _integrate_gamma_kernel(beta: float, shape: Tensor, log_factor: Tensor) -> Tensor:
    """exp(log_factor) times the integral of t^(shape - 1) exp(-(1 + beta) t), which may diverge."""
    log_integral = pt.gammaln(shape) - shape * np.log1p(beta)
    return pt.switch(shape > 0, pt.exp(log_factor + log_integral), np.inf)


def _integrate_gamma(beta: float, alpha: Tensor, scale: Tensor) -> Tensor:
    log_factor = -(1 + beta) * pt.gammaln(alpha) - beta * pt.log(scale)
    return _integrate_gamma_kernel(beta, (1 + beta) * alpha - beta, log_factor)


def _integrate_inverse_gamma(beta: float, alpha: Tensor, scale: Tensor) -> Tensor:
    log_factor = -(1 + beta) * pt.gammaln(alpha) - beta * pt.log(scale)
    return _integrate_gamma_kernel(beta, (1 + beta) * alpha + beta, log_factor)


def _integrate_weibull(beta: float, alpha: Tensor, scale: Tensor) -> Tensor:
    return _integrate_gamma_kernel(
        beta, 1 + beta - beta / alpha, beta * (pt.log(alpha) - pt.log(scale))
    )


def _integrate_beta(beta: float, a: Tensor, b: Tensor) -> Tensor:
    a_raised, b_raised = (1 + beta) * a - beta, (1 + beta) * b - beta
    integral = pt.exp(betaln(a_raised, b_raised) - (1 + beta) * betaln(a, b))
    return pt.switch((a_raised > 0) & (b_raised > 0), integral, np.inf)


def _raise_probability(beta: float, probability: Tensor) -> Tensor:
    return pt.switch(probability < 0, np.inf, probability ** (1 + beta))


def _sum_with_stride(beta: float, dist: Tensor, mean: Tensor, sd: Tensor, upper: Any) -> Tensor:
    """Sum over the counts that hold the mass, in a number of steps that does not grow with them.

    Over a wider window the summand is nearly Gaussian, so its sum over every m-th count, times m,
    is exact up to an error that falls exponentially in (sd / m)^2.
    """
    steps = math.ceil(64 * math.sqrt(1 + beta))
    low = pt.maximum(pt.floor(mean - 7 * sd - 10), 0)
    stride = pt.ceil((pt.minimum(mean + 7 * sd + 10, upper) - low + 1) / steps)
    counts = low + stride * np.arange(steps, dtype=float)
    return (stride * pt.exp((1 + beta) * pm.logp(dist, counts))).sum(-1)


def _sum_poisson(beta: float, mu: Tensor) -> Tensor:
    mu = mu[..., None]
    return _sum_with_stride(beta, pm.Poisson.dist(mu), mu, pt.sqrt(mu), np.inf)


def _sum_binomial(beta: float, n: Tensor, p: Tensor) -> Tensor:
    n, p = n[..., None], p[..., None]
    return _sum_with_stride(beta, pm.Binomial.dist(n, p), n * p, pt.sqrt(n * p * (1 - p)), n)


def _sum_negative_binomial(beta: float, n: Tensor, p: Tensor) -> Tensor:
    """Sum the small counts and integrate the long tail on a log scale, with a smooth transition."""
    n, p = n[..., None], p[..., None]
    dist = pm.NegativeBinomial.dist(n=n, p=p)
    mean, sd = n * (1 - p) / p, pt.sqrt(n * (1 - p)) / p
    steps = math.ceil(128 * math.sqrt(1 + beta))
    low = pt.log(pt.maximum(pt.floor(mean - 7 * sd), 1))
    step = (pt.log(pt.ceil(mean + 7 * sd + 30 / p)) - low) / steps
    small = pt.constant(np.arange(17.0))
    large = pt.exp(low + step * np.arange(steps, dtype=float))

    def sum_weighted(counts: Tensor, weights: Tensor) -> Tensor:
        return (weights * pt.exp((1 + beta) * pm.logp(dist, counts))).sum(-1)

    return sum_weighted(small, pt.erfc((small - 8) / 1.5) / 2) + sum_weighted(
        large, step * large * pt.erfc((8 - large) / 1.5) / 2
    )


# Each takes beta, then the parameters of the distribution's Op.
POWER_INTEGRALS: dict[Any, Callable[..., Tensor]] = {
    pm.Normal: _integrate_normal,
    pm.HalfNormal: lambda beta, mu, sigma: _integrate_normal(beta, mu, sigma / 2),
    pm.LogNormal: _integrate_lognormal,
    pm.MvNormal: _integrate_mv_normal,
    pm.StudentT: _integrate_student_t,
    pm.Cauchy: lambda beta, mu, scale: _integrate_student_t(beta, np.float64(1), mu, scale),
    pm.Laplace: _make_location_scale_integral(lambda a: 2 ** (1 - a) / a),
    pm.Logistic: _make_location_scale_integral(
        lambda a: math.exp(2 * math.lgamma(a) - math.lgamma(2 * a))
    ),
    pm.Gumbel: _make_location_scale_integral(lambda a: math.exp(math.lgamma(a) - a * math.log(a))),
    pm.Uniform: lambda beta, lower, upper: pt.exp(-beta * pt.log(upper - lower)),
    pm.Exponential: lambda beta, scale: pt.exp(-beta * pt.log(scale)) / (1 + beta),
    pm.Gamma: _integrate_gamma,
    pm.InverseGamma: _integrate_inverse_gamma,
    pm.Weibull: _integrate_weibull,
    pm.Beta: _integrate_beta,
    pm.Bernoulli: lambda beta, p: _raise_probability(beta, p) + _raise_probability(beta, 1 - p),
    pm.Categorical: lambda beta, p: _raise_probability(beta, p).sum(-1),
    pm.Geometric: lambda beta, p: (
        _raise_probability(beta, p) / -pt.expm1((1 + beta) * pt.log1p(-p))
    ),
    pm.Poisson: _sum_poisson,
    pm.Binomial: _sum_binomial,
    pm.NegativeBinomial: _sum_negative_binomial,
}
