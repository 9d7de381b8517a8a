"""A file for each benchmark, named after it, which defines `BENCHMARK`. List a new one in config.BENCHMARKS."""

from importlib import import_module

from pj.evals.benchmark import Benchmark


def benchmark_named(name: str) -> Benchmark:
    return import_module(f"{__name__}.{name.replace('-', '_')}").BENCHMARK
