"""Read labelled images, from class folders or from rows of image, question and answer."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from pj.builders.draft import Draft
from pj.builders.rows import from_row, require_unicode, with_options, without_empty
from pj.data.answers import OPTION, normalized
from pj.data.files import as_list, is_unicode, read_rows
from pj.data.images import digest
from pj.data.layouts import BUILDERS_QUESTION, SYNONYMS, Row, first
from pj.data.rows import case_from_row
from pj.data.splits import SPLIT_NAMES
from pj.data.text_rows import parse_row
from pj.runtime.errors import UnusableRow, UserError, first_line
from pj.runtime.storage import catch_disk_errors

MAX_ANSWER_CHARACTERS = 100
HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # name prefixes of what operating systems leave behind
SPLIT_OF = dict.fromkeys(["train", "training"], "train")
SPLIT_OF |= dict.fromkeys([*SPLIT_NAMES["validation"], "testing"], "validation")
STRAY = "it is not a photo in a class folder"
EMPTY = "the folder holds no photo"
HEIC = "it is in HEIC, which can't be read: convert it to JPEG"


@dataclass
class Example(Draft):
    answer: str = ""
    split: str = ""  # empty until assigned, unless the source names one
    accepted: list[str] = field(default_factory=list)  # the answer_key of each correct answer, `answer` first

    @property
    def question_key(self) -> str:
        return " ".join(unicodedata.normalize("NFKC", self.question).casefold().split())


def answer_key(answer: str) -> str:
    """Give "Two", "2" and "2.0" the same key."""
    key = normalized(unicodedata.normalize("NFKC", answer)) or answer
    with suppress(ValueError):
        return repr(float(key))
    return key


def read_examples(
    source: Path, question: str | None, classes: Sequence[str], images: Path | None, embedded: Path
) -> list[Example]:
    """Read a folder or a file. A file's image paths start at `images`, and its embedded images go to `embedded`."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder. Check the path")
    if not source.is_dir():
        if classes:
            raise UserError(f"--classes is for a folder of class folders, and {source} is a file")
        examples = [
            from_row(Example(where, source.stem), row, _fill, question, images or source.parent, embedded)
            for where, row in read_rows(source)
        ]
        if not examples:
            raise UserError(f"{source} has no rows")
        return examples
    if not question or not question.strip():
        raise UserError(f'{source} is a folder: give the --question that its classes answer, such as "What is this?"')
    try:
        return list(_read_folders(source, question, {name.rstrip("/") for name in classes}))
    except OSError as error:
        raise UserError(f"{source} can't be read: {first_line(error)}") from None


def _read_folders(root: Path, question: str, classes: set[str]) -> Iterator[Example]:
    """Yield an example for every file under `root`. Those that aren't photos in a class folder come as dropped."""
    entries = list(_entries(root))
    source = root.resolve().name
    names = {path.name for path, split in entries if split is not None}
    if classes - names:
        raise UserError(f"{root} has no class {', '.join(sorted(classes - names))}. It has {', '.join(sorted(names))}")
    if len(names) == 1:
        raise UserError(f"{root} has only the class {min(names)}. Give as --source the folder that holds the classes")

    for entry, split in entries:
        if split is not None and classes and entry.name not in classes:
            continue
        files = _files_under(entry)
        photos = {file for file in files if split is not None and _is_photo(file, entry)}
        if not files or (split is not None and not photos):
            yield Example(str(entry), source, dropped=UnusableRow(EMPTY))
        for file in files:
            example = Example(str(file), source, file.relative_to(root).as_posix(), question, (file,))
            example.split = split or ""
            if file not in photos:
                example.dropped = UnusableRow(HEIC if file.suffix.lower() in (".heic", ".heif") else STRAY)
            elif not is_unicode(str(file)):
                example.dropped = UnusableRow("its name is not valid Unicode")
            _set_answers(example, [entry.name.replace("_", " ")])
            yield example


def _entries(root: Path) -> Iterator[tuple[Path, str | None]]:
    """Yield each class folder with its split ("" if there are no splits), and any other path with None."""
    children = sorted(root.iterdir())
    # A folder's name doesn't prove it a split: "train" may be a class.
    has_splits = any(_split_named(path) and _holds_folders_of_photos(path) for path in children)
    for path in children:
        split = _split_named(path) if has_splits else ""
        for entry in (sorted(path.iterdir()) if split else []) or [path]:
            is_class = entry.is_dir() and not entry.name.startswith(HIDDEN) and (entry != path or not has_splits)
            yield entry, split if is_class else None


