"""What each command does. A command may return its exit status."""

import sys
import textwrap
from pathlib import Path

from pymc_gibbs import federated
from pymc_gibbs.cli.drafting import draft_study
from pymc_gibbs.cli.showing import describe_file
from pymc_gibbs.cli.study import Study
from pymc_gibbs.cli.tables import Table, write_table
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files import container
from pymc_gibbs.federated.site.model import validate_site_name
from pymc_gibbs.regression.result import Fit

ANOTHER_ROUND = 3
# With four chains of these, an interval's ends move by about 0.03 standard errors between seeds.
DRAWS = 2500


def run_key(site: str, output: Path | None) -> None:
    """Make a site's key."""
    if output is None and any(mark in validate_site_name(site) for mark in "/\\:"):
        raise GibbsError(f"{site!r} cannot name a file. Give the key's file with -o.")
    key = federated.Key.generate(site)
    path = key.save(output or f"{site}.key")
    print(f"Wrote the private key to {str(path)!r}. Keep it at this site, and never send it.")
    print(f"Send the study's coordinator the public key of {site!r}: {key.public}")


def run_draft(
    data: Path,
    formula: str,
    loss: str,
    event: str | None,
    quantile: float | None,
    person: str | None,
) -> None:
    """Print a study file."""
    print(draft_study(Table(data), formula, loss, {"event": event, "quantile": quantile}, person))


def run_start(study_file: Path, data: Path | None, seed: int | None, output: Path) -> None:
    """Write the first request."""
    _check_output(output)
    study = Study.from_file(study_file)
    model, subject_ids, report = (
        study.build_model(data) if data else (study.regression.model(), None, "No data.")
    )
    request = federated.start(
        model,
        study.sites,
        groups=subject_ids,
        study=study.digest,
        random_seed=seed,
        progressbar=_is_interactive(),
    )
    request.save(output)
    print(f"{report}\nWrote {str(output)!r}. Send it to all {len(study.sites)} sites, yours too.")


def run_answer(study_file: Path, request: Path, data: Path, key_file: Path, output: Path) -> None:
    """Write a site's masked share."""
    _check_output(output)
    study, key, around = (
        Study.from_file(study_file),
        federated.Key.load(key_file),
        federated.load(request),
    )
    if not isinstance(around, federated.Request):
        raise GibbsError(f"{str(request)!r} is a site's answer, and not a request.")
    if output.exists() and output.samefile(request):
        raise GibbsError(f"{str(output)!r} is the request. Give the share another file with -o.")
    study.check_same_study(around.round, request)
    model, subject_ids, report = study.build_model(data)
    share = federated.summarize(
        model,
        site=key.site,
        around=around,
        key=key,
        roster=study.sites,
        groups=subject_ids,
        progressbar=_is_interactive(),
    )
    share.save(output)
    print(f"{report}\nWrote the masked share {str(output)!r}. Send it to the study's coordinator.")


def run_show(file: Path) -> None:
    """Say what a file reveals."""
    load = Study.from_file if file.suffix.lower() == ".toml" else federated.load
    paragraphs = describe_file(
        federated.Key.load(file) if container.is_key_file(file) else load(file)
    )
    print(
        "\n\n".join(
            textwrap.fill(paragraph, 88, break_long_words=False) for paragraph in paragraphs
        )
    )


def run_aggregate(study_file: Path, shares: list[Path], seed: int, output: Path) -> int:
    """Write the results, or the next request."""
    study, messages = Study.from_file(study_file), [federated.load(path) for path in shares]
    for message, path in zip(messages, shares):
        if not isinstance(message, federated.Share):
            raise GibbsError(f"{str(path)!r} is not a site's share. Pass only those.")
        study.check_same_study(message.round, path)
    result = federated.aggregate(
        messages,
        study.regression.model(),
        robust=study.robust,
        max_distortion=study.max_distortion,
        draws=DRAWS,
        random_seed=seed,
        progressbar=_is_interactive(),
    )
    output.mkdir(parents=True, exist_ok=True)
    if not result.accepted:
        path = result.request.save(output / "request.npz")
        print(
            f"Round {result.round} is not the last: the estimates have yet to be checked where "
            f"they now lie. Send {str(path)!r} to every site, and aggregate their new answers."
        )
        return ANOTHER_ROUND

    unit = "rows" if study.person is None else "subjects"
    notes = [
        f"{result.sites['rows'].sum():,} {unit} at {len(result.sites)} sites, in {result.round} "
        f"rounds. The distortion is {result.distortion.value:.2g} nats.",
        f"The intervals are robust, with {unit} as the independent units."
        if study.robust
        else "The intervals are not robust: they hold only if the loss is the log-likelihood.",
        *result.cautions,
    ]
    if result.disagreeing:
        notes.append(
            f"The sites {format_names(result.disagreeing)} disagree with the rest. Check that they "
            "code their data as the others do."
        )
    fit = Fit(study.regression, result.idata, notes=notes)
    table = fit.summary()
    if ratio := study.regression.loss.family.ratio:
        ratios = fit.summary(ratios=True)
        table[[ratio, f"{ratio} lower", f"{ratio} upper"]] = ratios[["estimate", "lower", "upper"]]
    _check_output(output / "fit.nc", any_kind=True)
    fit.save(output / "fit.nc")
    write_table(output / "summary.csv", table)
    sites = result.sites[["rows", "disagreement"]].rename(columns={"rows": unit})
    write_table(output / "sites.csv", sites)
    print(f"{fit}\nWrote summary.csv, sites.csv and fit.nc in {str(output)!r}.")
    return 0


def _is_interactive() -> bool:
    return sys.stdout.isatty()


def _check_output(path: Path, *, any_kind: bool = False) -> None:
    """Before any work, refuse to replace a key, or anything but an earlier request or share."""
    container.check_not_key(path)
    if not path.parent.is_dir():
        raise GibbsError(f"Cannot write {str(path)!r}: its directory does not exist.")
    if not any_kind and path.exists() and path.stat().st_size:
        try:
            container.read_file(path)
        except GibbsError:
            raise GibbsError(
                f"{str(path)!r} exists, and is not a request or a share. Give another file with -o."
            ) from None
