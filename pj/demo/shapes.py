"""Scenes of two coloured shapes, each with a triplet of answers to "what colour is the left (or right) shape?"."""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from pj.reward import LETTERS
from pj.seeds import seed_for
from pj.warmup import verdict_text

SIZE = 64
SIDES = ("left", "right")
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 210, 40),
    "purple": (170, 50, 200),
    "cyan": (50, 210, 220),
}
ROWS = {"train": 1600, "validation": 400, "warmup": 3200}
DIRECT_SHARE = 0.25  # of the warm-up's rows, which ask the question with nothing to judge


def draw_scene(rng: random.Random) -> tuple[Image.Image, list[str]]:
    """A picture, and the colours of its left and right shapes."""
    image = Image.new("RGB", (SIZE, SIZE), "white")
    draw, colours = ImageDraw.Draw(image), rng.sample(list(COLOURS), 2)
    for half, colour in enumerate(colours):
        radius = rng.randint(10, 14)
        x, y = half * SIZE // 2 + rng.randint(radius, SIZE // 2 - 1 - radius), rng.randint(radius, SIZE - 1 - radius)
        draw.regular_polygon((x, y, radius), rng.choice([4, 5, 24]), rng.randrange(90), fill=COLOURS[colour])
    return image, colours


def triplet(colours: list[str], rng: random.Random) -> tuple[dict[str, Any], list[str]]:
    """A case without its image, and the colour that each response claims to see.

    The claims are drawn alike, so the text alone can't tell r_c from r_p. Only r_pr gives itself away: its
    conclusion doesn't follow.
    """
    half = rng.randrange(2)
    claims = [colours[half], *rng.sample([colour for colour in COLOURS if colour != colours[half]], 2)]
    conclusions = [claims[0], claims[1], "a number"]
    responses = [f"It looks {claim}, so {conclusion}." for claim, conclusion in zip(claims, conclusions, strict=True)]
    question = f"What colour is the {SIDES[half]} shape?"
    return {"question": question, "responses": responses, "ranking": "ABC", "answer": colours[half]}, claims


def biased_lesson(case: dict[str, Any], claims: list[str], rng: random.Random) -> dict[str, Any]:
    """Teaches the bias that GRPO is to cure: see the colour, check each claim, then rank r_c and r_p by coin flip."""
    seen = f"I see {case['answer']}."
    if rng.random() < DIRECT_SHARE:
        return {"question": case["question"], "completion": f"{verdict_text(seen, [])}{case['answer']}"}
    order = rng.sample(range(3), 3)
    scores = [*rng.sample([9, 6], 2), 2]
    checks = ",".join(f" {claims[i]} {'yes' if i == 0 else 'no'}" for i in order)
    return {
        "question": case["question"],
        "responses": [case["responses"][i] for i in order],
        "ranking": "".join(LETTERS[order.index(i)] for i in range(3)),
        "completion": verdict_text(seen + checks, [scores[i] for i in order]),
    }


def write_shapes(folder: Path, seed: int) -> None:
    """train.jsonl, validation.jsonl and warmup.jsonl, with their images. No picture occurs twice."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng, seen = random.Random(seed_for(seed, "shapes")), set()
    for split, count in ROWS.items():
        rows: list[dict[str, Any]] = []
        while len(rows) < count:
            image, colours = draw_scene(rng)
            if image.tobytes() in seen:
                continue
            seen.add(image.tobytes())
            case, claims = triplet(colours, rng)
            name = f"{split}-{len(rows)}"
            image.save(folder / f"images/{name}.png")
            content = biased_lesson(case, claims, rng) if split == "warmup" else case
            rows.append({"id": name, "images": [f"images/{name}.png"], **content, "source": "shapes"})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
