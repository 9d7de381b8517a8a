"""Read chat messages, in any of the common shapes, as turns of text with their images."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pj.data.files import as_list
from pj.runtime.errors import UnusableRow

USER = "user"
ASSISTANT = "assistant"
MARK = "<image>"
ROLES = {"human": USER, "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT, "developer": "system"}
IMAGE_PARTS = ("image", "image_url", "input_image")


class Turn(NamedTuple):
    role: str
    text: str  # with a MARK for each image
    images: tuple[Any, ...] = ()  # for each part that is an image: its source, or None if the row lists it


def turns_of(value: Any, role: str = USER) -> list[Turn]:
    """Read a text, a message or a list of either. A bare text is spoken by `role`."""
    entries = as_list(value)
    if entries and all(isinstance(entry, dict) and "type" in entry and "role" not in entry for entry in entries):
        entries = [{"role": role, "content": entries}]  # the parts of one message
    return [_turn(entry if isinstance(entry, dict) else {"role": role, "content": entry}) for entry in entries]


def as_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    return [{"role": turn.role, "content": turn.text, "image_parts": turn.images} for turn in turns]


def system_in_user(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move a prompt's system message to the start of the user's turn, for a model that takes none."""
    instructions = [part["text"] for own in messages if own["role"] == "system" for part in own["content"]]
    others = [own for own in messages if own["role"] != "system"]
    if not instructions or not others:
        return messages
    opening = {"type": "text", "text": "".join(instructions) + "\n\n"}
    return [others[0] | {"content": [opening, *others[0]["content"]]}, *others[1:]]


def history_of(row: dict[str, Any]) -> list[Turn]:
    """Read `history` if it holds messages, or pairs of question and answer. Anything else is ignored."""
    history = row.get("history")
    if not isinstance(history, list):
        return []
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        return [turn for question, answer in history for turn in turns_of(question) + turns_of(answer, ASSISTANT)]
    is_chat = all(isinstance(entry, dict) and entry.keys() & {"role", "from"} for entry in history)
    return turns_of(history) if is_chat else []


def without_marks(turns: Sequence[Turn], images: int) -> list[tuple[str, str]]:
    """List (role, text). A case shows its images first, so a mark is removed, or among several becomes a number."""
    parts = sum(len(turn.images) for turn in turns)
    if parts > images or (not images and any(MARK in turn.text for turn in turns if turn.role == USER)):
        raise UnusableRow(f"its conversation has more image marks than the {images} `images` that the row gives")
    if any("<video>" in turn.text for turn in turns if turn.role == USER):
        raise UnusableRow("its conversation has a <video>, and videos can't be judged")
    numbers = iter(range(1, images + 1))

    def replacement(mark: re.Match[str]) -> str:
        number = next(numbers, None)
        if number is None:  # any marks beyond the images are text
            return mark[0]
        return "" if images == 1 else f"(image {number}){mark[1] or ' '}"

    plain = []
    for turn in turns:
        is_marked = MARK in turn.text and (turn.role == USER or turn.images)
        plain.append((turn.role, re.sub(rf"{MARK}(\s*)", replacement, turn.text).strip() if is_marked else turn.text))
    return plain


def _turn(message: dict[str, Any]) -> Turn:
    role = message.get("role") or message.get("from")
    content = next((message[key] for key in ("content", "value") if message.get(key) is not None), None)
    if not isinstance(role, str) or (content is None and not message.get("tool_calls")):
        raise UnusableRow("each message needs a `role` and a `content`, or `from` and `value`")
    texts = []
    images = list(message.get("image_parts", ()))
    for part in as_list(content):
        kind = part.get("type") if isinstance(part, dict) else "text"
        text = part.get("text", part.get("value") if kind == "text" else None) if isinstance(part, dict) else part
        if kind in IMAGE_PARTS:
            source = next((part[key] for key in ("image", "image_url", "url", "path", "value") if part.get(key)), None)
            images.append(source.get("url") or source if isinstance(source, dict) else source)
            texts.append(MARK)
        elif type(text) in (str, int, float):
            is_run_on = texts and texts[-1] != MARK and texts[-1][-1:].strip() and str(text)[:1].strip()
            texts.append(f"\n{text}" if is_run_on else str(text))
        else:
            what = type(text).__name__ if kind == "text" else kind
            raise UnusableRow(f"a message holds a {what}, which can't be judged")
    if message.get("tool_calls"):
        texts.append(f"(calls {message['tool_calls']})")
    role = role.strip().lower()
    return Turn(ROLES.get(role, role), "".join(texts), tuple(images))
