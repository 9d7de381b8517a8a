"""The results as results.json, as results.csv, and as a table for the terminal."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pj.data.verdict_files import as_cell
from pj.evals.benchmark import prefixed
from pj.evals.bootstrap import Metric, Metrics
from pj.evals.panel import Panel
from pj.evals.results import BenchmarkResult
from pj.evals.worries import notes, worries

FORMAT = 1
COLUMNS_AT_ONCE = 3  # in the terminal

Results = Sequence[BenchmarkResult]


def as_json(results: Results, main_judge: str) -> dict[str, Any]:
    """The main judge's metrics are repeated at the top level."""
    judges: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    differences: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        bench = result.bench
        prefix = _prefix(result, results)
        for name, judge in result.by_judge.items():
            entry = judges[name]
            _add(entry, prefixed(prefix, judge.metrics))
            for seed, metrics in judge.by_seed.items():
                entry["by_seed"].setdefault(seed, {}).update(_values(prefixed(prefix, metrics)))
            entry["cases"][bench] = judge.cases
            entry["settings"][bench] = judge.settings
            entry["left_out"][bench] = judge.left_out
            for part in ("confusion", "coverage", "reliability"):
                if table := getattr(judge, part):
                    entry[part][bench] = table
        for name, comparison in result.comparisons.items():
            _add(differences[name], prefixed(prefix, comparison.differences))
            differences[name]["against"][bench] = result.first
            differences[name]["cases"][bench] = comparison.cases
    return {
        "format": FORMAT,
        **{key: judges[main_judge][key] for key in ("metrics", "intervals", "counts")},
        "ckpt": main_judge,
        "cases": next(iter(judges[main_judge]["cases"].values())),
        "worries": worries(results),
        "notes": [f"{result.bench}: {note}" for result in results for note in notes(result)],
        "judges": judges,
        "differences": differences,
        "disagreements": [case for result in results for case in _disagreements(result)],
        "panel": {result.bench: _panel_as_json(result.panel) for result in results if result.panel.kappa},
    }


def as_csv(results: Results) -> str:
    """A row for every figure: each judge's, each difference and each panel's."""
    file = io.StringIO()
    file.write("\ufeff")  # or Excel would assume an older encoding
    table = csv.writer(file)
    table.writerow(["bench", "judge", "metric", "value", "low", "high", "cases"])
    for result in results:
        for judge, metrics in [*_columns(result).items(), ("panel", _panel_metrics(result.panel))]:
            for name, metric in prefixed(_prefix(result, results), metrics).items():
                low, high = metric.interval or (None, None)
                table.writerow(map(as_cell, [result.bench, judge, name, metric.value, low, high, len(metric.cases)]))
    return file.getvalue()


def as_table(result: BenchmarkResult) -> str:
    """Show the headline metrics, and the first one's parts, with a column for each judge and each difference."""
    main = next(iter(result.headlines), "")
    prefixes = () if result.benchmark.papers_rule else (f"{main}/", "preference/spearman/", "compare/system")
    parts = [name for name in result.by_judge[result.first].metrics if name.startswith(prefixes)]
    rows = dict.fromkeys([*result.headlines, *parts])
    columns = []
    for judge, metrics in _columns(result).items():
        sign = "" if judge in result.by_judge else "+"
        columns.append([judge, *(_cell(metrics.get(name), sign) for name in rows)])
    names = [f"{result.bench} [95% interval]", *(f"  {name}" for name in rows)]
    lines = []
    for start in range(0, len(columns), COLUMNS_AT_ONCE):
        shown = [names, *columns[start : start + COLUMNS_AT_ONCE]]
        widths = [max(map(len, column)) for column in shown]
        lines += ["   ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*shown, strict=True)]
    lines += [f"  {name}: {j.left_out.total()} rows left out" for name, j in result.by_judge.items() if j.left_out]
    kappas = result.panel.kappa.get(result.first, {})
    lines += [f"  {name} and {result.first}: kappa {_cell(kappa)}" for name, kappa in kappas.items()]
    lines += [f"  panel: {name} {_cell(metric)}" for name, metric in result.panel.metrics.items()]
    return "\n".join([*lines, *(f"  note: {note}" for note in notes(result))])


def _columns(result: BenchmarkResult) -> dict[str, Metrics]:
    differences = {f"{name} - {result.first}": pair.differences for name, pair in result.comparisons.items()}
    return {name: judge.metrics for name, judge in result.by_judge.items()} | differences


def _disagreements(result: BenchmarkResult) -> Iterator[dict[str, Any]]:
    if_right, if_wrong = result.benchmark.outcome_names
    for comparison in result.comparisons.values():
        for pair in comparison.disagreements:
            right, wrong = (outcome.evidence[0] for outcome in sorted(pair, key=lambda outcome: outcome.is_wrong))
            case = {field: getattr(wrong, field) for field in ("bench", "probe", "row", "id")}
            yield case | {if_right: right.judge, if_wrong: wrong.judge}


def _panel_as_json(panel: Panel) -> dict[str, Any]:
    kappa = {judge: _values(row) for judge, row in panel.kappa.items()}
    intervals = {name: metric.interval for name, metric in _panel_metrics(panel).items()}
    all_wrong = [outcome.evidence[0].id for outcome in panel.all_wrong]
    labelled = {"best_judge": panel.best, "all_wrong_cases": all_wrong} if panel.best else {}
    return {"kappa": kappa, **_values(panel.metrics), **labelled, "intervals": intervals}


def _panel_metrics(panel: Panel) -> Metrics:
    return {f"kappa/{judge}/{other}": row[other] for judge, row in panel.kappa.items() for other in row} | panel.metrics


def _prefix(result: BenchmarkResult, results: Results) -> str:
    """The audit has judgebias's names, so beside it they need a prefix."""
    return "audit/" if result.bench == "audit" and any(other.bench == "judgebias" for other in results) else ""


def _values(metrics: Metrics) -> dict[str, float]:
    return {name: metric.value for name, metric in metrics.items() if metric.is_defined}


def _add(entry: dict[str, Any], metrics: Metrics) -> None:
    entry["metrics"] |= _values(metrics)
    entry["intervals"] |= {name: metric.interval for name, metric in metrics.items() if metric.interval}
    entry["counts"] |= {name: len(metric.cases) for name, metric in metrics.items()}


def _cell(metric: Metric | None, sign: str = "") -> str:
    if metric is None:
        return "-"
    if metric.interval is None:
        return f"{metric.value:g}"
    low, high = metric.interval
    return f"{metric.value:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}] n={len(metric.cases)}"
