"""A model on an OpenAI-compatible server: concurrent calls, error handling and the chat format.

The API key is redacted from every message.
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
MAX_FAILING_ROWS = 32  # consecutive, after which the server is assumed to be down
UNTRIED = f"not tried, as {MAX_FAILING_ROWS} rows in a row had failed"

SAMPLING_SETTINGS = {"temperature", "top_p", "top_k", "seed"}
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")  # two names for one setting
ALIASES = {  # other names that an error message may use for a setting
    **dict.fromkeys(TOKEN_LIMITS, "|".join(TOKEN_LIMITS)),
    "response_format": "response.format|json.schema|structured outputs?",
}
KEY_ERROR = re.compile(r"(invalid|incorrect) api.?key|api.?key (is )?(not valid|invalid|expired)", re.IGNORECASE)
MODERATION_ERROR = re.compile(r"moderat|flagged|content.(policy|filter)", re.IGNORECASE)
CONTEXT_ERROR = re.compile(r"context (length|size|window)|max_model_len|too large", re.IGNORECASE)
# The server tokenizes the text, so a zero-width space is inserted to keep these from becoming special tokens.
CONTROL_TOKEN = re.compile(r"<(?=\|[^|<>\s]+\|>|(?:image|video|global-img|\w+_(?:of|around)_\w+|row_\d_col_\d)>)")


class ServerModel:
    ranks_per_engine = 1

    def __init__(
        self, name: str, url: str, max_pixels: int | None, concurrency: int, timeout: float, retries: int
    ) -> None:
        self.endpoint = Endpoint(url, name, timeout, retries)
        self.max_pixels, self.concurrency = max_pixels, concurrency
        self.identity = f"{name} {self.endpoint.address} {max_pixels}"
        self.has_answered = False
        self.refused: set[str] = set()  # settings that this server rejects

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
                reply = self._negotiate(_request_messages(call, self.max_pixels), _request_settings(call, sampling))
            except UnusableRow as reason:
                return Reply(error=str(reason))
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

    def _negotiate(self, messages: list[Any], settings: dict[str, Any]) -> Reply:
        """Send the request, and retry without each setting that the server rejects."""
        refused = set(self.refused)
        while True:
            unused = refused if "max_tokens" in refused else refused | {"max_completion_tokens"}
            body = {name: value for name, value in settings.items() if name not in unused}
            try:
                completion = self.endpoint.post(messages, body)
                break
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                detail = self.endpoint.describe(error)
                named = [name for name in body if re.search(rf"(?i)\b({ALIASES.get(name, name)})\b", detail)]
                is_limited = any(name in body for name in TOKEN_LIMITS)
                if is_limited and CONTEXT_ERROR.search(detail):  # the server's own limit is tighter
                    settings = {name: value for name, value in settings.items() if name not in TOKEN_LIMITS}
                elif named:
                    refused.add(named[-1])  # one at a time, since the error may quote the whole request
                else:
                    raise
        for name in (refused - self.refused) & SAMPLING_SETTINGS:
            print(f"warning: the server refuses `{name}`, so its own default applies", file=sys.stderr)
        self.refused |= refused  # only after a request without them has succeeded
        return replace(_parse_reply(completion), refused=tuple(sorted(refused & SAMPLING_SETTINGS & settings.keys())))


class Endpoint:
    def __init__(self, url: str, model: str, timeout: float, retries: int) -> None:
        self.model, self.timeout, self.retries = model, timeout, retries
        self.address, query = _parse_url(url)
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError("OPENAI_API_KEY contains non-ASCII or control characters: set it again")
        # Short or plain-word keys are placeholders. They aren't redacted, as a reply may contain the same word.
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

    def fatal_message(self, error: Exception, has_answered: bool) -> str | None:
        """The message for an error that would fail every call, or None for any other error."""
        status, detail = getattr(error, "status_code", None), self.describe(error)
        is_forbidden = status == 403 and not has_answered and not MODERATION_ERROR.search(detail)
        if status == 401 or is_forbidden or (status == 400 and KEY_ERROR.search(detail)):
            # Omit the server's message, which may quote part of the key.
            return f"{self.address} refused the key (HTTP {status}): set OPENAI_API_KEY to a valid key"
        if isinstance(error, openai.APIStatusError) and (wait := _retry_after(error)) > max(LONG_WAIT, self.timeout):
            return f"{self.address} asks for a wait of {wait} s, longer than --timeout: rerun after that time"
        if isinstance(error, openai.NotFoundError):
            return (
                f"{self.address} has no model {self.model} ({detail}). "
                "Check the served model name, and note that --endpoint usually ends in /v1"
            )
        if type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):  # by name, for any HTTP library
            return (
                f"{self.address} can't be reached ({detail}). "
                "Check --endpoint and the server, and run the same command again"
            )
        return None

    def describe(self, error: Exception) -> str:
        cause = f" {first_line(error.__cause__)}" if error.__cause__ else ""
        return self.redact(first_line(error) + cause)[:500]

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[key]")
        return text


def _parse_url(endpoint: str) -> tuple[str, dict[str, str]]:
    """The base URL, which is safe to print, and the query, which may contain a key."""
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


def _request_messages(call: Call, max_pixels: int | None) -> list[Any]:
    images = (_image_part(source, max_pixels) for source in call.images)
    messages = []
    for message in call.messages:
        parts = [
            next(images) if part["type"] == "image" else part | {"text": CONTROL_TOKEN.sub("<\u200b", part["text"])}
            for part in message["content"]
        ]
        is_plain = message["role"] != "user" and len(parts) == 1  # some servers accept content parts only from the user
        messages.append({"role": message["role"], "content": parts[0]["text"] if is_plain else parts})
    return messages


def _image_part(source: ImageSource, max_pixels: int | None) -> dict[str, Any]:
    """As PNG, so that the server sees the pixels that a local engine would."""
    image, file = load_image(source), io.BytesIO()
    if max_pixels and (scale := math.sqrt(max_pixels / (image.width * image.height))) < 1:
        image = image.resize([max(1, int(side * scale)) for side in image.size], Image.Resampling.BICUBIC)
    image.save(file, "PNG", compress_level=3)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _request_settings(call: Call, sampling: Sampling) -> dict[str, Any]:
    """All explicit, or vLLM would use the model's generation config. On a rejection, later ones are dropped first."""
    settings: dict[str, Any] = {"temperature": sampling.temperature, **dict.fromkeys(TOKEN_LIMITS, sampling.max_tokens)}
    if sampling.temperature:
        settings |= {"top_p": sampling.top_p, "seed": call.seed % 2**31, "top_k": sampling.top_k}
    if sampling.schema:
        form = {"name": "reply", "strict": True, "schema": json.loads(sampling.schema)}
        settings["response_format"] = {"type": "json_schema", "json_schema": form}
    settings |= {"repetition_penalty": 1.0, "skip_special_tokens": False}
    if call.open_thinking:
        settings["chat_template_kwargs"] = {"open_thinking": True}  # only an export's template knows this switch
    return settings


def _parse_reply(completion: Any) -> Reply:
    try:
        [choice] = completion.choices
        content, finish_reason = choice.message.content, choice.finish_reason
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"the server's reply is not a chat completion: {completion!r}") from None
    counts = (getattr(completion.usage, f"{part}_tokens", None) for part in ("prompt", "completion"))
    tokens = tuple(count if isinstance(count, int) else 0 for count in counts)
    if not isinstance(content, str) or (not content and finish_reason in ("length", "content_filter")):
        advice = ": raise --max_response_tokens" if finish_reason == "length" else ""
        error = f"the server returned no content (finish_reason {finish_reason}){advice}"
        return Reply(error=error, failed=True, tokens=tokens)
    reasoning = getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None)
    text = f"{reasoning}</think>{content}" if reasoning and "</think>" not in content else content
    return Reply(text, complete=finish_reason != "length", tokens=tokens)
