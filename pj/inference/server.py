"""A model on an OpenAI-compatible server: concurrent calls, with the settings that the server accepts.

When the server refuses a request, we lower a setting or leave one out, and ask again. Such a concession is kept for
later calls only if the request then succeeds, so that one faulty row doesn't cost the others their settings.
"""

import random
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from pj.case import system_in_user
from pj.engines.base import Sampling
from pj.inference.calls import Call, Reply
from pj.inference.endpoint import (
    NO_CREDIT,
    OVER_BUDGET,
    PENALTIES,
    Endpoint,
    ServerError,
    request_messages,
    request_settings,
)
from pj.inference.options import JudgeOptions
from pj.runtime.errors import UnusableRow, UserError, warn

Limits = dict[str, int]  # the most that the server allows for each setting. With 0, the setting is left out

MAX_FAILURES = 64  # in a row, after which the server is assumed to be down
ROWS_FAULT = (400, 403, 413, 422)  # from a server that has answered others, these are no outage
MAX_TOKENS = "max_completion_tokens"
SYSTEM_TURN = "a system turn"  # which is refused and remembered like a setting
SAMPLING_SETTINGS = {"temperature", "top_p", "top_k", "seed"}
# The settings that may be left out, in the order in which they go. A server's defaults usually match the first group.
DISPENSABLE = (
    ["chat_template_kwargs", "skip_special_tokens", "min_p", *PENALTIES, "top_k"],
    ["response_format", "seed"],
    ["top_p", "temperature", "max_tokens", MAX_TOKENS],
    [SYSTEM_TURN],
)

# Every server has its own shape of error, so these are looked for anywhere in the message.
ALIASES = {
    MAX_TOKENS: r"max\w*tokens",
    "response_format": r"response.format|json.schema|structured output",
    SYSTEM_TURN: r"(system|developer)\W+(role|message|prompt|instruction)|support(ed)?( role)?\W+system"
    r"|roles must alternate|only user and assistant",
}
TOO_HIGH = r"range|too (large|high)|at most|maximum|exceed|(less|greater) than|<=|only afford"
OVER_CONTEXT = r"context (length|size|window)|max_model_len"
LOGPROBS = r"log.?prob"
MODERATED = r"moderat|flagged|content.(policy|filter)"
BAD_KEY = r"(invalid|incorrect) api.?key|api.?key (is )?(not valid|invalid|expired)"

NO_LOGPROBS = "the server gives no log-probs, and --expected needs them. Average over several samples instead"

# A token at least. Chinese and Japanese have no spaces, and other text without them is counted by its length.
WORD = re.compile(r"[\u3040-\u9fff]{1,3}|[^\s\u3040-\u9fff]{1,16}")
FEWEST_CUT_WORDS = 800  # any context holds a shorter prompt, and some servers only make up their usage


