"""The recipe for what data/labelled.py builds: SFT on the labels, then GRPO in three orders. See docs/building.md."""

from pathlib import Path

model = "HuggingFaceTB/SmolVLM-256M-Instruct"  # small enough for two CPU cores
train_data = "data/photos"
val_data = "data/photos"
out_dir = "runs/labelled"
prompts = str(Path(__file__).with_name("photos.txt"))  # the default is a third of the prompt, and no help to this model
max_pixels = 512 * 512  # one tile of 64 tokens per image, in place of 17
lora_rank = 16  # which also freezes the tower, so that each photo is encoded once

sft_steps = 80
sft_labels = True
sft_batch_size = 4
sft_lr = 3e-4  # at 1e-3 it forgets more names of other things, and at 1.5e-4 it doesn't learn to score

orders = 3
max_steps = 10
prompts_per_step = 6  # two cases
prompts_per_update = 6
group_size = 4
top_p = 1.0
max_prompt_tokens = 640
max_response_tokens = 112
micro_batch_tokens = 2048
activation_checkpointing = False

lr = 5e-5
kl_coef = 0.0
