"""The normalized power prior: against 75 fits with bridge sampling, and against exact answers."""

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    compute_min_ess,
    print_records,
    simulate_data,
    suppress_warnings,
    time_call,
    time_warm_call,
)

# The powers are dense near zero, where the log partition has the largest second derivative.
FITTED_POWERS = np.linspace(0, 1, 76)[1:] ** 4
# A fine grid of powers for quadrature, which is dense at both ends.
QUADRATURE_EDGES = np.sin(np.linspace(0, np.pi / 2, 20_001)) ** 2
QUADRATURE_POWERS = (QUADRATURE_EDGES[1:] + QUADRATURE_EDGES[:-1]) / 2


def build_logistic_model(x, y):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", 0, 2.5, shape=x.shape[1]), observed=y)
    return model


def add_tempered_likelihood(x, y, power):
    """Add the prior and the likelihood raised to `power` to the current model. Return `beta`."""
    beta = pm.Normal("beta", 0, 2.5, shape=x.shape[1])
    pm.Potential("historical", -power * pt.softplus((1 - 2 * y) * (x @ beta)).sum())
    return beta


def estimate_log_partition(idata, x, y, power):
    """Run Meng and Wong's bridge sampling, with a Gaussian fitted to half of the draws."""
    proposal_fit_draws, bridge_draws = np.split(
        idata.posterior["beta"].values.reshape(-1, x.shape[1]), 2
    )
    proposal = stats.multivariate_normal(
        proposal_fit_draws.mean(axis=0), np.cov(proposal_fit_draws.T), seed=0
    )

    def compute_log_ratio(beta):
        log_likelihood = special.log_expit((2 * y - 1) * (beta @ x.T)).sum(axis=1)
        return (
            power * log_likelihood + stats.norm.logpdf(beta, 0, 2.5).sum(1) - proposal.logpdf(beta)
        )

    posterior_ratios, proposal_ratios = (
        compute_log_ratio(bridge_draws),
        compute_log_ratio(proposal.rvs(len(bridge_draws))),
    )
    log_partition = np.median(posterior_ratios)
    for _ in range(20):
        log_partition += np.log(
            special.expit(proposal_ratios - log_partition).mean()
            / special.expit(log_partition - posterior_ratios).mean()
        )
    return log_partition


def sample_joint_model(current, historical, log_partitions):
    """Sample the power and the coefficients, with the log partition interpolated linearly."""
    knots = np.append(0, FITTED_POWERS)
    slopes = np.diff(np.append(0, log_partitions)) / np.diff(knots)
    with pm.Model():
        power = pm.Beta("power", 1, 1)
        pm.Bernoulli(
            "y",
            logit_p=current[0] @ add_tempered_likelihood(*historical, power),
            observed=current[1],
        )
        pm.Potential("normalizer", -slopes @ pt.clip(power - knots[:-1], 0, np.diff(knots)))
        return pm.sample(chains=4, **SAMPLE_OPTIONS)


def report_speed():
    """Print the wall-clock time of each method, and its ratio to that of `pg.borrow`."""
    suppress_warnings()
    x, y = simulate_data("logistic", 600, 5)
    current, historical = (x[:200], y[:200]), (x[200:], y[200:])

    def refit_with_pymc():
        log_partitions = []
        for power in FITTED_POWERS:
            with pm.Model():
                add_tempered_likelihood(*historical, power)
                log_partitions.append(
                    estimate_log_partition(pm.sample(**SAMPLE_OPTIONS), *historical, power)
                )
        return sample_joint_model(current, historical, log_partitions)

    def refit_with_nutpie():
        with pm.Model() as model:
            add_tempered_likelihood(*historical, pm.Data("a", 1.0))
        compiled = nutpie.compile_pymc_model(model)
        options = {"chains": 2, "seed": 1, "progress_bar": False}
        fits = (nutpie.sample(compiled.with_data(a=power), **options) for power in FITTED_POWERS)
        return sample_joint_model(
            current,
            historical,
            [
                estimate_log_partition(fit, *historical, power)
                for fit, power in zip(fits, FITTED_POWERS)
            ],
        )

    def build_record(method, idata, seconds):
        return {
            "Method": method,
            "Wall-clock seconds": seconds,
            "Against `pg.borrow`": seconds / borrow_seconds,
            "Mean power": float(idata.posterior["power"].mean()),
            "Minimum ESS": round(compute_min_ess(idata)),
        }

    result, borrow_seconds = time_warm_call(
        pg.borrow,
        build_logistic_model(*current),
        build_logistic_model(*historical),
        **SAMPLE_OPTIONS,
    )
    rows = [
        build_record("`pg.borrow`", result.idata, borrow_seconds),
        build_record("75 fits by nutpie, compiled once", *time_warm_call(refit_with_nutpie)),
        build_record("75 calls of `pm.sample`", *time_call(refit_with_pymc)),
    ]
    print_records("A logistic regression, with 200 current and 400 historical rows", rows)


