"""Indices are checked, and a discrete variable is never evaluated outside its support."""

from itertools import product

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_gibbs as pg
from tests.support import QUIET, assert_close, assert_mean

Y = np.array([0.0, 1.0, 9.0])
STATES = np.array(list(product([0, 1], repeat=3)))
CENTRES, PRIOR_SD, NOISE_SD = np.array([1.0, 5.0]), 2.0, 3.0


def make_mixture_model():
    with pm.Model() as model:
        mu = pm.Normal("mu", CENTRES, PRIOR_SD)
        pm.Normal("y", mu[pm.Bernoulli("z", 0.5, shape=3)], NOISE_SD, observed=Y)
    return model


def compute_log_masses(power=1.0):
    """Return the log mass of each state of z under `power`, with mu integrated out."""
    variance = NOISE_SD**2 / power
    constant = 1.5 * (np.log(2 * np.pi * variance) - power * np.log(2 * np.pi * NOISE_SD**2))
    covariances = PRIOR_SD**2 * (STATES[:, :, None] == STATES[:, None]) + variance * np.eye(3)
    masses = [
        stats.multivariate_normal(CENTRES[z], c).logpdf(Y) for z, c in zip(STATES, covariances)
    ]
    return np.array(masses) + constant - np.log(8)


def draw_exact_posterior():
    rng = np.random.default_rng(0)
    z = STATES[rng.choice(8, size=(4, 1000), p=softmax(compute_log_masses()))]
    members = np.eye(2)[z]
    precision = 1 / PRIOR_SD**2 + members.sum(axis=2) / NOISE_SD**2
    mean = (CENTRES / PRIOR_SD**2 + Y @ members / NOISE_SD**2) / precision
    return az.from_dict({"posterior": {"mu": rng.normal(mean, precision**-0.5), "z": z}})


@pytest.mark.parametrize("with_draws", [False, True])
def test_log_partition_sums_over_a_discrete_index(with_draws):
    estimate = pg.log_partition(
        make_mixture_model(), draw_exact_posterior() if with_draws else None, **QUIET
    )
    assert estimate.se < 0.05
    assert_close(estimate, logsumexp(compute_log_masses()))


def test_the_path_sums_over_a_discrete_index():
    summary = pg.temperature_path(make_mixture_model(), [0.1, 1], **QUIET).summary
    errors = summary["log_partition"] - [logsumexp(compute_log_masses(power)) for power in (0.1, 1)]
    assert (summary["log_partition_se"] < 0.05).all()
    assert (abs(errors) <= 4 * summary["log_partition_se"] + 1e-9).all()


@pytest.mark.parametrize("power", [0.5, 4])
def test_update_moves_a_discrete_index(power):
    model = make_mixture_model()
    idata = pg.update(draw_exact_posterior(), model, pg.renormalize(model, power), **QUIET)
    assert_mean(idata.posterior["z"], softmax(compute_log_masses(power)) @ STATES)


@pytest.mark.parametrize(
    ("declare", "probabilities"),
    [
        (lambda: pm.Bernoulli("z", 0.3, shape=3), [0.7, 0.3]),
        (lambda: pm.Categorical("z", [0.2, 0.3, 0.5], shape=3), [0.2, 0.3, 0.5]),
        (lambda: pm.Binomial("z", 2, 0.5, shape=3), [0.25, 0.5, 0.25]),
        (lambda: pm.DiscreteUniform("z", 1, 3, shape=3) - 1, [1 / 3] * 3),
    ],
    ids=["Bernoulli", "Categorical", "Binomial", "DiscreteUniform"],
)
def test_a_finite_support_that_indexes_a_table_is_summed_exactly(declare, probabilities):
    table = np.array([0.0, 4.0, 8.0])[: len(probabilities)]
    with pm.Model() as model:
        pm.Normal("y", pt.as_tensor(table)[declare()], 3, observed=Y)
    expected = np.log(stats.norm.pdf(Y[:, None], table, 3) @ probabilities).sum()
    assert pg.log_partition(model, **QUIET).value == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("style", ["a variable for each step", "one vector"])
