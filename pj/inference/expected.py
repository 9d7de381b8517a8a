"""Expected scores: the mean of the judge's distribution at each place where it wrote a score, and its confidence.

The distributions come from the likeliest tokens at each place of the one reply, so nothing more is asked of the model.
Say that it wrote 10 as the tokens "1" and "0", with "1" at 0.8 beside "9" at 0.2, and then "0" at 0.75. That gives
10 a chance of 0.6, 9 one of 0.2, and 1 the rest. Had it written "9", nothing would show what follows a "1": `_finished`
then has to choose between 1 and 10.
"""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pj.data.verdict_format import Span, VerdictFormat
from pj.runtime.errors import UserError

TOP_LOGPROBS = 20  # the most that vLLM and OpenAI give
WORD = re.compile(r"[\W_]*?(-?\d+(?:\.\d+)?|-|[a-j]|t(?:ie)?)([\W_]*)", re.IGNORECASE)  # a token that may be in a score
COMPLETED = {"-": "-1", "t": "tie"}  # a first token that is no word by itself

Scores = tuple[float, ...]
Reader = Callable[[str], Scores | None]


class Token(NamedTuple):
    text: str
    logprob: float
    alternatives: dict[str, float]  # the log-probs of other tokens at its place


def worth_keeping(tokens: Iterable[tuple[str, float, Iterable[tuple[str, float]]]], text: str) -> list[Token]:
    """Keep a reply's tokens after its thinking, with those of their alternatives that could be part of a score."""
    tokens = list(tokens)
    if tokens and tokens[-1][0].strip() not in text:  # the stop token
        tokens[-1] = ("", *tokens[-1][1:])
    start = max((i for i, (token, _, _) in enumerate(tokens) if "</think>" in token), default=0)
    return [
        Token(token, logprob, {other: value for other, value in top if other != token and WORD.fullmatch(other)})
        for token, logprob, top in tokens[start:]
    ]


@dataclass(frozen=True)
class Distributions:
    """A distribution over the scores for each word of the verdict: each response's score, or the winner's letter."""

    places: list[dict[Scores, float]]

    @property
    def means(self) -> list[float]:
        """A judge that names winners may also say "tie". If that is likeliest it stands, since no mean could say so."""
        likeliest = max(self.places[0], key=self.places[0].__getitem__)
        if len(likeliest) > 1 and all(_leaders(likeliest)):
            return list(likeliest)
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


def distributions_in(
    conclusion: str, tokens: Sequence[Token], responses: int, verdict_format: VerdictFormat
) -> Distributions:
    """Read the distributions behind a verdict that parses."""

    def scores_with(span: Span, word: str) -> Scores | None:
        """What a word would mean in this place. None if it isn't valid there."""
        start, end = span
        text = conclusion[:start] + word + conclusion[end:]
        scores = verdict_format.after_thinking(f"</think>{text}", responses)
        spans = verdict_format.spans(text, responses)
        if not scores or (start, start + len(word)) not in spans:
            return None
        return tuple(scores) if len(spans) == 1 else (scores[spans.index((start, start + len(word)))],)

    places = []
    for span in verdict_format.spans(conclusion, responses):
        path = _tokens_at(conclusion, span, tokens)
        chances = _chances(conclusion[slice(*span)], path, partial(scores_with, span), verdict_format.taught)
        valid = {scores: chance for scores, chance in chances.items() if scores}
        places.append({scores: chance / sum(valid.values()) for scores, chance in valid.items()})
    return Distributions(places)


def _tokens_at(conclusion: str, span: Span, tokens: Sequence[Token]) -> list[Token]:
    """Find a word's tokens, cut to begin with it, and the token after them.

    Its first character is counted from the end, as a server's tokens may include the thinking, or garble other scripts.
    """
    word = conclusion[slice(*span)]
    occurrences = [(i, at) for i, token in enumerate(tokens) for at, char in enumerate(token.text) if char == word[0]]
    from_end = conclusion.count(word[0], span[0])
    if from_end <= len(occurrences):
        index, at = occurrences[-from_end]
        path = [tokens[index]._replace(text=tokens[index].text[at:]), *tokens[index + 1 : index + len(word) + 1]]
        if "".join(token.text for token in path).startswith(word):
            return path
    raise UserError(f"the server's log-probs don't fit its reply {conclusion!r:.200}: leave out --expected")


def _chances(word: str, path: list[Token], scores_with: Reader, taught: Sequence[float]) -> dict[Scores | None, float]:
    """Follow the written word's tokens. At each, the judge could also have begun another word, or ended this one."""
    chances: dict[Scores | None, float] = defaultdict(float)
    has_whole_numbers = any(re.search(r"\d\d", text) for text in [path[0].text, *path[0].alternatives])
    can_grow = any(scores_with(word + digit) for digit in "05")
    written = ""
    reach = 1.0  # the probability of `written`
    for token in path:
        goes_on = math.exp(token.logprob) if written != word else 0
        ends = 1 - goes_on
        for other, logprob in token.alternatives.items():
            if (match := WORD.fullmatch(other)) and (not written or other[0].isdigit()):
                start = COMPLETED.get(match[1].lower(), written + match[1])
                is_whole = has_whole_numbers or match[2] or start.isalpha()
                scores = scores_with(start) if is_whole else _finished(start, word, scores_with, taught)
                chances[scores] += reach * math.exp(logprob)
                ends -= math.exp(logprob)
        chances[scores_with(written)] += reach * max(0, ends)
        reach *= goes_on
        written += token.text
        if not word.startswith(written) or (written == word and not can_grow):
            break
    chances[scores_with(word)] += max(reach, sys.float_info.min)  # a server may give -9999 for a sampled token
    return chances


def _finished(start: str, word: str, scores_with: Reader, taught: Sequence[float]) -> Scores | None:
    """Guess the number that these digits begin: one that SFT taught, or else the nearest to the written word."""
    written = scores_with(word) or ()
    options = filter(None, (scores_with(start + ending) for ending in ("", "0", "00", word[len(start) :])))
    return min(options, key=lambda scores: (scores[0] not in taught, math.dist(scores, written)), default=None)
