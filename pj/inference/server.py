"""A model on an OpenAI-compatible server: many calls at once, and what to do when it fails or refuses them."""

import random
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

import openai

from pj.errors import UnusableRow, UserError
from pj.inference.calls import Call, Reply
from pj.inference.chat_api import LIMITS, messages_of, reply_from, settings_of
from pj.inference.endpoint import Endpoint
from pj.sampling import Sampling

MAX_FAILING_ROWS = 32  # in a row, after which the server is taken to be out of order
UNTRIED = f"not tried, as {MAX_FAILING_ROWS} rows in a row had failed"
OVER_THE_CONTEXT = re.compile(r"context (length|size|window)|max_model_len|too large", re.IGNORECASE)
SPELLINGS = {  # how a complaint may name a setting, where that isn't just its name
    **dict.fromkeys(LIMITS, "|".join(LIMITS)),
    "response_format": "response.format|json.schema|structured outputs?",
}
SAMPLING = {"temperature", "top_p", "top_k", "seed"}


class ServerModel:
    ranks_per_engine = 1

    def __init__(
        self, name: str, url: str, max_pixels: int | None, concurrency: int, timeout: float, retries: int
    ) -> None:
        self.endpoint = Endpoint(url, name, timeout, retries)
        self.max_pixels, self.concurrency = max_pixels, concurrency
        self.identity = f"{name} {self.endpoint.address} {max_pixels}"
        self.has_answered = False
        self.refused: set[str] = set()  # settings that this server doesn't take

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        untried = []
        for reply in self._attempt_all(list(calls), calls, sampling):
            if reply.error == UNTRIED:
                untried.append(reply.key)
            else:
                yield reply
        random.shuffle(untried)  # the fault may have been that stretch of the data's, and not the server's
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
                reply = self._negotiate(messages_of(call, self.max_pixels), settings_of(call, sampling))
            except UnusableRow as reason:
                return Reply(error=str(reason))
            except (openai.APIError, ValueError) as error:
                if problem := self.endpoint.fatal_problem(error, self.has_answered):
                    fatal.append(UserError(problem))
                    raise fatal[0] from None
                is_about_this_row = self.has_answered and getattr(error, "status_code", None) in (400, 403, 413, 422)
                if not is_about_this_row:
                    failing.add(call.where)
                return Reply(error=self.endpoint.describe(error), failed=True)
            self.has_answered = True
            failing.clear()
            return replace(reply, text=self.endpoint.without_secrets(reply.text))

        # Unlike an executor's, this pool's threads don't hold up an exit while they wait for the server.
        with ThreadPool(self.concurrency) as pool:
            yield from pool.imap_unordered(lambda key: replace(attempt(calls[key]), key=key), keys)

    def _negotiate(self, messages: list[Any], settings: dict[str, Any]) -> Reply:
        """Servers differ in the settings that they take, and say so only by refusing."""
        refused = set(self.refused)
        while True:
            unused = refused if "max_tokens" in refused else refused | {"max_completion_tokens"}
            body = {name: value for name, value in settings.items() if name not in unused}
            try:
                completion = self.endpoint.post(messages, body)
                break
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                complaint = self.endpoint.describe(error)
                named = [name for name in body if _is_named_in(complaint, name)]
                is_limited = any(name in body for name in LIMITS)
                if is_limited and OVER_THE_CONTEXT.search(complaint):  # the server's own limit is tighter
                    settings = {name: value for name, value in settings.items() if name not in LIMITS}
                elif named:
                    refused.add(named[-1])  # one at a time, since a complaint may quote the whole request
                else:
                    raise
        for name in (refused - self.refused) & SAMPLING:
            print(f"warning: the server refuses `{name}`, so it samples in its own way", file=sys.stderr)
        self.refused |= refused  # only now, when leaving them out has been seen to help
        return replace(reply_from(completion), refused=tuple(sorted(refused & SAMPLING & settings.keys())))


def _is_named_in(complaint: str, setting: str) -> bool:
    return bool(re.search(rf"\b({SPELLINGS.get(setting, setting)})\b", complaint, re.IGNORECASE))
