"""A run's out_dir: where everything in it lies, and whether this command may go on from what it holds."""

import uuid
from pathlib import Path
from typing import Any

from pj.config import TYPES, Config, with_current_keys
from pj.models.weights import StoredWeights, read_judge_file
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.storage import RUN_FORMAT, checkpoints_in, read_progress, read_run_config, write_json
from pj.training import checkpoint
from pj.training.dataset import Dataset, fingerprint, without_guides
from pj.training.inputs import Inputs
from pj.training.logs import GRPO_LOGS, ROLLOUTS, SKIPPED, Logs
from pj.training.lowest_rewards import LowestRewards
from pj.training.report import write_report
from pj.training.sources import Sources

# These affect a run's length, speed, logging and rounding. Changing any other key would make it a different run.
MAY_CHANGE_ON_RESUME = {
    *("out_dir", "epochs", "max_steps", "save_every", "keep_checkpoints", "eval_every", "val_data", "benchmarks"),
    *("best_metric", "wandb_project", "prepare", "engine", "engine_memory", "tensor_parallel", "vllm_args"),
    *("micro_batch_tokens", "activation_checkpointing", "offload_reference", "offload_optimizer"),
}


def require_unchanged(saved: dict[str, Any], now: dict[str, Any], output: Path) -> None:
    """Refuse to reuse an output whose inputs' fingerprints have changed."""
    for name, fingerprint_then in saved.items():
        if fingerprint_then != now.get(name, fingerprint_then):
            raise UserError(
                f"the {name} have changed since {output} was saved. Restore them, or choose another out_dir"
            )


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Find the checkpoint to resume from, and refuse another run's folder. Nothing changes until `begin`."""
        self.config = config
        self.path = Path(config.out_dir).expanduser()
        self.logs = Logs(self.path)
        self.lowest_rewards = LowestRewards(self.path / ROLLOUTS)
        self.sources = Sources(config.files)
        self.checkpoints = self.path / "checkpoints"
        self.sft_checkpoints = self.checkpoints / "sft"
        self.sft_export = self.path / "warmup"
        self.final_export = self.path / "final"
        self.best_export = self.path / "best"

        self.latest = next(reversed(checkpoints_in(self.checkpoints)), None)
        self.progress: dict[str, Any] = read_progress(self.latest) if self.latest else {}
        self.step: int = self.progress.get("step", 0)
        self.fingerprints: dict[str, Any] = {}  # of the inputs, once the run has begun
        has_config = (self.path / "config.json").exists()
        self.stored_config = read_run_config(self.path) if has_config else {}
        if self._has_work():
            if not has_config:
                raise UserError(f"{self.path} holds files that this run would overwrite: choose another out_dir")
            self._refuse_other_settings()
        if read_judge_file(self.final_export).get("step") and not self.latest:
            raise UserError(f"{self.path} holds a finished judge but no checkpoint to resume: choose another out_dir")
        if self.latest and config.sft_steps and not self.sft_export.exists():
            raise UserError(
                f"{self.sft_export} is gone, and is this run's reference model. Restore it, or choose another out_dir"
            )

    def begin(self, inputs: Inputs) -> None:
        """Check that the checkpoint had these inputs. Then store the config, and cut the logs back to that step."""
        self._keep_original_rows(inputs.data)
        self.fingerprints = inputs.fingerprints()
        require_unchanged(self.progress.get("inputs", {}), self.fingerprints, self.path)
        steps = inputs.data.steps
        if self.step > steps:
            raise UserError(f"{self.path} is already at step {self.step}: raise max_steps or epochs to at least that")
        if self.latest:
            ranks.print0(f"resuming after step {self.step} of {steps}")
            self._warn_if_rescheduled(steps)
            self.sources.warn_of_changes(self.progress.get("sources", {}), self.step)
        if self.latest and self.step == steps and inputs.data.validation:
            self._reopen_last_step(self.latest)
        if not ranks.is_main():
            return
        run_id = self.stored_config.get("run_id") or uuid.uuid4().hex[:12]
        stored = {"format": RUN_FORMAT, **self.config.to_json(), "run_id": run_id, "working_dir": str(Path.cwd())}
        write_json(self.path / "config.json", stored)
        self.sources.copy_configs(self.path / "sources")
        is_logged = self.latest and self.progress.get("unlogged") is None
        for name in GRPO_LOGS:
            last_step = self.step if is_logged or name == ROLLOUTS else self.step - 1
            self.logs.truncate(name, self.progress.get("log_bytes", {}).get(name, 0), last_step)
        if not self.latest and not self.sft_export.exists():  # otherwise the list is still valid, with SFT's rows
            (self.path / SKIPPED).unlink(missing_ok=True)
        self.logs.add_skipped(inputs.data.skipped)
        self.write_report(inputs)
        if self.config.wandb_project:
            self.logs.start_wandb(self.config, run_id)

    def write_report(self, inputs: Inputs) -> None:
        if ranks.is_main():
            write_report(self.path, inputs, self.lowest_rewards)

    def require_same_reference(self, weights: StoredWeights) -> None:
        """Check that the SFT stage's result, which is the reference model, is the one that the checkpoint had."""
        name = f"weights in {self.sft_export.name}/"
        self.fingerprints[name] = weights.fingerprint()
        require_unchanged(self.progress.get("inputs", {}), self.fingerprints, self.path)

    def _reopen_last_step(self, latest: Path) -> None:
        """A lower max_steps can make a step the last that was logged without validation. Then it is logged again."""
        logged = ranks.all_gather([self.logs.metrics_at(self.step)])[0]
        if self.progress.get("unlogged") is None and logged and "val/reward" not in logged:
            self.progress["unlogged"] = logged
            checkpoint.write_progress(latest, self.progress)

    def _has_work(self) -> bool:
        has_export = any(folder.exists() for folder in (self.sft_export, self.final_export, self.best_export))
        has_checkpoint = bool(self.latest or checkpoints_in(self.sft_checkpoints))
        return has_export or has_checkpoint or any(self.logs.sizes().values())

    def _refuse_other_settings(self) -> None:
        stored = with_current_keys(self.stored_config, str(self.path / "config.json"))
        before = Config().to_json() | stored  # a key that didn't exist then had its default
        now = self.config.to_json()
        if before["reward"] == f"{now['reward']}_reward" and not callable(self.config.reward):  # as it was once stored
            before["reward"] = now["reward"]
        changes = [
            f"{key} was {before[key]!r} and is now {value!r}"
            for key, value in now.items()
            if key in TYPES and key not in MAY_CHANGE_ON_RESUME and before[key] != value
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Undo that to resume it, or choose another out_dir"
            )

    def _keep_original_rows(self, data: Dataset) -> None:
        """On resume, skip the same rows as before, even if usable now. Adding one would change the whole data order."""
        saved = self.progress.get("inputs", {}).get("training rows")
        if saved in (None, fingerprint(data.train)):
            return
        if data.with_identical and fingerprint(data.with_identical) == saved:
            ranks.print0("the rows whose responses are identical stay in, as when this run began")
            data.train = data.with_identical
            return
        bare = [without_guides(case) for case in data.train]
        if fingerprint(bare) == saved:
            ranks.print0("the rows' rubric, reference and history stay unshown, as when this run began")
            data.train = bare
            return
        skipped = self.logs.skipped_rows()
        kept = [case for case in data.train if case.where not in skipped]
        refused = [row for row in data.skipped if row.where not in skipped]
        if fingerprint(kept) == saved:
            ranks.print0(f"{len(data.train) - len(kept)} rows are usable now, but stay skipped as when this run began")
            data.train = kept
        elif refused:
            raise UserError(
                f"the training rows have changed since {self.path} was saved. Rows that it didn't skip are unusable "
                f"now ({len(refused)}), such as {refused[0]}. Fix them, or choose another out_dir"
            )

    def _warn_if_rescheduled(self, steps: int) -> None:
        before = self.progress.get("steps", steps)
        schedule = self.config.lr_schedule
        if schedule(self.step, before) != schedule(self.step, steps):
            warn(f"the run had {before} steps and now has {steps}, so its lr_schedule jumps")
