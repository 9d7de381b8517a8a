"""Which system writes the better responses? A case has one from each system, and every two are judged in both orders.

No labels are needed. Where some cases have one, they correct the judge's errors.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from pj.case import Case
from pj.data.columns import response_columns
from pj.evals.benchmark import Benchmark, Data, Loaded, from_cases
from pj.evals.bootstrap import MISSING, Bootstrap, Metric, Metrics, average, count
from pj.evals.correction import Prediction, corrected
from pj.evals.judgments import (
    BOTH_ORDERS,
    Choice,
    Judgment,
    Judgments,
    Outcome,
    Probe,
    by_group,
    choices_in,
    grouped,
    in_both_orders,
    same_in_both_orders,
    with_their_reverses,
)
from pj.ranking import LETTERS, as_letters_with_ties
from pj.runtime.errors import UnusableRow

DESCRIPTIONS = {
    "compare/win_rate": "The first response's wins, and half of the ties. Above 0.5, the first system is better.",
    "compare/win_rate_corrected": "The win rate that people would give, from the labels and the judge together.",
    "compare/system_corrected/": "The mean win rate that people would give it, from the labels and the judge together.",
    "compare/system/": "Its mean win rate over the other systems, in the judge's opinion.",
    "compare/labels": "Cases with a label.",
    "compare/labels_worth": "How many labels would be as precise without the judge.",
    "compare/wins": "The first response scores higher in both orders.",
    "compare/ties": "Equal scores, or the two orders disagree.",
    "compare/losses": "The second response scores higher in both orders.",
    "compare/longer_wins": "The longer response's win rate. Well above 0.5, the judge may be rewarding length.",
    "compare/order_consistency": "The two orders give the same verdict.",
    "compare/unparsed": "Comparisons with a verdict that breaks the format. They widen the intervals.",
}
RESULTS = {1.0: "wins", 0.5: "ties", 0.0: "losses"}  # by the first system's points
POINTS = {"first": 1.0, "tie": 0.5, "second": 0.0}


class Match(NamedTuple):
    """Two systems' responses to one case. A judgment's target is the letter under which the first system's is shown."""

    judgments: list[Judgment]  # one for each order

    @property
    def row(self) -> Judgment:
        return self.judgments[0]

    @property
    def systems(self) -> tuple[str, ...]:
        return self._in_row_order(self.row.systems) or ("A", "B")

    @property
    def points(self) -> float | None:
        """The first system's. It wins or loses only if it does so in every order."""
        verdicts = {_first_systems_points(j, choices_in(j, None)[0].verdict) for j in self.judgments}
        return None if None in verdicts else verdicts.pop() if len(verdicts) == 1 else 0.5

    @property
    def label(self) -> float | None:
        return _first_systems_points(self.row, choices_in(self.row, self.row.label)[0].label)

    @property
    def longers_points(self) -> float | None:
        first, second = map(len, self._in_row_order(self.row.responses) or ("", ""))
        points = MISSING if self.points is None else self.points
        return None if first == second else points if first > second else 1 - points

    def _in_row_order(self, shown: tuple[str, ...]) -> tuple[str, ...]:
        return shown if self.row.target == "A" else shown[::-1]


def load(data: Data) -> Loaded:
    return from_cases(partial(probes_of, names=response_columns(data.columns)))(data)


def probes_of(case: Case, row: int, group: str, in_pairs: bool, names: Sequence[str] = ()) -> Iterator[Probe]:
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
    def measure(part: Judgments) -> Metrics:
        points = [(match.row, match.points) for match in _matches(part)]
        found = {"win_rate": bootstrap.mean((j, MISSING if got is None else got) for j, got in points)}
        for value, name in RESULTS.items():
            found[name] = bootstrap.mean((j, MISSING if got is None else got == value) for j, got in points)
        return found

    matches = _matches(judgments)
    by_systems = grouped(matches, lambda match: match.systems)
    corrections = {
        systems: corrected([Prediction(m.row, 0.5 if m.points is None else m.points, m.label) for m in part], bootstrap)
        for systems, part in by_systems.items()
        if any(match.label is not None for match in part)
    }
    if len(by_systems) == 1:
        found = by_group(judgments, measure)
        for rate, _ in corrections.values():
            found["win_rate_corrected"] = rate
    else:
        rates = {pair: measure([j for m in part for j in m.judgments])["win_rate"] for pair, part in by_systems.items()}
        found = _leaderboard("system", rates)
        if corrections.keys() == by_systems.keys():
            found |= _leaderboard("system_corrected", {pair: rate for pair, (rate, _) in corrections.items()})
    if corrections:
        labelled = [match.row for match in matches if match.label is not None]
        found["labels"] = count(len({j.row for j in labelled}), labelled)
        found["labels_worth"] = min((worth for _, worth in corrections.values()), key=lambda worth: worth.value)
    if lengths := [(match.row, match.longers_points) for match in matches if match.longers_points is not None]:
        found["longer_wins"] = bootstrap.mean(lengths)
    if consistent := same_in_both_orders(judgments):
        found["order_consistency"] = bootstrap.mean(consistent)
    found["unparsed"] = bootstrap.mean((match.row, match.points is None) for match in matches)
    return {f"compare/{name}": metric for name, metric in found.items()}


def outcomes(judgments: Judgments) -> Iterator[Outcome]:
    """Here "wrong" is a loss, so that the report shows where the earlier of two systems does worst."""
    for match in _matches(judgments):
        if (points := match.points) is not None:
            first, second = match.systems
            result = RESULTS[points] if points else "loses"
            summary = f"System {first}, shown as response {match.row.target}, {result} against system {second}"
            margin = sum(max(j.scores or [0]) - min(j.scores or [0]) for j in match.judgments)
            yield Outcome(not points, margin, summary, [match.row], kind=match.row.probe.partition(" ")[2])


def choices(judgments: Judgments) -> Iterator[Choice]:
    return (choice for j in judgments for choice in choices_in(j, j.label))


def notes(judgments: Judgments) -> Iterator[str]:
    if any(j.label for j in judgments):
        yield "the corrected figures hold only if the labelled cases are a random sample of all"
    else:
        yield "the judge's own errors are not in these intervals. Give some cases a `ranking` to correct for them"


def _matches(judgments: Judgments) -> list[Match]:
    return list(map(Match, with_their_reverses(judgments)))


def _first_systems_points(judgment: Judgment, preferred: object) -> float | None:
    points = POINTS.get(str(preferred))
    return points if points is None or judgment.target == "A" else 1 - points


def _leaderboard(title: str, rates: dict[tuple[str, ...], Metric]) -> Metrics:
    over: dict[str, Metrics] = {}
    for (first, second), rate in rates.items():
        over.setdefault(first, {})[second] = rate
        over.setdefault(second, {})[first] = rate.complement()
    found = {f"{title}/{system}": average(row.values()) for system, row in over.items()}
    return found | {f"{title}/{system}/over/{other}": row[other] for system, row in over.items() for other in row}


BENCHMARK = Benchmark(
    DESCRIPTIONS, load, metrics, outcomes, choices=choices, outcome_names=("does_not_lose", "loses"), notes=notes
)
