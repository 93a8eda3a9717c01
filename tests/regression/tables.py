"""Data for the regression tests, and ways to compare fits."""

from pathlib import Path

import numpy as np
import pandas as pd

EXAMPLES = Path(__file__).parents[2] / "examples" / "data"
FORMULA = "y ~ bs(age, df=4) + region + smoker"


def simulate_subjects(row_count=600, seed=0):
    """The errors of y grow with age, and are shared within a firm."""
    rng = np.random.default_rng(seed)
    age, dose = rng.uniform(20, 70, row_count), rng.lognormal(0, 0.5, row_count)
    region, smoker = rng.choice(["east", "north", "south"], row_count), rng.random(row_count) < 0.4
    firm = np.arange(row_count) % 100
    score = 0.03 * (age - 45) + 0.5 * (region == "north") - 0.6 * smoker
    death, censoring = rng.exponential(np.exp(-score)), rng.exponential(2, row_count)
    return pd.DataFrame(
        {
            **{"age": age, "dose": dose, "region": region, "smoker": smoker, "firm": firm},
            "y": 10 + score + rng.normal(size=100)[firm] + rng.normal(size=row_count) * age / 40,
            "ill": np.where(rng.logistic(size=row_count) < score, "yes", "no"),
            "visits": rng.poisson(dose * np.exp(score) * rng.gamma(3, 1, row_count)),
            "time": np.ceil(30 * np.minimum(death, censoring)),
            "died": death < censoring,
        }
    )


def assert_agrees(summary, estimates, errors, *, distance=0.2, width=0.2):
    """Compare with a peer by name: estimates in its standard errors, and widths as a ratio."""
    assert set(summary.index) == set(estimates.index)
    summary = summary.loc[estimates.index]
    np.testing.assert_array_less(abs(summary["estimate"] - estimates) / errors, distance)
    np.testing.assert_allclose((summary["upper"] - summary["lower"]) / 3.92, errors, rtol=width)


def assert_same(actual, expected):
    """Compare two tables within Monte Carlo error, which is about 0.02 widths for an endpoint."""
    width = (expected["upper"] - expected["lower"]).to_numpy()[:, None]
    columns = ["estimate", "lower", "upper"]
    np.testing.assert_array_less(
        abs(actual[columns].to_numpy() - expected[columns].to_numpy()) / width, 0.1
    )
