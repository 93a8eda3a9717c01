"""A quadratic loss is sent without distortion, so its aggregate has a closed form."""

import pickle
from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_gibbs as pg
from tests.federated.federation import (
    LABELS,
    aggregate,
    assert_gaussian,
    build_linear_model,
    compute_linear_posterior,
    simulate_rows,
    summarize,
)
from tests.support import QUIET


def test_the_reference_counts_once(first_round, sites):
    mean, precision = compute_linear_posterior(sites)
    assert_gaussian(first_round.model, mean, precision)
    assert first_round.distortion.value < 1e-9
    beta = first_round.idata.posterior["beta"]
    assert tuple(beta["term"].values) == LABELS
    assert (abs(beta.mean(("chain", "draw")) - mean) < 4 * az.mcse(beta)).all()
    assert pg.describe(first_round.model).lam == pytest.approx(1 / 190)


def test_pymc_reads_the_same_density(first_round, sites):
    mean, precision = compute_linear_posterior(sites)
    logp, step = first_round.model.compile_logp(mode="FAST_COMPILE"), np.array([0.1, -0.2, 0.05])
    difference = logp({"beta": mean}) - logp({"beta": mean + step})
    assert difference == pytest.approx(step @ precision @ step / 2)


def test_the_order_of_messages_does_not_change_the_draws(messages, first_round):
    assert aggregate(messages[::-1]).idata.posterior.equals(first_round.idata.posterior)


def test_dropping_a_message_unlearns_its_site(messages, sites):
    assert_gaussian(aggregate(messages[1:]).model, *compute_linear_posterior(sites[1:]))


def test_a_second_round_is_exact_too(answers, sites):
    result = aggregate(answers)
    assert result.round == 2
    assert_gaussian(result.model, *compute_linear_posterior(sites))


def test_sites_may_differ_in_lam_prior_and_label_order(sites, messages):
    order = [2, 0, 1]
    X, y = sites[0]
    site_model = build_linear_model(
        X[:, order], y, labels=np.array(LABELS)[order], mean=(5.0, -3.0, 1.0), lam=0.5
    )
    mixed = [summarize(site_model, "a"), *messages[1:]]
    with pytest.raises(pg.GibbsError, match=r"site 'a'.*lam="):
        aggregate(mixed)
    result = aggregate(mixed, lam=0.01)
    assert_gaussian(result.model, *compute_linear_posterior(sites, 1 / (190 * 0.01)))
    assert result.sites["power"]["a"] == pytest.approx(60 * 0.5 / (190 * 0.01))


def test_a_covariate_that_is_constant_at_a_site(sites, messages):
    X, y = simulate_rows(5)
    X[:, 2] = 3.0
    message = summarize(build_linear_model(X, y), "d")
    assert message.surrogate.rank == 2
    assert_gaussian(
        aggregate([*messages, message]).model, *compute_linear_posterior([*sites, (X, y)])
    )
    with pm.Model() as flat:
        pm.Flat("beta", shape=3)
    with pytest.raises(pg.ImproperError, match="beta"):
        aggregate([message], flat)


def test_the_log_partition_is_that_of_the_pooled_rows(first_round, answers, sites):
    X, y = (np.concatenate(arrays) for arrays in zip(*sites))
    marginal = stats.multivariate_normal(X @ [0.1, 0, -0.1], np.eye(190) + 4 * X @ X.T)
    expected = marginal.logpdf(y) + 95 * np.log(2 * np.pi)
    for result, draws in ((first_round, first_round.idata), (aggregate(answers), None)):
        estimate = pg.log_partition(result.model, draws, **QUIET)
        assert estimate.se < 0.1 and abs(estimate.value - expected) < 4 * estimate.se + 1e-3


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda model: pg.renormalize(model, 0.01),
        lambda model: pg.combine([model, build_linear_model(*simulate_rows(9))]),
        lambda model: pg.temperature_path(model, [0.01, 1], **QUIET),
        lambda model: pg.federated.run([build_linear_model(*simulate_rows(9))], model, **QUIET),
    ],
)
def test_rewrites_that_move_an_aggregate_s_posterior_are_rejected(first_round, rewrite):
    with pytest.raises(pg.GibbsError, match=r"only around its own posterior.*aggregate"):
        rewrite(first_round.model)


def test_a_reference_with_a_site_s_rows_is_refused(messages, answers, sites):
    for round_messages in (messages, answers):
        with pytest.raises(pg.GibbsError, match="already holds the rows of site 'b'"):
            aggregate(round_messages, build_linear_model(*sites[1]))
    with pytest.raises(pg.GibbsError, match="rows of all the sites"):
        aggregate(messages, build_linear_model(*(np.concatenate(arrays) for arrays in zip(*sites))))
    with pytest.raises(pg.GibbsError, match="already holds the rows of site '1'"):
        pg.federated.run(
            [build_linear_model(*site) for site in sites], build_linear_model(*sites[1]), **QUIET
        )
    earlier = simulate_rows(7, 40)
    assert_gaussian(
        aggregate(messages, build_linear_model(*earlier)).model,
        *compute_linear_posterior([*sites, earlier]),
    )


