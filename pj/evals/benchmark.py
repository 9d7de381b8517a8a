"""What a benchmark's module defines: how to make its probes, and how to measure the judgments of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pj.agreement import is_consistent
from pj.case import Case
from pj.data.columns import Columns
from pj.data.finished_prompts import require_fair_positions
from pj.data.rows import read_cases
from pj.evals.bootstrap import Bootstrap, Metrics
from pj.evals.judgments import Choice, Judgment, Judgments, Outcome, Probe, grouped, with_their_reverses
from pj.inference.judge import Judge
from pj.runtime.errors import Skipped, UnusableRow, require_few_skipped
from pj.runtime.ranks import permutation

T = TypeVar("T")
Loaded = tuple[list[Probe], list[Skipped]]
Published = dict[str, dict[str, float]]  # by judge and metric


@dataclass(frozen=True)
class Data:
    """What to load. The first five come from evaluate.py's flags."""

    sources: Sequence[str] = ()  # empty for a public benchmark's own data
    columns: Columns = None
    limit: int | None = None
    restricted_images: Path | None = None
    max_skipped: float = 1
    in_pairs: bool = False  # one of the judges takes only pairs
    audit_size: int = 1  # how many responses the audit shows, since some judges can't score one alone
    numbers: Sequence[int] = ()  # a row number for each case, in place of its position
    already_read: dict[str, tuple[list[Case], list[Skipped]]] = field(default_factory=dict)  # shared by benchmarks

    def cases(self, public: str | None = None, is_quiet: bool = False) -> tuple[list[Case], list[Skipped]]:
        """Read the sources, or else a `public` benchmark's own data, whose columns aren't the user's to name."""
        key = repr((self.sources, self.columns, public))
        if key not in self.already_read:
            sources = self.sources or public or ()
            purpose = "test" if public else "judging"
            self.already_read[key] = read_cases(sources, purpose, self.columns, is_quiet=is_quiet or bool(public))
        cases, skipped = self.already_read[key]
        return cases, skipped.copy()

    def require_few_skipped(self, usable: int, skipped: list[Skipped]) -> None:
        require_few_skipped(", ".join(self.sources) or "the benchmark", usable, skipped, self.max_skipped)

    def limited(self, items: list[T]) -> list[T]:
        """Take a seeded sample, in order. A larger limit adds to a smaller one, so that its replies are reused."""
        return [items[i] for i in sorted(permutation(len(items), "limit")[: self.limit])]


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    descriptions: dict[str, str]  # of the headline metrics, by name. A name that ends in / stands for those below it
    load: Callable[[Data], Loaded]
    metrics: Callable[[Judgments, Bootstrap], Metrics]  # of one judge and one seed
    outcomes: Callable[[Judgments], Iterable[Outcome]]  # for the report's examples

    is_public: bool = False  # it has its own data. Any other runs on the user's cases
    prepare: Callable[[Judge, list[Probe]], list[Probe]] | None = None  # for probes that the judge helps to make
    papers_rule: Callable[[Probe, str], list[float]] | None = None  # reads a reply's scores, with the paper's sampling
    outcome_names: tuple[str, str] = ("right", "wrong")
    choices: Callable[[Judgments], Iterable[Choice]] = lambda judgments: ()  # to compare with labels and other judges
    # With --expected: an accuracy's name, and what each judgment adds to it (or None), to draw it against confidence.
    credit_for_confidence: tuple[str, Callable[[Judgment], float | None]] = ("", lambda judgment: None)
    notes: Callable[[Judgments], Iterable[str]] = lambda judgments: ()
    published: Callable[[Judgments], Published] = lambda judgments: {}


def from_cases(
    probes_of: Callable[[Case, int, str, bool], Iterable[Probe]], dataset: str | None = None
) -> Callable[[Data], Loaded]:
    """Make a `load` that calls `probes_of(case, row number, source, in_pairs)` for each case."""

    def load(data: Data) -> Loaded:
        cases, skipped = data.cases(dataset)
        require_fair_positions(cases)
        by_case = []
        for row, case in zip(data.numbers or range(len(cases)), cases, strict=True):
            try:
                by_case.append(list(probes_of(case, row, case.source or "", data.in_pairs)))
            except UnusableRow as reason:
                skipped.append(Skipped.of(case.where, reason))
        if not dataset:  # a public benchmark is known to lack some of its rows
            data.require_few_skipped(len(by_case), skipped)
        return [probe for probes in data.limited(by_case) for probe in probes], skipped

    return load


def by_group(judgments: Judgments, measure: Callable[[Judgments], Metrics]) -> Metrics:
    """Give each metric as NAME, and for each group as NAME/GROUP."""
    groups = [(group, measure(part)) for group, part in grouped(judgments, lambda j: j.group).items() if group]
    return measure(judgments) | {f"{name}/{group}": value for group, found in groups for name, value in found.items()}


def order_consistency(judgments: Judgments, bootstrap: Bootstrap) -> Metrics:
    """How often a case's two orders give the same ranking. Identical responses have no order, and are left out."""
    found = []
    for first, second in (both for both in with_their_reverses(judgments) if len(both) == 2):
        if len(set(first.responses)) < len(first.responses):
            continue
        order = range(len(first.scores or second.scores or ()))
        found.append((first, is_consistent([(order, first.scores), (order[::-1], second.scores)])))
    return {"order_consistency": bootstrap.mean(found)} if found else {}


def prefixed(prefix: str, by_name: dict[str, T]) -> dict[str, T]:
    return {prefix + name: value for name, value in by_name.items()}
