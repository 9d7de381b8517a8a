"""The one image loader: every engine and the trainer get the same upright RGB pixels."""

import hashlib
import io
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from pj.errors import UnusableRow, first_line


@dataclass(frozen=True)
class LazyImage:
    """Takes no memory until it is loaded."""

    digest: str
    make: Callable[[], Image.Image]
    file_bytes: int = 0  # of one that is on a shelf


ImageSource = Path | bytes | Image.Image | LazyImage


def load_image(source: ImageSource) -> Image.Image:
    if isinstance(source, LazyImage):
        return source.make()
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


def digest(source: ImageSource) -> str:
    """Tells images apart by their content, wherever they lie, and without decoding a file."""
    if isinstance(source, LazyImage):
        return source.digest
    if isinstance(source, Image.Image):
        image = load_image(source)
        source = repr(image.size).encode() + image.tobytes()
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    try:
        status = source.stat()
        return _file_digest(source, status.st_ino, status.st_size, status.st_ctime_ns)
    except FileNotFoundError:
        raise UnusableRow(f"{source} does not exist") from None
    except (OSError, ValueError) as error:
        raise UnusableRow(f"{source} can't be read: {first_line(error)}") from None


def by_digest(sources: Iterable[ImageSource]) -> dict[str, ImageSource]:
    """Empty if any of them can't be read."""
    try:
        return {digest(source): source for source in sources}
    except UnusableRow:
        return {}


def edited(source: ImageSource, edit: Callable[..., Image.Image], *arguments: int | str) -> LazyImage:
    """Saved replies know an edit by its name, so one that comes to draw something else must be renamed."""
    recipe = ascii((digest(source), edit.__name__, arguments)).encode()
    return LazyImage(digest(recipe), lambda: edit(load_image(source), *arguments))


class Shelf:
    """Keeps embedded images out of memory, in a nameless file that goes when the process does."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def __del__(self) -> None:
        self.file.close()

    def put(self, source: ImageSource) -> ImageSource:
        if not isinstance(source, bytes):
            return source
        start, size = self.file.tell(), self.file.write(source)
        self.file.flush()
        return LazyImage(digest(source), lambda: load_image(os.pread(self.file.fileno(), size, start)), size)


@lru_cache(maxsize=2**14)
def _file_digest(path: Path, *version: int) -> str:
    return digest(path.read_bytes())


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting directly would clip everything over 255 to white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # so that no library downstream acts on the metadata again
    return image
