"""A step of the 4B recipe on eight H100s, on paper. Only the batches are real: the trainer's own code deals them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from pj.config import Config
from pj.training import balance

GPUS = 8
STEPS = 50
FLOPS_PER_TOKEN = 8.0e9  # one forward pass through Qwen3-VL-4B's layers and head
TOWER_FLOPS = 4.3e12  # for an image of 1,024 tokens
WEIGHT_BYTES = 8.0e9
CACHE_BYTES_PER_TOKEN = 147_456
ALL_REDUCES = 72  # per token, where an engine spans GPUs


@dataclass(frozen=True)
class Assumed:
    mfu: float = 0.35  # of the update; the `passes` row replaces it with what it measured
    peak_flops: float = 989e12
    bytes_per_second: float = 0.6 * 3.35e12  # decoding is bound by memory, and gets this share of its bandwidth
    all_reduce_seconds: float = 10e-6
    sync_seconds: float = 3.0  # with the engine's sleep and waking
    prompt_tokens: int = 1500
    median_response: int = 2000
    sigma: float = 1.0  # of the log of a response's length; half of its variance is the prompt's
    max_response: int = Config.max_response_tokens
    tensor_parallel: int = 1
    tokens_per_decode: float = 1.0  # more with speculative decoding
    balanced: bool = True


def step(assumed: Assumed, rng: random.Random) -> dict[str, float]:
    groups = [(assumed.prompt_tokens, group_lengths(assumed, rng)) for _ in range(Config.prompts_per_step)]
    engines = GPUS // assumed.tensor_parallel
    sampling = [_sampling_seconds(groups[engine::engines], assumed) for engine in range(engines)]
    return {"generate": fmean(sampling), "idle": max(sampling) - fmean(sampling), **learning(groups, assumed)}


def learning(groups: Sequence[balance.Lengths], assumed: Assumed) -> dict[str, float]:
    """Seconds by phase."""
    size = Config.prompts_per_update
    tokens = 0.0
    for update in (groups[first : first + size] for first in range(0, len(groups), size)):
        tokens += balance.duration(_passes(update, assumed.balanced))
    flops = tokens * FLOPS_PER_TOKEN + len(groups) / GPUS * TOWER_FLOPS
    update_seconds = 3 * flops / (assumed.mfu * assumed.peak_flops)
    forward_seconds = update_seconds / 4  # the update runs it twice, and the gradient costs two more
    return {
        "old": forward_seconds * (1 - size / len(groups)),
        "reference": forward_seconds,
        "update": update_seconds,
        "sync": assumed.sync_seconds,
    }


def mean_step(assumed: Assumed) -> dict[str, float]:
    steps = [step(assumed, random.Random(seed)) for seed in range(STEPS)]
    return {phase: fmean(one[phase] for one in steps) for phase in steps[0]}


def speedups(assumed: Assumed) -> dict[str, float]:
    """What each change alone would make of the step's speed."""
    changes = {
        "tensor_parallel = 2": replace(assumed, tensor_parallel=2),
        "tensor_parallel = 4": replace(assumed, tensor_parallel=4),
        "speculative decoding, 2 tokens a pass": replace(assumed, tokens_per_decode=2),
        "max_response_tokens = 8192": replace(assumed, max_response=8192),
        "passes a quarter faster": replace(assumed, mfu=1.25 * assumed.mfu),
        "without balancing": replace(assumed, balanced=False),
    }
    phases = mean_step(assumed)
    total = sum(phases.values())
    sampling = phases["generate"] + phases["idle"]
    results = {name: total / sum(mean_step(changed).values()) for name, changed in changes.items()}
    return results | {"training during the next step's sampling, at best": total / (sampling + phases["sync"])}


def group_lengths(assumed: Assumed, rng: random.Random) -> list[int]:
    spread = assumed.sigma / math.sqrt(2)
    typical = assumed.median_response * rng.lognormvariate(0, spread)
    lengths = (math.ceil(typical * rng.lognormvariate(0, spread)) for _ in range(Config.group_size))
    return [min(length, assumed.max_response) for length in lengths]


def decoding_seconds(passes: Any, keys_read: Any, assumed: Assumed) -> Any:
    """Each pass reads the weights once, and the keys and values of every sample that is still going. Takes arrays."""
    split = assumed.tensor_parallel
    reading = (passes * WEIGHT_BYTES + keys_read * CACHE_BYTES_PER_TOKEN) / split / assumed.bytes_per_second
    all_reducing = passes * ALL_REDUCES * assumed.all_reduce_seconds * (split > 1)
    return (reading + all_reducing) / assumed.tokens_per_decode


def prefill_seconds(prompts: int, other_tokens: int, assumed: Assumed) -> float:
    flops = (prompts * assumed.prompt_tokens + other_tokens) * FLOPS_PER_TOKEN + prompts * TOWER_FLOPS
    return flops / assumed.tensor_parallel / (assumed.mfu * assumed.peak_flops)


def _sampling_seconds(groups: Sequence[balance.Lengths], assumed: Assumed) -> float:
    longest = max(max(lengths) for _, lengths in groups)
    keys_read = sum(n * (prompt + n / 2) for prompt, lengths in groups for n in lengths)
    return decoding_seconds(longest, keys_read, assumed) + prefill_seconds(len(groups), 0, assumed)


def _passes(update: Sequence[balance.Lengths], balanced: bool) -> list[balance.Pass]:
    if balanced:
        return balance.plan(update, Config.micro_batch_tokens, GPUS)
    own = [balance.plan(update[rank::GPUS], Config.micro_batch_tokens, world=1) for rank in range(GPUS)]
    return [[passes[i][0] for passes in own if i < len(passes)] for i in range(max(map(len, own)))]
