"""Quantile regression of medical spending at the six sites of the RAND Health Insurance Experiment.

Each site defines a Gibbs posterior on its rows. Nesting the six, combining them, or updating
one site's draws gives the posterior of the pooled data. Averaging does not, as the verdict shows.

Usage: python examples/rand_hie.py [FIGURE_PATH]
"""

import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_gibbs as pg

QUANTILE = 0.9
LEARNING_RATE = 0.003  # per dollar of loss
COEFFICIENTS = {
    "intercept": "for a man of 25 with\nfree care and no disease",
    "coinsurance": "for paying the bills,\nagainst free care",
    "age": "per 10 years",
    "female": "against male",
    "diseases": "per 10\nchronic diseases",
}
CONTROL = "averaged (control)"


def build_quantile_regression(subjects: pd.DataFrame) -> pm.Model:
    """Build the Gibbs posterior of a linear model for a high quantile of spending, in dollars."""
    # Centres and scales are fixed, so that each coefficient means the same at every site.
    X = np.column_stack(
        [
            np.ones(len(subjects)),
            subjects["coinsurance"] / 100,
            (subjects["age"] - 25) / 10,
            subjects["female"],
            subjects["diseases"] / 10,
        ]
    )
    with pm.Model(coords={"coefficient": list(COEFFICIENTS)}) as model:
        pg.Gibbs(
            "beta",
            reference=pm.Normal.dist(0, 500),
            loss=lambda beta: pg.losses.pinball(subjects["spending"], X @ beta, QUANTILE),
            learning_rate=LEARNING_RATE,
            dims="coefficient",
        )
    return model


def main(figure_path: Path) -> None:
    subjects = pd.read_csv(Path(__file__).parent / "data" / "rand_hie.csv")
    sites = {
        f"site {site}": build_quantile_regression(rows) for site, rows in subjects.groupby("site")
    }
    models = {
        **sites,
        "pooled": build_quantile_regression(subjects),
        "nested": pg.nest(sites),  # Each site's posterior is the next one's reference.
        "combined": pg.combine(sites),  # The product of all six, with the prior counted once.
        CONTROL: pg.combine(sites, alphas=[1 / 6] * 6),
    }

    print(
        f"The {QUANTILE} quantile of medical spending, for {len(subjects):,} people at six sites\n"
    )
    print(pg.describe(models["combined"]), "\n\nSampling ...\n", flush=True)
    runs = {
        name: pg.sample(model, random_seed=seed, progressbar=False)
        for seed, (name, model) in enumerate(models.items())
    }
    # Update the first site's draws to the posterior of all six, without refitting.
    runs["updated"] = pg.update(
        runs["site 1"], sites["site 1"], models["nested"], random_seed=len(runs), progressbar=False
    )
    print("Posterior mean ± sd, in dollars")
    print(pd.DataFrame({name: format_mean_and_sd(run) for name, run in runs.items()}).T.to_string())

    print("\nIs it the posterior of the pooled data?")
    results = {}
    for name in ("nested", "combined", "updated", CONTROL):
        results[name] = result = pg.equivalence(runs[name], runs["pooled"])
        print(f"  {name:20}{result.verdict:12}{result.reason}")

    del runs["updated"], results["updated"]  # The figure shows the rewrites alone.
    plot_results(runs, results).savefig(figure_path, dpi=110)
    print(f"\nSaved {figure_path}")


def format_mean_and_sd(run: xr.DataTree) -> pd.Series:
    draws = az.extract(run, var_names="beta").to_pandas()
    return draws.apply(lambda row: f"{row.mean():.0f} ± {row.std():2.0f}", axis=1).rename_axis(None)


def plot_results(runs: dict[str, xr.DataTree], results: dict[str, pg.Equivalence]) -> plt.Figure:
    """Plot the marginal posteriors, above the evidence for each verdict."""
    figure = plt.figure(figsize=(11.5, 9.6), layout="constrained")
    top, *subfigures = figure.subfigures(
        1 + len(results), height_ratios=[1.55] + [1] * len(results)
    )
    top.suptitle(
        f"RAND Health Insurance Experiment: the {QUANTILE} quantile of medical spending",
        weight="bold",
    )
    styles = {
        "site 1": {"color": "0.7", "linewidth": 0.8, "label": "each site alone"},
        "pooled": {"color": "#a9cbe8", "linewidth": 6, "label": "pooled data"},
        "nested": {"color": "#1f6fb2", "label": "nested"},
        "combined": {"color": "black", "linestyle": ":", "label": "combined"},
        CONTROL: {"color": "#c1272d", "label": CONTROL},
    }
    for ax, (coefficient, description) in zip(
        top.subplots(1, 5), COEFFICIENTS.items(), strict=True
    ):
        for name, run in runs.items():
            draws = run["posterior"]["beta"].sel(coefficient=coefficient)
            curve = draws.azstats.kde(bw_fct=1.5)
            ax.plot(*curve, **styles.get(name, styles["site 1"] | {"label": None}))
        ax.set(title=coefficient, xlabel=f"dollars {description}", yticks=[], ylim=(0, None))
        ax.spines[["left", "right", "top"]].set_visible(False)
    top.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)

    panels = ["mean", "sd", "lower_tail", "upper_tail", "correlation"]
    for subfigure, (name, result) in zip(subfigures, results.items(), strict=True):
        axes = xr.Dataset(
            {"plot": ("panel", subfigure.subplots(1, 5, sharey=True))}, {"panel": panels}
        )
        collection = az.PlotCollection(axes, xr.DataTree(axes), backend="matplotlib")
        pg.plot_equivalence(result, plot_collection=collection, visuals={"figure_title": False})
        subfigure.suptitle(f"{name.capitalize()} against pooled: {result.verdict}", weight="bold")
    figure.supxlabel(
        "Bars are 90% Monte Carlo intervals. The shaded bands are the margins.", size=10
    )
    return figure


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "rand_hie.png"))
