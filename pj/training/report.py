"""A run's report.html: its curves, a few of the latest groups and the hardest cases, from the logs after each step."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from math import isfinite
from pathlib import Path
from statistics import fmean, pstdev
from typing import NamedTuple

from pj import migrate
from pj.data.images import ImageSource
from pj.data.pages import data_uri, write_page
from pj.reward import LETTERS
from pj.rollout import cases_at
from pj.runtime.errors import UnusableRow
from pj.training.inputs import Inputs
from pj.training.logs import METRICS, ROLLOUTS, SFT_METRICS, Line, backwards, read_lines
from pj.training.lowest_rewards import LowestRewards

PANELS = {  # title: the metrics that it shows
    "Loss of the SFT stage": r"sft/loss",
    "Reward": r"reward|val/reward|sampled_reward",
    "Accuracy": r"accuracy|val/accuracy",
    "Correlation with the ratings": r"(val/)?spearman",
    "Mean error": r"(val/)?mean_error",
    "Position bias": r"(val/)?commonest_ranking|val/order_consistency",
    "Parts of the reward": r"(val/)?reward/.*",
    "Reward by source": r"(val/)?source/.*/reward",
    "Accuracy by source": r"(val/)?source/.*/accuracy",
    "Entropy": r"entropy",
    "KL to the reference": r"kl",
    "Clipped tokens": r"clip_fraction",
    "Gradient norm": r"grad_norm",
    "Response length": r"(val/)?response_tokens",
    "Format and signal": r"parsed|truncated|mixed_groups",
    "Skipped groups": r"skipped_groups",
    "Learning rate": r"lr",
    "Engine against trainer": r"engine_gap",
    "Seconds per step": r"seconds|sample_seconds",
    "Waiting, and stale tokens": r"idle_share|stale_share",
}
PICKS: dict[str, Callable[[list[Line]], float]] = {  # a broken reward shows at the extremes
    "the most varied rewards": lambda group: pstdev(line["reward"] for line in group),
    "the highest mean reward": lambda group: fmean(line["reward"] for line in group),
    "the lowest mean reward": lambda group: -fmean(line["reward"] for line in group),
    "the longest sample": lambda group: max(len(line["token_ids"]) for line in group),
}


class Panel(NamedTuple):
    title: str
    curves: dict[str, list[tuple[int, float]]]  # by metric, (step, value)
    low: float
    high: float
    last_step: int


def write_report(folder: Path, inputs: Inputs, lowest_rewards: LowestRewards) -> None:
    config = inputs.data.config
    cases_of = partial(cases_at, inputs.data.train, config=config)
    metrics = read_lines(folder / METRICS)
    sft_losses = [{"step": line["step"], "sft/loss": line["loss"]} for line in read_lines(folder / SFT_METRICS)]
    groups = _last_groups(folder / ROLLOUTS)
    picked = {}
    for reason, measure in PICKS.items():
        if groups:
            picked[reason] = groups.pop(max(groups, key=lambda number: measure(groups[number])))
    shown = cases_of([lines[0]["number"] for lines in picked.values()])
    write_page(
        folder / "report.html",
        "training/report.html",
        name=folder.resolve().name,
        model=config.model,
        step=metrics[-1]["step"] if metrics else 0,
        steps=inputs.data.steps,
        panels=[*_panels(sft_losses), *_panels(metrics)],
        groups=list(zip(picked, shown, picked.values(), strict=True)),
        hardest=lowest_rewards.hardest(cases_of),
        picture=_picture,
        parse_scores=inputs.encoder.verdict_format.parse,
        letters=LETTERS,
    )


def _panels(metrics: list[Line]) -> Iterator[Panel]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for line in metrics:
        for name, value in line.items():
            if value is not None and isfinite(value):
                curves.setdefault(name, []).append((line["step"], value))
    for title, pattern in PANELS.items():
        if own := {name: curves[name] for name in sorted(curves) if re.fullmatch(pattern, name, re.DOTALL)}:
            values = [value for points in own.values() for _, value in points]
            low = min(0, *values)
            high = max(0, *values)
            yield Panel(title, own, low, high if high > low else 1, metrics[-1]["step"])


def _last_groups(rollouts: Path) -> dict[int, list[Line]]:
    """By number."""
    numbered = migrate.numbered_rollouts(line for _, line in backwards(rollouts))
    lines = next((list(lines) for _, lines in groupby(numbered, lambda line: line["step"])), [])
    return {number: list(group) for number, group in groupby(reversed(lines), lambda line: line["number"])}


def _picture(image: ImageSource) -> str | None:
    try:
        return data_uri(image)
    except UnusableRow:  # it has gone since it was trained on, which is no reason to stop the run
        return None
