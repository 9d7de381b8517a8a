"""Perception-Judge: train vision-language judges that look at the image."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pj.inference.judge import Judge
    from pj.inference.verdicts import Verdict
    from pj.runtime.errors import UserError

__all__ = ["Judge", "UserError", "Verdict"]

# Set before these libraries are imported, since they read their settings once.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `pj.reward` needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'pj' has no attribute {name!r}")
    return getattr(import_module("pj.inference.judge"), name)
