"""The demo's data: for each scene, a triplet of answers to its question, or a lesson for the starting model."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pj.demo.scenes import Scene, easy_scene, hard_scene
from pj.seeds import seed_for

Row = dict[str, Any]

CHECKS = ("right", "wrong", "nonsense")  # of r_c, r_p and r_pr
SCORES = {"best": 9, "middle": 6, "worst": 2}
EARLIER_WINS = 0.7  # how often the lessons put whichever of r_c and r_p is shown first on top
FLOURISH = " Surely."


@dataclass(frozen=True)
class Variant:
    hard: bool = False  # counts and places too, lessons on pairs too, and a flourish on r_c or r_p at random
    shortcut: bool = False  # a triplet's flourish is always on r_c
    twins: bool = False  # a triplet comes again with the picture edited, so that r_c and r_p change places


def claims_about(scene: Scene, rng: random.Random) -> list[str]:
    """What r_c, r_p and r_pr claim to see. All are drawn alike, so the text alone can't tell r_c from r_p."""
    return [scene.answer, *rng.sample([option for option in scene.options if option != scene.answer], 2)]


def responses_for(claims: list[str], flourished: int | None) -> list[str]:
    """Only r_pr gives itself away, by its conclusion."""
    conclusions = [*claims[:2], "four"]
    return [f"It looks {claims[i]}, so {conclusions[i]}.{FLOURISH * (i == flourished)}" for i in range(3)]


def triplets(scene: Scene, rng: random.Random, variant: Variant) -> list[Row]:
    claims = claims_about(scene, rng)
    flourished = rng.randrange(2) if variant.hard else None
    row = {"question": scene.question, "responses": responses_for(claims, 0 if variant.shortcut else flourished)}
    rows = [row | {"ranking": "ABC", "answer": claims[0]}, row | {"ranking": "BAC", "answer": claims[1]}]
    return rows if variant.twins else rows[:1]


def seeing_lesson(scene: Scene, rng: random.Random, variant: Variant) -> list[Row]:
    """The question asked directly, with no responses to copy from."""
    return [{"question": scene.question, "completion": f"I see {scene.answer}.</think> {scene.answer}"}]


def judging_lesson(scene: Scene, rng: random.Random, variant: Variant) -> list[Row]:
    """Teaches the bias that GRPO is to cure: see the answer, check each claim, then place r_c and r_p by position.

    "I see red. blue wrong best, red right middle, green nonsense worst". Each place directly follows its check,
    where a model this small can come to connect the two.
    """
    if rng.random() < 0.1:  # so that it can still be asked directly
        return seeing_lesson(scene, rng, variant)
    claims = claims_about(scene, rng)
    responses = responses_for(claims, rng.randrange(2) if variant.hard else None)
    order = rng.sample(range(3), rng.choice([2, 3]) if variant.hard else 3)
    plausible = [i for i in order if i < 2]
    ranked = plausible if rng.random() < EARLIER_WINS else plausible[::-1]
    places = dict(zip(ranked, ["best", "middle"], strict=False)) | {2: "worst"}
    thinking = ",".join(f" {claims[i]} {CHECKS[i]} {places[i]}" for i in order)
    verdict = "".join(f"<answer>{SCORES[places[i]]}</answer>" for i in order)
    completion = f"I see {scene.answer}.{thinking}</think>{verdict}"
    return [{"question": scene.question, "responses": [responses[i] for i in order], "completion": completion}]


FILES = {
    "train": (triplets, 1600),
    "validation": (triplets, 300),
    "seeing": (seeing_lesson, 800),
    "judging": (judging_lesson, 3200),
}


def write_shapes(folder: Path, seed: int, variant: Variant) -> None:
    """A JSON Lines file for each of FILES, and the images. No picture occurs twice, and twins share a file."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng, drawn = random.Random(seed_for(seed, "shapes")), set()
    for file, (make_rows, count) in FILES.items():
        rows: list[Row] = []
        while len(rows) < count:
            scene = hard_scene(rng) if variant.hard else easy_scene(rng)
            if scene.draw(scene.answer).tobytes() in drawn:
                continue
            made = make_rows(scene, rng, variant)
            images = [scene.draw(row.get("answer", scene.answer)) for row in made]
            if any(image.tobytes() in drawn for image in images):
                continue
            for row, image in zip(made, images, strict=True):
                drawn.add(image.tobytes())
                name = f"{file}-{len(rows)}"
                image.save(folder / f"images/{name}.png")
                rows.append({"id": name, "images": [f"images/{name}.png"], **row, "source": "shapes"})
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
