"""Data -> probes -> a judge's judgments (runner.py) -> metrics with intervals (results.py) -> report.py."""
