"""A run and its folder: its inputs, the step that it has reached, when it validates and saves, and how it resumes."""

import math
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from pj.config import FUNCTIONS, TYPES, Config, with_current_keys
from pj.data.cases import Case
from pj.data.images import digest
from pj.data.prompts import read_system_messages
from pj.engines import choose_engine
from pj.models.features import FeatureCache
from pj.models.layers import empty_model
from pj.models.prompt import PromptEncoder
from pj.models.weights import SMALL_FILES, StoredWeights, model_folder, read_judge_file, refuse_quantized
from pj.policy import Policy
from pj.rollout import Pool, Rollout, Validation, Verdicts
from pj.runtime import devices, ranks
from pj.runtime.errors import FunctionError, NoMixedGroups, UserError
from pj.runtime.storage import RUN_FORMAT, catch_disk_errors, checkpoints_in, read_progress, read_run_config, write_json
from pj.runtime.user_functions import lr_factor
from pj.runtime.watchdog import Stopped, deferred_signals
from pj.training import checkpoint, functions
from pj.training.dataset import Dataset, fingerprint, images_fingerprint, load_dataset, without_guides
from pj.training.logs import ROLLOUTS, SKIPPED, VERDICTS, Logs
from pj.training.memory import plan_for_run
from pj.training.metrics import describe_rollouts, describe_validation
from pj.training.position_bias import CollapseWatch
from pj.training.report import write_report
from pj.training.sft import SftRun, run_sft

# These affect a run's length, speed, logging and rounding. Changing any other key would make it a different run.
MAY_CHANGE_ON_RESUME = {
    *("out_dir", "epochs", "max_steps", "save_every", "keep_checkpoints", "eval_every", "val_data", "benchmarks"),
    *("best_metric", "wandb_project", "prepare", "engine", "engine_memory", "tensor_parallel"),
    *("micro_batch_tokens", "activation_checkpointing", "offload_reference", "offload_optimizer"),
}
OCCASIONAL_METRICS = re.compile(r"(val/)?(reward/.*|commonest_ranking)|source/.*")  # some steps may not log these


