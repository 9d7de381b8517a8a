"""A model on an OpenAI-compatible server: concurrent calls, with the settings that the server accepts."""

import random
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

import openai

from pj.data.conversations import system_in_user
from pj.engines import Sampling
from pj.inference.calls import Call, Reply
from pj.inference.chat_api import PENALTIES, TOKEN_LIMITS, parse_reply, request_messages, request_settings
from pj.inference.endpoint import TOO_MANY_TOKENS, Endpoint, body_of
from pj.inference.options import JudgeOptions
from pj.runtime.errors import UnusableRow, UserError, warn

MAX_FAILING_ROWS = 32  # consecutive, after which the server is assumed to be down
UNTRIED = f"not tried, as {MAX_FAILING_ROWS} rows in a row had failed"
MIN_TOKENS = 256  # the lowest limit to which a request is lowered
FEWEST_TOP_LOGPROBS = 5  # for a server that refuses more

SAMPLING_SETTINGS = {"temperature", "top_p", "top_k", "seed"}
# The way down to a plain request, if an error names no setting. Those that a server's defaults usually match go first.
FALLBACKS = (
    {"top_k", "min_p", "skip_special_tokens", "chat_template_kwargs", *PENALTIES},
    {"seed", "response_format"},
    {"temperature", "top_p", *TOKEN_LIMITS},
)
ALIASES = {  # other names that an error message may use for a setting
    **dict.fromkeys(TOKEN_LIMITS, "max_(completion_|new_|output_)?tokens"),
    "logprobs": "log.?prob(s|abilities)",
    "response_format": "response.format|json.schema|structured outputs?",
}
RANGE_ERROR = re.compile(r"(?i)range|too (large|high)|at most|maximum|exceed|(less|greater) than|<=")
LOGPROBS = {"logprobs", "top_logprobs"}  # never left out
SYSTEM_ERROR = re.compile(
    r"(?i)(system|developer)\W{1,3}(role|message|prompt|instruction)s? (is |are )?not (support|allow|enabled)"
    r"|(n.t support|unsupported( role)?|incompatible with)\W+(the )?\W*system"
    r"|roles must alternate|only user and assistant"
)
CONTEXT_ERROR = re.compile(r"(?i)context (length|size|window)|max_model_len")


