"""The results as results.json, as a table for the terminal, and as report.html, which needs no script or other file."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pj.data.cases import Skipped
from pj.data.images import digest
from pj.data.pages import data_uri, write_page
from pj.evals.bootstrap import Metric, Metrics, interval, is_defined
from pj.evals.judgments import Judgment, Outcome, grouped, stratified
from pj.evals.results import BenchmarkResult, Comparison, JudgeResult
from pj.reward import LETTERS
from pj.runtime.errors import UnusableRow

FORMAT = 1
CARDS = 6  # for each judge's failures, and for each pair's disagreements


@dataclass(frozen=True)
class Panel:
    """One probe as it was shown, and each judge's judgment of it."""

    images: list[str]
    judgments: list[Judgment]


@dataclass(frozen=True)
class Card:
    outcomes: Sequence[Outcome]
    panels: list[Panel]


def as_json(
    results: Sequence[BenchmarkResult],
    judge: str,
    data: str | None,
    skipped: Sequence[Skipped],
    failed: Sequence[Skipped],
    usage: dict[str, dict[str, int]],
) -> dict[str, Any]:
    """The metrics of the main `judge` are repeated at the top level."""
    judges: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    differences: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    disagreements = []
    for result in results:
        # judgebias and the audit have the same metric names.
        prefix = "audit/" if result.bench == "audit" and any(other.bench == "judgebias" for other in results) else ""
        for name, judge_result in result.by_judge.items():
            entry = judges[name]
            _add(entry, judge_result.metrics, prefix)
            for seed, metrics in judge_result.by_seed.items():
                entry["by_seed"].setdefault(seed, {}).update(_values(metrics, prefix))
            entry["cases"][result.bench] = judge_result.cases
            entry["settings"][result.bench] = judge_result.settings
            if judge_result.coverage:
                entry["coverage"][result.bench] = [kept._asdict() for kept in judge_result.coverage]
            entry["left_out"][result.bench] = dict(result.left_out[name])
        for name, comparison in result.comparisons.items():
            entry = differences[name]
            _add(entry, comparison.differences, prefix)
            entry["against"][result.bench] = result.first
            entry["cases"][result.bench] = comparison.cases
            for pair in comparison.disagreements:
                right, wrong = (outcome.evidence[0] for outcome in sorted(pair, key=lambda outcome: outcome.is_wrong))
                case = {name: getattr(wrong, name) for name in ("bench", "probe", "row", "id")}
                disagreements.append(case | {"right": right.judge, "wrong": wrong.judge})
    main = judges[judge]
    return {
        "format": FORMAT,
        "metrics": main["metrics"],
        "intervals": main["intervals"],
        "ckpt": judge,
        "data": data,
        "cases": next(iter(main["cases"].values())),
        "skipped": [asdict(row) for row in skipped],
        "failed": [asdict(call) for call in failed],
        "notes": [f"{result.bench}: {note}" for result in results for note in result.notes],
        "usage": usage,
        "judges": judges,
        "differences": differences,
        "disagreements": disagreements,
    }


