"""A row on its way to being a triplet, and the store that records whether it was kept or dropped.

The store's databases are temporary files, so that memory stays flat.
"""

import pickle
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from pj.data.images import digest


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


def undropped(drafts: Iterable[D]) -> list[D]:
    return [draft for draft in drafts if not draft.dropped]


def apply(step: Callable[[D], None], drafts: Iterable[D]) -> None:
    for draft in undropped(drafts):
        try:
            step(draft)
        except Drop as drop:
            draft.dropped = drop.with_traceback(None)  # whose frames would keep a decoded image in memory


class Seen:
    """A set, on disk."""

    def __init__(self) -> None:
        self.db = sqlite3.connect("")
        self.db.execute("CREATE TABLE seen (key TEXT PRIMARY KEY) WITHOUT ROWID")

    def is_new(self, *facts: str | bool) -> bool:
        """True only the first time."""
        key = digest(ascii(facts).encode())
        return self.db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount > 0


class Store:
    """Every row's fate. A rerun fills it again from the saved replies, so no other process reads its pickles."""

    def __init__(self) -> None:
        self.db = sqlite3.connect("")
        self.db.executescript(
            "CREATE TABLE kept (subject TEXT, draft BLOB);"
            "CREATE TABLE splits (kept_row INTEGER PRIMARY KEY, split TEXT);"
            "CREATE TABLE dropped (place TEXT, reason TEXT, detail TEXT)"
        )

    def add(self, draft: Draft) -> None:
        if draft.dropped:
            texts = (draft.where, draft.dropped.reason, draft.dropped.detail)
            storable = [text.encode(errors="replace").decode() for text in texts]  # without half surrogate pairs
            self.db.execute("INSERT INTO dropped VALUES (?, ?, ?)", storable)
        else:
            self.db.execute("INSERT INTO kept VALUES (?, ?)", [draft.subject, pickle.dumps(draft)])

    def subjects(self) -> int:
        return self.db.execute("SELECT count(DISTINCT subject) FROM kept").fetchone()[0]

    def sample_of_subjects(self, count: int) -> Iterator[Draft]:
        """A draft of each. Digests are in no order, so the lowest are a sample."""
        firsts = "SELECT min(rowid) FROM kept GROUP BY subject ORDER BY subject LIMIT ?"
        for [draft] in self.db.execute(f"SELECT draft FROM kept WHERE rowid IN ({firsts})", [count]):
            yield pickle.loads(draft)

    def divide(self, split_of: Callable[[Draft], str]) -> None:
        """Gives each kept row its split, unless that raises Drop."""
        for number, pickled in self.db.execute("SELECT rowid, draft FROM kept"):
            draft = pickle.loads(pickled)
            try:
                self.db.execute("INSERT INTO splits VALUES (?, ?)", [number, split_of(draft)])
            except Drop as drop:
                self.add(replace(draft, dropped=drop))

    def sizes(self) -> Counter[str]:
        """Of each split."""
        return Counter(dict(self.db.execute("SELECT split, count(*) FROM splits GROUP BY split")))

    def triplets(self, split: str | None = None) -> Iterator[Draft]:
        """Of one split or of all, in the order in which they were read."""
        query = "SELECT draft FROM splits JOIN kept ON kept.rowid = kept_row WHERE split = ifnull(?, split)"
        for [draft] in self.db.execute(f"{query} ORDER BY kept_row", [split]):
            yield pickle.loads(draft)

    def dropped(self) -> Iterator[dict[str, str]]:
        for row in self.db.execute("SELECT * FROM dropped"):
            yield dict(zip(["where", "reason", "detail"], row, strict=True))

    def reasons(self) -> list[tuple[str, int, str]]:
        """Each with its number of rows, and the first of them."""
        query = "SELECT reason, count(*), place, detail, min(rowid) FROM dropped GROUP BY reason ORDER BY 2 DESC, 1"
        rows = self.db.execute(query)
        return [(reason, count, f"{where}: {detail}" if detail else where) for reason, count, where, detail, _ in rows]
