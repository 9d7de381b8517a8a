"""The maths of GRPO, as pure functions with the paper's constants.

A config can replace `advantages`, `policy_loss` and `lr_schedule`, or wrap them with other constants: configs/dapo.py.
G counts the samples of a group, T the tokens of a sample, and N the response tokens of a micro-batch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # so that reading a config doesn't wait for torch
    from torch import Tensor

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite
MAX_KL = 10.0  # per token


def advantages(rewards: Tensor, divide_by_std: bool = True) -> Tensor:
    """[G] rewards -> [G] how much better each sample is than its group: (rewards - mean) / std."""
    shifted = rewards - rewards[0]  # makes equal rewards exactly 0, so that no rounding error is scaled up
    return (shifted - shifted.mean()) / (shifted.std() + 1e-6 if divide_by_std else 1)


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantage: float,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
) -> Tensor:
    """[T] PPO's loss, max(-A * ratio, -A * clip(ratio)), for each token. A clipped token has no gradient."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    if advantage >= 0:
        return -advantage * ratio.clamp(max=1 + clip_high)
    return -advantage * ratio.clamp(1 - clip_low, dual_clip)  # dual-clip PPO bounds this side from above too


def lr_schedule(step: int, steps: int) -> float:
    """The factor on `lr`, for steps 1 to `steps`."""
    return 1.0


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """[N] the k3 estimate of KL(policy || reference) for each token: exp(d) - d - 1, which is never negative."""
    d = (ref_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (d.expm1() - d).clamp(max=MAX_KL)


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """[N] truncated importance sampling, for a sampler that had older weights or rounds differently. Off by default."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap)


def mean_loss(kind: str, samples: float, tokens: float, max_tokens: int, losses: Tensor, lengths: list[int]) -> Tensor:
    """[N] losses, of samples of these lengths -> their part in the mean over a minibatch's `samples` or `tokens`."""
    if kind == "tokens":  # the paper's: every token counts the same
        return losses.sum() / tokens
    if kind == "samples":  # every sample counts the same, so a long one's tokens count less
        return sum((sample.mean() for sample in losses.split(lengths)), start=losses[:0].sum()) / samples
    return losses.sum() / (samples * max_tokens)  # "constant": the divisor doesn't depend on what was sampled
