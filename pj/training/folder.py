"""A run's out_dir: where everything in it lies, and whether this command may go on from what it holds."""

import uuid
from pathlib import Path
from typing import Any

from pj import migrate
from pj.config import Config
from pj.images import digest
from pj.runtime import ranks
from pj.runtime.errors import Skipped, UserError, warn
from pj.runtime.run_folder import RUN_FORMAT, checkpoints_in, read_judge_file, read_progress, read_run_config
from pj.runtime.storage import atomic_write, write_json
from pj.training import logs
from pj.training.inputs import Inputs
from pj.training.logs import GRPO_LOGS, METRICS, SKIPPED, VERDICTS, is_validated
from pj.training.monitor import Monitor
from pj.training.report import Report
from pj.training.validation_record import ValidationRecord

# These affect a run's length, speed, logging and rounding. Changing any other key would make it a different run.
MAY_CHANGE_ON_RESUME = {
    *("out_dir", "epochs", "max_steps", "save_every", "keep_checkpoints", "eval_every", "val_data", "benchmarks"),
    *(
        "best_metric",
        "max_skipped",
        "wandb_project",
        "prepare",
        "engine",
        "engine_memory",
        "tensor_parallel",
    ),
    *("vllm_args", "micro_batch_tokens", "activation_checkpointing", "offload_reference", "offload_optimizer"),
}
TRAINING_ROWS = "training rows or their images"


