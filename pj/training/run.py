"""A stage of training in progress: the step that it has reached, and how it resumes, logs, saves and exports."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from pj.models.weights import StoredWeights
from pj.policy import Policy
from pj.rollout import Rollout
from pj.runtime import devices, ranks
from pj.runtime.errors import StopAndSave, warn
from pj.runtime.run_folder import checkpoints_in, read_progress
from pj.runtime.watchdog import Stopped, deferred_signals
from pj.samples import Group
from pj.training import checkpoint, logs
from pj.training.best import Best
from pj.training.dataset import most_responses, splits_of
from pj.training.export import export
from pj.training.folder import RunFolder, require_unchanged
from pj.training.logs import METRICS, ROLLOUTS, VERDICTS, is_validated
from pj.training.metrics import describe_rollouts, describe_validation
from pj.training.pool import Pool, uses_pool
from pj.training.position_bias import CollapseWatch


class Run:
    """A stage that saves and resumes. SFT needs no more than this, and keeps only its latest checkpoint."""

    def __init__(
        self, folder: RunFolder, checkpoints: Path, fingerprints: dict[str, Any], policy: Policy, optimizer: Optimizer
    ) -> None:
        """Load the latest of the checkpoints, if there is one, into the policy and the optimizer."""
        self.folder = folder
        self.config = folder.config
        self.checkpoints = checkpoints
        self.fingerprints = fingerprints  # of the inputs, which must not change on a resume
        self.policy = policy
        self.optimizer = optimizer
        self.step = 0  # the last that was trained, counted from 1
        for latest in checkpoints_in(checkpoints)[-1:]:
            progress = read_progress(latest)
            require_unchanged(progress["inputs"], fingerprints, folder.path)
            if "prompts" not in progress["inputs"]:
                warn(f"{latest} is from an earlier version, so the rows can't be checked. They are used as they are")
            checkpoint.load(latest, policy, optimizer)
            self.step = progress["step"]
        self.saved_step = self.step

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
                self.folder.monitor.close()
                ranks.barrier()  # so that all have saved before the first rank to report the error ends them
                raise

    def save(self) -> None:
        self._write_checkpoint({}, Pool())
        checkpoint.prune(self.checkpoints, 1, None)
        self.folder.report.write()

    def _write_checkpoint(self, extras: dict[str, Any], pool: Pool) -> None:
        progress = {"step": self.step, "inputs": self.fingerprints, **extras}
        if self.saved_step == self.step:  # these weights are on disk already
            checkpoint.write_progress(self._checkpoint(self.step), progress)
        else:
            checkpoint.save(self._checkpoint(self.step), self.policy, self.optimizer, progress, pool)
        self.saved_step = self.step

    def _checkpoint(self, step: int) -> Path:
        return checkpoint.path_for(self.checkpoints, step)


class GrpoRun(Run):
    """GRPO also validates, keeps its best step, and may have groups in flight."""

    def __init__(self, folder: RunFolder, policy: Policy, optimizer: Optimizer) -> None:
        super().__init__(folder, folder.checkpoints, folder.fingerprints, policy, optimizer)
        self.inputs = folder.inputs
        self.steps = self.inputs.data.steps
        self.metrics = folder.validation.without_stale(folder.metrics_at(self.step))  # the current step's
        self.collapse_watch = CollapseWatch()
        self.best = Best(folder)
        self.pools = {0: Pool()}  # the groups left in flight after each step, which a PoolSampler adds to
        if self.step and uses_pool(self.config):
            self.pools = {self.step: checkpoint.read_pool(self._checkpoint(self.step))}
        checkpoint.prune(self.checkpoints, self.config.keep_checkpoints, self.best.step)

    def log(self, step: int, rollout: Rollout, update_metrics: dict[str, float]) -> None:
        """Count the step as trained, and log its samples and its metrics."""
        lines, metrics = describe_rollouts(step, rollout, self.inputs.encoder, self.config)
        self.step = step
        self.metrics = metrics | update_metrics | devices.timing_metrics()
        self.best.update(step, self.metrics)
        self.collapse_watch.add(rollout.groups)
        logs.append(self.folder.path / ROLLOUTS, lines)
        logs.append(self.folder.path / METRICS, [{"step": step, **self.metrics}])
        self.folder.monitor.show_step(step, self.steps, self.metrics)
        self.folder.report.write()

    def needs_validation(self) -> bool:
        is_due = self.step % self.config.eval_every == 0 or self.step == self.steps
        return is_due and bool(self.inputs.data.validation) and not is_validated(self.metrics)

    def log_validation(self, groups: list[Group]) -> None:
        """Log the verdicts, and add their metrics to the current step's line."""
        lines, metrics = describe_validation(self.step, groups, self.config, self.inputs.encoder.verdict_format)
        lines, metrics = self.folder.validation.stamped(lines, metrics)
        self.metrics |= metrics
        self.best.update(self.step, self.metrics)
        if self.best.step == self.step:
            self.save()  # before logging, since a resumed run never repeats a logged validation
        logs.append(self.folder.path / VERDICTS, lines)
        logs.replace_last_step(self.folder.path / METRICS, {"step": self.step, **self.metrics})
        self.folder.monitor.show_validation(self.step, self.steps, metrics)
        self.folder.report.write()

    def save_if_due(self) -> None:
        """Save at every save_every steps, at the last step and at a new best."""
        if self.step % self.config.save_every == 0 or self.step in (self.steps, self.best.step):
            self.save()

    def save(self) -> None:
        pool = self.pools[self.step] if uses_pool(self.config) else Pool()
        self._write_checkpoint({"steps": self.steps, "best": self.best.record}, pool)
        checkpoint.prune(self.checkpoints, self.config.keep_checkpoints, self.best.step)

    def export(self, source: StoredWeights) -> None:
        """Write final/ and best/, with the tensor names of the weights that GRPO began from."""
        folder = self.folder
        responses = most_responses(self.inputs.data.train, self.config)
        if not self.step:  # so it has had SFT at most
            responses = source.judge_config().get("responses") or responses
        data = self.inputs.data
        model_labels = any(case.verdict and case.verdict.is_label for case in data.train + data.validation)

        def export_step(target: Path, step: int, **record: Any) -> None:
            record |= {"step": step, "responses": responses, "model_labels": model_labels}
            metrics = folder.validation.without_stale(folder.metrics_at(step)) if data.validation else {}
            card = {"train": splits_of(data.train), "validation": folder.validation.splits, "metrics": metrics}
            export(self.policy, self.inputs.encoder, source, target, self.config, record, card)

        export_step(folder.final_export, self.step)
        ranks.print0(f"the judge is in {folder.final_export}")
        if step := self.best.step:
            if self.best.exported != self.best.record:
                checkpoint.load(self._checkpoint(step), self.policy)
                self.best.set_aside_incomparable_export()
                export_step(folder.best_export, step, best=self.best.record)
            ranks.print0(f"step {step} had the best {self.best.record['metric']}: see {folder.best_export}")
        folder.monitor.close()
