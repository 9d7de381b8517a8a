"""Read JSON Lines, a JSON array, CSV or TSV, holding only one row's text at a time.

In a table, columns such as response_1 and response_2 are gathered into lists.
"""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Any, AnyStr

from pj.runtime.errors import UnusableRow, first_line

ROW_SIZE = 64_000_000  # the largest row, embedded images included: in characters, or in bytes for parquet
CHUNK = 2**20
SPACE = re.compile(r"\s*")
AFTER_ROW = re.compile(r"\s*([,\]])")
LIST = re.compile(r"(?s)\s*\[.*]\s*")
UNIQUE_KEYS = ("id", "question", "responses", "ranking", "images", "image", "answer", "completion", "prompt", "chosen")

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "pipes"}
KNOWN_COLUMN = re.compile(
    r"question|instruction|prompt|query|chosen|rejected|output[12]|(response|image)(s|_\d+)?|image_path|file_?name"
)
CHAT_COLUMNS = ("prompt", "messages", "conversations", "chosen", "rejected", "history")
MAX_TITLE_LINES = 20  # above the header
MAX_BLANK_LINES = 10_000
HEADER_SIZE = 2**16  # characters, which are enough to tell the separator


class TableRow(dict[str, Any]):
    """A row with its names in lower case, its lists gathered and its empty cells left out."""

    as_typed: dict[str, str]


def json_rows(file: IO[str], may_be_one_object: bool = False) -> Iterator[tuple[str, Any]]:
    is_array = file.read(CHUNK).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        yield from ((f"row {number}", parse_row(text)) for number, text in enumerate(_array_rows(file)))
        return
    rows = _rows_of_object(file.read(ROW_SIZE + 1)) if may_be_one_object else None
    if rows:
        yield from rows
        return
    file.seek(0)
    for number, line in enumerate(bounded_lines(file), 1):
        line = line.removeprefix("\ufeff")  # concatenated files keep their byte-order marks
        if line.strip() or len(line) > ROW_SIZE:
            yield f"line {number}", parse_row(line)


def _rows_of_object(text: str) -> list[tuple[str, Any]] | None:
    """Read a file that is one JSON object: of rows by their ids, or else a row itself. None if it is JSON Lines."""
    whole = parse_row(text)
    if isinstance(whole, UnusableRow) and re.match(r"\s*\{\s*\n\s", text):
        raise ValueError(str(whole).replace("the line", "it").partition(";")[0])
    if not isinstance(whole, dict):
        return None
    if not whole or "__normalized__" in whole or not all(isinstance(row, dict) for row in whole.values()):
        return [("line 1", whole)]
    if len(json.loads(text, object_pairs_hook=list)) > len(whole):
        raise ValueError("two of its rows have the same key; give each its own")
    return [(f"key {key!r}", {"id": key} | row) for key, row in whole.items()]


def bounded_lines(file: IO[AnyStr]) -> Iterator[AnyStr]:
    """Yield each line. One longer than ROW_SIZE is truncated to just over that limit."""
    while line := file.readline(ROW_SIZE + 2):
        piece = line
        while piece and piece[-1:] not in ("\n", b"\n"):
            piece = file.readline(CHUNK)
        yield line


def parse_row(text: str | bytes) -> Any:
    """Parse JSON. If that fails, an UnusableRow is returned, not raised."""
    if len(text) > ROW_SIZE:
        return UnusableRow(f"it is over the limit of {ROW_SIZE:,} characters; give its images as paths")
    try:
        return json.loads(text, object_pairs_hook=_refuse_duplicate_keys)
    except UnusableRow as reason:
        return reason.with_traceback(None)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else first_line(error)
        remedy = "write each backslash twice" if "escape" in cause else "write one whole case per line, or one array"
        return UnusableRow(f"the line is not valid JSON ({cause}); {remedy}")


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, of which json would keep the last value. Unread keys such as "comment" may repeat."""
    row = dict(pairs)
    for key, value in pairs:
        if key in UNIQUE_KEYS and row[key] is not value and row[key] != value:
            raise UnusableRow(f"the key {key!r} is there twice, with different values; keep one")
    return row


def _array_rows(file: IO[str]) -> Iterator[str]:
    """Yield each element's text. A syntax error raises ValueError, since no later row can be found after it."""
    text = file.read(CHUNK)
    start = text.index("[") + 1
    delimiter = "["
    lines_before = 0
    while delimiter != "]":
        start = SPACE.match(text, start).end()  # type: ignore[union-attr]
        is_empty = delimiter == "[" and text.startswith("]", start)
        try:
            end = start if is_empty else json.JSONDecoder().raw_decode(text, start)[1]
            after = AFTER_ROW.match(text, end)
            if not after:
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except json.JSONDecodeError as error:  # most often, the rest of the row is still to be read
            problem = f"line {lines_before + error.lineno} is not valid JSON ({error.msg})"
            buffered = len(text) - start
            if buffered > ROW_SIZE:
                raise ValueError(f"a row is over the limit of {ROW_SIZE:,} characters, or {problem}") from None
            more = file.read(min(buffered, ROW_SIZE - buffered) + CHUNK)
            if not more:
                raise ValueError(problem) from None
            lines_before += text.count("\n", 0, start)
            text = text[start:] + more
            start = 0
        else:
            if not is_empty:
                yield text[start:end]
            start = after.end()
            delimiter = after[1]
    if text[start:].strip() or any(line.strip() for line in bounded_lines(file)):
        raise ValueError("more follows the ] that closes its array")


