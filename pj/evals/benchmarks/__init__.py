"""A file for each benchmark, named after it, which defines `BENCHMARK`. List a new one in config.BENCHMARKS."""

from importlib import import_module

from pj.evals.benchmark import Benchmark


def benchmark_named(name: str) -> Benchmark:
    """The three reward benchmarks share a file."""
    shared = import_module(f"{__name__}.reward_benchmarks").REWARD_BENCHMARKS
    return shared.get(name) or import_module(f"{__name__}.{name.replace('-', '_')}").BENCHMARK
