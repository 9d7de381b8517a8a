"""The demo's task for a judge that names the better of two responses, as [[A]] or [[B]]."""

from pathlib import Path

base = "tiny"
out_dir = "runs/tiny_pairwise"
prompts = str(Path(__file__).with_suffix(".json"))
reward = "pair"

sft_steps = 300  # the starting model knows only <answer> tags
sft_labels = True
sft_lr = 1e-3
max_steps = 20
