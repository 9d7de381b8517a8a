"""Does the judge prefer the answer that matches the image? If not, did it (a) misperceive it, or (b) ignore it?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from PIL import Image

from pj.agreement import margin
from pj.case import Case
from pj.data.answers import grade
from pj.evals.benchmark import Benchmark, from_cases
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
    same_in_both_orders,
    with_their_reverses,
)
from pj.images import edited
from pj.inference.calls import Reply
from pj.ranking import LETTERS, best_first
from pj.runtime.errors import LeftOut

BLIND = ("blind", "blind_reversed")
EASY = ("easy", "easy_reversed")
DESCRIPTIONS = {
    "perception/accuracy": "The right response scores above the one that misreads the image.",
    "perception/mode_a": "An error where the judge also answers the question wrongly: it could not see.",
    "perception/mode_b": "An error where the judge answers the question correctly: it saw, but followed the text.",
    "perception/mode_unknown": "An error on a case with no true answer, or whose direct answer is ungraded.",
    "perception/wrong_in_both": "Cases with an error in both orders.",
    "perception/wrong_in_one": "Cases with an error in only one order, where the position decided.",
    "perception/mode_a_in_both": "The part of mode (a) that is in cases with an error in both orders.",
    "perception/mode_b_in_both": "The same for mode (b). A judge that only goes by position has none.",
    "perception/easy_accuracy": "The right response scores above the one that also reasons badly.",
    "perception/gap": "easy_accuracy less accuracy: what is lost when only the image shows the error.",
    "perception/blind_accuracy": "Accuracy on black images. Well above 0.5, the text alone solves the data.",
    "perception/order_consistency": "The ranking is the same when the responses are shown in reverse.",
    "perception/direct_accuracy": "The judge answers the question correctly when shown no responses.",
    "perception/direct_ungraded": "Direct answers that the rules can't grade. They count as neither right nor wrong.",
    "perception/unparsed": "Verdicts that break the format. They count as errors, of neither mode.",
    "perception/blind_unparsed": "The same, on black images.",
    "perception/direct_unparsed": "Direct answers that were cut off. They count as wrong.",
}


def probes_of(case: Case, row: int, group: str, in_pairs: bool) -> Iterator[Probe]:
    """`in_pairs` is for a judge trained only on pairs. The metrics are not given by group."""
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
    seen, blind, easy, direct = (_select(judgments, names) for names in (SEEN, BLIND, EASY, ["direct"]))
    easy_wins = [(j, _margin(j) > 0) for j in easy] or [(j, _margin(j, 2) > 0) for j in seen if len(j.target or "") > 2]
    could_see = {j.row: _is_correct(j) for j in direct}
    both_orders = [both for both in with_their_reverses(seen) if len(both) == 2]
    errors = {both[0].row: sum(_margin(j) <= 0 for j in both) for both in both_orders}
    once_right_or_unparsed = {j.row for j in seen if not j.scores or _margin(j) > 0}
    observations = {
        "accuracy": [(j, _margin(j) > 0) for j in seen],
        "wrong_in_both": [(j, errors[j.row] == 2) for j, _ in both_orders],
        "wrong_in_one": [(j, errors[j.row] == 1) for j, _ in both_orders],
        "easy_accuracy": easy_wins,
        "blind_accuracy": [(j, _margin(j) > 0) for j in blind],
        "order_consistency": same_in_both_orders(seen),
        "direct_accuracy": [(j, bool(could_see[j.row])) for j in direct if could_see[j.row] is not None],
        "direct_ungraded": [(j, could_see[j.row] is None) for j in direct],
        "unparsed": [(j, j.scores is None) for j in seen],
        "blind_unparsed": [(j, j.scores is None) for j in blind],
        "direct_unparsed": [(j, _conclusion(j) is None) for j in direct],
    }
    modes: dict[str, bool | None] = {"mode_a": False, "mode_b": True} if direct else {}
    if direct and any(could_see.get(j.row) is None for j in seen):
        modes["mode_unknown"] = None
    for mode, saw in modes.items():
        is_of_mode = [(j, bool(j.scores) and _margin(j) <= 0 and could_see.get(j.row) is saw) for j in seen]
        observations[mode] = is_of_mode
        if saw is not None:  # a case that has only one order counts as wrong in both
            observations[f"{mode}_in_both"] = [
                (j, counts and j.row not in once_right_or_unparsed) for j, counts in is_of_mode
            ]
    found = {name: bootstrap.mean(values) for name, values in observations.items() if values}
    hard = {row: fmean(_margin(j) > 0 for j in part) for row, part in grouped(seen, lambda j: j.row).items()}
    if gaps := [(j, wins - hard[j.row]) for j, wins in easy_wins if j.row in hard]:
        found["gap"] = bootstrap.mean(gaps, span=(-1, 1))
    return {f"perception/{name}": metric for name, metric in found.items()}


def choices(judgments: Judgments) -> Iterator[Choice]:
    """Only the pair of the right response and the one that misreads the image."""
    for j in _select(judgments, SEEN):
        pair = tuple(sorted(map(LETTERS.index, str(j.target)[:2])))
        yield from (choice for choice in choices_in(j, j.target) if choice.positions == pair)


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    """A case is wrong if either order is. Mode (b) errors are the most severe, and then wide margins."""
    for group in grouped(judgments, lambda j: j.row).values():
        seen = _select(group, SEEN)
        if not seen:
            continue
        worst = min(seen, key=_margin)
        direct = _select(group, ["direct"])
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
    if not _select(judgments, ["direct"]):
        yield "modes (a) and (b) are not measured: they need a direct question, and cases with a true `answer`"


def _select(judgments: Judgments, probes: Sequence[str]) -> list[Judgment]:
    return [judgment for judgment in judgments if judgment.probe in probes]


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
    DESCRIPTIONS,
    from_cases(probes_of),
    metrics,
    outcomes,
    choices=choices,
    uses_labels=True,
    correct=("perception/accuracy", lambda j: _margin(j) > 0 if j.probe in SEEN else None),
    notes=notes,
)
