"""Six divergences on one real problem: Engel's curve of log food spending against log income.

With three parameters, reverse KL and Jensen-Shannon have no solution below a critical λ.

Usage: python examples/engel_divergences.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pymc_gibbs as pg

DIVERGENCES = ["kl", "reverse_kl", "jeffreys", "hellinger", "jensen_shannon", "chi_squared"]

households = pd.read_csv(Path(__file__).parent / "data" / "engel.csv")
income, food = np.log(households["income"] / 900).to_numpy(), np.log(households["foodexp"] / 600)

with pm.Model() as model:
    elasticity = pm.Normal("elasticity", 1, 0.5)
    quadratic = pm.Normal("quadratic", 0, 0.5)
    intercept = pm.Normal("intercept", 0, 0.5)
    pg.Loss("fit", pg.losses.squared(food, intercept + elasticity * income + quadratic * income**2))

kl_result = pg.regularize(model, "kl", lam=0.01, random_seed=1, progressbar=False)
try:
    kl_result.regularize("reverse_kl")
except pg.NoSolutionError as error:
    print(error, "\n")

# All the other solutions reuse the draws of `kl_result`.
lams = np.geomspace(1e-3, 10, 13)
results = [
    kl_result.regularize(name, lam=lam, relaxed=True) for name in DIVERGENCES for lam in lams
]
risks = pd.DataFrame([(r.name, r.lam, r.risk.value) for r in results], columns=["f", "λ", "risk"])
print(risks.pivot(index="λ", columns="f", values="risk")[DIVERGENCES].round(4).to_string())

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
figure = pg.plot_divergences(results, lam=0.02, max_parameters=2, backend="matplotlib")
figure.savefig(output_directory / "engel_divergences.png", dpi=100)
