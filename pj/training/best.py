"""Which trained step has had the highest `best_metric`. Figures count only on the same metric and validation."""

import math
import re
from pathlib import Path
from typing import Any

from pj import migrate
from pj.models.weights import StoredWeights
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.run_folder import read_judge_file
from pj.training import checkpoint
from pj.training.folder import RunFolder

Record = dict[str, Any]  # step, metric, its value as `reward`, and the validation's rows and version. Or empty

OCCASIONAL_METRICS = re.compile(r"(val/)?(reward/.*|commonest_ranking|spearman)|source/.*")  # a step may lack these


class Best:
    def __init__(self, folder: RunFolder) -> None:
        """Take the better of the checkpoint's best step and best/'s, among those whose weights are still there."""
        self.folder = folder
        self.metric = folder.config.best_metric
        self.validation = folder.validation
        self.has_checked_name = False
        saved = self._completed(folder.progress.get("best", {}))
        exported = migrate.exported_best(read_judge_file(folder.best_export), saved)
        self.exported = self._completed(exported) if _is_whole(folder.best_export) else {}
        has_weights = saved and checkpoint.path_for(folder.checkpoints, saved["step"]).exists()
        records = [self.exported, saved] if has_weights else [self.exported]
        self.record = max(filter(self._counts, records), key=lambda record: record["reward"], default=records[-1])
        will_be_logged = folder.inputs.data.validation or not self.metric.startswith("val/")
        if self.record and will_be_logged and not self._counts(self.record):
            warn(
                f"best_metric, the validation rows or the reward have changed, so step {self.step} no longer counts as "
                f"the best. If best/ holds it, that becomes best-step-{self.step}/"
            )

    @property
    def step(self) -> int | None:
        return self.record.get("step")

    def update(self, step: int, metrics: dict[str, Any]) -> None:
        """Record the step if it is the best so far. Step 0 is not a candidate."""
        self._check_name(metrics)
        value = metrics.get(self.metric, math.nan)
        is_candidate = step and value is not None and math.isfinite(value)
        if is_candidate and (not self._counts(self.record) or value > self.record["reward"]):
            self.record = {"step": step, "metric": self.metric, "reward": value}
            self.record |= {"rows": self.validation.rows, "version": self.validation.version}

    def set_aside_incomparable_export(self) -> None:
        """Only a step that is known to be better may replace best/."""
        export = self.folder.best_export
        if _is_whole(export) and ranks.is_main() and not (self._counts(self.exported) and self._counts(self.record)):
            kept = export.with_name(f"best-step-{read_judge_file(export)['step']}")
            if not kept.exists():
                export.rename(kept)

    def _counts(self, record: Record) -> bool:
        is_same = (record.get("rows"), record.get("version", 0)) == (self.validation.rows, self.validation.version)
        return record.get("metric") == self.metric and (is_same or not self.metric.startswith("val/"))

    def _completed(self, record: Record) -> Record:
        """If a record doesn't say which rows it is from, they are those that the stored config names."""
        is_unknown = record and record["rows"] is None
        return record | {"rows": self.validation.rows} if is_unknown and self.validation.has_same_name else record

    def _check_name(self, metrics: dict[str, float]) -> None:
        """Look for the metric among the run's first figures of its kind, validation's or training's."""
        alike = [name for name in metrics if name.startswith("val/") == self.metric.startswith("val/")]
        if alike and not self.has_checked_name and self.metric not in alike:
            message = f"best_metric = {self.metric!r} is not among this run's metrics, which are {', '.join(alike)}"
            if not OCCASIONAL_METRICS.fullmatch(self.metric):
                raise UserError(f"{message}. Choose one of those")
            warn(f"{message}. Only steps that log it can be the best")
        self.has_checked_name |= bool(alike)


def _is_whole(export: Path) -> bool:
    """Whether an export is there, and its weights can be read."""
    try:
        return export.exists() and bool(StoredWeights(export).tensors)
    except UserError:
        return False
