"""Rows -> cases. Three layouts are recognised: ours, verl's and PPJD's."""

import base64
import math
import os
import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from pj.data.cases import Case, Skipped, require_usable
from pj.data.files import as_object, data_files, is_unicode, read_rows
from pj.data.images import IMAGE_PIXELS, ImageSource, ImageSpool, pixel_count
from pj.reward import LETTERS, TIE
from pj.runtime.errors import UnusableRow

IMAGE_KEY = re.compile(r"(?i)(image|img|picture|photo)s?[ _-]?((?P<number>\d+)|(path|file|name|filename|url)s?)?")
MAX_CASE_CHARACTERS = 5_000_000  # limited because a tokenizer needs far more memory than the text itself
MAX_CASE_IMAGES = 256
MAX_CASE_PIXELS = 500_000_000  # summed over a case's images, since they are decoded together


def read_cases(
    sources: str | list[str], split: str, spool: ImageSpool | None = None, keep_rows: bool = False
) -> tuple[list[Case], list[Skipped]]:
    """Embedded images are moved to `spool` if one is given, and otherwise stay in memory."""
    cases: list[Case] = []
    skipped: list[Skipped] = []
    for source in as_list(sources):
        usable_before, skipped_before = len(cases), len(skipped)
        for path in data_files(source, split):
            for where, row in read_rows(path):
                try:
                    case = case_from_row(row, len(cases) + len(skipped), path.parent, where)
                    name = case.source or (source if len(as_list(sources)) > 1 else None)
                    case = replace(case, source=name, row=_own_columns(row, case) if keep_rows else {})
                    cases.append(case.with_images(map(spool.put, case.images)) if spool else case)
                except UnusableRow as reason:
                    skipped.append(Skipped(where, str(reason)))
        require_usable(source, len(cases) - usable_before, skipped[skipped_before:])
    return cases, skipped


def as_list(sources: str | list[str] | None) -> list[str]:
    return [sources] if isinstance(sources, str) else sources or []


def _own_columns(row: dict[str, Any], case: Case) -> dict[str, Any]:
    """Without embedded images, which would fill the memory."""
    is_embedded = not all(isinstance(image, Path) for image in case.images)
    return {key: value for key, value in row.items() if not (is_embedded and key in ("image", "images"))}


def case_from_row(row: Any, number: int, folder: Path, where: str) -> Case:
    row = as_object(row, "an object with `question` and `responses`")
    if isinstance(ppjd := row.get("__normalized__"), dict):
        responses = [ppjd.get(key) for key in ("chosen", "rejected_perception_1", "rejected_perception_2")]
        outer = {key: row.get(key) for key in ("id", "source", "data_source")}
        row = outer | ppjd | {"images": ppjd.get("image_path"), "responses": responses, "ranking": "ABC"}
    row = {key: None if _is_nan(value) else value for key, value in row.items()}
    case_id = number if row.get("id") is None else row["id"]
    case = Case(
        id=case_id if type(case_id) is int else _text(case_id, "`id`"),
        images=_images(row, folder),
        answer=None if row.get("answer") is None else str(row["answer"]),
        caption=row["caption"] if isinstance(row.get("caption"), str) and row["caption"].strip() else None,
        completion=None if row.get("completion") in (None, "") else _text(row["completion"], "`completion`"),
        where=where,
        source=next((str(row[key]) for key in ("source", "data_source") if _is_name(row.get(key))), None),
    )
    case = _with_verl_prompt(case, row) if isinstance(row.get("prompt"), list) else _with_responses(case, row)
    texts = [case.question, *case.responses, *(text for _, text in case.messages), case.completion, case.caption]
    if (length := sum(len(text or "") for text in texts)) > MAX_CASE_CHARACTERS:
        raise UnusableRow(f"it has {length:,} characters of text, over the limit of {MAX_CASE_CHARACTERS:,}")
    return case


def _with_responses(case: Case, row: dict[str, Any]) -> Case:
    question, responses = _text(row.get("question"), "`question`"), row.get("responses") or []
    fewest = 0 if case.completion else 1  # an SFT row may ask the question directly
    if not isinstance(responses, list | tuple) or not fewest <= len(responses) <= len(LETTERS):
        raise UnusableRow(f"`responses` must be a list of 1 to {len(LETTERS)} texts (in CSV: response_1, response_2)")
    texts = tuple(_text(response, f"response {i}") for i, response in enumerate(responses, 1))
    return replace(case, question=question, responses=texts, ranking=_ranking(row.get("ranking"), len(texts)))


