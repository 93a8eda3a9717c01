import pytest

from tests.federated.federation import aggregate, build_linear_model, simulate_rows, summarize


@pytest.fixture(scope="session")
def sites():
    return [simulate_rows(seed, count) for seed, count in enumerate((60, 40, 90))]


@pytest.fixture(scope="session")
def messages(sites):
    return [summarize(build_linear_model(*site), name) for name, site in zip("abc", sites)]


@pytest.fixture(scope="session")
def first_round(messages):
    return aggregate(messages)


@pytest.fixture(scope="session")
def answers(sites, first_round):
    return [
        summarize(build_linear_model(*s), name, around=first_round.request)
        for name, s in zip("abc", sites)
    ]
