"""The 4B recipe's whole run on eight H100s, on paper, validation included. The real pool schedules its groups."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from pj.config import Config
from pj.rollout import RolloutOptions
from pj.training.pool import fresh_numbers, groups_to_train, passes_between_checks
from tools.bench import eight_gpus
from tools.bench.eight_gpus import CACHE_BYTES_PER_TOKEN, GPUS, Assumed

TRAINING_CASES = 3000
VALIDATION_CASES = 150  # assumed: the 5% that our builder holds out
SEEDS = 5


@dataclass
class Flight:
    """A group's true lengths, and how much of each is written."""

    lengths: np.ndarray
    first_step: int
    written: np.ndarray
    stale: int = 0

    @property
    def left(self) -> np.ndarray:
        return self.lengths - self.written


def run(config: Config, assumed: Assumed, seed: int, shares_the_batch: bool = True) -> dict[str, float]:
    """Seconds in all and by part, with the decoding passes, the share of stale tokens and the largest KV cache."""
    options = config.subset(RolloutOptions)
    size = config.prompts_per_step
    totals: dict[str, float] = defaultdict(float)

    def draw(step: int, samples: int, *key: int | str) -> Flight:
        lengths = np.array(eight_gpus.group_lengths(assumed, random.Random(repr((seed, *key))))[:samples])
        return Flight(lengths, step, np.zeros_like(lengths))

    def verdicts(step: int) -> list[Flight]:
        return [draw(step, 1, "validation", step, row) for row in range(VALIDATION_CASES)]

    def decode(batches: list[list[Flight]], passes: list[int]) -> None:
        seconds, cache_tokens = _decode(batches, passes, assumed)
        totals["sampling_seconds"] += seconds
        if config.carry_over:  # otherwise there is no check at which to measure it
            totals["cache_gib"] = max(totals["cache_gib"], cache_tokens * CACHE_BYTES_PER_TOKEN / 2**30)

    carried: dict[int, Flight] = {}
    steps = TRAINING_CASES // size
    for step in range(1, steps + 1):
        validating = verdicts(step) if (step - 1) % config.eval_every == 0 else []
        fresh = fresh_numbers(step, len(carried), 0, 0, TRAINING_CASES, options)
        numbers = [*carried, *fresh]
        flights = [carried.get(number) or draw(step, config.group_size, number) for number in numbers]
        for flight in flights:
            flight.stale = flight.written.sum()
        chosen, checks = _schedule(step, flights, options)
        totals["decode_passes"] += checks[-1]
        if not shares_the_batch:
            decode([validating], [assumed.max_response])
        decode([flights, validating], checks if config.carry_over else [assumed.max_response])
        decode([validating], [assumed.max_response])  # what carry-over has left of it

        trained = [flights[i] for i in (random.Random(step).sample(chosen, size) if config.carry_over else chosen)]
        groups = [(assumed.prompt_tokens, flight.lengths.tolist()) for flight in trained]
        totals["learning_seconds"] += sum(eight_gpus.learning(groups, assumed).values())
        totals["tokens"] += sum(flight.lengths.sum() for flight in trained)
        totals["stale_tokens"] += sum(flight.stale for flight in trained)
        carried = {numbers[i]: flight for i, flight in enumerate(flights) if i not in chosen}
    decode([verdicts(steps + 1)], [assumed.max_response])
    totals["stale_share"] = totals.pop("stale_tokens") / totals["tokens"]
    totals["seconds"] = totals["sampling_seconds"] + totals["learning_seconds"]
    return {name: float(value) for name, value in totals.items()}


def mean_run(config: Config, assumed: Assumed, shares_the_batch: bool = True) -> dict[str, float]:
    runs = [run(config, assumed, seed, shares_the_batch) for seed in range(SEEDS)]
    return {name: float(np.mean([one[name] for one in runs])) for name in runs[0]}


def compare(fast: Config, assumed: Assumed) -> dict[str, dict[str, float]]:
    """No sample loops here, so stop_loops gets no credit."""
    return {
        "validating apart": mean_run(Config(), assumed, shares_the_batch=False),
        "qwen3_4b": mean_run(Config(), assumed),
        "qwen3_4b_fast": mean_run(fast, assumed),
        "qwen3_4b_fast, validating as often": mean_run(replace(fast, eval_every=Config.eval_every), assumed),
        "qwen3_4b, validating as seldom": mean_run(Config(eval_every=fast.eval_every), assumed),
    }


def _schedule(step: int, flights: list[Flight], options: RolloutOptions) -> tuple[list[int], list[int]]:
    """The groups to train on, and the passes after which the ranks check."""
    needed = [int(flight.left.max()) for flight in flights]
    first_steps = dict(enumerate(f.first_step for f in flights))
    checks = [0]
    while True:
        complete = {i for i, passes in enumerate(needed) if passes <= checks[-1]}
        if (chosen := groups_to_train(step, first_steps, complete, options)) is not None:
            return chosen, checks
        checks.append(min(max(needed), checks[-1] + passes_between_checks(checks[-1])))


def _decode(batches: list[list[Flight]], checks: list[int], assumed: Assumed) -> tuple[float, float]:
    """The seconds taken, and the most tokens in one engine's KV cache. At each check, engines wait for the slowest."""
    engines = GPUS // assumed.tensor_parallel
    prompt = assumed.prompt_tokens
    ends = np.array([0, *checks])[:, None]  # [checks + 1, 1]
    seconds = np.zeros((engines, len(checks)))
    cache_tokens = 0.0
    for engine in range(engines):
        flights = [flight for batch in batches for flight in batch[engine::engines] if flight.left.any()]
        if not flights:
            continue
        left, written = (np.concatenate([getattr(f, name) for f in flights]) for name in ("left", "written"))
        new = np.minimum(ends, left)  # [checks + 1, samples]
        keys_read = (new * (prompt + written + new / 2)).sum(1)
        seconds[engine] = np.diff(eight_gpus.decoding_seconds(new.max(1), keys_read, assumed))
        # Tokens from older weights are prefilled again, as is the prompt.
        seconds[engine, 0] += eight_gpus.prefill_seconds(len(flights), written[left > 0].sum(), assumed)
        held = ((written + new) * (ends < left)).sum(1) + prompt * len(flights)
        cache_tokens = max(cache_tokens, held.max())
        for flight in flights:
            flight.written = np.minimum(flight.lengths, flight.written + checks[-1])
    return seconds.max(0).sum(), cache_tokens
