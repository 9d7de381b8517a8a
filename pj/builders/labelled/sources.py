"""Read labelled images, from class folders or from rows of image, question and answer."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pj.builders.draft import ANSWER_COLUMNS, Draft, apply, from_row, read_question
from pj.builders.duplicates import is_image_file
from pj.data.answers import OPTION, normalized
from pj.data.cells import SYNONYMS, Row, as_list, as_text, parse_texts, take
from pj.data.files import read_rows
from pj.data.splits import HELD_OUT
from pj.images import digest, file_content
from pj.runtime.errors import UnusableRow, UserError
from pj.runtime.storage import writing

MAX_ANSWER_CHARACTERS = 100
HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # name prefixes of what operating systems leave behind
SPLIT_OF = dict.fromkeys(["train", "training"], "train") | dict.fromkeys([*HELD_OUT, "testing"], "validation")


def question_key(example: Draft) -> str:
    return " ".join(unicodedata.normalize("NFKC", example.question).casefold().split())


def answer_key(answer: str) -> str:
    """Give "Two", "2" and "2.0" the same key."""
    key = normalized(unicodedata.normalize("NFKC", answer)) or answer
    with suppress(ValueError):
        return repr(float(key))
    return key


def read_examples(
    source: Path, question: str | None, classes: Sequence[str], images: Path | None, embedded: Path
) -> list[Draft]:
    """Read a folder or a file. A file's image paths start at `images`, and its embedded images go to `embedded`."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder. Check the path")
    if source.is_dir() and not (question or "").strip():
        raise UserError(f'{source} is a folder: give the --question that its classes answer, such as "What is this?"')
    if classes and not source.is_dir():
        raise UserError(f"--classes is for a folder of class folders, and {source} is a file")
    if source.is_dir():
        examples = list(_read_folders(source, str(question), {name.rstrip("/") for name in classes}))
    else:
        fill = partial(_fill, question=question, images=images or source.parent, embedded=embedded)
        examples = [from_row(where, source.stem, row, fill) for where, row in read_rows(source)]
    apply(_set_answers, examples)
    return examples


def _read_folders(root: Path, question: str, classes: set[str]) -> Iterator[Draft]:
    """Yield an example for every file under `root`. Those that aren't photos in a class folder come as dropped."""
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


def _split_named(name: str) -> str:
    """Find the split in a name such as train, seg_train or Training Set."""
    return next((SPLIT_OF[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_OF), "")


def _fill(example: Draft, cells: Row, question: str | None, images: Path, embedded: Path) -> None:
    """The example's responses are its accepted answers for now, with the main one first."""
    given = [take(cells, *ANSWER_COLUMNS, "label"), take(cells, "answers")]
    answers = [answer for cell in given for answer in parse_texts(cell) or as_list(cell)]
    answers = [answer.get("answer") if isinstance(answer, dict) else answer for answer in answers]  # as in VQA
    if not answers:
        raise UnusableRow("it has no `answer`")
    options = [cells[name] for name in SYNONYMS["options"] if name in cells]
    if options and isinstance(options[0], str):
        raise UnusableRow('its options are no JSON list, such as ["red", "blue"]')
    if options and type(answers[0]) is int:
        raise UnusableRow("its answer is a number, which could be an option's index or its text: give the letter")
    if question and not cells.keys() & {"question", "instruction", "prompt"}:
        cells["question"] = question
    read_question(example, cells, [("no", "yes")[a] if type(a) is bool else a for a in answers[:10]], images)
    split = str(take(cells, "split") or "")
    example.split = _split_named(split)
    if split and not example.split:
        raise UnusableRow(f"its `split` is {split!r}; expected train, validation or test")
    files = [image if isinstance(image, Path) else embedded / digest(image) for image in example.images]
    for file, image in zip(files, example.images, strict=True):
        if file is not image:
            with writing(embedded):
                embedded.mkdir(exist_ok=True)
                file.write_bytes(file_content(image))
    example.images = tuple(files)


def _set_answers(example: Draft) -> None:
    """If the question has options, each answer becomes its letter: "B", "(b)", "blue" and "B. blue" are all B."""
    answers = example.responses
    as_text(example.where, "its name")
    if len(options := OPTION.findall(example.question)) > 1:
        forms = [
            (form, letter) for letter, text in options for form in (text, f"{letter}. {text}", f"({letter}) {text}")
        ]
        letters = {answer_key(form): letter for form, letter in forms + [(letter, letter) for letter, _ in options]}
        if unknown := [answer for answer in answers if answer_key(answer) not in letters]:
            raise UnusableRow("its answer is none of its options", unknown[0])
        answers = [letters[answer_key(answer)] for answer in answers]
    example.answer = " ".join(answers[0].split())
    example.accepted = list(map(answer_key, answers))
    if not 0 < len(example.answer) <= MAX_ANSWER_CHARACTERS:
        raise UnusableRow(f"its answer is empty, or over {MAX_ANSWER_CHARACTERS} characters")
