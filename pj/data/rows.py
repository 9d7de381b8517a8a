"""Rows -> cases. A row is in our layout or verl's, once layouts.py has renamed any other."""

import base64
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from pj.case import Case
from pj.data.cases import Skipped, require_usable
from pj.data.conversations import MARK, USER, Turn, history_of, turns_of, without_marks
from pj.data.files import as_list, as_object, is_unicode, read_rows
from pj.data.images import IMAGE_PIXELS, ImageSource, ImageSpool, from_base64, leaves, looks_like_image, pixel_count
from pj.data.layouts import (
    SYNONYMS,
    Columns,
    Row,
    as_number,
    in_our_layout,
    is_filled,
    parse_columns,
    ranking_with_ties,
)
from pj.data.splits import data_files
from pj.data.text_rows import column_name
from pj.data.verdict_rows import EarlierVerdict, without_verdict
from pj.reward import LETTERS, TIE
from pj.runtime.errors import UnusableRow, warn

KEY_ENDING = r"s?[ _-]?((?P<number>\d+|(?<=[ _-])[a-d])|(path|file|name|filename|url|link|base64|bytes|frame)s?)?"
IMAGE_KEY = re.compile(rf"(?i)(image|img|picture|photo|screenshot|frame){KEY_ENDING}")
SECOND_IMAGE_KEY = re.compile(r"(?i)(edited|output|result|generated|target|chosen|rejected)[ _-]?(image|img)s?")
VIDEO_KEY = re.compile(rf"(?i)video{KEY_ENDING}")
VIDEO_FILE = re.compile(r"(?i)[^\n]{1,1000}\.(mp4|mov|avi|mkv|webm|mpe?g)")
TEXT_KEYS = re.compile(
    r"(?i)question|prompt|query|messages|conversations|answer|caption|chosen|rejected|(res|output)(?!.*(im|vid)).*"
)
MAX_CASE_CHARACTERS = 5_000_000  # limited because a tokenizer needs far more memory than the text itself
MAX_CASE_IMAGES = 256
MAX_CASE_PIXELS = 500_000_000  # summed over a case's images, since they are decoded together


def read_cases(
    sources: str | list[str],
    purpose: str,
    spool: ImageSpool | None = None,
    keep_rows: bool = False,
    columns: Columns = None,
) -> tuple[list[Case], list[Skipped]]:
    """Return the cases and the skipped rows. Embedded images are moved out of memory, to `spool`, if one is given."""
    found = [case for _, case in rows_and_cases(sources, purpose, spool, keep_rows, columns)]
    return [case for case in found if isinstance(case, Case)], [row for row in found if isinstance(row, Skipped)]


def rows_and_cases(
    sources: str | list[str], purpose: str, spool: ImageSpool | None, keep_rows: bool, columns: Columns
) -> Iterator[tuple[Row, Case | Skipped]]:
    """Yield each row with its case, or why it has none. A source with no usable row is an error."""
    sources = as_list(sources)
    named = parse_columns(columns)
    wanted = {name for names in named.values() for name in names}
    unseen = set(wanted)
    number = 0
    for source in sources:
        usable = 0
        skipped = []
        example: Row = {}
        labelled_by_model = 0
        maybe_blind = 0
        for path in data_files(source, purpose):
            for where, row in read_rows(path, wanted):
                cells = getattr(row, "as_typed", row) if isinstance(row, dict) else {}
                example = example or cells
                if unseen:
                    unseen -= {column_name(str(key)) for key in cells}
                try:
                    case = case_from_row(row, number, path.parent, where, named, keep_rows)
                    case = replace(case, source=case.source or (source if len(sources) > 1 else None))
                except UnusableRow as reason:
                    skipped.append(Skipped(where, str(reason)))
                    yield cells, skipped[-1]
                else:
                    usable += 1
                    if case.verdict:
                        labelled_by_model += case.verdict.is_label
                        maybe_blind += not (case.images or case.verdict.knows_images)
                    yield cells, case.with_images(map(spool.put, case.images)) if spool else case
                number += 1
        found = ", ".join(map(str, example))
        hint = f"Its columns are {found:.500}. Name them as in --columns question=query responses=a,b images=file"
        require_usable(source, usable, skipped, hint=hint if example else "")
        if labelled_by_model:
            warn(
                f"{source}: {labelled_by_model} rows have no label of their own, so their labels are a model's verdicts"
            )
        if maybe_blind:
            warn(
                f"{source}: {maybe_blind} verdicts have no image, and their format didn't keep embedded ones. "
                "If they had any, run their sample.py command again: its saved replies are reused"
            )
    if unseen:
        warn(f"{', '.join(sources)} has no column {', '.join(sorted(unseen))}")


