import numpy as np
import pymc as pm
import pytest

import pymc_gibbs as pg
from tests.support import Y, assert_gaussian, make_gibbs_model, make_likelihood_model


def test_describe_counts_elements_and_weights():
    with pm.Model() as model:
        theta = pm.Normal("theta")
        pm.MvNormal("pairs", theta * np.ones(2), np.eye(2), observed=np.zeros((5, 2)))
        pg.Loss("<b>", pm.Data("y", Y) - theta, lam=0.5)
        pg.Loss("rows", np.ones((2, 3)) * theta, learning_rate=[1, 3])
    description = pg.describe(model)
    assert description.terms["n"].to_dict() == {"pairs": 5, "<b>": 3, "rows": 6}
    assert description.n == 14
    assert description.lam == pytest.approx(1 / (5 + 2 + 12))
    assert "<b>" in repr(description) and "<b>" not in description._repr_html_()


def test_mixed_signs_and_no_terms_have_no_lam():
    assert np.isnan(
        pg.describe(pg.combine([make_gibbs_model(), make_gibbs_model()], [1, -0.5])).lam
    )
    assert np.isnan(pg.describe(pg.renormalize(make_gibbs_model(), 0)).lam)
    assert pg.describe(make_gibbs_model(lam=-2)).lam == pytest.approx(-2)


def test_potentials_must_be_classified():
    with make_gibbs_model() as model:
        pm.Potential("shrink", -(model["theta"] ** 2) / 2)
    with pytest.raises(pg.GibbsError, match=r"'shrink'.*pg\.classify"):
        pg.renormalize(model, 0.5)
    assert_gaussian(pg.renormalize(pg.classify(model, reference="shrink"), 0.5), 6 / 7, 2 / 7)
    assert_gaussian(pg.renormalize(pg.classify(model, loss=["shrink"]), 0.5), 1, 1 / 3)
    for invalid_options in ({"loss": "other"}, {"loss": "shrink", "reference": "shrink"}):
        with pytest.raises(pg.GibbsError):
            pg.classify(model, **invalid_options)


def test_markers_survive_pymc_transformations():
    with make_likelihood_model() as model:
        pg.Loss("fit", (pm.Normal("shift") - model["theta"]) ** 2 / 2, learning_rate=4)
    tempered = pg.renormalize(model, 0.5)
    changed = pm.observe(pm.do(tempered, {"shift": 1.0}), {"y": 2 * Y})
    assert_gaussian(changed, 8 / 4.5, 1 / 4.5)
    assert_gaussian(pg.renormalize(changed, 2), 2, 1 / 8)
