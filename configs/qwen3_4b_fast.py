"""qwen3_4b.py with less waiting for the longest sample, and slightly off-policy: see docs/training.md."""

base = "qwen3_4b"
out_dir = "runs/qwen3_4b_fast"

carry_over = 64
engine_memory = 0.7  # twice the groups, and the longer ones at that, need a larger KV cache
max_staleness = 4
importance_cap = 2.0
stop_loops = True
