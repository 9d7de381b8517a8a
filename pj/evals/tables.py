"""The results as results.json, as results.csv, and as a table for the terminal."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pj.data.verdict_files import as_cell
from pj.evals.bootstrap import Metric, Metrics
from pj.evals.panel import Panel
from pj.evals.results import BenchmarkResult
from pj.evals.worries import worries
from pj.runtime.errors import Skipped

FORMAT = 1
COLUMNS_AT_ONCE = 3  # in the terminal

Results = Sequence[BenchmarkResult]
Rows = Sequence[Skipped]


def as_json(results: Results, main_judge: str, skipped: Rows, failed: Rows) -> dict[str, Any]:
    """The main judge's metrics are repeated at the top level."""
    judges: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    differences: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    disagreements = []
    for result in results:
        bench = result.bench
        prefix = _prefix(result, results)
        for name, judge in result.by_judge.items():
            entry = judges[name]
            _add(entry, judge.metrics, prefix)
            for seed, metrics in judge.by_seed.items():
                entry["by_seed"].setdefault(seed, {}).update(_values(metrics, prefix))
            entry["cases"][bench] = judge.cases
            entry["settings"][bench] = judge.judgments[0].settings
            entry["left_out"][bench] = dict(result.left_out[name])
            if judge.confusion:
                entry["confusion"][bench] = judge.confusion
            if judge.coverage:
                entry["coverage"][bench] = [point._asdict() for point in judge.coverage]
                entry["reliability"][bench] = [point._asdict() for point in judge.reliability]
        for name, comparison in result.comparisons.items():
            _add(differences[name], comparison.differences, prefix)
            differences[name]["against"][bench] = result.first
            differences[name]["cases"][bench] = comparison.cases
            for pair in comparison.disagreements:
                right, wrong = (outcome.evidence[0] for outcome in sorted(pair, key=lambda outcome: outcome.is_wrong))
                case = {field: getattr(wrong, field) for field in ("bench", "probe", "row", "id")}
                sides = zip(result.benchmark.outcome_names, (right.judge, wrong.judge), strict=True)
                disagreements.append(case | dict(sides))
    return {
        "format": FORMAT,
        **{key: judges[main_judge][key] for key in ("metrics", "intervals", "counts")},
        "ckpt": main_judge,
        "cases": next(iter(judges[main_judge]["cases"].values())),
        "skipped": [row.to_json() for row in skipped],
        "failed": [call.to_json() for call in failed],
        "worries": worries(results),
        "notes": [f"{result.bench}: {note}" for result in results for note in result.notes],
        "judges": judges,
        "differences": differences,
        "disagreements": disagreements,
        "panel": {result.bench: _panel_as_json(result.panel) for result in results if result.panel},
    }


def as_csv(results: Results) -> str:
    """A row for every figure: each judge's, each difference and each panel's."""
    file = io.StringIO("\ufeff")  # or Excel would assume an older encoding
    file.seek(1)
    table = csv.writer(file)
    table.writerow(["bench", "judge", "metric", "value", "low", "high", "cases"])
    for result in results:
        columns = _columns(result) | ({"panel": _panel_metrics(result.panel)} if result.panel else {})
        for judge, metrics in columns.items():
            for name, metric in metrics.items():
                figures = [metric.value, *(metric.interval or (None, None)), len(metric.cases)]
                table.writerow(map(as_cell, [result.bench, judge, _prefix(result, results) + name, *figures]))
    return file.getvalue()


def as_table(result: BenchmarkResult) -> str:
    """Show the headline metrics, and those by source or by seed that belong to them."""
    columns = _columns(result)
    by_source = next(iter(result.headlines), "") + "/", "preference/spearman/"
    prefixes = () if result.benchmark.papers_rule else (*by_source, "compare/system")  # mllm-judge has too many
    parts = [name for name in columns[result.first] if name.startswith(prefixes) or name.endswith("/steady")]
    lines = []
    for start in range(0, len(columns), COLUMNS_AT_ONCE):
        judges = list(columns)[start : start + COLUMNS_AT_ONCE]
        rows = [[f"{result.bench} [95% interval]", *judges]]
        for name in dict.fromkeys([*result.headlines, *parts]):
            cells = (_cell(columns[judge].get(name), "" if judge in result.by_judge else "+") for judge in judges)
            rows.append([f"  {name}", *cells])
        if any(result.left_out.values()):
            rows.append(
                ["  rows left out", *(str(result.left_out[j].total()) if j in result.left_out else "" for j in judges)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, *_about_the_judges(result), *(f"  note: {note}" for note in result.notes)])


def _about_the_judges(result: BenchmarkResult) -> Iterator[str]:
    for name, comparison in result.comparisons.items():
        kappa = f", with a kappa of {result.panel.kappa[name][result.first].value:.2f}" if result.panel else ""
        outcome = f'the outcome "{result.benchmark.outcome_names[1]}"'
        yield f"  {name} and {result.first} disagree on {outcome} in {len(comparison.disagreements)} cases{kappa}"
    for name, metric in result.panel.metrics.items() if result.panel else ():
        yield f"  panel: {name} {_cell(metric, '')}"


def _columns(result: BenchmarkResult) -> dict[str, Metrics]:
    differences = {f"{name} - {result.first}": pair.differences for name, pair in result.comparisons.items()}
    return {name: judge.metrics for name, judge in result.by_judge.items()} | differences


def _panel_as_json(panel: Panel) -> dict[str, Any]:
    kappa = {judge: _values(row, "") for judge, row in panel.kappa.items()}
    intervals = {name: metric.interval for name, metric in _panel_metrics(panel).items()}
    labelled = {"best_judge": panel.best, "all_wrong_cases": [j.id for j in panel.all_wrong]} if panel.best else {}
    return {"kappa": kappa, **_values(panel.metrics, ""), **labelled, "intervals": intervals}


def _panel_metrics(panel: Panel) -> Metrics:
    return {f"kappa/{judge}/{other}": row[other] for judge, row in panel.kappa.items() for other in row} | panel.metrics


def _prefix(result: BenchmarkResult, results: Results) -> str:
    """The audit has judgebias's names, so beside it they need a prefix."""
    return "audit/" if result.bench == "audit" and any(other.bench == "judgebias" for other in results) else ""


def _values(metrics: Metrics, prefix: str) -> dict[str, float]:
    return {prefix + name: metric.value for name, metric in metrics.items() if metric.is_defined}


def _add(entry: dict[str, Any], metrics: Metrics, prefix: str) -> None:
    entry["metrics"] |= _values(metrics, prefix)
    entry["intervals"] |= {prefix + name: metric.interval for name, metric in metrics.items() if metric.interval}
    entry["counts"] |= {prefix + name: len(metric.cases) for name, metric in metrics.items()}


def _cell(metric: Metric | None, sign: str) -> str:
    if metric is None:
        return "-"
    if metric.interval is None:
        return f"{metric.value:g}"
    low, high = metric.interval
    return f"{metric.value:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}] n={len(metric.cases)}"
