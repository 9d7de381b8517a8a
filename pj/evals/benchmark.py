"""What a benchmark's module defines: how to make its probes, and how to measure the judgments of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pj.case import Case
from pj.data.columns import Columns
from pj.data.rows import read_cases
from pj.evals.bootstrap import Bootstrap, Metrics
from pj.evals.judgments import Judgment, Judgments, Outcome, Probe, limited
from pj.inference.calls import Reply
from pj.inference.judge import Judge
from pj.runtime.errors import Skipped, UnusableRow

Loaded = tuple[list[Probe], list[Skipped]]
Published = dict[str, dict[str, float]]  # by judge and metric


@dataclass(frozen=True)
class Data:
    """What to load. All but `in_pairs` come from evaluate.py's flags."""

    sources: Sequence[str] = ()  # empty for a public benchmark's own data
    columns: Columns = None
    limit: int | None = None
    restricted_images: Path | None = None
    in_pairs: bool = False  # one of the judges was trained only on pairs


@dataclass(frozen=True)
class Benchmark:
    descriptions: dict[str, str]  # of the headline metrics, by name
    load: Callable[[Data], Loaded]
    metrics: Callable[[Judgments, Bootstrap], Metrics]  # of one judge and one seed
    outcomes: Callable[[Judgments], Iterable[Outcome]]  # for the report's examples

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
        cases, skipped = read_cases(data.sources or dataset or (), "test" if dataset else "judging", data.columns)
        probes: list[Probe] = []
        for row, case in limited(list(enumerate(cases)), data.limit):
            try:
                probes += list(probes_of(case, row, case.source or "", data.in_pairs))
            except UnusableRow as reason:
                skipped.append(Skipped(case.where, str(reason)))
        return probes, skipped

    return load
