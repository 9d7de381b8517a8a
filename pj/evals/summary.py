"""The results as results.json, and as a table for the terminal."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pj.cases import Skipped
from pj.evals.bootstrap import Figure, Figures, interval, is_defined
from pj.evals.results import Result

FORMAT = 1


def as_json(
    results: Sequence[Result], judge: str, data: str | None, skipped: Sequence[Skipped], failed: Sequence[Skipped]
) -> dict[str, Any]:
    """The main judge's figures are also at the top."""
    judges: dict[str, Any] = {}
    differences: dict[str, Any] = {}
    disagreements = []
    for result in results:
        # judgebias and the audit share their figures' names.
        prefix = "audit/" if result.bench == "audit" and any(other.bench == "judgebias" for other in results) else ""
        for name, standing in result.standings.items():
            entry = judges.setdefault(
                name, {"metrics": {}, "intervals": {}, "by_seed": {}, "cases": {}, "settings": {}}
            )
            _add(entry, standing.figures, prefix)
            entry["cases"][result.bench], entry["settings"][result.bench] = standing.cases, standing.settings
            for seed, figures in standing.by_seed.items():
                entry["by_seed"].setdefault(seed, {}).update(_values(figures, prefix))
        for name, comparison in result.comparisons.items():
            entry = differences.setdefault(name, {"metrics": {}, "intervals": {}, "against": {}, "cases": {}})
            _add(entry, comparison.differences, prefix)
            entry["against"][result.bench], entry["cases"][result.bench] = result.first, comparison.cases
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
        "judges": judges,
        "differences": differences,
        "disagreements": disagreements,
    }


def as_table(result: Result) -> str:
    columns = {judge: (standing.figures, "") for judge, standing in result.standings.items()}
    for judge, comparison in result.comparisons.items():
        columns["difference" if len(result.standings) == 2 else f"{judge} - first"] = (comparison.differences, "+")
    names = list(result.headlines)
    names += [name for name in columns[result.first][0] if name.endswith(("/steady", "/noise"))]
    rows = [[result.bench, *columns]]
    rows += [[f"  {name}", *(_cell(figures.get(name), sign) for figures, sign in columns.values())] for name in names]
    cases = [own.cases for own in result.standings.values()] + [own.cases for own in result.comparisons.values()]
    rows.append(["  cases", *map(str, cases)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [
        f"  {judge} and {result.first} disagree on {len(c.disagreements)}" for judge, c in result.comparisons.items()
    ]
    return "\n".join([*lines, *(f"  note: {note}" for note in result.notes)])


def _cell(figure: Figure | None, sign: str) -> str:
    if figure is None:
        return "-"
    low, high = interval(figure)
    return f"{figure[0]:{sign}.3f} [{low:{sign}.3f}, {high:{sign}.3f}]"


def _values(figures: Figures, prefix: str) -> dict[str, float]:
    return {prefix + name: float(figure[0]) for name, figure in figures.items() if is_defined(figure)}


def _add(entry: dict[str, Any], figures: Figures, prefix: str) -> None:
    entry["metrics"] |= _values(figures, prefix)
    entry["intervals"] |= {prefix + name: interval(figure) for name, figure in figures.items()}
