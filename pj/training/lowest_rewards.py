"""The training cases that keep getting the lowest reward. Wrong labels gather among them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from pj import migrate
from pj.case import Case

LISTED = 12


@dataclass
class Tally:
    case: Case  # as it was last shown
    line: dict[str, Any] = field(default_factory=dict)  # of that group's last sample
    groups: int = 0
    reward: float = 0.0  # this and the next are summed over the groups
    shortfall: float = 0.0  # below the step's mean, so that the early steps don't count against a case


class LowestRewards:
    """Follows rollouts.jsonl, and reads each of its lines once."""

    def __init__(self, rollouts: Path) -> None:
        self.rollouts = rollouts
        self.bytes_read = 0
        self.tallies: dict[str, Tally] = {}  # by the row's place in its file

    def hardest(self, cases_of: Callable[[Sequence[int]], list[Case]]) -> list[Tally]:
        """`cases_of` finds the cases of groups by their numbers. One bad group counts for less than several."""
        with self.rollouts.open("rb") as file:
            file.seek(self.bytes_read)
            numbered = migrate.numbered_rollouts(map(json.loads, file))
            for _, lines in groupby(numbered, lambda line: line["step"]):
                self._add_step(list(lines), cases_of)
            self.bytes_read = file.tell()
        below = (tally for tally in self.tallies.values() if tally.shortfall > 1e-9)
        return nlargest(LISTED, below, key=lambda tally: tally.shortfall / (tally.groups + 1))

    def _add_step(self, lines: list[dict[str, Any]], cases_of: Callable[[Sequence[int]], list[Case]]) -> None:
        step_reward = fmean(line["reward"] for line in lines)
        groups = {number: list(group) for number, group in groupby(lines, lambda line: line["number"])}
        for case, group in zip(cases_of(list(groups)), groups.values(), strict=True):
            reward = fmean(line["reward"] for line in group)
            tally = self.tallies.setdefault(case.where, Tally(case))
            tally.case = case
            tally.line = {key: group[-1][key] for key in ("step", "text", "target")}
            tally.groups += 1
            tally.reward += reward
            tally.shortfall += step_reward - reward
