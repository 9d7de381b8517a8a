"""Find a row's images. A row that holds a picture is never judged without it."""

import base64
import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image

from pj.data.cells import SYNONYMS, Row, TableRow, as_list, leaves, parse_texts, take
from pj.data.conversations import Turn
from pj.data.files import leaves_download
from pj.images import ImageSource, pixel_count
from pj.runtime.errors import UnusableRow

MEDIA_FILE = re.compile(r"(?i)[^\n]{1,1000}\.(jpe?g|png|gif|webp|bmp|tiff?|heic|avif|mp4|mov|avi|mkv|webm)(\?\S*)?")
MEDIA_COLUMN = re.compile(r"(image|img|picture|photo|screenshot|video)s?([ _-]?(path|file|name|url|link)s?)?")
MEDIA_MARK = re.compile(r"<(image[ _]?\d*|img|video)>")
MAX_IMAGES = 256  # in a case
MAX_PIXELS = 500_000_000  # summed over a case's images, since they are decoded together


def take_images(cells: Row, turns: list[Turn], folder: Path) -> tuple[ImageSource, ...]:
    """Take the images from the messages if they hold them all, and otherwise from the first column that has any."""
    columns = [take({name: cells.pop(name)}, name) for name in SYNONYMS["images"] if name in cells]
    parts = [image for turn in turns for image in turn.images]
    entries = parts if parts and None not in parts else as_list(next((c for c in columns if c != ""), None))
    is_declared = columns[:1] == [[]]  # the row says that it has none
    marks = [match[0] for turn in turns if turn.role == "user" and (match := MEDIA_MARK.search(turn.text))]
    if len(parts) > len(entries) or "<video>" in marks or (marks and not entries and not is_declared):
        raise UnusableRow(f"its question marks a picture or a video {marks[:1]} that the row's `images` don't give")
    if len(entries) > MAX_IMAGES:
        raise UnusableRow(f"it has {len(entries)} images, over the limit of {MAX_IMAGES}")
    images = tuple(_image(entry, folder) for entry in entries)
    if outside := [image for image in images if isinstance(image, Path) and leaves_download(image, folder)]:
        raise UnusableRow(f"its image {outside[0]} is outside the downloaded data set")
    if len(images) > 2 and (pixels := sum(map(pixel_count, images))) > MAX_PIXELS:  # two can't exceed it
        raise UnusableRow(f"its images have {pixels:,} pixels, over the limit of {MAX_PIXELS:,}")
    return images


def refuse_unread_pictures(unread: Row, has_images: bool) -> None:
    """Beside a row's own images, only a column that is named for images or videos counts."""
    for name, cell in unread.items():
        is_named = MEDIA_COLUMN.fullmatch(name) and any(isinstance(v, str) and v not in "None[]" for v in leaves(cell))
        if (is_named or holds_picture(cell)) and (not has_images or re.search("image|img|video", name)):
            raise UnusableRow(
                f"`{name}` seems to hold a picture or a video, and is not read. "
                'Name all pictures in `images`, or give "images": []'
            )


def holds_picture(cell: Any) -> bool:
    return any(is_embedded(value) or (isinstance(value, str) and MEDIA_FILE.fullmatch(value)) for value in leaves(cell))


def is_embedded(value: Any) -> bool:
    if isinstance(value, str):
        entries = parse_texts(value) or [value]  # a table's cell may list several
        return any(entry.lstrip().startswith("data:image/") or _from_base64(entry) for entry in entries)
    return isinstance(value, bytes | Image.Image)


def without_embedded(cell: Any) -> Any:
    """Copy a row with None for each embedded image, since those would fill the memory."""
    if isinstance(cell, dict):
        return (TableRow if isinstance(cell, TableRow) else dict)(
            (key, without_embedded(value)) for key, value in cell.items()
        )
    if isinstance(cell, list | tuple):
        return list(map(without_embedded, cell))
    return None if is_embedded(cell) else cell


def _from_base64(text: str) -> bytes | None:
    if len(text) >= 60 and " " not in text.lstrip()[:60]:
        with suppress(ValueError):
            content = base64.b64decode("".join(text.split()), validate=True)
            return content if pixel_count(content) else None
    return None


def _image(entry: Any, folder: Path) -> ImageSource:
    if isinstance(entry, dict):
        return _image(next(filter(None, map(entry.get, ("bytes", "path", "image", "url"))), None), folder)
    if isinstance(entry, ImageSource):
        return folder / entry if isinstance(entry, Path) else entry
    if not isinstance(entry, str):
        raise UnusableRow("each image must be a path or embedded bytes. A file of verdicts keeps those only with --out")
    if content := _from_base64(re.sub(r"^\s*data:[^,]*;base64,", "", entry)):
        return content
    if len(entry) > 1024 or entry.startswith("data:"):
        raise UnusableRow("an image is too long to be a path, and is not the base64 of a picture")
    if re.match(r"(?!file:)\w{2,}://", entry):
        raise UnusableRow(f"the image {entry} is a URL, and those are never fetched: download it and give its path")
    name = entry.strip().removeprefix("file://")
    places = [folder, folder.parent, folder.parent / "images"] if folder.name == "data" else [folder]  # as on the hub
    for place in places:
        if os.path.exists(place / name):  # unlike Path.exists, this never raises
            return place / name
    if PureWindowsPath(name).drive or not name.isprintable():
        raise UnusableRow(f"the image {name!r} must be a path from the file's folder, in JSON with no single backslash")
    return folder / name.replace("\\", "/")
