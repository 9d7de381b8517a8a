"""The rows of a CSV or TSV file, with columns such as response_1 and response_2 gathered into lists."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from pj import limits
from pj.errors import UnusableRow
from pj.json_rows import parse_row

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "pipes"}
KNOWN_COLUMN = re.compile(r"question|instruction|prompt|(response|image)(s|_\d+)?|image_path|file_?name")
HEADER_SIZE = 2**16  # characters, which are enough to tell the separator


def table_rows(file: IO[str]) -> Iterator[tuple[str, Any]]:
    """A fault in one row gives an UnusableRow. One that leaves the other rows in doubt raises ValueError."""
    lines_above, header_text = _find_header(file)
    separator = _separator(header_text, lines_above + 1)
    is_padded = f"{separator} " in header_text  # typed as "a, b, c"; otherwise a cell's spaces belong to it
    records = _records(file, lines_above, separator, is_padded)
    _, header = next(records, (0, []))
    names = [_column_name(cell) for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"it has two columns named {repeated[0]!r}; keep one")
    lists = {kind: _list_columns(kind, names) for kind in ("response", "image")}
    for line, cells in records:
        try:
            if cells == header:
                raise UnusableRow("it repeats the header")
            if separator == "\t":
                _refuse_joined_rows(cells)
            row: Any = _row(names, cells, lists)
        except UnusableRow as reason:
            row = reason
        yield f"line {line}", row


def _records(file: IO[str], lines_above: int, separator: str, is_padded: bool) -> Iterator[tuple[int, list[str]]]:
    """(first line, cells) of the header, and of each later row that is not blank."""
    first_line, size = lines_above + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := file.readline(limits.ROW_SIZE + 1 - size):
            if (size := size + len(line)) > limits.ROW_SIZE:
                raise csv.Error(f"it is over the limit of {limits.ROW_SIZE:,} characters")
            yield line.removeprefix("\ufeff") if size == len(line) else line  # joined files keep their marks

    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_SIZE))
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=is_padded, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield first_line, cells
            first_line, size = lines_above + reader.line_num + 1, 0
    except csv.Error as error:
        raise ValueError(
            f"in the row from line {first_line}, {error}. An unclosed or stray quote can cause that: "
            'put such a cell in quotes, and write each " inside it twice'
        ) from None


def _find_header(file: IO[str]) -> tuple[int, str]:
    """How many lines lie above it, and its first line. The file is left at its start."""
    lines_above, start = 0, file.tell()
    while (line := file.readline(HEADER_SIZE)) and re.fullmatch(r'[\s,;|"]*|"?sep=.["\s]*', line):  # Excel's hint
        lines_above, start = lines_above + 1, file.tell()
    file.seek(start)
    return lines_above, line


def _separator(header: str, line: int) -> str:
    """The one that sets a known column apart. The rows can't tell, as prose is full of commas."""
    splits = {mark: next(csv.reader([header], delimiter=mark, skipinitialspace=True)) for mark in SEPARATORS}
    fits = [
        mark
        for mark, cells in splits.items()
        if len(cells) > 1 and any(KNOWN_COLUMN.fullmatch(_column_name(cell)) for cell in cells)
    ]
    if len(fits) > 1:
        raise ValueError(f"its header mixes {' and '.join(SEPARATORS[mark] for mark in fits)}; use one separator")
    if not fits:
        raise ValueError(
            f"line {line} is {header.strip()[:60]!r}, but it must be a header such as question,response_1,response_2 "
            "or image,question,answer, with commas, semicolons, tabs or pipes as its separator"
        )
    return fits[0]


def _column_name(cell: str) -> str:
    """`Response 01` is response_1."""
    return re.sub(r"^(response|image)s?[\s_.-]*0*(\d+)$", r"\1_\2", cell.strip().lower())


def _list_columns(kind: str, names: list[str]) -> list[str]:
    """response_1, response_2 and so on, in the order of their numbers. They may count from 0, and one needs none."""
    numbered = [name for name in names if re.fullmatch(rf"{kind}_\d+", name)]
    first = 0 if f"{kind}_0" in names else 1
    ordered = [f"{kind}_{number}" for number in range(first, first + len(numbered))]
    if missing := set(ordered) - set(numbered):
        raise ValueError(f"it has no column {min(missing)}, but has later ones; number them without a gap")
    if len(rivals := [name for name in (kind, f"{kind}s", *ordered[:1]) if name in names]) > 1:
        raise ValueError(f"it has both the columns {rivals[0]} and {rivals[1]}; keep one, or number them all")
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
    filled = [(name, cell) for name, cell in zip(names, cells, strict=True) if cell.strip()]
    if any(cell.strip() and not name for name, cell in zip(names[1:], cells[1:], strict=True)):  # first: pandas' index
        raise UnusableRow("it has a cell in a column without a name; name the column, or quote the cell before it")
    row = {name: _value(name, cell) for name, cell in filled}
    for kind, columns in lists.items():
        if values := [row[name] for name in columns if name in row]:
            if gaps := [name for name in columns[: len(values)] if name not in row]:
                raise UnusableRow(f"{gaps[0]} is empty, but a later {kind} is not; leave no gap")
            row[f"{kind}s"] = values
    return row


def _value(name: str, cell: str) -> Any:
    if name == "id" and (whole := re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", cell.strip())):  # 007 stays text
        return int(whole[1])
    if name == "responses" or (name in ("images", "options", "choices") and re.fullmatch(r"(?s)\s*\[.*]\s*", cell)):
        if not isinstance(entries := parse_row(cell), list):
            raise UnusableRow(f'its `{name}` cell is no JSON list, such as ["a", "b"]; or else number the columns')
        return entries
    return cell.strip() if name == "id" or name.startswith("image") else cell
