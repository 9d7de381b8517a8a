"""A row on its way to being a triplet, and the way that it is dropped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar


class Drop(Exception):
    """`reason` is the same for every row that fails alike, so that they can be counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


@dataclass
class Draft:
    where: str  # file and line
    source: str
    id: str = ""
    question: str = ""
    images: tuple[Path | bytes, ...] = ()
    responses: list[str] = field(default_factory=list)  # r_c, and then r_p and r_pr
    answer: str | None = None
    is_human_scored: bool = False  # so r_c needs no confirming
    subject: str = ""  # a digest of its images
    facts: list[str] = field(default_factory=list)
    changed_facts: list[str] = field(default_factory=list)
    generator: str = ""
    paraphrased_by: list[str | None] = field(default_factory=lambda: [None] * 3)
    dropped: Drop | None = None


D = TypeVar("D", bound=Draft)


def alive(drafts: Iterable[D]) -> list[D]:
    return [draft for draft in drafts if not draft.dropped]


def apply(step: Callable[[D], None], drafts: Iterable[D]) -> None:
    for draft in alive(drafts):
        try:
            step(draft)
        except Drop as drop:
            draft.dropped = drop.with_traceback(None)  # whose frames would keep a decoded image in memory
