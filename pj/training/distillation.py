"""SFT on a file of verdicts: a stronger judge's texts are the targets, unless they disagree with their labels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from pj import migrate
from pj.case import Case
from pj.data.finished_prompts import is_lopsided
from pj.data.verdict_format import VerdictFormat, in_our_tags
from pj.runtime import ranks
from pj.runtime.errors import LeftOut, Skipped, UnusableRow, UserError

DISAGREES = "its verdict disagrees with its label"
MIN_VERDICTS = 10  # fewer may be lopsided by chance


def distilled(case: Case, verdict_format: VerdictFormat) -> Case:
    """Make a row's earlier verdict its completion, with the responses in the order that its judge saw."""
    verdict = case.verdict
    if verdict is None or verdict.scores is None:
        raise UnusableRow("its judge gave no verdict")
    thinking, _, conclusion = in_our_tags(verdict.text).rpartition("</think>")
    thinking = thinking.removeprefix("<think>").removeprefix("\n")  # the student's prompt opens it
    completion = f"{thinking}</think>{conclusion}" if verdict_format.thinking else conclusion.lstrip()
    scores = verdict_format.parse(completion, case.size)
    if scores is None:
        raise UnusableRow("its `text` is not in this run's verdict format: train with the `prompts` that it was given")
    order = verdict.order or migrate.verdict_order(scores, verdict.scores)
    if sorted(order or ()) != list(range(case.size)):
        raise UnusableRow("it doesn't record the order that its `text` refers to: run its sample.py command again")
    shown = case.select(order or ())
    is_own_rating = verdict.is_label and case.size == 1  # the text of one vote may still contradict a mean ranking
    if not is_own_rating and not _agrees(scores, shown, verdict_format):
        raise LeftOut(DISAGREES)
    return replace(shown, completion=completion)


def describe_distillation(cases: Sequence[Case], skipped: Sequence[Skipped], source: str | list[str]) -> None:
    if any(case.verdict for case in cases):
        disagreeing = sum(row.reason == DISAGREES for row in skipped)
        ranks.print0(f"{source}: {disagreeing} verdicts disagree with their labels, and are left out")


def require_fair_completions(cases: Sequence[Case], source: str | list[str]) -> None:
    """A row's own target names its responses by position, so the responses can't be shuffled."""
    taught = [case for case in cases if case.completion is not None]
    if len(taught) >= MIN_VERDICTS and is_lopsided(taught):
        raise UserError(
            f"{source}: the best response mostly stands in the same position in these targets, so the judge would "
            "learn that position. Mix the positions, or make sample.py's verdicts again without --no-shuffle"
        )


def _agrees(scores: Sequence[float], case: Case, verdict_format: VerdictFormat) -> bool:
    if case.size == 1 and case.rating is not None:
        low, high = verdict_format.scale
        return abs(scores[0] - verdict_format.score_for(case.rating)) <= (high - low) / 8  # half a point of 1 to 5
    truth = case.places
    if len(set(truth)) == 1:
        return len(set(scores)) == 1
    ranked = sorted(zip(truth, scores, strict=False))
    if verdict_format.names_winner(case.size):  # it says nothing about the others
        return max(ranked, key=lambda pair: pair[1])[0] == 0 and len(set(scores)) > 1
    return all(first > second for (better, first), (worse, second) in combinations(ranked, 2) if better < worse)
