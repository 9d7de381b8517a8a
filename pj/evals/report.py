"""The results as results.json, as a table for the terminal, and as report.html, which needs no script or other file."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pj.data.pages import data_uri, render
from pj.evals.bootstrap import Metric, Metrics
from pj.evals.judgments import Judgment, Outcome, grouped, round_robin
from pj.evals.results import BenchmarkResult, Comparison, JudgeResult
from pj.images import by_digest
from pj.ranking import LETTERS
from pj.runtime.errors import Skipped

FORMAT = 1
CARDS = 6  # for each judge's failures, and for each pair's disagreements

Rows = Sequence[Skipped]


def as_json(results: Sequence[BenchmarkResult], main_judge: str, skipped: Rows, failed: Rows) -> dict[str, Any]:
    """The main judge's metrics are repeated at the top level."""
    judges: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    differences: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    disagreements = []
    for result in results:
        bench = result.bench
        is_name_taken = bench == "audit" and any(other.bench == "judgebias" for other in results)
        prefix = "audit/" if is_name_taken else ""
        for name, judge in result.by_judge.items():
            entry = judges[name]
            _add(entry, judge.metrics, prefix)
            for seed, metrics in judge.by_seed.items():
                entry["by_seed"].setdefault(seed, {}).update(_values(metrics, prefix))
            entry["cases"][bench] = judge.cases
            entry["settings"][bench] = judge.judgments[0].settings
            entry["left_out"][bench] = dict(result.left_out[name])
            if judge.coverage:
                entry["coverage"][bench] = [kept._asdict() for kept in judge.coverage]
        for name, comparison in result.comparisons.items():
            _add(differences[name], comparison.differences, prefix)
            differences[name]["against"][bench] = result.first
            differences[name]["cases"][bench] = comparison.cases
            for pair in comparison.disagreements:
                right, wrong = (outcome.evidence[0] for outcome in sorted(pair, key=lambda outcome: outcome.is_wrong))
                case = {field: getattr(wrong, field) for field in ("bench", "probe", "row", "id")}
                disagreements.append(
                    case | dict(zip(result.benchmark.outcome_names, (right.judge, wrong.judge), strict=True))
                )
    return {
        "format": FORMAT,
        "metrics": judges[main_judge]["metrics"],
        "intervals": judges[main_judge]["intervals"],
        "ckpt": main_judge,
        "cases": next(iter(judges[main_judge]["cases"].values())),
        "skipped": [row.to_json() for row in skipped],
        "failed": [call.to_json() for call in failed],
        "notes": [f"{result.bench}: {note}" for result in results for note in result.notes],
        "judges": judges,
        "differences": differences,
        "disagreements": disagreements,
    }


def as_table(result: BenchmarkResult) -> str:
    """Show the headline metrics, and those by source or by seed that belong to them."""
    columns = {name: (judge.metrics, "", judge.cases) for name, judge in result.by_judge.items()}
    columns |= {f"{name} - first": (pair.differences, "+", pair.cases) for name, pair in result.comparisons.items()}
    main = () if result.benchmark.papers_rule else (next(iter(result.headlines), "") + "/", "preference/spearman/")
    parts = [name for name in columns[result.first][0] if name.startswith(main) or name.endswith("/steady")]
    rows = [[f"{result.bench} [95% interval]", *columns]]
    for name in [*result.headlines, *parts]:
        rows.append([f"  {name}", *(_cell(metrics.get(name), sign) for metrics, sign, _ in columns.values())])
    rows.append(["  cases", *(str(cases) for _, _, cases in columns.values())])
    if any(result.left_out.values()):
        counts = [str(by_group.total()) for by_group in result.left_out.values()]
        rows.append(["  rows left out", *counts, *[""] * len(result.comparisons)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for name, comparison in result.comparisons.items():
        lines.append(f"  {name} and {result.first} disagree on {len(comparison.disagreements)}")
    return "\n".join([*lines, *(f"  note: {note}" for note in result.notes)])


def as_html(results: Sequence[BenchmarkResult], skipped: Rows, failed: Rows) -> str:
    helpers = {"axis": _axis, "details": _details, "failures": _failures, "disputes": _disputes}
    judges = list(dict.fromkeys(judge for result in results for judge in result.by_judge))
    context = {"results": results, "judges": judges, "skipped": skipped, "failed": failed, "letters": LETTERS}
    return render("evals/report.html", **context, **helpers)


def _values(metrics: Metrics, prefix: str) -> dict[str, float]:
    return {prefix + name: metric.value for name, metric in metrics.items() if metric.is_defined}


def _add(entry: dict[str, Any], metrics: Metrics, prefix: str) -> None:
    entry["metrics"] |= _values(metrics, prefix)
    entry["intervals"] |= {prefix + name: metric.interval for name, metric in metrics.items()}


def _cell(metric: Metric | None, sign: str) -> str:
    if metric is None:
        return "-"
    low, high = metric.interval or (0, 0)
    return f"{metric.value:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def _axis(result: BenchmarkResult) -> float:
    """Find the charts' lower limit: 0, or -1 for a negative correlation. The upper limit is 1."""
    metrics = (m for judge in result.by_judge.values() for name, m in judge.metrics.items() if name in result.headlines)
    return -1 if any((metric.interval or [0])[0] < 0 for metric in metrics) else 0


def _details(result: BenchmarkResult) -> dict[str, dict[str, dict[str, str]]]:
    """Arrange the metrics named task/metric/part as tables: {title: {row: {column: name}}}."""
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for name in (name for judge in result.by_judge.values() for name in judge.metrics if name.count("/") > 1):
        task, measure, part = name.split("/", 2)
        if task == "bias":
            tables.setdefault("Change in score, in points", {}).setdefault(measure, {})[part] = name
        else:
            tables.setdefault("By source", {}).setdefault(part, {})[f"{task}/{measure}"] = name
    return tables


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
