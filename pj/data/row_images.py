"""Find a row's images. One that seems to hold a picture is never judged without it."""

import base64
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from pj.data.conversations import Turn
from pj.data.files import as_list
from pj.data.images import IMAGE_PIXELS, ImageSource, from_base64, leaves, looks_like_image, pixel_count
from pj.data.layouts import SYNONYMS, Row
from pj.data.text_rows import as_texts
from pj.runtime.errors import UnusableRow

KEY_ENDING = r"s?[ _-]?((?P<number>\d+|(?<=[ _-])[a-d])|(path|file|name|filename|url|link|base64|bytes|frame)s?)?"
IMAGE_KEY = re.compile(rf"(?i)(image|img|picture|photo|screenshot|frame){KEY_ENDING}")
SECOND_IMAGE_KEY = re.compile(r"(?i)(edited|output|result|generated|target|chosen|rejected)[ _-]?(image|img)s?")
VIDEO_KEY = re.compile(rf"(?i)video{KEY_ENDING}")
VIDEO_FILE = re.compile(r"(?i)[^\n]{1,1000}\.(mp4|mov|avi|mkv|webm|mpe?g)")
TEXT_KEYS = re.compile(
    r"(?i)question|prompt|query|messages|conversations|answer|caption|chosen|rejected|(res|output)(?!.*(im|vid)).*"
)
MAX_CASE_IMAGES = 256
MAX_CASE_PIXELS = 500_000_000  # summed over a case's images, since they are decoded together


def images_of(row: Row, turns: list[Turn], folder: Path) -> tuple[ImageSource, ...]:
    """Take the images from the messages if they hold them all, and otherwise from the row."""
    entries = [image for turn in turns for image in turn.images]
    if not entries or any(image is None for image in entries):
        entries = as_list(row.get("images") or _image_cell(row) or None)
    if len(entries) > MAX_CASE_IMAGES:
        raise UnusableRow(f"it has {len(entries)} images, over the limit of {MAX_CASE_IMAGES}")
    images = tuple(_image(entry, folder) for entry in entries)
    if len(images) * IMAGE_PIXELS > MAX_CASE_PIXELS:  # so that most cases open no file here
        pixels = sum(map(pixel_count, images))
        if pixels > MAX_CASE_PIXELS:
            raise UnusableRow(f"its images have {pixels:,} pixels, over the limit of {MAX_CASE_PIXELS:,}")
    return images


def images_shown(names: Any, folder: Path) -> tuple[ImageSource, ...]:
    """Take the images that a verdict records."""
    if None in as_list(names):
        raise UnusableRow("its image was embedded, and this file of verdicts lacks it: run sample.py with --out")
    return tuple(_image(name, folder) for name in as_list(names))


def refuse_videos(row: Row) -> None:
    has_image = row.get("images") or row.get("image")  # then a video's file name only says where the picture is from
    for key, value in row.items():
        names_file = not has_image and not TEXT_KEYS.fullmatch(str(key)) and any(map(_is_video, leaves(value)))
        if names_file or (VIDEO_KEY.fullmatch(str(key).strip()) and _holds_something(value)):
            raise UnusableRow(f"it has a video, in `{key}`, and videos can't be judged")


def _is_video(value: Any) -> bool:
    return isinstance(value, str) and bool(VIDEO_FILE.fullmatch(value))


def _image_cell(row: Row) -> Any:
    """Find the images of a row without `images`. If another column seems to hold one too, refuse the row."""
    image = row.get("image")
    if [] in (row.get("images"), image):  # it says that it has none. null, though, is just an empty cell
        return image
    found = None
    for key, value in row.items():
        if key == "image" or not _holds_something(value):
            continue
        match = IMAGE_KEY.fullmatch(str(key).strip())
        if not image and (match or (not TEXT_KEYS.fullmatch(str(key)) and looks_like_image(value))):
            if found or key not in SYNONYMS["images"]:
                raise UnusableRow(f"it would be judged blind, as `{key}` is not read; name that field `images`")
            found = value
        is_another = (match and match["number"]) or (SECOND_IMAGE_KEY.fullmatch(str(key)) and looks_like_image(value))
        if is_another and value != image:
            raise UnusableRow(f"`image` is read, but `{key}` is not; list them all in `images`")
    return image or found


def _holds_something(cell: Any) -> bool:
    return any(isinstance(value, str | ImageSource) and value not in ("", b"", "None", "[]") for value in leaves(cell))


def _image(entry: Any, folder: Path) -> ImageSource:
    if isinstance(entry, dict):
        return _image(entry.get("bytes") or entry.get("path") or entry.get("image"), folder)
    if isinstance(entry, ImageSource):
        return folder / entry if isinstance(entry, Path) else entry
    if not isinstance(entry, str):
        raise UnusableRow("each image must be a path or embedded bytes")
    if re.match(r"data:[^,]*;base64,", entry):
        try:
            return base64.b64decode(entry.partition(",")[2])
        except ValueError:
            raise UnusableRow("an embedded image is not valid base64") from None
    content = from_base64(entry)
    if content:
        return content
    if len(entry) > 1024:
        raise UnusableRow("an image is too long to be a path, and is not the base64 of a picture")
    if re.match(r"(?!file:)\w{2,}://", entry):
        raise UnusableRow(f"the image {entry} is a URL, and those are never fetched: download it and give its path")
    return _image_path(entry.removeprefix("file://"), folder)


def _image_path(name: str, folder: Path) -> Path:
    """Take the path as written if that file exists, and otherwise read its backslashes as separators."""
    around = (
        [folder.parent, folder.parent / "images"] if folder.name == "data" else []
    )  # as sets on the hub are laid out
    for place in (folder, *around):
        if os.path.exists(place / name):  # unlike Path.exists, this never raises
            return place / name
    if PureWindowsPath(name).drive:
        raise UnusableRow(f"the image {name} is on a Windows drive; give its path relative to the file")
    if re.search("[\b\f\n\r\t]", name):
        raise UnusableRow(f"the image {name!r} holds a control character; in JSON, write each backslash twice")
    return folder / name.replace("\\", "/")


def own_columns(row: Row) -> Row:
    """Copy the row without its embedded images, which would fill the memory. A conversation keeps its words."""
    own = {}
    for key, cell in getattr(row, "as_typed", row).items():
        if not any(map(_is_embedded, leaves(cell))):
            own[key] = cell
        elif any(isinstance(entry, dict) and entry.keys() & {"role", "from", "type"} for entry in as_list(cell)):
            own[key] = _without_embedded(cell)
    return own


def _without_embedded(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _without_embedded(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [_without_embedded(value) for value in cell]
    return None if _is_embedded(cell) else cell


def _is_embedded(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, ImageSource) and not isinstance(value, Path)
    if len(value) <= 1024:
        return False
    entries = as_texts(value) or [value]  # a table's cell may list several
    return any(entry.lstrip().startswith("data:image/") or from_base64(entry.strip()) for entry in entries)
