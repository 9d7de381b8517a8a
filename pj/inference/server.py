"""A model on an OpenAI-compatible server: concurrent calls, with the settings that the server accepts."""

import random
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

import openai

from pj.case import system_in_user
from pj.engines.base import Sampling
from pj.inference.calls import Call, Reply
from pj.inference.endpoint import PENALTIES, TOO_MANY_TOKENS, Endpoint, body_of, request_messages, request_settings
from pj.inference.options import JudgeOptions
from pj.runtime.errors import UnusableRow, UserError, warn

MAX_FAILING_ROWS = 32  # consecutive, after which the server is assumed to be down
UNTRIED = f"not tried, as {MAX_FAILING_ROWS} rows in a row had failed"
FLOORS = {"max_tokens": 256, "top_logprobs": 5}  # the settings that can be lowered, and how far
SYSTEM_TURN = "a system turn"  # which is refused and remembered like a setting

SAMPLING_SETTINGS = {"temperature", "top_p", "top_k", "seed"}
LOGPROBS = {"logprobs", "top_logprobs"}  # never left out
# The way down to a plain request, if an error names no setting. Those that a server's defaults usually match go first.
FALLBACKS = (
    {"top_k", "min_p", "skip_special_tokens", "chat_template_kwargs", *PENALTIES},
    {"seed", "response_format"},
    {"temperature", "top_p", "max_tokens", "max_completion_tokens"},
)
ALIASES = {  # other names that an error message may use for a setting
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], "max_(completion_|new_|output_)?tokens"),
    "logprobs": "log.?prob(s|abilities)",
    "response_format": "response.format|json.schema|structured outputs?",
}
RANGE_ERROR = re.compile(r"(?i)range|too (large|high)|at most|maximum|exceed|(less|greater) than|<=")
CONTEXT_ERROR = re.compile(r"(?i)context (length|size|window)|max_model_len")
SYSTEM_ERROR = re.compile(
    r"(?i)(system|developer)\W{1,3}(role|message|prompt|instruction)s? (is |are )?not (support|allow|enabled)"
    r"|(n.t support|unsupported( role)?|incompatible with)\W+(the )?\W*system"
    r"|roles must alternate|only user and assistant"
)
# A token at least. Chinese and Japanese have no spaces, and other text without them is counted by its length.
WORD = re.compile(r"[\u3040-\u9fff]{1,3}|[^\s\u3040-\u9fff]{1,16}")
FEWEST_CUT_WORDS = 800  # any context holds a shorter prompt, and some servers only make up their usage
NO_LOGPROBS = "the server gives no log-probs, and --expected needs them. Average over several samples instead"


