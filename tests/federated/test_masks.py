import stat
from dataclasses import replace

import numpy as np
import pytest

import pymc_gibbs as pg
from pymc_gibbs.federated import Key
from pymc_gibbs.federated.files import masks
from tests.federated.federation import (
    aggregate,
    assert_gaussian,
    build_linear_model,
    build_logistic_model,
    compute_linear_posterior,
    make_key,
    run_masked_round,
    simulate_patients,
    simulate_rows,
    start_masked_study,
    summarize,
)
from tests.support import QUIET

SITES = {"a": simulate_rows(0), "b": simulate_rows(1, 2), "c": simulate_rows(2, 1)}
MODELS = {name: build_linear_model(*site) for name, site in SITES.items()}


@pytest.fixture(scope="module")
def study():
    request, keys = start_masked_study(MODELS["a"], "abc")
    return request, keys, run_masked_round(MODELS, request, keys)


def test_masks_cancel_over_a_wide_range():
    keys = [make_key(str(site)) for site in range(7)]
    roster = [(key.site, key.public) for key in keys]
    values = np.random.default_rng(0).normal(size=(7, 40)) * np.geomspace(1e-9, 1e28, 40)
    masked_values = [
        masks.mask_values(site_values, k.site, k._private, roster, "r")
        for site_values, k in zip(values, keys)
    ]
    np.testing.assert_allclose(
        masks.sum_masked_shares(masked_values), values.sum(axis=0), rtol=1e-9
    )
    other = masks.mask_values(values[0], "0", keys[0]._private, roster, "another request")
    assert np.mean(other == masked_values[0]) < 0.01


def test_a_seeded_study_does_not_depend_on_its_keys_or_its_name():
    models = {
        name: build_logistic_model(*simulate_patients(seed, 40)) for seed, name in enumerate("abc")
    }
    sums = []
    for secret in ("one", "another"):
        request, keys = start_masked_study(build_logistic_model(), "abc", secret, study=secret)
        sums.append(
            masks.sum_masked_shares(s.content for s in run_masked_round(models, request, keys))
        )
    np.testing.assert_array_equal(*sums)


def test_sites_of_any_size_give_the_pooled_posterior_through_files(study, tmp_path):
    request, keys, _ = study
    loaded = pg.federated.load(request.save(tmp_path / "request.npz"))
    paths = [share.save(tmp_path / share.site) for share in run_masked_round(MODELS, loaded, keys)]
    result = aggregate(paths)
    assert_gaussian(result.model, *compute_linear_posterior(SITES.values()))
    assert result.request.round.keys == request.round.keys


def test_missing_repeated_foreign_and_altered_shares(study):
    request, keys, shares = study
    with pytest.raises(pg.GibbsError, match="no share from 'b'"):
        aggregate(shares[::2])
    with pytest.raises(pg.GibbsError, match=r"Duplicate.*site 'b'"):
        aggregate([*shares, shares[1]])
    with pytest.raises(pg.GibbsError, match="did not go to site 'd'"):
        aggregate([*shares, replace(shares[0], site="d")])
    foreign = summarize(MODELS["a"], "a", around=replace(request, width=2.0), key=keys["a"])
    with pytest.raises(pg.GibbsError, match="site 'a' answer different requests"):
        aggregate([foreign, *shares[1:]])
    with pytest.raises(pg.GibbsError, match="do not cancel"):
        aggregate([replace(shares[0], content=shares[1].content), *shares[1:]])
    with pytest.raises(pg.GibbsError, match="site that started the study"):
        aggregate(shares, MODELS["a"])


def test_a_site_refuses_rosters_that_would_expose_it(study):
    request, keys, _ = study
    roster, unknown_key = dict(request.round.keys), Key.generate("c").public

    def summarize_with_roster(request_roster, key=keys["a"], **options):
        around = replace(request, round=replace(request.round, keys=tuple(request_roster.items())))
        return summarize(MODELS["a"], "a", around=around, key=key, **options)

    for request_roster, options, cause in [
        (roster | {"c": unknown_key}, {"roster": roster}, "not the study's: they differ in 'c'"),
        (roster | {"c": unknown_key}, {}, "under another roster"),
        ({name: roster[name] for name in "ab"}, {}, "at least three"),
        (roster | {"c": roster["b"]}, {}, "same public key"),
        (roster | {"c": "00" * 32}, {"roster": roster | {"c": "00" * 32}}, "'c' is not usable"),
        (roster | {"c": ""}, {}, "'c' is not a public key"),
        (dict.fromkeys("abc", ""), {}, "would not be masked"),
        (roster, {"key": None}, "Pass the key"),
        (roster, {"key": keys["b"]}, "key is that of site 'b'"),
        (roster, {"key": Key.generate("a")}, "another public key"),
    ]:
        with pytest.raises(pg.GibbsError, match=cause):
            summarize_with_roster(request_roster, **options)
    with pytest.raises(pg.GibbsError, match="at least three"):
        pg.federated.start(build_linear_model(), {name: roster[name] for name in "ab"}, **QUIET)


def test_a_request_is_answered_from_one_data_set_only(study, tmp_path):
    request, keys, shares = study
    path = Key("a", keys["a"]._private).save(tmp_path / "a.key")
    X, y = SITES["a"]
    repeated_share = summarize(build_linear_model(X, y), "a", around=request, key=Key.load(path))
    np.testing.assert_array_equal(repeated_share.content, shares[0].content)
    summarize(build_linear_model(X[::-1], y[::-1]), "a", around=request, key=Key.load(path))
    for key in (keys["a"], Key.load(path)):
        with pytest.raises(pg.GibbsError, match="already answered this request from other data"):
            summarize(build_linear_model(X[1:], y[1:]), "a", around=request, key=key)


def test_a_private_key_is_never_shown_or_overwritten(study, tmp_path):
    key, path = Key.generate("north"), tmp_path / "north.key"
    content = key.save(path).read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert Key.load(path).public == key.public
    assert key._private.hex() not in repr(key)
    for other in (Key.generate("north"), study[0], study[2][0]):
        with pytest.raises(pg.GibbsError, match="never overwritten"):
            other.save(path)
    assert path.read_bytes() == content
    path.write_bytes(content[:-5])
    with pytest.raises(pg.GibbsError, match="not a pymc_gibbs key"):
        Key.load(path)
