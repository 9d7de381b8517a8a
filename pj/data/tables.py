"""Read the rows of a CSV or TSV file, or of an Excel workbook, below any title."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from pj.data.cells import SYNONYMS, BrokenCell, TableRow, column_name
from pj.runtime.errors import UnusableRow, first_line

Lines = list[list[str]]  # each line's cells

KNOWN_COLUMNS = {*SYNONYMS["question"], *SYNONYMS["images"], "chosen", "rejected", "output1", "output2"}
MAX_TITLE_LINES = 50
MAX_CELLS = 10_000_000  # from A1 to a sheet's last row and column

csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def csv_rows(text: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Only the header tells the separator, since the rows' prose is full of commas."""
    lines = io.StringIO(text).readlines()
    readings = {mark: [_cells(line, mark) for line in lines[:MAX_TITLE_LINES]] for mark in ",;\t|"}
    headers = _headers(readings, columns)
    separators = [mark for mark in headers if headers[mark] == min(headers.values())]
    if len(separators) != 1:
        raise ValueError("it needs a header such as question,response_1,response_2, with one kind of separator")
    return _named(_csv_lines(lines, headers[separators[0]], separators[0]), "line")


def workbook_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Read a workbook's one table. Other sheets may hold notes, but not more cases."""
    import openpyxl  # only here, since it is slow to import

    try:
        has_pictures = any(name.startswith("xl/media/") for name in ZipFile(path).namelist())
        values, formulas = (openpyxl.load_workbook(path, data_only=computed) for computed in (True, False))
    except Exception as error:  # a damaged archive can fail in any way
        raise ValueError(f"it is not a workbook ({first_line(error)})") from None
    if has_pictures:
        raise ValueError("pictures are pasted into it, and can't be read. Remove them, and name their files")
    sheets = {sheet.title: _sheet_lines(sheet, formulas[sheet.title]) for sheet in values.worksheets}
    headers = _headers(sheets, columns)
    headers = headers or {name: 0 for name, lines in sheets.items() if lines and any(lines[0])}  # of a single column
    if len(headers) != 1:
        raise ValueError(
            f"it has tables in the sheets {', '.join(headers)}; keep one" if headers else "it has no table"
        )
    name, header = headers.popitem()
    return _named(enumerate(sheets[name][header:], header + 1), "row")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _headers(readings: dict[str, Lines], columns: Collection[str]) -> dict[str, int]:
    """Find the header's index in each sheet, or for each separator, that has one.

    A header names two known columns, or names one and is wider than the titles above it.
    If there is no such line anywhere, it is the first line with several cells.
    """
    by_names: dict[str, int] = {}
    by_width: dict[str, int] = {}
    for key, lines in readings.items():
        widest = 1
        for index, cells in enumerate(lines[:MAX_TITLE_LINES]):
            names = [column_name(cell) for cell in cells if cell.strip()]
            known = sum(name in (*KNOWN_COLUMNS, *columns) or name.startswith(("response", "image_")) for name in names)
            is_short = all(len(name) < 100 for name in names)
            if is_short and (known > 1 or (known and len(names) > widest)):
                by_names.setdefault(key, index)
            if is_short and len(names) > 1:
                by_width.setdefault(key, index)
            if not re.search(r":|\d{4}", " ".join(names)):  # a note such as "Exported: 2026" may be of any width
                widest = max(widest, len(names))
    return by_names or by_width


def _csv_lines(lines: list[str], header: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    is_padded = f"{separator} " in lines[header]  # typed as "a, b, c". Otherwise a cell's spaces belong to it
    reader = csv.reader(lines[header:], delimiter=separator, skipinitialspace=is_padded, strict=True)
    number = header + 1
    try:
        for cells in reader:
            joined = "\t".join(cells).split("\n")  # many programs write TSV with no quoting
            if separator == "\t" and len(joined) > 1 and all(line.count("\t") == len(cells) - 1 for line in joined):
                raise csv.Error(f"a quote joins {len(joined)} lines that each look like a row")
            yield number, cells
            number = header + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"from line {number}, {error}. Look for an unclosed or stray quote") from None


def _sheet_lines(sheet: Any, formulas: Any) -> Lines:
    if sheet.max_row * sheet.max_column > MAX_CELLS:
        raise ValueError(
            f"its sheet {sheet.title} reaches row {sheet.max_row:,} and column {sheet.max_column:,}, "
            f"over the limit of {MAX_CELLS:,} cells. Delete any stray cell far from the table"
        )
    lines = [[_cell_text(cell, formulas[cell.coordinate]) for cell in row] for row in sheet.iter_rows()]
    filled = {number: cells for number, cells in enumerate(lines, 1) if any(cells)}
    for merged in sheet.merged_cells.ranges:  # each row gets the value. Across columns, merging is only layout
        for number in filled.keys() & range(merged.min_row, merged.max_row + 1):
            filled[number][merged.min_col - 1] = lines[merged.min_row - 1][merged.min_col - 1]
    return lines


def _cell_text(cell: Any, formula: Any) -> str:
    if cell.data_type == "e":
        return BrokenCell(f"the error {cell.value}")
    if cell.value is None:
        is_uncomputed = formula.data_type == "f" and cell.data_type != "str"
        return BrokenCell("a formula with no value: open and save it in Excel") if is_uncomputed else ""
    return cell.value if isinstance(cell.value, str) else re.sub(r"\.0$| 00:00:00$", "", str(cell.value))


def _named(lines: Iterable[tuple[int, list[str]]], unit: str) -> Iterator[tuple[str, Any]]:
    """Name the cells of each numbered line after the first, which is the header."""
    (_, header), *rows = ((number, cells) for number, cells in lines if any(map(str.strip, cells)))
    names = [name.strip() for name in header]
    for name, count in Counter(map(column_name, names)).items():
        if name and count > 1:
            raise ValueError(f"it has two columns named {name!r}; keep one")
    for number, cells in rows:
        row: Any = TableRow((name, cell) for name, cell in zip(names, cells, strict=False) if name)
        if len(cells) != len(names):
            row = UnusableRow(f"it has {len(cells)} cells, but the header has {len(names)}; check its quotes")
        elif cells[1:] == header[1:] and cells[0].lstrip("\ufeff").strip('"') == header[0]:  # as in joined files
            row = UnusableRow("it repeats the header")
        elif any(cell.strip() and not name for name, cell in zip(names[1:], cells[1:], strict=True)):  # 0: an index
            row = UnusableRow("it has a cell in a column without a name; name the column, or quote the cell before it")
        yield f"{unit} {number}", row
