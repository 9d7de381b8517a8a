"""Pictures of coloured shapes, each with a question about it."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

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


class Scene(NamedTuple):
    question: str
    options: Sequence[str]
    answer: str
    draw: Callable[[str], Image.Image]  # the picture, changed as little as makes this option the answer


class Outline(NamedTuple):
    x: int
    y: int
    radius: int
    sides: int
    rotation: int


def easy_scene(rng: random.Random) -> Scene:
    """A large shape and a small one, in different colours."""
    large, small = rng.sample(list(COLOURS), 2)
    outlines = [_outline(rng, radius, SIZE) for radius in (rng.randint(18, 24), rng.randint(6, 8))]

    def draw(colour: str) -> Image.Image:
        return _picture(zip(outlines, [colour, large if colour == small else small], [(0, 0)] * 2, strict=True))

    return Scene(WHAT_COLOUR, list(COLOURS), large, draw)


def hard_scene(rng: random.Random) -> Scene:
    """A large shape in one corner, and small ones in up to three others. It asks for a colour, a place or a count."""
    corners, colours = rng.sample(list(CORNERS), 4), rng.choices(list(COLOURS), k=4)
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
    image = Image.new("RGB", (SIZE, SIZE), "gray")  # 0 once normalised; white would drown the shapes
    for (x, y, radius, sides, rotation), colour, (left, top) in shapes:
        ImageDraw.Draw(image).regular_polygon((left + x, top + y, radius), sides, rotation, fill=COLOURS[colour])
    return image
