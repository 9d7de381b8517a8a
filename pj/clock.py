"""Where a step's time goes. The loop names each phase as it ends."""

import time
from collections import defaultdict
from itertools import pairwise
from statistics import fmean

import torch

from pj import ranks

SAMPLING = ("prepare", "vision", "generate", "reward", "idle")
LEARNING = ("pack", "old", "reference", "update", "sync")

_laps: list[tuple[str, float]] = []  # each phase, and when it ended


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # or a phase's kernels would count for the next
    return time.monotonic()


def start() -> None:
    _laps[:] = [("", now())]


def lap(phase: str) -> None:
    _laps.append((phase, now()))


def report() -> dict[str, float]:
    """Metrics on the time since `start`, as means over the ranks, which must all call this."""
    mine: dict[str, float] = defaultdict(float)
    for (_, began), (phase, ended) in pairwise(_laps):
        mine[phase] += ended - began
    everyones = ranks.gather([mine])
    seconds = {phase: fmean(times[phase] for times in everyones) for phase in SAMPLING + LEARNING}
    return {
        "seconds": sum(seconds.values()),
        "sample_seconds": sum(seconds[phase] for phase in SAMPLING),
        **{f"{phase}_seconds": value for phase, value in seconds.items()},
        "idle_share": seconds["idle"] / sum(seconds.values()),
    }
