"""A verdict's text -> its reward.

    The third bar is the tallest, so ...</think><answer>6</answer><answer>9</answer><answer>2</answer>

scores three responses in the order shown. A ranking is letters, best first, so these scores match "BAC".
"""

import re
from collections.abc import Sequence
from itertools import combinations

LETTERS = "ABCDEFGHIJ"
TIE = "C"  # the target for two equally good responses
ANSWER = re.compile(r"<answer>\s*0*([1-9]|10)\s*</answer>")


def parse_scores(completion: str, responses: int) -> list[int] | None:
    """One score from 1 to 10 per response, or None if the format is broken. The prompt has opened the thinking."""
    if completion.count("</think>") != 1:
        return None
    verdict = completion.partition("</think>")[2]
    scores = [int(score) for score in ANSWER.findall(verdict)]
    tags_are_whole = len(scores) == verdict.count("<answer>") == verdict.count("</answer>")
    return scores if tags_are_whole and len(scores) == responses and "<think>" not in verdict else None


def ranking_reward(completion: str, target: str) -> float:
    """The share of pairs that the scores put in the target's order; 0 if the format is broken or two scores tie.

    A triplet gets 1, 2/3, 1/3 or 0. This is the paper's reward, and `pair_reward` its ablation.
    """
    if not is_ranking(target):
        raise ValueError(f"{target!r} is not a ranking of two or more responses, such as 'BAC'")
    scores = parse_scores(completion, len(target))
    if scores is None or len(set(scores)) < len(scores):
        return 0.0
    pairs = list(combinations(best_first(scores, target), 2))
    return sum(better > worse for better, worse in pairs) / len(pairs)


def pair_reward(completion: str, target: str) -> float:
    """1 if two scores name the target's winner, else 0. The target is "A", "B", "C" for a tie, or a ranking."""
    if target not in ("A", "B", TIE, "AB", "BA"):
        raise ValueError(f"{target!r} is not a verdict on two responses: expected 'A', 'B' or 'C' for a tie")
    scores = parse_scores(completion, 2)
    if scores is None:
        return 0.0
    first, second = scores
    return float(target[0] == ("A" if first > second else "B" if second > first else TIE))


def is_ranking(text: str) -> bool:
    return len(text) >= 2 and "".join(sorted(text)) == LETTERS[: len(text)]


def best_first(scores: Sequence[float], ranking: str) -> list[float]:
    """The scores, reordered so that the truly best response's comes first."""
    return [scores[LETTERS.index(letter)] for letter in ranking]


# The rest is for validation and evaluation.


def best_wins(scores: Sequence[int] | None, ranking: str | None) -> bool:
    """Whether the best response scored above the second best, or equal scores met a TIE. Unparsed counts as wrong."""
    if scores is None or ranking is None or len(scores) < 2:
        return False
    if ranking == TIE:
        return scores[0] == scores[1]
    best, second, *_ = best_first(scores, ranking)
    return best > second


def places(scores: Sequence[float]) -> tuple[int, ...]:
    """Each response's rank from 0, which equal scores share."""
    return tuple(sum(other > score for other in scores) for score in scores)


def ranking_from(scores: Sequence[float]) -> str:
    """Letters by falling score. Equal scores keep the order shown."""
    return "".join(LETTERS[i] for i in sorted(range(len(scores)), key=lambda i: -scores[i]))
