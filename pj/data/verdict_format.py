"""How a judge writes its verdict, and the `prompts` file that says so. SFT, the rewards and the Judge all follow it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import regex
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from pj.case import SYSTEM_MESSAGES, task_of
from pj.data.cells import as_number
from pj.ranking import LETTERS, TIE, parse_ranking, winner_of
from pj.reward import parse_scores
from pj.runtime.errors import UnusableRow, UserError, first_line
from pj.runtime.settings import describe

Span = tuple[int, int]

TAGS = r"<answer>([^<]*)</answer>"
THINK_FIRST = "Reason first, between <think> and </think>. "
GROUP = regex.compile(r"(?<!\\)\((?!\?[^P])((?:\\.|[^()\\]|\((?1)\))*)\)")  # a capturing group, with any inside it
CUT_WORD = regex.compile(r"(?<=\d)\.?\d|(?<=\d\.)\d|(?<=[A-Za-z])[A-Za-z]")  # a place inside a number or a word
# What follows or precedes a verdict's word and changes its meaning: "4,5", "3-4", "A and B", "A tie"; "-3", "7/10"
GOES_ON = regex.compile(r"(?<=\d)[,\u2013-]\d|(?<=[A-Z]) *(=|/|&|and|or) *[A-H]\b|(?<=A) (tie|draw)\b")
BEGAN_EARLIER = regex.compile(r"(?<=\d[,/\u2013-]|(?<!\w)-)\d")
OTHER_THINK_TAG = regex.compile(r"◁(/?)think▷|\[(/?)THINK\]|<(/?)(?:seed:think|thinking)>")
BOX_TOKEN = regex.compile(r"<\|(?:begin|end)_of_box\|>")


def in_our_tags(text: str) -> str:
    """Translate other models' tags for thinking, and remove the boxes round their answers."""
    if "</think>" not in text:
        text = OTHER_THINK_TAG.sub(lambda tag: "</think>" if any(tag.groups()) else "<think>", text)
    return BOX_TOKEN.sub("", text)


