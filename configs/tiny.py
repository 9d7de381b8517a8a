"""The demo: a million-parameter judge on coloured shapes. No download, no GPU, a few minutes."""

from pj import demo

prepare = demo.prepare  # makes the data and the starting model on first use
model = demo.MODEL
train_data = f"{demo.DATA}/train.jsonl"
val_data = f"{demo.DATA}/validation.jsonl"
out_dir = "runs/tiny"

epochs = 10
max_steps = 70  # solved by about 40; long past that, the samples can degrade
save_every = 35

engine = "torch"
prompts_per_step = 16
prompts_per_update = 16
max_response_tokens = 48
top_p = 1.0  # with less, a verdict that has become unlikely is never sampled again
activation_checkpointing = False

lr = 1e-4
kl_coef = 0.1  # with less, the thinking degrades
