"""--columns, or a config's `columns`: the names of a row's fields, or a function that puts a row into our layout."""

import re
import runpy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pj.data.cells import Row, column_name, parse_texts
from pj.ranking import LETTERS
from pj.runtime.errors import UserError

Converter = Callable[[Row], Row | None]
Columns = Mapping[str, str | Sequence[str]] | Sequence[str] | str | Converter | None  # "question=query responses=a,b"
Names = dict[str, list[str]]  # each field's columns

FIELDS = (
    *("question", "responses", "images", "ranking", "chosen", "rejected", "rating"),
    *("id", "source", "answer", "rubric", "reference", "caption", "completion"),
)
HOW_TO_NAME = """Name them as in --columns question=query responses=a,b images=file
Where names aren't enough, as for labels that are numbers, write a function in your config, or in --columns FILE.py:
    def columns(row):
        ranking = {"1": "AB", "2": "BA"}[str(row["label"])]
        return {"question": row["data"]["query"], "responses": [row["a"], row["b"]], "ranking": ranking}"""


def parse_columns(columns: Columns) -> Names | Converter:
    """Read the user's own flag or config key, which may name a file to run. Never pass it a stored value."""
    if callable(columns):
        return columns
    path = columns[0] if isinstance(columns, list | tuple) and len(columns) == 1 else columns
    if not isinstance(path, str) or not path.endswith(".py") or "=" in path:
        return _parse_names(columns)
    try:
        return runpy.run_path(path)["columns"]
    except (OSError, KeyError) as error:
        raise UserError(f"{path} must be a Python file with `def columns(row)`: {error!r}") from None


def stored_columns(stored: Any) -> Names | None:
    """Read the `columns` that a run or a verdict has recorded, only ever as names. None if they are anything else."""
    try:
        return _parse_names(stored)
    except (UserError, TypeError, AttributeError):
        return None


def response_columns(columns: Columns) -> list[str]:
    """List the columns that are named as the responses, as the user spelled them."""
    with suppress(UserError, TypeError, AttributeError):  # a function names none
        return _parse_names(columns, str.strip).get("responses", [])
    return []


def _parse_names(columns: Any, normalized: Callable[[str], str] = column_name) -> Names:
    entries = columns.split() if isinstance(columns, str) else columns or []
    pairs = entries.items() if isinstance(entries, Mapping) else (entry.partition("=")[::2] for entry in entries)
    parsed = {}
    for key, names in pairs:
        field = {"image": "images", "response": "responses"}.get(key, key)
        parsed[field] = [normalized(name) for name in (names.split(",") if isinstance(names, str) else names)]
        if field not in FIELDS or not all(parsed[field]):
            raise UserError(f"columns: {key!r} must be FIELD=COLUMN, with a field among {', '.join(FIELDS)}")
        if len(parsed[field]) > 1 and field not in ("responses", "images"):
            raise UserError(f"columns: {field} takes one column. Only responses and images take several")
    return parsed


def renamed(cells: Row, names: Names) -> Row:
    """Put the named columns under their fields. An empty one gives None, so that no other is read in its place."""
    fields: Row = {}
    for field, columns in names.items():
        values = [cells.get(column) for column in columns]
        while len(values) > (2 if field == "responses" else 1) and values[-1] is None:
            values.pop()
        if field in ("responses", "images") and not isinstance(values[0], list):
            fields[field] = (parse_texts(values[0]) or values) if len(values) == 1 else values
        else:
            fields[field] = values[0]
    if fields.get("images") == [None]:  # a picture in another column must still be noticed
        del fields["images"]
    if isinstance(label := fields.get("ranking", cells.get("ranking")), str):
        fields["ranking"] = _by_position(label, names.get("responses", []))
    unused = {name for columns in names.values() for name in columns} | ({"responses"} if "chosen" in names else set())
    unused |= {"row_ranking"} if "ranking" in names else set()
    return {name: cell for name, cell in cells.items() if name not in unused} | fields


def _by_position(label: str, columns: list[str]) -> str:
    """Turn a label such as model_a, or one in the columns' names such as new > old = base, into letters by position.

    Where the columns' names differ by a letter, as response_b and response_a do, the label's letters mean those.
    """
    name = column_name(label)
    letter_of = dict(zip(columns, LETTERS, strict=False))
    parts = [name] if name in columns else [column_name(part) for part in re.split("([>=,])", label)]
    if len(columns) > 1 and letter_of.keys() >= set(parts[::2]):
        return "".join(letter_of.get(part, part) for part in parts)
    if re.fullmatch(r"[a-z]+[ _-][ab]", name) and len(columns) == 2:
        label = name[-1]
    differing = [letters for letters in zip(*columns, strict=False) if len(set(letters)) > 1]
    endings = [re.split(r"[ _.-]", column)[-1] for column in columns]
    letters = "".join(differing[0] if len(differing) == 1 else endings).upper()
    if sorted(letters) != list(LETTERS[: len(columns)]) or not re.fullmatch(r"(?i)[a-j>=,\s]+", label):
        return label
    return label.upper().translate(str.maketrans(letters, LETTERS[: len(columns)]))
