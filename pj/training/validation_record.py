"""Whether a run's logged validation was on today's rows and with today's reward. Either may change on a resume.

Each change starts a new version. Figures of different versions are never compared, or shown under one name.
"""

import math
from pathlib import Path

from pj.rollout import reward_for
from pj.runtime import ranks
from pj.samples import Sample
from pj.training import logs
from pj.training.dataset import fingerprint, splits_of
from pj.training.inputs import Inputs
from pj.training.logs import METRICS, VERDICTS, Line, is_validated

VERSION = "val_version"  # in a line of metrics.jsonl, once it is above 0


class ValidationRecord:
    def __init__(self, folder: Path, inputs: Inputs, has_same_name: bool) -> None:
        """Every rank must call this."""
        self.inputs = inputs
        self.splits = splits_of(inputs.data.validation)
        self.rows = fingerprint(inputs.data.validation)
        self.has_same_name = has_same_name  # val_data is as the run had it
        lines = ranks.all_gather(logs.read_lines(folder / METRICS) if ranks.is_main() else [])
        validated = [line for line in lines if is_validated(line)]
        self.version: int = validated[-1].get(VERSION, 0) if validated else 0
        current = list(filter(self.is_current, validated))
        if current and inputs.data.validation:  # only the last step's figures and the best one's are used again
            best = max(current, key=lambda line: line.get(inputs.data.config.best_metric) or 0)
            still_hold = [self._still_holds(folder, step) for step in sorted({best["step"], current[-1]["step"]})]
            self.version += not all(ranks.all_gather(still_hold))

    def is_current(self, metrics: Line) -> bool:
        return is_validated(metrics) and metrics.get(VERSION, 0) == self.version

    def without_stale(self, metrics: Line) -> Line:
        """Rename a line's figures of an earlier version, as in val_0/reward."""
        if not is_validated(metrics) or self.is_current(metrics):
            return metrics
        prefix = f"val_{metrics.get(VERSION, 0)}/"
        kept = {name: value for name, value in metrics.items() if name != VERSION}
        return {name.replace("val/", prefix, name.startswith("val/")): value for name, value in kept.items()}

    def stamped(self, verdicts: list[Line], metrics: Line) -> tuple[list[Line], Line]:
        version = {VERSION: self.version} if self.version else {}
        return [line | {"rows": self.rows[:12]} | version for line in verdicts], metrics | version

    def _still_holds(self, folder: Path, step: int) -> bool:
        """Whether a step's verdicts are of today's rows and earn the same rewards, however the reward was edited."""
        data = self.inputs.data
        lines = logs.read_lines(folder / VERDICTS) if ranks.is_main() else []
        mine = [line for line in lines if (line["step"], line.get(VERSION, 0)) == (step, self.version)]
        verdicts = list({line["number"]: line for line in ranks.all_gather(mine)}.values())
        if not verdicts or "rows" not in verdicts[0]:
            return self.has_same_name and len(verdicts) in (0, len(data.validation))
        if verdicts[0]["rows"] != self.rows[:12]:
            return False
        for verdict in verdicts if callable(data.config.reward) else ():  # on every rank, as it may be a collective
            sample = Sample(verdict["token_ids"], [], text=verdict["text"])
            reward, _ = reward_for(sample, data.validation[verdict["number"]], data.config.reward, data.verdict_format)
            if not math.isclose(reward, verdict["reward"], abs_tol=1e-6):
                return False
        return True
