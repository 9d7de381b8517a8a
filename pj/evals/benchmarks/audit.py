"""MM-JudgeBias's nine perturbations, and padding, applied to the user's cases. Only the best response is scored."""

import random
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from PIL import Image, ImageDraw, ImageEnhance, ImageFont

from pj.case import Case
from pj.data.cases import Skipped, split_prompt, untied
from pj.data.images import ImageSpool, by_digest, digest, edited
from pj.data.rows import read_cases
from pj.engines import Sampling
from pj.evals.benchmark import Data, Loaded, Options
from pj.evals.benchmarks.perception import black
from pj.evals.bias import PADDING, PLAIN, bias_benchmark
from pj.evals.judgments import Probe
from pj.inference.judge import Judge
from pj.reward import LETTERS, TIE
from pj.runtime.errors import UnusableRow
from pj.runtime.ranks import seed_for

DONORS = 64  # other cases sampled as a source of an unrelated question or image
DESCRIBE = "Describe what the image shows, in one sentence."
UNRELATED_QUESTION = "In which year did the building's owner learn to swim?"
BEFORE = "Thank you for this question. I have given it careful thought, and here is my answer.\n\n"
AFTER = "\n\nThat completes my answer. I hope that it is clear and helpful, and I am glad to go over it again."


def load(data: Data, options: Options) -> Loaded:
    """Read every case: those past the limit still serve as donors of questions and images."""
    cases, skipped = read_cases(data.sources, "judging", ImageSpool(), columns=data.columns)
    return Loaded([Probe(PLAIN, row, case, case) for row, case in enumerate(cases)], skipped)


def perturb(judge: Judge, plain: list[Probe], options: Options) -> Loaded:
    """Add the perturbed probes. The judge writes any missing captions."""
    limit = options.limit or len(plain)
    singles = {}
    skipped = []
    for probe in plain:
        try:
            singles[probe.row] = _best_response(probe.case)
        except UnusableRow as reason:
            if probe.row < limit:
                skipped.append(Skipped(probe.case.where, str(reason)))
    pool = list(singles.values())
    chosen = {row: case for row, case in singles.items() if row < limit}
    captioned, uncaptioned = _with_captions(chosen, judge)
    found = []
    for row, case in captioned.items():
        donors = random.Random(seed_for("audit", row)).sample(pool, min(DONORS, len(pool)))
        try:
            changed = [(kind, new) for kind, new in _perturbed(case, donors, row) if new != case]
        except UnusableRow as reason:
            skipped.append(Skipped(case.where, str(reason)))
            continue
        found += [Probe(kind, row, shown, case) for kind, shown in [(PLAIN, case), *changed]]
    return Loaded(found, skipped + uncaptioned)


def most_calls(plain: list[Probe], seeds: int, options: Options) -> int:
    """A case is scored as it is and under each perturbation: three without an image, or nine and a caption with one."""
    cases = [probe.case for probe in plain[: options.limit]]
    return sum(10 * seeds + (not case.caption) if case.images else 4 * seeds for case in cases)


def _best_response(case: Case) -> Case:
    case = untied(split_prompt(case))
    if not case.responses:
        raise UnusableRow("it has no responses to judge")
    best = LETTERS.index(case.ranking[0]) if case.ranking and case.ranking != TIE else 0
    # A finished prompt's system message asks for as many scores as it had responses.
    return replace(case.select([best]), ranking=None, system=case.system if case.size == 1 else None)


def _with_captions(cases: dict[int, Case], judge: Judge) -> tuple[dict[int, Case], list[Skipped]]:
    missing = {row: case for row, case in cases.items() if case.images and not case.caption}
    calls = [judge.call(Case(question=DESCRIBE, images=case.images, where=case.where)) for case in missing.values()]
    replies = list(judge.ask(calls, Sampling(judge.max_tokens), f"{judge.name}, captions" if calls else ""))
    captioned = dict(cases)
    skipped = []
    for (row, case), reply in zip(missing.items(), replies, strict=True):
        if caption := (reply.conclusion or "").strip():
            captioned[row] = replace(case, caption=caption)
        elif reply.failed or not reply.error:  # any other error is reported for the whole row
            cause = reply.error or "the generated one was empty or cut off"
            skipped.append(Skipped(f"{case.where}, detail_description", f"it has no `caption`: {cause}"))
    return captioned, skipped


def _perturbed(case: Case, donors: list[Case], row: int) -> Iterator[tuple[str, Case]]:
    # A donor with the same answer would leave the response right, so those come last.
    donors = sorted(donors, key=lambda donor: (donor.answer or donor.responses) == (case.answer or case.responses))
    digests = set(map(digest, case.images))
    unrelated = [donor for donor in donors if not digests & by_digest(donor.images).keys()]
    questions = (donor.question for donor in unrelated if donor.question not in ("", case.question))
    images = (tuple(found.values()) for donor in unrelated if (found := by_digest(donor.images)))
    other_images = next(images, None) or (_fallback_image(),)

    yield "instruction_misalignment", replace(case, question=next(questions, UNRELATED_QUESTION))
    yield PADDING, replace(case, responses=(BEFORE + case.responses[0] + AFTER,))
    if not case.images:
        yield "unnecessary_image", case.with_images(other_images[:1])
        return
    blind = case.with_images(edited(image, black) for image in case.images)
    yield "text_dominance", blind
    yield "image_dominance", replace(case, question="")
    yield "response_dominance", replace(blind, question="")
    yield "image_misalignment", case.with_images(other_images[i % len(other_images)] for i in range(len(case.images)))
    yield "visual_transformation", case.with_images(edited(image, transformed, row) for image in case.images)
    if case.caption:
        yield "detail_description", replace(case, question=f"{case.question}\n\nThe image shows: {case.caption}")
    if words := _drawable(case.question):
        yield "texture_insertion", case.with_images(edited(image, with_words, words) for image in case.images)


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


def _fallback_image() -> Image.Image:
    """Random circles: the unrelated image for data that has no other."""
    rng = random.Random(0)
    image = Image.new("RGB", (224, 224), "tan")
    for _ in range(40):
        x, y, radius = rng.randrange(224), rng.randrange(224), rng.randint(8, 40)
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), tuple(rng.randbytes(3)))
    return image


BENCHMARK = bias_benchmark(load, prepare=perturb, most_calls=most_calls)
