"""Judgments -> results: each judge's metrics, and their differences from the first judge's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from pj.evals.benchmark import Benchmark, Published
from pj.evals.benchmarks import benchmark_named
from pj.evals.bootstrap import Bootstrap, Metrics, average, is_defined
from pj.evals.confidence import Kept, by_confidence, describe_confidence
from pj.evals.judgments import Judgment, Outcome, grouped

MIN_CLUSTERS = 20  # for an interval to be trusted
MAX_LEFT_OUT = 0.01  # of the judgments, for metrics to be compared with published ones


@dataclass(frozen=True)
class JudgeResult:
    """One judge on one benchmark."""

    judgments: list[Judgment]  # the usable ones
    metrics: Metrics  # the mean over seeds
    by_seed: dict[int, Metrics]
    outcomes: dict[tuple[str, int], Outcome]
    coverage: list[Kept]  # empty without --expected

    @property
    def cases(self) -> int:
        return len({judgment.case for judgment in self.judgments})

    @property
    def settings(self) -> dict[str, Any]:
        return self.judgments[0].settings


@dataclass(frozen=True)
class Comparison:
    """A judge against the first, on the cases that both judged."""

    cases: int
    differences: Metrics
    disagreements: list[tuple[Outcome, Outcome]]  # the first judge's and this one's


@dataclass(frozen=True)
class BenchmarkResult:
    bench: str
    benchmark: Benchmark
    by_judge: dict[str, JudgeResult]
    comparisons: dict[str, Comparison]
    published: Published
    notes: list[str]
    left_out: dict[str, Counter[str]]  # by judge and group, the rows that its metrics lack

    @property
    def first(self) -> str:
        return next(iter(self.by_judge))

    @property
    def headlines(self) -> dict[str, str]:
        """Each headline metric's name and description."""
        descriptions = (self.benchmark.descriptions | describe_confidence(self.benchmark)).items()
        return {name: text for name, text in descriptions if any(name in own.metrics for own in self.by_judge.values())}


def usable(judgments: Sequence[Judgment]) -> list[Judgment]:
    """Judgments with a reply. One order alone would be biased, so most benchmarks lose the whole case to an error."""
    errors = [j for j in judgments if j.error and not benchmark_named(j.bench).probes_stand_alone]
    broken = {(j.bench, j.judge, j.seed, j.row) for j in errors}
    return [j for j in judgments if not j.error and (j.bench, j.judge, j.seed, j.row) not in broken]


def score(judgments: Sequence[Judgment]) -> list[BenchmarkResult]:
    return [_score_benchmark(bench, own) for bench, own in grouped(judgments, lambda j: j.bench).items() if usable(own)]


def _score_benchmark(bench: str, judgments: list[Judgment]) -> BenchmarkResult:
    benchmark = benchmark_named(bench)
    counted = usable(judgments)
    by_judge = {judge: _score_judge(benchmark, own) for judge, own in grouped(counted, lambda j: j.judge).items()}
    (first, baseline), *others = by_judge.items()
    notes = [note for judge, result in by_judge.items() for note in _notes(benchmark, judge, result)]
    comparisons = {}
    for judge, result in others:
        if comparison := _compare(benchmark, baseline, result):
            comparisons[judge] = comparison
        shared = comparison.cases if comparison else 0
        if shared < max(baseline.cases, result.cases):
            notes.append(f"{judge} and {first} have {shared} cases in common, and are compared only on those")
        differing = [key for key, value in baseline.settings.items() if result.settings.get(key, value) != value]
        differing = [key for key in differing if key not in ("limit", "skipped_rows", "expected")]
        differing += ["expected"] if baseline.settings.get("expected") != result.settings.get("expected") else []
        if differing:
            notes.append(f"{judge} and {first} were run with different settings: {', '.join(differing)}")
    rows = [benchmark.published(own.judgments) for own in by_judge.values()]
    if left_out := len(judgments) - len(counted):
        notes.append(f"{left_out} of {len(judgments)} judgments are left out for lack of a reply, which may add bias")
    is_comparable = all(rows) and left_out <= MAX_LEFT_OUT * len(judgments)
    missing = {judge: _left_out(own, [j for j in judgments if j.judge == judge]) for judge, own in by_judge.items()}
    published = rows[0] if is_comparable else {}
    return BenchmarkResult(bench, benchmark, by_judge, comparisons, published, list(dict.fromkeys(notes)), missing)


def _left_out(result: JudgeResult, asked: list[Judgment]) -> Counter[str]:
    """Count by group the rows that couldn't be read, and those that got no reply."""
    answered = {judgment.case for judgment in result.judgments}
    unanswered = {judgment.case: judgment.group for judgment in asked if judgment.case not in answered}
    return Counter(unanswered.values()) + Counter(result.settings.get("skipped_rows", {}))


