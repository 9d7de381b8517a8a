"""Labelled images as drafts with no responses yet: from class folders, or from rows of image, question and answer."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from pj.data.answers import OPTION, normalized
from pj.data.files import SPLIT_NAMES, as_object, is_unicode, read_rows
from pj.data.images import digest
from pj.data.rows import case_from_row
from pj.data.text_rows import parse_row
from pj.ppjd.draft import Draft, Drop
from pj.ppjd.sources import ANSWER_KEYS, IMAGE_KEYS, QUESTION_KEYS, first_of, with_options
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.storage import catch_disk_errors

MAX_ANSWER_CHARACTERS = 100
HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # how such names begin
SPLIT_OF = dict.fromkeys(["train", "training"], "train")
SPLIT_OF |= dict.fromkeys([*SPLIT_NAMES["validation"], "testing"], "validation")
STRAY, EMPTY = "it is not a photo in a class folder", "the folder holds no photo"
HEIC = "it is in HEIC, which can't be read: convert it to JPEG"


@dataclass
class Example(Draft):
    split: str = ""  # until it is chosen, empty if the source names none
    accepted: list[str] = field(default_factory=list)  # the keys of its right answers, `answer` first

    @property
    def question_key(self) -> str:
        return " ".join(unicodedata.normalize("NFKC", self.question).casefold().split())


def answer_key(answer: str) -> str:
    """The same for "Two", "2" and "2.0"."""
    key = normalized(unicodedata.normalize("NFKC", answer)) or answer
    with suppress(ValueError):
        return repr(float(key))
    return key


def read_folders(root: Path, question: str, classes: list[str]) -> Iterator[Example]:
    """Every file under `root` is accounted for."""
    places, source = list(_places(root)), root.resolve().name
    names = {path.name for path, split in places if split is not None}
    if unknown := set(classes) - names:
        raise UserError(f"{root} has no class {', '.join(sorted(unknown))}. It has {', '.join(sorted(names))}")
    if len(names) == 1:
        raise UserError(f"{root} has only the class {min(names)}. Give as --source the folder that holds the classes")

    for place, split in places:
        if split is not None and classes and place.name not in classes:
            continue
        files = _files_under(place)
        photos = set() if split is None else set(_photos_under(place))
        if not files or (split is not None and not photos):
            yield Example(str(place), source, dropped=Drop(EMPTY))
        for file in files:
            example = Example(str(file), source, file.relative_to(root).as_posix(), question, (file,))
            example.split = split or ""
            if file not in photos:
                example.dropped = Drop(HEIC if file.suffix.lower() in (".heic", ".heif") else STRAY)
            elif not is_unicode(str(file)):
                example.dropped = Drop("its name is not valid Unicode")
            _set_answers(example, [place.name.replace("_", " ")])
            yield example


def _places(root: Path) -> Iterator[tuple[Path, str | None]]:
    """Each class folder with its split, empty if there are none; and each other file or folder with None."""
    entries = sorted(root.iterdir())
    # The name alone won't do: "train" may be a class.
    has_splits = any(_split_named(path) and _holds_folders_of_photos(path) for path in entries)
    for path in entries:
        split = _split_named(path) if has_splits else ""
        for place in (sorted(path.iterdir()) if split else []) or [path]:
            is_class = place.is_dir() and not _is_hidden(place) and (place != path or not has_splits)
            yield place, split if is_class else None


def _split_named(path: Path) -> str | None:
    """As in train, seg_train and Training Set."""
    words = re.findall("[a-z]+", path.name.lower()) if path.is_dir() else []
    return next((SPLIT_OF[word] for word in words if word in SPLIT_OF), None)


def _holds_folders_of_photos(folder: Path) -> bool:
    photos = _photos_under(folder)
    return sum(photo.parent != folder for photo in photos) > len(photos) / 2


def read_labelled_rows(path: Path, question: str | None, images: Path, embedded: Path) -> Iterator[Example]:
    """`question` is for rows that have none. Image paths start at `images`; embedded images are saved in `embedded`."""
    for where, row in read_rows(path):
        example = Example(where, path.stem)
        try:
            _fill(example, {key.lower(): value for key, value in as_object(row).items()}, question, images, embedded)
        except UnusableRow as reason:
            example.dropped = Drop("the row can't be read", str(reason))
        yield example


def _fill(example: Example, row: dict[str, Any], question: str | None, images: Path, embedded: Path) -> None:
    ours = {
        "id": row.get("id"),
        "question": first_of(row, QUESTION_KEYS) or question,
        "images": first_of(row, (*IMAGE_KEYS, "file_name", "filename")),
        "responses": _answers_in(row),  # to be checked as text
    }
    case = case_from_row(ours, -1, images, example.where)
    if not case.images:
        raise UnusableRow("it has no `image`")
    if (split := str(first_of(row, ("split",)) or "").strip().lower()) not in ("", *SPLIT_OF):
        raise UnusableRow(f"its `split` is {split!r}; expected train, validation or test")

    example.id = f"{example.source}-{example.where.rpartition(' ')[2]}" if row.get("id") is None else str(case.id)
    example.source = row["source"] if isinstance(row.get("source"), str) else example.source
    example.question, example.split = with_options(case.question, row), SPLIT_OF.get(split, "")
    if not is_unicode(example.question + example.source):
        raise UnusableRow("it holds half of a surrogate pair, which is not valid Unicode")
    example.images = tuple(_as_file(image, embedded) for image in case.images if isinstance(image, Path | bytes))
    options = OPTION.findall(example.question)
    _set_answers(example, _as_letters(case.responses, options) if len(options) > 1 else list(case.responses))


def _answers_in(row: dict[str, Any]) -> list[Any]:
    """The main one first."""
    answers = []
    for given in (first_of(row, (*ANSWER_KEYS, "label")), first_of(row, ("answers",))):
        is_list_in_a_cell = isinstance(given, str) and re.fullmatch(r"""(?s)\s*\[\s*["'{].*]\s*""", given)
        if is_list_in_a_cell and not isinstance(given := parse_row(given), list):
            raise UnusableRow('its answers are no JSON list, such as ["navy", "blue"]')
        answers += given if isinstance(given, list) else [] if given is None else [given]
    if not answers:
        raise UnusableRow("it has no `answer`")
    if (options := first_of(row, ("options", "choices"))) is not None:
        if not isinstance(options, list | dict):
            raise UnusableRow('its options are no JSON list, such as ["red", "blue"]')
        if type(answers[0]) is int:
            raise UnusableRow("its answer is a number, which may count the options or be one of them: give the letter")
    answers = [answer.get("answer") if isinstance(answer, dict) else answer for answer in answers]  # as VQA has them
    return ["yes" if answer is True else "no" if answer is False else answer for answer in answers[:10]]


def _as_letters(answers: Sequence[str], options: list[tuple[str, str]]) -> list[str]:
    """The answers "B", "(b)", "blue" and "B. blue" are all B."""
    letters: dict[str, str] = {}
    for letter, text in options:
        letters |= {answer_key(form): letter for form in (text, f"{letter}. {text}", f"({letter}) {text}")}
    letters |= {answer_key(letter): letter for letter, _ in options}
    if unknown := [answer for answer in answers if answer_key(answer) not in letters]:
        raise UnusableRow(f"its answer {unknown[0]!r} is none of its options")
    return [letters[answer_key(answer)] for answer in answers]


def _set_answers(example: Example, answers: list[str]) -> None:
    example.answer, example.accepted = " ".join(answers[0].split()), list(map(answer_key, answers))
    if not example.dropped and not 0 < len(example.answer) <= MAX_ANSWER_CHARACTERS:
        example.dropped = Drop(f"its answer is empty, or over {MAX_ANSWER_CHARACTERS} characters")


def _as_file(image: Path | bytes, folder: Path) -> Path:
    if isinstance(image, Path):
        return image
    with catch_disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / digest(image)).write_bytes(image)
    return folder / digest(image)


def _files_under(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    return sorted(Path(folder, name) for folder, _, names in os.walk(place, followlinks=True) for name in names)


def _photos_under(folder: Path) -> list[Path]:
    kinds = Image.registered_extensions()
    return [file for file in _files_under(folder) if file.suffix.lower() in kinds and not _is_hidden(file, folder)]


def _is_hidden(path: Path, under: Path | None = None) -> bool:
    """What an operating system or an editor leaves behind."""
    return any(part.startswith(HIDDEN) for part in path.relative_to(under or path.parent).parts)
