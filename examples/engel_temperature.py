"""Choosing λ for a median regression of food spending on income, on Engel's 1857 data.

Usage: python examples/engel_temperature.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gibbs as pg

households = pd.read_csv(Path(__file__).parent / "data" / "engel.csv")
X = np.column_stack([np.ones(len(households)), households["income"]])
options = {"random_seed": 1, "progressbar": False}

# The learning rate of 1 is arbitrary: it would mean something else in centimes than in francs.
with pm.Model(coords={"coefficient": ["intercept", "income"]}) as model:
    beta = pm.Normal("beta", 0, [500, 2], dims="coefficient")
    pg.Loss("median", pg.losses.pinball(households["foodexp"], X @ beta, 0.5))

calibration = pg.calibrate(model, **options)
print(calibration, "\n")

# One path gives the posterior at every power, with no further fit.
path = pg.temperature_path(model, np.geomspace(1e-3, 1, 19), **options)
print("95% interval for the fraction of an extra franc that goes to food")
for name, alpha in [("learning rate 1", 1), ("calibrated", calibration.alpha)]:
    slope = path.draws(alpha).posterior["beta"].sel(coefficient="income")
    lower, upper = slope.quantile([0.025, 0.975]).values
    print(f"  {name:16}{lower:.3f} to {upper:.3f}")

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
pg.plot_path(path, backend="matplotlib").savefig(output_directory / "engel_path.png", dpi=100)
