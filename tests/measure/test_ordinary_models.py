"""The rows of ordinary PyMC models are evaluated, unlearned and pooled exactly."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse

import pymc_gibbs as pg
from tests.log_densities import assert_equals_model, assert_evaluator_matches_pymc

RNG = np.random.default_rng(0)
N = 12
ROWS = np.arange(N)
TABLE = {
    "x": RNG.uniform(-1, 1, N),
    "X": RNG.normal(size=(N, 3)),
    "group": RNG.permutation(ROWS % 3),
    "trials": RNG.integers(6, 10, N),
    "limit": RNG.uniform(0.5, 1.5, N),
    "real": RNG.normal(size=N).clip(-2.5, 2.5),
    "positive": RNG.uniform(0.3, 3, N),
    "unit": RNG.uniform(0.1, 0.9, N),
    "binary": RNG.permutation(ROWS % 2),
    "level": RNG.permutation(ROWS % 3),
    "count": RNG.permutation(ROWS % 5),
    "vector": RNG.normal(size=(N, 3)),
    "matrix": RNG.normal(size=(N, 2, 3)),
    "simplex": RNG.dirichlet([3, 3, 3], N),
}
TABLE |= {
    "natural": TABLE["count"] + 1,
    "amount": TABLE["positive"] * TABLE["binary"],
    "capped": np.minimum(TABLE["positive"], TABLE["limit"]),
    "clipped": TABLE["real"].clip(-0.5, 0.5),
    "count_vector": RNG.multinomial(TABLE["trials"], [0.3, 0.3, 0.4]),
}
COVARIANCE = np.eye(3) + 0.3
CUTS = np.array([-0.5, 0.8])


class Regression(SimpleNamespace):
    """The `rows` of each column of TABLE, and the PARAMETERS, created on first access."""

    def __getattr__(self, name):
        if name in TABLE:
            column = TABLE[name][self.rows]
            value = pm.Data(name, column) if self.containers else column
        else:
            value = PARAMETERS[name](self)
        setattr(self, name, value)
        return value


PARAMETERS = {
    "mu": lambda r: pm.Normal("a") + pm.Normal("b") * r.x,
    "rate": lambda r: pt.exp(r.mu),
    "p": lambda r: pt.sigmoid(r.mu),
    "s": lambda r: pm.LogNormal("s"),
    "sigma": lambda r: r.s * pt.exp(r.x / 4),
    "psi": lambda r: pt.sigmoid(pm.Normal("c") - r.x),
    "means": lambda r: r.X @ pm.Normal("B", shape=(3, 3)),
    "probabilities": lambda r: pt.special.softmax(r.means, axis=-1),
    "beta": lambda r: pm.Normal("beta", shape=3),
    "cuts": lambda r: pm.Normal(
        "cuts", CUTS, transform=pm.distributions.transforms.ordered, initval=CUTS
    ),
    "effects": lambda r: pm.Normal("effects", pm.Normal("centre"), r.s, shape=3),
    "factor": lambda r: pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.Exponential.dist(1))[0],
}


def compute_laplace_logp(value, mu, b):
    return -abs(value - mu) / b - pt.log(2 * b)


def make_shifted_lognormal(mu, sigma, size):
    return pt.exp(pm.Normal.dist(mu, sigma, size=size)) - 1


def build_random_slopes(r):
    effects = pm.Normal("z", shape=(3, 3)) @ r.factor.T
    return {"mu": (effects[r.group] * r.X).sum(axis=-1)}


def build_varying_line(r):
    effects = pm.Normal("effects", shape=(3, 2))
    return {"mu": effects[r.group, 0] + effects[r.group, 1] * r.x}


def build_reference_level_logits(r):
    scores = r.X @ pm.Normal("B", shape=(3, 2))
    return {"logit_p": pt.concatenate([pt.zeros((scores.shape[0], 1)), scores], axis=1)}


# The family, the column that it observes, and its parameters.
FAMILIES = {
    "AsymmetricLaplace": ("real", lambda r: {"mu": r.mu, "b": r.sigma, "q": r.psi}),
    "Beta": ("unit", lambda r: {"mu": r.p, "nu": r.sigma}),
    "Cauchy": ("real", lambda r: {"alpha": r.mu, "beta": r.sigma}),
    "ChiSquared": ("positive", lambda r: {"nu": r.rate}),
    "ExGaussian": ("real", lambda r: {"mu": r.mu, "sigma": r.sigma, "nu": r.rate}),
    "Exponential": ("positive", lambda r: {"lam": r.rate}),
    "Gamma": ("positive", lambda r: {"mu": r.rate, "sigma": r.sigma}),
    "Gumbel": ("real", lambda r: {"mu": r.mu, "beta": r.sigma}),
    "HalfCauchy": ("positive", lambda r: {"beta": r.rate}),
    "HalfNormal": ("positive", lambda r: {"sigma": r.rate}),
    "HalfStudentT": ("positive", lambda r: {"nu": r.rate, "sigma": r.sigma}),
    "InverseGamma": ("positive", lambda r: {"alpha": r.rate, "beta": r.sigma}),
    "Kumaraswamy": ("unit", lambda r: {"a": r.rate, "b": r.sigma}),
    "Laplace": ("real", lambda r: {"mu": r.mu, "b": r.sigma}),
    "Logistic": ("real", lambda r: {"mu": r.mu, "s": r.sigma}),
    "LogitNormal": ("unit", lambda r: {"mu": r.mu, "sigma": r.sigma}),
    "LogNormal": ("positive", lambda r: {"mu": r.mu, "sigma": r.sigma}),
    "Moyal": ("real", lambda r: {"mu": r.mu, "sigma": r.sigma}),
    "Normal": ("real", lambda r: {"mu": r.mu, "sigma": r.sigma}),
    "Pareto": ("positive", lambda r: {"alpha": r.rate, "m": r.psi / 4}),
    "Rice": ("positive", lambda r: {"nu": r.rate, "sigma": r.sigma}),
    "SkewNormal": ("real", lambda r: {"mu": r.mu, "sigma": r.sigma, "alpha": r.psi}),
    "SkewStudentT": ("real", lambda r: {"a": r.rate, "b": 2, "mu": r.mu, "sigma": r.sigma}),
    "StudentT": ("real", lambda r: {"nu": r.rate, "mu": r.mu, "sigma": r.sigma}),
    "Triangular": ("unit", lambda r: {"lower": -r.rate, "c": r.p, "upper": 1 + r.sigma}),
    "TruncatedNormal": ("positive", lambda r: {"mu": r.mu, "sigma": r.sigma, "lower": -r.limit}),
    "Uniform": ("unit", lambda r: {"lower": -r.rate, "upper": 1 + r.sigma}),
    "VonMises": ("real", lambda r: {"mu": r.mu, "kappa": r.sigma}),
    "Wald": ("positive", lambda r: {"mu": r.rate, "lam": r.sigma}),
    "Weibull": ("positive", lambda r: {"alpha": r.sigma, "beta": r.rate}),
    "Bernoulli": ("binary", lambda r: {"logit_p": r.mu}),
    "BetaBinomial": ("count", lambda r: {"n": r.trials, "alpha": r.rate, "beta": r.sigma}),
    "Binomial": ("count", lambda r: {"n": r.trials, "p": r.p}),
    "Categorical": ("level", lambda r: {"p": r.probabilities}),
    "DiscreteWeibull": ("count", lambda r: {"q": r.p, "beta": r.sigma}),
    "Geometric": ("natural", lambda r: {"p": r.p}),
    "NegativeBinomial": ("count", lambda r: {"mu": r.rate, "alpha": r.sigma}),
    "Poisson": ("count", lambda r: {"mu": r.rate}),
    "ZeroInflatedBinomial": ("count", lambda r: {"psi": r.psi, "n": r.trials, "p": r.p}),
    "ZeroInflatedNegativeBinomial": ("count", lambda r: {"psi": r.psi, "mu": r.rate, "alpha": r.s}),
    "ZeroInflatedPoisson": ("count", lambda r: {"psi": r.psi, "mu": r.rate}),
    "HurdleGamma": ("amount", lambda r: {"psi": r.psi, "alpha": r.s, "beta": r.rate}),
    "HurdleLogNormal": ("amount", lambda r: {"psi": r.psi, "mu": r.mu, "sigma": r.sigma}),
    "HurdleNegativeBinomial": ("count", lambda r: {"psi": r.psi, "mu": r.rate, "alpha": 2.0}),
    "HurdlePoisson": ("count", lambda r: {"psi": r.psi, "mu": r.rate}),
    "OrderedLogistic": ("level", lambda r: {"eta": r.mu, "cutpoints": r.cuts}),
    "OrderedProbit": ("level", lambda r: {"eta": r.mu, "cutpoints": r.cuts, "sigma": r.sigma}),
    "OrderedMultinomial": (
        "count_vector",
        lambda r: {"eta": r.mu, "cutpoints": r.cuts, "n": r.trials},
    ),
    "MvNormal": ("vector", lambda r: {"mu": r.means, "chol": r.factor}),
    "MvNormal, covariance by row": (
        "vector",
        lambda r: {"mu": r.beta, "cov": r.sigma[:, None, None] * COVARIANCE},
    ),
    "MvStudentT": ("vector", lambda r: {"nu": 2 + r.s, "mu": r.means, "scale": COVARIANCE}),
    "Dirichlet": ("simplex", lambda r: {"a": r.s * r.probabilities}),
    "Multinomial": ("count_vector", lambda r: {"n": r.trials, "p": r.probabilities}),
    "DirichletMultinomial": ("count_vector", lambda r: {"n": r.trials, "a": r.s * r.probabilities}),
    "Censored": (
        "clipped",
        lambda r: {"dist": pm.Normal.dist(r.mu, r.sigma), "lower": -0.5, "upper": 0.5},
    ),
    "Censored, limit by row": (
        "capped",
        lambda r: {"dist": pm.Weibull.dist(r.s, r.rate), "lower": None, "upper": r.limit},
    ),
    "Truncated": (
        "positive",
        lambda r: {"dist": pm.Logistic.dist(r.mu, r.sigma), "lower": -r.limit, "upper": 4},
    ),
    "Truncated, discrete": ("natural", lambda r: {"dist": pm.Poisson.dist(r.rate), "lower": 1}),
    "Mixture": (
        "real",
        lambda r: {
            "w": pt.stack([r.psi, 1 - r.psi], axis=-1),
            "comp_dists": [pm.Normal.dist(r.mu, r.sigma), pm.StudentT.dist(3, mu=-r.mu)],
        },
    ),
    "Mixture, one batch": (
        "count",
        lambda r: {
            "w": pm.Dirichlet("w", [2, 2, 2]),
            "comp_dists": pm.Poisson.dist(r.probabilities),
        },
    ),
    "Mixture, multivariate": (
        "vector",
        lambda r: {
            "w": [0.3, 0.7],
            "comp_dists": [pm.MvNormal.dist(sign * r.means, COVARIANCE) for sign in (1, -1)],
        },
    ),
    "NormalMixture": ("real", lambda r: {"w": r.probabilities, "mu": r.means, "sigma": r.s}),
    "NormalMixture, no predictors": ("real", lambda r: {"w": [0.2, 0.3, 0.5], "mu": r.beta}),
    "Normal, no predictors": ("real", lambda r: {"mu": pm.Normal("a"), "sigma": r.s}),
    "Normal, several columns": ("vector", lambda r: {"mu": r.means, "sigma": r.sigma[:, None]}),
    "Normal, three axes": ("matrix", lambda r: {"mu": r.means[:, None, :], "sigma": r.s}),
    "Normal, shape from the data": ("real", lambda r: {"mu": r.mu, "shape": r.x.shape}),
    "Normal, named mean": ("real", lambda r: {"mu": pm.Deterministic("mu", r.mu)}),
    "Normal, design matrix": ("real", lambda r: {"mu": r.X @ r.beta}),
    "Normal, transposed design": ("real", lambda r: {"mu": pm.math.dot(r.beta, r.X.T)}),
    "Normal, einsum": ("real", lambda r: {"mu": pt.einsum("ij,j->i", r.X, r.beta)}),
    "Normal, columns of a design": ("real", lambda r: {"mu": r.beta[0] * r.X[:, 0] + r.X[:, 2]}),
    "Normal, correlated slopes": ("real", build_random_slopes),
    "Normal, varying line": ("real", build_varying_line),
    "Normal, change point": ("real", lambda r: {"mu": pt.where(r.x > 0, r.beta[0], r.beta[1])}),
    "Bernoulli, probit": ("binary", lambda r: {"p": pm.math.invprobit(r.X @ r.beta)}),
    "Bernoulli, hidden layer": ("binary", lambda r: {"logit_p": pt.tanh(r.means) @ r.beta}),
    "Poisson, group effects": ("count", lambda r: {"mu": r.limit * pt.exp(r.effects[r.group])}),
    "Categorical, reference level": ("level", build_reference_level_logits),
    "Categorical, no predictors": ("level", lambda r: {"p": pm.Dirichlet("p", [2, 2, 2])}),
}


def make_family_declaration(name):
    column, parameters = FAMILIES[name]
    family = getattr(pm, name.partition(",")[0])
    return lambda r: family("y", **parameters(r), observed=getattr(r, column))


def make_dims_declaration(family, column, parameters):
    def declare_term(r):
        pm.modelcontext(None).add_coords({"row": r.rows, "k": list("abc"), "feature": range(3)})

        def load_column(name, *dims):
            values = TABLE[name][r.rows]
            dims = ("row", *dims)[: values.ndim]
            if r.containers:
                return pmd.Data(name, values, dims=dims)
            return pmd.as_xtensor(values, dims=dims)

        family("y", **parameters(load_column), observed=load_column(column, "k"))

    return declare_term


def build_dims_score(load_column, *dims):
    return pmd.dot(load_column("X", "feature"), pmd.Normal("beta", dims=("feature", *dims)))


def declare_selected_rows(r):
    """Declare a term that selects every second row of a longer design matrix."""
    design = np.repeat(TABLE["X"][r.rows], 2, axis=0)
    design[1::2] = 7.0
    design = pm.Data("X", design) if r.containers else pt.as_tensor(design)
    pm.Normal("y", design[2 * np.arange(len(r.rows))] @ r.beta, observed=r.real)


MODELS = {name: make_family_declaration(name) for name in FAMILIES} | {
    "CustomDist, by logp": lambda r: pm.CustomDist(
        "y", r.mu, r.sigma, logp=compute_laplace_logp, observed=r.real
    ),
    "CustomDist, by dist": lambda r: pm.CustomDist(
        "y", r.mu, r.sigma, dist=make_shifted_lognormal, observed=r.positive
    ),
    "Loss, of a logp": lambda r: pg.Loss("y", -pm.logp(pm.Gamma.dist(r.s, r.rate), r.positive)),
    "Loss, pinball": lambda r: pg.Loss(
        "y", pg.losses.pinball(r.real, r.mu, 0.8), learning_rate=r.limit
    ),
    "Loss, density power": lambda r: pg.Loss(
        "y", pg.losses.density_power(r.real, pm.Normal.dist(r.mu, r.sigma), 0.5)
    ),
    "Loss, softmax": lambda r: pg.Loss(
        "y", -pt.special.log_softmax(r.means, axis=-1)[pt.arange(r.X.shape[0]), r.level]
    ),
    "selected rows": declare_selected_rows,
    "dims Normal": make_dims_declaration(
        pmd.Normal,
        "real",
        lambda load_column: {"mu": build_dims_score(load_column), "sigma": pmd.HalfNormal("s")},
    ),
    "dims Normal, several columns": make_dims_declaration(
        pmd.Normal, "vector", lambda load_column: {"mu": build_dims_score(load_column, "k")}
    ),
    "dims Poisson, group effects": make_dims_declaration(
        pmd.Poisson,
        "count",
        lambda load_column: {"mu": pmd.LogNormal("effects", dims="k").isel(k=load_column("group"))},
    ),
    "dims Bernoulli": make_dims_declaration(
        pmd.Bernoulli,
        "binary",
        lambda load_column: {"p": pmd.math.sigmoid(build_dims_score(load_column))},
    ),
    "dims Categorical": make_dims_declaration(
        pmd.Categorical,
        "level",
        lambda load_column: {
            "p": pmd.math.softmax(build_dims_score(load_column, "k"), dim="k"),
            "core_dims": "k",
        },
    ),
    "dims Censored": make_dims_declaration(
        pmd.Censored,
        "clipped",
        lambda load_column: {
            "dist": pmd.Normal.dist(build_dims_score(load_column)),
            "lower": -0.5,
            "upper": 0.5,
        },
    ),
}
# Their parameters are integers, so they have no gradient to compare.
WITHOUT_GRADIENT = {
    "DiscreteUniform": lambda r: pm.DiscreteUniform(
        "y", 0, r.trials + pt.ceil(5 * r.rate).astype("int64"), observed=r.count
    ),
    "HyperGeometric": lambda r: pm.HyperGeometric(
        "y", N=40 + pt.ceil(5 * r.rate).astype("int64"), k=15, n=r.trials, observed=r.count
    ),
}
ALL_MODELS = MODELS | WITHOUT_GRADIENT


def build_model(declare_term, rows, containers):
    with pm.Model() as model:
        declare_term(Regression(rows=rows, containers=containers))
    return model


def uses_containers(name):
    """Alternate between pm.Data and constants by index, so that every test covers both."""
    return bool(list(ALL_MODELS).index(name) % 2)


@pytest.mark.parametrize("name", MODELS)
def test_the_evaluator_has_pymcs_density_and_gradient(name):
    assert_evaluator_matches_pymc(build_model(MODELS[name], ROWS, uses_containers(name)))


@pytest.mark.parametrize("name", [name for name in ALL_MODELS if name != "selected rows"])
def test_unlearning_rows_equals_building_without_them(name):
    removed_rows, containers = [0, 4, 5], uses_containers(name)
    result = pg.unlearn(
        build_model(ALL_MODELS[name], ROWS, containers), "y", rows=removed_rows, check=False
    )
    expected = build_model(ALL_MODELS[name], np.delete(ROWS, removed_rows), containers)
    assert_equals_model(result, expected, evaluator=False)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_combined_sites_equal_the_pooled_rows(name):
    containers = not uses_containers(name)
    sites = [build_model(ALL_MODELS[name], rows, containers) for rows in np.split(ROWS, [3, 5])]
    assert_equals_model(
        pg.combine(sites, check=False), build_model(ALL_MODELS[name], ROWS, containers)
    )


@pytest.mark.parametrize("containers", [False, True], ids=["constants", "pm.Data"])
def test_unlearning_rows_selected_in_the_graph_is_refused(containers):
    """Only row 4 reads some elements of the design, and those would remain in the model."""
    model = build_model(declare_selected_rows, ROWS, containers)
    with pytest.raises(pg.GibbsError, match=r"rows of 'y'.*Index the array before"):
        pg.unlearn(model, "y", rows=[4])


def is_row_stored(model, row):
    """Return whether any array in the graph of `model` has a value from that row of the design."""
    arrays = (
        leaf.get_value() if hasattr(leaf, "get_value") else getattr(leaf, "data", None)
        for leaf in pytensor.graph.graph_inputs(model.basic_RVs)
    )
    return any(isinstance(x, np.ndarray) and np.isin(TABLE["X"][row], x).any() for x in arrays)


@pytest.mark.parametrize("containers", [False, True], ids=["constants", "pm.Data"])
def test_rows_selected_before_the_graph_are_unlearned(containers):
    """The remedy that the error above suggests gives the same density, and removes the row."""
    model = build_model(MODELS["Normal, design matrix"], ROWS, containers)
    result = pg.unlearn(model, "y", rows=[4])
    assert_equals_model(result, build_model(declare_selected_rows, np.delete(ROWS, 4), containers))
    assert is_row_stored(model, 4) and not is_row_stored(result, 4)


def declare_sparse_design(r):
    design = scipy.sparse.csr_matrix(np.eye(3)[TABLE["group"][r.rows]] * r.x[:, None])
    mu = pytensor.sparse.structured_dot(pytensor.sparse.as_sparse(design), r.beta[:, None])
    pm.Normal("y", mu[:, 0], observed=r.real)


def test_a_sparse_design_has_pymcs_density():
    pooled = build_model(declare_sparse_design, ROWS, False)
    assert_evaluator_matches_pymc(pooled)
    sites = [build_model(declare_sparse_design, rows, False) for rows in np.split(ROWS, [3, 5])]
    assert_equals_model(pg.combine(sites), pooled)


def declare_smoothed_series(r):
    levels = pytensor.scan(
        lambda x, level, gain: level + gain * (x - level),
        sequences=pt.as_tensor(r.x),
        outputs_info=pt.zeros(()),
        non_sequences=pm.Beta("gain", 2, 2),
        return_updates=False,
    )
    pm.Normal("y", levels, observed=r.real)


def declare_lagged_loss(r):
    series = pt.as_tensor(r.real)
    pg.Loss("y", (series[1:] - pm.Normal("rho") * series[:-1]) ** 2)


def declare_gaussian_process(r):
    process = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, r.s))
    process.marginal_likelihood("y", r.x[:, None], r.real, sigma=0.5)


COUPLED = {
    "AR": lambda r: pm.AR("y", r.beta[:2] / 3, init_dist=pm.Normal.dist(), observed=r.real),
    "GaussianRandomWalk": lambda r: pm.GaussianRandomWalk(
        "y", sigma=r.s, init_dist=pm.Normal.dist(), observed=r.real
    ),
    "GARCH11": lambda r: pm.GARCH11("y", r.s, 0.2, 0.3, 1.0, observed=r.real),
    "one MvNormal over the rows": lambda r: pm.MvNormal(
        "y", r.mu, np.eye(N) + 0.5, observed=r.real
    ),
    "Gaussian process": declare_gaussian_process,
    "scan": declare_smoothed_series,
    "lagged in the graph": declare_lagged_loss,
    "centred in the graph": lambda r: pm.Normal("y", r.mu - r.mu.mean(), observed=r.real),
    "softmax over the rows": lambda r: pm.Poisson(
        "y", pt.special.softmax(r.mu, axis=0), observed=r.count
    ),
    "neighbours": lambda r: pm.Normal(
        "y", np.roll(np.eye(N), 1, axis=0) @ r.mu + r.mu, observed=r.real
    ),
    "CustomDist of differences": lambda r: pm.CustomDist(
        "y", r.s, logp=lambda y, s: -((y - pt.roll(y, 1)) ** 2) / s, observed=r.real
    ),
    "CustomDist of a cumulative sum": lambda r: pm.CustomDist(
        "y", r.s, dist=lambda s, size: pm.Normal.dist(0, s, size=size).cumsum(), observed=r.real
    ),
}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_evaluated_but_not_unlearned(name):
    model = build_model(COUPLED[name], ROWS, False)
    assert_evaluator_matches_pymc(model)
    with pytest.raises(pg.GibbsError, match="coupled"):
        pg.unlearn(model, "y", rows=[4])
