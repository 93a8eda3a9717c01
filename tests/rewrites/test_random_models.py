"""Random chains of rewrites on random models, against the same measure built by hand.

For a longer search, set PYMC_GIBBS_EXAMPLES to the number of models.
"""

import os
from dataclasses import replace
from random import Random

import numpy as np
import pymc as pm
from hypothesis import Phase, event, given, note, settings
from hypothesis import strategies as st

import pymc_gibbs as pg
from tests import grammar
from tests.log_densities import assert_logps, compute_pymc_logps

EXAMPLES = int(os.environ.get("PYMC_GIBBS_EXAMPLES", "40"))
MAX_SITES = 12
# Small counts are listed more often, since they are fast. From 8 on, sites share a Potential.
SITE_COUNTS = [1, 2, 3] * 8 + list(range(4, MAX_SITES + 1))
BOOLEANS = [False, True]
POWERS = [1.0, 0.5, 2.0, -0.25]


def strip_site_prefix(name):
    return name.rpartition("::")[2]


class Chain:
    """A model under rewrites, and the list of sites that it should equal."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.structure = grammar.draw_structure(self.random)
        note(self.structure)
        self.created_count = 0
        count = self.draw_choice(SITE_COUNTS, "sites")
        self.lengths = grammar.ROW_COUNTS
        if self.draw_choice(BOOLEANS, "equal lengths"):
            self.lengths = [self.random.choice(self.lengths)]
        self.is_unprefixed = count == 1
        self.sites = [self.make_site() for _ in range(count)]
        models = {site.label: self.build_model(site) for site in self.sites}
        self.first_model = next(iter(models.values()))
        if self.is_unprefixed:
            self.model = self.first_model
        else:
            self.merge_models(models, {site.label: [site] for site in self.sites})
        # If unlearning rows has two valid results, the sites of the second.
        self.alternative = None

    def draw_choice(self, options, description):
        choice = self.random.choice(options)
        note(f"{description}: {choice}")
        return choice

    def make_table(self, lengths):
        rows, fill_pattern = (
            self.draw_choice(lengths, "rows"),
            self.draw_choice(grammar.FILL_PATTERNS, "fill pattern"),
        )
        return grammar.make_table(self.random.getrandbits(32), rows, fill_pattern)

    def make_site(self):
        self.created_count += 1
        return grammar.Site(f"site{self.created_count}", self.make_table(self.lengths))

    def build_model(self, site):
        return grammar.build_site_model(self.structure, site.table)

    def merge_models(self, models, members):
        options = {"local": "u" if self.structure.local else (), "check": False}
        if self.draw_choice(BOOLEANS, "nest"):
            powers = dict.fromkeys(models, 1.0)
            self.model = pg.nest(models, **options)
        else:
            powers = {label: self.draw_choice(POWERS, "power") for label in models}
            self.model = pg.combine(models, powers, **options)
        self.sites = [
            replace(
                site,
                power=site.power * powers[label],
                label=label if site.label == label else f"{label}::{site.label}",
            )
            for label, sites in members.items()
            for site in sites
        ]
        self.is_unprefixed = False

    @property
    def is_original(self):
        """Before any rewrite, a Gibbs variable contains its loss, which is not a named variable."""
        return self.model is self.first_model

    def list_term_names(self, site):
        prefix = "" if self.is_unprefixed else f"{site.label}::"
        # A term is removed when all its remaining rows have a weight of zero.
        names = [prefix + term.name for term in self.structure.terms]
        return [name for name in names if self.is_original or name in self.model.named_vars]

    def add_site(self):
        if len(self.sites) == MAX_SITES:
            return
        site = self.make_site()
        label = self.sites[0].label if self.is_unprefixed else f"before{self.created_count}"
        models = [(label, self.model), (site.label, self.build_model(site))]
        if self.draw_choice(BOOLEANS, "new site first"):
            models.reverse()
        self.merge_models(dict(models), {label: self.sites, site.label: [site]})

    def renormalize(self):
        power = self.draw_choice(POWERS, "power")
        self.model = pg.renormalize(self.model, power, check=False)
        self.sites = [replace(site, power=site.power * power) for site in self.sites]

    def unlearn_site(self):
        if len(self.sites) > 1:
            index = self.draw_choice(range(len(self.sites)), "site")
            if self.list_term_names(self.sites[index]):
                self.model = pg.unlearn(self.model, self.sites.pop(index).label, check=False)

    def unlearn_rows(self):
        eligible_indices = [
            index
            for index, site in enumerate(self.sites)
            if len(site) > 1 and self.list_term_names(site)
        ]
        if not eligible_indices:
            return
        index = self.draw_choice(eligible_indices, "site")
        site = self.sites[index]
        rows = self.random.sample(range(len(site)), self.random.randrange(1, len(site)))
        note(f"unlearned rows: {rows}")
        selection = np.isin(range(len(site)), rows) if self.draw_choice(BOOLEANS, "mask") else rows
        index_dependent, coupled = map(
            self.structure.uses_any, (grammar.INDEX_DEPENDENT, grammar.COUPLED)
        )
        try:
            self.model = pg.unlearn(
                self.model, self.list_term_names(site), rows=selection, check=False
            )
        except pg.GibbsError as error:
            # The graph cannot show that FIXED is no column of a table with as many rows.
            ambiguous = len(site) == grammar.WIDTH and "as long as they are" in str(error)
            if not (index_dependent or coupled or ambiguous):
                raise
            event("rows refused")
            return
        event("rows unlearned")
        if (index_dependent and not coupled) or (coupled and len(site) == grammar.WIDTH):
            # The other rows may keep their indices or be renumbered. A column that is only read
            # in full may be a constant as long as beta.
            self.alternative = self.sites.copy()
            self.alternative[index] = replace(site, zero_weight_rows=tuple(rows))
        self.sites[index] = site.drop_rows(rows)

    def set_data(self):
        """Replace one site's table. Its length may change unless the rows have coords."""
        index = self.draw_choice(range(len(self.sites)), "site")
        site = self.sites[index]
        lengths = [len(site)] if self.structure.dims else grammar.ROW_COUNTS
        table = self.make_table(lengths)
        prefix = "" if self.is_unprefixed else f"{site.label}::"
        used = [data.name for data in self.build_model(site).data_vars]
        pm.set_data({prefix + name: table[name] for name in used}, model=self.model)
        self.sites[index] = replace(site, table=table)

    def apply_intervention(self, model, target):
        """Fix a variable, in every site that has a local copy of it."""
        names = [name for name in model.named_vars if strip_site_prefix(name) == target]
        assert names, f"{target!r} is gone"
        if target == "fit_mu":
            lengths = {name: self.get_row_count(name) for name in names}
            return pm.do(model, {name: np.linspace(-1, 2, n) for name, n in lengths.items()})
        return pm.do(model, dict.fromkeys(names, grammar.FIXED if target == "beta" else 1.5))

    def get_row_count(self, name):
        """A Deterministic that sites share has lost their labels, and has the length of each."""
        prefix = name.removesuffix(strip_site_prefix(name))
        return next(len(site) for site in self.sites if f"{site.label}::".startswith(prefix))

    def draw_points(self, model):
        rng = np.random.default_rng(0)
        return [{v.name: rng.normal(size=v.type.shape) for v in model.value_vars} for _ in range(2)]

    def check_density(self, target=None):
        if self.structure.local and not all(map(self.list_term_names, self.sites)):
            return event("a local variable was removed with its site's last term")
        model, expected = self.model, grammar.build_expected_model(self.structure, self.sites)
        if target:
            model, expected = (
                self.apply_intervention(model, target),
                self.apply_intervention(expected, target),
            )
        points = self.draw_points(expected)
        expected_logps = compute_pymc_logps(expected, points)
        if self.is_unprefixed:
            points = [{strip_site_prefix(name): v for name, v in point.items()} for point in points]
        assert {v.name for v in model.value_vars} == set(points[0])
        assert_logps(model, points, expected_logps)


# One seed makes each example. Given every choice, Hypothesis spends most of a short run on
# near duplicates of a few models. A seed cannot be shrunk, so the notes describe a failing example.
@settings(
    max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, phases=[Phase.generate]
)
@given(st.integers(0, 2**32))
def test_a_chain_of_rewrites_equals_the_model_built_by_hand(seed):
    chain = Chain(seed)
    structure = chain.structure
    rewrites = ["unlearn_rows", "unlearn_rows", "renormalize", "unlearn_site", "add_site"]
    for _ in range(chain.draw_choice([0, 1, 1, 2, 2, 3], "rewrites")):
        getattr(chain, chain.draw_choice(rewrites, "rewrite"))()
        if chain.alternative:
            try:
                chain.check_density()
            except AssertionError:
                chain.sites = chain.alternative
                chain.check_density()
            return

    actions = ["nothing", "nothing", "beta"] + ["set_data"] * 2 * structure.containers
    if structure.deterministics:
        actions += ["slope"] + ["fit_mu"] * any(term.name == "fit" for term in structure.terms)
    action = chain.draw_choice(actions, "set_data, or the target of pm.do")
    event(action)
    if action == "set_data":
        chain.set_data()
    chain.check_density(None if action in ("nothing", "set_data") else action)
