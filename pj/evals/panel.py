"""Several judges together: how far they agree, which errors they share, and what their majority is worth."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, combinations, compress
from statistics import fmean
from typing import NamedTuple

from pj.evals.benchmark import Benchmark
from pj.evals.bootstrap import Bootstrap, Metric, Metrics, average
from pj.evals.judgments import Choice, Judgment, Judgments, Outcome, grouped

DESCRIPTIONS = {
    "all_wrong": "The share of verdicts that every judge gets wrong. No panel of these judges can mend those.",
    "majority_accuracy": "The majority of a case's votes, from every judge and order, is right. A draw counts half.",
    "best_accuracy": "The best single judge, with its own votes on a case combined in the same way.",
    "majority_gain": "The majority less the best single judge.",
    "effective_judges": "How many independent judges they are worth, given how their errors correlate.",
}


class Panel(NamedTuple):
    kappa: dict[str, Metrics]  # by judge and judge. Empty unless several judges have prompts in common
    metrics: Metrics  # this and the rest need labels
    best: str | None = None
    all_wrong: Sequence[Outcome] = ()  # one for each such case


def panel_of(benchmark: Benchmark, by_judge: dict[str, list[Judgment]]) -> Panel:
    """Use the prompts that all the judges were given, and each judge's first seed."""
    keyed = {judge: _choices(benchmark, judgments) for judge, judgments in by_judge.items()}
    first, *others = keyed.values()
    shared = [
        key
        for key, choice in first.items()
        if all(key in other and choice.judgment.has_same_prompt(other[key].judgment) for other in others)
    ]
    if not others or not shared:
        return Panel(kappa={}, metrics={})
    rows = [first[key].judgment for key in shared]
    bootstrap = Bootstrap(rows)
    verdicts = {judge: [choices[key].verdict for key in shared] for judge, choices in keyed.items()}
    kappa = {a: {b: bootstrap.kappa(rows, verdicts[a], verdicts[b]) for b in keyed if b != a} for a in keyed}

    labelled = [key for key in shared if first[key].label is not None]
    if not labelled:
        return Panel(kappa, metrics={})
    rows = [first[key].judgment for key in labelled]
    votes = {judge: [choices[key] for key in labelled] for judge, choices in keyed.items()}
    errors = [[not vote.is_right for vote in part] for part in votes.values()]
    is_shared_error = list(map(all, zip(*errors, strict=True)))
    pairs, majority = _majority(chain(*votes.values()))
    alone = {judge: _majority(part)[1] for judge, part in votes.items()}
    best = max(alone, key=lambda judge: sum(alone[judge]))
    gains = [together - single for together, single in zip(majority, alone[best], strict=True)]
    metrics = {
        "all_wrong": bootstrap.mean(zip(rows, is_shared_error, strict=True)),
        "majority_accuracy": bootstrap.mean(zip(pairs, majority, strict=True)),
        "best_accuracy": bootstrap.mean(zip(pairs, alone[best], strict=True)),
        "majority_gain": bootstrap.mean(zip(pairs, gains, strict=True), span=(-1, 1)),
    }
    correlations = [bootstrap.pearson(rows, one, other) for one, other in combinations(errors, 2)]
    if all(correlation.is_defined for correlation in correlations):  # a faultless judge has none
        metrics["effective_judges"] = _effective_judges(len(errors), average(correlations))
    all_wrong = {
        j.case: Outcome(True, 0, f"Label: {j.label or j.target}", [j]) for j in compress(rows, is_shared_error)
    }
    return Panel(kappa, metrics, best, list(all_wrong.values()))


def _choices(benchmark: Benchmark, judgments: Judgments) -> dict[Hashable, Choice]:
    """A benchmark with no choices of its own, such as the audit, is compared by where each judge fails."""
    of_one_seed = [j for j in judgments if j.seed == judgments[0].seed]
    outcomes = (Choice(outcome.evidence[0], (), outcome.is_wrong, None) for outcome in benchmark.outcomes(of_one_seed))
    choices = list(benchmark.choices(of_one_seed)) or outcomes
    return {(c.judgment.row, c.judgment.probe, c.positions, c.label): c for c in choices}


def _majority(votes: Iterable[Choice]) -> tuple[Judgments, Sequence[float]]:
    """Return a judgment of each pair of responses, and whether most votes on that pair are right. A draw is half."""

    def pair(vote: Choice) -> Hashable:
        j = vote.judgment
        return j.case, frozenset(j.responses[i] if j.responses else i for i in vote.positions)

    pairs = grouped(votes, pair).values()
    shares = [fmean(vote.is_right for vote in alike) for alike in pairs]
    return [alike[0].judgment for alike in pairs], [0.5 if share == 0.5 else round(share) for share in shares]


def _effective_judges(judges: int, correlation: Metric) -> Metric:
    """n judges whose errors correlate by r are worth n / (1 + (n - 1) r). A negative r counts as independence."""
    return correlation.map(lambda r: judges / (1 + (judges - 1) * r.clip(0, 1)))
