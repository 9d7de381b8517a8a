"""The one image loader: every engine and the trainer get the same upright RGB pixels."""

import base64
import hashlib
import io
import math
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pj.runtime.errors import UnusableRow, UserError, first_line

IMAGE_PIXELS = 178_956_970  # Pillow's own limit, enforced here since another library may switch it off
MAX_IMAGE_BYTES = 2**30
UNSAFE_FORMATS = ("EPS", "IPTC")  # Pillow hands EPS to Ghostscript, and an IPTC file may wrap one
IMAGE_FILE = re.compile(r"(?i)[^\n]{1,1000}\.(jpe?g|png|gif|webp|bmp|tiff?|heic|avif)(\?\S*)?")
OVERSHOOT = 1.25  # resizing and sharpening leave some values a little past white


@dataclass(frozen=True)
class LazyImage:
    """An image that takes no memory until it is loaded."""

    digest: str
    make: Callable[[], Image.Image]
    file_bytes: int = 0  # the encoded size, if it is in an ImageSpool
    read: Callable[[], bytes] | None = None  # reads it from that spool


ImageSource = Path | bytes | Image.Image | LazyImage


def load_image(source: ImageSource) -> Image.Image:
    if isinstance(source, LazyImage):
        return source.make()
    with _opened(source) as image:
        return _upright_rgb(image)


def scaled_down(image: Image.Image, max_pixels: int | None) -> Image.Image:
    scale = math.sqrt(max_pixels / (image.width * image.height)) if max_pixels else 1
    if scale >= 1:
        return image
    return image.resize([max(1, int(side * scale)) for side in image.size], Image.Resampling.BICUBIC)


def plain_jpeg(source: ImageSource) -> bytes | None:
    """Return the file's own bytes, if it is a JPEG that is already upright, and RGB or grey."""
    source = source.read() if isinstance(source, LazyImage) and source.read else source
    if not isinstance(source, Path | bytes):
        return None
    with _opened(source) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L") and is_upright:  # MPO: a phone's JPEG
            return source if isinstance(source, bytes) else source.read_bytes()
    return None


def pixel_count(source: ImageSource) -> int:
    """Count pixels from the header. 0 for a lazy image, or an unreadable one, whose error comes when it is loaded."""
    if isinstance(source, LazyImage):
        return 0
    try:
        with _opened(source) as image:
            return image.width * image.height
    except UnusableRow:
        return 0


def from_base64(text: str) -> bytes | None:
    """Decode an image that is written in bare base64. None for any other text."""
    if len(text) >= 60 and " " not in text[:60]:
        with suppress(ValueError):
            content = base64.b64decode("".join(text.split()), validate=True)
            return content if pixel_count(content) else None
    return None


def leaves(cell: Any) -> Iterator[Any]:
    """Yield a cell's values, however deep in its lists and records."""
    if isinstance(cell, dict):
        cell = list(cell.values())
    if isinstance(cell, list | tuple):
        for inner in cell:
            yield from leaves(inner)
    else:
        yield cell


def looks_like_image(cell: Any) -> bool:
    """Whether a cell holds pictures or names their files."""
    return any(map(_is_image, leaves(cell)))


def _is_image(value: Any) -> bool:
    if isinstance(value, str):
        return bool(IMAGE_FILE.fullmatch(value) or value.startswith("data:image/") or from_base64(value))
    return isinstance(value, Image.Image) or (isinstance(value, bytes) and pixel_count(value) > 0)


def digest(source: ImageSource) -> str:
    """Hash the image's content, whatever its path. Files are not decoded."""
    if isinstance(source, LazyImage):
        return source.digest
    if isinstance(source, Image.Image):
        image = load_image(source)
        source = repr(image.size).encode() + image.tobytes()
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    try:
        status = _stat_regular_file(source)
        return _file_digest(source, status.st_ino, status.st_size, status.st_ctime_ns)
    except FileNotFoundError:
        raise UnusableRow(f"{source} does not exist") from None
    except (OSError, ValueError) as error:
        raise UnusableRow(f"{source} can't be read: {first_line(error)}") from None


def by_digest(sources: Iterable[ImageSource]) -> dict[str, ImageSource]:
    """Key the images by digest. Empty if any can't be read."""
    try:
        return {digest(source): source for source in sources}
    except UnusableRow:
        return {}


def edited(source: ImageSource, edit: Callable[..., Image.Image], *arguments: int | str) -> LazyImage:
    """Edit an image lazily. Saved replies are keyed by `edit`'s name, so rename it if its output changes."""
    recipe = ascii((digest(source), edit.__name__, arguments)).encode()
    return LazyImage(digest(recipe), lambda: edit(load_image(source), *arguments))


class ImageSpool:
    """Keeps embedded images out of memory, in an anonymous temporary file."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        self.file.close()

    def put(self, source: ImageSource) -> ImageSource:
        if not isinstance(source, bytes):
            return source
        start = self.file.tell()
        size = len(source)
        try:
            while self.file.tell() < start + size:
                self.file.write(source[self.file.tell() - start :])
        except OSError as error:
            folder = tempfile.gettempdir()
            raise UserError(f"the data's images don't fit in {folder} ({error}): set TMPDIR to another disk") from None

        def read() -> bytes:
            return os.pread(self.file.fileno(), size, start)

        return LazyImage(digest(source), lambda: load_image(read()), size, read)


@contextmanager
def _opened(source: Path | bytes | Image.Image) -> Iterator[Image.Image]:
    """Open the image without decoding it. A decoding error inside the block also becomes an UnusableRow."""
    name = source if isinstance(source, Path) else "an embedded image"
    try:
        if isinstance(source, Image.Image):  # the caller's own, so it stays open
            yield source
            return
        if isinstance(source, Path):
            _stat_regular_file(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.format in UNSAFE_FORMATS:
                raise ValueError(f"an {image.format} file can hold a program; save it as PNG")
            if image.width * image.height > IMAGE_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over the limit of {IMAGE_PIXELS:,} pixels")
            yield image
    except FileNotFoundError:
        raise UnusableRow(f"{name} does not exist") from None
    except UnidentifiedImageError:
        raise UnusableRow(f"{name} is not in a known image format") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way on a damaged file
        raise UnusableRow(f"{name} can't be read: {first_line(error)}") from None


def _stat_regular_file(path: Path) -> os.stat_result:
    """Check a file before it is opened: reading a pipe, a device or a zero-size /proc file may never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        raise ValueError("it is empty, or is not an ordinary file")
    if status.st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_IMAGE_BYTES:,} bytes")
    return status


@lru_cache(maxsize=2**14)
def _file_digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _upright_rgb(image: Image.Image) -> Image.Image:
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit(image, is_16_bit)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # so that no library downstream acts on the metadata again
    return image


def _to_8_bit(image: Image.Image, is_16_bit: bool) -> Image.Image:
    """Rescale 16-bit, 32-bit or float greyscale. Pillow would clip it to 0..255, leaving it all white or black."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0)
    white = 65535 if is_16_bit else _white_level(float(values.max()), image.mode == "F")
    grey = (values / (white / 255)).round().clip(0, 255).astype(np.uint8)
    grey[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(grey)


def _white_level(brightest: float, is_float: bool) -> float:
    """Guess white in 32-bit greyscale, which fixes none: a common level near the maximum, or else the maximum."""
    lowest, *others = (1, 255, 65535) if is_float else (255, 65535)
    if brightest <= OVERSHOOT * lowest:
        return lowest
    return next((white for white in others if white / 4 <= brightest <= OVERSHOOT * white), brightest)
