"""Verdicts as JSON Lines, or as a table for a spreadsheet, each beside its row's own columns.

pj/data/verdict_rows.py reads them back as data.
"""

import csv
import io
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from PIL import Image

from pj.case import Case
from pj.data.images import ImageSource, LazyImage
from pj.data.layouts import as_number
from pj.data.text_rows import column_name
from pj.data.verdict_rows import FIELDS, FORMAT, FORMULA, RENAMED, is_verdict
from pj.inference.verdicts import Verdict
from pj.runtime.storage import catch_disk_errors

SEPARATORS = {".csv": ",", ".tsv": "\t"}


def verdict_writer(
    file: TextIO, path: Path | None, cases: Sequence[Case], extras: Sequence[str], reading: dict[str, Any]
) -> Callable[[Case, Verdict], None]:
    """Writes a table's header at once. A column whose name the verdict uses, such as a label, becomes row_NAME.

    `extras` are more of a verdict's fields to write, and `reading` says how its row was read.
    """
    fields = [*FIELDS, *extras]
    separator = SEPARATORS.get(path.suffix.lower()) if path else None
    score_columns = [f"score_{i + 1}" for i in range(max(case.size for case in cases))] if separator else []
    columns = dict.fromkeys(key for case in cases for key in case.row if key != "id")
    spellings = {key: column_name(str(key)) if separator else str(key) for key in columns}  # a table ignores case
    reserved = {*fields, *score_columns, "shown"}
    if is_verdict(columns):  # or an earlier judge's figures would pass for this one's
        reserved |= {name for name in map(str, columns) if RENAMED.fullmatch(f"row_{name}") and name[:4] != "row_"}
    names = {key: _unused(name, reserved, set(columns)) if name in reserved else key for key, name in spellings.items()}
    header = [*fields[:4], *score_columns, *names.values(), *fields[4:], "shown"]
    table = csv.writer(file, delimiter=separator or ",")
    if separator:
        file.write("\ufeff")  # or Excel would take it for an older encoding
        table.writerow(map(_cell, header))

    def write(case: Case, verdict: Verdict) -> None:
        line = {name: getattr(verdict, name) for name in fields}
        line |= dict(zip(score_columns, verdict.scores or (), strict=False))
        line |= {"votes": [*map(asdict, verdict.votes)]} if "votes" in fields else {}
        line |= {names[key]: _without_nan(value) for key, value in verdict.row.items() if key != "id"}
        images = [_image_name(image, path) for image in case.images]
        line["shown"] = {"format": FORMAT, "order": verdict.order, "images": images, **reading}
        if separator:
            table.writerow(_cell(line.get(name)) for name in header)
        else:
            file.write(json.dumps(line, default=str) + "\n")
        file.flush()

    return write


def _image_name(image: ImageSource, path: Path | None) -> str | None:
    """Name an image relative to the file of verdicts. An embedded one is saved beside it, unless that is stdout."""
    if path and isinstance(image, LazyImage) and image.read:
        content = image.read()
        image = Path(f"{path}.images", f"{image.digest[:32]}.{Image.open(io.BytesIO(content)).format}".lower())
        with catch_disk_errors(image):
            image.parent.mkdir(exist_ok=True)
            image.write_bytes(content)
    if not isinstance(image, Path):
        return None
    absolute = image.parent.resolve() / image.name
    return os.path.relpath(absolute, path.parent.resolve()) if path else str(absolute)


def _unused(name: str, reserved: set[str], others: set[str]) -> str:
    return _unused(f"row_{name}", reserved | others, others) if name in reserved else name


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_without_nan, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula, so that gets an apostrophe in front."""
    is_nested = isinstance(value, list | tuple | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_nested else "" if value is None else str(value)
    text = text.encode(errors="replace").decode()  # a model's text may hold half a surrogate pair
    return f"'{text}" if FORMULA.match(text) and as_number(text) is None else text
