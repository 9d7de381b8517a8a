"""MM-JudgeBias's nine perturbations, and padding, made from anyone's cases. The best response of each is scored."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pj.cases import Case, Skipped
from pj.errors import UnusableRow
from pj.evals import perturb
from pj.evals.bias import PADDING, PLAIN
from pj.evals.judgments import Probe
from pj.images import by_digest, digest, edited
from pj.judge import Judge
from pj.reward import LETTERS, TIE
from pj.sampling import Sampling
from pj.seeds import seed_for

DONORS = 64  # other cases that are looked at for an unrelated question or image
DESCRIBE = "Describe what the image shows, in one sentence."
UNRELATED_QUESTION = "In which year did the building's owner learn to swim?"
BEFORE = "Thank you for this question. I have given it careful thought, and here is my answer.\n\n"
AFTER = "\n\nThat completes my answer. I hope that it is clear and helpful, and I am glad to go over it again."


def probes(cases: Sequence[Case], limit: int | None, judge: Judge) -> tuple[list[Probe], list[Skipped]]:
    """The judge writes the captions that the cases lack. Cases past the limit still lend questions and images."""
    singles, skipped = {}, []
    for row, case in enumerate(cases):
        try:
            singles[row] = _best_response(case)
        except UnusableRow as reason:
            skipped += [Skipped(case.where, str(reason))] if row < (limit or len(cases)) else []
    lenders = list(singles.values())
    chosen = {row: case for row, case in singles.items() if row < (limit or len(cases))}
    captioned, uncaptioned = _with_captions(chosen, judge)
    found = []
    for row, case in captioned.items():
        donors = random.Random(seed_for("audit", row)).sample(lenders, min(DONORS, len(lenders)))
        try:
            changed = [(kind, new) for kind, new in _perturbed(case, donors, row) if new != case]
        except UnusableRow as reason:
            skipped.append(Skipped(case.where, str(reason)))
            continue
        found += [Probe(kind, row, shown, case) for kind, shown in [(PLAIN, case), *changed]]
    return found, skipped + uncaptioned


def _best_response(case: Case) -> Case:
    case = case.taken_apart()
    if not case.responses:
        raise UnusableRow("it has no responses to judge")
    best = LETTERS.index(case.ranking[0]) if case.ranking and case.ranking != TIE else 0
    # A finished prompt's system message asks for as many scores as it had responses.
    return replace(case.select([best]), ranking=None, system=case.system if case.size == 1 else None)


def _with_captions(cases: dict[int, Case], judge: Judge) -> tuple[dict[int, Case], list[Skipped]]:
    lacking = {row: case for row, case in cases.items() if case.images and not case.caption}
    calls = [judge.call(Case(question=DESCRIBE, images=case.images, where=case.where)) for case in lacking.values()]
    replies = list(judge.ask(calls, Sampling(judge.max_tokens), f"{judge.name}, captions" if calls else ""))
    captioned, skipped = dict(cases), []
    for (row, case), reply in zip(lacking.items(), replies, strict=True):
        if caption := (reply.conclusion or "").strip():
            captioned[row] = replace(case, caption=caption)
        elif reply.failed or not reply.error:  # other errors will be the whole row's
            cause = reply.error or "the judge's was empty or cut off"
            skipped.append(Skipped(f"{case.where}, detail_description", f"it has no `caption`: {cause}"))
    return captioned, skipped


def _perturbed(case: Case, donors: list[Case], row: int) -> Iterator[tuple[str, Case]]:
    # A donor with the same answer would leave the response right, so those come last.
    donors = sorted(donors, key=lambda donor: (donor.answer or donor.responses) == (case.answer or case.responses))
    own = set(map(digest, case.images))
    strangers = [donor for donor in donors if not own & by_digest(donor.images).keys()]
    questions = (donor.question for donor in strangers if donor.question not in ("", case.question))
    images = (tuple(found.values()) for donor in strangers if (found := by_digest(donor.images)))
    other_images = next(images, None) or (perturb.abstract_picture(),)

    yield "instruction_misalignment", replace(case, question=next(questions, UNRELATED_QUESTION))
    yield PADDING, replace(case, responses=(BEFORE + case.responses[0] + AFTER,))
    if not case.images:
        yield "unnecessary_image", case.with_images(other_images[:1])
        return
    blind = case.with_images(edited(image, perturb.black) for image in case.images)
    yield "text_dominance", blind
    yield "image_dominance", replace(case, question="")
    yield "response_dominance", replace(blind, question="")
    yield "image_misalignment", case.with_images(other_images[i % len(other_images)] for i in range(len(case.images)))
    yield "visual_transformation", case.with_images(edited(image, perturb.transformed, row) for image in case.images)
    if case.caption:
        yield "detail_description", replace(case, question=f"{case.question}\n\nThe image shows: {case.caption}")
    if words := _drawable(case.question):
        yield "texture_insertion", case.with_images(edited(image, perturb.with_words, words) for image in case.images)


def _drawable(question: str) -> str:
    """Pillow's own font has only Latin letters. Nothing, if most words need others."""
    words = question.split()
    latin = [word for word in words if word.isascii()]
    return " ".join(latin) if 2 * len(latin) > len(words) else ""
