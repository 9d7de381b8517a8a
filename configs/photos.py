"""A pretrained judge on your own photos, on two CPU cores. data/labelled.py makes the data: see docs/results.md."""

from pathlib import Path

model = "HuggingFaceTB/SmolVLM-256M-Instruct"
train_data = "data/photos"
val_data = "data/photos"
out_dir = "runs/photos"
prompts = str(Path(__file__).with_suffix(".txt"))  # the default is a third of the prompt, and no help to this model
max_pixels = 512 * 512  # one tile of 64 tokens per image, in place of 17
lora_rank = 16  # which also freezes the tower, so that each photo is encoded once

warmup_steps = 30  # without SFT, the model never produces the verdict format
warmup_own_answers = True
warmup_batch_size = 4
warmup_lr = 1e-3

epochs = 10
max_steps = 50
eval_every = 10
prompts_per_step = 4
prompts_per_update = 4
group_size = 8
top_p = 1.0
max_prompt_tokens = 640
max_response_tokens = 64
micro_batch_tokens = 2048
activation_checkpointing = False

lr = 5e-4
kl_coef = 0.0
