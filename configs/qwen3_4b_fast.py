"""qwen3_4b.py with less waiting for the longest sample, and slightly off-policy: see docs/training.md."""

model = "Qwen/Qwen3-VL-4B-Thinking"
train_data = "sjpark5800/PPJD_3k"
val_data = "sjpark5800/PPJD_3k"
out_dir = "runs/qwen3_4b_fast"
benchmarks = ["mllm-judge"]

engine = "vllm"
prompts_per_step = 64
prompts_per_update = 16
group_size = 5
max_response_tokens = 32768

lr = 7.5e-7
kl_coef = 0.01

carry_over = 64
engine_memory = 0.7  # twice the groups, and the longer ones at that, need a larger KV cache
max_staleness = 4
importance_cap = 2.0
stop_loops = True
eval_every = 10  # a validation waits for its longest verdict, which no carry-over can spare
