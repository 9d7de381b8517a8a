"""The run folder: its settings, logs and checkpoints. Rank 0 does the writing."""

import json
import time
import uuid
from dataclasses import asdict
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pj import checkpoint, ranks
from pj.cases import Skipped
from pj.config import Config
from pj.dataset import Dataset
from pj.errors import UserError, first_line
from pj.storage import read_stored, write_json
from pj.weights import read_judge_file

FORMAT = 1
LOGS = ("metrics.jsonl", "rollouts.jsonl")
MAX_ENGINE_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # several times what rounding gives
# These say how long, how fast or how visibly a run goes. Any other setting would make it a different run.
MAY_CHANGE_ON_RESUME = {
    *("out_dir", "epochs", "max_steps", "save_every", "eval_every", "val_data", "benchmarks", "wandb_project"),
    *("engine", "engine_memory", "micro_batch_tokens", "activation_checkpointing", "prepare"),
}


def is_run_folder(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "metrics.jsonl").exists()


def read_run_config(folder: Path) -> dict[str, Any]:
    return read_stored(folder / "config.json", FORMAT)


class Run:
    def __init__(self, config: Config) -> None:
        """Find the step to go on from. Nothing in the folder changes until `begin`."""
        self.config, self.folder = config, Path(config.out_dir).expanduser()
        self.wandb: Any = None
        if config.wandb_project and find_spec("wandb") is None:
            raise UserError("wandb_project is set, but wandb is not installed: pip install wandb")
        self.checkpoints, self.warmed_up, self.final = (self.folder / n for n in ("checkpoints", "warmup", "final"))
        self.latest = next(reversed(checkpoint.saved_in(self.checkpoints)), None)
        self.progress = checkpoint.read_progress(self.latest) if self.latest else {}
        self.step: int = self.progress.get("step", 0)
        logged = any((self.folder / name).exists() and (self.folder / name).stat().st_size for name in LOGS)
        has_work = logged or self.latest or self.warmed_up.exists() or self.final.exists()
        if has_work and not (self.folder / "config.json").exists():
            raise UserError(f"{self.folder} holds files that this run would overwrite: choose another out_dir")
        self.previous = read_run_config(self.folder) if (self.folder / "config.json").exists() else {}
        if has_work:
            self._refuse_changes()
        if read_judge_file(self.final).get("step") and not self.latest:
            raise UserError(f"{self.folder} holds a finished judge but no checkpoint to resume: choose another out_dir")

    def begin(self, data: Dataset, system_messages: dict[str, str]) -> None:
        self.steps = data.steps
        self.inputs = {"training rows": data.fingerprint(), "system messages": system_messages}
        for name, saved in self.progress.get("inputs", {}).items():
            if saved != self.inputs[name]:
                raise UserError(
                    f"the {name} have changed since {self.folder} was saved. Restore them, or choose another out_dir"
                )
        if self.step > self.steps:
            raise UserError(f"{self.folder} is already at step {self.step}: raise max_steps or epochs to at least that")
        if self.latest:
            ranks.say(f"resuming after step {self.step} of {self.steps}")
        if not ranks.is_main():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        run_id = self.previous.get("run_id") or uuid.uuid4().hex[:12]
        stored = {"format": FORMAT, **self.config.to_json(), "run_id": run_id, "working_dir": str(Path.cwd())}
        write_json(self.folder / "config.json", stored)
        for name in LOGS:  # steps after the checkpoint will be done, and logged, again
            with open(self.folder / name, "ab") as log:
                log.truncate(min(log.tell(), self.progress["log_bytes"][name] if self.latest else 0))
        if not self.latest and not self.warmed_up.exists():  # or it also lists the warm-up's rows, and still holds
            (self.folder / "skipped.jsonl").unlink(missing_ok=True)
        self.list_skipped(data.skipped)
        if self.config.wandb_project:
            self._start_wandb(run_id)

    def list_skipped(self, rows: list[Skipped]) -> None:
        path = self.folder / "skipped.jsonl"
        if rows and ranks.is_main():
            listed = set(path.read_text().splitlines()) if path.exists() else set()
            self._append(path.name, [line for line in map(asdict, rows) if json.dumps(line) not in listed])
            print(f"{len(rows)} skipped rows are listed in {path}")

    def log(self, step: int, metrics: dict[str, float], rollouts: list[dict[str, Any]]) -> None:
        if not ranks.is_main():
            return
        self._append("rollouts.jsonl", rollouts)
        self._append("metrics.jsonl", [{"step": step, **metrics}])
        if self.wandb:
            self.wandb.log({"step": step, **metrics})
        print(self._status_line(step, metrics), flush=True)
        if metrics.get("engine_gap", 0) > MAX_ENGINE_GAP[ranks.compute_dtype()]:
            print("warning: the engine's log-probs are far from the trainer's, so it isn't sampling from this policy")

    def start_clock(self) -> None:
        self.started = time.monotonic()

    def restore(self, policy: nn.Module, optimizer: Optimizer) -> None:
        if self.latest:
            checkpoint.load(self.latest, policy, optimizer)

    def save(self, step: int, policy: nn.Module, optimizer: Optimizer) -> None:
        log_bytes = {name: (self.folder / name).stat().st_size for name in LOGS if ranks.is_main()}
        progress = {"step": step, "log_bytes": log_bytes, "inputs": self.inputs}
        checkpoint.save(self.checkpoints, policy, optimizer, progress)

    def finish(self) -> None:
        if self.wandb:
            self.wandb.finish()
        ranks.say(f"the judge is in {self.final}")

    def _refuse_changes(self) -> None:
        changes = [
            f"{key} was {self.previous[key]!r} and is now {value!r}"
            for key, value in self.config.to_json().items()
            if key not in MAY_CHANGE_ON_RESUME and self.previous.get(key, value) != value
        ]
        if changes:
            raise UserError(
                f"{self.folder} holds a run with other settings: {'; '.join(changes)}. "
                "Undo that to resume it, or choose another out_dir"
            )

    def _start_wandb(self, run_id: str) -> None:
        import wandb

        try:
            self.wandb = wandb.init(
                project=self.config.wandb_project,
                name=self.folder.name,
                id=run_id,
                resume="allow",
                dir=self.folder,
                config=self.config.to_json(),
            )
        except wandb.Error as error:
            raise UserError(
                f"wandb did not start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline"
            ) from None
        self.wandb.define_metric("*", step_metric="step")  # wandb's own step can't go back on a resume

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        with open(self.folder / name, "a") as log:
            log.writelines(json.dumps(line) + "\n" for line in lines)

    def _status_line(self, step: int, metrics: dict[str, float]) -> str:
        parts = [f"step {step}/{self.steps}"]
        if step:
            left = (time.monotonic() - self.started) / (step - self.step) * (self.steps - step)
            parts.append(
                "reward {reward:.3f} | loss {loss:+.4f} | kl {kl:.4f} | grad {grad_norm:.2f} | gap {engine_gap:.0e} | "
                "tokens {response_tokens:.0f} | {seconds:.1f}s".format(**metrics)
            )
            parts.append(f"left {timedelta(seconds=round(left))}")
        if "val/reward" in metrics:
            parts.append(f"val reward {metrics['val/reward']:.3f}, accuracy {metrics['val/accuracy']:.3f}")
        return " | ".join(parts)
