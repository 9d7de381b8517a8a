"""A row's cells under standard names, with the empty ones left out and the lists gathered."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pj.runtime.errors import UnusableRow

Row = dict[str, Any]

SYNONYMS = {  # the first that a row has is read
    "question": ("question", "messages", "conversations", "prompt", "query", "instruction", "problem"),
    "images": ("images", "image", "image_path", "file_name", "filename"),
    "ranking": ("row_ranking", "ranking"),  # beside a `row_ranking`, the `ranking` is a judge's
    "id": ("id", "idx", "index"),
    "source": ("source", "data_source", "category", "origin_dataset"),
    "options": ("options", "choices"),
}
LIST_COLUMNS = ("responses", "images", "image", "options", "choices", "answers", "human_ranking")
CHAT_COLUMNS = ("prompt", "messages", "conversations", "chosen", "rejected", "history")


class TableRow(dict[str, Any]):
    """A row of a CSV file or a workbook, whose cells are all text."""


class BrokenCell(str):
    """A workbook's cell that holds an error, or a formula that was never computed."""


def column_name(name: object) -> str:
    """Normalise a column's name: `Response 01` is response_1."""
    return re.sub(r"^(response|image|score)s?[\s_.-]*0*(\d+)$", r"\1_\2", str(name).strip().lower())


def filled_cells(row: Row) -> Row:
    """Of two names that differ only by case, the lower-case one is kept."""
    cells = {column_name(key): row[key] for key in sorted(row, key=str)}
    if isinstance(row, TableRow):
        return {name: _from_text(name, cell) for name, cell in cells.items() if cell.strip()}
    return {name: cell for name, cell in cells.items() if is_filled(cell)}


def gather_numbered(cells: Row, kind: str) -> None:
    """Replace response_1, response_2 and so on by the list `responses`, or the like for images."""
    numbers = sorted(int(match[1]) for name in cells if (match := re.fullmatch(rf"{kind}_(\d+)", name)))
    if not numbers or f"{kind}s" in cells:
        return
    if kind in cells:
        raise UnusableRow(f"it has both `{kind}` and `{kind}_{numbers[0]}`; number them all")
    if missing := set(range(1, numbers[-1])) - set(numbers):
        raise UnusableRow(f"{kind}_{min(missing)} is empty, but a later {kind} is not; leave no gap")
    cells[f"{kind}s"] = [cells.pop(f"{kind}_{number}") for number in numbers]


def take(cells: Row, *names: str) -> Any:
    """Remove and return the first of these columns, or of one field's synonyms. What is never taken is unread."""
    for name in SYNONYMS.get(names[0], names):
        if name in cells:
            if broken := [cell for cell in leaves(cells[name]) if isinstance(cell, BrokenCell)]:
                raise UnusableRow(f"its `{name}` holds {broken[0]}")
            return cells.pop(name)
    return None


def is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))  # pandas' empty cell is NaN


def leaves(cell: Any) -> Iterator[Any]:
    """Yield a cell's values, however deep in its lists and records."""
    if isinstance(cell, dict | list | tuple):
        for inner in cell.values() if isinstance(cell, dict) else cell:
            yield from leaves(inner)
    else:
        yield cell


def as_list(value: Any) -> list[Any]:
    """Give a single value as a list of one, and None as an empty list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def as_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) if math.isfinite(float(value)) else None
    return None


def typed_number(cell: Any) -> float | None:
    """Read a number that may have a decimal comma. 2,5 is 2.5, but 1,234 could be either, and is no number."""
    return as_number(re.sub(r"^\s*(-?\d+),(\d\d?)\s*$", r"\1.\2", cell) if isinstance(cell, str) else cell)


def as_text(value: Any, name: str) -> str:
    if not is_filled(value):
        raise UnusableRow(f"{name} is missing")
    if not isinstance(value, str) and type(value) not in (int, float):
        raise UnusableRow(f"{name} must be text, not {type(value).__name__}")
    if re.search("[\ud800-\udfff]", str(value)):  # JSON can hold one, but tokenizers and parquet reject it
        raise UnusableRow(f"{name} holds half of a surrogate pair, which is not valid Unicode")
    return str(value)


def parse_list(value: Any) -> Any:
    """Parse a list that is written as JSON or as Python. Anything else is returned as it is."""
    if isinstance(value, str) and re.fullmatch(r"(?s)\s*\[.*]\s*", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = ast.literal_eval(value.strip())
            is_run_together = len(parsed) == 1 and re.search(r"""['"]\s+['"]""", value)  # numpy prints no commas
            return parsed if isinstance(parsed, list) and not is_run_together else value
    return value


def parse_texts(value: Any) -> list[str] | None:
    """Parse a list of texts. A list of numbers, such as a box or an interval, is a single value."""
    entries = parse_list(value)
    return entries if isinstance(entries, list) and entries and all(isinstance(e, str) for e in entries) else None


def _from_text(name: str, cell: str) -> Any:
    """A table's cell stays as typed, except for a whole-number id, and for a list in a column that takes one."""
    if name == "id":
        return int(cell.split(".")[0]) if re.fullmatch(r"\s*(0|-?[1-9][0-9]{0,17})(\.0)?\s*", cell) else cell.strip()
    if name in CHAT_COLUMNS and re.match(r"""\s*\[?\s*\{\s*['"](from|role|content|value|type)['"]""", cell):
        messages = parse_list(cell if cell.lstrip().startswith("[") else f"[{cell}]")
        return messages if isinstance(messages, list) else cell
    if name == "response" and len(texts := parse_texts(cell) or []) > 1:
        return texts
    return parse_list(cell) if name in LIST_COLUMNS else cell
