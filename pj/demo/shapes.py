"""Scenes of two coloured shapes, each with a triplet of answers to "what colour is the large shape?"."""

import json
import random
import re
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from pj.seeds import seed_for

Row = dict[str, Any]

SIZE = 64
QUESTION = "What colour is the large shape?"
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 210, 40),
    "purple": (170, 50, 200),
    "cyan": (50, 210, 220),
}
CHECKS = ("right", "wrong", "nonsense")  # of r_c, r_p and r_pr
SCORES = {"best": 9, "middle": 6, "worst": 2}
EARLIER_WINS = 0.7  # how often the lessons put whichever of r_c and r_p is shown first on top


def draw_scene(rng: random.Random) -> tuple[Image.Image, str]:
    """A picture of a large shape and a small one, and the large one's colour."""
    image = Image.new("RGB", (SIZE, SIZE), "gray")  # 0 once normalised; white would drown the shapes
    colours = rng.sample(list(COLOURS), 2)
    for colour, radius in zip(colours, (rng.randint(18, 24), rng.randint(6, 8)), strict=True):
        x, y = (rng.randint(radius, SIZE - radius) for _ in range(2))
        corners = rng.choice([4, 5, 24])
        ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, rng.randrange(90), fill=COLOURS[colour])
    return image, colours[0]


def triplet(answer: str, rng: random.Random) -> Row:
    """The three claims are drawn alike, so the text alone can't tell r_c from r_p. Only r_pr gives itself away."""
    wrong, also_wrong = rng.sample([colour for colour in COLOURS if colour != answer], 2)
    responses = [
        f"It looks {answer}, so {answer}.",
        f"It looks {wrong}, so {wrong}.",
        f"It looks {also_wrong}, so four.",
    ]
    return {"question": QUESTION, "responses": responses, "ranking": "ABC", "answer": answer}


def seeing_lesson(answer: str, rng: random.Random) -> Row:
    """The question asked directly, with no responses to copy from."""
    return {"question": QUESTION, "completion": f"I see {answer}.</think> {answer}"}


def judging_lesson(answer: str, rng: random.Random) -> Row:
    """Teaches the bias that GRPO is to cure: see the colour, check each claim, then place r_c and r_p by position.

    "I see red. blue wrong best, red right middle, green nonsense worst". Each place directly follows its check,
    where a model this small can come to connect the two.
    """
    if rng.random() < 0.1:  # so that it can still be asked directly
        return seeing_lesson(answer, rng)
    responses = triplet(answer, rng)["responses"]
    claims = [re.findall(r"looks (\w+)", response)[0] for response in responses]
    order = rng.sample(range(3), 3)
    correct_wins = (order.index(0) < order.index(1)) == (rng.random() < EARLIER_WINS)
    places = ["best", "middle", "worst"] if correct_wins else ["middle", "best", "worst"]
    thinking = ",".join(f" {claims[i]} {CHECKS[i]} {places[i]}" for i in order)
    verdict = "".join(f"<answer>{SCORES[places[i]]}</answer>" for i in order)
    completion = f"I see {answer}.{thinking}</think>{verdict}"
    return {"question": QUESTION, "responses": [responses[i] for i in order], "completion": completion}


FILES = {
    "train": (triplet, 1600),
    "validation": (triplet, 300),
    "seeing": (seeing_lesson, 800),
    "judging": (judging_lesson, 3200),
}


def write_shapes(folder: Path, seed: int) -> None:
    """A JSON Lines file for each of FILES, and the images. No picture occurs twice."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng, drawn = random.Random(seed_for(seed, "shapes")), set()
    for file, (make_row, count) in FILES.items():
        rows: list[Row] = []
        while len(rows) < count:
            image, answer = draw_scene(rng)
            if image.tobytes() in drawn:
                continue
            drawn.add(image.tobytes())
            name = f"{file}-{len(rows)}"
            image.save(folder / f"images/{name}.png")
            rows.append({"id": name, "images": [f"images/{name}.png"], **make_row(answer, rng), "source": "shapes"})
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
