"""Autocorrelated runs of known distributions, and the verdicts on pairs of them."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import xarray as xr
from scipy import signal, special, stats

import pymc_gibbs as pg

CHAINS, AUTOCORRELATION, ESS = 4, 0.5, 2000


def simulate_chains(rng: np.random.Generator, size: int, ess: float = ESS) -> np.ndarray:
    """Simulate stationary N(0, 1) AR(1) chains of shape (chain, draw, size) with this `ess`."""
    rho = AUTOCORRELATION
    noise = rng.normal(size=(CHAINS, round(ess * (1 + rho) / (1 - rho) / CHAINS), size))
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise, axis=1)


def make_run(**variables: np.ndarray) -> xr.DataTree:
    """Wrap arrays of shape (chain, draw, ...) as a run."""
    posterior = {
        name: (("chain", "draw", *(f"{name}_dim_{i}" for i in range(values.ndim - 2))), values)
        for name, values in variables.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(posterior)})


type Transform = Callable[[np.ndarray], np.ndarray]


def restrict_to_first(transform: Transform) -> Transform:
    """Return a transform that applies `transform` to the first parameter only."""
    return lambda x: np.concatenate([transform(x[..., :1]), x[..., 1:]], axis=-1)


def make_correlation_transform(r: float) -> Transform:
    """Return a transform that gives the first two parameters the correlation `r`."""
    return lambda x: restrict_to_first(lambda x0: np.sqrt(1 - r**2) * x0 + r * x[..., 1:2])(x)


def make_marginal_transform(distribution, scale: float = 1) -> Transform:
    """Return a transform that gives every parameter a frozen SciPy `distribution`."""
    if isinstance(distribution.dist, stats.rv_discrete):
        thresholds = special.ndtri(distribution.cdf(np.arange(30)))
        return lambda x: np.searchsorted(thresholds, x)
    return lambda x: scale * distribution.ppf(special.ndtr(x))


def apply_identity(x: np.ndarray) -> np.ndarray:
    return x


# name: (numbers of parameters, transform of run a, transform of run b)
TARGETED = {
    "same normal": ((1, 10), apply_identity, apply_identity),
    "0.35 sd shift": ((1, 10), restrict_to_first(lambda x: x + 0.35), apply_identity),
    "sd ratio 1.4": ((1, 10), restrict_to_first(lambda x: x * 1.4), apply_identity),
    "correlation +0.5 against -0.5": (
        (2, 10),
        make_correlation_transform(0.5),
        make_correlation_transform(-0.5),
    ),
}
OTHER_SHAPES = {
    **{
        f"same {name}": (
            (1, 10),
            make_marginal_transform(distribution),
            make_marginal_transform(distribution),
        )
        for name, distribution in {
            "exponential": stats.expon(),
            "log-normal": stats.lognorm(1),
            "Cauchy": stats.cauchy(),
            "Poisson(3)": stats.poisson(3),
            "Bernoulli(0.3)": stats.bernoulli(0.3),
        }.items()
    },
    "Cauchy, scale ratio 1.4": (
        (1,),
        make_marginal_transform(stats.cauchy(), 1.4),
        make_marginal_transform(stats.cauchy()),
    ),
    "Student t(3), scale ratio 1.4": (
        (1,),
        make_marginal_transform(stats.t(3), 1.4),
        make_marginal_transform(stats.t(3)),
    ),
}


def count_verdicts(
    size: int, transform_a: Transform, transform_b: Transform, repeats: int, seed: int = 0
) -> Counter:
    """Count the verdicts on `repeats` pairs of independent runs, seeded from `seed` upward."""
    counts: Counter = Counter()
    for pair_seed in range(seed, seed + repeats):
        rng = np.random.default_rng([size, pair_seed])
        a, b = (
            make_run(x=transform(simulate_chains(rng, size)))
            for transform in (transform_a, transform_b)
        )
        counts[pg.equivalence(a, b).verdict] += 1
    return counts
