"""Read labelled images, from class folders or from rows of image, question and answer."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pj.builders.draft import ANSWER_COLUMNS, Draft, from_row, read_case
from pj.builders.duplicates import is_image_file
from pj.data.answers import OPTION, normalized
from pj.data.cells import Row, as_text, leaves, parse_texts, take
from pj.data.files import read_rows
from pj.data.rows import answer_text
from pj.data.splits import HELD_OUT
from pj.images import ImageSource, digest, file_content
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.storage import writing

MAX_ANSWER_CHARACTERS = 100
HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # name prefixes of what operating systems leave behind
SPLIT_OF = dict.fromkeys(["train", "training"], "train") | dict.fromkeys([*HELD_OUT, "testing"], "validation")


def question_key(example: Draft) -> str:
    return " ".join(example.question.casefold().split())


def answer_key(answer: str) -> str:
    """Give "Two", "2" and "2.0" the same key."""
    key = normalized(unicodedata.normalize("NFKC", answer)) or answer
    with suppress(ValueError):
        return repr(float(key))
    return key


def read_folders(root: Path, question: str | None, classes: set[str]) -> Iterator[Draft]:
    """Yield an example for every file under `root`. Those that aren't photos in a class folder come as dropped."""
    if not question:
        raise UserError(f'{root} is a folder: give the --question that its classes answer, such as "What is this?"')
    walk = os.walk(root, followlinks=True)
    files = sorted(Path(folder, name).relative_to(root) for folder, _, names in walk for name in names)
    photos = {file for file in files if is_image_file(file) and not any(p.startswith(HIDDEN) for p in file.parts)}
    in_splits = [len(file.parts) > 2 for file in photos if _split_named(file.parts[0])]
    level = int(sum(in_splits) > len(in_splits) / 2)  # of the class folders. "train" may itself be a class
    photos = {file for file in photos if len(file.parts) > level + 1 and (not level or _split_named(file.parts[0]))}
    names = {file.parts[level] for file in photos}
    if classes - names or len(names) < 2:
        raise UserError(
            f"{root} has the classes {sorted(names)}, and needs two or more, with any in --classes. "
            "Give as --source the folder that holds a folder for each class"
        )
    for file in files:
        example = Draft(str(root / file), root.resolve().name, file.as_posix(), question, (root / file,))
        if file not in photos:
            example.dropped = UnusableRow("it is not a photo in a class folder, in a format that can be read")
        elif classes and file.parts[level] not in classes:
            continue
        else:
            example.split = _split_named(file.parts[0]) if level else ""
            example.responses = [file.parts[level].replace("_", " ")]
        yield example


def read_file(path: Path, question: str | None, images: Path, embedded: Path) -> Iterator[Draft]:
    """Yield an example for every row. Image paths start at `images`, and embedded images are saved in `embedded`."""
    for where, row in read_rows(path):
        example = from_row(where, path.stem, row, _fill, question, images)
        example.images = tuple(_as_file(image, embedded) for image in example.images)
        yield example


def set_answers(example: Draft) -> None:
    """Take the answers from the responses. Among options, "B", "(b)", "blue" and "B. blue" all become B."""
    answers = example.responses
    as_text(example.where, "its name")
    if len(options := OPTION.findall(example.question)) > 1:
        letters: dict[str, str] = {}
        for letter, text in options:
            letters |= dict.fromkeys(map(answer_key, [text, f"{letter}. {text}", f"({letter}) {text}"]), letter)
        letters |= {answer_key(letter): letter for letter, _ in options}  # which wins over another option's text
        if unknown := [answer for answer in answers if answer_key(answer) not in letters]:
            raise UnusableRow("its answer is none of its options", unknown[0])
        answers = [letters[answer_key(answer)] for answer in answers]
    example.answer = " ".join(answers[0].split())
    example.accepted = list(map(answer_key, answers))
    if not 0 < len(example.answer) <= MAX_ANSWER_CHARACTERS:
        raise UnusableRow(f"its answer is empty, or over {MAX_ANSWER_CHARACTERS} characters")


def _fill(example: Draft, cells: Row, question: str | None, images: Path) -> None:
    """Until `set_answers`, the example's responses are its accepted answers, with the main one first."""
    given = [take(cells, *ANSWER_COLUMNS, "label"), take(cells, "answers")]
    given = [("no", "yes")[cell] if isinstance(cell, bool) else cell for cell in given]
    answers = [answer for text in filter(None, map(answer_text, given)) for answer in parse_texts(text) or [text]]
    if not answers:
        raise UnusableRow("it has no `answer`")
    options = cells.get("options", cells.get("choices"))
    if isinstance(options, str):
        raise UnusableRow('its options are no JSON list, such as ["red", "blue"]')
    if (options or {"a", "b"} <= cells.keys()) and int in map(type, leaves(given)):
        raise UnusableRow("its answer is a number, which could be an option's index or its text: give the letter")
    read_case(example, cells, images, question=take(cells, "question") or question, responses=answers[:1])
    example.responses = [as_text(answer, "its answer") for answer in answers]
    example.split = _split_named(str(cells.get("split")))
    if "split" in cells and not example.split:
        raise UnusableRow(f"its `split` is {cells['split']!r}; expected train, validation or test")


def _split_named(name: str) -> str:
    """Find the split in a name such as train, seg_train or Training Set."""
    return next((SPLIT_OF[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_OF), "")


def _as_file(image: ImageSource, folder: Path) -> Path:
    if isinstance(image, Path):
        return image
    with writing(folder):
        folder.mkdir(exist_ok=True)
        (folder / digest(image)).write_bytes(file_content(image))
    return folder / digest(image)
