"""Calls to a model and their replies. Saved replies are reused, and the other calls are sharded across the ranks."""

import json
import math
import re
import sqlite3
import sys
import uuid
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from pj.case import Messages
from pj.data.images import ImageSource, digest
from pj.data.verdict_format import ANSWER_TAGS, VerdictFormat
from pj.engines import Sampling
from pj.inference.expected import Belief, Token, belief_in
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError, excerpt
from pj.runtime.storage import disk_error, require_known_format

PAPER_MAX_TOKENS = 32768
MAX_CALLS_TOGETHER = 16  # about one image. More are split among the engines, to share the work evenly
FORMAT = 2
FIELDS = ("key", "text", "complete", "refused", "tokens", "logprobs")
OTHER_THINK_TAG = re.compile(r"◁(/?)think▷|\[(/?)THINK\]|<(/?)(?:seed:think|thinking)>")
BOX_TOKEN = re.compile(r"<\|(?:begin|end)_of_box\|>")


@dataclass(frozen=True)
class Call:
    messages: Messages
    images: tuple[ImageSource, ...] = ()
    seed: int = 0
    open_thinking: bool = True  # end the prompt with <think>, if the model was trained that way
    where: str = ""  # the source row, for error messages
    skip_thinking: bool = False  # have the model answer at once


@dataclass(frozen=True)
class Reply:
    text: str = ""
    complete: bool = False  # not truncated, and any <think> that the prompt opened is closed
    error: str | None = None  # why there is no text
    failed: bool = False  # a server error rather than a bad row, so a rerun may succeed
    refused: tuple[str, ...] = ()  # sampling settings that the server rejected
    tokens: tuple[int, ...] = (0, 0)  # prompt and completion token counts, 0 if unknown
    key: str = ""  # the call's cache key. Identical calls share one reply
    was_saved: bool = False  # by an earlier call, so it cost nothing now
    logprobs: Sequence[Token] = ()  # of the tokens after its thinking, if they were asked for

    @property
    def conclusion(self) -> str | None:
        """The text after </think>, or all of a complete reply that has no thinking."""
        text = in_our_tags(self.text)
        if "</think>" in text:
            return text.rpartition("</think>")[2]
        return text if self.complete and "<think>" not in text else None

    def scores(self, responses: int, verdict_format: VerdictFormat = ANSWER_TAGS) -> Sequence[float] | None:
        # A reply that was cut off may end in half a score, unless a tag closes each.
        if self.conclusion is None or (verdict_format.patterns and not self.complete):
            return None
        text = in_our_tags(self.text)
        return verdict_format.after_thinking(text if "</think>" in text else f"</think>{text}", responses)

    def belief(self, responses: int, verdict_format: VerdictFormat) -> Belief | None:
        """The distributions behind its scores. None without log-probs, or without a verdict."""
        if not self.logprobs or not self.scores(responses, verdict_format):
            return None
        belief = belief_in(self.conclusion or "", self.logprobs, responses, verdict_format)
        if not belief:
            raise UserError(
                f"the server's log-probs are not for the tokens of its reply, {excerpt(self.text)!r}. "
                "Leave out --expected, and average over --samples instead"
            )
        return belief


def in_our_tags(text: str) -> str:
    """Other models mark their thinking differently, or box their answers. Beside our tags, theirs are only quoted."""
    if "</think>" not in text:
        text = OTHER_THINK_TAG.sub(lambda tag: "</think>" if any(tag.groups()) else "<think>", text)
    return BOX_TOKEN.sub("", text)


class Model(Protocol):
    identity: str  # changes with anything about the model that could change a reply

    @property
    def ranks_per_engine(self) -> int:
        """The tensor-parallel size. The ranks of one engine must be given the same calls."""

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        """Yield each call's reply, with its key, in order of arrival. Every rank must call this."""

    def release(self) -> None:
        """Free the model's memory until the next call."""


def judge_sampling(temperature: float, max_tokens: int) -> Sampling:
    """Greedy, or else with the top-p and top-k that the paper judges with."""
    return Sampling(max_tokens, float(temperature), top_p=0.95, top_k=20) if temperature else Sampling(max_tokens)


def key_of(model: Model, call: Call, sampling: Sampling) -> str:
    """The cache key: a hash of everything that affects the reply. Changing it invalidates users' saved replies."""
    settings = [sampling.max_tokens, sampling.temperature, sampling.top_p, sampling.top_k, sampling.schema]
    images = list(map(digest, call.images))
    seed = call.seed if sampling.temperature else None
    settings.append(call.open_thinking)
    if call.skip_thinking or sampling.top_logprobs:  # only then, so that other calls keep their keys
        settings += [call.skip_thinking, sampling.top_logprobs]
    return digest(json.dumps([model.identity, call.messages, images, settings, seed]).encode())


