"""The maths of GRPO, as pure functions with the paper's constants.

A config can replace `advantages`, `policy_loss` and `lr_schedule`, or wrap them with other constants: configs/dapo.py.
G counts the samples of a group, L the tokens of a sample, and N the tokens of all samples in a micro-batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:  # so that reading a config doesn't wait for torch
    from torch import Tensor

    from pj.packing import Batch

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite
MAX_KL = 10.0  # per token


def advantages(rewards: Tensor, divide_by_std: bool = True) -> Tensor:
    """[G] rewards -> [G] how much better each sample is than its group: (rewards - mean) / unbiased std."""
    shifted = rewards - rewards[0]  # makes equal rewards exactly 0, so that no rounding error is scaled up
    return (shifted - shifted.mean()) / (shifted.std() + 1e-6 if divide_by_std else 1)


class Objective(Protocol):
    """The keys of the Config that the loss reads."""

    kl_coef: float  # 0.01
    loss_mean: Literal["tokens", "samples", "constant"]  # "tokens"
    importance_cap: float | None  # None
    max_response_tokens: int

    @property
    def policy_loss(self) -> Callable[..., Tensor]: ...  # the function below, unless the config has its own


class Size(NamedTuple):
    """Of a whole minibatch, divided by the number of ranks."""

    samples: float
    tokens: float


class Loss(NamedTuple):
    total: Tensor
    kl: Tensor  # this and the rest are for the logs
    policy_losses: Tensor  # [N]
    logprobs_by_sample: Sequence[Tensor]


def loss(
    logprobs: Tensor, old_logprobs: Tensor, ref_logprobs: Tensor, batch: Batch, size: Size, config: Objective
) -> Loss:
    """Compute a micro-batch's part of its minibatch's loss, from [N] log-probs under each of three policies.

    loss = mean over tokens of [ policy_loss(policy, old, advantage) + kl_coef * kl_penalty(policy, reference) ]
    """
    by_sample = logprobs.split(batch.lengths)
    policy_losses = logprobs.new_zeros(len(logprobs))
    for sample, span, own_logprobs in zip(batch.samples, batch.spans, by_sample, strict=True):
        policy_losses[span] = config.policy_loss(own_logprobs, old_logprobs[span], sample.advantage)
    if config.importance_cap:  # not in the paper. It corrects for a sampler with older weights or other rounding
        weights = (old_logprobs - batch.engine_logprobs).exp().clamp(max=config.importance_cap)
        policy_losses = weights * policy_losses

    kl = mean(kl_penalty(logprobs, ref_logprobs), batch.lengths, size, config)
    total = mean(policy_losses, batch.lengths, size, config) + config.kl_coef * kl
    return Loss(total, kl, policy_losses, by_sample)


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantage: float,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
) -> Tensor:
    """[L] PPO's loss for each token: -advantage * ratio, with the ratio clipped. A clipped token has no gradient."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    if advantage >= 0:
        return -advantage * ratio.clamp(max=1 + clip_high)
    return -advantage * ratio.clamp(1 - clip_low, dual_clip)  # dual-clip PPO bounds this side from above too


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """[N] the k3 estimate of KL(policy || reference) for each token: exp(d) - d - 1, which is never negative."""
    d = (ref_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (d.expm1() - d).clamp(max=MAX_KL)


def mean(losses: Tensor, lengths: list[int], size: Size, config: Objective) -> Tensor:
    """[N] losses, of samples of these lengths -> their part in the mean over the whole minibatch."""
    if config.loss_mean == "tokens":  # the paper's: every token counts the same
        return losses.sum() / size.tokens
    if config.loss_mean == "constant":  # the divisor doesn't depend on what was sampled
        return losses.sum() / (size.samples * config.max_response_tokens)
    if not lengths:  # a batch with no samples must still go through the backward pass
        return losses.sum()
    # "samples": every sample counts the same, so a long one's tokens count less.
    return sum(own.mean() for own in losses.split(lengths)) / size.samples  # type: ignore[return-value]


def lr_schedule(step: int, steps: int) -> float:
    """The factor on `lr`, for steps 1 to `steps`."""
    return 1.0
