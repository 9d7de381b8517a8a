"""How well rules that never see the image find r_c. What they can do, a judge can learn in place of looking."""

import math
from collections.abc import Sequence

from rapidfuzz.distance import Indel

from pj.answers import final_answer
from pj.ppjd.checks import FEW_WORDS, WORD

CHANCE = 1 / 3
RULES = ("longest", "shortest", "most like the others", "least like the others")


def credit(responses: Sequence[str]) -> dict[str, float]:
    """Each rule's chance of picking the first response. Among equals it guesses."""
    words = [WORD.findall(response) for response in responses]
    lengths = [float(len(response)) for response in responses]
    likeness = [round(sum(Indel.normalized_similarity(own, other) for other in words), 9) for own in words]
    picks = [(lengths, max(lengths)), (lengths, min(lengths)), (likeness, max(likeness)), (likeness, min(likeness))]
    return {rule: (own[0] == best) / own.count(best) for rule, (own, best) in zip(RULES, picks, strict=True)}


def changes_only_its_answer(correct: str, misread: str) -> bool:
    """Then its reasoning still leads to the truth. A response that is little but its answer has none."""
    before, after = (text.rpartition(final_answer(text) or "\0")[0] for text in (correct, misread))
    return before == after and len(before.split()) > FEW_WORDS


def is_well_above_chance(share: float, rows: int) -> bool:
    """By 10 points, and by more than luck gives so few rows."""
    return share - CHANCE > max(0.1, 2.5 * math.sqrt(CHANCE * (1 - CHANCE) / rows))
