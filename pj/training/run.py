"""GRPO's progress: the step that it has reached, and when it validates, logs and saves."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from pj.case import Case, Group
from pj.models.weights import StoredWeights, read_judge_file
from pj.policy import Policy
from pj.rollout import Rollout
from pj.runtime import devices, ranks
from pj.runtime.errors import BrokenSync, FunctionError, NoMixedGroups, warn
from pj.runtime.watchdog import Stopped, deferred_signals
from pj.training import checkpoint
from pj.training.best import Best, are_comparable
from pj.training.dataset import fingerprint, responses_shown
from pj.training.export import export
from pj.training.folder import RunFolder
from pj.training.inputs import Inputs
from pj.training.logs import ROLLOUTS, VERDICTS
from pj.training.metrics import describe_rollouts, describe_validation
from pj.training.pool import Pool, PooledRollout
from pj.training.position_bias import CollapseWatch


class Run:
    def __init__(self, folder: RunFolder, inputs: Inputs, policy: Policy, optimizer: Optimizer) -> None:
        """Load the folder's latest checkpoint, if it has one, into the policy and the optimizer."""
        self.folder = folder
        self.config = folder.config
        self.inputs = inputs
        self.policy = policy
        self.optimizer = optimizer
        self.step = folder.step  # the last that was trained, counted from 1
        self.steps = inputs.data.steps
        self.saved_step = folder.step
        # This step's metrics, until they are logged. Step 0 has none but its validation.
        self.unlogged: dict[str, float] | None = folder.progress.get("unlogged") if folder.latest else {}
        self.collapse_watch = CollapseWatch()
        self.best = self._restore_best()
        self.pool = Pool()
        policy.feature_cache = inputs.feature_cache
        if folder.latest:
            checkpoint.load(folder.latest, policy, optimizer)
        if folder.latest and (self.config.carry_over or self.config.skip_equal_groups):
            self.pool = checkpoint.read_pool(folder.latest)
        checkpoint.prune(folder.checkpoints, self.config.keep_checkpoints, self.best.step)

    @contextmanager
    def saving_when_stopped(self) -> Iterator[None]:
        """A signal interrupts only sampling and scoring, during which the weights are those of a whole step."""
        devices.start_timing()
        with deferred_signals():
            try:
                yield
            except (Stopped, BrokenSync, NoMixedGroups, FunctionError) as stop:
                if isinstance(stop, FunctionError) and stop.key == "policy_loss":  # on one rank, amid the updates
                    raise
                if self.step:
                    self._save()
                    ranks.print0(f"saved step {self.step} in {self._checkpoint(self.step)}")
                self.folder.logs.close()
                ranks.barrier()  # so that all have saved before the first rank to report the error ends them
                raise

    def cases_to_validate(self) -> list[Case]:
        """The validation cases, if the current weights are due for them."""
        if self.step == self.steps:
            is_due = self.unlogged is not None
        else:  # on a resume too, though the step is logged: other rows in a batch can change how the engine rounds
            is_due = self.step % self.config.eval_every == 0
        return self.inputs.data.validation if is_due else []

    def record(self, step: int, rollout: Rollout, metrics: dict[str, float]) -> None:
        """Count the step as trained, and write its samples to rollouts.jsonl."""
        lines, rollout_metrics = describe_rollouts(step, rollout, self.inputs.encoder, self.config)
        self.step = step
        if isinstance(rollout, PooledRollout):
            self.pool = rollout.pool
        self.unlogged = rollout_metrics | metrics | devices.timing_metrics()
        self.folder.logs.append(ROLLOUTS, lines)
        self.collapse_watch.add(rollout.groups)
        devices.start_timing()

    @devices.timed("save")  # not among the phases that a step reports
    def log_and_save(self, validated: list[Group] | None = None) -> None:
        """Log the current step, once it has any validation that is due. Write a checkpoint if it needs one."""
        if self.unlogged is None:
            return
        is_due = self.step > 0 and (self.step % self.config.save_every == 0 or self.step == self.steps)
        if validated is None and self.cases_to_validate():
            if is_due:  # now, since the next step may fail. The validation is added to it later
                self._save()
            return
        metrics = dict(self.unlogged)
        if validated is not None:
            lines, val_metrics = describe_validation(
                self.step, validated, self.config, self.inputs.encoder.verdict_format
            )
            self.folder.logs.append(VERDICTS, lines)
            metrics |= val_metrics
        is_best = self.best.update(self.step, metrics)
        if metrics:
            self.folder.logs.add_metrics(self.step, self.steps, metrics)
            self.folder.write_report(self.inputs)
        self.unlogged = None
        if is_due or is_best:
            self._save()

    def export(self, source: StoredWeights) -> None:
        """Write final/ and best/, with the tensor names of the weights that GRPO began from."""
        folder = self.folder
        responses = responses_shown(self.inputs.data.train, self.config)
        if not self.step:  # so it has had SFT at most
            responses = source.judge_config().get("responses") or responses
        data = self.inputs.data
        model_labels = any(case.verdict and case.verdict.is_label for case in data.train + data.validation)

        def export_step(target: Path, step: int, **record: Any) -> None:
            record |= {"step": step, "responses": responses, "model_labels": model_labels}
            export(self.policy, self.inputs.encoder, source, target, self.config, record, folder.logs.metrics_at(step))

        export_step(folder.final_export, self.step)
        ranks.print0(f"the judge is in {folder.final_export}")
        if step := self.best.step:
            if self._exported_best(self.best.record) != self.best.record:
                checkpoint.load(self._checkpoint(step), self.policy)
                self._set_aside_incomparable_best()
                export_step(folder.best_export, step, best=self.best.record)
            ranks.print0(
                f"of the trained steps, {step} had the best {self.best.recorded_metric}: see {folder.best_export}"
            )
        folder.logs.close()

    def _restore_best(self) -> Best:
        """Take the better of the checkpoint's best step and best/'s, among those whose weights are still there."""
        saved = self.folder.progress.get("best", {})
        records = [self._exported_best(saved), saved if saved and self._checkpoint(saved["step"]).exists() else {}]
        validation = self.inputs.data.validation
        rows = fingerprint(validation)
        candidates = [Best(self.config.best_metric, rows, record) for record in records if record]
        comparable = [best for best in candidates if not best.why_not_comparable()]
        latest = candidates[-1] if candidates else Best(self.config.best_metric, rows, {})
        best = max(comparable, key=lambda best: best.record["reward"], default=latest)
        will_be_logged = validation or not best.metric.startswith("val/")
        if will_be_logged and (change := best.why_not_comparable()):
            warn(
                f"{change}, so from the next validation step {best.step} no longer counts as the best. "
                f"If best/ holds it, that becomes best-step-{best.step}/"
            )
        return best

    def _exported_best(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record of the step in best/. An older export has none, and is known by its step."""
        judge = read_judge_file(self.folder.best_export)
        return judge.get("best") or (record if judge and judge["step"] == record.get("step") else {})

    def _set_aside_incomparable_best(self) -> None:
        """Only a step that is known to be better may replace best/."""
        best = self.folder.best_export
        exported = self._exported_best(self.folder.progress.get("best", {}))
        ranks.barrier()
        if ranks.is_main() and best.exists() and not are_comparable(exported, self.best.record):
            kept = best.with_name(f"best-step-{read_judge_file(best)['step']}")
            if not kept.exists():
                best.rename(kept)

    def _checkpoint(self, step: int) -> Path:
        return checkpoint.path_for(self.folder.checkpoints, step)

    def _save(self) -> None:
        progress = {
            "step": self.step,
            "steps": self.steps,
            "log_bytes": self.folder.logs.sizes(),
            "inputs": self.folder.fingerprints,
            "unlogged": self.unlogged,
            "best": self.best.record,
            "sources": self.folder.sources.digests(),
        }
        if self.saved_step == self.step:  # these weights are on disk already
            checkpoint.write_progress(self._checkpoint(self.step), progress)
        else:
            checkpoint.save(self._checkpoint(self.step), self.policy, self.optimizer, progress, self.pool)
        self.saved_step = self.step
        checkpoint.prune(self.folder.checkpoints, self.config.keep_checkpoints, self.best.step)
