"""A run's metrics.jsonl, and the best step in that log. Every rank holds a copy, and must make the same calls.

The validation rows or the reward may change on a resume. Each change starts a new version of the validation, and
figures of different versions are never compared, or shown under one name.
"""

import math
import re
from contextlib import suppress
from pathlib import Path

from pj.models.weights import StoredWeights
from pj.rollout import reward_for
from pj.runtime import ranks
from pj.runtime.errors import UserError, warn
from pj.runtime.run_folder import checkpoints_in, read_judge_file, step_of
from pj.samples import Sample
from pj.training import logs
from pj.training.dataset import Dataset, fingerprint
from pj.training.folder import BEST_EXPORT, CHECKPOINTS
from pj.training.logs import METRICS, VERDICTS, Line, is_validated

VERSION = "val_version"  # in a line of metrics.jsonl, once it is above 0
OCCASIONAL_METRICS = re.compile(r"(val/)?(reward/.*|commonest_ranking|spearman)|source/.*")  # a step may lack these


class History:
    def __init__(self, folder: Path, data: Dataset, keeps_val_data: bool, earlier_best: Line) -> None:
        self.folder = folder
        self.data = data
        self.best_metric = data.config.best_metric
        self.has_checked_best_metric = False
        self.rows = fingerprint(data.validation)
        self.lines = {line["step"]: line for line in ranks.all_gather(self._on_rank_0(METRICS))}
        validated = list(filter(is_validated, self.lines.values()))
        self.version: int = validated[-1].get(VERSION, 0) if validated else 0
        current = [line["step"] for line in validated if line.get(VERSION, 0) == self.version]
        if current and data.validation:  # only the last step's figures and the best one's are used again
            steps = sorted({max(current, key=self.merit), current[-1]})
            self.version += not all(ranks.all_gather([self._still_holds(step, keeps_val_data) for step in steps]))

        # The best is chosen among the steps whose weights are still there, in a checkpoint or in best/.
        self.earlier_best = earlier_best  # its checkpoint is kept until there is a new best
        self.exported_best = _record_in(folder / BEST_EXPORT)
        steps = list(map(step_of, ranks.all_gather([checkpoints_in(folder / CHECKPOINTS)])[0]))
        if self.counts(self.exported_best):
            steps.append(self.exported_best["step"])
        self.best_step = max([0, *sorted(steps)], key=self.merit) or None
        if (record := earlier_best or self.exported_best) and not self.counts(record):
            warn(
                f"best_metric, the validation rows, the reward or {METRICS} have changed, so the best step is chosen "
                f"again. If best/ holds step {record['step']}, that becomes best-step-{record['step']}/"
            )

    def metrics_at(self, step: int) -> Line:
        """Return a step's line, with any figures of an earlier version renamed, as in val_0/reward."""
        line = self.lines.get(step, {"step": step})
        if not is_validated(line) or line.get(VERSION, 0) == self.version:
            return line
        prefix = f"val_{line.get(VERSION, 0)}/"
        return {re.sub("^val/", prefix, name): value for name, value in line.items() if name != VERSION}

    def merit(self, step: int) -> float:
        """Return the step's best_metric, or minus infinity if it has none. Step 0 is untrained, and never has one."""
        value = self.metrics_at(step).get(self.best_metric)
        return value if step and value is not None and math.isfinite(value) else -math.inf

    def best_record(self) -> Line:
        """Describe the best step, as a checkpoint and best/ store it. Its `reward` is the value of its `metric`."""
        if not self.best_step:
            return {}
        record = {"step": self.best_step, "metric": self.best_metric, "reward": self.merit(self.best_step)}
        return record | {"rows": self.rows, "version": self.version}

    def counts(self, record: Line) -> bool:
        """Whether a stored record of a best step still has the figure that the log gives for today's best_metric."""
        merit = self.merit(record.get("step", 0))
        is_same = record.get("metric", self.best_metric) == self.best_metric and record.get("reward", merit) == merit
        return is_same and merit > -math.inf

    def add(self, step: int, metrics: Line) -> None:
        """Add to the latest step's line in memory, which may make that step the best."""
        self._check_best_metric(metrics)
        self.lines[step] = self.metrics_at(step) | metrics
        if is_validated(metrics) and self.version:
            self.lines[step][VERSION] = self.version
        if self.merit(step) > self.merit(self.best_step or 0):
            self.best_step = step

    def write_validation(self, verdicts: list[Line]) -> None:
        """Log the verdicts of the last validation. Its figures join a line that is already in the file."""
        stamp = {"rows": self.rows[:12]} | ({VERSION: self.version} if self.version else {})
        logs.append(self.folder / VERDICTS, (verdict | stamp for verdict in verdicts))
        logs.rewrite(self.folder / METRICS, self.lines.values())

    def _check_best_metric(self, metrics: Line) -> None:
        """Look for best_metric among the run's first figures of its kind, validation's or training's."""
        chosen = self.best_metric
        alike = [name for name in metrics if name.startswith("val/") == chosen.startswith("val/")]
        if alike and not self.has_checked_best_metric and chosen not in alike:
            message = f"best_metric = {chosen!r} is not among this run's metrics, which are {', '.join(alike)}"
            if not OCCASIONAL_METRICS.fullmatch(chosen):
                raise UserError(f"{message}. Choose one of those")
            warn(f"{message}. Only steps that log it can be the best")
        self.has_checked_best_metric |= bool(alike)

    def _still_holds(self, step: int, keeps_val_data: bool) -> bool:
        """Whether a step's verdicts are of today's rows and earn the same rewards, however the reward was edited."""
        data = self.data
        lines = self._on_rank_0(VERDICTS)
        logged = [line for line in lines if (line["step"], line.get(VERSION, 0)) == (step, self.version)]
        verdicts = list({line["number"]: line for line in ranks.all_gather(logged)}.values())
        if not verdicts or "rows" not in verdicts[0]:
            return keeps_val_data and len(verdicts) in (0, len(data.validation))
        if verdicts[0]["rows"] != self.rows[:12]:
            return False
        for verdict in verdicts if callable(data.config.reward) else ():  # on every rank, as it may be a collective
            sample = Sample(verdict["token_ids"], [], text=verdict["text"])
            reward, _ = reward_for(sample, data.validation[verdict["number"]], data.config.reward, data.verdict_format)
            if not math.isclose(reward, verdict["reward"], abs_tol=1e-6):
                return False
        return True

    def _on_rank_0(self, log: str) -> list[Line]:
        return logs.read_lines(self.folder / log) if ranks.is_main() else []


def _record_in(best: Path) -> Line:
    """Describe the step in best/. This is empty if there is none, or if its weights are damaged."""
    if judge := read_judge_file(best):
        with suppress(UserError):
            StoredWeights(best)
            return judge.get("best") or {"step": judge["step"]}
    return {}