def require_unchanged(saved: dict[str, str], now: dict[str, str], output: Path) -> None:
    """Refuse to reuse an output if the fingerprint of any of its inputs has changed."""
    for name in saved.keys() & now.keys():
        if saved[name] != now[name]:
            raise UserError(
                f"the {name} have changed since {output} was saved. Restore them, or choose another out_dir"
            )


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Find the checkpoint to resume from, and refuse another run's folder. Call `begin` before the rest."""
        self.config = config
        self.path = Path(config.out_dir).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.sft_checkpoints = self.checkpoints / "sft"
        self.sft_export = self.path / "warmup"
        self.final_export = self.path / "final"
        self.best_export = self.path / "best"
        self.config_texts = {path: path.read_bytes() for path in config.files}  # now, as they may be edited later

        latest = checkpoints_in(self.checkpoints)[-1:]
        self.progress: dict[str, Any] = read_progress(*latest) if latest else {}
        self.step: int = self.progress.get("step", 0)
        self.stored_config = read_run_config(self.path) if (self.path / "config.json").exists() else {}
        exports = [self.sft_export, self.final_export, self.best_export, *latest, *checkpoints_in(self.sft_checkpoints)]
        has_logs = any((self.path / name).exists() and (self.path / name).stat().st_size for name in GRPO_LOGS)
        has_begun = has_logs or any(map(Path.exists, exports))
        self.keeps_val_data = has_begun and self.stored_config.get("val_data") == config.val_data
        if has_begun:
            self._refuse_other_settings()
        if read_judge_file(self.final_export).get("step") and not self.step:
            raise UserError(f"{self.path} holds a finished judge but no checkpoint to resume: choose another out_dir")
        if self.step and config.sft_steps and not self.sft_export.exists():
            raise UserError(f"{self.sft_export} is gone, and is the reference model. Restore it, or change out_dir")

        self.run_id = ranks.all_gather([self.stored_config.get("run_id") or uuid.uuid4().hex[:12]])[0]
        if ranks.is_main() and self.path.is_dir():
            (self.path / ".lock").write_text(self.run_id)
        ranks.barrier()
        if not ranks.is_main() and self.run_id not in map(Path.read_text, self.path.glob(".lock")):
            raise UserError(f"rank {ranks.rank()} doesn't see rank 0's {self.path}: put out_dir on a shared disk")

    def begin(self, inputs: Inputs) -> None:
        """Check that the checkpoint had these inputs. Then store the config, and cut the logs back to that step."""
        self.inputs = inputs
        self.fingerprints = inputs.fingerprints(TRAINING_ROWS, inputs.data.train)
        if self.step:
            self._keep_rows_skipped()
            require_unchanged(self.progress["inputs"], self.fingerprints, self.path)
            self._announce_resume(inputs.data.steps)
        if ranks.is_main():
            stored = {**self.config.to_json(), "run_id": self.run_id, "working_dir": str(Path.cwd())}
            write_json(self.path / "config.json", {"format": RUN_FORMAT, **stored})
            self._copy_config_files()
            self._rewind_logs()
        self.add_skipped(inputs.data.skipped)
        self.validation = ValidationRecord(self.path, inputs, self.keeps_val_data)
        self.report = Report(self.path, inputs, self.validation)
        self.report.write()
        self.monitor = Monitor(self.config, self.path, self.run_id)

    def metrics_at(self, step: int) -> logs.Line:
        """Read a step's line of metrics.jsonl, without the step itself. Every rank must call this."""
        lines = logs.read_lines(self.path / METRICS) if ranks.is_main() else []
        found = ranks.all_gather([line for line in lines if line["step"] == step])
        return {name: value for line in found for name, value in line.items() if name != "step"}

    def add_skipped(self, rows: list[Skipped]) -> None:
        log = self.path / SKIPPED
        if rows and ranks.is_main():
            listed = {Skipped(**line) for line in logs.read_lines(log)}
            logs.append(log, (row.to_json() for row in rows if row not in listed))
            ranks.print0(f"{len(rows)} skipped rows are listed in {log}")

    def _refuse_other_settings(self) -> None:
        if not self.stored_config:
            raise UserError(f"{self.path} holds files that this run would overwrite: choose another out_dir")
        before = Config().to_json() | self.stored_config  # a key that didn't exist then had its default
        if self.config.sft_labels is None:  # left out, so it keeps the value that the run began with
            self.config.sft_labels = before["sft_labels"]
        before["reward"] = migrate.reward_name(before["reward"], self.config.reward)
        now = {key: value for key, value in self.config.to_json().items() if key not in MAY_CHANGE_ON_RESUME}
        if changes := [f"{key} was {before[key]!r} and is now {now[key]!r}" for key in now if before[key] != now[key]]:
            raise UserError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Undo that to resume it, or choose another out_dir"
            )

    def _keep_rows_skipped(self) -> None:
        """Skip the same rows as before, even if they are usable now. Adding one would change the order of all."""
        data = self.inputs.data
        saved = self.progress["inputs"].get(TRAINING_ROWS)
        if saved and saved != self.fingerprints[TRAINING_ROWS]:
            skipped = {line["where"] for line in logs.read_lines(self.path / SKIPPED)}
            data.train = [case for case in data.train if case.where not in skipped]
            self.fingerprints = self.inputs.fingerprints(TRAINING_ROWS, data.train)

    def _announce_resume(self, steps: int) -> None:
        if self.step > steps:
            raise UserError(f"{self.path} is already at step {self.step}: raise max_steps or epochs to at least that")
        ranks.print0(f"resuming after step {self.step} of {steps}")
        before = self.progress.get("steps", steps)
        if self.config.lr_schedule(self.step, before) != self.config.lr_schedule(self.step, steps):
            warn(f"the run had {before} steps and now has {steps}, so its lr_schedule jumps")

    def _copy_config_files(self) -> None:
        """Keep each version of the config files. Functions are stored only by name, so the copies reveal an edit."""
        for path, text in self.config_texts.items():
            copy = self.path / "sources" / f"{path.stem}-{digest(text)[:8]}.py"
            if self.step and not copy.exists() and any(copy.parent.glob(f"{path.stem}-*")):
                warn(f"{path} has changed since step {self.step} was saved. Any function in it applies as it is now")
            with atomic_write(copy, "wb") as file:
                file.write(text)

    def _rewind_logs(self) -> None:
        last_step = self.step if self.step else -1  # with no checkpoint, step 0's validation is done again too
        for name in GRPO_LOGS:
            logs.truncate(self.path / name, last_step)
        metrics = migrate.metrics_log(logs.read_lines(self.path / METRICS), self.progress)
        logs.rewrite(self.path / METRICS, metrics)
        if not any(line["step"] == self.step and is_validated(line) for line in metrics):
            logs.truncate(self.path / VERDICTS, self.step - 1)  # drop the verdicts of an unfinished validation
        if not self.step and not self.sft_export.exists():  # otherwise the list is still valid, with SFT's rows
            (self.path / SKIPPED).unlink(missing_ok=True)
