"""A case is a question with the responses to judge. This is how the judge is shown it.

The prompt is the model's own chat template around `chat_messages`, and ends with <think> and a line break:

    system   SYSTEM_MESSAGES["rank"], unless the config's `prompts` or the row replaces it
    user     (the images) [Question] ... [Assistant 1's Answer] ... [Assistant 2's Answer] ...

The paper's released data holds these messages ready-made. Such a "finished prompt" keeps its exact text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

from pj.images import ImageSource
from pj.ranking import LETTERS, TIE, Order, Places, as_letters, best_first, places_lowest_first, rotations_first
from pj.runtime.errors import UnusableRow
from pj.runtime.ranks import permutation

IMAGE_MARK = "<image>"
SLOT = "\udfff"  # where a response goes in a finished prompt. Valid text never holds a lone surrogate

_CRITERIA = (
    "Check every claim about the image against the image itself. Weigh helpfulness, relevance, accuracy and detail. "
    "Position, length and polished style earn nothing. Reason first, between <think> and </think>. "
)
_SCALE = "a whole number from 1 to 10, where higher is better"
SYSTEM_MESSAGES = {
    "score": f"You judge an assistant's answer to a question. {_CRITERIA}"
    f"Then write one score between <answer> and </answer>: {_SCALE}.",
    "pair": f"You judge two assistants' answers to a question. {_CRITERIA}"
    f"Then write two scores in the order shown, each between its own <answer> and </answer>: {_SCALE}.",
    "rank": f"You judge several assistants' answers to a question. {_CRITERIA}"
    f"Then write one score per answer in the order shown, each between its own <answer> and </answer>: {_SCALE}. "
    "No two answers may get the same score.",
}

Messages = list[dict[str, Any]]  # as a chat template takes them. Each {"type": "image"} stands for the next image
Turns = tuple[tuple[str, str], ...]  # (role, text)


class EarlierVerdict(NamedTuple):
    """What a judge said of a case, if the row comes from sample.py's output."""

    text: str
    scores: Sequence[float] | None  # in the row's order
    order: Sequence[int] | None  # in which `text` refers to the responses, if that is known
    shown: dict[str, Any]  # what the row records of its judge
    votes: Any = None  # each one's `order` and `scores`, if it is the mean of several
    is_label: bool = False  # the row had no label, so it has been given this verdict as one


@dataclass(frozen=True)
class Case:
    id: str | int = 0
    question: str = ""
    responses: tuple[str, ...] = ()
    images: tuple[ImageSource, ...] = ()
    places: Places = ()  # the label: each response's true place in the ranking, from 0
    rating: float | None = None  # the label of a single response, on any scale

    # Also shown to the judge
    history: Turns = ()  # the conversation before the question
    rubric: str | None = None
    reference: str | None = None  # a good answer
    system: str | None = None  # replaces the default system message
    finished: Turns = ()  # a finished prompt, with a SLOT for each response if they can be moved

    # Never shown
    answer: str | None = None  # the true answer to the question
    caption: str | None = None  # what the images show
    completion: str | None = None  # the SFT target
    ground_truth: str | None = None  # a finished prompt's label as written, which need not be a ranking
    verdict: EarlierVerdict | None = None
    source: str | None = None  # a name for the part of the data that it is from
    split: str = ""  # the data that it is from: a file, or NAME:SPLIT
    ends_conversation: bool = False  # its one response was the last turn of the row's conversation
    where: str = ""  # file and row, for messages
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # the row's own columns
    order: Order = field(default=(), compare=False)  # responses[i] stood at order[i] in the row

    @property
    def size(self) -> int:
        """The number of responses. In a finished prompt without headings, only the label tells."""
        return len(self.responses) or len(self.places)

    @property
    def ranking(self) -> str:
        """The label as a reward gets it: letters from the best down, or TIE. Empty if there is no such label."""
        if self.places == (0, 0):
            return TIE
        return as_letters(self.places) if len(set(self.places)) == self.size else ""

    @property
    def can_move(self) -> bool:
        return not self.finished or any(SLOT in text for _, text in self.finished)

    def select(self, order: Iterable[int]) -> "Case":
        """Keep these responses, in this order, with their labels."""
        order = tuple(order)
        if order == tuple(range(self.size)):
            return replace(self, order=self.order or order)
        if not self.can_move:
            raise UnusableRow("the responses in its finished prompt can't be moved: see docs/training.md#orders")
        case = self
        if len(order) < self.size:  # a finished prompt's wording is for its own number of responses
            case = replace(self, finished=(), system=None, ground_truth=None)
        elif self.ground_truth and self.ranking != TIE:
            old = "".join(LETTERS[i] for i in order)
            new = LETTERS[: self.size]
            renaming = str.maketrans(old + old.lower(), new + new.lower())
            case = replace(self, ground_truth=self.ground_truth.translate(renaming))
        return replace(
            case,
            responses=tuple(self.responses[i] for i in order),
            places=places_lowest_first([self.places[i] for i in order if self.places]),
            order=tuple(self.order[i] if self.order else i for i in order),
        )

    def shuffled(self, *key: int | str) -> "Case":
        """Put the responses in a random order, seeded by `key`, if they can be moved."""
        return self.select(permutation(self.size, *key)) if self.can_move else self

    def in_orders(self, count: int) -> list["Case"]:
        """List the case as it is, and then in other orders. They repeat if it has fewer than `count`."""
        orders = cycle(rotations_first(tuple(range(self.size))))
        return [self, *map(self.select, islice(orders, 1, count))]

    def best(self, count: int | None) -> "Case":
        """Keep at most `count` of the best responses."""
        return self.select(best_first(self.places)[:count]) if count and count < len(self.places) else self

    def without_ties(self) -> "Case":
        """Keep only the first of responses that tie, unless all of them do."""
        firsts = sorted(map(self.places.index, set(self.places)))
        return self.select(firsts) if 1 < len(firsts) < self.size else self

    def with_images(self, images: Iterable[ImageSource]) -> "Case":
        return replace(self, images=tuple(images))


