"""Which system writes the better responses? A case has one from each system, and every two are judged in both orders.

No labels are needed. Where some cases have one, they correct the judge's errors.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from pj.case import Case
from pj.data.columns import response_columns
from pj.evals.benchmark import Benchmark, by_group, from_cases, order_consistency, prefixed
from pj.evals.bootstrap import MISSING, Bootstrap, Metric, Metrics, average, count
from pj.evals.correction import Prediction, corrected
from pj.evals.judgments import (
    BOTH_ORDERS,
    Judgment,
    Judgments,
    Outcome,
    Probe,
    choices_in,
    grouped,
    in_both_orders,
    with_their_reverses,
)
from pj.ranking import LETTERS, as_letters_with_ties
from pj.runtime.errors import UnusableRow

DESCRIPTIONS = {
    "win_rate": "The first response's wins, and half of the ties. Above 0.5, the first system is better.",
    "win_rate_corrected": "The win rate that people would give, from the labels and the judge together.",
    "system_corrected/": "The mean win rate that people would give it, from the labels and the judge together.",
    "system/": "Its mean win rate over the other systems, in the judge's opinion.",
    "labels": "Cases with a label.",
    "labels_worth": "The labels that you would need for this precision without the judge.",
    "wins": "The first response scores higher in both orders.",
    "ties": "Equal scores, or the two orders disagree.",
    "losses": "The second response scores higher in both orders.",
    "longer_wins": "The longer response's win rate. Well above 0.5, the judge may be rewarding length.",
    "order_consistency": "The two orders give the same verdict.",
    "unparsed": "Comparisons with a verdict that breaks the format. They widen the intervals.",
}
RESULTS = {1.0: "wins", 0.5: "ties", 0.0: "losses"}  # by the first system's points


class Match(NamedTuple):
    """Two systems' responses to one case, as judged in both orders."""

    row: Judgment  # of the first order
    systems: tuple[str, ...]
    points: float | None  # the first system's, by the judge. None if a verdict is unparsed
    label: float | None  # the same, by people
    margin: float  # between the two scores, summed over the orders


def probes_of(case: Case, row: int, group: str, in_pairs: bool, names: Sequence[str]) -> Iterator[Probe]:
    """A probe's target is the letter under which the first system's response is shown."""
    if case.size < 2 or not case.can_move:
        raise UnusableRow(f"it has {case.size} responses, and a comparison needs two or more that can change places")
    names = names or response_columns(case.verdict.shown.get("columns") if case.verdict else None)
    names = names if len(set(names)) >= case.size else LETTERS
    has_label = case.places and not (case.verdict and case.verdict.is_label)
    for first, second in combinations(range(case.size), 2):
        suffix = f" {first} {second}" if case.size > 2 else ""
        for name, shown in zip(BOTH_ORDERS, in_both_orders(case.select([first, second]), "order", row), strict=True):
            systems = tuple(names[i] for i in shown.order)
            label = as_letters_with_ties(shown.places) if has_label else None
            yield Probe(name + suffix, row, shown, case, LETTERS[shown.order.index(first)], group, systems, label)


def metrics(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    def shares(matches: list[Match]) -> Metrics:
        return bootstrap.each_mean((match.row, _results(match.points)) for match in matches)

    matches = _matches(judgments)
    by_systems = grouped(matches, lambda match: match.systems)
    corrected_rates = {}
    worths = []
    for systems, part in by_systems.items():
        if any(match.label is not None for match in part):
            predictions = [Prediction(m.row, 0.5 if m.points is None else m.points, m.label) for m in part]
            corrected_rates[systems], worth = corrected(predictions, bootstrap)
            worths.append(worth)
    if len(by_systems) == 1:
        found = by_group(judgments, lambda part: shares(_matches(part)))
        if corrected_rates:
            [found["win_rate_corrected"]] = corrected_rates.values()
    else:
        found = _leaderboard("system", {systems: shares(part)["win_rate"] for systems, part in by_systems.items()})
        if corrected_rates.keys() == by_systems.keys():
            found |= _leaderboard("system_corrected", corrected_rates)
    if labelled := [match.row for match in matches if match.label is not None]:
        found["labels"] = count(len({j.row for j in labelled}), labelled)
        found["labels_worth"] = min(worths, key=lambda worth: worth.value)
    found |= bootstrap.each_mean((match.row, {"longer_wins": _longers_points(match)}) for match in matches)
    found |= order_consistency(judgments, bootstrap)
    found["unparsed"] = bootstrap.mean((match.row, match.points is None) for match in matches)
    return prefixed("compare/", found)


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    """Here "wrong" is a loss, so that the report shows where the earlier of two systems does worst."""
    for row, (first, second), points, _, margin in _matches(judgments):
        if points is not None:
            result = RESULTS[points] if points else "loses"
            summary = f"System {first}, shown as response {row.target}, {result} against system {second}"
            yield Outcome(not points, margin, summary, [row], kind=row.probe.partition(" ")[2])


def notes(judgments: Judgments) -> Iterator[str]:
    if any(j.label for j in judgments):
        yield "the corrected figures hold only if the labelled cases are a random sample of all"
    else:
        yield "the judge's own errors are not in these intervals. Give some cases a `ranking` to correct for them"


def _matches(judgments: Judgments) -> list[Match]:
    """A system wins or loses only if it does so in every order."""
    matches = []
    for orders in with_their_reverses(judgments):
        row = orders[0]
        verdicts = {_points(j, choices_in(j, None)[0].verdict) for j in orders}
        points = None if None in verdicts else verdicts.pop() if len(verdicts) == 1 else 0.5
        label = _points(row, choices_in(row, row.label)[0].label)
        systems = row.systems if row.target == "A" else row.systems[::-1]
        matches.append(Match(row, systems or ("A", "B"), points, label, sum(j.spread for j in orders)))
    return matches


def _points(judgment: Judgment, preferred: object) -> float | None:
    """Give the first system's points, from the position that is preferred."""
    its_position = "first" if judgment.target == "A" else "second"
    return None if preferred is None else 0.5 if preferred == "tie" else float(preferred == its_position)


def _results(points: float | None) -> dict[str, float]:
    if points is None:
        return dict.fromkeys(["win_rate", *RESULTS.values()], MISSING)
    return {"win_rate": points} | {name: points == value for value, name in RESULTS.items()}


def _longers_points(match: Match) -> float | None:
    a, b = map(len, match.row.responses or ("", ""))
    points = MISSING if match.points is None else match.points
    return None if a == b else points if (a > b) == (match.row.target == "A") else 1 - points


def _leaderboard(title: str, rates: dict[tuple[str, ...], Metric]) -> Metrics:
    over: dict[str, Metrics] = {}
    for (first, second), rate in rates.items():
        over.setdefault(first, {})[second] = rate
        over.setdefault(second, {})[first] = rate.complement()
    found = {f"{title}/{system}": average(row.values()) for system, row in over.items()}
    return found | {f"{title}/{system}/over/{other}": row[other] for system, row in over.items() for other in row}


BENCHMARK = Benchmark(
    descriptions=prefixed("compare/", DESCRIPTIONS),
    load=lambda data: from_cases(partial(probes_of, names=response_columns(data.columns)))(data),
    metrics=metrics,
    outcomes=outcomes,
    outcome_names=("does_not_lose", "loses"),
    choices=lambda judgments: (choice for j in judgments for choice in choices_in(j, j.label)),
    notes=notes,
)
