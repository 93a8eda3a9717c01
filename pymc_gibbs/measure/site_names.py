"""The names of a merged model's variables and terms, which have the form ``site::name``."""

from collections.abc import Collection, Iterable

from pymc_gibbs.errors import GibbsError, format_names

SEPARATOR = "::"


def qualify_name(site: str, name: str) -> str:
    """Prefix `name` with `site`, unless `site` is empty."""
    return f"{site}{SEPARATOR}{name}" if site else name


def is_in_sites(name: str, sites: Iterable[str]) -> bool:
    """Return whether `name` belongs to one of `sites`, or to a site nested in one."""
    return any(name.startswith(site + SEPARATOR) for site in sites)


def get_site_path(name: str) -> str:
    """Return all the site labels of `name`, outermost first, or an empty string."""
    return name.rpartition(SEPARATOR)[0]


def get_outer_site(name: str) -> str:
    """Return the outermost site label of `name`, or `name` itself if it has none."""
    return name.partition(SEPARATOR)[0]


def resolve_site(label: str, names: Collection[str]) -> str:
    """Expand `label` to the full path of the one site or term in `names` that ends with it.

    A `label` that already is a full path, or that matches nothing, is returned as it is.
    """
    paths = {
        SEPARATOR.join(parts[:end])
        for parts in (name.split(SEPARATOR) for name in names)
        for end in range(1, len(parts) + 1)
    }
    matches = sorted(path for path in paths if path.endswith(SEPARATOR + label))
    if label in paths or not matches:
        return label
    if len(matches) > 1:
        raise GibbsError(f"{label!r} could be any of {format_names(matches)}. Name one in full.")
    return matches[0]
