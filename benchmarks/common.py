"""Timing, tables and the problems that several benchmarks share."""

import logging
import time
import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_gibbs as pg
from pymc_gibbs.density.loss_graph import GRAPH_CACHE
from pymc_gibbs.evaluator.loops import compile_loop_source

SAMPLE_OPTIONS = {"random_seed": 1, "progressbar": False}


def suppress_warnings():
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


def time_call(function, *args, **kwargs):
    """Return the result of `function` and its wall-clock time in seconds."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def time_warm_call(function, *args, **kwargs):
    """Return the result and the median seconds of up to five calls, with a warm disk cache."""
    function(*args, **kwargs)
    times = []
    while len(times) < 5 and sum(times) < 4:
        clear_memory_caches()
        result, seconds = time_call(function, *args, **kwargs)
        times.append(seconds)
    return result, float(np.median(times))


def clear_memory_caches():
    """Make the next call load its compiled code from disk, as a new process would."""
    GRAPH_CACHE.clear()
    compile_loop_source.cache_clear()


def print_table(title, header, rows):
    """Print `rows` as a Markdown table, with floats to three significant digits."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def print_records(title, records):
    """Print dictionaries that have the same keys as a Markdown table."""
    print_table(title, list(records[0]), (record.values() for record in records))


def compute_min_ess(idata):
    return float(min(value.min() for value in az.ess(idata.posterior.dataset).values()))


def measure_ess_rate(sample):
    """Return the draws of `sample()`, their minimum ESS per second, and the seconds."""
    idata, seconds = time_warm_call(sample)
    return idata, compute_min_ess(idata) / seconds, seconds


def sample_with_nutpie(model, adaptation, draws=1000, tune=400):
    import nutpie

    options = {
        "draws": draws,
        "tune": tune,
        "chains": 4,
        "save_warmup": False,
        "progress_bar": False,
    }
    compiled = nutpie.compile_pymc_model(model, var_names=[rv.name for rv in model.free_RVs])
    return nutpie.sample(compiled, adaptation=adaptation, seed=1, **options)


def measure_tuned_nuts(build_model, adaptations=("diag", "low_rank")):
    """Return the best of nutpie's `adaptations`, its minimum ESS per second, and its seconds."""

    def build_and_sample(adaptation, **options):
        return sample_with_nutpie(build_model(), adaptation, **options)

    results = []
    for adaptation in adaptations:
        build_and_sample(adaptation, draws=1, tune=1)  # Warm the disk cache.
        idata, seconds = time_call(build_and_sample, adaptation)
        results.append((adaptation, compute_min_ess(idata) / seconds, seconds))
    return max(results, key=lambda result: result[1])


def simulate_design(row_count, dimension, seed=0, correlation=0.0):
    """Return a design matrix, a linear predictor and the generator that drew them.

    The columns are an intercept and uncentred predictors with a common `correlation`.
    """
    rng = np.random.default_rng(seed)
    x = np.sqrt(1 - correlation) * rng.normal(size=(row_count, dimension))
    x += np.sqrt(correlation) * rng.normal(size=(row_count, 1)) + 0.5
    x[:, 0] = 1
    return x, x @ rng.normal(0, dimension**-0.5, dimension), rng


def simulate_data(loss, row_count, dimension, seed=0, correlation=0.0):
    x, mean, rng = simulate_design(row_count, dimension, seed, correlation)
    if loss == "logistic":
        return x, (rng.logistic(size=row_count) < mean).astype(float)
    return x, mean + rng.normal(size=row_count)


def build_baseline_loss(loss, y, prediction):
    """Return the pointwise `loss` in plain PyTensor. The pinball loss is at the 0.9 quantile."""
    if loss == "logistic":
        return pt.softplus(-(2 * y - 1) * prediction)
    residual = y - prediction
    return residual**2 if loss == "squared" else residual * (0.9 - (residual < 0))


def build_baseline_model(loss, x, y, learning_rate=1.0):
    """Build the model of `build_gibbs_model` in plain PyMC, with a Potential."""
    with pm.Model() as model:
        prediction = x @ pm.Normal("beta", 0, 2.5, shape=x.shape[1])
        pm.Potential("fit", -learning_rate * build_baseline_loss(loss, y, prediction))
    return model


def build_gibbs_model(loss, x, y, learning_rate=1.0):
    loss_arguments = (0.9,) if loss == "pinball" else ()
    with pm.Model() as model:
        pg.Gibbs(
            "beta",
            pm.Normal.dist(0, 2.5, shape=x.shape[1]),
            lambda beta: getattr(pg.losses, loss)(y, x @ beta, *loss_arguments),
            learning_rate=learning_rate,
        )
    return model