def _split_named(path: Path) -> str | None:
    """Find the split in a folder name such as train, seg_train or Training Set."""
    words = re.findall("[a-z]+", path.name.lower()) if path.is_dir() else []
    return next((SPLIT_OF[word] for word in words if word in SPLIT_OF), None)


def _holds_folders_of_photos(folder: Path) -> bool:
    photos = [file for file in _files_under(folder) if _is_photo(file, folder)]
    return sum(photo.parent != folder for photo in photos) > len(photos) / 2


def _files_under(entry: Path) -> list[Path]:
    if not entry.is_dir():
        return [entry]
    return sorted(Path(folder, name) for folder, _, names in os.walk(entry, followlinks=True) for name in names)


def _is_photo(file: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(HIDDEN) for part in file.relative_to(folder).parts)
    return file.suffix.lower() in Image.registered_extensions() and not is_hidden


def _fill(example: Example, row: Row, question: str | None, images: Path, embedded: Path) -> None:
    cells = without_empty(row)
    fields = {
        "id": row.get("id"),
        "question": first(cells, BUILDERS_QUESTION) or question or first(cells, SYNONYMS["question"]),
        "images": first(cells, SYNONYMS["images"]),
        "responses": _answers_in(cells),  # so that they are checked as text
    }
    case = case_from_row(fields, -1, images, example.where)
    if not case.images:
        raise UnusableRow("it has no `image`")
    split = str(first(cells, ["split"]) or "").strip().lower()
    if split and split not in SPLIT_OF:
        raise UnusableRow(f"its `split` is {split!r}; expected train, validation or test")

    example.id = f"{example.source}-{example.where.rpartition(' ')[2]}" if row.get("id") is None else str(case.id)
    example.source = row["source"] if isinstance(row.get("source"), str) else example.source
    example.question = with_options(case.question, cells)
    example.split = SPLIT_OF.get(split, "")
    require_unicode(example.question + example.source)
    example.images = tuple(_as_file(image, embedded) for image in case.images if isinstance(image, Path | bytes))
    options = OPTION.findall(example.question)
    _set_answers(example, _as_letters(case.responses, options) if len(options) > 1 else list(case.responses))


def _answers_in(cells: Row) -> list[Any]:
    """List all accepted answers, the main one first."""
    answers = []
    for given in (first(cells, [*SYNONYMS["answer"], "label"]), first(cells, ["answers"])):
        if isinstance(given, str) and re.fullmatch(r"""(?s)\s*\[\s*["'{].*]\s*""", given):  # a list in a table's cell
            given = parse_row(given)
            if not isinstance(given, list):
                raise UnusableRow('its answers are no JSON list, such as ["navy", "blue"]')
        answers += as_list(given)
    if not answers:
        raise UnusableRow("it has no `answer`")
    options = first(cells, SYNONYMS["options"])
    if options is not None:
        if not isinstance(options, list | dict):
            raise UnusableRow('its options are no JSON list, such as ["red", "blue"]')
        if type(answers[0]) is int:
            raise UnusableRow("its answer is a number, which could be an option's index or its text: give the letter")
    answers = [answer.get("answer") if isinstance(answer, dict) else answer for answer in answers]  # as VQA has them
    return ["yes" if answer is True else "no" if answer is False else answer for answer in answers[:10]]


def _as_letters(answers: Sequence[str], options: list[tuple[str, str]]) -> list[str]:
    """Turn each answer into its option's letter: "B", "(b)", "blue" and "B. blue" are all B."""
    letters: dict[str, str] = {}
    for letter, text in options:
        letters |= {answer_key(form): letter for form in (text, f"{letter}. {text}", f"({letter}) {text}")}
    letters |= {answer_key(letter): letter for letter, _ in options}
    for answer in answers:
        if answer_key(answer) not in letters:
            raise UnusableRow(f"its answer {answer!r} is none of its options")
    return [letters[answer_key(answer)] for answer in answers]


def _set_answers(example: Example, answers: list[str]) -> None:
    example.answer = " ".join(answers[0].split())
    example.accepted = list(map(answer_key, answers))
    if not example.dropped and not 0 < len(example.answer) <= MAX_ANSWER_CHARACTERS:
        example.dropped = UnusableRow(f"its answer is empty, or over {MAX_ANSWER_CHARACTERS} characters")


def _as_file(image: Path | bytes, folder: Path) -> Path:
    if isinstance(image, Path):
        return image
    with catch_disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / digest(image)).write_bytes(image)
    return folder / digest(image)
