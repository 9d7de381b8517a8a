"""A completion -> its verdict, which is a score for each response -> its reward.

    The third bar is the tallest, so ...</think><answer>6</answer><answer>9</answer><answer>2</answer>

scores three responses in the order shown. A ranking is letters, best first, so these scores match "BAC".
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pj.case import Case

LETTERS = "ABCDEFGHIJ"
TIE = "C"  # the target for a pair of equally good responses, where no response is C
ANSWER = re.compile(r"<answer>\s*0*([1-9]|10)\s*</answer>")

Parser = Callable[[str, int], Sequence[float] | None]  # parse_scores, unless the config's `prompts` gives a pattern


def parse_scores(completion: str, responses: int) -> list[int] | None:
    """One score from 1 to 10 per response, or None if the format is broken. The prompt has opened the thinking."""
    if completion.count("</think>") != 1:
        return None
    conclusion = completion.partition("</think>")[2]
    scores = [int(score) for score in ANSWER.findall(conclusion)]
    tags_are_whole = len(scores) == conclusion.count("<answer>") == conclusion.count("</answer>")
    if not tags_are_whole or len(scores) != responses or "<think>" in conclusion:
        return None
    return scores


def ranking_reward(completion: str, target: str, parse_verdict: Parser = parse_scores) -> float:
    """The share of pairs that the scores put in the target's order; 0 if the format is broken or two scores tie.

    A triplet gets 1, 2/3, 1/3 or 0. This is the paper's reward, and `pair_reward` its ablation.
    """
    if not is_ranking(target):
        raise ValueError(f"{target!r} is not a ranking of two or more responses, such as 'BAC'")
    scores = parse_verdict(completion, len(target))
    if scores is None or len(set(scores)) < len(scores):
        return 0.0
    pairs = list(combinations(best_first(scores, target), 2))
    return sum(better > worse for better, worse in pairs) / len(pairs)


def pair_reward(completion: str, target: str, parse_verdict: Parser = parse_scores) -> float:
    """1 if two scores name the target's winner, else 0. The target is "A", "B", "C" for a tie, or a ranking."""
    if target not in ("A", "B", TIE, "AB", "BA"):
        raise ValueError(f"{target!r} is not a verdict on two responses: expected 'A', 'B' or 'C' for a tie")
    scores = parse_verdict(completion, 2)
    if scores is None:
        return 0.0
    first, second = scores
    if first == second:
        return float(target == TIE)
    winner = "A" if first > second else "B"
    return float(target[0] == winner)


def is_ranking(text: str) -> bool:
    return len(text) >= 2 and "".join(sorted(text)) == LETTERS[: len(text)]


def best_first(scores: Sequence[float], ranking: str) -> list[float]:
    """The scores, reordered so that the truly best response's comes first."""
    return [scores[LETTERS.index(letter)] for letter in ranking]


@dataclass(frozen=True)
class Reward:
    function: Callable[..., Any]  # (completion, target) -> a number
    target: Callable[["Case"], str]
    responses: int | None = None  # how many of a case's responses the judge is shown; None for all


REWARDS = {
    "ranking": Reward(ranking_reward, target=lambda case: case.ranking or ""),
    "pair": Reward(pair_reward, target=lambda case: (case.ranking or "")[:1], responses=2),  # the winner's letter
}
