"""The records that all benchmarks share. A Probe is a case as a judge is shown it, and a Judgment is the reply.

A case can lack a verdict in three ways:

    skipped     Its row can't be used, for instance because it has no label or its image is missing.
    failed      The server didn't answer a call, so a rerun may succeed.
    unparsed    The judge replied, but not in its format. That judgment has no `scores`, and still counts.

In the first two, any judgment has an `error` in place of a reply. results.json counts both together as `left_out`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pj.case import Case, question_with_history
from pj.data.verdict_format import rescaled
from pj.images import by_digest, digest
from pj.ranking import parse_ranking
from pj.runtime.errors import Skipped

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

BOTH_ORDERS = ("seen", "seen_reversed")  # the probes that show a case's responses shuffled, and then reversed


@dataclass(slots=True)
class Judgment:
    bench: str
    judge: str
    seed: int
    probe: str
    row: int
    target: str | None
    text: str
    group: str = ""  # the part of the data that the row is from
    id: str | int | None = None
    where: str = ""
    scores: list[int | float] | None = None  # in the order shown, from 1 to 10
    complete: bool = True
    error: str | None = None
    failed: bool = False
    subject: str = ""  # a digest of the row's first image, or else of its question
    question: str = ""
    responses: tuple[str, ...] = ()
    image_files: dict[str, str] = field(default_factory=dict)  # the row's unedited images: path -> digest
    settings: dict[str, Any] = field(default_factory=dict)
    confidence: float | None = None  # with --expected
    systems: tuple[str, ...] = ()
    label: str | None = None  # only for `compare`. Any other benchmark's label is the `target`
    shown: Any = None  # the images as they were shown, for the report. They are not saved

    @property
    def case(self) -> tuple[str, int]:
        """A key for the case, and not a Case. MLLM-as-a-Judge numbers the rows of each task separately."""
        return self.probe if self.bench == "mllm-judge" else "", self.row

    @property
    def cluster(self) -> str:
        """What the bootstrap resamples: the subject if it is known, and otherwise the case."""
        return self.subject or str(self.case)

    @property
    def spread(self) -> float:
        """How far apart its scores are."""
        return max(self.scores) - min(self.scores) if self.scores else 0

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


@dataclass(frozen=True)
class Probe:
    name: str  # after a space, it may say which of the case's responses are shown
    row: int  # the case's index among those that could be read
    case: Case  # as shown
    original: Case
    target: str | None = None
    group: str = ""  # the part of the data that the row is from
    systems: tuple[str, ...] = ()  # for `compare`: who wrote each response that is shown
    label: str | None = None  # for `compare`: how people rank those responses, if they have

    def judgment(self, bench: str, judge: str, seed: int, text: str, settings: dict[str, Any]) -> Judgment:
        """Record a reply to this probe. Its scores are still to be read."""
        images = by_digest(self.original.images)
        return Judgment(
            bench,
            judge,
            seed,
            probe=self.name,
            row=self.row,
            target=self.target,
            text=text,
            group=self.group,
            id=self.original.id,
            where=self.original.where,
            subject=subject_of(self.original, images),
            question=question_with_history(self.case) if self.case.history else self.case.question,
            responses=self.case.responses,
            image_files={str(image.absolute()): key for key, image in images.items() if isinstance(image, Path)},
            settings=settings,
            systems=self.systems,
            label=self.label,
            shown=self.case.images,
        )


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

    @property
    def is_right(self) -> bool:
        """An unparsed verdict is wrong."""
        return self.verdict is not None and self.verdict == self.label


def subject_of(case: Case, digests: Iterable[str], folder: Path = Path()) -> str:
    """Take the first of the images' digests. Failing that, hash an unreadable image's path, or else the question."""
    paths = [str(image).removeprefix(f"{folder}/") for image in case.images if isinstance(image, Path)]
    return next(iter(digests), None) or digest(repr((paths[:1] or case.question, ())).encode())


def out_of_ten(scores: Iterable[float], scale: Sequence[float]) -> list[float]:
    """Move scores from a judge's own scale to that of all judgments."""
    return [min(10, max(1, rescaled(score, scale, (1, 10)))) for score in scores]


def scale_of(settings: dict[str, Any]) -> list[float]:
    """Find the judge's own scale in a judgment's settings: with its pattern, or as given for scores made elsewhere."""
    return list(settings["score_format"][1] if "score_format" in settings else settings.get("scale", (1, 10)))


def merge_single_scores(probe: Probe, parts: Judgments) -> Judgment:
    """Merge the judgments of a probe's responses, each scored alone. One unparsed score leaves no verdict."""
    if len(parts) == 1:
        return parts[0]
    scores = [part.scores[0] for part in parts if part.scores]
    return replace(
        next((part for part in parts if part.error), parts[0]),
        probe=probe.name,
        responses=probe.case.responses,
        text="\n\n".join(part.text for part in parts),
        scores=scores if len(scores) == len(parts) else None,
        complete=all(part.complete for part in parts),
        confidence=None,  # confidence in one score says nothing about the winner
        settings=parts[0].settings | {"scored_alone": True},
    )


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
    """Group the two orders of the same responses."""
    ordered = (j for j in judgments if j.probe.startswith(BOTH_ORDERS))
    return list(grouped(ordered, lambda j: (j.bench, j.judge, j.seed, j.row, j.probe.partition(" ")[2])).values())


def usable(judgments: Judgments) -> list[Judgment]:
    """Keep the judgments with a reply. A case that is shown in two orders is dropped whole: one alone is biased."""
    case_of = attrgetter("bench", "judge", "seed", "row")
    in_two_orders = {case_of(j) for j in judgments if j.probe.startswith(BOTH_ORDERS)}
    incomplete = in_two_orders & {case_of(j) for j in judgments if j.error}
    return [j for j in judgments if not j.error and case_of(j) not in incomplete]


def skipped_rows(judgments: Judgments) -> list[Skipped]:
    """List the rows that proved unusable only when they were to be judged, such as for a missing image."""
    rows = grouped((j for j in judgments if j.error and not j.failed), lambda j: j.where)
    return [Skipped(where, str(errors[0].error)) for where, errors in rows.items()]


def of_probes(judgments: Judgments, *names: str) -> list[Judgment]:
    return [judgment for judgment in judgments if judgment.probe in names]


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def round_robin(groups: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for turn in zip_longest(*groups) for item in turn if item is not None)
