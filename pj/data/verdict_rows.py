"""Read a line of sample.py's output as data: take the row that was judged apart from its judge's verdict."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pj.data.files import as_object
from pj.data.layouts import Row, as_number, parse_columns
from pj.data.text_rows import TableRow, column_name, named_rows
from pj.runtime.errors import UnusableRow

FORMAT = 2  # 1 has no `shown`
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
    is_label: bool = False  # the row has no label of its own, so it has been given this one


class Judged(NamedTuple):
    row: Row
    columns: dict[str, list[str]]  # that name its fields
    images: list[str] | None = None  # in place of the row's, whose paths began in another folder
    verdict: EarlierVerdict | None = None


def without_verdict(line: Row, columns: dict[str, list[str]]) -> Judged:
    """Give the row as sample.py read it. Any other row is returned as it is."""
    cells = getattr(line, "as_typed", line)
    if not all(field in cells for field in FIELDS):
        return Judged(line, columns)
    is_table = isinstance(line, TableRow)
    if is_table:
        cells = {key: cell[1:] if cell[:1] == "'" and FORMULA.match(cell[1:]) else cell for key, cell in cells.items()}
    try:
        scores, shown, votes = (_nested(cells.get(key)) for key in ("scores", "shown", "votes"))
        shown = shown if isinstance(shown, dict) and "order" in shown else {}
        if shown.get("format", 1) > FORMAT:
            raise UnusableRow(f"it is a verdict of format {shown['format']}, newer than this version reads: upgrade")
        order = shown.get("order") or next((vote["order"] for vote in votes or () if vote["scores"]), None)
        if scores is not None and (None in map(as_number, scores) or sorted(order or ()) != [*range(len(order or ()))]):
            raise ValueError
    except (ValueError, TypeError, KeyError):
        raise UnusableRow("it has a verdict's fields, but its `scores`, `shown` or `votes` are damaged") from None
    scores = scores and [float(score) for score in scores]
    verdict = EarlierVerdict(str(cells["text"] or ""), scores, order, knows_images=bool(shown))

    named = {name for names in columns.values() for name in names}
    row = _own_columns(cells, named, has_shown=bool(shown))
    if is_table or shown.get("table"):
        row = _as_table_row(row)
    if named.isdisjoint(column_name(str(key)) for key in getattr(row, "as_typed", row)):
        columns = parse_columns(shown.get("columns"))
    earlier = without_verdict(row, columns)  # a file of verdicts may itself have been judged
    return Judged(earlier.row, earlier.columns, shown.get("images"), verdict)


def _nested(cell: Any) -> Any:
    """A table holds a list or a record as JSON."""
    return json.loads(cell or "null") if isinstance(cell, str) else cell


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
        if name in cells:
            row[name] = row[key] if key in named else row.pop(key)
    return row
