"""Read the rows of an Excel workbook's one table. Other sheets may hold notes, but not more cases."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineWorkbook

from pj.data.columns import FIELDS
from pj.data.layouts import SYNONYMS
from pj.data.row_images import IMAGE_KEY
from pj.data.text_rows import MAX_TITLE_LINES, column_name, filled, is_header, named_rows
from pj.runtime.errors import UnusableRow

Line = tuple[int, list[str]]  # the row's number in the sheet, and its cells

MAX_CELLS = 10_000_000  # from A1 to a sheet's last row and column, since the reader holds the empty ones too
RESPONSE_COLUMN = re.compile(r"responses?(_\d+)?|chosen|rejected|output[12]")
OTHER_COLUMNS = {*FIELDS, *SYNONYMS["question"], *SYNONYMS["images"], "input", "history", "messages", "better"}


@dataclass
class Survey:
    """What the reader of values doesn't tell about a sheet. Rows and columns count from 1."""

    broken: dict[int, dict[int, str]] = field(default_factory=dict)  # by row and column, what is wrong with a cell
    merged: list[tuple[int, int, int]] = field(default_factory=list)  # top row, first column, bottom row


def workbook_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    try:
        with ZipFile(path) as archive:
            if any(name.startswith("xl/media/") for name in archive.namelist()):
                raise ValueError("pictures are pasted into it, and can't be read. Remove them, and name their files")
            surveys = {name: _survey(name, archive.open(file)) for name, file in _sheet_files(archive).items()}
        book = CalamineWorkbook.from_path(path)
        sheets = {name: _lines(book.get_sheet_by_name(name).to_python(False)) for name in book.sheet_names}
    except (BadZipFile, CalamineError, KeyError, ElementTree.ParseError) as error:
        raise ValueError(f"it is not a workbook ({error})") from None
    tables = {name: _from_header(lines, columns) for name, lines in sheets.items()}
    tables = {name: lines for name, lines in (tables if any(tables.values()) else sheets).items() if lines}
    if len(tables) != 1:
        raise ValueError(f"it has tables in the sheets {', '.join(tables)}; keep one" if tables else "it is empty")
    [(name, ((_, header), *records))] = tables.items()
    survey = surveys[name]
    _fill_merged(dict(records), survey)
    names = dict(enumerate(map(column_name, header), 1))
    read = {column for column, own in names.items() if _may_be_read(own, columns)}
    if not columns and not any(map(RESPONSE_COLUMN.fullmatch, names.values())):  # a function may read any of them
        read = set(names)
    for (number, _), (_, row) in zip(records, named_rows(header, iter(records)), strict=True):
        for column in read & survey.broken.get(number, {}).keys():
            row = UnusableRow(f"its `{names[column]}` cell {survey.broken[number][column]}")
        yield f"row {number}", row


def _may_be_read(name: str, columns: Collection[str]) -> bool:
    return (
        name in columns or name in OTHER_COLUMNS or bool(RESPONSE_COLUMN.fullmatch(name) or IMAGE_KEY.fullmatch(name))
    )


def _sheet_files(archive: ZipFile) -> dict[str, str]:
    links = ElementTree.parse(archive.open("xl/_rels/workbook.xml.rels")).getroot()
    targets = {link.attrib["Id"]: "xl/" + link.attrib["Target"].removeprefix("/xl/") for link in links}
    sheets = ElementTree.parse(archive.open("xl/workbook.xml")).iterfind(".//{*}sheet")
    return {sheet.attrib["name"]: targets[link] for sheet in sheets for key, link in sheet.items() if key[-3:] == "}id"}


def _survey(name: str, file: IO[bytes]) -> Survey:
    survey = Survey()
    number = last_row = last_column = 0
    for _, element in ElementTree.iterparse(file):
        if element.tag.endswith("}mergeCell"):
            start, _, end = element.attrib["ref"].partition(":")
            survey.merged.append((*_place(start), _place(end or start)[0]))
        if not element.tag.endswith("}row"):
            continue
        number = int(element.get("r") or number + 1)
        column = 0
        for cell in element:
            column = _place(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
            value = cell.findtext("{*}v")
            if cell.get("t") == "e":
                survey.broken.setdefault(number, {})[column] = f"holds the error {value}"
            elif cell.find("{*}f") is not None and not value and cell.get("t") != "str":
                survey.broken.setdefault(number, {})[column] = "is a formula with no value: open and save it in Excel"
            if len(cell):
                last_row = max(last_row, number)
                last_column = max(last_column, column)
        if last_row * last_column > MAX_CELLS:
            raise ValueError(
                f"its sheet {name} reaches row {last_row:,} and column {last_column:,}, over the limit of "
                f"{MAX_CELLS:,} cells. Delete any stray cell far from the table, or save the table as CSV"
            )
        element.clear()
    return survey


def _place(reference: str) -> tuple[int, int]:
    """AB12 -> (12, 28)"""
    letters = reference.rstrip("0123456789")
    column = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
    return int(reference[len(letters) :]), column


def _fill_merged(rows: dict[int, list[str]], survey: Survey) -> None:
    """A cell that is merged over several rows is each one's. Across columns, merging is only layout."""
    last_row = max(rows, default=0)
    for top, left, bottom in survey.merged:
        if top not in rows or left > len(rows[top]):
            continue
        for number in filter(rows.__contains__, range(top, min(bottom, last_row) + 1)):
            rows[number][left - 1] = rows[top][left - 1]
            if left in survey.broken.get(top, {}):
                survey.broken.setdefault(number, {})[left] = survey.broken[top][left]


def _lines(rows: list[list[Any]]) -> list[Line]:
    """List the rows that aren't blank, as text. A sheet stores 3 as 3.0."""
    texts = ([str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row] for row in rows)
    return [(number, cells) for number, cells in enumerate(texts, 1) if filled(cells)]


def _from_header(lines: list[Line], columns: Collection[str]) -> list[Line]:
    """Cut off any titles above the header. Empty if no row names a known column."""
    rows = [cells for _, cells in lines[: MAX_TITLE_LINES + 1]]
    for i, cells in enumerate(rows):
        if is_header(cells, rows[:i], columns):
            return lines[i:]
    return []
