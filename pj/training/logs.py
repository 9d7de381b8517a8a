"""What a run reports: its JSON Lines files, a line on the terminal for each step, and wandb. Rank 0 does it all."""

import json
import os
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from pj.config import Config
from pj.data.cases import Skipped
from pj.models.prompt import PromptEncoder
from pj.reward import parse_scores
from pj.rollout import Rollout, target_of
from pj.runtime import devices, ranks
from pj.runtime.errors import UserError, excerpt, first_line
from pj.runtime.storage import catch_disk_errors

METRICS, ROLLOUTS, SKIPPED = "metrics.jsonl", "rollouts.jsonl", "skipped.jsonl"
MAX_ENGINE_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # several times what rounding gives


class Logs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.wandb: Any = None
        self.started: tuple[int, float] | None = None  # (step, end time), from which the time left is estimated

    def sizes(self) -> dict[str, int]:
        paths = [self.folder / name for name in (METRICS, ROLLOUTS)]
        return {path.name: path.stat().st_size if path.exists() else 0 for path in paths}

    def truncate(self, sizes: dict[str, int]) -> None:
        for name in (METRICS, ROLLOUTS):
            with catch_disk_errors(self.folder / name), open(self.folder / name, "ab") as log:
                log.truncate(min(log.tell(), sizes.get(name, 0)))

    def add_skipped(self, rows: list[Skipped]) -> None:
        path = self.folder / SKIPPED
        if rows and ranks.is_main():
            listed = set(path.read_text().splitlines()) if path.exists() else set()
            self.append(SKIPPED, [line for line in map(asdict, rows) if json.dumps(line) not in listed])
            ranks.print0(f"{len(rows)} skipped rows are listed in {path}")

    def skipped_rows(self) -> set[str]:
        path = self.folder / SKIPPED
        return {json.loads(line)["where"] for line in path.read_text().splitlines()} if path.exists() else set()

    def add_metrics(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        self.append(METRICS, [{"step": step, **metrics}])
        if self.wandb:
            self.wandb.log({"step": step, **metrics})
        ranks.print0(self._status_line(step, steps, metrics))
        if metrics.get("engine_gap", 0) > MAX_ENGINE_GAP[devices.compute_dtype()]:
            ranks.print0(
                "warning: the engine's log-probs are far from the trainer's, so it isn't sampling from this policy"
            )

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
            self.started = self.started or (step - 1, time.monotonic() - metrics["seconds"])
            seconds_per_step = (time.monotonic() - self.started[1]) / (step - self.started[0])
            parts.append(f"left {timedelta(seconds=round(seconds_per_step * (steps - step)))}")
        if "val/reward" in metrics:
            parts.append(f"val reward {metrics['val/reward']:.3f}, accuracy {metrics['val/accuracy']:.3f}")
        return " | ".join(parts)


@devices.timed("reward")
def describe_rollouts(
    step: int, rollout: Rollout, encoder: PromptEncoder, config: Config
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """All ranks' samples as lines of rollouts.jsonl, in the step's order, and their metrics."""
    samples = [(group, sample) for group in rollout.groups for sample in group.samples]
    mine: list[dict[str, Any]] = [
        {
            "step": step,
            "first_step": group.first_step,
            "update": group.index // config.prompts_per_update,
            "group": group.index,
            "id": group.case.id,
            "text": sample.text,
            "token_ids": sample.tokens,
            "target": target_of(group.case, config.reward),
            "reward": sample.reward,
            "advantage": sample.advantage,
        }
        for group, sample in samples
    ]
    lines = sorted(ranks.all_gather(mine), key=lambda line: line["group"])
    is_parsed = [parse_scores(sample.text, group.case.size) is not None for group, sample in samples]
    stale_tokens = sum(ranks.all_gather([sample.stale_tokens for _, sample in samples]))
    metrics = {
        "reward": fmean(line["reward"] for line in lines),
        "parsed": fmean(ranks.all_gather(is_parsed)),
        "truncated": fmean(not encoder.stopped(line["token_ids"]) for line in lines),
        "response_tokens": fmean(len(line["token_ids"]) for line in lines),
        "mixed_groups": len({line["group"] for line in lines if line["advantage"]}) / config.prompts_per_step,
        "decode_passes": max(ranks.all_gather([rollout.decode_passes])),
        "stale_share": stale_tokens / sum(len(line["token_ids"]) for line in lines),
    }
    if not any(line["reward"] for line in lines):
        ranks.print0(
            f"warning: every reward in step {step} is 0, so there is no learning signal. "
            f"{_why_no_reward(metrics, config)} One completion: {excerpt(lines[0]['text'])!r}"
        )
    return lines, metrics


def _why_no_reward(metrics: dict[str, float], config: Config) -> str:
    if metrics["parsed"] > 0.5 or callable(config.reward):
        return "The verdicts are wrong or tied, or the reward doesn't fit the targets."
    if (truncated := metrics["truncated"]) > 0.5:
        return f"{truncated:.0%} of the samples were cut off: raise max_response_tokens, or set warmup_steps."
    return "Most samples lack the format (</think>, then an <answer> per response): set warmup_steps to run SFT first."
