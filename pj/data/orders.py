"""One case in several orders of its responses, so that a judge gains nothing by favouring a position."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice, permutations

from pj.case import HEADING, Case
from pj.reward import LETTERS, TIE
from pj.runtime.errors import UnusableRow

Order = tuple[int, ...]  # the responses as they are shown, each by its index in the case

AROUND_RESPONSES = re.compile(rf"(\s*{HEADING.pattern}\s*|\s*\Z)", re.MULTILINE)
MIN_ROWS_ALIKE = 4  # fewer prompts may end in the same line by chance


def rotations_first(start: Order) -> Iterator[Order]:
    """Every order once. The rotations together put each response in every position."""
    rotations = [start[i:] + start[:i] for i in range(len(start))]
    first = dict.fromkeys([*rotations, *(rotation[::-1] for rotation in rotations)])
    return chain(first, (order for order in permutations(sorted(start)) if order not in first))


def in_orders(case: Case, count: int) -> list[Case]:
    """The case as it is, and then in other orders. They repeat if it has fewer than `count`."""
    orders = cycle(rotations_first(tuple(range(case.size))))
    return [case, *(reordered(case, order) for order in islice(orders, 1, count))]


def reordered(case: Case, order: Sequence[int]) -> Case:
    """In a finished prompt the responses change places, and every other character stays."""
    moved = case.select(order)
    if not case.messages:
        return moved
    index, pieces = _around_responses(case)
    responses = [pieces[2 + 2 * i] for i in order]
    pieces[2 : 2 + 2 * case.size : 2] = responses
    messages = (*case.messages[:index], ("user", "".join(pieces)), *case.messages[index + 1 :])
    return replace(moved, messages=messages, ground_truth=_renamed_truth(case, order))


def closing_line(cases: Sequence[Case]) -> str | None:
    """A line that follows the last response in every finished prompt, and so is no part of that response."""
    finished = [_around_responses(case)[1][2 : 2 + 2 * case.size : 2] for case in cases if case.messages]
    first_endings = {responses[0].rpartition("\n")[2] for responses in finished}
    last_endings = {responses[-1].rpartition("\n")[2] if "\n" in responses[-1] else None for responses in finished}
    if len(finished) < MIN_ROWS_ALIKE or len(last_endings) > 1 or last_endings == first_endings:
        return None
    return last_endings.pop()


def _around_responses(case: Case) -> tuple[int, list[str]]:
    """Which message holds the responses, and its text as [question, heading, response, heading, response, ...]."""
    for index, (role, text) in enumerate(case.messages):
        if role != "user" or not case.size or len(HEADING.findall(text)) != case.size:
            continue
        pieces = AROUND_RESPONSES.split(text)
        earlier = [content for who, content in case.messages[:index] if who == "user"]
        if "".join([*earlier, pieces[0]]).count("<image>") < len(case.images):
            raise UnusableRow("its finished prompt has an image among or after the responses, so they can't be moved")
        return index, pieces
    raise UnusableRow("its finished prompt lacks one heading for each response, so they can't be shown in other orders")


def _renamed_truth(case: Case, order: Sequence[int]) -> str | None:
    """A config's own reward gets verl's ground truth as it is written, such as "B > A > C"."""
    if case.ground_truth is None or case.ranking == TIE:
        return case.ground_truth
    if case.ranking is None:
        raise UnusableRow(f"its ground truth {case.ground_truth!r:.60} is no ranking, so it fits no other order")
    old = "".join(LETTERS[i] for i in order)
    new = LETTERS[: len(order)]
    return case.ground_truth.translate(str.maketrans(old + old.lower(), new + new.lower()))
