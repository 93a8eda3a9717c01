"""The file of a fit: ArviZ's netCDF, with the rest as JSON in one attribute."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import xarray as xr

from pymc_gibbs.errors import GibbsError

FORMAT_VERSION = 1
VERSION_KEY, CONTENTS_KEY, ROWS = "pymc_gibbs_fit_version", "pymc_gibbs_fit", "rows"
# Other groups, such as log_likelihood, have an entry for each row.
KEPT_GROUPS = ("posterior", "sample_stats")


def write_file(
    path: str | os.PathLike[str],
    idata: xr.DataTree,
    contents: dict[str, Any],
    data: pd.DataFrame | None,
) -> None:
    """Write the draws, the `contents` and any `data`. A failure leaves an older file as it was."""
    groups = {name: idata[name].to_dataset() for name in KEPT_GROUPS if name in idata.children}
    if data is not None:
        # A column's name may hold a slash, which netCDF's names may not.
        labelled = data.select_dtypes("category")
        levels = {name: column.cat.categories.tolist() for name, column in labelled.items()}
        contents = contents | {"columns": {name: levels.get(name) for name in data}}
        arrays = [
            (data[name].cat.codes if name in levels else data[name]).to_numpy() for name in data
        ]
        index = data.index.to_numpy()
        groups[ROWS] = xr.Dataset(
            {f"column_{at}": ("row", array) for at, array in enumerate(arrays)},
            {"row": index if index.dtype.kind in "iufM" else list(map(str, index))},
        )
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = {
        VERSION_KEY: FORMAT_VERSION,
        CONTENTS_KEY: json.dumps(contents),
    }
    path = Path(path).expanduser()
    if not path.parent.is_dir() or path.is_dir():
        raise GibbsError(f"{path} cannot be written. Name a file in a directory that exists.")
    with TemporaryDirectory(dir=path.parent) as directory:
        tree.to_netcdf(Path(directory) / "fit.nc", engine="h5netcdf")
        os.replace(Path(directory) / "fit.nc", path)


def read_file(
    path: str | os.PathLike[str],
) -> tuple[xr.DataTree, dict[str, Any], pd.DataFrame | None]:
    """Return what `write_file` was given."""
    refusal = f"{path} is not a fit that Fit.save wrote, or it is damaged."
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(file, engine="h5netcdf") as opened:
                tree = opened.load()
            found = tree.attrs.pop(VERSION_KEY)
            if found != FORMAT_VERSION:
                raise GibbsError(
                    f"{path} has version {found} of the format, and this pymc_gibbs reads version "
                    f"{FORMAT_VERSION}. Upgrade it."
                )
            contents, columns = json.loads(tree.attrs.pop(CONTENTS_KEY)), {}
            for at, (name, levels) in enumerate(contents.get("columns", {}).items()):
                values = tree[ROWS][f"column_{at}"].to_numpy()
                columns[name] = (
                    values if levels is None else pd.Categorical.from_codes(values, levels)
                )
            data = pd.DataFrame(columns, tree[ROWS]["row"].to_numpy()) if columns else None
        except GibbsError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise GibbsError(refusal) from error
    return tree.drop_nodes(ROWS, errors="ignore"), contents, data
