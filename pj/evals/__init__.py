"""Data -> probes (benchmark.py) -> a judge's judgments -> metrics with intervals (results.py) -> report.py.

perception.py, mllm_judge.py and bias.py each define a benchmark's probes and metrics. audit.py uses bias.py's metrics.
"""
