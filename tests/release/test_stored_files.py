"""Files that release 0.2.0 wrote open, and give the results that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pymc_gibbs as pg
from tests.release.studies import FITS, NEW_ROWS, SITES, build_model, run_command, simulate_patients
from tests.support import QUIET, SEED

DIRECTORY = Path(__file__).parent / "0.2.0"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DIRECTORY, tmp_path / "files"))


def assert_matches_csv(table, path):
    expected = pd.read_csv(path, index_col=list(range(table.index.nlevels)))
    assert list(table.index) == list(expected.index)
    np.testing.assert_allclose(table[expected.columns], expected, rtol=1e-9)


@pytest.mark.parametrize("name", FITS)
def test_a_fit_gives_the_same_table_and_predictions(name):
    pg.load(f"{name}.nc").save("saved_again.nc")
    for fit in (pg.load(f"{name}.nc"), pg.load("saved_again.nc")):
        assert_matches_csv(fit.summary(), f"{name}_summary.csv")
        assert_matches_csv(fit.predict(NEW_ROWS), f"{name}_predictions.csv")


def test_a_fit_keeps_its_stored_rows():
    fit = pg.load("logistic.nc")
    np.testing.assert_allclose(fit.predict(), fit.predict(simulate_patients(0, 400)))


def test_a_stored_coding_gives_the_same_estimates():
    (formula, options), stored = FITS["squared"], pg.load("squared.nc")
    fit = pg.fit(formula, simulate_patients(0, 400), coding=stored, **options, **QUIET)
    actual, expected = fit.summary(), stored.summary()
    # That release located the minimizer to about 0.01 standard errors.
    np.testing.assert_array_less(abs(actual.estimate - expected.estimate), 0.01 * expected.se)


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("*.npz")), ids=lambda path: path.name)
def test_a_federated_file_is_saved_again_with_the_same_arrays(path):
    with np.load(path) as expected, np.load(pg.federated.load(path).save("again.npz")) as actual:
        assert set(actual) == set(expected)
        for name in set(expected) - {"header"}:
            np.testing.assert_array_equal(actual[name], expected[name])
    assert run_command("show", path)[0] == 0


@pytest.mark.parametrize("kind", ["summary", "share"])
def test_unmasked_messages_give_the_same_posterior(kind):
    expected = json.loads(Path("log_densities.json").read_text(encoding="utf-8"))[kind]
    paths = [f"{site}_{kind}.npz" for site in SITES]
    model = pg.federated.aggregate(paths, build_model(), **QUIET).model
    compute_logp = model.compile_logp(mode="FAST_COMPILE")
    actual = [compute_logp({"beta": np.array(point, float)}) for point in expected["points"]]
    # Shares add up exactly. The sum of the summaries is refitted on random points.
    tolerance = 1e-8 if kind == "share" else 0.02
    np.testing.assert_allclose(np.diff(actual), np.diff(expected["logp"]), atol=tolerance)


@pytest.mark.parametrize("answers_again", [False, True])
def test_masked_shares_give_the_same_table(answers_again):
    """A share that is computed today from a stored key cancels the masks of the stored shares."""
    if answers_again:
        inputs = "study.toml", "request_2.npz", "north.csv", "--key", "north.key"
        status, output = run_command("answer", *inputs, "-o", "north_2.npz")
        assert status == 0, output
    shares = [f"{site}_2.npz" for site in SITES]
    status, output = run_command("aggregate", "study.toml", *shares, "-o", "new", "--seed", SEED)
    assert status == 0, output
    actual, expected = (pd.read_csv(f"{name}/summary.csv", index_col=0) for name in ("new", "out"))
    # Both tables come from 4,000 draws: a difference in se has a relative error of about 1.6%.
    differences = (actual - expected)[["estimate", "se"]].div(expected["se"], axis=0)
    np.testing.assert_array_less(differences.abs(), 0.1)


def test_a_stored_key_record_refuses_other_rows():
    inputs = "study.toml", "request_2.npz", "south.csv", "--key", "north.key"
    status, output = run_command("answer", *inputs, "-o", "other.npz")
    assert status == 1 and "already" in output
    assert not Path("other.npz").exists()
