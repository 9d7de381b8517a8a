"""Calls to a model and their replies. Saved replies are reused, and the other calls are shared among the ranks."""

import json
import math
import re
import sys
import uuid
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from pj.case import Messages
from pj.engines.base import Sampling
from pj.images import ImageSource, digest
from pj.inference.expected import Token
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow
from pj.runtime.storage import require_known_format, writing

FORMAT = 2
SAVED_FIELDS = ("key", "text", "complete", "refused", "tokens", "logprobs")
PAPER_MAX_TOKENS = 32768
MAX_CALLS_TOGETHER = 16  # about one image. More are split among the engines, to share the work evenly
RECHECKED_CALLS = 4  # and one more, if their replies have changed
OPENING = 200  # characters of a reply. Rounding often changes a long one, but rarely so early
OTHER_THINK_TAG = re.compile(r"◁(/?)think▷|\[(/?)THINK\]|<(/?)(?:seed:think|thinking)>")
BOX_TOKEN = re.compile(r"<\|(?:begin|end)_of_box\|>")


@dataclass(frozen=True)
class Call:
    messages: Messages
    images: tuple[ImageSource, ...] = ()
    seed: int = 0
    thinking: bool | None = None  # open <think> for a judge that was trained so, or answer at once; None for neither
    where: str = ""  # the row that it is about


@dataclass(frozen=True)
class Reply:
    text: str = ""
    complete: bool = False  # not cut off, and any <think> that the prompt opened is closed
    error: str | None = None  # why there is no text
    failed: bool = False  # a server's error and not the row's, so a rerun may succeed
    refused: Sequence[str] = ()  # sampling settings that the server rejected
    tokens: Sequence[int] = (0, 0)  # how many the prompt and the completion have, or 0 if unknown
    logprobs: Sequence[Token] = ()  # of the tokens after its thinking, if they were asked for
    key: str = ""  # identical calls have one key, and share one reply
    was_saved: bool = False  # by an earlier command, so it cost nothing now

    @property
    def conclusion(self) -> str | None:
        """The text after </think>, or all of a complete reply that has no thinking."""
        text = in_our_tags(self.text)
        if "</think>" in text:
            return text.rpartition("</think>")[2]
        return text if self.complete and "<think>" not in text else None


class Model(Protocol):
    identity: str  # changes with anything about the model that could change a reply

    @property
    def ranks_per_engine(self) -> int:
        """The ranks of one engine must be given the same calls."""

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        """Yield each call's reply, with its key, in order of arrival. Every rank must call this."""

    def release(self) -> None:
        """Free the model's memory until the next call."""


def in_our_tags(text: str) -> str:
    """Translate other models' tags for thinking, and remove the boxes round their answers."""
    if "</think>" not in text:
        text = OTHER_THINK_TAG.sub(lambda tag: "</think>" if any(tag.groups()) else "<think>", text)
    return BOX_TOKEN.sub("", text)


def judge_sampling(temperature: float, max_tokens: int) -> Sampling:
    """Greedy, or else with the top-p and top-k that the paper judges with."""
    return Sampling(max_tokens, float(temperature), top_p=0.95, top_k=20) if temperature else Sampling(max_tokens)


def key_of(model: Model, call: Call, sampling: Sampling) -> str:
    """Hash everything that affects the reply. A change to this formula would lose users' saved replies."""
    settings = [sampling.max_tokens, sampling.temperature, sampling.top_p, sampling.top_k, sampling.schema]
    settings.append(call.thinking is True)
    if call.thinking is False or sampling.top_logprobs:
        settings += [call.thinking is False, sampling.top_logprobs]
    seed = call.seed if sampling.temperature else None
    return digest(json.dumps([model.identity, call.messages, [*map(digest, call.images)], settings, seed]).encode())


