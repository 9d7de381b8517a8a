"""A `prompts` file: system messages in place of ours, and the format of the verdict that they ask for."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pj.case import SYSTEM_MESSAGES
from pj.data.layouts import as_number
from pj.data.verdict_format import ANSWER_TAGS, TAGS, VerdictFormat
from pj.runtime.errors import UnusableRow, UserError, first_line

FORMAT_KEYS = ("pattern", "scale", "thinking")
THINK_FIRST = "Reason first, between <think> and </think>. "
RESPONSES = {"score": 1, "pair": 2, "rank": 3}


class Prompts(NamedTuple):
    messages: dict[str, str]  # by task
    settings: dict[str, Any]  # the fields of VerdictFormat that the file sets

    def verdict_format(self, judge_config: dict[str, Any]) -> VerdictFormat:
        """Take what the file doesn't set from the model's judge.json."""
        return VerdictFormat(**judge_config.get("verdict_format", {}) | self.settings)


def read_prompts(file: str | None) -> Prompts:
    """A .json file replaces the messages that it names. Any other file is one message for all three tasks."""
    if file is None:
        return Prompts({}, {})
    try:
        text = Path(file).read_text("utf-8-sig").strip()
        content = json.loads(text) if file.lower().endswith(".json") else dict.fromkeys(SYSTEM_MESSAGES, text)
    except (OSError, ValueError) as error:
        raise UserError(f"{file}: the system messages can't be read: {first_line(error)}") from None
    pattern, scale, thinking = (content.pop(key, None) if isinstance(content, dict) else None for key in FORMAT_KEYS)
    if not _is_by_task(content):
        raise UserError(
            f"{file}: expected a message, or in JSON a message for any of {', '.join(SYSTEM_MESSAGES)}, "
            "and optionally `pattern`, `scale` and `thinking`"
        )
    if not isinstance(thinking, bool | None):
        raise UserError(f"{file}: `thinking` must be true or false, without quotes")
    settings: dict[str, Any] = {} if thinking is None else {"thinking": thinking}
    if pattern is not None or scale is not None:
        patterns = _patterns(file, pattern)
        examples = [match.groups() for task, text in content.items() for match in re.finditer(patterns[task], text)]
        settings |= {"patterns": patterns, "scale": _scale(file, scale), "ratings": None, "taught": ()}
        settings["prefers_letters"] = ("A",) in examples
    return Prompts(content, settings)


def asking_for(verdict_format: VerdictFormat, messages: dict[str, str]) -> dict[str, str]:
    """Rewrite any of our own system messages among these, so that it asks for this format."""
    return {
        task: _message(task, verdict_format) if text == SYSTEM_MESSAGES[task] else text
        for task, text in messages.items()
    }


def _message(task: str, verdict_format: VerdictFormat) -> str:
    criteria, _, request = SYSTEM_MESSAGES[task].partition(THINK_FIRST)
    if verdict_format.patterns:
        responses = RESPONSES[task]
        low, high = verdict_format.scale
        request = f"Then give one score per answer in the order shown, from {low:g} for the worst to {high:g}"
        if verdict_format.names_winner(responses):
            request = "Then name the best answer by a letter: A for the first, B for the second, and so on"
        try:
            request += f". An example: {' '.join(verdict_format.write(verdict_format.levels(responses)[-responses:]))}"
        except UnusableRow:  # such as a winner's letter for a single response
            request += f", to match the regular expression {verdict_format.patterns[task]}"
    return criteria + (THINK_FIRST + request if verdict_format.thinking else request.replace("Then", "At once,", 1))


def _is_by_task(texts: Any) -> bool:
    return isinstance(texts, dict) and all(
        task in SYSTEM_MESSAGES and isinstance(text, str) and text for task, text in texts.items()
    )


def _patterns(file: str, pattern: Any) -> dict[str, str]:
    given = dict.fromkeys(SYSTEM_MESSAGES, pattern) if isinstance(pattern, str) else pattern or {}
    try:
        has_groups = _is_by_task(given) and all(re.compile(text).groups for text in given.values())
    except re.error as error:
        raise UserError(f"{file}: its `pattern` is not a regular expression: {error}") from None
    if not has_groups:
        raise UserError(f'{file}: `pattern` must capture each score in parentheses, as in "Score: (\\\\d+)"')
    return dict.fromkeys(SYSTEM_MESSAGES, TAGS) | given


def _scale(file: str, scale: Any) -> list[float]:
    if scale is None:
        return list(ANSWER_TAGS.scale)
    ends = [as_number(end) for end in scale] if isinstance(scale, list) else []
    if len(ends) != 2 or ends[0] is None or ends[1] is None or ends[0] >= ends[1]:
        raise UserError(f"{file}: `scale` must be the lowest score and the highest, as in [1, 5]")
    return [ends[0], ends[1]]