@dataclass(frozen=True)
class VerdictFormat:
    """The defaults are the paper's."""

    patterns: dict[str, str] | None = None  # by task. Each group captures a score, or the winner's letter
    scale: Sequence[float] = (1, 10)  # the worst score and the best
    thinking: bool = True  # the prompt opens <think>, and the verdict follows </think>
    template: str | None = None  # how SFT writes a verdict, with {score} for each group of the pattern
    prefers_letters: bool = False  # SFT names the winner, if the pattern could capture scores too
    ratings: Sequence[float] | None = None  # the ratings that the ends of the scale stand for, if they differ
    taught: Sequence[float] = ()  # the scores in its SFT targets, if it had any

    def parse(self, completion: str, responses: int) -> Sequence[float] | None:
        """Read a sample of training: a score for each response, or None if the format is broken."""
        return self.after_thinking(completion if self.thinking else f"</think>{completion}", responses)

    def after_thinking(self, text: str, responses: int) -> Sequence[float] | None:
        if not self.patterns:
            return parse_scores(text, responses)
        _, closed, conclusion = text.rpartition("</think>")
        spans = self.spans(conclusion, responses)
        if not closed or _is_part_of_more(conclusion, spans):
            return None
        words = [conclusion[start:end] for start, end in spans]
        low, high = self.scale
        if len(words) == 1 and responses == 2:
            places = parse_ranking(words[0], 2)
            return places and [(low + high) / 2 if places == (0, 0) else low if place else high for place in places]
        if len(words) == 1 and responses > 2:
            scores = [high if letter == words[0].upper() else low for letter in LETTERS[:responses]]
            return scores if high in scores else None
        scores = [score for score in map(as_number, words) if score is not None and low <= score <= high]
        return scores if len(scores) == len(words) == responses else None

    def spans(self, conclusion: str, responses: int) -> list[Span]:
        """Find the words of the verdict: the last match's if that is a whole one, and otherwise all matches'."""
        pattern = self._pattern(responses)
        try:
            matches = list(map(_captured, regex.finditer(pattern, conclusion, regex.DOTALL, timeout=5)))
        except TimeoutError:
            raise UserError(f"the `pattern` {pattern} takes too long on a reply: avoid nested repeats") from None
        last = matches[-1] if matches else []
        is_winner = len(last) == 1 and conclusion[slice(*last[0])][:1].isalpha()
        return last if is_winner or len(last) == responses else [span for match in matches for span in match]

    def write(self, scores: Sequence[float]) -> list[str]:
        """Write these scores so that they parse: as a piece of text for each, or as one for all."""
        winner = winner_of(scores)
        letters = [[winner]] if winner else [[TIE], ["tie"]]
        numbers = [[format(score, spec) for score in scores] for spec in ("g", ".1f", ".2f")]
        for words in letters if self.names_winner(len(scores)) else numbers:
            if pieces := self._filled(words, len(scores)):
                return pieces
        raise UnusableRow(
            f"SFT can't write the scores {list(scores)} to match the pattern {self._pattern(len(scores))}. Its groups "
            'must capture any score on the `scale`. Unless it is plain text round them, give a `template`: "{score}/10"'
        )

    def names_winner(self, responses: int) -> bool:
        """Whether the verdict is the winner's letter: the pattern can capture one, and no number unless it's asked."""
        groups = GROUP.findall(self._pattern(responses))
        takes_letter = any(regex.fullmatch(group, "A") for group in groups)
        takes_number = any(regex.fullmatch(group, f"{self.scale[0]:g}") for group in groups)
        return responses > 1 and takes_letter and (self.prefers_letters or not takes_number)

    def levels(self, responses: int) -> list[float]:
        """Choose few scores, far apart, from the worst up: 1, 5 and 9 for a triplet. The worst fills any shortage."""
        low, high = self.scale
        count = max(responses, 3)
        even_span = (high - low) // 2 * 2  # so that the middle level is whole, and 10 is left out
        step = max(even_span // (count - 1), 1)
        levels = [low + level * step for level in range(count) if low + level * step <= high]
        if self.names_winner(responses):
            levels = [high]
        elif len(levels) < responses and self._filled([f"{low + 0.1:g}"] * responses, responses):
            levels = [round(low + level * (high - low) / (count - 1), 2) for level in range(count)]
        return [low] * (responses - len(levels)) + levels

    def score_for(self, rating: float) -> float:
        return rescaled(rating, self.ratings or self.scale, self.scale)

    def rating_for(self, score: float) -> float:
        return rescaled(score, self.scale, self.ratings or self.scale)

    def fitted_to(self, ratings: Sequence[float], are_scores: bool = False) -> "VerdictFormat":
        """Stretch the scale over these ratings, unless they lie on it, and `are_scores` or seem to be."""
        lowest, highest = min(ratings), max(ratings)
        low, high = self.ratings or self.scale
        fills_scale = highest == high or highest - lowest >= (high - low) / 2  # 1 to 5 isn't meant as part of 1 to 10
        is_on_scale = low <= lowest and highest <= high and (fills_scale or are_scores)
        return self if is_on_scale or lowest == highest else replace(self, ratings=[lowest, highest])

    def reworded(self, messages: dict[str, str]) -> dict[str, str]:
        """Make any of our own system messages among these ask for this format."""
        return {task: self._message(task) if text == SYSTEM_MESSAGES[task] else text for task, text in messages.items()}

    def _message(self, task: str) -> str:
        criteria, _, request = SYSTEM_MESSAGES[task].partition(THINK_FIRST)
        if self.patterns:
            responses = 1 + list(SYSTEM_MESSAGES).index(task)
            low, high = self.scale
            request = f"Then give one score per answer in the order shown, from {low:g} for the worst to {high:g}"
            if self.names_winner(responses):
                request = "Then name the best answer by a letter: A for the first, B for the second, and so on"
            try:
                request += f". An example: {' '.join(self.write(self.levels(responses)[-responses:]))}"
            except UnusableRow:
                request += f", to match the regular expression {self.patterns[task]}"
        return criteria + (THINK_FIRST + request if self.thinking else request.replace("Then", "At once,", 1))

    def _pattern(self, responses: int) -> str:
        return self.patterns[task_of(responses)] if self.patterns else TAGS

    def _filled(self, words: list[str], responses: int) -> list[str]:
        """Put the words into as many copies of the template as they need. Empty if that doesn't read back."""
        template = self.template or _template_of(self._pattern(responses))
        slots = template.count("{score}")
        if not slots or len(words) % slots:
            return []
        remaining = iter(words)
        pieces = [regex.sub(r"\{score\}", lambda _: next(remaining), template) for _ in range(len(words) // slots)]
        text = "\n".join(pieces)
        is_read_back = [text[start:end] for start, end in self.spans(text, responses)] == words
        return pieces if is_read_back and self.after_thinking(f"</think>{text}", responses) else []


ANSWER_TAGS = VerdictFormat()


def rescaled(value: float, old: Sequence[float], new: Sequence[float]) -> float:
    return new[0] + (value - old[0]) * (new[1] - new[0]) / (old[1] - old[0])


def _is_part_of_more(text: str, spans: list[Span]) -> bool:
    """Whether a captured word is only part of what was written. A mark between two captured words separates them."""
    starts = {start for start, _ in spans}
    ends = {end for _, end in spans}
    return (
        any(CUT_WORD.match(text, edge) for edge in starts | ends)
        or any(GOES_ON.match(text, end) for end in ends if end + 1 not in starts)
        or any(BEGAN_EARLIER.match(text, start) for start in starts if start - 1 not in ends)
    )


def _captured(match: regex.Match[str]) -> list[Span]:
    """List the spans of a match's outermost groups, without the space round them."""
    spans: list[Span] = []
    for number, text in enumerate(match.groups(), 1):
        start = match.start(number)
        if text is not None and not (spans and start < spans[-1][1]):
            spans.append((start + len(text) - len(text.lstrip()), start + len(text.rstrip())))
    return spans


def _template_of(pattern: str) -> str:
    """Return the template of a pattern that is plain text round its groups. For any other it is empty."""
    text = regex.sub(r"^(\(\?[a-z]+\))?\^?|(?<!\\)\$$", "", GROUP.sub("\0", pattern))
    text = regex.sub(r"(?<=:)\\s\*|\\s\+", " ", text).replace(r"\s*", "")
    if regex.search(r"[\\.*+?|()\[]|\{\d", regex.sub(r"\\\W", "", text)):
        return ""
    return regex.sub(r"\\(\W)", r"\1", text).replace("\0", "{score}")


class Prompts(BaseModel):
    """A `prompts` file. docs/formats.md describes its keys."""

    model_config = ConfigDict(extra="forbid", str_min_length=1, allow_inf_nan=False)

    score: str | None = None
    pair: str | None = None
    rank: str | None = None
    pattern: str | dict[Literal["score", "pair", "rank"], str] | None = None
    template: Annotated[str, Field(pattern=r"\{score\}")] | None = None
    scale: tuple[float, float] | None = None
    thinking: StrictBool | None = None

    @property
    def messages(self) -> dict[str, str]:
        return self.model_dump(include=set(SYSTEM_MESSAGES), exclude_none=True)

    @property
    def patterns(self) -> dict[str, str]:
        given: Any = dict.fromkeys(SYSTEM_MESSAGES, self.pattern) if isinstance(self.pattern, str) else self.pattern
        return dict.fromkeys(SYSTEM_MESSAGES, TAGS) | (given or {})

    def verdict_format(self, judge_config: dict[str, Any]) -> VerdictFormat:
        """Take what the file doesn't set from the model's judge.json."""
        result = VerdictFormat(**judge_config.get("verdict_format", {}))
        if self.pattern or (self.scale and not result.patterns):
            shows_letter = any("A" in regex.findall(self.patterns[task], text) for task, text in self.messages.items())
            result = replace(result, patterns=self.patterns, template=None, prefers_letters=shows_letter, taught=())
        if self.scale or (self.pattern and self.messages):  # the stored messages ask for the stored scale
            result = replace(result, scale=list(self.scale or (1, 10)), ratings=None, taught=())
        return replace(result, **self.model_dump(include={"thinking", "template"}, exclude_none=True))


def read_prompts(file: str | None) -> Prompts:
    """A .json file replaces the messages that it names. Any other file is one message for all three tasks."""
    if file is None:
        return Prompts()
    try:
        text = Path(file).read_text("utf-8-sig").strip()
        content = json.loads(text) if file.lower().endswith(".json") else dict.fromkeys(SYSTEM_MESSAGES, text)
        prompts = Prompts(**content)
        has_groups = all(regex.compile(pattern).groups for pattern in prompts.patterns.values())
    except ValidationError as error:
        raise UserError(f"{file}: {describe(error)}. docs/formats.md has the keys") from None
    except regex.error as error:
        raise UserError(f"{file}: its `pattern` is not a regular expression: {error}") from None
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{file}: the system messages can't be read: {first_line(error)}") from None
    if not has_groups:
        raise UserError(f'{file}: `pattern` must capture each score in parentheses, as in "Score: (\\\\d+)"')
    if prompts.scale and prompts.scale[0] >= prompts.scale[1]:
        raise UserError(f"{file}: `scale` must be the lowest score and the highest, as in [1, 5]")
    return prompts
