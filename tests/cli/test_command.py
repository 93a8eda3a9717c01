"""A study as its sites run it: with CSV files, a study file and the command."""

import contextlib
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import pymc_gibbs as pg
from pymc_gibbs.cli import main
from pymc_gibbs.cli.study import Study
from pymc_gibbs.cli.tables import write_table
from tests.federated.federation import compute_loss
from tests.support import SEED

SITES = {"north": 300, "south": 200, "=west": 4}


def run_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        return main(arguments), text.getvalue()


def run_failing_command(*arguments):
    status, text = run_command(*arguments)
    assert status == 1
    return text


def simulate_visits(seed, count):
    rng, subject_ids = np.random.default_rng(seed), np.arange(count) // 2
    age, sex = (
        rng.normal(60, 10, count)[subject_ids].round(1),
        rng.choice(["f", "m"], count)[subject_ids],
    )
    risk = 0.05 * (age - 60) + 0.5 * (sex == "m") + rng.normal(size=count)[subject_ids] - 1
    dead = np.where(rng.logistic(size=count) < risk, "yes", "no")
    return pd.DataFrame(
        {"id": [f"{seed}p{k}" for k in subject_ids], "age": age, "sex": sex, "dead": dead}
    )


def run_remaining_rounds(study, output_directory):
    request, status, rounds = "request.npz", 3, 0
    while status == 3 and rounds < 5:
        for site in SITES:
            files = request, f"{site}.csv", "--key", f"{site}.key", "-o", f"{site}.npz"
            assert run_command("answer", study, *files)[0] == 0
        status, text = run_command(
            "aggregate",
            study,
            *(f"{s}.npz" for s in SITES),
            "-o",
            output_directory,
            "--seed",
            str(SEED),
        )
        request, rounds = f"{output_directory}/request.npz", rounds + 1
    assert status == 0, text
    return pd.read_csv(f"{output_directory}/summary.csv", index_col=0), rounds


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("study")
    with contextlib.chdir(path):
        roster = ""
        for seed, (site, count) in enumerate(SITES.items()):
            simulate_visits(seed, count).to_csv(f"{site}.csv", index=False)
            roster += f'"{site}" = "{run_command("key", site)[1].split()[-1]}"\n'
        arguments = "draft", "north.csv", "dead ~ age + sex", "--loss", "logistic", "--person", "id"
        (path / "study.toml").write_text(run_command(*arguments)[1] + roster)
        assert (
            run_command(
                "start", "study.toml", "north.csv", "-o", "request.npz", "--seed", str(SEED)
            )[0]
            == 0
        )
        assert run_remaining_rounds("study.toml", "out")[1] == 2
    return path


@pytest.fixture(autouse=True)
def working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def test_the_result_is_the_pooled_fit_with_errors_clustered_by_subject():
    data = pd.concat(pd.read_csv(f"{site}.csv") for site in SITES).eval("y = dead == 'yes'")
    groups = {"groups": pd.factorize(data["id"])[0]}
    peer = smf.logit("y ~ age + sex", data.astype({"y": int})).fit(
        disp=0, cov_type="cluster", cov_kwds=groups
    )
    table = pd.read_csv("out/summary.csv", index_col=0)
    assert (abs(table["estimate"] - peer.params) / peer.bse).max(skipna=False) < 0.15
    np.testing.assert_allclose(table["se"], peer.bse[table.index], rtol=0.05)
    pd.testing.assert_frame_equal(pg.load("out/fit.nc").summary(), table.iloc[:, :4])
    assert pd.read_csv("out/sites.csv").values[:, :2].tolist() == [
        ["'=west", 2],
        ["north", 150],
        ["south", 100],
    ]


