"""The protocol of an OpenAI-compatible server: its address and key, and the formats of a request and a reply."""

import base64
import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from pj.case import Messages
from pj.engines.base import Sampling
from pj.images import ImageSource, encoded, load_image, scaled_down
from pj.inference.calls import Call, Reply
from pj.inference.expected import worth_keeping
from pj.runtime.errors import UserError

PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}  # all off
MAX_PNG_BYTES = 3_500_000  # in base64, this is just under the 5 MB that the strictest servers allow an image
FINISHED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
CUT_OFF = ("length", "max_tokens", "model_length")
# The server tokenizes the text, so a zero-width space is inserted to keep these from becoming special tokens.
CONTROL_TOKEN = re.compile(r"<(?=\|[^|<>\s]+\|>|(?:image|video|global-img|\w+_(?:of|around)_\w+|row_\d_col_\d)>)")
# These two errors may share status 429 with a rate limit, but waiting doesn't mend them.
NO_CREDIT = r"insufficient.(quota|balance|credit|funds)|billing.(hard|not.active)|balance is too low"
OVER_BUDGET = r"too large.*tokens|tokens.*limit:? [\d,]+ requested"


class ServerError(Exception):
    """A request has failed."""

    def __init__(self, message: str, status: int = 0, is_unreachable: bool = False) -> None:
        super().__init__(message[:500])
        self.message = message
        self.status = status  # 0 if the server sent no HTTP error
        self.is_client_error = 400 <= status < 500
        self.is_unreachable = is_unreachable

    def mentions(self, pattern: str) -> bool:
        return re.search(pattern, self.message, re.IGNORECASE) is not None


class Endpoint:
    def __init__(self, address: str, key: str, timeout: float, retries: int) -> None:
        try:
            url = urlsplit(address)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
        except ValueError:
            is_valid = False
        if not is_valid or not (key.isascii() and key.isprintable()):
            raise UserError("--endpoint must be a URL such as http://localhost:8000/v1, and OPENAI_API_KEY plain text")
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        query = dict(parse_qsl(url.query))
        self.address = f"{url.scheme}://{url.netloc}{path}"  # without the query, which may hold a key
        # Short or plain-word keys are placeholders. They aren't redacted, since a reply may contain the same word.
        given = [key, *(value for name, value in query.items() if "version" not in name)]
        self.secrets = [secret for secret in given if len(secret) >= (16 if secret.isalpha() else 8)]
        hooks: dict[str, list[Any]] = {"response": [partial(_read_within, timeout), _correct_status]}
        self.client = openai.OpenAI(
            base_url=self.address,
            api_key=key or "none",
            default_query=query,
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
        )

    def post(self, request: dict[str, Any]) -> Reply:
        """The client library retries, backs off and honours Retry-After."""
        body = ""
        try:
            body = self.client.post("/chat/completions", body=request, cast_to=str)
            return self._parse(json.loads(body))
        except openai.APIStatusError as error:
            raise ServerError(self._quote(f"{error.status_code}: {error.body}"), error.status_code) from None
        except openai.APIError as error:
            cause = type(error.__cause__ or error).__name__
            message = self._quote(f"{cause}: {error} {error.__cause__ or ''}")
            raise ServerError(message, is_unreachable=cause in ("ConnectError", "ConnectTimeout")) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ServerError(self._quote(f"{error!r}: the server's reply is not a chat completion: {body}")) from None

    def _parse(self, completion: Any) -> Reply:
        """A reply that the server broke off is a failed call, whatever text it has."""
        [choice] = completion["choices"]
        content = choice["message"].get("content")
        reasoning = choice["message"].get("reasoning") or choice["message"].get("reasoning_content")
        if isinstance(content, list):  # as Mistral's reasoning models send it
            reasoning = reasoning or _joined(content, "thinking")
            content = _joined(content, "text")
        tokens = [(completion.get("usage") or {}).get(f"{part}_tokens") or 0 for part in ("prompt", "completion")]
        ending = "error" if choice.get("error") else str(choice.get("finish_reason") or "").lower()
        if ending not in FINISHED + CUT_OFF or not isinstance(content, str) or (not content and ending in CUT_OFF):
            advice = ": raise --max_response_tokens" if ending in CUT_OFF else ""
            return Reply(error=f"the server broke off its reply ({ending}){advice}", failed=True, tokens=tokens)
        text = f"{reasoning}</think>{content}" if reasoning and "</think>" not in content else content
        places = (choice.get("logprobs") or {}).get("content") or []
        logprobs = [(*_token(place), [*map(_token, place.get("top_logprobs") or ())]) for place in places]
        kept = worth_keeping(logprobs, content) if any(top for _, _, top in logprobs) else []
        return Reply(self._redact(text), complete=ending in FINISHED, tokens=tokens, logprobs=kept)

    def _quote(self, problem: str) -> str:
        return " ".join(self._redact(problem).split())

    def _redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[key]")
        return text


