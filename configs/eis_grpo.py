"""EIS-GRPO (Xu et al., 2025, arXiv 2505.13346) on the demo. For a real model, add --base=qwen3_4b."""

from typing import TYPE_CHECKING

from pj import grpo

if TYPE_CHECKING:
    from torch import Tensor

base = "tiny"
out_dir = "runs/eis_grpo"

orders = 3
prompts_per_step = 15
prompts_per_update = 15


def advantages(rewards: "Tensor", case_rewards: "Tensor") -> "Tensor":
    """A sample is compared with those of its own order, [G], and with those of all the case's orders, [orders, G]."""
    return grpo.advantages(rewards) + (rewards - case_rewards.mean()) / (case_rewards.std() + 1e-6)
