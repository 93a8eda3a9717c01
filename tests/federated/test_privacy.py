"""Insert identifiable subjects, and try to reconstruct their rows from the server's inputs."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

import pymc_gibbs as pg
from pymc_gibbs.federated.files import masks
from pymc_gibbs.federated.files.sums import ShareSums
from pymc_gibbs.federated.site.disclosure import Leverage
from pymc_gibbs.federated.site.site import Site
from pymc_gibbs.measure.reading import read_measure
from tests.federated.federation import (
    build_linear_model,
    build_logistic_model,
    run_masked_round,
    simulate_patients,
    simulate_rows,
    start_masked_study,
    summarize,
)
from tests.support import QUIET

TARGET_ROW = np.array([1.0, 2.3, 1.0])


def build_single_event_case():
    X, _ = simulate_patients(0, 60)
    X[7] = TARGET_ROW
    return build_logistic_model(X, np.arange(60) == 7), None


def build_singleton_category_case():
    X, y = simulate_rows(0)
    X[:, 2] = 0
    X[7] = TARGET_ROW
    return build_linear_model(X, y), None


def build_singleton_contrast_case():
    """Row 7 is identified by the difference of two columns, and by no single column."""
    X, y = simulate_rows(0)
    X[:, 2] = X[:, 1] + (np.arange(60) == 7)
    return build_linear_model(X, y), None


def build_outlier_case():
    X, y = simulate_rows(0)
    y[7] = 1e4
    return build_linear_model(X, y), None


def build_duplicated_row_case():
    X, y = simulate_rows(0)
    X[:, 2] = X[:, 1] + (np.arange(60) == 7)
    return build_linear_model(np.vstack([X, X[7], X[7]]), np.append(y, [y[7], y[7]])), None


def build_repeated_visits_case():
    X, y = simulate_rows(0, 120)
    X[:, 2] = np.arange(120) < 4
    return build_linear_model(X, y), np.arange(120) // 4


def build_six_subject_case():
    return build_linear_model(*simulate_rows(0, 24)), np.arange(24) // 4


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (build_single_event_case, "just 1 of its subjects"),
        (build_singleton_category_case, "just 1 of its subjects"),
        (build_singleton_contrast_case, "row 7 of 'fit'"),
        (build_outlier_case, "row 7 of 'fit'"),
        (build_duplicated_row_case, "row 7 of 'fit'"),
        (build_repeated_visits_case, "just 1 of its subjects"),
        (build_six_subject_case, "6 rows or subjects.*min_rows=20"),
    ],
)
def test_a_disclosive_message_is_only_sent_masked(case, cause):
    model, groups = case()
    request, keys = start_masked_study(build_linear_model(), "abc")
    unmasked_request = replace(
        request, round=replace(request.round, keys=tuple((s, "") for s in "abc"))
    )
    for around in (None, unmasked_request):
        with pytest.raises(pg.federated.DisclosureError, match=rf"{cause}.*key="):
            summarize(model, "a", around=around, groups=groups)
    assert summarize(model, "a", around=request, key=keys["a"], groups=groups).round.masked


def test_too_many_parameters_or_numbers_for_the_subject_count():
    with pytest.raises(pg.federated.DisclosureError, match="8 rows or subjects for 3 parameters"):
        summarize(build_linear_model(*simulate_rows(0, 8)), "a", min_rows=5)
    with pytest.raises(pg.federated.DisclosureError, match="10 rows"):
        summarize(build_linear_model(*simulate_rows(0), learning_rate=np.arange(60) < 10), "a")
    request = pg.federated.start(build_logistic_model(), ["a"], **QUIET)
    for around in (None, request):
        assert (
            summarize(build_logistic_model(*simulate_patients(1, 30)), "a", around=around).numbers
            < 30 * 3
        )


def test_a_few_kinks_are_only_sent_masked():
    def build_median_model(y):
        with pm.Model() as model:
            pg.Loss("fit", pg.losses.absolute(y, pm.Normal("m", 0, 10)))
        return model

    rng = np.random.default_rng(0)
    request = pg.federated.start(build_median_model(rng.normal(0, 0.1, 5000)), ["a"], **QUIET)
    with pytest.raises(pg.federated.DisclosureError, match="kinks"):
        summarize(build_median_model(np.linspace(-20, 20, 201)), "a", around=request)


def reconstruct_event_sum(sums, basis):
    """At a very low intercept, the logistic loss's gradient is minus the sum of the event rows."""
    surrogate = replace(basis.with_coefficients(sums.coefficients), trust_radius=np.inf)
    return -surrogate.compute_gradient(basis.reparameterization.origin[None])[0]


