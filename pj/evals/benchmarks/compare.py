"""Is the system that wrote each case's first response better than the one that wrote its second? No labels are used."""

from collections.abc import Iterator

from pj.case import Case
from pj.evals.benchmark import Benchmark, from_cases
from pj.evals.bootstrap import MISSING, Bootstrap, Metrics
from pj.evals.judgments import (
    BOTH_ORDERS,
    Judgment,
    Judgments,
    Outcome,
    Probe,
    by_group,
    grouped,
    in_both_orders,
    same_in_both_orders,
)
from pj.ranking import LETTERS
from pj.runtime.errors import UnusableRow

DESCRIPTIONS = {
    "compare/win_rate": "The first response's wins, and half of the ties. Above 0.5, the first system is better.",
    "compare/wins": "The first response scores higher in both orders.",
    "compare/ties": "Equal scores, or the two orders disagree.",
    "compare/losses": "The second response scores higher in both orders.",
    "compare/order_consistency": "The two orders give the same verdict.",
    "compare/unparsed": "Cases with a verdict that breaks the format. They are left out.",
}
RESULTS = {1.0: "wins", 0.5: "ties", 0.0: "losses"}  # by the first response's points


def probes_of(case: Case, row: int, group: str, in_pairs: bool) -> list[Probe]:
    """A target is the letter under which the first response is shown."""
    if case.size != 2 or not case.can_move:
        raise UnusableRow(f"it has {case.size} responses, and a comparison needs two that can change places")
    orders = zip(BOTH_ORDERS, in_both_orders(case, "order", row), strict=True)
    return [Probe(name, row, shown, case, LETTERS[shown.order.index(0)], group) for name, shown in orders]


def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    def measure(part: Judgments) -> Metrics:
        points = [(both[0], _points(both)) for both in _cases(part)]
        found = {"win_rate": bootstrap.mean((j, MISSING if got is None else got) for j, got in points)}
        for value, name in RESULTS.items():
            found[name] = bootstrap.mean((j, MISSING if got is None else got == value) for j, got in points)
        return found

    found = by_group(judgments, measure) | {"order_consistency": bootstrap.mean(same_in_both_orders(judgments))}
    found["unparsed"] = bootstrap.mean((both[0], _points(both) is None) for both in _cases(judgments))
    return {f"compare/{name}": metric for name, metric in found.items()}


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    """Here "wrong" is a loss, so that the report shows where the first system does worst."""
    for both in _cases(judgments):
        if (points := _points(both)) is not None:
            summary = f"The first response, shown as {both[0].target}, {'loses' if not points else RESULTS[points]}"
            yield Outcome(not points, -sum(map(_margin, both)), summary, both[:1])


def _cases(judgments: Judgments) -> list[list[Judgment]]:
    return list(grouped(judgments, lambda j: j.row).values())


def _margin(judgment: Judgment) -> float:
    """The first system's score minus the second's."""
    a, b = judgment.scores or (0, 0)
    return a - b if judgment.target == "A" else b - a


def _points(both: list[Judgment]) -> float | None:
    if not all(judgment.scores for judgment in both):
        return None
    margins = [*map(_margin, both)]
    return 1.0 if min(margins) > 0 else 0.0 if max(margins) < 0 else 0.5


BENCHMARK = Benchmark(DESCRIPTIONS, from_cases(probes_of), metrics, outcomes, outcome_names=("does_not_lose", "loses"))