def build_binomial_problem(historical_mean):
    """Return both models, and the log evidence and posterior mean at each quadrature power."""

    def build_study(event_count, patient_count):
        with pm.Model() as model:
            pm.Binomial("y", patient_count, pm.Beta("theta", 1, 1), observed=event_count)
        return model

    a, b = (
        1 + QUADRATURE_POWERS * 500 * historical_mean,
        1 + QUADRATURE_POWERS * 500 * (1 - historical_mean),
    )
    log_evidence = special.betaln(a + 20, b + 80) - special.betaln(a, b)
    return (
        build_study(20, 100),
        build_study(round(500 * historical_mean), 500),
        log_evidence,
        (a + 20) / (a + b + 100),
    )


def build_poisson_problem(historical_mean):
    def build_study(y):
        with pm.Model() as model:
            pm.Poisson("y", pm.Gamma("theta", 1, 0.1), observed=y)
        return model

    shape, rate = 1 + QUADRATURE_POWERS * 100 * historical_mean, 0.1 + QUADRATURE_POWERS * 100
    log_evidence = stats.nbinom.logpmf(90, shape, rate / (rate + 30))
    return (
        build_study(np.full(30, 3)),
        build_study(np.full(100, historical_mean)),
        log_evidence,
        (shape + 90) / (rate + 30),
    )


def build_normal_problem(historical_mean):
    def build_study(mean, row_count):
        with pm.Model() as model:
            pm.Normal(
                "y", pm.Normal("theta", 0, 10), 1, observed=mean + np.linspace(-2, 2, row_count)
            )
        return model

    precision, total = 0.01 + QUADRATURE_POWERS * 100, QUADRATURE_POWERS * 100 * historical_mean
    log_evidence = stats.norm.logpdf(0, total / precision, np.sqrt(1 / precision + 1 / 30))
    return (
        build_study(0, 30),
        build_study(historical_mean, 100),
        log_evidence,
        total / (precision + 30),
    )


def measure_accuracy(seed_count=10):
    """Yield the root mean square errors of `pg.borrow` on each conjugate model."""
    for family, build_problem, historical_means in (
        ("binomial", build_binomial_problem, (0.2, 0.8)),
        ("poisson", build_poisson_problem, (3, 12)),
        ("normal", build_normal_problem, (0.1, 4)),
    ):
        for case, historical_mean in zip(("agreement", "conflict"), historical_means):
            current, historical, log_evidence, means = build_problem(historical_mean)
            weights = special.softmax(log_evidence + np.log(np.diff(QUADRATURE_EDGES)))
            errors = []
            for seed in range(seed_count):
                result = pg.borrow(current, historical, random_seed=seed, progressbar=False)
                theta, power_error = (
                    result.idata.posterior["theta"],
                    result.power.value - weights @ QUADRATURE_POWERS,
                )
                shift = float((theta.mean() - weights @ means) / theta.std())
                errors.append(
                    [
                        power_error / (weights @ QUADRATURE_POWERS),
                        power_error / result.power.se,
                        shift,
                    ]
                )
            relative, standardized, shift = np.sqrt(np.mean(np.square(errors), axis=0))
            yield {
                "Model": f"{family}, {case}",
                "Exact mean power": weights @ QUADRATURE_POWERS,
                "Error, %": 100 * relative,
                "Error, in reported standard errors": standardized,
                "Error of the parameter's mean, in sds": shift,
            }


def main():
    report_speed()
    print_records("Conjugate models: root mean square errors", list(measure_accuracy()))


if __name__ == "__main__":
    main()