def case_from_row(
    row: Any, number: int, folder: Path, where: str, columns: dict[str, list[str]] | None = None, keep_row: bool = False
) -> Case:
    given = as_object(row, "an object with `question` and `responses`")
    judged = without_verdict(given, columns or {})
    if judged.images:  # the row may have lost them, and some layouts count them
        judged.row["images"] = judged.images
    _refuse_videos(judged.row)
    row = in_our_layout(judged.row, judged.columns)
    row = {key: value if is_filled(value) else None for key, value in row.items()}
    is_finished = isinstance(row.get("prompt"), list)
    turns = turns_of(row["prompt"]) if is_finished else history_of(row)
    if not is_finished and (turns or isinstance(row.get("question"), list)):
        turns += turns_of(row.get("question"))
    case_id = number if row.get("id") is None else row["id"]
    case = Case(
        id=case_id if type(case_id) is int else _text(case_id, "`id`"),
        images=_images(row, turns, folder) if judged.images is None else _images_shown(judged.images, folder),
        answer=answer_text(row.get("answer")),
        caption=row["caption"] if isinstance(row.get("caption"), str) and row["caption"].strip() else None,
        completion=None if row.get("completion") in (None, "") else _text(row["completion"], "`completion`"),
        where=where,
        source=next((str(row[key]) for key in ("source", "data_source") if _is_name(row.get(key))), None),
        row=_own_columns(given) if keep_row else {},
    )
    case = _with_verl_prompt(case, row, turns) if is_finished else _with_responses(case, row, turns)
    if judged.verdict:
        case = _with_verdict(case, judged.verdict)
    texts = [case.question, *case.responses, case.completion, case.caption, case.rubric, case.reference]
    texts += [text for _, text in case.messages + case.history]
    length = sum(len(text or "") for text in texts)
    if length > MAX_CASE_CHARACTERS:
        raise UnusableRow(f"it has {length:,} characters of text, over the limit of {MAX_CASE_CHARACTERS:,}")
    return case


def answer_text(answer: Any) -> str | None:
    """Give the answer as text. Several accepted answers become a JSON list, which the grader reads."""
    listed = [own.get("answer", own) if isinstance(own, dict) else own for own in as_list(answer)]  # as VQA lists them
    texts = list(dict.fromkeys(str(own) for own in listed if own is not None))
    return json.dumps(texts, ensure_ascii=False) if len(texts) > 1 else next(iter(texts), None)


def _own_columns(row: Row) -> Row:
    """Copy the row without its embedded images, which would fill the memory."""
    cells = getattr(row, "as_typed", row)
    return {key: cell for key, cell in cells.items() if not any(map(_is_embedded, leaves(cell)))}


def _is_embedded(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) > 1024 and " " not in value[:1024]
    return isinstance(value, ImageSource) and not isinstance(value, Path)


def _with_responses(case: Case, row: Row, turns: list[Turn]) -> Case:
    *history, (role, question) = without_marks(turns, len(case.images)) if turns else [(USER, row.get("question"))]
    question = _text(question, "`question`")
    responses = row.get("responses") or []
    if role not in (USER, "tool", "observation"):
        raise UnusableRow(f"its conversation ends with a turn of the {role}, and not with a question")
    fewest = 0 if case.completion else 1  # an SFT row may ask the question directly
    if not isinstance(responses, list | tuple) or not fewest <= len(responses) <= len(LETTERS):
        raise UnusableRow(f"`responses` must be a list of 1 to {len(LETTERS)} texts (in CSV: response_1, response_2)")
    ranking, places = _ranking(row.get("ranking"), len(responses))
    rating = row.get("rating")
    if isinstance(rating, str):
        rating = re.sub(r"^\s*(-?\d+),(\d\d?)\s*$", r"\1.\2", rating)  # 2,5 is 2.5, but 1,234 could be either
    return replace(
        case,
        question=question,
        responses=tuple(_text(response, f"response {i}") for i, response in enumerate(responses, 1)),
        ranking=ranking,
        places=places,
        order_is_label=row.get("order_is_label") is True,
        history=tuple((role, _text(text, "an earlier turn")) for role, text in history),
        rating=as_number(rating),
        rubric=_guide(row.get("rubric"), "`rubric`"),
        reference=_guide(row.get("reference"), "`reference`"),
    )


