"""A run's JSON Lines files, each of which has its lines in the order of their steps. Only rank 0 writes them."""

import json
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pj.runtime import ranks
from pj.runtime.storage import atomic_write, writing

Line = dict[str, Any]

METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts.jsonl"
SKIPPED = "skipped.jsonl"
VERDICTS = "val_verdicts.jsonl"
SFT_METRICS = "sft_metrics.jsonl"
GRPO_LOGS = (METRICS, ROLLOUTS, VERDICTS)


def append(log: Path, lines: Iterable[Line]) -> None:
    if ranks.is_main():
        with writing(log), log.open("a") as file:
            file.writelines(map(_as_json, lines))
            file.flush()
            os.fsync(file.fileno())  # a log must never end before a checkpoint that was saved after it


def rewrite(log: Path, lines: Iterable[Line]) -> None:
    if ranks.is_main():
        with atomic_write(log) as file:
            file.writelines(map(_as_json, lines))


def is_validated(metrics: Line) -> bool:
    return "val/reward" in metrics


def truncate(log: Path, last_step: int) -> None:
    """Cut off the lines of later steps, and any half-written line. Those steps will be done, and logged, again."""
    if ranks.is_main():
        with writing(log), log.open("ab") as file:
            file.truncate(next((end for end, line in _backwards(log) if line["step"] <= last_step), 0))


def read_lines(log: Path) -> list[Line]:
    """Read a log, without a last line that a kill has cut short."""
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def _backwards(log: Path) -> Iterator[tuple[int, Line]]:
    """Yield a log's whole lines from the last, each with the offset of its end. It may have gigabytes."""
    if not log.stat().st_size:
        return
    with log.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError):  # a power cut can leave any bytes after the last flush
                yield end, json.loads(content[start:end])
            end = start


def _as_json(line: Line) -> str:
    """JSON has no NaN, so a value that isn't finite becomes null."""
    not_finite = [key for key, value in line.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(line | dict.fromkeys(not_finite)) + "\n"
