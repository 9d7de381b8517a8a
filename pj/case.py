"""A case is a question with the responses to judge. This is how the judge is shown it, and what it writes back.

The prompt is the model's own chat template around `chat_messages`, and ends with <think> and a line break:

    system   SYSTEM_MESSAGES["rank"], unless the config's `prompts` or the row replaces it
    user     (the images) [Question] ... [Assistant 1's Answer] ... [Assistant 2's Answer] ...

The paper's released data holds these messages ready-made. Such a "finished prompt" keeps its text and its order.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pj.reward import LETTERS, TIE
from pj.runtime.ranks import permutation

if TYPE_CHECKING:
    from pj.data.images import ImageSource
    from pj.data.verdict_rows import EarlierVerdict
    from pj.models.prompt import Prompt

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

Messages = list[dict[str, Any]]  # as a chat template takes them. Each {"type": "image"} stands for the next image


@dataclass(frozen=True)
class Case:
    id: str | int = 0
    question: str = ""
    responses: tuple[str, ...] = ()
    images: tuple[ImageSource, ...] = ()
    ranking: str | None = None  # a letter per response, best first; or TIE, for two equally good ones

    # The paper's algorithm needs none of the rest, except `messages` for its released data.
    answer: str | None = None  # the true answer to the question, which the judge is never shown
    caption: str | None = None  # what the images show, for evaluation
    system: str | None = None  # replaces the default system message
    completion: str | None = None  # the SFT target
    messages: tuple[tuple[str, str], ...] = ()  # a finished prompt: (role, text), in place of question and responses
    ground_truth: str | None = None  # a finished prompt's label as written, which need not be a ranking
    where: str = ""  # file and row, for error messages
    source: str | None = None  # a name for the part of the data that it is from
    history: tuple[tuple[str, str], ...] = ()  # (role, text) of the turns before the question
    rubric: str | None = None  # what to score by
    reference: str | None = None  # a good answer, which the judge is shown
    rating: float | None = None  # a person's score for the only response, on any scale
    places: tuple[int, ...] = ()  # in place of a ranking, if some of three or more responses tie. 0 is best
    order_is_label: bool = False  # the row lists the best first, so it must be shuffled
    verdict: EarlierVerdict | None = None  # if the row is from a file of verdicts
    row: dict[str, Any] = field(default_factory=dict, compare=False)  # the row's own columns, if they were asked for
    order: tuple[int, ...] = field(default=(), compare=False)  # responses[i] stood at order[i] in the row

    @property
    def size(self) -> int:
        """How many responses there are to score. In a finished prompt, count the headings, or else go by the label."""
        if not self.messages:
            return len(self.responses)
        headings = {heading for role, text in self.messages if role == "user" for heading in HEADING.findall(text)}
        return len(headings) or (2 if self.ranking == TIE else len(self.ranking or ""))

    @property
    def ranks(self) -> tuple[int, ...] | None:
        """Each response's true place from 0, which tied ones share."""
        if self.ranking == TIE:
            return (0, 0)
        if self.ranking:
            return tuple(self.ranking.index(letter) for letter in LETTERS[: len(self.ranking)])
        return self.places or None

    def shuffled(self, *key: int | str) -> Case:
        """Put the responses in a random order, seeded by `key`. A finished prompt keeps its order."""
        return self if self.messages else self.select(permutation(self.size, *key))

    def select(self, order: Sequence[int]) -> Case:
        """Keep these responses, in this order, and rename the ranking to match: [2, 0, 1] turns "ABC" into "BCA"."""
        ranking = self.ranking
        if ranking and ranking != TIE:
            renamed = {LETTERS[old]: LETTERS[new] for new, old in enumerate(order)}
            ranking = "".join(renamed[letter] for letter in ranking if letter in renamed)

        def selected(items: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(items[i] for i in order) if items else ()

        return replace(
            self,
            responses=selected(self.responses),
            ranking=ranking,
            places=selected(self.places),
            order=selected(self.order) or tuple(order),
        )

    def with_images(self, images: Iterable[ImageSource]) -> Case:
        return replace(self, images=tuple(images))


@dataclass
class Sample:
    """One completion: what the judge writes after the prompt. max_response_tokens limits its length."""

    tokens: list[int]  # with the stop token, if it got that far
    logprobs: list[float]  # the engine's, before top-k and top-p, to compare with the trainer's
    finished: bool = False
    stale_tokens: int = 0  # with carry_over, how many of the first tokens came from older weights
    text: str = ""
    scores: Sequence[float] | None = None  # its verdict; None if the format is broken
    reward: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # of the reward, if the config's own function names them
    advantage: float = 0.0


@dataclass
class Group:
    """The samples of one prompt, which GRPO compares with each other."""

    prompt: Prompt  # tokens (a run of placeholders for each image), their positions, and the images' pixels
    samples: list[Sample] = field(default_factory=list)
    case: Case = field(default_factory=Case)
    index: int = 0  # its place among the groups that the step trains on, on all ranks
    number: int = 0  # its place in the whole run
    first_step: int = 0  # the step that began to sample it
    is_mixed: bool | None = None  # whether its rewards differ; None until it has them


def task_of(responses: int) -> str:
    """Name the system message for this many responses."""
    return {1: "score", 2: "pair"}.get(responses, "rank")


def chat_messages(case: Case, system_messages: dict[str, str], overrides: dict[str, str] | None = None) -> Messages:
    """Build the prompt. Its system message is from `overrides`, else from the case, else from `system_messages`."""
    task = task_of(case.size)
    system = (overrides or {}).get(task) or case.system
    if case.messages:
        return _finished_prompt(case, system)

    sections = [asked(case)]
    if case.rubric and case.responses:
        sections.append(f"[Rubric]\n{case.rubric}")
    if case.reference and case.responses:
        sections.append(f"[Reference Answer]\n{case.reference}")
    for number, response in enumerate(case.responses, 1):
        name = "Assistant" if case.size == 1 else f"Assistant {number}"
        sections.append(f"[{name}'s Answer]\n{response}")
    text = ("\n\n" if case.images else "") + "\n\n".join(sections)
    user = {"role": "user", "content": [*({"type": "image"} for _ in case.images), _text(text)]}
    if not case.responses:  # a direct question, with nothing to judge
        return [user]
    return [{"role": "system", "content": [_text(system or system_messages[task])]}, user]


def asked(case: Case) -> str:
    """Write the question, after any conversation that led to it."""
    earlier = "\n\n".join(f"{role.capitalize()}: {text}" for role, text in case.history)
    return (f"[Earlier Conversation]\n{earlier}\n\n" if earlier else "") + f"[Question]\n{case.question}"


def _finished_prompt(case: Case, system: str | None) -> Messages:
    """Put each image where the user's text says <image>. Any more of those are literal text."""
    turns = list(case.messages)
    if system:
        turns = [("system", system), *(turn for turn in turns if turn[0] != "system")]
    messages = []
    images_left = len(case.images)
    for role, content in turns:
        first, *after_images = content.split("<image>", images_left if role == "user" else 0)
        images_left -= len(after_images)
        parts = [_text(first)]
        for text in after_images:
            parts += [{"type": "image"}, _text(text)]
        not_empty = [part for part in parts if part != _text("")]
        messages.append({"role": role, "content": not_empty or parts})  # a template needs one part at least
    return messages


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
