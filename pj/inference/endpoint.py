"""An OpenAI-compatible server: its address and key, its request and reply formats, and its permanent errors."""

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
from pj.runtime.errors import UserError, first_line

PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}  # all off
MAX_PNG_BYTES = 3_500_000  # in base64, this is just under the 5 MB that the strictest servers allow an image
FINISHED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
CUT_OFF = ("length", "max_tokens", "model_length")
# The server tokenizes the text, so a zero-width space is inserted to keep these from becoming special tokens.
CONTROL_TOKEN = re.compile(r"<(?=\|[^|<>\s]+\|>|(?:image|video|global-img|\w+_(?:of|around)_\w+|row_\d_col_\d)>)")

# Every server has its own shape of error, so these are looked for anywhere in the body.
KEY_ERROR = re.compile(r"(?i)(invalid|incorrect) api.?key|api.?key (is )?(not valid|invalid|expired)")
NOT_THE_KEY = re.compile(r"(?i)moderat|flagged|content.(policy|filter)|logprobs")
NO_CREDIT = re.compile(r"(?i)insufficient.(quota|balance|credit|funds)|billing.(hard|not.active)|balance is too low")
# This one request is over a budget. A rate limit, which is transient, would also say how much has been used.
TOO_MANY_TOKENS = re.compile(r"(?is)max_\w*tokens|can only afford|too large.*tokens|tokens.*limit:? [\d,]+ requested")


class Endpoint:
    def __init__(self, address: str, model: str, key: str, timeout: float, retries: int) -> None:
        try:
            url = urlsplit(address)
            is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
        except ValueError:
            is_valid = False
        if not is_valid or not (key.isascii() and key.isprintable()):
            raise UserError("--endpoint must be a URL such as http://localhost:8000/v1, and OPENAI_API_KEY plain text")
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        query = dict(parse_qsl(url.query))
        self.model = model
        self.address = f"{url.scheme}://{url.netloc}{path}"  # without the query, which may hold a key
        # Short or plain-word keys are placeholders. They aren't redacted, since a reply may contain the same word.
        given = [key, *(value for name, value in query.items() if "version" not in name)]
        self.secrets = [secret for secret in given if len(secret) >= (16 if secret.isalpha() else 8)]
        self.client = openai.OpenAI(
            base_url=self.address,
            api_key=key or "none",
            default_query=query,
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"response": [partial(_read_within, timeout), _classify]}
            ),
        )

    def post(self, messages: list[Any], settings: dict[str, Any]) -> Reply:
        """The client library retries, backs off and honours Retry-After."""
        return _parse(self.client.chat.completions.create(model=self.model, messages=messages, extra_body=settings))

    def permanent_error(self, error: Exception, has_answered: bool) -> str | None:
        """Describe an error that would fail every call. Return None for any other."""
        status = getattr(error, "status_code", None)
        body = body_of(error)
        detail = self.describe(error)
        if status == 402 or (status in (400, 403, 429) and NO_CREDIT.search(body)):
            return f"{self.address} says that the account is out of credit ({detail}). Add some, and rerun to resume"
        is_forbidden = status == 403 and not has_answered and not NOT_THE_KEY.search(body)
        if status == 401 or is_forbidden or (status == 400 and KEY_ERROR.search(body)):  # its text may quote the key
            return f"{self.address} refused the key (HTTP {status}): set OPENAI_API_KEY to a valid key"
        if status == 404:
            return f"{self.address} has no model {self.model} ({detail}). Check its name, and the /v1 of --endpoint"
        if type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):  # by name, for any HTTP library
            return f"{self.address} can't be reached ({detail}). Check --endpoint and the server, and rerun"
        return None

    def describe(self, error: Exception) -> str:
        cause = f" {first_line(error.__cause__)}" if error.__cause__ else ""
        return self.redact(first_line(error) + cause)[:500]

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[key]")
        return text


def body_of(error: Exception) -> str:
    return re.sub(r"\\[nt]", " ", error.response.text) if isinstance(error, openai.APIStatusError) else ""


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
    """Give every setting, or vLLM would use the model's generation config. Later ones are the first to be dropped."""
    settings: dict[str, Any] = {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens}
    if sampling.temperature:
        settings |= {"top_p": sampling.top_p, "seed": call.seed % 2**31, "top_k": sampling.top_k}
    if sampling.schema:
        form = {"name": "reply", "strict": True, "schema": json.loads(sampling.schema)}
        settings["response_format"] = {"type": "json_schema", "json_schema": form}
    settings |= {**PENALTIES, "min_p": 0.0, "skip_special_tokens": False}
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


def _parse(completion: Any) -> Reply:
    """A reply that the server broke off is a failed call, whatever text it has."""
    try:
        [choice] = completion.choices
        content = choice.message.content
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"the server's reply is not a chat completion: {completion!r}") from None
    ending = "error" if getattr(choice, "error", None) else str(choice.finish_reason or "").lower()
    tokens = [getattr(completion.usage, f"{part}_tokens", None) or 0 for part in ("prompt", "completion")]
    reasoning = getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None)
    if isinstance(content, list):
        reasoning = reasoning or _joined(content, "thinking")
        content = _joined(content, "text")
    if ending not in FINISHED + CUT_OFF or not isinstance(content, str) or (not content and ending in CUT_OFF):
        advice = ": raise --max_response_tokens" if ending in CUT_OFF else ""
        return Reply(
            error=f"the server broke off its reply (finish_reason {ending}){advice}", failed=True, tokens=tokens
        )
    text = f"{reasoning}</think>{content}" if reasoning and "</think>" not in content else content
    places = getattr(choice.logprobs, "content", None) or []
    logprobs = [(p.token, p.logprob, [(top.token, top.logprob) for top in p.top_logprobs or ()]) for p in places]
    values = [value for _, written, top in logprobs for value in (written, *(other for _, other in top))]
    if any(not isinstance(value, int | float) or math.isnan(value) or value == math.inf for value in values):
        return Reply(error="the server sent a log-prob that is not a number", failed=True, tokens=tokens)
    kept = worth_keeping(logprobs, content) if any(top for _, _, top in logprobs) else []
    return Reply(text, complete=ending in FINISHED, tokens=tokens, logprobs=kept)


def _joined(parts: list[Any], key: str) -> str:
    """A part's thinking may itself be a list of parts."""
    values = [part.get(key) if isinstance(part, dict) else part if key == "text" else None for part in parts]
    return "".join(_joined(value, "text") if isinstance(value, list) else str(value or "") for value in values)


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


def _classify(response: Any) -> None:
    """Correct a response's status and its x-should-retry header, by which the client library decides to retry."""
    with suppress(ValueError, LookupError, TypeError):
        if response.is_success and (error := response.json()["error"]):  # a gateway's, after it has sent its 200
            code = str(error.get("code")) if isinstance(error, dict) else ""
            response.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
    if response.status_code == 429 and (NO_CREDIT.search(response.text) or TOO_MANY_TOKENS.search(response.text)):
        response.headers["x-should-retry"] = "false"
