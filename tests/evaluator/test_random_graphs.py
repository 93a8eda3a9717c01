"""The batch rules and the loop compiler against PyTensor, on random graphs."""

import os

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.random_graphs import compare_with_pytensor

EXAMPLE_COUNT = int(os.environ.get("PYMC_GIBBS_EXAMPLES", "300"))
SETTINGS = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}
pytestmark = pytest.mark.filterwarnings("ignore")


@settings(max_examples=EXAMPLE_COUNT, **SETTINGS)
@given(st.integers(0, 2**32))
def test_the_interpreter_equals_pytensor(seed):
    compare_with_pytensor(seed)


@settings(max_examples=EXAMPLE_COUNT // 6, **SETTINGS)
@given(st.integers(0, 2**32))
def test_compiled_loops_equal_pytensor(seed):
    compare_with_pytensor(seed, loops=True)


def test_most_random_graphs_are_compared():
    outcomes = [compare_with_pytensor(seed) for seed in range(60)]
    assert outcomes.count("equal") > 30