def task_of(responses: int) -> str:
    """Name the system message for this many responses."""
    return {1: "score", 2: "pair"}.get(responses, "rank")


def chat_messages(case: Case, system_messages: dict[str, str], overrides: dict[str, str] | None = None) -> Messages:
    """Build the prompt. Its system message is from `overrides`, else from the case, else from `system_messages`."""
    task = task_of(case.size)
    system = (overrides or {}).get(task) or case.system
    if case.finished:
        return _finished_prompt(case, system)

    sections = [question_with_history(case)]
    if case.rubric and case.responses:
        sections.append(f"[Rubric]\n{case.rubric}")
    if case.reference and case.responses:
        sections.append(f"[Reference Answer]\n{case.reference}")
    for number, response in enumerate(case.responses, 1):
        name = "Assistant" if case.size == 1 else f"Assistant {number}"
        sections.append(f"[{name}'s Answer]\n{response}")
    text = ("\n\n" if case.images else "") + "\n\n".join(sections)
    if not case.responses:  # a direct question, with nothing to judge
        return [message("user", text, len(case.images))]
    return [message("system", system or system_messages[task]), message("user", text, len(case.images))]


def message(role: str, text: str, images: int = 0) -> dict[str, Any]:
    return {"role": role, "content": [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]}


def question_with_history(case: Case) -> str:
    earlier = "\n\n".join(f"{role.capitalize()}: {text}" for role, text in case.history)
    return (f"[Earlier Conversation]\n{earlier}\n\n" if earlier else "") + f"[Question]\n{case.question}"


def system_in_user(messages: Messages) -> Messages:
    """Move the system message to the start of the user's turn, for a model that takes none."""
    first, *others = messages
    if first["role"] != "system" or not others:
        return messages
    opening = {"type": "text", "text": first["content"][0]["text"] + "\n\n"}
    return [others[0] | {"content": [opening, *others[0]["content"]]}, *others[1:]]


def _finished_prompt(case: Case, system: str | None) -> Messages:
    """Put each response in its slot, and each image at a mark in the user's text. Any further marks are text."""
    messages = [message("system", system)] if system else []
    responses = iter(case.responses)
    images_left = len(case.images)
    for role, text in case.finished:
        pieces = re.sub(SLOT, lambda slot: next(responses), text).split(IMAGE_MARK, images_left * (role == "user"))
        images_left -= len(pieces) - 1
        parts = [part for i, piece in enumerate(pieces) for part in message(role, piece, min(i, 1))["content"]]
        not_empty = [part for part in parts if part.get("text") != ""]
        messages.append({"role": role, "content": not_empty or parts})  # a template needs one part at least
    return messages
