"""The demo's task for a judge that rates one response from 1 to 5, at once."""

from pathlib import Path

from pj import demo

base = "tiny"
train_data = demo.RATED
val_data = demo.RATED
out_dir = "runs/tiny_rating"
prompts = str(Path(__file__).with_suffix(".json"))
reward = "rating"

sft_steps = 300  # the starting model knows only <answer> tags
sft_labels = True
sft_lr = 1e-3
max_steps = 20
