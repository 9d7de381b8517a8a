"""Labelled images as drafts with no responses yet: from class folders, or from rows of image, question and answer."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from pj.answers import OPTION, normalized
from pj.cases import case_from_row
from pj.errors import UnusableRow, UserError
from pj.files import SPLIT_NAMES, as_object, is_unicode, read_rows
from pj.images import digest
from pj.ppjd.draft import Draft, Drop
from pj.ppjd.sources import ANSWER_KEYS, IMAGE_KEYS, QUESTION_KEYS, first_of, with_options
from pj.storage import writing

MAX_ANSWER_CHARACTERS = 100
SPLIT_OF = dict.fromkeys(["train", "training"], "train")
SPLIT_OF |= dict.fromkeys([*SPLIT_NAMES["validation"], "testing"], "validation")
STRAY, EMPTY = "it is not a photo in a class folder", "the folder holds no photo"


@dataclass
class Example(Draft):
    split: str = ""  # until it is chosen, empty if the source names none
    accepted: list[str] = field(default_factory=list)  # the keys of its right answers, `answer` first


def answer_key(answer: str) -> str:
    """The same for "Two", "2" and "2.0"."""
    key = normalized(answer) or answer
    with suppress(ValueError):
        return repr(float(key))
    return key


def read_folders(root: Path, question: str, classes: list[str]) -> Iterator[Example]:
    """Every file under `root` is accounted for. A class may be called "train": a split holds folders, not photos."""
    has_splits = any(
        SPLIT_OF.get(path.name.lower()) == "train" and path.is_dir() and not any(map(_is_photo, path.iterdir()))
        for path in root.iterdir()
        if path.is_dir() and any(inner.is_dir() for inner in path.iterdir())
    )
    places: list[tuple[Path, str | None]] = [(path, "") for path in sorted(root.iterdir())]  # each with its split
    if has_splits:
        places = []
        for path in sorted(root.iterdir()):
            split = SPLIT_OF.get(path.name.lower()) if path.is_dir() else None
            places += [(inner, split) for inner in sorted(path.iterdir()) or [path]] if split else [(path, None)]
    names = {path.name for path, split in places if split is not None and path.is_dir() and not _is_hidden(path)}
    if unknown := set(classes) - names:
        raise UserError(f"{root} has no class {', '.join(sorted(unknown))}. It has {', '.join(sorted(names))}")

    for place, split in places:
        is_class = split is not None and place.name in names and place.is_dir()
        if is_class and classes and place.name not in classes:
            continue
        files = _files_under(place)
        photos = {file for file in files if is_class and _is_photo(file) and not _is_hidden(file, place)}
        if is_class and not photos:
            yield Example(str(place), root.name, dropped=Drop(EMPTY))
        for file in files:
            example = Example(
                str(file), root.name, file.relative_to(root).as_posix(), question, (file,), split=split or ""
            )
            if file not in photos:
                example.dropped = Drop(STRAY)
            elif not is_unicode(str(file)):
                example.dropped = Drop("its name is not valid Unicode")
            _set_answers(example, [place.name.replace("_", " ")])
            yield example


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
    answers = first_of(row, (*ANSWER_KEYS, "answers"))
    if answers is None:
        raise UnusableRow("it has no `answer`")
    answers = answers[:10] if isinstance(answers, list) else [answers]
    ours = {
        "id": row.get("id"),
        "question": first_of(row, QUESTION_KEYS) or question,
        "images": first_of(row, (*IMAGE_KEYS, "file_name")),
        "responses": ["yes" if a is True else "no" if a is False else a for a in answers],  # to be checked as text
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
    letters = {answer_key(text): letter for letter, text in OPTION.findall(example.question)}
    _set_answers(example, [letters.get(answer_key(answer), answer) for answer in case.responses])


def _set_answers(example: Example, answers: list[str]) -> None:
    example.answer, example.accepted = " ".join(answers[0].split()), list(map(answer_key, answers))
    if not example.dropped and not 0 < len(example.answer) <= MAX_ANSWER_CHARACTERS:
        example.dropped = Drop(f"its answer is empty, or over {MAX_ANSWER_CHARACTERS} characters")


def _as_file(image: Path | bytes, folder: Path) -> Path:
    if isinstance(image, Path):
        return image
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / digest(image)).write_bytes(image)
    return folder / digest(image)


def _files_under(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    return sorted(Path(folder, name) for folder, _, names in os.walk(place, followlinks=True) for name in names)


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in Image.registered_extensions() and not _is_hidden(path)


def _is_hidden(path: Path, under: Path | None = None) -> bool:
    """What an operating system or an editor leaves behind."""
    return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(under or path.parent).parts)
