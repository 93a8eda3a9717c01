"""A grammar of small models, and the plain PyMC model that any chain of rewrites should equal.

A site is a table of rows with one or two terms on it. A term's prediction is a base predictor,
followed by steps. Each is a function of the variables and the columns `c`, and each step also of
the current prediction, `v`.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_gibbs as pg

# The length of beta, the number of groups and the width of X. Some sites have as many rows.
WIDTH = 3
FIXED = np.array([0.5, -1.0, 0.25])

BASE_PREDICTORS = {
    "slope": lambda c: c.slope * c.x,
    "product": lambda c: c.X @ c.beta,
    "transposed": lambda c: c.beta @ c.X.T,
    "summed_columns": lambda c: (c.X * c.beta).sum(axis=1),
    "group_effect": lambda c: c.beta[c.group],
    "one_column": lambda c: c.slope * c.X[:, 1],
    "column_by_row": lambda c: (c.X * c.beta)[pt.arange(c.x.shape[0]), c.group],
    "filled": lambda c: pt.full(c.x.shape, c.slope),
    "data_only": lambda c: c.x,
}
# A row's result depends on that row alone.
SEPARATE = {
    "tanh": lambda c, v: pt.tanh(v),
    "scaled": lambda c, v: v * c.z,
    "hinge": lambda c, v: pt.maximum(0, v - c.a),
    "masked": lambda c, v: pt.where(c.mask, v, c.slope),
    "mask_product": lambda c, v: v * c.mask,
    "fixed_product": lambda c, v: v + c.X @ FIXED,
    "summed_variable": lambda c, v: v + c.beta.sum(),
    "monotonic_effect": lambda c, v: v + pt.cumsum(c.beta)[c.group],
    "sorted_variable": lambda c, v: v + c.X @ pt.sort(c.beta),
    "reversed_columns": lambda c, v: v + c.X[:, ::-1] @ c.beta,
    "cumulative_columns": lambda c, v: pt.cumsum(v[:, None] * c.X, axis=1)[:, 1],
    "logsumexp_columns": lambda c, v: pt.logsumexp(v[:, None] * c.beta, axis=1),
    "largest_column": lambda c, v: v + (c.X * c.beta).max(axis=1),
    "rows_last": lambda c, v: (c.beta[:, None] * v).mean(axis=0),
    "stacked": lambda c, v: pt.stack([v, c.z], axis=1) @ c.beta[:2],
    "as_column": lambda c, v: v.reshape((-1, 1))[:, 0],
    "ones_like": lambda c, v: v + pt.ones_like(c.z),
    "zeros_by_shape": lambda c, v: v + pt.zeros(c.x.shape[0]),
    "arange_of_columns": lambda c, v: v + (c.X * pt.arange(c.X.shape[1])).sum(axis=1),
}
# A row's result depends on its index, on the row count, or on a lookup table.
INDEX_DEPENDENT = {
    "trend": lambda c, v: v + c.a * pt.arange(c.x.shape[0]),
    "over_count": lambda c, v: v / c.x.shape[0],
    "table": lambda c, v: v + pt.as_tensor(FIXED)[c.group],
}
# The operation reads across rows, even if some data or a later step cancel the effect.
COUPLED = {
    "cumulative": lambda c, v: pt.cumsum(v),
    "cumulative_data": lambda c, v: v + c.a * pt.cumsum(c.x),
    "inactive_cumulative": lambda c, v: v + pt.maximum(0, pt.cumsum(c.x) - 3 * c.a),
    "lagged": lambda c, v: pt.concatenate([pt.zeros(1), v[:-1]]),
    "rolled_data": lambda c, v: v * pt.roll(c.x, 1),
    "differenced": lambda c, v: pt.diff(pt.concatenate([pt.zeros(1), v])),
    "reversed": lambda c, v: v[::-1],
    "reversed_data": lambda c, v: v + c.a * c.x[::-1],
    "sorted": lambda c, v: pt.sort(v),
    "sorted_data": lambda c, v: v * pt.sort(c.x),
    "ranked": lambda c, v: v[pt.argsort(c.x, stable=True)],
    "partner": lambda c, v: v + v[c.partner],
    "partner_data": lambda c, v: v + c.x * c.x[c.partner],
    "first_row": lambda c, v: v - v[0] / 2,
    "first_row_set": lambda c, v: v[0].set(c.a),
    "centred": lambda c, v: v - v.mean(),
    "centred_data": lambda c, v: v + c.a * (c.x - c.x.mean()),
    "largest_data": lambda c, v: v * c.z.max(),
    "softmax": lambda c, v: pt.special.softmax(v, axis=0),
    "masked_sum": lambda c, v: v + v[c.mask].sum(),
    "masked_set": lambda c, v: v[c.mask].set(c.a),
    "group_sums": lambda c, v: pt.zeros(WIDTH)[c.group].inc(v)[c.group],
    "kernel": lambda c, v: pt.outer(c.x, c.z) @ v,
    "gram": lambda c, v: c.X @ (c.X.T @ v),
    "folded": lambda c, v: pt.concatenate([v, c.z]).reshape((-1, 2)).sum(axis=1),
}
STEPS = SEPARATE | INDEX_DEPENDENT | COUPLED

LIKELIHOODS = {
    "normal": lambda c, mu: (pm.Normal, {"mu": mu, "sigma": c.sigma}, c.y),
    "poisson": lambda c, mu: (pm.Poisson, {"mu": 0.1 + pt.softplus(mu)}, c.count),
}
LOSSES = {
    "squared": lambda c, mu: (c.y - mu) ** 2,
    "absolute": lambda c, mu: abs(c.y - mu),
    "two_columns": lambda c, mu: (c.y[:, None] - mu[:, None] * FIXED[:2]) ** 2,
}
LAM, RATE = 0.4, 0.7


@dataclass(frozen=True)
class Term:
    name: str
    kind: str
    weighting: str
    base: str
    steps: tuple[str, ...]

    def build_prediction(self, c):
        v = BASE_PREDICTORS[self.base](c)
        for step in self.steps:
            v = STEPS[step](c, v)
        return v + c.a / 2 + c.u

    def get_weight_options(self, c):
        options = {"lam": {"lam": LAM}, "rate": {"learning_rate": RATE}}
        return options.get(self.weighting, {"learning_rate": c.w} if self.by_row else {})

    @property
    def by_row(self):
        return self.weighting == "by_row"


@dataclass(frozen=True)
class Structure:
    """The structure of every site. A term named "a_loss" is that of the Gibbs variable "a"."""

    terms: tuple[Term, ...]
    containers: bool
    dims: bool
    deterministics: bool
    local: bool

    def uses_any(self, steps):
        return any(step in steps for term in self.terms for step in term.steps)


@dataclass(frozen=True)
class Site:
    """A site's table and power. Under `lam`, `weight_fraction` scales its row weights."""

    label: str
    table: dict
    power: float = 1.0
    weight_fraction: float = 1.0
    zero_weight_rows: tuple[int, ...] = ()

    def __len__(self):
        return len(self.table["x"])

    def drop_rows(self, rows):
        table = {name: np.delete(column, rows, axis=0) for name, column in self.table.items()}
        count = len(table["x"])
        table["partner"] %= count
        return replace(self, table=table, weight_fraction=self.weight_fraction * count / len(self))


