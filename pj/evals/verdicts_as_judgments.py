"""Read a file of verdicts, from sample.py or from elsewhere, as judgments for `preference` and `compare`."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import mean
from typing import Any

from pj.case import Case, EarlierVerdict
from pj.data.cells import as_list, column_name, parse_list, typed_number
from pj.data.verdict_format import read_prompts
from pj.evals.benchmark import Data
from pj.evals.benchmarks import benchmark_named
from pj.evals.judgments import Judgment, Probe, out_of_ten, subject_of
from pj.images import by_digest
from pj.ranking import LETTERS
from pj.runtime.errors import Skipped, UserError

MIN_ROWS_ALIKE = 20  # fewer rows could all be in their own order, or all be judged rightly, by chance
USUAL_SCALES = ((1, 5), (0, 1), (0, 5), (1, 10), (0, 10), (0, 100))  # the first that holds a file's scores is theirs
NO_SCORE = ("", "none", "null", "nan", "n/a", "na", "-")  # as programs and people write a call that failed

Scale = Sequence[float]  # the worst score and the best


def read(path: Path, flags: Namespace, numbers: dict[Hashable, int]) -> tuple[list[Judgment], list[Skipped]]:
    """Make the probes that a judge would be shown, and answer them from the file.

    `numbers` is shared by all the files, so that a case gets the same row number in each.
    """
    data = Data([str(path)], flags.columns, max_skipped=flags.max_skipped)
    cases, _ = data.cases(is_quiet=True)  # no judge is shown the rows, so their other columns need no warning
    verdicts = [case.verdict or _scores_in_row(case) for case in cases]
    if not any(case.verdict for case in cases):
        _refuse_unusable_scores(path, cases, verdicts)
    repeats: Counter[Hashable] = Counter()
    rows = {}
    for case, verdict in zip(cases, verdicts, strict=True):
        subject = subject_of(case, by_digest(case.images), path.parent)
        content = subject, case.question, case.responses
        repeats[content] += 1
        rows[numbers.setdefault((content, repeats[content]), len(numbers))] = verdict, subject

    judge = str(verdicts[0].shown.get("judge") or path.stem)
    scale, ratings = _scales(path, cases, verdicts, read_prompts(flags.prompts).scale)
    is_in_row_order = all(v.order and list(v.order) == sorted(v.order) and not v.votes for v in verdicts)
    unshuffled = is_in_row_order and len(cases) >= MIN_ROWS_ALIKE and cases[0].size > 1
    settings = {"data": [str(path)], "scale": scale, "ratings": ratings, "unshuffled": unshuffled}
    judgments = []
    skipped = []
    for bench in _benchmarks_for(path, cases, flags.bench):
        probes, unread = benchmark_named(bench).load(replace(data, numbers=list(rows)))
        skipped += unread
        for probe in probes:
            verdict, subject = rows[probe.row]
            if (bench == "compare" or _has_own_label(probe.original)) and (answer := _answer(probe, verdict)):
                scores, text = answer
                judgment = probe.judgment(bench, judge, 0, text, settings)
                judgments.append(replace(judgment, subject=subject, scores=out_of_ten(scores, scale) or None))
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


def _scales(path: Path, cases: list[Case], verdicts: list[EarlierVerdict], given: Scale | None) -> tuple[Scale, Any]:
    """Find the scores' scale, and the ratings that its ends stand for. With None, those are fitted to the labels."""
    shown = verdicts[0].shown
    if "scale" in shown:
        return shown["scale"], shown.get("ratings")
    scores = [score for verdict in verdicts for score in verdict.scores or ()]
    labels = [case.rating for case in cases if case.rating is not None]
    if given and all(given[0] <= score <= given[1] for score in scores):
        return list(given), None
    if not given and not labels:  # only the order of the scores counts
        return _scale_of(scores), None
    if not given and _scale_of(labels)[1] == _scale_of(scores)[1]:
        return _scale_of(scores + labels), _scale_of(scores + labels)
    raise UserError(
        f"{path}: its scores run from {min(scores, default=1):g} to {max(scores, default=1):g}, which fits neither "
        'its ratings nor a given scale. Give the judge\'s in a --prompts file, such as {"scale": [1, 10]}'
    )


def _scale_of(values: list[float]) -> Scale:
    lowest, highest = min(values, default=1), max(values, default=1)
    fitting = [(low, high) for low, high in USUAL_SCALES if low <= lowest and highest <= high]
    return list(fitting[0]) if fitting else [lowest, highest if highest > lowest else lowest + 1]


def _answer(probe: Probe, verdict: EarlierVerdict) -> tuple[list[float], str] | None:
    """Give the probe's scores and text. A pair takes the votes that saw it in this order, if the orders are known."""
    order = list(probe.case.order or [0])
    if len(order) == 2 and (verdict.votes or verdict.order):
        votes = verdict.votes or [{"order": verdict.order, "scores": verdict.scores}]
        votes = [vote for vote in votes if vote["order"].index(order[0]) < vote["order"].index(order[1])]
    else:  # the verdict answers only the first of the two orders
        votes = [] if probe.name.startswith("seen_reversed") else [{"scores": verdict.scores}]
    if not votes:
        return None
    parsed = [vote["scores"] for vote in votes if vote["scores"]]
    text = votes[0].get("text", verdict.text)
    if text and verdict.order and not verdict.votes and list(verdict.order) != order:
        # The text names the responses by their positions in its own prompt, and the report shows another order.
        letters = [LETTERS[order.index(i)] if i in order else "another" for i in verdict.order]
        text = f"(The judge saw these responses in the order: {', '.join(letters)}.)\n{text}"
    return [mean(scores[i] for scores in parsed) for i in order if parsed], text
