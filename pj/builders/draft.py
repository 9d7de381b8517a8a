"""A Draft is a row being built into a triplet. The Store records which rows were kept and which dropped.

The store's databases are temporary files, so that memory stays flat.
"""

import pickle
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pj.data.images import digest
from pj.runtime.errors import UnusableRow

WORD = re.compile(r"[A-Za-z0-9]+|\S")  # other scripts may have no spaces, so each of their characters is a word
FEW_WORDS = 6  # an edit of up to this many words always counts as small
FAILED = "the call to the generator failed"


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
    dropped: UnusableRow | None = None


D = TypeVar("D", bound=Draft)


def undropped(drafts: Iterable[D]) -> list[D]:
    return [draft for draft in drafts if not draft.dropped]


def apply(check: Callable[..., None], drafts: Iterable[Draft], *arguments: Any) -> None:
    """Call `check(draft, *arguments)` on each draft that is left, and drop those for which it raises."""
    for draft in undropped(drafts):
        try:
            check(draft, *arguments)
        except UnusableRow as error:
            draft.dropped = error.with_traceback(None)  # its frames would keep a decoded image in memory


class Seen:
    """A set, on disk."""

    def __init__(self) -> None:
        self.db = sqlite3.connect("")
        self.db.execute("CREATE TABLE seen (key TEXT PRIMARY KEY) WITHOUT ROWID")

    def is_new(self, *parts: str | bool) -> bool:
        """Add the key, and return whether it was absent."""
        key = digest(ascii(parts).encode())
        return self.db.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount > 0


class Store:
    """Kept and dropped rows. A rerun rebuilds it from the saved replies, so no other process reads its pickles."""

    def __init__(self) -> None:
        self.db = sqlite3.connect("")
        self.db.executescript(
            "CREATE TABLE kept (subject TEXT, draft BLOB);"
            "CREATE TABLE splits (kept_row INTEGER PRIMARY KEY, split TEXT);"
            "CREATE TABLE dropped (place TEXT, reason TEXT, detail TEXT)"
        )

    def add(self, drafts: Iterable[Draft]) -> None:
        for draft in drafts:
            if draft.dropped:
                texts = (draft.where, draft.dropped.reason, draft.dropped.detail)
                storable = [text.encode(errors="replace").decode() for text in texts]  # sqlite rejects lone surrogates
                self.db.execute("INSERT INTO dropped VALUES (?, ?, ?)", storable)
            else:
                self.db.execute("INSERT INTO kept VALUES (?, ?)", [draft.subject, pickle.dumps(draft)])

    def subjects(self) -> int:
        return self.db.execute("SELECT count(DISTINCT subject) FROM kept").fetchone()[0]

    def sample_of_subjects(self, count: int) -> Iterator[Draft]:
        """Yield a draft for each of `count` subjects. Subjects are hashes, so the lowest are a random sample."""
        firsts = "SELECT min(rowid) FROM kept GROUP BY subject ORDER BY subject LIMIT ?"
        for [draft] in self.db.execute(f"SELECT draft FROM kept WHERE rowid IN ({firsts})", [count]):
            yield pickle.loads(draft)

    def assign_splits(self, split_of: Callable[[Any], str]) -> None:
        """Assign each kept row to a split, unless `split_of` drops it."""
        for number, pickled in self.db.execute("SELECT rowid, draft FROM kept"):
            draft = pickle.loads(pickled)
            split = split_of(draft)
            if draft.dropped:
                self.add([draft])
            else:
                self.db.execute("INSERT INTO splits VALUES (?, ?)", [number, split])

    def split_sizes(self) -> Counter[str]:
        return Counter(dict(self.db.execute("SELECT split, count(*) FROM splits GROUP BY split")))

    def triplets(self, split: str | None = None) -> Iterator[Draft]:
        """Yield the triplets of one split, or of all, in source order."""
        query = "SELECT draft FROM splits JOIN kept ON kept.rowid = kept_row WHERE split = ifnull(?, split)"
        for [draft] in self.db.execute(f"{query} ORDER BY kept_row", [split]):
            yield pickle.loads(draft)

    def dropped(self) -> Iterator[dict[str, str]]:
        for row in self.db.execute("SELECT * FROM dropped"):
            yield dict(zip(["where", "reason", "detail"], row, strict=True))

    def reasons(self) -> list[tuple[str, int, str]]:
        """List (reason, row count, first row) for each drop reason, most frequent first."""
        query = "SELECT reason, count(*), place, detail, min(rowid) FROM dropped GROUP BY reason ORDER BY 2 DESC, 1"
        rows = self.db.execute(query)
        return [(reason, count, f"{where}: {detail}" if detail else where) for reason, count, where, detail, _ in rows]
