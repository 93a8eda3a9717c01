"""One λ against the sandwich, on the jaw growth of 27 children who were each measured four times.

Usage: python examples/orthodont_widths.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gibbs as pg

visits = pd.read_csv(Path(__file__).parent / "data" / "orthodont.csv")
age, is_girl = visits["age"] - 11, visits["sex"] == "Female"
X = np.column_stack([np.ones(len(visits)), age, is_girl, age * is_girl])

with pm.Model(coords={"term": ["boy at 11", "age", "girl", "age × girl"]}) as model:
    beta = pm.Normal("beta", 0, 50, dims="term")
    pg.Loss("fit", pg.losses.squared(visits["distance"], X @ beta))

options = {"groups": visits["child"], "random_seed": 1, "progressbar": False}
scalar_calibration = pg.calibrate(model, **options)
print(scalar_calibration, "\n")
print(pg.calibrate(model, method="sandwich", **options))

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
figure = pg.plot_calibration(scalar_calibration, backend="matplotlib")
figure.savefig(output_directory / "orthodont_widths.png", dpi=100)
