"""Split a finished prompt into its responses and the exact text round them, so that the responses can be moved."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pj.case import IMAGE_MARK, SLOT, Case
from pj.data.cells import as_number
from pj.data.conversations import Turn
from pj.ranking import parse_ranking
from pj.runtime.errors import UnusableRow, UserError

HEADING = re.compile(r"(\s*^\[Assistant(?: \d+)?'s Answer\]\s*|\s*\Z)", re.MULTILINE)
MIN_ROWS_ALIKE = 4  # fewer prompts may be alike by chance
MAX_EXCESS = 0.15  # of one position's share of the best responses, over an equal share


def with_finished_prompt(case: Case, turns: list[Turn], ground_truth: object) -> Case:
    """A prompt that can't be split is kept whole, and is only ever shown as it is."""
    if not turns or any(turn.role not in ("system", "user", "assistant") for turn in turns):
        raise UnusableRow("`prompt` must be a list of messages from the system, the user or the assistant")
    system = turns.pop(0).text if turns[0].role == "system" and turns[1:] else None
    user = "\n".join(turn.text for turn in turns if turn.role == "user")
    if user.count(IMAGE_MARK) < len(case.images):
        raise UnusableRow(f"it has {len(case.images)} images, but its prompt has fewer {IMAGE_MARK} marks")

    finished = tuple((turn.role, turn.text) for turn in turns)
    role, last = finished[-1]
    pieces = HEADING.split(last)  # the question, and then headings and responses in turn
    headings = [piece.strip() for piece in pieces[1::2] if piece.strip()]
    size = len(set(headings))
    responses = pieces[2 : 2 + 2 * size : 2]
    truth = None if ground_truth is None else str(ground_truth)
    places = parse_ranking(truth or "", size or max(2, len(str(truth).strip()))) or ()

    marks_before = user.count(IMAGE_MARK) - "".join(pieces[1:]).count(IMAGE_MARK)
    is_label_movable = places or truth is None or size == 1
    if role == "user" and 0 < size == len(headings) and marks_before >= len(case.images) and is_label_movable:
        pieces[2 : 2 + 2 * size : 2] = [SLOT] * size
        finished = (*finished[:-1], (role, "".join(pieces)))
    question = pieces[0].replace(IMAGE_MARK, "", len(case.images)).split("[Question]", 1)[-1].strip("\n")
    return replace(
        case,
        question=question,
        responses=tuple(responses),
        places=places,
        rating=as_number(truth) if size == 1 else None,
        system=system,
        finished=finished,
        ground_truth=truth,
    )


def pinned_by_closing_line(cases: Sequence[Case]) -> list[Case]:
    """Keep the responses in place if many last responses, and no others, hold one line: that is the prompt's own."""
    split = [case for case in cases if case.finished and case.can_move and case.size > 1]
    earlier = {line for case in split for response in case.responses[:-1] for line in response.split("\n")}
    counts = Counter(line for case in split for line in set(case.responses[-1].split("\n")[1:]) - earlier)
    has_closing_line = any(line.strip() and n >= max(MIN_ROWS_ALIKE, len(split) / 4) for line, n in counts.items())
    return [_joined(case) if case.finished and has_closing_line else case for case in cases]


def is_lopsided(cases: Sequence[Case]) -> bool:
    """Whether the best response stands in one position far more often than chance, so that a position would pay."""
    winners = Counter((case.size, case.places.index(0)) for case in cases if any(case.places))
    for (size, _), count in winners.items():
        total = sum(n for (other, _), n in winners.items() if other == size)
        standard_error = math.sqrt((size - 1) / total) / size
        if count == total >= MIN_ROWS_ALIKE or count / total - 1 / size > max(MAX_EXCESS, 3 * standard_error):
            return True
    return False


def require_fair_positions(cases: Sequence[Case]) -> None:
    """Refuse lopsided labels in the finished prompts whose responses can't be shuffled."""
    fixed = [case for case in cases if not case.can_move]
    if is_lopsided(fixed):
        raise UserError(
            f"{fixed[0].split or 'the cases'}: the best response mostly stands in the same position, so a judge that "
            "goes by position would seem right, and these finished prompts can't be shuffled. Mix the positions, or "
            "give the `question` and `responses` as columns. docs/training.md#orders says which can be shuffled"
        )


def _joined(case: Case) -> Case:
    role, text = case.finished[-1]
    responses = iter(case.responses)
    return replace(case, finished=(*case.finished[:-1], (role, re.sub(SLOT, lambda slot: next(responses), text))))
