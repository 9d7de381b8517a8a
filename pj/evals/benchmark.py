"""The record that says how to load, ask and score a benchmark, and the defaults that most benchmarks share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pj.case import Case
from pj.data.cases import Skipped
from pj.data.columns import Columns
from pj.data.images import ImageSpool
from pj.data.layouts import SYNONYMS, Row, first
from pj.data.rows import rows_and_cases
from pj.evals.bootstrap import Bootstrap, Metrics
from pj.evals.judgments import Judgment, Outcome, Probe, stratified
from pj.inference.calls import Call, Reply
from pj.inference.judge import Judge
from pj.runtime.errors import UnusableRow
from pj.runtime.ranks import seed_for

Judgments = Sequence[Judgment]
Published = dict[str, dict[str, float]]  # by judge and metric


@dataclass(frozen=True)
class Options:
    """evaluate.py's flags of these names. None takes the benchmark's own default."""

    limit: int | None
    seeds: list[int] | None
    temperature: float | None
    max_response_tokens: int | None
    max_pixels: int | None
    prompts: str | None
    stop_loops: bool
    vllm_args: dict[str, Any] | None
    verdict_format: str
    restricted_images: Path | None
    in_pairs: bool  # not a flag: one of the judges was trained only on pairs


class Data(NamedTuple):
    sources: list[str]  # empty for a public benchmark's own data
    columns: Columns = None

    @property
    def name(self) -> str | None:
        return ", ".join(self.sources) or None  # only a run's val_data can be several


class Loaded(NamedTuple):
    probes: list[Probe]
    skipped: list[Skipped]
    skipped_groups: Sequence[str] = ()  # each skipped row's group, if they are known


def usual_call(judge: Judge, probe: Probe, seed: int, options: Options, system: str | None = None) -> Call:
    own_seed = seed_for(seed, probe.name, probe.row)  # so that the rows' noise is independent
    return judge.call(probe.case, own_seed, system=system)


def usual_scores(probe: Probe, reply: Reply, options: Options) -> Sequence[float] | None:
    return reply.scores(probe.case.size) if probe.case.size else None


@dataclass(frozen=True)
class Benchmark:
    descriptions: dict[str, str]  # of the headline metrics, by name
    load: Callable[[Data, Options], Loaded]
    metrics: Callable[[Judgments, Bootstrap], Metrics]  # of one judge and one seed
    outcomes: Callable[[Judgments], Iterable[Outcome]]  # for the report's examples

    # Loading
    is_public: bool = False  # a public benchmark has its own data. Any other runs on the user's cases
    is_at: Callable[[str], bool] = lambda path: False  # whether a bare --data path holds this benchmark's data
    prepare: Callable[[Judge, list[Probe], Options], Loaded] | None = None  # for probes that the judge helps to make
    is_valid: Callable[[Judgment], bool] = lambda judgment: True  # for a judgment that was read from a file

    # Asking
    seeds: Sequence[int] = (0,)
    temperature: float | None = None  # None: 1 for several seeds, and otherwise greedy
    max_tokens: int | None = None  # None: the judge's own limit
    most_calls: Callable[[list[Probe], int, Options], int] = lambda probes, seeds, options: len(probes) * seeds
    call: Callable[[Judge, Probe, int, Options], Call] = usual_call
    scores: Callable[[Probe, Reply, Options], Sequence[float] | None] = usual_scores
    settings: Sequence[str] = ()  # any options that only this benchmark uses. They are saved with its judgments

    # Scoring
    probes_stand_alone: bool = False  # if not, a case's probes count only together
    across_seeds: Callable[[Judgments, Bootstrap], Metrics] = lambda judgments, bootstrap: {}
    # With --expected: an accuracy's name, and what each judgment adds to it (or None), to draw it against confidence.
    correct: tuple[str, Callable[[Judgment], float | None]] | None = None
    notes: Callable[[Judgments], Iterable[str]] = lambda judgments: ()
    published: Callable[[Judgments], Published] = lambda judgments: {}

    # Comparing two judges
    can_compare: Callable[[Judgment], bool] = lambda judgment: True
    main_probe: str | None = None  # a case is compared only if both judged this probe of it
    differences: Callable[[Metrics], Metrics] = lambda subtracted: subtracted


def from_cases(
    probes_of: Callable[[Case, int, str, bool], Iterable[Probe]],
    dataset: str | None = None,
    group_of: Callable[[Row], str] | None = None,
) -> Callable[[Data, Options], Loaded]:
    """Make a `load` that calls `probes_of(case, row number, group, in_pairs)` for each case.

    The user's cases are read only as far as the limit. A public `dataset` is read whole, and the limit is spread over
    its groups. `group_of` gets a row with its keys in lower case; without it, a case's group is its source.
    """

    def load(data: Data, options: Options) -> Loaded:
        purpose = "test" if dataset else "judging"
        by_case = []
        skipped = []
        skipped_groups = []
        number = 0
        for row, case in rows_and_cases(data.sources or dataset or [], purpose, ImageSpool(), False, data.columns):
            lowered = {str(key).lower(): value for key, value in row.items()}
            group = group_of(lowered) if group_of else _source_of(lowered, case)
            try:
                if isinstance(case, Skipped):
                    raise UnusableRow(case.reason)
                number += 1
                by_case.append(list(probes_of(case, number - 1, group, options.in_pairs)))
            except UnusableRow as reason:
                skipped.append(Skipped(case.where, str(reason)))
                skipped_groups.append(group)
            if number == options.limit and not dataset:
                break
        chosen = stratified(by_case, lambda probes: probes[0].group, options.limit if dataset else None)
        return Loaded([probe for probes in chosen for probe in probes], skipped, skipped_groups)

    return load


def _source_of(row: Row, case: Case | Skipped) -> str:
    source = case.source if isinstance(case, Case) else first(row, SYNONYMS["source"])
    return str(source or "")
