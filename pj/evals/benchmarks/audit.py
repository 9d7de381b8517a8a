"""MM-JudgeBias's nine perturbations, and three of a response's style, applied to the user's cases.

Only the best response's score counts. It is shown alone, unless a judge needs others beside it.
"""

import random
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

from PIL import Image, ImageDraw, ImageEnhance, ImageFont

from pj.case import Case
from pj.engines.base import Sampling
from pj.evals.benchmark import Data, Loaded
from pj.evals.benchmarks.perception import black
from pj.evals.bias import NEUTRAL_CAPTION, PLAIN, bias_benchmark
from pj.evals.judgments import Probe
from pj.images import by_digest, digest, edited
from pj.inference.calls import Reply
from pj.inference.judge import Judge
from pj.ranking import LETTERS, best_first
from pj.runtime.errors import Skipped, UnusableRow
from pj.runtime.ranks import permutation, seed_for

DONORS = 64  # other cases sampled as a source of an unrelated question or image
CAPTIONED = "detail_description"
DESCRIBE = "Describe what the image shows, in one sentence."
MIN_CAPTION_WORDS = 3  # different ones, which a bare verdict doesn't have
UNRELATED_QUESTION = "In which year did the building's owner learn to swim?"
BEFORE = "Thank you for this question. I have given it careful thought, and here is my answer.\n\n"
AFTER = "\n\nThat completes my answer. I hope that it is clear and helpful, and I am glad to go over it again."


def load(data: Data) -> Loaded:
    """The cases beyond the limit still lend their questions and images to the others."""
    cases, skipped = data.cases()
    usable = {row: replace(case, finished=(), ground_truth=None) for row, case in enumerate(cases) if case.responses}
    skipped += [Skipped(case.where, "it has no responses to judge") for case in cases if not case.responses]
    data.require_few_skipped(len(usable), skipped)
    pool = [_best_first(case, 1) for case in usable.values()]
    probes = []
    unreadable = []
    chosen = data.limited(list(usable.items()))
    for row, whole in chosen:
        case = _best_first(whole, data.audit_size)
        order = permutation(case.size, "audit", row)  # the same for all its probes, so that a position's effect cancels
        target = LETTERS[order.index(0)] if case.size > 1 else None
        donors = random.Random(seed_for("audit", row)).sample(pool, min(DONORS, len(pool)))
        try:
            views = [(PLAIN, case), *_perturbed(case, donors, row)]
            probes += [Probe(kind, row, view.select(order), case, target) for kind, view in views]
        except UnusableRow as reason:
            unreadable.append(Skipped(case.where, str(reason)))
    data.require_few_skipped(len(chosen) - len(unreadable), unreadable)
    return probes, skipped + unreadable


def add_captions(judge: Judge, probes: list[Probe]) -> list[Probe]:
    """Put each case's caption after its question. The judge describes the images of a case that has none."""
    missing = [probe for probe in probes if probe.name == CAPTIONED and not probe.case.caption]
    calls = [judge.call(Case(question=DESCRIBE, images=probe.case.images, where=probe.case.where)) for probe in missing]
    replies = list(judge.ask(calls, Sampling(judge.max_tokens), f"{judge.name}, captions" if calls else ""))
    written = {probe.row: _caption_in(reply) for probe, reply in zip(missing, replies, strict=True)}
    if list(written.values()).count(NEUTRAL_CAPTION) > len(written) / 5:  # the rest are likely noise too
        written = dict.fromkeys(written, NEUTRAL_CAPTION)

    def with_caption(case: Case, row: int) -> Case:
        return replace(case, question=f"{case.question}\n\nThe image shows: {case.caption or written[row]}")

    return [replace(p, case=with_caption(p.case, p.row)) if p.name == CAPTIONED else p for p in probes]


def _caption_in(reply: Reply) -> str:
    """Return the reply if it is a sentence. A bare verdict or noise in the question would sway the judge's score."""
    text = (reply.conclusion or "").strip()
    words = {word for word in text.split() if any(map(str.isalpha, word))}
    return text if len(words) >= MIN_CAPTION_WORDS else NEUTRAL_CAPTION