def test_a_thousand_messages_make_one_term(messages, sites):
    result = aggregate([replace(messages[k % 2], site=str(k)) for k in range(1000)])
    assert len(result.model.potentials) == 1
    assert_gaussian(result.model, *compute_linear_posterior(sites[:2], 500))


def test_results_pickle_and_print(first_round, messages):
    copy = pickle.loads(pickle.dumps(first_round))
    assert copy.idata.posterior.equals(first_round.idata.posterior)
    assert "3 sites and 190 rows" in repr(copy)
    assert "site 'a', round 1" in repr(pickle.loads(pickle.dumps(messages[0])))


def test_messages_of_different_rounds_are_rejected(messages, answers):
    with pytest.raises(pg.GibbsError, match=r"site 'b'.*site 'a'.*rounds 2 and 1"):
        aggregate([messages[0], *answers[1:]])
    stale = replace(answers[2], round=replace(answers[2].round, request="another"))
    with pytest.raises(pg.GibbsError, match=r"site 'c'.*different requests"):
        aggregate([*answers[:2], stale])
    with pytest.raises(pg.GibbsError, match="no share from 'c'"):
        aggregate(answers[:2])


def test_variables_that_disagree(messages):
    with pytest.raises(pg.GibbsError, match=r"no prior for 'beta', which site 'a'"):
        aggregate(messages, build_linear_model(name="slope"))
    with pytest.raises(pg.GibbsError, match=r"dim 'term'.*site 'a'"):
        aggregate(messages, build_linear_model(labels=("one", "age", "sex")))
    with pm.Model() as longer:
        pm.Normal("beta", shape=4)
    with pytest.raises(pg.GibbsError, match=r"shape \(3,\) in site 'a'"):
        aggregate(messages, longer)


def test_labels_in_two_orders_need_labels_in_the_reference(messages):
    [beta] = messages[0].variables
    reversed_message = replace(messages[0], variables=(replace(beta, labels=(LABELS[::-1],)),))
    with pm.Model() as unlabelled:
        pm.Normal("beta", shape=3)
    with pytest.raises(pg.GibbsError, match="dim 'term'"):
        aggregate([reversed_message, messages[1]], unlabelled)


@pytest.mark.parametrize(
    "options", [{"max_distortion": np.nan}, {"max_distortion": -1}, {"lam": 0}, {"draws": 10}]
)
def test_bad_settings(messages, options):
    with pytest.raises(pg.GibbsError, match=next(iter(options))):
        aggregate(messages, **options)


def test_bad_arguments(first_round, sites):
    with pytest.raises(pg.GibbsError, match="at least one"):
        aggregate([])
    with pytest.raises(pg.GibbsError, match="is a Request"):
        aggregate([first_round.request])
    with pytest.raises(pg.GibbsError, match="around must be a request"):
        summarize(build_linear_model(*sites[0]), "a", around=first_round)
    with pytest.raises(pg.GibbsError, match="local names 'u'"):
        summarize(build_linear_model(*sites[0]), "a", local="u")
    with pytest.raises(pg.GibbsError, match="no loss"):
        summarize(build_linear_model(), "a")


def test_a_discrete_variable_is_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("z", 0.5), observed=np.arange(30.0))
    with pytest.raises(pg.GibbsError, match="'z' is discrete"):
        summarize(model, "a")


def test_centred_bambi_predictors_are_refused(sites):
    import bambi
    import pandas as pd

    X, y = sites[0]
    model = bambi.Model("y ~ x", pd.DataFrame({"y": y, "x": X[:, 1] + 5}))
    model.build()
    with pytest.raises(pg.GibbsError, match="center_predictors"):
        summarize(model.backend.model, "a")


def test_plot_sites_draws_each_site_and_the_aggregate(first_round, sites):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    axes = pg.federated.plot_sites(first_round, backend="matplotlib").get_viz(
        "plot", panel="beta[dose]"
    )
    centers = [line.get_xdata().mean() for line in axes.lines]
    expected = [
        compute_linear_posterior(group)[0][2] for group in (sites, *([site] for site in sites))
    ]
    np.testing.assert_allclose(centers, expected, atol=4 * 0.17 / np.sqrt(1000))
    plt.close("all")
    with pytest.raises(pg.GibbsError, match="'gamma'"):
        pg.federated.plot_sites(first_round, var_names="gamma")


def test_plot_sites_draws_the_disagreement_of_shares(answers):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    result = aggregate(answers)
    figure = pg.federated.plot_sites(result, backend="matplotlib")
    line_ends = [line.get_xdata()[1] for line in figure.get_viz("plot", panel="disagreement").lines]
    np.testing.assert_allclose(line_ends, result.sites["disagreement"])
    plt.close("all")


def test_weights_are_compared_term_by_term():
    def build_site_model(first, second):
        X, y = simulate_rows(0)
        with build_linear_model(X, y, learning_rate=first) as model:
            pg.Loss("other", pg.losses.squared(-y, X @ model["beta"]), learning_rate=second)
        return model

    with pytest.raises(pg.GibbsError, match="not the pooled measure"):
        aggregate(
            [summarize(build_site_model(1, 0.1), "a"), summarize(build_site_model(0.1, 1), "b")]
        )
