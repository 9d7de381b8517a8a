"""Before the first rollout, check that the engine samples from the policy.

vLLM starts with random weights, and only logs a weight that a sync has missed.
"""

from dataclasses import replace

import torch

from pj.config import Config
from pj.fsdp import full_weights
from pj.rollout import Sampler, cases_at
from pj.runtime import devices, ranks
from pj.training.balance import micro_batches
from pj.training.metrics import UpdateMetrics

PROBE_TOKENS = 16
MAX_ENGINE_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # several times what rounding gives


def max_engine_gap() -> float:
    return MAX_ENGINE_GAP[devices.compute_dtype()]


@torch.no_grad()
def sync_and_check(sampler: Sampler, config: Config, steps_done: int) -> None:
    """Give the engine the policy's weights. Each rank then samples a few tokens, and compares their log-probs."""
    sampler.engine.sleep()  # as in every step, so that a failure to wake shows now too
    sampler.engine.sync(full_weights(sampler.policy))

    first = steps_done * config.prompts_per_step  # the next step's cases, whose images must be encoded anyway
    numbers = range(first, first + ranks.world_size() * config.orders)
    groups = sampler.empty_groups(cases_at(sampler.cases, numbers, sampler.options), numbers, size=1)
    sampling = replace(sampler.sampling, max_tokens=min(PROBE_TOKENS, config.max_response_tokens))
    sampler.decode([replace(job, sampling=sampling) for job in sampler.jobs(groups)])
    metrics = UpdateMetrics(config)
    for batch in micro_batches(groups, config.micro_batch_tokens):
        logprobs = sampler.policy(batch)
        metrics.add_logprobs(batch, logprobs, logprobs)
    metrics.check_engine(max_engine_gap())

    # This empties the engine's caches, or a resumed step would round differently from an unbroken one.
    sampler.engine.sync(full_weights(sampler.policy))
