"""The connection to a server: its address, its key, and what its errors mean. No message shows the key."""

import os
import re
import sys
import time
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from pj.errors import UserError, first_line

LONG_WAIT = 60  # seconds
ABOUT_THE_KEY = re.compile(r"(invalid|incorrect) api.?key|api.?key (is )?(not valid|invalid|expired)", re.IGNORECASE)
ABOUT_THE_CONTENT = re.compile(r"moderat|flagged|content.(policy|filter)", re.IGNORECASE)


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
