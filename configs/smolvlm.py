"""A real pretrained model, small enough for a CPU, on right-versus-wrong pairs (see docs/building.md)."""

model = "HuggingFaceTB/SmolVLM-256M-Instruct"
train_data = "data/mathvision"
val_data = "data/mathvision"
out_dir = "runs/smolvlm"
max_pixels = 512 * 512  # one tile of 64 tokens per image, in place of 17
freeze_vision = True

sft_steps = 20  # without SFT, the model never produces the verdict format
sft_batch_size = 4
sft_lr = 1e-4

max_steps = 10
eval_every = 10
prompts_per_step = 4
prompts_per_update = 2
max_prompt_tokens = 640
max_response_tokens = 48
micro_batch_tokens = 2048

reward = "pair"
lr = 5e-6
