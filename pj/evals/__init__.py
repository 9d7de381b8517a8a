"""Data -> probes (benchmark.py) -> a judge's judgments -> metrics with intervals (results.py) -> report.py.

Each module that results.SCORERS names defines a benchmark's probes and metrics. audit.py uses bias.py's metrics.
"""
