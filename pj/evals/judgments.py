"""The records that all benchmarks share: a Probe is sent to a judge, and the result is a Judgment."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pj.case import Case, asked
from pj.data.cases import Skipped, split_prompt
from pj.data.images import ImageSource, by_digest, digest
from pj.data.rankings import places
from pj.inference.calls import Reply
from pj.reward import is_ranking
from pj.runtime.errors import UnusableRow

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

BOTH_ORDERS = ("seen", "seen_reversed")  # the probes of a case whose responses are shown in two orders


@dataclass(frozen=True)
class Probe:
    """One way of showing one row of data."""

    name: str
    row: int
    case: Case  # as shown
    original: Case
    target: str | None = None
    group: str = ""  # the data set that the row comes from, for per-data-set metrics


@dataclass(slots=True)
class Judgment:
    bench: str
    judge: str
    seed: int
    probe: str
    row: int
    target: str | None
    text: str
    group: str = ""
    id: str | int | None = None
    where: str = ""
    scores: Sequence[float] | None = None
    complete: bool = True
    error: str | None = None  # why there is no text. Such a judgment is never scored
    failed: bool = False  # a server error, so a rerun may succeed
    subject: str = ""  # a digest of the row's first image, or else of its question
    question: str = ""
    responses: Sequence[str] = ()
    image_files: dict[str, str] = field(default_factory=dict)  # the row's unedited images: path -> digest
    settings: dict[str, Any] = field(default_factory=dict)
    confidence: float | None = None  # with --expected
    shown: tuple[ImageSource, ...] | None = None  # for the report. Not saved

    @classmethod
    def of(cls, probe: Probe, reply: Reply, **fields: Any) -> "Judgment":
        case = probe.case
        original = probe.original
        images = by_digest(original.images)
        question = "\n".join(text for role, text in case.messages if role == "user")
        question = question or (asked(case) if case.history else case.question)
        return cls(
            probe=probe.name,
            row=probe.row,
            target=probe.target,
            group=probe.group,
            id=original.id,
            where=original.where,
            subject=next(iter(images), None) or digest(repr((original.question, original.messages)).encode()),
            question=question,
            responses=case.responses,
            image_files={str(image.absolute()): key for key, image in images.items() if isinstance(image, Path)},
            shown=case.images,
            text=reply.text,
            complete=reply.complete,
            error=reply.error,
            failed=reply.failed,
            **fields,
        )

    @property
    def case(self) -> tuple[str, int]:
        """Identifies the case. MLLM-as-a-Judge numbers the rows of each task separately."""
        return self.probe if self.bench == "mllm-judge" else "", self.row

    @property
    def cluster(self) -> str:
        """The bootstrap's resampling unit: the subject if known, else the case."""
        return self.subject or str(self.case)


class Outcome(NamedTuple):
    """How a judge did on one case, for the report's examples and for finding where judges disagree."""

    is_wrong: bool
    severity: float
    summary: str
    evidence: list[Judgment]
    kind: str = ""  # the task or perturbation, if the benchmark has several


def in_both_orders(case: Case, row: int) -> dict[str, Case]:
    """Shuffled, and then reversed. A finished prompt of unknown layout can be shown only as it is."""
    try:
        shuffled = split_prompt(case).shuffled("order", row)
    except UnusableRow:
        return {BOTH_ORDERS[0]: case}
    return dict(zip(BOTH_ORDERS, [shuffled, shuffled.select(range(case.size)[::-1])], strict=True))


def same_in_both_orders(judgments: Sequence[Judgment]) -> list[tuple[Judgment, bool]]:
    """For each case that was shown in both, whether they gave the same ranking."""
    cases = grouped((j for j in judgments if j.probe in BOTH_ORDERS), lambda j: j.row).values()
    pairs = [both for both in cases if len(both) == 2]
    return [(a, bool(a.scores and b.scores and places(a.scores) == places(b.scores)[::-1])) for a, b in pairs]


def fits_ranking(judgment: Judgment, ranking: str) -> bool:
    return is_ranking(ranking) and (judgment.scores is None or len(judgment.scores) == len(ranking))


def has_one_score(judgment: Judgment) -> bool:
    """Whether the judgment has a single score from 1 to 10, or no verdict at all."""
    return judgment.scores is None or (len(judgment.scores) == 1 and 1 <= judgment.scores[0] <= 10)


def by_group(judgments: Sequence[Judgment], measure: Callable[[Sequence[Judgment]], dict[str, T]]) -> dict[str, T]:
    """Each metric as NAME, and for each group as NAME/GROUP."""
    groups = [(group, measure(own)) for group, own in grouped(judgments, lambda j: j.group).items() if group]
    return measure(judgments) | {f"{name}/{group}": value for group, own in groups for name, value in own.items()}


def left_out(judgments: Sequence[Judgment]) -> list[Skipped]:
    """The rows that have errors, each with its first error."""
    rows = grouped((j for j in judgments if j.error), lambda j: j.where)
    return [Skipped(where, str(group[0].error)) for where, group in rows.items()]


def failed_calls(judgments: Sequence[Judgment]) -> list[Skipped]:
    return [Skipped(f"{j.where} ({j.judge}, {j.probe}, seed {j.seed})", str(j.error)) for j in judgments if j.failed]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def round_robin(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for turn in zip_longest(*groups) for item in turn if item is not None)


def stratified(items: list[T], key: Callable[[T], str], limit: int | None) -> list[T]:
    """At most `limit` items, from each group in turn: the public benchmarks' files are sorted by group."""
    return items if limit is None else list(round_robin(grouped(items, key).values()))[:limit]
