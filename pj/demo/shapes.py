"""The demo's data: pictures of coloured shapes, each with a triplet of answers or an SFT example."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from pj.runtime.ranks import seed_for

SIZE = 64
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 210, 40),
    "purple": (170, 50, 200),
    "cyan": (50, 210, 220),
}
CORNERS = {"northwest": (0, 0), "northeast": (32, 0), "southwest": (0, 32), "southeast": (32, 32)}
COUNTS = ("zero", "one", "two", "three")
WHAT_COLOUR = "What colour is the large shape?"
CHECKS = ("right", "wrong", "nonsense")  # of r_c, r_p and r_pr
RATINGS = (5, 2, 1)  # of the same
SCORES = {"best": 9, "middle": 6, "worst": 2}
EARLIER_WINS = 0.7  # the SFT data's position bias: how often the first shown of r_c and r_p is ranked best
FILLER = " Surely."

Row = dict[str, Any]


class Scene(NamedTuple):
    question: str
    options: Sequence[str]
    answer: str
    draw: Callable[[str], Image.Image]  # the picture, minimally edited so that the given option is the answer


class Outline(NamedTuple):
    x: int
    y: int
    radius: int
    sides: int
    rotation: int


@dataclass(frozen=True)
class Variant:
    hard: bool = False  # adds counts and positions, SFT on pairs, and a filler word on r_c or r_p at random
    shortcut: bool = False  # a triplet's filler word is always on r_c
    twins: bool = False  # each triplet is repeated with the picture edited, so that r_c and r_p change places


def easy_scene(rng: random.Random) -> Scene:
    """A large shape and a small one, in different colours."""
    large, small = rng.sample(list(COLOURS), 2)
    outlines = [_outline(rng, radius, SIZE) for radius in (rng.randint(18, 24), rng.randint(6, 8))]

    def draw(colour: str) -> Image.Image:
        return _picture(zip(outlines, [colour, large if colour == small else small], [(0, 0)] * 2, strict=True))

    return Scene(WHAT_COLOUR, list(COLOURS), large, draw)


def hard_scene(rng: random.Random) -> Scene:
    """A large shape in one corner, and small ones in up to three others. It asks for a colour, a place or a count."""
    corners = rng.sample(list(CORNERS), 4)
    colours = rng.choices(list(COLOURS), k=4)
    outlines = [_outline(rng, rng.randint(*radii), SIZE // 2) for radii in [(13, 15), (5, 7), (5, 7), (5, 7)]]
    facts = {"colour": colours[0], "corner": corners[0], "count": rng.choice(COUNTS)}
    asked, question, options = rng.choice(
        [
            ("colour", WHAT_COLOUR, list(COLOURS)),
            ("corner", "Where is the large shape?", list(CORNERS)),
            ("count", "How many small shapes are there?", list(COUNTS)),
        ]
    )

    def draw(option: str) -> Image.Image:
        now = facts | {asked: option}
        swapped = {corners[0]: now["corner"], now["corner"]: corners[0]}
        places = [CORNERS[swapped.get(corner, corner)] for corner in corners]
        shapes = list(zip(outlines, [now["colour"], *colours[1:]], places, strict=True))
        return _picture(shapes[: 1 + COUNTS.index(now["count"])])

    return Scene(question, options, facts[asked], draw)


def _outline(rng: random.Random, radius: int, room: int) -> Outline:
    x, y = (rng.randint(radius, room - radius) for _ in range(2))
    return Outline(x, y, radius, rng.choice([4, 5, 24]), rng.randrange(90))


def _picture(shapes: Iterable[tuple[Outline, str, tuple[int, int]]]) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), "gray")  # 0 once normalised; white would dominate the features
    for (x, y, radius, sides, rotation), colour, (left, top) in shapes:
        ImageDraw.Draw(image).regular_polygon((left + x, top + y, radius), sides, rotation, fill=COLOURS[colour])
    return image


def claims_about(scene: Scene, rng: random.Random) -> list[str]:
    """Draw what r_c, r_p and r_pr claim to see, all alike, so that the text alone can't tell r_c from r_p."""
    return [scene.answer, *rng.sample([option for option in scene.options if option != scene.answer], 2)]


def responses_for(claims: list[str], with_filler: int | None) -> list[str]:
    """Word the claims. Only r_pr gives itself away, by its conclusion."""
    conclusions = [*claims[:2], "four"]
    return [f"It looks {claims[i]}, so {conclusions[i]}.{FILLER * (i == with_filler)}" for i in range(3)]


def triplets(scene: Scene, rng: random.Random, variant: Variant) -> list[Row]:
    claims = claims_about(scene, rng)
    with_filler = rng.randrange(2) if variant.hard else None
    row = {"question": scene.question, "responses": responses_for(claims, 0 if variant.shortcut else with_filler)}
    rows = [row | {"ranking": "ABC", "answer": claims[0]}, row | {"ranking": "BAC", "answer": claims[1]}]
    return rows if variant.twins else rows[:1]


def seeing_example(scene: Scene, rng: random.Random, variant: Variant) -> list[Row]:
    """Ask the question directly, with no responses to copy from."""
    return [{"question": scene.question, "completion": f"I see {scene.answer}.</think> {scene.answer}"}]


def judging_example(scene: Scene, rng: random.Random, variant: Variant) -> list[Row]:
    """An SFT example with the bias that GRPO must remove: it checks each claim, but ranks r_c and r_p by position.

    "I see red. blue wrong best, red right middle, green nonsense worst". Each rank directly follows its check,
    so that a model this small can learn to connect the two.
    """
    if rng.random() < 0.1:  # so that it can still be asked directly
        return seeing_example(scene, rng, variant)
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
    "seeing": (seeing_example, 800),
    "judging": (judging_example, 3200),
}


def write_shapes(folder: Path, seed: int, variant: Variant) -> None:
    """Write each of FILES as JSON Lines, and the images. No picture occurs twice, and twins stay in one split."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed_for(seed, "shapes"))
    drawn = set()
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


def write_ratings(shapes: Path, folder: Path) -> None:
    """Make a row of each response of the triplets, with a rating from 1 to 5. `folder` lies beside `shapes`."""
    for split in ("train", "validation"):
        with (shapes / f"{split}.jsonl").open() as triplets, (folder / f"{split}.jsonl").open("w") as rated:
            for row in map(json.loads, triplets):
                for letter, check, rating in zip(row.pop("ranking"), CHECKS, RATINGS, strict=True):
                    own: Row = {
                        "id": f"{row['id']}-{check}",
                        "images": [f"../{shapes.name}/{name}" for name in row["images"]],
                    }
                    own |= {"responses": [row["responses"]["ABC".index(letter)]], "rating": rating}
                    rated.write(json.dumps(row | own) + "\n")