def as_table(result: BenchmarkResult) -> str:
    columns = {judge: (judge_result.metrics, "") for judge, judge_result in result.by_judge.items()}
    for judge, comparison in result.comparisons.items():
        columns["difference" if len(result.by_judge) == 2 else f"{judge} - first"] = (comparison.differences, "+")
    names = list(result.headlines)
    names += [name for name in columns[result.first][0] if name.endswith(("/steady", "/noise"))]
    if not result.benchmark.probes_stand_alone:  # add the first headline by group, and any correlation
        by_group = tuple(f"{name}/" for name in names if name == names[0] or name.endswith("spearman"))
        names += [name for name in columns[result.first][0] if name.startswith(by_group)]
    rows = [[result.bench, *columns]]
    for name in names:
        missing = result.left_out[result.first][name.split("/", 2)[-1]] if name.count("/") > 1 else 0
        cells = [_cell(metrics.get(name), sign) for metrics, sign in columns.values()]
        rows.append([f"  {name}" + (f" ({missing} left out)" if missing else ""), *cells])
    cases = [own.cases for own in result.by_judge.values()] + [own.cases for own in result.comparisons.values()]
    rows.append(["  cases", *map(str, cases)])
    if any(result.left_out.values()):
        counts = [str(own.total()) for own in result.left_out.values()]
        rows.append(["  rows left out", *counts, *[""] * len(result.comparisons)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for judge, comparison in result.comparisons.items():
        lines.append(f"  {judge} and {result.first} disagree on {len(comparison.disagreements)}")
    return "\n".join([*lines, *(f"  note: {note}" for note in result.notes)])


def write_html(
    path: Path, results: Sequence[BenchmarkResult], skipped: Sequence[Skipped], failed: Sequence[Skipped]
) -> None:
    helpers = {"interval": interval, "axis": _axis, "details": _details, "failures": _failures, "disputes": _disputes}
    judges = list(dict.fromkeys(judge for result in results for judge in result.by_judge))
    context = {"results": results, "judges": judges, "skipped": skipped, "failed": failed, "letters": LETTERS}
    write_page(path, "evals/report.html", **context, **helpers)


def _values(metrics: Metrics, prefix: str) -> dict[str, float]:
    return {prefix + name: float(metric[0]) for name, metric in metrics.items() if is_defined(metric)}


def _add(entry: dict[str, Any], metrics: Metrics, prefix: str) -> None:
    entry["metrics"] |= _values(metrics, prefix)
    entry["intervals"] |= {prefix + name: interval(metric) for name, metric in metrics.items()}


def _cell(metric: Metric | None, sign: str) -> str:
    if metric is None:
        return "-"
    low, high = interval(metric)
    return f"{metric[0]:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def _axis(result: BenchmarkResult) -> float:
    """The charts' lower limit: 0, or -1 for a negative correlation. The upper limit is 1."""
    metrics = (m for own in result.by_judge.values() for name, m in own.metrics.items() if name in result.headlines)
    return -1 if any(interval(metric)[0] < 0 for metric in metrics) else 0


def _details(result: BenchmarkResult) -> dict[str, dict[str, dict[str, str]]]:
    """Metrics named task/metric/part, as tables: {title: {row: {column: name}}}."""
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for name in (name for own in result.by_judge.values() for name in own.metrics if name.count("/") > 1):
        task, measure, part = name.split("/", 2)
        if task == "bias":
            tables.setdefault("Change in score, in points", {}).setdefault(measure, {})[part] = name
        else:
            tables.setdefault("By source", {}).setdefault(part, {})[f"{task}/{measure}"] = name
    return tables


def _failures(judge_result: JudgeResult) -> list[Card]:
    """The most severe errors, from each task or perturbation in turn."""
    wrong = [outcome for outcome in judge_result.outcomes.values() if outcome.is_wrong]
    wrong.sort(key=lambda outcome: -outcome.severity)
    return [_card([outcome], {}) for outcome in stratified(wrong, lambda outcome: outcome.kind, CARDS)]


def _disputes(result: BenchmarkResult, judge: str, comparison: Comparison) -> list[Card]:
    """Some of each judge's errors, beside the other judge's replies to the same prompts."""
    pairs = sorted(comparison.disagreements, key=lambda pair: -max(o.severity for o in pair if o.is_wrong))
    both = [*result.by_judge[result.first].judgments, *result.by_judge[judge].judgments]
    by_probe = grouped(both, lambda j: (j.probe, j.row))
    shown = stratified(pairs, lambda pair: f"{pair[0].is_wrong} {pair[0].kind}", CARDS)
    return [_card(pair, by_probe) for pair in shown]


def _card(outcomes: Sequence[Outcome], by_probe: dict[tuple[str, int], list[Judgment]]) -> Card:
    panels = []
    for wrong in next(outcome for outcome in outcomes if outcome.is_wrong).evidence:
        verdicts = []
        for outcome in outcomes:
            candidates = [*outcome.evidence, *by_probe.get((wrong.probe, wrong.row), [])]
            verdicts += [j for j in candidates if (j.judge, j.probe) == (outcome.evidence[0].judge, wrong.probe)][:1]
        panels.append(Panel(_thumbnails(max(verdicts, key=lambda j: j.shown is not None)), verdicts))
    return Card(outcomes, panels)


def _thumbnails(judgment: Judgment) -> list[str]:
    """A judgment loaded from disk has only image paths, which are used if their digests still match."""
    with suppress(UnusableRow):
        if judgment.shown is not None:
            return [data_uri(image) for image in judgment.shown]
        paths = {Path(path): known for path, known in judgment.image_files.items() if Path(path).is_file()}
        return [data_uri(path) for path, known in paths.items() if digest(path) == known]
    return []
