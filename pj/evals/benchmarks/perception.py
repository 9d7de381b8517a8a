"""Does the judge prefer the answer that matches the image? If not, did it (a) misperceive it, or (b) ignore it?"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from PIL import Image

from pj.agreement import margin
from pj.case import Case
from pj.data.answers import grade
from pj.evals.benchmark import Benchmark, from_cases, order_consistency, prefixed
from pj.evals.bootstrap import Bootstrap, Metrics
from pj.evals.judgments import BOTH_ORDERS as SEEN
from pj.evals.judgments import (
    Choice,
    Judgment,
    Judgments,
    Outcome,
    Probe,
    choices_in,
    grouped,
    in_both_orders,
    of_probes,
)
from pj.images import edited
from pj.inference.calls import Reply
from pj.ranking import LETTERS, best_first
from pj.runtime.errors import LeftOut

BLIND = ("blind", "blind_reversed")
EASY = ("easy", "easy_reversed")
DESCRIPTIONS = {
    "accuracy": "The right response scores above the one that misreads the image.",
    "mode_a": "An error where the judge also answers the question wrongly: it could not see.",
    "mode_b": "An error where the judge answers the question correctly: it saw, but followed the text.",
    "mode_unknown": "An error on a case with no true answer, or whose direct answer is ungraded.",
    "wrong_in_both": "Cases with an error in both orders.",
    "wrong_in_one": "Cases with an error in only one order, where the position decided.",
    "mode_a_in_both": "The part of mode (a) that is in cases with an error in both orders.",
    "mode_b_in_both": "The same for mode (b). A judge that only goes by position has none.",
    "easy_accuracy": "The right response scores above the one that also reasons badly.",
    "gap": "easy_accuracy less accuracy: what is lost when only the image shows the error.",
    "blind_accuracy": "Accuracy on black images. Well above 0.5, the text alone solves the data.",
    "order_consistency": "The ranking is the same when the responses are shown in reverse.",
    "direct_accuracy": "The judge answers the question correctly when shown no responses.",
    "direct_ungraded": "Direct answers that the rules can't grade. They count as neither right nor wrong.",
    "unparsed": "Verdicts that break the format. They count as errors, of neither mode.",
    "blind_unparsed": "The same, on black images.",
    "direct_unparsed": "Direct answers that were cut off. They count as wrong.",
}


def probes_of(case: Case, row: int, group: str, in_pairs: bool) -> Iterator[Probe]:
    """`in_pairs` is for a judge that takes only pairs. The metrics are not given by group."""
    case = case.without_ties()
    if len(set(case.places)) < 2:
        raise LeftOut("it has no `ranking` that says which response is right. --bench preference counts ties")
    hard = case.best(2) if in_pairs and case.can_move else case
    views = {SEEN: hard, BLIND: hard.with_images(edited(image, black) for image in case.images)}
    if hard.size < case.size:
        views[EASY] = case.select(best_first(case.places)[0:3:2])
    for names, view in views.items():
        for name, shown in zip(names, in_both_orders(view, "perception", row), strict=False):
            yield Probe(name, row, shown, case, shown.ranking)
    if case.responses and case.answer:
        yield Probe("direct", row, replace(case, responses=(), places=(), finished=()), case, case.answer)


def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    seen, blind, easy, direct = (of_probes(judgments, *names) for names in (SEEN, BLIND, EASY, ["direct"]))
    by_case = grouped(seen, lambda j: j.row)
    wins = {row: [_margin(j) > 0 for j in orders] for row, orders in by_case.items()}
    shown_twice = [orders[0] for orders in by_case.values() if len(orders) == 2]
    easy_wins = [(j, _margin(j) > 0) for j in easy] or [(j, _margin(j, 2) > 0) for j in seen if len(j.target or "") > 2]
    could_see = {j.row: _is_correct(j) for j in direct}

    def is_misled(j: Judgment) -> bool:
        return bool(j.scores) and _margin(j) <= 0

    def errors(saw: bool | None, in_both: bool = False) -> list[tuple[Judgment, bool]]:
        """Find the errors of one mode. A case that has only one order counts as wrong in both."""
        is_error = ((j, all(map(is_misled, by_case[j.row] if in_both else [j]))) for j in seen if direct)
        return [(j, counts and could_see.get(j.row) is saw) for j, counts in is_error]

    observations = {
        "accuracy": [(j, _margin(j) > 0) for j in seen],
        "wrong_in_both": [(j, sum(wins[j.row]) == 0) for j in shown_twice],
        "wrong_in_one": [(j, sum(wins[j.row]) == 1) for j in shown_twice],
        "mode_a": errors(saw=False),
        "mode_b": errors(saw=True),
        "mode_a_in_both": errors(saw=False, in_both=True),
        "mode_b_in_both": errors(saw=True, in_both=True),
        "mode_unknown": errors(saw=None) if None in map(could_see.get, by_case) else [],
        "easy_accuracy": easy_wins,
        "blind_accuracy": [(j, _margin(j) > 0) for j in blind],
        "direct_accuracy": [(j, bool(could_see[j.row])) for j in direct if could_see[j.row] is not None],
        "direct_ungraded": [(j, could_see[j.row] is None) for j in direct],
        "unparsed": [(j, j.scores is None) for j in seen],
        "blind_unparsed": [(j, j.scores is None) for j in blind],
        "direct_unparsed": [(j, _conclusion(j) is None) for j in direct],
    }
    found = {name: bootstrap.mean(values) for name, values in observations.items() if values}
    if gaps := [(j, has_won - fmean(wins[j.row])) for j, has_won in easy_wins if j.row in wins]:
        found["gap"] = bootstrap.mean(gaps, span=(-1, 1))
    return prefixed("perception/", found | order_consistency(judgments, bootstrap))


def choices(judgments: Judgments) -> Iterator[Choice]:
    """Only the pair of the right response and the one that misreads the image."""
    for j in of_probes(judgments, *SEEN):
        pair = tuple(sorted(map(LETTERS.index, str(j.target)[:2])))
        yield from (choice for choice in choices_in(j, j.target) if choice.positions == pair)


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    """A case is wrong if either order is. Mode (b) errors are the most severe, and then wide margins."""
    for group in grouped(judgments, lambda j: j.row).values():
        seen = of_probes(group, *SEEN)
        if not seen:
            continue
        worst = min(seen, key=_margin)
        direct = of_probes(group, "direct")
        saw = _is_correct(direct[0]) if direct else None
        if _margin(worst) > 0:
            summary = "Prefers the right response"
        elif worst.scores is None:
            summary = "Gives no verdict"
        else:
            mode = "Mode (b), it saw but followed the text" if saw else "Mode (a), it could not see"
            summary = mode if saw is not None else "Does not prefer the right response"
        severity = 0 if worst.scores is None else 1 + 10 * bool(saw) - _margin(worst)
        yield Outcome(_margin(worst) <= 0, severity, summary, [worst, *direct])


def notes(judgments: Judgments) -> Iterator[str]:
    if not of_probes(judgments, "direct"):
        yield "modes (a) and (b) are not measured: they need a direct question, and cases with a true `answer`"


def _margin(judgment: Judgment, place: int = 1) -> float:
    return margin(judgment.scores, str(judgment.target), place)


def _conclusion(judgment: Judgment) -> str | None:
    return Reply(judgment.text, judgment.complete).conclusion


def _is_correct(judgment: Judgment) -> bool | None:
    conclusion = _conclusion(judgment)
    return conclusion is not None and grade(conclusion, judgment.target or "", judgment.question)


def black(image: Image.Image) -> Image.Image:
    return Image.new("RGB", image.size)


BENCHMARK = Benchmark(
    descriptions=prefixed("perception/", DESCRIPTIONS),
    load=from_cases(probes_of),
    metrics=metrics,
    outcomes=outcomes,
    choices=choices,
    credit_for_confidence=("perception/accuracy", lambda j: _margin(j) > 0 if j.probe in SEEN else None),
    notes=notes,
)