def _with_verl_prompt(case: Case, row: dict[str, Any]) -> Case:
    if not row["prompt"] or not all(isinstance(message, dict) for message in row["prompt"]):
        raise UnusableRow("`prompt` must be a list of {role, content}")
    messages = tuple((_text(m.get("role"), "a role"), _text(m.get("content"), "a content")) for m in row["prompt"])
    if any(role not in ("system", "user", "assistant") for role, _ in messages):
        raise UnusableRow("each role in `prompt` must be system, user or assistant")
    marks = sum(content.count("<image>") for role, content in messages if role == "user")
    if marks < len(case.images):
        raise UnusableRow(f"it has {len(case.images)} images, but its prompt has only {marks} <image> marks")
    if marks and not case.images:
        raise UnusableRow("its prompt has an <image> mark, but the row has no `images`")
    truth = row["reward_model"].get("ground_truth") if isinstance(row.get("reward_model"), dict) else None
    case = replace(case, messages=messages, ground_truth=None if truth is None else str(truth))
    try:  # without headings, only the ground truth tells how many responses the prompt holds
        return replace(case, ranking=_ranking(truth, case.size or max(2, len(str(truth).strip()))))
    except UnusableRow:  # a custom reward function may still be able to use it
        return case


def _is_name(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value != "" and is_unicode(value))


def _is_nan(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def _text(value: Any, name: str) -> str:
    if value is None or _is_nan(value):
        raise UnusableRow(f"{name} is missing")
    if type(value) not in (str, int, float):
        raise UnusableRow(f"{name} must be text, not {type(value).__name__}")
    if not is_unicode(text := str(value)):
        raise UnusableRow(f"{name} holds half of a surrogate pair, which is not valid Unicode")
    return text


def _ranking(value: Any, responses: int) -> str | None:
    if value in (None, ""):
        return None
    ranking = re.sub(r"[\s>,]", "", str(value)).upper()
    if responses == 2 and ranking in ("A", "B", TIE):
        return {"A": "AB", "B": "BA", TIE: TIE}[ranking]
    if len(ranking) != responses or "".join(sorted(ranking)) != LETTERS[:responses]:
        tie = f". Only two responses can tie, which is written {TIE}" if "=" in ranking else ""
        raise UnusableRow(f"`ranking` is {value!r}; it must name each of {LETTERS[:responses]} once, best first{tie}")
    return ranking


def _images(row: dict[str, Any], folder: Path) -> tuple[ImageSource, ...]:
    _refuse_unread_images(row)
    entries = row.get("images") or row.get("image") or []
    entries = entries if isinstance(entries, list | tuple) else [entries]
    if len(entries) > MAX_CASE_IMAGES:
        raise UnusableRow(f"it has {len(entries)} images, over the limit of {MAX_CASE_IMAGES}")
    images = tuple(_image(entry, folder) for entry in entries)
    could_be_over = len(images) * IMAGE_PIXELS > MAX_CASE_PIXELS  # so that most cases open no file here
    if could_be_over and (pixels := sum(map(pixel_count, images))) > MAX_CASE_PIXELS:
        raise UnusableRow(f"its images have {pixels:,} pixels, over the limit of {MAX_CASE_PIXELS:,}")
    return images


def _refuse_unread_images(row: dict[str, Any]) -> None:
    if row.get("images") or [] in (row.get("images"), row.get("image")):  # null, though, is just an empty cell
        return
    for key, value in row.items():
        match = IMAGE_KEY.fullmatch(str(key).strip())
        if match and key != "image" and isinstance(value, str | bytes | list | dict) and value:
            if not row.get("image"):
                raise UnusableRow(f"it would be judged blind, as `{key}` is not read; name that field `images`")
            if match["number"] and value != row["image"]:
                raise UnusableRow(f"`image` is read, but `{key}` is not; list them all in `images`")


def _image(entry: Any, folder: Path) -> ImageSource:
    if isinstance(entry, dict):
        return _image(entry.get("bytes") or entry.get("path") or entry.get("image"), folder)
    if isinstance(entry, ImageSource):
        return folder / entry if isinstance(entry, Path) else entry
    if not isinstance(entry, str):
        raise UnusableRow("each image must be a path or embedded bytes")
    if embedded := re.match(r"data:[^,]*;base64,", entry):
        try:
            return base64.b64decode(entry[embedded.end() :])
        except ValueError:
            raise UnusableRow("an embedded image is not valid base64") from None
    if len(entry) > 1024:
        raise UnusableRow("an image is too long to be a path; an embedded one must begin with data:image/png;base64,")
    if re.match(r"(?!file:)\w{2,}://", entry):
        raise UnusableRow(f"the image {entry} is a URL, and those are never fetched: download it and give its path")
    return _image_path(entry.removeprefix("file://"), folder)


def _image_path(name: str, folder: Path) -> Path:
    """The path as written if that file exists, and otherwise with backslashes read as separators."""
    if os.path.exists(folder / name):  # unlike Path.exists, this never raises
        return folder / name
    if PureWindowsPath(name).drive:
        raise UnusableRow(f"the image {name} is on a Windows drive; give its path relative to the file")
    if re.search("[\b\f\n\r\t]", name):
        raise UnusableRow(f"the image {name!r} holds a control character; in JSON, write each backslash twice")
    return folder / name.replace("\\", "/")
