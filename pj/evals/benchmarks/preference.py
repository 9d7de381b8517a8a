"""Does the judge agree with your labels: rankings of several responses, or ratings of one?"""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from pj.case import Case
from pj.data.verdict_format import VerdictFormat, rescaled
from pj.evals.benchmark import Benchmark, by_group, from_cases, order_consistency, prefixed
from pj.evals.bootstrap import MISSING, Bootstrap, Metrics
from pj.evals.judgments import (
    BOTH_ORDERS,
    Choice,
    Judgment,
    Judgments,
    Outcome,
    Probe,
    choices_in,
    in_both_orders,
    of_probes,
    scale_of,
    with_their_reverses,
)
from pj.ranking import as_letters_with_ties, places_of
from pj.runtime.errors import LeftOut

RATED = "rated"
DESCRIPTIONS = {
    "accuracy": "The share of pairs that the judge ranks as the labels do, over both orders. Ties must match.",
    "accuracy_without_ties": "The same, without the pairs that are labelled as ties.",
    "kappa": "Agreement with the labels beyond chance: 0 is none, and 1 is full.",
    "kappa_of_ratings": "The same for the rated cases, where others are ranked.",
    "ties": "Pairs that the judge scores equally.",
    "order_consistency": "The ranking is the same when the responses are shown in reverse.",
    "spearman": "Rank correlation of the judge's scores with the ratings.",
    "pearson": "Linear correlation of the same.",
    "offset": "The judge's rating less the label, on average, in the labels' units.",
    "mean_error": "The mean size of that difference.",
    "unparsed": "Verdicts that break the format. They are errors, or for ratings widen the intervals.",
}


class Ratings(NamedTuple):
    """The rated cases, in the labels' units."""

    judged: list[float]  # MISSING where the verdict is unparsed
    labels: list[float]
    low: float  # these two are the ratings that the ends of the judge's scale stand for
    high: float


def probes_of(case: Case, row: int, group: str, in_pairs: bool = False) -> list[Probe]:
    """A target is the label for the responses as shown, such as B>A=C, or the rating."""
    if case.size == 1 and case.rating is not None:
        return [Probe(RATED, row, case, case, repr(case.rating), group)]
    if len(case.places) < 2:
        raise LeftOut(f"it has no label: give {'a number as `rating`' if case.size == 1 else 'a `ranking`'}")
    shown = in_both_orders(case.without_ties().best(2) if in_pairs else case, "order", row)
    orders = zip(BOTH_ORDERS, shown, strict=False)
    return [Probe(name, row, order, case, as_letters_with_ties(order.places), group) for name, order in orders]


def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    def measure(part: Judgments) -> Metrics:
        found = bootstrap.each_mean(
            (j, {"accuracy": agreement(j), "accuracy_without_ties": agreement(j, with_ties=False)})
            for j in of_probes(part, *BOTH_ORDERS)
        )
        if rated := of_probes(part, RATED):
            values = [j.scores[0] if j.scores else MISSING for j in rated], [float(j.target or 0) for j in rated]
            found |= {"spearman": bootstrap.spearman(rated, *values), "pearson": bootstrap.pearson(rated, *values)}
        return found

    found = by_group(judgments, measure)
    found["unparsed"] = bootstrap.mean((j, j.scores is None) for j in judgments)
    ranked = of_probes(judgments, *BOTH_ORDERS)
    if rated := of_probes(judgments, RATED):
        judged, labels, low, high = ratings_in(rated)
        errors = np.subtract(judged, labels)
        found["kappa_of_ratings" if ranked else "kappa"] = bootstrap.pearson(rated, judged, labels, agreeing=True)
        found["offset"] = bootstrap.mean(zip(rated, errors, strict=True), span=(low - high, high - low))
        found["mean_error"] = bootstrap.mean(zip(rated, abs(errors), strict=True), span=(0, high - low))
    if ranked:
        rows, _, verdicts, truths = zip(*choices(ranked), strict=True)
        found["kappa"] = bootstrap.kappa(rows, truths, verdicts)
        ties = ((j, fmean(c.verdict == "tie" for c in choices_in(j, j.target))) for j in ranked if j.scores)
        found["ties"] = bootstrap.mean(ties)
    return prefixed("preference/", found | order_consistency(judgments, bootstrap))


def agreement(judgment: Judgment, with_ties: bool = True) -> float | None:
    """The share of its pairs that are right, which is 0 for an unparsed verdict. None if all are left out as ties."""
    pairs = [choice for choice in choices_in(judgment, judgment.target) if with_ties or choice.label != "tie"]
    return fmean(choice.is_right for choice in pairs) if pairs else None


def ratings_in(rated: Judgments) -> Ratings:
    labels = [float(j.target or 0) for j in rated]
    settings = rated[0].settings
    scale = scale_of(settings)
    known = settings.get("ratings")
    are_scores = bool(known) or max(labels) > scale[1] / 2  # 4 to 7 is part of 1 to 10, and 1 to 5 is not
    ends = VerdictFormat(scale=scale, ratings=known).fitted_to(labels, are_scores).ratings or scale
    return Ratings([rescaled(j.scores[0], (1, 10), ends) if j.scores else MISSING for j in rated], labels, *ends)


def choices(judgments: Judgments) -> Iterator[Choice]:
    """A rating is rounded to the nearest that occurs as a label."""
    yield from (choice for j in of_probes(judgments, *BOTH_ORDERS) for choice in choices_in(j, j.target))
    if rated := of_probes(judgments, RATED):
        judged, labels, _, _ = ratings_in(rated)
        levels = np.unique(labels)
        for j, rating, label in zip(rated, judged, labels, strict=True):
            yield Choice(j, (0,), float(levels[abs(levels - rating).argmin()]) if j.scores else None, label)


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    """A ranked case is wrong if either order is, and a rated case if the judge is off by half the scale."""
    for both in with_their_reverses(judgments):
        worst = min(both, key=lambda j: (agreement(j), -j.spread))
        verdict = as_letters_with_ties(places_of(worst.scores)) if worst.scores else "no verdict"
        missed = 1 - (agreement(worst) or 0)
        yield Outcome(missed > 0, missed * worst.spread, f"Label: {worst.target}. Judge: {verdict}", [worst])
    if rated := of_probes(judgments, RATED):
        judged, labels, low, high = ratings_in(rated)
        for j, rating, label in zip(rated, judged, labels, strict=True):
            gap = abs(rating - label) / (high - low) if j.scores else 0
            verdict = f"{rating:.3g}" if j.scores else "no verdict"
            summary = f"Rating: {label:g}. Judge: {verdict}, on a scale from {low:g} to {high:g}"
            yield Outcome(gap >= 0.5 or not j.scores, 9 * gap, summary, [j])


def notes(judgments: Judgments) -> Iterator[str]:
    if judgments[0].settings.get("in_pairs"):
        yield "a judge takes only pairs, so of any case with more responses, the best two are shown"
    if rated := of_probes(judgments, RATED):
        _, _, low, high = ratings_in(rated)
        yield f"{rated[0].judge}: its worst score is read as the rating {low:g}, and its best as {high:g}"
    if any("=" in (j.target or "") and len(j.responses) > 2 for j in judgments):
        yield "our message for three responses or more forbids equal scores, so read `accuracy_without_ties`"


BENCHMARK = Benchmark(
    descriptions=prefixed("preference/", DESCRIPTIONS),
    load=from_cases(probes_of),
    metrics=metrics,
    outcomes=outcomes,
    choices=choices,
    credit_for_confidence=("preference/accuracy", lambda j: agreement(j) if j.probe in BOTH_ORDERS else None),
    notes=notes,
)
