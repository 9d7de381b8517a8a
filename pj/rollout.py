"""Have the engine answer cases, and reward what it wrote: for a training step, or for validation."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from pj import clock, ranks
from pj.cases import Case
from pj.config import Config
from pj.engines import Engine
from pj.errors import UnusableRow, UserError
from pj.packing import Group
from pj.prompt import Codec, Prompt
from pj.reward import best_wins, pair_reward, parse_scores, ranking_reward
from pj.sampling import Sampling
from pj.watchdog import interruptible

VALIDATION_BATCH = 256  # prompts whose pixels a rank holds at once


def prepare(codec: Codec, cases: Sequence[Case]) -> list[Prompt]:
    try:
        return [codec.prompt(case) for case in cases]
    except UnusableRow as reason:
        raise UserError(f"{reason}, though it was usable when the run began. Restore it and resume") from None


def sample_groups(
    engine: Engine,
    codec: Codec,
    cases: Sequence[Case],
    prompts: Sequence[Prompt],
    seeds: Sequence[list[int]],
    sampling: Sampling,
    config: Config,
) -> list[Group]:
    """A group per case, with a rewarded sample per seed. Every rank must call this, with or without cases."""
    with interruptible():
        groups = list(map(Group, prompts, engine.generate(prompts, seeds, sampling)))
        clock.lap("generate")
        for case, group in zip(cases, groups, strict=True):
            for sample in group.samples:
                sample.text = codec.decode(sample.tokens)
                sample.reward = _reward(sample.text, case, config)
        clock.lap("reward")
    clock.lap("idle")  # leaving that block waits for the rank with the longest sample
    return groups


def target_of(case: Case, config: Config) -> str:
    if callable(config.reward) and case.ground_truth is not None:
        return case.ground_truth
    assert case.ranking is not None
    return case.ranking[0] if config.reward == "pair" else case.ranking


def _reward(text: str, case: Case, config: Config) -> float:
    target = target_of(case, config)
    if not callable(config.reward):
        return {"ranking": ranking_reward, "pair": pair_reward}[config.reward](text, target)
    try:
        reward = float(config.reward(text, target))
        if not math.isfinite(reward):
            raise ValueError(f"it returned {reward}")
    except Exception as error:
        raise UserError(
            f"the reward function failed on {case.where}: {error!r}. It must return a finite number for any text. "
            f"The target was {target!r} and the completion {_excerpt(text)!r}"
        ) from None
    return reward


def describe(
    step: int, slots: Sequence[int], cases: Sequence[Case], groups: Sequence[Group], codec: Codec, config: Config
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """All ranks' samples as lines of rollouts.jsonl, in the step's order, and figures about them."""
    mine: list[dict[str, Any]] = [
        {
            "step": step,
            "update": slot // config.prompts_per_update,
            "group": slot,
            "id": cases[slot].id,
            "text": sample.text,
            "token_ids": sample.tokens,
            "target": target_of(cases[slot], config),
            "reward": sample.reward,
            "advantage": sample.advantage,
        }
        for slot, group in zip(slots, groups, strict=True)
        for sample in group.samples
    ]
    lines = sorted(ranks.gather(mine), key=lambda line: line["group"])
    figures = {
        "reward": fmean(line["reward"] for line in lines),
        "parsed": fmean(parse_scores(line["text"], cases[line["group"]].size) is not None for line in lines),
        "truncated": fmean(not codec.stopped(line["token_ids"]) for line in lines),
        "response_tokens": fmean(len(line["token_ids"]) for line in lines),
        "mixed_groups": len({line["group"] for line in lines if line["advantage"]}) / len(cases),
    }
    if not any(line["reward"] for line in lines):
        ranks.say(
            f"warning: every reward in step {step} is 0, so it teaches nothing. {_why_no_reward(figures, config)} "
            f"One completion: {_excerpt(lines[0]['text'])!r}"
        )
    return lines, figures


def _why_no_reward(figures: dict[str, float], config: Config) -> str:
    if figures["parsed"] > 0.5 or callable(config.reward):
        return "The verdicts are wrong or tied, or the reward doesn't fit the targets."
    if figures["truncated"] > 0.5:
        return (
            f"{figures['truncated']:.0%} of the samples were cut off: raise max_response_tokens, or set warmup_steps."
        )
    return "Most samples lack the format (</think>, then an <answer> per response): set warmup_steps to teach it."


def _excerpt(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"


def validate(
    engine: Engine, codec: Codec, cases: Sequence[Case], config: Config, encode_images: Callable[[list[Prompt]], None]
) -> dict[str, float]:
    """Greedy verdicts on the validation cases."""
    results, greedy = [], Sampling(config.max_response_tokens)
    for start in range(0, len(cases), size := VALIDATION_BATCH * ranks.world_size()):
        mine = ranks.my_share(cases[start : start + size])
        encode_images(prompts := prepare(codec, mine))
        groups = sample_groups(engine, codec, mine, prompts, [[0]] * len(mine), greedy, config)
        for case, group in zip(mine, groups, strict=True):
            [sample] = group.samples
            scores = parse_scores(sample.text, case.size)
            results.append((sample.reward, best_wins(scores, case.ranking), scores is not None, len(sample.tokens)))
    columns = zip(*ranks.gather(results), strict=True)
    names = ("val/reward", "val/accuracy", "val/parsed", "val/response_tokens")
    return {name: fmean(column) for name, column in zip(names, columns, strict=True)} if cases else {}
