"""A completion -> its verdict, which is a score for each response -> its reward.

    The third bar is the tallest, so ...</think><answer>6</answer><answer>9</answer><answer>2</answer>

scores three responses in the order shown. A ranking is letters, best first, so these scores match "BAC".
"""

import re
from collections.abc import Callable, Sequence
from itertools import combinations

from pj.ranking import LETTERS, parse_ranking, places_of

ANSWER = re.compile(r"<answer>\s*0*([1-9]|10)\s*</answer>")

Parser = Callable[[str, int], Sequence[float] | None]  # parse_scores, unless the config's `prompts` gives a pattern


def parse_scores(completion: str, responses: int) -> list[int] | None:
    """Read one score from 1 to 10 per response, or None if the format is broken. The prompt has opened the thinking."""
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
    if len(target) < 2 or sorted(target) != list(LETTERS[: len(target)]):
        raise ValueError(f"{target!r} is not a ranking of two or more responses, such as 'BAC'")
    scores = parse_verdict(completion, len(target))
    if scores is None or len(set(scores)) < len(scores):
        return 0.0
    best_first = [scores[LETTERS.index(letter)] for letter in target]
    pairs = list(combinations(best_first, 2))
    return sum(better > worse for better, worse in pairs) / len(pairs)


def pair_reward(completion: str, target: str, parse_verdict: Parser = parse_scores) -> float:
    """1 if two scores name the target's winner, else 0. The target is "A", "B", "C" for a tie, or a ranking."""
    places = parse_ranking(target, 2)
    if places is None:
        raise ValueError(f"{target!r} is not a verdict on two responses: expected 'A', 'B' or 'C' for a tie")
    scores = parse_verdict(completion, 2)
    return float(scores is not None and places_of(scores) == places)


def rating_reward(score: float, true_score: float, scale: Sequence[float]) -> float:
    """1 for the true score of a single response, falling linearly to 0 for one that is the whole scale away."""
    low, high = scale
    return max(0.0, 1 - abs(score - true_score) / (high - low))