def make_table(seed, rows, fill_pattern):
    rng = np.random.default_rng(seed)
    table = {
        "x": rng.normal(size=rows),
        "z": rng.normal(size=rows),
        "X": rng.normal(size=(rows, WIDTH)),
        "group": rng.integers(WIDTH, size=rows),
        "partner": rng.integers(rows, size=rows),
        "mask": rng.uniform(size=rows) < 0.5,
        "y": rng.normal(size=rows),
        "count": rng.poisson(2, size=rows),
        "w": rng.choice([0, 0.5, 1, 2.5], size=rows),
    }
    predictors = ["x", "z", "X", "group", "partner", "mask"]
    fills = {
        "random": {},
        "zero_predictors": {name: np.zeros_like(table[name]) for name in predictors},
        "constant": {name: np.repeat(column[:1], rows, axis=0) for name, column in table.items()},
        "zeros": {name: np.zeros_like(table[name]) for name in [*predictors, "y", "count"]},
        "equal_columns": {"z": table["x"].copy(), "y": table["x"].copy()},
    }
    return table | fills[fill_pattern]


ROW_COUNTS = [1, 2, WIDTH, 4, 6]
FILL_PATTERNS = ["random"] * 4 + ["zero_predictors", "constant", "zeros", "equal_columns"]


def draw_structure(random):
    # Half of the structures have separate rows, since only those can have rows unlearned.
    steps = list(random.choice([SEPARATE, STEPS]))
    terms = []
    for name in random.choice([["fit"]] * 3 + [["a_loss"], ["fit", "other"], ["a_loss", "fit"]]):
        kind = random.choice([*LOSSES, *(LIKELIHOODS if name != "a_loss" else ())])
        weighting = random.choice(["one", "lam", "rate", "by_row"]) if kind in LOSSES else "one"
        term_steps = tuple(random.choices(steps, k=random.choice([0, 1, 1, 2, 2, 3])))
        terms.append(Term(name, kind, weighting, random.choice(list(BASE_PREDICTORS)), term_steps))
    containers, *others = (random.random() < 0.5 for _ in range(4))
    # PyMC does not let two variables observe one container.
    observed = [term.kind for term in terms if term.kind in LIKELIHOODS]
    return Structure(tuple(terms), containers and len(set(observed)) == len(observed), *others)


