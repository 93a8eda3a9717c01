from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import pymc_gibbs as pg
from tests.federated.federation import (
    assert_gaussian,
    build_linear_model,
    compute_linear_posterior,
    simulate_rows,
)
from tests.support import QUIET


def build_site_model(seed):
    return build_linear_model(*simulate_rows(seed), lam=0.1 * (seed + 1))


BUILDERS = {f"site {seed}": partial(build_site_model, seed) for seed in range(3)}


@pytest.fixture(scope="module")
def serial():
    return pg.federated.run(BUILDERS, lam=0.02, **QUIET)


def test_functions_build_the_sites_and_their_common_prior(serial):
    assert_gaussian(
        serial.model,
        *compute_linear_posterior([simulate_rows(k) for k in range(3)], 1 / (180 * 0.02)),
    )
    assert serial.measured and serial.round == 2


def test_threads_give_the_same_draws(serial):
    models = {name: builder() for name, builder in BUILDERS.items()}
    with ThreadPoolExecutor(3) as executor:
        result = pg.federated.run(models, lam=0.02, executor=executor, **QUIET)
    np.testing.assert_array_equal(result.idata.posterior["beta"], serial.idata.posterior["beta"])


def test_unequal_priors_need_a_reference():
    with pytest.raises(pg.GibbsError, match="reference="):
        pg.federated.run(
            [
                build_linear_model(*simulate_rows(0)),
                build_linear_model(*simulate_rows(1), mean=(3.0, 2.0, 1.0)),
            ],
            **QUIET,
        )


def test_every_failed_site_is_named():
    def raise_database_error():
        raise OSError("the database is down")

    models = {
        "good": build_linear_model(*simulate_rows(0)),
        "offline": raise_database_error,
        "empty": build_linear_model(),
    }
    with pytest.raises(pg.federated.SiteFailure, match=r"'offline', 'empty'.*database is down"):
        pg.federated.run(models, build_linear_model(), **QUIET)


@pytest.mark.parametrize(
    "models", [[], [1], {0: build_site_model, "0": build_site_model}, build_site_model]
)
def test_bad_sites(models):
    with pytest.raises(pg.GibbsError, match="site"):
        pg.federated.run(models, **QUIET)


def test_executors_must_match_the_sites():
    with pytest.raises(pg.GibbsError, match=r"executor.*'site 1', 'site 2'"):
        pg.federated.run(BUILDERS, executor={"site 0": None}, **QUIET)


@pytest.fixture
def client(tmp_path):
    import distributed

    # Dask serves health checks over HTTP even without a dashboard, so that stays on loopback too.
    dashboard_options = {
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    workers = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(
            **workers,
            **dashboard_options,
            protocol="tcp://",
            scheduler_port=0,
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_dask_runs_each_site_where_its_data_are_and_replays_nothing(client, tmp_path):
    def load_worker_model():
        """The same function everywhere, as with one path on every machine."""
        import distributed

        table = np.load(tmp_path / f"{distributed.get_worker().name}.npy")
        return build_linear_model(table[:, :3], table[:, 3])

    sites = {"0": load_worker_model, "1": load_worker_model}
    executors = {name: client.get_executor(workers=[int(name)]) for name in sites}
    np.save(tmp_path / "0.npy", np.column_stack(simulate_rows(0)))
    with pytest.raises(pg.federated.SiteFailure, match=r"'1'.*FileNotFoundError") as failure:
        pg.federated.run(sites, build_linear_model(), executor=executors, **QUIET)
    np.save(tmp_path / "1.npy", np.column_stack(simulate_rows(1)))
    result = pg.federated.run(sites, build_linear_model(), executor=executors, **QUIET)
    assert_gaussian(result.model, *compute_linear_posterior([simulate_rows(0), simulate_rows(1)]))
    del failure  # It kept a reference to the failed task, as a notebook's last error does.
    with pytest.raises(pg.GibbsError, match="read the same rows"):
        pg.federated.run(sites, build_linear_model(), executor=executors["0"], **QUIET)
