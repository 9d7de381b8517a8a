"""Replies on disk, each under a key that stands for everything that could change it."""

import json
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pj import ranks
from pj.images import digest
from pj.inference.calls import Call, Model, Reply
from pj.sampling import Sampling
from pj.storage import not_written, require_known_format

FORMAT = 1
FIELDS = ("key", "text", "complete", "refused", "tokens")


def key_of(model: Model, call: Call, sampling: Sampling) -> str:
    """Any change to this loses users every reply that they have saved."""
    settings = [sampling.max_tokens, sampling.temperature, sampling.top_p, sampling.top_k, sampling.schema]
    images, seed = list(map(digest, call.images)), call.seed if sampling.temperature else None
    return digest(json.dumps([model.identity, call.messages, images, [*settings, call.open_thinking], seed]).encode())


class SavedReplies:
    """A folder of JSON Lines. Each process appends to a file of its own, so a kill can tear only a last line."""

    def __init__(self, folder: Path | None) -> None:
        self.file = folder / f"{uuid.uuid4().hex}.jsonl" if folder else None
        # Each rank indexes what it adds, and rank 0 the earlier files too. On disk, as there may be millions.
        self.index = sqlite3.connect("", check_same_thread=False)
        self.index.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, line BLOB)")
        for path in sorted(folder.glob("*.jsonl")) if folder and ranks.is_main() else ():
            self.index.executemany("INSERT OR IGNORE INTO replies VALUES (?, ?)", _keyed_lines(path))

    def find(self, keys: Sequence[str]) -> list[Reply]:
        """Those that any rank has, so that all agree on what is missing."""
        rows = (row for key in keys for row in self.index.execute("SELECT line FROM replies WHERE key = ?", [key]))
        return ranks.gather([_reply(json.loads(line)) for [line] in rows])

    def add(self, reply: Reply) -> None:
        if not self.file or reply.error:
            return
        line = json.dumps({"format": FORMAT, **{name: getattr(reply, name) for name in FIELDS}}).encode() + b"\n"
        self.index.execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", [reply.key, line])
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("ab") as file:
                file.write(line)
        except OSError as error:
            raise not_written(self.file, error) from None


def _reply(row: dict[str, Any]) -> Reply:
    refused, tokens = tuple(row["refused"]), tuple(row["tokens"])
    return Reply(row["text"], row["complete"], refused=refused, tokens=tokens, key=row["key"])


def _keyed_lines(path: Path) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # torn, so that call is made again
                row = json.loads(line)
                require_known_format(path, row["format"], FORMAT)
                yield _reply(row).key, line
