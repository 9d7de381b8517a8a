"""The one image loader: every engine, server and the trainer get the same upright RGB pixels."""

import hashlib
import io
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pj.runtime.errors import UnusableRow, UserError, first_line

MAX_PIXELS = 178_956_970  # Pillow's own limit, enforced here since another library may switch it off
MAX_BYTES = 2**30
UNSAFE_FORMATS = ("EPS", "IPTC")  # Pillow hands EPS to Ghostscript, and an IPTC file may wrap one
OVERSHOOT = 1.25  # resizing and sharpening leave some values a little past white


@dataclass(frozen=True)
class LazyImage:
    """An image that takes no memory until it is loaded."""

    digest: str
    make: Callable[[], Image.Image | bytes]


ImageSource = Path | bytes | Image.Image | LazyImage


def load_image(source: ImageSource) -> Image.Image:
    with _opened(source) as image:
        is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = _to_8_bit(image, is_16_bit)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    image.info.clear()  # so that no library acts on the metadata again, and no server is sent it
    return image


def scaled_down(image: Image.Image, max_pixels: int | None) -> Image.Image:
    scale = math.sqrt(max_pixels / (image.width * image.height)) if max_pixels else 1
    if scale >= 1:
        return image
    return image.resize([max(1, int(side * scale)) for side in image.size], Image.Resampling.BICUBIC)


def encoded(image: Image.Image, kind: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def file_content(source: ImageSource) -> bytes:
    """Return the bytes of an image that was read from a file, or was embedded in one."""
    content = source.make() if isinstance(source, LazyImage) else source
    assert isinstance(content, Path | bytes)
    return content.read_bytes() if isinstance(content, Path) else content


def pixel_count(source: ImageSource) -> int:
    """Count the pixels from the header alone. An unreadable image has none."""
    try:
        with _opened(source) as image:
            return image.width * image.height
    except UnusableRow:
        return 0


def digest(source: ImageSource) -> str:
    """Hash the image's content, whatever its path. Files are not decoded."""
    if isinstance(source, LazyImage):
        return source.digest
    if isinstance(source, Path):
        with _naming_errors(source):
            return _file_digest(source, source.stat().st_ctime_ns)
    if isinstance(source, Image.Image):
        image = load_image(source)
        source = repr(image.size).encode() + image.tobytes()
    return hashlib.sha256(source).hexdigest()


def by_digest(sources: Iterable[ImageSource]) -> dict[str, ImageSource]:
    """Key the images by digest. The result is empty if any can't be read."""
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
        self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def put(self, source: ImageSource) -> ImageSource:
        if not isinstance(source, bytes):
            return source
        start = self.file.tell()
        try:
            size = self.file.write(source)
            self.file.flush()
        except OSError as error:
            raise UserError(f"the data's images can't be kept ({error}): set TMPDIR to another disk") from None
        return LazyImage(digest(source), lambda: os.pread(self.file.fileno(), size, start))


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Open the image without decoding it. A decoding error inside the block also becomes an UnusableRow."""
    content = source.make() if isinstance(source, LazyImage) else source
    with _naming_errors(content):
        if isinstance(content, Image.Image):  # the caller's own, so it stays open
            yield content
            return
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content) as image:
            if image.format in UNSAFE_FORMATS:
                raise ValueError(f"an {image.format} file can hold a program; save it as PNG")
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            yield image


@contextmanager
def _naming_errors(source: ImageSource) -> Iterator[None]:
    name = source if isinstance(source, Path) else "an embedded image"
    try:
        if isinstance(source, Path) and not 0 < source.stat().st_size <= MAX_BYTES:  # a pipe or a device has size 0
            raise ValueError(f"it is empty, not an ordinary file, or over the limit of {MAX_BYTES:,} bytes")
        yield
    except FileNotFoundError:
        raise UnusableRow(f"{name} does not exist") from None
    except UnidentifiedImageError:
        raise UnusableRow(f"{name} is not in a known image format") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way on a damaged file
        raise UnusableRow(f"{name} can't be read: {first_line(error)}") from None


@lru_cache(maxsize=2**14)
def _file_digest(path: Path, changed_at: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _to_8_bit(image: Image.Image, is_16_bit: bool) -> Image.Image:
    """Rescale deep greyscale, which Pillow would clip to all white or black."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0)
    white = 65535 if is_16_bit else _white_level(float(values.max()), image.mode == "F")
    grey = (values / (white / 255)).round().clip(0, 255).astype(np.uint8)
    grey[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(grey)


def _white_level(brightest: float, is_float: bool) -> float:
    """32-bit greyscale defines no white. Take a common level near the maximum, or else the maximum."""
    lowest, *others = (1, 255, 65535) if is_float else (255, 65535)
    if brightest <= OVERSHOOT * lowest:
        return lowest
    return next((white for white in others if white / 4 <= brightest <= OVERSHOOT * white), brightest)
