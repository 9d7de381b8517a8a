"""How long a run takes on H100s, by a short model. The rates are assumed, and none has been measured on a GPU.

Decoding is bound by latency and memory bandwidth, and training by arithmetic. A step waits for its longest sample.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from pj.config import Config

FLOPS_PER_SECOND = 0.35 * 989e12  # an assumed share of an H100's peak in bf16
BYTES_PER_SECOND = 0.8 * 3.35e12  # and of its memory's bandwidth
LAYER_SECONDS = 30e-6  # the kernels' fixed latency in a decoding pass, which more GPUs do not shorten
ALL_REDUCE_SECONDS = 20e-6  # through NCCL, twice in each layer where an engine spans GPUs
SYNC_SECONDS = 3.0  # with the engine's sleep and waking
LENGTH_SPREAD = 1.0  # the standard deviation of a sample's log length. A group's samples share half of the variance
MAX_SIMULATED_STEPS = 200

Lengths = NDArray[np.float64]  # [groups, samples]


@dataclass(frozen=True)
class Sizes:
    """The defaults are Qwen3-VL-4B's, on the paper's machine and about its data."""

    parameters: float = 4.4e9
    layers: int = 36
    cache_bytes: int = 147_456  # for each token
    gpus: int = 8
    steps: int = 46
    prompt_tokens: float = 1500
    validation_cases: int = 150
    median_response: int = 2000  # tokens


def draw_lengths(rng: np.random.Generator, groups: int, samples: int, median: int) -> Lengths:
    logs = (rng.normal(size=(groups, 1)) + rng.normal(size=(groups, samples))) * LENGTH_SPREAD / math.sqrt(2)
    return np.ceil(median * np.exp(logs))


def seconds_by_phase(config: Config, sizes: Sizes) -> dict[str, float]:
    """Simulate GRPO's steps on log-normal lengths. SFT, skipped groups, start-up and saving are left out."""
    rng = np.random.default_rng(0)
    simulated = min(sizes.steps, MAX_SIMULATED_STEPS)
    size = config.prompts_per_step

    def draw(groups: int, samples: int) -> Lengths:
        return np.minimum(draw_lengths(rng, groups, samples, sizes.median_response), config.max_response_tokens)

    seconds: dict[str, float] = defaultdict(float)
    lengths = draw(0, config.group_size)  # of the groups in flight, which carry_over keeps from step to step
    written = np.zeros(0)  # the decoding passes that each has had
    waited = np.zeros(0)  # and the steps
    for _ in range(simulated):
        fresh = size + config.carry_over - len(lengths)
        lengths = np.concatenate([lengths, draw(fresh, config.group_size)])
        written = np.pad(written, (0, fresh))
        waited = np.pad(waited, (0, fresh))

        # Decode until a step's groups are complete, and with them any that may wait no longer.
        needed = np.maximum(lengths.max(axis=1) - written, 0)
        is_due = waited >= config.max_staleness
        passes = max(np.sort(needed)[size - 1], needed[is_due].max(initial=0))
        before = np.minimum(lengths, written[:, None])
        after = np.minimum(lengths, written[:, None] + passes)
        seconds["sampling"] += _sampling_seconds(before, after, config.tensor_parallel, sizes)

        trained = np.flatnonzero(needed <= passes)[:size]
        tokens = size * sizes.prompt_tokens + lengths[trained].sum()
        seconds["training"] += _training_seconds(tokens, config, sizes) + SYNC_SECONDS
        lengths = np.delete(lengths, trained, axis=0)
        written = np.delete(written + passes, trained)
        waited = np.delete(waited + 1, trained)
    seconds = {phase: float(total) * sizes.steps / simulated for phase, total in seconds.items()}

    validations = 1 + math.ceil(sizes.steps / config.eval_every)
    drawn = [draw(sizes.validation_cases, 1) for _ in range(min(validations, MAX_SIMULATED_STEPS))]
    each = fmean(_sampling_seconds(0 * verdicts, verdicts, config.tensor_parallel, sizes) for verdicts in drawn)
    return seconds | {"validation": validations * each}


def _sampling_seconds(starts: Lengths, ends: Lengths, tensor_parallel: int, sizes: Sizes) -> float:
    """The slowest engine's time to extend samples from one length to another. The engines take turns at the groups."""
    engines = max(1, sizes.gpus // tensor_parallel)
    pass_seconds = 2 * sizes.parameters / tensor_parallel / BYTES_PER_SECOND + sizes.layers * LAYER_SECONDS
    if tensor_parallel > 1:
        pass_seconds += 2 * sizes.layers * ALL_REDUCE_SECONDS
    slowest = 0.0
    for engine in range(engines):
        before = starts[engine::engines].ravel()
        after = ends[engine::engines].ravel()
        prompts = len(starts[engine::engines])
        prefilled = prompts * sizes.prompt_tokens + before[after > before].sum()
        keys_read = (after - before) @ (sizes.prompt_tokens + (before + after) / 2)
        work = keys_read * sizes.cache_bytes / BYTES_PER_SECOND + 2 * sizes.parameters * prefilled / FLOPS_PER_SECOND
        slowest = max(slowest, (after - before).max(initial=0) * pass_seconds + work / tensor_parallel)
    return slowest


def _training_seconds(tokens: float, config: Config, sizes: Sizes) -> float:
    old_policy = 1 - config.prompts_per_update / config.prompts_per_step
    forward_passes = 3 + config.activation_checkpointing + old_policy + bool(config.kl_coef)  # a backward costs two
    return forward_passes * 2 * sizes.parameters * tokens / (sizes.gpus * FLOPS_PER_SECOND)
