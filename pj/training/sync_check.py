"""Check that the engine samples from the policy, by comparing their log-probs of its tokens.

vLLM starts with random weights, and only logs a weight that a sync has missed.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pj.config import Config
from pj.fsdp import full_weights
from pj.packing import Batch, Logprobs, pack
from pj.policy import Policy
from pj.rollout import Sampler, cases_at
from pj.runtime import devices, ranks
from pj.runtime.errors import StopAndSave
from pj.samples import Group, Sample
from pj.training.balance import DUMMY_GROUP

PROBE_TOKENS = 32
MAX_ENGINE_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # several times what rounding gives


def engine_gaps(batch: Batch, logprobs: Logprobs, config: Config) -> Tensor:
    """Each token's absolute difference between the engine's log-prob and the policy's, except for stale tokens."""
    if config.importance_cap:  # then the engine reports its log-probs at the sampling temperature
        differences = config.temperature * (logprobs.tempered - batch.engine_logprobs)
    else:
        differences = logprobs.raw - batch.engine_logprobs
    by_sample = zip(differences.detach().abs().split(batch.lengths), batch.samples, strict=True)
    return torch.cat([differences.new_zeros(0), *(gaps[sample.stale_tokens :] for gaps, sample in by_sample)])


def require_small_gap(gap: float, config: Config) -> None:
    limit = MAX_ENGINE_GAP[devices.compute_dtype()]
    if not gap <= limit:  # NaN too
        remedy = "without vllm_args, which may cost too much precision" if config.vllm_args else "with another engine"
        raise StopAndSave(
            f"the engine isn't sampling from the policy: their log-probs differ by {gap:.2g} on average, and rounding "
            f"stays below {limit:g}. The weight sync seems broken, and these samples were not used. "
            f"Go on {remedy}"
        )


@torch.no_grad()
def check_first_tokens(groups: Sequence[Group], policy: Policy, config: Config) -> None:
    """Each rank checks its own engine, on the start of its first sample. Every rank must call this."""
    probe = DUMMY_GROUP
    if groups:
        sample = groups[0].samples[0]
        start = Sample(sample.tokens[:PROBE_TOKENS], sample.logprobs[:PROBE_TOKENS])
        probe = Group(groups[0].prompt, [start])
    batch = pack([probe])
    gap = engine_gaps(batch, policy(batch), config).sum().item() / PROBE_TOKENS  # a short sample weighs less
    for each in ranks.all_gather([gap]):
        require_small_gap(each, config)


def sync_and_check(sampler: Sampler, steps_done: int) -> None:
    """Give the engine the policy's weights for the first time, and check them on a few sampled tokens."""
    config = sampler.config
    sampler.engine.sleep()  # as in every step, so that the check covers waking too
    sampler.engine.sync(full_weights(sampler.policy))

    first = steps_done * config.prompts_per_step  # the next step's cases, whose images must be encoded anyway
    numbers = range(first, first + ranks.world_size() * config.orders)
    groups = sampler.empty_groups(cases_at(sampler.cases, numbers, config), numbers, size=1)[:1]
    brief = replace(config, max_response_tokens=min(PROBE_TOKENS, config.max_response_tokens))
    sampler.decode(replace(sampler, config=brief).jobs(groups))
    sampler.engine.sleep()
    check_first_tokens(groups, sampler.policy, config)

    # This also empties the engine's caches, or a resumed step would round differently from an unbroken one.
    sampler.engine.sync(full_weights(sampler.policy))
