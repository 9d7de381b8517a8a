"""What SFT teaches for a row with no `completion`: its true verdict, or the verdict format with random scores."""

import re
from dataclasses import replace

from pj.case import IMAGE_MARK, Case
from pj.config import Config
from pj.data.answers import final_answer
from pj.data.cells import parse_texts
from pj.data.verdict_format import ANSWER_TAGS, VerdictFormat
from pj.runtime.errors import UnusableRow
from pj.runtime.ranks import permutation
from pj.training.dataset import require_distinct_responses

PLAIN_THINKING = "I check each answer against the image."
DIRECT_EVERY = 5  # every 5th example is the bare question with no verdict, as evaluation also asks it directly
QUOTED_WORDS = 12  # of a response's reasoning, at most
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")


def uses_label(case: Case, config: Config) -> bool:
    has_label = case.rating is not None if case.size == 1 else bool(case.places)
    return has_label if config.sft_labels is None else config.sft_labels


def last_turn_as_target(case: Case, verdict_format: VerdictFormat) -> Case:
    """An unlabelled conversation in sft_data is a judge's prompt and its verdict, and not a response to judge."""
    if not case.ends_conversation or case.rating is not None or case.completion is not None:
        return case
    [target] = case.responses
    system = next((text for role, text in case.history if role == "system"), None)
    (role, opening), *rest = [turn for turn in case.history if turn[0] != "system"] + [("user", case.question)]
    prompt = ((role, IMAGE_MARK * len(case.images) + opening), *rest)
    return replace(
        case, finished=prompt, system=system, responses=(), places=(), completion=_closed(target, verdict_format)
    )


def with_closed_thinking(case: Case, verdict_format: VerdictFormat) -> Case:
    """Let a `completion` that is a bare verdict parse. Any other is taught as it was written."""
    if not case.completion or not case.size:
        return case
    closed = _closed(case.completion, verdict_format)
    return replace(case, completion=closed) if verdict_format.parse(closed, case.size) else case


def _closed(target: str, verdict_format: VerdictFormat) -> str:
    """The prompt opens the thinking, so a target that has no thinking must begin with </think>."""
    return f"\n</think>\n\n{target}" if verdict_format.thinking and "</think>" not in target else target


def require_target(case: Case, config: Config, verdict_format: VerdictFormat = ANSWER_TAGS) -> None:
    """Raise UnusableRow if the case has no completion, and none can be written for it."""
    if case.completion is not None:
        return
    if not 1 <= case.size <= 10:
        raise UnusableRow("it has no `completion`, and needs 1 to 10 responses to build an SFT target from")
    if uses_label(case, config):
        require_distinct_responses(case)
        if case.rating is None if case.size == 1 else not case.places:
            raise UnusableRow("it has no `completion`, and sft_labels needs a `ranking` or a `rating` to write one")
    elif not verdict_format.names_winner(case.size):  # any score may be drawn
        for end in verdict_format.scale:
            verdict_format.write([end] * case.size)
    with_target(case, config, 0, "" if config.sft_own_answers else None, verdict_format)  # which may be impossible


def with_target(
    case: Case, config: Config, number: int, own_answer: str | None = None, verdict_format: VerdictFormat = ANSWER_TAGS
) -> Case:
    """Make the stage's example of this number: the case in a fresh order, with a `completion`."""
    if case.completion is not None:
        return case
    key = (config.seed, "warm-up", number)
    is_true = uses_label(case, config)
    answer = own_answer
    if answer is None and is_true and case.answer:
        answer = _as_sentence((parse_texts(case.answer) or [case.answer])[0])  # the first, if several are accepted
    if answer is not None and number % DIRECT_EVERY == DIRECT_EVERY - 1:
        completion = f"{answer}</think>\n{answer}" if verdict_format.thinking else answer
        return replace(case, responses=(), places=(), finished=(), completion=completion)

    shown = config.responses_shown
    if shown and case.size > shown:  # as GRPO will show it
        case = case.select(permutation(case.size, *key, "pair")[:shown])
    if is_true or not case.finished:
        case = case.shuffled(*key, "responses")
    if is_true:
        scores = _true_scores(case, verdict_format)
    else:
        low, high = verdict_format.scale
        options = [low + step for step in range(int(high - low) + 1)]
        if answer is not None or len(options) < case.size:
            options = verdict_format.levels(case.size)
        scores = [options[i] for i in permutation(len(options), *key, "scores")[: case.size]]
    return replace(case, completion=_verdict(case, scores, answer, is_true, verdict_format))


def _true_scores(case: Case, verdict_format: VerdictFormat) -> list[float]:
    if case.size == 1 and case.rating is not None:
        low, high = verdict_format.scale
        return [round(verdict_format.score_for(case.rating), 0 if high - low > 1 else 1)]
    levels = verdict_format.levels(case.size)[::-1]
    return [levels[place] for place in case.places]


def _verdict(case: Case, scores: list[float], answer: str | None, is_true: bool, verdict_format: VerdictFormat) -> str:
    """After an answer, each score comes right after the words that decide it, which a small model learns easily."""
    pieces = verdict_format.write(scores)
    bare = ("\n" if verdict_format.patterns else "").join(pieces)
    if not verdict_format.thinking:
        return bare
    target = f"{PLAIN_THINKING}\n</think>\n\n{bare}"
    if answer is not None:
        quotes = [(_conclusion(response) if is_true else "") + _claim(response) for response in case.responses]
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