class SavedReplies(dict[str, Reply]):
    """The replies in a folder, by key. Each process appends to a file of its own, so a kill can cut only one line."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.file = folder / f"{uuid.uuid4().hex}.jsonl" if folder else None
        for path in sorted(folder.glob("*.jsonl")) if folder and ranks.is_main() else ():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # a cut line's call is made again
                    row = json.loads(line)
                    require_known_format(path, row.pop("format"), FORMAT)
                    logprobs = [Token(*token) for token in row.pop("logprobs", ())]
                    if not any(math.isnan(p) for t in logprobs for p in (t.logprob, *t.alternatives.values())):
                        self.setdefault(row["key"], Reply(**row, logprobs=logprobs, was_saved=True))

    def add(self, reply: Reply) -> None:
        if self.file and not reply.error:
            self[reply.key] = reply
            with writing(self.file):
                self.file.parent.mkdir(parents=True, exist_ok=True)
                with self.file.open("a") as file:
                    print(json.dumps({"format": FORMAT} | {f: getattr(reply, f) for f in SAVED_FIELDS}), file=file)


def ask(model: Model, calls: Sequence[Call], sampling: Sampling, saved: SavedReplies, task: str) -> Iterator[Reply]:
    """Yield a reply per call, in order. Every rank must pass the same calls. A `task` labels a progress bar."""
    keys = []
    replies = {}
    for number, call in enumerate(calls):
        try:
            keys.append(key_of(model, call, sampling))
        except UnusableRow as reason:  # its image can't be read
            keys.append(str(number))
            replies[keys[-1]] = Reply(error=str(reason))
    replies |= ranks.all_gather([(key, saved[key]) for key in keys if key in saved])
    missing = {key: call for key, call in zip(keys, calls, strict=True) if key not in replies}
    engine, rank_in_engine = divmod(ranks.rank(), model.ranks_per_engine)
    share = _share_of(missing, engine, ranks.world_size() // model.ranks_per_engine)

    arrived = []
    delivered = 0
    seconds = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    progress = tqdm(desc=task, total=len(share), unit="call", mininterval=seconds, disable=not task or ranks.rank() > 0)
    with progress:
        for reply in model.complete(share, sampling) if missing else ():
            if rank_in_engine == 0:
                saved.add(reply)
                arrived.append((reply.key, reply))
            replies[reply.key] = reply
            progress.update()
            while ranks.world_size() == 1 and delivered < len(keys) and keys[delivered] in replies:
                yield replies[keys[delivered]]  # a single process can stream its replies
                delivered += 1
    replies |= ranks.all_gather(arrived)
    yield from (replies[key] for key in keys[delivered:])


def has_other_weights(model: Model, calls: dict[str, Call], sampling: Sampling, saved: SavedReplies) -> bool:
    """Repeat a few of these saved calls. A served model's name and address don't show that it has been replaced."""
    repeated = {key: calls[key] for key in sorted(calls)[:RECHECKED_CALLS]}  # hashes, so a random sample
    fresh = [reply for reply in model.complete(repeated, sampling) if not reply.error]
    changed = [reply for reply in fresh if reply.conclusion != saved[reply.key].conclusion]
    changed_early = [reply for reply in changed if reply.text[:OPENING] != saved[reply.key].text[:OPENING]]
    has_short_change = any(len(saved[reply.key].text) <= OPENING for reply in changed)
    exceeds_rounding = has_short_change or len(changed_early) > 1 or 0 < len(changed) == len(fresh)
    if not exceeds_rounding:
        return False
    [again] = model.complete({changed[0].key: calls[changed[0].key]}, sampling)
    return again.text == changed[0].text  # otherwise the server never repeats itself, and nothing can be told


def _share_of(calls: dict[str, Call], engine: int, engines: int) -> dict[str, Call]:
    """Choose one engine's calls. Those about the same images stay together, so that it encodes them once."""
    by_images: dict[Hashable, list[str]] = {}
    for key, call in calls.items():
        by_images.setdefault(tuple(map(digest, call.images)) or key, []).append(key)
    size = min(MAX_CALLS_TOGETHER, math.ceil(len(calls) / engines))
    shares: list[set[str]] = [set() for _ in range(engines)]
    for keys in by_images.values():
        for start in range(0, len(keys), size):
            min(shares, key=len).update(keys[start : start + size])
    return {key: call for key, call in calls.items() if key in shares[engine]}
