"""The cost of a gradient, of sampling, and of many sites, against hand-written PyMC."""

import os
import subprocess
import sys
import tempfile
import timeit
from functools import partial

import numpy as np
import pymc as pm

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    build_baseline_loss,
    build_baseline_model,
    build_gibbs_model,
    measure_ess_rate,
    measure_tuned_nuts,
    print_table,
    simulate_data,
    suppress_warnings,
    time_warm_call,
)


def time_gradients(gibbs_model, baseline_model):
    """Return the µs of each model's compiled log density and gradient, and their ratio."""
    import nutpie

    timers = []
    for model in (gibbs_model, baseline_model):
        compiled = nutpie.compile_pymc_model(model)
        point, function = np.full(compiled.n_dim, 0.1), compiled.logp_func.vm.jit_fn
        function(point)
        timers.append(timeit.Timer(lambda function=function, point=point: function(point)))
    times = np.min([[timer.timeit(100) for timer in timers] for _ in range(40)], axis=0)
    return 1e4 * times[0], 1e4 * times[1], times[0] / times[1]


def build_normal_model(x, y, power=None):
    with pm.Model() as model:
        mean, sd = x @ pm.Normal("beta", 0, 2.5, shape=x.shape[1]), pm.HalfNormal("sd")
        if power is None:
            pm.Normal("y", mean, sd, observed=y)
        else:
            pm.Potential("y", power * pm.logp(pm.Normal.dist(mean, sd), y))
    return model


def compare_gradients():
    x, y = simulate_data("logistic", 2000, 7)
    yield (
        "Gibbs, logistic",
        *time_gradients(
            build_gibbs_model("logistic", x, y), build_baseline_model("logistic", x, y)
        ),
    )
    x, y = simulate_data("pinball", 2000, 7)
    baseline = build_baseline_model("pinball", x, y, 0.5)
    yield "Gibbs, pinball", *time_gradients(build_gibbs_model("pinball", x, y, 0.5), baseline)
    sites = [build_gibbs_model("pinball", x[start::10], y[start::10]) for start in range(10)]
    yield "10 sites combined", *time_gradients(pg.combine(sites, [0.5] * 10), baseline)
    tempered = pg.renormalize(build_normal_model(x, y), 0.5)
    yield "Tempered likelihood", *time_gradients(tempered, build_normal_model(x, y, 0.5))


def build_hierarchical_model(group_count, centred):
    rng = np.random.default_rng(0)
    group = rng.integers(group_count, size=20 * group_count)
    x = rng.normal(1, 1, len(group))
    y = rng.normal(size=group_count)[group] + x + rng.normal(size=len(group))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau")
        effects = (
            pm.Normal("u", mu, tau, shape=group_count)
            if centred
            else mu + tau * pm.Normal("u", shape=group_count)
        )
        pm.Normal("y", effects[group] + pm.Normal("slope") * x, pm.HalfNormal("sd"), observed=y)
    return model


def compare_hierarchical_models():
    for group_count, centred in [(8, False), (85, False), (85, True), (500, False), (500, True)]:
        build_model = partial(build_hierarchical_model, group_count, centred)
        _, ess_rate, seconds = measure_ess_rate(
            lambda build_model=build_model: pg.sample(build_model(), **SAMPLE_OPTIONS)
        )
        _, nuts_seconds = time_warm_call(
            lambda build_model=build_model: pg.sample(
                build_model(), method="nuts", **SAMPLE_OPTIONS
            )
        )
        adaptation, baseline_rate, _ = measure_tuned_nuts(build_model)
        name = f"{group_count} groups, {'centred' if centred else 'non-centred'}"
        yield (
            name,
            round(ess_rate),
            adaptation,
            round(baseline_rate),
            ess_rate / baseline_rate,
            seconds / nuts_seconds,
        )


