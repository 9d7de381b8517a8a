"""Judgments -> results: each judge's metrics, and their differences from the first judge's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from pj.evals import confidence
from pj.evals.benchmark import Benchmark, Published
from pj.evals.benchmarks import benchmark_named
from pj.evals.bootstrap import Bootstrap, Metrics, average
from pj.evals.judgments import Judgment, Judgments, Outcome, grouped, with_their_reverses
from pj.evals.panel import panel_of
from pj.runtime.errors import Skipped

MIN_CLUSTERS = 20  # for an interval to be trusted
MAX_LEFT_OUT = 0.01  # of the judgments, for metrics to be compared with published ones
MAX_LEVELS = 11  # of ratings, for a confusion matrix


@dataclass(frozen=True)
class JudgeResult:
    judgments: list[Judgment]  # the usable ones
    lost: list[Judgment]  # those with no reply
    metrics: Metrics  # the mean over seeds
    by_seed: dict[int, Metrics]
    outcomes: dict[tuple[str, int], Outcome]
    coverage: list[confidence.Point]  # these two are empty without --expected
    reliability: list[confidence.Point]
    confusion: dict[str, dict[str, int]]  # counts, by label and verdict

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
        self.panel = panel_of(benchmark, by_judge)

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

        self.headlines = dict(self._headlines())

    def _headlines(self) -> Iterator[tuple[str, str]]:
        """Yield the measured metrics that have a description. Systems, which share one, come best first."""
        accuracy = self.benchmark.correct[0] if self.benchmark.correct else ""
        descriptions = self.benchmark.descriptions | {
            accuracy + end: text for end, text in confidence.DESCRIPTIONS.items()
        }
        values = {name: m.value for result in reversed(self.by_judge.values()) for name, m in result.metrics.items()}
        for key, text in descriptions.items():
            below = [name for name in values if key[-1] == "/" and name.startswith(key) and "/over/" not in name]
            for name in [key] if key in values else sorted(below, key=values.__getitem__, reverse=True):
                yield name, text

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
            yield f"the intervals are unreliable with so few distinct images or questions: {clusters}"
        if settings.get("model_labels"):
            yield "some or all of the labels are a model's verdicts, so these figures show agreement with that model"
        if settings.get("unshuffled"):
            yield f"{judge} saw the responses only in the rows' own order, so a position may have decided its verdicts"
        if (scale := settings.get("scale", [1, 10])) != [1, 10]:
            yield f"{judge}: its scores are read on a scale from {scale[0]:g} to {scale[1]:g}, and shown from 1 to 10"
        if settings.get("refused"):
            yield f"{judge}: the server refused the settings {settings['refused']}, so its own defaults applied"
        undefined = sorted({name for seed in result.by_seed.values() for name in seed if not seed[name].is_defined})
        if undefined:
            yield f"{judge}: not given, as the scores are mostly unparsed or constant: {', '.join(undefined):.300}"
        if judge != self.first:
            shared = self.comparisons[judge].cases if judge in self.comparisons else 0
            if shared < max(baseline.cases, result.cases):
                yield f"{judge} and {self.first} are compared only on the cases that they have in common: {shared}"
            firsts = {"expected": False} | baseline.judgments[0].settings
            differing = [
                key for key, value in ({"expected": False} | settings).items() if firsts.get(key, value) != value
            ]
            if differing := [
                key for key in differing if key not in ("limit", "skipped_rows", "data", "scale", "ratings")
            ]:
                yield f"{judge} and {self.first} were run with different settings: {', '.join(differing)}"


def score(judgments: Judgments) -> list[BenchmarkResult]:
    return [
        BenchmarkResult(bench, part) for bench, part in grouped(judgments, lambda j: j.bench).items() if usable(part)
    ]


def usable(judgments: Judgments) -> list[Judgment]:
    """Keep the judgments with a reply. A case that is shown in two orders is dropped whole: one alone is biased."""

    def case_of(j: Judgment) -> tuple[str, str, int, int]:
        return j.bench, j.judge, j.seed, j.row

    broken = {case_of(j) for j in judgments if j.error} & {case_of(j) for j, *_ in with_their_reverses(judgments)}
    return [j for j in judgments if not j.error and case_of(j) not in broken]


def left_out(judgments: Judgments) -> list[Skipped]:
    """List the rows that have errors, each with its first."""
    rows = grouped((j for j in judgments if j.error), lambda j: j.where)
    return [Skipped(where, str(errors[0].error)) for where, errors in rows.items()]


def _score(benchmark: Benchmark, judgments: list[Judgment], lost: list[Judgment]) -> JudgeResult:
    bootstrap = Bootstrap(judgments, lost)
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
    confident, coverage, reliability = confidence.measure_confidence(benchmark, judgments, bootstrap)
    defined = {name: metric for name, metric in (metrics | confident).items() if metric.is_defined}
    confusion = _confusion(benchmark, judgments)
    return JudgeResult(judgments, lost, defined, by_seed, medians, coverage, reliability, confusion)


def _confusion(benchmark: Benchmark, judgments: Judgments) -> dict[str, dict[str, int]]:
    def name(value: str | float | None) -> str:
        return "unparsed" if value is None else value if isinstance(value, str) else f"{value:g}"

    labelled = (choice for choice in benchmark.choices(judgments) if choice.label is not None)
    counts = Counter((choice.label, choice.verdict) for choice in labelled)
    kinds = sorted(
        {kind for pair in counts for kind in pair}, key=lambda kind: (kind is None, isinstance(kind, str), kind)
    )
    labels = [kind for kind in kinds if any(label == kind for label, _ in counts)]
    matrix = {name(label): {name(verdict): counts[label, verdict] for verdict in kinds} for label in labels}
    return matrix if len(labels) <= MAX_LEVELS else {}


def _compare(benchmark: Benchmark, *results: JudgeResult) -> Comparison | None:
    """Score both judges again on the probes that both judged: seed by seed, if they had the same seeds."""
    is_by_seed = results[0].by_seed.keys() == results[1].by_seed.keys()

    def key(j: Judgment) -> tuple[int, str, int]:
        return j.seed if is_by_seed else 0, j.probe, j.row

    seconds = {key(j): j for j in results[1].judgments}
    shared = [(j, seconds[key(j)]) for j in results[0].judgments if key(j) in seconds]
    unlike = {one.case for one, other in shared if not one.has_same_prompt(other)}
    subjects = {key(one): one.subject or other.subject for one, other in shared if one.case not in unlike}
    if not subjects:
        return None
    # The bias metrics leave out what is unparsed, so both judges must leave out the same.
    unparsed = {key(j) for pair in shared for j in pair if not j.scores and benchmark.scores_one_response}

    def paired(result: JudgeResult) -> list[Judgment]:
        kept = (replace(j, subject=subjects[key(j)]) for j in result.judgments if key(j) in subjects)
        return [replace(j, scores=None) if key(j) in unparsed else j for j in kept]

    lost = results[0].lost + results[1].lost
    before = _score(benchmark, paired(results[0]), lost)
    after = _score(benchmark, paired(results[1]), lost)
    names = [name for name, metric in after.metrics.items() if name in before.metrics and metric.interval]
    outcomes = [(outcome, after.outcomes[case]) for case, outcome in before.outcomes.items() if case in after.outcomes]
    disagreements = [(one, other) for one, other in outcomes if one.is_wrong != other.is_wrong]
    differences = {name: after.metrics[name] - before.metrics[name] for name in names if name != "bias/unparsed"}
    return Comparison(after.cases, differences, disagreements)
