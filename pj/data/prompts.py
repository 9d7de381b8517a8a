"""A --prompts file: system messages in place of ours, and for a published judge the format of its scores."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pj.case import SYSTEM_MESSAGES, task_of
from pj.data.layouts import as_number
from pj.reward import ANSWER_TAGS, LETTERS, VerdictFormat
from pj.runtime.errors import UserError, first_line


@dataclass(frozen=True)
class Patterns:
    """The parser of a verdict format that is given as regular expressions."""

    by_task: dict[str, str]  # each group captures a score, or the winner's letter
    scale: tuple[float, float]  # the worst score and the best

    def __call__(self, completion: str, responses: int) -> list[float] | None:
        """Use the last match if it is a whole verdict, and otherwise one match for each response."""
        found = re.finditer(self.by_task[task_of(responses)], completion.rpartition("</think>")[2], re.DOTALL)
        matches = [[group.strip() for group in match.groups() if group is not None] for match in found]
        if matches and len(matches[-1]) == 1 and responses > 1 and matches[-1][0].isalpha():
            return self._from_winner(matches[-1][0].upper(), responses)
        low, high = self.scale
        words = matches[-1] if matches and len(matches[-1]) == responses else [word for own in matches for word in own]
        scores = [n for word in words if (n := as_number(word)) is not None and low <= n <= high]
        return scores if len(scores) == len(words) == responses else None

    def _from_winner(self, word: str, responses: int) -> list[float] | None:
        worst, best = self.scale
        if responses == 2 and word in ("C", "TIE"):
            return [(worst + best) / 2] * 2
        letters = list(LETTERS[:responses])
        return [best if letter == word else worst for letter in letters] if word in letters else None


def read_prompts(file: str | None) -> tuple[dict[str, str], VerdictFormat]:
    """A .json file replaces the messages that it names. Any other file is one message for all three tasks."""
    if file is None:
        return {}, ANSWER_TAGS
    try:
        text = Path(file).read_text("utf-8-sig").strip()
        content = json.loads(text) if file.lower().endswith(".json") else dict.fromkeys(SYSTEM_MESSAGES, text)
    except (OSError, ValueError) as error:
        raise UserError(f"{file}: the system messages can't be read: {first_line(error)}") from None
    pattern, scale = (content.pop(key, None) if isinstance(content, dict) else None for key in ("pattern", "scale"))
    if not _is_by_task(content):
        raise UserError(
            f"{file}: expected a message, or in JSON a message for any of {', '.join(SYSTEM_MESSAGES)}, "
            "with or without a `pattern` and a `scale`"
        )
    return content, ANSWER_TAGS if pattern is None and scale is None else _verdict_format(file, pattern, scale)


def read_system_messages(file: str | None) -> dict[str, str]:
    """For training."""
    messages, verdict_format = read_prompts(file)
    if verdict_format is not ANSWER_TAGS:
        raise UserError(f"{file}: `pattern` and `scale` are for judging. Training rewards <answer> tags, from 1 to 10")
    return messages


def _is_by_task(texts: Any) -> bool:
    return isinstance(texts, dict) and all(
        task in SYSTEM_MESSAGES and isinstance(text, str) and text for task, text in texts.items()
    )


def _verdict_format(file: str, pattern: Any, scale: Any) -> VerdictFormat:
    patterns = dict.fromkeys(SYSTEM_MESSAGES, r"<answer>([^<]*)</answer>")
    given = dict.fromkeys(SYSTEM_MESSAGES, pattern) if isinstance(pattern, str) else pattern or {}
    try:
        has_groups = _is_by_task(given) and all(re.compile(text).groups for text in given.values())
    except re.error as error:
        raise UserError(f"{file}: its `pattern` is not a regular expression: {error}") from None
    if not has_groups:
        raise UserError(f'{file}: `pattern` must capture each score in parentheses, as in "Score: (\\\\d+)"')
    ends = [as_number(end) for end in scale] if isinstance(scale, list) else ANSWER_TAGS.scale if scale is None else ()
    if len(ends) != 2 or ends[0] is None or ends[1] is None or ends[0] >= ends[1]:
        raise UserError(f"{file}: `scale` must be the lowest score and the highest, as in [1, 5]")
    parse = Patterns(patterns | given, (ends[0], ends[1]))
    return VerdictFormat(parse, template="", scale=parse.scale)  # SFT never writes this format
