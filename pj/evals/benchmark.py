"""What a benchmark's module defines: how to make its probes, and how to measure the judgments of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pj.case import Case
from pj.data.columns import Columns
from pj.data.finished_prompts import require_fair_positions
from pj.data.rows import read_cases
from pj.evals.bootstrap import Bootstrap, Metrics
from pj.evals.judgments import Choice, Judgment, Judgments, Outcome, Probe, limited
from pj.inference.calls import Reply
from pj.inference.judge import Judge
from pj.runtime.errors import Skipped, UnusableRow, require_few_skipped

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
    in_pairs: bool = False  # one of the judges was trained only on pairs
    trained_size: int = 1  # the most responses that one of the judges was trained to see at once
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

    def sample(self, usable: list[T], skipped: list[Skipped]) -> list[T]:
        """Apply --limit to a user's rows, unless too many of them have been skipped."""
        require_few_skipped(", ".join(self.sources), len(usable), skipped, self.max_skipped)
        return limited(usable, self.limit)


@dataclass(frozen=True)
class Benchmark:
    descriptions: dict[str, str]  # of the headline metrics, by name. A name that ends in / stands for those below it
    load: Callable[[Data], Loaded]
    metrics: Callable[[Judgments, Bootstrap], Metrics]  # of one judge and one seed
    outcomes: Callable[[Judgments], Iterable[Outcome]]  # for the report's examples

    choices: Callable[[Judgments], Iterable[Choice]] = lambda judgments: ()  # to compare with labels and other judges
    outcome_names: tuple[str, str] = ("right", "wrong")
    uses_labels: bool = False  # the user's, which mustn't be the judge's own verdicts
    is_public: bool = False  # it has its own data. Any other runs on the user's cases
    prepare: Callable[[Judge, list[Probe]], Loaded] | None = None  # for probes that the judge helps to make
    papers_rule: Callable[[Probe, Reply], list[float]] | None = None  # reads the scores, with the paper's sampling
    scores_one_response: bool = False  # as the bias benchmarks do, which measure only the scores that parse
    across_seeds: Callable[[Judgments, Bootstrap], Metrics] = lambda judgments, bootstrap: {}
    # With --expected: an accuracy's name, and what each judgment adds to it (or None), to draw it against confidence.
    correct: tuple[str, Callable[[Judgment], float | None]] | None = None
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
        chosen = limited(by_case, data.limit) if dataset else data.sample(by_case, skipped)
        return [probe for probes in chosen for probe in probes], skipped

    return load
