"""What the judge is told: the system messages, and a case laid out as chat messages."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pj.cases import Case
from pj.errors import UserError, first_line

Messages = list[dict[str, Any]]  # as a chat template takes them. Each {"type": "image"} stands for the next image

_CRITERIA = (
    "Check every claim about the image against the image itself. Weigh helpfulness, relevance, accuracy and detail. "
    "Position, length and polished style earn nothing. Reason first, between <think> and </think>. "
)
_SCALE = "a whole number from 1 to 10, where higher is better"
SYSTEM_MESSAGES = {
    "score": f"You judge an assistant's answer to a question. {_CRITERIA}"
    f"Then write one score between <answer> and </answer>: {_SCALE}.",
    "pair": f"You judge two assistants' answers to a question. {_CRITERIA}"
    f"Then write two scores in the order shown, each between its own <answer> and </answer>: {_SCALE}.",
    "rank": f"You judge several assistants' answers to a question. {_CRITERIA}"
    f"Then write one score per answer in the order shown, each between its own <answer> and </answer>: {_SCALE}. "
    "No two answers may get the same score.",
}


def task_of(case: Case) -> str:
    """Which of the system messages applies."""
    return {1: "score", 2: "pair"}.get(case.size, "rank")


def read_system_messages(file: str | None) -> dict[str, str]:
    """A .json file replaces the messages that it names. Any other file is one message for all three tasks."""
    if file is None:
        return {}
    try:
        text = Path(file).read_text("utf-8-sig").strip()
        messages = json.loads(text) if file.lower().endswith(".json") else dict.fromkeys(SYSTEM_MESSAGES, text)
    except (OSError, ValueError) as error:
        raise UserError(f"{file}: the system messages can't be read: {first_line(error)}") from None
    if not isinstance(messages, dict) or not all(
        task in SYSTEM_MESSAGES and isinstance(message, str) and message for task, message in messages.items()
    ):
        raise UserError(f"{file}: expected a message, or in JSON a message for any of {', '.join(SYSTEM_MESSAGES)}")
    return messages


def chat_messages(case: Case, system_messages: dict[str, str], chosen: dict[str, str] | None = None) -> Messages:
    """`chosen` are the user's system messages, which even a case's own gives way to."""
    system = (chosen or {}).get(task_of(case)) or case.system
    if case.messages:
        others = [message for message in case.messages if message[0] != "system"]
        return _verbatim([("system", system), *others] if system else case.messages, len(case.images))
    sections = [f"[Question]\n{case.question}"]
    for number, response in enumerate(case.responses, 1):
        name = "Assistant" if case.size == 1 else f"Assistant {number}"
        sections.append(f"[{name}'s Answer]\n{response}")
    text = ("\n\n" if case.images else "") + "\n\n".join(sections)
    user = {"role": "user", "content": [*({"type": "image"} for _ in case.images), {"type": "text", "text": text}]}
    if not case.responses:  # a direct question, with nothing to judge
        return [user]
    return [{"role": "system", "content": [{"type": "text", "text": system or system_messages[task_of(case)]}]}, user]


def _verbatim(finished: Sequence[tuple[str, str]], images_left: int) -> Messages:
    messages = []
    for role, content in finished:
        # Marks beyond the number of images are somebody's text.
        first, *after_images = content.split("<image>", images_left if role == "user" else 0)
        images_left -= len(after_images)
        parts = [{"type": "text", "text": first}]
        for text in after_images:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        messages.append({"role": role, "content": [part for part in parts if part.get("text") != ""] or parts})
    return messages
