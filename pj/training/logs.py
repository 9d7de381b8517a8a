"""What a run reports: its JSON Lines files, a line on the terminal for each step, and wandb. Rank 0 does it all."""

import json
import math
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from pj.config import Config
from pj.data.cases import Skipped
from pj.runtime import ranks
from pj.runtime.errors import UserError, first_line
from pj.runtime.storage import catch_disk_errors

METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts.jsonl"
SKIPPED = "skipped.jsonl"
VERDICTS = "val_verdicts.jsonl"
SFT_METRICS = "sft_metrics.jsonl"
GRPO_LOGS = (METRICS, ROLLOUTS, VERDICTS)
SHOWN_OF_VALIDATION = ("reward", "accuracy", "order_consistency", "spearman", "mean_error")


class Logs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.wandb: Any = None
        self.started: tuple[int, float] | None = None  # (step, end time), from which the time left is estimated

    def sizes(self, names: Sequence[str] = GRPO_LOGS) -> dict[str, int]:
        paths = [self.folder / name for name in names]
        return {path.name: path.stat().st_size if path.exists() else 0 for path in paths}

    def truncate(self, name: str, size: int, last_step: int) -> None:
        """Cut a log back to a checkpoint. The steps after it will be done, and logged, again.

        Its size alone won't do, since the log may have been deleted and begun anew.
        """
        if not ranks.is_main():
            return
        with catch_disk_errors(self.folder / name), open(self.folder / name, "ab") as log:
            log.truncate(min(log.tell(), size))
            log.truncate(next((end for end, line in backwards(self.folder / name) if line["step"] <= last_step), 0))

    def add_skipped(self, rows: list[Skipped]) -> None:
        path = self.folder / SKIPPED
        if rows and ranks.is_main():
            listed = set(path.read_text().splitlines()) if path.exists() else set()
            self.append(SKIPPED, [line for line in map(asdict, rows) if json.dumps(line) not in listed])
            ranks.print0(f"{len(rows)} skipped rows are listed in {path}")

    def skipped_rows(self) -> set[str]:
        path = self.folder / SKIPPED
        return {json.loads(line)["where"] for line in path.read_text().splitlines()} if path.exists() else set()

    def metrics_at(self, step: int) -> dict[str, float]:
        """Read back what was logged for a step."""
        line = next((line for line in read_lines(self.folder / METRICS) if line["step"] == step), {})
        return {name: math.nan if value is None else value for name, value in line.items() if name != "step"}

    def add_metrics(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self.append(METRICS, [_as_line(step, metrics)])
        if self.wandb:
            self.wandb.log({"step": step, **metrics})
        ranks.print0(self._status_line(step, steps, metrics))

    def add_sft_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.append(SFT_METRICS, [_as_line(step, metrics)])
        if self.wandb:
            self.wandb.log({f"sft/{name}": value for name, value in {"step": step, **metrics}.items()})

    def start_wandb(self, config: Config, run_id: str) -> None:
        import wandb

        try:
            self.wandb = wandb.init(
                project=config.wandb_project,
                name=self.folder.name,
                id=run_id,
                resume="allow",
                dir=self.folder,
                config=config.to_json(),
            )
        except wandb.Error as error:
            raise UserError(
                f"wandb did not start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline"
            ) from None
        self.wandb.define_metric("*", step_metric="step")  # wandb's own step can't go back on a resume
        self.wandb.define_metric("sft/*", step_metric="sft/step")

    def close(self) -> None:
        if self.wandb:
            self.wandb.finish()

    def append(self, name: str, lines: list[dict[str, Any]]) -> None:
        if ranks.is_main():
            with catch_disk_errors(self.folder / name), open(self.folder / name, "a") as log:
                log.writelines(json.dumps(line) + "\n" for line in lines)
                log.flush()
                os.fsync(log.fileno())  # a checkpoint records the log's size

    def _status_line(self, step: int, steps: int, metrics: dict[str, float]) -> str:
        parts = [f"step {step}/{steps}"]
        if step:
            parts.append(
                "reward {reward:.3f} | loss {loss:+.4f} | kl {kl:.4f} | grad {grad_norm:.2f} | gap {engine_gap:.0e} | "
                "tokens {response_tokens:.0f} | {seconds:.1f}s".format(**metrics)
            )
            if "skipped_groups" in metrics:
                parts.append("skipped {skipped_groups}, reward with them {sampled_reward:.3f}".format(**metrics))
            self.started = self.started or (step - 1, time.monotonic() - metrics["seconds"])
            seconds_per_step = (time.monotonic() - self.started[1]) / (step - self.started[0])
            parts.append(f"left {timedelta(seconds=round(seconds_per_step * (steps - step)))}")
        names = [name for name in SHOWN_OF_VALIDATION if f"val/{name}" in metrics]
        if names:
            parts.append("val " + ", ".join(f"{name.replace('_', ' ')} {metrics[f'val/{name}']:.3f}" for name in names))
        return " | ".join(parts)


def read_lines(log: Path) -> list[dict[str, Any]]:
    """Read a log, without a last line that a kill has cut short."""
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def backwards(log: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a log's whole lines from the last, each with the offset of its end. It may have gigabytes."""
    if not log.stat().st_size:
        return
    with open(log, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            yield end, json.loads(content[start:end])
            end = start


def _as_line(step: int, metrics: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