def test_a_cox_study_from_the_prior_with_a_site_that_has_no_events(
    directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    frames = []
    for seed, (site, count) in enumerate(SITES.items()):
        frame = simulate_visits(seed, count).assign(site=site)
        frame["time"] = np.random.default_rng(seed).exponential(np.exp((60 - frame["age"]) / 30))
        frames.append(frame.assign(dead=(frame["dead"] == "yes") * (count > 4) * 1))
        frames[-1].to_csv(f"{site}.csv", index=False)
        (tmp_path / f"{site}.key").write_bytes((directory / f"{site}.key").read_bytes())
    draft = run_command(
        "draft", "north.csv", "Surv(time, dead) ~ age + strata(sex)", "--loss", "cox"
    )[1]
    (tmp_path / "cox.toml").write_text(
        draft + (directory / "study.toml").read_text().split("[sites]")[1]
    )
    assert run_command("start", "cox.toml", "-o", "request.npz", "--seed", str(SEED))[0] == 0
    table, data = run_remaining_rounds("cox.toml", "out")[0], pd.concat(frames, ignore_index=True)
    peer = smf.phreg(
        "time ~ age", data, data["dead"].values, strata=(data["site"] + data["sex"]).values
    ).fit()
    assert table.loc["age", "estimate"] == pytest.approx(peer.params[0], abs=0.07 * peer.bse[0])


def compute_csv_loss(directory, text):
    (directory / "other.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    model = Study.from_file(directory / "study.toml").build_model(directory / "other.csv")[0]
    return compute_loss(model, np.linspace(-0.1, 0.1, 6).reshape(2, 3))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.upper(),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: "\n" + text.replace("\n", "\n\n,,,\n", 3) + "9p1,NA,f,no\n",
    ],
)
def test_csv_dialects_give_the_same_loss(directory, change):
    text = (directory / "south.csv").read_text()
    np.testing.assert_allclose(
        compute_csv_loss(directory, change(text)), compute_csv_loss(directory, text), rtol=1e-12
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,age,sex,dead\n1,60,male,no", "'male' for 'sex' in row 2.*'f', 'm'"),
        ("id,age,sex,dead\n1,60,m,1", "'1' for 'dead'"),
        ("id,age,sex,dead\n1,60 y,m,no", "'60 y' for 'age'.*not a number"),
        ("id,age,sex,dead\n1,21900,m,no", "median of 'age'.*units"),
        ("id,age,sex,dead\n1,60,m,no\n2,61", "row 3.*cut short"),
        ("id,age,sex,dead\n1,60,5,m,no", "not a table"),
        ("id;age;sex;dead\n1;60,5;m;no\n2;60.5;m;no", "decimal point"),
        ("id,years,sex,dead\n1,60,m,no", "no columns named 'age'"),
        ("id,age,sex,dead\n" + "1,60,m,no\n" * 6 + "all,360,m,no", "total of the others"),
        ("id,age,sex,dead\n", "no rows"),
        ("", "not a table"),
        ("id,age,sex,dead\né,60,m,no".encode("cp1252"), "UTF-8"),
    ],
)
def test_an_invalid_csv_is_rejected(directory, text, cause):
    with pytest.raises(pg.GibbsError, match=cause):
        compute_csv_loss(directory, text)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("age + sex", "age + I(open('ran', 'w').close())", "could run code"),
        ('event = "yes"', 'event = "no"', "another study"),
        ('"south" =', '"east" =', "another study"),
        ("person", "persons", "'persons', but its keys are"),
        ('loss = "logistic"', "loss = 3", "wrong type"),
        ("[sites]", "[sites", "not a valid study file"),
    ],
)
def test_a_changed_study_file(directory, old, new, cause):
    (directory / "other.toml").write_text((directory / "study.toml").read_text().replace(old, new))
    files = "request.npz", "north.csv", "--key", "north.key", "-o", "other.npz"
    assert cause in run_failing_command("answer", "other.toml", *files)
    assert cause in run_failing_command("aggregate", "other.toml", "north.npz", "-o", "other")
    assert not any((directory / name).exists() for name in ("ran", "other.npz", "other"))


def test_comments_and_line_ends_do_not_change_the_study(directory):
    text = "\ufeff# Agreed.\n" + (directory / "study.toml").read_text()
    (directory / "other.toml").write_bytes(text.replace("\n", "\r\n").encode())
    assert (
        Study.from_file(directory / "other.toml").digest
        == pg.federated.load("north.npz").round.study
    )


def test_missing_shares_and_changed_data():
    assert "no share from '=west'" in run_failing_command(
        "aggregate", "study.toml", "north.npz", "south.npz", "-o", "x"
    )
    files = "request.npz", "south.csv", "--key", "north.key", "-o", "other.npz"
    assert "from other data" in run_failing_command("answer", "study.toml", *files)


def test_keys_and_data_are_never_overwritten_or_printed(directory):
    before = {name: (directory / name).read_bytes() for name in ("north.key", "north.csv")}
    output = (
        run_failing_command("key", "north")
        + run_failing_command("key", "../up")
        + run_command("show", "north.key")[1]
    )
    output += run_failing_command("draft", "north.key", "y ~ x") + run_failing_command(
        "start", "north.key", "-o", "x.npz"
    )
    for name, content in before.items():
        output += run_failing_command("start", "study.toml", "-o", name)
        assert (directory / name).read_bytes() == content
    assert pg.federated.Key.load("north.key")._private.hex() not in output


def test_show_says_what_a_file_reveals():
    share, request = (
        " ".join(run_command("show", n)[1].split()) for n in ("north.npz", "request.npz")
    )
    assert "masked share of site 'north'" in share and "(150," in share
    assert "not differential privacy" in share
    assert "coordinator's own data" in request
    assert pg.federated.load("north.npz").round.study in run_command("show", "study.toml")[1]


def test_labels_stay_text_in_a_spreadsheet(tmp_path):
    write_table(tmp_path / "t.csv", pd.DataFrame({"x": -1.0}, ["=1+1", "@a", "-b", "007", "age"]))
    lines = (tmp_path / "t.csv").read_text().splitlines()[1:]
    assert lines == [f"{label},-1.0" for label in ("'=1+1", "'@a", "'-b", "'007", "age")]


def test_the_module_runs_as_a_command(request):
    arguments = [sys.executable, "-m", "pymc_gibbs.cli", "--help"]
    assert "aggregate" in subprocess.check_output(arguments, text=True, cwd=request.config.rootpath)
