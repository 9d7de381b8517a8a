"""The reference, old and policy passes over fixed samples of uneven length: ours, and plain padded transformers'."""

import random
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, PreTrainedModel

from pj import grpo
from pj.config import Config
from pj.fsdp import load_policy
from pj.models.layers import flash_attn
from pj.models.weights import StoredWeights
from pj.runtime import devices
from pj.samples import Group, Sample
from pj.training.balance import micro_batches
from tools.bench.measure import peak_bytes, seconds
from tools.bench.workloads import Workload

SPREAD = (0.4, 0.7, 1.0, 1.3, 1.6)  # the samples' lengths, as shares of their mean
REPEATS = 3


def made_up_samples(workload: Workload) -> list[Sample]:
    rng = random.Random(0)
    lengths = [round(share * workload.response_tokens) for share in SPREAD]
    return [Sample(rng.choices(range(256), k=n), [0.0] * n, advantage=(-1) ** i) for i, n in enumerate(lengths)]


def summed_loss(new: Tensor, old: Tensor, reference: Tensor, samples: list[Sample]) -> Tensor:
    lengths = [len(sample.tokens) for sample in samples]
    advantages = [sample.advantage for sample in samples]
    losses = torch.cat([*map(grpo.policy_loss, new.split(lengths), old.split(lengths), advantages)])
    return (losses + Config.kl_coef * grpo.kl_penalty(new, reference)).sum()


def ours(workload: Workload, folder: Path) -> dict[str, Any]:
    """As the recipes run them: fp32 weights under FSDP, activation checkpointing, 16,384 tokens a batch."""
    config = Config(model=str(folder / workload.model))
    samples = made_up_samples(workload)
    groups = [Group(prompt, samples) for prompt in workload.load_prompts(folder)]
    with devices.process_group():
        policy, reference = (load_policy(StoredWeights(config.model), config, trained) for trained in (True, False))
        batches = micro_batches(groups, config.micro_batch_tokens)
        fixed = {}

        @torch.no_grad()
        def without_gradient(*models: nn.Module) -> None:
            fixed.update({batch: [model(batch).tempered for model in models] for batch in batches})

        def with_gradient() -> None:
            policy.zero_grad()
            for batch in batches:
                old, ref_logprobs = fixed[batch]
                summed_loss(policy(batch).tempered, old, ref_logprobs, batch.samples).backward()

        first = seconds(lambda: without_gradient(policy, reference), REPEATS)
        second = seconds(with_gradient, REPEATS)
    mean_logprob = torch.cat([old for old, _ in fixed.values()]).mean().item()
    return {"seconds": first + second, "peak_bytes": peak_bytes(), "mean_logprob": mean_logprob}


def without_flash_attn(workload: Workload, folder: Path) -> dict[str, Any]:
    with patch("pj.models.layers.flash_attn", None):
        return ours(workload, folder)


def plain(workload: Workload, folder: Path) -> dict[str, Any]:
    """A group per batch. It keeps no fp32 copy of its weights, which spares it work that ours does."""
    attention = "flash_attention_2" if flash_attn else "sdpa"
    policy, reference = (
        AutoModelForImageTextToText.from_pretrained(
            folder / workload.model, dtype=devices.compute_dtype(), attn_implementation=attention
        ).to(devices.device())
        for _ in range(2)
    )
    policy.train().gradient_checkpointing_enable({"use_reentrant": False})
    samples = made_up_samples(workload)
    responses = nn.utils.rnn.pad_sequence([torch.tensor(s.tokens) for s in samples], batch_first=True).to(policy.device)
    real = torch.tensor([[i < len(s.tokens) for i in range(responses.shape[1])] for s in samples], device=policy.device)
    batches = [workload.processed(folder, [row] * len(samples)) for row in range(workload.prompts)]
    olds = []
    for inputs in batches:
        # Padding on the right needs no mask under causal attention, and without one SDPA takes its flash kernel.
        del inputs["attention_mask"]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], responses], dim=1)
        inputs["mm_token_type_ids"] = nn.functional.pad(inputs["mm_token_type_ids"], (0, responses.shape[1]))

    def logprobs(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
        logits = model(**inputs, use_cache=False, logits_to_keep=responses.shape[1] + 1).logits[:, :-1]
        return -nn.functional.cross_entropy(logits[real].float(), responses[real], reduction="none")

    def all_passes() -> None:
        policy.zero_grad()
        for inputs in batches:
            with torch.no_grad():
                olds.append(logprobs(policy, inputs))
                ref_logprobs = logprobs(reference, inputs)
            summed_loss(logprobs(policy, inputs), olds[-1], ref_logprobs, samples).backward()

    return {
        "seconds": seconds(all_passes, REPEATS),
        "peak_bytes": peak_bytes(),
        "mean_logprob": torch.cat(olds).mean().item(),
    }
