"""The temperature functions and the f-divergences, against baselines in plain PyMC."""

import numpy as np
import nutpie
import pymc as pm
from scipy import optimize, special, stats

import pymc_gibbs as pg
from benchmarks.common import (
    SAMPLE_OPTIONS,
    build_baseline_loss,
    build_baseline_model,
    build_gibbs_model,
    clear_memory_caches,
    compute_min_ess,
    print_table,
    simulate_data,
    suppress_warnings,
    time_call,
    time_warm_call,
)


def compute_conjugate_posterior(x, y, rate):
    """Return the exact mean, covariance, risk and log partition under the squared loss."""
    precision = 2 * rate * x.T @ x + np.eye(x.shape[1]) / 2.5**2
    covariance = np.linalg.inv(precision)
    mean = covariance @ (2 * rate * x.T @ y)
    risk = np.mean((y - x @ mean) ** 2) + np.trace(x.T @ x @ covariance) / len(y)
    log_partition = (
        -rate * y @ y + (mean @ precision @ mean - np.linalg.slogdet(2.5**2 * precision)[1]) / 2
    )
    return mean, covariance, risk, log_partition


def compare_path():
    x, y = simulate_data("squared", 2000, 7)
    alphas = np.geomspace(0.01, 1, 30)
    exact = np.array([compute_conjugate_posterior(x, y, alpha)[2] for alpha in alphas])
    risk_sd = np.sqrt(7 / 2) / (2000 * alphas)  # The posterior sd of the risk.

    def compute_error(risks):
        return float(np.sqrt(np.mean(((risks - exact) / risk_sd) ** 2)))

    def compute_risk(idata):
        return np.mean((y - idata.posterior.beta.values.reshape(-1, 7) @ x.T) ** 2)

    def refit_with_pymc():
        return [
            compute_risk(
                pm.sample(
                    model=build_baseline_model("squared", x, y, a),
                    random_seed=seed,
                    progressbar=False,
                )
            )
            for seed, a in enumerate(alphas)
        ]

    def refit_with_nutpie():
        with pm.Model() as model:
            loss = build_baseline_loss("squared", y, x @ pm.Normal("beta", 0, 2.5, shape=7))
            pm.Potential("fit", -pm.Data("rate", 1.0) * loss)
        compiled = nutpie.compile_pymc_model(model)
        return [
            compute_risk(
                nutpie.sample(compiled.with_data(rate=a), chains=2, seed=seed, progress_bar=False)
            )
            for seed, a in enumerate(alphas)
        ]

    path, seconds = time_warm_call(
        pg.temperature_path, build_gibbs_model("squared", x, y), alphas, **SAMPLE_OPTIONS
    )
    pm.sample(model=build_baseline_model("squared", x, y, 0.5), draws=10, **SAMPLE_OPTIONS)
    for name, (risks, baseline_seconds) in {
        "30 × `pm.sample`": time_call(refit_with_pymc),
        "nutpie, compiled once": time_warm_call(refit_with_nutpie),
    }.items():
        yield (
            "Path, 30 powers",
            name,
            seconds,
            baseline_seconds,
            baseline_seconds / seconds,
            compute_error(path.summary.risk.values),
            compute_error(risks),
        )


