"""Calls to a model and their replies. Saved replies are reused, and the other calls are shared among the ranks."""

import json
import math
import sys
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from pj.case import Messages
from pj.data.verdict_format import in_our_tags
from pj.engines.base import Sampling
from pj.images import ImageSource, digest
from pj.inference.expected import Token
from pj.runtime import ranks
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.storage import require_known_format, writing

FORMAT = 2
SAVED_FIELDS = ("key", "text", "complete", "refused", "tokens", "logprobs")
PAPER_MAX_TOKENS = 32768
RECHECKED_CALLS = 4  # and one more, if their replies have changed
OPENING = 200  # characters of a reply. Rounding often changes a long one, but rarely so early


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
    trained: dict[str, Any]  # its judge.json, if it was trained here
    run: dict[str, Any]  # the config of that training

    @property
    def ranks_per_engine(self) -> int:
        """The ranks of one engine must be given the same calls."""

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        """Yield each call's reply, with its key, in order of arrival. Every rank must call this."""

    def release(self) -> None:
        """Free the model's memory until the next call."""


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


class Caller:
    """Gets a model's replies, and saves them. Each process appends to its own file, so a kill can cut only one line."""

    def __init__(self, model: Model, folder: Path | None, must_check: bool) -> None:
        self.model = model
        self.folder = folder
        self.file = folder / f"{uuid.uuid4().hex}.jsonl" if folder else None
        self.saved = _read_replies(folder) if folder and ranks.is_main() else {}
        self.must_check = must_check  # that the model is still the one whose replies were saved

    def ask(self, calls: Sequence[Call], sampling: Sampling, task: str) -> Iterator[Reply]:
        """Yield a reply per call, in order. Every rank must pass the same calls. A `task` labels a progress bar."""
        keys: deque[str] = deque()
        replies = {}
        for call in calls:
            try:
                keys.append(key_of(self.model, call, sampling))
            except UnusableRow as reason:  # its image can't be read
                keys.append(str(reason))
                replies[str(reason)] = Reply(error=str(reason))
        by_key = dict(zip(keys, calls, strict=True))
        replies |= ranks.all_gather([(key, self.saved[key]) for key in by_key if key in self.saved])
        if self.must_check and (reused := sorted(key for key in replies if replies[key].was_saved)):
            self._require_same_weights({key: by_key[key] for key in reused[:RECHECKED_CALLS]}, replies, sampling)
            self.must_check = False

        missing = {key: call for key, call in by_key.items() if key not in replies}
        arrivals = self._make_share(missing, sampling, task) if missing else ()
        for reply in ranks.all_gather(list(arrivals)) if ranks.world_size() > 1 else arrivals:
            replies[reply.key] = reply
            while len(keys) > 1 and keys[0] in replies:  # the last waits, so that the engine always runs to its end
                yield replies[keys.popleft()]
        yield from (replies[key] for key in keys)

    def _make_share(self, calls: dict[str, Call], sampling: Sampling, task: str) -> Iterator[Reply]:
        """Make this engine's share of the calls. A row's calls stay together, so that its images are encoded once."""
        engine, rank_in_engine = divmod(ranks.rank(), self.model.ranks_per_engine)
        engines = ranks.world_size() // self.model.ranks_per_engine
        shuffled = sorted(calls, key=lambda key: ranks.seed_for(calls[key].where))
        mine = {key for i, key in enumerate(shuffled) if i * engines // len(calls) == engine}
        replies = self.model.complete({key: call for key, call in calls.items() if key in mine}, sampling)
        seconds = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
        is_quiet = not task or not ranks.is_main()
        for reply in tqdm(replies, task, total=len(mine), unit="call", mininterval=seconds, disable=is_quiet):
            if rank_in_engine == 0:
                self._save(reply)
                yield reply

    def _save(self, reply: Reply) -> None:
        if self.file and not reply.error:
            self.saved[reply.key] = reply
            with writing(self.file):
                self.file.parent.mkdir(parents=True, exist_ok=True)
                with self.file.open("a") as file:
                    print(json.dumps({"format": FORMAT} | {f: getattr(reply, f) for f in SAVED_FIELDS}), file=file)

    def _require_same_weights(self, calls: dict[str, Call], saved: dict[str, Reply], sampling: Sampling) -> None:
        """Repeat these saved calls. A served model's name and address don't show that it has been replaced."""
        fresh = [reply for reply in self.model.complete(calls, sampling) if not reply.error]
        changed = [reply for reply in fresh if reply.conclusion != saved[reply.key].conclusion]
        changed_early = [reply for reply in changed if reply.text[:OPENING] != saved[reply.key].text[:OPENING]]
        has_short_change = any(len(saved[reply.key].text) <= OPENING for reply in changed)
        if has_short_change or len(changed_early) > 1 or 0 < len(changed) == len(fresh):
            [again] = self.model.complete({changed[0].key: calls[changed[0].key]}, sampling)
            if again.text == changed[0].text:  # otherwise the server never repeats itself, and nothing can be told
                raise UserError(
                    f"the server no longer gives the replies in {self.folder}, so its weights seem to have changed. "
                    "Delete that folder, or choose another --out. If they haven't, give --no-check_replies"
                )


def _read_replies(folder: Path) -> dict[str, Reply]:
    replies: dict[str, Reply] = {}
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a cut line's call is made again
                row = json.loads(line)
                require_known_format(path, row.pop("format"), FORMAT)
                logprobs = [Token(*token) for token in row.pop("logprobs", ())]
                if not any(math.isnan(p) for t in logprobs for p in (t.logprob, *t.alternatives.values())):
                    replies.setdefault(row["key"], Reply(**row, logprobs=logprobs, was_saved=True))
    return replies
