"""A table with a column of each kind, and one fit of it."""

import pytest

import pymc_gibbs as pg
from tests.regression.tables import FORMULA, simulate_subjects
from tests.support import QUIET


@pytest.fixture
def data():
    return simulate_subjects()


@pytest.fixture(scope="session")
def fit():
    return pg.fit(FORMULA, simulate_subjects(), **QUIET)
