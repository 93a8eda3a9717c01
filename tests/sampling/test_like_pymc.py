"""pg.sample behaves like pm.sample, with unusual arguments and environments."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr

import pymc_gibbs as pg
from tests.support import QUIET, SEED, assert_moments, make_likelihood_model

PACKAGE = Path(pg.__file__).parent


@pytest.mark.filterwarnings("ignore:.*(MultiTrace|return_inferencedata)")
def test_a_multitrace_can_be_requested():
    trace = pg.sample(
        make_likelihood_model(), return_inferencedata=False, chains=2, cores=1, **QUIET
    )
    assert isinstance(trace, pm.backends.base.MultiTrace)
    chains = np.array(trace.get_values("theta", combine=False))
    assert_moments(xr.DataArray(chains, dims=("chain", "draw")), 1.5, 1 / 4)


@pytest.mark.parametrize(
    "options", [{}, {"nuts_sampler": "pymc"}], ids=["built-in sampler", "PyMC sampler"]
)
def test_quiet_prints_and_logs_nothing(options, capfd, caplog):
    with caplog.at_level(logging.INFO, logger="pymc"):
        idata = pg.sample(
            make_likelihood_model(), quiet=True, chains=2, cores=1, random_seed=SEED, **options
        )
    assert not caplog.records
    assert tuple(capfd.readouterr()) == ("", "")
    assert_moments(idata.posterior["theta"], 1.5, 1 / 4)


@pytest.mark.parametrize(
    ("family", "shape"), [(pm.Normal, (0,)), (pm.HalfNormal, (0,)), (pm.Normal, (2, 0))]
)
def test_a_variable_may_be_empty(family, shape):
    with pm.Model() as model:
        mu = pm.Normal("theta") + family("none", shape=shape).sum()
        pm.Normal("y", mu, observed=[1.0, 2.0, 3.0])
    posterior = pg.sample(model, **QUIET).posterior
    assert posterior["none"].shape == (4, 1000, *shape)
    assert_moments(posterior["theta"], 1.5, 1 / 4)


@pytest.mark.parametrize(
    "declare_variable",
    [
        lambda theta: pm.Normal("none", dims="empty"),
        lambda theta: pm.Normal("none", theta, pm.Data("sd", np.ones(0))),
        lambda theta: pm.Deterministic("none", theta * np.ones(0)),
        lambda theta: pm.Normal("none", theta, observed=np.ones(0)),
    ],
    ids=["unused", "child", "Deterministic", "observed"],
)
def test_an_empty_variable_that_nothing_uses_changes_nothing(declare_variable):
    with make_likelihood_model() as model:
        model.add_coord("empty", [])
        declare_variable(model["theta"])
    assert_moments(pg.sample(model, **QUIET).posterior["theta"], 1.5, 1 / 4)


SAMPLE_ONCE = f"""
import pymc as pm
import pymc_gibbs as pg

with pm.Model():
    pm.Normal("y", pm.Normal("theta"), 1, observed=[1.0, 2.0, 3.0])
    idata = pg.sample(**{QUIET})
print(pg.__file__, float(idata.posterior["theta"].mean()), sep="\\n")
"""


def test_a_read_only_install_with_no_home(tmp_path):
    """Regular files occupy the cache directories' paths, since root ignores permissions."""
    install_directory = tmp_path / PACKAGE.name
    shutil.copytree(PACKAGE, install_directory, ignore=shutil.ignore_patterns("__pycache__"))
    for directory in {module.parent for module in install_directory.rglob("*.py")}:
        (directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    unset_names = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "PYTHONPYCACHEPREFIX")
    environment = {name: value for name, value in os.environ.items() if name not in unset_names} | {
        "HOME": str(tmp_path / "home"),
        "PYTHONPATH": str(tmp_path),
        # PyMC itself needs these two.
        "PYTENSOR_FLAGS": f"base_compiledir={pytensor.config.base_compiledir}",
        "MPLCONFIGDIR": str(tmp_path / "matplotlib"),
    }
    child = subprocess.run(
        [sys.executable, "-c", SAMPLE_ONCE],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stderr
    source, mean = child.stdout.splitlines()[-2:]
    assert Path(source).parent.samefile(install_directory)
    # Five standard errors, at an effective sample size of 1,000.
    assert float(mean) == pytest.approx(1.5, abs=0.08)


# A small problem of the same structure runs first, so that SIGINT arrives after compilation.
UNTIL_INTERRUPTED = """
import signal
import sys

import numpy as np
import pymc as pm
import pymc_gibbs as pg

signal.signal(signal.SIGINT, signal.default_int_handler)


def run_call(row_count, draws):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 4))
    with pm.Model() as model:
        score = x @ pm.Normal("beta", shape=4)
        pm.Bernoulli("y", logit_p=score, observed=rng.uniform(size=row_count) < 0.5)
    options = {options}
    {call}


run_call(4000, 500)  # Compiles the loops. Numba raises another error type if it is interrupted.
try:
    print("started", flush=True)
    while True:
        run_call(100_000, 50_000)
except KeyboardInterrupt:
    sys.exit(130)
"""
LONG_CALLS = {
    "sample": "pg.sample(model, draws=draws, **options)",
    "calibrate": "pg.calibrate(model, resamples=min(draws, 2000), **options)",
    "log_partition": "pg.log_partition(model, draws=draws, **options)",
}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one child")
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_call_within_seconds(name, tmp_path):
    """The child repeats the call, so it times out if the call suppresses KeyboardInterrupt."""
    log_path = tmp_path / "stderr"
    with (
        log_path.open("w") as stderr_file,
        subprocess.Popen(
            [sys.executable, "-c", UNTIL_INTERRUPTED.format(call=LONG_CALLS[name], options=QUIET)],
            cwd=PACKAGE.parent,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            text=True,
        ) as child,
    ):
        try:
            assert child.stdout.readline() == "started\n", log_path.read_text()
            time.sleep(5)
            child.send_signal(signal.SIGINT)
            assert child.wait(timeout=10) == 130, log_path.read_text()
        finally:
            child.kill()