def test_a_single_event_is_reconstructed_only_without_a_mask():
    models = {
        "a": build_single_event_case()[0],
        "b": build_logistic_model(*simulate_patients(1, 60)),
        "c": build_logistic_model(*simulate_patients(2, 60)),
    }
    with pm.Model() as low_intercept_prior:  # The gradient here reveals the event row.
        pm.Normal("beta", [-12, 0, 0], 1)
    request, keys = start_masked_study(low_intercept_prior, "abc")
    basis = request.plan.basis
    with np.errstate(all="ignore"):
        unmasked_values = (
            Site(read_measure(models["a"]), "a", min_subjects=None).compute_share(request).content
        )
    np.testing.assert_allclose(
        reconstruct_event_sum(ShareSums.from_vector(unmasked_values, basis), basis),
        TARGET_ROW,
        atol=0.01,
    )

    shares = run_masked_round(models, request, keys)
    assert masks.sum_masked_shares([shares[0].content]) is None
    assert masks.sum_masked_shares([share.content for share in shares[:2]]) is None
    bits = np.unpackbits(shares[0].content.view(np.uint8)).reshape(-1, 32 * masks.WORDS)
    assert np.abs(bits.mean(axis=0) - 0.5).max() < 5 * 0.5 / np.sqrt(len(bits))
    # The sum gives the total of every site's events, which other rows would give as well.
    total = ShareSums.from_vector(masks.sum_masked_shares(share.content for share in shares), basis)
    events = TARGET_ROW + sum(
        y @ X for X, y in (simulate_patients(1, 60), simulate_patients(2, 60))
    )
    np.testing.assert_allclose(reconstruct_event_sum(total, basis), events, atol=0.05)


@pytest.mark.parametrize(
    "case", [build_singleton_category_case, build_outlier_case, build_repeated_visits_case]
)
def test_the_sum_is_the_same_whichever_site_has_the_subject(case):
    model, groups = case()
    others, sums = (
        [build_linear_model(*simulate_rows(1, 3)), build_linear_model(*simulate_rows(2))],
        [],
    )
    request, keys = start_masked_study(build_linear_model(), "abc")
    for order in ("abc", "cab"):
        fresh = {name: pg.federated.Key(name, key._private) for name, key in keys.items()}
        shares = run_masked_round({order[0]: model}, request, fresh, groups=groups)
        shares += run_masked_round(dict(zip(order[1:], others)), request, fresh)
        sums.append(masks.sum_masked_shares(share.content for share in shares))
    np.testing.assert_array_equal(*sums)


def test_the_first_request_does_not_reveal_the_coordinator_s_single_event():
    X, _ = simulate_patients(0, 60)
    requests = []
    for row in (TARGET_ROW, [1, -1.5, 0]):
        X[7] = row
        requests.append(
            pg.federated.start(build_logistic_model(X.copy(), np.arange(60) == 7), ["a"], **QUIET)
        )
    np.testing.assert_allclose(requests[0].draws, requests[1].draws, atol=1e-6)
    assert not requests[0].round.start  # Guesses at the rows could be checked against it.
    assert requests[0].draws[:, 0].mean() < -3  # The coordinator's posterior, not the prior.


def test_a_small_site_omits_its_score_norm(tmp_path):
    request, keys = start_masked_study(build_linear_model(), "abc")
    models = {
        name: build_linear_model(*simulate_rows(0, count))
        for name, count in zip("abc", (1, 19, 20))
    }
    paths = [share.save(tmp_path / share.site) for share in run_masked_round(models, request, keys)]
    assert [pg.federated.load(path).pull is None for path in paths] == [True, True, False]


def test_hessian_leverages_are_hat_values():
    X, y = simulate_rows(0, 200)
    points = np.random.default_rng(0).normal(size=(64, 3))
    leverage = Leverage(lambda beta: (y - beta @ X.T) ** 2, points, np.eye(3), np.arange(200))
    hat = np.diag(X @ np.linalg.pinv(X))
    # The variances behind the leverages are estimated from 64 points.
    np.testing.assert_allclose(
        leverage.compute_hessian_leverages(0.0), hat, rtol=4 / np.sqrt(2 * 64)
    )
