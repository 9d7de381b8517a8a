"""GSPO (Zheng et al., 2025, arXiv 2507.18071) on the demo. For a real model, add --base=qwen3_4b."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

base = "tiny"
out_dir = "runs/gspo"

loss_mean = "samples"
kl_coef = 0


def policy_loss(logprobs: "Tensor", old_logprobs: "Tensor", advantage: float) -> "Tensor":
    ratio = (logprobs - old_logprobs).mean().exp()  # equation 7: one for the whole sample
    clipped = ratio.clamp(1 - 3e-4, 1 + 4e-4)  # section 5.1
    loss = -(ratio * advantage).minimum(clipped * advantage)  # equation 5
    return loss.expand_as(logprobs)
