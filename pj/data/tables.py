"""Read the rows of a CSV or TSV file, or of an Excel workbook, below any title."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from pj.data.cells import SYNONYMS, BrokenCell, TableRow, column_name
from pj.runtime.errors import UnusableRow, first_line

Record = tuple[int, list[str]]  # a line's number, and its cells

SEPARATORS = ",;\t|"
KNOWN_COLUMNS = {*SYNONYMS["question"], *SYNONYMS["images"], "chosen", "rejected", "output1", "output2"}
MAX_TITLE_LINES = 20
MAX_CELLS = 10_000_000  # from A1 to a sheet's last row and column

csv.field_size_limit(2**31 - 1)  # a cell may hold an image


def csv_rows(text: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Only the header tells the separator, since the rows' prose is full of commas."""
    lines = io.StringIO(text).readlines()
    not_blank = (number for number, line in enumerate(lines) if not re.fullmatch(r'[\s,;|"]*|"?sep=.["\s]*', line))
    numbers = list(islice(not_blank, MAX_TITLE_LINES + 1))
    heads = {mark: [_cells(lines[number], mark) for number in numbers] for mark in SEPARATORS}
    splits = [(i, mark) for i in range(len(numbers)) for mark in SEPARATORS if _width(heads[mark][i]) > 1]
    found = [(i, mark) for i, mark in splits if _is_header(heads[mark], i, columns)] or splits
    if not found or sum(i == found[0][0] for i, _ in found) > 1:
        raise ValueError(
            "it needs a header such as question,response_1,response_2, with one kind of separator: "
            "commas, semicolons, tabs or pipes"
        )
    index, separator = found[0]
    return _named(_records(lines, numbers[index], separator), "line")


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
    sheets = {sheet.title: _sheet_records(sheet, formulas[sheet.title]) for sheet in values.worksheets}
    tables = {}
    for name, records in sheets.items():
        head = [cells for _, cells in records[: MAX_TITLE_LINES + 1]]
        tables[name] = next((records[i:] for i in range(len(head)) if _is_header(head, i, columns)), [])
    tables = {name: records for name, records in (tables if any(tables.values()) else sheets).items() if records}
    if len(tables) != 1:
        raise ValueError(f"it has tables in the sheets {', '.join(tables)}; keep one" if tables else "it is empty")
    return _named(tables.popitem()[1], "row")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_header(lines: list[list[str]], index: int, columns: Collection[str]) -> bool:
    """A header names two known columns; or one, and is wider than any line above it that could be a header too."""
    names = set(map(column_name, lines[index]))
    known = sum(name in KNOWN_COLUMNS or name in columns or name.startswith(("response", "image_")) for name in names)
    above = [cells for cells in lines[:index] if not re.search(r":|\d{4}", " ".join(cells))]  # not "Exported: 2026"
    is_short = all(len(name) < 100 for name in names)
    return is_short and (known > 1 or (known == 1 and _width(lines[index]) > max([1, *map(_width, above)])))


def _records(lines: list[str], header: int, separator: str) -> Iterator[Record]:
    is_padded = f"{separator} " in lines[header]  # typed as "a, b, c". Otherwise a cell's spaces belong to it
    reader = csv.reader(lines[header:], delimiter=separator, skipinitialspace=is_padded, strict=True)
    number = header + 1
    try:
        for cells in reader:
            joined = "\t".join(cells).split("\n")  # many programs write TSV with no quoting
            if separator == "\t" and len(joined) > 1 and all(line.count("\t") == len(cells) - 1 for line in joined):
                raise csv.Error(f"a quote joins {len(joined)} lines that each look like a row")
            if _width(cells):
                yield number, cells
            number = header + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"in the row from line {number}, {error}. An unclosed or stray quote can cause that: "
            'put such a cell in quotes, and write each " inside it twice'
        ) from None


def _sheet_records(sheet: Any, formulas: Any) -> list[Record]:
    if sheet.max_row * sheet.max_column > MAX_CELLS:
        raise ValueError(
            f"its sheet {sheet.title} reaches row {sheet.max_row:,} and column {sheet.max_column:,}, over the limit of "
            f"{MAX_CELLS:,} cells. Delete any stray cell far from the table, or save the table as CSV"
        )
    rows = [[_cell_text(cell, formulas[cell.coordinate]) for cell in row] for row in sheet.iter_rows()]
    records = {number: cells for number, cells in enumerate(rows, 1) if _width(cells)}
    for merged in sheet.merged_cells.ranges:  # each row gets the value. Across columns, merging is only layout
        for number in records.keys() & range(merged.min_row, merged.max_row + 1):
            records[number][merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return list(records.items())


def _cell_text(cell: Any, formula: Any) -> str:
    if cell.data_type == "e":
        return BrokenCell(f"the error {cell.value}")
    if cell.value is None:
        is_uncomputed = formula.data_type == "f" and cell.data_type != "str"
        return BrokenCell("a formula with no value: open and save it in Excel") if is_uncomputed else ""
    return cell.value if isinstance(cell.value, str) else re.sub(r"\.0$| 00:00:00$", "", str(cell.value))


def _named(records: Iterable[Record], unit: str) -> Iterator[tuple[str, Any]]:
    """Name each row's cells after the first record, which is the header."""
    (_, header), *rows = records
    names = [name.strip() for name in header]
    for name, count in Counter(map(column_name, names)).items():
        if name and count > 1:
            raise ValueError(f"it has two columns named {name!r}; keep one")
    for number, cells in rows:
        row: Any = TableRow((name, cell) for name, cell in zip(names, cells, strict=False) if name)
        if len(cells) != len(names):
            remedy = "quote each cell that holds the separator" if cells[len(names) :] else "give the empty ones too"
            row = UnusableRow(f"it has {len(cells)} cells, but the header has {len(names)} columns; {remedy}")
        elif cells[1:] == header[1:] and cells[0].lstrip("\ufeff").strip('"') == header[0]:  # as in joined files
            row = UnusableRow("it repeats the header")
        elif any(cell.strip() and not name for name, cell in zip(names[1:], cells[1:], strict=True)):  # 0: an index
            row = UnusableRow("it has a cell in a column without a name; name the column, or quote the cell before it")
        yield f"{unit} {number}", row
