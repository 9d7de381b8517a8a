"""What a judge returns for a case: its replies, read and combined."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from pj.case import Case
from pj.data.verdict_format import VerdictFormat, in_our_tags
from pj.inference.calls import Reply
from pj.inference.expected import Distributions, distributions_in
from pj.ranking import Order, as_letters, places_of, winner_of


@dataclass(frozen=True)
class Vote:
    """One sample from the judge, for one order of the responses."""

    order: list[int]  # the responses as they were shown, by their index in the case
    scores: Sequence[float] | None  # in the case's own order
    text: str


@dataclass(frozen=True)
class Verdict:
    id: str | int
    scores: Sequence[float] | None = None  # in the order given: the mean over the orders. None if unparsed
    ranking: str | None = None
    text: str = ""  # the first parsed vote's full text, including its reasoning
    agreement: float | None = None  # the share of parsed votes that match the most common; None if fewer than two
    votes: list[Vote] = field(default_factory=list)
    error: str | None = None  # why the case wasn't judged
    winner: str | None = None  # the best response's letter; None if several share the top score, or if unparsed
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # the case's own columns, without embedded images
    order: list[int] | None = None  # the responses as `text` refers to them, by their index in the case
    confidence: float | None = None  # with expected scores: the judge's probability for `winner`, or for a single score


def read_scores(
    reply: Reply, responses: int, verdict_format: VerdictFormat
) -> tuple[Sequence[float] | None, Distributions | None]:
    """Read a reply's scores in the order shown. With log-probs they are the means of its distributions."""
    conclusion = reply.conclusion
    if conclusion is None or (verdict_format.patterns and not reply.complete):  # it may end in half a score
        return None, None
    text = in_our_tags(reply.text)
    scores = verdict_format.after_thinking(text if "</think>" in text else f"</think>{text}", responses)
    if not scores or not reply.logprobs:
        return scores, None
    distributions = distributions_in(conclusion, reply.logprobs, responses, verdict_format)
    return distributions.means, distributions


def combine(case: Case, orders: list[Order], replies: list[Reply], verdict_format: VerdictFormat) -> Verdict:
    """Average each order's votes, and then the orders. Unless every order has a vote, there is no verdict."""
    if error := next((reply.error for reply in replies if reply.error), None):
        return Verdict(case.id, error=error, row=case.row)
    votes = []
    distributions = []
    for order, reply in zip(orders, replies, strict=True):
        shown, distribution = read_scores(reply, case.size, verdict_format)
        votes.append(Vote(list(order), shown and [shown[order.index(i)] for i in range(case.size)], reply.text))
        distributions += [(order, distribution)] if distribution else []
    parsed = [vote.scores for vote in votes if vote.scores]
    by_order = {order: [v.scores for v in votes if v.scores and tuple(v.order) == order] for order in orders}
    is_whole = all(by_order.values())
    quoted = next(vote for vote in votes if bool(vote.scores) == is_whole)
    verdict = Verdict(case.id, text=quoted.text, votes=votes, order=quoted.order, row=case.row)
    if not is_whole:
        return verdict
    scores = parsed[0] if len(votes) == 1 else _mean([_mean(part) for part in by_order.values()])
    outcomes = Counter(places_of(v) if case.size > 1 else round(v[0]) if distributions else v[0] for v in parsed)
    chances = [distribution.chance_of([scores[i] for i in order]) for order, distribution in distributions]
    return replace(
        verdict,
        scores=scores,
        ranking=as_letters(places_of(scores)),
        winner=winner_of(scores),
        agreement=max(outcomes.values()) / len(parsed) if len(parsed) > 1 else None,
        confidence=fmean(chances) if chances else None,
    )


def _mean(votes: Sequence[Sequence[float]]) -> list[float]:
    return [round(fmean(column), 12) for column in zip(*votes, strict=True)]  # rounding error mustn't break a tie