def table_rows(file: IO[str], columns: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (place, row). An error in one row gives an UnusableRow; one that may affect others raises ValueError."""
    lines_above, header_text, separator = _find_header(file, columns)
    is_padded = f"{separator} " in header_text  # typed as "a, b, c"; otherwise a cell's spaces belong to it
    records = _records(file, lines_above, separator, is_padded)
    _, header = next(records, (0, []))
    yield from named_rows(header, records, is_tsv=separator == "\t")


def named_rows(
    header: list[str], records: Iterator[tuple[int, list[str]]], is_tsv: bool = False
) -> Iterator[tuple[str, Any]]:
    names = [column_name(cell) for cell in header]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"it has two columns named {name!r}; keep one")
    lists = {kind: _list_columns(kind, names) for kind in ("response", "image")}
    for line, cells in records:
        try:
            if cells == header:
                raise UnusableRow("it repeats the header")
            if is_tsv:
                _refuse_joined_rows(cells)
            row: Any = TableRow(_row(names, cells, lists))
            row.as_typed = {name.strip(): cell for name, cell in zip(header, cells, strict=True) if name.strip()}
        except UnusableRow as reason:
            row = reason
        yield f"line {line}", row


def _records(file: IO[str], lines_above: int, separator: str, is_padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield (first line, cells) for the header, and for each later row that is not blank."""
    start = lines_above + 1
    size = 0  # of the current row so far

    def lines() -> Iterator[str]:
        nonlocal size
        while line := file.readline(ROW_SIZE + 1 - size):
            size += len(line)
            if size > ROW_SIZE:
                raise csv.Error(f"it is over the limit of {ROW_SIZE:,} characters")
            yield line.removeprefix("\ufeff") if size == len(line) else line  # concatenated files keep BOMs

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=is_padded, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = lines_above + reader.line_num + 1
            size = 0
    except csv.Error as error:
        raise ValueError(
            f"in the row from line {start}, {error}. An unclosed or stray quote can cause that: "
            'put such a cell in quotes, and write each " inside it twice'
        ) from None


def _find_header(file: IO[str], columns: Collection[str]) -> tuple[int, str, str]:
    """Seek to the header, and return the number of lines above it, its first line and its separator.

    The header is the first line with a known column, below any titles. With no such line, it is the first that splits.
    """
    lines: list[tuple[int, int, str]] = []  # number, position, text
    for number in range(MAX_BLANK_LINES):
        start = file.tell()
        line = file.readline(HEADER_SIZE)
        if not line or len(lines) > MAX_TITLE_LINES:
            break
        if not re.fullmatch(r'[\s,;|"]*|"?sep=.["\s]*', line):  # blank, or Excel's hint
            lines.append((number, start, line))
    csv.field_size_limit(max(csv.field_size_limit(), ROW_SIZE))
    # Only the header tells the separator, as the rows' prose is full of commas.
    rows = {mark: [_cells(line, mark) for *_, line in lines] for mark in SEPARATORS}
    candidates = [(i, mark) for i in range(len(lines)) for mark in SEPARATORS if filled(rows[mark][i]) > 1]
    found = [(i, mark) for i, mark in candidates if is_header(rows[mark][i], rows[mark][:i], columns)] or candidates
    if not found:
        number, _, line = lines[0] if lines else (0, 0, "")
        raise ValueError(
            f"line {number + 1} is {line.strip()[:60]!r}, but it must be a header such as "
            "question,response_1,response_2 or image,question,answer, separated by commas, semicolons, tabs or pipes"
        )
    marks = [mark for i, mark in found if i == found[0][0]]
    if len(marks) > 1:
        raise ValueError(f"its header mixes {' and '.join(SEPARATORS[mark] for mark in marks)}; use one separator")
    number, start, line = lines[found[0][0]]
    file.seek(start)
    return number, line, marks[0]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def is_header(cells: list[str], above: list[list[str]], columns: Collection[str]) -> bool:
    """Whether a line names two known columns; or one, and has more cells than any line above that could be names."""
    known = len({name for name in map(column_name, cells) if KNOWN_COLUMN.fullmatch(name) or name in columns})
    widths = [filled(own) for own in above if not re.search(r":|\d{4}", " ".join(own))]  # not "Exported: March 2026"
    return known > 1 or (known == 1 and filled(cells) > max([1, *widths]))


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def column_name(cell: str) -> str:
    """Normalise a column's name: `Response 01` is response_1."""
    return re.sub(r"^(response|image)s?[\s_.-]*0*(\d+)$", r"\1_\2", cell.strip().lower())


def _list_columns(kind: str, names: list[str]) -> list[str]:
    """List response_1, response_2 and so on, in numeric order, from 0 or 1. A single column needs no number."""
    numbered = [name for name in names if re.fullmatch(rf"{kind}_\d+", name)]
    first = 0 if f"{kind}_0" in names else 1
    ordered = [f"{kind}_{number}" for number in range(first, first + len(numbered))]
    missing = set(ordered) - set(numbered)
    if missing:
        raise ValueError(f"it has no column {min(missing)}, but has later ones; number them without a gap")
    conflicts = [name for name in (kind, f"{kind}s", *ordered[:1]) if name in names]
    if len(conflicts) > 1:
        raise ValueError(f"it has both the columns {conflicts[0]} and {conflicts[1]}; keep one, or number them all")
    return [kind] if kind in names else ordered


def _refuse_joined_rows(cells: list[str]) -> None:
    """Many programs write TSV without quoting. A cell that begins with " then runs on to one that ends with it."""
    lines = "\t".join(cells).split("\n")
    if len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines):
        raise UnusableRow(
            f'a quote joins {len(lines)} lines that each look like a row; quote those cells, and double "'
        )


