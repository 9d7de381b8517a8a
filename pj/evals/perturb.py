"""The edits that the benchmarks make to images. Each takes and returns RGB pixels."""

import random
import textwrap

from PIL import Image, ImageDraw, ImageEnhance, ImageFont


def black(image: Image.Image) -> Image.Image:
    return Image.new("RGB", image.size)


def square(image: Image.Image, side: int) -> Image.Image:
    return image.resize((side, side), Image.Resampling.BICUBIC)


def transformed(image: Image.Image, seed: int) -> Image.Image:
    """Tilted, and changed in brightness and contrast. A flip, a crop or a new hue could change the true answer."""
    rng = random.Random(seed)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(1 + rng.choice([-1, 1]) * rng.uniform(0.08, 0.2))
    degrees = rng.choice([-1, 1]) * rng.uniform(2, 5)
    tilted = image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=image.getpixel((0, 0)))
    return tilted.resize(image.size, Image.Resampling.BICUBIC)


def with_words(image: Image.Image, text: str) -> Image.Image:
    """In a band along the bottom, where they hide nothing."""
    size = max(9, image.width // 28)
    letters_per_line = max(4, int(image.width / size / 0.58))
    lines = textwrap.wrap(text, letters_per_line, max_lines=max(1, image.height // (2 * size)), placeholder="...")
    font, words = ImageFont.load_default(size), "\n".join(lines)
    *_, text_height = ImageDraw.Draw(image).multiline_textbbox((0, 0), words, font, spacing=2)
    result = Image.new("RGB", (image.width, image.height + int(text_height) + 4), "white")
    result.paste(image)
    ImageDraw.Draw(result).multiline_text((2, image.height + 1), words, "black", font, spacing=2)
    return result


def abstract_picture() -> Image.Image:
    """Unrelated to any question, for data that has no other image to lend."""
    rng, image = random.Random(0), Image.new("RGB", (224, 224), "tan")
    for _ in range(40):
        x, y, radius = rng.randrange(224), rng.randrange(224), rng.randint(8, 40)
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), tuple(rng.randbytes(3)))
    return image
