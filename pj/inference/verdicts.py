"""What a judge returns for a case: its replies, combined."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from pj.case import Case
from pj.data.rankings import places, ranking_from
from pj.data.verdict_format import VerdictFormat
from pj.inference.calls import Reply
from pj.reward import LETTERS


@dataclass(frozen=True)
class Vote:
    """One sample from the judge, for one order of the responses."""

    order: list[int]  # the responses as they were shown, by their index in the case
    scores: Sequence[float] | None  # in the case's own order
    text: str


@dataclass(frozen=True)
class Verdict:
    id: str | int
    scores: Sequence[float] | None = None  # in the order given; the mean over the parsed votes; None if none parsed
    ranking: str | None = None
    text: str = ""  # the first parsed vote's full text, including its reasoning
    agreement: float | None = None  # the share of parsed votes that match the most common; None if fewer than two
    votes: list[Vote] = field(default_factory=list)
    error: str | None = None  # why the case wasn't judged
    winner: str | None = None  # the best response's letter; None if several share the top score, or none parsed
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # the case's own columns, without embedded images
    order: list[int] | None = None  # the responses as `text` refers to them, by their index in the case
    confidence: float | None = None  # with expected scores: the judge's probability for `winner`, or for a single score


def from_replies(case: Case, orders: list[list[int]], replies: list[Reply], verdict_format: VerdictFormat) -> Verdict:
    if error := next((reply.error for reply in replies if reply.error), None):
        return Verdict(case.id, error=error)  # a mean over the other orders would be unbalanced
    votes = []
    beliefs = []
    for order, reply in zip(orders, replies, strict=True):
        belief = reply.belief(case.size, verdict_format)
        shown = belief.means if belief else reply.scores(case.size, verdict_format)
        votes.append(Vote(order, shown and [shown[order.index(i)] for i in range(case.size)], reply.text))
        beliefs += [(order, belief)] if belief else []
    parsed = [vote.scores for vote in votes if vote.scores]
    quoted = next((vote for vote in votes if vote.scores), votes[0])
    verdict = Verdict(case.id, text=quoted.text, votes=votes, order=quoted.order)
    if not parsed:
        return verdict
    scores: Sequence[float] = parsed[0] if len(votes) == 1 else [fmean(column) for column in zip(*parsed, strict=True)]
    counts = Counter(places(vote) if case.size > 1 else tuple(map(round, vote) if beliefs else vote) for vote in parsed)
    chances = [belief.chance_of([scores[i] for i in order]) for order, belief in beliefs]
    return replace(
        verdict,
        scores=scores,
        ranking=ranking_from(scores),
        winner=LETTERS[scores.index(max(scores))] if scores.count(max(scores)) == 1 else None,
        agreement=max(counts.values()) / len(parsed) if len(parsed) > 1 else None,
        confidence=fmean(chances) if chances else None,
    )