def test_a_hidden_markov_model_equals_the_forward_algorithm(style):
    transitions, means = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([-1.0, 1.5])
    y = np.random.default_rng(0).normal(means[np.arange(15) // 5 % 2])
    with pm.Model() as model:
        table = pt.as_tensor(transitions)
        if style == "one vector":
            z = pm.Bernoulli("z", 0.5, shape=15)
            pg.Loss("moves", -pt.log(2 * table[z[:-1], z[1:]]))
        else:
            steps = [pm.Categorical("z0", [0.5, 0.5])]
            for step in range(1, 15):
                steps.append(pm.Categorical(f"z{step}", table[steps[-1]]))
            z = pt.stack(steps)
        pm.Normal("y", pt.as_tensor(means)[z], 1, observed=y)

    forward = 0.5 * stats.norm.pdf(y[0], means)
    for value in y[1:]:
        forward = forward @ transitions * stats.norm.pdf(value, means)
    assert pg.log_partition(model, **QUIET).value == pytest.approx(np.log(forward.sum()), abs=1e-8)


OUTCOMES = np.tile([-2.0, 0.0, 2.0], 4)
INDEX_USES = {
    "likelihood": lambda mu, codes: pm.Normal("y", mu[codes], observed=OUTCOMES),
    "loss": lambda mu, codes: pg.Loss("y", (OUTCOMES - mu[codes]) ** 2),
    "prior": lambda mu, codes: pm.Normal("y", pm.Normal("a", mu[codes]), observed=OUTCOMES),
    "Potential": lambda mu, codes: pm.Potential("y", -((OUTCOMES - mu[codes]) ** 2)),
    "Deterministic": lambda mu, codes: pm.Deterministic("y", mu[codes]),
    "column": lambda mu, codes: pm.Deterministic("y", pt.outer(mu, mu)[:, codes]),
    "segment sum": lambda mu, codes: pm.Deterministic("y", pt.zeros(3)[codes].inc(mu[0])),
}
CODES = {
    "from one": lambda: np.tile([1, 2, 3], 4),
    "from one, in pm.Data": lambda: pm.Data("codes", np.tile([1, 2, 3], 4)),
    "below minus the length": lambda: np.tile([0, 1, -4], 4),
}
CALLS = {
    "sample": lambda model: pg.sample(model, **QUIET),
    "renormalize": lambda model: pg.renormalize(model, 0.5),
    "combine": lambda model: pg.combine([model, model]),
    "nest": lambda model: pg.nest([model]),
    "unlearn": lambda model: pg.unlearn(model, "other"),
}


def make_indexed_model(use, codes):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5, shape=3)
        INDEX_USES[use](mu, codes())
        pm.Normal("other", mu.sum(), observed=[0.0, 1.0])
    return model


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize("use", INDEX_USES)
def test_sample_refuses_an_index_out_of_range(use, codes):
    model = make_indexed_model(use, CODES[codes])
    with pytest.raises(pg.GibbsError, match="out of range"):
        CALLS["sample"](model)


@pytest.mark.parametrize("call", ["renormalize", "combine", "nest", "unlearn"])
@pytest.mark.parametrize("use", INDEX_USES)
def test_rewrites_refuse_an_index_out_of_range(use, call):
    model = make_indexed_model(use, CODES["from one"])
    with pytest.raises(pg.GibbsError, match="out of range"):
        CALLS[call](pg.classify(model, loss="y") if use == "Potential" else model)


def test_an_index_is_checked_again_after_set_data():
    model = make_indexed_model("Deterministic", lambda: pm.Data("codes", np.tile([0, 1, -1], 4)))
    posterior = CALLS["sample"](model).posterior
    np.testing.assert_array_equal(posterior["y"][..., :3], posterior["mu"])
    pm.set_data({"codes": np.tile([1, 2, 3], 4)}, model=model)
    with pytest.raises(pg.GibbsError, match="out of range"):
        CALLS["sample"](model)
