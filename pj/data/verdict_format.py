"""How a judge writes its verdict. SFT, the rewards, a run's metrics, the export and the Judge all follow it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from pj.case import task_of
from pj.data.layouts import as_number
from pj.reward import LETTERS, TIE, parse_scores
from pj.runtime.errors import UnusableRow

TAGS = r"<answer>([^<]*)</answer>"
MAYBE_SPACE = "\0"
NO_SPACE = re.compile(r"(?<=[\[({>])\0|\0(?=[\])}<:,.]|$)|^\0")  # inside brackets, or before punctuation

Span = tuple[int, int]


@dataclass(frozen=True)
class VerdictFormat:
    """The defaults are the paper's."""

    patterns: dict[str, str] | None = None  # by task. Each group captures a score, or the winner's letter
    scale: Sequence[float] = (1, 10)  # the worst score and the best
    thinking: bool = True  # the prompt opens <think>, and the verdict follows </think>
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
        words = [conclusion[start:end] for start, end in self.spans(conclusion, responses)]
        if not closed or not words:
            return None
        if len(words) == 1 and responses > 1:
            return self._from_winner(words[0].upper(), responses)
        low, high = self.scale
        scores = [score for score in map(as_number, words) if score is not None and low <= score <= high]
        return scores if len(scores) == len(words) == responses else None

    def spans(self, conclusion: str, responses: int) -> list[Span]:
        """Find the words of the verdict: the last match's if that is a whole one, and otherwise all matches'."""
        matches = [_captured(match) for match in re.finditer(self._pattern(responses), conclusion, re.DOTALL)]
        last = matches[-1] if matches else []
        is_winner = len(last) == 1 and conclusion[slice(*last[0])].isalpha()
        return last if is_winner or len(last) == responses else [span for match in matches for span in match]

    def write(self, scores: Sequence[float]) -> list[str]:
        """Write these scores so that they parse: as a piece of text for each, or as one for all."""
        best = [letter for letter, score in zip(LETTERS, scores, strict=False) if score == max(scores)]
        winners = [best] if len(best) == 1 else [[TIE], ["tie"]]
        numbers = [[format(score, spec) for score in scores] for spec in ("g", ".1f", ".2f")]
        for words in winners if self.names_winner(len(scores)) else numbers:
            pieces = self._spelled(words, len(scores))
            if pieces:
                return pieces
        raise UnusableRow(
            f"SFT can't write the scores {list(scores)} to match the pattern {self._pattern(len(scores))}. "
            "Its groups must capture any score on the `scale`, or a winner's letter such as A"
        )

    def names_winner(self, responses: int) -> bool:
        if responses < 2 or not self._spelled(["A"], responses):
            return False
        return self.prefers_letters or not self._spelled([f"{self.scale[0]:g}"] * responses, responses)

    def levels(self, responses: int) -> list[float]:
        """Choose few scores, far apart, from the worst up: 1, 5 and 9 for a triplet. The worst fills any shortage."""
        low, high = self.scale
        count = max(responses, 3)
        even_span = (high - low) // 2 * 2  # so that the middle level is whole, and 10 is left out
        step = max(even_span // (count - 1), 1)
        levels = [low + level * step for level in range(count) if low + level * step <= high]
        if self.names_winner(responses):
            levels = [high]
        elif len(levels) < responses and self._spelled([f"{low + 0.1:g}"] * responses, responses):
            levels = [round(low + level * (high - low) / (count - 1), 2) for level in range(count)]
        return [low] * (responses - len(levels)) + levels

    def score_for(self, rating: float) -> float:
        return _rescaled(rating, self.ratings or self.scale, self.scale)

    def rating_for(self, score: float) -> float:
        return _rescaled(score, self.scale, self.ratings or self.scale)

    def _pattern(self, responses: int) -> str:
        return self.patterns[task_of(responses)] if self.patterns else TAGS

    def _from_winner(self, word: str, responses: int) -> list[float] | None:
        worst, best = self.scale
        if responses == 2 and word in (TIE, "TIE"):
            return [(worst + best) / 2] * 2
        letters = list(LETTERS[:responses])
        return [best if letter == word else worst for letter in letters] if word in letters else None

    def _spelled(self, words: list[str], responses: int) -> list[str] | None:
        """Put the words into as many matches of the pattern as they need. None if that doesn't read back."""
        tree = _parser.parse(self._pattern(responses))
        left = words.copy()
        pieces = [NO_SPACE.sub("", _example(tree, left)).replace(MAYBE_SPACE, " ") for _ in words if left]
        text = "\n".join(pieces)
        is_read_back = [text[start:end] for start, end in self.spans(text, responses)] == words
        return pieces if is_read_back and self.after_thinking(f"</think>{text}", responses) else None


ANSWER_TAGS = VerdictFormat()


def _captured(match: re.Match[str]) -> list[Span]:
    """List the spans of a match's groups, without the space around them."""
    groups = [(match.start(i), text) for i, text in enumerate(match.groups(), 1) if text is not None]
    return [(start + len(text) - len(text.lstrip()), start + len(text.rstrip())) for start, text in groups]


def _example(tree: Any, words: list[str]) -> str:
    """Write a short text that a parsed regular expression matches. Each of its groups takes one of `words`."""
    text = ""
    for operation, argument in tree:
        kind = operation.name
        if kind == "LITERAL":
            text += chr(argument)
        elif kind == "RANGE":
            text += chr(argument[0])
        elif kind == "CATEGORY" and argument.name in ("CATEGORY_DIGIT", "CATEGORY_WORD"):
            text += "1"
        elif kind in ("ANY", "CATEGORY", "NOT_LITERAL", "NEGATE"):
            text += " "
        elif kind == "IN":
            text += _example(argument[:1], words)
        elif kind == "BRANCH":
            text += _example(argument[1][0], words)
        elif kind == "SUBPATTERN" and argument[0]:
            text += words.pop(0) if words else ""
        elif kind in ("SUBPATTERN", "ASSERT"):
            text += _example(argument[-1], words)
        elif kind.endswith("_REPEAT"):
            fewest, _, part = argument
            before = len(words)
            once = _example(part, words)
            if fewest or len(words) < before:
                text += once * max(fewest, 1)
            elif once == " ":
                text += MAYBE_SPACE
    return text


def _rescaled(value: float, old: Sequence[float], new: Sequence[float]) -> float:
    return new[0] + (value - old[0]) * (new[1] - new[0]) / (old[1] - old[0])