def request_messages(messages: Messages, images: tuple[ImageSource, ...], max_pixels: int | None) -> list[Any]:
    image_parts = (_image_part(source, max_pixels) for source in images)
    request = []
    for message in messages:
        parts = [
            part | {"text": CONTROL_TOKEN.sub("<\u200b", part["text"])} if "text" in part else next(image_parts)
            for part in message["content"]
        ]
        is_plain = message["role"] != "user" and len(parts) == 1  # some servers accept parts only from the user
        request.append({"role": message["role"], "content": parts[0]["text"] if is_plain else parts})
    return request


def request_settings(call: Call, sampling: Sampling) -> dict[str, Any]:
    """Give every setting, or vLLM would use the model's generation config."""
    settings: dict[str, Any] = {"temperature": sampling.temperature, "max_completion_tokens": sampling.max_tokens}
    settings |= {**PENALTIES, "min_p": 0.0, "skip_special_tokens": False}
    if sampling.temperature:
        settings |= {"top_p": sampling.top_p, "seed": call.seed % 2**31, "top_k": sampling.top_k}
    if sampling.schema:
        form = {"name": "reply", "strict": True, "schema": json.loads(sampling.schema)}
        settings["response_format"] = {"type": "json_schema", "json_schema": form}
    if sampling.top_logprobs:
        settings |= {"logprobs": True, "top_logprobs": sampling.top_logprobs}
    if call.thinking is not None:  # only an export's template knows open_thinking
        settings["chat_template_kwargs"] = {"open_thinking": True} if call.thinking else {"enable_thinking": False}
    return settings


def _image_part(source: ImageSource, max_pixels: int | None) -> dict[str, Any]:
    """Send only pixels: those that a local engine would see, unless a lossless file would be too large."""
    image = scaled_down(load_image(source), max_pixels)
    kind, content = "png", encoded(image, "PNG", compress_level=3)
    if len(content) > MAX_PNG_BYTES:
        kind, content = "jpeg", encoded(image, "JPEG", quality=95)
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{base64.b64encode(content).decode()}"}}


def _joined(parts: list[dict[str, Any]], key: str) -> str:
    """A part's thinking may itself be a list of parts."""
    values = [part.get(key) or "" for part in parts]
    return "".join(_joined(value, "text") if isinstance(value, list) else value for value in values)


def _token(entry: dict[str, Any]) -> tuple[str, float]:
    if not entry["logprob"] < math.inf:  # NaN fails every comparison
        raise ValueError("a log-prob is not a number")
    return entry["token"], entry["logprob"]


def _read_within(seconds: float, response: Any) -> None:
    """Read a response's body. The client's own timeout is for each piece, so a slow drip would never reach it."""
    deadline = time.monotonic() + seconds
    pieces = response.iter_bytes()

    def until_deadline() -> Iterator[bytes]:
        for piece in pieces:
            if time.monotonic() > deadline:
                response.close()
                raise openai.APITimeoutError(response.request)
            yield piece

    response.iter_bytes = until_deadline
    response.read()


def _correct_status(response: Any) -> None:
    """The client library retries by the status and by x-should-retry. A gateway may send an error under status 200."""
    with suppress(ValueError, LookupError, TypeError):
        if response.is_success and (error := response.json()["error"]):
            code = str(error.get("code")) if isinstance(error, dict) else ""
            response.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
    if response.status_code == 429 and re.search(f"(?is){NO_CREDIT}|{OVER_BUDGET}", response.text):
        response.headers["x-should-retry"] = "false"
