"""report.html: one page that needs no script and no other file. The layout is in the template of that name."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pj.cases import Skipped
from pj.errors import UnusableRow
from pj.evals.bootstrap import interval
from pj.evals.judgments import Judgment, Outcome, grouped, spread
from pj.evals.results import Comparison, Result, Standing
from pj.images import digest
from pj.pages import data_uri, write_page
from pj.reward import LETTERS

CARDS = 6  # for each judge's failures, and for each pair's disagreements


@dataclass(frozen=True)
class Panel:
    """One probe as it was shown, and what each judge made of it."""

    images: list[str]
    judgments: list[Judgment]


@dataclass(frozen=True)
class Card:
    outcomes: Sequence[Outcome]
    panels: list[Panel]


def write(path: Path, results: Sequence[Result], skipped: Sequence[Skipped], failed: Sequence[Skipped]) -> None:
    helpers = {"interval": interval, "axis": _axis, "details": _details, "failures": _failures, "disputes": _disputes}
    judges = list(dict.fromkeys(judge for result in results for judge in result.standings))
    context = {"results": results, "judges": judges, "skipped": skipped, "failed": failed, "letters": LETTERS}
    write_page(path, "evals/report.html", **context, **helpers)


def _axis(result: Result) -> float:
    """Where the charts begin. They end at 1, and only a correlation can be below 0."""
    figures = [
        own.figures[name] for own in result.standings.values() for name in result.headlines if name in own.figures
    ]
    return -1 if any(interval(figure)[0] < 0 for figure in figures) else 0


def _details(result: Result) -> dict[str, dict[str, dict[str, str]]]:
    """Figures named task/metric/part, as tables: {title: {row: {column: name}}}."""
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for name in (name for own in result.standings.values() for name in own.figures if name.count("/") > 1):
        task, metric, part = name.split("/", 2)
        if task == "bias":
            tables.setdefault("Change in score, in points", {}).setdefault(metric, {})[part] = name
        else:
            tables.setdefault("By data set", {}).setdefault(part, {})[f"{task}/{metric}"] = name
    return tables


def _failures(standing: Standing) -> list[Card]:
    """The worst of each task or perturbation in turn."""
    wrong = sorted((outcome for outcome in standing.outcomes.values() if outcome.is_wrong), key=lambda o: -o.severity)
    return [_card([outcome], {}) for outcome in spread(wrong, lambda outcome: outcome.kind, CARDS)]


def _disputes(result: Result, judge: str, comparison: Comparison) -> list[Card]:
    """Some of each judge's errors, with what the other said to the very same prompts."""
    pairs = sorted(comparison.disagreements, key=lambda pair: -max(o.severity for o in pair if o.is_wrong))
    both = [*result.standings[result.first].judgments, *result.standings[judge].judgments]
    by_probe = grouped(both, lambda j: (j.probe, j.row))
    return [_card(pair, by_probe) for pair in spread(pairs, lambda pair: f"{pair[0].is_wrong} {pair[0].kind}", CARDS)]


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
    """A saved judgment has only its row's files, which are used if they still hold the same picture."""
    with suppress(UnusableRow):
        if judgment.shown is not None:
            return [data_uri(image) for image in judgment.shown]
        paths = {Path(path): known for path, known in judgment.image_files.items() if Path(path).is_file()}
        return [data_uri(path) for path, known in paths.items() if digest(path) == known]
    return []
