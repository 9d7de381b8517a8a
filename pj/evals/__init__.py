"""Data -> probes -> judgments (runner.py) -> metrics with intervals (results.py) -> tables.py and report.py."""
