"""The paper's method in small: GRPO alone improves a judge on kinds of photo that it never saw. See docs/results.md."""

model = "runs/labelled/warmup"  # labelled.py's judge after SFT. Any judge will do, and keeps its own messages
train_data = "data/new-photos"
val_data = "data/new-photos"
out_dir = "runs/labelled_grpo"
benchmarks = ["preference"]
max_pixels = 512 * 512
lora_rank = 16

epochs = 2
eval_every = 36
prompts_per_step = 8
prompts_per_update = 4
top_p = 1.0  # with less, the right score is never sampled where the judge is sure of the wrong one
max_prompt_tokens = 640
max_response_tokens = 112
micro_batch_tokens = 1024
activation_checkpointing = False

lr = 2e-4
kl_coef = 0.0