class Columns(SimpleNamespace):
    """Variables by name, and columns that are added to the model on first access."""

    def __getattr__(self, name):
        setattr(self, name, self.load_column(name))
        return getattr(self, name)

    def restrict_to(self, a):
        """Return columns whose only random variable is `a`, as a Gibbs loss requires."""
        fixed = {"beta": pt.as_tensor(FIXED) * a, "slope": 2 * a, "u": 0.0}
        return Columns(load_column=lambda name: getattr(self, name), a=a, **fixed)


def declare_shared(structure, c):
    c.beta = pm.Normal("beta", 0, 1.5, shape=WIDTH)
    c.sigma = pm.HalfNormal("sigma")
    c.slope = c.beta[0] - c.a
    if structure.deterministics:
        c.slope = pm.Deterministic("slope", c.slope)


def build_site_model(structure, table):
    """Build one site as a user of the library would."""
    dims = "row" if structure.dims else None

    def load_column(name):
        if not structure.containers:
            return pt.as_tensor(table[name])
        column_dims = dims and (dims, "column")[: table[name].ndim]
        return pm.Data(name, table[name], dims=column_dims)

    coords = {"row": range(len(table["x"])), "column": range(WIDTH), "pair": range(2)}
    with pm.Model(coords=coords if dims else None) as model:
        c, terms = Columns(load_column=load_column), list(structure.terms)
        if terms[0].name == "a_loss":
            gibbs_term = terms.pop(0)

            def build_loss(a):
                return LOSSES[gibbs_term.kind](c, gibbs_term.build_prediction(c.restrict_to(a)))

            build_loss(pt.scalar())  # Registers the data before the variable that reads them.
            c.a = pg.Gibbs("a", pm.Normal.dist(), build_loss, **gibbs_term.get_weight_options(c))
        else:
            c.a = pm.Normal("a")
        declare_shared(structure, c)
        c.u = pm.Normal("u", 0, c.sigma) if structure.local else 0.0
        for term in terms:
            mu = term.build_prediction(c)
            if structure.deterministics:
                mu = pm.Deterministic(f"{term.name}_mu", mu, dims=dims)
            if term.kind in LIKELIHOODS:
                family, parameters, y = LIKELIHOODS[term.kind](c, mu)
                y = y if structure.containers else y.data
                family(term.name, **parameters, observed=y, dims=dims)
            else:
                loss = LOSSES[term.kind](c, mu)
                loss_dims = dims and (dims, "pair")[: loss.ndim]
                pg.Loss(term.name, loss, dims=loss_dims, **term.get_weight_options(c))
    return model


def build_expected_model(structure, sites):
    """Build the sites as one model of priors and Potentials, without pymc_gibbs."""
    with pm.Model() as model:
        shared = SimpleNamespace(a=pm.Normal("a"))
        declare_shared(structure, shared)
        for site in sites:
            c = Columns(
                load_column=lambda name, site=site: pt.as_tensor(site.table[name]), **vars(shared)
            )
            c.u = pm.Normal(f"{site.label}::u", 0, c.sigma) if structure.local else 0.0
            for term in structure.terms:
                name = f"{site.label}::{term.name}"
                mu = term.build_prediction(c.restrict_to(c.a) if term.name == "a_loss" else c)
                if structure.deterministics and term.name != "a_loss":
                    mu = pm.Deterministic(f"{name}_mu", mu)
                if term.kind in LIKELIHOODS:
                    family, parameters, y = LIKELIHOODS[term.kind](c, mu)
                    loss = -pm.logp(family.dist(**parameters), y)
                else:
                    loss = LOSSES[term.kind](c, mu)
                pm.Potential(name, -(loss.T * compute_row_weights(term, site)).sum())
    return model


def compute_row_weights(term, site):
    element_count = len(site) * (2 if term.kind == "two_columns" else 1)
    rates = {
        "one": 1,
        "lam": site.weight_fraction / (element_count * LAM),
        "rate": RATE,
        "by_row": site.table["w"],
    }
    weights = site.power * rates[term.weighting] * np.ones(len(site))
    weights[list(site.zero_weight_rows)] = 0
    return weights
