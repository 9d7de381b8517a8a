"""Read a file of verdicts, from sample.py or from elsewhere, as judgments for `preference` and `compare`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pj.case import Case, EarlierVerdict
from pj.data.cells import as_list, as_number, filled_cells, gather_numbered, parse_list
from pj.data.columns import Columns
from pj.data.rows import read_cases
from pj.data.verdict_format import rescaled
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named
from pj.evals.judgments import Judgment, Probe, grouped
from pj.ranking import places_of
from pj.runtime.errors import Skipped, UserError

BENCHMARKS = ("preference", "compare")
MIN_ROWS_ALIKE = 20  # fewer rows could all be in their own order, or all be judged rightly, by chance

Scores = Sequence[float] | None  # in the row's order


def read(
    path: Path, benches: Sequence[str] | None, columns: Columns, max_skipped: float
) -> tuple[list[Judgment], list[Skipped]]:
    """By default, labelled rows go to `preference`. If some rows have no label, all go to `compare` too."""
    cases, _ = read_cases(str(path), "judging", columns, is_quiet=True)
    verdicts = [case.verdict or _scores_in_row(case) for case in cases]
    has_label = [_has_own_label(case) for case in cases]
    if len(cases) >= MIN_ROWS_ALIKE and all(_repeats_its_scores(*pair) for pair in zip(cases, verdicts, strict=True)):
        raise UserError(
            f"{path}: every `ranking` follows from the `scores`. If those are labels, call them `row_ranking`"
        )
    by_default = {"preference": any(has_label), "compare": not all(has_label) and cases[0].size > 1}
    chosen = [bench for bench in BENCHMARKS if (bench in benches if benches else by_default[bench])]
    if not chosen or (chosen == ["preference"] and not any(has_label)):
        raise UserError(
            f"{path}: verdicts serve `preference` if rows have labels, and `compare` if they have two responses"
        )

    shown = verdicts[0].shown
    values = [score for verdict in verdicts for score in verdict.scores or ()]
    values += [case.rating for case in cases if case.rating is not None]
    scale = shown.get("scale") or [min(values, default=1), max(values, default=1) + (len(set(values)) < 2)]
    is_in_row_order = all(v.order and list(v.order) == sorted(v.order) and not v.votes for v in verdicts)
    settings: dict[str, Any] = {
        "data": [str(path)],
        "ratings": shown.get("ratings", None if "scale" in shown else scale),
    }
    settings["unshuffled"] = is_in_row_order and len(cases) >= MIN_ROWS_ALIKE and cases[0].size > 1
    judgments = []
    skipped = []
    for bench in chosen:
        probes, unread = benchmark_named(bench).load(Data([str(path)], columns, max_skipped=max_skipped, is_quiet=True))
        skipped += unread
        probes = [probe for probe in probes if bench == "compare" or has_label[probe.row]]
        for orders in grouped(probes, lambda probe: (probe.row, probe.name.partition(" ")[2])).values():
            verdict = verdicts[orders[0].row]
            for probe, scores, text in _answers(orders, verdict):
                as_shown = [scores[i] for i in probe.case.order or [0]] if scores else []
                fields = probe.fields()
                fields |= {"text": text, "settings": settings}
                fields["scores"] = [min(10, max(1, rescaled(score, scale, (1, 10)))) for score in as_shown] or None
                judgments.append(Judgment(bench, str(shown.get("judge") or path.stem), 0, **fields))
    return judgments, list(dict.fromkeys(skipped))


def _has_own_label(case: Case) -> bool:
    return (len(case.places) > 1 or case.rating is not None) and not (case.verdict and case.verdict.is_label)


def _repeats_its_scores(case: Case, verdict: EarlierVerdict) -> bool:
    return not case.verdict and "ranking" in case.row and case.places == places_of(verdict.scores or ())


def _scores_in_row(case: Case) -> EarlierVerdict:
    """Read `scores`, or score_1, score_2 and so on. A row with none counts as unparsed."""
    cells = filled_cells(case.row)
    gather_numbered(cells, "score")
    given = as_list(parse_list(cells.get("scores", cells.get("score"))))
    scores = [score for score in map(as_number, given) if score is not None]
    if given and not len(given) == len(scores) == case.size:
        raise UserError(
            f"{case.where}: its `scores` are {given!r:.100}. Give a number for each of its {case.size} responses"
        )
    return EarlierVerdict("", scores or None, None, {})


def _answers(orders: list[Probe], verdict: EarlierVerdict) -> Iterator[tuple[Probe, Scores, str]]:
    """Answer each order of a pair by the votes that saw it so. Anything else is answered once, by the mean scores."""
    if orders[0].case.size != 2 or not (verdict.votes or verdict.order):
        yield orders[0], verdict.scores, verdict.text
        return
    votes = verdict.votes or [{"order": verdict.order, "scores": verdict.scores}]
    for probe in orders:
        first, second = probe.case.order
        if alike := [vote for vote in votes if vote["order"].index(first) < vote["order"].index(second)]:
            parsed = [vote["scores"] for vote in alike if vote["scores"]]
            yield probe, list(map(fmean, zip(*parsed, strict=True))), alike[0].get("text", verdict.text)
