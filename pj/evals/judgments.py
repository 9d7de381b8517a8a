"""The records that all benchmarks share: a Probe is sent to a judge, and the result is a Judgment."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pj.agreement import is_consistent
from pj.case import Case, question_with_history
from pj.images import by_digest, digest
from pj.ranking import parse_ranking
from pj.runtime.ranks import permutation

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

BOTH_ORDERS = ("seen", "seen_reversed")  # the probes that show a case's responses shuffled, and then reversed


def subject_of(case: Case, digests: Iterable[str], folder: Path = Path()) -> str:
    """Take the first of the images' digests. Failing that, hash an unreadable image's path, or else the question."""
    paths = [str(image).removeprefix(f"{folder}/") for image in case.images if isinstance(image, Path)]
    return next(iter(digests), None) or digest(repr((paths[:1] or case.question, ())).encode())


@dataclass(frozen=True)
class Probe:
    """One way of showing one row of data."""

    name: str
    row: int  # the case's index among those that could be read
    case: Case  # as shown
    original: Case
    target: str | None = None
    group: str = ""  # the part of the data that the row is from
    systems: tuple[str, ...] = ()  # for `compare`: who wrote each response that is shown
    label: str | None = None  # for `compare`: how people rank those responses, if they have

    def fields(self) -> dict[str, Any]:
        """Return the fields of its Judgment that don't depend on the judge."""
        original = self.original
        images = by_digest(original.images)
        return {
            **{"probe": self.name, "row": self.row, "target": self.target, "group": self.group},
            **{"systems": self.systems, "label": self.label, "id": original.id, "where": original.where},
            "subject": subject_of(original, images),
            "question": question_with_history(self.case) if self.case.history else self.case.question,
            "responses": self.case.responses,
            "image_files": {str(image.absolute()): key for key, image in images.items() if isinstance(image, Path)},
            "shown": self.case.images,
        }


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
    systems: tuple[str, ...] = ()
    label: str | None = None
    shown: Any = None  # the images as they were shown, for the report. They are not saved

    @property
    def case(self) -> tuple[str, int]:
        """Identifies the case. MLLM-as-a-Judge numbers the rows of each task separately."""
        return self.probe if self.bench == "mllm-judge" else "", self.row

    @property
    def cluster(self) -> str:
        """What the bootstrap resamples: the subject if it is known, and otherwise the case."""
        return self.subject or str(self.case)

    def has_same_prompt(self, other: "Judgment") -> bool:
        """Compare only the fields that both have, since the paper's files record just the label and the data set."""
        if (self.target, self.group) != (other.target, other.group):
            return False
        names = ["subject", "responses" if self.responses and other.responses else "id"]
        if self.probe != "detail_description":  # there each judge adds its own caption
            names.append("question")
        fields = [(getattr(self, name), getattr(other, name)) for name in names]
        return all(a == b or a in (None, "", ()) or b in (None, "", ()) for a, b in fields)


Judgments = Sequence[Judgment]


class Outcome(NamedTuple):
    """How a judge did on one case, for the report's examples and for finding where judges disagree."""

    is_wrong: bool
    severity: float
    summary: str
    evidence: list[Judgment]
    kind: str = ""  # the task or perturbation, if the benchmark has several


class Choice(NamedTuple):
    """What a judgment says of two of its responses: first, second or tie. For a single response it is a rating."""

    judgment: Judgment
    positions: tuple[int, ...]
    verdict: str | float | None  # None if unparsed
    label: str | float | None  # None if there is none


def choices_in(judgment: Judgment, label: str | None) -> list[Choice]:
    """List a judgment's choice for every pair. `label` ranks the responses as they were shown."""

    def preferred(scores: Sequence[float], first: int, second: int) -> str | None:
        if len(scores) <= second:
            return None
        return "tie" if scores[first] == scores[second] else "first" if scores[first] > scores[second] else "second"

    size = len(judgment.responses) or max(2, sum(map(str.isalpha, label or "")))
    merits = [-place for place in parse_ranking(label or "", size) or ()]
    pairs = combinations(range(size), 2)
    return [Choice(judgment, pair, preferred(judgment.scores or (), *pair), preferred(merits, *pair)) for pair in pairs]


def in_both_orders(case: Case, *key: int | str) -> list[Case]:
    """Shuffle the responses, and then reverse them. Those that can't be moved are shown only as they are."""
    shuffled = case.shuffled(*key)
    return [shuffled, shuffled.select(range(case.size)[::-1])] if case.can_move else [case]


def with_their_reverses(judgments: Judgments) -> list[list[Judgment]]:
    """Group the two orders of the same responses. After a space, a probe's name may say which of a case's they are."""
    ordered = (j for j in judgments if j.probe.partition(" ")[0] in BOTH_ORDERS)
    return list(grouped(ordered, lambda j: (j.bench, j.judge, j.seed, j.row, j.probe.partition(" ")[2])).values())


def same_in_both_orders(judgments: Judgments) -> list[tuple[Judgment, bool]]:
    """For each case that was shown in both, tell whether they gave the same ranking."""
    found = []
    for first, second in (both for both in with_their_reverses(judgments) if len(both) == 2):
        order = range(len(first.scores or second.scores or ()))
        found.append((first, is_consistent([(order, first.scores), (order[::-1], second.scores)])))
    return found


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
