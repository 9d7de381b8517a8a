"""A model on an OpenAI-compatible server: the connection, the chat format, and what to do when calls fail.

No message shows the key.
"""

import base64
import io
import json
import math
import os
import random
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai
from PIL import Image

from pj.data.images import ImageSource, load_image
from pj.engines import Sampling
from pj.inference.calls import Call, Reply
from pj.runtime.errors import UnusableRow, UserError, first_line

LONG_WAIT = 60  # seconds
ABOUT_THE_KEY = re.compile(r"(invalid|incorrect) api.?key|api.?key (is )?(not valid|invalid|expired)", re.IGNORECASE)
ABOUT_THE_CONTENT = re.compile(r"moderat|flagged|content.(policy|filter)", re.IGNORECASE)

# The server tokenizes for us, so only a zero-width space can keep these in a user's text from acting as markup.
CONTROL_TOKEN = re.compile(r"<(?=\|[^|<>\s]+\|>|(?:image|video|global-img|\w+_(?:of|around)_\w+|row_\d_col_\d)>)")
LIMITS = ("max_tokens", "max_completion_tokens")  # two names for one setting

MAX_FAILING_ROWS = 32  # in a row, after which the server is taken to be out of order
UNTRIED = f"not tried, as {MAX_FAILING_ROWS} rows in a row had failed"
OVER_THE_CONTEXT = re.compile(r"context (length|size|window)|max_model_len|too large", re.IGNORECASE)
SPELLINGS = {  # how a complaint may name a setting, where that isn't just its name
    **dict.fromkeys(LIMITS, "|".join(LIMITS)),
    "response_format": "response.format|json.schema|structured outputs?",
}
SAMPLING = {"temperature", "top_p", "top_k", "seed"}


class Endpoint:
    def __init__(self, url: str, model: str, timeout: float, retries: int) -> None:
        self.model, self.timeout, self.retries = model, timeout, retries
        self.address, query = _address(url)
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError("OPENAI_API_KEY holds characters that no key has: set it again")
        # A short key, or a plain word, is a dummy that a judge's own text may hold.
        given = [key, *(value for name, value in query.items() if "version" not in name)]
        self.secrets = [secret for secret in given if len(secret) >= (16 if secret.isalpha() else 8)]
        self.client = openai.OpenAI(
            base_url=self.address, api_key=key or "none", default_query=query, timeout=timeout, max_retries=retries
        )

    def post(self, messages: list[Any], settings: dict[str, Any]) -> Any:
        """The client library retries, backs off and honours Retry-After, but gives up on a wait of minutes."""
        for waits in count():
            try:
                return self.client.chat.completions.create(model=self.model, messages=messages, extra_body=settings)
            except openai.APIStatusError as error:
                if not LONG_WAIT < (wait := _retry_after(error)) <= self.timeout or waits == self.retries:
                    raise
                print(f"waiting {wait} s, as the server asks", file=sys.stderr)
                time.sleep(wait)

    def fatal_problem(self, error: Exception, has_answered: bool) -> str | None:
        """What to tell the user, if every other call would meet this error too."""
        status, words = getattr(error, "status_code", None), self.describe(error)
        is_forbidden = status == 403 and not has_answered and not ABOUT_THE_CONTENT.search(words)
        if status == 401 or is_forbidden or (status == 400 and ABOUT_THE_KEY.search(words)):
            # Its own words are left out, as they may quote part of the key.
            return f"{self.address} refused the key (HTTP {status}): set OPENAI_API_KEY to one that it takes"
        if isinstance(error, openai.APIStatusError) and (wait := _retry_after(error)) > max(LONG_WAIT, self.timeout):
            return f"{self.address} asks for a wait of {wait} s, longer than --timeout: run the same command again then"
        if isinstance(error, openai.NotFoundError):
            return (
                f"{self.address} has no model {self.model} ({words}). "
                "Give the name that it serves, and note that --endpoint usually ends in /v1"
            )
        if type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):  # of whichever HTTP library it uses
            return (
                f"{self.address} can't be reached ({words}). "
                "Check --endpoint and the server, and run the same command again"
            )
        return None

    def describe(self, error: Exception) -> str:
        cause = f" {first_line(error.__cause__)}" if error.__cause__ else ""
        return self.without_secrets(first_line(error) + cause)[:500]

    def without_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[key]")
        return text


def _address(endpoint: str) -> tuple[str, dict[str, str]]:
    """The URL that may be shown, and its query, which may hold a key."""
    try:
        url = urlsplit(endpoint)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError("--endpoint must be a URL such as http://localhost:8000/v1. A key goes in OPENAI_API_KEY")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{url.scheme}://{url.netloc}{path}", dict(parse_qsl(url.query))


def _retry_after(error: openai.APIStatusError) -> int:
    seconds = error.response.headers.get("retry-after", "")
    return int(seconds) if seconds.isdecimal() else 0


def messages_of(call: Call, max_pixels: int | None) -> list[Any]:
    images = (_image(source, max_pixels) for source in call.images)
    messages = []
    for message in call.messages:
        parts = [
            next(images) if part["type"] == "image" else part | {"text": CONTROL_TOKEN.sub("<\u200b", part["text"])}
            for part in message["content"]
        ]
        is_plain = message["role"] != "user" and len(parts) == 1  # some servers take parts from the user alone
        messages.append({"role": message["role"], "content": parts[0]["text"] if is_plain else parts})
    return messages


def settings_of(call: Call, sampling: Sampling) -> dict[str, Any]:
    """All spelled out, or vLLM would fill them in from the model's own defaults. The last are the first given up."""
    settings: dict[str, Any] = {"temperature": sampling.temperature, **dict.fromkeys(LIMITS, sampling.max_tokens)}
    if sampling.temperature:
        settings |= {"top_p": sampling.top_p, "seed": call.seed % 2**31, "top_k": sampling.top_k}
    if sampling.schema:
        form = {"name": "reply", "strict": True, "schema": json.loads(sampling.schema)}
        settings["response_format"] = {"type": "json_schema", "json_schema": form}
    settings |= {"repetition_penalty": 1.0, "skip_special_tokens": False}
    if call.open_thinking:
        settings["chat_template_kwargs"] = {"open_thinking": True}  # only an export's template knows this switch
    return settings


def reply_from(completion: Any) -> Reply:
    try:
        [choice] = completion.choices
        content, ending = choice.message.content, choice.finish_reason
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"its reply is not a chat completion: {completion!r}") from None
    counts = (getattr(completion.usage, f"{part}_tokens", None) for part in ("prompt", "completion"))
    tokens = tuple(count if isinstance(count, int) else 0 for count in counts)
    if not isinstance(content, str) or (not content and ending in ("length", "content_filter")):
        advice = ": raise --max_response_tokens" if ending == "length" else ""
        error = f"the server returned no content (finish_reason {ending}){advice}"
        return Reply(error=error, failed=True, tokens=tokens)
    reasoning = getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None)
    text = f"{reasoning}</think>{content}" if reasoning and "</think>" not in content else content
    return Reply(text, complete=ending != "length", tokens=tokens)


def _image(source: ImageSource, max_pixels: int | None) -> dict[str, Any]:
    """As PNG, so that the server sees the pixels that a local engine would."""
    image, file = load_image(source), io.BytesIO()
    if max_pixels and (scale := math.sqrt(max_pixels / (image.width * image.height))) < 1:
        image = image.resize([max(1, int(side * scale)) for side in image.size], Image.Resampling.BICUBIC)
    image.save(file, "PNG", compress_level=3)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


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
