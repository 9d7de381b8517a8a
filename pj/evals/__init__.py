"""Data -> probes -> a judge's judgments of them -> figures with intervals -> a report.

benchmark      its probes            its figures
perception     perception.py         perception.py
mllm-judge     mllm_judge_data.py    mllm_judge.py
judgebias      judgebias.py          bias.py
audit          audit.py              bias.py

choice.py picks the benchmarks, and benchmark.py puts one to a judge. results.py scores and compares the judgments,
with bootstrap.py's intervals, and summary.py and report.py show them.
"""
