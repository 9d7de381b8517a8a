"""A call to a model, its reply, and `ask`, which makes only the calls whose replies aren't saved yet."""

import json
import sqlite3
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from pj import ranks
from pj.errors import UnusableRow
from pj.images import ImageSource, digest
from pj.messages import Messages
from pj.reward import parse_scores
from pj.sampling import Sampling
from pj.storage import not_written, require_known_format

FORMAT = 1


@dataclass(frozen=True)
class Call:
    messages: Messages
    images: tuple[ImageSource, ...] = ()
    seed: int = 0
    open_thinking: bool = True  # for a judge that was trained so. Any other model gets its template's own prompt
    where: str = ""  # the row that it is about


@dataclass(frozen=True)
class Reply:
    text: str = ""
    complete: bool = False  # it wasn't cut off, and it closed any thinking that the prompt had opened
    error: str | None = None  # why there is no text
    failed: bool = False  # the error is the server's, not the row's, so a rerun may mend it
    refused: tuple[str, ...] = ()  # sampling settings that the server wouldn't take
    tokens: tuple[int, ...] = (0, 0)  # of the prompt and of the reply, where they are known

    @property
    def conclusion(self) -> str | None:
        """What follows the thinking. A model may also show none."""
        if "</think>" in self.text:
            return self.text.rpartition("</think>")[2]
        return self.text if self.complete and "<think>" not in self.text else None

    def scores(self, responses: int) -> list[int] | None:
        if self.conclusion is None or self.text.count("</think>") > 1:
            return None
        return parse_scores(f"</think>{self.conclusion}", responses)


class Model(Protocol):
    identity: str  # changes with anything about the model that could change a reply
    ranks_per_engine: int

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[tuple[str, Reply]]:
        """Each call's key with its reply, as they arrive. Every rank must call this."""

    def release(self) -> None:
        """Give back the memory that it holds, until it is next asked."""


class SavedReplies:
    """A folder of JSON Lines. Each process appends to a file of its own, so a kill can tear only a last line."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.name = folder, f"{uuid.uuid4().hex}.jsonl"
        self.index = sqlite3.connect("", check_same_thread=False)  # a nameless file, as there may be millions
        self.index.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, line TEXT)")
        for path in sorted(folder.glob("*.jsonl")) if folder and ranks.is_main() else ():
            self._remember(_read_replies(path))

    def find(self, keys: Sequence[str]) -> dict[str, Reply]:
        """Rank 0's, so that all ranks agree on what is missing."""
        lines = (row for key in keys for row in self.index.execute("SELECT * FROM replies WHERE key = ?", [key]))
        return dict(ranks.gather([(key, _reply(json.loads(line))) for key, line in lines]))

    def add(self, key: str, reply: Reply) -> None:
        if not self.folder or reply.error:
            return
        self._remember([(key, reply)])
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / self.name).open("a") as file:
                file.write(_line(key, reply) + "\n")
        except OSError as error:
            raise not_written(self.folder / self.name, error) from None

    def share(self, arrived: list[tuple[str, Reply]]) -> dict[str, Reply]:
        """What has arrived on any rank."""
        replies = dict(ranks.gather(arrived))
        self._remember(replies.items())
        return replies

    def _remember(self, replies: Iterable[tuple[str, Reply]]) -> None:
        if self.folder and ranks.is_main():
            lines = ((key, _line(key, reply)) for key, reply in replies if not reply.error)
            self.index.executemany("INSERT OR IGNORE INTO replies VALUES (?, ?)", lines)


def ask(model: Model, calls: Sequence[Call], sampling: Sampling, saved: SavedReplies, task: str) -> Iterator[Reply]:
    """A reply per call, in order. Every rank must ask the same. Progress is shown if the task has a name."""
    keys, replies = [], {}
    for number, call in enumerate(calls):
        try:
            keys.append(_key(model, call, sampling))
        except UnusableRow as reason:
            keys.append(str(number))
            replies[keys[-1]] = Reply(error=str(reason))
    replies |= saved.find(keys)
    missing = list({key: call for key, call in zip(keys, calls, strict=True) if key not in replies}.items())
    engine, rank_in_engine = divmod(ranks.rank(), model.ranks_per_engine)
    mine = dict(missing[engine :: ranks.world_size() // model.ranks_per_engine])

    arrived, delivered = [], 0
    with _progress(task, saved=sum(not reply.error for reply in replies.values()), to_do=len(mine)) as progress:
        for key, reply in model.complete(mine, sampling) if missing else ():
            if rank_in_engine == 0:
                saved.add(key, reply)
                arrived.append((key, reply))
            replies[key] = reply
            progress.update()
            while ranks.world_size() == 1 and delivered < len(keys) and keys[delivered] in replies:
                yield replies[keys[delivered]]
                delivered += 1
    replies |= saved.share(arrived)
    yield from (replies[key] for key in keys[delivered:])


def _key(model: Model, call: Call, sampling: Sampling) -> str:
    settings = [
        sampling.max_tokens,
        sampling.temperature,
        sampling.top_p,
        sampling.top_k,
        sampling.schema,
        call.open_thinking,
    ]
    seed = call.seed if sampling.temperature else None
    return digest(json.dumps([model.identity, call.messages, list(map(digest, call.images)), settings, seed]).encode())


def _line(key: str, reply: Reply) -> str:
    fields = {name: getattr(reply, name) for name in ("text", "complete", "refused", "tokens")}
    return json.dumps({"format": FORMAT, "key": key, **fields})


def _reply(row: dict[str, Any]) -> Reply:
    return Reply(row["text"], row["complete"], refused=tuple(row["refused"]), tokens=tuple(row["tokens"]))


def _read_replies(path: Path) -> Iterator[tuple[str, Reply]]:
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # torn, so that call is made again
                row = json.loads(line)
                require_known_format(path, row["format"], FORMAT)
                yield row["key"], _reply(row)


def _progress(task: str, saved: int, to_do: int) -> tqdm:
    label = task + (f", {saved} saved" if saved else "") + (", rank 0's share" if ranks.world_size() > 1 else "")
    seconds = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    return tqdm(desc=label, total=to_do, unit="call", mininterval=seconds, disable=not (task and ranks.is_main()))
