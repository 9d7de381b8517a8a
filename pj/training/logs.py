"""A run's JSON Lines files, each of which has its lines in the order of their steps. Only rank 0 writes them."""

import json
import math
import os
from collections.abc import Iterable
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
    if not ranks.is_main():
        return
    with writing(log), log.open("a+b") as file:
        file.seek(0)
        end = 0
        for line in file:
            with suppress(ValueError):  # a power cut can leave any bytes after the last flush
                if line.endswith(b"\n") and json.loads(line)["step"] <= last_step:
                    end = file.tell()
        file.truncate(end)


def read_lines(log: Path) -> list[Line]:
    """Read a log, without a last line that a kill has cut short."""
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def _as_json(line: Line) -> str:
    """JSON has no NaN, so a value that isn't finite becomes null."""
    not_finite = [key for key, value in line.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(line | dict.fromkeys(not_finite)) + "\n"