class Run:
    def __init__(self, config: Config) -> None:
        """Find the step to resume from. Nothing in the folder changes until `begin`."""
        self.config, self.folder = config, Path(config.out_dir).expanduser()
        if config.wandb_project and find_spec("wandb") is None:
            raise UserError("wandb_project is set, but wandb is not installed: pip install wandb")
        self.logs, self.feature_cache = Logs(self.folder), FeatureCache()
        self.collapse_watch = CollapseWatch()
        self.has_checked_metric = False
        self.checkpoints = self.folder / "checkpoints"
        self.sft_checkpoints = self.checkpoints / "sft"
        self.sft_folder, self.final, self.best_export = (self.folder / name for name in ("warmup", "final", "best"))
        self.latest = next(reversed(checkpoints_in(self.checkpoints)), None)
        self.progress: dict[str, Any] = read_progress(self.latest) if self.latest else {"unlogged": {}}
        self.step: int = self.progress.get("step", 0)
        self.unlogged: dict[str, float] | None = self.progress.get("unlogged")  # this step's metrics, until end_step
        self.best: dict[str, Any] = self.progress.get("best", {})  # step, metric, its value as `reward`, `rows`
        if self.best and not self._checkpoint(self.best["step"]).exists():
            self.best = {}

        folders = (self.sft_folder, self.final, self.best_export)
        has_work = any(self.logs.sizes().values()) or any(folder.exists() for folder in folders)
        has_work = has_work or bool(self.latest or checkpoints_in(self.sft_checkpoints))
        if has_work and not (self.folder / "config.json").exists():
            raise UserError(f"{self.folder} holds files that this run would overwrite: choose another out_dir")
        self.previous = read_run_config(self.folder) if (self.folder / "config.json").exists() else {}
        self.failed: str | None = None  # the key of a function that is stopping the run
        self.functions = functions.fingerprints(config)  # now, before any call can change what they refer to
        if has_work:
            self._refuse_changes()
        if read_judge_file(self.final).get("step") and not self.latest:
            raise UserError(f"{self.folder} holds a finished judge but no checkpoint to resume: choose another out_dir")

    def load_inputs(self) -> tuple[PromptEncoder, Dataset, StoredWeights]:
        """Runs the SFT stage too, if there is one. Weights are fetched last, after every check that needs none."""
        config, engine = self.config, choose_engine(self.config.engine)
        device = f"{devices.device().type}, {devices.compute_dtype()}"
        ranks.print0(f"engine: {engine} | ranks: {ranks.world_size()} | {device}")
        if config.prepare:
            config.prepare(config)
            ranks.barrier()
        folder = model_folder(config.model, SMALL_FILES)
        refuse_quantized(folder)
        architecture = empty_model(folder)  # which refuses a family that we can't train
        ranks.print0(plan_for_run(config, folder, engine))
        self.encoder = PromptEncoder(folder, read_system_messages(config.prompts), config.max_pixels)
        data = load_dataset(config, self.encoder)
        self.encoder.adopt_system_messages(data.train)

        weights = StoredWeights(config.model, [config.base_adapter] if config.base_adapter else [])
        weights.require_fit(architecture)
        self.begin(data, self.encoder.system_messages, weights)
        if config.sft_steps and not self.sft_folder.exists():
            sft_run = SftRun(self.sft_checkpoints, self.logs, self.feature_cache, self._write_report)
            run_sft(weights, self.sft_folder, self.encoder, config, sft_run)
        if ranks.is_main():
            shutil.rmtree(self.sft_checkpoints, ignore_errors=True)
        self.weights = StoredWeights(self.sft_folder) if config.sft_steps else weights
        return self.encoder, data, self.weights

    def begin(self, data: Dataset, system_messages: dict[str, str], weights: StoredWeights) -> None:
        self._keep_original_rows(data)
        self.steps, self.validation, self.validation_rows = data.steps, data.validation, fingerprint(data.validation)
        self.cases = data.train
        with self._noting_failure():
            for step in range(self.step + 1, self.steps + 1):  # all of them now, and not hours into the run
                lr_factor(self.config.lr_schedule, step, self.steps)
        self._warn_if_rescheduled()
        self.inputs = {
            "training rows": fingerprint(data.train),
            "training images": images_fingerprint(data.train),
            "system messages": system_messages,
            "starting weights": weights.fingerprint(),
        }
        if any(case.row for case in data.train):  # they count only while the reward reads them
            self.inputs["training rows' own columns"] = digest(ascii([case.row for case in data.train]).encode())
        for name, saved in self.progress.get("inputs", {}).items():
            if saved != self.inputs.get(name, saved):
                raise UserError(
                    f"the {name} have changed since {self.folder} was saved. Restore them, or choose another out_dir"
                )
        if self.step > self.steps:
            raise UserError(f"{self.folder} is already at step {self.step}: raise max_steps or epochs to at least that")
        if self.latest:
            ranks.print0(f"resuming after step {self.step} of {self.steps}")
        if self.best and self._can_choose_best() and (change := self._change_since_best()):
            ranks.print0(
                f"warning: {change}, so from the next validation step {self.best['step']} "
                "no longer counts as the best. Copy its checkpoint now if you want to keep it"
            )
        if not ranks.is_main():
            return
        checkpoint.prune(self.checkpoints, self.config.keep_checkpoints, self.best.get("step"))
        run_id = self.previous.get("run_id") or uuid.uuid4().hex[:12]
        stored = {"format": RUN_FORMAT, **self.config.to_json(), "run_id": run_id, "working_dir": str(Path.cwd())}
        write_json(self.folder / "config.json", stored)
        self.logs.truncate(self.progress.get("log_bytes", {}))
        if not self.latest and not self.sft_folder.exists():  # otherwise the list is still valid, with SFT's rows
            (self.folder / SKIPPED).unlink(missing_ok=True)
        self.logs.add_skipped(data.skipped)
        self._write_report()
        if self.config.wandb_project:
            self.logs.start_wandb(self.config, run_id)

    def restore(self, policy: Policy, optimizer: Optimizer) -> None:
        """Load the latest checkpoint, if any. The run keeps the policy and the optimizer to save them later."""
        self.policy, self.optimizer = policy, optimizer
        policy.feature_cache = self.feature_cache  # with what the SFT stage has encoded
        self.pool = Pool()
        if self.latest:
            checkpoint.load(self.latest, policy, optimizer)
            if self.config.carry_over or self.config.skip_equal_groups:
                self.pool = checkpoint.read_pool(self.latest)

    @contextmanager
    def saving_when_stopped(self) -> Iterator[None]:
        """A signal interrupts only sampling and scoring, during which the weights are those of a whole step."""
        with deferred_signals():
            try:
                with self._noting_failure():
                    yield
            except (Stopped, NoMixedGroups, FunctionError) as stop:
                if isinstance(stop, FunctionError) and stop.key == "policy_loss":  # on one rank, amid the updates
                    raise
                if self.step:
                    self._save()
                    ranks.print0(f"saved step {self.step} in {self.latest}")
                self.logs.close()
                ranks.barrier()  # the first rank to report an error ends them all
                raise

    def remaining_steps(
        self, validate: Callable[[Sequence[Case]], Verdicts]
    ) -> Iterator[tuple[int, Validation | None]]:
        """The caller does each step and `record`s it. It validates the previous one as it samples, which ends that."""
        for step in range(self.step + 1, self.steps + 1):
            # Validated again on resume, since other rows in a batch can change how the engine rounds.
            is_due = self.validation and self.step % self.config.eval_every == 0
            if not is_due:
                self.end_step(None)
            elif self.step and self.unlogged is not None and self.step % self.config.save_every == 0:
                self._save()  # now, since the next step may fail. `end_step` adds the validation
            devices.start_timing()
            yield step, Validation(self.validation, self.end_step) if is_due else None
        self.end_step(validate(self.validation) if self.validation and self.unlogged is not None else None)

    def record(self, step: int, rollout: Rollout, metrics: dict[str, float]) -> None:
        lines, rollout_metrics = describe_rollouts(step, rollout, self.encoder, self.config)
        self.step, self.pool = step, rollout.pool
        self.unlogged = rollout_metrics | metrics | devices.timing_metrics()
        self.logs.append(ROLLOUTS, lines)
        self.collapse_watch.add(rollout.groups)

    @devices.timed("save")  # not among the phases that a step reports
    def end_step(self, verdicts: Verdicts | None) -> None:
        """Log the step, and save if it is time or the policy is the best so far."""
        if self.unlogged is None:
            return
        metrics = dict(self.unlogged)
        if verdicts is not None:
            lines, val_metrics = describe_validation(self.step, verdicts, self.config)
            self.logs.append(VERDICTS, lines)
            metrics |= val_metrics
        self._require_best_metric(metrics)
        if metrics:
            self.logs.add_metrics(self.step, self.steps, metrics)
            self._write_report()
        self.unlogged = None
        if not self.step:
            return
        name = self.config.best_metric
        if is_best := self._is_new_best(metrics.get(name, math.nan)):
            self.best = {"step": self.step, "metric": name, "reward": metrics[name], "rows": self.validation_rows}
        if is_best or self.step == self.steps or self.step % self.config.save_every == 0:
            self._save()

    def finish(self) -> None:
        checkpoint.export(self.policy, self.encoder, self.weights, self.final, self.config, self.step)
        ranks.print0(f"the judge is in {self.final}")
        if self.best:
            checkpoint.load(self._checkpoint(self.best["step"]), self.policy)
            checkpoint.export(self.policy, self.encoder, self.weights, self.best_export, self.config, self.best["step"])
            metric = self.best.get("metric", Config.best_metric)
            ranks.print0(f"of the trained steps, {self.best['step']} had the best {metric}: see {self.best_export}")
        self.logs.close()

    def _keep_original_rows(self, data: Dataset) -> None:
        """On resume, skip the same rows as before, even if usable now. Adding one would change the whole data order."""
        saved = self.progress.get("inputs", {}).get("training rows")
        if saved in (None, fingerprint(data.train)):
            return
        if fingerprint(bare := [*map(without_guides, data.train)]) == saved:
            ranks.print0("the rows' rubric, reference and history stay unshown, as when this run began")
            data.train = bare
            return
        skipped = self.logs.skipped_rows()
        if fingerprint(kept := [case for case in data.train if case.where not in skipped]) == saved:
            ranks.print0(f"{len(data.train) - len(kept)} rows are usable now, but stay skipped as when this run began")
            data.train = kept
        elif refused := [row for row in data.skipped if row.where not in skipped]:
            raise UserError(
                f"the training rows have changed since {self.folder} was saved. Rows that it didn't skip are unusable "
                f"now ({len(refused)}), such as {refused[0]}. Fix them (docs/training.md), or choose another out_dir"
            )

    def _warn_if_rescheduled(self) -> None:
        before, schedule = self.progress.get("steps", self.steps), self.config.lr_schedule
        if 0 < self.step <= self.steps and schedule(self.step, before) != schedule(self.step, self.steps):
            ranks.print0(f"warning: the run had {before} steps and now has {self.steps}, so its lr_schedule jumps")

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A function that has stopped the run has to be changed, so resuming allows that."""
        try:
            yield
        except FunctionError as error:
            self.failed = error.key
            with catch_disk_errors(note := self._failure_note(error.key)):
                note.write_text(f"{error}\n", errors="replace")
            resume = "go on from the last checkpoint" if error.key == "policy_loss" else "resume"
            raise FunctionError(error.key, f"{error}. Fix it, and run the same command to {resume}") from None

    def _failure_note(self, key: str) -> Path:
        return self.folder / f"{key}.may-change"

    def _can_choose_best(self) -> bool:
        return bool(self.validation) or not self.config.best_metric.startswith("val/")

    def _require_best_metric(self, metrics: dict[str, float]) -> None:
        """Checked against the first metrics of its kind, validation's or training's, which show what the run logs."""
        name = self.config.best_metric
        alike = [own for own in metrics if own.startswith("val/") == name.startswith("val/")]
        if not alike or self.has_checked_metric:
            return
        self.has_checked_metric = True
        if name in alike:
            return
        message = f"best_metric = {name!r} is not among this run's metrics, which are {', '.join(alike)}"
        if not OCCASIONAL_METRICS.fullmatch(name):
            raise UserError(f"{message}. Choose one of those")
        ranks.print0(f"warning: {message}. Only steps that log it can be the best")

    def _change_since_best(self) -> str | None:
        """Why the best step's figure can't be compared with new ones, if it can't."""
        if self.best.get("metric", Config.best_metric) != self.config.best_metric:
            return "best_metric has changed"
        if self.config.best_metric.startswith("val/") and self.best["rows"] != self.validation_rows:
            return "the validation rows have changed"
        return None

    def _is_new_best(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        return not self.best or bool(self._change_since_best()) or value > self.best["reward"]

    def _write_report(self) -> None:
        if ranks.is_main():
            write_report(self.folder, self.cases, self.config, self.steps)

    def _checkpoint(self, step: int) -> Path:
        return checkpoint.path_for(self.checkpoints, step)

    def _save(self) -> None:
        progress = {"step": self.step, "steps": self.steps, "log_bytes": self.logs.sizes(), "inputs": self.inputs}
        progress |= {"unlogged": self.unlogged, "best": self.best, "functions": self.functions}
        if (target := self._checkpoint(self.step)) == self.latest:  # these weights are on disk already
            checkpoint.write_progress(target, progress)
        else:
            checkpoint.save(target, self.policy, self.optimizer, progress, self.pool)
        self.latest = target
        for key in FUNCTIONS if ranks.is_main() and self.step > self.progress.get("step", 0) else ():
            if key != self.failed:  # the run has got further, and the checkpoint knows the function as it is now
                self._failure_note(key).unlink(missing_ok=True)
        checkpoint.prune(self.checkpoints, self.config.keep_checkpoints, self.best.get("step"))

    def _refuse_changes(self) -> None:
        stored = with_current_keys(self.previous, str(self.folder / "config.json"))
        before = Config().to_json() | stored  # a key that didn't exist then had its default
        edited = functions.changed(self.progress.get("functions", {}), self.functions)
        changes = {
            key: f"the {key} function has changed (to allow that, create {self._failure_note(key)})" for key in edited
        } | {
            key: f"{key} was {before[key]!r} and is now {value!r}"
            for key, value in self.config.to_json().items()
            if key in TYPES and key not in MAY_CHANGE_ON_RESUME and before[key] != value
        }
        for key in FUNCTIONS:
            if key in changes and self._failure_note(key).exists():
                del changes[key]
                ranks.print0(f"warning: the {key} function has changed, which {self._failure_note(key)} allows")
        if changes:
            raise UserError(
                f"{self.folder} holds a run with other settings: {'; '.join(changes.values())}. "
                "Undo that to resume it, or choose another out_dir"
            )
