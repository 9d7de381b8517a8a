"""A Case is one question with the responses to judge. It reaches the judge as chat messages."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pj.data.images import ImageSource
from pj.reward import LETTERS, TIE, ranking_from
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.ranks import permutation

HEADING = re.compile(r"^\[Assistant(?: \d+)?'s Answer\]", re.MULTILINE)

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

Messages = list[dict[str, Any]]  # in chat template format. Each {"type": "image"} stands for the next image


@dataclass(frozen=True)
class Case:
    id: str | int = 0
    question: str = ""
    responses: tuple[str, ...] = ()
    images: tuple[ImageSource, ...] = ()
    ranking: str | None = None  # a letter per response, best first; or TIE, for two equally good ones
    answer: str | None = None  # the true answer to the question
    caption: str | None = None  # what the images show, for the audit
    system: str | None = None  # overrides the default system message
    completion: str | None = None  # the SFT target
    messages: tuple[tuple[str, str], ...] = ()  # verl's (role, content): a finished prompt, used verbatim
    ground_truth: str | None = None  # verl's reward_model.ground_truth, which need not be a ranking
    where: str = ""  # file and row, for error messages
    source: str | None = None  # a name for the part of the data that it is from
    history: tuple[tuple[str, str], ...] = ()  # (role, text) of the turns before the question
    rubric: str | None = None  # what to score by
    reference: str | None = None  # a good answer. Unlike `answer`, the judge sees it
    rating: float | None = None  # a person's score for the only response, on any scale
    places: tuple[int, ...] = ()  # in place of a ranking, if some of three or more responses tie. 0 is best
    order_is_label: bool = False  # as with `chosen` and `rejected`, so that the judge mustn't see this order
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # its own columns, if they were asked for
    order: tuple[int, ...] = field(default=(), compare=False)  # once shuffled, responses[i] is the row's order[i]

    @property
    def size(self) -> int:
        """How many responses there are to score."""
        if not self.messages:
            return len(self.responses)
        headings = {heading for role, text in self.messages if role == "user" for heading in HEADING.findall(text)}
        return len(headings) or (2 if self.ranking == TIE else len(self.ranking or ""))

    def select(self, order: Sequence[int]) -> "Case":
        """These responses in this order, with the ranking renamed to match."""
        ranking = self.ranking
        if ranking and ranking != TIE:
            renamed = {LETTERS[old]: LETTERS[new] for new, old in enumerate(order)}
            ranking = "".join(renamed[letter] for letter in ranking if letter in renamed)
        in_row = tuple(self.order[i] if self.order else i for i in order)
        responses, places = (tuple(own[i] for i in order if own) for own in (self.responses, self.places))
        return replace(self, responses=responses, ranking=ranking, places=places, order=in_row)  # type: ignore[arg-type]

    @property
    def ranks(self) -> tuple[int, ...] | None:
        """Each response's place in the label, which tied ones share."""
        if self.ranking:
            return (0, 0) if self.ranking == TIE else tuple(map(self.ranking.index, LETTERS[: len(self.ranking)]))
        return self.places or None

    def untied(self) -> "Case":
        """With a ranking, by keeping only the first of responses that tie. Unchanged if all of them do."""
        if len(set(self.places)) < 2:
            return self
        kept = self.select(sorted(map(self.places.index, set(self.places))))
        return replace(kept, ranking=ranking_from([-place for place in kept.places]), places=())

    def with_images(self, images: Iterable[ImageSource]) -> "Case":
        return replace(self, images=tuple(images))

    def shuffled(self, *key: int | str) -> "Case":
        return self if self.messages else self.select(permutation(self.size, *key))

    def best_two(self) -> "Case":
        if self.messages or self.size <= 2 or self.ranking is None:
            return self
        return self.select([LETTERS.index(letter) for letter in self.ranking[:2]])

    def split_prompt(self) -> "Case":
        """Split a finished prompt (`messages`) at its headings into a question and responses."""
        if not self.messages:
            return self
        user = "\n".join(text for role, text in self.messages if role == "user")
        question, *responses = HEADING.split(user.replace("<image>", "", len(self.images)))
        if "[Question]" not in question or len(responses) != self.size or not responses:
            raise UnusableRow("its finished prompt lacks the [Question] heading, or one heading for each response")
        return replace(
            self,
            question=question.partition("[Question]")[2].strip("\n"),
            responses=tuple(response.strip("\n") for response in responses),
            system=next((text for role, text in self.messages if role == "system"), None),
            messages=(),
        )


@dataclass(frozen=True)
class Skipped:
    where: str
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


def require_usable(
    source: str, usable: int, skipped: Sequence[Skipped], page: str = "docs/data.md", hint: str = ""
) -> None:
    if not usable:
        reasons = "".join(f"\n  {row}" for row in skipped[:5])
        raise UserError(
            f"{source}: none of its {len(skipped)} rows is usable. {page} has the layouts{reasons}\n{hint}".rstrip()
        )


def task_of(responses: int) -> str:
    """Which of the system messages applies."""
    return {1: "score", 2: "pair"}.get(responses, "rank")


def chat_messages(case: Case, system_messages: dict[str, str], overrides: dict[str, str] | None = None) -> Messages:
    """The system message comes from the user's `overrides`, else from the case, else from `system_messages`."""
    system = (overrides or {}).get(task_of(case.size)) or case.system
    if case.messages:
        others = [message for message in case.messages if message[0] != "system"]
        return _verbatim([("system", system), *others] if system else case.messages, len(case.images))
    sections = [asked(case)]
    for heading, guide in [("Rubric", case.rubric), ("Reference Answer", case.reference)]:
        sections += [f"[{heading}]\n{guide}"] if guide and case.responses else []
    for number, response in enumerate(case.responses, 1):
        name = "Assistant" if case.size == 1 else f"Assistant {number}"
        sections.append(f"[{name}'s Answer]\n{response}")
    text = ("\n\n" if case.images else "") + "\n\n".join(sections)
    user = {"role": "user", "content": [*({"type": "image"} for _ in case.images), {"type": "text", "text": text}]}
    if not case.responses:  # a direct question, with nothing to judge
        return [user]
    return [
        {"role": "system", "content": [{"type": "text", "text": system or system_messages[task_of(case.size)]}]},
        user,
    ]


def asked(case: Case) -> str:
    earlier = "\n\n".join(f"{role.capitalize()}: {text}" for role, text in case.history)
    return (f"[Earlier Conversation]\n{earlier}\n\n" if earlier else "") + f"[Question]\n{case.question}"


def _verbatim(finished: Sequence[tuple[str, str]], images_left: int) -> Messages:
    messages = []
    for role, content in finished:
        # Any <image> beyond the number of images is literal text.
        first, *after_images = content.split("<image>", images_left if role == "user" else 0)
        images_left -= len(after_images)
        parts = [{"type": "text", "text": first}]
        for text in after_images:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        messages.append({"role": role, "content": [part for part in parts if part.get("text") != ""] or parts})
    return messages