def compare_log_partition(seed_count=4):
    x, y = simulate_data("logistic", 2000, 7)
    model, baseline = build_gibbs_model("logistic", x, y), build_baseline_model("logistic", x, y)
    # The expected value, by importance sampling from a wide t around the mode.
    signed = x * (2 * y - 1)[:, None]

    def compute_log_density(beta):
        return special.log_expit(beta @ signed.T).sum(-1) + stats.norm.logpdf(beta, 0, 2.5).sum(-1)

    mode = optimize.minimize(lambda beta: -compute_log_density(beta), np.zeros(7)).x
    p = special.expit(x @ mode)
    proposal = stats.multivariate_t(mode, np.linalg.inv(x.T * (p * (1 - p)) @ x), df=30, seed=0)
    log_ratios = [
        compute_log_density(draws) - proposal.logpdf(draws) for draws in proposal.rvs((40, 5000))
    ]
    expected = special.logsumexp(log_ratios) - np.log(200_000)

    def estimate_with_gibbs(seed):
        clear_memory_caches()
        return pg.log_partition(model, random_seed=seed, progressbar=False).value

    def estimate_with_smc(seed):
        log_evidence = pm.sample_smc(
            model=baseline, random_seed=seed, progressbar=False
        ).sample_stats.log_marginal_likelihood
        return np.mean(
            [
                [v for v in np.hstack(chain.ravel()) if np.isfinite(v)][-1]
                for chain in log_evidence.values.reshape(2, -1)
            ]
        )

    results = []
    for method in (estimate_with_gibbs, estimate_with_smc):
        method(0)
        values, seconds = np.transpose(
            [time_call(method, seed) for seed in range(1, 1 + seed_count)]
        )
        results.append((float(seconds.mean()), float(np.sqrt(np.mean((values - expected) ** 2)))))
    (seconds, error), (baseline_seconds, baseline_error) = results
    yield (
        "`log_partition`",
        "`pm.sample_smc`",
        seconds,
        baseline_seconds,
        baseline_seconds / seconds,
        error,
        baseline_error,
    )


def compare_calibration():
    x, y = simulate_data("squared", 500, 3)
    y = y + (y - x @ np.linalg.lstsq(x, y)[0]) * np.abs(x[:, 1])
    rng = np.random.default_rng(0)

    def compute_exact_coverage(rate):
        fits = [
            compute_conjugate_posterior(x[rows], y[rows], rate)
            for rows in np.random.default_rng(1).integers(500, size=(10_000, 500))
        ]
        estimate = compute_conjugate_posterior(x, y, rate)[0]
        return np.mean(
            [np.abs(f[0] - estimate) < 1.96 * np.sqrt(np.diag(f[1])) for f in fits], axis=0
        ).min()

    def calibrate_by_refitting():
        """Run the same fixed-point search, with 200 NUTS fits at each step."""
        with pm.Model() as model:
            loss = build_baseline_loss("squared", y, x @ pm.Normal("beta", 0, 2.5, shape=3))
            pm.Potential("fit", -pm.Data("weights", np.ones(500)) * loss)
        compiled, rate = nutpie.compile_pymc_model(model), 1.0
        counts = rng.multinomial(500, np.full(500, 1 / 500), 200)

        def draw_coefficients(weights):
            trace = nutpie.sample(
                compiled.with_data(weights=weights), chains=2, seed=1, progress_bar=False
            )
            return trace.posterior.beta.values.reshape(-1, 3)

        for _ in range(10):
            estimate, bootstrap_errors = draw_coefficients(np.full(500, rate)).mean(axis=0), []
            for draws in map(draw_coefficients, rate * counts):
                centre, bounds = draws.mean(axis=0), np.quantile(draws, [0.025, 0.975], axis=0)
                bootstrap_errors.append(
                    (estimate - centre) / (np.where(estimate < centre, *bounds) - centre)
                )
            inflation = np.quantile(bootstrap_errors, 0.95, axis=0, method="higher").max()
            if 0.97 <= inflation <= 1:
                break
            rate *= (0.985 / inflation) ** 2
        return rate

    calibration, seconds = time_warm_call(
        pg.calibrate, build_gibbs_model("squared", x, y), **SAMPLE_OPTIONS
    )
    rate, baseline_seconds = time_call(calibrate_by_refitting)
    errors = (
        float(abs(compute_exact_coverage(value) - 0.95)) for value in (calibration.alpha, rate)
    )
    yield (
        "`calibrate`",
        "200 fits per step",
        seconds,
        baseline_seconds,
        baseline_seconds / seconds,
        *errors,
    )