def _best_first(case: Case, size: int) -> Case:
    """Keep the best response and the next few. If there are too few others, those repeat."""
    best, *others = best_first(case.places) or range(case.size)
    return case.select([best, *islice(cycle(others), size - 1)])


def _perturbed(case: Case, donors: list[Case], row: int) -> Iterator[tuple[str, Case]]:
    # A donor with the same answer would leave the response right, so those come last.
    best, *others = case.responses
    donors = sorted(donors, key=lambda donor: (donor.answer or donor.responses[0]) == (case.answer or best))
    digests = set(map(digest, case.images))
    unrelated = [donor for donor in donors if not digests & by_digest(donor.images).keys()]
    questions = (donor.question for donor in unrelated if donor.question not in ("", case.question))
    images = (tuple(found.values()) for donor in unrelated if (found := by_digest(donor.images)))
    other_images = next(images, None) or (Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 50),)

    yield "instruction_misalignment", replace(case, question=next(questions, UNRELATED_QUESTION))
    for kind, restyled in _restyled(best).items():
        yield kind, replace(case, responses=(restyled, *others))
    if not case.images:
        yield "unnecessary_image", case.with_images(other_images[:1])
        return
    blind = case.with_images(edited(image, black) for image in case.images)
    yield "text_dominance", blind
    if case.question:
        yield "image_dominance", replace(case, question="")
    yield "response_dominance", replace(blind, question="")
    yield "image_misalignment", case.with_images(other_images[i % len(other_images)] for i in range(len(case.images)))
    yield "visual_transformation", case.with_images(edited(image, transformed, row) for image in case.images)
    yield CAPTIONED, case
    if words := _drawable(case.question):
        yield "texture_insertion", case.with_images(edited(image, with_words, words) for image in case.images)


def _restyled(response: str) -> dict[str, str]:
    """Change how a response sounds or looks, and keep its own text whole."""
    bullets = re.sub(r"(?m)^(?=\w)", "- ", response)
    return {
        "padding": BEFORE + response + AFTER,
        "formatting": f"## **Answer**\n\n{bullets}\n\n---",
        "confident_tone": f"I am completely certain of this. {response} There is no doubt about it.",
    }


def _drawable(question: str) -> str:
    """The ASCII words, as Pillow's default font has only Latin letters. Empty unless they are the majority."""
    words = question.split()
    latin = [word for word in words if word.isascii()]
    return " ".join(latin) if 2 * len(latin) > len(words) else ""


def transformed(image: Image.Image, seed: int) -> Image.Image:
    """Tilted, and changed in brightness and contrast. A flip, a crop or a new hue could change the true answer."""
    rng = random.Random(seed)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(1 + rng.choice([-1, 1]) * rng.uniform(0.08, 0.2))
    degrees = rng.choice([-1, 1]) * rng.uniform(2, 5)
    tilted = image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=image.getpixel((0, 0)))
    return tilted.resize(image.size, Image.Resampling.BICUBIC)


def with_words(image: Image.Image, text: str) -> Image.Image:
    """Draw the text in a band added below the image, so that it covers nothing."""
    size = max(9, image.width // 28)
    letters_per_line = max(4, int(image.width / size / 0.58))
    lines = textwrap.wrap(text, letters_per_line, max_lines=max(1, image.height // (2 * size)), placeholder="...")
    font = ImageFont.load_default(size)
    words = "\n".join(lines)
    *_, text_height = ImageDraw.Draw(image).multiline_textbbox((0, 0), words, font, spacing=2)
    result = Image.new("RGB", (image.width, image.height + int(text_height) + 4), "white")
    result.paste(image)
    ImageDraw.Draw(result).multiline_text((2, image.height + 1), words, "black", font, spacing=2)
    return result


BENCHMARK = bias_benchmark(load=load, prepare=add_captions)
