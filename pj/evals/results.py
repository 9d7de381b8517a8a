"""Judgments -> results: each judge's metrics, and their differences from the first judge's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from pj.evals.benchmark import Benchmark, Published
from pj.evals.benchmarks import benchmark_named
from pj.evals.bias import with_group_means
from pj.evals.bootstrap import Bootstrap, Metrics, average
from pj.evals.judgments import BOTH_ORDERS, Judgment, Judgments, Outcome, grouped
from pj.runtime.errors import Skipped

MIN_CLUSTERS = 20  # for an interval to be trusted
MAX_LEFT_OUT = 0.01  # of the judgments, for metrics to be compared with published ones
BY_CONFIDENCE = {  # the endings of an accuracy's further metrics, with --expected
    "_top90": "The same on the most confident 90%.",
    "_top50": "The same on the most confident 50%.",
    "_auroc": "The chance that a right verdict is more confident than a wrong one.",
}


class Kept(NamedTuple):
    """The verdicts that have at least this confidence."""

    confidence: float
    share: float
    accuracy: float


@dataclass(frozen=True)
class JudgeResult:
    judgments: list[Judgment]  # the usable ones
    lost: list[Judgment]  # those with no reply
    metrics: Metrics  # the mean over seeds
    by_seed: dict[int, Metrics]
    outcomes: dict[tuple[str, int], Outcome]
    coverage: list[Kept]  # empty without --expected

    @property
    def cases(self) -> int:
        return len({judgment.case for judgment in self.judgments})


@dataclass(frozen=True)
class Comparison:
    """A judge against the first, on the cases that both judged."""

    cases: int
    differences: Metrics
    disagreements: list[tuple[Outcome, Outcome]]  # the first judge's and this one's


class BenchmarkResult:
    def __init__(self, bench: str, judgments: list[Judgment]) -> None:
        self.bench = bench
        self.benchmark = benchmark = benchmark_named(bench)
        counted = usable(judgments)
        lost = grouped((j for j in judgments if j.error), lambda j: j.judge)
        by_judge = grouped(counted, lambda j: j.judge)
        self.by_judge = {name: _score(benchmark, part, lost.get(name, [])) for name, part in by_judge.items()}
        self.first, *others = self.by_judge
        compared = {judge: _compare(benchmark, self.by_judge[self.first], self.by_judge[judge]) for judge in others}
        self.comparisons = {judge: comparison for judge, comparison in compared.items() if comparison}

        self.left_out: dict[str, Counter[str]] = {}  # by judge and group, the rows that its metrics lack
        for judge, result in self.by_judge.items():
            answered = {j.case for j in result.judgments}
            unanswered = {j.case: j.group for j in judgments if j.judge == judge and j.case not in answered}
            unread = result.judgments[0].settings.get("skipped_rows", {})
            self.left_out[judge] = Counter(unanswered.values()) + Counter(unread)
        missing = len(judgments) - len(counted)
        self.notes = list(dict.fromkeys(note for judge in self.by_judge for note in self._notes(judge)))
        if missing:
            self.notes.append(f"{missing} of {len(judgments)} judgments have no reply, which widens the intervals")
        tables = [benchmark.published(result.judgments) for result in self.by_judge.values()]
        self.published: Published = tables[0] if all(tables) and missing <= MAX_LEFT_OUT * len(judgments) else {}

        by_confidence = {
            f"{benchmark.correct[0]}{end}": text for end, text in BY_CONFIDENCE.items() if benchmark.correct
        }
        measured = {name for result in self.by_judge.values() for name in result.metrics}
        self.headlines = {
            name: text for name, text in (benchmark.descriptions | by_confidence).items() if name in measured
        }

    def _notes(self, judge: str) -> Iterator[str]:
        result = self.by_judge[judge]
        baseline = self.by_judge[self.first]
        settings = result.judgments[0].settings
        if splits := settings.get("data"):
            yield f"the cases are from {', '.join(splits)}"
        yield from self.benchmark.notes(result.judgments)
        if not result.judgments[0].subject:
            yield f"{judge}: the judgments don't record their images, so the intervals may be too narrow"
        if (clusters := len({judgment.cluster for judgment in result.judgments})) < MIN_CLUSTERS:
            yield f"{clusters} distinct images or questions are too few for reliable intervals"
        if settings.get("model_labels"):
            yield "some or all of the labels are a model's verdicts, so these figures show agreement with that model"
        if settings.get("refused"):
            yield f"{judge}: the server refused the settings {settings['refused']}, so its own defaults applied"
        undefined = sorted({name for seed in result.by_seed.values() for name in seed if not seed[name].is_defined})
        if undefined:
            yield f"{judge}: not given, as the scores are mostly unparsed or constant: {', '.join(undefined):.300}"
        if judge != self.first:
            shared = self.comparisons[judge].cases if judge in self.comparisons else 0
            if shared < max(baseline.cases, result.cases):
                yield f"{judge} and {self.first} have {shared} cases in common, and are compared only on those"
            firsts = {"expected": False} | baseline.judgments[0].settings
            differing = [
                key for key, value in ({"expected": False} | settings).items() if firsts.get(key, value) != value
            ]
            if differing := [key for key in differing if key not in ("limit", "skipped_rows", "data")]:
                yield f"{judge} and {self.first} were run with different settings: {', '.join(differing)}"


def score(judgments: Judgments) -> list[BenchmarkResult]:
    return [
        BenchmarkResult(bench, part) for bench, part in grouped(judgments, lambda j: j.bench).items() if usable(part)
    ]


def usable(judgments: Judgments) -> list[Judgment]:
    """Keep the judgments with a reply. If one order of a case has an error, drop both: one alone is biased."""

    def case_of(j: Judgment) -> tuple[str, str, int, int]:
        return j.bench, j.judge, j.seed, j.row

    broken = {case_of(j) for j in judgments if j.error} & {case_of(j) for j in judgments if j.probe in BOTH_ORDERS}
    return [j for j in judgments if not j.error and case_of(j) not in broken]


def left_out(judgments: Judgments) -> list[Skipped]:
    """List the rows that have errors, each with its first."""
    rows = grouped((j for j in judgments if j.error), lambda j: j.where)
    return [Skipped(where, str(errors[0].error)) for where, errors in rows.items()]


def _score(
    benchmark: Benchmark, judgments: list[Judgment], lost: list[Judgment], is_subtracted: bool = False
) -> JudgeResult:
    bootstrap = Bootstrap(judgments, lost, is_subtracted)
    seeds = grouped(judgments, lambda j: j.seed)
    by_seed = {seed: benchmark.metrics(part, bootstrap) for seed, part in seeds.items()}
    names = dict.fromkeys(name for seed in by_seed.values() for name in seed)
    metrics = {name: average(seed[name] for seed in by_seed.values() if name in seed) for name in names}
    if len(seeds) > 1:
        metrics |= benchmark.across_seeds(judgments, bootstrap)
    outcomes = (outcome for part in seeds.values() for outcome in benchmark.outcomes(part))
    runs = grouped(outcomes, lambda outcome: (outcome.kind, outcome.evidence[0].row))
    # The median over seeds, so that a single unlucky sample doesn't make a case wrong.
    medians = {key: sorted(run, key=attrgetter("is_wrong", "severity"))[len(run) // 2] for key, run in runs.items()}
    coverage, confident = _by_confidence(benchmark, judgments, bootstrap)
    defined = {name: metric for name, metric in (metrics | confident).items() if metric.is_defined}
    return JudgeResult(judgments, lost, defined, by_seed, medians, coverage)


def _by_confidence(benchmark: Benchmark, judgments: Judgments, bootstrap: Bootstrap) -> tuple[list[Kept], Metrics]:
    """Measure accuracy as the least confident verdicts are left out, a tenth at a time. An unparsed one has none."""
    name, correct = benchmark.correct or ("", lambda judgment: None)
    credits = [(j, float(credit)) for j in judgments if (credit := correct(j)) is not None]
    if all(j.confidence is None for j, _ in credits):
        return [], {}
    confidences = [j.confidence or 0.0 for j, _ in credits]
    metrics = {f"{name}_auroc": bootstrap.auroc([j for j, _ in credits], confidences, [c == 1 for _, c in credits])}
    curve = []
    for percent in range(100, 0, -10):
        least = sorted(confidences)[len(credits) * (100 - percent) // 100]
        kept = [(j, credit) for j, credit in credits if (j.confidence or 0) >= least]
        accuracy = bootstrap.mean(kept)
        curve.append(Kept(least, len(kept) / len(credits), accuracy.value))
        if f"_top{percent}" in BY_CONFIDENCE:
            metrics[f"{name}_top{percent}"] = accuracy
    return list(dict.fromkeys(curve)), metrics


def _compare(benchmark: Benchmark, *results: JudgeResult) -> Comparison | None:
    """Score both judges again on the probes that both judged: seed by seed, if they had the same seeds."""
    is_by_seed = results[0].by_seed.keys() == results[1].by_seed.keys()

    def key(j: Judgment) -> tuple[int, str, int]:
        return j.seed if is_by_seed else 0, j.probe, j.row

    seconds = {key(j): j for j in results[1].judgments}
    shared = [(j, seconds[key(j)]) for j in results[0].judgments if key(j) in seconds]
    unlike = {one.case for one, other in shared if not _is_same(one, other)}
    subjects = {key(one): one.subject or other.subject for one, other in shared if one.case not in unlike}
    if not subjects:
        return None
    # The bias metrics leave out what is unparsed, so both judges must leave out the same.
    unparsed = {key(j) for pair in shared for j in pair if not j.scores and benchmark.scores_one_response}

    def paired(result: JudgeResult) -> list[Judgment]:
        kept = (replace(j, subject=subjects[key(j)]) for j in result.judgments if key(j) in subjects)
        return [replace(j, scores=None) if key(j) in unparsed else j for j in kept]

    lost = results[0].lost + results[1].lost
    before = _score(benchmark, paired(results[0]), lost, is_subtracted=True)
    after = _score(benchmark, paired(results[1]), lost)
    names = [name for name in after.metrics if name in before.metrics and name != "bias/unparsed"]
    outcomes = [(outcome, after.outcomes[case]) for case, outcome in before.outcomes.items() if case in after.outcomes]
    disagreements = [(one, other) for one, other in outcomes if one.is_wrong != other.is_wrong]
    differences = {name: after.metrics[name] - before.metrics[name] for name in names}
    # A type of bias may be undefined for one judge, and the two means would then be over different types.
    return Comparison(after.cases, with_group_means(differences), disagreements)


def _is_same(one: Judgment, other: Judgment) -> bool:
    """Compare only the fields that both have, since the paper's files record just the label and the data set."""
    if (one.target, one.group) != (other.target, other.group):
        return False
    fields = [(one.id, other.id), (one.subject, other.subject), (one.responses, other.responses)]
    return all(a == b or a in (None, "", ()) or b in (None, "", ()) for a, b in fields)
