"""Perception-Judge: train vision-language judges that look at the image."""

import os

# Set before these libraries are imported, since they read their settings once.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