class ServerModel:
    ranks_per_engine = 1

    def __init__(self, name: str, address: str, key: str, options: JudgeOptions) -> None:
        self.endpoint = Endpoint(address, name, key, options.timeout, options.retries)
        self.options = options
        self.identity = f"{name} {self.endpoint.address} {options.max_pixels}"
        self.refused: set[str] = set()  # these three are learnt only from requests that succeed
        self.accepted: set[str] = set()
        self.limits: dict[str, int] = {}
        self._lock = threading.Lock()

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        untried = []
        for reply in self._ask_all(list(calls), calls, sampling):
            if reply.error == UNTRIED:
                untried.append(reply.key)
            else:
                yield reply
        random.shuffle(untried)  # a stretch of bad rows, and not the server, may have caused the failures
        yield from self._ask_all(untried, calls, sampling)

    def release(self) -> None:
        pass

    def _ask_all(self, keys: list[str], calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        failing: set[str] = set()  # the rows that have failed since the server last answered
        fatal: list[UserError] = []

        def attempt(call: Call) -> Reply:
            if fatal or len(failing) >= MAX_FAILING_ROWS:
                return Reply(error=UNTRIED, failed=True)
            try:
                reply = self._negotiate(call, request_settings(call, sampling))
            except UnusableRow as reason:
                return Reply(error=str(reason))
            except UserError as error:
                fatal.append(error)
                raise
            except (openai.APIError, ValueError) as error:
                if not self.accepted or getattr(error, "status_code", None) not in (400, 403, 413, 422):
                    failing.add(call.where)
                return Reply(error=self.endpoint.describe(error), failed=True)
            failing.clear()
            return replace(reply, text=self.endpoint.redact(reply.text))

        # Unlike an executor's, this pool's threads don't hold up an exit while they wait for the server.
        with ThreadPool(self.options.concurrency) as pool:
            yield from pool.imap_unordered(lambda key: replace(attempt(calls[key]), key=key), keys)

    def _negotiate(self, call: Call, wanted: dict[str, Any]) -> Reply:
        """Send the request, and ask for less each time that the server rejects it."""
        refused = set(self.refused)
        settings = wanted | {name: min(limit, wanted[name]) for name, limit in self.limits.items() if name in wanted}
        while True:
            newer_name = {"max_completion_tokens": settings["max_tokens"]} if "max_tokens" in refused else {}
            body = {name: value for name, value in (settings | newer_name).items() if name not in refused}
            body = {name: value for name, value in body.items() if value is not None}
            messages = system_in_user(call.messages) if SYSTEM_TURN in refused else call.messages
            try:
                reply = self.endpoint.post(request_messages(messages, call.images, self.options.max_pixels), body)
                break
            except openai.APIError as error:
                if not self._ask_for_less(error, body, settings, refused):
                    problem = self.endpoint.permanent_error(error, has_answered=bool(self.accepted))
                    raise UserError(problem) if problem else error from None
        if "logprobs" in wanted and reply.text and not reply.logprobs:
            raise UserError(NO_LOGPROBS)
        sent = {name.replace("_completion", ""): value for name, value in body.items()}
        lowered = {name: sent[name] for name in FLOORS if name in sent and sent[name] < wanted[name]}
        self._remember(set(body), refused, lowered)
        if problem := _why_cut_short(call, reply, wanted["max_tokens"], lowered.get("max_tokens")):
            return Reply(error=problem, failed=True, tokens=reply.tokens)
        return replace(reply, refused=sorted(refused & SAMPLING_SETTINGS & wanted.keys()))

    def _ask_for_less(
        self, error: Exception, sent: dict[str, Any], settings: dict[str, Any], refused: set[str]
    ) -> bool:
        """Change `settings` or `refused` as the error suggests. Return False if nothing is left to try."""
        said = body_of(error)
        status = getattr(error, "status_code", 0)
        if status != 402 and self.endpoint.permanent_error(error, has_answered=bool(self.accepted)):
            return False
        is_invalid = status in (400, 422)
        is_too_high = status in (402, 413, 429) or (is_invalid and RANGE_ERROR.search(said))
        named = [name for name in sent if re.search(rf"(?i)\b({ALIASES.get(name, name)})\b", said)]
        new = set(named) - self.accepted
        if SYSTEM_ERROR.search(said) and SYSTEM_TURN not in refused:
            refused.add(SYSTEM_TURN)
        elif new & LOGPROBS and is_too_high and settings["top_logprobs"] > FLOORS["top_logprobs"]:
            settings["top_logprobs"] = FLOORS["top_logprobs"]
        elif new and new <= LOGPROBS:
            raise UserError(f"{NO_LOGPROBS} ({self.endpoint.describe(error)})")
        elif is_invalid and settings["max_tokens"] and CONTEXT_ERROR.search(said):
            settings["max_tokens"] = None  # the server then gives this row what room is left
        elif is_too_high and TOO_MANY_TOKENS.search(said) and (settings["max_tokens"] or 0) > FLOORS["max_tokens"]:
            settings["max_tokens"] = max(FLOORS["max_tokens"], settings["max_tokens"] // 2)
        elif is_invalid or (status >= 500 and new):  # one at a time, since the error may quote the whole request
            suspects = [{name} for name in reversed(named) if name not in LOGPROBS]
            suspects += [names for fallback in FALLBACKS if (names := (fallback & set(sent)) - self.accepted)]
            refused.update(*suspects[:1])
            return bool(suspects)
        else:
            return False
        return True

    def _remember(self, accepted: set[str], refused: set[str], lowered: dict[str, int]) -> None:
        with self._lock:
            harmless = {SYSTEM_TURN, "max_tokens"} if "max_completion_tokens" in accepted else {SYSTEM_TURN}
            if names := ", ".join(f"`{name}`" for name in sorted(refused - self.refused - harmless)):
                warn(f"the server refuses {names}, so its own defaults apply")
            for name in lowered.keys() - self.limits.keys():
                warn(f"the server allows less, so {name} is lowered to {lowered[name]:,}")
            self.accepted |= accepted
            self.refused |= refused
            self.limits |= lowered


def _why_cut_short(call: Call, reply: Reply, max_tokens: int, lowered_to: int | None) -> str | None:
    """Tell if the server has cut the prompt, or has ended the reply at a limit of its own. Both give status 200."""
    if reply.error:
        return None
    prompt_tokens, reply_tokens = reply.tokens
    words = sum(len(WORD.findall(part.get("text", ""))) for message in call.messages for part in message["content"])
    if words >= FEWEST_CUT_WORDS and 0 < prompt_tokens < 0.9 * words:
        return f"the server read only {prompt_tokens:,} tokens of a prompt of {words:,} words: raise its context length"
    if not reply.complete and (lowered_to or 0 < reply_tokens < 0.9 * max_tokens):
        return (
            f"it was cut off at the {lowered_to or reply_tokens:,} tokens that the server allows, of {max_tokens:,}: "
            "raise its context length, or lower --max_response_tokens"
        )
    return None
