"""Several judges together: how far they agree, which errors they share, and what their majority is worth."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import combinations, compress
from statistics import fmean

import numpy as np

from pj.evals.benchmark import Benchmark
from pj.evals.bootstrap import Bootstrap, Metric, Metrics, average
from pj.evals.judgments import Choice, Judgment, grouped

DESCRIPTIONS = {
    "all_wrong": "The share of verdicts that every judge gets wrong. No panel of these judges can mend those.",
    "majority_accuracy": "The majority of a case's votes, from every judge and order, is right. A draw counts half.",
    "best_accuracy": "The best single judge, with its own votes on a case combined in the same way.",
    "majority_gain": "The majority less the best single judge.",
    "effective_judges": "How many independent judges they are worth, given how their errors correlate.",
}


@dataclass(frozen=True)
class Panel:
    kappa: dict[str, Metrics]  # by judge and judge
    metrics: Metrics = field(default_factory=dict)  # this and the rest need labels
    best: str | None = None
    all_wrong: list[Judgment] = field(default_factory=list)  # one of the first judge's for each such case


def panel_of(benchmark: Benchmark, by_judge: dict[str, list[Judgment]]) -> Panel | None:
    """Use the prompts that all the judges were given, and each judge's first seed."""
    keyed = {judge: {_key(choice): choice for choice in _choices(benchmark, part)} for judge, part in by_judge.items()}
    first, *others = keyed.values()
    shared = [key for key in first if all(_is_shared(first[key], other.get(key)) for other in others)]
    if not others or not shared:
        return None
    choices = {judge: [found[key] for key in shared] for judge, found in keyed.items()}
    rows = [first[key].judgment for key in shared]
    bootstrap = Bootstrap(rows)
    verdicts = {judge: [choice.verdict for choice in part] for judge, part in choices.items()}
    kappa = {a: {b: bootstrap.kappa(rows, verdicts[a], verdicts[b]) for b in keyed if b != a} for a in keyed}
    labelled = {judge: [choice for choice in part if choice.label is not None] for judge, part in choices.items()}
    return _with_labels(Panel(kappa), labelled, bootstrap) if all(labelled.values()) else Panel(kappa)


def _choices(benchmark: Benchmark, judgments: list[Judgment]) -> list[Choice]:
    """A benchmark with no choices of its own, such as the audit, is compared by where each judge fails."""
    of_one_seed = [j for j in judgments if j.seed == judgments[0].seed]
    outcomes = (Choice(outcome.evidence[0], (), outcome.is_wrong, None) for outcome in benchmark.outcomes(of_one_seed))
    return list(benchmark.choices(of_one_seed)) or list(outcomes)


def _key(choice: Choice) -> Hashable:
    j = choice.judgment
    return j.case, j.probe, choice.positions, choice.label


def _is_shared(choice: Choice, other: Choice | None) -> bool:
    return other is not None and choice.judgment.has_same_prompt(other.judgment)


def _with_labels(panel: Panel, choices: dict[str, list[Choice]], bootstrap: Bootstrap) -> Panel:
    rows = [choice.judgment for choice in next(iter(choices.values()))]
    errors = np.array([[choice.verdict != choice.label for choice in part] for part in choices.values()], float)
    is_shared = errors.min(0).tolist()
    votes = {judge: _majority_credits(part) for judge, part in choices.items()}
    best = max(votes, key=lambda judge: sum(credit for _, credit in votes[judge]))
    majority = _majority_credits([choice for part in choices.values() for choice in part])
    gains = [(j, credit - bests) for (j, credit), (_, bests) in zip(majority, votes[best], strict=True)]
    metrics = {
        "all_wrong": bootstrap.mean(zip(rows, is_shared, strict=True)),
        "majority_accuracy": bootstrap.mean(majority),
        "best_accuracy": bootstrap.mean((j, credit) for (j, _), (_, credit) in zip(majority, votes[best], strict=True)),
        "majority_gain": bootstrap.mean(gains, span=(-1, 1)),
        "effective_judges": _effective_judges(rows, errors.tolist(), bootstrap),
    }
    all_wrong = {row.case: row for row in compress(rows, is_shared)}
    defined = {name: metric for name, metric in metrics.items() if metric.is_defined}
    return replace(panel, metrics=defined, best=best, all_wrong=list(all_wrong.values()))


def _majority_credits(choices: list[Choice]) -> list[tuple[Judgment, float]]:
    """For each pair of responses, whether most of its votes are right. An unparsed one is wrong, as in the accuracy."""

    def pair(choice: Choice) -> Hashable:
        j = choice.judgment
        return j.case, frozenset(j.responses[i] if j.responses else i for i in choice.positions)

    credits = []
    for votes in grouped(choices, pair).values():
        right = fmean(vote.verdict == vote.label for vote in votes)
        credits.append((votes[0].judgment, 0.5 if right == 0.5 else round(right)))
    return credits


def _effective_judges(rows: list[Judgment], errors: list[list[float]], bootstrap: Bootstrap) -> Metric:
    """n judges whose errors correlate by r on average are worth n / (1 + (n - 1) r). A faultless one has no r."""
    correlations = [bootstrap.pearson(rows, one, other) for one, other in combinations(errors, 2)]
    if undefined := [correlation for correlation in correlations if not correlation.is_defined]:
        return undefined[0]
    judges = len(errors)
    lowest = -0.5 / (judges - 1)  # at twice this, the formula would divide by zero
    return average(correlations).map(lambda r: judges / (1 + (judges - 1) * r.clip(lowest, 1)))
