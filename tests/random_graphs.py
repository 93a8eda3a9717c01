"""Random graphs of PyTensor's tensor functions and PyMC's log densities, with inputs for them."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode
from pytensor.conditional.op import ifelse

from pymc_gibbs.evaluator.program import Program
from pymc_gibbs.graph.lowering import lower_graphs
from pymc_gibbs.graph.shapes import ShapeAnalysis

POINT_COUNT = 3
DTYPES = ["float64"] * 6 + ["float32", "int64", "int32", "int8", "uint8", "bool", "complex128"]
SHAPES = [
    (),
    (),
    (1,),
    (3,),
    (3,),
    (3,),
    (0,),
    (9,),
    (3, 3),
    (3, 3),
    (1, 3),
    (3, 1),
    (0, 3),
    (2, 3, 3),
]
EXTREMES = [0.0, 1.0, -1.0, 1e-300, 1e300, -1e300, 750.0, -750.0, np.inf, -np.inf, np.nan]
REFERENCE_MODE = Mode("py", None).including("local_check_parameter_to_ninf_switch")

UNARY = """abs neg exp exp2 expm1 log log2 log10 log1p log1mexp sqrt sqr reciprocal sign floor ceil
round trunc sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh erf erfc erfcx
erfinv gamma gammaln psi tri_gamma i0 i1 sigmoid softplus logit isnan isinf invert real imag angle
conj zeros_like ones_like transpose flatten squeeze diag diagonal tril triu trace atleast_2d
median diff"""
BINARY = """add sub mul true_div int_div mod pow maximum minimum lt le gt ge eq neq and_ or_ xor
arctan2 logaddexp second dot matmul outer isclose gammainc"""
ALONG_AXIS = "sum prod mean var max min all any argmax argmin cumsum cumprod sort argsort logsumexp"
DISTRIBUTIONS = """Normal:2 HalfNormal:1 Uniform:2 Beta:2 Kumaraswamy:2 Exponential:1 Laplace:2
LogNormal:2 StudentT:2 HalfStudentT:2 Pareto:2 Cauchy:2 HalfCauchy:1 Gamma:2 InverseGamma:2
Weibull:2 Wald:2 ChiSquared:1 ExGaussian:3 VonMises:2 SkewNormal:3 Triangular:3 Gumbel:2 Logistic:2
LogitNormal:2 Moyal:2 Rice:2 AsymmetricLaplace:3 Bernoulli:1 Binomial:2 BetaBinomial:3 Poisson:1
NegativeBinomial:2 Geometric:1 DiscreteWeibull:2 DiscreteUniform:2 HyperGeometric:3 Categorical:1
Dirichlet:1 Multinomial:2 MvNormal:2 ZeroInflatedPoisson:2 HurdleGamma:3"""


class RandomGraph:
    """A graph that one `seed` determines. `batches` holds the values of each input."""

    def __init__(self, seed):
        self.rng, self.batches, self.names = np.random.default_rng(seed), {}, []
        self.output = None
        while self.output is None:
            self.batches, self.names = {}, []
            # PyTensor rejects most combinations of a function with random dtypes and shapes.
            with suppress(Exception):
                self.output = pt.as_tensor(self.build_node(self.rng.integers(1, 4)))

    def choose(self, options):
        options = options.split() if isinstance(options, str) else options
        return options[self.rng.integers(len(options))]

    def build_input(self, dtype=None, shape=None, *, is_positive=False):
        rng, dtype = self.rng, dtype or self.choose(DTYPES)
        shape = self.choose(SHAPES) if shape is None else shape
        size = (self.choose([1, POINT_COUNT, POINT_COUNT]), *shape)
        values = rng.exponential(size=size) if is_positive else rng.normal(0, 2, size)
        if np.dtype(dtype).kind == "f" and rng.random() < 0.25:
            values = np.where(rng.random(size) < 0.3, rng.choice(EXTREMES, size), values)
        if dtype == "complex128":
            values = values + 1j * rng.normal(size=size)
        values = {"bool": values > 0, "uint8": np.abs(values)}.get(dtype, values)
        symbol = pt.tensor(dtype=dtype, shape=[1 if length == 1 else None for length in shape])
        with np.errstate(over="ignore"):
            self.batches[symbol] = np.asarray(values).astype(dtype)
        return symbol

    def build_node(self, depth):
        if not depth:
            return self.build_input()
        kind = self.choose("unary unary binary binary binary axis structure structure logp")
        x = self.build_node(depth - 1)
        if kind == "logp":
            name, count = self.choose(DISTRIBUTIONS).split(":")
            shapes = [self.choose([(), (3,), (3, 3)]) for _ in range(int(count))]
            parameters = [self.build_input("float64", shape, is_positive=True) for shape in shapes]
            self.names.append(name)
            family = getattr(pm, name)
            extra = {"sigma": parameters.pop()} if "StudentT" in name else {}
            return pm.logp(family.dist(*parameters, **extra), x)
        if kind == "structure":
            return self.build_structure(x, depth)
        name = self.choose({"unary": UNARY, "binary": BINARY, "axis": ALONG_AXIS}[kind])
        self.names.append(name)
        if kind == "axis":
            return getattr(pt, name)(x, axis=self.choose([None, 0, -1, 1]))
        other = [self.choose([x, self.build_node(depth - 1)])] if kind == "binary" else []
        return getattr(pt, name)(x, *other)

    def build_structure(self, x, depth):
        y, index = self.build_node(depth - 1), self.build_input("int64", self.choose([(), (3,)]))
        index, mask = index % 3 - 1, self.build_input("bool", (3,))
        key = self.choose([index, mask, (..., index), (index, index), np.s_[1:], np.s_[::-1], -1])
        builders = {
            "index": lambda: x[key],
            "set": lambda: x[key].set(y),
            "increment": lambda: x[key].inc(y),
            "slice": lambda: x[:index],
            "switch": lambda: pt.switch(self.build_input(), x, y),
            "clip": lambda: pt.clip(x, y, self.build_input()),
            "cast": lambda: (x > 0).astype(self.choose(DTYPES)),
            "concatenate": lambda: pt.concatenate([x, y], axis=self.choose([0, -1])),
            "stack": lambda: pt.stack([x, y]),
            "split": lambda: pt.split(x, [1, 2], axis=self.choose([0, -1]))[1],
            "reshape": lambda: x.reshape(self.choose([(-1,), (3, -1), (-1, 1)])),
            "broadcast": lambda: pt.broadcast_to(x, (2, 3, 3)),
            "repeat": lambda: pt.repeat(x, 2, axis=0),
            "roll": lambda: pt.roll(x, 1),
            "softmax": lambda: pt.special.softmax(x, axis=-1),
            "searchsorted": lambda: pt.searchsorted(pt.sort(x), y),
            "ifelse": lambda: ifelse(mask[0], x, -x),
            "sum of three": lambda: pt.add(x, y, x > y),
            "product of three": lambda: pt.mul(x, y, x > y),
            "cholesky": lambda: pt.linalg.cholesky(x @ x.mT + pt.eye(3)),
            # The rule multiplies by the inverse, so an infinite input spreads NaN further.
            "solve_triangular": lambda: pt.linalg.solve_triangular(
                pt.tanh(pt.nan_to_num(x)),
                pt.tanh(pt.nan_to_num(y)),
                lower=self.choose([True, False]),
                b_ndim=min(y.ndim, self.choose([1, 2])),
            ),
        }
        self.names.append(name := self.choose(list(builders)))
        return builders[name]()


def compare_with_pytensor(seed, *, loops=False):
    """Assert that the batch interpreter agrees with PyTensor. Return what became of the graph."""
    graph = RandomGraph(seed)
    inputs, batches = list(graph.batches), list(graph.batches.values())
    varying = [symbol for symbol, batch in graph.batches.items() if len(batch) > 1]
    try:
        # A nested graph would be compiled to C, which takes seconds.
        [inlined] = lower_graphs([graph.output], expand_all=True)
        function = pytensor.function(inputs, inlined, REFERENCE_MODE, on_unused_input="ignore")
        with np.errstate(all="ignore"):
            expected = [function(*(x[i % len(x)] for x in batches)) for i in range(POINT_COUNT)]
    except Exception:
        return "rejected by PyTensor"
    analysis = ShapeAnalysis.from_graphs([inlined], varying)
    if analysis.resizing:
        return "left to PyTensor"
    description = f"seed {seed}: {graph.names} of {[(x.dtype.name, x.shape) for x in batches]}"
    assert len({np.shape(x) for x in expected}) == 1 or analysis.unknown, description
    try:
        [actual] = Program(inputs, [graph.output], varying=varying, loops=loops)(*batches)
    except Exception as error:
        raise AssertionError(f"{description}: {error!r}") from error
    actual, expected = np.broadcast_to(actual, np.shape(expected)), np.array(expected)
    assert actual.dtype == inlined.dtype, description
    is_single = any(x.dtype.itemsize < 8 for x in batches) or actual.dtype == "float32"
    tolerance = 2e-3 if is_single else 1e-8
    np.testing.assert_allclose(actual * 1, expected * 1, tolerance, tolerance, err_msg=description)
    return "equal"


def count_outcomes(seeds, *, loops=False):
    """Compare many graphs, and print each that differs."""
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[compare_with_pytensor(seed, loops=loops)] += 1
        except AssertionError as error:
            outcomes["different"] += 1
            print(" ".join(str(error).split())[:600], flush=True)
    return outcomes
