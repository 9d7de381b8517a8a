"""Judgments -> results: each judge's metrics, and their differences from the first judge's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from pj.evals import bias, confidence
from pj.evals.benchmark import prefixed
from pj.evals.benchmarks import benchmark_named
from pj.evals.bootstrap import Bootstrap, Metrics, average
from pj.evals.judgments import Choice, Judgments, Outcome, grouped, usable
from pj.evals.panel import panel_of

MAX_LEFT_OUT = 0.01  # of the judgments, for metrics to be compared with published ones
MAX_LEVELS = 11  # of ratings, for a confusion matrix


class JudgeResult:
    """One judge's figures on one benchmark."""

    def __init__(self, judgments: Judgments) -> None:
        self.judgments = usable(judgments)
        self.without_reply = [j for j in judgments if j.error]
        self.settings = self.judgments[0].settings
        bench = judgments[0].bench
        benchmark = benchmark_named(bench)

        answered = {j.case for j in self.judgments}
        unanswered = {j.case: j.group for j in judgments if j.case not in answered}
        self.cases = len(answered)
        self.left_out = Counter(unanswered.values()) + Counter(self.settings.get("skipped_rows", {}))  # by group

        bootstrap = Bootstrap(self.judgments, self.without_reply)
        seeds = grouped(self.judgments, lambda j: j.seed)
        self.by_seed = {seed: benchmark.metrics(part, bootstrap) for seed, part in seeds.items()}
        names = dict.fromkeys(name for seed in self.by_seed.values() for name in seed)
        metrics = {name: average(seed[name] for seed in self.by_seed.values() if name in seed) for name in names}
        if bench in bias.BENCHMARKS and len(seeds) > 1:
            metrics |= bias.across_seeds(self.judgments, bootstrap)
        confident, self.coverage, self.reliability = confidence.measure(benchmark, self.judgments, bootstrap)
        self.metrics = {name: metric for name, metric in (metrics | confident).items() if metric.is_defined}
        self.confusion = _confusion([c for c in benchmark.choices(self.judgments) if c.label is not None])

        # Take each case's median over the seeds, so that a single unlucky sample doesn't make it wrong.
        outcomes = (outcome for part in seeds.values() for outcome in benchmark.outcomes(part))
        runs = grouped(outcomes, lambda outcome: (outcome.kind, outcome.evidence[0].row))
        by_severity = attrgetter("is_wrong", "severity")
        self.outcomes = {case: sorted(run, key=by_severity)[len(run) // 2] for case, run in runs.items()}


class Comparison(NamedTuple):
    """A judge against the first, on the cases that both judged."""

    cases: int
    differences: Metrics
    disagreements: list[tuple[Outcome, Outcome]]  # the first judge's and this one's


class BenchmarkResult:
    def __init__(self, bench: str, judgments: Judgments) -> None:
        self.bench = bench
        self.benchmark = benchmark_named(bench)
        by_judge = grouped(judgments, lambda j: j.judge)
        self.by_judge = {judge: JudgeResult(part) for judge, part in by_judge.items() if usable(part)}
        self.first, *others = self.by_judge
        compared = {judge: _compare(self.by_judge[self.first], self.by_judge[judge]) for judge in others}
        self.comparisons = {judge: comparison for judge, comparison in compared.items() if comparison}
        self.panel = panel_of(self.benchmark, {judge: result.judgments for judge, result in self.by_judge.items()})
        self.headlines = dict(self._headlines())

        self.total = len(judgments)  # these two count judgments
        self.unusable = self.total - len(usable(judgments))
        tables = [self.benchmark.published(result.judgments) for result in self.by_judge.values()]
        self.published = tables[0] if all(tables) and self.unusable <= MAX_LEFT_OUT * self.total else {}

    def _headlines(self) -> Iterator[tuple[str, str]]:
        """Yield the measured metrics that have a description. Systems, which share one, come best first."""
        descriptions = self.benchmark.descriptions | prefixed(
            self.benchmark.credit_for_confidence[0], confidence.DESCRIPTIONS
        )
        values = {name: m.value for result in reversed(self.by_judge.values()) for name, m in result.metrics.items()}
        for key, text in descriptions.items():
            below = [name for name in values if key[-1] == "/" and name.startswith(key) and "/over/" not in name]
            for name in [key] if key in values else sorted(below, key=values.__getitem__, reverse=True):
                yield name, text


def score(judgments: Judgments) -> list[BenchmarkResult]:
    by_bench = grouped(judgments, lambda j: j.bench)
    return [BenchmarkResult(bench, part) for bench, part in by_bench.items() if usable(part)]


def _confusion(choices: list[Choice]) -> dict[str, dict[str, int]]:
    """Count the choices by label and verdict."""

    def name(value: str | float | None) -> str:
        return "unparsed" if value is None else value if isinstance(value, str) else f"{value:g}"

    counts = Counter((choice.label, choice.verdict) for choice in choices)
    labels = {label for label, _ in counts}
    if len(labels) > MAX_LEVELS:
        return {}
    kinds = sorted(set().union(*counts), key=lambda kind: (kind is None, isinstance(kind, str), kind))
    return {name(row): {name(column): counts[row, column] for column in kinds} for row in kinds if row in labels}


def _compare(first: JudgeResult, second: JudgeResult) -> Comparison | None:
    """Score both judges again on the probes that both judged: seed by seed, if they had the same seeds."""
    has_same_seeds = first.by_seed.keys() == second.by_seed.keys()
    key = attrgetter("seed", "probe", "row") if has_same_seeds else attrgetter("probe", "row")
    seconds = {key(j): j for j in second.judgments}
    shared = [(j, seconds[key(j)]) for j in first.judgments if key(j) in seconds]
    unlike = {one.case for one, other in shared if not one.has_same_prompt(other)}
    subjects = {key(one): one.subject or other.subject for one, other in shared if one.case not in unlike}
    if not subjects:
        return None
    # The bias metrics leave out what is unparsed, so both judges must leave out the same.
    unparsed = {key(j) for pair in shared for j in pair if not j.scores and j.bench in bias.BENCHMARKS}

    def rescored(result: JudgeResult) -> JudgeResult:
        kept = [replace(j, subject=subjects[key(j)]) for j in result.judgments if key(j) in subjects]
        kept = [replace(j, scores=None) if key(j) in unparsed else j for j in kept]
        return JudgeResult(kept + first.without_reply + second.without_reply)

    before = rescored(first)
    after = rescored(second)
    names = [name for name, metric in after.metrics.items() if name in before.metrics and metric.interval]
    differences = {name: after.metrics[name] - before.metrics[name] for name in names if name != "bias/unparsed"}
    outcomes = [(outcome, after.outcomes[case]) for case, outcome in before.outcomes.items() if case in after.outcomes]
    return Comparison(after.cases, differences, [pair for pair in outcomes if pair[0].is_wrong != pair[1].is_wrong])
