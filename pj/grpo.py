"""The maths of GRPO, as pure tensor functions with the paper's constants. N counts response tokens."""

import torch
from torch import Tensor

CLIP = 0.2  # once the ratio has moved this far from 1 in the advantage's direction, a token has no gradient
DUAL_CLIP = 3.0  # dual-clip PPO: where the advantage is negative, a token's loss is at most DUAL_CLIP * |advantage|
MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite
MAX_KL = 10.0  # per token


def advantages(rewards: Tensor) -> Tensor:
    """[G] rewards of one prompt's samples -> [G] how much better each is than its group."""
    # (rewards - mean) / std. The shift makes equal rewards exactly 0, so that no rounding error is scaled up.
    shifted = rewards - rewards[0]
    return (shifted - shifted.mean()) / (shifted.std() + 1e-6)


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """[N] PPO's clipped loss for each token."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * DUAL_CLIP), loss)


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """[N] the k3 estimate of KL(policy || reference) for each token: exp(d) - d - 1, which is never negative."""
    d = (ref_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (d.expm1() - d).clamp(max=MAX_KL)


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """[N] truncated importance sampling, for a sampler that had older weights or rounds differently. Off by default."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap)