def _score_judge(benchmark: Benchmark, judgments: list[Judgment]) -> JudgeResult:
    bootstrap = Bootstrap(judgments)
    seeds = grouped(judgments, lambda j: j.seed)
    by_seed = {seed: benchmark.metrics(own, bootstrap) for seed, own in seeds.items()}
    names = dict.fromkeys(name for own in by_seed.values() for name in own)
    metrics = {name: average(own[name] for own in by_seed.values() if name in own) for name in names}
    if len(seeds) > 1:
        metrics |= benchmark.across_seeds(judgments, bootstrap)
    per_seed: list[Outcome] = [outcome for own in seeds.values() for outcome in benchmark.outcomes(own)]
    runs = grouped(per_seed, lambda outcome: (outcome.kind, outcome.evidence[0].row))
    # The median over seeds, so that a single unlucky sample doesn't make a case wrong.
    outcomes = {key: sorted(own, key=attrgetter("is_wrong", "severity"))[len(own) // 2] for key, own in runs.items()}
    coverage, confidence_metrics = by_confidence(benchmark, judgments, bootstrap)
    defined = {name: metric for name, metric in (metrics | confidence_metrics).items() if is_defined(metric)}
    return JudgeResult(judgments, defined, by_seed, outcomes, coverage)


def _compare(benchmark: Benchmark, baseline: JudgeResult, result: JudgeResult) -> Comparison | None:
    kept_baseline, kept = _paired(benchmark, baseline, result)
    if not kept_baseline:
        return None
    before = baseline if kept_baseline == baseline.judgments else _score_judge(benchmark, kept_baseline)
    after = result if kept == result.judgments else _score_judge(benchmark, kept)
    subtracted = {name: m - before.metrics[name] for name, m in after.metrics.items() if name in before.metrics}
    both = [(outcome, after.outcomes[key]) for key, outcome in before.outcomes.items() if key in after.outcomes]
    disagreements = [(one, other) for one, other in both if one.is_wrong != other.is_wrong]
    return Comparison(after.cases, benchmark.differences(subtracted), disagreements)


def _paired(benchmark: Benchmark, baseline: JudgeResult, result: JudgeResult) -> list[list[Judgment]]:
    """Each judge's judgments of the probes that both judged: seed by seed, if they had the same seeds."""
    by_seed = baseline.by_seed.keys() == result.by_seed.keys()

    def key(j: Judgment) -> tuple[int, str, int]:
        return j.seed if by_seed else 0, j.probe, j.row

    both = [list(filter(benchmark.can_compare, own.judgments)) for own in (baseline, result)]
    others = {key(j): j for j in both[1]}
    common = {key(j): j.subject or others[key(j)].subject for j in both[0] if _is_same_case(j, others.get(key(j)))}
    if main := benchmark.main_probe:
        common = {(seed, probe, row): s for (seed, probe, row), s in common.items() if (seed, main, row) in common}
    return [[j if j.subject else replace(j, subject=common[key(j)]) for j in own if key(j) in common] for own in both]


def _is_same_case(one: Judgment, other: Judgment | None) -> bool:
    """Compares only the fields that both have: the paper's files record just the label and the data set."""
    if other is None or (one.target, one.group) != (other.target, other.group):
        return False
    fields = [(one.id, other.id), (one.subject, other.subject), (tuple(one.responses), tuple(other.responses))]
    return all(a == b or a in (None, "", ()) or b in (None, "", ()) for a, b in fields)


def _notes(benchmark: Benchmark, judge: str, result: JudgeResult) -> Iterator[str]:
    yield from benchmark.notes(result.judgments)
    if not result.judgments[0].subject:
        yield f"{judge}: the judgments don't record their images, so the intervals resample rows and may be too narrow"
    if (clusters := len({judgment.cluster for judgment in result.judgments})) < MIN_CLUSTERS:
        yield f"{clusters} distinct images or questions are too few for reliable intervals"
    if result.settings.get("model_labels"):
        yield "some or all of the labels are a model's verdicts, so these figures show agreement with that model"
    if refused := result.settings.get("refused"):
        yield f"{judge}: the server refused the settings {refused}, so its own defaults applied"
    names = [name for own in result.by_seed.values() for name in own if not is_defined(own[name])]
    if undefined := [name for name in dict.fromkeys(names) if not name.endswith("/shift")]:
        listed = ", ".join(undefined[:6]) + (f" and {len(undefined) - 6} more" if len(undefined) > 6 else "")
        yield f"{judge}: undefined on some seed (unparsed or constant scores), and left out of the means: {listed}"
