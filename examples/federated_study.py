"""A whole study through the pymc-gibbs command: who spends anything on care, at six RAND sites.

Each line that it prints after "$" is what a site or the coordinator would type. Here one process
runs every command, in a temporary directory. In a real study each site keeps its CSV and its key,
and only the study file, the requests and the masked shares are transferred.
"""

import contextlib
import io
import shlex
import tempfile
from pathlib import Path

import pandas as pd

from pymc_gibbs.cli import main

FORMULA = "spent ~ coinsurance + age + sex + diseases"
SITES = [f"site{number}" for number in range(1, 7)]
EXIT_ANOTHER_ROUND = 3


def run_command(*arguments, show=True):
    """Run `pymc-gibbs` with `arguments`. Return its exit status and its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(arguments)
    if show:
        print(f"\n$ pymc-gibbs {shlex.join(arguments)}\n{output.getvalue()}", end="")
    if status not in (0, EXIT_ANOTHER_ROUND):
        raise SystemExit(status)
    return status, output.getvalue()


def run_study(data):
    data["spent"] = data["spending"].gt(0).map({True: "yes", False: "no"})
    data["sex"] = data["female"].map({1: "f", 0: "m"})
    coordinator, roster = SITES[0], ""
    for site, (_, rows) in zip(SITES, data.groupby("site")):
        rows.to_csv(f"{site}.csv", index=False)
        public_key = run_command("key", site, show=site == coordinator)[1].split()[-1]
        roster += f'{site} = "{public_key}"\n'

    draft = run_command("draft", f"{coordinator}.csv", FORMULA, "--loss", "logistic")[1]
    Path("study.toml").write_text(draft + roster, encoding="utf-8")
    run_command("start", "study.toml", f"{coordinator}.csv", "-o", "request.npz", "--seed", "1")

    request, status = "request.npz", EXIT_ANOTHER_ROUND
    while status == EXIT_ANOTHER_ROUND:
        for site in SITES:
            files = request, f"{site}.csv", "--key", f"{site}.key", "-o", f"{site}.npz"
            run_command("answer", "study.toml", *files, show=site == coordinator)
        if request == "request.npz":
            run_command("show", f"{coordinator}.npz")
        share_paths = [f"{site}.npz" for site in SITES]
        status, _ = run_command("aggregate", "study.toml", *share_paths, "-o", "out")
        request = "out/request.npz"


if __name__ == "__main__":
    rand = pd.read_csv(Path(__file__).resolve().parent / "data" / "rand_hie.csv")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_study(rand)
