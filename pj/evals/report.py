"""The results as report.html, which needs no script or other file."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pj.data.cells import as_list
from pj.data.pages import data_uri, render
from pj.evals import panel
from pj.evals.judgments import Judgment, Outcome, grouped, round_robin
from pj.evals.results import BenchmarkResult, Comparison, JudgeResult
from pj.evals.worries import worries
from pj.images import by_digest
from pj.ranking import LETTERS
from pj.runtime.errors import Skipped

CARDS = 6  # for each judge's failures, for each pair's disagreements, and for the errors that all share
COUNTS = ("compare/labels", "compare/labels_worth")
IN_OTHER_UNITS = ("preference/offset", "preference/mean_error", *COUNTS)


def as_html(results: Sequence[BenchmarkResult], skipped: Sequence[Skipped], failed: Sequence[Skipped]) -> str:
    helpers = {"axis": _axis, "details": _details, "settings": _settings, "systems": _systems}
    cards = {"failures": _failures, "disputes": _disputes, "shared_errors": _shared_errors}
    judges = list(dict.fromkeys(judge for result in results for judge in result.by_judge))
    context = {"results": results, "judges": judges, "skipped": skipped, "failed": failed, "worries": worries(results)}
    names = {"label_counts": COUNTS, "in_other_units": IN_OTHER_UNITS, "panel_descriptions": panel.DESCRIPTIONS}
    return render("evals/report.html", letters=LETTERS, **context, **helpers, **cards, **names)


def _axis(result: BenchmarkResult) -> float:
    """Find the charts' lower limit: 0, or -1 for a negative correlation. The upper limit is 1."""
    drawn = result.headlines.keys() - IN_OTHER_UNITS
    metrics = (metric for judge in result.by_judge.values() for name, metric in judge.metrics.items() if name in drawn)
    return -1 if any(metric.value < 0 for metric in metrics) else 0


def _details(result: BenchmarkResult) -> dict[str, dict[str, str]]:
    """Arrange the metrics named task/metric/part as tables: {title: {row: name}}."""
    tables: dict[str, dict[str, str]] = {}
    for name in (name for judge in result.by_judge.values() for name in judge.metrics if name.count("/") > 1):
        task, measure, part = name.split("/", 2)
        if task == "bias":
            tables.setdefault(f"Change in score, in points: {part}", {})[measure] = name
        elif not measure.startswith("system"):
            tables.setdefault(f"{task}/{measure} by source", {})[part] = name
    return tables


def _settings(result: BenchmarkResult) -> dict[str, list[str]]:
    """Describe each distinct set of settings, and list the judges that had it."""

    def described(name: str) -> str:
        judge = result.by_judge[name]
        settings = judge.judgments[0].settings | {"seeds": list(judge.by_seed)}
        shown = {key: value for key, value in settings.items() if value or key == "temperature"}
        texts = {key: ", ".join(map(str, as_list(value))) for key, value in shown.items() if key != "skipped_rows"}
        return "; ".join(f"{key} {texts[key]}" for key in sorted(texts))

    return grouped(result.by_judge, described)


def _systems(result: BenchmarkResult, prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in result.headlines if name.startswith(prefix)]


def _shared_errors(result: BenchmarkResult) -> list[dict[str, Any]]:
    """Show every judge's reply to the same prompt."""
    by_probe = grouped((j for judge in result.by_judge.values() for j in judge.judgments), lambda j: (j.probe, j.row))
    cards = []
    for wrong in result.panel.all_wrong[:CARDS] if result.panel else []:
        replies = list({j.judge: j for j in reversed(by_probe[wrong.probe, wrong.row])}.values())[::-1]
        outcome = Outcome(True, 0, f"Label: {wrong.label or wrong.target}", [wrong])
        cards.append({"outcomes": [outcome], "panels": [{"images": _thumbnails(wrong), "judgments": replies}]})
    return cards


def _failures(judge: JudgeResult) -> list[dict[str, Any]]:
    return _cards(([outcome] for outcome in judge.outcomes.values() if outcome.is_wrong), judge.judgments)


def _disputes(result: BenchmarkResult, judge: str, comparison: Comparison) -> list[dict[str, Any]]:
    return _cards(comparison.disagreements, result.by_judge[result.first].judgments + result.by_judge[judge].judgments)


def _cards(cases: Iterable[Sequence[Outcome]], judgments: list[Judgment]) -> list[dict[str, Any]]:
    """Show the most severe errors, of each kind in turn, beside any other judge's reply to the same prompt."""
    by_probe = grouped(judgments, lambda j: (j.judge, j.probe, j.row))
    worst_first = sorted(cases, key=lambda outcomes: -max(outcome.severity for outcome in outcomes if outcome.is_wrong))
    kinds = grouped(worst_first, lambda outcomes: (outcomes[0].is_wrong, outcomes[0].kind))
    cards = []
    for outcomes in islice(round_robin(kinds.values()), CARDS):
        panels = []
        for wrong in next(outcome for outcome in outcomes if outcome.is_wrong).evidence:
            others = [outcome.evidence[0].judge for outcome in outcomes if not outcome.is_wrong]
            replies = [wrong, *(j for judge in others for j in by_probe.get((judge, wrong.probe, wrong.row), [])[:1])]
            panels.append(
                {"images": _thumbnails(max(replies, key=lambda j: j.shown is not None)), "judgments": replies}
            )
        cards.append({"outcomes": outcomes, "panels": panels})
    return cards


def _thumbnails(judgment: Judgment) -> list[str]:
    """A judgment that was read from a file has only its images' paths, which are used if their content is the same."""
    images = judgment.shown
    if images is None:
        found = by_digest(map(Path, judgment.image_files))
        images = [image for key, image in found.items() if key in judgment.image_files.values()]
    return list(filter(None, map(data_uri, images)))
