"""What a site calls: `summarize` in every round, and `own_effects` after the last."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import xarray as xr

from pymc_gibbs.density.verification import guard_evaluation
from pymc_gibbs.errors import GibbsError, format_names
from pymc_gibbs.federated.files.message import Message, Round
from pymc_gibbs.federated.files.request import Request
from pymc_gibbs.federated.site.keys import Key
from pymc_gibbs.federated.site.model import compute_fingerprint, validate_site_name
from pymc_gibbs.federated.site.site import MIN_ROWS, Site
from pymc_gibbs.measure.reading import Model, read_measure, resolve_groups
from pymc_gibbs.measure.validation import to_names, validate_number
from pymc_gibbs.sampling.draws import Seed, make_generator, to_datatree
from pymc_gibbs.sampling.progress import track_computation


@guard_evaluation
def summarize(
    model: Model | None,
    *,
    site: str,
    around: Request | None = None,
    key: Key | None = None,
    roster: Mapping[str, str] | None = None,
    local: Any = (),
    groups: Any = None,
    min_rows: int = MIN_ROWS,
    check: bool = True,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Message:
    """Turn a site's loss into a small message: a share if there is a request, or else a summary.

    No row is left out. With a `key` the share is masked, and the site may be of any size. Without
    one, a message that would disclose a subject raises an error. Neither is differential privacy:
    docs/federated.md says what they reveal. The site's prior only determines where the loss is
    evaluated, since the server's reference replaces it.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        The site's model, with continuous variables.
    site : str
        A name that no other site has.
    around : Request, optional
        From `start`, or an aggregate's ``.request``.
    key : Key, optional
        The site's key, if the request has a roster of public keys.
    roster : dict, optional
        The public keys that the study agreed on, by site. A request with others is refused.
        Without it, the key accepts only the roster under which it first answered from these data.
    local : str or sequence of str
        Site-specific variables, such as random effects. They are integrated out.
    groups : array or str, optional
        The subject of each row, or a name as in `calibrate`. Subjects are then counted instead of
        rows, and are the units of robust intervals.
    min_rows : int, default 20
        The minimum number of subjects for an unmasked message. If it is under 20, a message may
        hold more numbers than the site's data do.
    check : bool, default True
        Reject the backend of a Bambi model whose coding may depend on the site's data.
    random_seed : int or Generator, optional
        For a summary. A share depends on the request and the data alone.
    progressbar : bool, default True

    Returns
    -------
    Summary or Share
        Send it with ``.save(path)``.

    Raises
    ------
    DisclosureError
        If an unmasked message would disclose a subject.

    See Also
    --------
    start : Make the first request of a study.
    aggregate : Combine the sites' messages.
    run : Run all the rounds in one call.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", pm.Normal("theta"), observed=np.linspace(-1, 2, 40))
    >>> pg.federated.summarize(model, site="north", progressbar=False).rows
    40
    """
    site, min_subjects = validate_site_name(site), validate_number(min_rows, "min_rows")
    if around is not None:
        _check_roster(_require_request(around, "around").round, site, roster)
    if key is not None and not isinstance(key, Key):
        raise GibbsError("key must be a pg.federated.Key. Read its file with Key.load(path).")
    if key is not None:
        key.check(Round() if around is None else around.round, site)
    elif around is not None and around.round.masked:
        raise GibbsError(
            f"The request is for masked shares. Pass the key of site {site!r} as key=."
        )
    with track_computation(f"Summarizing {site}", progressbar) as report:
        measure, groups = read_measure(model, check=check), resolve_groups(model, groups)
        local_site = Site(
            measure, site, to_names(local), groups, min_subjects if key is None else None
        )
        report(0.3)
        if around is None or around.plan is None:
            return local_site.compute_summary(make_generator(random_seed), around)
        share = local_site.compute_share(around)
        if key is None:
            return share
        data = " ".join(
            [
                compute_fingerprint(local_site.density, local_site.loss.subject_ids),
                *local_site.private,
            ]
        )
        masked = key.mask(share.content, share.round, data, vouched=roster is not None)
        # The score norm of one or two subjects would disclose their outcomes.
        return replace(
            share, content=masked, pull=share.pull if local_site.rows >= MIN_ROWS else None
        )


def _require_request(request: Any, name: str) -> Request:
    if not isinstance(request, Request):
        raise GibbsError(
            f"{name} must be a request, but is a {type(request).__name__}. Pass the aggregate's "
            ".request, or pg.federated.load of its file."
        )
    return request


def _check_roster(study_round: Round, site: str, roster: Mapping[str, str] | None) -> None:
    requested = dict(study_round.keys)
    if roster is not None:
        agreed = {str(name): str(key).strip().lower() for name, key in roster.items()}
        if differ := sorted({name for name, _ in agreed.items() ^ requested.items()}):
            raise GibbsError(
                f"The request's roster is not the study's: they differ in {format_names(differ)}. "
                "Do not answer it, and ask the study's coordinator why."
            )
    if requested and site not in requested:
        raise GibbsError(
            f"Site {site!r} is not in the request's roster of {format_names(requested)}."
        )


def own_effects(
    model: Model | None,
    request: Request,
    *,
    local: Any = (),
    check: bool = True,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Draw a site's local variables, such as its random effects, given the whole study.

    They depend on the other sites only through the shared variables. So this is their posterior
    in the pooled model, and nothing leaves the site.

    Parameters
    ----------
    model : pm.Model or bambi.Model
        The model that the site answered with.
    request : Request
        The ``.request`` of the accepted aggregate, which holds its draws.
    local : str or sequence of str
    check : bool, default True
        As in `summarize`.
    random_seed : int or Generator, optional
    progressbar : bool, default True

    Returns
    -------
    xarray.DataTree
        One chain of joint draws of the shared and the local variables, and the Deterministics.

    Examples
    --------
    >>> def build(y):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Normal("effect", pm.Normal("mean")), observed=y)
    ...     return model
    >>> sites = [build([1.0, 2.0]), build([0.0, -1.0])]
    >>> result = pg.federated.run(sites, local="effect", random_seed=1, progressbar=False)
    >>> options = {"local": "effect", "progressbar": False}
    >>> draws = pg.federated.own_effects(sites[0], result.request, **options)
    >>> sorted(draws.posterior.data_vars)
    ['effect', 'mean']
    """
    if not _require_request(request, "request").final:
        raise GibbsError(
            "The request is not that of an accepted aggregate, so its draws are not the study's "
            "posterior. Answer it, and use the .request of the result."
        )
    with track_computation("Drawing the site's own effects", progressbar):
        site = Site(read_measure(model, check=check), "this", to_names(local), min_subjects=None)
        loss, density = site.loss, site.density
        if loss.marginal is None:
            raise GibbsError("The model has no variables of its own. Name them in local=.")
        shared = loss.unconstrain(request.draws[:, site.align_request(request)])
        loss.prepare_at(shared.mean(axis=0), make_generator(random_seed))
        # Hyperpriors that only shape the prior of shared variables are not in the request.
        unknown = loss.space.slices.keys() - {variable.name for variable in site.variables}
        measure = density.measure
        known = [name for name in measure.parameters if name not in unknown]
        known += [
            n
            for n, g in measure.deterministics.items()
            if unknown.isdisjoint(measure.find_parents([g]))
        ]
        return to_datatree(density, loss.marginal.draw_effects(shared, loss.rng)[0][None], known)
