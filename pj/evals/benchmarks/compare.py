"""Is the system that wrote each case's first response better than the one that wrote its second? No labels are used."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pj.case import Case
from pj.data.cases import split_prompt
from pj.evals.benchmark import Benchmark, from_cases
from pj.evals.bootstrap import Bootstrap, Metrics
from pj.evals.judgments import (
    BOTH_ORDERS,
    Judgment,
    Outcome,
    Probe,
    by_group,
    grouped,
    in_both_orders,
    same_in_both_orders,
)
from pj.reward import LETTERS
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
    if case.size != 2:
        raise UnusableRow(f"it has {case.size} responses, and a comparison needs two")
    shown = in_both_orders(split_prompt(case), row)
    return [Probe(name, row, own, case, LETTERS[own.order.index(0)], group) for name, own in shown.items()]


def metrics(judgments: Sequence[Judgment], bootstrap: Bootstrap) -> Metrics:
    def measure(own: Sequence[Judgment]) -> Metrics:
        points = [(both[0], value) for both in _cases(own) if (value := _points(both)) is not None]
        shares = {name: bootstrap.mean((j, got == value) for j, got in points) for value, name in RESULTS.items()}
        return {"win_rate": bootstrap.mean(points), **shares}

    found = by_group(judgments, measure) | {"order_consistency": bootstrap.mean(same_in_both_orders(judgments))}
    found["unparsed"] = bootstrap.mean((both[0], _points(both) is None) for both in _cases(judgments))
    return {f"compare/{name}": metric for name, metric in found.items()}


def outcomes(judgments: Sequence[Judgment]) -> Iterator[Outcome]:
    """Here "wrong" is a loss, so that the report shows where the first system does worst."""
    for both in _cases(judgments):
        if (points := _points(both)) is not None:
            summary = f"The first response, shown as {both[0].target}, {'loses' if not points else RESULTS[points]}"
            yield Outcome(not points, -sum(map(_margin, both)), summary, both[:1])


def notes(judgments: Sequence[Judgment]) -> Iterator[str]:
    counts = Counter(map(_points, _cases(judgments)))
    tally = ", ".join(f"{counts[points]} {name}" for points, name in RESULTS.items())
    unparsed = f"; {counts[None]} unparsed" if counts[None] else ""
    yield f"{judgments[0].judge}: the first response has {tally}{unparsed}"


def is_valid(j: Judgment) -> bool:
    return j.probe in BOTH_ORDERS and j.target in ("A", "B") and (j.scores is None or len(j.scores) == 2)


def _cases(judgments: Sequence[Judgment]) -> list[list[Judgment]]:
    return list(grouped(judgments, lambda j: (j.seed, j.row)).values())


def _margin(judgment: Judgment) -> float:
    """The first system's score minus the second's."""
    a, b = judgment.scores or (0, 0)
    return a - b if judgment.target == "A" else b - a


def _points(both: list[Judgment]) -> float | None:
    if not all(judgment.scores for judgment in both):
        return None
    margins = [*map(_margin, both)]
    return 1.0 if min(margins) > 0 else 0.0 if max(margins) < 0 else 0.5


BENCHMARK = Benchmark(DESCRIPTIONS, from_cases(probes_of), metrics, outcomes, is_valid=is_valid, notes=notes)