class ServerModel:
    ranks_per_engine = 1

    def __init__(self, name: str, address: str, key: str, options: JudgeOptions) -> None:
        for option in ("base", "base_adapter", "stop_loops", "vllm_args"):
            if getattr(options, option):
                raise UserError(f"--{option} is for a local model, and can't be given with --endpoint")
        self.name = name
        self.options = options
        self.endpoint = Endpoint(address, key, options.timeout, options.retries)
        self.identity = f"{name} {self.endpoint.address} {options.max_pixels}"
        self.trained: dict[str, Any] = {}
        self.run: dict[str, Any] = {}
        self.limits: Limits = {}
        self.accepted: set[str] = set()  # the settings of requests that have succeeded
        self._lock = threading.Lock()
        if Path(name).is_dir():
            from pj.inference.local import describe_served  # only here, since it imports torch

            self.trained, self.run, weights_digest, lacks_system_turn = describe_served(name)
            self.identity += weights_digest + " system_in_user" * lacks_system_turn
            self.limits = {SYSTEM_TURN: 0} if lacks_system_turn else {}

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        waiting = list(calls)
        failures: list[str] = []  # since the server last answered
        fatal: list[UserError] = []

        def answer_next(_: str) -> Reply:
            if fatal:
                raise fatal[0]
            with self._lock:  # a failure is followed by a random call, or a stretch of bad rows would seem an outage
                key = waiting.pop(random.randrange(len(waiting)) if failures else 0)
            if excess := failures[MAX_FAILURES - 1 :]:
                return Reply(error=f"not tried, after {MAX_FAILURES} failures: {excess[0]}", failed=True, key=key)
            try:
                reply = self._answer(calls[key], sampling)
            except UnusableRow as reason:
                return Reply(error=str(reason), key=key)
            except ServerError as error:
                if not (self.accepted and error.status in ROWS_FAULT):
                    failures.append(str(error))
                return Reply(error=str(error), failed=True, key=key)
            except UserError as error:
                fatal.append(error)
                raise
            failures.clear()
            return replace(reply, key=key)

        # Unlike an executor's, this pool's threads don't hold up an exit while they wait for the server.
        with ThreadPool(self.options.concurrency) as pool:
            yield from pool.imap_unordered(answer_next, calls)

    def release(self) -> None:
        pass

    def _answer(self, call: Call, sampling: Sampling) -> Reply:
        wanted = request_settings(call, sampling) | {SYSTEM_TURN: True}
        limits = dict(self.limits)
        while True:
            settings = _within(limits, wanted)
            sent = set(settings)
            messages = call.messages if settings.pop(SYSTEM_TURN, False) else system_in_user(call.messages)
            messages = request_messages(messages, call.images, self.options.max_pixels)
            try:
                reply = self.endpoint.post({"model": self.name, "messages": messages, **settings})
                break
            except ServerError as error:
                if error.is_client_error and error.mentions(OVER_CONTEXT) and MAX_TOKENS in wanted:
                    del wanted[MAX_TOKENS]  # for this call only, so that the server gives it what room is left
                else:
                    limits |= _lowered(error, settings) or self._left_out(error, sent)
        if sampling.top_logprobs and reply.text and not reply.logprobs:
            raise UserError(NO_LOGPROBS)
        self._remember(limits, sent)
        if problem := _why_cut_short(call, reply, sampling.max_tokens, limits.get(MAX_TOKENS)):
            return Reply(error=problem, failed=True, tokens=reply.tokens)
        return replace(reply, refused=sorted(SAMPLING_SETTINGS & (wanted.keys() - sent)))

    def _left_out(self, error: ServerError, sent: set[str]) -> Limits:
        """Give up one setting that the error names, or else a group that is untested. Raise if that can't help."""
        if advice := self._advice_if_permanent(error):
            raise UserError(f"{self.endpoint.address} {advice}")
        untested = sent - self.accepted
        is_invalid = error.status in (400, 422)
        suspects = sent if is_invalid else untested if error.status >= 500 else ()  # llama.cpp may refuse with 500
        for name in chain(*DISPENSABLE):
            is_named = error.mentions(ALIASES[name]) if name in ALIASES else name in error.message
            if name in suspects and is_named:
                return {name: 0}
        for group in DISPENSABLE:
            if untested.intersection(group) and is_invalid:
                return dict.fromkeys(untested.intersection(group), 0)
        if "logprobs" in untested and error.is_client_error and error.mentions(LOGPROBS):
            raise UserError(f"{NO_LOGPROBS} ({error})")
        raise error

    def _advice_if_permanent(self, error: ServerError) -> str | None:
        """Name the cause and the remedy, if the error would fail every call."""
        is_out_of_credit = error.status == 402 or (error.is_client_error and error.mentions(NO_CREDIT))
        is_not_about_key = self.accepted or error.mentions(MODERATED) or error.mentions(LOGPROBS)
        is_forbidden = error.status == 403 and not is_not_about_key and not is_out_of_credit
        if error.status == 401 or is_forbidden or (error.status in (400, 403) and error.mentions(BAD_KEY)):
            # The error isn't quoted, since it may hold part of the key.
            return f"refused the key ({error.status}): set OPENAI_API_KEY to a valid key"
        if is_out_of_credit:
            return f"says that the account is out of credit ({error}). Add some, and rerun to resume"
        if error.status == 404:
            return f"has no model {self.name} ({error}). Check its name, and the /v1 of --endpoint"
        if error.is_unreachable:
            return f"can't be reached ({error}). Check --endpoint and the server, and rerun"
        return None

    def _remember(self, limits: Limits, accepted: set[str]) -> None:
        with self._lock:
            new = sorted(limits.keys() - self.limits.keys() - {"max_tokens", SYSTEM_TURN})  # these two have stand-ins
            if refused := ", ".join(f"`{name}`" for name in new if not limits[name]):
                warn(f"the server refuses {refused}, so its own defaults apply")
            for name in filter(limits.get, new):
                warn(f"the server allows less, so {name} is lowered to {limits[name]:,}")
            self.limits |= limits
            self.accepted |= accepted


def _within(limits: Limits, wanted: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in wanted.items() if limits.get(name) != 0}
    for name in settings.keys() & limits.keys():
        settings[name] = min(settings[name], limits[name])
    if MAX_TOKENS in settings and "max_tokens" not in limits:  # some servers ignore the newer name in silence
        settings["max_tokens"] = settings.pop(MAX_TOKENS)
    return settings


def _lowered(error: ServerError, settings: dict[str, Any]) -> Limits:
    """Lower a setting that the error finds too high."""
    if not error.is_client_error:
        return {}
    if settings.get("top_logprobs", 0) > 5 and error.mentions(LOGPROBS) and error.mentions(TOO_HIGH):
        return {"top_logprobs": 5}
    max_tokens = settings.get("max_tokens") or settings.get(MAX_TOKENS, 0)
    is_too_many = error.mentions(OVER_BUDGET) or (error.mentions(TOO_HIGH) and error.mentions(ALIASES[MAX_TOKENS]))
    return {MAX_TOKENS: max_tokens // 2} if is_too_many and max_tokens > 256 else {}


def _why_cut_short(call: Call, reply: Reply, max_tokens: int, limit: int | None) -> str | None:
    """Tell if the server has cut the prompt, or has ended the reply at a limit of its own. Both give status 200."""
    prompt_tokens, reply_tokens = reply.tokens
    words = sum(len(WORD.findall(part.get("text", ""))) for message in call.messages for part in message["content"])
    if words >= FEWEST_CUT_WORDS and 0 < prompt_tokens < 0.9 * words:
        return f"the server read only {prompt_tokens:,} tokens of a prompt of {words:,} words: raise its context length"
    allowed = limit if limit and limit < max_tokens else reply_tokens
    if not reply.error and not reply.complete and 0 < allowed < 0.9 * max_tokens:
        return (
            f"the reply was cut off at the {allowed:,} tokens that the server allows, though we asked for up to "
            f"{max_tokens:,}: raise its context length, or lower --max_response_tokens"
        )
    return None
