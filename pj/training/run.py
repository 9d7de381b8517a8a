"""A training run: the step that it has reached, and how it resumes, logs, saves and exports, in SFT and in GRPO."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim import Optimizer

from pj.config import Config
from pj.models.weights import StoredWeights
from pj.policy import Policy
from pj.rollout import Rollout
from pj.runtime import devices, ranks
from pj.runtime.errors import Skipped, StopAndSave, UserError, warn
from pj.runtime.run_folder import latest_progress
from pj.runtime.watchdog import Stopped, deferred_signals
from pj.samples import Group
from pj.training import checkpoint, folder, logs
from pj.training.dataset import most_responses, splits_of
from pj.training.export import export
from pj.training.folder import BEST_EXPORT, CHECKPOINTS, FINAL_EXPORT
from pj.training.history import History
from pj.training.inputs import Inputs, load_inputs
from pj.training.logs import METRICS, ROLLOUTS, SFT_METRICS, SKIPPED, is_validated
from pj.training.metrics import describe_rollout, describe_validation, gathered
from pj.training.monitor import Monitor
from pj.training.pool import Pool
from pj.training.report import Report

TRAINING_ROWS = "training rows or their images"


class Stage(NamedTuple):
    """SFT or GRPO."""

    steps: int
    checkpoints: Path
    keep_checkpoints: int
    fingerprints: dict[str, str]  # of the stage's inputs, which must not change on a resume


class Run:
    """Every rank has a Run, and must make the same calls."""

    def __init__(self, config: Config) -> None:
        """Load the inputs, check them against what out_dir holds, and cut its logs back to the latest checkpoint."""
        self.config = config
        self.path = Path(config.out_dir).expanduser()
        config_texts = {path: path.read_bytes() for path in config.files}  # now, as they may be edited later
        progress = latest_progress(self.path / CHECKPOINTS)
        self.step: int = progress.get("step", 0)  # the last that was trained, counted from 1
        stored = folder.config_begun_with(self.path, config, self.step)
        run_id = folder.shared_run_id(self.path)

        keeps_val_data = bool(stored) and stored.get("val_data") == config.val_data
        self.inputs, fingerprints = self._as_begun(load_inputs(config, keeps_val_data), progress.get("inputs", {}))
        self.data = self.inputs.data
        self.steps = self.data.steps
        self.grpo_stage = Stage(self.steps, self.path / CHECKPOINTS, config.keep_checkpoints, fingerprints)
        if self.step > self.steps:
            raise UserError(f"{self.path} is already at step {self.step}: raise max_steps or epochs to at least that")
        if self.step:
            ranks.print0(f"resuming after step {self.step} of {self.steps}")
        if ranks.is_main():
            folder.store_config(self.path, config, config_texts, run_id, self.step)
            folder.rewind_logs(self.path, progress)
        self.log_skipped(self.data.skipped)

        self.history = History(self.path, self.data, keeps_val_data, progress.get("best", {}))
        self.report = Report(self.history)
        self.report.write()
        self.monitor = Monitor(config, self.path, run_id)

    def _as_begun(self, inputs: Inputs, saved: dict[str, str]) -> tuple[Inputs, dict[str, str]]:
        """Return the inputs that the run began with and their fingerprints, or refuse to resume it."""
        fingerprints = inputs.fingerprints(TRAINING_ROWS, inputs.data.train)
        if saved.get(TRAINING_ROWS) not in (None, fingerprints[TRAINING_ROWS]):
            # A skipped row stays skipped, even if it is usable now, since adding one would change the order of all.
            skipped = {line["where"] for line in logs.read_lines(self.path / SKIPPED)}
            train = [case for case in inputs.data.train if case.where not in skipped]
            inputs = replace(inputs, data=replace(inputs.data, train=train))
            fingerprints = inputs.fingerprints(TRAINING_ROWS, train)
        folder.require_unchanged(saved, fingerprints, self.path)
        return inputs, fingerprints

    def enter(self, stage: Stage, policy: Policy, optimizer: Optimizer) -> None:
        """Begin or resume a stage. Load the stage's latest checkpoint, if any, into the policy and the optimizer."""
        self.stage = stage
        self.steps = stage.steps
        self.policy = policy
        self.optimizer = optimizer
        progress = latest_progress(stage.checkpoints)
        self.step = self.saved_step = progress.get("step", 0)
        self.pools = {0: Pool()}  # the groups left in flight after each step, which a PoolSampler adds to
        if self.step:
            latest = self._checkpoint(self.step)
            folder.require_unchanged(progress["inputs"], stage.fingerprints, self.path)
            if "prompts" not in progress["inputs"]:
                warn(f"{latest} is from an earlier version, so the rows can't be checked. They are used as they are")
            checkpoint.load(latest, policy, optimizer)
            self.pools = {self.step: checkpoint.read_pool(latest)}
        self.save()  # which only prunes, in case the last command was killed before it had done so

    def log(self, step: int, rollout: Rollout, update_metrics: dict[str, float]) -> None:
        """Count a step of GRPO as trained, and log its samples and its metrics."""
        groups = gathered(rollout.groups)
        lines, metrics = describe_rollout(step, rollout, groups, self.inputs.encoder, self.config)
        self.step = step
        metrics |= update_metrics | devices.timing_metrics()
        self.history.add(step, metrics)
        logs.append(self.path / ROLLOUTS, lines)
        logs.append(self.path / METRICS, [{"step": step, **metrics}])
        self.monitor.show_step(step, self.steps, metrics)
        self.monitor.watch_for_collapse(groups)
        self.report.write()

    def log_sft(self, step: int, metrics: dict[str, float]) -> None:
        """Count a step of SFT as trained, and log its metrics."""
        self.step = step
        logs.append(self.path / SFT_METRICS, [{"step": step, **metrics}])
        self.monitor.show_sft_step(step, self.steps, metrics)
        if step % self.config.save_every == 0 or step == self.steps:
            self.report.write()

    def log_skipped(self, rows: list[Skipped]) -> None:
        log = self.path / SKIPPED
        if rows and ranks.is_main():
            listed = {Skipped(**line) for line in logs.read_lines(log)}
            logs.append(log, (row.to_json() for row in rows if row not in listed))
            ranks.print0(f"{len(rows)} skipped rows are listed in {log}")

    def needs_validation(self) -> bool:
        is_due = self.step % self.config.eval_every == 0 or self.step == self.steps
        return is_due and bool(self.data.validation) and not is_validated(self.history.metrics_at(self.step))

    def log_validation(self, groups: list[Group]) -> None:
        lines, metrics = describe_validation(self.step, groups, self.config, self.data.verdict_format)
        self.history.add(self.step, metrics)
        self.save_if_due()  # a new best, before it is logged, since a resumed run never repeats a logged validation
        self.history.write_validation(lines)
        self.monitor.show_validation(self.step, self.steps, metrics)
        self.report.write()

    def save_if_due(self) -> None:
        """Save at every save_every steps, at the last step and at a new best."""
        if self.step % self.config.save_every == 0 or self.step in (self.steps, self.history.best_step):
            self.save()

    def save(self) -> None:
        """Save this step, unless it has been saved, and delete the checkpoints that are no longer needed."""
        best = self.history.best_record() or self.history.earlier_best
        if self.saved_step != self.step:
            progress = {"step": self.step, "steps": self.steps, "inputs": self.stage.fingerprints, "best": best}
            pool = self.pools.get(self.step, Pool())
            checkpoint.save(self._checkpoint(self.step), self.policy, self.optimizer, progress, pool)
            self.saved_step = self.step
        checkpoint.prune(self.stage.checkpoints, self.stage.keep_checkpoints, best.get("step"))

    @contextmanager
    def saving_when_stopped(self) -> Iterator[None]:
        """Save before a signal or a user's error ends the run. Both wait until the weights are a whole step's."""
        with deferred_signals():
            try:
                yield
            except (Stopped, StopAndSave):
                if self.step:
                    self.save()
                    ranks.print0(f"saved step {self.step} in {self._checkpoint(self.step)}")
                self.monitor.close()
                ranks.barrier()  # so that all have saved before the first rank to report the error ends them
                raise

    def export(self, source: StoredWeights) -> None:
        """Write final/ and best/, with the tensor names of the weights that GRPO began from."""
        self._export_step(source, FINAL_EXPORT, self.step)
        ranks.print0(f"the judge is in {self.path / FINAL_EXPORT}")
        if step := self.history.best_step:
            best = self.path / BEST_EXPORT
            exported = self.history.exported_best
            still_counts = self.history.counts(exported)
            if not still_counts or exported["step"] != step:
                checkpoint.load(self._checkpoint(step), self.policy)
                kept = best.with_name(f"best-step-{exported.get('step')}")
                if exported and not still_counts and ranks.is_main() and not kept.exists():
                    best.rename(kept)  # the old best can't be compared with the new one, so both are kept
                self._export_step(source, BEST_EXPORT, step, best=self.history.best_record())
            ranks.print0(f"step {step} had the best {self.config.best_metric}: see {best}")
        self.monitor.close()

    def _export_step(self, source: StoredWeights, name: str, step: int, **record: Any) -> None:
        data = self.data
        start = source.judge_config()
        responses = most_responses(data.train, self.config)
        if not step:  # so it has had SFT at most
            responses = start.get("responses") or responses
        model_labels = any(case.verdict and case.verdict.is_label for case in data.train + data.validation)
        record |= {"step": step, "responses": responses, "model_labels": model_labels}
        taught = start.get("verdict_format", {}).get("taught") if self.config.sft_steps else None
        metrics = self.history.metrics_at(step) if data.validation else {}
        card = {"train": splits_of(data.train), "validation": splits_of(data.validation), "metrics": metrics}
        export(self.policy, self.inputs.encoder, source, self.path / name, self.config, record, card, taught)

    def _checkpoint(self, step: int) -> Path:
        return checkpoint.path_for(self.stage.checkpoints, step)
