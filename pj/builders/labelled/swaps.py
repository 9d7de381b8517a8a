"""Pair examples with different answers, so that each takes the other's as its r_p.

Both get the same three texts, with r_c and r_p exchanged. So any text-only rule is right for one of the two and
wrong for the other, however common each answer is.
"""

import random
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

from pj.builders.draft import Draft, kept
from pj.builders.labelled.sources import answer_key, question_key
from pj.data.answers import OPTION, normalized
from pj.evals.judgments import grouped
from pj.runtime.errors import UnusableRow

# The three responses are worded differently, at about one length, so that r_pr doesn't stand out by its shape either.
OBSERVATIONS = ("The image points to", "The picture suggests", "What I see indicates", "A closer look gives")
INFERENCES = (  # sound, and unsound
    ("which settles it", "which refutes it"),
    ("and that proves it", "and that denies it"),
    ("so I go with that", "so I exclude that"),
    ("so it must be that", "so it can't be that"),
)
# r_pr's answer if there is no third, by length. If r_pr repeated r_p's answer, r_c would be the odd one out.
FILLER_ANSWERS = ("nil", "both", "other", "unsure", "neither", "anything", "uncertain")

PREFIX_LENGTHS = (8, 6, 5, 4, 3, 2, 1)  # in words. Questions with the same prefix are assumed to have one answer type
STOP_WORDS = set("what which is are was were do does the a an this that these those it of in on s kind type".split())  # noqa: SIM905
GIVEAWAY_COUNT = 3  # a question asked this often with always the same answer gives the answer away


def write_responses(examples: list[Draft], rng: random.Random) -> tuple[list[Draft], int]:
    """Return one split's triplets, and how many have another question's answer. Unpaired examples are dropped."""
    triplets = []
    borrowed = 0
    uses: Counter[str] = Counter()
    for pool in _pools(examples):
        answers = list({example.accepted[0]: example.answer for example in pool}.values())
        for one, other in _pairs(pool, rng):
            first, second, unsound = _texts(one, other, answers, rng)
            for example, partner, responses in [(one, other, [first, second]), (other, one, [second, first])]:
                uses[example.id] += 1
                name = f"{example.id}#{uses[example.id]}" if uses[example.id] > 1 else example.id
                change = f"{example.answer} -> {partner.answer}"
                triplets.append(replace(example, id=name, responses=[*responses, unsound], changed_facts=[change]))
            borrowed += 2 * (one.question != other.question)
    used = {triplet.where for triplet in triplets}
    for example in kept(examples):
        if example.where not in used:
            example.dropped = UnusableRow("no like question in its split has another answer", example.question)
    return triplets, borrowed


def _pools(examples: list[Draft]) -> Iterator[list[Draft]]:
    """Yield groups that can swap answers: those of one question if its answers vary, else of similar questions."""
    left = []
    for pool in grouped(examples, question_key).values():
        if _has_several_answers(pool):
            yield pool
        elif len(pool) >= GIVEAWAY_COUNT or _names_its_answer(pool[0]):
            for example in pool:
                example.dropped = UnusableRow(
                    "its question gives its answer away", f"{example.question} {example.answer}"
                )
        else:
            left += pool
    for length in PREFIX_LENGTHS:
        pools = grouped(left, partial(_answer_type, length=length))
        left = []
        for answer_type, pool in pools.items():
            if answer_type and _has_several_answers(pool):
                yield pool
            else:
                left += pool


def _answer_type(example: Draft, length: int) -> Hashable:
    """Return a key for the type of answer expected, or None if the question's first `length` words don't tell."""
    letters = tuple(letter for letter, _ in OPTION.findall(example.question))
    if letters:
        return letters if example.answer in letters else None
    if example.accepted[0] in ("yes", "no"):
        return "yes or no"
    prefix = re.findall(r"\w+", question_key(example))[:length]
    return (example.accepted[0][-1].isdigit(), *prefix) if set(prefix) - STOP_WORDS else None


def _names_its_answer(example: Draft) -> bool:
    """Whether the question is like "A cat or a dog?", which another question's answer wouldn't fit."""
    is_named = re.search(rf"\b{re.escape(normalized(example.answer))}\b", normalized(example.question))
    return bool(is_named) and example.accepted[0] not in ("yes", "no") and not OPTION.search(example.question)


def _pairs(pool: list[Draft], rng: random.Random) -> Iterator[tuple[Draft, Draft]]:
    """Pair each example once. Leftovers, as when one answer is the majority, reuse the others in turn."""
    shuffled = rng.sample(pool, len(pool))
    waiting: list[Draft] = []
    for example in shuffled:
        if waiting and _differ(waiting[-1], example):
            yield waiting.pop(), example
        else:
            waiting.append(example)
    in_turn = cycle(shuffled)
    for example in waiting:
        if partner := next((other for other in islice(in_turn, len(pool)) if _differ(example, other)), None):
            yield example, partner


def _texts(one: Draft, other: Draft, answers: list[str], rng: random.Random) -> list[str]:
    """Write a sound response with each example's answer, and an unsound one with a third answer."""
    length = (len(one.answer) + len(other.answer)) / 2
    candidates = rng.sample(answers, min(len(answers), 32))
    candidates += sorted(FILLER_ANSWERS, key=lambda filler: abs(len(filler) - length))
    wrong = next((answer for answer in candidates if answer_key(answer) not in one.accepted + other.accepted), "none")
    observations = rng.sample(OBSERVATIONS, 3)
    first, second, third = rng.sample(INFERENCES, 3)
    parts = zip(observations, [one.answer, other.answer, wrong], [first[0], second[0], third[1]], strict=True)
    return [f"{seen} {answer}, {inference}. Answer: {answer}" for seen, answer, inference in parts]


def _differ(one: Draft, other: Draft) -> bool:
    return one.accepted[0] not in other.accepted and other.accepted[0] not in one.accepted


def _has_several_answers(pool: list[Draft]) -> bool:
    return len({example.accepted[0] for example in pool}) > 1
