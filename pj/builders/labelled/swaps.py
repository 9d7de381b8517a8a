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

from pj.builders.draft import Draft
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
    triplets: list[Draft] = []
    borrowed = 0
    for pool in _pools(examples):
        answers = list({example.accepted[0]: example.answer for example in pool}.values())
        for one, other in _pairs(pool, rng):
            third = _third_answer(one, other, rng.sample(answers, min(len(answers), 32)))
            first, second, unsound = _fill_templates([one.answer, other.answer, third], rng)
            triplets += [_triplet(one, other, [first, second, unsound]), _triplet(other, one, [second, first, unsound])]
            borrowed += 2 * (one.question != other.question)
    used = {triplet.where for triplet in triplets}
    for example in examples:
        if example.where not in used and not example.dropped:
            example.dropped = UnusableRow("no like question in its split has another answer", example.question)
    uses: Counter[str] = Counter()
    for triplet in triplets:
        uses[triplet.id] += 1
        triplet.id += f"#{uses[triplet.id]}" if uses[triplet.id] > 1 else ""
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
    """Pair each example once. Leftovers, as when one answer is the majority, reuse a partner."""
    shuffled = rng.sample(pool, len(pool))
    waiting: list[Draft] = []
    for example in shuffled:
        if waiting and _differ(waiting[-1], example):
            yield waiting.pop(), example
        else:
            waiting.append(example)
    for same_answer in grouped(waiting, lambda example: example.accepted[0]).values():
        others = [example for example in shuffled if example.accepted[0] != same_answer[0].accepted[0]]
        in_turn = cycle(others)
        for example in same_answer:
            for other in islice(in_turn, len(others)):
                if _differ(example, other):
                    yield example, other
                    break


def _third_answer(one: Draft, other: Draft, answers: list[str]) -> str:
    length = (len(one.answer) + len(other.answer)) / 2
    candidates = answers + sorted(FILLER_ANSWERS, key=lambda filler: abs(len(filler) - length))
    return next((answer for answer in candidates if answer_key(answer) not in one.accepted + other.accepted), "none")


def _fill_templates(answers: list[str], rng: random.Random) -> list[str]:
    """Write two sound responses, and an unsound one."""
    observations = rng.sample(OBSERVATIONS, 3)
    first, second, third = rng.sample(INFERENCES, 3)
    parts = zip(observations, answers, [first[0], second[0], third[1]], strict=True)
    return [f"{seen} {answer}, {inference}. Answer: {answer}" for seen, answer, inference in parts]


def _triplet(example: Draft, partner: Draft, responses: list[str]) -> Draft:
    return replace(example, responses=responses, changed_facts=[f"{example.answer} -> {partner.answer}"])


def _differ(one: Draft, other: Draft) -> bool:
    return one.accepted[0] not in other.accepted and other.accepted[0] not in one.accepted


def _has_several_answers(pool: list[Draft]) -> bool:
    return len({example.accepted[0] for example in pool}) > 1
