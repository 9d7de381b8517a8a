"""Read a file of verdicts, from sample.py or from elsewhere, as judgments for `preference` and `compare`."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any

from pj.agreement import Scores
from pj.case import Case, EarlierVerdict
from pj.data.cells import as_list, column_name, parse_list, typed_number
from pj.data.verdict_format import rescaled
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named
from pj.evals.judgments import Judgment, Probe, grouped, subject_of
from pj.images import by_digest
from pj.ranking import LETTERS
from pj.runtime.errors import Skipped, UserError

MIN_ROWS_ALIKE = 20  # fewer rows could all be in their own order, or all be judged rightly, by chance
USUAL_SCALES = ((1, 5), (0, 1), (0, 5), (1, 10), (0, 10), (0, 100))  # the first that holds a file's scores is theirs
NO_SCORE = ("", "none", "null", "nan", "n/a", "na", "-")  # as programs and people write a call that failed

Scale = Sequence[float]  # the worst score and the best


def read(
    path: Path, benches: Sequence[str] | None, options: Data, scale: Scale | None, numbers: dict[Hashable, int]
) -> tuple[list[Judgment], list[Skipped]]:
    """`numbers` is shared by all the files, so that a case gets the same row number in each."""
    data = replace(options, sources=[str(path)])
    cases, _ = data.cases(is_quiet=True)  # no judge is shown the rows, so their other columns need no warning
    verdicts = [case.verdict or _scores_in_row(case) for case in cases]
    _refuse_unusable_scores(path, cases, verdicts)
    repeats: Counter[Hashable] = Counter()
    rows = {}
    for case, verdict in zip(cases, verdicts, strict=True):
        subject = subject_of(case, by_digest(case.images), path.parent)
        content = subject, case.question, case.responses
        repeats[content] += 1
        rows[numbers.setdefault((content, repeats[content]), len(numbers))] = verdict, subject

    judge = str(verdicts[0].shown.get("judge") or path.stem)
    settings = {"data": [str(path)], **_scales(path, cases, verdicts, scale)}
    is_in_row_order = all(v.order and list(v.order) == sorted(v.order) and not v.votes for v in verdicts)
    settings["unshuffled"] = is_in_row_order and len(cases) >= MIN_ROWS_ALIKE and cases[0].size > 1
    judgments = []
    skipped = []
    for bench in _benchmarks_for(path, cases, benches):
        probes, unread = benchmark_named(bench).load(replace(data, numbers=list(rows)))
        skipped += unread
        probes = [probe for probe in probes if bench == "compare" or _has_own_label(probe.original)]
        for orders in grouped(probes, lambda probe: (probe.row, probe.name.partition(" ")[2])).values():
            verdict, subject = rows[orders[0].row]
            for probe, scores, text in _answers(orders, verdict):
                as_shown = [scores[i] for i in probe.case.order or [0]] if scores else []
                fields = probe.fields()
                fields |= {"subject": subject, "text": _with_its_order(text, probe, verdict), "settings": settings}
                fields["scores"] = [min(10, max(1, rescaled(s, settings["scale"], (1, 10)))) for s in as_shown] or None
                judgments.append(Judgment(bench, judge, 0, **fields))
    used = {judgment.where for judgment in judgments}
    return judgments, [row for row in dict.fromkeys(skipped) if row.where not in used]


def _benchmarks_for(path: Path, cases: list[Case], benches: Sequence[str] | None) -> list[str]:
    """By default, labelled rows go to `preference`. If some rows have no label, all go to `compare` too."""
    has_label = list(map(_has_own_label, cases))
    by_default = {"preference": any(has_label), "compare": not all(has_label) and cases[0].size > 1}
    chosen = [bench for bench in by_default if (bench in benches if benches else by_default[bench])]
    if not chosen or (chosen == ["preference"] and not any(has_label)):
        raise UserError(
            f"{path}: a file of verdicts can be scored only by `preference`, which needs labels, "
            "or by `compare`, which needs two responses or more"
        )
    return chosen


def _has_own_label(case: Case) -> bool:
    return (len(case.places) > 1 or case.rating is not None) and not (case.verdict and case.verdict.is_label)


def _scores_in_row(case: Case) -> EarlierVerdict:
    """Read `scores`, or score_1, score_2 and so on. A row that lacks any of them counts as unparsed."""
    cells = {column_name(name): cell for name, cell in case.row.items()}
    numbered = {int(name[6:]): cell for name, cell in cells.items() if re.fullmatch(r"score_\d\d?", name)}
    in_order = [numbered.get(number) for number in range(min([1, *numbered]), max([0, *numbered]) + 1)]
    given = as_list(parse_list(cells.get("scores", cells.get("score", in_order))))
    filled = {i: typed_number(cell) for i, cell in enumerate(given) if str(cell).strip().lower() not in NO_SCORE}
    scores = [score for i, score in filled.items() if score is not None and i < case.size]
    if len(scores) < len(filled):
        raise UserError(
            f"{case.where}: its `scores` are {given!r:.100}. Give a number for each of its {case.size} responses, "
            "or leave them empty"
        )
    return EarlierVerdict("", scores if len(scores) == case.size else None, None, {})


def _refuse_unusable_scores(path: Path, cases: list[Case], verdicts: list[EarlierVerdict]) -> None:
    """Stop if a file from elsewhere has no scores, or if its `ranking` is no label and only repeats them."""
    if any(case.verdict for case in cases):
        return
    scored = [(case, verdict.scores) for case, verdict in zip(cases, verdicts, strict=True) if verdict.scores]
    if not scored:
        raise UserError(f"{path}: no row has a number in `scores` for each of its responses")
    columns = {column_name(name) for case in cases for name in case.row}
    if "ranking" not in columns or "row_ranking" in columns:
        return
    agreements = [
        bool(case.places) and case.places[a] < case.places[b]
        for case, scores in scored
        for a, b in permutations(range(case.size), 2)
        if scores[a] > scores[b]
    ]
    is_mostly_tied = len(agreements) < len(scored) / 2
    if all(agreements) and len(scored) >= MIN_ROWS_ALIKE and not is_mostly_tied:
        raise UserError(
            f"{path}: every `ranking` follows from the `scores`. If those are labels, call them `row_ranking`"
        )


def _scales(path: Path, cases: list[Case], verdicts: list[EarlierVerdict], given: Scale | None) -> dict[str, Any]:
    """Find the scores' `scale`, and the `ratings` that its ends stand for. With None, they are fitted to the labels."""
    shown = verdicts[0].shown
    if "scale" in shown:
        return {"scale": shown["scale"], "ratings": shown.get("ratings")}
    scores = [score for verdict in verdicts for score in verdict.scores or ()]
    labels = [case.rating for case in cases if case.rating is not None]
    span = f"{path}: its scores run from {min(scores, default=1):g} to {max(scores, default=1):g}"
    if given and not all(given[0] <= score <= given[1] for score in scores):
        raise UserError(f"{span}, which is off the `scale` in --prompts")
    if given:
        return {"scale": list(given), "ratings": None}
    if not labels:  # only the order of the scores counts
        return {"scale": _scale_of(scores), "ratings": None}
    if _scale_of(labels)[1] != _scale_of(scores)[1]:
        raise UserError(
            f"{span} and its ratings from {min(labels):g} to {max(labels):g}, so their units may differ. "
            'Give the judge\'s scale in a --prompts file, such as {"scale": [1, 10]}'
        )
    return dict.fromkeys(["scale", "ratings"], _scale_of(scores + labels))


def _scale_of(values: list[float]) -> Scale:
    lowest, highest = min(values, default=1), max(values, default=1)
    fitting = [(low, high) for low, high in USUAL_SCALES if low <= lowest and highest <= high]
    return list(fitting[0]) if fitting else [lowest, highest if highest > lowest else lowest + 1]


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


def _with_its_order(text: str, probe: Probe, verdict: EarlierVerdict) -> str:
    """A judge's text names responses by their positions in its prompt, and the report may show another order."""
    if not text or not verdict.order or verdict.votes or list(verdict.order) == list(probe.case.order or [0]):
        return text
    letters = [LETTERS[probe.case.order.index(i)] if i in probe.case.order else "another" for i in verdict.order]
    return f"(The judge saw these responses in the order: {', '.join(letters)}.)\n{text}"
