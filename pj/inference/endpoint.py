"""An OpenAI-compatible server's address and key, and which of its failures pass and which last.

The API key is redacted from every message.
"""

import os
import re
import sys
import time
from contextlib import suppress
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from pj.runtime.errors import UserError, first_line

LONG_WAIT = 60  # seconds

# Every server has its own shape of error, so these are looked for anywhere in the body.
KEY_ERROR = re.compile(r"(?i)(invalid|incorrect) api.?key|api.?key (is )?(not valid|invalid|expired)")
MODERATION_ERROR = re.compile(r"(?i)moderat|flagged|content.(policy|filter)")
NO_CREDIT = re.compile(
    r"(?i)insufficient.(quota|balance|credit|funds)|billing.(hard.limit|not.active)|balance is too low"
)
# This one request is over a budget. A limit on the rate, which passes, would also say how much has been used.
TOO_MANY_TOKENS = re.compile(r"(?is)max_\w*tokens|can only afford|too large.*tokens|tokens.*limit:? [\d,]+ requested")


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
            base_url=self.address,
            api_key=key or "none",
            default_query=query,
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [_classify]}),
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
        if status == 402 or (status in (400, 403, 429) and NO_CREDIT.search(body_of(error))):
            return f"{self.address} says that the account is out of credit ({detail}). Add some, and rerun to resume"
        is_forbidden = status == 403 and not has_answered and not MODERATION_ERROR.search(body_of(error))
        if status == 401 or is_forbidden or (status == 400 and KEY_ERROR.search(body_of(error))):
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


def body_of(error: Exception) -> str:
    """All that the server said."""
    return re.sub(r"\\[nt]", " ", error.response.text) if isinstance(error, openai.APIStatusError) else ""


def _classify(response: Any) -> None:
    """Called on every response. The client library then retries by its status and its x-should-retry header."""
    response.read()
    with suppress(ValueError, LookupError, TypeError):
        if response.is_success and (error := response.json()["error"]):  # a gateway's, after it has sent its 200
            code = str(error.get("code")) if isinstance(error, dict) else ""
            response.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
    if response.status_code == 429 and (NO_CREDIT.search(response.text) or TOO_MANY_TOKENS.search(response.text)):
        response.headers["x-should-retry"] = "false"
