"""Read chat messages, in any of the common shapes, as turns of text with their images."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pj.case import IMAGE_MARK
from pj.data.cells import as_list, as_text
from pj.runtime.errors import UnusableRow

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
IMAGE_PARTS = ("image", "image_url", "input_image")


class Turn(NamedTuple):
    role: str
    text: str  # with a mark for each image
    images: tuple[Any, ...] = ()  # for each part that is an image: its source, or None if the row lists it


def turns_of(value: Any, role: str = "user") -> list[Turn]:
    """Read a text, a message or a list of either. A bare text is spoken by `role`."""
    entries = [value] if isinstance(value, Turn) else as_list(value)
    if entries and all(isinstance(entry, dict) and "type" in entry and "role" not in entry for entry in entries):
        entries = [{"role": role, "content": entries}]  # the parts of one message
    return [entry if isinstance(entry, Turn) else _turn(entry, role) for entry in entries]


def history_of(history: list[Any]) -> list[Turn]:
    """Read messages, or pairs of a question and its answer."""
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        return [turn for question, answer in history for turn in turns_of(question) + turns_of(answer, "assistant")]
    return turns_of(history)


def without_marks(turns: Sequence[Turn], images: int) -> list[tuple[str, str]]:
    """List (role, text). A case shows its images first, so a mark is removed, or among several becomes a number."""
    numbers = iter(range(1, images + 1))

    def replacement(mark: re.Match[str]) -> str:
        number = next(numbers, None)
        if number is None:  # any marks beyond the images are text
            return mark[0]
        return "" if images == 1 else f"(image {number}){mark[1] or ' '}"

    plain = []
    for role, text, parts in turns:
        if images and IMAGE_MARK in text and (role == "user" or parts):
            text = re.sub(rf"{IMAGE_MARK}(\s*)", replacement, text).strip()
        plain.append((role, text))
    return plain


def _turn(message: Any, default_role: str) -> Turn:
    if not isinstance(message, dict):
        return Turn(default_role, as_text(message, "a message"))
    role = message.get("role") or message.get("from")
    content = next((message[key] for key in ("content", "value") if message.get(key) is not None), None)
    if not isinstance(role, str) or (content is None and not message.get("tool_calls")):
        raise UnusableRow("each message needs a `role` and a `content`, or `from` and `value`")
    text = ""
    images = []
    for part in as_list(content):
        part = part if isinstance(part, dict) else {"text": part}
        if part.get("type") in IMAGE_PARTS:
            images.append(next(filter(None, map(part.get, ("image", "image_url", "url", "path", "value"))), None))
            text += IMAGE_MARK
        else:
            kind = part.get("type", "text")
            words = as_text(part.get("text", part.get("value") if kind == "text" else None), f"a {kind} part's text")
            is_run_on = text[-1:].strip() and words[:1].strip() and not text.endswith(IMAGE_MARK)
            text += f"\n{words}" if is_run_on else words
    if message.get("tool_calls"):
        text += f"(calls {message['tool_calls']})"
    role = role.strip().lower()
    return Turn(ROLES.get(role, role), text, tuple(images))
