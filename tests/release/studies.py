"""The data and models behind the files in ``0.2.0/``. They use only the public interface."""

import contextlib
import io

import numpy as np
import pandas as pd
import pymc as pm

from pymc_gibbs.cli import main

SITES = ("north", "south", "west")
FITS = {
    "squared": ("cost ~ ns(age, df=3) + arm", {"groups": "clinic"}),
    "quantile": ("cost ~ bs(age, df=4) + arm", {"loss": "quantile", "quantile": [0.5, 0.9]}),
    "huber": ("log(cost) ~ scale(age) * arm", {"loss": "huber", "priors": {"arm": (0, 1)}}),
    "logistic": ("dead ~ poly(age, 2) + C(arm, Sum)", {"loss": "logistic", "event": "yes"}),
    "poisson": ("visits ~ I(age > 60) + offset(log(days))", {"loss": "poisson"}),
    "cox": ("Surv(days, dead) ~ age + strata(arm)", {"loss": "cox", "event": "yes"}),
}
NEW_ROWS = {"age": [35.0, 50.0, 70.0], "arm": ["control", "treated", "treated"], "days": 100.0}


def run_command(*arguments):
    """Return the exit status and the output of ``pymc-gibbs``."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return main([str(argument) for argument in arguments]), output.getvalue()


def simulate_patients(seed, row_count):
    rng = np.random.default_rng(seed)
    age, treated = rng.uniform(20, 80, row_count).round(1), rng.random(row_count) < 0.5
    days = 1 + rng.exponential(300 + 200 * treated).round()
    risk = 0.04 * (age - 50) - 0.5 * treated
    return pd.DataFrame(
        {
            "age": age,
            "arm": np.where(treated, "treated", "control"),
            "clinic": rng.integers(40, size=row_count),
            "cost": rng.gamma(3, 10 * age).round(2),
            "days": days,
            "dead": np.where(rng.logistic(size=row_count) < risk, "yes", "no"),
            "visits": rng.poisson(days / 200),
        }
    )


def build_model(data=None):
    """Return a site's logistic model or, without `data`, the prior."""
    with pm.Model(coords={"term": ["intercept", "age", "treated"]}) as model:
        beta = pm.Normal("beta", 0, 2.5, dims="term")
        if data is not None:
            X = np.column_stack([np.ones(len(data)), data.age / 20 - 2.5, data.arm == "treated"])
            pm.Bernoulli("dead", logit_p=X @ beta, observed=(data.dead == "yes").to_numpy())
    return model
