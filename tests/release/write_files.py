"""Write the files that a release must keep opening: ``python -m tests.release.write_files DIR``.

``0.2.0/`` was written with commit 6894c7a. Its keys belong to simulated sites and protect nothing.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pandas as pd

import pymc_gibbs as pg
from tests.release.studies import FITS, NEW_ROWS, SITES, build_model, run_command, simulate_patients

OPTIONS = {"random_seed": 1, "progressbar": False}


def write_fits():
    data = simulate_patients(0, 400)
    for name, (formula, options) in FITS.items():
        fit = pg.fit(formula, data, draws=250, **options, **OPTIONS)
        fit.save(f"{name}.nc", data=name == "logistic")
        fit.summary().to_csv(f"{name}_summary.csv")
        fit.predict(NEW_ROWS).to_csv(f"{name}_predictions.csv")


def write_command_study():
    roster = ""
    for seed, site in enumerate(SITES):
        simulate_patients(seed, 150)[["age", "arm", "dead"]].to_csv(f"{site}.csv", index=False)
        roster += f'{site} = "{run_command("key", site)[1].split()[-1]}"\n'
    draft = run_command("draft", "north.csv", "dead ~ age + arm", "--loss", "logistic")[1]
    Path("study.toml").write_text(draft + roster, encoding="utf-8")
    run_command("start", "study.toml", "north.csv", "-o", "request_1.npz", "--seed", 1)
    for number in (1, 2):
        shares = [f"{site}_{number}.npz" for site in SITES]
        for site, share in zip(SITES, shares):
            inputs = "study.toml", f"request_{number}.npz", f"{site}.csv"
            run_command("answer", *inputs, "--key", f"{site}.key", "-o", share)
        status, output = run_command("aggregate", "study.toml", *shares, "-o", "out", "--seed", 1)
        assert status == (3 if number == 1 else 0), output
        if number == 1:
            shutil.move("out/request.npz", "request_2.npz")


def write_python_study():
    models = {site: build_model(pd.read_csv(f"{site}.csv")) for site in SITES}
    summaries = [pg.federated.summarize(model, site=s, **OPTIONS) for s, model in models.items()]
    request = pg.federated.aggregate(summaries, build_model(), **OPTIONS).request
    request.save("unmasked_request.npz")
    shares = [
        pg.federated.summarize(m, site=s, around=request, **OPTIONS) for s, m in models.items()
    ]
    expected = {}
    for kind, messages in {"summary": summaries, "share": shares}.items():
        paths = [message.save(f"{site}_{kind}.npz") for site, message in zip(SITES, messages)]
        logp = pg.federated.aggregate(paths, build_model(), **OPTIONS).model.compile_logp()
        points = [[0, 0.8, -0.5], [0.1, 0.7, -0.4], [-0.2, 0.9, -0.3], [0.2, 0.6, -0.8]]
        expected[kind] = {"points": points, "logp": [float(logp({"beta": p})) for p in points]}
    Path("log_densities.json").write_text(json.dumps(expected), encoding="utf-8")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write_fits()
        write_command_study()
        write_python_study()
