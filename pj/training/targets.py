"""What SFT teaches for a row with no `completion`: the verdict format with random scores, or the true verdict."""

import re
from dataclasses import replace

from pj.case import Case
from pj.config import Config
from pj.data.answers import final_answer
from pj.data.cases import split_prompt
from pj.data.orders import reordered
from pj.data.rankings import places
from pj.reward import ANSWER_TAGS, reward_of
from pj.runtime.errors import UnusableRow
from pj.runtime.ranks import permutation
from pj.training.dataset import check_size

PLAIN_THINKING = "I check each answer against the image."
DIRECT_EVERY = 5  # every 5th example is the bare question with no verdict, as evaluation also asks it directly
QUOTED_WORDS = 12  # of a response's reasoning, at most
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")


def require_target(case: Case, config: Config) -> None:
    """Raises UnusableRow if the case has no completion, and none can be written for it."""
    if case.completion is not None:
        return
    if not 1 <= case.size <= 10:
        raise UnusableRow("it has no `completion`, and needs 1 to 10 responses to build an SFT target from")
    check_size(case, config)
    if config.sft_labels and (case.ranks is None or case.size < 2):
        raise UnusableRow("it has no `completion`, and sft_labels needs a `ranking` of its responses to write one")
    with_target(case, config, 0, "" if config.sft_own_answers else None)  # a finished prompt may not allow it


def with_target(case: Case, config: Config, number: int, own_answer: str | None = None) -> Case:
    """The stage's example of this number: the case in a fresh order, with a `completion`."""
    if case.completion is not None:
        return case
    key = (config.seed, "warm-up", number)
    answer = own_answer
    if answer is None and config.sft_labels and case.answer:
        answer = _as_sentence(case.answer)
    if answer is not None and number % DIRECT_EVERY == DIRECT_EVERY - 1:
        return replace(split_prompt(case), responses=(), ranking=None, completion=f"{answer}</think>\n{answer}")

    shown = reward_of(config.reward).responses
    if shown and case.size > shown:  # as GRPO will show it
        case = case.shuffled(*key, "pair").select(range(shown))
    if config.sft_labels:
        case = reordered(case, permutation(case.size, *key, "responses"))
        return replace(case, completion=_true_verdict(case, answer))
    case = case.shuffled(*key, "responses")
    return replace(case, completion=_random_verdict(case, answer, *key))


def _true_verdict(case: Case, answer: str | None) -> str:
    levels = _levels(case.size)[::-1]
    scores = [levels[place] for place in places([-rank for rank in case.ranks or ()])]
    if answer is None:
        return _bare_verdict(scores)
    responses = split_prompt(case).responses
    return _itemized_verdict(answer, [_conclusion(response) + _claim(response) for response in responses], scores)


def _random_verdict(case: Case, answer: str | None, *key: int | str) -> str:
    """Its scores give no ranking away."""
    if answer is None:
        return _bare_verdict([1 + score for score in permutation(10, *key, "scores")[: case.size]])
    levels = _levels(case.size)
    scores = [levels[i] for i in permutation(len(levels), *key, "scores")[: case.size]]
    return _itemized_verdict(answer, [_claim(response) for response in split_prompt(case).responses], scores)


def _bare_verdict(scores: list[int]) -> str:
    return f"{PLAIN_THINKING}\n</think>\n\n" + "".join(map(ANSWER_TAGS.template.format, scores))


def _itemized_verdict(answer: str, quotes: list[str], scores: list[int]) -> str:
    """Easy for a small model to learn, since each score comes right after the words that decide it."""
    lines = [quote + ANSWER_TAGS.template.format(score) for quote, score in zip(quotes, scores, strict=True)]
    return f"{answer}</think>\n" + "\n".join(lines)


def _levels(responses: int) -> list[int]:
    """Few scores, far apart: 1, 5 and 9 for up to three responses."""
    count = max(responses, 3)
    return [1 + level * max(8 // (count - 1), 1) for level in range(count)]


def _claim(response: str) -> str:
    """Its final answer. If that agrees with the judge's own, it has the same tokens."""
    claim = _as_sentence(final_answer(response) or "")
    return claim and f"{claim} "


def _conclusion(response: str) -> str:
    """The end of its last sentence before the one with the final answer."""
    sentences = [sentence for sentence in SENTENCE_END.split(response) if sentence and not final_answer(sentence)]
    words = as_plain_text(sentences[-1]).split() if sentences else []
    return "".join(f"{word} " for word in words[-QUOTED_WORDS:])


def _as_sentence(text: str) -> str:
    """Capitalized and punctuated, as models write a short answer."""
    text = as_plain_text(text)
    return text and f"{text[0].upper()}{text[1:].rstrip('.')}."


def as_plain_text(text: str) -> str:
    """On one line, and without the tags that would break the format."""
    return " ".join(re.sub("</?(think|answer)>", " ", text).split())
