"""The records that all benchmarks share: a Probe is sent to a judge, and the result is a Judgment."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from pj.case import Case
from pj.ranking import places_of
from pj.runtime.ranks import permutation

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

BOTH_ORDERS = ("seen", "seen_reversed")  # the probes that show a case's responses shuffled, and then reversed


@dataclass(frozen=True)
class Probe:
    """One way of showing one row of data."""

    name: str
    row: int  # the case's index among those that could be read
    case: Case  # as shown
    original: Case
    target: str | None = None
    group: str = ""  # the part of the data that the row is from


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
    scores: list[int | float] | None = None  # in the order shown, from 1 to 10
    complete: bool = True
    error: str | None = None  # why there is no text. Such a judgment is never scored
    failed: bool = False  # a server's error, so a rerun may succeed
    subject: str = ""  # a digest of the row's first image, or else of its question
    question: str = ""
    responses: tuple[str, ...] = ()
    image_files: dict[str, str] = field(default_factory=dict)  # the row's unedited images: path -> digest
    settings: dict[str, Any] = field(default_factory=dict)
    confidence: float | None = None  # with --expected
    shown: Any = None  # the images as they were shown, for the report. They are not saved

    @property
    def case(self) -> tuple[str, int]:
        """Identifies the case. MLLM-as-a-Judge numbers the rows of each task separately."""
        return self.probe if self.bench == "mllm-judge" else "", self.row

    @property
    def cluster(self) -> str:
        """What the bootstrap resamples: the subject if it is known, and otherwise the case."""
        return self.subject or str(self.case)


Judgments = Sequence[Judgment]


class Outcome(NamedTuple):
    """How a judge did on one case, for the report's examples and for finding where judges disagree."""

    is_wrong: bool
    severity: float
    summary: str
    evidence: list[Judgment]
    kind: str = ""  # the task or perturbation, if the benchmark has several


def in_both_orders(case: Case, *key: int | str) -> list[Case]:
    """Shuffle the responses, and then reverse them. Those that can't be moved are shown only as they are."""
    shuffled = case.shuffled(*key)
    return [shuffled, shuffled.select(range(case.size)[::-1])] if case.can_move else [case]


def same_in_both_orders(judgments: Judgments) -> list[tuple[Judgment, bool]]:
    """For each case that was shown in both, tell whether they gave the same ranking."""
    cases = grouped((j for j in judgments if j.probe in BOTH_ORDERS), lambda j: j.row).values()
    pairs = [both for both in cases if len(both) == 2]
    return [(a, bool(a.scores and b.scores and places_of(a.scores) == places_of(b.scores)[::-1])) for a, b in pairs]


def by_group(judgments: Judgments, measure: Callable[[Judgments], dict[str, T]]) -> dict[str, T]:
    """Give each metric as NAME, and for each group as NAME/GROUP."""
    groups = [(group, measure(part)) for group, part in grouped(judgments, lambda j: j.group).items() if group]
    return measure(judgments) | {f"{name}/{group}": value for group, found in groups for name, value in found.items()}


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def round_robin(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for turn in zip_longest(*groups) for item in turn if item is not None)


def limited(items: list[T], limit: int | None) -> list[T]:
    """Take a seeded sample, in the items' order. A larger limit adds to a smaller one, so its replies are reused."""
    return [items[i] for i in sorted(permutation(len(items), "limit")[:limit])]
