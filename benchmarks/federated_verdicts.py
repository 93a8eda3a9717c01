"""How often a one-shot aggregate is accepted when inaccurate, or rejected when accurate.

Run as ``python -m benchmarks.federated_verdicts``. Each scenario has a set of simulated sites,
and each study is a random subset of them.
"""

import sys
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_gibbs as pg
from benchmarks.common import print_records, suppress_warnings
from pymc_gibbs.density.density import Density
from pymc_gibbs.measure.reading import read_measure
from pymc_gibbs.numerics.weights import compute_ess_fraction

SITE_COUNT, STUDY_COUNT, MAX_DISTORTION = 9, 38, 0.05


@dataclass(frozen=True)
class Scenario:
    """Sites whose coefficients are normal, with mean `beta` and sd `between_site_sd`."""

    loss: str
    row_count: int
    beta: tuple[float, ...]
    between_site_sd: float

    def simulate_site(self, rng: np.random.Generator) -> pm.Model:
        X = np.column_stack(
            [np.ones(self.row_count), rng.normal(size=(self.row_count, len(self.beta) - 1))]
        )
        X[:, -1] = X[:, -1] > 0.5
        eta, noise = (
            X @ rng.normal(self.beta, self.between_site_sd),
            rng.logistic(size=self.row_count),
        )
        with self.build_prior() as model:
            beta = model["beta"]
            if self.loss == "ordinal":
                y = np.digitize(noise, [-0.05, -0.05 + rng.choice([0, 0, 0.3])])
                pm.Categorical(
                    "y", pt.diff(pt.concatenate([[0], pt.sigmoid(beta), [1]])), observed=y
                )
            elif self.loss == "logistic":
                pm.Bernoulli("y", logit_p=X @ beta, observed=noise < eta)
            elif self.loss == "poisson":
                pm.Poisson("y", pt.exp(X @ beta), observed=rng.poisson(np.exp(eta)))
            else:
                pg.Loss("y", pg.losses.pinball(eta + noise, X @ beta, 0.75))
        return model

    def build_prior(self) -> pm.Model:
        with pm.Model() as model:
            if self.loss == "ordinal":
                ordered = pm.distributions.transforms.ordered
                pm.Normal("beta", [-1, 1], 3, transform=ordered, initval=[-1, 1])
            else:
                pm.Normal("beta", 0, 2.5, shape=len(self.beta))
        return model


SCENARIOS = {
    "Homogeneous sites": Scenario("logistic", 150, (0, 0.5, -0.5, 0.5), 0.1),
    "Small sites": Scenario("logistic", 35, (0, 0.5, -0.5, 0.5), 0.1),
    "Separation": Scenario("logistic", 60, (-1, 1, 4), 0.3),
    "One-sided sites": Scenario("logistic", 80, (-2, 0.5, -1), 1.5),
    "Empty cells": Scenario("ordinal", 60, (0, 0), 0.0),
    "Heterogeneous counts": Scenario("poisson", 100, (0.5, 0.3, -0.3), 0.4),
    "Quantiles": Scenario("pinball", 300, (0, 1, 1), 0.1),
    "Heterogeneous quantiles": Scenario("pinball", 150, (0, 1, 1), 0.8),
}


def estimate_true_kl(result: pg.federated.Aggregate, sites: list[Density]) -> float:
    """Estimate KL(pooled ‖ aggregate) by importance sampling from a Student t proposal."""
    density = Density(read_measure(result.model, allow_aggregate=True))
    draws = result.idata.posterior["beta"].values
    points = density.space.unconstrain({"beta": draws.reshape(-1, draws.shape[-1])})
    rng, cholesky = np.random.default_rng(0), np.linalg.cholesky(np.cov(points.T))
    t = rng.standard_t(4, (6000, len(cholesky)))
    points = points.mean(axis=0) + 1.2 * t @ cholesky.T
    state = density.evaluate(points, gradient=False)
    pooled = state.log_reference - sum(site.compute_total_loss(points)[:, 0] for site in sites)
    proposal = -2.5 * np.log1p(t * t / 4).sum(axis=1)
    p, q = (
        np.nan_to_num(log_density, nan=-1e9, neginf=-1e9) - proposal
        for log_density in (pooled, state.logp)
    )
    if compute_ess_fraction(p) < 0.01:
        return np.inf
    p, q = p - np.logaddexp.reduce(p), q - np.logaddexp.reduce(q)
    return float(np.exp(p) @ (p - q))


def simulate_studies(scenario: Scenario, rng: np.random.Generator) -> np.ndarray:
    """Return the true and the reported distortion of each study."""
    candidates, results = [], []
    while len(candidates) < SITE_COUNT:
        model = scenario.simulate_site(rng)
        try:
            summary = pg.federated.summarize(
                model, site=len(candidates), random_seed=1, progressbar=False
            )
        except pg.federated.DisclosureError:
            continue
        candidates.append((summary, Density(read_measure(model))))
    for seed in range(STUDY_COUNT):
        summaries, sites = zip(
            *(candidates[index] for index in rng.permutation(SITE_COUNT)[: rng.integers(2, 7)])
        )
        settings = {"draws": 500, "chains": 2, "random_seed": seed, "progressbar": False}
        result = pg.federated.aggregate(
            summaries, scenario.build_prior(), max_distortion=np.inf, **settings
        )
        results.append((estimate_true_kl(result, list(sites)), result.distortion.value))
    return np.array(results)


def count_verdicts(name: str, results: np.ndarray) -> dict[str, object]:
    true_kl, accepted = results[:, 0], results[:, 1] <= MAX_DISTORTION
    inaccurate, accurate = true_kl > 2 * MAX_DISTORTION, true_kl < MAX_DISTORTION / 2
    row = {
        "Scenario": name,
        "Studies": len(true_kl),
        "Accepted, of KL > 2 × limit": f"{accepted[inaccurate].sum()} of {inaccurate.sum()}",
        "Rejected, of KL < limit / 2": f"{(~accepted[accurate]).sum()} of {accurate.sum()}",
    }
    print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
    return row


def main() -> None:
    suppress_warnings()
    results, rows = [], []
    for seed, (name, scenario) in enumerate(SCENARIOS.items()):
        results.append(simulate_studies(scenario, np.random.default_rng(seed)))
        rows.append(count_verdicts(name, results[-1]))
    print_records(
        f"Verdicts at the limit of {MAX_DISTORTION}",
        [*rows, count_verdicts("All", np.concatenate(results))],
    )


if __name__ == "__main__":
    main()
