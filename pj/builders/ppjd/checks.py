"""Check a triplet by rules, whatever the generator says of it. A failed check raises UnusableRow."""

import re

import Levenshtein

from pj.builders.draft import FEW_WORDS, WORD, Draft
from pj.data.answers import final_answer, gives_no_answer, grade, is_plainly_wrong, is_prose
from pj.runtime.errors import UnusableRow

MAX_CHARACTERS = 1600
NOT_CORRECT = "the correct response doesn't reach the true answer"
THINK_TAG = re.compile(r"</?think(?:ing)?>")
FENCE = re.compile(r"\A```\w*\n(.*)\n```\Z", re.DOTALL)
LABEL = re.compile(
    r"\A[#*\s]*(?:(?:sure\W+)?here(?: is|'s) (?:the|a|my) [^\n:]{0,40}(?:response|version|rewrite|paraphrase)"
    r"|(?:rewritten|modified|perturbed|paraphrased|rejected|misread|misreasoned)[\w ]{0,20}|response|r_pr?)\**:[*\s]*",
    re.IGNORECASE,
)
RESIDUE = re.compile(
    r"perturb|misread|misreason|misperce|paraphras|intentional|deliberate|on purpose|changed_facts|visual fact"
    r"|(?:original|correct|reference|rewritten) (?:response|version)|(?:true|ground.truth) answer|</?think|```"
    r"|[(\[](?:incorrect|wrong|error|note|changed|should be)\b|<\|\w+\|>",
    re.IGNORECASE,
)


def check_response(draft: Draft) -> None:
    """Check r_c, before any call is spent on it."""
    if not draft.responses[0].strip():
        raise UnusableRow("the correct response is empty")
    if THINK_TAG.search(draft.responses[0]):
        raise UnusableRow("the correct response holds think tags")
    if len(draft.responses[0]) > MAX_CHARACTERS:
        raise UnusableRow(f"the correct response is over {MAX_CHARACTERS} characters")
    if draft.answer and is_plainly_wrong(draft.responses[0], draft.answer):
        raise UnusableRow(NOT_CORRECT, f"it says {final_answer(draft.responses[0])}, and the truth is {draft.answer}")


def check_is_new(draft: Draft, seen: set[tuple[str, str]]) -> None:
    """Drop repeats: MMPR holds each question many times, with other rejected answers."""
    if (draft.subject, draft.question) in seen:
        raise UnusableRow("an earlier row has the same image and question")
    seen.add((draft.subject, draft.question))


def check_triplet(draft: Draft, max_edit: float) -> None:
    """Clean the two rewrites in place, then check them."""
    correct = draft.responses[0]
    draft.responses[1:] = [cleaned(response, draft) for response in draft.responses[1:]]
    require_distinct(draft.responses)
    for name, response in zip(["r_p", "r_pr"], draft.responses[1:], strict=True):
        lost_final_answer = final_answer(correct) is not None and final_answer(response) is None
        if lost_final_answer or gives_no_answer(response, draft.answer):
            raise UnusableRow(f"{name} has no final answer", response[-200:])
        if has_true_answer(response, draft):
            raise UnusableRow(f"{name} reaches the true answer", response[-200:])
        # Only the generator's own check can compare prose.
        if draft.answer and not is_prose(draft.answer) and grade(response, draft.answer, draft.question) is None:
            raise UnusableRow(f"{name} can't be graded", response[-200:])
    before = WORD.findall(correct)
    after = WORD.findall(draft.responses[1])
    edits = Levenshtein.distance(before, after)
    if edits > max(FEW_WORDS, max_edit * max(len(before), len(after))):
        raise UnusableRow("r_p is not a small edit of r_c", f"{edits} edits to {len(before)} words")


def cleaned(response: str, draft: Draft) -> str:
    """Strip labels and code fences, and reject prompt residue. Anything also in r_c or the question is allowed."""
    correct = draft.responses[0].strip()
    for wrapping, inside in [(LABEL, ""), (FENCE, r"\1")]:
        response = response.strip() if wrapping.match(correct) else wrapping.sub(inside, response.strip())
    allowed = {word.lower() for word in RESIDUE.findall(f"{draft.question}\n{correct}")}
    for word in RESIDUE.findall(response):
        if word.lower() not in allowed:
            raise UnusableRow("a rewrite holds prompt residue", word)
    if not response:
        raise UnusableRow("a rewrite is empty")
    return response


def require_distinct(responses: list[str]) -> None:
    if len({re.sub(r"\s|[.,!](?!\d)", "", response.casefold()) for response in responses}) < len(responses):
        raise UnusableRow("two of the responses are the same")


def has_true_answer(response: str, draft: Draft) -> bool:
    """Whether the response ends in the true answer, as the source or r_c writes it."""
    truths = [truth for truth in (draft.answer, final_answer(draft.responses[0])) if truth]
    return any(ends_in(response, truth, draft.question) for truth in truths)


def ends_in(response: str, answer: str, question: str) -> bool:
    """Grade each text against the other, since either may spell out a multiple-choice option."""
    final = final_answer(response)
    is_list = "," in answer  # a list contains each of its items, but equals none of them
    return bool(grade(response, answer, question) or (final and not is_list and grade(answer, final, question)))
