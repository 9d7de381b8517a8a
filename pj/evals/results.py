"""From judgments to what is reported: each judge's figures, and how it differs from the first judge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from types import ModuleType
from typing import Any

from pj.evals import bias, mllm_judge, perception
from pj.evals.bootstrap import Bootstrap, Metrics, average, is_defined
from pj.evals.judgments import Judgment, Outcome, grouped, usable

# Each has DESCRIPTIONS (its headline metrics), metrics(), outcomes() and notes(). Public ones have published() too.
SCORERS: dict[str, ModuleType] = {"perception": perception, "mllm-judge": mllm_judge, "judgebias": bias, "audit": bias}

MIN_CLUSTERS = 20  # for an interval to be trusted
MAX_LEFT_OUT = 0.01  # of the judgments, for figures to stand beside published ones


@dataclass(frozen=True)
class JudgeResult:
    """One judge on one benchmark."""

    judgments: list[Judgment]  # those that count
    metrics: Metrics  # the mean over seeds
    by_seed: dict[int, Metrics]
    outcomes: dict[tuple[str, int], Outcome]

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
    by_judge: dict[str, JudgeResult]
    comparisons: dict[str, Comparison]
    published: dict[str, dict[str, float]]
    notes: list[str]

    @property
    def first(self) -> str:
        return next(iter(self.by_judge))

    @property
    def headlines(self) -> dict[str, str]:
        """Each figure's name with its meaning."""
        meanings = SCORERS[self.bench].DESCRIPTIONS.items()
        return {name: text for name, text in meanings if any(name in own.metrics for own in self.by_judge.values())}


def score(judgments: Sequence[Judgment]) -> list[BenchmarkResult]:
    return [_result(bench, own) for bench, own in grouped(judgments, lambda j: j.bench).items() if usable(own)]


def _result(bench: str, judgments: list[Judgment]) -> BenchmarkResult:
    scorer, counted = SCORERS[bench], usable(judgments)
    by_judge = {judge: _standing(scorer, own) for judge, own in grouped(counted, lambda j: j.judge).items()}
    (first, baseline), *others = by_judge.items()
    notes = [note for judge, judge_result in by_judge.items() for note in _notes(scorer, judge, judge_result)]
    comparisons = {}
    for judge, judge_result in others:
        if comparison := _compare(scorer, baseline, judge_result):
            comparisons[judge] = comparison
        shared = comparison.cases if comparison else 0
        if shared < max(baseline.cases, judge_result.cases):
            notes.append(f"{judge} and {first} have {shared} cases in common, and are compared only on those")
        ours, theirs = baseline.settings, judge_result.settings
        if differing := [key for key in ours if key != "limit" and ours[key] != theirs.get(key, ours[key])]:
            notes.append(f"{judge} and {first} were run with different settings: {', '.join(differing)}")
    rows = [scorer.published(own.judgments) for own in by_judge.values()] if hasattr(scorer, "published") else [{}]
    if left_out := len(judgments) - len(counted):
        notes.append(f"{left_out} of {len(judgments)} judgments are left out for want of a reply, maybe the hardest")
    is_comparable = all(rows) and left_out <= MAX_LEFT_OUT * len(judgments)
    return BenchmarkResult(bench, by_judge, comparisons, rows[0] if is_comparable else {}, list(dict.fromkeys(notes)))


