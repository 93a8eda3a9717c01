"""Naming a site of a model that was nested many times."""

import pytest

import pymc_gibbs as pg
from tests.support import assert_gaussian, make_likelihood_model


def test_a_site_is_found_by_its_label_at_any_depth():
    model = pg.nest({"b0": make_likelihood_model([1.0])})
    for index, value in enumerate([100.0, 2.0, 3.0], 1):
        model = pg.nest({"past": model, f"b{index}": make_likelihood_model([value])})
    assert_gaussian(pg.unlearn(model, "b1"), 1.5, 0.25)


def test_an_ambiguous_label_is_refused():
    inner = pg.nest({"north": make_likelihood_model()})
    with pytest.raises(pg.GibbsError, match="'a::north', 'b::north'"):
        pg.unlearn(pg.nest({"a": inner, "b": inner}), "north")
