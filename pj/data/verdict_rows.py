"""Read a line of sample.py's output as data: take the row that was judged apart from its judge's verdict."""

import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pj.data.columns import Naming, names_in, stored_columns
from pj.data.files import as_object
from pj.data.layouts import Row
from pj.data.rankings import ranking_from
from pj.data.text_rows import TableRow, column_name, named_rows
from pj.reward import LETTERS
from pj.runtime.errors import UnusableRow

FORMAT = 2
FIELDS = ("id", "scores", "ranking", "winner", "text")
JUDGES_OWN = (*FIELDS[1:], "shown")
RENAMED = re.compile(rf"(row_)+({'|'.join(JUDGES_OWN)}|confidence|agreement|votes|score_\d+)")
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")  # in a table, text that begins so has an apostrophe in front


@dataclass(frozen=True)
class EarlierVerdict:
    text: str
    scores: Sequence[float] | None  # in the row's order
    order: list[int] | None  # the responses as `text` refers to them, by their index in the row. None if unknown
    knows_images: bool  # format 1 left out embedded images
    correction: str | None = None  # its `ranking` or `winner`, if someone has changed that to differ from `scores`
    is_label: bool = False  # the row has no label of its own, so it has been given this one


class Judged(NamedTuple):
    row: Row
    columns: Naming  # that name its fields
    images: list[str] | None = None  # in place of the row's, whose paths began in another folder
    verdict: EarlierVerdict | None = None


def is_verdict(columns: Collection[str]) -> bool:
    """It is one even if some of its fields have been dropped."""
    marks = [("scores", "ranking", "winner"), ("scores", "row_ranking"), ("shown", "ranking"), ("shown", "scores")]
    return any(all(name in columns for name in names) for names in marks)


def without_verdict(line: Row, columns: Naming) -> Judged:
    """Give the row as sample.py read it. Any other row is returned as it is."""
    cells = getattr(line, "as_typed", line)
    if isinstance(line, TableRow):  # a table's names have no case
        cells = {column_name(key) if RENAMED.fullmatch(f"row_{column_name(key)}") else key: cells[key] for key in cells}
    if not is_verdict(cells):
        return Judged(line, columns)
    is_table = isinstance(line, TableRow)
    if is_table:
        cells = {key: cell[1:] if cell[:1] == "'" and FORMULA.match(cell[1:]) else cell for key, cell in cells.items()}
    shown = _nested(cells.get("shown"))
    if isinstance(shown, str) and '"order"' in shown:
        raise UnusableRow("it is a verdict, but its `shown` is not valid JSON")
    shown = shown if isinstance(shown, dict) and "order" in shown else {}
    if "scores" not in cells and not shown:  # a column of the user's own by that name
        return Judged(line, columns)
    verdict = _verdict(cells, shown)

    named = names_in(columns)
    row = _own_columns(cells, named, has_shown=bool(shown))
    if is_table or shown.get("table"):
        row = _as_table_row(row)
    is_named = callable(columns) or named & {column_name(str(key)) for key in getattr(row, "as_typed", row)}
    if not is_named:
        columns = stored_columns(shown.get("columns")) or {}
    earlier = without_verdict(row, columns)  # a file of verdicts may itself have been judged
    return Judged(earlier.row, earlier.columns, shown.get("images"), verdict)


def _verdict(cells: Row, shown: Row) -> EarlierVerdict:
    try:
        if shown.get("format", 1) > FORMAT:
            raise UnusableRow(f"it is a verdict of format {shown['format']}, newer than this version reads: upgrade")
        scores = [float(score) for score in _nested(cells.get("scores")) or ()] or None
        order = shown.get("order")
        if not shown and "agreement" in cells:  # averaged
            order = next((vote["order"] for vote in _nested(cells.get("votes")) or () if vote["scores"]), None)
        if sorted(order or ()) != list(range(len(order or ()))) or not all(map(math.isfinite, scores or ())):
            raise ValueError
    except (ValueError, TypeError, KeyError):
        raise UnusableRow("it has a verdict's fields, but its `scores`, `shown` or `votes` are damaged") from None
    ranking = ranking_from(scores[: len(LETTERS)]) if scores else ""
    winner = ranking[0] if scores and scores.count(max(scores)) == 1 else ""
    judges = {"ranking": ranking, "winner": winner}
    edits = [
        str(cells[key]) for key, own in judges.items() if "scores" in cells and cells.get(key) not in (None, "", own)
    ]
    return EarlierVerdict(str(cells.get("text") or ""), scores, order, bool(shown), next(iter(edits), None))


def _nested(cell: Any) -> Any:
    """A table holds a list or a record as JSON."""
    with suppress(ValueError):
        return json.loads(cell or "null") if isinstance(cell, str) else cell
    return cell


def _as_table_row(row: Row) -> Row:
    """Read the cells as a table's reader does, which gathers response_1 and response_2, for one."""
    cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
    try:
        [(_, read)] = named_rows(list(row), iter([(0, cells)]))
    except ValueError as error:
        raise UnusableRow(str(error)) from None
    return as_object(read)


def _own_columns(cells: Row, named: set[str], has_shown: bool) -> Row:
    """Undo the renaming of columns such as `ranking` to row_ranking. One that --columns names keeps both names."""
    row = {key: cell for key, cell in cells.items() if key not in JUDGES_OWN or (key == "shown" and not has_shown)}
    renamed = {match[2]: key for key in sorted(map(str, row), key=len) if (match := RENAMED.fullmatch(key))}
    for name, key in renamed.items():  # of row_ranking and row_row_ranking, the longer was renamed last
        if name in cells or name in JUDGES_OWN:
            row[name] = row[key] if key in named else row.pop(key)
    return row