def _standing(scorer: ModuleType, judgments: list[Judgment]) -> JudgeResult:
    bootstrap, seeds = Bootstrap(judgments), grouped(judgments, lambda j: j.seed)
    by_seed = {seed: scorer.metrics(own, bootstrap) for seed, own in seeds.items()}
    names = dict.fromkeys(name for own in by_seed.values() for name in own)
    metrics = {name: average(own[name] for own in by_seed.values() if name in own) for name in names}
    if scorer is bias and len(seeds) > 1:
        metrics |= bias.across_seeds(judgments, bootstrap)
    every: list[Outcome] = [outcome for own in seeds.values() for outcome in scorer.outcomes(own)]
    runs = grouped(every, lambda outcome: (outcome.kind, outcome.evidence[0].row))
    # The middle one of the seeds, so that a single unlucky sample doesn't make a case wrong.
    outcomes = {key: sorted(own, key=attrgetter("is_wrong", "severity"))[len(own) // 2] for key, own in runs.items()}
    return JudgeResult(judgments, {name: f for name, f in metrics.items() if is_defined(f)}, by_seed, outcomes)


def _compare(scorer: ModuleType, baseline: JudgeResult, judge_result: JudgeResult) -> Comparison | None:
    ones, others = _paired(scorer, baseline, judge_result)
    if not ones:
        return None
    before, after = (
        own if kept == own.judgments else _standing(scorer, kept)
        for own, kept in [(baseline, ones), (judge_result, others)]
    )
    differences = {name: f - before.metrics[name] for name, f in after.metrics.items() if name in before.metrics}
    if scorer is bias:
        differences |= bias.group_means(differences)  # over the types that both have
        differences.pop("bias/unparsed", None)  # of which none are left
    both = [(outcome, after.outcomes[key]) for key, outcome in before.outcomes.items() if key in after.outcomes]
    return Comparison(after.cases, differences, [(one, other) for one, other in both if one.is_wrong != other.is_wrong])


def _paired(scorer: ModuleType, baseline: JudgeResult, judge_result: JudgeResult) -> list[list[Judgment]]:
    """Each judge's judgments of the probes that both judged: seed by seed, if they had the same seeds."""
    by_seed = baseline.by_seed.keys() == judge_result.by_seed.keys()

    def key(j: Judgment) -> tuple[int, str, int]:
        return j.seed if by_seed else 0, j.probe, j.row

    # The bias figures leave out what is unparsed, so it must be left out for both.
    both = [[j for j in own.judgments if j.scores or scorer is not bias] for own in (baseline, judge_result)]
    others = {key(j): j for j in both[1]}
    common = {key(j): j.subject or others[key(j)].subject for j in both[0] if _is_same_case(j, others.get(key(j)))}
    if scorer is perception:  # the other probes only explain the main one
        common = {(seed, probe, row): s for (seed, probe, row), s in common.items() if (seed, "seen", row) in common}
    return [[j if j.subject else replace(j, subject=common[key(j)]) for j in own if key(j) in common] for own in both]


def _is_same_case(one: Judgment, other: Judgment | None) -> bool:
    """By all that both record: the paper's files keep only the label and the data set."""
    if other is None or (one.target, one.group) != (other.target, other.group):
        return False
    facts = [(one.id, other.id), (one.subject, other.subject), (tuple(one.responses), tuple(other.responses))]
    return all(a == b or a in (None, "", ()) or b in (None, "", ()) for a, b in facts)


def _notes(scorer: ModuleType, judge: str, judge_result: JudgeResult) -> Iterator[str]:
    yield from scorer.notes(judge_result.judgments)
    if not judge_result.judgments[0].subject:
        yield f"{judge}: its judgments don't name their images, so its intervals resample rows, and may be too narrow"
    if (clusters := len({judgment.cluster for judgment in judge_result.judgments})) < MIN_CLUSTERS:
        yield f"{clusters} distinct images or questions are too few for intervals that can be trusted"
    if refused := judge_result.settings.get("refused"):
        yield f"{judge}: its server refused the settings {refused}, and sampled in its own way"
    names = [name for own in judge_result.by_seed.values() for name in own if not is_defined(own[name])]
    if undefined := [name for name in dict.fromkeys(names) if not name.endswith("/shift")]:
        listed = ", ".join(undefined[:6]) + (f" and {len(undefined) - 6} more" if len(undefined) > 6 else "")
        yield f"{judge}: undefined on some seed (unparsed or constant scores), and left out of the means: {listed}"