class SavedReplies:
    """The reply cache, as JSON Lines. Each process appends to its own file, so a kill can truncate only a last line."""

    def __init__(self, folder: Path | None) -> None:
        self.file = folder / f"{uuid.uuid4().hex}.jsonl" if folder else None
        # Each rank indexes what it adds, and rank 0 the earlier files too. On disk, as there may be millions.
        self.index = sqlite3.connect("", check_same_thread=False)
        self.index.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, line BLOB)")
        for path in sorted(folder.glob("*.jsonl")) if folder and ranks.is_main() else ():
            self.index.executemany("INSERT OR IGNORE INTO replies VALUES (?, ?)", _keyed_lines(path))

    def find(self, keys: Sequence[str]) -> list[Reply]:
        """Gathers the hits from all ranks, so that they agree on which calls are missing."""
        rows = (row for key in keys for row in self.index.execute("SELECT line FROM replies WHERE key = ?", [key]))
        return ranks.all_gather([_reply(json.loads(line)) for [line] in rows])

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
            raise disk_error(self.file, error) from None


def ask(model: Model, calls: Sequence[Call], sampling: Sampling, saved: SavedReplies, task: str) -> Iterator[Reply]:
    """A reply per call, in order. Every rank must pass the same calls. A non-empty `task` shows a progress bar."""
    keys, replies = [], {}
    for number, call in enumerate(calls):
        try:
            keys.append(key_of(model, call, sampling))
        except UnusableRow as reason:  # its image can't be read
            keys.append(str(number))
            replies[keys[-1]] = Reply(error=str(reason))
    replies |= {reply.key: reply for reply in saved.find(keys)}
    missing = list({key: call for key, call in zip(keys, calls, strict=True) if key not in replies}.items())
    engine, rank_in_engine = divmod(ranks.rank(), model.ranks_per_engine)
    shard = dict(_share_of(missing, engine, ranks.world_size() // model.ranks_per_engine))

    arrived, delivered = [], 0
    with _progress(task, saved=sum(not reply.error for reply in replies.values()), to_do=len(shard)) as progress:
        for reply in model.complete(shard, sampling) if missing else ():
            if rank_in_engine == 0:
                saved.add(reply)
                arrived.append(reply)
            replies[reply.key] = reply
            progress.update()
            while ranks.world_size() == 1 and delivered < len(keys) and keys[delivered] in replies:
                yield replies[keys[delivered]]  # a single process can stream its replies
                delivered += 1
    replies |= {reply.key: reply for reply in ranks.all_gather(arrived)}
    yield from (replies[key] for key in keys[delivered:])


def _share_of(calls: list[tuple[str, Call]], engine: int, engines: int) -> list[tuple[str, Call]]:
    """One engine's calls, in their order. Those about the same images stay together, so that it encodes them once."""
    by_images: dict[Hashable, list[int]] = {}
    for number, (_, call) in enumerate(calls):
        by_images.setdefault(tuple(map(digest, call.images)) or number, []).append(number)
    size = min(MAX_CALLS_TOGETHER, math.ceil(len(calls) / engines))
    shares: list[list[int]] = [[] for _ in range(engines)]
    for numbers in by_images.values():
        for start in range(0, len(numbers), size):
            min(shares, key=len).extend(numbers[start : start + size])
    return [calls[number] for number in sorted(shares[engine])]


def _reply(row: dict[str, Any]) -> Reply:
    stored: dict[str, Any] = {"refused": tuple(row["refused"]), "tokens": tuple(row["tokens"])}
    logprobs = [Token(*token) for token in row.get("logprobs", ())]
    return Reply(row["text"], row["complete"], key=row["key"], was_saved=True, logprobs=logprobs, **stored)


def _keyed_lines(path: Path) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # a truncated line: that call is made again
                row = json.loads(line)
                require_known_format(path, row["format"], FORMAT)
                yield _reply(row).key, line


def _progress(task: str, saved: int, to_do: int) -> tqdm:
    label = task + (f", {saved} saved" if saved else "") + (", rank 0's share" if ranks.world_size() > 1 else "")
    seconds = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    return tqdm(desc=label, total=to_do, unit="call", mininterval=seconds, disable=not (task and ranks.is_main()))
