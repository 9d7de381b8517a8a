"""--columns, or a config's `columns`: the names of a row's fields, or a function that puts a row into our layout."""

import runpy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pj.data.images import leaves, looks_like_image
from pj.data.layouts import SYNONYMS, Row, is_filled, winners_letter
from pj.data.text_rows import as_texts, column_name
from pj.runtime.errors import UnusableRow, UserError

Converter = Callable[[Row], Row | None]
Columns = Mapping[str, str | Sequence[str]] | Sequence[str] | str | Converter | None  # "question=query responses=a,b"
Naming = dict[str, list[str]] | Converter

FIELDS = (
    *("question", "responses", "images", "ranking", "chosen", "rejected", "rating"),
    *("id", "source", "answer", "rubric", "reference", "caption", "completion"),
)
HOW_TO_NAME = """Name them as in --columns question=query responses=a,b images=file
Where names aren't enough, as for labels that are numbers, write a function in your config, or in --columns FILE.py:
    def columns(row):
        ranking = {"1": "AB", "2": "BA"}[str(row["label"])]
        return {"question": row["data"]["query"], "responses": [row["a"], row["b"]], "ranking": ranking}"""


def parse_columns(columns: Columns) -> Naming:
    """Read the user's own flag or config key, which may name a file to run. Never pass it a stored value."""
    if callable(columns):
        return columns
    if isinstance(columns, str):
        columns = [columns] if columns.endswith(".py") and "=" not in columns else columns.split()
    entries = columns or []
    if not isinstance(entries, Mapping) and len(entries) == 1 and entries[0].endswith(".py"):
        return _function_in(entries[0])
    return _parse_names(entries)


def stored_columns(stored: Any) -> dict[str, list[str]] | None:
    """Read the `columns` that a run or a verdict has recorded, only ever as names. None if they are anything else."""
    try:
        return _parse_names(stored.split() if isinstance(stored, str) else stored or [])
    except (UserError, TypeError, AttributeError):
        return None


def _parse_names(entries: Mapping[str, str | Sequence[str]] | Sequence[str]) -> dict[str, list[str]]:
    """Map each field to its columns."""
    pairs = entries.items() if isinstance(entries, Mapping) else (entry.partition("=")[::2] for entry in entries)
    parsed = {}
    for key, names in pairs:
        field = {"image": "images", "response": "responses"}.get(key, key)
        parsed[field] = [column_name(name) for name in (names.split(",") if isinstance(names, str) else names)]
        if field not in FIELDS or not all(parsed[field]):
            raise UserError(f"columns: {key!r} must be FIELD=COLUMN, with a field among {', '.join(FIELDS)}")
        if len(parsed[field]) > 1 and field not in ("responses", "images"):
            raise UserError(f"columns: {field} takes one column. Only responses and images take several")
    return parsed


def names_in(naming: Naming) -> set[str]:
    return set() if callable(naming) else {name for names in naming.values() for name in names}


def renamed(row: Row, naming: Naming) -> Row | None:
    """Give the row under our names. None if it has none of the named columns, so that layouts can be read together."""
    if callable(naming):
        return _converted(row, naming)
    cells = {column_name(str(key)): value for key, value in row.items()}
    present = {*cells, *map(column_name, getattr(row, "as_typed", ()))}  # as_typed has the empty cells too
    columns = {field: names for field, names in naming.items() if not present.isdisjoint(names)}
    if not columns:
        return None
    named = {key: value for key, value in cells.items() if key not in names_in(columns)}
    for field, names in columns.items():
        value = _value(field, [cells.get(name) for name in names])
        if is_filled(value) or field not in ("images", "rubric", "reference"):  # an empty cell mustn't hide those
            named[field] = value
    rivals = {key for field in ("question", "id", "source") if field in columns for key in SYNONYMS[field]}
    if "question" in columns:
        rivals.update(SYNONYMS["messages"])
    if columns.keys() & {"responses", "chosen"}:
        rivals |= {"chosen", "rejected", "completions", "output1", "response", "responses"}
    named["ranking"] = winners_letter(named.get("ranking"), columns.get("responses", ()))
    # A rival would be read in place of the column that the user named.
    return {key: value for key, value in named.items() if key in columns or key not in rivals}


def _value(field: str, values: list[Any]) -> Any:
    """Make a field of its columns' cells."""
    if field not in ("responses", "images"):
        return values[0]
    if len(values) == 1 and isinstance(values[0], str):
        return as_texts(values[0]) or values
    while len(values) > (2 if field == "responses" else 1) and not is_filled(values[-1]):
        values.pop()
    return values if len(values) > 1 or (is_filled(values[0]) and not isinstance(values[0], list)) else values[0]


def _converted(row: Row, function: Converter) -> Row:
    try:
        result = function(dict(getattr(row, "as_typed", row)))
    except (Exception, SystemExit) as error:  # it is the user's own code
        raise UnusableRow(f"the `columns` function failed on it: {error!r:.200}") from None
    if result is None:
        raise UnusableRow("the `columns` function skips it")
    if not isinstance(result, Mapping):
        raise UnusableRow(f"the `columns` function returned a {type(result).__name__}, and not a dict or None")
    filled = {key: value for key, value in result.items() if is_filled(value)}
    if filled.keys() & SYNONYMS["images"]:
        return filled
    # Columns that may hold a picture stay, to be read or refused as in any other row.
    texts = {text for text in leaves([filled.get("question"), filled.get("responses")]) if isinstance(text, str)}
    others = {key: cell for key, cell in row.items() if not (isinstance(cell, str) and cell in texts)}
    return {key: cell for key, cell in others.items() if key in SYNONYMS["images"] or looks_like_image(cell)} | filled


def _function_in(path: str) -> Converter:
    try:
        function = runpy.run_path(path).get("columns")
    except Exception as error:
        raise UserError(f"{path}: {type(error).__name__}: {error}. It must run as Python") from None
    if not callable(function):
        raise UserError(f"{path} has no `def columns(row)`")
    return function
