"""The one image loader: every engine and the trainer get the same upright RGB pixels."""

import io
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from pj.errors import UnusableRow, first_line

ImageSource = Path | bytes | Image.Image


def load_image(source: ImageSource) -> Image.Image:
    name = source if isinstance(source, Path) else "an embedded image"
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return _upright_rgb(image)
    except FileNotFoundError:
        raise UnusableRow(f"{name} does not exist") from None
    except UnidentifiedImageError:
        raise UnusableRow(f"{name} is not in a known image format") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnusableRow(f"{name} can't be read: {first_line(error)}") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting directly would clip everything over 255 to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # so that no library downstream acts on the metadata again
    return image
