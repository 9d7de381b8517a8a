"""Check a triplet by rules, whatever the generator says of it. A failed check raises UnusableRow."""

import json
import re

import Levenshtein

from pj.builders.draft import Draft
from pj.builders.duplicates import NearDuplicates, check_images
from pj.builders.summary import WORD
from pj.data.answers import final_answer, gives_no_answer, grade, is_plainly_wrong, is_prose
from pj.data.cells import as_text
from pj.runtime.errors import UnusableRow

MAX_CHARACTERS = 1600
FEW_WORDS = 6  # an edit of up to this many words always counts as small
NOT_CORRECT = "the correct response doesn't reach the true answer"
RESIDUE = re.compile(  # a rewrite may hold these only if r_c or the question does
    r"(?i)perturb|misread|misreason|misperce|paraphras|intentional|deliberate|on purpose|changed_facts|visual fact"
    r"|(?:original|correct|reference|rewritten|modified|rejected) (?:response|version)|(?:true|ground.truth) answer"
    r"|[(\[](?:incorrect|wrong|error|note|changed|should be)\b|<\|\w+\|>|</?think|```|\A\W*(?:response\W*:|r_p)"
    r"|\\\\(?:[a-z]{2,}|[()])|(?<!\\)\\\s"  # LaTeX that was escaped twice, or a matrix's \\ that wasn't escaped
    r"|\n(?:e|u|eq|ot|mid|parallel)\b"  # \neq or the like, which JSON reads as a line break
)
MISREAD_LATEX = re.compile(
    r"[\b\f]|(\n(abla|otin|leq|geq|ewline)|\r(ight\w*|ho|angle|ceil|floor|m)"
    r"|\t(ext\w*|imes|heta|anh?|au|op?|ilde|frac|riangle\w*|herefore))(?![a-z])"
)


def with_latex_restored(text: str) -> str:
    r"""Undo JSON's reading of an unescaped \boxed as a backspace and "oxed", and of \frac or \times likewise."""
    return MISREAD_LATEX.sub(lambda command: json.dumps(command[0])[1:-1], as_text(text, "a text")).strip()


def screen(draft: Draft, excluded: dict[str, NearDuplicates], seen: set[tuple[str, str]]) -> None:
    """Check r_c and the images, before any call is spent on them."""
    correct = draft.responses[0]
    if not correct:
        raise UnusableRow("the correct response is empty")
    if re.search(r"</?think(ing)?>", correct):
        raise UnusableRow("the correct response holds think tags")
    if len(correct) > MAX_CHARACTERS:
        raise UnusableRow(f"the correct response is over {MAX_CHARACTERS} characters")
    if draft.answer and is_plainly_wrong(correct, draft.answer):
        raise UnusableRow(NOT_CORRECT, f"it says {final_answer(correct)}, and the truth is {draft.answer}")
    check_images(draft)
    for name, images in excluded.items():
        if any(image in images for image in draft.images):
            raise UnusableRow(f"its image is in {name}")
    if (draft.subject, draft.question) in seen:  # MMPR holds each question many times, with other rejected answers
        raise UnusableRow("an earlier row has the same image and question")
    seen.add((draft.subject, draft.question))


def check_triplet(draft: Draft, max_edit: float) -> None:
    correct, misread, misreasoned = draft.responses
    _check_texts(draft, draft.responses)
    for name, response in [("r_p", misread), ("r_pr", misreasoned)]:
        lost_final_answer = final_answer(correct) is not None and final_answer(response) is None
        if not response or lost_final_answer or gives_no_answer(response, draft.answer):
            raise UnusableRow(f"{name} has no final answer", response[-200:])
        if _has_true_answer(response, draft):
            raise UnusableRow(f"{name} reaches the true answer", response[-200:])
        # Only the generator's own check can compare prose.
        if draft.answer and not is_prose(draft.answer) and grade(response, draft.answer, draft.question) is None:
            raise UnusableRow(f"{name} can't be graded", response[-200:])
    before = WORD.findall(correct)
    after = WORD.findall(misread)
    edits = Levenshtein.distance(before, after)
    if edits > max(FEW_WORDS, max_edit * max(len(before), len(after))):
        raise UnusableRow("r_p is not a small edit of r_c", f"{edits} edits to {len(before)} words")


def check_paraphrase(draft: Draft, index: int, new: str) -> None:
    old = draft.responses[index]
    _check_texts(draft, [*draft.responses, new])
    keeps_answer = final_answer(new) == final_answer(old)
    if not new or not keeps_answer or _has_true_answer(new, draft) != _has_true_answer(old, draft):
        raise UnusableRow("the paraphrase changes the answer")


def _check_texts(draft: Draft, responses: list[str]) -> None:
    """Require that the responses differ, and that no markup gives a rewrite away."""
    allowed = {word.lower() for text in (draft.question, draft.responses[0]) for word in RESIDUE.findall(text)}
    for response in responses:
        if residue := {word.lower() for word in RESIDUE.findall(response)} - allowed:
            raise UnusableRow("a rewrite holds prompt residue or stray markup", min(residue))
    if len({re.sub(r"\s|[.,!](?!\d)", "", response.casefold()) for response in responses}) < len(responses):
        raise UnusableRow("two of the responses are the same")


def _has_true_answer(response: str, draft: Draft) -> bool:
    """Whether the response ends in the true answer, as the source or r_c writes it."""
    final = final_answer(response)
    for truth in filter(None, [draft.answer, final_answer(draft.responses[0])]):
        # Either text may spell out an option, so each is graded against the other. A list equals none of its items.
        is_reversed_match = final and "," not in truth and grade(truth, final, draft.question)
        if is_reversed_match or grade(response, truth, draft.question):
            return True
    return False
