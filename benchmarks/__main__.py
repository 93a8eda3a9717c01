"""Run every benchmark, or those named on the command line, and print Markdown tables."""

import sys
from importlib import import_module

BENCHMARK_NAMES = [
    "large_data",
    "sampling",
    "hierarchical",
    "exactness",
    "irregular",
    "loo",
    "loop_compiler",
    "mixing",
    "temperature",
    "borrowing",
    "certificates",
    "scaling",
    "federated_scaling",
    "federated",
    "federated_one_shot",
    "federated_verdicts",
    "federated_effects",
    "error_rates",
    "standard_errors",
    "coverage",
    "sandwich_cost",
    "regression",
]

if __name__ == "__main__":
    names, sys.argv[1:] = sys.argv[1:] or BENCHMARK_NAMES, []
    for name in names:
        print(f"\n## {name}", flush=True)
        import_module(f"benchmarks.{name}").main()
