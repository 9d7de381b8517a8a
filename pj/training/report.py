"""A run's report.html: its curves, a few of the latest groups, and the cases that keep getting the lowest reward."""

import json
import math
import re
from collections.abc import Callable, Iterator
from heapq import nlargest
from itertools import groupby
from statistics import fmean, pstdev
from typing import Any

from pj import migrate
from pj.case import Case
from pj.data.pages import data_uri, render
from pj.ranking import LETTERS
from pj.rollout import cases_at
from pj.runtime import ranks
from pj.runtime.storage import atomic_write
from pj.training.dataset import splits_of
from pj.training.history import History
from pj.training.logs import ROLLOUTS, SFT_METRICS, Line, read_lines

HARDEST = 12  # cases to list. Wrong labels gather among them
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
    "the most varied rewards": lambda lines: pstdev(line["reward"] for line in lines),
    "the highest mean reward": lambda lines: fmean(line["reward"] for line in lines),
    "the lowest mean reward": lambda lines: -fmean(line["reward"] for line in lines),
    "the longest sample": lambda lines: max(len(line["token_ids"]) for line in lines),
}


class Report:
    """Follows rollouts.jsonl, which may have gigabytes, and reads each of its lines once."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.folder = history.folder
        self.data = history.data
        self.bytes_read = 0
        self.last_groups: list[tuple[Case, list[Line]]] = []
        self.tallies: dict[str, dict[str, Any]] = {}  # by the case's place in its file

    def write(self) -> None:
        if not ranks.is_main():
            return
        with (self.folder / ROLLOUTS).open("rb") as file:
            file.seek(self.bytes_read)
            for _, lines in groupby(migrate.numbered_rollouts(map(json.loads, file)), lambda line: line["step"]):
                self._add_step(list(lines))
            self.bytes_read = file.tell()
        groups = self.last_groups.copy()
        picked = []
        for reason, measure in list(PICKS.items())[: len(groups)]:
            values = [measure(lines) for _, lines in groups]
            picked.append((reason, *groups.pop(values.index(max(values)))))
        below = (tally for tally in self.tallies.values() if tally["shortfall"] > 1e-9)
        metrics = list(map(self.history.metrics_at, self.history.lines))
        losses = [{"step": line["step"], "sft/loss": line["loss"]} for line in read_lines(self.folder / SFT_METRICS)]
        page = render(
            "training/report.html",
            name=self.folder.resolve().name,
            model=self.data.config.model,
            train=splits_of(self.data.train),
            validation=splits_of(self.data.validation),
            step=metrics[-1]["step"] if metrics else 0,
            steps=self.data.steps,
            panels=[*_panels(losses), *_panels(metrics)],
            groups=picked,
            hardest=nlargest(HARDEST, below, key=lambda tally: tally["shortfall"] / (tally["groups"] + 1)),
            picture=data_uri,
            parse_scores=self.data.verdict_format.parse,
            letters=LETTERS,
        )
        with atomic_write(self.folder / "report.html") as file:
            file.write(page)

    def _add_step(self, lines: list[Line]) -> None:
        """A group's shortfall is from its step's mean, so that the early steps don't count against a case."""
        by_number = {number: list(group) for number, group in groupby(lines, lambda line: line["number"])}
        cases = cases_at(self.data.train, list(by_number), self.data.config)
        self.last_groups = list(zip(cases, by_number.values(), strict=True))
        step_reward = fmean(line["reward"] for line in lines)
        for case, group in self.last_groups:
            reward = fmean(line["reward"] for line in group)
            tally = self.tallies.setdefault(case.where, {"groups": 0, "reward": 0, "shortfall": 0})
            tally |= {"case": case, "line": group[-1] | {"token_ids": None}, "groups": tally["groups"] + 1}
            tally["reward"] += reward
            tally["shortfall"] += step_reward - reward


def _panels(metrics: list[Line]) -> Iterator[dict[str, Any]]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for line in metrics:
        for name, value in line.items():
            if value is not None and math.isfinite(value):
                curves.setdefault(name, []).append((line["step"], value))
    for title, pattern in PANELS.items():
        if shown := {name: curves[name] for name in sorted(curves) if re.fullmatch(pattern, name, re.DOTALL)}:
            low, *_, high = sorted([0, *(value for points in shown.values() for _, value in points)])
            yield {
                "title": title,
                "curves": shown,
                "low": low,
                "high": high if high > low else 1,
                "last_step": line["step"],
            }