def compare_update():
    for loss in ("squared", "logistic"):
        x, y = simulate_data(loss, 101_000, 7)
        source, target = (
            build_gibbs_model(loss, x[:100_000], y[:100_000]),
            build_gibbs_model(loss, x[1000:], y[1000:]),
        )
        idata = pg.sample(source, chains=2, **SAMPLE_OPTIONS)
        updated, seconds = time_warm_call(pg.update, idata, source, target, **SAMPLE_OPTIONS)
        pm.sample(
            model=build_baseline_model(loss, x[1000:], y[1000:]), draws=1, tune=1, **SAMPLE_OPTIONS
        )
        refitted, baseline_seconds = time_call(
            pm.sample, model=build_baseline_model(loss, x[1000:], y[1000:]), **SAMPLE_OPTIONS
        )
        errors = (compute_min_ess(result) ** -0.5 for result in (updated, refitted))
        yield (
            f"`update`, {loss}",
            "a fresh `pm.sample`",
            seconds,
            baseline_seconds,
            baseline_seconds / seconds,
            *errors,
        )


def report_divergences():
    with pm.Model() as model:
        pg.Gibbs("theta", pm.Normal.dist(shape=20), lambda t: ((t - 1) ** 2).sum() / 2, lam=1)
    names = ["kl", "reverse_kl", "jeffreys", "hellinger", "jensen_shannon", "chi_squared"]

    def solve_grid():
        first = pg.regularize(model, "jeffreys", **SAMPLE_OPTIONS)
        return [
            first.regularize(n, lam=lam, relaxed=True)
            for n in names
            for lam in np.geomspace(0.1, 30, 10)
        ]

    _, sample_seconds = time_warm_call(pm.sample, model=model, **SAMPLE_OPTIONS)
    first, solve_seconds = time_warm_call(pg.regularize, model, "jeffreys", **SAMPLE_OPTIONS)
    _, grid_seconds = time_warm_call(solve_grid)
    header = ["`pm.sample`", "One solve", "Ratio", "60 solves", "Ratio to one"]
    print_table(
        "f-divergences at d = 20, in seconds",
        header,
        [
            (
                sample_seconds,
                solve_seconds,
                solve_seconds / sample_seconds,
                grid_seconds,
                grid_seconds / solve_seconds,
            )
        ],
    )

    # As many Monte Carlo draws from Q as the same time allows.
    rng, losses, elapsed = np.random.default_rng(0), [], 0.0
    while elapsed < solve_seconds:
        batch, seconds = time_call(
            lambda: ((rng.normal(size=(100_000, 20)) - 1) ** 2).sum(axis=1) / 2
        )
        losses.append(batch)
        elapsed += seconds
    loss = np.concatenate(losses)

    def estimate_monte_carlo_risk(name, lam):
        if name == "kl":
            return special.softmax(-loss / lam) @ loss
        offset = np.exp(
            optimize.brentq(lambda g: np.mean(lam / (loss - loss.min() + np.exp(g))) - 1, -40, 10)
        )
        return np.average(loss, weights=1 / (loss - loss.min() + offset))

    rows = []
    for name, lam, exact in [
        ("kl", 0.1, 0.9917355),
        ("kl", 1, 7.5),
        ("reverse_kl", 1, 1.0),
        ("reverse_kl", 30, 19.0545707),
    ]:
        risk = first.regularize(name, lam=lam, relaxed=True).risk.value
        rows.append(
            (
                name,
                lam,
                float(100 * abs(risk / exact - 1)),
                float(100 * abs(estimate_monte_carlo_risk(name, lam) / exact - 1)),
            )
        )
    print_table(
        "Error of the risk, in %",
        ["Divergence", "λ", "`regularize`", f"{len(loss):,} draws from Q"],
        rows,
    )


def main():
    suppress_warnings()
    header = [
        "Job",
        "Baseline",
        "Seconds",
        "Baseline seconds",
        "Speed-up",
        "Error",
        "Baseline error",
    ]
    print_table(
        "Temperature",
        header,
        (
            row
            for job in (compare_path, compare_log_partition, compare_calibration, compare_update)
            for row in job()
        ),
    )
    report_divergences()


if __name__ == "__main__":
    main()
