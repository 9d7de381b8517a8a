"""What SFT teaches for a row with no `completion`: the verdict format with random scores, or the true verdict."""

import re
from dataclasses import replace

from pj.case import Case
from pj.config import Config
from pj.data.answers import final_answer
from pj.data.cases import split_prompt
from pj.data.orders import reordered
from pj.data.rankings import places
from pj.data.rewards import reward_of
from pj.data.verdict_format import ANSWER_TAGS, VerdictFormat
from pj.runtime.errors import UnusableRow
from pj.runtime.ranks import permutation
from pj.training.dataset import IDENTICAL, check_size, prefers_a_copy

PLAIN_THINKING = "I check each answer against the image."
DIRECT_EVERY = 5  # every 5th example is the bare question with no verdict, as evaluation also asks it directly
QUOTED_WORDS = 12  # of a response's reasoning, at most
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")


def require_target(case: Case, config: Config, verdict_format: VerdictFormat = ANSWER_TAGS) -> None:
    """Raises UnusableRow if the case has no completion, and none can be written for it."""
    if case.completion is not None:
        return
    if not 1 <= case.size <= 10:
        raise UnusableRow("it has no `completion`, and needs 1 to 10 responses to build an SFT target from")
    check_size(case, config)
    if config.sft_labels and prefers_a_copy(case):
        raise UnusableRow(IDENTICAL)
    if config.sft_labels and (case.ranks is None or case.size < 2) and (case.rating is None or case.size > 1):
        label = "a `rating`" if config.reward == "rating" else "a `ranking` of its responses"
        raise UnusableRow(f"it has no `completion`, and sft_labels needs {label} to write one")
    if not config.sft_labels and not verdict_format.names_winner(case.size):  # any score may be drawn
        for end in verdict_format.scale:
            verdict_format.write([end] * case.size)
    with_target(case, config, 0, "" if config.sft_own_answers else None, verdict_format)  # which may be impossible


def with_target(
    case: Case, config: Config, number: int, own_answer: str | None = None, verdict_format: VerdictFormat = ANSWER_TAGS
) -> Case:
    """The stage's example of this number: the case in a fresh order, with a `completion`."""
    if case.completion is not None:
        return case
    key = (config.seed, "warm-up", number)
    answer = own_answer
    if answer is None and config.sft_labels and case.answer:
        answer = _as_sentence(case.answer)
    if answer is not None and number % DIRECT_EVERY == DIRECT_EVERY - 1:
        completion = f"{answer}</think>\n{answer}" if verdict_format.thinking else answer
        return replace(split_prompt(case), responses=(), ranking=None, completion=completion)

    shown = reward_of(config.reward).responses
    if shown and case.size > shown:  # as GRPO will show it
        case = case.shuffled(*key, "pair").select(range(shown))
    if config.sft_labels:
        case = reordered(case, permutation(case.size, *key, "responses"))
        scores = _true_scores(case, verdict_format)
    else:
        case = case.shuffled(*key, "responses")
        low, high = verdict_format.scale
        options = [low + step for step in range(int(high - low) + 1)]
        if answer is not None or len(options) < case.size:
            options = verdict_format.levels(case.size)
        scores = [options[i] for i in permutation(len(options), *key, "scores")[: case.size]]
    return replace(case, completion=_verdict(case, scores, answer, config.sft_labels, verdict_format))


def _true_scores(case: Case, verdict_format: VerdictFormat) -> list[float]:
    if case.size == 1 and case.rating is not None:
        low, high = verdict_format.scale
        return [round(verdict_format.score_for(case.rating), 0 if high - low > 1 else 1)]
    levels = verdict_format.levels(case.size)[::-1]
    return [levels[place] for place in places([-rank for rank in case.ranks or ()])]


def _verdict(case: Case, scores: list[float], answer: str | None, is_true: bool, verdict_format: VerdictFormat) -> str:
    """After an answer, each score comes right after the words that decide it, which a small model learns easily."""
    pieces = verdict_format.write(scores)
    bare = ("\n" if verdict_format.patterns else "").join(pieces)
    if not verdict_format.thinking:
        return bare
    target = f"{PLAIN_THINKING}\n</think>\n\n{bare}"
    if answer is not None:
        responses = split_prompt(case).responses
        quotes = [(_conclusion(response) if is_true else "") + _claim(response) for response in responses]
        lines = map(str.__add__, quotes, pieces) if len(pieces) == len(quotes) else [*map(str.strip, quotes), bare]
        target = f"{answer}</think>\n" + "\n".join(lines)
    plain = f"{answer or PLAIN_THINKING}</think>{bare}"  # for a pattern that is anchored, or matches inside a quote
    return target if verdict_format.parse(target, case.size) == verdict_format.parse(plain, case.size) else plain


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