def _row(names: list[str], cells: list[str], lists: dict[str, list[str]]) -> dict[str, Any]:
    if len(cells) != len(names):
        remedy = "quote each cell that holds the separator" if len(cells) > len(names) else "give the empty ones too"
        raise UnusableRow(f"it has {len(cells)} cells, but the header has {len(names)} columns; {remedy}")
    if any(cell.strip() and not name for name, cell in zip(names[1:], cells[1:], strict=True)):  # first: pandas' index
        raise UnusableRow("it has a cell in a column without a name; name the column, or quote the cell before it")
    row = {name: _value(name, cell) for name, cell in zip(names, cells, strict=True) if cell.strip()}
    for kind, columns in lists.items():
        values = [row[name] for name in columns if name in row]
        for name in columns[: len(values)]:
            if name not in row:
                raise UnusableRow(f"{name} is empty, but a later {kind} is not; leave no gap")
        if values:
            row[f"{kind}s"] = values[0] if isinstance(values[0], list) else values
    return row


def _value(name: str, cell: str) -> Any:
    if name == "id" and re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", cell.strip()):  # 007 stays text
        return int(cell.strip().removesuffix(".0"))
    if name == "responses" or (name in ("images", "options", "choices") and LIST.fullmatch(cell)):
        entries = as_list_cell(cell)
        if entries is None:
            raise UnusableRow(f'its `{name}` cell is no JSON list, such as ["a", "b"]; or else number the columns')
        return entries
    if name in CHAT_COLUMNS:
        if re.match(r"""\s*\{['"](from|role)['"]""", cell):  # a single message
            return (as_list_cell(f"[{cell}]") or [cell])[0]
        entries = as_list_cell(cell)
        if entries and all(isinstance(entry, dict) for entry in entries):
            return entries
    if name in ("response", "image"):  # pandas writes a list into one cell
        entries = as_texts(cell)
        if entries and (name == "image" or len(entries) > 1):
            return entries
    return cell.strip() if name == "id" or name.startswith("image") else cell


def as_texts(cell: str) -> list[str] | None:
    """Parse a list of texts, or return None. A list of numbers, such as a box or an interval, is a single value."""
    entries = as_list_cell(cell)
    return entries if entries and all(isinstance(entry, str) for entry in entries) else None


def as_list_cell(cell: str) -> list[Any] | None:
    """Parse a list written as JSON or as Python, or return None."""
    if not LIST.fullmatch(cell):
        return None
    entries = parse_row(cell)
    if isinstance(entries, list):
        return entries
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        tree = ast.parse(cell.strip(), mode="eval").body
        # numpy prints an array without commas, and Python would join its texts into one.
        is_joined = isinstance(tree, ast.List) and len(tree.elts) == 1 and re.search(r"""['"]\s+['"]""", cell)
        return ast.literal_eval(tree) if isinstance(tree, ast.List) and not is_joined else None
    return None