def _with_verdict(case: Case, verdict: EarlierVerdict) -> Case:
    """The row's own label wins. Only a row with none is labelled by its judge."""
    scores = verdict.scores
    if any(own and len(own) != case.size for own in (scores, verdict.order)):
        raise UnusableRow(f"its verdict is not one on its {case.size} responses")
    if not scores or case.rating is not None or case.ground_truth is not None or (case.ranks and case.size > 1):
        return replace(case, verdict=verdict)
    case = replace(case, verdict=replace(verdict, is_label=True))
    if case.size == 1:
        return replace(case, rating=scores[0])
    ranking, places = _ranking(ranking_with_ties([-score for score in scores]), case.size)
    return replace(case, ranking=ranking, places=places)


def _guide(value: Any, name: str) -> str | None:
    """Give a rubric or a reference as text: a list as lines, and a record as JSON."""
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    lines = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str) for item in items]
    return _text("\n".join(lines), name).strip() or None


def _with_verl_prompt(case: Case, row: Row, turns: list[Turn]) -> Case:
    if not turns or not all(isinstance(message, dict) for message in row["prompt"]):
        raise UnusableRow("`prompt` must be a list of {role, content}")
    messages = tuple((turn.role, _text(turn.text, "a content")) for turn in turns)
    if any(role not in ("system", "user", "assistant") for role, _ in messages):
        raise UnusableRow("each role in `prompt` must be system, user or assistant")
    marks = sum(content.count(MARK) for role, content in messages if role == USER)
    if marks < len(case.images):
        raise UnusableRow(f"it has {len(case.images)} images, but its prompt has only {marks} <image> marks")
    if marks and not case.images:
        raise UnusableRow("its prompt has an <image> mark, but the row has no `images`")
    truth = row["reward_model"].get("ground_truth") if isinstance(row.get("reward_model"), dict) else None
    case = replace(case, messages=messages, ground_truth=None if truth is None else str(truth))
    if case.size == 1:
        case = replace(case, rating=as_number(truth))
    try:  # without headings, only the ground truth tells how many responses the prompt holds
        return replace(case, ranking=_ranking(truth, case.size or max(2, len(str(truth).strip())))[0])
    except UnusableRow:  # a custom reward function may still be able to use it
        return case


def _is_name(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value != "" and is_unicode(value))


def _text(value: Any, name: str) -> str:
    if not is_filled(value):
        raise UnusableRow(f"{name} is missing")
    if type(value) not in (str, int, float):
        raise UnusableRow(f"{name} must be text, not {type(value).__name__}")
    if not is_unicode(str(value)):
        raise UnusableRow(f"{name} holds half of a surrogate pair, which is not valid Unicode")
    return str(value)


def _ranking(value: Any, responses: int) -> tuple[str | None, tuple[int, ...]]:
    """Parse a label into a case's `ranking`, or into its `places` if some of three or more responses tie."""
    if value in (None, ""):
        return None, ()
    written = re.sub(r"[\s>,]", "", str(value)).upper()
    if responses == 2 and (written in ("A", "B", TIE, "A=B", "B=A") or re.fullmatch(r"TIE(\(\w+\))?", written)):
        return {"A": "AB", "B": "BA"}.get(written, TIE), ()
    levels = re.findall(r"[A-Z](?:=[A-Z])*", written)
    letters = "".join(sorted(written.replace("=", "")))
    if "".join(levels) != written or letters != LETTERS[:responses] or responses > len(LETTERS):
        raise UnusableRow(f"`ranking` is {value!r:.100}; it must name each of {LETTERS[:responses]} once, best first")
    if "=" not in written:
        return written, ()
    place_of = {letter: place for place, level in enumerate(levels) for letter in level}
    return None, tuple(place_of[letter] for letter in LETTERS[:responses])


def _images(row: Row, turns: list[Turn], folder: Path) -> tuple[ImageSource, ...]:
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


def _images_shown(names: Any, folder: Path) -> tuple[ImageSource, ...]:
    """Take the images that a verdict records."""
    if None in as_list(names):
        raise UnusableRow("its image was embedded, and this file of verdicts lacks it: run sample.py with --out")
    return tuple(_image(name, folder) for name in as_list(names))


def _refuse_videos(row: Row) -> None:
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
    if os.path.exists(folder / name):  # unlike Path.exists, this never raises
        return folder / name
    if PureWindowsPath(name).drive:
        raise UnusableRow(f"the image {name} is on a Windows drive; give its path relative to the file")
    if re.search("[\b\f\n\r\t]", name):
        raise UnusableRow(f"the image {name!r} holds a control character; in JSON, write each backslash twice")
    return folder / name.replace("\\", "/")
