"""Which trained step has had the highest `best_metric`."""

import math
import re
from typing import Any

from pj.runtime.errors import UserError, warn

OCCASIONAL_METRICS = re.compile(r"(val/)?(reward/.*|commonest_ranking|spearman)|source/.*")  # a step may lack these


def are_comparable(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two of Best's records hold the same metric, on the same rows."""
    if not one or not other:
        return False
    return not Best(other["metric"], other["rows"], one).why_not_comparable()


class Best:
    def __init__(self, metric: str, validation_rows: str, saved: dict[str, Any]) -> None:
        """`validation_rows` is their fingerprint, and `saved` a checkpoint's copy of `record`."""
        self.metric = metric
        self.validation_rows = validation_rows
        self.record = saved  # step, metric, its value as `reward`, and `rows`; empty until there is a best
        self.has_checked_name = False

    @property
    def step(self) -> int | None:
        return self.record.get("step")

    def why_not_comparable(self) -> str | None:
        """Why the recorded figure can't be compared with new ones, if it can't."""
        if not self.record:
            return None
        if self.record["metric"] != self.metric:
            return "best_metric has changed"
        if self.metric.startswith("val/") and self.record["rows"] != self.validation_rows:
            return "the validation rows have changed"
        return None

    def update(self, step: int, metrics: dict[str, Any]) -> None:
        """Record the step if it is the best so far. Step 0 is not a candidate."""
        self._check_name(metrics)
        value = metrics.get(self.metric)
        if not step or value is None or not math.isfinite(value):
            return
        if not self.record or self.why_not_comparable() or value > self.record["reward"]:
            self.record = {"step": step, "metric": self.metric, "reward": value, "rows": self.validation_rows}

    def _check_name(self, metrics: dict[str, float]) -> None:
        """Look for the metric among the run's first figures of its kind, validation's or training's."""
        alike = [name for name in metrics if name.startswith("val/") == self.metric.startswith("val/")]
        if not alike or self.has_checked_name:
            return
        self.has_checked_name = True
        if self.metric in alike:
            return
        message = f"best_metric = {self.metric!r} is not among this run's metrics, which are {', '.join(alike)}"
        if not OCCASIONAL_METRICS.fullmatch(self.metric):
            raise UserError(f"{message}. Choose one of those")
        warn(f"{message}. Only steps that log it can be the best")
