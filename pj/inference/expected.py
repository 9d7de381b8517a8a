"""Expected scores: the mean of the judge's distribution at each place where it wrote a score, and its confidence.

The distributions come from the likeliest tokens at each place of the one reply, so nothing more is asked of the model.
"""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pj.data.verdict_format import Span, VerdictFormat

TOP_LOGPROBS = 20  # the most that vLLM and OpenAI give
WORD = re.compile(r"[\W_]*?(-?\d+(?:\.\d+)?|-|[a-j]|t(?:ie)?)([\W_]*)", re.IGNORECASE)  # a token that may be in a score
COMPLETED = {"-": "-1", "t": "tie"}  # a first token that is no word by itself

Scores = tuple[float, ...]


class Token(NamedTuple):
    text: str
    logprob: float
    rivals: dict[str, float]  # the log-probs of other tokens at its place


def worth_keeping(tokens: Iterable[tuple[str, float, Iterable[tuple[str, float]]]], text: str) -> list[Token]:
    """Keep a reply's tokens after its thinking, and of their likeliest rivals those that could be part of a score."""
    tokens = list(tokens)
    if tokens and tokens[-1][0].strip() not in text:  # the stop token
        tokens[-1] = ("", *tokens[-1][1:])
    start = max((i for i, (own, _, _) in enumerate(tokens) if "</think>" in own), default=0)
    return [
        Token(own, logprob, {rival: value for rival, value in top if rival != own and WORD.fullmatch(rival)})
        for own, logprob, top in tokens[start:]
    ]


@dataclass(frozen=True)
class Belief:
    """A distribution over the scores for each word of the verdict: each response's score, or the winner's letter."""

    places: list[dict[Scores, float]]

    @property
    def means(self) -> list[float]:
        return [
            sum(scores[i] * chance for scores, chance in place.items())
            for place in self.places
            for i in range(len(next(iter(place))))
        ]

    def chance_of(self, verdict: Sequence[float]) -> float:
        """How likely a draw has the same best responses as `verdict`, or for one response the score nearest to it."""
        return min(1.0, self._chance_of(verdict))  # rounding can pass 1

    def _chance_of(self, verdict: Sequence[float]) -> float:
        first, *others = self.places
        if len(verdict) == 1:
            return first[min(first, key=lambda scores: abs(scores[0] - verdict[0]))]
        leaders = _leaders(verdict)
        if not others:
            return sum(chance for scores, chance in first.items() if _leaders(scores) == leaders)
        # The places count as independent, since each was seen only after the scores that were written before it.
        return sum(
            math.prod(
                place.get(top, 0) if leads else sum(chance for scores, chance in place.items() if scores < top)
                for place, leads in zip(self.places, leaders, strict=True)
            )
            for top in self.places[leaders.index(True)]
        )


def _leaders(scores: Sequence[float]) -> list[bool]:
    return [score == max(scores) for score in scores]


def belief_in(conclusion: str, tokens: Sequence[Token], responses: int, verdict_format: VerdictFormat) -> Belief | None:
    """For a verdict that parses. None if the tokens aren't those of its text."""
    spans = verdict_format.spans(conclusion, responses)
    places = []
    for number, (start, end) in enumerate(spans):

        def scores_with(word: str, number: int = number, start: int = start, end: int = end) -> Scores | None:
            """A word is a valid score if the verdict still parses with it in this place."""
            scores = verdict_format.after_thinking(f"</think>{conclusion[:start]}{word}{conclusion[end:]}", responses)
            return (tuple(scores) if len(spans) == 1 else (scores[number],)) if scores else None

        path = _tokens_at(conclusion, (start, end), tokens)
        if not path:
            return None
        chances = _chances(conclusion[start:end], path, scores_with)
        total = sum(chances.values())
        places.append({scores: chance / total for scores, chance in chances.items()})
    return Belief(places)


def _tokens_at(conclusion: str, span: Span, tokens: Sequence[Token]) -> list[Token]:
    """Find a word's tokens, cut to begin with it, and the token after them.

    Its first character is counted from the end, as a server's tokens may include the thinking, or garble other scripts.
    """
    word = conclusion[slice(*span)]
    occurrences = [(i, at) for i, token in enumerate(tokens) for at, own in enumerate(token.text) if own == word[0]]
    from_end = conclusion.count(word[0], span[0])
    if from_end > len(occurrences):
        return []
    index, at = occurrences[-from_end]
    path = [tokens[index]._replace(text=tokens[index].text[at:]), *tokens[index + 1 : index + len(word) + 1]]
    return path if "".join(token.text for token in path).startswith(word) else []


def _chances(word: str, path: list[Token], scores_with: Callable[[str], Scores | None]) -> dict[Scores, float]:
    """Follow the written word's tokens. At each, the rivals branch off to other words."""
    chances: dict[Scores, float] = defaultdict(float)
    has_whole_numbers = any(re.search(r"\d\d", text) for text in [path[0].text, *path[0].rivals])
    written = ""
    reach = 1.0  # the probability of `written`
    for token in path:
        if written == word and not any(scores_with(word + digit) for digit in "05"):
            break
        left = 1.0
        for rival, logprob in token.rivals.items():
            match = WORD.fullmatch(rival)
            if match and (not written or rival[0].isdigit()):
                is_whole = has_whole_numbers or bool(match[2])
                scores = _nearest(written + match[1], word, is_whole, scores_with)
                left -= math.exp(logprob)
                if scores:
                    chances[scores] += reach * math.exp(logprob)
        if written == word:
            reach *= max(left, math.exp(token.logprob))
            break
        shorter = scores_with(written) if written else None
        if shorter:  # such as 1, if anything but a digit follows it
            chances[shorter] += reach * max(0, left - math.exp(token.logprob))
        reach *= math.exp(token.logprob)
        written += token.text
        if not word.startswith(written):  # the token goes on past the word's end
            break
    chances[scores_with(word) or ()] += max(reach, sys.float_info.min)  # a server may give -9999 for a sampled token
    return chances


def _nearest(start: str, word: str, is_whole: bool, scores_with: Callable[[str], Scores | None]) -> Scores | None:
    """Finish a word that wasn't written. A 1 may be the start of 10: it counts as the nearer to the written word."""
    start = COMPLETED.get(start.lower(), start)
    if is_whole or start.isalpha():
        return scores_with(start)
    written = scores_with(word) or ()
    options = filter(None, (scores_with(start + ending) for ending in ("", "0", "00", word[len(start) :])))
    return min(options, key=lambda scores: math.dist(scores, written), default=None)
