"""pm.do and pm.set_data apply to every term of a rewritten model."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.log_densities import assert_equals_model, assert_logps
from tests.support import SEED

Y = np.array([10.0, 10.2, 9.9])


def make_site(kind="observed"):
    with pm.Model() as model:
        mu = pm.Deterministic("mu", 2 * pm.Normal("b", 5, 0.1))
        shifted = pm.Deterministic("shifted", mu + 1)
        if kind == "observed":
            pm.Normal("y", shifted - 1, 0.1, observed=Y)
        else:
            pg.Loss("y", -pm.logp(pm.Normal.dist(shifted - 1, 0.1), Y))
    return model


# Each rewrite, and the weight that it leaves on each row.
REWRITES = {
    "identity": (lambda make_model: pg.renormalize(make_model(), 1), [1, 1, 1]),
    "renormalize": (lambda make_model: pg.renormalize(make_model(), 0.5), [0.5, 0.5, 0.5]),
    "combine": (lambda make_model: pg.combine([make_model(), make_model()], [1, 2]), [3, 3, 3]),
    "combine many": (lambda make_model: pg.combine([make_model() for _ in range(9)]), [9, 9, 9]),
    "nest": (lambda make_model: pg.nest([make_model()]), [1, 1, 1]),
    "unlearn rows": (lambda make_model: pg.unlearn(make_model(), "y", rows=[1]), [1, 0, 1]),
    "unlearn a site": (
        lambda make_model: pg.unlearn(pg.nest([make_model(), make_model()]), "0"),
        [1, 1, 1],
    ),
}


@pytest.mark.parametrize("kind", ["observed", "loss"])
@pytest.mark.parametrize("name", REWRITES)
def test_do_on_a_deterministic_changes_the_terms(name, kind):
    rewrite, weights = REWRITES[name]
    model = rewrite(lambda: make_site(kind))
    for target, mean in (("mu", 9.0), ("shifted", 8.0)):
        expected = stats.norm.logpdf(5.1, 5, 0.1) + stats.norm.logpdf(Y, mean, 0.1) @ weights
        assert_logps(pm.do(model, {target: 9.0}), [{"b": np.float64(5.1)}], [expected])


@pytest.mark.parametrize("name", REWRITES)
def test_do_on_a_deterministic_changes_forward_draws(name):
    model = pm.do(REWRITES[name][0](make_site), {"mu": -100.0})
    for draws in pm.draw(model.observed_RVs, 20, random_seed=SEED, mode="FAST_COMPILE"):
        np.testing.assert_allclose(draws, -100, atol=0.6)


TERMS = {
    "likelihood": lambda name, b, sd, y: pm.Normal(name, b, sd, observed=y),
    "loss": lambda name, b, sd, y: pg.Loss(name, ((y - b) / sd) ** 2),
    "learning rate": lambda name, b, sd, y: pg.Loss(name, (y - b) ** 2, learning_rate=sd),
}


@pytest.mark.parametrize("merge", [pg.combine, pg.nest])
@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize("kind", TERMS)
def test_data_of_both_a_prior_and_a_term_change_everywhere(kind, count, merge):
    def build_model(value, shifts):
        with pm.Model() as model:
            sd = pm.Data("sd", value)
            b = pm.Normal("b", 0, sd)
            for index, shift in enumerate(shifts):
                TERMS[kind](f"y{index}", b, sd, Y + shift)
        return model

    model = merge([build_model(1.0, [shift]) for shift in range(count)])
    pm.set_data({"sd": 3.0}, model=model)
    assert_equals_model(model, build_model(3.0, range(count)))