FIRST_CALL_SCRIPT = """
import sys, nutpie, pymc_gibbs as pg
from benchmarks.common import *

suppress_warnings()
loss, sampler = sys.argv[1:]
x, y = simulate_data(loss, 1000, 5, correlation=0.5)
if sampler == "pg.sample":
    idata, seconds = time_call(lambda: pg.sample(build_gibbs_model(loss, x, y), **SAMPLE_OPTIONS))
else:
    idata, seconds = time_call(
        lambda: sample_with_nutpie(build_baseline_model(loss, x, y), sampler)
    )
print(compute_min_ess(idata) / seconds)
"""


def compare_first_calls():
    def run_in_subprocess(*arguments):
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = {
                "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
                "NUMBA_CACHE_DIR": cache_directory,
            }
            command = [sys.executable, "-c", FIRST_CALL_SCRIPT, *arguments]
            return float(subprocess.check_output(command, env=os.environ | environment))

    for loss in ("logistic", "pinball"):
        ess_rate, *baseline_rates = (
            run_in_subprocess(loss, sampler) for sampler in ("pg.sample", "diag", "low_rank")
        )
        yield (
            f"{loss}, 1,000 × 5",
            round(ess_rate),
            round(max(baseline_rates)),
            ess_rate / max(baseline_rates),
        )


def compare_many_sites():
    x, y = simulate_data("logistic", 2000, 7)
    site_rows = np.array_split(
        np.arange(2000), np.cumsum(np.random.default_rng(0).integers(10, 55, 59))
    )
    sites = [build_gibbs_model("logistic", x[rows], y[rows]) for rows in site_rows]

    def build_potential_model():
        with pm.Model() as model:
            beta = pm.Normal("beta", 0, 2.5, shape=7)
            for index, rows in enumerate(site_rows):
                pm.Potential(
                    f"site{index}", -build_baseline_loss("logistic", y[rows], x[rows] @ beta)
                )
        return model

    options = {"chains": 4, **SAMPLE_OPTIONS}
    _, baseline_seconds = time_warm_call(
        lambda: pm.sample(model=build_potential_model(), **options)
    )
    yield "60 hand-written Potentials, `pm.sample`", baseline_seconds, 1.0, "", ""
    for name, sample in (("pm.sample", pm.sample), ("pg.sample", pg.sample)):
        _, pooled_seconds = time_warm_call(
            sample, model=build_baseline_model("logistic", x, y), **options
        )
        _, combined_seconds = time_warm_call(
            lambda sample=sample: sample(model=pg.combine(sites), **options)
        )
        yield (
            f"`combine`, then `{name}`",
            combined_seconds,
            baseline_seconds / combined_seconds,
            pooled_seconds,
            combined_seconds / pooled_seconds,
        )


def time_imports():
    code = "import pymc, time; t = time.time(); import pymc_gibbs{}; print(time.time() - t)"
    for name, suffix in (
        ("`import pymc_gibbs`", ""),
        ("and the first use of `pg.Gibbs`", "; pymc_gibbs.Gibbs"),
    ):
        runs = [
            subprocess.check_output([sys.executable, "-c", code.format(suffix)]) for _ in range(3)
        ]
        yield name, min(map(float, runs))


def main():
    suppress_warnings()
    print_table(
        "A gradient, 2,000 rows", ["Model", "µs", "Hand-written, µs", "Ratio"], compare_gradients()
    )
    header = [
        "Model",
        "`pg.sample`",
        "nutpie",
        "nutpie ESS/s",
        "Ratio",
        'Time over `method="nuts"`',
    ]
    print_table(
        "Hierarchical models, minimum ESS per second", header, compare_hierarchical_models()
    )
    header = ["Problem", "`pg.sample`", "nutpie", "Ratio"]
    print_table(
        "A first call with an empty cache, minimum ESS per second", header, compare_first_calls()
    )
    header = ["Method", "Seconds", "Speed-up", "Pooled model, seconds", "Against pooled"]
    print_table("60 sites, 2,000 rows, 4 chains", header, compare_many_sites())
    print_table("Import", ["After `import pymc`", "Seconds"], time_imports())


if __name__ == "__main__":
    main()
