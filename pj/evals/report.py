"""The results as report.html, which needs no script or other file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pj.data.cells import as_list
from pj.data.pages import data_uri, render
from pj.evals import panel
from pj.evals.judgments import Judgment, Outcome, grouped, round_robin
from pj.evals.results import BenchmarkResult
from pj.evals.worries import notes
from pj.images import by_digest
from pj.ranking import LETTERS

CARDS = 6  # for each judge's failures, for each pair's disagreements, and for the errors that all share
COUNTS = ("compare/labels", "compare/labels_worth")
IN_OTHER_UNITS = ("preference/offset", "preference/mean_error", *COUNTS)

Card = dict[str, Any]  # one case's outcomes, and a panel of images and replies for each prompt


def as_html(results: Sequence[BenchmarkResult], summary: dict[str, Any]) -> str:
    """`summary` is the content of results.json."""
    functions = {"axis": _axis, "details": _details, "settings": _settings, "systems": _systems, "cards": _cards}
    names = {"label_counts": COUNTS, "in_other_units": IN_OTHER_UNITS, "panel_descriptions": panel.DESCRIPTIONS}
    judges = list(summary["judges"])
    context = {"results": results, "summary": summary, "judges": judges, "notes": notes, "letters": LETTERS}
    return render("evals/report.html", **context, **functions, **names)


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
        settings = judge.settings | {"seeds": list(judge.by_seed), "skipped_rows": None}
        shown = sorted(key for key, value in settings.items() if value or key == "temperature")
        return "; ".join(f"{key} {', '.join(map(str, as_list(settings[key])))}" for key in shown)

    return grouped(result.by_judge, described)


def _systems(result: BenchmarkResult, prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in result.headlines if name.startswith(prefix)]


def _cards(result: BenchmarkResult, cases: Iterable[Sequence[Outcome]], judges: Iterable[str]) -> Iterator[Card]:
    """Show the most severe errors, of each kind in turn, beside these judges' replies to the same prompts."""

    def error_in(outcomes: Sequence[Outcome]) -> Outcome:
        return next(outcome for outcome in outcomes if outcome.is_wrong)

    replies = grouped((j for judge in judges for j in result.by_judge[judge].judgments), lambda j: (j.probe, j.row))
    worst_first = sorted(cases, key=lambda outcomes: -error_in(outcomes).severity)
    kinds = grouped(worst_first, lambda outcomes: (outcomes[0].is_wrong, outcomes[0].kind))
    for outcomes in islice(round_robin(kinds.values()), CARDS):
        panels = []
        for wrong in error_in(outcomes).evidence:
            by_judge = grouped([wrong, *replies[wrong.probe, wrong.row]], lambda j: j.judge)
            shown = [of_each_seed[0] for of_each_seed in by_judge.values()]
            panels.append({"images": _thumbnails(max(shown, key=lambda j: j.shown is not None)), "judgments": shown})
        yield {"outcomes": outcomes, "panels": panels}


def _thumbnails(judgment: Judgment) -> list[str]:
    """A judgment that was read from a file has only its images' paths, which are used if their content is the same."""
    images = judgment.shown
    if images is None:
        found = by_digest(map(Path, judgment.image_files))
        images = [image for key, image in found.items() if key in judgment.image_files.values()]
    return list(filter(None, map(data_uri, images)))