class ServerModel:
    ranks_per_engine = 1

    def __init__(self, name: str, url: str, options: JudgeOptions) -> None:
        self.endpoint = Endpoint(url, name, options.timeout, options.retries)
        self.max_pixels = options.max_pixels
        self.concurrency = options.concurrency
        self.identity = f"{name} {self.endpoint.address} {options.max_pixels}"
        self.has_answered = False
        self.lacks_system_turn = False
        self.refused: set[str] = set()  # settings that this server rejects
        self.accepted: set[str] = set()
        self.max_tokens = sys.maxsize  # the most that the account may ask for
        self._lock = threading.Lock()

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        untried = []
        for reply in self._attempt_all(list(calls), calls, sampling):
            if reply.error == UNTRIED:
                untried.append(reply.key)
            else:
                yield reply
        random.shuffle(untried)  # a run of bad rows, rather than the server, may have caused the failures
        yield from self._attempt_all(untried, calls, sampling)

    def release(self) -> None:
        pass

    def _attempt_all(self, keys: list[str], calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        failing: set[str] = set()  # the rows that have failed since the server last answered
        fatal: list[UserError] = []

        def attempt(call: Call) -> Reply:
            if fatal:
                raise fatal[0]
            if len(failing) >= MAX_FAILING_ROWS:
                return Reply(error=UNTRIED, failed=True)
            try:
                reply = self._ask(call, request_settings(call, sampling))
            except UnusableRow as reason:
                return Reply(error=str(reason))
            except UserError as error:
                fatal.append(error)
                raise
            except (openai.APIError, ValueError) as error:
                if problem := self.endpoint.fatal_message(error, self.has_answered):
                    fatal.append(UserError(problem))
                    raise fatal[0] from None
                is_row_error = self.has_answered and getattr(error, "status_code", None) in (400, 403, 413, 422)
                if not is_row_error:
                    failing.add(call.where)
                return Reply(error=self.endpoint.describe(error), failed=True)
            self.has_answered = True
            failing.clear()
            return replace(reply, text=self.endpoint.redact(reply.text))

        # Unlike an executor's, this pool's threads don't hold up an exit while they wait for the server.
        with ThreadPool(self.concurrency) as pool:
            yield from pool.imap_unordered(lambda key: replace(attempt(calls[key]), key=key), keys)

    def _ask(self, call: Call, settings: dict[str, Any]) -> Reply:
        """If the server refuses a system turn, the instructions go into the user's."""
        merged = replace(call, messages=system_in_user(call.messages))
        if not self.lacks_system_turn:
            try:
                return self._negotiate(request_messages(call, self.max_pixels), settings)
            except openai.APIStatusError as error:
                if merged.messages is call.messages or not SYSTEM_ERROR.search(body_of(error)):
                    raise
        reply = self._negotiate(request_messages(merged, self.max_pixels), settings)
        self.lacks_system_turn = True
        return reply

    def _negotiate(self, messages: list[Any], settings: dict[str, Any]) -> Reply:
        """Send the request, and ask for less each time that the server rejects it."""
        refused, asked = set(self.refused), settings["max_tokens"]
        limit: int | None = min(asked, self.max_tokens)
        while True:
            unused = refused if "max_tokens" in refused else refused | {"max_completion_tokens"}
            body = settings | dict.fromkeys(TOKEN_LIMITS, limit)
            body = {name: value for name, value in body.items() if name not in unused and value is not None}
            try:
                reply = parse_reply(self.endpoint.post(messages, body))
                break
            except openai.APIStatusError as error:
                said, status = body_of(error), error.status_code
                if self.endpoint.fatal_message(error, self.has_answered) and status != 402:
                    raise
                if SYSTEM_ERROR.search(said) and messages[0]["role"] == "system":
                    raise
                is_invalid = status in (400, 422)
                is_too_high = status in (402, 413, 429) or (is_invalid and RANGE_ERROR.search(said))
                blamed = {name for name in body.keys() - self.accepted if _names(said, name)}
                if blamed & LOGPROBS and is_too_high and settings["top_logprobs"] > FEWEST_TOP_LOGPROBS:
                    settings = settings | {"top_logprobs": FEWEST_TOP_LOGPROBS}
                elif blamed and blamed <= LOGPROBS:
                    raise self._no_logprobs(f" ({self.endpoint.describe(error)})") from None
                elif is_invalid and limit and CONTEXT_ERROR.search(said):  # the server gives this row what room is left
                    limit = None
                elif is_too_high and TOO_MANY_TOKENS.search(said) and (limit or 0) > MIN_TOKENS:
                    limit = max(MIN_TOKENS, (limit or 0) // 2)
                elif (is_invalid or (status >= 500 and blamed)) and (suspects := self._suspects(list(body), said)):
                    refused |= suspects
                else:
                    raise
        if "logprobs" in settings and reply.text and not reply.logprobs:
            raise self._no_logprobs()
        lowered = limit if limit != asked and body.keys() & set(TOKEN_LIMITS) else None
        self._remember(set(body), refused, lowered)
        if lowered and not reply.complete:  # so that it isn't saved as the reply to the full limit
            problem = f"it was cut off at the {lowered:,} tokens that the server allows"
            return Reply(error=problem, failed=True, tokens=reply.tokens)
        return replace(reply, refused=tuple(sorted(refused & SAMPLING_SETTINGS & settings.keys())))

    def _no_logprobs(self, cause: str = "") -> UserError:
        return UserError(
            f"{self.endpoint.address} gives no log-probs for {self.endpoint.model}{cause}, and --expected needs them. "
            "Leave it out, and average over several samples instead"
        )

    def _suspects(self, sent: list[str], said: str) -> set[str]:
        """Choose what to leave out next: only one that the error names, since it may quote the whole request."""
        named = [name for name in sent if _names(said, name) and name not in LOGPROBS]
        untried = (names for fallback in FALLBACKS if (names := (fallback & set(sent)) - self.accepted))
        return set(named[-1:]) or next(untried, set())

    def _remember(self, accepted: set[str], refused: set[str], lowered: int | None) -> None:
        """Only after a request has succeeded, since one row's error may be its own."""
        with self._lock:
            renamed = {"max_tokens"} if "max_completion_tokens" in accepted else set()
            if names := ", ".join(f"`{name}`" for name in sorted(refused - self.refused - renamed)):
                warn(f"the server refuses {names}, so its own defaults apply")
            if lowered and self.max_tokens == sys.maxsize:
                warn(f"the server allows fewer tokens, so max_tokens is lowered to {lowered:,} or less")
            self.accepted |= accepted
            self.refused |= refused
            self.max_tokens = min(self.max_tokens, lowered or sys.maxsize)


def _names(said: str, setting: str) -> bool:
    return bool(re.search(rf"(?i)\b({ALIASES.get(setting, setting)})\b", said))
